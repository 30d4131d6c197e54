"""When Newton's method stops, and with which status, at one λ or at a batch of them."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.solvers.model import RUNNING, Iterate, Model, Sharpness, Task
from jaxreg.status import Status
from jaxreg.tracing import Array, is_traced


def check_convergence(
    task: Task,
    model: Model,
    sharpness: Sharpness,
    lams: Array,
    iterate: Iterate,
    step: Array,
    size: Array,
    max_iter: Array,
) -> tuple[Array, Array]:
    """Return the status, which may be `RUNNING`, and whether the step is within the tolerance.

    Args:
        step: The full step from `iterate`.
        size: The relative distance to the minimum, if the model is sound.
    """
    is_exact, is_flat = iterate.is_exact, task.is_flat(iterate.value, iterate.gradient, step)
    error = size
    if is_traced(is_exact) or is_exact.any():
        error = size * xp.where(is_exact, task.contraction(sharpness, step), 1)
    is_short = error <= sharpness.tol
    # A short step shows convergence only if the true Hessian is at least 1 / (2 · slack) of the
    # model. One that overstates the curvature, as it does once a rare category saturates, hides
    # the error along that direction.
    is_sound = iterate.lost * sharpness.softness + model.error(lams) <= 0.5
    has_converged = is_short & (is_sound | is_exact) & ~sharpness.is_blurred
    # Exact steps that no longer shrink are rounding noise.
    is_noise = is_exact & is_flat & (size <= task.accuracy / 4) & (2 * size > iterate.exact_size)
    is_imprecise = is_exact & ((sharpness.is_blurred & (is_flat | is_short)) | ~xp.isfinite(size))
    is_exhausted = (iterate.n_iter >= max_iter) & (is_exact | ~is_short)
    has_failed = is_imprecise | task.is_vanishing(iterate.value, lams)

    status = xp.where(is_exhausted, np.int32(Status.MAX_ITER), np.int32(RUNNING))
    status = xp.where(has_converged | is_noise, int(Status.OK), status)
    status = xp.where(has_failed, int(Status.PRECISION), status)
    return xp.where(model.anchor.is_concave, int(Status.NOT_CONVEX), status), is_short


def can_terminate(task: Task, lam: Array, iterate: Iterate, step: Array, size: Array) -> Array:
    """A cheap test, which is false only if an exact model's step neither converges nor fails."""
    is_long = (
        (size > task.tol / task.min_contraction) & (size > task.accuracy / 4) & (size < np.inf)
    )
    is_flat = task.is_flat(iterate.value, iterate.gradient, step)
    return ~is_long | is_flat | task.is_vanishing(iterate.value, lam)
