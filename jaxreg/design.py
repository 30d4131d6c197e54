"""The O(np²) operations on the caller's X: its moments, a change of basis, a QR factor.

Each runs in NumPy if X is concrete and on the host, and is compiled otherwise.
A sparse or memory-mapped X is read in blocks, unless the host has a quicker way.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxreg import host, narrow
from jaxreg.backend import xp
from jaxreg.blocks import factor_rows, map_rows, sum_rows, to_device
from jaxreg.compensated import split
from jaxreg.compiling import jit
from jaxreg.linalg import dot, t_dot, tall_t_dot
from jaxreg.mapped import Mapped
from jaxreg.sharding import row_of, shares_host_memory
from jaxreg.sparse import Sparse
from jaxreg.tracing import Array, branch, is_staging, is_traced, pytree
from jaxreg.unformed import Unformed
from jaxreg.views import Derived, Scaled, Scaling, Stored, formed

# Moments about a shift lose (mean − shift)² / variance in precision when they are centred.
_MAX_CANCELLATION = 100.0
_SAMPLE_ROWS = 512
_MAX_UNSYMMETRIC_SIZE = 2**13  # up to here the square roots cost more than half the product


@pytree
class Moments:
    """Weighted means, with weights that sum to 1, of products of Xs = X − shift and y.

    Attributes:
        shift: (p,) Near the column means; exactly what is subtracted.
        mean: (p,) Of Xs.
        squares: (p,) Of Xs².
        gram: (p, p) Of Xs Xsᵀ; None if X is wide.
        cross: (targets, p) Of y Xs; None if X is wide.
        y_mean: (targets,) Of y.
    """

    shift: Array
    mean: Array
    squares: Array
    gram: Array | None
    cross: Array | None
    y_mean: Array

    @property
    def variance(self) -> Array:
        return xp.maximum(self.squares - self.mean**2, 0)


def _is_wide(X: Array) -> bool:
    return X.shape[1] > X.shape[0] + 1  # a basis has up to n + 1 columns


def shifted(X: Array, shares: Array, shift: Array) -> Array:
    """X − shift, with zeros for whatever the rows of weight zero hold."""
    if isinstance(X, Stored):
        return X.only(shares > 0) - shift
    return xp.where(shares[:, None] > 0, X - shift, 0)


def _is_concrete(*trees: Any) -> bool:
    return not (is_traced(trees) or is_staging())


def host_array(X: Array, *others: Array) -> np.ndarray | None:
    """X where it lies, if the host's kernels are to work on it and the `others`."""
    if isinstance(X, np.ndarray):
        return None if is_traced(others) else X
    if isinstance(X, Mapped):
        return X.array if X.dtype == np.float64 and _is_concrete(others) else None
    is_at_hand = not isinstance(X, Unformed) and _is_concrete(X, others)
    return np.asarray(X) if is_at_hand and shares_host_memory((X, others)) else None


def moments(X: Array, shares: Array, y: Array) -> Moments:
    """The moments of X (n, p) and y (n, targets), with weights `shares`."""
    if isinstance(X, Sparse) and not _is_wide(X) and _is_concrete(X, shares, y):
        return _sparse_moments(X, shares, y)
    if (array := host_array(X, shares, y)) is None:
        is_diagonal = isinstance(X, Stored) and _is_wide(X)
        return (column_moments if is_diagonal else _device_moments)(X, shares, y)
    X = array
    shares, y = np.asarray(shares), np.asarray(y)
    with np.errstate(all="ignore"):  # NaN and overflow are found in the result, and reported
        found = _host_moments(X, shares, y, _guess_shift(X, shares).astype(shares.dtype))
        is_far = found.mean**2 > _MAX_CANCELLATION * found.variance
        if not (
            is_far.any() and (is_far & (abs(found.mean) > 4 * np.spacing(abs(found.shift)))).any()
        ):
            return found
        return _host_moments(X, shares, y, found.shift + found.mean)


@jit()
def column_moments(X: Stored, shares: Array, y: Array) -> Moments:
    """Without the products of different columns."""
    X = X.only(shares > 0)
    shift = X.base + (X - X.base).column_totals(xp.positive, shares)
    mean, squares = ((X - shift).column_totals(f, shares) for f in (xp.positive, xp.square))
    return Moments(shift, mean, squares, None, None, dot(shares, y))


@jit()
def absolute_sums(X: Stored, is_counted: Array) -> Array:
    return X.only(is_counted).column_totals(xp.abs, is_counted.astype(X.dtype))


def _sparse_moments(X: Sparse, shares: Array, y: Array) -> Moments:
    found = column_moments(X, shares, y)
    centred = shifted(X, shares, found.shift)
    if (gram := _sparse_gram(centred, shares)) is None:
        return _device_moments(X, shares, y)
    return replace(found, gram=gram, cross=t_dot(shares[:, None] * y, centred))


