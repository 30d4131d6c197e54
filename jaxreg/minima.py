"""The minimum of a convex function of one number, for many such functions side by side."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_vectorized,
    while_loop,
)
from jaxreg.linalg import divide, epsilon
from jaxreg.tracing import Array, pytree, select

# From a point to the function's value and its first two derivatives there.
Expansion = Callable[[Array], Sequence[Array]]

_MAX_STEPS = 300


@pytree
class Point:
    """A function's value and its first two derivatives."""

    at: Array
    value: Array
    slope: Array
    bend: Array

    @property
    def is_finite(self) -> Array:
        return xp.isfinite(self.value) & xp.isfinite(self.slope)


def expand(function: Expansion, at: Array) -> Point:
    return Point(at, *function(at))


def descend(function: Expansion, guess: Array) -> Array:
    """Where the function is least, to half the digits; far out if it falls for ever.

    Newton's steps are taken while they shrink. Other steps grow until they pass the minimum or
    leave the function's domain, and then bisect. It is not differentiable.
    """
    starts = xp.asarray([0, 1, -1, 0], guess.dtype).reshape(4, *(1,) * guess.ndim) + 0 * guess[None]
    starts = xp.at(starts)[3].set(guess)
    values = map_vectorized(lambda start: function(start)[0], starts)
    best = xp.where(xp.isfinite(values), values, np.inf).argmin(0)
    first = expand(function, xp.take_along_axis(starts, best[None], 0)[0])

    def step(state: tuple[Point, Array, Array, Array, Array]) -> tuple:
        point, gap, stride, is_running, count = state
        newton = xp.abs(point.slope / point.bend)
        fallback = xp.where(gap < np.inf, gap / 2, 3 * stride)
        stride = xp.where(2 * newton <= xp.minimum(stride, gap), newton, fallback)
        # In a tail the value tends to 0, and the first one says what is negligible.
        size = xp.abs(point.value) + xp.minimum(xp.abs(first.value), 1)
        gain = xp.abs(point.slope) * xp.maximum(stride, xp.minimum(newton, gap))
        eps = epsilon(size)
        is_running = (
            is_running & (gain > eps * size) & (xp.minimum(newton, gap) > eps * xp.abs(point.at))
        )
        trial = expand(function, point.at - xp.sign(point.slope) * stride)
        is_short = trial.is_finite & (xp.sign(trial.slope) == xp.sign(point.slope))
        point = select(is_running & trial.is_finite, trial, point)
        return point, xp.where(is_short, gap - stride, stride), stride, is_running, count + 1

    state = first, xp.full_like(guess, np.inf), 2 + 2 * xp.abs(first.at), first.is_finite, 0
    return while_loop(lambda s: s[3].any() & (s[4] < _MAX_STEPS), step, state)[0].at


def polish(function: Expansion, at: Array) -> Array:
    """Two Newton steps from near a minimum give it all its digits, and two derivatives."""
    for _ in range(2):
        point = expand(function, at)
        is_near = xp.abs(point.slope) < 1e-3 * point.bend * (1 + xp.abs(at))
        at = at - divide(point.slope, xp.where(is_near, point.bend, 0))
    return at
