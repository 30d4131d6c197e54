"""The sums that inference needs from the real rows."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg import inference
from jaxreg.backend import xp
from jaxreg.core import Common
from jaxreg.covariance import Meat, Sampling, robust_meat
from jaxreg.inference import Inference, Sums
from jaxreg.information import factor_information
from jaxreg.inputs import Request
from jaxreg.joint import JointRows
from jaxreg.likelihood import Likelihood, RowTerms, likelihood, row_terms
from jaxreg.linalg import dot, dot_t
from jaxreg.objective import Rows
from jaxreg.problem import Problem
from jaxreg.reduction import Reduced
from jaxreg.solution import Solution, solver_lams
from jaxreg.solvers.closed_form import solve_normal_equations
from jaxreg.stream.passes import Frame, StreamPasses
from jaxreg.stream.source import Source
from jaxreg.tracing import Array


def infer(
    source: Source,
    request: Request,
    problem: Problem,
    lams: Array,
    solution: Solution,
    common: Common,
    reduced: Reduced,
    sampling: Sampling,
    **known: Any,
) -> Inference:
    """`inference.infer`, for a problem whose rows stand in for those of the source."""
    passes = StreamPasses(source, Frame.of(request, reduced))
    blank = replace(problem, X=None, init=None, census=None)
    theta = solution.theta
    if theta is None:
        theta = solve_normal_equations(reduced, solver_lams(reduced, lams), reduced.cross[None])

    def with_meat(sums: Sums) -> Sums:
        if sampling.cov_type == "classical":
            return sums
        roots, targets = sums.whitening.root, len(sums.likelihood.deviance)
        nothing = Meat(np.zeros((targets, *roots.shape[1:])), np.zeros(targets))
        return replace(sums, meat=passes.fold(_add_meat, nothing, blank, theta[0], sampling, roots))

    if problem.family.is_quadratic:
        arguments = problem, lams, solution, common, reduced, sampling
        return inference.infer(*arguments, **known, amend=with_meat)

    size, level = theta[0].size, reduced.null.level
    nothing = Likelihood(np.int64(0), *(np.zeros(s) for s in [(), (1,), (1,), (1,), (2, 1)]))
    start = nothing, np.zeros((size, size))
    fitted, gram = passes.fold(_add_fit, start, blank, theta[0], level, reduced.total_weight)
    mean, squares = fitted.y_moments / fitted.total_weight
    fitted = replace(fitted, y_moments=xp.stack([mean, squares - mean**2]))

    def grams_in(roots: Array) -> Array:
        return passes.fold(_add_information, np.zeros((size, size)), theta[0], roots[0])[None]

    gauge = None
    if problem.classes > 1:
        gauge = JointRows(None, problem.y, None, None, None, problem.family).gauge(gram.diagonal())
    whitening = factor_information(reduced, problem, lams, gram, gauge, grams_in, 1e4)
    sums = with_meat(Sums(whitening, fitted, None))
    options = sampling, known["has_weights"]
    return inference.conclude(problem, lams, solution, reduced, common.shift, sums, *options)


def _terms(rows: Rows, blank: Problem, theta: Array) -> tuple[Problem, RowTerms]:
    """The block as a problem of its own, and its terms as shares of that."""
    y = rows.y.reshape(len(rows.y), -1)
    problem = replace(blank, y=y, weights=rows.shares, offset=xp.zeros_like(y[:, :1]))
    return problem, row_terms(problem, dot_t(rows.Z, theta))


def _add_meat(
    meat: Meat, rows: Rows, blank: Problem, theta: Array, sampling: Sampling, roots: Array
) -> Meat:
    terms, share = _terms(rows, blank, theta)[1], rows.shares.sum()
    slopes = share * terms.scores, share * terms.curvatures
    return meat + robust_meat(sampling, rows.Z, *slopes, rows.shares, roots)


def _add_fit(
    sums: tuple[Likelihood, Array],
    rows: Rows,
    blank: Problem,
    theta: Array,
    level: Array,
    total_weight: Array,
) -> tuple[Likelihood, Array]:
    """The likelihood, with sums of y and y² for its moments, and the information."""
    problem, terms = _terms(rows, blank, theta)
    problem = replace(problem, weights=total_weight * rows.shares)
    own = likelihood(problem, terms, xp.full(1, np.nan), xp.atleast_1d(level), False)
    mean, variance = own.y_moments
    own = replace(own, y_moments=own.total_weight * xp.stack([mean, variance + mean**2]))
    return jax.tree.map(xp.add, sums, (own, rows.hessian(rows.times(theta.ravel()))))


def _add_information(gram: Array, rows: Rows, theta: Array, root: Array) -> Array:
    eta = rows.times(theta.ravel())
    if isinstance(rows, JointRows):
        return gram + rows.hessian_in(eta, root)
    return gram + replace(rows, Z=dot(rows.Z, root)).hessian(eta)
