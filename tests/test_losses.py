import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from reference import make_data
from scipy import stats
from scipy.special import expit, logit

from jaxreg import analytic, losses
from jaxreg.families import BINOMIAL
from jaxreg.objective import Rows


def numbers(*shape, low=-5.0, high=5.0):
    return arrays(float, shape, elements=st.floats(low, high).map(lambda x: round(x, 3)))


@pytest.mark.parametrize("eta", [0.0, 40.0, -40.0, 800.0, -800.0])
@pytest.mark.parametrize("label", [1.0, 0.0, -1.0])
def test_logistic_loss_keeps_its_digits_in_the_tails(bound, eta, label):
    sign = 1 if label == 1 else -1
    with mpmath.workdps(50):
        wrong = 1 / (1 + mpmath.exp(sign * eta))
        expected = (
            mpmath.log1p(mpmath.exp(-sign * eta)),
            -sign * wrong,
            wrong / (1 + mpmath.exp(-sign * eta)),
        )

    def loss(eta):
        return losses.logistic_loss(eta[None], np.ones((1, 1)), np.array([label]))

    found = [f(jnp.asarray(eta)) for f in (loss, jax.grad(loss), jax.hessian(loss))]
    assert_allclose(found, [float(x) for x in expected], rtol=1e-14 if bound < 1e-3 else 1e-5)


CASES = {
    "squared_error": lambda y, lam, L: (y,),
    "ridge_loss": lambda y, lam, L: (y, lam, L),
    "logistic_loss": lambda y, lam, L: (np.where(y > 0, 1.0, -1.0), lam),
}


@pytest.mark.parametrize("name", CASES)
@given(numbers(3), numbers(6, 3), numbers(6), numbers(6, low=0.1), numbers(2, 3), st.floats(0, 9))
def test_autodiff_equals_the_hand_formulas(name, coef, X, y, weights, L, lam):
    args = (coef, X, *CASES[name](y, lam, L))
    for transform, suffix in ((jax.grad, "gradient"), (jax.hessian, "hessian")):
        with jax.enable_x64(True):
            found = transform(getattr(losses, name))(*args, weights=weights)
        expected = getattr(analytic, f"{name}_{suffix}")(*args, weights=weights)
        assert_allclose(found, expected, rtol=1e-11, atol=1e-11)


def test_values_match_their_definitions():
    X, y = make_data()
    coef, w, L = np.linspace(-1, 1, 5), np.arange(40.0) % 3, np.diff(np.eye(5), axis=0)
    eta, t = X @ coef, (y > 3).astype(float)
    assert_allclose(losses.squared_error(coef, X, y, weights=w), w @ (eta - y) ** 2, rtol=1e-13)
    assert_allclose(
        losses.ridge_loss(coef, X, y, 2.0, L),
        ((eta - y) ** 2).sum() + 2 * (np.diff(coef) ** 2).sum(),
        rtol=1e-13,
    )
    log_likelihood = ((t - 1) * eta - np.log1p(np.exp(-eta))).sum()
    for labels in (t, 2 * t - 1, t > 0):
        assert_allclose(losses.logistic_loss(coef, X, labels), -log_likelihood / 40, rtol=1e-13)
    density = stats.norm.logpdf(y[w > 0], eta[w > 0], np.sqrt(1.7 / w[w > 0])).sum()
    assert_allclose(losses.gaussian_log_likelihood(coef, 1.7, X, y, weights=w), density, rtol=1e-13)


@pytest.mark.parametrize("weights", [None, np.arange(40.0) % 3])
def test_gaussian_derivatives_in_coef_and_variance(x64, weights):
    X, y = make_data()
    at = np.append(np.linspace(-1, 1, 5), 1.7)

    def joint(at):
        return losses.gaussian_log_likelihood(at[:5], at[5], X, y, weights=weights)

    args = at[:5], at[5], X, y
    gradient = np.append(*analytic.gaussian_log_likelihood_gradient(*args, weights=weights))
    assert_allclose(jax.grad(joint)(at), gradient, rtol=1e-12)
    assert_allclose(
        jax.hessian(joint)(at),
        analytic.gaussian_log_likelihood_hessian(*args, weights=weights),
        rtol=1e-12,
    )


def test_the_solvers_hessian_is_that_of_autodiff_and_of_the_formula(x64):
    X, y = make_data("logistic")
    coef = jnp.linspace(-1, 1, 5)
    rows = Rows(jnp.asarray(X), jnp.asarray(y), jnp.full(40, 1 / 40), jnp.zeros(40), None, BINOMIAL)
    found = rows.hessian(rows.times(coef))
    assert_allclose(found, jax.hessian(losses.logistic_loss)(coef, X, y), rtol=1e-12)
    assert_allclose(found, analytic.logistic_loss_hessian(coef, X, y), rtol=1e-12)


def test_sigmoid_identities(x64):
    t = np.linspace(-8, 8, 17)

    def link(chances):
        return BINOMIAL.level(jnp.ones(1), chances[None], None)

    assert_allclose(link(BINOMIAL.mean(t)), t, atol=1e-12)
    assert_allclose(link(expit(t)), logit(expit(t)), atol=1e-12)
    assert_allclose(BINOMIAL.mean(t) + BINOMIAL.mean(-t), 1, rtol=1e-15)
    assert_allclose(BINOMIAL.mean(t), np.exp(t / 2) / (np.exp(t / 2) + np.exp(-t / 2)), rtol=1e-14)


def test_badly_predicted_rows_dominate_the_gradient(x64):
    X, t = make_data("logistic")
    coef, y = np.linspace(-1, 1, 5), 2 * t - 1
    scores = analytic.logistic_row_scores(coef, X, t)
    assert (np.sign(scores) == y).all()
    assert_allclose(np.abs(scores), 1 - expit(y * (X @ coef)), atol=1e-15)
    assert_allclose(-40 * jax.grad(losses.logistic_loss)(coef, X, t), scores @ X, rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(40) % 2 + 1}, "y must hold labels"),
        ({"y": np.arange(40) % 3 - 1}, "y must hold labels"),
        ({"y": np.ones((40, 1))}, r"y has shape \(40, 1\)"),
        ({"coef": np.ones(4)}, "coef has shape"),
        ({"lam": -1.0}, "lam is negative"),
        ({"weights": -np.ones(40)}, "weights is negative"),
        ({"X": np.full((40, 5), np.nan)}, "X is NaN in row 0, column 0"),
    ],
)
def test_losses_refuse_bad_input(change, message):
    X, y = make_data("logistic")
    with pytest.raises(ValueError, match=message):
        losses.logistic_loss(**{"coef": np.ones(5), "X": X, "y": y} | change)
