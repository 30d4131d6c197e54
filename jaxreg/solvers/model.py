"""The quadratic model that the iterative solvers step with, and the tests that stop them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.modes import is_tracing
from jaxreg.lapack import cholesky
from jaxreg.linalg import (
    Pencil,
    cholesky_solve,
    divide,
    dot,
    epsilon,
    factor_pencil,
    inverse_norm,
    length,
    probe,
)
from jaxreg.objective import Passes, Rows
from jaxreg.probing import Null
from jaxreg.status import Status
from jaxreg.tracing import Array, pytree, replace

# The relative error in the coefficients that default settings promise.
ACCURACY = {np.dtype(np.float64): 1e-6, np.dtype(np.float32): 1e-3}
DEFAULT_MAX_ITER = {"closed_form": 0, "auto": 1000, "newton": 200, "gradient_descent": 10_000}
# Up to either, a Hessian costs less than the further passes that doing without one would take.
_MAX_CHEAP_ORDER, _MAX_CHEAP_HESSIAN_WORK = 12, 2e7
RUNNING = -1  # in place of a `Status`, until the solver stops


@dataclass(frozen=True)
class Settings:
    """The choices that shape the compiled code."""

    solver: str
    max_iter: int
    history: bool = False
    optimizer: Any = None
    refine: bool = False
    gives_up: bool = False  # a sweep leaves the smaller λ alone once one has run out of steps

    def with_factor(self, is_quadratic: bool) -> Settings:
        """In place of those for products alone."""
        is_direct = is_quadratic and self.solver == "auto"
        return replace(self, solver="closed_form", max_iter=0) if is_direct else self

    @property
    def history_length(self) -> int:
        return self.max_iter + 1 if self.history else 0


@pytree
class Outcome:
    """Where a solver stopped, with one leading axis for λ. `history` is (max_iter + 1,) or (0,)."""

    theta: Array
    value: Array
    status: Array
    n_iter: Array
    history: Array


@pytree
class Iterate:
    """The state of Newton's method at one λ, or with a leading axis at a batch of them.

    Attributes:
        n_iter: −1 until the starting point has been evaluated.
        length: The fraction of the full step to try next; 0 to evaluate θ again.
        lost: `Task.lost`; NaN if not yet measured.
        is_exact: The model's Hessian was taken at this θ and λ.
        exact_size: The size of the step when that last held.
    """

    theta: Array
    value: Array
    gradient: Array
    status: Array
    n_iter: Array
    history: Array
    length: Array
    lost: Array
    is_exact: Array
    exact_size: Array

    @property
    def running(self) -> Array:
        return self.status == RUNNING


@pytree
class Anchor:
    """The Hessian of the mean loss at the iterate of one λ.

    Attributes:
        curvature: (n,) Each row's part in `hessian`.
        scatter: The root sum of squares of the terms that make up one entry of the gradient.
        is_concave: Some row's curvature is negative.
    """

    lam: Array
    hessian: Array
    curvature: Array
    scatter: Array
    is_concave: Array


@pytree
class Model:
    """The objective's Hessian as a linear function of λ, exact at `anchor`.

    Attributes:
        drift: (n,) The change in each row's curvature per unit of λ.
    """

    anchor: Anchor
    drift: Array
    pencil: Pencil

    def solve(self, lams: Array, gradient: Array) -> Array:
        return self.pencil.solve(lams - self.anchor.lam, gradient)

    def cover(self, lams: Array, gradient: Array) -> Array:
        """`solve` with a lower bound on the Hessian, if the model is only a preconditioner."""
        raise NotImplementedError

    def error(self, lams: Array) -> Array:
        return self.pencil.error(lams - self.anchor.lam)


@pytree
class Sharpness:
    """What a model can resolve, at each of B values of λ.

    Attributes:
        tol: The relative step that counts as zero: the caller's, or what rounding allows.
        softness: ‖H⁻¹‖, with H scaled by its diagonal.
        is_blurred: Rounding dominates the model, so a short step proves nothing.
    """

    tol: Array
    softness: Array
    is_blurred: Array


@pytree
class Task:
    """One target of a reduced problem: minimise the mean loss + λ Σ penalty · θ².

    Attributes:
        active: (k,) The entries of θ that may move.
        row_lengths: (n,) The squared length of each row of Z; None if there is no `gram` matrix.
        units: (k,) The length, in the caller's units, of a unit step in each θ.
        scale: The natural size of η.
        curvature: A row's largest, or a typical one if there is no largest.
        tol: The relative step at which to stop.
        ceiling: A start with a higher objective is dropped for `start`.
        float32_rows: A copy of `rows`, if the first steps are to be taken in float32.
    """

    rows: Rows
    gram: Array
    penalty: Array
    active: Array
    row_lengths: Array
    units: Array
    scale: Array
    resolution: Array
    curvature: Array
    null: Null
    start: Array
    tol: Array
    ceiling: Array = np.inf
    float32_rows: Rows | None = None

    tol_factor: ClassVar[float] = 1
    min_contraction: ClassVar[float] = 1e-4  # the least that `contraction` returns

    @property
    def max_width(self) -> int:
        """Enough λ for efficient matrix products, and few enough to share a Hessian."""
        return 8

    @property
    def nodes(self) -> int:
        """The solutions that the next group's starting points are extrapolated from."""
        return 6

    @property
    def passes(self) -> Passes:
        return self.rows

    @property
    def accuracy(self) -> float:
        return ACCURACY[self.gram.dtype]

    @property
    def jitter(self) -> float:
        """The relative rounding error of a Hessian; added to its diagonal to keep it definite."""
        eps = epsilon(self.gram)
        return max(
            4 * len(self.penalty) ** 0.5 * eps, 0 if self.rows.family.is_vetted else eps**0.8
        )

    @property
    def domain_status(self) -> Array:
        """The status of an iterate at the edge of the region where the loss is finite."""
        return np.int32(Status.PRECISION if self.rows.family.is_vetted else Status.NOT_FINITE)

    @property
    def slack(self) -> Array:
        """How far a model may overstate the curvature at convergence: the error is below
        2 · slack · tol."""
        return xp.clip(self.accuracy / (20 * self.tol), 10, 500)

    def evaluate(self, theta: Array, lams: Array) -> tuple[Array, Array]:
        """The objective (B,) and its gradient (B, k), as `Rows.evaluate`."""
        return self.penalised(*self.rows.evaluate(theta), theta, lams)

    def try_points(self, theta: Array, lams: Array, moving: Array) -> tuple[Array, Array]:
        """`evaluate`, where only the `moving` lanes will be read."""
        return self.evaluate(theta, lams)

    def is_float32_accurate(self, model: Model) -> Array:
        """Whether the problem is well enough conditioned for `evaluate_approximately` to help."""
        return False

    def evaluate_approximately(self, theta: Array, lams: Array) -> tuple[Array, Array]:
        """`evaluate` in float32, for a θ that float32 holds exactly."""
        raise NotImplementedError

    def penalised(
        self, loss: Array, gradient: Array, theta: Array, lams: Array
    ) -> tuple[Array, Array]:
        pull = lams[..., None] * (self.penalty * theta)
        return loss + xp.vecdot(pull, theta), self.active * (gradient + 2 * pull)

    def noise(self, value: Array) -> Array:
        """The size of the terms whose rounding the objective's `value` has."""
        return abs(value) + self.null.value_noise

    def is_flat(self, value: Array, gradient: Array, step: Array) -> Array:
        """Whether the decrease that Newton's `step` predicts is lost in the value's rounding."""
        return -xp.vecdot(gradient, step) <= 16 * epsilon(value) * self.noise(value)

    def model_cost(self, width: int) -> float:
        """The time of a new model, in passes over the data for `width` values of λ."""
        n, k = len(self.rows.Z), len(self.penalty)
        return (n * k**2 / 2 + (5 if width > 1 else 0.5) * k**3) / (n * (k + 40) * (width + 5))

    def uses_exact_newton(self, lam_count: int, is_textbook: bool) -> bool:
        """Whether each λ is solved alone, with a new Hessian at every step."""
        if self.rows.prior is not None:  # the Hessian omits Firth's penalty, so secants are needed
            return False
        n, k = len(self.rows.Z), len(self.penalty)
        is_cheap = k <= _MAX_CHEAP_ORDER or n * k**2 + k**3 <= _MAX_CHEAP_HESSIAN_WORK
        return is_textbook or (lam_count == 1 and is_cheap)

    def renewal_interval(self, width: int) -> int:
        """The steps that one model serves for."""
        return round(5 + (1.5 if width > 1 else 0.3) * self.model_cost(width) ** 0.5)

    def first_model(self, lams: Array, is_wanted: bool) -> tuple[Model, bool]:
        """A model that needs no pass over the data, and whether it is more than a placeholder."""
        curvature = self.null.curvature
        curvatures, scatter = xp.full_like(self.rows.y, curvature), curvature * self.resolution
        anchor = Anchor(lams[0], curvature * self.gram, curvatures, scatter, np.False_)
        if is_wanted:
            return self.model(anchor), True
        return Model(anchor, curvatures, Pencil(anchor.hessian, self.penalty, is_rough=True)), False

    def make_placeholder(self, make_model: Callable[[], Model]) -> Model:
        """A model of zeros, to be renewed before any step. A traced loop needs its shapes."""
        if is_tracing():
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(make_model))
        zero = self.tol * 0
        return Model(Anchor(zero, zero, zero, zero, np.False_), zero, Pencil(zero, None, True))

    def renew(
        self, model: Model, theta: Array, lams: Array, running: Array
    ) -> tuple[Model, Array, Array]:
        """A model for the `running` lanes, those at which it is exact, and `lost` or NaN."""
        lane = xp.arange(len(lams))
        # Anchoring at the two ends in turn keeps the running λ between the last two anchors.
        first, last = xp.where(running, lane, len(lams)).min(), xp.where(running, lane, 0).max()
        chosen = xp.where(model.anchor.lam >= lams[first], last, first)
        anchor = self.next_anchor(model.anchor, theta[chosen], lams[chosen], lams[-1])
        model = self.model(anchor, model.anchor if len(lams) > 1 else None)
        return model, lane == chosen, xp.full_like(lams, np.nan)

    def next_anchor(self, last: Anchor, theta: Array, lam: Array, least_lam: Array) -> Anchor:
        """The one after the `last`, for a group that goes down to `least_lam`."""
        return self.exact_anchor(theta, lam)

    def exact_anchor(self, theta: Array, lam: Array) -> Anchor:
        eta, score, curvature = self.rows.row_derivatives(theta)
        scatter = self.scatter(eta, score, curvature)
        return Anchor(
            lam, self.hessian(eta, curvature), curvature, scatter, self.is_concave(curvature)
        )

    def hessian(self, eta: Array, curvature: Array) -> Array:
        """That of the mean loss, made regular in the directions that the loss ignores."""
        hessian = self.rows.hessian(eta, curvature)
        return hessian + self.rows.gauge(hessian.diagonal()) if self.rows.classes > 1 else hessian

    def is_concave(self, curvature: Array) -> Array:
        if self.rows.family.is_vetted:
            return np.False_
        return curvature.min() < -(epsilon(curvature) ** (1 / 3)) * self.null.curvature

    def model_at(self, theta: Array, lam: Array) -> Model:
        return self.model(self.exact_anchor(theta, lam))

    def scatter(self, eta: Array, score: Array, curvature: Array) -> Array:
        return xp.sqrt(self.rows.scatter(eta, score, curvature, self.null.score_noise))

    @property
    def curvature_floor(self) -> Array:
        """Keeps the Hessian's diagonal from zero where the loss has saturated, or is flat."""
        return (
            epsilon(self.gram) ** 3 if self.rows.family.is_vetted else 0.01
        ) * self.null.curvature

    def diagonal(self, anchor: Anchor) -> Array:
        return anchor.hessian.diagonal() + self.curvature_floor

    def model(self, anchor: Anchor, other: Anchor | None = None) -> Model:
        """The line through two anchors. Without `other`, the model serves one λ only."""
        added = self.jitter * self.diagonal(anchor) + 2 * anchor.lam * self.penalty + ~self.active
        is_active = self.active[:, None] & self.active[None]
        matrix = is_active * anchor.hessian + xp.diag(added)
        if other is None:
            pencil = factor_pencil(matrix, None, is_rough=True)
            return Model(anchor, xp.zeros_like(anchor.curvature), pencil)
        gap = other.lam - anchor.lam
        is_apart = (xp.abs(gap) > 1e-3 * anchor.lam) & xp.isfinite(other.hessian.sum())
        slope, drift = (
            xp.where(is_apart, (far - near) * divide(1, gap), 0)
            for far, near in ((other.hessian, anchor.hessian), (other.curvature, anchor.curvature))
        )
        slope = slope * is_active + xp.diag(2 * self.penalty)
        return Model(anchor, drift, factor_pencil(matrix, slope, is_rough=True))

    def solve(self, model: Model, lams: Array, gradient: Array) -> Array:
        """The inverse Hessian that steps are taken with, applied to `gradient` (B, k)."""
        return model.solve(lams, gradient)

    def cover(self, model: Model, lams: Array, gradient: Array) -> Array:
        """The same for the Hessian that errors are measured with."""
        return self.solve(model, lams, gradient)

    def error(self, model: Model, lams: Array, theta: Array, gradient: Array, step: Array) -> Array:
        """The relative distance to the minimum, if the model is sound."""
        return self.relative_size(step, theta, lams)

    def lost(self, model: Model, lams: Array, theta: Array) -> Array:
        """(B,) How much less curvature θ has than the model says, given the `slack`."""
        # The squared length of each row, in the scaling that `softness` is measured in.
        reach = self.row_lengths * xp.where(self.active, 1 / self.diagonal(model.anchor), 0).max()
        shifts, base = lams - model.anchor.lam, model.anchor.curvature
        return self.measure_shortfall(theta, self.slack, shifts, base, model.drift, reach)

    def measure_shortfall(self, theta: Array, *arrays: Array) -> Array:
        return self.rows.shortfall(theta, *arrays)

    def improve(
        self, model: Model, lams: Array, theta: Array, gradient: Array, step: Array, needed: Array
    ) -> Array:
        """A better step, once one is to be taken. The error should fall by the factor `needed`."""
        return step

    def exact_solve(self, theta: Array, lam: Array, rhs: Array) -> Array:
        """The objective's inverse Hessian at θ, applied to `rhs` (k,), to full precision."""
        hessian = self.rows.full_hessian(theta)
        hessian = hessian + self.rows.gauge(hessian.diagonal())
        factor = cholesky(hessian + xp.diag(2 * lam * self.penalty + ~self.active))
        return cholesky_solve(factor, rhs)

    def relative_size(self, step: Array, theta: Array, lams: Array) -> Array:
        damping = 1 + (2 * lams / self.null.curvature)[..., None] * self.penalty
        return relative_size(step, theta, self.resolution / damping, self.units)

    def sharpness(self, model: Model, theta: Array, lams: Array) -> Sharpness:
        scale = xp.broadcast_to(self.active * xp.sqrt(self.diagonal(model.anchor)), theta.shape)
        softness = inverse_norm(partial(self.cover, model, lams), scale)
        direction = (self.active * probe(theta)).reshape((1,) * (theta.ndim - 1) + (-1,))
        noise = epsilon(theta) * model.anchor.scatter * direction
        rounding = self.relative_size(self.cover(model, lams, noise), theta, lams)
        tol = xp.maximum(self.tol_factor * self.tol, xp.fmin(4 * rounding, self.accuracy / 4))
        is_sharp = (self.jitter * softness < 0.5) & (rounding <= self.accuracy / 4)
        return Sharpness(tol, softness, ~is_sharp)

    def contraction(self, sharpness: Sharpness, step: Array) -> Array:
        """A bound on the error that an exact Newton step leaves, as a share of the step.

        No row's curvature changes by a larger share than its η changes in size (Bach, 2010).
        """
        growth = self.rows.family.growth
        if self.rows.prior is not None or growth is None:
            return 1.0
        change = (
            growth
            * xp.sqrt(self.row_lengths.max())
            * length(step)
            * xp.sqrt(len(self.penalty) * sharpness.softness)
        )
        return xp.clip(change + self.jitter * sharpness.softness, self.min_contraction, 1)

    def is_vanishing(self, value: Array, lams: Array) -> Array:
        """Whether an unpenalised likelihood is running off to a perfect fit."""
        is_tiny = value < epsilon(value) ** 1.5 * self.null.value
        return is_tiny & (lams == 0) & self.rows.family.has_classes


def relative_size(change: Array, theta: Array, resolution: Array, units: Array) -> Array:
    """‖change‖ / ‖θ‖: the larger of its values in θ's units and in the caller's.

    A relative error means nothing at θ = 0, so θ counts as at least a tenth of its `resolution`.
    """
    size, weights = xp.maximum(abs(theta), resolution / 10), units * units
    plain = divide(xp.vecdot(change, change), xp.vecdot(size, size))
    scaled = divide(dot(change * change, weights), dot(size * size, weights))
    return xp.sqrt(xp.maximum(plain, scaled))
