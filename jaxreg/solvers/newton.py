"""Newton's method with a line search, for a group of neighbouring λ at once.

The group shares one model of the Hessian, so a step for all its λ costs two matrix products.
Secant updates (L-BFGS) make up for the model's error, and it is renewed after
`renewal_interval` steps.
"""

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    while_loop,
)
from jaxreg.linalg import epsilon
from jaxreg.solvers.line_search import assess_trial
from jaxreg.solvers.model import RUNNING, Iterate, Model, Outcome, Settings, Sharpness, Task
from jaxreg.solvers.termination import check_convergence
from jaxreg.status import Status
from jaxreg.tracing import Array, branch, pytree, replace, select

_MEMORY = 4  # secant pairs kept
_MAX_FLOAT32_STEPS = 7
_FLOAT32_NOISE = 1e-4  # the rounding of a gradient may account for a relative step up to this
_STEP_GAIN = 12  # the factor by which a step can be expected to shrink the error


@pytree
class _Lanes(Iterate):
    """`pairs` (memory, 2, B, k) holds recent changes in θ and in the gradient, newest first."""

    pairs: Array


def _propose(task: Task, model: Model, lams: Array, gradient: Array, pairs: Array) -> Array:
    """The full step: the two-loop recursion of L-BFGS, around the model's inverse.

    Each pair is scaled so that its product is 1.
    """
    vector, shares = -gradient, []
    for move, change in pairs:
        shares.append(xp.vecdot(move, vector)[:, None])
        vector = vector - shares[-1] * change
    vector = task.solve(model, lams, vector)
    for (move, change), share in zip(pairs[::-1], shares[::-1], strict=True):
        vector = vector + (share - xp.vecdot(change, vector)[:, None]) * move
    return vector


def _add_pair(pairs: Array, move: Array, before: Array, after: Array, is_taken: Array) -> Array:
    """Record the `move` and the change in the gradient, in the lanes where it `is_taken`."""
    if not len(pairs):
        return pairs
    change = after - before
    product, slope = xp.vecdot(change, move), xp.vecdot(before, move)
    unit = xp.where(product > abs(slope) * epsilon(move) ** 0.5, 1 / xp.sqrt(product), 0)
    newest = unit[None, None, :, None] * xp.stack([move, change])[None]
    return xp.where(is_taken[None, None, :, None], xp.concatenate([newest, pairs[:-1]]), pairs)


