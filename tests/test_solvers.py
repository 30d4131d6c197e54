from functools import partial

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from reference import FITS, LAMS, PATHS, WIDE, error, exact, exact_coefs, logistic_error, make_data
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_diabetes

import jaxreg
from jaxreg import FitWarning, Status

ADAM, SGD = optax.adam(0.05), optax.sgd(0.5)


@pytest.mark.parametrize("solver", ["auto", "newton", "gradient_descent"])
@pytest.mark.parametrize("model", FITS)
def test_all_solvers_agree_and_record_the_stated_objective(model, solver):
    X, y = make_data(model)
    fit = FITS[model](X, y, 0.01, solver=solver, history=True)
    assert error(fit.params, np.append(*exact(model, X, y, 0.01))) < 1e-6
    loss = jaxreg.losses.squared_error if model == "ridge" else jaxreg.losses.logistic_loss
    objective = loss(fit.params, np.column_stack([np.ones(40), X]), y) + 0.01 * fit.coef @ fit.coef
    assert len(fit.loss_history) == fit.n_iter + 1
    assert_allclose(fit.loss_history[-1], objective, rtol=1e-10)
    assert (np.diff(fit.loss_history) <= 1e-13 * objective).all()


@pytest.mark.parametrize("solver", ["newton", "gradient_descent"])
def test_paths_take_any_solver(solver):
    X, y = make_data("logistic")
    path = PATHS["logistic"](X, y, LAMS, solver=solver)
    assert error(path.coef, exact_coefs("logistic", X, y, LAMS)) < 1e-6


def test_newton_solves_ridge_in_one_step():
    assert jaxreg.ridge(*make_data(), 2.0, solver="newton", history=True).n_iter == 1


@pytest.mark.parametrize("optimizer", [ADAM, SGD, optax.lbfgs()], ids=["adam", "sgd", "lbfgs"])
def test_descent_takes_any_optax_optimiser(optimizer):
    X, y = make_data("logistic")
    fit = jaxreg.logistic(X, y, 0.01, optimizer=optimizer)
    assert error(fit.coef, exact("logistic", X, y, 0.01)[1]) < 1e-6


def test_descent_converges_on_unscaled_real_data():
    X, y = load_breast_cancer(return_X_y=True)
    for lam in (1.0, 1e-3, 1e-7):
        fit = jaxreg.logistic(X, y, lam, solver="gradient_descent")
        assert logistic_error(X, y, lam, fit.params) < 1e-6
    X, y = load_diabetes(return_X_y=True, scaled=False)
    assert error(jaxreg.ols(X, y, solver="gradient_descent").params, jaxreg.ols(X, y).params) < 1e-6


def test_descent_stays_in_the_span_of_the_rows():
    X, y = make_data("logistic", WIDE)
    with pytest.warns(FitWarning, match="max_iter"):
        coef = jaxreg.logistic(X, y, 1e-3, intercept=False, optimizer=SGD, max_iter=3).coef
    assert error(np.linalg.pinv(X) @ X @ coef, coef) < 1e-12


def test_too_large_a_learning_rate_is_an_error():
    with pytest.raises(jaxreg.FitError, match="learning rate"):
        jaxreg.ridge(*make_data(), 1.0, optimizer=optax.sgd(50.0))


def test_reaching_max_iter_warns_and_keeps_the_coefficients():
    with pytest.warns(FitWarning, match="max_iter"):
        fit = jaxreg.logistic(*make_data("logistic"), max_iter=1)
    assert (fit.status, fit.converged, fit.n_iter) == (Status.MAX_ITER, False, 1)
    assert np.isfinite(fit.coef).all()


@pytest.mark.parametrize("solver", ["auto", "newton"])
def test_init_from_the_solution_or_from_far_away(solver):
    X, y = make_data("logistic")
    params = np.append(*exact("logistic", X, y, 0.0))
    assert jaxreg.logistic(X, y, init=params, solver=solver).n_iter == 0
    for size in (3.0, 1e3):
        assert (
            error(jaxreg.logistic(X, y, init=np.full(5, size), solver=solver).params, params) < 1e-7
        )


def test_a_looser_tolerance_takes_fewer_steps():
    X, y = make_data("logistic")
    assert jaxreg.logistic(X, y, tol=1e-2).n_iter < jaxreg.logistic(X, y, tol=0.0).n_iter < 30


def test_every_lam_of_a_long_path_with_rare_categories_is_accurate():
    rng = np.random.default_rng(3)
    level = np.minimum(rng.geometric(0.25, 20_000), 40)
    X = np.column_stack([rng.standard_t(2, 20_000), level[:, None] == np.unique(level)])
    y = (rng.random(20_000) < expit(3 * X[:, 0] - 2 + np.sin(level))).astype(float)
    lams = rng.permutation(np.r_[np.logspace(1, -9, 70), 1e-3, 1e-3])
    path = jaxreg.logistic_path(X, y, lams)
    assert max(logistic_error(X, y, fit.lam, fit.params) for fit in path) < 1e-6


@pytest.mark.parametrize("kind", ["plain", "collinear", "rare"])
def test_hessians_in_float32_cost_no_digits(kind):
    """From this size on they are used, unless they would hide a soft direction."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 160))
    y = 1.0 * (X[:, :9].sum(1) + 2 * rng.logistic(size=4000) > 0)
    if kind == "collinear":
        X[:, 1::2] = X[:, ::2] + 3e-3 * X[:, 1::2]
    if kind == "rare":  # categories of a few rows, some of which are all of one class
        X[:, 9:] = rng.integers(1000, size=(4000, 1)) == np.arange(151)
    lams = np.logspace(0, -10, 16)
    path = jaxreg.logistic_path(X, y, lams)
    assert max(map(partial(logistic_error, X, y), lams, path.params, strict=True)) < 1e-6
    assert logistic_error(X, y, 1e-8, jaxreg.logistic(X, y, 1e-8).params) < 1e-8
