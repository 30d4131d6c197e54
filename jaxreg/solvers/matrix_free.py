"""The model of the Hessian where X can only be multiplied by.

A small block, of the intercept and the unpenalised columns, is eliminated exactly. What is left of
the Hessian is near its diagonal, which preconditions; and it is at least the penalty, which bounds
the error. Each λ has its own model at every step, and each class its own block.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_sequential,
    map_vectorized,
)
from jaxreg.lapack import cholesky
from jaxreg.linalg import epsilon, invert_upper
from jaxreg.solvers.krylov import ExactSteps, RoughSteps
from jaxreg.solvers.model import Anchor, Model, Sharpness
from jaxreg.tracing import Array, pytree

_MAX_BLUR = 0.02


@pytree
class _Anchors(Anchor):
    """Of B lanes. `hessian` (B, classes · k) is the diagonal, and `curvature` (B,) the mean."""

    theta: Array


@pytree
class _Elimination(Model):
    """The arrays start with axes for the lanes and the classes.

    Attributes:
        root: (..., f, f) R, with R Rᵀ the inverse of the block.
        coupling: (..., f, k) Rᵀ times the block's rows of the Hessian.
        near, most: (..., k) The inverses of the diagonal that is left, and of the penalty; 0 in
            the block, and in the columns that are not in use.
        blur: (B,) The share of the block's inverse that may be rounding.
    """

    block: Array
    root: Array
    coupling: Array
    near: Array
    most: Array
    blur: Array

    def _apply(self, inverse: Array, gradient: Array) -> Array:
        by_class = gradient.reshape(inverse.shape)
        own = (self.root * by_class[..., self.block, None]).sum(-2)
        rest = inverse * (by_class - (own[..., None] * self.coupling).sum(-2))
        own = own - (self.coupling * rest[..., None, :]).sum(-1)
        solved = xp.at(rest)[..., self.block].set((self.root * own[..., None, :]).sum(-1))
        return solved.reshape(gradient.shape)

    def solve(self, lams: Array, gradient: Array) -> Array:
        return self._apply(self.near, gradient)

    def cover(self, lams: Array, gradient: Array) -> Array:
        return self._apply(self.most, gradient)

    def error(self, lams: Array) -> Array:
        return xp.zeros_like(lams)


@pytree
class DiagonalTask(RoughSteps):
    """`block` (f,) holds the columns that are eliminated."""

    block: Array = None

    @property
    def max_width(self) -> int:
        return max(8 // self.rows.classes, 1)

    @property
    def nodes(self) -> int:
        """Rare columns make the path wind, and a polynomial of high degree would overshoot."""
        return 3

    @property
    def _Z(self) -> Array:
        return self.rows.Z if self.rough is None else self.rough

    @property
    def jitter(self) -> float:
        return 4 * len(self.block) ** 0.5 * epsilon(self.gram)

    def model_cost(self, width: int) -> float:
        return 0

    def renewal_interval(self, width: int) -> int:
        return 1

    def typical_curvature(self, model: Model) -> Array:
        return model.anchor.curvature

    def diagonal(self, anchor: Anchor) -> Array:
        return anchor.hessian

    def sharpness(self, model: Model, theta: Array, lams: Array) -> Sharpness:
        """No penalty bounds the block, so nearly dependent columns there would hide any error."""
        assert isinstance(model, _Elimination)
        found = super().sharpness(model, theta, lams)
        return replace(found, is_blurred=found.is_blurred | ~(model.blur < _MAX_BLUR))

    def first_model(self, lams: Array, is_wanted: bool) -> tuple[Model, bool]:
        theta = xp.zeros((len(lams), len(self.start)), lams.dtype)
        return self.make_placeholder(lambda: self._models(theta, lams)), False

    def renew(
        self, model: Model, theta: Array, lams: Array, running: Array
    ) -> tuple[Model, Array, Array]:
        return self._models(theta, lams), running, xp.full_like(lams, np.nan)

    def model_at(self, theta: Array, lam: Array) -> Model:
        return self._models(theta[None], lam[None])

    def _parts(self, curvature: Array) -> tuple[Array, Array, Array]:
        """The Hessian's diagonal (..., k), its rows (..., f, k) of the block, and the mean
        curvature (...), from each row's `curvature` (..., n)."""
        Z, shape, k = self._Z, curvature.shape[:-1], len(self.gram)
        weights = self.rows.shares[:, None] * curvature.clip(min=0).reshape(-1, len(Z)).T
        means = weights.sum(0).clip(min=self.curvature_floor)
        weights = (weights / means[None]).astype(Z.dtype)

        def hessian_row(column: Array) -> Array:
            return Z.t_times(weights * Z.times((xp.arange(k) == column)[:, None].astype(Z.dtype)))

        diagonal = means[:, None] * Z.column_squares(weights).T.clip(min=0) + self.curvature_floor
        crossed = means[:, None, None] * map_sequential(hessian_row, self.block).transpose(2, 0, 1)
        return diagonal.reshape(*shape, k), crossed.reshape(*shape, -1, k), means.reshape(shape)

    def _models(self, theta: Array, lams: Array) -> Model:
        block, k, eps = self.block, len(self.gram), epsilon(self._Z)
        active, eta = self.active[:k], self.rows.predictors(theta)
        score, curvature = self.rows.own_derivatives(eta)
        diagonal, crossed, means = self._parts(curvature)
        stiffness = 2 * lams[:, None, None] * self.penalty[None, None, :k]
        rounding = self.jitter * eps / epsilon(lams) * diagonal[..., block]
        added = rounding + (stiffness + ~active[None, None])[..., block]

        def inverse_root(matrix: Array, added: Array) -> Array:
            return invert_upper(cholesky(matrix + xp.diag(added)).T)

        def scatter(*own: Array) -> Array:
            return self.scatter(*(array.T.squeeze() for array in own))[None]

        root = map_vectorized(partial(map_vectorized, inverse_root), crossed[..., block], added)
        coupling = (root[..., None] * crossed[..., None, :]).sum(-3)
        left = xp.maximum(diagonal - (coupling**2).sum(-2), eps**0.5 * diagonal)
        is_left = xp.at(active)[block].set(False)[None, None]
        near, most = (xp.where(is_left, 1 / (each + stiffness), 0) for each in (left, 0 * left))
        blur = (rounding[..., None] * root**2).sum((2, 3)).max(1)
        flat, scatters = (
            diagonal.reshape(theta.shape),
            map_vectorized(scatter, eta, score, curvature),
        )
        anchors = _Anchors(lams, flat, means.sum(1), scatters, self.is_concave(curvature), theta)
        return _Elimination(anchors, None, None, block, root, coupling, near, most, blur)  # type: ignore[arg-type]


@pytree
class ExactDiagonalTask(ExactSteps, DiagonalTask):
    def residual_goal(self, model: Model, lams: Array, tol: float) -> Array:
        """What is left may lie where only the penalty bends, so the error is far larger than it."""
        assert isinstance(model, _Elimination)
        spread = xp.where(model.near > 0, model.most / model.near, 1).max((1, 2))
        is_solvable = (spread < np.inf) & (model.blur < _MAX_BLUR)
        return xp.where(is_solvable, xp.minimum(tol, tol**0.5 / spread), np.nan)
