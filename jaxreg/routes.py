"""Whether a sparse or memory-mapped problem is factored, or solved by products with X alone."""

from dataclasses import replace

import numpy as np

from jaxreg.limits import fits, refuse_oversized
from jaxreg.messages import Message, Parameter
from jaxreg.problem import Problem
from jaxreg.tracing import is_traced
from jaxreg.unformed import Unformed

_MAX_FREE_COLUMNS = 100
_FACTOR_COPIES = 10


def _order(problem: Problem) -> int:
    return min(problem.X.shape)


def _hessian_work(problem: Problem) -> int:
    return len(problem.X) * _order(problem) ** 2


def is_too_large_to_factor(problem: Problem) -> bool:
    """Whether n and p are both so large that no default should build a matrix of either order."""
    if not isinstance(problem.X, Unformed):
        return False
    return _order(problem) > (1500 if problem.X.is_sparse else 5000)


def can_fall_back(problem: Problem) -> bool:
    """Whether a factor is worth a minute or so, to save a fit that products could not settle."""
    order, width = _order(problem), problem.X.shape[1]
    return order <= 5000 and problem.X.size * order <= 1e12 and fits(order, width, _FACTOR_COPIES)


def can_leave_one_out(problem: Problem) -> bool:
    """Whether a dense product for each row is in proportion to the data."""
    is_sparse = isinstance(problem.X, Unformed) and problem.X.is_sparse
    is_slow = is_sparse and _order(problem) > 300 and _hessian_work(problem) > 5e10
    return not (is_slow or is_too_large_to_factor(problem))


def _free_columns(problem: Problem) -> int:
    """At most so many go unpenalised. Without an intercept, a constant column may."""
    factor = problem.penalty.factor
    given = 0 if factor is None or is_traced(factor) else int((np.asarray(factor) == 0).sum())
    return given + (problem.penalty.standardize and not problem.intercept)


def _own_need(problem: Problem, solver: str) -> str | None:
    """What takes a factor, whatever the call."""
    needs = {
        "tikhonov": problem.penalty.tikhonov is not None,
        Message(Parameter("firth", "True")): problem.firth,
        Message(Parameter("solver", f'"{solver}"')): solver in ("closed_form", "gradient_descent"),
        f"Leaving over {_MAX_FREE_COLUMNS} columns unpenalised": (
            _free_columns(problem) > _MAX_FREE_COLUMNS
        ),
    }
    return next((need for need, is_present in needs.items() if is_present), None)


def _prefers_products(problem: Problem) -> bool:
    X = problem.X
    if is_too_large_to_factor(problem):
        return True
    if problem.is_wide:  # the n × n form is for concrete data in float64, with no free column
        return is_traced(problem) or problem.dtype != np.float64 or _free_columns(problem) > 0
    if problem.family.is_quadratic or not X.is_sparse:
        return False
    return _hessian_work(problem) > max(2e9, 400 * X.rows.values.size)


def choose_route(problem: Problem, solver: str) -> Problem:
    """For any λ above 0. `solver` is as the caller named it."""
    if not (isinstance(problem.X, Unformed) and _prefers_products(problem)):
        return problem
    if need := _own_need(problem, solver):
        return factored(problem, need, "Leave it out.")
    return replace(problem, is_matrix_free=True, free_columns=_free_columns(problem))


def factored(problem: Problem, need: str, remedy: str) -> Problem:
    order = _order(problem)
    refuse_oversized(need, order, order, _FACTOR_COPIES, remedy)
    return replace(problem, is_matrix_free=False, free_columns=0)
