"""The file readers, without a fit. Each test runs on one block in memory and on many on disk."""

import io
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from jaxreg.cli.job import Job
from jaxreg.cli.options import ModelName
from jaxreg.cli.readers import csv, parquet
from jaxreg.cli.readers.options import ReadOptions, Requirements
from jaxreg.cli.readers.table import read_table

ROWS = [f"shop{i},{i},{i % 7}.5" for i in range(30)]
IDS = [None, *(10**17 + i for i in range(29))]


@pytest.fixture(params=[False, True], ids=["loaded", "streamed"])
def read(request, tmp_path, monkeypatch):
    """Return a function that reads a file, or a list of CSV lines, for a formula."""
    monkeypatch.chdir(tmp_path)
    if request.param:
        monkeypatch.setattr(csv, "_BLOCK_BYTES", 100)
        monkeypatch.setattr(parquet, "_BATCH_CELLS", 20)

    def read_frame(source, model="y ~ x", clusters=None, **options):
        if isinstance(source, list):
            Path("data.csv").write_text("\n".join(source) + "\n", encoding="utf-8")
            source = "data.csv"
        if isinstance(model, str):
            model = Job(ModelName.ols, model, {"clusters": clusters}).requirements
        table = read_table(ReadOptions(Path(source), stream=request.param, **options), model)
        assert_frame_equal(pd.concat(table), table.load())
        return table.load()

    return read_frame


def insert_row(row, index=10):
    """The row at `index` is row `index + 2` of the file."""
    return ["shop,x,y", *ROWS[:index], row, *ROWS[index:]]


def cycle_values(*values):
    return ["g,y", *(f"{values[i % len(values)]},{i}" for i in range(30))]


