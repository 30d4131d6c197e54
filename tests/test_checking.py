import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import make_data
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

from jaxreg import analytic, check_derivatives, losses

X, T = make_data("logistic")
COEF = np.linspace(-0.4, 0.5, 5)
FORMULAS = {"grad": analytic.logistic_loss_gradient, "hessian": analytic.logistic_loss_hessian}


@pytest.fixture(params=[np.asarray, jnp.asarray], ids=["float64", "float32"])
def place(request):
    return request.param


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e4])
@pytest.mark.parametrize("size", [0.0, 1.0, 20.0])
def test_right_formulas_pass_in_any_units(place, unit, size):
    report = check_derivatives(
        losses.logistic_loss, place(size * COEF / unit), X * unit, T, **FORMULAS
    )
    assert report.ok, report
    assert len(report.comparisons) == 4


def test_right_formulas_pass_on_unscaled_real_data(place):
    X, y = load_breast_cancer(return_X_y=True)
    report = check_derivatives(losses.logistic_loss, place(np.zeros(30)), X, y, 0.1, **FORMULAS)
    assert report.ok, report


def test_right_formulas_pass_at_the_minimum_where_the_gradient_cancels(place):
    y = X @ COEF + 1e-3 * T
    at = place(np.linalg.lstsq(X, y)[0])
    report = check_derivatives(losses.squared_error, at, X, y, grad=analytic.squared_error_gradient)
    assert report.ok, report


def test_rejects_the_gradient_of_sigma_in_place_of_its_logarithm(place):
    def wrong(coef, X, y):
        margin = y * (X @ coef)
        return -X.T @ (expit(margin) * (1 - expit(margin)) * y) / len(y)

    assert not check_derivatives(losses.logistic_loss, place(COEF), X, 2 * T - 1, grad=wrong).ok


def test_rejects_the_wrong_variance_derivative_and_names_it(place):
    def log_likelihood(at):
        return losses.gaussian_log_likelihood(at["coef"], at["sigma2"], X, T)

    def right(at):
        coef, sigma2 = analytic.gaussian_log_likelihood_gradient(at["coef"], at["sigma2"], X, T)
        return {"coef": coef, "sigma2": sigma2}

    def wrong(at):
        error = losses.squared_error(at["coef"], X, T)
        return right(at) | {"sigma2": -40 / at["sigma2"] ** 2 - error / (2 * at["sigma2"])}

    at = {"coef": place(COEF), "sigma2": 0.7}
    assert check_derivatives(log_likelihood, at, grad=right, hessian=jax.hessian(log_likelihood)).ok
    report = check_derivatives(log_likelihood, at, grad=wrong)
    assert not report
    assert "FAIL supplied gradient: worst at at['sigma2']" in str(report)


def test_rejects_the_likelihood_with_the_wrong_sign(place):
    def likelihood(coef, sign):
        return ((T - 1) * (X @ coef) + sign * jnp.log1p(jnp.exp(-(X @ coef)))).sum()

    def gradient(coef, sign):
        return analytic.logistic_row_scores(coef, X, T) @ X

    assert check_derivatives(likelihood, place(COEF), -1, grad=gradient).ok
    assert not check_derivatives(likelihood, place(COEF), 1, grad=gradient).ok


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_finds_a_wrong_custom_jvp_at_any_scale(place, scale, factor):
    softplus = jax.custom_jvp(jax.nn.softplus)
    softplus.defjvps(lambda tangent, _, x: factor * jax.nn.sigmoid(x) * tangent)
    report = check_derivatives(lambda coef: scale * softplus(X @ coef).sum(), place(COEF))
    assert report.ok == (factor == 1), report


def test_finds_a_wrong_custom_vjp():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, cotangent: (2 * x**2 * cotangent,))
    assert not check_derivatives(lambda x: cube(x).sum(), COEF).ok


def test_names_one_slightly_wrong_hessian_entry():
    def wrong(*args):
        hessian = analytic.logistic_loss_hessian(*args)
        hessian[1, 3] *= 1 + 1e-7
        return hessian

    report = check_derivatives(losses.logistic_loss, COEF, X, T, hessian=wrong)
    assert "FAIL supplied Hessian: worst at at[1] × at[3]" in str(report)


def test_a_nan_derivative_fails():
    assert not check_derivatives(jnp.linalg.norm, np.zeros(2)).ok


def test_python_branches_and_a_nearby_domain_edge_are_fine():
    assert check_derivatives(lambda x: jnp.log(x) if x < 1 else x - 1, 1e-4).ok


@pytest.mark.parametrize(
    ("f", "at", "options", "message"),
    [
        (jnp.sin, COEF, {}, "one finite number"),
        (jnp.sum, np.ones(2001), {}, "2001 numbers"),
        (jnp.sum, COEF, {"grad": lambda x: x[:2]}, "supplied gradient has shapes"),
    ],
)
def test_refuses_what_it_cannot_check(f, at, options, message):
    with pytest.raises(ValueError, match=message):
        check_derivatives(f, at, **options)
