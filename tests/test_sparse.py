"""Sparse X, on each of its routes, against the dense fit or an exact Newton step."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from reference import FITS, PATHS, error
from scipy import sparse
from scipy.special import expit, softmax
from sklearn import linear_model

import jaxreg
from jaxreg import sklearn as estimators

TALL, WIDE, LARGE = (7000, 40), (60, 5000), (1600, 1510)
LAMS = {"ridge": np.logspace(3, -1, 8), "logistic": np.logspace(0, -5, 8)}


class NeverDense(sparse.csr_array):
    def toarray(self, *args, **kwargs):
        raise AssertionError("X was made dense")


def make_sparse(model, shape, seed=0):
    """Counts of common and rare words, a timestamp, an empty column, and a row that repeats."""
    rng, (n, p) = np.random.default_rng(seed), shape
    entries = n * min(p // 12, 12)
    columns = (p ** rng.random(entries)).astype(int)
    X = sparse.coo_array(
        (np.ones(entries), (rng.integers(n, size=entries), columns)), shape
    ).tolil()
    X[[1]] = X[[0]]
    eta = X @ rng.normal(size=p) / 3
    X[:, 3] = 1e8 + np.r_[0, 0, rng.normal(size=n - 2)]
    if model == "multinomial":
        y = (eta[:, None] * [-1, 0, 1] + rng.gumbel(size=(n, 3))).argmax(1)
    else:
        y = (
            eta + rng.normal(size=n)
            if model == "ridge"
            else rng.random(n) < expit(eta - eta.mean())
        )
    return NeverDense(X), 1.0 * y


def dense(X):
    return sparse.csr_array(X).toarray()


def newton_error(model, X, y, fit, weights=1.0, factor=1.0, offset=0.0):
    """The size of an exact Newton step from the fit, relative to its coefficients."""
    A = dense(X)
    A = np.column_stack([np.ones(len(A)), A - A.mean(0)])
    w, eta = np.broadcast_to(weights, len(y)), np.asarray(fit.linear_predictor(X, offset + 0 * y))
    w, mean = (2 * w, eta) if model == "ridge" else (w / w.sum(), expit(eta))
    stiffness = np.r_[0, 2 * float(fit.lam) * factor * np.ones(X.shape[1])]
    bend = w if model == "ridge" else w * mean * (1 - mean)
    gradient = A.T @ (w * (mean - y)) + stiffness * np.r_[0, fit.coef]
    step = np.linalg.solve((A.T * bend) @ A + np.diag(stiffness), gradient)
    return np.linalg.norm(step) / np.linalg.norm(fit.coef)


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("model", ["ridge", "logistic"])
def test_a_factored_choice_is_the_dense_one(model, shape):
    X, y = make_sparse(model, shape)
    choose = getattr(jaxreg, f"{model}_cv")
    found, expected = (choose(data, y) for data in (X, dense(X)))
    assert found.method == expected.method
    assert error(found.lams, expected.lams) < 1e-6
    np.testing.assert_allclose(found.scores, expected.scores, 1e-5)
    assert error(found.path.coef, expected.path.coef) < 1e-6
    np.testing.assert_allclose(found.fit.stderr, expected.fit.stderr, 1e-4, 1e-12)
    np.testing.assert_allclose(found.path.predict(X), found.path.predict(dense(X)), 0, 1e-9)


@pytest.mark.parametrize("model", ["ridge", "logistic"])
def test_dependent_columns_get_the_least_norm_and_robust_errors(model):
    X, y = make_sparse(model, TALL)
    X = sparse.hstack([X[:, :-1], X[:, [1]]], format="csc")
    with pytest.warns(jaxreg.FitWarning, match="0, 1, 39"):
        found, expected = (FITS[model](data, y, 0.0, cov_type="hc3") for data in (X, dense(X)))
    assert error(found.coef, expected.coef) < 1e-9
    np.testing.assert_allclose(found.stderr, expected.stderr, 1e-7)
    np.testing.assert_allclose(found.loglik, expected.loglik, 1e-10)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(7000, 3), (100_000, 3), (100_000, 10)])
def test_dependent_indicator_columns_are_found_among_many_rows(shape, convert):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = 1.0 * (rng.random(shape) < rng.random(shape[1]) / 2)
        X[:, -1] = X[:, 0] + seed % 2 * X[:, 1]
        y = rng.normal(size=len(X))
        with pytest.warns(jaxreg.FitWarning, match="rank deficient"):
            fit = jaxreg.ols(convert(X), y)
        assert error(fit.coef, np.linalg.lstsq(X - X.mean(0), y, rcond=1e-9)[0]) < 1e-8


@pytest.mark.parametrize("model", ["ridge", "logistic"])
def test_a_path_by_products_is_accurate(model):
    X, y = make_sparse(model, LARGE)
    path = PATHS[model](X, y, LAMS[model])
    assert max(newton_error(model, X, y, path[i]) for i in (0, 4, 7)) < 1e-6
    eta = path.linear_predictor(X)
    deviance = (eta - y) ** 2 if model == "ridge" else 2 * np.logaddexp(0, (1 - 2 * y) * eta)
    np.testing.assert_allclose(path.residual_norm**2, deviance.sum(1), 1e-5)


def test_products_take_weights_offsets_and_free_columns():
    (X, y), rng = make_sparse("logistic", LARGE), np.random.default_rng(1)
    weights, offset = rng.integers(4, size=len(y)) * 1.0, rng.normal(size=len(y))
    factor = np.r_[1, 0, 0, 0, rng.uniform(0.1, 10, LARGE[1] - 4)]
    spoilt = sparse.diags_array(np.where(weights > 0, 1, np.nan)) @ X
    fit = jaxreg.logistic(spoilt, y, 1e-4, weights=weights, offset=offset, penalty_factor=factor)
    assert newton_error("logistic", X, y, fit, weights, factor, offset) < 1e-6


def test_standardising_sees_a_column_that_weights_make_constant():
    X, y = make_sparse("ridge", LARGE)
    weights = 1.0 * (np.arange(len(y)) < 700)
    X = sparse.hstack([0.1 * weights[:, None], X[:, 1:]], format="csr")
    pairs, options = [(np.arange(700), np.arange(700, len(y)))], {"standardize": True}
    found = jaxreg.ridge_cv(X, y, [1e3], pairs, **options).scores
    fit = jaxreg.ridge(dense(X)[:700], y[:700], 1e3, **options)
    np.testing.assert_allclose(found, np.mean((fit.predict(X[700:]) - y[700:]) ** 2), 1e-5)


def test_a_lam_too_small_for_the_bound_is_finished_exactly():
    rng = np.random.default_rng(0)
    X = sparse.vstack([sparse.eye_array(1510), sparse.random_array((90, 1510), rng=rng)]).tocsr()
    y = rng.normal(size=(1600, 2))
    fit = jaxreg.ridge(X, y, 1e-12)
    expected = np.linalg.lstsq(np.column_stack([np.ones(1600), dense(X)]), y)[0]
    assert error(fit.params.T, expected.T) < 1e-6


def test_dependent_free_columns_are_left_to_the_factor():
    X, y = make_sparse("ridge", WIDE)
    levels = np.arange(len(y))[:, None] % 3 == np.arange(3)
    X, factor = sparse.hstack([levels, X[:, 3:]]), np.arange(WIDE[1]) >= 3
    with pytest.warns(jaxreg.FitWarning, match="0, 1, 2"):
        fit = jaxreg.ridge(X, y, 1.0, penalty_factor=factor)
    assert abs(fit.coef[:3].sum()) < 1e-9
    residuals = y - fit.predict(X)
    assert error(residuals @ (dense(X) - dense(X).mean(0)), factor * fit.coef) < 1e-6


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_products_take_y_beyond_the_range_of_float32(unit):
    X, y = make_sparse("ridge", LARGE)
    assert error(jaxreg.ridge(X, unit * y, 1.0).coef / unit, jaxreg.ridge(X, y, 1.0).coef) < 1e-6


def test_many_classes_by_products():
    X, y = make_sparse("multinomial", LARGE)
    fit = jaxreg.logistic(X, y, 1e-4)
    scores = (softmax(fit.linear_predictor(X), 1) - np.eye(3)[y.astype(int)]) / len(y)
    gradient = (dense(X) - dense(X).mean(0)).T @ scores + 2e-4 * fit.coef
    assert np.linalg.norm(gradient) / 2e-4 < 1e-6 * np.linalg.norm(fit.coef)
    assert np.abs(scores.sum(0)).max() < 1e-8


def test_the_default_choice_is_five_folds_when_both_sides_are_large():
    X, y = make_sparse("logistic", LARGE)
    best = jaxreg.logistic_cv(X, y)
    assert best.method == "folds"
    assert not best.is_at_end
    assert best.scores.min() < best.scores[-1] - 0.005
    assert newton_error("logistic", X, y, best.fit) < 1e-6


def test_transformations_of_a_fit_by_products(bound):
    X, y = make_sparse("logistic", LARGE)

    def size(log_lam):
        return (jaxreg.logistic(X, y, jax.numpy.exp(log_lam)).coef ** 2).sum()

    value, slope = jax.jit(jax.value_and_grad(size))(-6.0)
    coef = jaxreg.logistic_path(X, y, np.exp(-6 + np.linspace(-0.01, 0.01, 8))).coef
    curve = np.polyfit(np.linspace(-0.01, 0.01, 8), (coef**2).sum(1), 3)
    np.testing.assert_allclose([slope, value], curve[-2:], max(bound, 1e-4))


def test_memory_follows_the_entries():
    rng, n, p = np.random.default_rng(0), 60_000, 200_000
    X = sparse.random_array((n, p), density=5 / p, rng=rng, format="csr")
    y = X @ rng.normal(size=p)
    tracemalloc.start()
    fit = jaxreg.ridge(X, y, 3.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8
    residuals = y - fit.predict(X)
    assert error(X.T @ residuals, 3 * fit.coef) < 1e-6
    assert len(pickle.dumps(fit)) < 5e6
    for call in (
        lambda: jaxreg.ols(X, y),
        lambda: jaxreg.ridge(X, y, 1.0, inference=True),
        lambda: jaxreg.ridge_cv(X, y, cv="loo"),
    ):
        with pytest.raises(ValueError, match=r"GB.* (Use|Pass) "):
            call()


@pytest.mark.parametrize("shape", [TALL, WIDE, LARGE], ids=["tall", "wide", "large"])
def test_bad_entries_are_named(shape):
    X, y = make_sparse("ridge", shape)
    for value, words in ((np.nan, "NaN in row 7, column 0"), (1e-170, "Column 0 of X has size")):
        bad = sparse.coo_array(([value], ([7], [0])), shape)
        with pytest.raises(ValueError, match=words):
            jaxreg.ridge(X + bad, y, 1.0)


def test_a_separating_column_is_named():
    X, y = make_sparse("logistic", TALL)
    X = sparse.hstack([(y * (np.arange(len(y)) < 20))[:, None], X[:, 1:]])
    with pytest.raises(jaxreg.SeparationError, match=r"X: 0\."):
        jaxreg.logistic(X, y)


@pytest.mark.parametrize("form", ["coo", "csc", "lil", "dok", "dia", "bsr"])
def test_any_format_and_type_is_read_and_left_alone(form):
    X = sparse.coo_matrix(([1, 1, 2, 3, 0], ([0, 0, 1, 3, 2], [0, 0, 1, 1, 0])), (4, 2), np.int8)
    X, y = X.asformat(form), [1.0, 2, 4, 8]
    stored = X.nnz
    assert error(jaxreg.ridge(X, y, 1.0).params, jaxreg.ridge(X.toarray(), y, 1.0).params) < 1e-14
    assert X.nnz == stored


def test_the_estimators_match_those_of_scikit_learn():
    X, y = make_sparse("logistic", LARGE)
    X = sparse.csr_array(X.multiply(np.arange(LARGE[1]) != 3))
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    options = {"Cs": np.logspace(-3, 1, 8), "cv": 3, "scoring": "neg_log_loss"}
    options |= {"use_legacy_attributes": False, "l1_ratios": [0]}
    ours = estimators.LogisticRegressionCV(**options).fit(X, y, weights)
    theirs = linear_model.LogisticRegressionCV(**options, solver="newton-cg", tol=1e-11)
    theirs.fit(X, y, weights)
    np.testing.assert_allclose(ours.scores_, theirs.scores_, 1e-5)
    assert error(ours.predict_proba(X).T, theirs.predict_proba(X).T) < 1e-6

    ridge = estimators.RidgeCV(LAMS["ridge"]).fit(X, y)
    expected = linear_model.Ridge(ridge.alpha_, solver="sparse_cg", tol=1e-12).fit(X, y)
    assert error(ridge.coef_, expected.coef_) < 1e-6
    assert -y.var() < ridge.best_score_ < 0
