"""The `jaxreg` command."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import count

import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_table

import jaxreg
from jaxreg import cli

DATA = make_table().rename(columns={"z": "body_fat"}).assign(k=lambda data: 1000 * data.k + 234)
FORMULA = "y ~ x + g + body_fat + k"
CLEAN = DATA.to_csv(index=False, lineterminator="\n")
PEER = smf.ols(FORMULA, DATA).fit()
PARAMS = PEER.params[["Intercept", "x", "g[T.a]", "g[T.b]", "body_fat", "k"]]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(CLEAN)
    return lambda *arguments: Outcome(cli.run(list(arguments)), *capsys.readouterr())


def write(content, name="data.csv"):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())


def with_cell(value, column="x", row=7):
    """Row 7 of the frame is row 9 of the file."""
    data = DATA.astype(object)
    data.loc[row, column] = value
    return data


def csv(data=DATA, **options):
    return data.to_csv(index=False, lineterminator="\n", **options)


def grouped(mark):
    return DATA.assign(k=[f"{k:,}".replace(",", mark) for k in DATA.k])


def test_fit_prints_the_summary_or_json(run):
    assert run("fit", "data.csv", FORMULA).out.strip() == str(
        jaxreg.formula.ols(FORMULA, DATA).summary()
    )
    found = run("fit", "data.csv", FORMULA, "--json").json
    assert (found["terms"], found["n"]) == (list(PARAMS.index), 60)
    assert_allclose(found["params"], PARAMS)
    assert_allclose(found["stderr"], PEER.bse[PARAMS.index])


@pytest.mark.parametrize(
    ("response", "arguments", "call"),
    [
        (
            "y",
            "--lam 2 --standardize",
            lambda f: jaxreg.formula.ridge(f, DATA, 2, standardize=True),
        ),
        ("y", "--model ridge --lam auto", lambda f: jaxreg.formula.ridge_cv(f, DATA).fit),
        (
            "y",
            "--weights K --cov-type hc3",
            lambda f: jaxreg.formula.ols(f, DATA, weights="k", cov_type="hc3"),
        ),
        ("sick", "--model logistic", lambda f: jaxreg.formula.logistic(f, DATA)),
        (
            "count",
            "--model poisson --offset log(x)",
            lambda f: jaxreg.formula.glm(f, DATA, "poisson", offset="log(x)"),
        ),
    ],
)
def test_models(run, response, arguments, call):
    text = FORMULA.replace("y", response, 1).replace("+ k", "+ I(x**2)")
    found, expected = run("fit", "data.csv", text, "--json", *arguments.split()).json, call(text)
    assert_allclose([found["params"], found["stderr"]], [expected.params, expected.stderr])


SAVED_FILES = [
    (csv(sep=";"), ""),
    (csv(sep="\t"), ""),
    ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
    (CLEAN.replace("\n", "\r"), ""),
    ("\n\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n", 5) + "\n", ""),
    (CLEAN.replace(",", " , ").replace("\n", " \n"), ""),
    (csv(quoting=1).replace(",", ", "), ""),
    (CLEAN.replace("\n", ",\n"), ""),
    (csv(DATA.rename(columns=lambda name: f" {name.upper().replace('_', ' ')}")), ""),
    ("Results for y, 2024\nx\n\n" + csv(sep=";"), ""),
    ("sep=;\n" + csv(sep=";"), ""),
    (CLEAN.replace("-", "−"), ""),
    (DATA.to_csv(), ""),
    (csv(sep=";", decimal=","), "--decimal ,"),
    (csv(grouped("."), sep=";", decimal=","), "--decimal , --thousands ."),
    (csv(grouped(",")), "--thousands ,"),
    (CLEAN.replace("yes", "sí").encode("cp1252"), "--encoding cp1252"),
    (csv(sep="\t").encode("utf-16"), "--encoding utf-16"),
    (CLEAN + "1,1,Total,1,1,,1\n", "--skip-footer 1"),
    (CLEAN + "?,1,a,1,1,no,1\n1,1,a,1, ? ,no,1\nNA,1,a,1,1,no,1\n", "--na ?"),
]


@pytest.mark.parametrize(("content", "arguments"), SAVED_FILES, ids=count())
def test_files_as_people_save_them(run, content, arguments):
    write(content)
    found = run("fit", "data.csv", FORMULA, "--json", *arguments.split()).json
    assert (found["terms"], found["n"]) == (list(PARAMS.index), 60)
    assert_allclose(found["params"], PARAMS)


def test_parquet_and_xlsx(run):
    DATA.to_parquet("data.parquet")
    with pd.ExcelWriter("data.xlsx") as book:
        pd.DataFrame({"about": ["nothing"]}).to_excel(book, sheet_name="notes")
        DATA.astype({"k": str}).to_excel(book, sheet_name="trial", startrow=2, startcol=1)
    for file in (["data.parquet"], ["data.xlsx", "--sheet", "trial"]):
        assert_allclose(run("fit", *file, FORMULA, "--json").json["params"], PARAMS)
    assert "--sheet picks another" in run("fit", "data.xlsx", FORMULA).err


@pytest.mark.parametrize("kind", ["csv", "excel", "parquet"])
def test_a_number_that_marks_a_missing_value(run, kind):
    name = f"marked.{kind.replace('excel', 'xlsx')}"
    getattr(pd.concat([DATA, DATA[:1].assign(x=-999.0)]), f"to_{kind}")(name, index=False)
    found = run("fit", name, FORMULA, "--na", "-999", "--json").json
    assert found["n_dropped"] == 1
    assert_allclose(found["params"], PARAMS)


def test_codes_that_are_equal_as_numbers_stay_apart(run):
    text = FORMULA.replace("g", "C(g)")
    for codes, levels in ((["2.1", "2.10", "4"], ["2.10", "4"]), (["10", "9", "8"], ["9", "10"])):
        write(csv(DATA.assign(g=codes * 20)))
        terms = run("fit", "data.csv", text, "--json").json["terms"]
        assert terms[2:4] == [f"C(g)[T.{level}]" for level in levels]


def test_a_row_of_data_is_not_the_header(run):
    write(DATA[["x", "y"]].assign(smoker=["y", "n"] * 30).to_csv())
    assert run("fit", "data.csv", "y ~ .", "--json").json["terms"][1:] == ["x", "smoker[T.y]"]


def test_a_column_that_is_compared_with_text_stays_text(run):
    write(csv(DATA.assign(g=["01", "02"] * 30)))
    found = run("fit", "data.csv", 'y ~ I(g == "01")', "--weights", "x^2", "--json").json
    assert_allclose(
        found["params"], jaxreg.ols(np.arange(60) % 2 == 0, DATA.y, weights=DATA.x**2).params
    )


def test_an_error_cell_in_a_workbook_is_not_a_missing_value(run):
    with_cell("#DIV/0!").to_excel("data.xlsx", index=False)
    assert openpyxl.load_workbook("data.xlsx").active["A9"].data_type == "e"
    assert "'x' looks numeric, but row 9 holds '#DIV/0!'" in run("fit", "data.xlsx", FORMULA).err


MISTAKES = [
    (csv(with_cell("12 kg")), [], "Column 'x' looks numeric, but row 9 holds '12 kg'"),
    ("Title\n\n" + csv(with_cell("#DIV/0!")), [], "row 11 holds '#DIV/0!'"),
    (csv(with_cell("1,234", "k")), [], "Column 'k' looks numeric, but row 9 holds '1,234'"),
    (csv(with_cell("?", "y")), [], "row 9 holds '?'. Correct the value. If it marks a missing"),
    (csv(with_cell("1,234", "k")).replace('"', ""), [], "Row 9 of data.csv has more cells"),
    (csv(with_cell("1,2,3,4", "k")).replace('"', ""), [], "Row 9 of data.csv has more cells"),
    (csv(with_cell("1,2,3,4", "k", 0)).replace('"', ""), [], "Row 2 of data.csv has more"),
    (csv(with_cell("inf")), [], "infinite in row 9, column 'x'"),
    (csv(sep=";", decimal=","), [], "--decimal ','"),
    (csv(with_cell("1 234,5", "k"), sep=";"), ["--thousands", " "], "--decimal ','"),
    (csv(with_cell("1,5", "k")), ["--thousands", ","], "row 9 holds '1,5'"),
    (csv(grouped("."), sep=";", decimal=","), ["--decimal", ","], "--thousands '.'"),
    (CLEAN.replace("yes", "sí").encode("cp1252"), [], "--encoding"),
    (CLEAN.encode("utf-16"), [], "--encoding"),
    (CLEAN + "1,1,Total,1,1,,1\n", [], "Row 62 of data.csv says 'Total'"),
    (CLEAN + "1,1,Sum,1,1,,1\n\n,,Source: lab\n", [], "--skip-footer 2 to stop above it"),
    (csv(grouped(".").replace("1.234", "987"), sep=";"), [], "'k' has 2.234 in row "),
    (csv(with_cell("TRUE")), [], "row 9 holds 'TRUE'"),
    (
        csv(with_cell("1,234", "k").assign(note="")).replace('"', ""),
        [],
        "Row 9 of data.csv has",
    ),
    (csv(DATA.assign(note=["", "^", "", "^"] * 15)).replace("^", '"'), [], "quote in row 3 "),
    (CLEAN + '"1,1', [], "quote in row 62"),
    (csv(DATA.assign(g=[f"id{i}" for i in range(60)])), [], "'g' has 60 different values"),
    (csv(DATA.assign(y=DATA.sick)), [], "For classes pass --model logistic"),
    (csv(DATA.assign(y=DATA.x > 2.5)), ["--model", "logistic"], "Pass --firth"),
    (CLEAN.replace("sick", "x"), [], "several columns named 'x'"),
    (CLEAN.replace("body_fat", "body_fit"), [], "no column 'body_fat'. Is it body_fit?"),
    (CLEAN.partition("\n")[0], [], "has no rows"),
    ("", [], "has no rows"),
    (CLEAN.partition("\n")[2], [], "has no header"),
    (CLEAN, ["--lam", "-1"], "--lam has '-1'"),
    (CLEAN, ["--model", "ols", "--lam", "1"], "has no penalty"),
    (CLEAN, ["--model", "lasso"], "lasso"),
    (CLEAN, ["--save", "./data.csv"], "would be overwritten"),
    (CLEAN, ["--report", "absent/page.html"], "folder does not exist"),
]


@pytest.mark.parametrize(("content", "arguments", "message"), MISTAKES, ids=count())
def test_a_mistake_gets_one_line(run, content, arguments, message):
    write(content)
    outcome = run("fit", "data.csv", FORMULA, *arguments)
    assert (outcome.status > 0, outcome.out, outcome.err.count("\n")) == (True, "", 1)
    assert message in outcome.err


def test_predict_keeps_rows_aligned(run):
    run("fit", "data.csv", FORMULA, "--save", "model")
    new = with_cell(None).drop(columns="y").iloc[:10, ::-1]
    write(csv(new.rename(columns=str.upper), sep=";"))
    assert run("predict", "model", "data.csv", "--interval", "0.9", "-o", "out.csv").status == 0
    found, expected = pd.read_csv("out.csv"), PEER.get_prediction(DATA[:10]).summary_frame(0.1)
    expected.iloc[7] = np.nan
    assert_array_equal(found.row, range(2, 12))
    assert_allclose(found.iloc[:, 1:], expected[["mean", "obs_ci_lower", "obs_ci_upper"]])
    assert run("predict", "model", "data.csv", "--json").json["prediction"][7] is None
    write("x,g,body_fat,k\nNA,NA,NA,NA\n,,,\n\n1,a,1,1\n,,,\n")
    assert run("predict", "model", "data.csv", "--json").json["row"] == [2, 3, 5]
    write(csv(with_cell("zebra", "g")))
    assert "category 'zebra' in row 9" in run("predict", "model", "data.csv").err
    assert "is damaged" in run("predict", "data.csv", "data.csv").err


def test_predicted_labels_stay_text(run):
    write(csv(DATA.assign(y=np.where(DATA.sick == "yes", "=1+1", "no"), g=["01", "A", "B"] * 20)))
    run("fit", "data.csv", FORMULA, "--model", "logistic", "--save", "model")
    write(csv(DATA.assign(g="01")))
    found = pd.read_csv(io.StringIO(run("predict", "model", "data.csv").out))
    assert_array_equal(found["class"], np.where(found.prediction > 0.5, "no", "'=1+1"))


def test_predict_with_a_path_from_arrays(run):
    path = jaxreg.load(
        saved := os.path.join(os.path.dirname(__file__), "saved", "ridge-path-1.jaxreg")
    )
    write(csv(new := make_table().assign(a=1, b=0)))
    assert_allclose(
        run("predict", saved, "data.csv", "--json").json["prediction[lam=10]"], path.predict(new)[1]
    )


def test_sweep(run):
    best = jaxreg.formula.ridge_cv(FORMULA, DATA)
    outcome = run("sweep", "data.csv", FORMULA, "--plot", "sweep.png")
    (line,) = [line for line in outcome.out.splitlines() if line.strip().endswith("best")]
    assert float(line.split()[1]) == pytest.approx(best.scores.min(), rel=1e-5)
    with open("sweep.png", "rb") as image:
        assert image.read(4) == b"\x89PNG"
    found = run("sweep", "data.csv", FORMULA, "--lams", "1e-3:1e6:100", "--json").json
    expected = jaxreg.formula.ridge_cv(FORMULA, DATA, np.logspace(-3, 6, 100))
    assert_allclose(found["scores"], expected.scores)
    assert_allclose(found["path"], expected.path.params)


def test_the_report_is_one_page_in_which_text_stays_text(run):
    write(csv(with_cell(40, "y").replace({"g": {"a": "z<script>$a^$"}})))
    assert run("fit", "data.csv", FORMULA, "--lam", "auto", "--report", "page.html").status == 0
    with open("page.html", encoding="utf-8") as file:
        page = file.read()
    assert page.count('src="data:image/png') == page.count("src=") == 3
    assert "&lt;script&gt;" in page
    assert not any(word in page for word in ("<script", "href", "http:", "https:"))
    assert "studentised residuals: row 9 " in page


def test_verify_notices_a_wrong_formula(run, monkeypatch):
    right = jaxreg.analytic.poisson_loss_gradient
    monkeypatch.setattr(jaxreg.analytic, "poisson_loss_gradient", lambda *a: 1.01 * right(*a))
    outcome = run("verify")
    rows = [line.split() for line in outcome.out.splitlines() if " float" in line[:40]]
    assert outcome.status == 1
    assert [row[0] for row in rows if row[2] != "ok"] == ["poisson_loss"] * 2
    assert len(rows) == 12


def test_command_writes_no_cache(tmp_path):
    command = [sys.executable, "-m", "jaxreg", "fit", "data.csv", "y ~ x", "--json"]
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    done = subprocess.run(
        command, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert Outcome(done.returncode, done.stdout, done.stderr).json["n"] == 60
    assert done.stderr == ""
    assert not (tmp_path / "jaxreg").exists()
