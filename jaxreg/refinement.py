"""Iterative refinement of least squares, with residuals in extended precision.

Large residuals cost an ordinary solver the square of the condition number; this wins that back.
"""

from functools import partial

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    while_loop,
)
from jaxreg.blocks import fold_rows, is_small
from jaxreg.compensated import Pair, add, multiply, power_of_two, split
from jaxreg.compiling import jit
from jaxreg.lapack import cholesky
from jaxreg.linalg import cholesky_solve, dot, epsilon, inverse_norm, norm, t_dot
from jaxreg.problem import Problem, problem_on_device
from jaxreg.reduction import Reduced
from jaxreg.solution import Solution
from jaxreg.status import Status
from jaxreg.tracing import Array, branch, replace, select

_MAX_ROUNDS = 6
# A round costs twice the fit, so large data gets one only if it would have fewer digits than this.
_LARGE_DATA_ERROR = 1e-12


def refine(solution: Solution, problem: Problem, reduced: Reduced) -> Solution:
    """Refine the one fit in `solution`, which has λ = 0."""

    def refined() -> Solution:
        return _refine(solution, problem_on_device(problem), reduced)

    if is_small(problem.X, problem.y):
        return refined()
    return branch(_is_accurate(solution, reduced), lambda: solution, refined)


def _solver_error(reduced: Reduced, factor: Array) -> Array:
    """The relative error in θ of one solve, which is also the factor that a round gains."""
    condition = inverse_norm(partial(cholesky_solve, factor), xp.ones_like(factor[0]))
    return epsilon(factor) * condition + reduced.basis.blur.max()


@jit()
def _is_accurate(solution: Solution, reduced: Reduced) -> Array:
    error = _solver_error(reduced, cholesky(reduced.gram))
    return (error <= _LARGE_DATA_ERROR) | (solution.status[0] > Status.MAX_ITER)


def _residual_sums(problem: Problem, weights: Array, shift: Array, params: Pair) -> Pair:
    """[1, X − shift]ᵀ W r, of shape (p + 1, targets), and rᵀ W r, for the residuals r."""

    def add_rows(sums: tuple[Pair, Array], X: Array, w: Array, *response: Array) -> tuple:
        design = split(X, w, shift, 33 if len(X) <= 512 else 30)  # short sums leave bits to spare
        y, offset = (xp.where(w[:, None] > 0, array, 0) for array in response)
        residual = add(y, -offset, *(-part for part in design.dot(params)))
        weighted = multiply(w[:, None], residual)
        squares = (w[:, None] * residual[0] ** 2).sum(0)
        return add(*sums[0], *design.t_dot(weighted)), sums[1] + squares

    def merge(_: tuple, parts: tuple) -> tuple:
        (high, low), squares = parts
        return add(*high, low.sum(0)), squares.sum(0)

    zeros, rows = xp.zeros_like(params[0]), (problem.X, weights, problem.y, problem.offset)
    (gradient, _), squares = fold_rows(add_rows, ((zeros, zeros), zeros[0]), *rows, merge=merge)
    return gradient, squares


@jit()
def _refine(solution: Solution, problem: Problem, reduced: Reduced) -> Solution:
    weights = problem.weights / power_of_two(problem.weights, 0)  # shares would be rounded
    # Without an intercept, any rounding in the level would act as one.
    keep = xp.at(xp.ones((len(reduced.shift) + 1, 1)))[0].set(problem.intercept)
    shift, transform = problem.intercept * reduced.shift, keep * reduced.basis.transform
    factor, start = cholesky(reduced.gram), keep * solution.params[0].T
    contraction = 8 * _solver_error(reduced, factor)
    tolerance = epsilon(factor) if is_small(problem.X, problem.y) else _LARGE_DATA_ERROR
    at_zero = split(xp.zeros_like(shift)[None], xp.ones(1), shift)
    reach = norm(
        xp.at(transform)[0].add(-dot(shift, transform[1:]))
    )  # of θ's errors, in each param

    def one_round(state: tuple) -> tuple:
        params, _, _, first_size, _, count, _ = state
        gradient, squares = _residual_sums(problem, weights, shift, params)
        gradient = t_dot(gradient, transform) / weights.sum()
        step = cholesky_solve(factor, gradient)
        params, size = add(*params, dot(transform, step.T)), norm(step)
        loss = (squares / weights.sum() - (gradient * step).sum(-1)).clip(min=0)
        intercept = at_zero.dot(params)[0][0]
        # No rounding of the fitted values could show an error below the floor.
        floor = epsilon(step) * reach[:, None] * reduced.scale[None]
        goal = tolerance * xp.maximum(xp.abs(xp.at(params[0])[0].set(intercept)), floor)
        goes_on = (contraction * reach[:, None] * size[None] > goal).any()
        first_size = xp.where(count == 0, size, first_size)
        return params, intercept, loss, first_size, size, count + 1, goes_on

    zeros = xp.zeros_like(start[0])
    (params, _), intercept, loss, first_size, size, _, _ = while_loop(
        lambda state: state[-1] & (state[-2] < _MAX_ROUNDS),
        one_round,
        ((start, xp.zeros_like(start)), zeros, zeros, zeros, zeros, 0, True),
    )
    params = xp.at(params)[0].add(dot(reduced.shift - shift, params[1:]))
    refined = (params.T, intercept, loss)
    kept = (solution.params[0], solution.intercept[0], solution.loss[0])
    params, intercept, loss = select(size <= first_size, refined, kept)
    return replace(solution, params=params[None], intercept=intercept[None], loss=loss[None])
