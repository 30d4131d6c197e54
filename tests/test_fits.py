"""The fits and paths against 150-digit references, with every option."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import FITS, LAMS, PATHS, TALL, WIDE, error, exact, exact_coefs, make_data
from sklearn.linear_model import LogisticRegression, Ridge

import jaxreg


def make_options(name, shape):
    rng = np.random.default_rng(1)
    n, p = shape
    rows = {"weights": rng.random(n) * 3 * (np.arange(n) != 4), "offset": rng.normal(size=n)}
    return {
        "plain": {},
        "rows": rows,
        "origin": rows | {"intercept": False},
        "standardize": rows | {"standardize": True},
        "factor": rows | {"penalty_factor": rng.random(p) * 3 * (np.arange(p) != 1)},
        "tikhonov": rows | {"tikhonov": np.diff(np.eye(p), axis=0), "standardize": True},
    }[name]


@pytest.mark.parametrize("name", ["plain", "rows", "origin", "standardize", "factor", "tikhonov"])
@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("model", FITS)
def test_fits_and_paths_minimise_the_stated_objective(model, shape, name):
    X, y = make_data(model, shape)
    options = make_options(name, shape)
    path = PATHS[model](X, y, LAMS, **options)
    assert_array_equal(path.lams, LAMS)
    assert path.converged.all()
    for index in (0, 2, 4, 9):
        intercept, coef = exact(model, X, y, LAMS[index], **options)
        for fit in (path[index], FITS[model](X, y, LAMS[index], **options)):
            assert error(fit.coef, coef) < (1e-11 if model == "ridge" else 1e-7)
            assert_allclose(fit.intercept, intercept, rtol=1e-6, atol=1e-7)
            eta = fit.linear_predictor(X, options.get("offset"))
            assert_allclose(
                eta, intercept + X @ coef + options.get("offset", 0), rtol=1e-6, atol=1e-6
            )


def test_one_predictor_has_the_textbook_slope():
    X, y = make_data()
    x, n = X[:, 0], len(y)
    slope = (n * x @ y - x.sum() * y.sum()) / (n * x @ x - x.sum() ** 2)
    assert_allclose(jaxreg.ols(x, y).params, [y.mean() - slope * x.mean(), slope], rtol=1e-12)


def test_ols_is_the_pseudoinverse_and_maximises_the_likelihood():
    X, y = make_data()
    coef = jaxreg.ols(X, y, intercept=False).coef
    assert error(coef, np.linalg.pinv(X) @ y) < 1e-13
    sigma2 = np.mean((y - X @ coef) ** 2)
    gradient = jaxreg.analytic.gaussian_log_likelihood_gradient(coef, sigma2, X, y)
    assert_allclose(np.append(*gradient), 0, atol=1e-11)


def test_ridge_shrinks_an_orthonormal_design_by_one_plus_lam():
    X, y = make_data()
    Q = np.linalg.qr(X)[0]
    coef = jaxreg.ridge_path(Q, y, LAMS, intercept=False).coef
    assert error(coef, Q.T @ y / (1 + LAMS[:, None])) < 1e-13
    # Some lecture notes bound the norm by this; it has no factor p.
    assert (np.linalg.norm(coef, axis=1) > np.linalg.norm(Q.T @ y) / (5 * (1 + LAMS))).all()


def test_ridge_shrinks_without_reaching_zero():
    coef = jaxreg.ridge_path(*make_data(), np.logspace(-2, 7, 10)).coef
    assert (np.diff(np.linalg.norm(coef, axis=1)) < 0).all()
    assert (coef != 0).all()


def test_lam_converts_to_scikit_learns_parameters():
    X, y = make_data()
    w = 1 + np.arange(40.0) % 3
    assert error(jaxreg.ridge(X, y, 2.0, weights=w).coef, Ridge(2.0).fit(X, y, w).coef_) < 1e-12
    peer = LogisticRegression(C=1 / (2 * 0.05 * w.sum()), solver="newton-cholesky", tol=1e-12)
    assert (
        error(jaxreg.logistic(X, y > 3, 0.05, weights=w).coef, peer.fit(X, y > 3, w).coef_[0])
        < 1e-7
    )


@pytest.mark.parametrize("solver", ["closed_form", "newton"])
def test_several_targets_equal_separate_fits(solver):
    X, y = make_data()
    Y, lams = np.column_stack([y, 1e6 * y**2, -X[:, 0]]), np.array([0.0, 1.0, 30.0])
    fit = jaxreg.ridge(X, Y, lams, solver=solver)
    assert (fit.coef.shape, fit.params.shape, fit.predict(X).shape) == ((5, 3), (6, 3), (40, 3))
    for j, lam in enumerate(lams):
        assert error(fit.params[:, j], np.append(*exact("ridge", X, Y[:, j], lam))) < 1e-12


def test_a_path_with_several_targets():
    X, y = make_data()
    Y = np.column_stack([y, y**2])
    path = jaxreg.ridge_path(X, Y, LAMS, offset=Y / 2)
    assert error(path.coef[..., 1], exact_coefs("ridge", X, y**2 / 2, LAMS)) < 1e-12
    expected = path.intercept[:, None] + X @ path.coef + Y
    assert_allclose(path.predict(X, offset=Y), expected, rtol=1e-11)


@pytest.mark.parametrize("model", FITS)
def test_weights_equal_repeated_rows_and_zero_deletes(model):
    X, y = make_data(model)
    counts = np.tile([0, 1, 2, 1], 10)
    expected = FITS[model](X.repeat(counts, axis=0), y.repeat(counts), 0.1, standardize=True)
    X[0], y[0], X[4], y[4] = np.nan, np.nan, 1e300, -999.0
    fit = FITS[model](X, y, 0.1, weights=counts, standardize=True)
    assert error(fit.params, expected.params) < 1e-7


def test_proportions_with_trials_equal_their_rows():
    X = make_data()[0][:20].repeat(2, axis=0)
    y = make_data("logistic")[1]
    grouped = jaxreg.logistic(
        X, y.reshape(20, 2).mean(axis=1).repeat(2), weights=np.tile([2, 0], 20)
    )
    assert error(grouped.params, jaxreg.logistic(X, y).params) < 1e-7


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shift", [0.0, 1e7])
def test_data_of_many_blocks(order, shift):
    X, y = make_data(shape=(40_001, 5))
    w = np.arange(len(y)) % 3.0
    A = np.column_stack([np.ones(len(y)), (X + shift) - shift])
    for weights in (np.ones(len(y)), w):
        expected = np.linalg.lstsq(A * np.sqrt(weights)[:, None], y * np.sqrt(weights))[0]
        fit = jaxreg.ols(np.asarray(X + shift, order=order), y, weights=weights)
        assert error(fit.coef, expected[1:]) < 1e-11
