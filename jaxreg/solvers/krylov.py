"""Newton's steps by conjugate gradients, for a Hessian that is only multiplied by.

A task supplies a preconditioner, and a lower bound on the Hessian. Rough steps come first. What
they cannot settle, because the bound is too weak, is finished with exact ones.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    while_loop,
)
from jaxreg.linalg import divide, epsilon
from jaxreg.solvers.model import Model, Sharpness, Task
from jaxreg.tracing import Array, pytree, select

_MAX_ROUGH_PRODUCTS, _MAX_EXACT_PRODUCTS = 150, 5000  # in one solve


@pytree
class RoughSteps(Task):
    """A short step that is rough proves nothing, so errors are measured with the lower bound.

    Attributes:
        rough: Z in float32.
    """

    rough: Array = None

    def uses_exact_newton(self, lam_count: int, is_textbook: bool) -> bool:
        return False

    def typical_curvature(self, model: Model) -> Array:
        raise NotImplementedError

    def precondition(self, model: Model, lams: Array, gradient: Array) -> Array:
        return self.rows.centred(model.solve(lams, gradient))

    def solve(self, model: Model, lams: Array, gradient: Array) -> Array:
        return self.precondition(model, lams, gradient)

    def cover(self, model: Model, lams: Array, gradient: Array) -> Array:
        return model.cover(lams, gradient)

    def error(self, model: Model, lams: Array, theta: Array, gradient: Array, step: Array) -> Array:
        return self.relative_size(self.cover(model, lams, gradient), theta, lams)

    def contraction(self, sharpness: Sharpness, step: Array) -> Array:
        return 1.0

    def product(self, theta: Array, lams: Array, rough: Array | None) -> Callable[[Array], Array]:
        times = self.rows.hessian_times(theta, rough)
        stiffness = 2 * lams[:, None] * self.penalty[None]
        return lambda v: self.active[None] * (self.rows.centred(times(v)) + stiffness * v)

    def improve(
        self, model: Model, lams: Array, theta: Array, gradient: Array, step: Array, needed: Array
    ) -> Array:
        precondition = partial(self.precondition, model, lams)
        # The curvature changes along a step by about the share that η does, so no more is useful.
        decrement = (gradient * precondition(gradient)).sum(-1)
        change = xp.sqrt(decrement / self.typical_curvature(model))
        change = change * (not self.rows.family.is_quadratic)
        tol = xp.maximum(xp.clip(change / 4, 1e-4, 0.1), needed)
        product = self.product(theta, lams, self.rough)
        found = _conjugate_gradients(product, precondition, -gradient, tol, _MAX_ROUGH_PRODUCTS)[0]
        return select((found * gradient).sum(-1) < 0, found, step)


@pytree
class ExactSteps(RoughSteps):
    """Only a step from the Hessian at the lane's own θ, which the anchor holds, counts as proof."""

    @property
    def max_width(self) -> int:
        return 1

    def renewal_interval(self, width: int) -> int:
        return 1

    def residual_goal(self, model: Model, lams: Array, tol: float) -> Array:
        """The share of the residual that may be left, for a solution to about `tol`."""
        return tol

    def improve(
        self, model: Model, lams: Array, theta: Array, gradient: Array, step: Array, needed: Array
    ) -> Array:
        return step

    def _solve(self, model: Model, lams: Array, rhs: Array, tol: float) -> Array:
        product = self.product(model.anchor.theta.reshape(rhs.shape), lams, None)  # type: ignore[attr-defined]
        rhs, goal = self.active[None] * self.rows.centred(rhs), self.residual_goal(model, lams, tol)
        found, is_solved = _conjugate_gradients(
            product, partial(self.precondition, model, lams), rhs, goal, _MAX_EXACT_PRODUCTS
        )
        return found * xp.where(is_solved, 1, np.nan)[:, None]

    def solve(self, model: Model, lams: Array, gradient: Array) -> Array:
        return self._solve(model, lams, gradient, epsilon(lams) ** 0.4)

    def cover(self, model: Model, lams: Array, gradient: Array) -> Array:
        return self.solve(model, lams, gradient)

    def error(self, model: Model, lams: Array, theta: Array, gradient: Array, step: Array) -> Array:
        return self.relative_size(step, theta, lams)

    def exact_solve(self, theta: Array, lam: Array, rhs: Array) -> Array:
        return self._solve(self.model_at(theta, lam), lam[None], rhs[None], epsilon(lam) ** 0.7)[0]


def _conjugate_gradients(
    product: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    rhs: Array,
    tol: Array,
    limit: int,
) -> tuple[Array, Array]:
    """For each row of `rhs`; and whether its residual fell by `tol`, which JAX's `cg` hides."""

    def inner(a: Array, b: Array) -> Array:
        return xp.vecdot(a, b)[..., None]

    unit = xp.abs(rhs).max(-1, keepdims=True)  # keeps the squares within float32's range
    rhs = divide(rhs, unit)
    first = precondition(rhs)
    goal = xp.reshape(tol, (-1, 1)) ** 2 * inner(rhs, first)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, size, count = state
        direction = xp.where(size <= goal, 0, direction)
        bent = product(direction)
        bend = inner(direction, bent)
        length = xp.where(bend > 0, size / bend, 0)
        residual = residual - length * bent
        turned = precondition(residual)
        new_size = xp.where((bend > 0) | (size <= goal), inner(residual, turned), np.nan)
        following = turned + divide(new_size, size) * direction
        solution = solution + xp.where(length > 0, length * direction, 0)
        return solution, residual, following, new_size, count + 1

    solution, _, _, size, _ = while_loop(
        lambda state: (state[3] > goal).any() & (state[4] < limit),
        step,
        (xp.zeros_like(rhs), rhs, first, inner(rhs, first), np.int32(0)),
    )
    return unit * solution, (size <= goal)[:, 0]
