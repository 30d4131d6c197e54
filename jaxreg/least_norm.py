"""Among equally good coefficients, the ones of least norm in the caller's units."""

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.lapack import cholesky, qr, solve_lower
from jaxreg.linalg import cholesky_solve, dot, dot_t, norm, t_dot
from jaxreg.problem import Problem, column_summary
from jaxreg.rank import factorisation_noise, row_space
from jaxreg.tracing import Array, branch, select
from jaxreg.unformed import Unformed


@jit()
def _project(params: Array, problem: Problem, shift: Array, is_penalised: Array) -> Array:
    X, mean, noise, scale = column_summary(problem, shift)
    centre = mean if problem.intercept else -shift
    # The row space does not depend on the weights, and their roots have no derivative at 0.
    shares = xp.stop_gradient(problem.weights / problem.weights.sum())
    if isinstance(X, Unformed):
        matrix = design.factor(problem.X, shares, shift, xp.stop_gradient(centre))
    else:
        matrix = xp.sqrt(shares)[:, None] * (X - centre)
    # The null space of this matrix is the changes in coef that leave the objective as it is.
    matrix, movable = problem.penalty.constrain(matrix, scale, is_penalised)
    matrix = matrix * movable[None]
    fixed, noise = xp.stop_gradient((matrix, noise))
    noise = noise + factorisation_noise(norm(fixed, axis=0), min(matrix.shape))
    space = row_space(fixed, noise, movable.astype(X.dtype))

    # `vectors` equals the orthonormal basis, but as fixed combinations of the rows it also
    # follows the row space when X moves at constant rank.
    unused = xp.diag(xp.arange(space.vectors.shape[1]) >= space.rank).astype(fixed.dtype)
    left, upper = qr(dot(fixed, space.vectors))
    turn = solve_lower((upper + unused).T, t_dot(left, matrix - fixed), transposed=True)
    vectors = space.vectors + turn.T * (1 - unused.sum(0))

    coef = params[..., 1:]
    factor = cholesky(t_dot(vectors, vectors) + unused)
    shortest = select(
        movable, dot_t(cholesky_solve(factor, dot(coef, vectors)), vectors).T, coef.T
    ).T
    level = params[..., 0] + dot(coef - shortest, centre)
    return xp.concatenate([level[..., None], shortest], axis=-1)


def least_norm(
    params: Array, problem: Problem, shift: Array, lams: Array, is_unique: Array
) -> Array:
    """Shorten those of `params` (L, targets, p + 1) that are not unique. Differentiable."""
    if problem.is_matrix_free:  # only a free column that is constant is in doubt, and it has 0
        return params
    for penalised in (False,) if problem.penalty.is_plain else (False, True):
        wanted = ~is_unique & ((lams > 0) == penalised)

        def shorten(
            params: Array = params, penalised: bool = penalised, wanted: Array = wanted
        ) -> Array:
            return select(wanted, _project(params, problem, shift, np.bool_(penalised)), params)

        params = branch(~wanted.any(), lambda params=params: params, shorten)  # type: ignore[misc]
    return params
