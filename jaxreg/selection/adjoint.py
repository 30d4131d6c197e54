"""The gradient of a score in the logarithms of the penalty factors, by the adjoint method.

The penalty's Hessian P is diagonal and linear in the factors, and H is the objective's Hessian.
At the minimum d coef = −H⁻¹ dP coef. So a score whose gradient in the fit is g has the gradient
−(P a) · coef in the log factors, with the adjoint a = H⁻¹ g: one solve, for any number of factors.
A leave-one-out formula also reads H itself. The forward formulas are those of `smooth_scores`.
"""

from dataclasses import replace

import numpy as np

from jaxreg import core, design
from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential
from jaxreg.basis import Basis, Kernel, compute_metric
from jaxreg.blocks import map_rows, sum_rows
from jaxreg.compiling import jit
from jaxreg.family import Family
from jaxreg.joint import solve_each
from jaxreg.linalg import divide, dot, dot_t, t_dot
from jaxreg.problem import Problem, counted_response, mean_lam, problem_on_device, shares_of
from jaxreg.reduction import Reduced
from jaxreg.selection.folds import Fold, without_row
from jaxreg.selection.gradient import LeftOut, build_left_out_formula, compute_eta
from jaxreg.selection.kfold import held_out_rows, mean_loss, training_problem
from jaxreg.selection.row_derivatives import contract_third_derivative, differentiate_scoring
from jaxreg.selection.study import Recipe, Study
from jaxreg.solution import Solution, solver_lams
from jaxreg.solvers.closed_form import solve_normal_equations
from jaxreg.solvers.tasks import make_task
from jaxreg.tracing import Array, branch
from jaxreg.views import Scaling


def differentiate_score(study: Study, folds: list[Fold]) -> tuple[Array, Array]:
    """Return the score at λ = 1, and its gradient (p,) in the log of each `penalty.factor`."""
    recipe, lams = study.recipe, np.ones(1, study.problem.dtype)
    if recipe.method == "folds":
        weights, scores, gradients = study.map(lambda fold: _differentiate_fold(study, fold), folds)
        return dot(shares_of(weights), scores), dot(shares_of(weights), gradients)
    reduced = study.reduce(lams, keep_rows=True)
    params = study.solve(reduced, lams).params[0]
    problem = problem_on_device(study.problem)
    score, gradient, is_weak = _differentiate_left_out(problem, params, reduced, recipe)
    for row in np.flatnonzero(is_weak):
        refit = study.changed(penalty=study.problem.penalty.on_scale(reduced.columns.scale))
        weight, loss, change = _differentiate_fold(refit, without_row(len(problem.y), row))
        share = weight / reduced.total_weight
        score, gradient = score + share * loss, gradient + share * change
    return score, gradient


def _compute_penalty_hessian(problem: Problem, reduced: Reduced) -> Array:
    """(p,) The diagonal of P, at λ = 1."""
    lam = mean_lam(problem.family, 1, reduced.total_weight)
    return 2 * lam * problem.penalty.factor * reduced.columns.scale**2


def _seed_adjoint(family: Family, scoring: str, eta: Array, y: Array, shares: Array) -> Array:
    """The gradient in `eta` (n, targets) of the scoring's mean over the rows and the targets."""
    target_count = 1 if family.is_joint else y.shape[1]
    gradient = differentiate_scoring(family, scoring, eta, y)
    return xp.where(shares[:, None] > 0, shares[:, None] / target_count * gradient, 0)


# Folds


def _differentiate_fold(study: Study, fold: Fold) -> tuple[Array, Array, Array]:
    """Return the fold's weight, its mean loss, and the gradient of that loss."""
    lams = np.ones(1, study.problem.dtype)
    test = held_out_rows(study.problem, fold)
    part, reduced = training_problem(study, fold, lams)
    settings = replace(study.recipe.settings, history=False)
    # A matrix-free fit may fall back to a factorization, whose θ is in another basis.
    solution, common, solved = core.solve(part.problem, lams[:, None], study.tol, settings, reduced)
    assert solved is not None
    loss, gradient = _differentiate_test_loss(
        test, solution.params[0], common.shift, solved.shift, study.recipe.scoring
    )
    gradient = _pull_back_fit(part.problem, solved, solution, common.shift, gradient)
    return test.weights.sum(), loss, gradient


@jit(4)
def _differentiate_test_loss(
    test: Problem, params: Array, shift: Array, basis_shift: Array, scoring: str
) -> tuple[Array, Array]:
    """The loss of `params` about `shift`, and its gradient in the params about `basis_shift`."""
    eta, (y, offset) = compute_eta(test, shift, params), counted_response(test)
    shares = xp.nan_to_num(shares_of(test.weights))
    seed = _seed_adjoint(test.family, scoring, eta + offset, y, shares)
    return mean_loss(test, eta[:, None], scoring).mean(), _pull_back_eta(test, basis_shift, seed)


