"""Poisson regression, and families that users write."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from jax.scipy.special import log_ndtr, ndtr
from numpy.testing import assert_allclose
from reference import LAMS, error, make_data

import jaxreg
from jaxreg import Family, FitError, FitWarning, SeparationError, Status, analytic, losses

X, T = make_data("logistic")
Y = make_data("ridge")[1]
A = sm.add_constant(X)
RNG = np.random.default_rng(1)
WEIGHTS, OFFSET = RNG.integers(1, 4, 40).astype(float), RNG.normal(size=40) / 2
COUNTS = RNG.poisson(np.exp(OFFSET + (Y - 1) / 3)).astype(float)


def probit_loss(eta, y):
    return -y * log_ndtr(eta) - (1 - y) * log_ndtr(-eta)


PROBIT = Family(probit_loss, mean=ndtr, is_likelihood=True)
HUBER = Family(lambda eta, y: jnp.sqrt(1 + (y - eta) ** 2) - 1)
LOGIT = Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta, jax.nn.sigmoid, is_likelihood=True)


def poisson_error(X, y, lam, params):
    """The relative error in the coefficients, by one exact Newton step."""
    A = np.column_stack([np.ones(len(X)), X])
    penalty = np.r_[0, np.full(X.shape[1], 2 * lam)]
    hessian = analytic.poisson_loss_hessian(params, A, y) + np.diag(penalty)
    step = np.linalg.solve(hessian, analytic.poisson_loss_gradient(params, A, y) + penalty * params)
    return np.linalg.norm(step[1:]) / np.linalg.norm(params[1:])


def test_poisson_derivatives_by_hand(x64):
    options = {"weights": WEIGHTS, "offset": OFFSET}
    coef, arguments = np.full(5, 0.05), (X, COUNTS, 0.3)
    for automatic, by_hand in (
        (jax.grad, analytic.poisson_loss_gradient),
        (jax.hessian, analytic.poisson_loss_hessian),
    ):
        found = automatic(losses.poisson_loss)(coef, *arguments, **options)
        assert_allclose(found, by_hand(coef, *arguments, **options), rtol=1e-12)
    for counts in (COUNTS, 150 * COUNTS):
        expected = -scipy.stats.poisson.logpmf(counts, np.exp(X @ coef)).mean()
        assert_allclose(losses.poisson_loss(coef, X, counts), expected, rtol=1e-13)


def test_poisson_with_weights_and_an_offset():
    fit = jaxreg.glm(X, COUNTS, "poisson", weights=WEIGHTS, offset=OFFSET)
    model = sm.GLM(COUNTS, A, sm.families.Poisson(), OFFSET, freq_weights=WEIGHTS)
    expected = model.fit(model.fit(tol=1e-14).params)
    names = {"params": "params", "stderr": "bse", "loglik": "llf", "deviance": "deviance"}
    for ours, theirs in (names | {"null_deviance": "null_deviance"}).items():
        assert_allclose(getattr(fit, ours), getattr(expected, theirs), rtol=1e-8, err_msg=ours)
    assert_allclose(fit.predict(X, OFFSET), expected.mu, rtol=1e-9)
    assert "rate ratio" in str(fit.summary())


def test_overdispersion_is_reported():
    for factor in (1, 5):
        y = factor * np.random.default_rng(0).poisson(np.exp(1 + OFFSET + X[:, 0]))
        checks = jaxreg.diagnose(jaxreg.glm(X, y, "poisson", offset=OFFSET), X, y, offset=OFFSET)
        expected = sm.GLM(y, A, sm.families.Poisson(), OFFSET).fit(scale="X2", tol=1e-14)
        assert_allclose(checks.dispersion, expected.scale, rtol=1e-7)
        assert ("counts vary" in str(checks)) == (factor > 1)


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e6])
def test_a_poisson_path_at_any_size_of_counts(size, bound):
    y, lams = COUNTS * size, np.r_[LAMS[:-1] * size, 0]
    path = jaxreg.glm_path(jnp.asarray(X), y, "poisson", lams)
    for lam, params, norm in zip(
        lams, np.asarray(path.params, float), path.residual_norm, strict=True
    ):
        assert poisson_error(X, y, lam, params) < bound
        deviance = sm.families.Poisson().deviance(y, np.exp(A @ params))
        assert_allclose(norm**2, deviance, rtol=bound)


@pytest.mark.parametrize("intercept", [300.0, 1e4, -300.0])
def test_poisson_from_a_wild_start(intercept):
    fit = jaxreg.glm(X, COUNTS, "poisson", init=np.r_[intercept, np.zeros(5)])
    assert poisson_error(X, COUNTS, 0, fit.params) < 1e-9


def test_a_deleted_row_may_overflow(x64):
    wild, weights = np.vstack([1e5 * np.ones(5), X[1:]]), np.r_[0, WEIGHTS[1:]]

    def slope(X, y):
        def total(lam):
            return jaxreg.glm(X, y, "poisson", lam, weights=weights).coef.sum()

        return jax.value_and_grad(total)(0.1)

    for sign in (1, -1):
        assert_allclose(slope(sign * wild, np.r_[np.nan, COUNTS[1:]]), slope(sign * X, COUNTS))


def test_poisson_failures_are_named():
    with pytest.raises(FitError, match=r"y is -1 in row 3\. A Poisson y"):
        jaxreg.glm(X, np.where(np.arange(40) == 3, -1, COUNTS), "poisson")
    with pytest.raises(FitError, match="no count above 0"):
        jaxreg.glm(X, 0 * COUNTS, "poisson", 1.0)
    is_rare = np.arange(40) < 3
    design, y = np.column_stack([X[:, :4], is_rare]), COUNTS * ~is_rare
    with pytest.raises(SeparationError, match=r"zero counts.*X: 4\."):
        jaxreg.glm(design, y, "poisson")
    assert poisson_error(design, y, 1e-8, jaxreg.glm(design, y, "poisson", 1e-8).params) < 1e-6


def test_poisson_scores_are_those_of_refits():
    lams = np.geomspace(1e-3, 1e3, 10)
    folds = [(np.delete(np.arange(40), row), [row]) for row in range(40)]
    eta = [
        jaxreg.glm_path(X, COUNTS, "poisson", lams, weights=np.arange(40) != row).linear_predictor(
            X
        )[:, row]
        for row in range(40)
    ]
    expected = -scipy.stats.poisson.logpmf(COUNTS[:, None], np.exp(eta)).mean(0)
    assert_allclose(jaxreg.glm_cv(X, COUNTS, "poisson", lams, folds).scores, expected, rtol=1e-6)
    assert_allclose(jaxreg.glm_cv(X, COUNTS, "poisson", lams).scores, expected, rtol=5e-3)


def test_probit_has_the_observed_information():
    fit, expected = jaxreg.glm(X, T, PROBIT), sm.Probit(T, A).fit(disp=False, tol=1e-14)
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert_allclose(fit.cov, expected.cov_params(), rtol=1e-8)
    assert_allclose([fit.loglik, fit.aic, fit.lr], [expected.llf, expected.aic, expected.llr], 1e-7)
    assert_allclose(fit.predict(X), expected.predict(), rtol=1e-9)
    assert_allclose(jaxreg.diagnose(fit, X, T).residuals, expected.resid_response, rtol=1e-8)
    robust = sm.Probit(T, A).fit(disp=False, tol=1e-14, cov_type="HC0")
    assert_allclose(jaxreg.glm(X, T, PROBIT, cov_type="hc0").stderr, robust.bse, rtol=1e-8)
    assert jaxreg.glm(X, T, probit_loss).cov_type == "hc1"
    assert "probit_loss" in str(pickle.loads(pickle.dumps(fit)).summary())


def huber_fit(y, lam):
    def derivatives(params):
        residuals, penalty = A @ params - y, np.r_[0, np.full(5, 2 * lam)]
        roots = np.hypot(1, residuals)
        hessian = (A.T / roots**3) @ A / 40 + np.diag(penalty)
        return A.T @ (residuals / roots) / 40 + penalty * params, hessian

    return derivatives


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (300, 0), (1, 1e7)])
def test_pseudo_huber_at_any_scale(scale, shift):
    y = scale * np.where(np.arange(40) < 3, 50, Y)
    path = jaxreg.glm_path(X, y + shift, HUBER, np.r_[LAMS[:-1], 0])
    for lam, params in zip(path.lams, path.params, strict=True):
        gradient, hessian = huber_fit(y, lam)(params - np.eye(6)[0] * shift)
        assert np.linalg.norm(np.linalg.solve(hessian, gradient)[1:]) < 1e-6 * np.linalg.norm(
            params[1:]
        )
    assert_allclose(path.predict(X), path.linear_predictor(X))


@pytest.mark.parametrize("solver", ["auto", "newton", "gradient_descent"])
def test_every_solver_takes_a_family(solver):
    expected = scipy.optimize.least_squares(
        lambda params: A @ params - Y,
        np.zeros(6),
        lambda _: A,
        loss="soft_l1",
        ftol=None,
        xtol=1e-15,
        gtol=None,
    ).x
    assert error(jaxreg.glm(X, Y, HUBER, solver=solver).params, expected) < 1e-6


def test_the_logistic_loss_as_a_family_gives_the_built_in_results():
    data = {"weights": WEIGHTS, "offset": OFFSET}
    own, fit = jaxreg.glm(X, T, LOGIT, **data), jaxreg.logistic(X, T, **data)
    for name in ("params", "cov", "deviance", "null_deviance", "aic"):
        assert_allclose(getattr(own, name), getattr(fit, name), rtol=1e-9, err_msg=name)
    for name in ("cooks", "studentized", "residuals"):
        assert_allclose(
            *(getattr(jaxreg.diagnose(f, X, T, **data), name) for f in (own, fit)), 1e-8
        )
    assert_allclose(*(jaxreg.profile_conf_int(f, X, T, **data) for f in (own, fit)), rtol=1e-7)
    for cv in ("alo", 4):
        found = jaxreg.glm_cv(X, T, LOGIT, LAMS, cv), jaxreg.logistic_cv(X, T, LAMS, cv)
        assert_allclose(found[0].scores, found[1].scores, rtol=1e-5)


def test_derivatives_through_a_family(x64):
    def read(step):
        fit = jaxreg.glm(X, Y + step * OFFSET, HUBER, 0.05 + step)
        return fit.coef.sum() + fit.stderr.sum() + fit.null_deviance / 40

    assert_allclose(jax.grad(read)(0.0), (read(1e-6) - read(-1e-6)) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda eta, y: jnp.log1p((y - eta) ** 2),
        lambda eta, y: jnp.minimum((y - eta) ** 2, 4),
        lambda eta, y: (y - eta) ** 2 + jnp.sin(9 * eta) / 20,
        lambda eta, y: -((y - eta) ** 2),
        lambda eta, y: jnp.abs(y - eta),
    ],
    ids=["cauchy", "truncated", "rippled", "concave", "absolute"],
)
def test_a_loss_that_is_not_convex_is_refused(loss):
    with pytest.raises(FitError, match="not convex") as caught:
        jaxreg.glm_path(X, Y, loss, [1.0, 0.0])
    assert caught.value.status == Status.NOT_CONVEX


def test_a_loss_with_a_domain(x64):
    gamma = Family(lambda eta, y: y * eta - jnp.log(eta * y), mean=lambda eta: 1 / eta)
    y = np.exp(Y / 3)
    fits = jax.vmap(lambda y: jaxreg.glm(X, y, gamma, inference=False))(np.stack([y, y - y[0]]))
    assert fits.status.tolist() == [Status.OK, Status.NOT_FINITE]
    assert np.isnan(fits.coef[1]).all()
    assert np.abs(A.T @ (y - fits.predict(X)[0])).max() < 1e-9

    fit = jaxreg.glm(X, y, gamma)
    far = X.mean(0) + (0.01 - fit.linear_predictor(X).mean()) * fit.coef / (fit.coef**2).sum()
    lower, upper = fit.predict_interval(far[None])[0]
    assert 0 < lower < 100
    assert np.isnan(upper)


def test_a_best_fit_beyond_the_domain_is_not_returned():
    with pytest.raises(FitError, match="NaN or infinite"):
        jaxreg.glm(X, Y, lambda eta, y: (y - eta) ** 2 + 0 * jnp.sqrt(4 - eta))


@pytest.mark.parametrize("family", [PROBIT, LOGIT], ids=["probit", "logit"])
@pytest.mark.parametrize("intercept", [True, False])
def test_separation_under_a_family(family, intercept):
    is_rare = (T > 0) & (np.arange(40) < 9)
    with pytest.raises(SeparationError, match=r"X: 4\."):
        jaxreg.glm(np.column_stack([X[:, :4], is_rare]), T, family, intercept=intercept)
    with pytest.raises(SeparationError):
        jaxreg.glm(X, X[:, 1] > X[:, 2], family, intercept=intercept)


def test_a_loss_that_is_flat_at_its_minimum():
    with pytest.raises(SeparationError):
        jaxreg.glm(X, np.sign(X[:, 1] - X[:, 2]), lambda eta, y: jax.nn.relu(1 - y * eta) ** 2)


def test_one_lam_of_a_path_fails_alone():
    with pytest.warns(FitWarning, match="separated"):
        path = jaxreg.glm_path(X, X[:, 1] > X[:, 2], LOGIT, np.r_[LAMS[:-1], 0])
    assert path.status.tolist() == [Status.OK] * 9 + [Status.SEPARATED]
    with pytest.raises(FitError, match="only one class"):
        jaxreg.glm(X, np.ones(40), LOGIT, 1.0)


GAMMA = Family(lambda eta, y: y * jnp.exp(-eta) + eta, mean=jnp.exp)


@pytest.mark.parametrize("size", [1e-9, 1e5, 1e15])
def test_gamma_regression_at_any_size_of_y(size, bound):
    y = np.exp(Y / 3)
    expected = sm.GLM(y, A, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-14)
    fit = jaxreg.glm(jnp.asarray(X), size * y, GAMMA)
    assert error(fit.coef, expected.params[1:]) < bound
    assert_allclose(
        [fit.deviance, fit.null_deviance], [expected.deviance, expected.null_deviance], bound
    )


@pytest.mark.parametrize(
    "y", [1000 * Y, Y / 10 + 20 * (-1) ** np.arange(40)], ids=["wide", "split"]
)
def test_hubers_loss_with_few_rows_in_its_bend(y):
    fit = jaxreg.glm(X, y, optax.huber_loss, inference=False)
    assert np.abs(A.T @ (y - fit.predict(X)).clip(-1, 1)).max() < 1e-7


@pytest.mark.filterwarnings("ignore:The best λ is at the end")
def test_a_sharp_loss_is_scored_by_folds():
    assert jaxreg.glm_cv(X, 1000 * Y, HUBER, LAMS).method == "folds"
    with pytest.raises(ValueError, match="too sharply"):
        jaxreg.glm_cv(X, 1000 * Y, HUBER, LAMS, "alo")


@pytest.mark.parametrize("size", [0.01, 1, 10])
def test_robust_diagnostics_ignore_the_scale_of_the_loss(size):
    for outlier in (0, 100):
        y = size * (Y + outlier * (np.arange(40) == 7))
        checks = jaxreg.diagnose(jaxreg.glm(X, y, HUBER, cov_type="hc0"), X, y)
        assert (
            "Outliers, with their studentised residuals: row 7 (" in str(checks.findings)
        ) == bool(outlier)
        assert checks.trend.pvalue > 0.01


def test_a_changed_constant_is_noticed():
    settings = {"aim": 0.0}
    family = Family(lambda eta, y: (eta - y - settings["aim"]) ** 2)
    first = jaxreg.glm(X, Y, family, inference=False)
    settings["aim"] = 2.0
    second = jaxreg.glm(X, Y, family, inference=False)
    with pytest.raises(ValueError, match="mean="):
        second.predict(X)
    assert_allclose(second.intercept, first.intercept + 2)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("gaussian", "use ols or ridge"),
        (None, "pass 'binomial', 'poisson'"),
        (lambda eta, y: np.exp(eta) - y * eta, "jax.numpy"),
        (lambda eta, y: eta if eta > y else y, "jnp.where"),
        (lambda eta: eta**2, "function of η and y"),
        (lambda eta, y: WEIGHTS * (eta - y) ** 2, "one number for one row"),
        ("binomial", "classes"),
    ],
)
def test_bad_families_are_named(family, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.glm(X, COUNTS, family)


def test_a_traced_constant_is_refused():
    with pytest.raises(ValueError, match="is tracing"):
        jax.grad(lambda c: jaxreg.glm(X, Y, lambda eta, y: (c * eta - y) ** 2).coef.sum())(1.0)
