"""What a choice of λ returns."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.estimate import build_path
from jaxreg.frames import Library
from jaxreg.inputs import Request
from jaxreg.precision import follows_input
from jaxreg.reduction import Reduced
from jaxreg.results import Fit, Path
from jaxreg.solution import solve_reduced
from jaxreg.tables import grid_frame, refuse_batch
from jaxreg.tracing import Array, Deferred, pytree, static
from jaxreg.tradeoff import Tradeoff, measure_tradeoff


@pytree
class PathRecipe:
    """All that a least-squares path needs, in far fewer numbers than it has for many targets."""

    request: Request
    reduced: Reduced
    tradeoff: Tradeoff

    @staticmethod
    def of(request: Request, reduced: Reduced, lams: Array) -> PathRecipe:
        reduced = replace(reduced, rows=None)
        tradeoff = measure_tradeoff(request.problem, lams, reduced, None, False)
        problem = replace(request.problem, X=None, y=None, weights=None, offset=None)
        return PathRecipe(replace(request, problem=problem), reduced, tradeoff)

    @follows_input
    def build(self, lams: Array) -> Path:
        request = self.request
        solution, _ = solve_reduced(self.reduced, lams[:, None], request.tol, request.settings)
        return build_path(request, lams, solution, self.reduced.shift, Deferred(self.tradeoff))


@pytree
class Selection:
    """Scores along λ, and the fit at the best of them.

    With `per_target`, `scores`, `stderr`, `lam`, `lam_1se` and `is_at_end` gain a last axis of k.

    Attributes:
        lams: (L,) In the caller's order; a default grid rises.
        scores: (L,) Lower is better. Infinite where a fit failed.
        stderr: (L,) Of the scores; NaN for the evidence.
        status: (L,) The worst `Status` of the fits behind each score.
        lam: The best λ: one of the caller's, or a point between those of a default grid.
        lam_1se: The largest λ whose score is within one standard error of the best.
        is_at_end: Whether the best score is at an end of the grid, beyond which λ could go.
        fit: The fit to all rows at `lam`.
        method: "loo", "gcv", "evidence", "alo" or "folds".
    """

    lams: Array
    scores: Array
    stderr: Array
    status: Array
    lam: Array
    lam_1se: Array
    is_at_end: Array
    fit: Fit
    _path: Path | PathRecipe
    method: str = static()
    scoring: str = static()

    @property
    def path(self) -> Path:
        """The fits to all rows at `lams`. With many targets it is built each time it is read."""
        return self._path if isinstance(self._path, Path) else self._path.build(self.lams)

    def to_frame(self, *, library: Library = "pandas") -> Any:
        """A row for each λ, and with `per_target` each target: the score and its standard error."""
        refuse_batch(self, np.ndim(self.status) > 1)
        targets = self.fit._column_labels if np.ndim(self.lam) else {}
        columns = {"score": self.scores, "stderr": self.stderr}
        return grid_frame({"lam": self.lams, **targets}, columns, library)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8):
            chosen = f"lam={self.lam}, lam_1se={self.lam_1se}"
        return f"Selection({self.method}, {self.scoring}, {self.lams.shape[-1]} lams, {chosen})"


@pytree
class Tuning:
    """One λ for each group of columns, and the fit at them.

    Attributes:
        groups: The groups' labels, sorted.
        lam: (G,) In that order.
        penalty_factor: (p,) Each column's λ. `fit` has this option, and a `lam` of 1.
        score: The cross-validation score of `fit`. Having been minimised, it is optimistic.
        lams, scores: (steps, G), (steps,) Each point that was scored, and its score without
            the prior. The last is the result.
    """

    lam: Array
    penalty_factor: Array
    score: Array
    lams: Array
    scores: Array
    converged: Array
    fit: Fit
    groups: tuple = static()

    def to_frame(self, *, library: Library = "pandas") -> Any:
        """A row for each group: its λ."""
        return grid_frame({"group": self.groups}, {"lam": self.lam}, library)

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=12):
            return f"Tuning(lam={self.lam}, score={self.score:.6g}, converged={self.converged})"
