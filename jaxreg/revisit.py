"""A fit beside its data again. Results do not keep the rows, so these must be checked."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.bad_data import refuse_data
from jaxreg.compiling import jit
from jaxreg.frames import NamedMatrix, check_indexes, is_table
from jaxreg.inference import Inference
from jaxreg.inputs import Request, pose
from jaxreg.likelihood import RowTerms, row_terms
from jaxreg.linalg import dot, epsilon
from jaxreg.options import Options
from jaxreg.problem import Problem, counted_response, problem_on_device, shares_of
from jaxreg.results import Fit
from jaxreg.status import InputError
from jaxreg.tracing import Array, is_traced, pytree, refuse_derivatives


@pytree
class Visit:
    """The rows of a fit.

    Attributes:
        problem: On the device, without its X.
        rows: (n, p + 1) The design that goes with the covariance's factor.
        shift: (p,) What `rows` subtracts from the problem's X.
        eta: (n, targets) Without the offset.
        mark: 1, or NaN if the data is not that of the fit.
    """

    problem: Problem
    rows: Array
    shift: Array
    eta: Array
    terms: RowTerms
    mark: Array


def refuse_many_classes(caller: str, fit: Fit, remedy: str) -> None:
    if isinstance(fit, Fit) and fit._classes > 1:
        raise InputError(
            f"{caller} takes at most two classes, and the fit has {fit._classes}. {remedy}"
        )


def as_fitted(fit: Any, X: Any, y: Any, **extras: Any) -> tuple[Any, Any, dict[str, Any]]:
    """X, y and the `extras`, such as weights. A formula fit takes them all from its table."""
    check_indexes(X=X, y=y, **extras)
    formula = fit._predictor.formula if isinstance(fit, Fit) else None
    if not (formula and is_table(X)):
        return X, y, extras
    X, own, extras = formula.arguments(X, extras)
    return X, own if y is None else y, extras


def revisit(
    caller: str, fit: Fit, X: Any, y: Any, weights: Any, offset: Any
) -> tuple[Request, Visit, Inference]:
    """Pose the fit's problem again. Outside `jit` and `vmap`, other data is an error."""
    if not isinstance(fit, Fit):
        raise TypeError(f"{caller} takes a single fit first, not a {type(fit).__name__}.")
    if np.ndim(fit.status):
        raise InputError(f"{caller} takes one fit; use jax.vmap to run it on a batch.")
    fit, X, y, weights, offset = (
        refuse_derivatives(caller, value) if is_traced(value) else value
        for value in (fit, X, y, weights, offset)
    )
    inference, predictor = fit._inferred, fit._predictor
    for name, value, was_given in (
        ("weights", weights, inference.has_weights),
        ("offset", offset, predictor.has_offset),
    ):
        if was_given and value is None:
            raise InputError(f"The fit had {name}, and does not keep them; pass {name}= again.")
    options = Options(weights=weights, offset=offset, intercept=predictor.has_intercept)
    classes = None if predictor.labels is None else predictor.labels.values
    X = X if isinstance(X, NamedMatrix) else predictor.match_columns(X)
    request = pose(predictor.family, X, y, options, classes, inference.firth, needs_rows=True)
    problem = replace(request.problem, penalty=inference.penalty)
    request = replace(request, problem=problem, names=predictor.names)
    if problem.y.shape[1] != len(inference.edf) * fit._classes:
        raise InputError(f"y has shape {np.shape(y)}, which is not the shape that was fitted.")

    shift = -predictor.design(NamedMatrix(problem.origin[None], None))[0]
    level = (fit._level - request.y_origin).reshape(1, -1)
    params = xp.concatenate([level, fit.coef.reshape(len(shift), level.size)]).astype(problem.dtype)
    eps = max(epsilon(params), epsilon(fit.coef))
    visit, faults = _visit(problem_on_device(problem), inference, shift, params, eps)
    if not is_traced(faults):
        _refuse_changes(request, inference, *map(np.asarray, faults))
    return request, visit, inference


@jit(4)
def _visit(
    problem: Problem, inference: Inference, shift: Array, params: Array, eps: float
) -> tuple[Visit, tuple[Array, ...]]:
    weights, fitted = problem.weights, inference.likelihood
    shares, tolerance = shares_of(weights), max(eps**0.7, 2000 * eps)
    X = design.shifted(problem.X, shares, shift)
    eta = params[:1] + dot(X, params[1:])
    problem = replace(problem, X=None)
    terms = row_terms(problem, eta)

    mean = problem.intercept * dot(shares, X)
    spread = xp.sqrt(dot(shares, (X - mean[None]) ** 2))
    rounding = 4 * eps * (inference.column_spread + xp.abs(inference.centre))
    gap = xp.maximum(abs(mean - inference.column_mean), abs(spread - inference.column_spread))
    # The deviance answers to any change in y or the offset, and to the order of the rows in each.
    loss = fitted.deviance / fitted.total_weight
    noise = 16 * (eps * abs(params[0]) + dot(rounding, abs(params[1:])))
    slack = tolerance * loss + noise * (2 * xp.sqrt(loss) + noise)
    if not problem.family.is_quadratic:
        rounding_of_loss = 16 * eps * abs(problem.family.least_loss(counted_response(problem)[0]))
        slopes = 1 + 2 * abs(terms.scores).sum(0) + terms.curvatures.sum(0)
        slack = (slack + noise * slopes + dot(shares, rounding_of_loss)).max()
    faults = (
        (weights > 0).sum() != fitted.n,
        ~(abs(weights.sum() / fitted.total_weight - 1) <= tolerance),
        ~(gap <= tolerance * inference.column_spread + rounding),
        ~(abs(terms.deviances.sum(0) - loss) <= slack),
    )
    mark = xp.where(xp.stack([fault.any() for fault in faults]).any(), np.nan, 1)
    rows = xp.pad(X, ((0, 0), (1, 0)), constant_values=problem.intercept)
    return Visit(problem, rows, shift, eta, terms, mark.astype(X.dtype)), faults


def _refuse_changes(
    request: Request,
    inference: Inference,
    in_rows: Array,
    in_weights: Array,
    in_columns: Array,
    in_deviance: Array,
) -> None:
    if in_rows:
        change = f"it had {int(inference.likelihood.n):,} rows of positive weight"
    elif in_weights:
        change = "the weights differ"
    elif in_columns.any():
        column = int(np.argmax(in_columns))
        shown = repr(request.names[column]) if request.names else column
        change = f"column {shown} of X differs" + ", or the weights do" * inference.has_weights
    elif np.isnan(inference.likelihood.deviance).any():
        raise InputError("The fit has no statistics: it failed, or float32 could not give them.")
    elif in_deviance.any():
        change = "y or the offset differs, or its rows are in another order than those of X"
    else:
        return
    refuse_data(request)
    raise InputError(f"This is not the data of the fit: {change}. Pass the data that was fitted.")
