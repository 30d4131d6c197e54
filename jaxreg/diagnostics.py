"""Residuals, influence and the tests of a fit's assumptions."""

from typing import Any

import jax
import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential
from jaxreg.compiling import jit
from jaxreg.covariance import leverage_gap
from jaxreg.findings import Diagnostics
from jaxreg.frames import RowLabels, index_of
from jaxreg.hypotheses import select_test
from jaxreg.inference import Inference
from jaxreg.lapack import singular_values
from jaxreg.linalg import divide, dot, epsilon, norm, t_dot
from jaxreg.precision import follows_input
from jaxreg.problem import counted_response, problem_on_device, shares_of
from jaxreg.residual_tests import breusch_pagan, durbin_watson, jarque_bera, robust_trend, trend
from jaxreg.results import Fit
from jaxreg.revisit import Visit, as_fitted, refuse_many_classes, revisit
from jaxreg.threads import blas_threads_for
from jaxreg.tracing import Array, is_staging, is_traced


@follows_input
def diagnose(
    fit: Fit, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None
) -> Diagnostics:
    """Check a fit against its data. Printed, the result says what looks wrong, and in which rows.

    Args:
        X: With `y`, `weights` and `offset`, the data of the fit; other data is an error. A formula
            fit takes its table alone.

    Examples:
        >>> x = np.arange(20.0)
        >>> y = x + np.cos(7 * x) + 9 * (x == 12)
        >>> print(np.abs(jaxreg.diagnose(jaxreg.ols(x, y), x, y).studentized).argmax())
        12
    """
    refuse_many_classes("diagnose", fit, "Fit one class against another, and diagnose that.")
    index = index_of(X)
    X, y, extras = as_fitted(fit, X, y, weights=weights, offset=offset)
    request, visit, inference = revisit("diagnose", fit, X, y, **extras)
    problem = request.problem
    if is_traced(problem, visit) or is_staging() or problem.X.dtype != problem.dtype:
        problem = problem_on_device(problem)
    with blas_threads_for(problem.X):
        fields = _influence(visit, inference, inference.has_weights or fit.n_dropped > 0)
        testable = fields.pop("testable")
        if fit._has_dispersion:
            fields["breusch_pagan"] = breusch_pagan(problem, testable)
        shares = shares_of(problem.weights)
        matrix = design.factor(problem.X, shares, visit.shift, inference.column_mean)
        condition = _condition_number(matrix, inference) * visit.mark
    fields = jax.tree.map(fit._per_target, fields)
    fitted = fit.predict(X, extras["offset"]) if problem.family.has_mean else fields["residuals"]
    return Diagnostics(
        **{"breusch_pagan": None, "normality": None} | fields,
        fitted=fitted * visit.mark,
        condition_number=condition,
        columns=fit.terms[fit._predictor.has_intercept :],
        _rows=None if index is None else RowLabels(index),
        _targets=fit._predictor.responses,
        _is_robust=inference.is_robust,
    )