def _sparse_gram(X: Sparse, weights: Array) -> np.ndarray | None:
    """Xᵀ W X from the stored entries; None if digits would cancel, or dense blocks be faster."""
    if X.dtype != np.float64 or X.rows.values.size > X.size / 8:
        return None
    weights = np.asarray(weights)
    with np.errstate(all="ignore"):
        gram = X.column_products(weights)
        summed = np.square(np.asarray(X.base)) * weights.sum()
        return None if (summed > _MAX_CANCELLATION * gram.diagonal()).any() else gram


def subtract_rows(
    whole: Moments, X: np.ndarray, shares: np.ndarray, y: np.ndarray
) -> Moments | None:
    """The moments without these rows, with `shares` of the whole; None if digits would cancel."""
    kept = 1 - shares.sum()
    gram, cross = host.products(X, shares, whole.shift, y)
    gram, mean = (whole.gram - gram) / kept, (whole.mean - cross[0]) / kept
    cross, y_mean = (whole.cross - cross[1:]) / kept, (whole.y_mean - shares @ y) / kept
    part = Moments(whole.shift, mean, gram.diagonal(), gram, cross, y_mean)
    return part if (whole.squares <= 10 * part.variance).all() else None


@jit()
def _device_moments(X: Array, shares: Array, y: Array) -> Moments:
    if narrow.is_narrow(X):
        return _narrow_moments(X.T, shares, y)

    def centre(shift: Array) -> Array:
        return shift + sum_rows(lambda X, w: dot(w, shifted(X, w, shift)), X, shares)

    # Starting from a real row makes the shift of a constant column exact.
    shift = centre(row_of(X, shares.argmax()))
    is_wide = _is_wide(X)

    def products(X: Array, w: Array, y: Array) -> tuple[Array, Array, Array]:
        X = shifted(X, w, shift)
        weighted = w[:, None] * X
        second = (weighted * X).sum(0) if is_wide else t_dot(weighted, X)
        return dot(w, X), second, t_dot(y, weighted)

    mean, second, cross = sum_rows(products, X, shares, y)
    if is_wide:
        return Moments(shift, mean, second, None, None, dot(shares, y))
    return Moments(shift, mean, second.diagonal(), second, cross, dot(shares, y))


def _narrow_moments(columns: Array, shares: Array, y: Array) -> Moments:
    def about(shift: Array) -> Array:
        return xp.where(shares[None] > 0, columns - shift[:, None], 0)

    shift = row_of(columns.T, shares.argmax())
    shift = shift + dot(about(shift), shares)
    columns = about(shift)
    gram, cross = narrow.gram(columns, shares), dot(columns, shares[:, None] * y).T
    return Moments(shift, dot(columns, shares), gram.diagonal(), gram, cross, dot(shares, y))


