"""The task for rows that come in batches, where a pass over them is what costs.

All λ step together. The pass that gives their gradients also takes the Hessian at a few of them,
and the others get a blend of their two neighbours'. The solver cannot be traced.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import cond, map_sequential
from jaxreg.compiling import jit
from jaxreg.lapack import cholesky
from jaxreg.linalg import cholesky_solve, dot
from jaxreg.objective import Passes, Rows
from jaxreg.solvers.model import Anchor, Model, Sharpness, Task
from jaxreg.tracing import Array, pytree, static

_HESSIANS = 8  # in one pass


@pytree
class _Sums:
    """Of one pass, at L points and the A anchors among them.

    Attributes:
        hessians, scatter: (A, k, k) and (A,).
        shortfall: (L,) As `Rows.shortfall`, with the rows' squared lengths as their reach.
        longest: The largest of those lengths.
    """

    loss: Array
    gradient: Array
    hessians: Array
    scatter: Array
    shortfall: Array
    longest: Array


@pytree
class _Blend(Anchor):
    """Each lane's Hessian is `blend` (L, A) times `hessian` (A, k, k)."""

    blend: Array


@pytree
class _BlendModel(Model):
    def error(self, lams: Array) -> Array:
        return xp.zeros_like(lams)


@dataclass
class _LastPass:
    theta: Any = None
    sums: Any = None
    blend: Any = None
    is_anchor: Any = None
    lanes: Any = False  # those that it can still give a model to


def _add_block(
    sums: _Sums, rows: Rows, theta: Array, anchors: Array, blend: Array, slack: Array
) -> _Sums:
    """An anchor of −1 is not in use."""

    def at_anchor(lane: Array) -> tuple[Array, Array]:
        def measure() -> tuple[Array, Array]:
            eta, score, curvature = rows.row_derivatives(theta[lane])
            return rows.hessian(eta), rows.scatter(eta, score, curvature, 0)

        return cond(lane < 0, lambda: (xp.zeros_like(sums.hessians[0]), 0 * slack), measure)

    loss, gradient = rows.roughly().evaluate(theta)
    hessians, scatter = map_sequential(at_anchor, anchors)
    lengths, shortfall = (rows.Z**2).sum(1), 0
    if len(theta) > len(anchors):
        curvatures = rows.compute_curvatures(theta).swapaxes(1, 2)
        lost = dot(blend, curvatures[xp.where(anchors < 0, anchors[0], anchors)])
        shortfall = dot((lost - slack * curvatures).clip(min=0).sum(-1), rows.shares * lengths)
    return _Sums(
        sums.loss + loss,
        sums.gradient + gradient,
        sums.hessians + hessians,
        sums.scatter + scatter,
        sums.shortfall + shortfall,
        xp.maximum(sums.longest, lengths.max()),
    )


@jit()
def _solve(rows: Rows, anchor: _Blend, active: Array, added: Array, rhs: Array) -> Array:
    """One factor at a time, so that memory does not grow with the lanes."""

    def one_lane(lane: tuple[Array, Array, Array]) -> Array:
        blend, added, rhs = lane
        hessian = dot(blend, anchor.hessian)
        hessian = xp.outer(active, active) * (hessian + rows.gauge(hessian.diagonal()))
        return cholesky_solve(cholesky(hessian + xp.diag(added + ~active)), rhs)

    return map_sequential(one_lane, (anchor.blend, added, xp.broadcast_to(rhs, added.shape)))


@pytree
class StreamTask(Task):
    """`rows` only stand in for those of `source`."""

    source: Any = static(default=None)
    census: Any = None
    last: _LastPass = field(default_factory=_LastPass, metadata={"static": True})

    @property
    def passes(self) -> Passes:
        return self.source

    @property
    def max_width(self) -> int:
        return np.iinfo(np.int32).max

    def uses_exact_newton(self, lam_count: int, is_textbook: bool) -> bool:
        return False

    def renewal_interval(self, width: int) -> int:
        return 1

    def first_model(self, lams: Array, is_wanted: bool) -> tuple[Model, bool]:
        return _BlendModel(None, None, None), False  # type: ignore[arg-type]

    def _measure(self, theta: Array, lanes: np.ndarray) -> None:
        """Make a pass, with anchors spread over these lanes."""
        (width, k), wanted = theta.shape, np.flatnonzero(lanes)
        size = min(width, _HESSIANS)
        chosen = np.unique(wanted[np.linspace(0, len(wanted) - 1, size).round().astype(int)])
        hats = np.eye(size)[:, : len(chosen)]
        blend = np.column_stack([np.interp(np.arange(width), chosen, hat) for hat in hats])
        anchors = np.pad(chosen, (0, size - len(chosen)), constant_values=-1)
        zeros = _Sums(*map(np.zeros, (width, (width, k), (size, k, k), size, width, ())))
        last = self.last
        last.sums = self.source.fold(_add_block, zeros, theta, anchors, blend, self.slack)
        last.theta, last.blend, last.lanes = np.asarray(theta), blend, lanes
        last.is_anchor = np.isin(np.arange(width), chosen)

    def _is_known(self, theta: Array, lanes: np.ndarray) -> bool:
        known = self.last.theta
        return known is not None and np.array_equal(known[lanes], np.asarray(theta)[lanes])

    def try_points(self, theta: Array, lams: Array, moving: Array) -> tuple[Array, Array]:
        if not self._is_known(theta, np.asarray(moving)):
            self._measure(theta, np.asarray(moving))
        return self.penalised(self.last.sums.loss, self.last.sums.gradient, theta, lams)

    def renew(
        self, model: Model, theta: Array, lams: Array, running: Array
    ) -> tuple[Model, Array, Array]:
        last, running = self.last, np.asarray(running)
        # Each model is exact at a running lane, so that every lane gets its turn at the end.
        if not (self._is_known(theta, running) and (last.lanes & running & last.is_anchor).any()):
            self._measure(theta, running)
        sums, last.lanes = last.sums, False
        scatter, is_concave = xp.sqrt(sums.scatter.max()), np.False_
        anchor = _Blend(None, sums.hessians, None, scatter, is_concave, last.blend)
        reach = xp.where(self.active[None], 1 / self.diagonal(anchor), 0).max(1)
        is_measured = last.is_anchor | (len(lams) > _HESSIANS)
        lost = xp.where(is_measured, reach * sums.shortfall, np.inf)
        return _BlendModel(anchor, None, None), last.is_anchor, lost  # type: ignore[arg-type]

    def diagonal(self, anchor: Anchor) -> Array:
        assert isinstance(anchor, _Blend)
        diagonals = dot(anchor.blend, anchor.hessian.diagonal(axis1=1, axis2=2))
        return diagonals + self.curvature_floor

    def solve(self, model: Model, lams: Array, gradient: Array) -> Array:
        added = self.jitter * self.diagonal(model.anchor) + 2 * lams[:, None] * self.penalty[None]
        return _solve(self.rows, model.anchor, self.active, added, gradient)  # type: ignore[arg-type]

    def contraction(self, sharpness: Sharpness, step: Array) -> Array:
        whole = replace(self, row_lengths=self.last.sums.longest)
        return Task.contraction(whole, sharpness, step)

    def is_vanishing(self, value: Array, lams: Array) -> Array:
        """At so low a loss every row's own class is the likeliest."""
        census = self.census
        return (lams == 0) & (value < census.least_share / 2) & (census.least_loss == 0)
