"""Formulas, against statsmodels and against the array calls."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from reference import LAMS, make_table
from sklearn.model_selection import LeaveOneGroupOut

import jaxreg
from jaxreg import formula

DATA = make_table().assign(flag=lambda data: data.k > 2)
NEW = DATA.iloc[[40, 3, 9]]
FIVE = "x + g + z + k"  # most tests share its five columns, and so their compilations


@pytest.mark.parametrize(
    "right",
    [
        "g * x",
        "g / x",
        "I(z > 0) / x + z + k",
        "x:flag + g + z",
        "flag + g + x - 1",
        "C(k) + I(x**2) + np.log(x)",
        "bs(x, df=4) + center(z)",
        "cr(x, df=3, constraints='center') + standardize(z) + I(z > 0)",
        "C(g, Sum) + C(k, Treatment(reference=3))",
        "C(k, levels=[4, 1, 2, 3]) + x:z + I((g == 'a') * x)",
    ],
)
def test_fits_and_new_rows_agree_with_statsmodels(right):
    fit, peer = formula.ols(f"y ~ {right}", DATA), smf.ols(f"y ~ {right}", DATA).fit()
    assert_allclose(np.sort(fit.params), np.sort(peer.params), rtol=1e-9)
    assert_allclose(np.sort(fit.stderr), np.sort(peer.bse), rtol=1e-9)
    assert_allclose(fit.predict(NEW), peer.predict(NEW), rtol=1e-9)
    assert_allclose(fit.predict(NEW[:1]), fit.predict(DATA)[[40]], rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("I(k^2 + 1)", DATA.k**2 + 1),
        ("I(k**40)", DATA.k**40.0),
        ("exp10(z)", 10**DATA.z),
        ("{np.where(z > 0, log(z), 0)}", np.log(DATA.z.where(DATA.z > 0, 1))),
        ("I((z > 0) + (k > 2))", 1 * (DATA.z > 0) + (DATA.k > 2)),
        ("I(z > 0 & k == 1 | g == 'a')", (DATA.z > 0) & (DATA.k == 1) | (DATA.g == "a")),
        ("I(((z > 0) & flag) == 0)", ~((DATA.z > 0) & DATA.flag)),
        ("I(!z > 0 && ~flag)", (DATA.z <= 0) & ~DATA.flag),
        ("as.factor(flag)", DATA.flag),
        ("I(1 < k <= 3)", DATA.k.between(2, 3)),
        (
            "scale(log(`body mass`))",
            (np.log(DATA.x) - np.log(DATA.x).mean()) / np.log(DATA.x).std(),
        ),
        ("sqrt(Sepal.Length)", DATA.x**0.5),
        ("log(log)", np.log(DATA.x)),
    ],
)
def test_expressions(text, values):
    data = DATA.assign(**dict.fromkeys(["body mass", "Sepal.Length", "log"], DATA.x))
    expected = jaxreg.ols(values, DATA.y).params
    assert_allclose(formula.ols(f"y ~ {text}", data).params, expected, rtol=1e-10)


def test_polynomials_and_splines_keep_their_basis_beyond_the_fitted_range():
    far = pd.DataFrame({"x": [-1.0, 9.0], "z": 0.5, "k": 2})
    expected = smf.ols("y ~ x + I(x**2) + I(x**3) + z + k", DATA).fit().predict(far)
    for basis in ("poly(x, 3)", "poly(x, 3, raw=TRUE)", "bs(x, df=3)"):
        assert_allclose(formula.ols(f"y ~ {basis} + z + k", DATA).predict(far), expected, rtol=1e-8)


def test_a_dot_leaves_out_what_has_another_role():
    data = DATA.drop(columns=["sick", "flag"]).assign(
        w=1 + DATA.k % 2, site=np.arange(60) % 9, t=2.0
    )
    text = "center(y) ~ . - count + offset(log(t))"
    fit = formula.ols(text, data, weights="w", clusters="site")
    assert fit.terms == ("Intercept", "x", "z", "g[T.a]", "g[T.b]", "k")
    X = np.column_stack([data.x, data.z, data.g == "a", data.g == "b", data.k])
    options = {"weights": data.w, "clusters": data.site, "offset": np.log(data.t)}
    expected = jaxreg.ols(X, data.y - data.y.mean(), **options)
    assert_allclose([fit.params, fit.stderr], [expected.params, expected.stderr], rtol=1e-10)
    assert_allclose(fit.predict(data), expected.predict(X, np.log(data.t)), rtol=1e-10)
    assert_allclose(
        fit.predict_interval(data),
        expected.predict_interval(X, offset=np.log(data.t), weights=data.w),
    )
    with pytest.raises(ValueError, match="no column 't'"):
        fit.predict(data.drop(columns="t"))


def test_a_column_named_1_is_not_the_intercept():
    plain = formula.ols("y ~ x + z + k + x:z + log(k)", DATA)
    data = DATA[["z", "x", "k", "y"]].set_axis([0, 1, 2, "y"], axis=1)
    fit = formula.ols("y ~ . + log(`2`) + `1`:`0`", data)
    assert fit.terms == ("Intercept", "0", "1", "2", "log(`2`)", "1:0")
    assert_allclose(fit.predict(data), plain.predict(DATA))
    assert formula.ols("y ~ log(`1`)", data).terms[1] == "log(`1`)"


def test_the_left_side():
    plain = formula.ols(f"y ~ {FIVE}", DATA)
    assert_allclose(formula.ols(f"y / 2 - 1 ~ {FIVE}", DATA).coef, plain.coef / 2)
    assert_allclose(formula.ols(f"count + y ~ {FIVE}", DATA).coef[:, 1], plain.coef)
    renamed = DATA.rename(columns={"y": "yield"})
    assert_allclose(formula.ols(f"yield ~ {FIVE}", renamed).coef, plain.coef)


def test_without_an_intercept_a_category_keeps_every_level():
    fit = formula.ols("y ~ g + x + z - 1", DATA)
    assert fit.terms == ("g[None]", "g[a]", "g[b]", "x", "z")
    assert_allclose(fit.params, smf.ols("y ~ g + x + z - 1", DATA).fit().params)


def test_the_intercept_alone():
    null, full = formula.ols("y ~ 1", DATA), formula.ols(f"y ~ {FIVE}", DATA)
    assert_allclose([*null.params, *null.stderr], [DATA.y.mean(), DATA.y.sem()])
    assert_allclose(null.predict(NEW), [DATA.y.mean()] * 3)
    assert jaxreg.anova(null, full).statistic == pytest.approx(full.f)
    assert_allclose(jaxreg.diagnose(null, DATA).leverage, 1 / 60)
    assert_allclose(jaxreg.bootstrap(null, DATA, replicates=200).stderr, null.stderr, rtol=0.2)
    rate = formula.glm("count ~ 1", DATA, "poisson", offset="log(k)", cov_type="hc0")
    assert np.exp(rate.intercept) == pytest.approx(DATA["count"].sum() / DATA.k.sum())
    assert "slopes" not in str(rate.summary())
    with pytest.raises(ValueError, match="nothing to shrink"):
        formula.ridge_cv("y ~ 1", DATA)


def test_text_and_boolean_responses_show_the_modelled_class():
    fit = formula.logistic(f"sick ~ {FIVE}", DATA)
    assert "for sick = 'yes'" in str(fit.summary())
    assert set(fit.predict_class(DATA)) == {"no", "yes"}
    flags = DATA.assign(sick=(DATA.sick == "yes").astype(object))
    flags.loc[60] = flags.loc[0].to_dict() | {"sick": None}
    boolean = formula.logistic(f"sick ~ {FIVE}", flags)
    assert "for sick = True" in str(boolean.summary())
    assert_allclose(boolean.params, fit.params)
    assert_allclose(formula.logistic(f"I(sick == 'no') ~ {FIVE}", DATA).params, -fit.params)
    assert_allclose(formula.logistic(f"sick ~ {FIVE}", DATA, classes=["yes", "no"]).coef, -fit.coef)


@pytest.fixture
def gappy():
    """With an index that repeats, and a level that only a dropped row has."""
    data = DATA.set_axis(np.arange(60)[::-1] // 2).astype({"k": "Int64"})
    for row, column in ((2, "x"), (5, "y"), (11, "g"), (12, "k"), (30, "count")):
        data.iloc[row, data.columns.get_loc(column)] = None
    data.iloc[2, data.columns.get_loc("g")] = "rare"
    return data


def test_rows_with_gaps_are_dropped_counted_and_stay_aligned(gappy):
    text, dropped = "y ~ scale(x) + g + z + k", [2, 5, 11, 12]
    kept = np.delete(np.arange(60), dropped)
    fit, clean = formula.ols(text, gappy), formula.ols(text, gappy.iloc[kept])
    assert (fit.n, fit.n_dropped, fit.terms) == (56, 4, clean.terms)
    assert "56 rows (4 more dropped for missing values)" in str(fit.summary())
    assert_allclose([fit.params, fit.stderr], [clean.params, clean.stderr], rtol=1e-11)
    assert_array_equal(np.flatnonzero(np.isnan(fit.predict(gappy))), [2, 11, 12])
    assert_allclose(fit.predict_interval(gappy)[kept], clean.predict_interval(gappy.iloc[kept]))

    checks, expected = jaxreg.diagnose(fit, gappy), jaxreg.diagnose(clean, gappy.iloc[kept])
    assert_array_equal(np.flatnonzero(np.isnan(checks.residuals)), dropped)
    assert_allclose(checks.to_frame().iloc[kept], expected.to_frame(), atol=1e-10)
    assert checks.to_frame().index.equals(gappy.index)
    assert checks.durbin_watson_pvalue == pytest.approx(expected.durbin_watson_pvalue)
    assert_allclose(jaxreg.diagnose(fit, gappy, gappy.y).cooks, checks.cooks)
    with pytest.raises(ValueError, match="not the data of the fit"):
        jaxreg.diagnose(fit, gappy.assign(z=gappy.z + 1))


def test_a_weight_that_is_zero_or_missing_deletes_the_row():
    weights = np.r_[0, np.nan, 1 + np.arange(58) % 3]
    data = DATA.assign(w=weights, g=["odd", "odder", *DATA.g[2:]])
    clean = formula.ols(f"y ~ {FIVE}", data[2:], weights="w")
    for given in ("w", weights):
        fit = formula.ols(f"y ~ {FIVE}", data, weights=given)
        assert fit.n_dropped == 1
        assert_allclose(fit.params, clean.params, rtol=1e-11)


def test_polars_and_dicts(gappy):
    columns = {k: [None if pd.isna(v) else v for v in gappy[k]] for k in gappy}
    fit = formula.ols(f"y ~ {FIVE}", gappy)
    for data in (columns, pl.DataFrame(columns)):
        assert_allclose(formula.ols(f"y ~ {FIVE}", data).params, fit.params, rtol=1e-12)
        assert_allclose(fit.predict(data), fit.predict(gappy), rtol=1e-12)
    assert fit.predict(DATA.iloc[0].to_dict()) == pytest.approx(fit.predict(DATA)[0])


def test_a_categorys_own_order_sets_the_reference_and_unused_levels_go():
    levels = ["unused", "b", "None", "a"]
    enum = pl.DataFrame(DATA.to_dict("list"), schema_overrides={"g": pl.Enum(levels)})
    for data in (DATA.assign(g=pd.Categorical(DATA.g, levels)), enum):
        assert formula.ols(f"y ~ {FIVE}", data).terms[2:4] == ("g[T.None]", "g[T.a]")
    binned = DATA.assign(g=pd.cut(DATA.z, 3))
    fit = formula.ols(f"y ~ {FIVE}", binned)
    assert_allclose(fit.predict(binned[:2]), fit.predict(binned)[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": ["a", "zebra", "b"]}, "'g' has the category 'zebra' in row 1"),
        ({"k": [1, 2, 7]}, "'k' has the category 7 in row 2"),
        ({"x": ["1", "12 kg", "3"]}, "Column 'x' must hold numbers, but row 1 holds '12 kg'"),
    ],
)
def test_bad_new_rows(change, message):
    with pytest.raises(ValueError, match=message):
        formula.ols("y ~ g + C(k) + x", DATA).predict(NEW.assign(**change))


def test_a_series_is_a_row_or_a_column_but_never_the_design():
    fit = formula.ols("y ~ log(x)", DATA)
    assert_array_equal(fit.predict(DATA.x), fit.predict(DATA))
    assert_allclose(fit.predict(DATA.iloc[4]), fit.predict(DATA)[[4]])
    with pytest.raises(ValueError, match="pass a table of"):
        fit.predict([1.0, 2.0])


def stray(value, base=DATA.x):
    return DATA.assign(x=base.astype(str).where(DATA.index != 7, value))


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("y ~ x", stray("12 kg"), "Column 'x' looks numeric, but row 7 holds '12 kg'"),
        ("y ~ x", stray("#DIV/0!", DATA.k), "row 7 holds '#DIV/0!'"),
        ("y ~ x", DATA.assign(x=["1,234", "5,678"] * 30), "row 0 holds '1,234'"),
        ("y ~ x", DATA.assign(x=[f"{i % 20} kg" for i in range(60)]), "row 0 holds '0 kg'"),
        ("y ~ x", DATA.assign(x=["n.d."] * 50 + list("1234512345")), "row 0 holds 'n.d.'"),
        ("y ~ x", DATA.assign(x=["1", "-", "#DIV/0!", "-", "-", "?"] * 10), "row 1 holds '-'"),
        ("y ~ x", stray("TRUE", DATA.k), "row 7 holds 'TRUE'"),
        ("y ~ x", DATA.assign(x=["12", "12 kg", "13 kg"] * 20), "row 1 holds '12 kg'"),
        ("y ~ x", stray("#REF!", DATA.g), "in row 7 '#REF!'"),
        ("y ~ x", DATA.assign(x=[{"a": 1}] * 60), "lists or records"),
        ("y ~ x", stray("?", DATA.flag), r"row 7 holds '\?'"),
        ("y ~ x", stray("Yes", DATA.sick), "has 'yes', and in row 7 'Yes'"),
        ("y ~ x", DATA.assign(x=["0.5", "1.5"] * 30), "numbers as text"),
        ("x ~ z", stray("oops"), "row 7 holds 'oops'"),
        ("y ~ id", DATA.assign(id=[f"p-{i}" for i in range(60)]), "'id' has 60 different values"),
        ("y ~ t", DATA.assign(t=pd.date_range("2020", periods=60)), "'t' has type datetime"),
        ("y ~ x + one", DATA.assign(one="same"), "'one' is 'same' in every fitted row"),
        ("y ~ log(z)", DATA, r"log\(z\) is nan in row 3"),
        ("y ~ center(log(z))", DATA, r"^log\(z\) is nan in row 3"),
        ("y ~ X", DATA, "no column 'X'. Is it x?"),
        ("y ~ . - cuont", DATA, "no column 'cuont'. Is it count?"),
        ("y ~ x", DATA.assign(x=np.nan), "x is missing in 60 of 60"),
        ("y ~ x", pd.concat([DATA, DATA.x], axis=1), "several columns named 'x'"),
        ("y ~ x", DATA.to_numpy(), "pass a dataframe"),
        ("y ~ x + y", DATA, "on both sides"),
        ("y ~ 0", DATA, "has no terms"),
        ("y ~ I(x - x.mean())", DATA, "x.mean is not among the allowed transforms"),
        ("y ~ log(x, z)", DATA, "log takes 1 argument"),
        ("y ~ I(x == 'a')", DATA, "holds numbers, not text"),
        ("y ~ bs(x, df=1)", DATA, "Cannot compute"),
        ("y ~ C(g, Treatment('q'))", DATA, "'q'.* is not among"),
        ("y ~ x | g", DATA, "several parts"),
        ("y ~ x +", DATA, "Cannot read"),
        ("y ~ (x", DATA, "Cannot read"),
        ("y ~ x z", DATA, "backticks"),
        ("y = x", DATA, "needs a response and terms"),
    ],
)
def test_mistakes(text, data, message):
    with pytest.raises(ValueError, match=message):
        formula.ols(text, data)


def test_a_stray_cell_makes_no_class():
    with pytest.raises(ValueError, match=r"row 7 holds '1\?'"):
        formula.logistic("x ~ z", stray("1?", DATA.k % 2))


def test_doses_and_digits_as_text_are_categories():
    for levels in (["5 mg", "10 mg", "none"], ["1", "2", "3"], ["<18", "18-65", ">65"]):
        fit = formula.ols(f"y ~ {FIVE}", DATA.assign(g=levels * 20))
        assert fit.terms[2:4] == tuple(f"g[T.{level}]" for level in sorted(levels)[1:])


def test_a_huge_design_is_refused_before_it_is_built():
    i = np.arange(100_000)
    with pytest.raises(ValueError, match=r"GB\), 1,000,000 of them from C\(a\):C\(b\)"):
        formula.ols("y ~ C(a) * C(b)", {"y": i, "a": i % 1000, "b": i // 100})


@pytest.mark.parametrize("text", ["center({}) ~ x", "y ~ {}", "y ~ bs(x, df={})", "y ~ C(g, {})"])
def test_a_formula_runs_no_code(text, tmp_path):
    with pytest.raises(ValueError, match="Cannot read"):
        formula.ols(text.format(f"open('{tmp_path}/made', 'w')"), DATA)
    assert not list(tmp_path.iterdir())


def test_every_call_has_a_formula_form(gappy):
    clean = gappy.dropna(subset=["x", "g", "k"]).astype({"k": int})
    X = np.column_stack([clean.x, clean.g == "a", clean.g == "b", clean.z, clean.k])
    text = f"sick ~ {FIVE}"
    path = formula.logistic_path(text, gappy, LAMS)
    assert_allclose(path.coef, jaxreg.logistic_path(X, clean.sick, LAMS).coef, rtol=1e-6)
    assert_allclose(path[2].predict(NEW), path.predict(NEW)[2])
    best = formula.ridge_cv("z ~ x + g + k + I(x**2)", gappy, cv=5)
    others = np.column_stack([X[:, [0, 1, 2, 4]], X[:, 0] ** 2])
    assert_allclose(best.scores, jaxreg.ridge_cv(others, clean.z, cv=5).scores, rtol=1e-9)
    grouped = formula.ridge_cv(f"y ~ {FIVE}", gappy, cv=LeaveOneGroupOut(), cv_groups="k")
    whole = gappy.dropna(subset=["y", "x", "g", "k"])
    expected = formula.ridge_cv(f"y ~ {FIVE}", whole, cv=LeaveOneGroupOut(), cv_groups=whole.k)
    assert_allclose(grouped.scores, expected.scores, rtol=1e-9)
    assert best.fit.n_dropped == best.path.n_dropped == 3
    tuned = formula.tune(f"y ~ {FIVE}", DATA)
    assert list(tuned.to_frame().index) == ["g", "k", "x", "z"]
    assert tuned.penalty_factor[1] == tuned.penalty_factor[2] == tuned.lam[0]
    assert set(formula.__all__) == {
        name
        for name in jaxreg.__all__
        if name.startswith(("ols", "ridge", "logistic", "glm", "tune"))
    }


def test_calls_that_take_the_data_again(gappy):
    text = f"y ~ {FIVE}"
    fit = formula.ols(text, gappy.assign(site=np.arange(60) % 12), clusters="site")
    draws = jaxreg.bootstrap(fit, gappy.assign(site=np.arange(60) % 12), replicates=200)
    assert_allclose(draws.to_frame().std(), fit.stderr, rtol=0.4)
    plain = formula.ols(text, gappy)
    assert_allclose(jaxreg.profile_conf_int(plain, gappy), plain.conf_int())
    assert jaxreg.plot.fit(plain, gappy, column="z").get_xlabel() == "z"


def test_a_formula_fit_is_a_pytree_that_pickles(x64):
    fit = formula.ridge(f"y ~ {FIVE}", DATA, 2.0)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(NEW), fit.predict(NEW))
    assert_allclose(jax.jit(lambda fit: fit.predict(NEW))(fit), fit.predict(NEW))
    batch = jax.vmap(lambda lam: formula.ridge(f"y ~ {FIVE}", DATA, lam).coef)(np.array([2.0, 3]))
    assert_allclose(batch[0], fit.coef)
