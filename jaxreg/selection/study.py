"""A problem that is to be scored along λ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxreg import core
from jaxreg.backend.modes import needs_accelerator
from jaxreg.blocks import BLOCK_NUMBERS
from jaxreg.compiling import jit
from jaxreg.linalg import dot, dot_t
from jaxreg.problem import Problem, problem_on_device
from jaxreg.reduction import Reduced, Totals, closest_theta, reduce, scaled_theta
from jaxreg.sharding import readable, shares_host_memory
from jaxreg.solution import Solution
from jaxreg.solvers.model import Settings
from jaxreg.status import Status
from jaxreg.threads import map_side_by_side
from jaxreg.tracing import Array, detach, is_staging, is_traced

# A refit gives only a score, whose error is a small part of that in its coefficients.
_REFIT_TOL = 3e-6
_MIN_PARALLEL_SIZE = 2**17  # smaller refits would only wait for the interpreter's lock


@dataclass(frozen=True)
class Recipe:
    """How scores are made. `method` is "loo", "gcv", "evidence", "alo" or "folds"."""

    method: str
    scoring: str
    per_target: bool
    settings: Settings


@dataclass(frozen=True)
class Study:
    """A problem that nothing differentiates, and what its refits can share.

    Attributes:
        is_eager: No transformation is in the way, so steps can be chosen by their values.
        totals: Of the whole problem.
        guide: (L, targets, n) η, less the offset, along the whole path. Refits follow it. If the
            problem is matrix-free, the shift and `params` instead.
    """

    problem: Problem
    tol: Array
    recipe: Recipe
    is_eager: bool
    totals: Totals | None = None
    guide: Array | None = None

    @staticmethod
    def of(problem: Problem, tol: Array, lams: Array | None, recipe: Recipe) -> Study:
        problem, tol, lams = detach((problem, tol, lams))
        is_eager = not (is_traced(problem, tol, lams) or is_staging())
        is_on_host = is_eager and shares_host_memory(problem) and not needs_accelerator(problem.X)
        if not (is_on_host and problem.X.dtype == problem.dtype):
            problem = problem_on_device(problem)
        if is_staging():  # or XLA would fold data that the caller's jit closes over, very slowly
            problem = lax.optimization_barrier(problem)
        if problem.dtype == np.float64 and not (is_traced(tol) or tol >= 0):
            tol = np.array(_REFIT_TOL)
        return Study(problem, tol, recipe, is_eager)

    @property
    def is_direct(self) -> bool:
        return self.recipe.settings.solver == "closed_form"

    def changed(self, **fields: Any) -> Study:
        """With these fields of the problem replaced."""
        return replace(self, problem=replace(self.problem, **fields))

    def with_totals(self) -> Study:
        return replace(self, totals=Totals.of(self.problem))

    def with_guide(self, reduced: Reduced, solution: Solution) -> Study:
        if not self.is_eager or reduced.rows is None or solution.theta is None:
            return self
        theta, Z = detach(solution.theta), reduced.rows.Z
        if np.max(np.asarray(solution.status)) >= Status.MAX_ITER:
            return self
        if reduced.is_matrix_free:
            return replace(self, guide=(reduced.shift, detach(solution.params)))
        room = sum(leaf.size for leaf in jax.tree.leaves(Z)) + 8 * BLOCK_NUMBERS
        is_large = theta[..., 0].size * len(Z) > room
        return self if is_large else replace(self, guide=_predictors(theta, Z))

    def reduce(self, lams: Array, *, keep_rows: bool = False) -> Reduced:
        keep_rows |= not self.is_direct
        sums = self.totals.of_part(self.problem) if self.totals else None
        reduced = reduce(
            self.problem, lams, keep_rows=keep_rows, is_direct=self.is_direct, sums=sums
        )
        if self.guide is None or reduced.rows is None:
            return reduced
        if reduced.is_matrix_free:
            shift, params = self.guide
            level = params[..., 0] + dot(params[..., 1:], reduced.shift - shift)
            return replace(reduced, guide=scaled_theta(reduced, level, params[..., 1:]))
        guide = closest_theta(reduced, reduced.rows.Z, reduced.rows.shares, self.guide)
        return replace(reduced, guide=guide)

    def solve(self, reduced: Reduced, lams: Array, moving: Problem | None = None) -> Solution:
        """The fits are differentiable in `moving`, which has the values of this problem."""
        reduced = replace(reduced, rows=None) if self.is_direct else reduced
        settings = replace(self.recipe.settings, history=False)
        return core.solve(moving or self.problem, lams[:, None], self.tol, settings, reduced)[0]

    def map[T](self, function: Callable[[Any], T], items: Any) -> T:
        """The results, stacked. A transformation records the function once, for all the items."""
        if not self.is_eager:
            return lax.map(function, items)
        items = np.asarray(items) if isinstance(items, jax.Array) else items
        # Devices that work together must get their jobs in one order.
        is_serial = self.guide is None or not shares_host_memory((self.problem, self.guide))
        is_serial |= self.problem.X.size < _MIN_PARALLEL_SIZE
        results = list((map if is_serial else map_side_by_side)(function, items))
        stack: Any = jax.numpy.stack if is_traced(results) else np.stack
        return jax.tree.map(lambda *parts: stack(parts), *readable(results))


@jit()
def _predictors(theta: Array, Z: Array) -> Array:
    return dot_t(theta, Z)
