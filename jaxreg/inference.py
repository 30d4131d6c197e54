"""What a single fit knows of its own uncertainty. All of it is differentiable."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    cond,
)
from jaxreg.blocks import is_small, sum_rows
from jaxreg.compiling import jit
from jaxreg.core import Common
from jaxreg.covariance import Covariance, Meat, Sampling, robust_meat
from jaxreg.identification import Ambiguity, find_ambiguity
from jaxreg.information import Whitening, whiten
from jaxreg.likelihood import Likelihood, likelihood, null_level, row_terms
from jaxreg.linalg import divide, dot, dot_t, epsilon, norm
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem, problem_on_device, shares_of
from jaxreg.reduction import Reduced, reduce
from jaxreg.sharding import shares_host_memory
from jaxreg.solution import Solution
from jaxreg.status import Status
from jaxreg.tracing import (
    Array,
    branch,
    detach,
    is_staging,
    is_traced,
    is_transformed,
    least_of_lanes,
    pytree,
    static,
    with_derivative,
)
from jaxreg.unformed import Unformed
from jaxreg.views import Stored


@pytree
class Inference:
    """Arrays are (targets,) unless stated. None of them grows with n.

    A joint family has one target, whose parameters run term by term through the classes.

    Attributes:
        stderr: (targets, p + 1) The intercept's comes first, even if there is none.
        centre: (p,) Where the level is taken: near the column means, or 0 without an intercept.
        edf: The trace of the hat matrix.
        rank: The number of independent parameters.
        is_imprecise: Rounding in float32 hides the residuals, so the statistics are NaN.
        column_mean, column_spread: (p,) Of X − centre; they show whether X has changed.
        cluster_counts, cluster_names: (k,) For each cluster variable. None without clusters, and
            in a fit saved by jaxreg 0.4.1 or earlier, whose tests keep `df_resid`.
        cov_type, is_likelihood: As in `Sampling`.
        column_correlation: (p,) Of each column with y, which tells standardized columns apart. Only
            a robust fit of a dense X has it; else it is None or NaN.
    """

    covariance: Covariance
    likelihood: Likelihood
    stderr: Array
    centre: Array
    edf: Array
    df_resid: Array
    rank: Array
    is_penalised: Array
    is_imprecise: Array
    column_mean: Array
    column_spread: Array
    penalty: Penalty
    cov_type: str = static()
    firth: bool = static()
    has_weights: bool = static()
    cluster_counts: Array | None = None
    cluster_names: tuple[str | None, ...] | None = static(default=None)
    has_robust_lr: bool = static(default=False)  # False in older saved fits, which keep their `lr`
    is_likelihood: Array | None = None
    column_correlation: Array | None = None

    @property
    def has_likelihood(self) -> Array:
        """() Whether the loss is a log likelihood of the data."""
        return np.True_ if self.is_likelihood is None else self.is_likelihood

    @property
    def is_robust(self) -> Array:
        """() Whether the covariance is a sandwich."""
        if self.cov_type == "auto":
            return ~self.has_likelihood
        return np.bool_(self.cov_type != "classical")


@pytree
class Sums:
    """All that inference takes from the rows. Only robust errors have `meat`."""

    whitening: Whitening
    likelihood: Likelihood
    meat: Meat | None


def infer(
    problem: Problem,
    lams: Array,
    solution: Solution,
    common: Common,
    reduced: Reduced | None,
    sampling: Sampling,
    *,
    has_weights: bool,
    has_offset: bool,
    amend: Callable[[Sums], Sums] = lambda sums: sums,
) -> Inference:
    """For the one fit in `solution`, at `lams` (1, 1) or (1, targets).

    `amend` puts right what the problem's rows cannot tell, if they only stand in for others.
    """
    if problem.is_matrix_free:
        problem, solution = replace(problem, is_matrix_free=False), replace(solution, theta=None)
        reduced, common = None, replace(common, reduced=None)
    family = problem.family
    is_robust = sampling.cov_type != "classical" and problem.census is None
    is_eager = not is_transformed(problem, lams, solution)
    # The sums in `reduced` would hide their dependence on traced data.
    has_sums = reduced is not None and not is_traced(problem.X, problem.weights)
    shift, reduced = common.shift, reduced or common.reduced
    moving = problem
    if not (is_eager and problem.X.dtype == problem.dtype and shares_host_memory(problem)):
        moving = problem_on_device(problem)
    if reduced is None:
        reduced = _recentre(reduce(*detach((moving, lams)), keep_rows=False), shift)
    light = replace(moving, X=None, init=None)
    shares = shares_of(moving.weights)

    def project(transform: Array, is_design: bool = False) -> Array:
        if is_design and isinstance(moving.X, Stored) and not problem.is_wide:
            return design.view(moving.X, shares, shift, transform)
        X = problem.X if has_sums and not (is_traced(transform) or is_staging()) else moving.X
        kept = detach(problem.weights) if X is not moving.X else shares
        return design.project(X, kept, shift, transform, problem.dtype)

    terms = eta = None
    if not is_eager or is_robust or not _is_loss_known(solution.loss):
        if has_sums and reduced.rows and solution.theta is not None:
            # In the solver's coordinates no digits cancel, however ill conditioned X is.
            eta = dot_t(reduced.rows.Z, solution.theta[0])
            eta = eta if is_eager else with_derivative(eta, project(solution.params[0].T))
        else:
            eta = project(solution.params[0].T)
        terms = row_terms(light, eta)
    whitening, Z = whiten(
        reduced,
        moving,
        lams,
        partial(project, is_design=True),
        eta,
        None if family.is_quadratic or terms is None else terms.curvatures,
        has_sums=has_sums,
        needs_rows=is_robust,
        max_condition=1e3 if is_small(problem.X) or problem.dtype == np.float32 else 1e6,
    )
    fitted = likelihood(light, terms, solution.loss[0], null_level(moving, has_offset), has_offset)
    meat = correlation = None
    if is_robust and terms:
        rows = Z, terms.scores, terms.curvatures, shares

        def compute_robust_sums() -> tuple[Meat, Array | None]:
            meat = robust_meat(sampling, *rows, whitening.root)
            return meat, _correlate_columns(*detach((moving, shift, reduced.columns.spread)))

        def skip_robust_sums() -> tuple[Meat, Array | None]:
            meat = Meat(xp.zeros_like(whitening.root), xp.zeros(1, shift.dtype))
            return meat, None if isinstance(moving.X, Unformed) else xp.full_like(shift, np.nan)

        can_skip = sampling.is_likelihood if sampling.cov_type == "auto" else False
        meat, correlation = branch(can_skip, skip_robust_sums, compute_robust_sums)
    sums = amend(Sums(whitening, fitted, meat))
    result = conclude(moving, lams, solution, reduced, shift, sums, sampling, has_weights)
    return result if correlation is None else replace(result, column_correlation=correlation)


@jit()
def _correlate_columns(problem: Problem, shift: Array, spread: Array) -> Array | None:
    """Return each column's weighted correlation with a fixed combination of the columns of y."""
    if isinstance(problem.X, Unformed):
        return None
    shares, y = shares_of(problem.weights), problem.y
    y = xp.where(shares[:, None] > 0, y, 0)
    y = dot(y, xp.sqrt(xp.arange(1, y.shape[1] + 1, dtype=y.dtype)))
    y = y - dot(shares, y)
    y = divide(y, norm(xp.sqrt(shares) * y))

    def sum_block(X: Array, shares: Array, y: Array) -> Array:
        return dot(shares * y, design.shifted(X, shares, shift))

    return divide(sum_rows(sum_block, problem.X, shares, y), spread) if len(shift) else shift


