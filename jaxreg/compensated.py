"""Sums and matrix products with up to nine more digits than float64.

A number is a pair (high, low) that stands for their sum. Matrix products follow Ozaki, Ogita,
Oishi and Rump (2012): both factors are cut into pieces so short that BLAS multiplies them without
rounding. No step depends on the order of a sum, or on whether the compiler fuses a multiply-add.
"""

from math import ceil, log2

from jaxreg.backend import xp
from jaxreg.linalg import dot, t_dot
from jaxreg.tracing import Array, pytree, static

Pair = tuple[Array, Array]


def _two_sum(a: Array, b: Array) -> Pair:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def add(first: Array, *others: Array) -> Pair:
    """The sum, with `high` the nearest float64."""
    high, low = _two_sum(first, others[0])
    for term in others[1:]:
        high, error = _two_sum(high, term)
        low = low + error
    return _two_sum(high, low)


def multiply(a: Array, b: Pair) -> Pair:
    a_short, b_short = xp.round_to_26_bits(a), xp.round_to_26_bits(b[0])
    return a_short * b_short, a_short * (b[0] - b_short) + (a - a_short) * b[0] + a * b[1]


def power_of_two(array: Array, axis: int) -> Array:
    """The power of two that is between half and all of the largest entry along `axis`."""
    largest = abs(array).max(axis, keepdims=True)
    return xp.floor_to_power_of_two(xp.where(largest > 1e-290, largest, 1))


def _shorten(array: Array, scale: Array, bits: int) -> Array:
    unit = scale * 2.0 ** (1 - bits)
    return xp.rint(array / unit) * unit


@pytree
class Split:
    """A matrix as (high + low) · diag(scale), where `high` has only `bits` binary places."""

    high: Array
    low: Array
    scale: Array
    bits: int = static()

    def _contract(self, vectors: Pair, axis: int) -> Pair:
        spare = 53 - self.bits - ceil(log2(len(vectors[0])))
        rest, pieces, scale = vectors[0], [], power_of_two(vectors[0], 0)
        for index in range(ceil(self.bits / spare)):
            pieces.append(_shorten(rest, scale * 2.0 ** (-spare * index), spare))
            rest = rest - pieces[-1]
        multiply = dot if axis else t_dot
        products = multiply(self.high, xp.concatenate([*pieces, rest + vectors[1]], 1))
        *exact, remainder = products.reshape(len(products), len(pieces) + 1, -1).swapaxes(0, 1)
        return add(*exact, remainder + multiply(self.low, vectors[0] + vectors[1]))

    def dot(self, columns: Pair) -> Pair:
        return self._contract((self.scale.T * columns[0], self.scale.T * columns[1]), 1)

    def t_dot(self, columns: Pair) -> Pair:
        high, low = self._contract(columns, 0)
        return self.scale.T * high, self.scale.T * low


def split(X: Array, weights: Array, shift: Array, bits: int = 30) -> Split:
    """[1, X − shift] without rounding, and zero in the rows of weight zero.

    Products gain about `bits` bits. Fewer bits mean fewer pieces, and so less time.
    """
    X, shift = xp.pad(X, ((0, 0), (1, 0)), constant_values=1.0), xp.pad(shift, (1, 0))
    is_counted = weights[:, None] > 0
    centred, error = (xp.where(is_counted, part, 0) for part in _two_sum(X, -shift[None]))
    scale = power_of_two(centred, 0)
    centred = centred / scale
    high = _shorten(centred, 1.0, bits)
    return Split(high, (centred - high) + error / scale, scale, bits)
