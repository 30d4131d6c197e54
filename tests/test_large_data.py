"""Data large enough for the blocked and threaded passes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, error, make_data

import jaxreg


def make_large_data(noise=1.0):
    X, y = make_data(shape=(7000, 20))
    return X, X @ np.linspace(-1, 1, 20) + noise * (y - y.mean())


def solve_by_qr(X, y, lam):
    A = np.r_[np.c_[np.ones(len(X)), X], lam**0.5 * np.eye(21)[1:]]
    params = np.linalg.lstsq(A, np.r_[y, np.zeros(20)])[0]
    return params, ((y - A[: len(X)] @ params) ** 2).sum()


@pytest.mark.parametrize("lam", [0.0, 1e-3])
@pytest.mark.parametrize("fault", [None, "tiny residuals", "collinear", "zero column"])
def test_larger_least_squares_needs_its_rows_only_if_the_sums_fall_short(fault, lam):
    X, y = make_large_data(1e-6 if fault == "tiny residuals" else 1.0)
    if fault == "collinear":
        X[:, 1] = X[:, 0] + 1e-5 * X[:, 1]
    if fault == "zero column":
        X[:, 1], lam = 0, lam + 1
    fit, (params, squares) = jaxreg.ridge(X, y, lam), solve_by_qr(X, y, lam)
    assert error(fit.params, params) < 1e-8
    assert_allclose(fit.deviance, squares, rtol=1e-6)


@pytest.mark.parametrize(("size", "y_size"), [(1e17, 1.0), (1e11, 1e-14), (1e-13, 1.0)])
def test_a_wide_float32_fit_at_the_ends_of_its_range(size, y_size):
    rng = np.random.default_rng(0)
    X, y = (size * rng.normal(size=(40, 4000))).astype(np.float32), y_size * rng.normal(size=40)
    fit, expected = (
        jaxreg.ridge(A, y, size**2, inference=False) for A in (jax.numpy.asarray(X), X)
    )
    assert error(fit.coef, expected.coef) < 1e-3


def test_a_fit_with_jit_disabled_is_correct():
    X, y = make_large_data(1e-6)
    with jax.disable_jit():
        fit = jaxreg.ridge(X, y, 1.0)
    assert_allclose(fit.deviance, solve_by_qr(X, y, 1.0)[1], rtol=1e-6)


@pytest.mark.parametrize("shape", [(30_000, 20), (40, 4000)], ids=["tall", "wide"])
@pytest.mark.parametrize("model", FITS)
def test_large_jax_arrays_give_what_numpy_does(model, shape, bound):
    rng = np.random.default_rng(0)
    X = (100 + rng.normal(size=shape)).astype(np.float32)
    y, weights = 1.0 * (X[:, 0] + rng.normal(size=len(X)) > 100), rng.integers(0, 4, len(X))
    lam = 3000 if model == "ridge" else 0.1  # a wide fit keeps residuals that float32 can hold
    fit, expected = (FITS[model](A, y, lam, weights=weights) for A in (jax.numpy.asarray(X), X))
    assert fit.coef.dtype == fit.stderr.dtype == jax.numpy.asarray(1.0).dtype
    assert error(fit.coef, expected.coef) < bound
    assert error(fit.stderr, expected.stderr) < bound
