"""LinearRegression, Ridge and RidgeCV."""

from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import check_scoring

from jaxreg import fits
from jaxreg.estimate import fit_once
from jaxreg.families import GAUSSIAN
from jaxreg.inputs import Request, as_sampling, pose
from jaxreg.options import Options
from jaxreg.precision import follows_input
from jaxreg.reduction import Reduced
from jaxreg.report import refuse_invalid
from jaxreg.results import Fit
from jaxreg.selection.calls import for_cv
from jaxreg.selection.folds import Fold
from jaxreg.selection.kfold import held_out_loss, refuse_folds
from jaxreg.selection.search import leave_one_out_errors, search
from jaxreg.selection.study import Recipe, Study
from jaxreg.sklearn.base import Estimator, read_candidates
from jaxreg.sklearn.folds import first_best, fit_fold, score_path, split
from jaxreg.sklearn.reporting import translate_messages
from jaxreg.threads import blas_threads_for

_MEAN_SQUARE = "neg_mean_squared_error"


class _Regressor(Estimator):
    fit_intercept: bool

    def _read(self, X: Any, y: Any, sample_weight: Any, **checks: Any) -> Any:
        return super()._read(X, y, sample_weight, y_numeric=True, multi_output=True, **checks)

    def _options(self, weights: Any) -> Options:
        return Options(weights=weights, intercept=self.fit_intercept)

    def _set_coefficients(self, coef: np.ndarray, intercept: Any) -> None:
        """scikit-learn's ridge flattens the coefficients of one column of y."""
        self.coef_ = np.array(coef.ravel() if coef.shape[1:] == (1,) else coef.T)
        self.intercept_ = np.array(intercept)[()] if self.fit_intercept else 0.0

    def _keep(self, fit: Fit) -> Self:
        self.fit_ = fit
        self._set_coefficients(fit.coef, fit.intercept)
        return self


class LinearRegression(_Regressor, linear_model.LinearRegression):
    """`sklearn.linear_model.LinearRegression`, by `jaxreg.ols`. `fit_` is the whole result."""

    _supported = ("fit_intercept", "copy_X", "n_jobs")

    @translate_messages
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight)
        self._keep(fits.ols(X, y, **self._options(weights)))
        self.coef_ = np.array(self.fit_.coef.T)
        return self

    @property
    def rank_(self) -> int:
        """Of X, centred if there is an intercept."""
        return int(np.max(self.fit_.rank)) - self.fit_intercept


class Ridge(_Regressor, linear_model.Ridge):
    """`sklearn.linear_model.Ridge`, by `jaxreg.ridge`. `fit_` is the whole result."""

    _supported = ("alpha", "fit_intercept", "copy_X", "max_iter", "tol", "solver", "random_state")

    @translate_messages
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight)
        alpha = np.asarray(self.alpha, float)
        if alpha.size > 1 and alpha.shape != y.shape[1:]:
            raise ValueError(
                f"alpha has {alpha.size} values; pass one, or one for each column of y."
            )
        alpha = alpha.reshape(()) if alpha.size == 1 else alpha
        self.solver_, self.n_iter_ = "cholesky", np.ones(y[0].size, int)
        return self._keep(fits.ridge(X, y, alpha, **self._options(weights)))


