"""From the caller's X to what the core reads: an array, or a sparse or mapped matrix."""

from typing import Any

import numpy as np

from jaxreg import mapped, sparse
from jaxreg.frames import NamedMatrix
from jaxreg.precision import as_numbers, working_dtype
from jaxreg.sharding import on_host
from jaxreg.status import InputError
from jaxreg.tracing import Array, is_traced
from jaxreg.views import Stored

_ONE_BLOCK = 2**18  # numbers; a sparse matrix this small is read as a single dense block


def as_design(X: Any) -> Array:
    """X as an array (n, p); a vector is one column."""
    X = as_numbers("X", X)
    if X.ndim not in (1, 2):
        raise InputError(
            f"X has shape {X.shape}; it must be (rows, columns). Use jax.vmap for many data sets.",
            parameter="X",
        )
    return X[:, None] if X.ndim == 1 else X


def as_matrix(X: Any) -> Any:
    """`as_design`, but a large sparse or memory-mapped X is left for `as_operand`."""
    values = X.values if isinstance(X, NamedMatrix) else X
    if not sparse.is_scipy_sparse(values):
        return values if mapped.is_mapped(values) else as_design(X)
    matrix = sparse.clean_rows(values)
    return matrix if np.prod(matrix.shape) > _ONE_BLOCK else sparse.as_array(matrix)


def as_operand(X: Any, weights: Array | None = None) -> Array:
    """From the result of `as_matrix`."""
    if not (sparse.is_scipy_sparse(X) or mapped.is_mapped(X)):
        return X
    is_known = not (weights is None or is_traced(weights))
    weights = np.asarray(weights) if is_known else np.ones(X.shape[0])
    if sparse.is_scipy_sparse(X):
        return sparse.lay_out(X, weights)
    is_narrowed = working_dtype() == np.float32
    origin = typical_row(X, weights) if is_narrowed else np.zeros(X.shape[1])
    return mapped.register(X, weights, origin)


def typical_row(array: Array, weights: Array) -> np.ndarray:
    """Of a float64 array, to subtract before it is narrowed to float32."""
    rows = np.arange(len(array)) if is_traced(weights) else np.flatnonzero(on_host(weights) > 0)
    if not len(rows):
        return np.zeros(array.shape[1])
    # A median, because rows whose weight turns out to be zero may hold anything. NaN sorts last.
    sample = array.base[None] if isinstance(array, Stored) else array[rows[:: len(rows) // 256 + 1]]
    sample = np.sort(sample.astype(np.float64), axis=0)
    median = np.nan_to_num(sample[(len(sample) - 1) // 2]).clip(-1e38, 1e38)
    high = median.astype(np.float32).astype(np.float64)
    return high + (median - high).astype(np.float32)  # so that two float32 numbers hold it exactly