def _is_loss_known(loss: Array) -> bool:
    return not (is_traced(loss) or np.isnan(loss).any())


def conclude(
    problem: Problem,
    lams: Array,
    solution: Solution,
    reduced: Reduced,
    shift: Array,
    sums: Sums,
    sampling: Sampling,
    has_weights: bool,
) -> Inference:
    shares = shares_of(problem.weights)
    ambiguity = _ambiguity(problem, shares, shift, reduced, lams, solution.is_unique)
    reduced, light = replace(reduced, rows=None), replace(problem, X=None, init=None)
    options = sampling.is_likelihood, sampling.cov_type, has_weights
    result = _assemble(reduced, light, lams, solution, shift, sums, ambiguity, *options)
    return replace(result, cluster_names=sampling.clusters.names) if sampling.clusters else result


@jit()
def _recentre(reduced: Reduced, shift: Array) -> Reduced:
    """A second reduction may round its shift differently from the solver's."""
    move, transform = shift - reduced.shift, reduced.basis.transform
    basis = replace(reduced.basis, source=xp.at(transform)[0].add(dot(move, transform[1:])))
    columns = replace(reduced.columns, centre=reduced.columns.centre - move)
    return replace(reduced, basis=basis, columns=columns, shift=shift)


def _ambiguity(
    problem: Problem, shares: Array, shift: Array, reduced: Reduced, lams: Array, is_unique: Array
) -> Ambiguity | None:
    if not len(shift):
        return None
    X, shares, penalty, lams = detach((problem.X, shares, problem.penalty, lams))
    find = partial(find_ambiguity, X, shares, shift, reduced.columns, penalty, (lams > 0).all())
    is_unique = least_of_lanes(is_unique.all() if is_traced(is_unique) else np.all(is_unique))
    if not is_traced(is_unique):
        return None if is_unique else find()
    return cond(is_unique, lambda: jax.tree.map(xp.zeros_like, jax.eval_shape(find)), find)


