"""Scores as plain formulas of the fits, for their first derivatives.

The coefficients follow the implicit rule, and the leverages a Cholesky factor. No eigenvector is
differentiated, so tied singular values do no harm. A leverage is the maximum of a quadratic form
whose maximiser lies in the basis, so holding the basis fixed leaves its first derivative exact.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential
from jaxreg.compiling import jit
from jaxreg.implicit import partial_jvp
from jaxreg.influence import linearise
from jaxreg.joint import of_target
from jaxreg.lapack import cholesky
from jaxreg.linalg import dot, dot_t, epsilon, invert_upper, t_dot, tall_t_dot
from jaxreg.objective import Rows, step_without_row
from jaxreg.problem import (
    Problem,
    column_summary,
    counted_response,
    mean_lam,
    problem_on_device,
    shares_of,
)
from jaxreg.reduction import Reduced
from jaxreg.selection.alo import least_mean_loss, weak_rows
from jaxreg.selection.folds import Fold, stack, without_row
from jaxreg.selection.kfold import held_out_rows, mean_loss, training_problem
from jaxreg.selection.scoring import LOSSES, Tally
from jaxreg.selection.study import Recipe, Study
from jaxreg.tracing import Array, detach, is_traced, pytree, select, zero_with_unknown_derivative
from jaxreg.views import row_squares


def smooth_scores(study: Study, problem: Problem, lams: Array, folds: list[Fold]) -> Array:
    """The scores (L, 1 or targets), differentiable in `problem`, which has the study's values."""
    recipe = study.recipe

    def held_out(
        fold: Fold, study: Study = study, problem: Problem = problem
    ) -> tuple[Array, Array]:
        part, reduced = training_problem(study, fold, detach(lams))
        test = held_out_rows(problem, fold)
        train = replace(problem, weights=problem.weights * fold.train)
        params = part.solve(reduced, lams, train).params
        return _fold_loss(test, reduced.shift, params, recipe.scoring)

    if recipe.method == "folds":
        weights, losses = study.map(held_out, folds if study.is_eager else stack(folds))
        losses = dot(shares_of(weights), losses)
    else:
        reduced = study.reduce(detach(lams), keep_rows=True)
        params = study.solve(reduced, lams, problem).params
        has_moving_sums = is_traced(problem.X, problem.weights)
        can_refit = (
            study.is_eager and len(lams) == 1 and not (has_moving_sums or recipe.method == "gcv")
        )
        losses, is_weak = _leave_one_out(
            problem, lams, params, reduced, recipe, has_moving_sums, can_refit
        )
        for row in np.flatnonzero(is_weak) if can_refit else ():
            scale = reduced.columns.scale
            weight, loss = held_out(
                without_row(len(problem.y), row),
                study.changed(penalty=study.problem.penalty.on_scale(scale)),
                replace(problem, penalty=problem.penalty.on_scale(scale)),
            )
            losses = losses + weight / reduced.total_weight * loss
    return losses if recipe.per_target else losses.mean(axis=1, keepdims=True)


def compute_eta(problem: Problem, shift: Array, params: Array) -> Array:
    """(n, ..., targets) Without the offset."""
    X = design.shifted(problem.X, problem.weights, shift)
    return params[None, ..., 0] + dot_t(X, params[..., 1:])


@jit(3)
def _fold_loss(test: Problem, shift: Array, params: Array, scoring: str) -> tuple[Array, Array]:
    return test.weights.sum(), mean_loss(test, compute_eta(test, shift, params), scoring)


@pytree
class LeftOut:
    """The leave-one-out formula at one λ, with the intermediates that its adjoint reads.

    Attributes:
        losses: (1 or targets,) The score, without the terms of the weak rows.
        is_weak: (n,) The rows that the caller must refit. Their step is 0.
        eta, left_out_eta: (n, targets) η with the offset, before and after each row's step.
        root: R, with R Rᵀ the inverse of the objective's Hessian in θ.
        reach: (n, 1) zᵀ R Rᵀ z as the step uses it, if the loss is quadratic; else None.
    """

    losses: Array
    is_weak: Array
    eta: Array
    left_out_eta: Array
    root: Array
    reach: Array


@jit(4, 5, 6)
def _leave_one_out(
    problem: Problem,
    lams: Array,
    params: Array,
    reduced: Reduced,
    recipe: Recipe,
    has_moving_sums: bool,
    can_refit: bool,
) -> tuple[Array, Array]:
    """The scores, without the part of the rows (L, n) that are left to be refitted."""
    formula = build_left_out_formula(problem, reduced, recipe, has_moving_sums, can_refit)

    def score_lam(lane: tuple[Array, Array]) -> tuple[Array, Array]:
        result = formula(*lane)
        return result.losses, result.is_weak

    if len(lams) == 1:
        return jax.tree.map(lambda part: part[None], score_lam((lams[0], params[0])))
    return map_sequential(jax.checkpoint(score_lam), (lams, params))


