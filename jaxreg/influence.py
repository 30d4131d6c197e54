"""A likelihood's quadratic model at one fit of a path."""

from jaxreg.backend import xp
from jaxreg.lapack import cholesky
from jaxreg.linalg import dot, invert_upper
from jaxreg.objective import Rows
from jaxreg.tracing import Array, pytree


@pytree
class Linearised:
    """Attributes:
    root: R, with R Rᵀ the inverse of the objective's Hessian in θ.
    edf: The trace of the hat matrix.
    inflation: The largest of the variance inflation factors, by which rounding is amplified.
    """

    root: Array
    edf: Array
    inflation: Array


def linearise(rows: Rows, eta: Array, stiffness: Array, active: Array) -> Linearised:
    """`stiffness` (k, k) is the penalty's Hessian, and `active` (k,) the columns in use."""
    hessian = rows.hessian(eta).astype(eta.dtype)
    added = xp.kron(xp.eye(rows.classes, dtype=eta.dtype), stiffness + xp.diag(~active))
    total = hessian + added + rows.gauge(hessian.diagonal())
    root = invert_upper(cholesky(total).T)
    edf, inflation = (root * dot(hessian, root)).sum(), (total.diagonal() * (root**2).sum(1)).max()
    return Linearised(root, edf, inflation)