def _improve_start(
    task: Task, model: Model, lams: Array, theta: Array, pairs: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    """Take full steps with float32 gradients, for as long as they lower the objective.

    Returns the new θ, the secant pairs, and the number of steps. They decide no status.
    """
    eps = epsilon(np.float32())
    goal = xp.maximum(_STEP_GAIN * task.tol, 8 * eps)

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        last, last_value, last_gradient, step, last_error, pairs, is_active, count = state
        theta = (last + step).astype(np.float32).astype(last.dtype)
        value, gradient = task.evaluate_approximately(theta, lams)
        is_finite = xp.isfinite(value + gradient.sum(-1))
        is_taken = is_active & is_finite & (value <= last_value + 64 * eps * task.noise(last_value))
        is_informative = is_taken & (count > 0) & (last_error > _FLOAT32_NOISE)
        pairs = _add_pair(pairs, theta - last, last_gradient, gradient, is_informative)
        step = _propose(task, model, lams, gradient, pairs)
        error = task.relative_size(step, theta, lams)
        is_active = is_taken & (error < xp.where(error > _FLOAT32_NOISE, 1, 0.3) * last_error)
        theta, value, gradient = select(is_taken, (theta, value, gradient), state[:3])
        step = xp.where(is_active[:, None], step, 0)
        return theta, value, gradient, step, error, pairs, is_active, count + 1

    def should_continue(state: tuple[Array, ...]) -> Array:
        *_, error, _, is_active, count = state
        return (is_active & (error > goal)).any() & (count < _MAX_FLOAT32_STEPS)

    unknown, zeros = xp.full_like(lams, np.inf), xp.zeros_like(theta)
    start = theta, unknown, zeros, zeros, unknown, pairs, wanted, np.int32(0)
    theta, _, _, step, error, pairs, _, count = while_loop(should_continue, take_step, start)
    return theta + xp.where(error[:, None] < 0.01, step, 0), pairs, count


def _judge(
    task: Task,
    model: Model,
    sharpness: Sharpness,
    lams: Array,
    lanes: _Lanes,
    step: Array,
    size: Array,
    max_iter: Array,
) -> tuple[_Lanes, Array, Array]:
    """Finish the lanes that have converged or never will.

    Returns which of the rest can move, and which wait for their `lost` curvature to be measured.
    """
    verdict, is_short = check_convergence(task, model, sharpness, lams, lanes, step, size, max_iter)

    is_started = lanes.n_iter >= 0
    is_judged = lanes.running & is_started
    lanes = replace(
        lanes,
        # The last step is known and too short to need a line search, so it comes free.
        theta=select(is_judged & (verdict == Status.OK), lanes.theta + step, lanes.theta),
        status=xp.where(is_judged, verdict, lanes.status),
        exact_size=xp.where(lanes.is_exact & is_started, size, lanes.exact_size),
    )
    can_move = ~is_started | ((size > sharpness.tol) & (lanes.n_iter < max_iter))
    is_waiting = is_started & is_short & xp.isnan(lanes.lost)
    return lanes, lanes.running & can_move, lanes.running & is_waiting


def _search(task: Task, lams: Array, lanes: _Lanes, step: Array, moving: Array) -> _Lanes:
    """Try one point of the line search in each moving lane."""
    is_first = lanes.n_iter < 0
    move = xp.where((is_first | ~moving)[:, None], 0, lanes.length[:, None] * step)
    theta = lanes.theta + move
    value, gradient = task.try_points(theta, lams, moving)
    trial = assess_trial(task, lanes, move, value, gradient)
    accepted, is_retry = moving & trial.is_accepted, lanes.length == 0
    fallback = xp.where(task.active[None], task.start[None], lanes.theta)
    status = xp.where(moving & trial.is_stuck, task.domain_status, lanes.status)
    n_iter = lanes.n_iter + (accepted | (moving & ~is_first & is_retry))

    pairs = _add_pair(lanes.pairs, move, lanes.gradient, gradient, accepted & ~is_first)
    kept = select(moving & is_first, fallback, lanes.theta), lanes.value, lanes.gradient
    theta, value, gradient = select(accepted, (theta, value, gradient), kept)
    is_later = xp.arange(lanes.history.shape[1])[None] >= n_iter[:, None]
    return replace(
        lanes,
        theta=theta,
        value=value,
        gradient=gradient,
        status=status,
        n_iter=n_iter,
        history=xp.where(is_later, value[:, None], lanes.history),
        length=xp.where(moving & ~accepted, trial.next_length, 1),
        pairs=pairs,
        lost=xp.where(accepted, np.nan, lanes.lost),
        is_exact=lanes.is_exact & is_first & trial.is_finite,
    )


def minimise(
    task: Task,
    lams: Array,
    theta: Array,
    wanted: Array,
    model: Model,
    renew: Array,
    renewal_interval: int,
    settings: Settings,
) -> tuple[Outcome, Model]:
    """Minimise from `theta` (B, k) for the `wanted` ones of `lams` (B,), given in falling order.

    The first steps use `model` unless `renew` is set. Also returns the last model, for reuse.
    """
    width, k = theta.shape
    no_pairs = xp.zeros((_MEMORY * (renewal_interval > 1), 2, width, k), theta.dtype)

    def choose_model(
        model: Model, theta: Array, running: Array, renew: Array
    ) -> tuple[Model, Array, Array]:
        kept = model, xp.zeros(width, bool), xp.full_like(lams, np.nan)
        return branch(
            ~renew,
            lambda: kept,
            lambda: select(renew, task.renew(model, theta, lams, running), kept),
        )

    theta, pairs, spent = task.rows.centred(theta), no_pairs, np.int32(0)
    if (
        task.float32_rows is not None
        and settings.max_iter > 4 * _MAX_FLOAT32_STEPS
        and not settings.history
    ):
        model, renew = choose_model(model, theta, wanted, renew & wanted.any())[0], np.False_
        is_useful = wanted & task.is_float32_accurate(model)
        theta, pairs, spent = _improve_start(task, model, lams, theta, pairs, is_useful)
    max_iter = settings.max_iter - spent

    def use_model(state: tuple[_Lanes, Model, Array]) -> tuple[_Lanes, Model, Array]:
        lanes, model, renew = state
        model, is_exact, lost = choose_model(model, lanes.theta, lanes.running, renew)
        sharpness = task.sharpness(model, lanes.theta, lams)
        deadline = xp.maximum(lanes.n_iter, 0) + xp.where(
            renew, renewal_interval, xp.maximum(renewal_interval - spent, 0)
        )

        def iterate(state: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
            lanes = state[0]
            step = _propose(task, model, lams, lanes.gradient, lanes.pairs)
            error = task.error(model, lams, lanes.theta, lanes.gradient, step)
            lanes, moving, waiting = _judge(
                task, model, sharpness, lams, lanes, step, error, max_iter
            )
            goes_on = moving.any() & ~(moving & (lanes.n_iter >= deadline)).any()

            def search() -> _Lanes:
                is_wanted = moving & (lanes.n_iter >= 0)
                needed = xp.where(is_wanted, xp.minimum(sharpness.tol / error, 1) / 4, 1)
                better = task.improve(model, lams, lanes.theta, lanes.gradient, step, needed)
                return _search(task, lams, lanes, better, moving & goes_on)

            if renewal_interval == 1:  # the next model settles the lanes that wait
                return branch(~goes_on, lambda: lanes, search), goes_on
            is_due = waiting.any() & ~goes_on

            def measure() -> Array:
                found = xp.nan_to_num(task.lost(model, lams, lanes.theta), nan=np.inf)
                return xp.where(is_due, found, lanes.lost)

            lanes = replace(lanes, lost=branch(~is_due, lambda: lanes.lost, measure))
            return branch(~goes_on, lambda: lanes, search), goes_on | is_due

        is_backing_off = (lanes.length > 0) & (lanes.length < 1) & (width > 1)
        length = xp.where(is_backing_off, lanes.length, 1)
        pairs = select(renew, no_pairs, lanes.pairs)
        lanes = replace(lanes, length=length, pairs=pairs, lost=lost, is_exact=is_exact)
        lanes, _ = while_loop(lambda state: state[1], iterate, (lanes, np.True_))
        return lanes, model, np.True_

    unknown = xp.full_like(lams, np.inf)
    lanes = _Lanes(
        theta=theta,
        value=unknown,
        gradient=xp.zeros_like(theta),
        status=xp.where(wanted, np.int32(RUNNING), np.int32(Status.INVALID_DATA)),
        n_iter=xp.full(width, -1, np.int32),
        history=xp.zeros((width, settings.history_length), theta.dtype),
        length=unknown,
        pairs=pairs,
        lost=unknown,
        is_exact=xp.zeros(width, bool),
        exact_size=unknown,
    )
    lanes, model, _ = while_loop(
        lambda state: state[0].running.any(), use_model, (lanes, model, renew)
    )
    n_iter = xp.maximum(lanes.n_iter, 0) + wanted * spent
    return Outcome(lanes.theta, lanes.value, lanes.status, n_iter, lanes.history), model