def _guess_shift(X: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The means of a sample of rows."""
    stride = -(-len(X) // (_SAMPLE_ROWS // 16 if _is_wide(X) else _SAMPLE_ROWS))
    sample = X[::stride].compress(shares[::stride] > 0, axis=0).astype(float, copy=False)
    if not len(sample):
        return X[np.argmax(shares)].astype(float)
    return sample[0] + np.einsum("ij->j", sample - sample[0]) / len(sample)


def _host_moments(X: np.ndarray, shares: np.ndarray, y: np.ndarray, shift: np.ndarray) -> Moments:
    y_mean = np.einsum("i,ij->j", shares, y, dtype=np.float64).astype(y.dtype)
    if _is_wide(X):
        mean, squares = host.column_sums(X, shares, shift)
        return Moments(shift, mean, squares, None, None, y_mean)
    gram, cross = host.products(X, shares, shift, y)
    return Moments(shift, cross[0], gram.diagonal(), gram, cross[1:], y_mean)


def project(X: Array, shares: Array, shift: Array, transform: Array, dtype: Any) -> Array:
    """[1, X − shift] · transform, of shape (n, k) and type `dtype`."""
    if (array := host_array(X, shares, shift, transform)) is None:
        return _device_project(X, shares, shift, transform, np.dtype(dtype))
    return host.project(array, np.asarray(shares), np.asarray(shift), np.asarray(transform), dtype)


def view(X: Stored, shares: Array, shift: Array, transform: Array, is_exact: Array = False) -> Any:
    """`project` or `project_exactly`, unformed. `transform` may be a `Scaling`."""
    if not isinstance(transform, Scaling) and _is_concrete(transform):
        scales = host.scales_of(np.asarray(transform))
        transform = transform if scales is None else Scaling(transform[0], scales.copy())
    if isinstance(transform, Scaling):
        return Scaled(shifted(X, shares, shift), transform)
    arguments = shift, transform, xp.asarray(is_exact)
    return Derived(X, shares, arguments, _project_block, transform.shape[1])


def _project_block(X: Array, shares: Array, shift: Array, transform: Array, exact: Array) -> Array:
    arguments = X, shares, shift, transform, X.dtype
    if X.dtype != np.float64:
        return _device_project(*arguments)
    return branch(~exact, lambda: _device_project(*arguments), lambda: project_exactly(*arguments))


@jit(4)
def _device_project(X: Array, shares: Array, shift: Array, transform: Array, dtype: Any) -> Array:
    X = shifted(X, shares, shift)
    if narrow.is_narrow(X) and transform.shape[1] <= X.shape[1] + 1:
        columns = transform[0][:, None] + narrow.combine(X.T[:, None], transform[1:, :, None])
        return columns.T.astype(dtype)
    return (transform[0] + dot(X, transform[1:])).astype(dtype)


@jit(4)
def project_exactly(X: Array, shares: Array, shift: Array, transform: Array, dtype: Any) -> Array:
    """`project` in extended precision, for a transform that cancels most of the digits of X."""
    bits = (53 - len(transform).bit_length()) // 2  # as many as three products allow

    def project_block(X: Array, shares: Array) -> Array:
        columns = (transform, xp.zeros_like(transform))
        return split(X, shares, shift, bits).dot(columns)[0].astype(dtype)

    return map_rows(project_block, X, shares)


def weighted_gram(Z: Array, weights: Array, dtype: Any = None) -> Array:
    """Zᵀ W Z, for a finite Z, with the products in `dtype` or that of Z. Differentiable."""
    if type(Z) is type(weights) is np.ndarray and Z.size <= _MAX_UNSYMMETRIC_SIZE:
        return multiply_weighted(Z, weights, dtype)
    if isinstance(Z, Scaled) and isinstance(Z.X, Sparse) and _is_concrete(Z, weights):
        return _scaled_gram(Z, weights)
    return _dense_gram(Z, weights, dtype)


def _scaled_gram(Z: Scaled, weights: Array) -> Array:
    level, scales = map(np.asarray, (Z.scaling.level, Z.scaling.scales))
    centred: Any = Z.X - -level[1:] / np.where(scales > 0, scales, np.inf)
    if (gram := _sparse_gram(centred, weights)) is None:
        return _dense_gram(Z, weights)
    gram = np.pad(gram * np.outer(scales, scales), (1, 0))
    gram[0] = gram[:, 0] = level[0] * np.asarray(dot(weights, Z))
    return gram


def multiply_weighted(Z: Array, weights: Array, dtype: Any = None) -> Array:
    """Zᵀ W Z of one block of rows, with the products in `dtype`. Negative weights are rounding."""
    dtype = dtype or Z.dtype
    if xp.has_jax_array((Z, weights)):
        return tall_t_dot((weights[:, None] * Z).astype(dtype), Z.astype(dtype)).astype(Z.dtype)
    if Z.size <= _MAX_UNSYMMETRIC_SIZE and dtype == Z.dtype:
        return (Z.T * weights).dot(Z)
    roots = np.sqrt(np.maximum(weights, 0))[:, None]
    rows = np.multiply(Z, roots, out=np.empty_like(Z, dtype), casting="same_kind")
    return (rows.T @ rows).astype(Z.dtype, copy=False)  # BLAS computes only one triangle of this


@jit(2)
def _dense_gram(Z: Array, weights: Array, dtype: Any = None) -> Array:
    if narrow.is_narrow(Z):
        return narrow.gram(Z.T, weights)
    return sum_rows(partial(multiply_weighted, dtype=dtype), Z, weights)


@jit()
def projected_gram(
    X: Array, shares: Array, shift: Array, transform: Array, weights: Array
) -> Array:
    """`weighted_gram` of `project`, in one step: a bare `vmap` then never writes the design out."""
    return _dense_gram(_device_project(X, shares, shift, transform, X.dtype), weights)


def factor(X: Array, shares: Array, shift: Array, centre: Array) -> Array:
    """A matrix of min(n, p) rows with the same Gram matrix as √shares (X − shift − centre)."""
    if len(X) < X.shape[1]:
        X = formed(X, "A rank-deficient fit with more columns than rows", "Use lam > 0.")
    elif (array := host_array(X, shares, shift, centre)) is not None:
        shares, shift, centre = map(np.asarray, (shares, shift, centre))
        return host.factor(array, shares, shift, centre, array[:, :0])[0].astype(shift.dtype)
    return _device_factor(to_device(X, X.dtype), shares, shift, centre)


@jit()
def _device_factor(X: Array, shares: Array, shift: Array, centre: Array) -> Array:
    def weighted(X: Array, shares: Array) -> Array:
        return xp.sqrt(shares)[:, None] * (shifted(X, shares, shift) - centre)

    n, p = X.shape
    if p > n:
        return weighted(X, shares)
    return factor_rows(weighted, xp.zeros((p, p), X.dtype), X, shares)
