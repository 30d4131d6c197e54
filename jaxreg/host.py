"""The O(np²) kernels for NumPy data on a CPU, where BLAS's symmetric product takes half of XLA's
time and X need not be copied. Each works on blocks of X − shift that stay in cache."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from scipy.linalg import lapack

from jaxreg.backend.memory import allocate_aligned
from jaxreg.blocks import MAX_QR_ROWS
from jaxreg.threads import share_rows

_BLOCK_NUMBERS = 2**16  # half a megabyte in float64, which stays in a core's own cache
_FEW_SIDES = 8  # up to this many ride along as columns of the block, which saves reading it twice


def _blocks(
    X: np.ndarray,
    weights: np.ndarray,
    shift: np.ndarray,
    part: range,
    depth: int,
    spare: int = 0,
    by_rows: bool = False,
    max_rows: int = _BLOCK_NUMBERS,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Blocks of X − shift, with `spare` more columns, and zeros in the rows of weight zero.

    They share one buffer, and have enough rows to outweigh reading `depth` × p other numbers.
    """
    p = X.shape[1]
    size = min(len(part), max(min(_BLOCK_NUMBERS // max(p, 1), max_rows), 4 * depth))
    buffer = np.empty(
        (size, p + spare),
        np.result_type(X, shift),
        order="F" if X.flags.fnc and not by_rows else "C",
    )
    for first in part[::size]:
        rows = slice(first, min(first + size, part.stop))
        block = buffer[: rows.stop - first]
        np.subtract(X[rows], shift, out=block[:, :p])
        if not weights[rows].all():
            block[weights[rows] == 0] = 0
        yield rows, block


def products(
    X: np.ndarray, weights: np.ndarray, shift: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With Xs = X − shift: Xsᵀ W Xs (p, p), and [1, y]ᵀ W Xs (1 + targets, p)."""
    # In float32 the sums would overflow without their weights.
    p, is_even = X.shape[1], weights.min() == weights.max() and shift.dtype == np.float64
    riders = y.shape[1] if y.shape[1] < _FEW_SIDES else 0

    def sums(part: range) -> tuple[Any, Any]:
        gram = np.zeros((p + 1 + riders,) * 2)
        others = np.zeros((y.shape[1] - riders, p))
        for rows, block in _blocks(X, weights, shift, part, p, 1 + riders):
            block[:, p] = 1
            block[:, p + 1 :] = y[rows, :riders]
            rest = y[rows, riders:]
            if not is_even:
                roots = np.sqrt(weights[rows])[:, None]
                block *= roots
                rest = rest * roots
            gram += block.T @ block
            if len(others):
                others += rest.T @ block[:, :p]
        return gram, others

    parts = share_rows(sums, len(X), p, p)
    common = weights[0] if is_even else 1
    gram, others = (common * reduce(np.add, terms) for terms in zip(*parts, strict=True))
    cross = np.concatenate([gram[p:, :p], others], dtype=shift.dtype)
    return gram[:p, :p].astype(shift.dtype, copy=False), cross


def column_sums(X: np.ndarray, weights: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """(2, p) The weighted sums of X − shift, and of its squares."""

    def sums(part: range) -> np.ndarray:
        totals = np.zeros((2, X.shape[1]))
        for rows, block in _blocks(X, weights, shift, part, 1):
            totals[0] += weights[rows] @ block
            totals[1] += weights[rows] @ np.square(block, out=block)
        return totals

    return np.sum(share_rows(sums, len(X), X.shape[1], 1), axis=0).astype(shift.dtype)


def scaled(
    X: np.ndarray, weights: np.ndarray, shift: np.ndarray, centre: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """√W (X − shift − centre) diag(scales)."""
    result, is_plain = allocate_aligned(X.shape, X.dtype), (scales == 1).all()

    def fill(part: range) -> None:
        for rows, block in _blocks(X, weights, shift, part, 1):
            block -= centre
            if not is_plain:
                block *= scales
            np.multiply(block, np.sqrt(weights[rows])[:, None], out=result[rows])

    share_rows(fill, len(X), X.shape[1], 1)
    return result


def row_eigenpairs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvectors and eigenvalues of rows rowsᵀ.

    JAX's `eigh` is SciPy's, whose threads would have to compete with those of NumPy's product.
    """

    def multiply(part: range) -> np.ndarray:
        columns = rows[:, part.start : part.stop]
        return columns @ columns.T

    return eigenpairs(reduce(np.add, share_rows(multiply, rows.shape[1], len(rows), len(rows))))


def eigenpairs(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rising; zeros stand in for NaN and overflow."""
    squares, left = np.linalg.eigh(
        products if np.isfinite(products).all() else np.zeros_like(products)
    )
    return left, squares


def scales_of(transform: np.ndarray) -> np.ndarray | None:
    """The factor on each column, if the transform does not mix them."""
    scales = transform.diagonal()[1:]
    is_square = len(transform) == transform.shape[1]
    is_diagonal = is_square and np.count_nonzero(transform[1:]) == np.count_nonzero(scales)
    return scales if is_diagonal else None


def project(
    X: np.ndarray, weights: np.ndarray, shift: np.ndarray, transform: np.ndarray, dtype: Any
) -> np.ndarray:
    """[1, X − shift] · transform, to the same last digit however X is laid out."""
    ones, slopes, scales = transform[0], transform[1:], scales_of(transform)
    if scales is None:
        Z = allocate_aligned((len(X), len(ones)), dtype)
    else:  # BLAS multiplies a tall matrix by a few vectors a third faster in column-major order
        Z = allocate_aligned((len(ones), len(X)), dtype).T
    depth = len(ones) if scales is None else 1

    def fill(part: range) -> None:
        for rows, block in _blocks(X, weights, shift, part, depth, by_rows=scales is None):
            if scales is not None:
                block *= scales
                block += ones[1:]
                Z[rows, 0], Z[rows, 1:] = ones[0], block
            else:
                np.add(block @ slopes, ones, out=Z[rows])

    share_rows(fill, len(X), X.shape[1], 1 if scales is not None else min(slopes.shape))
    return Z


def fold_factor(
    upper: np.ndarray, cross: np.ndarray, rows: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """R and Qᵀ y of [upper; rows] and [cross; y]: the part along the columns, and the rest."""
    p = len(upper)
    if not p:
        return upper, cross, y
    upper, *reflectors, _ = lapack.dtpqrt(0, min(p, max(16, p // 16)), upper, rows)
    if y.shape[1]:
        cross, y, _ = lapack.dtpmqrt(0, *reflectors, cross, y, trans="T")
    return upper, cross, y


def factor(
    X: np.ndarray, weights: np.ndarray, shift: np.ndarray, centre: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With Q R = √W (X − shift − centre): R (p, p), Qᵀ √W y, and the squared length of the rest."""
    p = X.shape[1]
    upper, cross, squares = np.zeros((p, p)), np.zeros((p, y.shape[1])), np.zeros(y.shape[1])
    with np.errstate(all="ignore"):
        for rows, block in _blocks(X, weights, shift, range(len(X)), p, max_rows=MAX_QR_ROWS):
            roots = np.sqrt(weights[rows])[:, None]
            block -= centre
            block *= roots
            upper, cross, rest = fold_factor(upper, cross, block, roots * y[rows])
            squares += np.square(rest).sum(0)
    return upper, cross, squares
