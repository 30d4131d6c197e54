"""Solve a problem at many λ, under any of JAX's transformations or none."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg import batching, implicit
from jaxreg.backend import xp
from jaxreg.backend.modes import suspend_tracing
from jaxreg.least_norm import least_norm
from jaxreg.linalg import dot
from jaxreg.problem import Problem, least_lam, problem_on_device
from jaxreg.reduction import Reduced, reduce
from jaxreg.refinement import refine
from jaxreg.routes import can_fall_back
from jaxreg.solution import Solution, solve_reduced
from jaxreg.solvers.model import Settings
from jaxreg.status import Status
from jaxreg.tracing import (
    Array,
    detach,
    is_staging,
    is_traced,
    least_of_lanes,
    pytree,
    replace,
)


@pytree
class Common:
    """What all λ share: the shift in `params`, and the directions from `solve_reduced`.

    Attributes:
        reduced: Without its rows, if it was made under a transformation and is smaller than y.
    """

    shift: Array
    directions: Array
    reduced: Reduced | None


@dataclass(frozen=True)
class _Solver:
    settings: Settings

    def reduce(self, problem: Problem, lams: Array) -> Reduced:
        is_direct = self.settings.solver == "closed_form"
        return reduce(problem, lams, keep_rows=not is_direct, is_direct=is_direct)

    def __call__(self, shared: tuple[Any, Any, Array], lams: Array) -> tuple[Solution, Common]:
        problem, reduced, tol = shared
        kept = None
        if reduced is None:
            reduced = self.reduce(problem, lams)
            if (len(reduced.shift) + 1) * len(reduced.gram) <= len(problem.y):
                kept = replace(reduced, rows=None, start=None)
        solution, directions = solve_reduced(
            reduced, lams, tol, replace(self.settings, refine=False)
        )
        if self.settings.refine:
            solution = refine(solution, problem, reduced)
        # The basis picks the least penalty, which is the least norm only if the penalty is plain.
        if problem is not None and not problem.penalty.is_plain:
            params = least_norm(solution.params, problem, reduced.shift, lams, solution.is_unique)
            intercept = xp.where(solution.is_unique, solution.intercept, np.nan)
            solution = replace(solution, params=params, intercept=intercept)
        return solution, Common(reduced.shift, directions, kept)

    def working_set(
        self, shared: tuple[Any, Any, Array], is_batched: Any, are_batched: Any
    ) -> int | None:
        if not any(jax.tree.leaves(is_batched)):
            return None
        problem, flags = shared[0], is_batched[0]
        if (
            self.settings.solver == "closed_form"
            and problem is not None
            and not any(jax.tree.leaves((flags.X, flags.weights, flags.penalty)))
        ):
            return 3 * problem.y.size
        return 3 * sum(leaf.size for leaf in jax.tree.leaves(shared))


def _reduce_now(solver: _Solver, problem: Problem, lams: Array) -> Reduced:
    """Reduce concrete data at once, even inside a caller's `jit`, in the precision that it has."""
    lowest = least_of_lanes(least_lam(lams)) if is_traced(lams) else lams
    if is_traced(lowest):
        lowest = np.zeros((), problem.dtype)
    with suspend_tracing(), jax.enable_x64(problem.X.dtype == np.float64):
        reduced = solver.reduce(problem, lowest)
        if problem.X.dtype == problem.dtype:
            return reduced
        with np.errstate(over="ignore"):  # data out of float32's range already has its status
            return jax.tree.map(
                lambda a: np.asarray(a, problem.dtype if a.dtype == np.float64 else a.dtype),
                reduced,
            )


def needs_rows(problem: Problem, reduced: Reduced) -> bool:
    """Whether it may take the rows to choose among equally good coefficients."""
    unique = reduced.basis.unique
    return not problem.penalty.is_plain and (is_traced(unique) or not np.asarray(unique).all())


def solve(
    problem: Problem, lams: Array, tol: Array, settings: Settings, reduced: Reduced | None = None
) -> tuple[Solution, Common, Reduced | None]:
    """The fits at `lams`, of shape (L, 1) or (L, targets), and the reduced problem if concrete.

    `reduced` saves reducing the problem, if it is at hand.
    """
    solver = _Solver(settings)
    fixed, fixed_lams, tol = detach((problem, lams, tol))
    if reduced is None and not is_traced(fixed):
        reduced = _reduce_now(solver, fixed, fixed_lams)
    data = None
    if (
        settings.refine
        and reduced is not None
        and not (is_staging() or needs_rows(problem, reduced))
    ):
        data = fixed  # it goes to the device only if it needs refining
    elif settings.refine or reduced is None or needs_rows(problem, reduced):
        data = problem_on_device(fixed)
    solution, common = batching.run(solver, (data, reduced, tol), fixed_lams)
    if _needs_factor(problem, solution.status):
        return _solve_by_factor(problem, lams, tol, settings, common.shift)
    if is_traced(problem, lams):
        params = implicit.attach(solution, common.shift, problem, lams, reduced)
        solution = replace(solution, params=params)
    return solution, common, reduced


def _needs_factor(problem: Problem, status: Array) -> bool:
    if not problem.is_matrix_free or is_traced(status):
        return False
    return bool((np.asarray(status) == Status.PRECISION).any()) and can_fall_back(problem)


def _solve_by_factor(
    problem: Problem, lams: Array, tol: Array, settings: Settings, shift: Array
) -> tuple[Solution, Common, Reduced | None]:
    """With `params` about the `shift` of the products, which the caller may hold."""
    settings = settings.with_factor(problem.family.is_quadratic)
    solution, common, reduced = solve(replace(problem, is_matrix_free=False), lams, tol, settings)
    params = xp.asarray(solution.params)
    params = xp.at(params)[..., 0].add(dot(params[..., 1:], shift - common.shift))
    return replace(solution, params=params), replace(common, shift=shift), reduced
