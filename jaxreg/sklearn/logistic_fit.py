"""One logistic fit in scikit-learn's conventions, where a class may have no weight."""

from typing import Any

import numpy as np

from jaxreg.estimate import fit_single
from jaxreg.families import MULTINOMIAL
from jaxreg.inputs import as_sampling, pose
from jaxreg.options import FitOptions, Options
from jaxreg.precision import follows_input
from jaxreg.problem import Problem
from jaxreg.results import Fit

# The intercept of a class without weight tends to -inf. Here its probability is below rounding.
_ABSENT_INTERCEPT = -40.0
# Without an intercept the minimum is finite. One row of the class gets this share of the weight,
# which satisfies the solver's check of the classes and is far below its tolerance.
_NEGLIGIBLE_WEIGHT = 1e-14


def convert_alpha(alpha: Any, weights: Any, row_count: int) -> Any:
    """Return the `lam` of the mean loss that equals scikit-learn's `alpha`."""
    total = row_count if weights is None else weights.sum()
    return alpha / (2 * total) if total > 0 else alpha  # the fit reports invalid weights


def find_absent_classes(y: np.ndarray, classes: np.ndarray, weights: Any) -> np.ndarray:
    """Return the mask of classes without weight. Invalid weights are left to the fit to report."""
    if weights is None or not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        return np.zeros(len(classes), bool)
    return np.bincount(np.searchsorted(classes, y), weights, len(classes)) == 0


def choose_inference(problem: Problem, has_class_weight: bool) -> FitOptions:
    """Class weights are no repeats, even if they are integers, so they need sandwich errors."""
    if has_class_weight and as_sampling({}, problem, np.zeros(())) is not None:
        return {"cov_type": "hc0"}
    return {}


def stack_params(fit: Fit) -> np.ndarray:
    """(p + 1,) or (p + 1, classes) With the intercept last."""
    return np.concatenate([fit.coef, np.asarray(fit.intercept)[None]])


def fit_logistic(
    X: Any,
    y: np.ndarray,
    classes: np.ndarray,
    alpha: float,
    options: Options,
    has_class_weight: bool,
) -> tuple[np.ndarray, Fit | None]:
    """Return the parameters of all `classes`, as `stack_params` lays them out, and the fit.

    With an intercept, the fit covers only the classes that have weight, and is None if one does.
    """
    weights = options["weights"]
    lam, is_absent = convert_alpha(alpha, weights, len(y)), find_absent_classes(y, classes, weights)
    completed = options
    if is_absent.any():
        is_first = np.isin(np.arange(len(y)), np.unique(y, return_index=True)[1][is_absent])
        completed = options | {"weights": weights + is_first * _NEGLIGIBLE_WEIGHT * weights.sum()}
    if not (is_absent.any() and options["intercept"]):
        fit = _solve(X, y, classes, lam, completed, has_class_weight)
        return stack_params(fit), fit

    present, params = classes[~is_absent], np.zeros((X.values.shape[1] + 1, len(classes)))
    params[-1, is_absent] = _ABSENT_INTERCEPT
    if len(present) == 1:
        # The coefficients are 0 whatever X is, but NaN in X must still be an error.
        _solve(X, y, classes, 1.0, completed | {"intercept": False, "init": None}, False)
        return params if len(classes) > 2 else params[:, 1] - params[:, 0], None
    # Two of many classes get the coefficients ±coef / 2, and so half the penalty of a binary fit.
    lam, y = lam / 2 if len(present) == 2 else lam, np.where(weights > 0, y, present[0])
    fit = _solve(X, y, present, lam, options | {"init": None}, has_class_weight)
    own = stack_params(fit)
    own = np.outer(own, [-0.5, 0.5]) if own.ndim == 1 else own - own.mean(1, keepdims=True)
    params[:, ~is_absent] = own
    return params, fit


@follows_input
def _solve(
    X: Any,
    y: np.ndarray,
    classes: np.ndarray,
    lam: float,
    options: Options,
    has_class_weight: bool,
) -> Fit:
    request = pose(MULTINOMIAL, X, y, options, classes)
    inference = choose_inference(request.problem, has_class_weight)
    return fit_single(request, np.asarray(lam, float), inference)
