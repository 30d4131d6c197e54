"""Newton's method for one λ, with a new Hessian at every step.

Its state is scalars and vectors, so on a small problem NumPy spends little time on the logic, and
the traced program is short. The line search and the stopping rule are those of `newton`.
"""

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import while_loop
from jaxreg.solvers.line_search import assess_trial
from jaxreg.solvers.model import RUNNING, Anchor, Iterate, Outcome, Settings, Task
from jaxreg.solvers.termination import can_terminate, check_convergence
from jaxreg.status import Status
from jaxreg.tracing import Array, is_traced, replace, select


def minimize(task: Task, lam: Array, theta: Array, is_wanted: Array, settings: Settings) -> Outcome:
    """Minimize from `theta` (k,), unless the λ is not wanted."""
    zero = 0 * xp.zeros((), theta.dtype)

    def accept(
        last: Iterate, theta: Array, value: Array, gradient: Array, rows: tuple[Array, ...]
    ) -> tuple[Iterate, Array]:
        """Move to a trial point, and find the step from there."""
        eta, _, curvature = rows
        anchor = Anchor(
            lam, task.hessian(eta, curvature), curvature, zero, task.is_concave(curvature)
        )
        model = task.model(anchor)
        step = task.solve(model, lam, -gradient)
        size, n_iter = task.relative_size(step, theta, lam), last.n_iter + 1
        history = _record_value(last.history, n_iter, value)
        current = Iterate(
            theta, value, gradient, last.status, n_iter, history, zero + 1, zero, np.True_, size
        )

        def check() -> Iterate:
            measured = replace(model, anchor=replace(anchor, scatter=task.scatter(*rows)))
            sharpness = task.sharpness(measured, theta, lam)
            judged = replace(current, exact_size=last.exact_size)
            status, _ = check_convergence(
                task, measured, sharpness, lam, judged, step, size, settings.max_iter
            )
            # The last step is known, and too short to need a line search.
            return replace(
                current, theta=select(status == Status.OK, theta + step, theta), status=status
            )

        is_due = can_terminate(task, lam, current, step, size)
        is_due = is_due | anchor.is_concave | (n_iter >= settings.max_iter)
        return check() if is_traced(is_due) or is_due else current, step

    def try_step(state: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        last, step = state
        is_first, move = last.n_iter < 0, last.length * step
        theta = last.theta + move
        loss, gradient, rows = task.rows.expand(theta)
        value, gradient = task.penalised(loss, gradient, theta, lam)
        trial = assess_trial(task, last, move, value, gradient)

        def reject() -> tuple[Iterate, Array]:
            theta = xp.where(is_first & task.active, task.start, last.theta)
            status = xp.where(trial.is_stuck, task.domain_status, last.status)
            # A step that has shrunk to 0 counts, so that max_iter ends any search.
            n_iter = last.n_iter + (~is_first & (last.length == 0))
            status = xp.where(n_iter > settings.max_iter, int(Status.MAX_ITER), status)
            fields = {"theta": theta, "status": status, "n_iter": n_iter}
            return replace(last, length=trial.next_length, **fields), step

        if is_traced(trial.is_accepted):  # a rejection is rare, so both cost less than a branch
            return select(trial.is_accepted, accept(last, theta, value, gradient, rows), reject())
        return accept(last, theta, value, gradient, rows) if trial.is_accepted else reject()

    start = Iterate(
        theta=task.rows.centred(theta),
        value=zero + np.inf,
        gradient=xp.zeros_like(theta),
        status=select(is_wanted, np.int32(RUNNING), np.int32(Status.INVALID_DATA)),
        n_iter=np.int32(-1),
        history=xp.zeros(settings.history_length, theta.dtype),
        length=zero + 1,
        lost=zero,
        is_exact=np.True_,
        exact_size=zero + np.inf,
    )
    end, _ = while_loop(lambda state: state[0].running, try_step, (start, start.gradient))
    return Outcome(end.theta, end.value, end.status, xp.maximum(end.n_iter, 0), end.history)


def _record_value(history: Array, n_iter: Array, value: Array) -> Array:
    """Fill the history from this step on."""
    return xp.where(xp.arange(len(history)) >= n_iter, value, history) if len(history) else history
