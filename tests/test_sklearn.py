"""The estimators, against scikit-learn's own and against its checks."""

import inspect
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from reference import compilations, make_data
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxreg
from jaxreg import sklearn as ours

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # of scikit-learn's own classes

X, Y = make_data(shape=(120, 5))
TWO = np.where(Y + 2 * np.sin(np.arange(120) ** 2) > 3.3, "up", "down")
THREE = np.digitize(Y + np.sin(np.arange(120) ** 2), [2.3, 3.6]) * 10
MANY = np.column_stack([Y, X[:, 0] + 30 * np.cos(np.arange(120))])
WEIGHTS = 0.5 + np.arange(120) % 4
ALPHAS = np.logspace(-2, 4, 10)
EXACT = {"solver": "newton-cholesky", "tol": 1e-12}


def both(name, y, weights, **parameters):
    return [
        getattr(module, name)(**parameters).fit(X, y, sample_weight=weights)
        for module in (ours, linear_model)
    ]


def assert_same(found, expected, *attributes, tolerance=1e-9):
    for name in ("coef_", "intercept_", *attributes):
        mine, theirs = getattr(found, name), getattr(expected, name)
        if isinstance(theirs, dict):
            assert list(mine) == list(theirs)
            mine, theirs = list(mine.values()), list(theirs.values())
        assert np.shape(mine) == np.shape(theirs), name
        assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("y", [Y, Y[:, None], MANY], ids=["vector", "column", "targets"])
@pytest.mark.parametrize(("weights", "fit_intercept"), [(None, True), (WEIGHTS, False), (3, True)])
def test_least_squares_and_ridge(y, weights, fit_intercept):
    assert_same(*both("LinearRegression", y, weights, fit_intercept=fit_intercept), "rank_")
    alpha = np.array([3.0, 50]) if y is MANY else 7
    assert_same(*both("Ridge", y, weights, alpha=alpha, fit_intercept=fit_intercept))


@pytest.mark.parametrize(("y", "weights"), [(Y, None), (MANY, WEIGHTS)], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"alpha_per_target": True},
        {"scoring": "neg_mean_squared_error"},
        {"store_cv_results": True},
        {"scoring": "neg_mean_absolute_error", "store_cv_results": True, "alpha_per_target": True},
        {"scoring": "r2"},
        {"cv": 4},
        {"cv": KFold(3, shuffle=True, random_state=0), "scoring": "neg_mean_squared_error"},
        {"cv": 4, "scoring": "neg_mean_absolute_error"},
    ],
    ids=str,
)
def test_ridge_cv(y, weights, parameters):
    if y is Y and "scoring" in parameters:  # scikit-learn fails on these together
        parameters = parameters | {"alpha_per_target": False}
    stored = ["cv_results_"] * ("store_cv_results" in parameters)
    pair = both("RidgeCV", y, weights, alphas=ALPHAS, **parameters)
    assert_same(*pair, "alpha_", "best_score_", *stored)


def test_stored_errors_at_a_row_of_leverage_one():
    lonely = np.column_stack([X[:, :4], np.arange(120) == 5])
    model = ours.RidgeCV([1e-14] * 10, store_cv_results=True).fit(lonely, Y)
    others = np.arange(120) != 5
    refit = linear_model.LinearRegression().fit(X[others, :4], Y[others])
    assert model.cv_results_[5, 0] == pytest.approx((Y[5] - refit.predict(X[5:6, :4])[0]) ** 2)


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two", "three"])
@pytest.mark.parametrize(
    ("weights", "parameters"),
    [
        (None, {}),
        (WEIGHTS, {"C": 0.05, "class_weight": "balanced"}),
        (None, {"C": np.inf}),
        (WEIGHTS, {"C": 3, "fit_intercept": False}),
    ],
)
def test_logistic_regression(y, weights, parameters):
    found, expected = both("LogisticRegression", y, weights, **EXACT, **parameters)
    assert_same(found, expected, tolerance=1e-7)
    assert_allclose(found.predict_proba(X), found.fit_.predict_proba(X), atol=1e-12)
    assert_array_equal(found.predict(X), expected.predict(X))


