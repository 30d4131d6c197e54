"""The command on files that come in many chunks, against the same files in one."""

import json
import sys
import tempfile
import tracemalloc
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_cli import CLEAN, DATA, FORMULA, MISTAKES, SAVED_FILES, csv, run, with_cell, write  # noqa: F401

import jaxreg
from jaxreg.cli.readers import chunk_store, parquet
from jaxreg.cli.readers import csv as csv_reader
from jaxreg.formula import chunked
from jaxreg.formula.model import learn

LATE = DATA.index >= 57


@pytest.fixture
def both(run, monkeypatch):  # noqa: F811
    """The outcomes in one chunk and in memory, and streamed about ten rows at a time."""

    def outcomes(*arguments):
        whole = run(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(csv_reader, "_BLOCK_BYTES", 700)
            patch.setattr(parquet, "_BATCH_CELLS", 50)
            return whole, run(*arguments, "--stream")

    return outcomes


@pytest.fixture
def command(run):  # noqa: F811
    return run


def assert_same(whole, streamed):
    expected, found = whole.json, streamed.json
    assert (list(found), streamed.err) == (list(expected), whole.err)
    for name, value in expected.items():
        if name in ("terms", "classes", "class", "row") or isinstance(value, str):
            assert json.dumps(found[name]) == json.dumps(value), name
        else:
            pair = np.array(found[name], float), np.array(value, float)
            assert_allclose(*pair, rtol=1e-6, atol=1e-9, err_msg=name)


@pytest.mark.parametrize(("content", "arguments"), SAVED_FILES, ids=count())
def test_files_as_people_save_them(both, content, arguments):
    write(content)
    assert_same(*both("fit", "data.csv", FORMULA, "--json", *arguments.split()))


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        *(mistake for mistake in MISTAKES if "logistic" not in mistake[1]),
        (csv(DATA.assign(x=DATA.x.mask(DATA.index % 20 == 19, "?"))), [], "(and 2 more like it)"),
        (csv(DATA.assign(y=DATA.y.mask(DATA.index % 20 == 19, "?"))), [], "(and 2 more like it)"),
        (csv(with_cell("TRUE", row=58)), [], "row 60 holds 'TRUE'"),
        (csv(DATA.assign(x=["TRUE"] * 30 + ["1"] * 30)), [], "row 2 holds 'TRUE' (and 29 more"),
        (csv(DATA.assign(y=["TRUE", "FALSE"] * 29 + ["TRUE", "?"])), [], "row 61 holds '?'"),
        (csv(with_cell("inf", row=58).assign(y=DATA.y.mask(DATA.index < 30))), [], "row 60,"),
        (csv(with_cell("Yes", "g", 58).replace("a", "yes")), [], "'yes', and in row 60 'Yes'"),
        (csv(with_cell(-1, "k", 58)), ["--weights", "log(k)"], "log(k) is nan in row 60"),
        (csv(with_cell(-1, "k", 58)), ["--weights", "k"], "row 60"),
        (csv(DATA.assign(x=None)), [], "x is missing in 60 of 60"),
        (CLEAN + "1,1,a,1,1,no,1\n", ["--skip-footer", "61"], "has no rows"),
    ],
    ids=count(),
)
def test_a_mistake_gets_the_same_line(both, content, arguments, message):
    write(content)
    whole, streamed = both("fit", "data.csv", FORMULA, *arguments)
    assert message in whole.err
    assert streamed == whole


def test_a_row_that_is_too_long_is_found_wherever_a_chunk_starts(both):
    for row in range(8, 22):
        write(csv(with_cell("1,,,2", "count", row)).replace('"', ""))
        assert f"Row {row + 2} of data.csv has more" in both("fit", "data.csv", FORMULA)[1].err


