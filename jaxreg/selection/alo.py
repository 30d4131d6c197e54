"""Approximate leave-one-out: one Newton step from the full fit stands in for each refit.

The step is accurate where the score is spread over many rows. Near separation a few rows carry it,
and their steps are long and can be far off; those rows are refitted.
"""

from dataclasses import replace

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential
from jaxreg.blocks import in_groups, ungroup
from jaxreg.compiling import jit
from jaxreg.influence import linearise
from jaxreg.joint import of_target
from jaxreg.linalg import dot, lagrange_weights
from jaxreg.messages import Message, Parameter
from jaxreg.objective import Rows
from jaxreg.probing import Null
from jaxreg.problem import Problem
from jaxreg.reduction import Reduced
from jaxreg.selection.kfold import refit_rows
from jaxreg.selection.scoring import LOSSES, Curve, Tally, to_curve
from jaxreg.selection.study import Study
from jaxreg.sharding import largest
from jaxreg.solution import Solution
from jaxreg.status import InputError, Status
from jaxreg.threads import map_entries
from jaxreg.tracing import Array, branch, is_traced, pytree
from jaxreg.views import narrowed

# A row is weak if its step in η is this long, and adds this share of the log loss.
_LONG_STEP, _LARGE_SHARE = 0.5, 0.03
_RUNAWAY = 15.0  # about the loss of a row whose refit separates, at a tiny λ
_MAX_REFITS = 33

# A Hessian for each λ would cost three times the path. What it gives is smooth in log λ, so large
# problems take it at every fourth λ, and at any other where interpolation is not good enough.
_STRIDE, _NODES, _TOLERANCE = 4, 8, 3e-6
_LARGE_WORK = 2**23
_GROUP = 10  # λ that share a product with the design


@pytree
class _Weakness:
    """For each λ.

    Attributes:
        log_loss: The score, above the least that any η could give.
        rows, shares: (L, m) The weak rows, and what their steps add as a share of it; 0 for none.
    """

    log_loss: Array
    rows: Array
    shares: Array


def is_too_sharp(null: Null, problem: Problem) -> Array:
    """Whether so few rows carry the curvature that it tells nothing of a refit.

    That is so of a robust loss whose bend is much narrower than the residuals.
    """
    if null.support is None:
        return False
    return null.support < xp.minimum((problem.weights > 0).sum() / 4, 10 * (problem.X.shape[1] + 1))


def refuse_sharp_loss(null: Null, problem: Problem) -> Array:
    """Under a transformation, it returns the status that takes the place of the error."""
    is_sharp = is_too_sharp(null, problem)
    if not is_traced(is_sharp) and is_sharp:
        cause = Message("The loss bends too sharply on this y for ", Parameter("cv", '"alo"'))
        raise InputError(Message(cause, ". Use folds, such as ", Parameter("cv", "5"), "."))
    return is_sharp * int(Status.PRECISION)


def approximate_leave_one_out(
    study: Study, reduced: Reduced, solution: Solution, lams: Array
) -> Curve:
    def score(rows: Array, eta: Array) -> tuple[Curve, _Weakness]:
        return _score(reduced, solution, lams, rows, eta, study.recipe.scoring)

    fault = refuse_sharp_loss(reduced.null, study.problem)
    if is_traced(fault):
        solution = replace(solution, status=xp.maximum(solution.status, fault).astype(np.int32))
    nothing = np.zeros((_MAX_REFITS, len(lams), len(reduced.level)), lams.dtype)
    curve, weakness = score(np.full(_MAX_REFITS, -1, np.int32), nothing)
    rows = _weakest(weakness, curve.status)

    def refitted() -> Curve:
        eta, status = refit_rows(study.with_guide(reduced, solution), reduced, rows, lams)
        return replace(score(rows, eta)[0], status=xp.maximum(status, curve.status))

    return branch(rows[0] < 0, lambda: curve, refitted)


@jit()
def _weakest(weakness: _Weakness, status: Array) -> Array:
    """The rows that are weak at a λ which could be the best, the weakest first, and then −1."""
    scores = xp.where(status <= Status.MAX_ITER, weakness.log_loss, np.inf)
    could_win = (scores < np.inf) & (scores * (1 - weakness.shares.sum(1)) <= xp.nanmin(scores))
    shares = xp.where(could_win[:, None], weakness.shares, 0)
    order = xp.lexsort((-shares.ravel(), weakness.rows.ravel()))
    rows, shares = weakness.rows.ravel()[order], shares.ravel()[order]
    shares = shares * (xp.diff(rows, prepend=-1) != 0)  # each row counts once, at its weakest
    rows, shares = xp.pad(rows, (0, _MAX_REFITS)), xp.pad(shares, (0, _MAX_REFITS))
    places = xp.find_largest(shares, _MAX_REFITS)
    shares = shares[places]
    return xp.where(shares > 0, rows[places], -1)


def _lengths(change: Array) -> Array:
    """(n,) From changes in η, (n,) or (n, classes)."""
    return xp.abs(change) if change.ndim == 1 else xp.ptp(change, axis=1)


def least_mean_loss(rows: Rows) -> Array:
    return dot(rows.shares, rows.family.least_loss(rows.y).ravel())