def write_workbook(lines, *replacements):
    """Write data.xlsx, then apply regular expression `replacements` to the XML of its sheet."""
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for line in lines:
        cells = line.split(",") if isinstance(line, str) else line
        workbook.active.append(
            [float(c) if re.fullmatch(r"\d[\d.]*", str(c)) else c for c in cells]
        )
    workbook.save(buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile("data.xlsx", "w") as target:
        for name in source.namelist():
            content = source.read(name).decode()
            for pattern, replacement in replacements if "sheet1" in name else ():
                content, count = re.subn(pattern, replacement, content)
                assert count
            target.writestr(name, content)
    return "data.xlsx"


@pytest.mark.parametrize("index", [0, 4, 10, 11, 30])
def test_short_row_is_rejected_unless_padded(read, index):
    with pytest.raises(ValueError, match=f"Row {index + 2} .* fewer cells.*--pad-rows"):
        read(insert_row("a,3", index))
    frame = read(insert_row("a,3", index), pad_rows=True)
    assert list(frame.index) == list(range(2, 33))
    assert list(frame.index[frame.y.isna()]) == [index + 2]


def test_trailing_separator_does_not_hide_short_row(read):
    with pytest.raises(ValueError, match=r"Row 12 .* fewer cells"):
        read([f"{line}," for line in insert_row("3,4")])


def test_short_footer_is_skipped(read):
    lines = ["shop,x,y", *ROWS, "", "Source: survey", "Exported today"]
    with pytest.raises(ValueError, match=r"Row 33 .*--skip-footer 2"):
        read(lines)
    assert len(read(lines, skip_footer=2)) == 30


@pytest.mark.parametrize("row", ['a,1,"2', 'a,"1,2'])
@pytest.mark.parametrize("index", [10, 30])
def test_unclosed_quote_is_rejected(read, row, index):
    with pytest.raises(ValueError, match=f"quote in row {index + 2} "):
        read(insert_row(row, index), "x ~ 1")


def test_separator_in_quotes_after_space_is_text(read):
    frame = read(insert_row(' "Smith, ""J""", 1, "2"'), "y ~ x + C(shop)")
    assert frame.loc[12].tolist() == ['Smith, "J"', 1, 2]


@pytest.mark.parametrize(
    "label", ["Total", "TOTAL:", "Grand Total", "Sub-total", "Summe", "合計", "Average", "{} Total"]
)
@pytest.mark.parametrize("index", [1, 10, 30])
@pytest.mark.parametrize("is_workbook", [False, True])
def test_total_row_is_rejected_anywhere(read, label, index, is_workbook):
    lines = insert_row(f"{label.format(f'shop{index - 1}')},45,150", index)
    source = write_workbook(lines) if is_workbook else lines
    with pytest.raises(ValueError, match=f"Row {index + 2} .*--totals drop"):
        read(source)
    assert read(source, totals="drop").x.tolist() == list(range(30))
    assert len(read(source, totals="keep")) == len(read(source, skip_footer=0)) == 31


def test_total_label_in_numeric_column_is_dropped_before_conversion(read):
    assert read(insert_row(",Total,150"), totals="drop").x.dtype == np.int64


@pytest.mark.parametrize("label", ["Total", "Mean"])
def test_repeated_subtotals_are_rejected(read, label):
    rows = [f"{label},1,1" if i % 5 == 4 else row for i, row in enumerate(ROWS)]
    with pytest.raises(ValueError, match=r"Row 6 .*6 here"):
        read(["shop,x,y", *rows, "Grand total,1,1"], skip_footer=1)


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize("formula", ["y ~ g", "y ~ 1"])
def test_total_row_in_parquet_is_rejected(read, dtype, formula):
    labels = pd.Series([*"abab", "Total", *"abab"], dtype=dtype)
    pd.DataFrame({"g": labels, "y": range(9)}).to_parquet("data.parquet")
    with pytest.raises(ValueError, match=r"Row 5 .*--totals"):
        read("data.parquet", formula)
    assert len(read("data.parquet", formula, totals="drop")) == 8
    assert len(read("data.parquet", formula, totals="keep")) == 9


def test_na_among_regions_requires_na_option(read):
    with pytest.raises(ValueError, match=r"NA in row 3, among codes such as EMEA"):
        read(cycle_values("EMEA", "NA", "APAC"), "y ~ g")


def test_unlabeled_row_of_sums_is_rejected(read):
    with pytest.raises(ValueError, match=r"Row 32 .*sum.*--skip-footer 1"):
        read(insert_row(",435,100", 30))


@pytest.mark.parametrize(
    "levels",
    [
        ("Good", "Average", "Poor"),
        ("Total", "Partial"),
        ("Alien", "Total Recall", "Heat"),
        ("YES", "NO", "NA"),
        ("M", "F", "NA"),
        ("1.2.3", "1.2.4"),
        ("10-19", "20-29"),
    ],
)
def test_categories_are_not_rejected(read, levels):
    assert set(read(cycle_values(*levels), "y ~ g").g.dropna()) == set(levels) - {"NA"}


def test_rare_rating_average_is_not_a_total(read):
    ratings = ["Good", "Average", "Poor", "Average", *["Excellent", "Very poor"] * 13]
    assert read(cycle_values(*ratings), "y ~ g").g.tolist() == ratings


def test_no_break_space_and_padding_do_not_split_a_category(read):
    assert set(read(cycle_values("A B", "A\xa0B", "A B\0", " A B\xa0"), "y ~ g").g) == {"A B"}


def test_three_digit_groups_require_decimal_option(read):
    lines = ["x;y", *(f"{i};{i + 1}" for i in range(200)), "1;1.047"]
    with pytest.raises(ValueError, match=r"1.047 in row 202.*--decimal"):
        read(lines)
    assert read(lines, decimal=".").y[202] == 1.047
    assert read(lines, decimal=",", thousands=".").y[202] == 1047
    for decimal in ("0.125", "1.5", "1234.567"):
        assert read([*lines, f"1;{decimal}"]).y[202] == 1.047


@pytest.mark.parametrize("marker", [".", "NA"])
@pytest.mark.parametrize("formula", ["y ~ g", "y ~ C(g)", "y ~ .", 'y ~ I(g == "EU")'])
def test_ambiguous_marker_requires_na_option(read, marker, formula):
    lines = cycle_values("EU", marker, "AS")
    for source in (lines, write_workbook(lines)):
        with pytest.raises(ValueError, match=r"row 3\b.*--na"):
            read(source, formula)
        assert read(source, formula, na=[marker]).g.isna().sum() == 10
        assert (read(source, formula, na=[""]).g == marker).sum() == 10


@pytest.mark.parametrize("marker", [".", "NA"])
def test_prediction_reads_marker_as_level_of_saved_fit(read, marker):
    requirements = Requirements(["g"], levels={"g": ["EU", marker]}, is_prediction=True)
    assert set(read(cycle_values("EU", marker), requirements).g) == {"EU", marker}


def test_removed_column_is_not_validated(read):
    assert len(read(cycle_values("EU", "NA", "."), "y ~ . - g")) == 30


def test_integer_labels_stay_exact_beside_missing_value(read):
    data = pl.DataFrame({"id": IDS, "x": 1, "y": 1})
    data.write_csv("data.csv")
    data.write_parquet("data.parquet")
    for name in ("data.csv", "data.parquet"):
        assert read(name, clusters="id").id[1:].tolist() == IDS[1:]
    long_ids = [str(10**22 * (i + 1) + 1) for i in range(30)]
    assert read(cycle_values(*long_ids), "y ~ C(g)").g.tolist() == long_ids


@pytest.mark.parametrize("levels", [[1, 2, 10], [0.5, 1.5], ["low", "high"], [False, True]])
def test_parquet_categorical_keeps_levels_and_order(read, levels):
    column = pd.Categorical([*(levels[::-1] * 30)[:29], None], levels, ordered=True)
    pd.DataFrame({"g": column, "y": 1}).to_parquet("data.parquet")
    actual = read("data.parquet", "y ~ g").g
    assert (actual.cat.categories.tolist(), actual.cat.ordered) == (levels, True)
    assert actual.cat.codes.tolist() == column.codes.tolist()


def test_arrow_dictionary_of_integers_is_categorical(read):
    pq.write_table(pa.table({"g": pa.array(IDS).dictionary_encode(), "y": IDS}), "data.parquet")
    assert read("data.parquet", "y ~ g").g.cat.categories.tolist() == IDS[1:]


def test_parquet_period_is_not_a_number(read):
    months = pd.period_range("2024-01", periods=30, freq="M")
    pd.DataFrame({"x": months, "y": 1}).to_parquet("data.parquet")
    assert read("data.parquet").x.dtype == months.dtype


@pytest.mark.parametrize("dimensions", ["A1:C32", "A1:A1", "A1:B5"])
@pytest.mark.parametrize(
    ("cell", "message"), [("=2*3", "formula .* row 12"), ("#REF!", "row 12 holds '#REF!'")]
)
def test_invalid_workbook_cell_is_rejected(read, dimensions, cell, message):
    replacement = '<dimension ref="[^"]*"', f'<dimension ref="{dimensions}"'
    name = write_workbook(insert_row(f"a,1,{cell}"), replacement)
    for formula in ("y ~ x", "x ~ C(y)"):
        with pytest.raises(ValueError, match=message):
            read(name, formula)
    assert len(read(name, "x ~ 1")) == 31


def test_cached_formula_values_are_read(read):
    lines = insert_row("a,1,=2*3")
    assert read(write_workbook(lines, (r"</f><v ?/?>(</v>)?", "</f><v>6</v>"))).y[12] == 6
    assert np.isnan(read(write_workbook(lines, ('r="C12"', 'r="C12" t="str"'))).y[12])


def test_placeholder_formula_values_are_rejected(read):
    name = write_workbook(insert_row("a,1,=2*3"), (r"</f><v ?/?>(</v>)?", "</f><v>0</v>"))
    with pytest.raises(ValueError, match=r"formula .* row 12"):
        read(name)


def test_numeric_marker_matches_by_value(read):
    lines = ["x,y", "1,-999", '"1,000",2', "2,3"]
    frame = read(lines, thousands=",", na=["1,000", "-999.0"])
    assert frame.isna().to_numpy().tolist() == [[False, True], [True, False], [False, False]]


def test_polars_enum_keeps_order(read):
    levels = ["small", "medium", "large"]
    column = pl.Series(["large", None, "small", "medium"] * 8, dtype=pl.Enum(levels))
    pl.DataFrame({"g": column, "y": pl.Series([1, None] * 16, dtype=pl.Int8)}).write_parquet("a.pq")
    assert read("a.pq", "y ~ g").g.cat.categories.tolist() == levels


def test_workbook_numbers_ignore_decimal_option(read):
    name = write_workbook([["x", "y"], [1.234, "1.234,5"], [2, 0.5]])
    frame = read(name, decimal=",", thousands=".")
    assert frame.to_numpy().tolist() == [[1.234, 1234.5], [2, 0.5]]


def test_standard_input_is_read(read, monkeypatch):
    lines = ["shop,x,y", *ROWS]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert_frame_equal(read("-"), read(lines))
