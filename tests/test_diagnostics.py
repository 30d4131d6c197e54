import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import FITS, make_data
from statsmodels.stats import diagnostic, outliers_influence, stattools

import jaxreg

X, Y = make_data()
A = sm.add_constant(X)


def test_a_linear_fit_against_statsmodels():
    found, other = jaxreg.diagnose(jaxreg.ols(X, Y), X, Y), sm.OLS(Y, A).fit()
    influence = other.get_influence()
    reset = diagnostic.linear_reset(other, power=2, use_f=True)
    for value, expected in [
        (found.residuals, other.resid),
        (found.deviance, other.resid),
        (found.fitted, other.fittedvalues),
        (found.leverage, influence.hat_matrix_diag),
        (found.standardized, influence.resid_studentized_internal),
        (found.studentized, influence.resid_studentized_external),
        (found.cooks, influence.cooks_distance[0]),
        (found.vif, [outliers_influence.variance_inflation_factor(A, j) for j in range(1, 6)]),
        (found.condition_number, np.linalg.cond(np.corrcoef(X.T)) ** 0.5),
        (found.breusch_pagan.pvalue, diagnostic.het_breuschpagan(other.resid, A)[1]),
        (found.durbin_watson, stattools.durbin_watson(other.resid)),
        (found.normality.pvalue, stattools.jarque_bera(other.resid)[1]),
        (found.trend.pvalue, reset.pvalue),
    ]:
        assert_allclose(value, expected, rtol=1e-9)


def test_a_logistic_fit_against_statsmodels():
    X, y = make_data("logistic")
    data = {"weights": 1.0 + np.arange(40) % 3, "offset": np.cos(np.arange(40))}
    found = jaxreg.diagnose(jaxreg.logistic(X, y, **data), X, y, **data)
    family = sm.families.Binomial()
    model = sm.GLM(y, sm.add_constant(X), family, data["offset"], var_weights=data["weights"])
    other = model.fit(model.fit(tol=1e-14).params, tol=1e-14)
    leverage = other.get_hat_matrix_diag(observed=False)
    assert_allclose(found.residuals, y - other.fittedvalues, rtol=1e-8)
    assert_allclose(found.pearson, other.resid_pearson, rtol=1e-8)
    assert_allclose(found.deviance, other.resid_deviance, rtol=1e-8)
    assert_allclose(found.leverage, leverage, rtol=1e-8)
    assert_allclose(found.cooks, (other.resid_pearson / (1 - leverage)) ** 2 * leverage / 6, 1e-8)
    assert (found.breusch_pagan, found.normality) == (None, None)


@pytest.mark.parametrize("model", FITS)
def test_a_weight_of_zero_deletes_the_row(model):
    X, y = make_data(model)
    kept = np.arange(40) % 7 != 3
    expected = jaxreg.diagnose(FITS[model](X[kept], y[kept], 0.0), X[kept], y[kept])
    X[~kept] = np.nan
    found = jaxreg.diagnose(FITS[model](X, y, 0.0, weights=kept), X, y, weights=kept)
    assert np.isnan(found.studentized[~kept]).all()
    for value, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(value[kept] if np.shape(value) == (40,) else value, other, rtol=1e-7)


def test_several_targets_and_penalised_leverage():
    targets, lams = np.column_stack([Y, np.cos(Y)]), np.array([0.0, 7.0])
    fit = jaxreg.ridge(X, targets, lams)
    found = jaxreg.diagnose(fit, X, targets)
    hat = A @ np.linalg.solve(A.T @ A + np.diag([0, 7, 7, 7, 7, 7]), A.T)
    assert_allclose(found.leverage[:, 1], np.diag(hat), rtol=1e-10)
    expected = jaxreg.diagnose(jaxreg.ols(X, Y), X, Y)
    for value, other in zip(*map(jax.tree.leaves, (found.target(0), expected)), strict=True):
        assert_allclose(value, other, rtol=1e-9)
    assert "rows" in str(found)


