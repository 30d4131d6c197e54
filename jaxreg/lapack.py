"""The factorizations, in LAPACK or in JAX. As in JAX, a failure gives NaN and does not raise."""

from typing import Any

import jax.scipy.linalg
import numpy as np
import scipy.linalg
from jax import lax
from scipy.linalg import blas, lapack

from jaxreg.backend import xp
from jaxreg.tracing import Array


def _get_routine(library: Any, name: str, matrix: np.ndarray) -> Any:
    return getattr(library, ("s" if matrix.dtype == np.float32 else "d") + name)


def solve_lower(lower: Array, rhs: Array, *, transposed: bool = False) -> Array:
    """Solve with a lower triangular matrix, or its transpose, for the columns of `rhs`."""
    if xp.has_jax_array((lower, rhs)):
        return jax.scipy.linalg.solve_triangular(lower, rhs, trans=int(transposed), lower=True)
    if not rhs.size:
        return rhs
    return _get_routine(blas, "trsm", lower)(1.0, lower, rhs, 0, 1, int(transposed))


def cholesky_solve(factor: Array, rhs: Array) -> Array:
    """Solve (factor factorᵀ) x = rhs, for each vector along the last axis of `rhs`."""
    columns = rhs.reshape(-1, rhs.shape[-1]).T
    if type(factor) is type(rhs) is np.ndarray:
        return _get_routine(lapack, "potrs", factor)(factor, columns, 1)[0].T.reshape(rhs.shape)
    return solve_lower(factor, solve_lower(factor, columns), transposed=True).T.reshape(rhs.shape)


def invert_upper(upper: Array) -> Array:
    """The inverse of an upper triangular matrix whose other entries are 0."""
    if isinstance(upper, np.ndarray) and upper.size:
        inverse, is_singular = _get_routine(lapack, "trtri", upper)(upper.T, 1)
        if not is_singular:
            return inverse.T
    return solve_lower(upper.T, xp.eye(len(upper), dtype=upper.dtype), transposed=True)


def cholesky(matrix: Array) -> Array:
    """The lower triangular factor of a symmetric matrix."""
    if not isinstance(matrix, np.ndarray):
        return lax.linalg.cholesky(matrix, symmetrize_input=False)
    factor, has_failed = _get_routine(lapack, "potrf", matrix)(matrix, 1)
    return np.tril(xp.full_like(matrix, np.nan)) if has_failed else factor


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvectors, and the eigenvalues in ascending order."""
    if not isinstance(matrix, np.ndarray):
        return lax.linalg.eigh(matrix, symmetrize_input=False)
    if np.isfinite(matrix).all():
        values, vectors, has_failed = _get_routine(lapack, "syevd", matrix)(matrix, 1, 1)
        if not has_failed:
            return vectors, values
    return xp.full_like(matrix, np.nan), xp.full_like(matrix[0], np.nan)


def qr(matrix: Array, *, pivoting: bool = False) -> tuple[Array, ...]:
    """The economic Q and R, and with `pivoting` the order of the columns."""
    library = scipy.linalg if isinstance(matrix, np.ndarray) else jax.scipy.linalg
    return library.qr(matrix, mode="economic", pivoting=pivoting, check_finite=False)


def triangularize(matrix: Array) -> Array:
    """The economic R of `qr`, without the cost of forming Q."""
    if not isinstance(matrix, np.ndarray):
        return qr(matrix)[1]
    return scipy.linalg.qr(matrix, mode="r", check_finite=False)[0][: min(matrix.shape)]


def _replace_nonfinite(matrix: Array) -> Array:
    return xp.nan_to_num(matrix, posinf=0, neginf=0)  # an infinite entry hangs the SVD


def singular_values(matrix: Array) -> Array:
    svd = scipy.linalg.svd if isinstance(matrix, np.ndarray) else lax.linalg.svd
    return svd(_replace_nonfinite(matrix), compute_uv=False)


def right_singular(matrix: Array, *, is_graded: bool = False) -> tuple[Array, Array]:
    """The right singular vectors, and the singular values in descending order.

    If the matrix `is_graded`, from large to small, a slower method keeps the small values' digits.
    """
    matrix, methods = _replace_nonfinite(matrix), lax.linalg.SvdAlgorithm
    if isinstance(matrix, np.ndarray):
        _, values, right = scipy.linalg.svd(matrix, lapack_driver="gesvd" if is_graded else "gesdd")
    else:
        _, values, right = lax.linalg.svd(
            matrix, algorithm=methods.QR if is_graded else methods.DEFAULT
        )
    return right.T, values
