"""The commands as a whole: messages, start-up, and the inference options."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxreg import InputError, cli, formula
from jaxreg.cli.terminal import render_message
from jaxreg.messages import Message, Parameter, Row


@pytest.fixture
def panel(tmp_path, monkeypatch):
    """Return a panel, which is also saved as data.csv in the working directory."""
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(96), 8)
    x = rng.normal(size=12)[firm] + rng.normal(size=96)
    y = x + rng.normal(size=12)[firm] + rng.normal(size=8)[year] + rng.normal(size=96)
    data = pd.DataFrame({"firm": firm + 10**17, "year": year, "x": x, "y": y, "sick": y > 0})
    monkeypatch.chdir(tmp_path)
    data.to_csv("data.csv", index=False)
    return data


@pytest.fixture
def run_command(capsys, panel):
    """Return a function that runs a command, and returns its output, or its error if it fails."""

    def run(*arguments, status=0):
        actual, (output, error) = cli.run(list(arguments)), capsys.readouterr()
        assert actual == status, error
        return error if status else json.loads(output) if "--json" in arguments else output

    return run


def run_process(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def test_only_structured_parts_of_message_are_rendered():
    message = Message("'row 1 firth=True' in row ", Row(1), "; ", Parameter("cov_type", '"hc1"'))
    for value in (message, InputError(message), UserWarning(message)):
        actual = render_message(value, lambda index: index + 10)
        assert actual == "'row 1 firth=True' in row 11; --cov-type hc1"


def test_plain_fit_imports_no_optional_library(panel):
    process = run_process("-X", "importtime", "-m", "jaxreg", "fit", "data.csv", "y ~ x")
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    unused = {"matplotlib", "openpyxl", "optax", "pyarrow.parquet", "rich", "scipy.stats", "tqdm"}
    assert not imported & unused


def test_process_exits_after_error_in_large_encoded_file(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("x;y\n" + "1.5;2.5\n" * 5_000_000, encoding="cp1252")
    options = "--encoding", "cp1252", "--decimal", ","
    assert run_process("-m", "jaxreg", "fit", str(path), "y ~ x", *options).returncode == 1


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_dates_are_not_implicit_categories(run_command, panel, suffix, stream):
    days = pd.to_datetime(panel.year, unit="D")
    data = panel.assign(day=days if suffix == "xlsx" else days.astype(str))
    getattr(data, f"to_{suffix.replace('xlsx', 'excel')}")(f"days.{suffix}", index=False)
    error = run_command("fit", f"days.{suffix}", "y ~ day", stream, status=1)
    assert all(text in error for text in ("dates", f"row {1 + (suffix != 'parquet')}", "C(day)"))


def test_unquoted_column_name_gets_backtick_hint(run_command, panel):
    panel.rename(columns={"x": "dose (mg)"}).to_csv("data.csv", index=False)
    assert "`dose (mg)`" in run_command("fit", "data.csv", "y ~ dose (mg)", status=1)


@pytest.mark.parametrize("clusters", ["firm + year", "FIRM"])
def test_clusters_match_library(run_command, panel, clusters):
    actual = run_command("fit", "data.csv", "y ~ x", "--clusters", clusters, "--json")
    expected = formula.ols("y ~ x", panel, clusters=clusters.lower())
    assert_allclose([actual["stderr"], actual["pvalue"]], [expected.stderr, expected.pvalue])
    assert actual["clusters"] == clusters.split(" + ")
    assert actual["cluster_counts"] == [12, 8][: len(actual["clusters"])]


def test_sweep_holds_out_whole_clusters(run_command, panel):
    actual = run_command("sweep", "data.csv", "y ~ x", "--clusters", "firm", "--json")
    assert_allclose(actual["scores"], formula.ridge_cv("y ~ x", panel, clusters="firm").scores)
    assert actual["method"] != "loo"


def test_penalized_intervals_require_allow_bias(run_command, panel):
    command = "fit", "data.csv", "sick ~ x", "--model", "logistic", "--lam", "0.1"
    fit = formula.logistic("sick ~ x", panel, 0.1)
    actual = run_command(*command, "--json", "--save", "model")
    assert actual["conf_int"] == actual["odds_ratio_conf_int"] == [[None, None]] * 2
    actual = run_command(*command, "--json", "--allow-bias")
    assert_allclose(actual["conf_int"], fit.conf_int(allow_bias=True))
    assert_allclose(actual["odds_ratio_conf_int"], np.exp(actual["conf_int"]))
    for options in ([], ["--allow-bias"]):
        summary = run_command(*command, "--report", "page.html", *options)
        page = Path("page.html").read_text(encoding="utf-8")
        assert ("ratio 97.5%" in summary) == ("ratio 97.5%" in page) == bool(options)
    command = "predict", "model", "data.csv", "--interval", "0.9"
    assert "pass --allow-bias" in run_command(*command, status=1)
    expected = fit.predict_interval(panel, 0.9, allow_bias=True)[:, 0]
    assert_allclose(run_command(*command, "--json", "--allow-bias")["lower"], expected)


def test_poisson_json_reports_dispersion(run_command, panel):
    actual = run_command("fit", "data.csv", "year ~ x", "--model", "poisson", "--json")
    mean = formula.glm("year ~ x", panel, "poisson").predict(panel)
    assert_allclose(actual["pearson_dispersion"], ((panel.year - mean) ** 2 / mean).sum() / 94)
    assert_allclose(actual["rate_ratio"], np.exp(actual["params"]))


def test_summary_notes_name_the_options(run_command):
    output = run_command("fit", "data.csv", "I(round(y * y * 9)) ~ x", "--model", "poisson")
    assert "use --cov-type hc3." in output
    assert "at this --lam" in run_command("fit", "data.csv", "y ~ x", "--lam", "1")