def _pull_back_eta(problem: Problem, shift: Array, gradient: Array) -> Array:
    """The transpose of `compute_eta`: from (n, targets) to (targets, p + 1)."""
    slopes = t_dot(gradient, design.shifted(problem.X, problem.weights, shift))
    return xp.concatenate([gradient.sum(0)[:, None], slopes], axis=1)


def _pull_back_params(basis: Basis, gradient: Array) -> Array:
    """The transpose of `basis.to_params`: from (targets, p + 1) to (targets, k + 1)."""
    source, level, slopes = basis.source, gradient[:, :1], gradient[:, 1:]
    if isinstance(source, Scaling):
        return level * source.level[None] + xp.pad(slopes * source.scales[None], ((0, 0), (1, 0)))
    if not isinstance(source, Kernel):
        return dot(gradient, source)
    columns, unit = source.columns, xp.sqrt(source.squares[-1])
    slopes = divide(
        divide(slopes - level * columns.centre[None], unit), columns.diagonal.root[None]
    )
    if source.roots is None:
        duals = dot_t(slopes, source.rows)
    else:
        duals = dot_t(slopes * compute_metric(columns)[None], source.rows) * source.roots[None]
    rest = divide(dot(duals, source.left), divide(source.squares, unit)[None])
    return xp.concatenate([columns.intercept * level, rest], axis=1)


def _solve_hessian(reduced: Reduced, theta: Array | None, rhs: Array) -> Array:
    """Apply the inverse Hessian in θ, at λ = 1, to `rhs` (targets, k + 1)."""
    lams = solver_lams(reduced, xp.ones((1, 1), rhs.dtype))
    if theta is None:
        return solve_normal_equations(reduced, lams, rhs[None])[0] / 2
    task = make_task(reduced, 0, 0.0)

    def solve_target(vectors: list[Array]) -> Array:
        centre = task.rows.centred
        return centre(task.exact_solve(vectors[0], lams[0, 0], centre(vectors[1])))

    # Only a quadratic loss has many targets, and its Hessian does not depend on y.
    vectors = [array.reshape(-1, len(task.start)) for array in (theta, rhs)]
    return map_sequential(solve_target, vectors).reshape(rhs.shape)


@jit()
def _pull_back_fit(
    train: Problem, reduced: Reduced, solution: Solution, shift: Array, gradient: Array
) -> Array:
    """From a `gradient` (targets, p + 1) in the fit's params to that (p,) in the log factors."""
    basis, params = reduced.basis, solution.params[0]
    rhs = _pull_back_params(basis, gradient)
    adjoint = basis.to_params(_solve_hessian(reduced, solution.theta, rhs))
    diagonal = _compute_penalty_hessian(train, reduced)[None]

    def compute_from_residual() -> Array:
        # The adjoint has a part outside the basis, which the training rows map to 0. H a = g then
        # gives P a as g less the loss's term, without a division by a small penalty.
        y, offset = counted_response(train)
        multiply = train.family.linearize_score(compute_eta(train, shift, params) + offset, y, -1)
        change = multiply(compute_eta(train, reduced.shift, adjoint))
        shares = shares_of(train.weights)[:, None]
        change = xp.where(shares > 0, shares * change, 0)
        residual = gradient - _pull_back_eta(train, reduced.shift, change)
        slopes = residual[:, 1:] - residual[:, :1] * reduced.columns.centre[None]
        return xp.where(diagonal > 0, slopes, 0)

    is_complete = reduced.is_matrix_free | (basis.active[1:].sum() == len(shift))
    product = branch(is_complete, lambda: diagonal * adjoint[:, 1:], compute_from_residual)
    return -(product * params[:, 1:]).sum(0)


# Leave-one-out formulas
#
# A row z with the share s, the score u and the curvature W takes the step δ that solves
# (I − s R W) δ = s (R u + d), where R = zᵀ H⁻¹ z and d = zᵀ H⁻¹ ∇penalty. If r is the gradient of
# the score in η + δ, then q = s (I − s W R)⁻¹ r is its gradient in d, and q (u + W δ)ᵀ that in R.


@jit(3)
def _differentiate_left_out(
    problem: Problem, params: Array, reduced: Reduced, recipe: Recipe
) -> tuple[Array, Array, Array]:
    """Return the score and its gradient, both without the weak rows, and which rows are weak."""
    assert reduced.rows is not None
    formula = build_left_out_formula(problem, reduced, recipe, False, recipe.method != "gcv")
    forward = formula(xp.ones((), params.dtype), params)
    family, Z, transform = problem.family, reduced.rows.Z, reduced.basis.transform[1:]
    y, shares = counted_response(problem)[0], shares_of(problem.weights)
    seed = _seed_adjoint(family, recipe.scoring, forward.left_out_eta, y, shares * ~forward.is_weak)
    if recipe.method == "alo":
        in_eta, in_hessian = _pull_back_newton_step(family, Z, y, shares, forward, seed)
    else:
        is_gcv = recipe.method == "gcv"
        in_eta, in_hessian = _pull_back_exact_step(family, Z, y, shares, forward, seed, is_gcv)
    adjoint = dot_t(_apply_inverse(forward.root, t_dot(in_eta, Z)), transform)
    # Each class has the same penalty, so the diagonal blocks add up.
    blocks = in_hessian.reshape((problem.classes, Z.shape[1]) * 2).trace(axis1=0, axis2=2)
    in_penalty = (dot(transform, blocks) * transform).sum(1) - (adjoint * params[:, 1:]).sum(0)
    gradient = _compute_penalty_hessian(problem, reduced) * in_penalty
    return forward.losses.mean(), gradient, forward.is_weak


