"""Profile-likelihood intervals."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential, while_loop
from jaxreg.compiling import jit
from jaxreg.distributions import critical_value
from jaxreg.firth import Jeffreys
from jaxreg.inference import Inference
from jaxreg.linalg import divide, dot, epsilon, norm
from jaxreg.messages import Message, Parameter
from jaxreg.objective import Rows
from jaxreg.precision import follows_input
from jaxreg.problem import counted_response, shares_of
from jaxreg.report import warn
from jaxreg.results import Fit
from jaxreg.revisit import Visit, as_fitted, refuse_many_classes, revisit
from jaxreg.solvers import newton
from jaxreg.solvers.model import DEFAULT_MAX_ITER, Anchor, Model, Settings, Task
from jaxreg.status import NoInferenceError, Status
from jaxreg.threads import blas_threads_for
from jaxreg.tracing import Array, is_traced, pytree, select

_MAX_STEPS = 150
_PATIENCE = 10
_SIDES = np.array([-1, 1], np.int8)


@follows_input
def profile_conf_int(
    fit: Fit,
    X: Any,
    y: Any = None,
    level: Any = 0.95,
    *,
    terms: Any = None,
    weights: Any = None,
    offset: Any = None,
) -> Array:
    """The values of each parameter at which the likelihood-ratio test has p = 1 − `level`.

    They are roots, not interpolations. A Firth fit gets those of its penalised likelihood, and a
    linear fit its t intervals, which are the same thing.

    Args:
        X: With `y`, `weights` and `offset`, the data of the fit. A formula fit takes its table.
        terms: The names of the parameters wanted; all by default.

    Returns:
        (parameters, 2); NaN for a parameter that is not identified.

    Examples:
        >>> x, y = [0, 1, 2, 3, 4, 5], [0, 0, 1, 0, 1, 1]
        >>> print(jaxreg.profile_conf_int(jaxreg.logistic(x, y), x, y, terms="x0").round(3))
        [[-0.066  4.159]]
    """
    refuse_many_classes("profile_conf_int", fit, "Use fit.conf_int() or bootstrap.")
    X, y, extras = as_fitted(fit, X, y, weights=weights, offset=offset)
    _, visit, inference = revisit("profile_conf_int", fit, X, y, **extras)
    if fit.cov_type not in ("classical", "auto"):
        raise NoInferenceError(
            "A profile interval assumes a likelihood, and this fit has the robust cov_type "
            f'"{fit.cov_type}"; use fit.conf_int(). If the loss is a log likelihood of independent '
            'rows, fit with cov_type="classical".'
        )
    if not is_traced(inference.is_penalised) and np.any(inference.is_penalised):
        remedy = Message(Parameter("lam", "0"), " or ", Parameter("firth", "True"))
        raise NoInferenceError("A penalised fit has no profile intervals; use " + remedy + ".")
    chosen = np.arange(len(fit.terms)) if terms is None else np.array(fit._positions(terms))
    is_invalid = inference.is_penalised.any() | inference.is_robust | ~fit.converged
    mark = visit.mark * xp.where(is_invalid, np.nan, 1)
    if fit._has_dispersion:
        return mark * fit._compute_conf_int(level)[chosen]
    with blas_threads_for(visit.rows):
        reach, is_rugged = _profile(
            visit, inference, fit._parameter_rows[chosen], critical_value(level, np.inf)
        )
        limits = mark * (fit.params[chosen, None] + reach)
        if not is_traced(limits) and (np.isnan(limits).any(1) > np.isnan(fit.stderr[chosen])).any():
            warn("Some limits are NaN: the fits that they need did not converge.")
        if not is_traced(is_rugged) and is_rugged.any():
            warn(
                "Firth's likelihood has several local maxima on this data. The limits follow the "
                "highest that were found, and may be too narrow. Fit fewer columns."
            )
    return limits


@pytree
class _Search:
    """Both limits of one parameter; `inside` and `outside` bracket each one's `distance`.

    Attributes:
        heading: θ per unit of distance, at the fit that the next one starts from.
        move: The last change in `distance`.
        is_rugged: Two starts have reached different minima.
    """

    heading: Array
    distance: Array
    move: Array
    inside: Array
    outside: Array
    is_running: Array
    is_rugged: Array
    model: Model
    count: Array


@jit()
def _profile(
    visit: Visit, inference: Inference, rows: Array, critical: Array
) -> tuple[Array, Array]:
    """The limits (q, 2) of rows · params, less the estimates, and where several minima showed.

    In the coordinates of the covariance's factor, the fit is at 0 and its Hessian is I.
    """
    problem, covariance = visit.problem, inference.covariance
    factor, total = covariance.factor[0], inference.likelihood.total_weight
    y, offset = counted_response(problem)
    active, U = factor.any(axis=0), dot(visit.rows, factor)
    prior = Jeffreys(active, total) if problem.firth else None
    shares = shares_of(problem.weights)
    base = Rows(U, y[:, 0], shares, (offset + visit.eta)[:, 0], prior, problem.family)
    origin, one = xp.zeros_like(factor[0]), xp.ones((), U.dtype)
    least = base.evaluate(origin[None])[0][0]
    # In these coordinates, whatever the family's own units, the fit's curvature is 1.
    null = replace(problem.family.null(shares, y, offset), curvature=one, value=least)
    task = Task(
        rows=base,
        gram=xp.eye(len(origin), dtype=U.dtype),
        penalty=origin,
        active=active,
        row_lengths=(U * U).sum(1),
        units=xp.ones_like(origin),
        scale=one,
        resolution=1 / xp.sqrt(total),
        curvature=one,
        null=null,
        start=origin,
        tol=one * epsilon(U) ** 0.4,  # the profile is exact to the square of this
    )
    curvature = base.row_derivatives(origin)[2]
    anchor = Anchor(0 * one, task.gram, curvature, norm(visit.terms.scores[:, 0]), np.False_)

    def limits(case: tuple[Array, Array]) -> tuple[Array, Array]:
        direction, is_wanted = case
        length = norm(direction)
        # A reflection makes the parameter one of the coordinates, which is then held fixed.
        held = xp.abs(direction).argmax()
        sign = xp.sign(direction[held])
        mirror = xp.at(divide(direction, length))[held].add(sign)
        Z = U - xp.outer(dot(U, mirror), 2 * mirror / (mirror**2).sum())
        start = -dot(visit.terms.curvatures[:, 0] * visit.eta[:, 0], Z)  # where all params are 0
        free = xp.at(active)[held].set(False)
        own = replace(task, rows=replace(base, Z=Z), active=free, start=start)
        found, is_rugged = _find_limits(
            own, own.model(anchor, anchor), held, -sign, critical, total, is_wanted
        )
        return _SIDES * length * found, is_rugged

    is_wanted = covariance.is_identified(rows)[0] & ~xp.isnan(visit.mark * covariance.scale[0])
    return map_sequential(limits, (dot(rows, factor), is_wanted))


def _find_limits(
    task: Task,
    model: Model,
    held: Array,
    sign: Array,
    critical: Array,
    total: Array,
    is_wanted: Array,
) -> tuple[Array, Array]:
    """The two distances along `held` at which the deviance has risen by `critical`².

    Newton's method runs on the root of that rise, which is nearly linear, inside a bracket.
    """
    zeros, signs = xp.zeros(2, task.start.dtype), sign * _SIDES
    settings, eps = Settings("auto", DEFAULT_MAX_ITER["auto"]), epsilon(zeros)
    goal = (critical / xp.sqrt(total)).astype(zeros.dtype)

    # With Firth's penalty there can be several local minima. Then strides are short, and each fit
    # is the best from four starts: the last fit, Wald's, and the last with η halved or doubled.
    is_convex = task.rows.prior is None
    growth = 4 if is_convex else 1.3

    def step(search: _Search) -> _Search:
        distance, is_running = search.distance, search.is_running
        last = search.heading * distance[:, None]
        others = [0 * last, *(last + share * (last - task.start[None]) for share in (-0.5, 1))]
        starts = last if is_convex else xp.concatenate([last, *others])
        offsets, lams, wanted = (
            xp.resize(array, (len(starts),)) for array in (signs * distance, zeros, is_running)
        )
        starts = xp.at(starts)[:, held].set(offsets)
        found, model = newton.minimise(
            task, lams, starts, wanted, search.model, np.False_, _PATIENCE, settings
        )
        value, gradient = task.rows.evaluate(found.theta)
        ranked = xp.where(found.status == Status.OK, value, np.inf).reshape(-1, 2)
        best = 2 * ranked.argmin(axis=0) + xp.arange(2)
        is_worse = (
            (not is_convex)
            & xp.isfinite(ranked)
            & (ranked > ranked.min(axis=0)[None] * (1 + eps**0.5))
        )
        theta, value, gradient = found.theta[best], value[best], gradient[best]
        is_solved = found.status[best] == Status.OK
        root = xp.sqrt(2 * (value - task.null.value).clip(min=0))
        is_inside = is_solved & (root < goal)
        inside = xp.where(is_inside, distance, search.inside)
        outside = xp.where(is_inside, search.outside, distance)
        # At the inner minimum, the gradient along `held` is the slope of the profile.
        move = (goal - root) * root / (signs * gradient[:, held])
        is_level = xp.abs(root**2 - goal**2) <= 8 * eps * task.noise(value)
        is_done = is_solved & ((xp.abs(move) <= eps**0.6 * distance) | is_level)
        if not is_convex:  # a bound that the profile overruns came from a worse local minimum
            is_overrun = is_inside & (outside < 1.02 * inside) & (distance + move / 2 > outside)
            outside = xp.where(is_overrun, np.inf, outside)
        proposal, furthest = distance + move, xp.minimum(outside, growth * distance)
        is_quick = (2 * xp.abs(move) < xp.abs(search.move)) | xp.isinf(outside)
        is_good = is_solved & is_quick & (proposal > inside) & (proposal < furthest)
        fallback = xp.minimum((inside + outside) / 2, furthest)
        proposal = xp.where(is_done | is_good, proposal, fallback)
        is_guide = is_inside | (is_solved & is_convex)
        heading = select(is_guide, theta / distance[:, None], search.heading)
        moved = (heading, proposal, proposal - distance, inside, outside)
        kept = (search.heading, distance, search.move, search.inside, search.outside)
        fields = (*select(is_running, moved, kept), is_running & ~is_done)
        return _Search(*fields, search.is_rugged | is_worse.any(), model, search.count + 1)

    heading, running = xp.zeros((2, len(task.start)), zeros.dtype), xp.full(2, is_wanted)
    first, unbounded = zeros + goal / (1 if is_convex else 2), zeros + np.inf
    search = _Search(
        heading, first, unbounded, zeros, unbounded, running, np.False_, model, np.int32(0)
    )
    search = while_loop(lambda s: s.is_running.any() & (s.count < _MAX_STEPS), step, search)
    return xp.where(is_wanted & ~search.is_running, search.distance, np.nan), search.is_rugged
