"""One λ for each group of columns, by the gradient of the cross-validation score in log λ."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Unpack

import numpy as np

from jaxreg.backend import xp
from jaxreg.families import GAUSSIAN, as_family
from jaxreg.frames import in_column_order
from jaxreg.inputs import Request, pose
from jaxreg.labels import as_labels
from jaxreg.linalg import epsilon
from jaxreg.messages import Message, Parameter
from jaxreg.options import CVOptions, check_names
from jaxreg.precision import follows_input
from jaxreg.problem import mean_lam
from jaxreg.report import map_warnings, refuse_invalid, warn
from jaxreg.selection.adjoint import differentiate_score
from jaxreg.selection.calls import for_cv, make_recipe, select_lam
from jaxreg.selection.cluster_splits import get_cluster_codes
from jaxreg.selection.folds import Fold, make_folds
from jaxreg.selection.kfold import held_out_eta
from jaxreg.selection.result import Tuning
from jaxreg.selection.scoring import STEPWISE
from jaxreg.selection.search import search
from jaxreg.selection.shrinkage import Prior, estimate_information
from jaxreg.selection.study import Study
from jaxreg.status import InputError
from jaxreg.threads import blas_threads_for
from jaxreg.tracing import Array, is_staging, is_traced

# Rprop's step sizes in log λ, and the factors by which they change.
_INITIAL_STEP, _MIN_STEP, _MAX_STEP = 0.5, 1e-4, 3.0
_STEP_GROWTH, _STEP_DECAY = 1.4, 0.5
_SETTLED_STEP = 0.02
# Stop if so many steps gain less than this share of the score.
_MAX_STALLED_STEPS, _LEAST_GAIN = 12, 1e-6
_EXPLORATION_STEPS = 12  # enough for Rprop to cross the range of log λ
# The log likelihood by which λ proportional to the groups' scales must beat one λ for all.
_MIN_RESCALING_GAIN = 2.0

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


@follows_input
def tune(
    X: Any,
    y: Any,
    groups: Any,
    cv: Any = None,
    *,
    family: Any = "gaussian",
    classes: Any = None,
    max_steps: int = 200,
    shrinkage: float = 1.0,
    **options: Unpack[CVOptions],
) -> Tuning:
    """A fit with the λ for each group of columns that minimize a regularized score.

    The λ are shrunk towards the best common λ, so groups get different ones only as far as the data
    supports it. The targets of a linear model share the λ. It cannot run under `jit` or `vmap`.

    Args:
        groups: (p,) A label for each column; `np.arange(p)` gives each its own λ.
        cv: As in `ridge_cv` or `logistic_cv`, and with their defaults, but not "evidence".
        family: "gaussian" for ridge, or as in `glm`.
        max_steps: The limit on steps in log λ.
        shrinkage: The strength of the prior that ties the λ together; 0 minimizes the plain score.
        **options: As in `ridge_cv`, but for `tikhonov`. `penalty_factor` multiplies each λ.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(40, 5))
        >>> best = jaxreg.tune(X, X[:, 0] + X[:, 1] + np.cos(np.arange(40)), list("aabbb"))
        >>> print(best.groups, best.lam[1] > best.lam[0])
        ('a', 'b') True
    """
    check_names(options, CVOptions)
    request = pose(as_family(family, GAUSSIAN), X, y, options, classes)
    request, cv = for_cv(request, cv, None, options)
    recipe = make_recipe(request, cv, options, False)
    _refuse_options(request, recipe.method, recipe.scoring, max_steps)
    if not (isinstance(shrinkage, Real) and 0 <= shrinkage < np.inf):
        advice = f" is {shrinkage!r}; pass a finite number from 0 up."
        raise InputError(Message(Parameter("shrinkage"), advice))
    groups = in_column_order("groups", groups, request.names)
    labels, index = _number_groups(groups, request.problem.X.shape[1])
    given = request.problem.penalty.factor
    base = np.ones(len(index)) if given is None else np.asarray(given)
    base = base.astype(request.problem.dtype)

    def posed(lam: Array) -> Request:
        factor = (base * lam[index]).astype(base.dtype)
        penalty = replace(request.problem.penalty, factor=factor)
        return replace(request, problem=replace(request.problem, penalty=penalty))

    with blas_threads_for(request.problem.X):
        study = Study.of(
            posed(np.ones(len(labels))).problem, request.tol, None, recipe
        ).with_totals()
        reduced = study.reduce(np.ones((), base.dtype))
        refuse_invalid(request, None, reduced.status)
        folds = list(make_folds(cv, study.problem, options)) if recipe.method == "folds" else []

        def start_from(lam: Array) -> tuple[float, Array]:
            with map_warnings(lambda _: None):
                found = search(posed(lam), None, recipe, folds)
            chosen = np.asarray(found.choice.lam)
            nearest = np.abs(np.log(np.asarray(found.lams)) - np.log(chosen)).argmin()
            return float(np.asarray(found.curve.scores)[nearest, 0]), np.log(lam * chosen)

        def build_prior(score: float, center: np.ndarray) -> Prior:
            fitted = study.changed(penalty=posed(np.exp(center)).problem.penalty)
            one = np.ones(1, base.dtype)
            basis = fitted.reduce(one)
            eta = np.asarray(held_out_eta(fitted.solve(basis, one), basis, fitted.problem))[:, 0]
            clusters = get_cluster_codes(options, study.problem.weights)
            unit, count = estimate_information(study.problem, eta, recipe.scoring, score, clusters)
            return Prior(center, shrinkage * unit, count)

        # A λ of this size halves the coefficient of a column that stands alone.
        spread, scale = map(np.asarray, (reduced.columns.spread, reduced.columns.scale))
        per_lam = float(mean_lam(reduced.family, 1, reduced.total_weight))
        unit = float(reduced.curvature) / 2 / per_lam
        typical, *bounds = _ranges(unit * spread**2, base * scale**2, index)
        evaluate = _objective(study, base, index, folds)
        # The first start suits groups of any units; the second is one λ for all.
        common = start_from(np.ones(len(labels)))
        has_equal_scales = np.allclose(typical, typical[0], rtol=1e-6, atol=0)
        rescaled = common if has_equal_scales else start_from(typical)
        if shrinkage:
            prior = build_prior(*min(rescaled, common, key=lambda start: start[0]))
            if rescaled[0] > common[0] - _MIN_RESCALING_GAIN * prior.score_unit:
                prior = replace(prior, center=common[1])
            logs, scores, has_converged = _descend_with_prior(evaluate, prior, bounds, max_steps)
        else:
            logs, scores, has_converged = _descend(evaluate, rescaled[1], bounds, max_steps)
            if not scores.min() <= common[0] + abs(common[0]) * _LEAST_GAIN:
                bounds = _widen_bounds(bounds, common[1])
                logs, scores, has_converged = _descend(evaluate, common[1], bounds, max_steps)
            logs, scores = np.r_[logs, logs[None, scores.argmin()]], np.r_[scores, scores.min()]
        lam = np.exp(logs[-1])
        final = select_lam(posed(lam), np.ones(1), recipe, folds, options)
    if not has_converged:
        warn(f"tune stopped at max_steps, {max_steps}, with the score still falling. Raise it.")
    fields = (lam, base * lam[index], final.scores[0], np.exp(logs), scores, has_converged)
    found: Any = (*map(xp.asarray, fields), final.fit, labels)
    return Tuning(*found)


def _refuse_options(request: Request, method: str, scoring: str, max_steps: Any) -> None:
    if is_traced(request) or is_staging():
        raise TypeError("tune chooses its own steps, so it cannot run under jit, vmap or grad.")
    if request.problem.penalty.tikhonov is not None:
        raise ValueError("tikhonov ties columns together, so they have no groups; use ridge_cv.")
    if method == "evidence":
        raise ValueError('tune has no cv="evidence"; pass "loo", "gcv", folds or a splitter.')
    if scoring in STEPWISE:
        raise ValueError(f'scoring={scoring!r} has no gradient; pass "log_loss" or "brier".')
    if not isinstance(max_steps, Integral) or max_steps < 0:
        raise ValueError(f"max_steps is {max_steps!r}; pass a whole number from 0 up.")


def _number_groups(groups: Any, p: int) -> tuple[tuple, np.ndarray]:
    if np.shape(groups) != (p,):
        raise ValueError(
            f"groups has shape {np.shape(groups)}, but X has {p} columns; pass a label for each."
        )
    labels = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    for column, label in enumerate(labels.tolist()):
        if label is None or label != label:
            raise ValueError(f"groups is missing for column {column}; give every column a label.")
    labels, index = np.unique(as_labels("groups", labels, np.ones(p))[0], return_inverse=True)
    return tuple(labels.tolist()), index


def _ranges(strengths: np.ndarray, factors: np.ndarray, index: np.ndarray) -> list[np.ndarray]:
    """For each group, a typical λ, and the logarithms of the least and the largest worth trying."""
    eps, found = epsilon(strengths), []
    is_live = (strengths > 0) & (factors > 0)
    for columns in np.split(np.argsort(index), np.cumsum(np.bincount(index))[:-1]):
        columns = columns[is_live[columns]]
        sizes = strengths[columns] / factors[columns] if len(columns) else np.ones(1)
        found.append((np.median(sizes), sizes.min() * eps**0.5, sizes.sum() / eps**0.45))
    typical, low, high = np.transpose(found)
    return [typical, np.log(low), np.log(high)]


def _objective(study: Study, base: np.ndarray, index: np.ndarray, folds: list[Fold]) -> Objective:
    """From log λ to the score and its gradient."""

    def evaluate(logs: np.ndarray) -> tuple[float, np.ndarray]:
        factor = (base * np.exp(logs)[index]).astype(base.dtype)
        penalized = study.changed(penalty=replace(study.problem.penalty, factor=factor))
        score, gradient = differentiate_score(penalized, folds)
        return float(score), np.bincount(index, np.asarray(gradient))

    return evaluate


def _update_rprop(
    gradient: np.ndarray, step: np.ndarray, step_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the next `step`, to be subtracted, and the next `step_sizes`.

    Far from the best λ a score is nearly flat in log λ, and methods that follow the size of the
    gradient stall there. Rprop follows its sign, with steps that grow until the sign flips.
    """
    agreement = np.sign(gradient) * np.sign(step)
    change = np.select([agreement > 0, agreement < 0], [_STEP_GROWTH, _STEP_DECAY], 1)
    step_sizes = (step_sizes * change).clip(_MIN_STEP, _MAX_STEP)
    return np.where(agreement < 0, 0, step_sizes * np.sign(gradient)), step_sizes


