"""Multiway cluster-robust inference."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg


def test_two_way_clusters_match_r_sandwich():
    index = np.arange(96)
    firm, year = np.divmod(index, 8)
    x = np.sin(index**2)
    y = x + np.cos(3 * firm) * (1 + x) + np.sin(2 * year) + np.cos(index**3)
    fit = jaxreg.ols(x, y, clusters=pd.DataFrame({"firm": firm + 10**17, "year": year}))
    # sqrt(diag(sandwich::vcovCL(lm(y ~ x), cluster = ~ firm + year)))
    assert_allclose(fit.stderr, [0.333146435164523, 0.291167749922603], rtol=1e-9)
    assert_allclose(fit.pvalue, 2 * stats.t.sf(np.abs(fit.statistic), 7))
    assert "firm (12 clusters) and year (8 clusters)" in str(fit.summary())


def make_panel(rng, firm_count=12, year_count=8):
    firm, year = np.divmod(np.arange(firm_count * year_count), year_count)
    x, noise = rng.normal(size=(2, firm_count))[:, firm] + rng.normal(size=(2, len(firm)))
    return x, noise, firm, year


def test_multiway_covariance_is_the_inclusion_exclusion_sum():
    x, y, firm, year = make_panel(np.random.default_rng(0))
    year = year // 2
    for fit_model, response in ((jaxreg.ols, y), (jaxreg.logistic, y > 0)):
        by_firm, by_year, by_cell, by_both = (
            fit_model(x, response, clusters=labels).cov
            for labels in (firm, year, 4 * firm + year, np.column_stack([firm, year]))
        )
        assert_allclose(by_both, by_firm + by_year - by_cell, rtol=1e-9)


def test_formula_clusters_are_variables_and_cells():
    x, y, firm, year = make_panel(np.random.default_rng(0))
    data = pd.DataFrame({"x": x, "y": y, "firm": firm, "year": year // 2})
    two_way = jaxreg.formula.ols("y ~ x", data, clusters="firm + year")
    assert_allclose(two_way.cov, jaxreg.ols(x, y, clusters=data[["firm", "year"]]).cov)
    assert two_way.cluster_counts.tolist() == [12, 4]
    assert jaxreg.formula.ols("y ~ x", data, clusters="firm:year").cluster_counts.tolist() == [48]
    with pytest.raises(ValueError, match="clusters"):
        jaxreg.formula.ols("y ~ x", data, clusters="firm - year")


def test_logistic_tests_and_intervals_use_cluster_degrees_of_freedom():
    x, y, firm, _ = make_panel(np.random.default_rng(1))
    fit = jaxreg.logistic(x, y > 0, weights=1.0 * (firm > 0), clusters=firm)
    assert_allclose(fit.pvalue, 2 * stats.t.sf(np.abs(fit.statistic), 10))
    assert_allclose(fit.conf_int()[:, 1] - fit.params, stats.t.ppf(0.975, 10) * fit.stderr)
    assert_allclose(fit.lr_pvalue, fit.pvalue[1])
    assert "(11 clusters)" in str(fit.summary())


def test_cluster_variance_that_is_rounding_error_is_nan():
    group = np.arange(40) % 2
    fit = jaxreg.ols(group, np.random.default_rng(2).normal(size=40), clusters=group)
    assert np.isnan([*fit.stderr, *fit.pvalue, fit.f_pvalue]).all()


def test_negative_multiway_variance_is_nan():
    firm, year = np.divmod(np.arange(16), 4)
    y = (-1.0) ** (firm + year)  # sums to 0 in every firm and year, but in no cell
    fit = jaxreg.ols(np.ones(16), y, intercept=False, clusters=np.column_stack([firm, year]))
    assert np.isnan([*fit.stderr, *fit.pvalue]).all()


def test_clustered_anova_holds_its_level():
    rng, pvalues = np.random.default_rng(3), []
    for _ in range(200):
        x, y, firm, _ = make_panel(rng, 25, 12)
        X = np.column_stack([x, rng.normal(size=len(x))])
        small, large = (jaxreg.ols(part, y, clusters=firm) for part in (X[:, 1], X))
        pvalues.append([jaxreg.anova(small, large).pvalue, jaxreg.ols(X, y).pvalue[1]])
    clustered, classical = (np.array(pvalues) < 0.05).mean(0)
    assert clustered < 0.11 < 0.2 < classical


@pytest.mark.parametrize("is_standardized", [False, True])
def test_robust_anova_matches_unnamed_columns(is_standardized):
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(60, 4)), rng.normal(size=60)
    X = stats.zscore(X) if is_standardized else X
    for fit_model, response in ((jaxreg.ols, y), (jaxreg.logistic, y > 0)):
        large = fit_model(X[:, :3], response, cov_type="hc1")
        for columns, added in (([0, 1], ["x2"]), ([2, 0], ["x1"]), ([1], ["x0", "x2"])):
            small = fit_model(X[:, columns], response, cov_type="hc1")
            assert_allclose(jaxreg.anova(small, large).pvalue, large.wald_test(added).pvalue)
        combined = fit_model(stats.zscore(X[:, 0] + X[:, 1]), response, cov_type="hc1")
        with pytest.raises(ValueError, match="cannot tell"):
            jaxreg.anova(combined, large)
