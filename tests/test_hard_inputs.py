"""Collinear, badly scaled and nearly separated data."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, LAMS, PATHS, TALL, WIDE, error, exact, exact_coefs, make_data

import jaxreg
from jaxreg import FitWarning, Status

EXTREME_LAMS = np.array([1e-30, 1e-18, 1e-12, 1e-7, 1e-3, 1.0, 1e5, 1e12, 1e20, 1e60])
PENALTIES = {
    "plain": {},
    "standardize": {"standardize": True},
    "factor": {"penalty_factor": np.array([1.0, 0.0, 4.0, 0.0, 1e-3])},
    "tikhonov": {"tikhonov": np.diff(np.eye(5), n=2, axis=0)},
}


def collinear(model, units=1.0):
    X, y = make_data(model)
    X = np.round(8 * X)
    X[:, 3] = 2 * X[:, 1] + 64
    return X * units, y


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("model", FITS)
def test_collinear_columns_give_the_least_norm_in_the_callers_units(model, penalty):
    X, y = collinear(model)
    with pytest.warns(FitWarning, match="dependent columns.*: 1, 3\\."):
        fit = FITS[model](X, y, 0.0, **PENALTIES[penalty])
    assert fit.status == Status.RANK_DEFICIENT
    assert fit.converged
    assert error(fit.params, np.append(*exact(model, X, y, 0.0))) < 1e-7


@pytest.mark.parametrize("penalty", ["plain", "standardize", "tikhonov"])
@pytest.mark.parametrize("model", FITS)
def test_collinear_columns_at_every_lam(model, penalty):
    X, y = collinear(model)
    path = PATHS[model](X, y, EXTREME_LAMS, **PENALTIES[penalty])
    assert error(path.coef, exact_coefs(model, X, y, EXTREME_LAMS, **PENALTIES[penalty])) < 1e-7


def test_a_null_vector_shared_with_the_penalty():
    X, y = collinear("ridge")
    for options in (
        PENALTIES["factor"],
        {"tikhonov": np.array([[1.0, 1, 0, 2, 0], [0, 0, 1, 0, 1], [1, 0, 0, 0, 3]])},
    ):
        with pytest.warns(FitWarning, match=": 1, 3\\."):
            fit = jaxreg.ridge(X, y, 5.0, **options)
        assert error(fit.params, np.append(*exact("ridge", X, y, 5.0, **options))) < 1e-10


@pytest.mark.parametrize(("shape", "seed"), [(TALL, 0), (TALL, 2), (WIDE, 0)])
@pytest.mark.parametrize("duplicate", [False, True])
def test_ridge_with_wildly_different_units(shape, duplicate, seed):
    X, y = make_data(shape=shape, seed=seed)
    X[:, :3] *= [1e-8, 1e16, 1e5]
    if duplicate:
        X[:, 4] = 2 * X[:, 1]
    path = jaxreg.ridge_path(X, y, EXTREME_LAMS)
    expected = exact_coefs("ridge", X, y, EXTREME_LAMS)
    assert error(path.coef, expected) < 1e-9
    assert error(path.coef * X.std(axis=0), expected * X.std(axis=0)) < 1e-9


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("model", FITS)
def test_huge_offsets_and_units_with_each_penalty(model, penalty):
    X, y = make_data(model)
    X = X * [1e-6, 1e7, 1, 1, 1e3] + [0, 1.7e12, 1e9, 0, 0]
    path = PATHS[model](X, y, LAMS, **PENALTIES[penalty])
    assert error(path.coef, exact_coefs(model, X, y, LAMS, **PENALTIES[penalty])) < 1e-6


def test_wide_least_squares_interpolates_with_least_norm():
    X, y = make_data(shape=WIDE)
    with pytest.warns(FitWarning, match="more columns than rows"):
        fit = jaxreg.ols(X, y)
    assert error(fit.coef, np.linalg.pinv(X - X.mean(axis=0), rtol=1e-10) @ y) < 1e-11
    assert error(jaxreg.ridge(X, y, 1e-13).coef, fit.coef) < 1e-11


def test_wide_data_with_repeated_rows():
    X, y = make_data(shape=WIDE)
    X[3] = X[7]
    assert (
        error(jaxreg.ridge_path(X, y, EXTREME_LAMS).coef, exact_coefs("ridge", X, y, EXTREME_LAMS))
        < 1e-10
    )


@pytest.mark.parametrize("standardize", [False, True])
def test_a_constant_column_gets_zero_and_a_constant_response_no_slopes(standardize):
    X, y = make_data()
    X[:, 2] = 0.1
    assert jaxreg.ridge(X, y, 1e-3, standardize=standardize).coef[2] == 0
    with pytest.warns(FitWarning, match=": 2\\."):
        assert jaxreg.ols(X, y, standardize=standardize).coef[2] == 0
    assert_allclose(jaxreg.ridge(X, np.full(40, 0.3), 1.0).params, [0.3, 0, 0, 0, 0, 0], atol=1e-16)


@pytest.mark.parametrize("model", FITS)
def test_extreme_weights(model):
    X, y = make_data(model)
    weights = 10.0 ** np.linspace(-6, 6, 40)
    weights = weights[::-1] if model == "ridge" else np.where(y > 0, 1e-9, 1.0)
    assert (
        error(FITS[model](X, y, 0.0, weights=weights).coef, exact(model, X, y, 0.0, weights)[1])
        < 1e-7
    )


def test_separated_classes_with_a_tiny_penalty():
    X, _ = make_data()
    y = X[:, 0] + X[:, 1] > np.median(X[:, 0] + X[:, 1])
    lams = EXTREME_LAMS.clip(min=1e-25)
    assert error(jaxreg.logistic_path(X, y, lams).coef, exact_coefs("logistic", X, y, lams)) < 1e-6


def test_a_rare_category_that_saturates_is_still_solved():
    X, y = make_data("logistic")
    X[:, 4] = np.arange(40) == 1
    lams = np.logspace(0, -9, 10)
    assert error(jaxreg.logistic_path(X, y, lams).coef, exact_coefs("logistic", X, y, lams)) < 1e-6


@pytest.mark.parametrize("overlap", [1e-2, 1e-5, 1e-8])
def test_nearly_separated_data_is_not_refused(overlap):
    x = np.r_[np.linspace(-400, -1, 19), overlap, -overlap, np.linspace(1, 400, 19)]
    y = np.arange(40) >= 20
    assert error(jaxreg.logistic(x, y).coef, exact("logistic", x[:, None], y, 0.0)[1]) < 1e-6


def test_a_zero_coefficient_converges():
    fit = jaxreg.logistic(np.tile([-1.1, -1.1, 1.1, 1.1], 10), np.tile([0, 1], 20))
    assert fit.status == Status.OK
    assert_allclose(fit.params, 0, atol=1e-14)


@pytest.mark.parametrize("shape", [(18, 36), (40, 24)])
@pytest.mark.parametrize("model", FITS)
def test_a_spectrum_that_fades_into_the_rounding(model, shape, bound):
    """Smooth curves have no gap at their numerical rank, so no term of a dependence is sure."""
    rng = np.random.default_rng(0)
    points = rng.random(shape[0])
    X = np.exp(-(((points[:, None] - np.linspace(0, 1, shape[1])) / 0.3) ** 2))
    X = X if bound < 1e-3 else X.astype(np.float32).astype(float)
    y = np.sin(9 * points) + rng.normal(size=len(X))
    y = y if model == "ridge" else 1.0 * (y > 0)
    lams = np.logspace(1.5, -4.5, 4) / (1 if model == "ridge" else 100)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        path = PATHS[model](jnp.asarray(X), y, lams)
    is_ok = np.asarray(path.status == Status.OK)
    assert is_ok.all() if bound < 1e-3 else is_ok[0]  # float32 may give up, but not be wrong
    assert error(path.coef[is_ok], exact_coefs(model, X, y, lams[is_ok])) < bound
