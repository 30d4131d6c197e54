"""Later passes, in the coordinates that the first one found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.family import Family
from jaxreg.inputs import Request
from jaxreg.joint import of_target
from jaxreg.objective import Rows
from jaxreg.rebasing import MAX_BLUR
from jaxreg.reduction import Reduced
from jaxreg.stream.source import Block, Source
from jaxreg.tracing import Array, pytree, static


@pytree
class Frame:
    """From a block of the caller's to its `Rows`: Z = [1, X − origin] · transform."""

    origin: Array
    transform: Array
    level: Array
    total_weight: Array
    family: Family = static()
    needs_care: bool = static()

    @staticmethod
    def of(request: Request, reduced: Reduced) -> Frame:
        transform = np.array(reduced.basis.transform)
        transform[0] -= np.asarray(reduced.shift) @ transform[1:]
        return Frame(
            request.problem.origin,
            transform,
            np.stack([request.y_origin, reduced.level]),
            reduced.total_weight,
            reduced.family,
            bool(reduced.basis.blur.max() > MAX_BLUR),
        )

    def rows(self, block: Block) -> Rows:
        """Least squares keeps a column of y for each target."""
        project = design.project_exactly if self.needs_care else design.project
        X, weights = block.X, block.weights
        Z = project(X, weights, self.origin, self.transform, X.dtype)
        y = block.y
        if self.family.is_quadratic:
            y = xp.where(weights[:, None] > 0, y - self.level[:1] - self.level[1:], 0)
        rows = Rows(Z, y, weights / self.total_weight, xp.zeros_like(y[:, :1]), None, self.family)
        return rows if self.family.is_quadratic else of_target(rows)


@dataclass(frozen=True, eq=False)
class StreamPasses:
    """The `objective.Passes` of a source."""

    source: Source
    frame: Frame

    def blocks(self) -> Iterator[Block]:
        codes = self.source.codes
        for _, block in self.source.blocks():
            yield replace(block, y=codes.encoded(block.y)) if codes else block

    def fold[T](self, step: Callable[..., T], start: T, *args: Any) -> T:
        for block in self.blocks():
            start = step(start, self.frame.rows(block), *args)
        return start
