"""pandas and polars frames in the array calls, and results as frames."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import LAMS, make_data

import jaxreg

NAMES = ["age", "dose", "mass", "pulse", "rank"]
LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def as_frames(library, model="ridge"):
    X, y = make_data(model)
    series = pd.Series(y, name="cost") if library is pd else pl.Series("cost", y)
    return X, y, library.DataFrame(dict(zip(NAMES, X.T, strict=True))), series


@LIBRARIES
def test_a_frame_gives_the_arrays_result_with_names(library):
    X, y, frame, series = as_frames(library)
    fit, plain = jaxreg.ols(frame, series), jaxreg.ols(X, y)
    assert_allclose(fit.params, plain.params, rtol=1e-13)
    assert fit.terms == ("Intercept", *NAMES)
    assert "Least squares for cost" in str(fit.summary())
    assert jaxreg.ridge_path(frame, series, LAMS).terms == fit.terms
    assert jaxreg.ridge_cv(frame, series).fit.terms == fit.terms
    assert jaxreg.diagnose(fit, frame[NAMES[::-1]], series).columns == tuple(NAMES)
    loss = jaxreg.losses.squared_error
    assert loss(fit.coef, frame, series) == pytest.approx(loss(fit.coef, X, y))


@LIBRARIES
def test_predict_matches_columns_by_name(library):
    X, _, frame, series = as_frames(library)
    fit = jaxreg.ols(frame, series)
    shuffled = library.DataFrame({"note": ["text"] * len(X)} | {n: frame[n] for n in NAMES[::-1]})
    assert_allclose(fit.predict(shuffled), fit.predict(X), rtol=1e-13)
    assert_allclose(fit.predict_interval(shuffled), fit.predict_interval(X), rtol=1e-12)
    with pytest.raises(ValueError, match="lacks the column 'age'"):
        fit.predict(frame[NAMES[1:]])


def test_columns_of_one_name_cannot_be_matched():
    _, _, frame, series = as_frames(pd)
    with pytest.raises(ValueError, match="share a name"):
        jaxreg.ols(frame, series).predict(pd.concat([frame, frame[["age"]] + 1], axis=1))


@LIBRARIES
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1, 2, None, 4] * 10, "NaN in row 2, column 'dose'"),
        (["1", "2", "3", "4 kg"] * 10, "'4 kg' in row 3, column 'dose'"),
        (np.arange(40).astype("datetime64[D]"), "Column 'dose' of X has type"),
    ],
)
def test_errors_name_the_column(library, column, message):
    X, y, _, _ = as_frames(library)
    with pytest.raises(ValueError, match=message):
        jaxreg.ols(library.DataFrame(dict(zip(NAMES, X.T, strict=True)) | {"dose": column}), y)


def test_mixed_and_nullable_types_are_numbers_but_categories_are_not():
    X, y, frame, _ = as_frames(pd)
    X[:, 0], X[:, 1], X[:, 2] = X[:, 0] > 0, np.round(X[:, 1] * 9), X[:, 2] > 0
    frame = pd.DataFrame(X, columns=NAMES).astype({"age": bool, "dose": "Int64", "mass": "boolean"})
    assert_allclose(jaxreg.ols(frame, y).params, jaxreg.ols(X, y).params, rtol=1e-13)
    with pytest.raises(ValueError, match=r"'dose' of X is categorical\. Use jaxreg\.formula"):
        jaxreg.ols(frame.astype({"dose": "category"}), y)
    frame.loc[7, "dose"] = pd.NA
    with pytest.raises(ValueError, match="NaN in row 7, column 'dose'"):
        jaxreg.ols(frame, y)


def test_conflicting_indexes_are_an_error():
    _, _, frame, series = as_frames(pd)
    fit, other = jaxreg.ols(frame, series), series[::-1]
    calls = {
        "y": [
            lambda: jaxreg.ols(frame, other),
            lambda: jaxreg.ridge_cv(frame, other),
            lambda: jaxreg.diagnose(fit, frame, other),
            lambda: jaxreg.losses.squared_error(fit.coef, frame, other),
            lambda: jaxreg.plot.fit(fit, frame, other),
        ],
        "weights": [lambda: jaxreg.ols(frame, series, weights=other.abs())],
        "clusters": [lambda: jaxreg.ols(frame, series, clusters=other > 3)],
        "offset": [lambda: fit.predict(frame, other)],
    }
    for name, group in calls.items():
        for call in group:
            with pytest.raises(ValueError, match=f"indexes of X and {name} conflict: row 0"):
                call()
    assert_allclose(jaxreg.ols(frame[::-1], other).params, fit.params, rtol=1e-12)


def test_a_weight_of_nan_for_a_new_row_is_an_error():
    X, y, frame, _ = as_frames(pd)
    with pytest.raises(ValueError, match="must be positive"):
        jaxreg.ols(frame, y).predict_interval(X[:2], weights=[1, np.nan])


def test_penalty_factors_are_matched_by_name():
    X, y, frame, _ = as_frames(pd)
    factors = pd.Series([0, 1, 2, 3, 4.0], NAMES)
    expected = jaxreg.ridge(X, y, 5.0, penalty_factor=factors.to_numpy()).coef
    for given in (factors[::-1], factors[::-1].to_dict()):
        assert_allclose(jaxreg.ridge(frame, y, 5.0, penalty_factor=given).coef, expected)
    with pytest.raises(ValueError, match="no entry for the column 'age'"):
        jaxreg.ridge(frame, y, 5.0, penalty_factor=factors[1:])


def test_results_as_frames():
    _, y, frame, _ = as_frames(pd)
    frame.index = [f"r{i}" for i in range(len(frame))]
    best, fit = jaxreg.ridge_cv(frame, y), jaxreg.ols(frame, y)
    table = fit.to_frame(0.9)
    assert list(table) == ["estimate", "stderr", "statistic", "pvalue", "lower", "upper"]
    assert_array_equal(table.loc["dose", ["lower", "upper"]], fit.conf_int(0.9)[2])
    assert fit.to_frame(library="polars")["term"].to_list() == list(fit.terms)
    assert_array_equal(best.path.to_frame().loc[best.lams[3], "dose"], best.path.coef[3, 1])
    assert list(best.path[0].to_frame()) == ["estimate"]
    assert_array_equal(best.to_frame()["score"], best.scores)
    checks = jaxreg.diagnose(fit, frame, y)
    assert checks.to_frame().loc["r7", "cooks"] == checks.cooks[7]
    assert checks.to_frame(library="polars").shape == (40, 8)


def test_targets_and_classes_keep_their_names():
    _, y, frame, _ = as_frames(pd)
    fit = jaxreg.ols(frame, pd.DataFrame({"up": y, "down": -2 * y}))
    assert fit.to_frame().loc[("mass", "down"), "estimate"] == fit.coef[2, 1]
    assert "target down" in str(fit.summary())
    path = jaxreg.logistic_path(frame, np.array(list("abc"))[np.arange(40) % 3], LAMS)
    assert path.to_frame().sort_index().loc[(10.0, "c"), "dose"].item() == path.coef[1, 1, 2]


def test_a_series_names_its_column_and_the_plot():
    _, _, frame, series = as_frames(pd)
    ax = jaxreg.plot.fit(jaxreg.ols(frame["dose"], series), frame, series)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("dose", "cost")
    with pytest.raises(ValueError, match="lacks the column 'dose'"):
        jaxreg.ols(frame["dose"], series).predict(frame["age"])


def test_one_row_is_matched_by_name():
    X, y, frame, _ = as_frames(pd)
    fit, row = jaxreg.ols(frame, y), frame.iloc[3, ::-1]
    assert_allclose([fit.predict(row), fit.predict(row.to_dict())], [fit.predict(X)[[3]]] * 2)
