"""Standard errors, tests and intervals, against statsmodels and mpmath."""

import pickle

import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from reference import FITS, TALL, WIDE, exact_stderr, make_data
from scipy import stats

import jaxreg
from jaxreg import FitWarning, NoInferenceError

RNG = np.random.default_rng(1)
WEIGHTS, OFFSET = RNG.integers(1, 5, 40).astype(float), RNG.normal(size=40) / 2
CLUSTERS = np.arange(40) % 9
UNPENALISED = {"ridge": jaxreg.ols, "logistic": jaxreg.logistic}


def peer(model, X, y, weights=None, offset=None, intercept=True, **fitting):
    A, weights = (
        sm.add_constant(X) if intercept else X,
        np.ones(len(X)) if weights is None else weights,
    )
    if model == "ridge":
        return sm.WLS(y if offset is None else y - offset, A, weights).fit(**fitting)
    family = sm.families.Binomial()
    rough = sm.GLM(y, A, family, var_weights=weights, offset=offset)
    return rough.fit(rough.fit(tol=1e-14).params, tol=1e-14, **fitting)


@pytest.mark.parametrize(
    "options", [{}, {"weights": WEIGHTS, "offset": OFFSET}, {"intercept": False}]
)
@pytest.mark.parametrize("model", FITS)
def test_the_table_and_the_statistics_of_the_fit(model, options):
    X, y = make_data(model)
    fit, other = UNPENALISED[model](X, y, **options), peer(model, X, y, **options)
    pairs = [
        (fit.params, other.params),
        (fit.stderr, other.bse),
        (fit.statistic, other.tvalues),
        (fit.pvalue, other.pvalues),
        (fit.cov, other.cov_params()),
        (fit.conf_int(0.9), other.conf_int(0.1)),
        (fit.df_resid, other.df_resid),
        (fit.rank, len(other.params)),
    ]
    if model == "ridge":
        pairs += [
            (fit.sigma2, other.scale),
            (fit.sigma2_ml, other.ssr / 40),
            ((fit.r2, fit.r2_adj), (other.rsquared, other.rsquared_adj)),
            ((fit.f, fit.f_pvalue), (other.fvalue, other.f_pvalue)),
            ((fit.loglik, fit.aic, fit.bic), (other.llf, other.aic + 2, other.bic + np.log(40))),
        ]
    else:
        null = 80 * np.log(2)
        if options.get("intercept", True):
            null = peer(model, np.ones((40, 1)), y, **options | {"intercept": False}).deviance
        pairs += [
            ((fit.deviance, fit.null_deviance), (other.deviance, null)),
            (fit.lr_pvalue, stats.chi2.sf(null - other.deviance, 5)),
            (
                (fit.aic, fit.odds_ratios[0]),
                (other.deviance + 2 * fit.rank, np.exp(other.params[0])),
            ),
        ]
    for found, expected in pairs:
        assert_allclose(found, expected, rtol=1e-9)


def test_grouped_trials_equal_repeated_rows():
    X, _ = make_data("logistic")
    events = RNG.binomial(WEIGHTS.astype(int), 0.4)
    fit = jaxreg.logistic(X, events / WEIGHTS, weights=WEIGHTS)
    other = sm.GLM(
        np.c_[events, WEIGHTS - events], sm.add_constant(X), sm.families.Binomial()
    ).fit()
    assert_allclose([fit.loglik, fit.deviance], [other.llf, other.deviance], rtol=1e-10)
    outcomes = np.concatenate([np.arange(w) < k for k, w in zip(events, WEIGHTS, strict=True)])
    repeated = peer("logistic", X.repeat(WEIGHTS.astype(int), axis=0), outcomes)
    assert_allclose(fit.stderr, repeated.bse, rtol=1e-9)
    assert fit.df_resid == 34


