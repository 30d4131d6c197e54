"""Numerical rank and row space, judged column by column against rounding noise."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.linalg import (
    divide,
    dot,
    epsilon,
    invert_upper,
    norm,
    orthonormal,
    pivoted_factor,
)
from jaxreg.tracing import Array, pytree

# A column is dependent if what the others leave of it is within this factor of its noise.
# Between 1 and this factor, the verdict could be wrong.
MARGIN = 8.0
_GAP = 300.0  # a kept column that is within this further factor leaves no clear gap at the rank


@pytree
class RowSpace:
    """The row space of an m × p matrix, with k = min(m, p).

    Attributes:
        vectors: (p, k) Orthonormal up to `rank`, then zero.
        dependent: (p,) The columns that take part in a linear dependence.
        doubt: (p,) The size of what was dropped from each column, unless it was surely noise.
    """

    vectors: Array
    rank: Array
    dependent: Array
    doubt: Array


def factorisation_noise(spread: Array, k: int) -> Array:
    """The rounding that a QR factorisation of rank k adds to columns of size `spread`."""
    return (2 + k**0.5) * epsilon(spread) * spread


def _refit(triangle: Array, columns: Array, trimmed: Array) -> tuple[Array, Array]:
    """Each column's combination without the terms at the noise's level, and whether all still fit.

    Times a ratio of units, such terms could outweigh real coefficients. But where the spectrum
    fades into the noise, as that of smooth curves does, every term is unsure and all are needed.
    """
    fitted = dot(triangle, trimmed)
    size = norm(fitted, axis=0)
    gain = divide((divide(fitted, size) * columns).sum(axis=0), size)
    misfit = norm(columns - gain * fitted, axis=0)
    is_exact = misfit <= xp.maximum(1, epsilon(gain) ** 0.65 * norm(columns, axis=0))
    return gain * trimmed, is_exact.all()


def row_space(matrix: Array, noise: Array, metric: Array) -> RowSpace:
    """The row space of matrix · diag(metric); a column's metric of 0 leaves it out.

    The rank is decided on columns scaled by their `noise`, so it does not depend on units.
    """
    included = metric > 0
    upper, order = pivoted_factor(xp.where(included, divide(matrix, MARGIN * noise), 0))
    k, p = upper.shape
    kept = xp.cumprod(xp.abs(upper.diagonal()) > 1).astype(bool)
    independent = xp.pad(kept, (0, p - k))

    # Each dependent column as a combination of the independent ones.
    identity = xp.eye(k, p, dtype=matrix.dtype)
    triangle = xp.where(kept[:, None] & kept, upper[:, :k], identity[:, :k])
    inverse, explained = invert_upper(triangle), xp.where(kept[:, None] & ~independent, upper, 0)
    whole = dot(inverse, explained)
    combination = xp.where(xp.abs(whole) > norm(inverse)[:, None] / MARGIN, whole, 0)

    restore = xp.argsort(order)
    trimmed, is_exact = _refit(triangle, explained, combination)
    rows = xp.where(is_exact, trimmed, whole) + kept[:, None] * identity
    rows = rows[:, restore] * noise * metric
    spanning = divide(rows, norm(rows)[:, None]).T
    vectors = orthonormal(spanning) * kept * included[:, None]
    # QR leaves rounding where columns take part in no common dependence. Times a ratio of units
    # it would move the coefficients along the null space, so restore the zeros.
    rounding = 4 * epsilon(vectors) * xp.abs(spanning).max(axis=1, keepdims=True)
    vectors = xp.where(xp.abs(vectors) <= rounding, 0, vectors)
    dependent = ~independent | xp.pad((combination != 0).any(axis=1), (0, p - k))
    # A dependent column inherits the noise of the columns that make it up.
    inherited = xp.sqrt(1 + (combination**2).sum(axis=0))
    remainder = norm(xp.where(kept[:, None], 0, upper), axis=0)
    is_fading = (kept & (xp.abs(upper.diagonal()) < _GAP)).any()
    is_doubtful = (remainder > inherited / MARGIN) | is_fading | ~is_exact
    doubt = MARGIN * noise * (is_doubtful * remainder)[restore]
    return RowSpace(vectors, kept.sum(dtype=np.int32), dependent[restore] & included, doubt)
