"""Sums over the rows at a fit: deviances and the log likelihood, as R reports them."""

from dataclasses import replace

import numpy as np

from jaxreg import core
from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, weighted_mean
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem, count_rows, counted_response, shares_of
from jaxreg.solvers.model import DEFAULT_MAX_ITER, Settings
from jaxreg.tracing import Array, pytree, with_derivative


@pytree
class RowTerms:
    """Of each row's negative log likelihood at unit dispersion, times its share of the weight.

    All are (n, targets), but a joint family has one deviance per row.
    """

    deviances: Array
    scores: Array
    curvatures: Array


@pytree
class Likelihood:
    """Arrays are (targets,), but for the first two.

    Attributes:
        n: The rows of positive weight.
        y_moments: (2, targets) The mean and variance of y, which tell responses apart.
        has_deviance: () For a user's family. If False, the deviances are valid only as differences.
        pearson: Pearson's χ², for counts.
    """

    n: Array
    total_weight: Array
    deviance: Array
    null_deviance: Array
    loglik: Array
    y_moments: Array
    has_deviance: Array | None = None
    pearson: Array | None = None

    def marked(self, mark: Array, is_unbounded: Array) -> Likelihood:
        loglik = xp.where(is_unbounded, np.inf, self.loglik)
        return replace(self, deviance=self.deviance * mark, loglik=loglik * mark)


@jit()
def row_terms(problem: Problem, eta: Array) -> RowTerms:
    """At `eta` (n, targets), to which the offset is still to be added."""
    family, shares = problem.family, shares_of(problem.weights)[:, None]
    y, offset = counted_response(problem)
    eta, scale = eta + offset, shares * family.likelihood_scale
    score, curvature = family.differentiate(eta, y, (1, 2))
    return RowTerms(
        shares * family.deviance(eta, y),
        scale * score,
        scale * xp.where(curvature < 0, 0, curvature),  # rounding, in the tail of a user's loss
    )


def null_level(problem: Problem, has_offset: bool) -> Array | None:
    """The intercept of the model without columns, if it takes a solver to find it."""
    if not (problem.family.is_joint and has_offset and problem.intercept):
        return None
    column, one = np.zeros((len(problem.y), 1), problem.dtype), np.ones((1, 1), problem.dtype)
    null = replace(problem, X=column, origin=column[0], penalty=Penalty(), init=None, firth=False)
    settings = Settings("auto", DEFAULT_MAX_ITER["auto"])
    return core.solve(null, one, -one[0, 0], settings)[0].params[0, :, 0]


@jit(4)
def likelihood(
    problem: Problem,
    terms: RowTerms | None,
    known_loss: Array,
    level: Array | None,
    has_offset: bool,
) -> Likelihood:
    """`known_loss` is the solver's mean loss, or NaN; it has more digits than `terms` give."""
    family, weights = problem.family, problem.weights
    n, total, shares = count_rows(weights, problem.census), weights.sum(), shares_of(weights)
    y, offset = counted_response(problem)
    loss = known_loss
    if terms is not None:
        summed = terms.deviances.sum(0)
        loss = with_derivative(xp.where(xp.isnan(known_loss), summed, known_loss), summed)

    if not problem.intercept:
        level = xp.zeros_like(y[0])
    elif level is None:
        level = family.level(shares, y, offset if has_offset else None)
    null_deviance = total * dot(shares, family.deviance(level[None] + offset, y))

    deviance, constant = total * loss, family.constant(y, weights[:, None]).sum(0)
    if family.has_dispersion:
        constant = constant if problem.census is None else problem.census.log_weights / 2
        loglik = constant - n * (xp.log(2 * np.pi * deviance / n) + 1) / 2
    else:
        loglik = constant - deviance / 2 - dot(weights, family.least_loss(y))
    raw = xp.where(weights[:, None] > 0, problem.y, 0)
    if family.is_joint:
        raw = dot(raw, xp.arange(raw.shape[1], dtype=raw.dtype))[:, None]
    y_mean = weighted_mean(shares, raw)
    y_moments = xp.stack([y_mean, dot(shares, (raw - y_mean[None]) ** 2)])
    has_deviance = pearson = None
    if not family.is_vetted:
        has_deviance = (family.has_deviance(y) | (weights[:, None] == 0)).all()
    if family.has_counts and terms is not None:
        pearson = total * (terms.scores * divide(terms.scores, terms.curvatures)).sum(0)
    return Likelihood(n, total, deviance, null_deviance, loglik, y_moments, has_deviance, pearson)
