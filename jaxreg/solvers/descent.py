"""Gradient descent through optax."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
lazy import optax

from jaxreg.backend.modes import check_xla_usable, is_tracing
from jaxreg.lapack import cholesky
from jaxreg.linalg import divide, dot, dot_t, invert_upper
from jaxreg.solvers.model import RUNNING, Outcome, Settings, Task
from jaxreg.status import Status
from jaxreg.tracing import Array, pytree

_CHECK_EVERY = 100  # steps between looks at the true Hessian, which show a hopeless run


@pytree
class _State:
    point: Array
    value: Array
    gradient: Array
    optimizer: Any
    n_iter: Array
    history: Array


def solve(task: Task, lams: Array, wanted: Array, settings: Settings) -> Outcome:
    """Minimise for the `wanted` ones of `lams` (L,), each from the task's starting point.

    optax computes only in JAX, so this solver is compiled on every device.
    """
    check_xla_usable()
    outcome = _solve_compiled(task, lams, wanted, settings)
    return outcome if is_tracing() else jax.device_get(outcome)


@partial(jax.jit, static_argnums=3)
def _solve_compiled(task: Task, lams: Array, wanted: Array, settings: Settings) -> Outcome:
    return lax.map(lambda lane: _descend(task, lane[0], lane[1], settings), (lams, wanted))


def _descend(task: Task, lam: Array, wanted: Array, settings: Settings) -> Outcome:
    """The optimiser sees coordinates in which the Hessian is I if all rows have `task.curvature`.

    Where that bounds all Hessians, learning rates up to 1 are safe at any scale of the data.
    """
    optimizer = optax.with_extra_args_support(settings.optimizer or optax.lbfgs())
    lams, k = lam[None], len(task.gram)
    active, unit = task.active[:k], jnp.where(task.scale > 0, task.scale, 1)
    matrix = task.curvature * task.gram * jnp.outer(active, active)
    added = task.jitter * jnp.diagonal(matrix) + 2 * lam * task.penalty[:k] + ~active
    # Values count in the loss's own units, so that a line search sees numbers near 1.
    height = unit**2 * (1 if task.rows.family.max_curvature else task.curvature)
    axes = jnp.sqrt(height) * invert_upper(cholesky(matrix + jnp.diag(added)).T)

    def to_theta(point: Array) -> Array:
        return task.rows.centred(dot_t(point.reshape(-1, k), axes).ravel())

    def theta_at(point: Array) -> Array:
        return (task.rows.centred(task.start) + to_theta(point))[None]

    def evaluate(point: Array) -> tuple[Array, Array]:
        value, gradient = task.evaluate(theta_at(point), lams)
        return value[0] / height, dot(gradient.reshape(-1, k), axes).ravel() / height

    # Line searches differentiate this; the gradient comes from the same pass as the value.
    @jax.custom_jvp
    def value_fn(point: Array) -> Array:
        return evaluate(point)[0]

    @value_fn.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = evaluate(*primals)
        return value, dot(gradient, tangents[0])

    def rough_size(state: _State) -> Array:
        return task.relative_size(to_theta(state.gradient)[None], theta_at(state.point), lams)[0]

    def take_step(state: _State) -> _State:
        updates, memory = optimizer.update(
            state.gradient,
            state.optimizer,
            state.point,
            value=state.value,
            grad=state.gradient,
            value_fn=value_fn,
        )
        point = optax.apply_updates(state.point, updates)
        value, gradient = evaluate(point)
        n_iter = state.n_iter + 1
        history = state.history.at[n_iter].set(value) if settings.history else state.history
        return _State(point, value, gradient, memory, n_iter, history)

    def run_and_check(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        state, goal, _ = carry
        stop = jnp.minimum(state.n_iter + _CHECK_EVERY, settings.max_iter)
        state = lax.while_loop(
            lambda s: (s.n_iter < stop) & (rough_size(s) > goal), take_step, state
        )

        # A small gradient is no proof where the loss is flat: Newton's step measures the error.
        theta = theta_at(state.point)
        value, gradient = task.evaluate(theta, lams)
        exact = task.model_at(theta[0], lam)
        step = -task.solve(exact, lams, gradient)
        size = task.relative_size(step, theta, lams)[0]
        flat = task.is_flat(value, gradient, step)[0]
        sharpness = task.sharpness(exact, theta, lams)
        tol, is_blurred = sharpness.tol[0], sharpness.is_blurred[0]
        rough = rough_size(state)
        is_spent = state.n_iter >= settings.max_iter
        is_stalled = flat & (state.n_iter == stop) & (size <= task.accuracy / 4)
        status = jnp.select(
            [
                ~jnp.isfinite(value[0] + rough),
                exact.anchor.is_concave,
                (is_blurred & flat) | task.is_vanishing(value, lams)[0],
                ~is_blurred & ((size <= tol) | is_stalled),
                is_spent,
                rough == 0,
            ],
            [
                jnp.where(state.n_iter == 0, Status.NOT_FINITE, Status.DIVERGED),
                Status.NOT_CONVEX,
                Status.PRECISION,
                Status.OK,
                Status.MAX_ITER,
                Status.PRECISION,
            ],
            RUNNING,
        )
        goal = rough * jnp.clip(jnp.nan_to_num(divide(tol, size)), 0, 1) / 2
        return state, goal, status.astype(jnp.int32)

    point = jnp.zeros_like(task.start)
    value, gradient = evaluate(point)
    history = jnp.full(settings.history_length, value)
    state = _State(point, value, gradient, optimizer.init(point), jnp.int32(0), history)
    status = jnp.where(wanted, jnp.int32(RUNNING), jnp.int32(Status.INVALID_DATA))
    state, _, status = lax.while_loop(
        lambda carry: carry[2] == RUNNING, run_and_check, (state, task.tol, status)
    )
    history = jnp.where(jnp.arange(len(history)) < state.n_iter, state.history, state.value)
    return Outcome(
        theta_at(state.point)[0], state.value * height, status, state.n_iter, history * height
    )
