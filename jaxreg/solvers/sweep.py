"""Many λ by Newton's method: from the largest down, in groups that start from the group before."""

from typing import Any

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import scan, stack_trees
from jaxreg.linalg import dot, lagrange_weights
from jaxreg.solvers import exact_newton, newton
from jaxreg.solvers.model import Outcome, Settings, Task
from jaxreg.status import Status
from jaxreg.tracing import Array, replace, select


def _predict(lams: Array, known_lams: Array, known: Array, count: int) -> Array:
    """Starting points for `lams`: the path is smooth in log λ, so extrapolate the group before."""
    if len(lams) == 1:
        return known
    picked = np.linspace(0, len(lams) - 1, min(count, len(lams))).round().astype(int)
    nodes, at = xp.log(known_lams[picked]), xp.log(lams)
    lagrange = lagrange_weights(nodes, at)
    # Repeated λ, zeros and wide gaps fail this test, and start from the nearest solution.
    is_near = (xp.abs(lagrange).sum(-1) < 6.0**count) & (nodes[-1] - at < 5)
    return dot(
        xp.where(is_near[:, None], lagrange, np.eye(len(nodes), dtype=lams.dtype)[-1:]),
        known[picked],
    )


def _solve_each(
    task: Task, lams: Array, wanted: Array, settings: Settings, guide: Array, starts: Array | None
) -> Outcome:
    """One λ at a time, each from the solution before it."""

    def solve_lam(known: Array, entry: tuple[Array, ...]) -> tuple[Array, Outcome]:
        lam, is_wanted, guide, start = entry
        theta = guide + known if start is None else xp.where(xp.isnan(start), guide + known, start)
        found = exact_newton.minimize(task, lam, theta, is_wanted, settings)
        return select(found.status <= Status.MAX_ITER, found.theta, theta) - guide, found

    first, entries = select(guide.any(), 0 * task.start, task.start), (lams, wanted, guide, starts)
    if len(lams) == 1:
        return stack_trees([solve_lam(first, jax.tree.map(lambda a: a[0], entries))[1]])
    order = xp.argsort(-lams)
    found = scan(solve_lam, first, jax.tree.map(lambda a: a[order], entries))[1]
    return jax.tree.map(lambda a: a[xp.argsort(order)], found)


def solve(
    task: Task, lams: Array, wanted: Array, settings: Settings, guide: Array, starts: Array | None
) -> Outcome:
    """Minimise for the `wanted` ones of `lams` (L,), given in any order.

    What is extrapolated from group to group is the distance from `guide` (L, k). Those of `starts`
    (L, k) that are not NaN take the place of that.
    """
    is_textbook = settings.solver == "newton"
    if task.uses_exact_newton(len(lams), is_textbook):
        return _solve_each(task, lams, wanted, settings, guide, starts)
    width = 1 if is_textbook else min(len(lams), task.max_width)
    groups = -(-len(lams) // width)
    if not (is_textbook or settings.history or task.rows.family.is_quadratic or task.rows.prior):
        task = replace(task, rows=task.rows.roughly())  # the values only guard the line search
    cost, renewal_interval = task.model_cost(width), task.renewal_interval(width)

    # The padding repeats the largest λ, where steps are cheapest.
    order = xp.argsort(-lams)
    padding = groups * width - len(lams)
    padded = order[(np.arange(groups * width) - padding).clip(min=0)].reshape(groups, width)

    def solve_group(carry: tuple[Any, ...], group: tuple[Array, ...]) -> tuple:
        model, known_lams, known, renew, is_spent, fallback = carry
        lams, wanted, guide, starts = group
        theta = guide + _predict(lams, known_lams, known, task.nodes)
        theta = theta if starts is None else xp.where(xp.isnan(starts), theta, starts)
        renew = renew | ~(model.error(lams[-1]) < 0.5)
        wanted = wanted & ~is_spent
        guarded = replace(task, start=fallback[0], ceiling=fallback[1])
        found, model = newton.minimise(
            guarded, lams, theta, wanted, model, renew, renewal_interval, settings
        )
        # The minimum falls with λ, so a start far above the last one is a failed extrapolation.
        # It may saturate the loss, and spoil the Hessian that its group shares.
        last = found.theta[-1], found.value[-1] + abs(found.value[-1])
        fallback = select(found.status[-1] == Status.OK, last, fallback)
        is_slow = (width == 1) | (found.n_iter.max() > 2 + 1.2 * cost**0.5)
        known = select(found.status <= Status.MAX_ITER, found.theta, theta) - guide
        is_spent = is_spent | settings.gives_up & (found.status == Status.MAX_ITER).any()
        renew = xp.where(wanted.any(), is_slow, renew)
        return (model, lams, known, renew, is_spent, fallback), found

    model, is_usable = task.first_model(lams[padded[0]], width == 1 and not is_textbook)
    start = xp.broadcast_to(xp.where(guide.any(), 0, task.start), (width, len(task.start)))
    unknown = xp.full(width, np.nan, lams.dtype)
    fallback = task.start, xp.asarray(task.ceiling, lams.dtype)
    carry = model, unknown, start, xp.asarray(not is_usable), np.False_, fallback
    in_groups = jax.tree.map(lambda array: array[padded], (lams, wanted, guide, starts))
    found: Outcome = scan(solve_group, carry, in_groups)[1]
    place = xp.at(xp.zeros_like(order))[order].set(padding + xp.arange(len(lams)))
    return jax.tree.map(lambda leaf: leaf.reshape(groups * width, *leaf.shape[2:])[place], found)