def build_left_out_formula(
    problem: Problem, reduced: Reduced, recipe: Recipe, has_moving_sums: bool, can_refit: bool
) -> Callable[[Array, Array], LeftOut]:
    """Return the formula of `recipe.method` as a function of one λ and its `params`.

    Unless X or the weights are moving, their sums in `reduced` are taken as they are.
    """
    assert reduced.rows is not None
    family, basis, shares = problem.family, reduced.basis, shares_of(problem.weights)
    transform, Z, scale = basis.transform, reduced.rows.Z, reduced.columns.scale
    if has_moving_sums:
        X, _, _, scale = column_summary(problem, reduced.shift)
        Z = transform[:1] + dot(X, transform[1:])
    matrix = problem.penalty.matrix(transform[1:], scale)
    y, offset = counted_response(problem)

    def is_lost(leverage: Array) -> Array:
        gaps = 1 - leverage
        return can_refit & (gaps < epsilon(gaps) ** 0.45 * xp.where(shares > 0, gaps, 0).max())

    def exact_step(eta: Array, stiffness: Array) -> tuple[Array, ...]:
        """A quadratic loss has one hat matrix for all its targets."""
        gram = reduced.gram
        if has_moving_sums:
            gram = tall_t_dot(shares[:, None] * Z, Z) + xp.diag(~basis.active)
        root = invert_upper(cholesky(2 * gram + stiffness).T)
        own, reach = shares[:, None], row_squares(dot(Z, root))[:, None]
        if recipe.method == "gcv":
            own, reach = 1, dot(shares, reach)[None] / (shares > 0).sum()
        is_weak = is_lost(xp.broadcast_to(2 * own * reach, (len(Z), 1))[:, 0])
        reach = xp.where(is_weak[:, None], 0, reach)
        return is_weak, eta + step_without_row(family.score(eta, y), 2, own, reach, 0), root, reach

    def newton_step(eta: Array, stiffness: Array) -> tuple[Array, ...]:
        rows = of_target(Rows(Z, y, shares, offset, None, family))
        eta = eta.reshape(rows.y.shape)
        root = linearise(rows, eta, stiffness, basis.active).root
        # At the minimum, the penalty's gradient is minus that of the loss.
        pull = -t_dot(shares[:, None] * family.score(eta, rows.y).reshape(y.shape), Z).ravel()
        pulls, leverage = rows.pulls(eta, root, pull)
        left_out, is_weak = rows.left_out(eta, pulls), xp.zeros(len(Z), bool)
        if can_refit:
            fixed, start, end = detach((rows, eta, left_out))
            added = weak_rows(fixed, start, end, least_mean_loss(fixed), reduced.null.scale)[1]
            is_weak = (added > 0) | (is_lost(leverage) & (rows.classes == 1))
            left_out = select(is_weak, eta, left_out)
        return is_weak, left_out.reshape(y.shape), root, None

    def evaluate(lam: Array, params: Array) -> LeftOut:
        stiffness = 2 * mean_lam(family, lam, problem.weights.sum()) * matrix
        step = newton_step if recipe.method == "alo" else exact_step
        eta = compute_eta(problem, reduced.shift, params) + offset
        is_weak, left_out, root, reach = step(eta, stiffness)
        losses = LOSSES[recipe.scoring](family, left_out, y, shares)
        total = Tally.of(shares * ~is_weak, losses).sums[0]
        return LeftOut(total, is_weak, eta, left_out, root, reach)

    return evaluate


def with_derivatives(
    scores: Array, problem: Problem, tol: Array, lams: Array, folds: list[Fold], recipe: Recipe
) -> Array:
    """`scores`, which were found without derivatives, with those of the formulas."""
    if not is_traced(problem, lams) or recipe.method == "evidence":
        return scores + zero_with_unknown_derivative((problem, lams))
    return _attach(recipe, (problem_on_device(problem), lams), scores, tol, folds)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(recipe: Recipe, inputs: Any, scores: Array, tol: Array, folds: list[Fold]) -> Array:
    return scores


@partial(_attach.defjvp, symbolic_zeros=True)
def _(recipe: Recipe, primals: Any, tangents: Any) -> tuple[Array, Array]:
    inputs, scores, tol, folds = primals
    study = Study.of(inputs[0], tol, inputs[1], recipe)
    moves = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents[0])
    if not jax.tree.leaves(moves):
        return scores, xp.zeros_like(scores)
    value, change = partial_jvp(
        lambda now: smooth_scores(study, now[0], now[1], folds), detach(inputs), moves
    )
    # The formulas subtract from 1, and seldom refit a row. Where that shows, distrust them.
    tolerance = 1e-4 if scores.dtype == np.float32 else 2e-6
    trust = xp.where(xp.abs(value - scores) <= tolerance * xp.abs(scores), 1, np.nan)
    return _attach(recipe, *primals), (trust + zero_with_unknown_derivative(inputs)) * change