# All these designs have the shape of FORMULA's, so they share its compilations.
@pytest.mark.parametrize(
    ("data", "terms", "arguments"),
    [
        (DATA.assign(g=DATA.g.replace("a", "b").mask(LATE, "A first")), "g", ""),
        (DATA.assign(x=DATA.x.astype(object).where(LATE, DATA["count"])), "g", ""),
        (DATA.assign(g=DATA.g.mask(DATA.index < 25)), 'I(g == "a") + I(g == "b"):x', ""),
        (DATA.assign(g=["01"] * 20 + ["a", "b"] * 20), "g", ""),
        (DATA.assign(g=["2.1", "4"] * 29 + ["2.10"] * 2), "C(g)", ""),
        (DATA.assign(g=["true"] * 20 + ["a", "b"] * 20), "g", ""),
        (DATA.assign(g=[None] * 20 + [True, False] * 20), "g * x", ""),
        (DATA.assign(g=DATA.g.mask(LATE, "d"), w=1 - LATE), "g", "--weights w --cov-type hc1"),
        (DATA.assign(g=DATA.g + '\n"\n\n,\n'), "C(g)", ""),
        (DATA.assign(g=["Average"] + ["Good", "Poor"] * 29 + ["Average"]), "g", ""),
        (pd.concat([DATA, DATA[:25]]), "g", "--skip-footer 25"),
        (DATA.assign(y=DATA.sick.mask(LATE)).sort_values("y"), "g", "--model logistic"),
    ],
    ids=count(),
)
def test_the_last_rows_count_as_much_as_the_first(both, data, terms, arguments):
    write(csv(data))
    text = FORMULA.replace("g", terms)
    assert_same(*both("fit", "data.csv", text, "--json", *arguments.split()))


@pytest.mark.parametrize(
    "term",
    [
        "center(x) + scale(k) + standardize(body_fat)",
        "scale(x, center=False) + scale(k, 3, 2)",
        "poly(scale(log(x)), 4) + poly(k, 2, raw=True) + I(center(x) * scale(body_fat))",
        "scale(poly(x, 2)):g",
        "bs(body_fat, df=7) + bs(count, df=5, degree=1) + bs(x, knots=[2]) + bs(k, df=3)",
        'cr(x, knots=[2, 3], constraints="center") + cc(body_fat, knots=[0, 0.5])',
        'C(center(x) > 0) + where(x > 3, "high", "low")',
    ],
)
def test_transforms_learn_from_all_the_fitted_rows(term):
    data = DATA.sort_values("x").assign(y=lambda data: data.y.mask(data.index % 7 == 0))
    expected = learn(f"y ~ {term}", data, {}, False)[0]
    frames = [data[start : start + 11] for start in range(0, 60, 11)]
    design = chunked.ChunkedDesign(f"y ~ {term}", frames, None, False)
    assert (design.names, design.model.dropped) == (expected.names, 9)
    assert_allclose(np.vstack([X.values for X, _ in design()]), expected.values, atol=1e-11)