@jit(8, 9)
def _assemble(
    reduced: Reduced,
    problem: Problem,
    lams: Array,
    solution: Solution,
    shift: Array,
    sums: Sums,
    ambiguity: Ambiguity | None,
    is_likelihood: Array | None,
    cov_type: str,
    has_weights: bool,
) -> Inference:
    whitening, fitted, meat = sums.whitening, sums.likelihood, sums.meat
    family, classes = problem.family, problem.classes
    each = partial(xp.broadcast_to, shape=fitted.deviance.shape)
    is_penalised, columns = each(lams[0] > 0), reduced.basis.active.sum()
    free_classes = max(classes - 1, 1)
    dimensions = free_classes * columns
    edf = df_resid = None
    if whitening.edf is not None:
        edf, df_resid = (
            each(whitening.edf),
            each(fitted.n - classes * columns + whitening.shrinkage),
        )
    exact_edf, exact_df = (
        each(df.astype(shift.dtype)) for df in (dimensions, fitted.n - dimensions)
    )
    edf, df_resid = (
        exact if found is None else xp.where(is_penalised, found, with_derivative(exact, found))
        for exact, found in ((exact_edf, edf), (exact_df, df_resid))
    )
    nullity = 0 if ambiguity is None else ~solution.is_unique[0] * ambiguity.nullity
    rank = xp.where(
        is_penalised, free_classes * (len(shift) + problem.intercept - nullity), dimensions
    )

    is_imprecise = _is_imprecise(reduced, solution, fitted) & (
        solution.status[0] <= Status.MAX_ITER
    )
    mark = xp.where((solution.status[0] > Status.MAX_ITER) | is_imprecise, np.nan, 1)
    per_df = xp.where(df_resid > 0, divide(1, df_resid), np.nan)
    variance_floor = None
    if meat is None:
        middle = whitening.middle
        variance = fitted.deviance * per_df if family.has_dispersion else xp.ones_like(per_df)
        scale = xp.sqrt(variance / fitted.total_weight)
    else:
        # The small-sample factors are those of R's `sandwich` package.
        is_clustered = cov_type == "cluster"
        middle, scale = meat.middle, meat.scale
        adjustment = xp.ones_like(per_df)
        if cov_type in ("hc1", "auto") or (is_clustered and family.has_dispersion):
            adjustment = (fitted.n - is_clustered) * per_df
            if cov_type == "auto":  # a saturated fit's NaN must not reach the classical gradients
                adjustment = xp.where(is_likelihood, 1, adjustment)
            middle = middle * adjustment[:, None, None]
        if is_clustered:
            floor = _compute_variance_floor(problem, meat, fitted, is_penalised)
            variance_floor = xp.stop_gradient(adjustment * floor)
        if family.has_dispersion:
            scale = xp.where(df_resid > 0, scale, np.nan)
        if cov_type == "auto":
            identity = xp.eye(middle.shape[-1], dtype=middle.dtype)[None]
            classical = identity if whitening.middle is None else whitening.middle
            middle = xp.where(is_likelihood, classical, middle)
            scale = xp.where(is_likelihood, xp.sqrt(1 / fitted.total_weight), scale)

    # Without an intercept the level is taken at 0, where it is 0.
    factor = whitening.factor if problem.intercept else xp.at(whitening.factor)[:, :classes].set(0)
    covariance = Covariance(
        factor, middle, scale * mark, solution.is_unique[0], ambiguity, variance_floor
    )
    centre = problem.intercept * (problem.origin + shift)
    return Inference(
        covariance=covariance,
        likelihood=fitted.marked(mark, family.has_dispersion & (df_resid <= 0)),
        stderr=covariance.parameter_deviations(centre),
        centre=centre,
        edf=edf,
        df_resid=df_resid,
        rank=rank,
        is_penalised=is_penalised,
        is_imprecise=is_imprecise,
        column_mean=problem.intercept * reduced.columns.centre,
        column_spread=reduced.columns.spread,
        penalty=problem.penalty,
        cov_type=cov_type,
        firth=problem.firth,
        has_weights=has_weights,
        has_robust_lr=cov_type != "classical",
        cluster_counts=None if meat is None else meat.cluster_counts,
        is_likelihood=is_likelihood,
    )