def _widen_bounds(bounds: list[np.ndarray], point: np.ndarray) -> list[np.ndarray]:
    return [np.minimum(bounds[0], point), np.maximum(bounds[1], point)]


def _descend_with_prior(
    evaluate: Objective, prior: Prior, bounds: list[np.ndarray], max_steps: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """As `_descend`, from the prior's center. The last point is the result."""
    points, scores = [], []

    def record_score(point: np.ndarray) -> tuple[float, np.ndarray]:
        score, gradient = evaluate(point)
        points.append(point)
        scores.append(score if np.isfinite(score) else np.inf)
        return scores[-1], gradient

    def evaluate_posterior(point: np.ndarray) -> tuple[float, np.ndarray]:
        score, gradient = record_score(point)
        penalty, penalty_gradient = prior.compute_penalty(point)
        return score + penalty, gradient + penalty_gradient

    # The center can be a local minimum on a plateau of the score. A few steps without the prior
    # cross it, and the descent starts from the best point on the line to where they lead.
    bounds, step_count = _widen_bounds(bounds, prior.center), min(max_steps, _EXPLORATION_STEPS)
    visited, values, _ = _descend(record_score, prior.center, bounds, step_count)
    direction = visited[values.argmin()] - prior.center
    line = prior.center + np.linspace(0, 1, 5)[:, None] * direction
    start = line[np.argmin([scores[0], *(evaluate_posterior(point)[0] for point in line[1:])])]
    visited, values, has_converged = _descend(evaluate_posterior, start, bounds, max_steps)
    result = visited[values.argmin()]
    if np.isfinite(scores[0]):
        result = prior.shrink_lam(result, scores[0] - values.min())
    if record_score(result)[0] > scores[0]:
        record_score(prior.center)
    return np.array(points), np.array(scores), has_converged


def _descend(
    evaluate: Objective,
    start: np.ndarray,
    bounds: list[np.ndarray],
    max_steps: int,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The points visited, their scores, and whether the descent had settled."""
    point, points, scores = start.clip(*bounds), [], []
    step, step_sizes = np.zeros(len(point)), np.full(len(point), _INITIAL_STEP)
    for _ in range(max_steps + 1):
        score, gradient = evaluate(point)
        is_lost = not np.isfinite([score, *gradient]).all()
        points.append(point)
        scores.append(np.inf if is_lost else score)
        if is_lost:  # a fit failed, as one nearly separated can: come halfway back
            point = (point + points[np.argmin(scores)]) / 2
        else:
            step, step_sizes = _update_rprop(gradient, step, step_sizes)
            point = (point - step).clip(*bounds)
        is_pinned = np.where(gradient > 0, points[-1] <= bounds[0], points[-1] >= bounds[1])
        is_settled = is_pinned | (gradient == 0) | (step_sizes <= _SETTLED_STEP)
        earlier = min(scores[:-_MAX_STALLED_STEPS], default=np.inf)
        if (is_settled.all() and not is_lost) or min(scores) > earlier - abs(
            min(scores)
        ) * _LEAST_GAIN:
            return np.array(points), np.array(scores), True
    return np.array(points), np.array(scores), False