def weak_rows(
    rows: Rows, eta: Array, left_out: Array, least: Array, scale: Array
) -> tuple[Array, Array]:
    """The mean loss at `left_out` above `least`, and the share that each weak row adds, or 0."""
    shares, losses = rows.shares, rows.family.value(left_out, rows.y).ravel()
    total = dot(shares, losses) - least
    added = xp.abs(shares * (losses - rows.roughly().losses(eta))) / total
    steps = _lengths(left_out - eta) / scale
    is_weak = (added > _LARGE_SHARE) & (steps > _LONG_STEP)
    # Where a row alone keeps a rare column from separating the classes, its step is just over 1,
    # and its refit goes on for ever. Many such steps are instead the normal state of wide data.
    is_open = (steps > 0.9) & (shares > 0)
    feared = is_open * shares * _RUNAWAY / total
    is_open = is_open & (is_open.sum() <= _MAX_REFITS // 2) & (feared.sum() > _LARGE_SHARE)
    added, is_weak = added + is_open * feared, is_weak | is_open
    return total, xp.where(is_weak, added, 0)


def _pulls(reduced: Reduced, theta: Array, lam: Array, rough: Array | None) -> Array:
    """`Rows.pulls` at `theta` (targets, k).

    With `rough`, a copy of Z in float32, it takes half the time if the fit is well conditioned.
    """
    assert reduced.rows is not None
    rows, stiffness = of_target(reduced.rows), 2 * lam * reduced.basis.penalty
    eta, _, curvature = rows.row_derivatives(theta.ravel())
    rows = rows if rough is None else replace(rows, Z=rough)
    local = linearise(rows, eta, xp.diag(stiffness), reduced.basis.active)
    found, leverage = rows.pulls(eta, local.root, (stiffness[None] * theta).ravel())
    if rough is None:
        return found
    is_sound = (local.inflation <= 100) & (leverage.max() <= 0.5) & (curvature.mean() > 1e-6)
    is_sound = is_sound & xp.isfinite(found).all()
    return branch(is_sound, lambda: found, lambda: _pulls(reduced, theta, lam, None))


@jit(5)
def _score(
    reduced: Reduced, solution: Solution, lams: Array, refits: Array, known: Array, scoring: str
) -> tuple[Curve, _Weakness]:
    """The rows in `refits` take their η, less the offset, from `known` (rows, L, targets)."""
    assert reduced.rows is not None
    assert solution.theta is not None
    rows, theta, scale = of_target(reduced.rows), solution.theta, reduced.null.scale
    family, Z, y, shares = rows.family, rows.Z, rows.y, rows.shares
    n, k, count, order = len(Z), theta[0].size, len(lams), xp.argsort(lams)
    least = least_mean_loss(rows)
    is_sparing = count > _STRIDE * (_NODES - 1) and n * k**2 > _LARGE_WORK
    narrow = narrowed(Z) if is_sparing and Z.dtype == np.float64 and n > 4 * k else None
    if is_sparing:
        nodes = order[np.linspace(0, count - 1, -(-count // _STRIDE) + 1).round().astype(int)]
        at_nodes = map_entries(
            lambda node: _pulls(reduced, theta[node], lams[node], narrow), nodes, n
        )

    def one_lam(lane: tuple[Array, Array]) -> tuple[Tally, _Weakness]:
        index, eta = lane
        score = family.score(eta, y)

        def moved(pulls: Array) -> Array:
            if scoring == "auc":
                # Leaving a row out moves the intercept against its label. That reorders no rows
                # within the refit, but among refits it would drive the AUC of a large λ to 0.
                level = reduced.basis.active[0] * score / dot(shares, family.curvature(eta, y))
                pulls = xp.at(pulls)[1].add(-level)
            return rows.left_out(eta, pulls)

        def exact() -> Array:
            return moved(_pulls(reduced, theta[index], lams[index], None))

        def interpolated(size: int) -> Array:
            first = ((lams[nodes] < lams[index]).sum() - size // 2).clip(0, len(nodes) - size)
            near, values = (xp.slice_rows(a, first, size) for a in (nodes, at_nodes))
            weights = lagrange_weights(xp.log(lams[near]), xp.log(lams[index])[None])[0]
            return moved(dot(weights, values))

        if is_sparing:
            fine, rough = interpolated(_NODES), interpolated(_NODES - 2)
            error = dot(shares, xp.abs((fine - rough) * family.score(fine, y))).sum()
            is_close = error <= _TOLERANCE * (dot(shares, rows.roughly().losses(eta)) - least)
            left_out = branch(is_close, lambda: fine, exact)
        else:
            left_out = exact()
        # A step that rounding has spoilt counts as very long, so that its row is refitted.
        far = eta + (1e6 if family.max_curvature else 30) * scale * xp.sign(score)
        left_out = xp.where(xp.isfinite(left_out), left_out, far)
        refitted = known[:, index].reshape(-1, *eta.shape[1:]) + rows.offset[refits]
        left_out = xp.set_rows(left_out, refits, refitted)

        total, added = weak_rows(rows, eta, left_out, least, scale)
        added = added * (scoring != "auc")
        none = xp.zeros(min(n, _MAX_REFITS), np.int32)

        def weakest() -> tuple[Array, Array]:
            rows = largest(added.astype(np.float32), len(none))
            return rows, added[rows]

        weak = branch(~(added > 0).any(), lambda: (none, none.astype(added.dtype)), weakest)
        losses = LOSSES[scoring](family, left_out, y, shares)
        return Tally.of(shares, losses.reshape(n, 1)), _Weakness(total, *weak)

    def one_group(indices: Array) -> tuple[Tally, _Weakness]:
        eta = rows.predictors(theta[indices].reshape(len(indices), k))
        return map_sequential(one_lam, (indices, eta.swapaxes(1, 2).reshape(len(eta), *y.shape)))

    groups = in_groups(count, 2 * -(-count // (2 * _GROUP)))  # an even number, for two threads
    found = ungroup(map_entries(one_group, groups, y.size), count)
    tally = jax.tree.map(lambda a: a[0] if a.ndim == 1 else a, found[0])
    return replace(to_curve(tally, xp.ones(1, Z.dtype)), status=solution.status), found[1]
