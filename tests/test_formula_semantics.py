"""Category order, comparisons, splines, labels, groups and unidentified rows in formulas."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import LeaveOneGroupOut

import jaxreg
from jaxreg import formula
from jaxreg.formula.chunked import ChunkedDesign
from jaxreg.formula.model import learn
from jaxreg.formula.parsing import parse
from jaxreg.labels import encode
from jaxreg.stream.codes import Codes

SIZES = ["small", "medium", "large"]
COMPOSED, DECOMPOSED = "Z\u00fcrich", "Zu\u0308rich"
IDS = [10**17 + 1, 10**17 + 2, None] * 4
DATA = pd.DataFrame(
    {
        "y": np.arange(12.0) ** 2 % 7,
        "x": np.arange(12.0),
        "a": [0, 0, 1] * 4,
        "b": [0, 1, 0] * 4,
        "size": pd.Categorical(SIZES * 4, SIZES, ordered=True),
        "day": pd.date_range("2024-08-26", periods=12),
    }
)
# R: predict(splines::bs(x, ...), c(-1, 2.5, 11)), row by row.
SPLINE_X = [0, 0.5, 1, 2, 3, 4.5, 6, 7, 8.5, 10]
R_SPLINES = {
    "knots=[6, 3]": [
        -1.56481481481,
        0.2,
        -0.00555555555556,
        0,
        0,
        0.387731481481,
        0.520833333333,
        0.0868055555556,
        0,
        0,
        0,
        -0.00357142857143,
        0.124744897959,
        -1.07429846939,
        1.953125,
    ],
    "df=5, lower_bound=1, upper_bound=8": [
        -12.468,
        2.99142857143,
        -0.171428571429,
        0,
        0,
        0.4168125,
        0.509866071429,
        0.0723214285714,
        0,
        0,
        0,
        -0.241071428571,
        2.80747767857,
        -9.56640625,
        8,
    ],
    "df=5, lower_bound=-2, upper_bound=12": [
        0.49609375,
        0.0797991071429,
        0.00223214285714,
        0,
        0,
        0.16748046875,
        0.629896763393,
        0.202310267857,
        0.0003125,
        0,
        0,
        0.00119047619048,
        0.0443650793651,
        0.375740740741,
        0.578703703704,
    ],
    "knots=[6, 3, 3], degree=2": [
        -0.888888888889,
        0.111111111111,
        0,
        0,
        0,
        0.277777777778,
        0.694444444444,
        0,
        0,
        0,
        0,
        0,
        0.0357142857143,
        -0.598214285714,
        1.5625,
    ],
    "knots=[3, -0.5]": [
        2.37037037037,
        -1.48481481481,
        0.117777777778,
        -0.00333333333333,
        0,
        0.00462962962963,
        0.596064814815,
        0.347222222222,
        0.0520833333333,
        0,
        0,
        -0.00142857142857,
        0.0477551020408,
        -0.539037900875,
        1.49271137026,
    ],
}


def build_design(text, data):
    return learn(text, data, {}, False)[0]


def build_chunked(text, data, has_classes=False):
    return ChunkedDesign(text, [data[:4], data[4:]], None, has_classes)


@pytest.mark.parametrize("arguments", R_SPLINES)
def test_spline_equals_r(arguments):
    text, data = f"y ~ bs(x, {arguments})", pd.DataFrame({"x": SPLINE_X, "y": 1.0})
    for model in (build_design(text, data).formula, build_chunked(text, data).model):
        basis = model.design({"x": [-1, 2.5, 11]})
        assert_allclose(basis.ravel(), R_SPLINES[arguments], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("size", SIZES),
        ('C(size, levels=["large", "small", "medium"])', ["large", "small", "medium"]),
        ('C(size, Treatment("medium"))', ["medium", "small", "large"]),
        ("C(a, levels=[1, 0])", [1, 0]),
    ],
)
def test_response_classes_follow_declared_order(response, expected):
    y = learn(f"{response} ~ x", DATA, {}, True)[1]
    assert list(encode(y, None, np.ones(12))[1].values) == expected
    codes = Codes(None)
    for _, labels in build_chunked(f"{response} ~ x", DATA, has_classes=True)():
        codes.number(labels, np.ones(len(labels)), 0)
    assert list(codes.close()[0].values) == expected


def test_categorical_series_keeps_declared_order():
    for y in (DATA["size"], pl.Series(SIZES * 4, dtype=pl.Enum(SIZES))):
        assert list(encode(y, None, np.ones(12))[1].values) == SIZES


def test_ordinal_comparison_applies_to_plain_text_in_new_rows():
    text = 'y ~ I(size >= "medium")'
    for model in (build_design(text, DATA).formula, build_chunked(text, DATA).model):
        assert_array_equal(model.design({"size": SIZES})[:, 0], [0, 1, 1])


@pytest.mark.parametrize(
    "day", [DATA.day, DATA.day.dt.date, DATA.day.astype(str), DATA.day.dt.tz_localize("Asia/Tokyo")]
)
def test_dates_compare_chronologically(day):
    data = DATA.assign(day=day)
    for table in (data, pl.from_pandas(data)):
        design = build_design('y ~ I(day >= "2024-9-1")', table)
        assert_array_equal(design.values[:, 0], DATA.x >= 6)
        assert_array_equal(design.formula.design({"day": ["2024-8-31", "2024-10-1"]}), [[0], [1]])


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m",
        "%b %Y",
        "%m/%Y",
        "%Y-%b",
        "%d%b%Y",
        "%A, %B %d, %Y",
        "%d.%m.%y",
        "%b-%y",
        "%d %b %y",
    ],
)
def test_dates_in_text_are_not_categories(pattern):
    days = pd.to_datetime(["2024-01-15", "2024-04-15", "2024-12-15"] * 4)
    data = DATA.assign(day=days.strftime(pattern))
    with pytest.raises(ValueError, match="holds dates"):
        learn("y ~ day", data, {}, False)
    text = 'y ~ I(day > "2024-03-01")'
    if "%Y" in pattern:
        assert_array_equal(learn(text, data, {}, False)[0].values[:, 0], days > "2024-03-01")
    else:
        with pytest.raises(ValueError, match="ambiguous"):
            learn(text, data, {}, False)


@pytest.mark.parametrize("levels", [["2009-10", "2010-11", "2011-12"], ["Jan", "Feb", "May"]])
def test_seasons_and_month_names_are_categories(levels):
    assert len(learn("y ~ day", DATA.assign(day=levels * 4), {}, False)[0].names) == 2


def test_blank_text_is_missing_and_equivalent_text_is_one_level():
    data = DATA.assign(g=[DECOMPOSED, "Bern", " ", "", COMPOSED, "Bern"] * 2)
    for table in (data, data.astype({"g": "category"}), pl.from_pandas(data)):
        design = build_design("y ~ g", table)
        assert (design.names, design.formula.dropped) == ((f"g[T.{COMPOSED}]",), 4)
    assert build_chunked("y ~ g", data).names == design.names
    assert encode([COMPOSED, DECOMPOSED, "Bern"], None, np.ones(3))[1].values == ("Bern", COMPOSED)


@pytest.mark.parametrize("ids", [IDS, pd.Series(IDS, dtype="Int64"), pl.Series(IDS)])
def test_large_integer_labels_stay_distinct(ids):
    data = {"y": DATA.y, "x": DATA.x, "id": ids}
    assert build_design("y ~ C(id)", data).names == (f"C(id)[T.{IDS[1]}]",)
    assert_array_equal(build_design(f"y ~ I(id == {IDS[1]})", data).values[:2, 0], [0, 1])
    options = learn("y ~ x", data, {"clusters": "id", "cv_groups": "id"}, False)[2]
    assert options["clusters"]["id"].nunique() == len(set(options["cv_groups"])) == 2
    assert encode(ids, None, np.array([1, 1, 0] * 4))[1].values == tuple(IDS[:2])


@pytest.mark.parametrize("first", [10**17, None])
@pytest.mark.parametrize("build", [lambda ids: pd.Series(ids, dtype="Int64"), pl.Series])
def test_large_integer_cv_groups_stay_distinct(build, first):
    def compute_scores(groups):
        weights, splitter = np.arange(12) > 0, LeaveOneGroupOut()
        options = {"cv_groups": groups, "weights": weights}
        return formula.ridge_cv("y ~ x", DATA, [0, 1e9], splitter, **options).scores

    codes = [index % 3 for index in range(12)]
    ids = build([first, *(10**17 + code for code in codes[1:])])
    with warnings.catch_warnings(action="ignore", category=jaxreg.FitWarning):
        assert_allclose(compute_scores(ids), compute_scores(codes))


def test_clusters_have_a_column_per_term():
    clusters = learn("y ~ x", DATA, {"clusters": "a + a:b"}, False)[2]["clusters"]
    assert clusters.nunique().to_dict() == {"a": 2, "a:b": 3}


@pytest.mark.parametrize("text", ["a * b", "a - b", "I(a + b)", "a // 2", "a + 1"])
@pytest.mark.parametrize("option", ["clusters", "cv_groups"])
def test_arithmetic_on_labels_is_rejected(option, text):
    with pytest.raises(ValueError, match="arithmetic"):
        learn("y ~ x", DATA, {option: text}, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x + x^2", r"I\(x\^2\)"),
        ("y ~ x * x", r"I\(x\^2\)"),
        ("y ~ x + (1 | a)", "mixed models"),
        ("y ~ log(x) | a", r"C\(a\)"),
        ("y ~ (x > 5)", r"I\(x > 5\)"),
        ("y ~ mass (kg)", r"`mass \(kg\)`"),
        ("y ~ bs(x, knots=c(3, 6))", r"\[3, 6\]"),
        ("y ~ poly(a, 2)", "at least 3 distinct values"),
        ("y ~ . - day - text_day", r"\. - id"),
        ("y ~ text_day", "holds dates"),
        ("y ~ C(size, Sum) - 1", "no effect"),
        ("C(a) ~ x", "must be numeric"),
        ('y ~ I(size > "huge")', "not one of the categories"),
        ('y ~ I(day > "01/09/2024")', "not a date"),
        pytest.param(f"y ~ I({' + '.join(['x'] * 5000)})", "too long", id="long"),
    ],
)
def test_error_names_cause(text, message):
    ids = [f"{7000 + i}-{chr(65 + i) * 5}" for i in range(12)]
    data = DATA.assign(
        **{"mass (kg)": 1.0, "id": ids, "text_day": ["2024-01-15", "2024-02-15"] * 6}
    )
    with pytest.raises(ValueError, match=message):
        build_design(text, data)


def test_high_power_expands_to_all_interactions():
    assert len(parse(f"y ~ ({' + '.join('abcdefgh')})^1000", []).terms) == 255


def test_dict_of_series_with_conflicting_indexes_is_rejected():
    with pytest.raises(ValueError, match="indexes"):
        build_design("y ~ x", {"y": DATA.y, "x": DATA.x[::-1]})


def test_level_of_dropped_rows_has_nan_design():
    data = DATA.assign(g=list("ab" * 5 + "ac"), y=DATA.y.mask(DATA.x == 11))
    for model in (build_design("y ~ g", data).formula, build_chunked("y ~ g", data).model):
        assert_array_equal(model.design(data)[-3:, 0], [1, 0, np.nan])


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_empty_cell_prediction_is_nan_unless_penalized():
    text, cells = "y ~ C(a) * C(b)", {"a": [1, 1], "b": [0, 1]}
    for inference in (True, False):
        fit = formula.ols(text, DATA, inference=inference)
        assert_allclose(fit.predict(cells), [DATA.y[DATA.a == 1].mean(), np.nan])
    path = formula.ridge_path(text, DATA, [1.0, 0.0])
    assert_array_equal(np.isnan(path.predict(cells)), [[False, False], [False, True]])
    assert_allclose(path[1].predict(cells), fit.predict(cells))


@pytest.mark.parametrize("cv", ["gcv", 3])
def test_selection_predicts_nan_for_empty_cell_where_unpenalized(cv):
    new = {"a": [1, 0], "b": [1, 1], "x": [0, 0]}
    with pytest.warns(jaxreg.FitWarning):
        best = formula.ridge_cv("y ~ a * b + x", DATA, [0, 1], cv)
    assert_array_equal(np.isnan(best.path.predict(new)), [[True, False], [False, False]])
    assert_array_equal(np.isnan(best.fit.predict(new)), [best.lam == 0, False])
    with pytest.warns(jaxreg.FitWarning):
        best = formula.ridge_cv("y ~ a * b + x", DATA, [1, 2], cv, penalty_factor=[0, 0, 1, 0])
    assert_array_equal(np.isnan(best.path.predict(new)), [[True, False]] * 2)
    assert_array_equal(np.isnan(best.fit.predict(new)), [True, False])


def test_stream_matches_targets_by_name():
    data = DATA.assign(up=DATA.x, down=-DATA.x)
    batches = [(data[["x"]], data[names]) for names in (["up", "down"], ["down", "up"])]
    assert_allclose(jaxreg.stream.ols(lambda: batches).coef[0], [1, -1])


def test_released_formula_fit_keeps_its_predictions():
    """Unsorted knots, x^2, a text comparison, blank and non-NFC levels, and an empty level."""
    directory = Path(__file__).parent / "saved"
    pickled, data, expected = pickle.loads((directory / "formula-0.4.1.pickle").read_bytes())
    for fit in (pickled, jaxreg.load(directory / "formula-1.jaxreg")):
        assert_allclose(fit.predict(data), expected, rtol=1e-12)
