"""y, the weights and the offset, checked and made ready for the solvers."""

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.linalg import dot, weighted_mean
from jaxreg.probing import Null
from jaxreg.problem import Census, Problem, counted_response, shares_of
from jaxreg.status import Status
from jaxreg.tracing import Array, pytree

# Squares of the data, and their reciprocals, must stay in range with room for sums and products.
MAGNITUDES = {np.dtype(np.float64): (1e-140, 1e140), np.dtype(np.float32): (1e-15, 4e18)}


@pytree
class Response:
    """y, the weights and the offset, ready for the solvers, and finite in rows of weight zero.

    Attributes:
        y: (n, targets). For least squares, less the offset and `level`.
        shares: (n,) The weights, summing to 1.
        level: (targets,) What was taken out of y, to be added to the fitted level.
        scale: (targets,) The natural size of η.
    """

    y: Array
    shares: Array
    offset: Array
    level: Array
    scale: Array
    total_weight: Array
    status: Array
    null: Null
    census: Census | None


@jit()
def respond(problem: Problem) -> Response:
    family, weights, penalty = problem.family, problem.weights, problem.penalty
    shares = shares_of(weights)
    y, offset = counted_response(problem)
    _, limit = MAGNITUDES[problem.dtype]
    is_valid = (weights >= 0).all() & (weights > 0).any() & xp.isfinite(weights.sum())
    for array in (y, offset, *jax.tree.leaves((penalty.tikhonov, problem.init))):
        is_valid = is_valid & (xp.abs(array) <= limit).all()
    if penalty.factor is not None:
        is_valid = is_valid & (xp.isfinite(penalty.factor) & (penalty.factor >= 0)).all()
    is_valid = is_valid & family.admits(y).all()

    level = xp.zeros(y.shape[1], y.dtype)
    null = family.null(shares, y, offset)
    scale = null.scale + level
    if family.is_quadratic:
        if problem.intercept:
            level = weighted_mean(shares, y)
            y = xp.where(weights[:, None] > 0, y - level, 0)
        scale = xp.sqrt(dot(shares, y**2))
    status = null.status
    if not (problem.intercept or family.has_classes):  # then no intercept has to be finite
        status = xp.where(status == Status.ONE_CLASS, np.int32(Status.OK), status)
    status = xp.where(is_valid, status, np.int32(Status.INVALID_DATA))
    return Response(y, shares, offset, level, scale, weights.sum(), status, null, problem.census)
