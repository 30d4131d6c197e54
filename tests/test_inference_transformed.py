"""Inference under `jit`, `vmap` and `grad`, and the sampling theory that it rests on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, LAMS, WIDE, make_data

import jaxreg
from jaxreg import inference


def readings(fit, X):
    found = [fit.stderr, fit.pvalue, fit.conf_int(), fit.cov, fit.aic, fit.r2, fit.edf]
    return [*found, fit.predict_interval(X), fit.overall_test.pvalue, fit.wald_test("x1").pvalue]


@pytest.mark.parametrize("model", FITS)
def test_jit_gives_the_eager_statistics(bound, model):
    X, y = make_data(model)
    clusters = np.arange(40) % 9 * 7

    def read(X, y, clusters):
        return readings(FITS[model](X, y, 0.0, clusters=clusters), X)

    for found, expected in zip(jax.jit(read)(X, y, clusters), read(X, y, clusters), strict=True):
        assert_allclose(found, expected, rtol=bound, atol=bound * np.abs(expected).max() / 100)


def test_a_batch_of_fits_keeps_each_lanes_statistics(x64):
    data = [make_data(seed=seed) for seed in range(3)]
    X, y = map(np.stack, zip(*data, strict=True))
    X[1, :, 4], y[2, 0] = X[1, :, 3], np.nan
    fits = jax.vmap(jaxreg.ols)(X, y)
    expected = readings(jaxreg.ols(X[0], y[0]), X[0])
    for found, one in zip(readings(fits, X[0]), expected, strict=True):
        assert_allclose(found[0], one, rtol=1e-9)
    assert np.isnan(fits.stderr[1]).tolist() == [False] * 4 + [True] * 2
    assert np.isnan([*fits.stderr[2], fits.r2[2], fits.loglik[2]]).all()


@pytest.mark.parametrize("model", FITS)
def test_a_vmap_pays_for_inference_only_if_it_reads_it(x64, model, monkeypatch):
    X, y = make_data(model)
    expected = FITS[model](X, y, LAMS[0]).stderr
    calls, whiten = [], inference.whiten
    monkeypatch.setattr(inference, "whiten", lambda *a, **k: calls.append(1) or whiten(*a, **k))
    jax.vmap(lambda lam: FITS[model](X, y, lam).predict(X))(LAMS)
    assert not calls

    def read_twice(lam):
        fit = FITS[model](X, y, lam)
        return fit.stderr + 0 * fit.edf

    assert_allclose(jax.vmap(read_twice)(LAMS)[0], expected, rtol=1e-6)
    assert len(calls) == 1


def test_inference_first_read_in_an_inner_transformation_does_not_leak(x64):
    X, y = make_data()

    def read(lam):
        fit = jaxreg.ridge(X, y, lam)
        return jax.lax.cond(lam > 0, lambda: fit.edf, lambda: 0.0) + fit.edf

    assert_allclose(jax.jit(read)(2.0), 2 * jaxreg.ridge(X, y, 2.0).edf, rtol=1e-10)


@pytest.mark.parametrize(
    ("model", "options"), [("ridge", {"standardize": True}), ("logistic", {"cov_type": "hc3"})]
)
def test_the_statistics_are_differentiable(x64, model, options):
    X, y = make_data(model)
    point = (X, 0.1 + 0.8 * y, np.linspace(1, 2, 40), np.array(0.05))

    def statistic(X, y, weights, lam):
        fit = FITS[model](X, y, lam, weights=weights, **options)
        criterion = fit.aic if model == "ridge" else 2 * (fit.edf - fit.loglik)
        return fit.stderr.sum() + criterion + fit.r2

    # Proportions with fractional weights are not counts, so the logistic fit has no AIC.
    default = FITS[model](*point[:2], 0.05, weights=point[2], **options)
    assert np.isnan(default.aic) == (model == "logistic")
    rng = np.random.default_rng(0)
    for index, gradient in enumerate(jax.grad(statistic, range(4))(*point)):
        move = 1e-6 * rng.normal(size=np.shape(gradient))
        ends = [
            statistic(*(a + side * move if i == index else a for i, a in enumerate(point)))
            for side in (1, -1)
        ]
        assert_allclose((gradient * move).sum(), (ends[0] - ends[1]) / 2, rtol=1e-5)


def test_derivatives_that_are_not_known_are_not_zero(x64):
    X, y = make_data()
    with pytest.raises(TypeError, match="p-value or quantile is not differentiable"):
        jax.grad(lambda y: jaxreg.ols(X, y).pvalue[1])(y)
    with pytest.raises(TypeError, match="diagnose is not differentiable"):
        jax.grad(lambda y: jaxreg.diagnose(jaxreg.ols(X, y), X, y).cooks[0])(y)
    X, y = make_data(shape=WIDE)
    assert np.isnan(jax.grad(lambda X: jaxreg.ridge(X, y, 1.0).stderr[1])(X)).all()


def test_float32_gives_no_statistics_that_it_cannot_support():
    X, y = make_data()
    X, y = jnp.asarray(X), jnp.asarray(X.sum(axis=1) + 1e-7 * y)
    with pytest.warns(jaxreg.FitWarning, match="x64"):
        fit = jaxreg.ols(X, y)
    assert np.isnan([*fit.stderr, fit.sigma2]).all()
    assert_allclose(fit.coef, 1, rtol=1e-3)


def test_the_sampling_theory_of_least_squares(x64):
    """Each tolerance is four standard errors of the simulation."""
    n, p, count, sigma = 12, 3, 20_000, 2.0
    rng = np.random.default_rng(0)
    X, new, params = rng.normal(size=(n, p)), np.array([[1.0, -1, 2]]), np.array([3, 1, -2, 0.5])
    A = np.column_stack([np.ones(n), X])

    def simulate(errors):
        fit = jaxreg.ols(X, A @ params + errors[1:])
        mean = params[0] + new @ params[1:]

        def covers(ends, value):
            return (ends[:, 0] < value) & (value < ends[:, 1])

        exact = [
            covers(fit.conf_int(), params),
            covers(fit.predict_interval(new, kind="mean"), mean),
            covers(fit.predict_interval(new), mean + errors[0]),
        ]
        plug_in = covers(fit.predictive(new, plug_in=True).interval(), mean + errors[0])
        return fit.params, fit.cov, fit.sigma2, fit.sigma2_ml, jnp.concatenate(exact), plug_in

    found, cov, sigma2, sigma2_ml, exact, plug_in = map(
        np.asarray, jax.vmap(simulate)(sigma * rng.normal(size=(count, n + 1)))
    )
    true_cov, noise = sigma**2 * np.linalg.inv(A.T @ A), 4 / count**0.5
    scale = np.sqrt(np.diag(true_cov))
    assert_allclose((found.mean(axis=0) - params) / scale, 0, atol=noise)
    for estimated in (np.cov(found.T), cov.mean(axis=0)):
        assert_allclose((estimated - true_cov) / np.outer(scale, scale), 0, atol=noise * 2**0.5)
    assert_allclose(sigma2.mean(), sigma**2, rtol=noise / 2)
    assert_allclose(sigma2_ml.mean(), sigma**2 * (n - p - 1) / n, rtol=noise / 2)
    assert_allclose(exact.mean(axis=0), 0.95, atol=noise * (0.95 * 0.05) ** 0.5)
    assert plug_in.mean() < 0.85


def test_float32_gives_no_test_that_is_only_rounding():
    rng = np.random.default_rng(4)
    X = jnp.asarray(rng.normal(size=(100_000, 3)))
    y = X[:, :2].sum(axis=1) + 0.1 * rng.normal(size=len(X))
    small, large = jaxreg.ols(X[:, :2], y), jaxreg.ols(X, y)
    with pytest.raises(ValueError, match="x64"):
        jaxreg.anova(small, large)
    assert_allclose(large.aic - small.aic, 2 - large.wald_test("x2").statistic, atol=0.2)
