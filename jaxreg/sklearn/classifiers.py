"""LogisticRegression and LogisticRegressionCV. Each takes `C`, or `alpha` = 1 / `C`."""

from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.metrics import check_scoring
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from jaxreg.estimate import fit_once
from jaxreg.families import MULTINOMIAL
from jaxreg.inputs import Request, as_sampling, for_lams, pose
from jaxreg.options import Options
from jaxreg.precision import follows_input
from jaxreg.report import refuse_invalid
from jaxreg.results import Fit, Path
from jaxreg.selection.folds import Fold
from jaxreg.selection.kfold import held_out_eta, held_out_rows, mean_loss, refuse_folds
from jaxreg.selection.study import Recipe, Study
from jaxreg.selection.verdict import report_refits
from jaxreg.sklearn.base import Estimator, read_candidates
from jaxreg.sklearn.folds import first_best, fit_fold, score_coefficients, score_path, split
from jaxreg.sklearn.logistic_fit import (
    choose_inference,
    convert_alpha,
    find_absent_classes,
    fit_logistic,
    stack_params,
)
from jaxreg.sklearn.reporting import translate_messages
from jaxreg.solvers.model import DEFAULT_MAX_ITER
from jaxreg.status import FitError, Status
from jaxreg.threads import blas_threads_for

_SHARED = (
    *("fit_intercept", "class_weight", "solver", "tol", "max_iter"),
    *("random_state", "verbose", "n_jobs"),
)
_USUAL_MAX_ITER = 100
# The scorers that are a constant less one of jaxreg's losses, which takes all of a path at once.
_LOSSES = {"accuracy": (1, "error_rate"), "neg_log_loss": (0, "log_loss")}
_BINARY_LOSSES = _LOSSES | {"roc_auc": (1, "auc"), "neg_brier_score": (0, "brier")}


def _is_set(value: Any) -> bool:
    return not isinstance(value, str)  # "deprecated" or "warn"


class _Classifier(Estimator):
    fit_intercept: bool

    def _read(self: Any, X: Any, y: Any, sample_weight: Any, **checks: Any) -> Any:
        """The weights are times those of the classes."""
        X, y, given = super()._read(X, y, sample_weight, **checks)
        if self.solver == "liblinear" and self.fit_intercept:
            self._refuse("solver", "that penalizes the intercept; leave solver out")
        check_classification_targets(y)
        self.classes_, weights = np.unique(y), given
        if len(self.classes_) < 2:
            raise ValueError(f"y has one class, {y[0]}; a classifier needs at least two.")
        if self.class_weight is not None:
            with np.errstate(divide="ignore"):
                by_class = compute_class_weight(
                    self.class_weight, classes=self.classes_, y=y, sample_weight=given
                )
            if self.class_weight == "balanced":  # infinite for a class whose rows have weight 0
                by_class[np.isinf(by_class)] = 0
            weights = by_class[np.searchsorted(self.classes_, y)] * (1 if given is None else given)
        return X, y, weights

    def _options(self: Any, weights: Any) -> Options:
        # Most of jaxreg's steps are cheaper than those that the usual limit was chosen for.
        steps = self.max_iter
        steps = steps if steps < _USUAL_MAX_ITER else max(steps, DEFAULT_MAX_ITER["auto"])
        return Options(weights=weights, intercept=self.fit_intercept, max_iter=steps)

    def _set_coefficients(self, coef: np.ndarray, intercept: Any) -> None:
        params = _by_class(np.concatenate([coef, np.asarray(intercept)[None]]))
        self.coef_, self.intercept_ = params[:, :-1], params[:, -1]

    def _get_deprecated(self, name: str) -> Any:
        """Return the parameter, or None if it is unset or scikit-learn has removed it."""
        value = getattr(self, name, None)
        return value if _is_set(value) else None

    def _fit_alpha(
        self: Any, X: Any, y: Any, alpha: float, options: Options
    ) -> tuple[np.ndarray, Fit | None]:
        return fit_logistic(X, y, self.classes_, alpha, options, self.class_weight is not None)

    def _keep(self: Any, params: np.ndarray, fit: Fit | None) -> None:
        self.solver_ = "newton"
        self._set_coefficients(params[:-1], params[-1])
        if fit is None:
            vars(self).pop("fit_", None)
            return
        self.fit_ = fit
        if self.verbose:
            print(f"jaxreg took {fit.n_iter} steps. {Status(fit.status).message}")


def _by_class(params: np.ndarray) -> np.ndarray:
    """From (terms,) to (1, terms), or from (terms, k) to (k, terms) with no reference class."""
    return params[None].copy() if params.ndim == 1 else (params - params.mean(1, keepdims=True)).T


