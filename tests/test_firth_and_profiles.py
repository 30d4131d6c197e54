"""Firth's penalty, and profile-likelihood intervals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data
from scipy import optimize, stats
from scipy.special import expit

import jaxreg

X, Y = make_data("logistic")
SEPARATED = 1.0 * (X[:, 0] > np.median(X[:, 0]))
WEIGHTS = 1.0 + np.arange(40) % 3


def loglik_and_score(params, X, y, weights, firth):
    A = np.column_stack([np.ones(len(X)), X])
    eta = A @ params
    value, residuals = weights @ (y * eta - np.logaddexp(0, eta)), weights * (y - expit(eta))
    if firth:
        basis, upper = np.linalg.qr(A * np.sqrt(weights * expit(eta) * expit(-eta))[:, None])
        value += np.log(np.abs(np.diag(upper))).sum()
        residuals += (basis**2).sum(axis=1) * (0.5 - expit(eta))
    return value, A.T @ residuals


@pytest.mark.parametrize("solver", ["auto", "newton", "gradient_descent"])
def test_firth_solves_the_modified_score_equations_on_separated_data(solver):
    with pytest.raises(jaxreg.SeparationError, match="firth=True"):
        jaxreg.logistic(X, SEPARATED)
    fit = jaxreg.logistic(X, SEPARATED, firth=True, weights=WEIGHTS, solver=solver)
    value, score = loglik_and_score(fit.params, X, SEPARATED, WEIGHTS, True)
    assert_allclose(fit.cov @ score / fit.stderr, 0, atol=1e-6 if "descent" in solver else 1e-9)
    assert_allclose(fit.penalized_loglik, value, rtol=1e-10)


@pytest.mark.parametrize("trials", [1.0, 30.0, 1e6])
def test_firth_adds_a_half_to_each_cell_of_a_table(trials):
    x, y, counts = [0, 0, 1, 1], [0, 1, 0, 1], np.array([5, 2, 0, 3]) * trials
    cells = np.log(counts + 0.5)
    expected = [cells[1] - cells[0], cells[3] - cells[2] - cells[1] + cells[0]]
    assert_allclose(jaxreg.logistic(x, y, weights=counts, firth=True).params, expected, rtol=1e-8)


def test_firth_under_vmap_and_grad(x64):
    def slope(weights):
        return jaxreg.logistic([0, 0, 1, 1], [0, 1, 0, 1], weights=weights, firth=True).coef[0]

    counts, signs = np.array([[5.0, 2, 1, 3], [1, 1, 4, 9]]), np.array([1, -1, -1, 1])
    assert_allclose(jax.vmap(jax.grad(slope))(counts), signs / (counts + 0.5), rtol=1e-7)
    with pytest.raises(ValueError, match="leave lam out"):
        jaxreg.logistic(X, Y, 0.1, firth=True)


def test_a_profile_with_several_local_maxima_is_reported():
    fit = jaxreg.logistic(X, SEPARATED, weights=WEIGHTS, firth=True)
    with pytest.warns(jaxreg.FitWarning, match="several local maxima"):
        jaxreg.profile_conf_int(fit, X, SEPARATED, weights=WEIGHTS)


@pytest.mark.parametrize(
    ("X", "y", "firth"),
    [(X, Y, False), (X, Y, True), (X[:, :1], SEPARATED, True)],
    ids=["plain", "firth", "separated"],
)
def test_the_deviance_at_each_profile_limit(X, y, firth):
    fit = jaxreg.logistic(X, y, weights=WEIGHTS, firth=firth)
    limits = jaxreg.profile_conf_int(fit, X, y, 0.9, weights=WEIGHTS)
    assert ((limits[:, 0] < fit.params) & (fit.params < limits[:, 1])).all()
    best = loglik_and_score(fit.params, X, y, WEIGHTS, firth)[0]
    for j, side in np.ndindex(limits.shape):

        def loss(others, j=j, side=side):
            value, score = loglik_and_score(
                np.insert(others, j, limits[j, side]), X, y, WEIGHTS, firth
            )
            return best - value, -np.delete(score, j)

        start = fit.params + fit.cov[j] / fit.cov[j, j] * (limits[j, side] - fit.params[j])
        drop = optimize.minimize(loss, np.delete(start, j), jac=True, tol=1e-10).fun
        assert_allclose(2 * drop, stats.chi2.ppf(0.9, 1), rtol=1e-7)


def test_profiles_of_nearly_separated_data_and_of_one_parameter():
    x = np.r_[np.linspace(-400, -1, 19), 1e-4, -1e-4, np.linspace(1, 400, 19)]
    y = np.arange(40) >= 20
    fit = jaxreg.logistic(x, y, intercept=False)
    limits = jaxreg.profile_conf_int(fit, x, y)[0]
    deviances = [2 * np.logaddexp(0, -np.where(y, x, -x) * slope).sum() for slope in limits]
    assert_allclose(deviances - fit.deviance, stats.chi2.ppf(0.95, 1), rtol=1e-8)


def test_profiles_under_vmap_in_float32():
    def limits(weights):
        fit = jaxreg.logistic(X, Y, weights=weights)
        return jaxreg.profile_conf_int(fit, X, Y, weights=weights, terms=["x2", "Intercept"])

    assert_allclose(jax.vmap(limits)(jnp.stack([WEIGHTS] * 2))[1], limits(WEIGHTS), atol=2e-3)


def test_profiles_that_do_not_apply():
    with pytest.raises(ValueError, match="penalised"):
        jaxreg.profile_conf_int(jaxreg.logistic(X, Y, 0.1), X, Y)
    with pytest.raises(ValueError, match="robust"):
        jaxreg.profile_conf_int(jaxreg.logistic(X, Y, cov_type="hc0"), X, Y)
    fit = jaxreg.ols(X, Y)
    assert_allclose(jaxreg.profile_conf_int(fit, X, Y), fit.conf_int())
