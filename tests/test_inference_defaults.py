"""Default standard errors and intervals hold their level, or are withheld."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import NoInferenceError
from jaxreg.messages import Message, Parameter
from jaxreg.status import InputError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 2))
Y = X[:, 0] + RNG.normal(size=80)
LABELS = 1.0 * (Y > 0)
COUNTS = RNG.poisson(np.exp(1 + X[:, 0] / 2)).astype(float)
TRIALS = RNG.integers(1, 9, 80).astype(float)
PROPORTIONS = RNG.binomial(TRIALS.astype(int), 0.4) / TRIALS


def test_custom_loss_inference_does_not_depend_on_its_scale():
    first, second = (
        jaxreg.glm(X, Y, lambda eta, y, scale=scale: scale * (eta - y) ** 2) for scale in (1, 100)
    )
    for fit in (first, second):
        assert_allclose(fit.stderr, jaxreg.ols(X, Y, cov_type="hc1").stderr, rtol=1e-7)
        assert_allclose(fit.r2, jaxreg.ols(X, Y).r2)
        assert np.isnan([fit.loglik, fit.aic, fit.bic]).all()
        assert "AIC" not in str(fit.summary())
    assert_allclose(first.lr_pvalue, second.lr_pvalue, rtol=1e-5)
    with pytest.raises(NoInferenceError, match="conf_int"):
        jaxreg.profile_conf_int(first, X, Y)


@pytest.mark.parametrize(
    ("family", "y", "weights", "expected"),
    [
        ("poisson", COUNTS, None, "classical"),
        ("poisson", COUNTS / (TRIALS / 3), TRIALS / 3, "classical"),
        ("poisson", COUNTS / 7, None, "hc1"),
        ("poisson", COUNTS * 1e-9, None, "hc1"),
        ("poisson", COUNTS, TRIALS / 3.7, "hc1"),
        ("binomial", PROPORTIONS, TRIALS, "classical"),
        ("binomial", PROPORTIONS, None, "hc1"),
        ("binomial", LABELS, TRIALS / 3, "hc1"),
        ("multinomial", np.arange(80) % 3, TRIALS, "classical"),
        ("multinomial", np.arange(80) % 3, TRIALS / 3, "hc1"),
    ],
)
def test_default_covariance_depends_on_whether_data_is_counts(family, y, weights, expected):
    fit = jaxreg.glm(X, y, family, weights=weights)
    assert fit.cov_type == expected
    assert_allclose(fit.stderr, jaxreg.glm(X, y, family, weights=weights, cov_type=expected).stderr)
    assert np.isnan([fit.aic, fit.bic]).all() == (expected == "hc1")


def test_firth_cv_and_streamed_fits_share_the_default():
    for weights, expected in ((TRIALS, "classical"), (TRIALS / 3, "hc1")):
        assert jaxreg.logistic(X, LABELS, weights=weights, firth=True).cov_type == expected
        assert jaxreg.logistic_cv(X, LABELS, weights=weights).fit.cov_type == expected
        batches = [(X[:40], LABELS[:40], TRIALS[:40]), (X[40:], LABELS[40:], weights[40:])]
        streamed = jaxreg.stream.logistic(batches.__iter__)
        in_memory = jaxreg.logistic(X, LABELS, weights=np.r_[TRIALS[:40], weights[40:]])
        assert streamed.cov_type == expected
        assert_allclose([*streamed.stderr, streamed.aic], [*in_memory.stderr, in_memory.aic], 1e-6)


def test_estimator_weights_do_not_shrink_standard_errors():
    def get_stderr(scale, **options):
        model = jaxreg.sklearn.LogisticRegression(alpha=0, **options)
        return model.fit(X, LABELS, sample_weight=np.full(80, scale)).fit_.stderr

    assert_allclose(get_stderr(0.5), get_stderr(100.5), rtol=1e-6)
    assert_allclose(get_stderr(1, class_weight={0: 50, 1: 50}), get_stderr(0.5), rtol=0.03)


def test_each_batch_element_gets_the_default_of_its_own_values(x64):
    responses = np.stack([COUNTS, COUNTS / 7])
    batch = jax.jit(jax.vmap(lambda y: jaxreg.glm(X, y, "poisson")))(responses)
    assert batch.cov_type == "auto"
    for index, y in enumerate(responses):
        actual = jax.tree.map(lambda leaf, index=index: np.asarray(leaf)[index], batch)
        expected = jaxreg.glm(X, y, "poisson")
        assert actual.cov_type == expected.cov_type
        for name in ("stderr", "lr", "aic"):
            assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-7)
            assert_allclose(getattr(batch, name)[index], getattr(expected, name), rtol=1e-7)


def test_intervals_for_continuous_poisson_data_hold_their_level():
    rng, is_covered = np.random.default_rng(1), []
    for _ in range(200):
        x = rng.normal(size=200)
        fit = jaxreg.glm(x, 1000 * np.exp(x / 2) * rng.gamma(4, size=200), "poisson")
        is_covered.append(abs(fit.coef[0] - 0.5) < np.ptp(fit.conf_int()[1]) / 2)
    assert 0.89 < np.mean(is_covered) < 0.99


def test_diagnostics_of_continuous_poisson_data_do_not_depend_on_its_units():
    first, second = (
        jaxreg.diagnose(jaxreg.glm(X, y, "poisson"), X, y) for y in (COUNTS / 7, COUNTS * 1000.1)
    )
    for name in ("standardized", "studentized", "cooks"):
        assert_allclose(getattr(first, name), getattr(second, name), rtol=1e-6)
    assert_allclose(first.trend.pvalue, second.trend.pvalue, rtol=1e-6)
    assert first.findings == second.findings
    quasi = sm.GLM(COUNTS / 7, sm.add_constant(X), sm.families.Poisson()).fit(scale="X2", tol=1e-13)
    assert_allclose(first.cooks, quasi.get_influence().cooks_distance[0], rtol=1e-5)


def test_deviance_without_a_saturated_model_is_nan():
    family = jaxreg.Family(lambda eta, y: y * jnp.exp(-eta) + eta, jnp.exp)
    fit = jaxreg.glm(X, COUNTS, family)
    assert np.isnan([fit.deviance, fit.null_deviance, fit.r2]).all()
    assert "no deviance" in str(fit.summary())
    diagnostics = jaxreg.diagnose(fit, X, COUNTS)
    assert np.array_equal(np.isnan(diagnostics.deviance), COUNTS == 0)
    assert np.isfinite(diagnostics.studentized).all()


@pytest.mark.parametrize(
    "make_fit",
    [
        lambda: jaxreg.ridge(X, Y, 5.0),
        lambda: jaxreg.stream.ridge(lambda: iter([(X, Y)]), 5.0),
        lambda: jaxreg.ridge_cv(X, Y).fit,
        lambda: jaxreg.logistic(X, LABELS, 0.1),
    ],
    ids=["ridge", "stream", "cv", "logistic"],
)
def test_penalized_intervals_need_allow_bias(make_fit):
    fit = make_fit()
    for get_interval in (fit.conf_int, lambda **o: fit.predict_interval(X, kind="mean", **o)):
        with pytest.raises(NoInferenceError, match="allow_bias=True"):
            get_interval()
        assert np.isfinite(get_interval(allow_bias=True)).all()
    assert fit.to_frame().filter(regex="lower|upper").isna().all(axis=None)
    assert_allclose(fit.to_frame(allow_bias=True)["lower"], fit.conf_int(allow_bias=True)[:, 0])
    assert "97.5%" not in str(fit.summary())
    assert "97.5%" in str(fit.summary(allow_bias=True))
    assert fit.classes is not None or np.isfinite(fit.predict_interval(X)).all()


@pytest.mark.parametrize("allow_bias", [False, True])
def test_penalized_plots_draw_intervals_only_with_allow_bias(allow_bias):
    fit, (first, second) = jaxreg.ridge(X, Y, 5.0), Figure().subplots(2)
    jaxreg.plot.coefficients(fit, allow_bias=allow_bias, ax=first)
    assert len(first.collections) == allow_bias
    labels = jaxreg.plot.fit(
        fit, X, Y, allow_bias=allow_bias, ax=second
    ).get_legend_handles_labels()
    assert ("95% for the mean" in labels[1]) == allow_bias
    assert "95% for a new observation" in labels[1]


def test_penalized_bootstrap_interval_needs_allow_bias():
    draws = jaxreg.bootstrap(jaxreg.ridge(X, Y, 5.0), X, Y, 20)
    with pytest.raises(NoInferenceError, match="allow_bias=True"):
        draws.conf_int()
    assert np.isfinite(draws.conf_int(allow_bias=True)).all()


@pytest.mark.parametrize(
    ("family", "y", "name"), [("binomial", LABELS, "odds_ratio"), ("poisson", COUNTS, "rate_ratio")]
)
def test_ratios_have_their_own_intervals(family, y, name):
    fit = jaxreg.glm(X, y, family)
    assert_allclose(fit.to_frame()[[f"{name}_lower", f"{name}_upper"]], np.exp(fit.conf_int()))
    header, _, row, _ = fit.summary().tables[0].rows
    cells = dict(zip(header, row, strict=True))
    assert_allclose(float(cells["ratio 2.5%"]), np.exp(float(cells["coef 2.5%"])), rtol=1e-3)


def test_poisson_summary_reports_overdispersion():
    y = 10 * COUNTS
    expected = sm.GLM(y, sm.add_constant(X), sm.families.Poisson()).fit(scale="X2").scale
    summary = jaxreg.glm(X, y, "poisson").summary()
    assert f"Pearson dispersion {expected:.3g}" in str(summary)
    rendered = summary.map_notes(lambda note: Message(note).map_parts(map_parameter=lambda _: "?"))
    assert "too small; use ?." in str(rendered)


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"cov_type": "hc9"}, "cov_type"),
        ({"weights": [1, 2]}, "weights"),
        ({"lam": 1.0, "firth": True}, "firth"),
        ({"max_iter": -1}, "max_iter"),
    ],
)
def test_bad_options_carry_their_parameter(options, parameter):
    with pytest.raises(InputError) as caught:
        jaxreg.logistic(X, LABELS, **options)
    assert caught.value.message.find_part(Parameter).name == caught.value.parameter == parameter


def test_padded_shards_cannot_be_fitted_without_their_weights(monkeypatch):
    # Another process has 8 rows, so this one's 5 are padded.
    monkeypatch.setattr(
        "jaxreg.distributed.multihost_utils.process_allgather",
        lambda own: np.array([own, [8, own[1]]]),
    )
    *arrays, weights = jaxreg.shard_rows(X[:5], Y[:5])
    assert_allclose(jaxreg.ols(*arrays, weights=weights).coef, jaxreg.ols(X[:5], Y[:5]).coef, 1e-3)
    with pytest.raises(ValueError, match="y is NaN in row 5"):
        jaxreg.ols(*arrays)