@jit(2)
def _influence(visit: Visit, inference: Inference, has_gaps: bool) -> dict[str, Any]:
    """Most fields of `Diagnostics`, each with a last axis for the targets."""
    problem, covariance, fitted = visit.problem, inference.covariance, inference.likelihood
    is_linear, total = problem.family.has_dispersion, fitted.total_weight
    family = problem.family
    # The scale of a user's loss means nothing unless it is declared a likelihood.
    is_unscaled = not (
        family.is_vetted or family.is_likelihood or inference.cov_type == "classical"
    )
    has_deviance = np.True_
    if not family.is_vetted:
        has_deviance = family.has_deviance(counted_response(problem)[0])[:, 0]
    shares, counted = shares_of(problem.weights), problem.weights > 0
    present = xp.where(counted, visit.mark, np.nan)
    identified = covariance.is_identified(xp.eye(visit.rows.shape[1], dtype=shares.dtype)[1:])

    offsets = xp.broadcast_to(problem.offset, visit.eta.shape)
    if problem.family.is_vetted:  # the link is canonical, and the score has more digits
        residuals = -divide(visit.terms.scores, shares[:, None])
    elif problem.family.has_mean:
        residuals = problem.y - problem.family.response(visit.eta + offsets)
    else:
        residuals = np.nan * visit.eta

    def one_target(target: Array) -> dict[str, Any]:
        factor = covariance.factor[xp.minimum(target, len(covariance.factor) - 1)]
        terms = jax.tree.map(lambda array: array[:, target], visit.terms)
        edf, df_resid = inference.edf[target], inference.df_resid[target]
        deviance, eta = fitted.deviance[target], visit.eta[:, target]
        roots = xp.sqrt(terms.curvatures)
        U = dot(visit.rows, factor)
        whitened = roots[:, None] * U
        leverage = (whitened**2).sum(1)
        # The residuals of an exact fit are the rounding of y, and say nothing of any row.
        mean, variance = fitted.y_moments[:, target]
        rounding = 4 * epsilon(mean) * (xp.abs(mean) + xp.sqrt(variance))
        blank = xp.where(is_linear & (xp.sqrt(deviance / total) <= rounding), np.nan, 1)
        gap = leverage_gap(leverage) * blank
        pearson = -xp.sqrt(total) * divide(terms.scores, roots) * visit.mark
        signed = -xp.sign(terms.scores) * xp.sqrt(total * terms.deviances.clip(min=0))
        signed = xp.where(has_deviance, signed, np.nan)
        dispersion = deviance / df_resid if is_linear else 1
        if is_quasi := family.is_vetted and inference.is_likelihood is not None:
            # Data that is not counts has an unknown dispersion, as in R's quasi families.
            dispersion = xp.where(inference.has_likelihood, 1, (pearson**2).sum() / df_resid)
        pulls = total * terms.scores**2 * (U**2).sum(1) * visit.mark
        cooks = pulls / (gap**2 * dispersion * edf)
        if is_unscaled:  # nor do the curvatures of single rows, in a robust loss
            gap, cooks = 1, pulls / pulls.sum()
            pearson = -xp.sqrt(df_resid) * divide(terms.scores, norm(terms.scores)) * visit.mark
            rest = xp.maximum(deviance - signed**2, epsilon(deviance) * deviance)
            studentized = signed / xp.sqrt(rest / (df_resid - 1))
            rest = xp.maximum(df_resid - pearson**2, epsilon(deviance) * df_resid)
            from_scores = pearson / xp.sqrt(rest / (df_resid - 1))
            studentized = xp.where((has_deviance | ~counted).all(), studentized, from_scores)
        elif is_linear:  # s² without the row; one huge outlier can leave only rounding of it
            rest = xp.maximum(deviance - pearson**2 / gap, epsilon(gap) * deviance)
            studentized = pearson / xp.sqrt(
                gap * rest / xp.where(df_resid > 1, df_resid - 1, np.nan)
            )
        else:
            studentized = xp.sign(signed) * xp.sqrt(signed**2 + leverage * pearson**2 / gap)
            studentized = xp.where(has_deviance, studentized, pearson / xp.sqrt(gap))
            if is_quasi:
                rest = xp.maximum(deviance - signed**2 / gap, epsilon(gap) * deviance)
                sigma = xp.sqrt(rest / xp.where(df_resid > 1, df_resid - 1, np.nan))
                studentized = studentized / xp.where(inference.has_likelihood, 1, sigma)

        fields = {
            "residuals": residuals[:, target] * present,
            "pearson": pearson * present,
            "deviance": signed * present,
            "standardized": pearson / xp.sqrt(dispersion * gap) * present,
            "studentized": studentized * present,
            "leverage": leverage * visit.mark,
            "cooks": cooks,
            "vif": xp.where(
                identified[target], _inflation(visit, terms.curvatures, factor, whitened), np.inf
            )
            * visit.mark,
            "df_resid": df_resid,
        }
        pearson = fields["testable"] = pearson * blank
        eta = eta + xp.where(counted, offsets[:, target], 0)
        centred = eta - problem.intercept * dot(shares, eta)
        if is_unscaled:
            fields["trend"] = robust_trend(pearson, U, terms.curvatures, centred)
        else:
            fields["trend"] = trend(
                pearson, whitened, roots, centred, df_resid if is_linear else None
            )
            if not is_linear and inference.cov_type != "classical":
                scores = terms.scores * visit.mark
                robust = robust_trend(divide(scores, norm(scores)), U, terms.curvatures, centred)
                fields["trend"] = select_test(inference.is_robust, robust, fields["trend"], "Trend")
        fields["durbin_watson"], fields["durbin_watson_pvalue"] = durbin_watson(
            pearson, whitened, counted if has_gaps else None, df_resid
        )
        if problem.family.has_counts:
            fields["dispersion"] = (pearson**2).sum() / df_resid
        if is_linear:
            fields["normality"] = jarque_bera(pearson, counted)
        return fields

    fields = map_sequential(one_target, xp.arange(len(inference.edf)))
    return jax.tree.map(lambda array: xp.moveaxis(array, 0, -1), fields)


def _inflation(visit: Visit, curvatures: Array, factor: Array, whitened: Array) -> Array:
    """Each coefficient's classical variance, over what it would be with that column alone."""
    X = visit.rows[:, 1:]
    mean = visit.problem.intercept * dot(curvatures, X) / curvatures.sum()
    scaled = norm(xp.sqrt(curvatures)[:, None] * (X - mean[None]), axis=0)[:, None] * factor[1:]
    return (dot(scaled, t_dot(whitened, whitened)) * scaled).sum(1)


@jit()
def _condition_number(matrix: Array, inference: Inference) -> Array:
    """Of the columns of `matrix` scaled to length 1; infinite if they are dependent."""
    if not matrix.shape[1]:
        return xp.ones((), matrix.dtype)
    if matrix.shape[0] < matrix.shape[1]:
        return xp.asarray(np.inf, matrix.dtype)
    values = singular_values(divide(matrix, norm(matrix, axis=0)[None]))
    is_regular = inference.covariance.is_unique.all() & (values[-1] > epsilon(values) * values[0])
    return xp.where(is_regular, values[0] / values[-1], np.inf)