def test_the_tests_keep_their_level_under_vmap(x64):
    def pvalues(y):
        found = jaxreg.diagnose(jaxreg.ols(X, y), X, y)
        return found.durbin_watson_pvalue, found.trend.pvalue, found.breusch_pagan.pvalue

    responses = X.sum(axis=1) + np.random.default_rng(0).normal(size=(4000, 40))
    assert_allclose((np.array(jax.vmap(pvalues)(responses)) < 0.1).mean(axis=1), 0.1, atol=0.02)


def test_under_jit_in_float32_and_with_other_data():
    cooks = jax.jit(lambda fit, X, y: jaxreg.diagnose(fit, X, y).cooks)
    fit = jaxreg.ols(X, Y)
    assert_allclose(cooks(fit, X, Y), jaxreg.diagnose(fit, X, Y).cooks, rtol=2e-3)
    assert np.isnan(cooks(fit, X, Y[::-1])).all()


def changed(array, index, change=1e-6):
    array = array.copy()
    array[index] += change
    return array


@pytest.mark.parametrize(
    ("X2", "y2", "options", "message"),
    [
        (X[:-1], Y[:-1], {}, "it had 40 rows"),
        (changed(X, (3, 2)), Y, {}, "column 2 of X differs"),
        (X[:, ::-1], Y, {}, "column 0 of X differs"),
        (X, changed(Y, 5), {}, "y or the offset differs"),
        (X, Y[::-1], {}, "another order"),
        (X, changed(Y, 5, np.nan), {}, "y is NaN in row 5"),
        (X, Y, {"weights": np.full(40, 2.0)}, "weights differ"),
        (X, Y, {"offset": np.ones(40)}, "offset differs"),
    ],
)
def test_other_data_is_noticed(X2, y2, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.diagnose(jaxreg.ols(X, Y), X2, y2, **options)


def test_the_same_data_is_accepted():
    frame = pd.DataFrame(X * [1e-9, 1, 1, 1e9, 1] + [0, 1.7e12, 0, 0, 0], columns=list("abcde"))
    expected = jaxreg.diagnose(jaxreg.ols(frame, Y), frame, Y).cooks
    shuffled = frame.iloc[::-1, ::-1]
    assert_allclose(jaxreg.diagnose(jaxreg.ols(frame, Y), shuffled, Y[::-1]).cooks[::-1], expected)
    with pytest.raises(ValueError, match="pass weights= again"):
        jaxreg.diagnose(jaxreg.ols(X, Y, weights=np.ones(40)), X, Y)


def test_the_report_names_each_fault_and_its_rows():
    rng = np.random.default_rng(0)
    X, errors = rng.normal(size=(300, 2)), rng.normal(size=300)

    def report(X, y):
        return " ".join(str(jaxreg.diagnose(jaxreg.ols(X, y), X, y)).split())

    signal = 3 * X[:, 0]
    assert report(X, signal + errors).startswith("Nothing looks wrong")
    assert "bend" in report(X, signal + X[:, 0] ** 2 + errors)
    assert "variance changes" in report(X, signal + errors * np.exp(X[:, 1]))
    assert "not normal" in report(X, signal + np.exp(errors))
    assert "neighbouring rows" in report(X, signal + errors.cumsum())
    assert "residuals: row 17 (" in report(X, changed(signal + errors, 17, 1e12))
    remote = report(changed(X, (40, 0), 30), signal + errors)
    assert "Cook's distance: row 40 (" in remote
    assert "leverage: row 40 (" in remote
    assert "VIF: columns 'x" in report(X @ [[1, 1], [0, 0.01]], signal + errors)
    for exact in (np.ones(300), X @ [1.1, 2.3] + 0.1):
        assert report(X, exact).endswith("every row, which leaves no residuals to check.")


def test_an_offset_that_the_columns_span_changes_nothing():
    offset = 3 * X[:, 0]
    found = jaxreg.diagnose(jaxreg.ols(X, Y, offset=offset), X, Y, offset=offset)
    expected = jaxreg.diagnose(jaxreg.ols(X, Y), X, Y)
    for value, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(value, other, rtol=1e-9)
