"""One trial of a backtracking line search, at one λ or at a batch of them."""

from typing import NamedTuple

import numpy as np

from jaxreg.backend import xp
from jaxreg.linalg import epsilon
from jaxreg.solvers.model import Iterate, Task
from jaxreg.tracing import Array, is_traced

_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant


class Trial(NamedTuple):
    """Attributes:
    next_length: The fraction of the full step to try after a rejection.
    is_stuck: The iterate is at the edge of the region where the loss is finite.
    """

    is_accepted: Array
    is_finite: Array
    next_length: Array
    is_stuck: Array


def assess_trial(task: Task, iterate: Iterate, move: Array, value: Array, gradient: Array) -> Trial:
    """From the objective's `value` and `gradient` at `iterate.theta` + `move`.

    The first trial evaluates the starting point. If the loss is not finite there, the caller
    tries the task's own start, with a length of 0.
    """
    is_first, is_retry = iterate.n_iter < 0, iterate.length == 0
    slope, end_slope = xp.vecdot(iterate.gradient, move), xp.vecdot(gradient, move)
    rise, eps = value - iterate.value, epsilon(value)
    value_eps = epsilon(np.float32()) if task.rows.has_rough_values else eps
    # Near the minimum the values are mostly rounding, but the slopes of a convex function are not.
    is_level = (rise <= 64 * value_eps * task.noise(iterate.value)) & (end_slope <= -0.8 * slope)
    is_falling = (end_slope <= 0) & (task.rows.prior is None)  # Firth's penalty is not convex
    is_finite = xp.isfinite(value + end_slope) & (~is_first | is_retry | (value <= task.ceiling))
    is_sufficient = rise <= _SUFFICIENT_DECREASE * slope
    is_accepted = is_finite & (is_first | is_sufficient | is_falling | is_level)
    if not is_traced(is_accepted) and is_accepted.all():
        return Trial(is_accepted, is_finite, iterate.length, ~is_accepted)

    # Back off to the minimum of a parabola. Where the loss has saturated, a step can be too long
    # by many orders of magnitude, so also come back to the size of θ.
    size, moved = task.scale**2 + xp.vecdot(iterate.theta, iterate.theta), xp.vecdot(move, move)
    parabola = xp.fmin(xp.fmax(-slope / (2 * (rise - slope)), 0.1), 0.5)
    shorter = iterate.length * xp.fmin(parabola, xp.fmax(xp.sqrt(size / moved), eps))
    is_last_resort = xp.where(is_first, is_retry, xp.sqrt(moved) <= eps**0.75 * xp.sqrt(size))
    return Trial(
        is_accepted, is_finite, xp.where(is_first, 0, shorter), ~is_finite & is_last_resort
    )
