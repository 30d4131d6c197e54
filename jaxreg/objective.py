"""The mean loss in θ: its value, gradient and curvature, and each row's pull on its minimum."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from jaxreg import narrow
from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_sequential,
)
from jaxreg.backend.modes import is_tracing
from jaxreg.backend.row_kernels import BLOCK_SIZE
from jaxreg.blocks import is_small, sum_products
from jaxreg.design import weighted_gram
from jaxreg.family import Family
from jaxreg.firth import Jeffreys
from jaxreg.linalg import contract, dot, dot_t, tall_t_dot
from jaxreg.tracing import Array, pytree, replace, static
from jaxreg.unformed import Unformed
from jaxreg.views import row_squares, turn

_WORK_PER_LOSS = 16  # a row's loss at one point takes as long as so many entries of a product


class Passes(Protocol):
    """Rows that can be read only in order, a block at a time."""

    def fold[T](self, step: Callable[..., T], start: T, *args: Any) -> T:
        """Fold `step(carry, rows, *args)` over the blocks; each holds its shares of the whole."""


@pytree
class Rows:
    """A design Z (n, k) with its response. The methods take y and offset of shape (n,).

    Attributes:
        prior: Adds Firth's penalty to the loss.
        columns: Zᵀ, if the products of `narrow` are to be used.
        has_rough_values: The loss, but not its gradient, is computed in float32.
    """

    Z: Array
    y: Array
    shares: Array
    offset: Array
    prior: Jeffreys | None
    family: Family = static()
    columns: Array | None = None
    has_rough_values: bool = static(default=False)

    @property
    def classes(self) -> int:
        """How many η a row has."""
        return 1

    def fold[T](self, step: Callable[..., T], start: T, *args: Any) -> T:
        """As `Passes.fold`, with one block."""
        return step(start, self, *args)

    def _differentiate(self, eta: Array, y: Array, orders: tuple[int, ...], axis: int = -1) -> Any:
        return self.family.differentiate(eta, y, orders, axis, self.has_rough_values)

    def losses(self, eta: Array) -> Array:
        """(n,) Each row's."""
        return self._differentiate(eta, self.y, (0,))[0].ravel()

    def roughly(self) -> Rows:
        """With rough values, if the family bears that. A float64 logarithm is a fifth of a pass."""
        return replace(self, has_rough_values=self.family.has_exact_tails and self.classes == 1)

    def _get_row_axis(self, point_count: int) -> int:
        """The axis of the rows in η at so many points.

        BLAS is faster with the rows last. XLA is faster with them first, unless the last axis
        would then have length 1, and so are sparse products.
        """
        return int(point_count == 1 or not (is_tracing() or isinstance(self.Z, Unformed)))

    def narrow_to_float32(self) -> Rows:
        """With every array in float32. The passes over these rows then run in float32."""
        Z, y, shares, offset = (
            a.astype(np.float32) for a in (self.Z, self.y, self.shares, self.offset)
        )
        return Rows(Z, y, shares, offset, None, self.family)

    def _sum_at[T](self, theta: Array, term: Callable[..., T], *others: Array) -> T:
        """Σ `term(Z, shares, η, y, *others)` over the rows, with η at the B points `theta`."""
        row_axis = self._get_row_axis(len(theta))
        # In XLA, blocks pay for their copying only if several points share them.
        is_whole = len(theta) == 1 and is_tracing()

        def block(Z: Array, shares: Array, *columns: Array) -> T:
            offset, *rest = (column[None] if row_axis else column[:, None] for column in columns)
            if is_whole:
                return term(Z, shares, self._lone_times(theta[0])[None] + offset, *rest)
            return term(
                Z, shares, (dot_t(theta, Z) if row_axis else dot_t(Z, theta)) + offset, *rest
            )

        arrays = (self.Z, self.shares, self.offset, self.y, *others)
        if is_whole:
            return block(*arrays)
        depth = 0 if is_tracing() else _WORK_PER_LOSS * len(theta)
        rows = 0 if isinstance(self.Z, Unformed) else max(BLOCK_SIZE // len(theta), 256)
        return sum_products(block, *arrays, depth=depth, rows=rows)

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        """The mean loss (B,) and its gradient (B, k) at B points, in one pass."""
        row_axis = self._get_row_axis(len(theta))

        def term(Z: Array, shares: Array, eta: Array, y: Array) -> tuple[Array, Array]:
            losses, scores = self._differentiate(eta, y, (0, 1))
            if not row_axis:
                return dot(shares, losses), tall_t_dot(scores * shares[:, None], Z)
            scores = scores * shares[None]
            gradient = self._t_times(scores[0])[None] if is_tracing() else dot(scores, Z)
            return dot(losses, shares), gradient

        loss, gradient = self._sum_at(theta, term)
        if self.prior is None:
            return loss, gradient
        penalty, penalty_gradient = map_sequential(self._differentiate_prior, theta)
        return loss + penalty, gradient + penalty_gradient

    def expand(self, theta: Array) -> tuple[Array, Array, tuple[Array, Array, Array]]:
        """At one point (k,): the mean loss, its gradient, and `row_derivatives`."""
        eta = self.times(theta) + self.offset
        losses, score, curvature = self._differentiate(eta, self.y, (0, 1, 2))
        return dot(self.shares, losses), self._t_times(self.shares * score), (eta, score, curvature)

    def shortfall(
        self, theta: Array, slack: Array, shifts: Array, base: Array, drift: Array, reach: Array
    ) -> Array:
        """(B,) The mean of `reach` times what `slack` · curvature lacks of base + shift · drift."""
        row_axis = self._get_row_axis(len(theta))
        shifts = shifts[:, None] if row_axis else shifts[None]

        def term(Z: Array, shares: Array, eta: Array, y: Array, *rows: Array) -> Array:
            base, drift, reach = rows
            lost = xp.maximum(base + drift * shifts - slack * self.family.curvature(eta, y), 0)
            return contract(shares * reach.ravel(), lost, 0, row_axis)

        return self._sum_at(theta, term, base, drift, reach)

    def times(self, theta: Array) -> Array:
        """η, less the offset."""
        if self.columns is not None:
            return narrow.combine(self.columns, theta)
        return dot(self.Z, theta)

    def _lone_times(self, theta: Array) -> Array:
        """`times` on every core, as in `_t_times`. A `vmap` of it would be no matrix product."""
        if self.columns is not None or isinstance(self.Z, Unformed) or is_small(self.Z):
            return self.times(theta)
        return (self.Z * theta[None]).sum(1)

    def _t_times(self, scores: Array) -> Array:
        if isinstance(self.Z, Unformed) or not is_tracing():
            return dot(scores, self.Z)
        if self.columns is None:  # XLA's sum uses every core; its product with a vector, one
            return (scores[:, None] * self.Z).sum(0)
        return dot(self.columns, scores)

    def _differentiate_prior(self, theta: Array) -> tuple[Array, Array]:
        """Firth's penalty and its gradient, by the chain rule through each row's curvature."""
        assert self.prior is not None
        eta = self.times(theta) + self.offset
        curvature, curvature_slope = self.family.differentiate(eta, self.y, (2, 3))
        penalty, gradient = self.prior.differentiate(self.Z, self.shares * curvature)
        return penalty, self._t_times(gradient * self.shares * curvature_slope)

    def row_derivatives(self, theta: Array) -> tuple[Array, Array, Array]:
        """Each row's η, score and curvature (n,) at one point."""
        eta = self.times(theta) + self.offset
        score, curvature = self.family.differentiate(eta, self.y, (1, 2))
        return eta, score, curvature

    def compute_curvatures(self, theta: Array) -> Array:
        """(B, classes, n) `Family.curvature` at B points."""
        return self.family.curvature(self.predictors(theta), self._across(self.y)[None], 1)

    def _by_class(self, theta: Array) -> Array:
        return theta.reshape(*theta.shape[:-1], self.classes, -1)

    def _across(self, column: Array) -> Array:
        """(classes, n) From y or the offset."""
        return column.reshape(len(self.Z), -1).T

    def predictors(self, theta: Array, rough: Array | None = None) -> Array:
        """η (B, classes, n) at B points. `rough` is a copy of Z in float32, to compute in."""
        Z = self.Z if rough is None else rough
        offset = self._across(self.offset)[None].astype(Z.dtype)
        return dot_t(self._by_class(theta).astype(Z.dtype), Z) + offset

    def own_derivatives(self, eta: Array) -> tuple[Array, Array]:
        """The loss's first and second derivative in each entry of η (B, classes, n)."""
        return self._differentiate(eta, self.y[None, None], (1, 2))

    def bend(self, eta: Array, y: Array, axis: int = 0) -> Callable[[Array], Array]:
        """The product of each row's curvature with a change in its η, with classes on `axis`."""
        return self.family.linearize_score(eta, y, axis)

    def hessian_times(self, theta: Array, rough: Array | None = None) -> Callable[[Array], Array]:
        """The product of the Hessian at each of B points with a vector, without the matrix."""
        Z = self.Z if rough is None else rough
        bend = self.bend(self.predictors(theta, Z), self._across(self.y)[None].astype(Z.dtype), 1)
        shares = self.shares[None, None].astype(Z.dtype)

        def product(v: Array) -> Array:
            change = dot_t(self._by_class(v).astype(Z.dtype), Z)
            return dot(shares * bend(change), Z).reshape(v.shape).astype(v.dtype)

        return product

    def scatter(self, eta: Array, score: Array, curvature: Array, noise: Array) -> Array:
        """The sum of the squares of the terms that make up one entry of the gradient."""
        # The rounding of η reaches the score through the curvature.
        terms = self.shares * (xp.abs(score) + curvature * xp.abs(eta) + noise)
        return xp.vecdot(terms, terms)

    def centred(self, theta: Array) -> Array:
        """θ (..., k) without its part in the directions that the loss never depends on."""
        return theta

    def gauge(self, diagonal: Array) -> Array:
        """What makes a Hessian with this `diagonal` regular in those directions, and no others."""
        return 0

    def gram(self, weights: Array) -> Array:
        """Zᵀ diag(shares · weights) Z, in the precision of Z."""
        weights = (self.shares * weights).astype(self.Z.dtype)
        if self.columns is not None:
            return narrow.gram(self.columns, weights)
        return weighted_gram(self.Z, weights)

    def hessian(self, eta: Array, curvature: Array | None = None) -> Array:
        """Zᵀ W Z: `jax.hessian`'s matrix, at the cost of one matrix product.

        `curvature` is that at η, if it is at hand.
        """
        return self.gram(self.family.curvature(eta, self.y) if curvature is None else curvature)

    def full_hessian(self, theta: Array) -> Array:
        """With the prior's part, which costs k times as much; the solvers do without it."""
        hessian = self.hessian(self.times(theta) + self.offset)
        if self.prior is None:
            return hessian
        _, product = jax.linearize(lambda theta: self._differentiate_prior(theta)[1], theta)
        return hessian + map_sequential(product, xp.eye(len(theta), dtype=theta.dtype))

    def pulls(self, eta: Array, root: Array, pull: Array) -> tuple[Array, Array]:
        """What `left_out` needs, in a form that is smooth in log λ; and each row's leverage.

        Args:
            root: R, with R Rᵀ the inverse of the objective's Hessian.
            pull: The gradient of the penalty.
        """
        Z = self.Z
        reach = row_squares(turn(Z, root.astype(Z.dtype))).clip(min=np.finfo(Z.dtype).tiny)
        drift = dot(Z, dot(root, dot(pull, root)).astype(Z.dtype))
        leverage = self.shares * self.family.curvature(eta, self.y) * reach
        return xp.concatenate([xp.log(reach)[None], drift[None]]).astype(eta.dtype), leverage

    def left_out(self, eta: Array, pulls: Array) -> Array:
        """Each row's η after one Newton step on the other rows."""
        score, curvature = self.family.differentiate(eta, self.y, (1, 2))
        return eta + step_without_row(score, curvature, self.shares, xp.exp(pulls[0]), pulls[1])


def step_without_row(
    score: Array, curvature: Array, shares: Array, reach: Array, drift: Array
) -> Array:
    """The change in each row's η from one Newton step on the other rows; exact for least squares.

    Args:
        reach: zᵀ H⁻¹ z, for the row z and the Hessian H.
        drift: zᵀ H⁻¹ times the penalty's gradient, if the objective is a mean: with a row fewer,
            the others then count for more against the penalty.
    """
    return shares * (score * reach + drift) / (1 - shares * curvature * reach)
