"""Penalised least squares from the normal equations, for one λ or many."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import while_loop
from jaxreg.lapack import cholesky
from jaxreg.linalg import cholesky_solve, dot, epsilon, factor_pencil
from jaxreg.reduction import Reduced
from jaxreg.tracing import Array, select


def solve_normal_equations(reduced: Reduced, lams: Array, rhs: Array) -> Array:
    """Solve (gram + λ diag(penalty)) θ = rhs.

    Args:
        lams: (L, 1), or (L, targets) for one λ per target.
        rhs: (1, targets, k), or (L, targets, k).

    Returns:
        θ, of shape (L, targets, k).
    """
    gram, penalty = reduced.gram, reduced.basis.penalty
    if reduced.is_orthonormal:
        return rhs / (1 + lams[..., None] * penalty[None, None])
    if lams.size == 1:
        return cholesky_solve(cholesky(gram + xp.diag(lams[0, 0] * penalty)), rhs)
    eps = epsilon(gram)

    def solve_reachable(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # One eigendecomposition serves about ten decades of λ in float64, so this seldom repeats.
        theta, pending = state
        anchor = xp.where(pending, lams, np.inf).min()
        pencil = factor_pencil(gram + xp.diag(anchor * penalty), penalty, is_rough=False)
        error = pencil.error(lams - anchor)
        reached = pending & ~(error > eps ** (1 / 3))
        worst = xp.where(reached, error, 0).max()

        def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
            theta, left = state
            residual = rhs - dot(theta, gram) - lams[..., None] * penalty * theta
            return theta + pencil.solve(lams - anchor, residual), left * worst

        solved, _ = while_loop(
            lambda state: state[1] > eps**0.8, refine, (pencil.solve(lams - anchor, rhs), worst)
        )
        return select(reached, solved, theta), pending & ~reached

    theta = xp.zeros((len(lams), *rhs.shape[1:]), rhs.dtype)
    pending = xp.isfinite(lams)
    return while_loop(lambda state: state[1].any(), solve_reachable, (theta, pending))[0]