class LogisticRegression(_Classifier, linear_model.LogisticRegression):
    """`sklearn.linear_model.LogisticRegression`, by `jaxreg.logistic`. `fit_` is its result."""

    _supported = (*_SHARED, "C", "alpha", "warm_start")

    @translate_messages
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._read(X, y, sample_weight)
        C = self._get_deprecated("C")
        if C is not None and self.alpha != 1:
            raise ValueError("Set either alpha or C, not both.")
        options = self._options(weights)
        if self.warm_start and hasattr(self, "fit_"):
            init = np.concatenate([self.fit_.intercept[None], self.fit_.coef])
            if np.array_equal(np.asarray(self.fit_.classes), self.classes_):
                options["init"] = init
        params, fit = self._fit_alpha(X, y, self.alpha if C is None else 1 / C, options)
        self._keep(params, fit)
        self.n_iter_ = np.array([0 if fit is None else fit.n_iter])
        return self


class LogisticRegressionCV(_Classifier, linear_model.LogisticRegressionCV):
    """`sklearn.linear_model.LogisticRegressionCV`: C is the same in every fold, and λ is not.

    `fit_` is the chosen fit; with `refit=False` there is none.
    """

    _supported = (*_SHARED, "Cs", "alphas", "cv", "scoring", "refit", "use_legacy_attributes")
    # Where scikit-learn has deprecated these, they are properties that cannot be set.
    C_ = property(lambda self: self._C_)
    Cs_ = property(lambda self: self._Cs_)

    @translate_messages
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        X, y, weights = self._read(X, y, sample_weight, ensure_min_samples=2)
        self._set_grid()
        arguments, is_weighted = self._route(weights, params)
        found = self._cross_validate(X, y, weights, arguments, weights if is_weighted else None)
        scores, paths, n_iter, refit = found
        best = first_best(scores.sum(0)[:, None] if self.refit else scores.T)
        if self.refit:
            self._keep(*refit)
        else:
            self.__dict__.pop("fit_", None)
            mean = paths[np.arange(len(best)), best].mean(0)
            self.coef_ = mean[:, : self.n_features_in_]
            self.intercept_ = mean[:, -1] if self.fit_intercept else np.zeros(len(mean))
        with np.errstate(divide="ignore"):
            has_Cs = self._get_deprecated("Cs") is not None
            C = self._Cs_[best].mean() if has_Cs else 1 / self.alphas_[best].mean()
        self._lay_out(C, 1 / C if has_Cs else self.alphas_[best].mean(), scores, paths, n_iter)
        return self

    def _set_grid(self) -> None:
        Cs = self._get_deprecated("Cs")
        if Cs is not None and not np.array_equal(self.alphas, 10):
            raise ValueError("Set either alphas or Cs, not both.")
        name, given = ("alphas", self.alphas) if Cs is None else ("Cs", Cs)
        if isinstance(given, Integral):
            given = np.logspace(-4, 4, int(given)) ** (-1 if Cs is None else 1)
        grid = read_candidates(name, np.asarray(given))
        self._Cs_: np.ndarray
        self.alphas_: np.ndarray
        with np.errstate(divide="ignore"):
            self._Cs_, self.alphas_ = (1 / grid, grid) if Cs is None else (grid, 1 / grid)

    @follows_input
    def _cross_validate(
        self, X: Any, y: Any, weights: Any, arguments: Any, test_weights: Any
    ) -> tuple[Any, ...]:
        """The scores (folds, L), params (folds, L, classes, terms), steps, and the refit."""
        lams, options = convert_alpha(self.alphas_, weights, len(y)), self._options(weights)
        request = pose(MULTINOMIAL, X, y, options, self.classes_)
        request = for_lams(request, lams)
        recipe = Recipe("folds", "log_loss", False, request.settings)
        has_all_classes = not find_absent_classes(y, self.classes_, weights).any()
        with blas_threads_for(request.problem.X):
            study = Study.of(request.problem, request.tol, lams, recipe).with_totals()
            reduced = study.reduce(lams)
            if has_all_classes:
                refuse_invalid(request, lams, reduced.status)
            folds = split(self, request, X, y, arguments)
            fold_weights = [(study.problem.weights * fold.train)[: len(y)] for fold in folds]
            each = [convert_alpha(self.alphas_, own, len(y)) for own in fold_weights]

            def run(index: int) -> tuple[Any, ...]:
                path, scores = self._score(
                    request, study, folds[index], each[index], X, y, test_weights
                )
                return scores, self._path_params(path), path.n_iter, path.status

            results = {
                index: self._score_incomplete_fold(X, y, fold, own, test_weights)
                for index, (fold, own) in enumerate(zip(folds, fold_weights, strict=True))
                if find_absent_classes(y, self.classes_, own).any()
            }
            if complete := [index for index in range(len(folds)) if index not in results]:
                study = study.with_guide(reduced, study.solve(reduced, each[0]))
                found = zip(*study.map(run, complete), strict=True)
                results.update(zip(complete, found, strict=True))
            by_fold = (results[index] for index in range(len(folds)))
            scores, paths, n_iter, status = map(np.array, zip(*by_fold, strict=True))
            refuse_folds(study, np.ones(len(folds)), status)
            report_refits(self.alphas_, status.max(0), np.zeros(len(lams)))
            scores = np.where(status > Status.MAX_ITER, np.nan, scores)
            if not self.refit:
                return scores, paths, n_iter, None
            best = first_best(scores.sum(0))
            if not has_all_classes:
                return scores, paths, n_iter, self._fit_alpha(X, y, self.alphas_[best], options)
            lam = np.asarray(lams[best])
            inference = choose_inference(request.problem, self.class_weight is not None)
            fit = fit_once(request, lam, as_sampling(inference, request.problem, lam), reduced)
        return scores, paths, n_iter, (stack_params(fit), fit)

    def _get_scoring(self) -> Any:
        return "accuracy" if self.scoring in (None, "warn") else self.scoring

    def _score_incomplete_fold(
        self, X: Any, y: Any, fold: Fold, weights: np.ndarray, test_weights: Any
    ) -> tuple[np.ndarray, ...]:
        """Return the scores, params, steps and statuses of a fold that trains without a class."""
        class_axis = (len(self.classes_),) if len(self.classes_) > 2 else ()
        params = np.full((len(self.alphas_), self.n_features_in_ + 1, *class_axis), np.nan)
        n_iter, status = np.zeros((2, len(self.alphas_)), np.int32)
        options = self._options(weights)
        for index, alpha in enumerate(self.alphas_):
            try:
                params[index], fit = fit_logistic(X, y, self.classes_, alpha, options, False)
                n_iter[index] = 0 if fit is None else fit.n_iter
            except FitError as error:
                if error.status >= Status.INVALID_LAM:
                    raise
                status[index] = error.status
        scorer = check_scoring(self, self._get_scoring())
        candidates = zip(params[:, :-1], params[:, -1], strict=True)
        scores = list(score_coefficients(self, scorer, candidates, fold, X, y, test_weights))
        paths = [_by_class(one if self.fit_intercept else one[:-1]) for one in params]
        return np.array(scores), np.array(paths), n_iter, status

    def _score(
        self, request: Request, study: Study, fold: Fold, lams: Any, X: Any, y: Any, weights: Any
    ) -> tuple[Path, np.ndarray]:
        path, solution, reduced = fit_fold(request, study, fold, lams)
        scoring = self._get_scoring()
        known = _LOSSES if len(self.classes_) > 2 else _BINARY_LOSSES
        rows = fold.test[fold.is_real]
        has_ranking = scoring != "roc_auc" or (y[rows] != y[rows[0]]).any()
        if not (isinstance(scoring, str) and scoring in known and has_ranking):
            scorer = check_scoring(self, scoring)
            return path, np.array(list(score_path(self, scorer, path, fold, X, y, weights)))
        scored = np.zeros_like(study.problem.weights)
        scored[: len(y)] = 1 if weights is None else weights
        test = held_out_rows(replace(study.problem, weights=scored), fold)
        (best, loss), eta = known[scoring], held_out_eta(solution, reduced, test)
        return path, best - np.asarray(mean_loss(replace(test, X=None), eta, loss))[:, 0]

    def _path_params(self, path: Path) -> np.ndarray:
        """(L, classes, terms) With the intercept last."""
        coef, intercept = np.asarray(path.coef), np.asarray(path.intercept)
        params = np.concatenate([coef, intercept[:, None]], axis=1) if self.fit_intercept else coef
        return np.array([_by_class(one) for one in params])

    def _lay_out(self, C: float, alpha: float, scores: Any, paths: Any, n_iter: Any) -> None:
        """The attributes, in the shapes that the installed scikit-learn gives them."""
        self._C_: Any
        self.alpha_: Any
        self.l1_ratio_: Any
        has_ratios = _is_set(self.l1_ratios) and self.l1_ratios is not None
        self.l1_ratios_ = np.array([0.0 if has_ratios else None])
        if not self._get_deprecated("use_legacy_attributes"):
            self._C_, self.alpha_, self.l1_ratio_ = float(C), float(alpha), 0.0
            self.scores_, self.coefs_paths_, self.n_iter_ = (
                a[:, None] for a in (scores, paths, n_iter)
            )
            return
        labels = self.classes_[len(self.classes_) == 2 :]
        ratio = self.l1_ratios_[0]
        self._C_, self.alpha_, self.l1_ratio_ = (np.full(len(labels), v) for v in (C, alpha, ratio))
        if has_ratios:
            scores, paths, n_iter = (a[:, :, None] for a in (scores, paths, n_iter))
        self.scores_, self.n_iter_ = dict.fromkeys(labels, scores), n_iter[None]
        self.coefs_paths_ = dict(zip(labels, np.moveaxis(paths, -2, 0), strict=True))