@pytest.mark.parametrize(
    ("y", "weights", "parameters"),
    [
        (TWO, None, {}),
        (TWO, WEIGHTS, {"scoring": "neg_log_loss", "class_weight": {"up": 3}}),
        (TWO, WEIGHTS, {"scoring": "roc_auc", "use_legacy_attributes": False}),
        (TWO == "up", None, {"scoring": "neg_brier_score", "l1_ratios": [0], "refit": False}),
        (TWO, None, {"scoring": "f1", "Cs": np.logspace(1, -3, 10)}),
        (THREE, WEIGHTS, {"scoring": "neg_log_loss", "cv": 3}),
        (THREE, None, {"scoring": "balanced_accuracy", "use_legacy_attributes": False}),
    ],
)
def test_logistic_regression_cv(y, weights, parameters):
    found, expected = both("LogisticRegressionCV", y, weights, **EXACT, **parameters)
    assert_same(found, expected, "C_", "Cs_", "scores_", "coefs_paths_", tolerance=2e-5)
    assert found.n_iter_.shape == expected.n_iter_.shape
    assert_array_equal(found.predict(X), expected.predict(X))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # scikit-learn's
@pytest.mark.parametrize("scoring", ["f1_macro", "neg_brier_score"])
@pytest.mark.parametrize("rare_rows", [[3], [3, 50, 100]])
def test_cv_with_a_class_that_some_folds_lack(scoring, rare_rows):
    y = np.where(np.isin(np.arange(120), rare_rows), "rare", TWO)
    found, expected = both("LogisticRegressionCV", y, None, scoring=scoring, **EXACT)
    assert_same(found, expected, "scores_", "alpha_", tolerance=2e-5)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("y", [TWO, THREE], ids=["two", "three"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV"])
def test_class_of_weight_zero(name, y, fit_intercept):
    grid = {"alphas": np.full(10, 1.0)} if name.endswith("CV") else {}
    weights = WEIGHTS * (y != y[0])
    found, expected = both(name, y, weights, fit_intercept=fit_intercept, **grid, **EXACT)
    assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV"])
def test_reaching_max_iter_is_a_convergence_warning(name):
    with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
        getattr(ours, name)(max_iter=1).fit(X, TWO)
    assert all(issubclass(record.category, jaxreg.FitWarning) for record in caught)
    assert caught[0].filename == __file__


def test_fit_leaves_the_warning_state_of_other_threads_unchanged():
    filters, is_unchanged = warnings.filters, []

    def score(*_):
        is_unchanged.append(warnings.filters is filters)
        return 0.0

    ours.LogisticRegressionCV(alphas=[1.0], cv=2, scoring=score).fit(X, TWO)
    assert is_unchanged == [True, True]


@pytest.mark.parametrize(
    ("name", "parameters", "weights", "expected"),
    [
        ("RidgeCV", {"alphas": [-1.0, 1.0]}, None, "alphas"),
        ("RidgeCV", {"alphas": []}, None, "alphas"),
        ("Ridge", {"alpha": np.array([np.nan])}, None, "alpha"),
        ("Ridge", {}, -WEIGHTS, "sample_weight"),
        ("LogisticRegression", {}, np.nan * WEIGHTS, "sample_weight"),
        ("LogisticRegressionCV", {"alphas": [np.inf]}, None, "alphas"),
        ("LogisticRegressionCV", {"Cs": [0.0]}, None, "Cs"),
    ],
)
def test_errors_name_the_parameter_of_the_estimator(name, parameters, weights, expected):
    with pytest.raises(ValueError, match=f"^{expected} ") as caught:
        getattr(ours, name)(**parameters).fit(X, TWO == "up", sample_weight=weights)
    assert caught.value.parameter == expected


@pytest.mark.parametrize("name", ["RidgeCV", "LogisticRegressionCV"])
def test_vector_of_fold_ids_is_rejected(name):
    with pytest.raises(ValueError, match=r"fold ids.*PredefinedSplit"):
        getattr(ours, name)(cv=np.arange(len(X)) % 3).fit(X, TWO == "up")


def test_balanced_class_weight_allows_a_class_without_weight():
    y = np.arange(len(X)) % 3
    weights = WEIGHTS * (y > 0)
    by_class = {label: weights.sum() / (3 * weights[y == label].sum()) for label in (1, 2)}
    found, expected = (
        ours.LogisticRegression(class_weight=class_weight).fit(X, y, weights).predict_proba(X)
        for class_weight in ("balanced", by_class)
    )
    assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV"])
def test_fit_needs_no_deprecated_parameter(name, monkeypatch):
    estimator_type = getattr(ours, name)
    expected, model = estimator_type().fit(X, TWO), estimator_type()
    removed = {"C", "Cs", "use_legacy_attributes", "dual", "intercept_scaling"}
    remaining = [key for key in model.get_params() if key not in removed]
    monkeypatch.setattr(estimator_type, "_get_param_names", classmethod(lambda _: remaining))
    monkeypatch.setattr(estimator_type, "_supported", (*estimator_type._supported, *removed))
    for key in removed & set(inspect.signature(estimator_type).parameters):
        delattr(model, key)
    assert_allclose(model.fit(X, TWO).coef_, expected.coef_)


@pytest.mark.parametrize("class_weight", ["balanced", {"down": 3, "up": 20}])
@pytest.mark.parametrize("name", ["LogisticRegression", "LogisticRegressionCV"])
def test_class_weights_give_sandwich_errors(name, class_weight):
    penalty = {"alphas": np.zeros(10)} if name.endswith("CV") else {"alpha": 0}
    model = getattr(ours, name)(class_weight=class_weight, **penalty).fit(X, TWO)
    y, design, mean = TWO == "up", np.c_[np.ones(120), X], model.predict_proba(X)[:, 1]
    balanced = np.where(y, 1 / y.mean(), 1 / (1 - y.mean()))
    weights = balanced if class_weight == "balanced" else np.where(y, 20, 3)
    bread = np.linalg.inv((design.T * weights * mean * (1 - mean)) @ design)
    influence = (weights * (y - mean))[:, None] * design @ bread
    assert_allclose(model.fit_.stderr, np.linalg.norm(influence, axis=0), rtol=1e-6)


def test_groups_reach_the_splitter():
    with sklearn.config_context(enable_metadata_routing=True):
        found, expected = (
            module.RidgeCV(ALPHAS, cv=GroupKFold(3)).fit(X, Y, groups=np.arange(120) // 11)
            for module in (ours, linear_model)
        )
    assert_same(found, expected, "best_score_")


def test_a_warm_start_begins_at_the_last_fit():
    model = ours.LogisticRegression(warm_start=True).fit(X, TWO)
    steps, coef = model.n_iter_[0], model.coef_
    assert model.fit(X, TWO).n_iter_[0] < steps
    assert_allclose(model.coef_, coef)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LinearRegression", {"positive": True}),
        ("Ridge", {"positive": True}),
        ("RidgeCV", {"store_cv_results": True, "cv": 3}),
        ("LogisticRegression", {"l1_ratio": 0.5}),
        ("LogisticRegression", {"solver": "liblinear"}),
        ("LogisticRegression", {"dual": True}),
        ("LogisticRegressionCV", {"l1_ratios": [0, 0.5]}),
    ],
)
def test_what_is_not_supported_is_an_error(name, parameters):
    kind, option = getattr(ours, name), next(iter(parameters))
    with pytest.raises(ValueError, match=f"does not support {option}="):
        kind(**parameters).fit(X, THREE)


def test_the_full_fit_has_names_and_inference():
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = pickle.loads(pickle.dumps(ours.LinearRegression().fit(frame, Y)))
    assert model.fit_.terms == ("Intercept", *"abcde")
    assert_allclose(model.fit_.stderr, jaxreg.ols(X, Y).stderr)


def test_a_pipeline_in_a_search_with_workers():
    found, expected = (
        GridSearchCV(
            make_pipeline(StandardScaler(), module.Ridge()), {"ridge__alpha": ALPHAS}, n_jobs=jobs
        ).fit(X, Y)
        for module, jobs in ((ours, 2), (linear_model, 1))
    )
    assert_allclose(found.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


@pytest.mark.parametrize("name", ours.__all__)
def test_folds_of_other_sizes_compile_nothing(name):
    model, y = getattr(ours, name)(), TWO if "Logistic" in name else Y
    model.fit(X, y)
    with compilations() as seen:
        groups = np.arange(120) ** 0.5 // 3
        assert np.isfinite(cross_val_score(model, X, y, groups=groups, cv=GroupKFold(4))).all()
    assert not seen


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")  # the checks' data is often rank deficient
@parametrize_with_checks([getattr(ours, name)() for name in ours.__all__])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