@pytest.mark.parametrize("cov_type", ["hc0", "hc1", "hc2", "hc3", "cluster"])
@pytest.mark.parametrize("model", FITS)
def test_robust_covariance(model, cov_type):
    X, y = make_data(model)
    options = {"clusters": [f"g{c}" for c in CLUSTERS]} if cov_type == "cluster" else {}
    fit = UNPENALISED[model](X, y, weights=WEIGHTS, cov_type=cov_type, **options)
    # A logistic fit's sandwich is that of its last weighted least-squares step.
    mean = fit.predict(X)
    variance = mean * (1 - mean) if model == "logistic" else 1
    groups = {"cov_kwds": {"groups": CLUSTERS}} if options else {}
    kind = cov_type if options else cov_type.upper()
    other = peer("ridge", X, (y - mean) / variance, WEIGHTS * variance, cov_type=kind, **groups)
    factor = 34 / 39 if options and model == "logistic" else 1
    assert_allclose(fit.cov, factor * other.cov_params(), rtol=1e-7)
    slopes = fit.coef @ np.linalg.solve(fit.cov[1:, 1:], fit.coef)
    is_f_test = model == "ridge" or cov_type == "cluster"
    assert_allclose(fit.overall_test.statistic, slopes / (5 if is_f_test else 1), rtol=1e-9)
    assert cov_type != "cluster" or fit.overall_test.df_resid == 8


@pytest.mark.parametrize("cov_type", ["classical", "hc1", "cluster"])
@pytest.mark.parametrize("model", FITS)
def test_a_weight_of_zero_deletes_the_row(model, cov_type):
    X, y = make_data(model)
    kept = CLUSTERS != 4
    clusters = CLUSTERS if cov_type == "cluster" else None
    groups = {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS[kept]}}
    fitting = {"classical": {}, "hc1": {"cov_type": "HC0"}, "cluster": groups}[cov_type]
    other = peer(model, X[kept], y[kept], **fitting)
    X[~kept], y[~kept] = np.nan, np.nan
    fit = UNPENALISED[model](X, y, weights=1.0 * kept, cov_type=cov_type, clusters=clusters)
    factor = {"hc1": 36 / 30, "cluster": 30 / 35 if model == "logistic" else 1}.get(cov_type, 1)
    assert_allclose(fit.cov, factor * other.cov_params(), rtol=1e-8)
    assert (fit.n, fit.df_resid) == (36, 30)
    assert_allclose(fit.loglik, other.llf, rtol=1e-10)


@pytest.mark.parametrize("cov_type", ["classical", "hc3"])
@pytest.mark.parametrize("lam", [0.0, np.array([0.0, 3.0])], ids=["ols", "per target"])
def test_each_target_has_its_own_statistics(lam, cov_type):
    X, y = make_data()
    Y = np.column_stack([y, np.cos(y)])
    fit = jaxreg.ridge(X, Y, lam, cov_type=cov_type)
    for target, own in enumerate(np.broadcast_to(lam, 2)):
        one = jaxreg.ridge(X, Y[:, target], own, cov_type=cov_type)
        for name in ("stderr", "pvalue", "cov", "sigma2", "r2_adj", "f_pvalue", "bic", "edf"):
            assert_allclose(getattr(fit, name)[..., target], getattr(one, name), 1e-9, err_msg=name)
        interval = fit.conf_int(allow_bias=True)[:, target]
        assert_allclose(interval, one.conf_int(allow_bias=True), rtol=1e-9)
        assert_array_equal(fit.conf_int()[:, target], np.nan if one.lam else interval)
        assert_allclose(fit.predict_interval(X)[:, target], one.predict_interval(X), rtol=1e-9)
    assert str(fit.summary()).count("std. error") == 2


def test_tiny_p_values_keep_their_digits():
    X, y = make_data()
    fit = jaxreg.ols(X, y + 1e7 * X[:, 0])
    with mpmath.workdps(40):
        x = 34 / (34 + mpmath.mpf(fit.statistic[1]) ** 2)
        expected = float(mpmath.betainc(17, 0.5, 0, x, regularized=True))
    assert expected < 1e-200
    assert_allclose([fit.pvalue[1], fit.wald_test("x0").pvalue], expected, rtol=1e-9)
    assert 0 < fit.f_pvalue < 1e-200
    X, y = make_data("logistic")
    fit = jaxreg.logistic(X, y, weights=np.full(40, 150.0))
    assert fit.pvalue.min() < 1e-50
    assert_allclose(fit.pvalue, [float(mpmath.erfc(abs(z) / 2**0.5)) for z in fit.statistic], 1e-11)


