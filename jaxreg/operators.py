"""Matrices for the `tikhonov` option."""

from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np


def difference_operator(shape: Any, order: int = 1) -> np.ndarray:
    """The L for which ‖L coef‖² sums the squared differences of neighbouring coefficients.

    Args:
        shape: The number of coefficients; or the shape of a grid that they fill in C order, as the
            pixels of an image do, for the differences along each of its axes.
        order: 1 leaves a constant free, 2 a straight line, and so on.

    Examples:
        >>> print(jaxreg.difference_operator(4, order=2))
        [[ 1. -2.  1.  0.]
         [ 0.  1. -2.  1.]]
    """
    sizes = tuple(shape) if np.ndim(shape) else (shape,)
    if not isinstance(order, Integral) or order < 1:
        raise ValueError(f"order is {order!r}; pass a whole number from 1 up.")
    if (
        not all(isinstance(size, Integral) and size > 0 for size in sizes)
        or max(sizes, default=0) <= order
    ):
        raise ValueError(f"shape is {shape!r}; pass whole numbers, one of them above the order.")

    def along(axis: int) -> np.ndarray:
        factors = [np.eye(size) for size in sizes]
        factors[axis] = np.diff(factors[axis], int(order), axis=0)
        return reduce(np.kron, factors)

    return np.concatenate([along(axis) for axis in range(len(sizes))])