class _Given(RegressorMixin, BaseEstimator):
    """Hands a scorer predictions that have been made already."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


class RidgeCV(_Regressor, linear_model.RidgeCV):
    """`sklearn.linear_model.RidgeCV`, as `jaxreg.ridge_cv` computes. `fit_` is the chosen fit."""

    _supported = (
        *("alphas", "fit_intercept", "scoring", "cv", "gcv_mode"),
        *("store_cv_results", "alpha_per_target"),
    )

    @translate_messages
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        X, y, weights = self._read(X, y, sample_weight, ensure_min_samples=2)
        for name in ("store_cv_results", "alpha_per_target"):
            if self.cv is not None and getattr(self, name):
                self._refuse(name, "it needs cv=None")
        alphas = read_candidates("alphas", np.atleast_1d(np.asarray(self.alphas)))
        arguments, is_weighted = self._route(weights, params)
        fit, best = self._choose(X, y, weights, alphas, arguments, weights if is_weighted else None)
        self.alpha_, self.best_score_ = fit.lam, best
        return self._keep(fit)

    @follows_input
    def _choose(
        self, X: Any, y: Any, weights: Any, alphas: Any, arguments: Any, test_weights: Any
    ) -> tuple[Fit, Any]:
        request = pose(GAUSSIAN, X, y, self._options(weights))
        needs_rows = self.store_cv_results or self.alpha_per_target
        cv = self.cv if self.cv is not None else "loo" if needs_rows else None
        request, cv = for_cv(request, cv, alphas, {})
        with blas_threads_for(request.problem.X):
            if isinstance(cv, str):
                scores, reduced = self._leave_one_out(request, alphas, y, weights, test_weights)
            else:
                folds = split(self, request, X, y, arguments)
                scores, reduced = self._folds(request, alphas, X, y, folds, weights, test_weights)
            alpha = alphas[first_best(scores)]
            sampling = as_sampling({}, request.problem, alpha)
            return fit_once(request, np.asarray(alpha), sampling, reduced), np.nanmax(scores, 0)

    def _leave_one_out(
        self, request: Request, alphas: Any, y: Any, weights: Any, test_weights: Any
    ) -> tuple[np.ndarray, Reduced | None]:
        """The scores (L,), or (L, targets) if each target gets its own alpha."""
        per_target = bool(self.alpha_per_target) and y[0].size > 1
        recipe = Recipe("loo", "squared_error", per_target, request.settings)
        row_weights = np.ones(len(y)) if weights is None else weights
        is_plain = self.scoring is None or (
            self.scoring == _MEAN_SQUARE and test_weights is weights
        )
        if is_plain and not self.store_cv_results:
            found = search(request, alphas, recipe, ())
            # Without a scorer, scikit-learn divides by the number of rows, whatever their weights.
            scores = -np.asarray(found.curve.scores) * (1 if self.scoring else row_weights.mean())
            return scores if per_target else scores[:, 0], found.reduced

        errors, reduced = leave_one_out_errors(request, alphas, recipe)
        errors = np.moveaxis(errors[: len(y)], 1, 0).reshape(len(alphas), *y.shape)
        if self.scoring is None:
            results = (errors.T**2 * row_weights.reshape(-1, 1)).T
            scores = -results.mean(1) if per_target else -results.reshape(len(alphas), -1).mean(1)
        else:
            results, scorer = y - errors, check_scoring(self, self.scoring)
            extra = {} if test_weights is None else {"sample_weight": test_weights}
            columns = range(y.shape[1]) if per_target else [slice(None)]
            scores = np.array(
                [
                    [scorer(_Given(), one[..., j], y[..., j], **extra) for j in columns]
                    for one in results
                ]
            )
            scores = scores if per_target else scores[:, 0]
        if self.store_cv_results:
            self.cv_results_ = np.moveaxis(results, 0, -1)
        return scores, reduced

    def _folds(
        self,
        request: Request,
        alphas: Any,
        X: Any,
        y: Any,
        folds: list[Fold],
        weights: Any,
        test_weights: Any,
    ) -> tuple[np.ndarray, Reduced]:
        """The mean (L,) of the folds' scores, as `GridSearchCV` takes it."""
        recipe = Recipe("folds", "squared_error", False, request.settings)
        study = Study.of(request.problem, request.tol, alphas, recipe).with_totals()
        reduced = study.reduce(alphas)
        refuse_invalid(request, alphas, reduced.status, "alphas")
        # Folds that stand in for leave-one-out keep its score.
        scoring = _MEAN_SQUARE if self.cv is None and self.scoring is None else self.scoring
        scorer = check_scoring(self, scoring)
        is_plain = scoring in (None, "r2", _MEAN_SQUARE) and test_weights is weights
        scores, statuses = [], []
        for fold in folds:
            spread = _variance(y, weights, fold.test[fold.is_real])
            if is_plain and spread.all():
                _, losses, status = map(np.asarray, held_out_loss(study, fold, alphas))
                each = -losses if scoring == _MEAN_SQUARE else 1 - losses / spread
                scores.append(each.mean(1))
            else:
                path = fit_fold(request, study, fold, alphas)[0]
                scores.append(list(score_path(self, scorer, path, fold, X, y, test_weights)))
                status = path.status
            statuses.append(status)
        refuse_folds(study, np.ones(len(scores)), np.array(statuses))
        return np.mean(scores, axis=0), reduced


def _variance(y: np.ndarray, weights: Any, rows: np.ndarray) -> np.ndarray:
    """(targets,) Zeros if there is none."""
    y, weights = (
        y[rows].reshape(len(rows), -1),
        np.ones(len(rows)) if weights is None else weights[rows],
    )
    shares = weights / (weights.sum() or 1)
    y = y - y[np.argmax(shares)].astype(float)
    return shares @ (y - shares @ y) ** 2