def _compute_variance_floor(
    problem: Problem, meat: Meat, fitted: Likelihood, is_penalised: Array
) -> Array:
    """Bound what rounding and the solver's error can contribute to a cluster variance."""
    # At the exact unpenalized solution the scores sum to 0. The norm of their actual sum is the
    # error in the whitened parameters, and it bounds that error's effect on the cluster sums.
    solver_error = xp.where(is_penalised | problem.firth, 0, meat.total_score_squared)
    floor: Array = 4 * solver_error + meat.rounding_error
    if not problem.family.is_quadratic:
        return floor
    # Each residual is uncertain by the rounding of y, which may have one sign in a whole cluster.
    mean, variance = fitted.y_moments
    residual_error = 2 * epsilon(mean) * (xp.abs(mean) + xp.sqrt(variance))
    cluster_counts: Array = meat.cluster_counts
    return floor + divide(residual_error, meat.scale) ** 2 / cluster_counts.min()


def _is_imprecise(reduced: Reduced, solution: Solution, fitted: Likelihood) -> Array:
    """Whether float32's rounding of η could move the statistics by more than a part in 1,000."""
    params = solution.params[0]
    if params.dtype != np.float32:
        return xp.zeros(len(fitted.deviance), bool)
    size = xp.abs(params[:, 0]) + dot(xp.abs(params[:, 1:]), reduced.columns.spread)
    if not reduced.family.is_quadratic:
        return epsilon(params) * size.max(keepdims=True) > 1e-2 * reduced.null.scale
    # The rounding adds to the residuals in quadrature.
    is_hidden = epsilon(params) * size > 0.05 * xp.sqrt(fitted.deviance / fitted.total_weight)
    return is_hidden & xp.isnan(solution.loss[0])