def test_parquet(both):
    """Its row groups have categories of their own, and its index is only a start and a step."""
    data = DATA.assign(k=DATA.k.astype("Int64").mask(DATA.index == 58))
    data.index = pd.RangeIndex(5, 125, 2, name="t")
    data.assign(g=pd.Categorical(data.g, ["unused", "b", "None", "a"])).to_parquet("index.parquet")
    whole, streamed = both("fit", "index.parquet", "y ~ x + g + k + t", "--json")
    assert whole.json["terms"] == ["Intercept", "x", "g[T.None]", "g[T.a]", "k", "t"]
    assert_same(whole, streamed)
    assert_allclose(
        whole.json["params"][-1],
        jaxreg.formula.ols("y ~ x + g + k + t", data.reset_index()).coef[-1],
    )
    DATA.assign(day=pd.to_datetime(DATA.index // 20, unit="D")).to_parquet("days.parquet")
    assert_same(*both("fit", "days.parquet", FORMULA.replace("g", "C(day)"), "--json"))
    groups = [
        pa.table(part[["y", "x", "body_fat", "k"]].to_dict("list")).append_column(
            "g", pa.array(part.g.tolist()).dictionary_encode()
        )
        for _, part in DATA.groupby("g")
    ]
    pq.write_table(pa.concat_tables(groups[::-1]), "groups.parquet", row_group_size=10)
    whole, streamed = both("fit", "groups.parquet", "y ~ .", "--json")
    assert whole.json["terms"][-2:] == ["g[T.a]", "g[T.None]"]
    assert_same(whole, streamed)


def test_sweep_and_predict(both, command):
    assert_same(*both("sweep", "data.csv", "y ~ poly(x, 3) + g", "--json", "--save", "model"))
    write(csv(with_cell(None)).replace("\n", "\n" + ",,,,,,\n" * 150, 2) + ",,,,,,\n" * 150)
    whole, streamed = both("predict", "model", "data.csv", "--interval", "0.9", "--json")
    assert_same(whole, streamed)
    assert_array_equal(streamed.json["row"], range(2, 362))
    assert both("predict", "model", "data.csv", "--interval", "0.9", "-o", "out.csv")[1].status == 0
    assert_allclose(pd.read_csv("out.csv").T, np.array(list(whole.json.values()), float))


def test_a_late_mistake_leaves_no_predictions(both, command):
    command("fit", "data.csv", FORMULA, "--save", "model")
    write("kept", "out.csv")
    for data in (with_cell("zebra", "g", 58), DATA.assign(x=DATA.x.mask(DATA.index > 40, "?"))):
        write(csv(data))
        for output in ([], ["-o", "out.csv"]):
            whole, streamed = both("predict", "model", "data.csv", *output)
            assert (streamed, streamed.status, streamed.out) == (whole, 1, "")
    assert Path("out.csv").read_text() == "kept"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (FORMULA, "--clusters g"),
        (f"{FORMULA} + offset(count)", ""),
        ("y ~ cr(x, df=5, constraints='center')", ""),
    ],
)
def test_what_needs_all_rows_loads_them_unless_told_to_stream(
    both, command, monkeypatch, text, arguments
):
    arguments = "fit", "data.csv", text, "--json", *arguments.split()
    whole, streamed = both(*arguments)
    assert streamed.status == 1
    assert "needs all the rows in memory" in streamed.err
    assert "--no-stream" in streamed.err
    monkeypatch.setattr(chunk_store, "_MAX_LOADED_CELLS", 10)
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 700)
    large = command(*arguments)
    assert (large.out, large.err[:20]) == (whole.out, "Loading all 60 rows.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--model poisson", "--model poisson"),
        ("--model logistic --lam auto", "a logistic fit"),
        ("--model logistic --firth", "--firth"),
        ("--lam auto --cv 5", "--cv 5"),
        ("--lam auto --cv gcv", "--cv gcv"),
        ("--report page.html", "--report"),
    ],
)
def test_options_that_cannot_stream_are_refused_before_reading(command, options, cause):
    outcome = command("fit", "absent.csv", "y ~ x", "--stream", *options.split())
    assert f"{cause} needs all the rows" in outcome.err
    assert "or pass --no-stream" in outcome.err


def test_progress_is_drawn_on_a_terminal(command, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    outcome = command("fit", "data.csv", FORMULA, "--stream", "--json")
    assert outcome.json["n"] == 60
    assert "Reading data.csv" in outcome.err
    assert "Pass 1" in outcome.err


def test_a_full_disk_names_the_way_out(command, monkeypatch):
    class Full(tempfile.SpooledTemporaryFile):
        def write(self, data):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    assert "Set TMPDIR" in command("fit", "data.csv", FORMULA, "--stream").err


def test_a_large_file_streams_by_itself_in_memory_that_does_not_grow(command, monkeypatch):
    monkeypatch.setattr(chunk_store, "_MAX_LOADED_CELLS", 10_000)
    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 100_000)
    header, _, rows = csv(DATA.round(2)).partition("\n")

    def peak(copies):
        write(f"{header}\n{rows * copies}")
        tracemalloc.start()
        try:
            assert command("fit", "data.csv", FORMULA, "--json").json["n"] == 60 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1000)  # compiles
    assert peak(4000) < 1.3 * peak(1000)