@pytest.mark.parametrize("model", FITS)
def test_linear_hypotheses_and_nested_fits(model):
    X, y = make_data(model)
    fit, other = UNPENALISED[model](X, y), peer(model, X, y)
    rows, values = np.array([[1.0, 0, 2, 0, 0, 0], [0, 1, 0, -1, 0, 0]]), np.array([0.5, -0.1])
    test = fit.wald_test(rows, values)
    expected = other.wald_test((rows, values), scalar=True)
    assert_allclose([test.statistic, test.pvalue], [expected.statistic, expected.pvalue], 1e-9)

    small = UNPENALISED[model](X[:, :1], y)
    test = jaxreg.anova(small, fit)
    if model == "ridge":
        expected = other.compare_f_test(peer(model, X[:, :1], y))
        assert_allclose(
            test.statistic, fit.wald_test(pd.Index(fit.terms[2:])).statistic, rtol=1e-10
        )
    else:
        gain = peer(model, X[:, :1], y).deviance - other.deviance
        expected = gain, stats.chi2.sf(gain, 4), 4
    assert_allclose([test.statistic, test.pvalue, test.df], expected, rtol=1e-9)


def test_tests_that_do_not_hold_are_refused():
    X, y = make_data()
    small, large = jaxreg.ols(X[:, :1], y), jaxreg.ols(X, y)
    for first, second, message in [
        (large, small, "no more parameters"),
        (small, jaxreg.ols(X, y + 1), "different responses"),
        (small, jaxreg.ols(X, y, weights=WEIGHTS), "rows or weights"),
        (small, jaxreg.ridge(X, y, 1.0), "penalised"),
        (jaxreg.ols(y + X[:, 0] / 100, y), large, "does not contain"),
        (small, jaxreg.logistic(*make_data("logistic")), "not one of each"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxreg.anova(first, second)
    for fit, hypothesis, message in [
        (large, ["x1", "x1"], "dependent"),
        (large, "age", "no term 'age'"),
        (large, np.ones(5), "has 6 params"),
        (jaxreg.ridge(X, y, 1.0), "x1", "penalised"),
        (jaxreg.ols(X, y, clusters=CLUSTERS % 2), ["x1", "x2"], "outnumber the clusters"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.wald_test(hypothesis)


def test_intervals_and_distributions_of_new_observations():
    X, y = make_data()
    new, fit = 1.5 * X, jaxreg.ols(X, y, weights=WEIGHTS)
    other = peer("ridge", X, y, WEIGHTS).get_prediction(sm.add_constant(new), weights=WEIGHTS)
    assert_allclose(fit.predict_interval(new, 0.8, kind="mean"), other.conf_int(alpha=0.2), 1e-10)
    assert_allclose(fit.predict_interval(new, weights=WEIGHTS), other.conf_int(obs=True), 1e-10)
    for plug_in, expected in [
        (False, stats.t(34, other.predicted_mean, other.se_obs)),
        (True, stats.norm(other.predicted_mean, np.sqrt(fit.sigma2_ml / WEIGHTS))),
    ]:
        found = fit.predictive(new, weights=WEIGHTS, plug_in=plug_in)
        assert_allclose(found.log_density(y), expected.logpdf(y), rtol=1e-10)
        assert_allclose(found.cdf(y), expected.cdf(y), rtol=1e-10)
        tails = [[0], [1e-9], [0.3], [1]]
        assert_allclose(found.quantile(tails), expected.ppf(tails), rtol=1e-9)
    with pytest.raises(ValueError, match="Pass weights for the new rows"):
        fit.predict_interval(new)
    with pytest.raises(ValueError, match="level is 95"):
        fit.conf_int(95)


def test_intervals_for_probabilities():
    X, y = make_data("logistic")
    fit = jaxreg.logistic(X, y, offset=OFFSET)
    other = peer("logistic", X, y, offset=OFFSET).get_prediction(sm.add_constant(X), offset=OFFSET)
    assert_allclose(fit.predict_interval(X, offset=OFFSET), other.conf_int(), rtol=1e-9)
    with pytest.raises(ValueError, match="predict_proba"):
        fit.predictive(X, OFFSET)


@pytest.mark.parametrize(
    ("shape", "penalty"), [(TALL, "plain"), (TALL, "tikhonov"), (WIDE, "plain")]
)
@pytest.mark.parametrize("model", FITS)
def test_a_penalised_fit_has_a_sampling_covariance_and_no_p_values(model, shape, penalty):
    X, y = make_data(model, shape)
    n, p = shape
    L = np.eye(p) if penalty == "plain" else np.diff(np.eye(p), n=2, axis=0)
    fit = FITS[model](X, y, 0.3, **({} if penalty == "plain" else {"tikhonov": L}))
    A, mean = sm.add_constant(X), fit.predict(X)
    information = A.T * (mean * (1 - mean) if model == "logistic" else 1) @ A
    added = np.pad(0.3 * L.T @ L, (1, 0)) * (2 * n if model == "logistic" else 1)
    inverse = np.linalg.inv(information + added)
    edf = np.trace(inverse @ information)
    sigma2 = ((y - mean) ** 2).sum() / (n - edf) if model == "ridge" else 1
    assert_allclose([fit.edf, fit.df_resid, fit.sigma2], [edf, n - edf, sigma2], rtol=1e-8)
    assert_allclose(fit.cov, sigma2 * inverse @ information @ inverse, rtol=1e-7, atol=1e-13)
    assert np.isnan([*fit.pvalue, *fit.statistic, fit.overall_test.pvalue]).all()
    text = str(fit.summary())
    assert "p-value " not in text
    assert "p =" not in text
    assert "leave out the bias" in text


@pytest.mark.parametrize("model", FITS)
def test_only_identified_parameters_have_standard_errors(model):
    X, y = make_data(model)
    X[:, 2:] = np.arange(40)[:, None] % 3 == np.arange(3)
    X[:, 0] += 1e9
    with pytest.warns(FitWarning, match="2, 3, 4"):
        fit = UNPENALISED[model](X, y)
    other = peer(model, X[:, :4] - [1e9, 0, 0, 0], y)
    assert np.isnan(fit.stderr).tolist() == [True, False, False, True, True, True]
    assert_allclose(fit.stderr[1:3], other.bse[1:3], rtol=1e-9)
    assert (fit.rank, fit.df_resid) == (5, 35)
    assert_allclose(fit.wald_test([0, 0, 0, 1, 0, -1]).pvalue, other.pvalues[3], rtol=1e-8)
    assert_allclose(fit.predict_interval(X, kind="mean"), other.get_prediction().conf_int(), 1e-8)
    assert np.isnan(fit.predict_interval(X * [1, 1, 0, 0, 0])).all()


def test_duplicate_and_constant_columns():
    X, y = make_data()
    for column, unknown in [(3 * X[:, 1], [2, 4]), (0.1, [0, 4]), (0.0, [4])]:
        X[:, 3] = column
        with pytest.warns(FitWarning):
            fit = jaxreg.ols(X, y)
        assert np.flatnonzero(np.isnan(fit.stderr)).tolist() == unknown
        assert_allclose(fit.stderr[1], peer("ridge", np.delete(X, 3, 1), y).bse[1], rtol=1e-10)


HARD = {
    "offsets": lambda X: X + np.array([1.7e12, 0, -1e9, 0, 0]),
    "units": lambda X: X * [1e-40, 1, 1e60, 1e-5, 1e9],
    "polynomial": lambda X: (60 + 3 * X[:, :1]) ** np.arange(1, 6),
    "integers": lambda X: (X * 1e8).astype(np.int64),
}


@pytest.mark.parametrize("kind", [*HARD, "weights"])
@pytest.mark.parametrize("model", FITS)
def test_hard_designs_keep_their_digits(model, kind):
    X, y = make_data(model)
    weights = WEIGHTS / 7
    if kind == "weights":
        weights = 10.0 ** np.linspace(12, -4, 40) if model == "ridge" else np.where(y, 1e-11, 1.0)
    else:
        X = HARD[kind](X)
    default = UNPENALISED[model](X, y, weights=weights)
    assert default.cov_type == ("classical" if model == "ridge" else "hc1")
    fit = UNPENALISED[model](X, y, weights=weights, cov_type="classical")
    params, stderr = exact_stderr(model, X, y, weights)
    assert_allclose(fit.params, params, rtol=1e-14 if model == "ridge" else 1e-9)
    assert_allclose(fit.stderr, stderr, rtol=1e-9)


def test_large_ill_conditioned_data_with_large_residuals_is_exact():
    x = np.arange(21.0)
    X = np.tile(x[:, None] ** np.arange(1, 6), (2000, 1))
    # A sixth difference is orthogonal to every polynomial of degree five.
    noise = 1e6 * np.resize([1, -6, 15, -20, 15, -6, 1], len(X))
    fit = jaxreg.ols(X, 1 + X.sum(axis=1) + noise)
    assert_allclose(fit.params, 1, rtol=1e-12)
    assert_allclose(fit.deviance, (noise**2).sum(), rtol=1e-12)


def test_fits_with_nothing_left_over():
    X, y = make_data()
    fit = jaxreg.ols(X, y, weights=np.arange(40) < 6)
    assert (fit.df_resid, fit.loglik) == (0, np.inf)
    assert np.isnan([*fit.stderr, *fit.pvalue, fit.sigma2, fit.f, fit.r2_adj]).all()
    flat = jaxreg.ols(X, np.full(40, 0.3))
    assert_array_equal(flat.stderr, 0)
    assert np.isnan([flat.r2, flat.f]).all()
    assert "Least squares" in str(fit.summary()) + str(flat.summary())
    X[:, 0] = np.arange(40) == 7
    with pytest.warns(FitWarning, match="leverage 1"):
        assert np.isnan(jaxreg.ols(X, y, cov_type="hc3").stderr).all()


def test_when_there_is_no_inference(monkeypatch):
    X, y = make_data()
    monkeypatch.setattr(jaxreg.inputs, "MAX_INFERENCE_COLUMNS", 4)
    path = jaxreg.ridge_path(X, y, np.arange(10.0))
    for fit in (jaxreg.ols(X, y), jaxreg.ols(X, y, inference=False), path[0]):
        with pytest.raises(NoInferenceError, match="inference=True"):
            fit.summary()
    assert jaxreg.ols(X, y, inference=True).stderr.shape == (6,)
    assert jaxreg.ols(X, y, cov_type="HC1").cov_type == "hc1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "hac"}, "choose one of"),
        ({"cov_type": "cluster"}, "go together"),
        ({"cov_type": "hc1", "clusters": CLUSTERS}, "go together"),
        ({"cov_type": "hc1", "inference": False}, "inference is False"),
        ({"clusters": CLUSTERS[:5]}, "one label per row"),
        ({"clusters": np.ones(40)}, "at least two"),
        ({"clusters": np.where(CLUSTERS == 2, np.nan, CLUSTERS)}, "missing in row 2"),
        ({"clusters": ["a", None] + ["b"] * 38}, "clusters is missing in row 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.ols(*make_data(), **options)


def test_the_summary_keeps_names_as_text_and_survives_pickling():
    X, y = make_data("logistic")
    frame = pd.DataFrame(X, columns=["<script>", "a & b", "c", "d", "e"])
    fit = pickle.loads(pickle.dumps(jaxreg.logistic(frame, np.where(y, "<b>", "<a>"))))
    page = fit.summary()._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page
    lines = str(fit.summary()).splitlines()
    assert len({len(line) for line in lines[2:9]}) == 1
    assert lines[4].split()[:2] == ["<script>", f"{fit.coef[0]:#.5g}"]
