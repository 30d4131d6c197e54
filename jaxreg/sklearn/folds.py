"""Fits to the training rows of scikit-learn's folds, and their scores by its scorers."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import KFold, check_cv

from jaxreg.estimate import build_path
from jaxreg.frames import NamedMatrix
from jaxreg.inputs import Request
from jaxreg.reduction import Reduced
from jaxreg.results import Path
from jaxreg.selection.folds import Fold, make_folds
from jaxreg.selection.kfold import training_problem
from jaxreg.selection.study import Study
from jaxreg.solution import Solution
from jaxreg.tracing import Deferred


def split(
    estimator: Any, request: Request, X: NamedMatrix, y: Any, arguments: dict[str, Any]
) -> list[Fold]:
    cv = estimator.cv
    if cv is None and not is_classifier(estimator):  # in place of leave-one-out
        cv = KFold(5, shuffle=True, random_state=0)
    elif cv is None:  # five stratified folds, unless no class has so many rows
        cv = int(np.unique(y, return_counts=True)[1].max().clip(2, 5))
    if not isinstance(cv, Iterable) or hasattr(cv, "split"):  # `make_folds` validates pairs
        cv = check_cv(cv, y, classifier=is_classifier(estimator)).split(X.values, y, **arguments)
    return list(make_folds(cv, request.problem, {}))


def fit_fold(
    request: Request, study: Study, fold: Fold, lams: np.ndarray
) -> tuple[Path, Solution, Reduced]:
    study, reduced = training_problem(study, fold, lams)
    solution = study.solve(reduced, lams)
    return build_path(request, lams, solution, reduced.shift, Deferred(None)), solution, reduced


def score_path(
    estimator: Any, scorer: Any, path: Path, fold: Fold, X: NamedMatrix, y: Any, weights: Any
) -> Iterator[float]:
    candidates = zip(np.asarray(path.coef), np.asarray(path.intercept), strict=True)
    return score_coefficients(estimator, scorer, candidates, fold, X, y, weights)


def score_coefficients(
    estimator: Any,
    scorer: Any,
    candidates: Iterable[tuple[Any, Any]],
    fold: Fold,
    X: NamedMatrix,
    y: Any,
    weights: Any,
) -> Iterator[float]:
    """By any scorer, which gets a copy of the estimator with each (coef, intercept)."""
    rows, stand_in = fold.test[fold.is_real], copy.copy(estimator)
    vars(stand_in).pop("feature_names_in_", None)
    if is_classifier(estimator):  # numbered, as in scikit-learn, so that "f1" suits any labels
        y, stand_in.classes_ = (
            np.searchsorted(estimator.classes_, y),
            np.arange(len(estimator.classes_)),
        )
        scorer = _bind_labels(scorer, stand_in.classes_)
    held_out, y = X.values[rows], y[rows]
    extra = {} if weights is None else {"sample_weight": weights[rows]}
    for coef, intercept in candidates:
        stand_in._set_coefficients(coef, intercept)
        yield scorer(stand_in, held_out, y, **extra) if np.isfinite(coef).all() else np.nan


def _bind_labels(scorer: Any, labels: np.ndarray) -> Any:
    """A metric that takes `labels` gets all the classes, since a test fold may lack some.

    scikit-learn has no public access to a scorer's metric; its own estimator reads these fields.
    """
    metric = getattr(scorer, "_score_func", None)
    if metric is None or "labels" not in inspect.signature(metric).parameters:
        return scorer
    scorer = copy.copy(scorer)
    scorer._kwargs = {"labels": labels} | scorer._kwargs
    return scorer


def first_best(scores: np.ndarray) -> Any:
    """Along the first axis. Equal scores can differ in their rounding, and NaN never wins."""
    if np.isnan(scores).all(axis=0).any():
        raise ValueError("No candidate has a score in every fold; use fewer, larger folds.")
    best = np.nanmax(scores, axis=0)
    return (scores >= best - 1e-14 * np.abs(best)).argmax(axis=0)
