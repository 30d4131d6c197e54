"""Scores from refits. A fold is the same problem with weights of 0."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.blocks import BLOCK_NUMBERS, in_groups, ungroup
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot
from jaxreg.problem import Problem, counted_response, shares_of
from jaxreg.reduction import Reduced
from jaxreg.selection.folds import Fold, stack, without_row
from jaxreg.selection.many_targets import mean_squares
from jaxreg.selection.scoring import LOSSES, Curve, Tally, in_units, to_curve
from jaxreg.selection.study import Study
from jaxreg.sharding import mesh_of, row_of
from jaxreg.solution import Solution
from jaxreg.status import Status
from jaxreg.tracing import Array, branch
from jaxreg.unformed import Unformed

_MAX_PREDICTIONS = 8 * BLOCK_NUMBERS  # held at once, unless one λ has more


def training_problem(study: Study, fold: Fold, lams: Array) -> tuple[Study, Reduced]:
    study = study.changed(weights=study.problem.weights * fold.train)
    return study, study.reduce(lams)


def _take(problem: Problem, rows: Array, is_real: Array) -> Problem:
    X, y, weights, offset = (
        a[rows] for a in (problem.X, problem.y, problem.weights, problem.offset)
    )
    return replace(problem, X=X, y=y, weights=weights * is_real, offset=offset)


_device_take = jit()(_take)


@jit()
def _one_row(problem: Problem, row: Array, is_real: Array) -> Problem:
    X, y, weights, offset = (
        row_of(a, row[0])[None] for a in (problem.X, problem.y, problem.weights, problem.offset)
    )
    return replace(problem, X=X, y=y, weights=weights * is_real, offset=offset)


def held_out_rows(problem: Problem, fold: Fold) -> Problem:
    """Rows that cannot be picked out stay where they are, among others of weight 0."""
    if isinstance(problem.X, np.ndarray):
        return _take(problem, fold.test, fold.is_real)
    if not (mesh_of(problem.X) or isinstance(problem.X, Unformed)):
        return _device_take(problem, fold.test, fold.is_real)
    if len(fold.test) == 1:
        return _one_row(problem, fold.test, fold.is_real)
    return replace(problem, weights=problem.weights * fold.times_tested())


def _predict(study: Study, reduced: Reduced, test: Problem, lams: Array) -> tuple[Array, Array]:
    """η (m, L, targets) without the offset, and the status (L,)."""
    solution = study.solve(reduced, lams)
    return held_out_eta(solution, reduced, test), solution.status


def held_out_eta(solution: Solution, reduced: Reduced, test: Problem) -> Array:
    params = solution.params.reshape(-1, solution.params.shape[-1]).T
    eta = design.project(test.X, test.weights, reduced.shift, params, test.dtype)
    return eta.reshape(len(eta), len(solution.status), -1)


@jit(2)
def mean_loss(test: Problem, eta: Array, scoring: str) -> Array:
    """(L, targets) From `eta` (m, L, targets), to which the offset is still to be added."""
    y, offset = counted_response(test)
    shares = xp.nan_to_num(shares_of(test.weights))
    losses = LOSSES[scoring](test.family, eta + offset[:, None], y[:, None], shares)
    return Tally.of(shares, losses).sums[0]


def held_out_loss(study: Study, fold: Fold, lams: Array) -> tuple[Array, Array, Array]:
    """The fold's weight, its mean loss (L, targets), and the status (L,) of its fits."""
    test = held_out_rows(study.problem, fold)
    study, reduced = training_problem(study, fold, lams)
    (m, p), targets = test.X.shape, test.y.shape[1]

    def score(lams: Array) -> tuple[Array, Array]:
        eta, status = _predict(study, reduced, test, lams)
        return mean_loss(replace(test, X=None), eta, study.recipe.scoring), status

    def by_prediction() -> tuple[Array, Array]:
        index = in_groups(len(lams), -(-len(lams) * targets * max(m, p) // _MAX_PREDICTIONS))
        if len(index) == 1 or reduced.guide is not None:
            return score(lams)
        return ungroup(study.map(score, lams[index]), len(lams))

    has_many = targets * len(lams) > 4 * len(reduced.gram) and targets > 1
    if study.is_direct and has_many and not (isinstance(test.X, Unformed) and test.is_wide):
        *found, is_accurate = mean_squares(reduced, test, lams)
        losses, status = branch(is_accurate, lambda: tuple(found), by_prediction)
    else:
        losses, status = by_prediction()
    weight = test.weights.sum()
    if study.recipe.scoring == "auc":  # rows of one class have no ranking
        y = counted_response(test)[0][:, 0]
        weight = weight * ((dot(test.weights, y) > 0) & (dot(test.weights, 1 - y) > 0))
    return weight, losses, status


def cross_validate(study: Study, folds: Iterable[Fold], lams: Array, units: Array) -> Curve:
    found = study.map(
        lambda fold: held_out_loss(study, fold, lams), folds if study.is_eager else stack(folds)
    )
    if study.is_eager:
        refuse_folds(study, found[0], found[2])
    return _pool(*found, units)


def refuse_folds(study: Study, weights: np.ndarray, status: np.ndarray) -> None:
    if not weights.any():
        held = "both classes" if study.recipe.scoring == "auc" else "a row of positive weight"
        raise ValueError(f"No test fold of cv holds {held}. Use fewer, larger folds.")
    worst = status.min(axis=1) * (weights > 0)
    if (is_refused := np.isin(worst, (Status.INVALID_DATA, Status.ONE_CLASS))).any():
        fold = is_refused.argmax()
        fault = "no usable weight or size"
        if worst[fold] == Status.ONE_CLASS:
            fault = "one class only, or lack a class or any count above 0"
        raise ValueError(
            f"The training rows of fold {fold} have {fault}. Use other folds; "
            "each class needs at least two rows."
        )


@jit()
def _pool(weights: Array, losses: Array, status: Array, units: Array) -> Curve:
    curve = to_curve(Tally.of(divide(weights, weights.max()), in_units(losses, units)), units)
    return replace(curve, status=xp.where(weights[:, None] > 0, status, 0).max(axis=0))


def refit_rows(study: Study, reduced: Reduced, rows: Array, lams: Array) -> tuple[Array, Array]:
    """η (m, L, targets) of each row, without the offset, from the fits that leave it out.

    Also returns the worst status (L,). A row of −1 is skipped. The penalty keeps the scale that
    `reduced` has from all the rows, as it does in the formulas that these refits stand in for.
    """
    study = study.changed(penalty=study.problem.penalty.on_scale(reduced.columns.scale))
    problem = study.problem
    shape = (len(lams), problem.y.shape[1])

    def refit(row: Array) -> tuple[Array, Array]:
        def predict() -> tuple[Array, Array]:
            fold = without_row(len(problem.y), row)
            eta, status = _predict(
                *training_problem(study, fold, lams), held_out_rows(problem, fold), lams
            )
            return eta[0], status

        skipped = np.zeros(shape, problem.dtype), np.zeros(len(lams), np.int32)
        return branch(row < 0, lambda: skipped, predict)

    eta, status = study.map(refit, rows)
    return eta, status.max(axis=0)