def _apply_inverse(root: Array, vectors: Array) -> Array:
    """H⁻¹ times `vectors` (targets, k + 1), whose rows form one vector if they are classes."""
    return dot_t(dot(vectors.reshape(-1, len(root)), root), root).reshape(vectors.shape)


def _compute_row_forms(Z: Array, matrix: Array) -> Array:
    """(n, K, K) zᵀ M z for each row z, and each block M of `matrix` (K k, K k)."""
    k, class_count = Z.shape[1], len(matrix) // Z.shape[1]

    def compute_block(Z: Array, _: Array) -> Array:
        def compute_class(rows: Array) -> Array:
            return xp.vecdot(dot(Z, rows).reshape(len(Z), class_count, k), Z[:, None])

        return map_sequential(compute_class, matrix.reshape(class_count, k, -1)).swapaxes(0, 1)

    return map_rows(compute_block, Z, xp.ones(len(Z), Z.dtype), depth=len(matrix))


def _pull_back_row_forms(Z: Array, root: Array, left: Array, right: Array) -> Array:
    """The gradient in H of Σ leftᵀ (zᵀ H⁻¹ z) right over the rows; both are (n, K)."""

    def sum_block(Z: Array, is_new: Array, left: Array, right: Array) -> Array:
        def expand(factors: Array) -> Array:
            return (factors[:, :, None] * Z[:, None]).reshape(len(Z), -1)

        if left.shape[1] == 1:
            return t_dot(is_new[:, None] * left * right * Z, Z)
        return t_dot(expand(is_new[:, None] * left), expand(right))

    total = sum_rows(sum_block, Z, xp.ones(len(Z), Z.dtype), left, right, depth=len(root))
    return -_apply_inverse(root, _apply_inverse(root, total).T).T


def _pull_back_exact_step(
    family: Family, Z: Array, y: Array, shares: Array, forward: LeftOut, seed: Array, is_gcv: bool
) -> tuple[Array, Array]:
    """The gradients in η and in H for a quadratic loss, where W = 2 and d = 0."""
    own_share = 1 if is_gcv else shares[:, None]
    multiplier = own_share * seed / (1 - 2 * own_share * forward.reach)
    in_reach = (multiplier * family.score(forward.left_out_eta, y)).sum(1)
    if is_gcv:  # every row uses the mean
        in_reach = shares * in_reach.sum() / (shares > 0).sum(dtype=shares.dtype)
    in_reach = in_reach[:, None]
    in_hessian = _pull_back_row_forms(Z, forward.root, in_reach, xp.ones_like(in_reach))
    return seed + 2 * forward.reach * multiplier, in_hessian


def _pull_back_newton_step(
    family: Family, Z: Array, y: Array, shares: Array, forward: LeftOut, seed: Array
) -> tuple[Array, Array]:
    """The gradients in η and in H for any loss; in the first, H and W vary with η too."""
    eta, root, shares = forward.eta, forward.root, shares[:, None]
    step, score = forward.left_out_eta - eta, family.score(eta, y)
    multiply_curvature = family.linearize_score(eta, y, -1)
    reach = xp.where(forward.is_weak[:, None, None], 0, _compute_row_forms(Z, dot_t(root, root)))
    hat = map_sequential(multiply_curvature, (shares[:, None] * reach).swapaxes(0, 1))
    identity = xp.eye(y.shape[1], dtype=eta.dtype)[..., None]
    multiplier = shares * solve_each(identity - hat.transpose(2, 0, 1), seed.T).T

    # ∇penalty is minus the gradient of the loss, as in the forward formula.
    drift = _apply_inverse(root, -t_dot(shares * score, Z))
    in_pull = _apply_inverse(root, t_dot(multiplier, Z))
    in_hessian = _pull_back_row_forms(Z, root, multiplier, score + multiply_curvature(step))
    in_hessian = in_hessian - xp.outer(in_pull.ravel(), drift.ravel())

    in_own_score = xp.vecdot(reach, multiplier[:, None])
    in_curvature = in_own_score[:, :, None] * step[:, None]
    in_curvature = in_curvature + shares[:, None] * _compute_row_forms(Z, in_hessian)
    in_eta = seed + multiply_curvature(in_own_score - shares * dot_t(Z, in_pull))
    in_eta = in_eta + contract_third_derivative(family, eta, y, in_curvature)
    return xp.where(shares > 0, in_eta, 0), in_hessian
