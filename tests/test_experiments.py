"""Each experiment, at its small size, finds what theory says that it should."""

import importlib
from pathlib import Path

import numpy as np
import pytest

# Of the numbers that the experiment returns, in their order.
EXPECTED = {
    "sampling": lambda bias, gap: bias < 0.08 and gap < 0.1,
    "variance_bias": lambda *means: means == pytest.approx((0.5, 1), abs=0.03),
    "coverage_of_intervals": lambda exact, plug_in: abs(exact - 0.95) < 0.015 and plug_in < 0.8,
    "collinearity": lambda plain, best, *rules: best < plain / 3 and max(rules) < 1.5 * best,
    "convergence": lambda closed, ridge, newton, descent: (
        (closed, ridge) == (0, 1) and 3 * newton < descent
    ),
    "gradient_rows": lambda rows, share: rows < 0.15 and share > 0.5,
    "finite_differences": lambda a32, d32, a64, d64: a32 < 1e-6 < d32 and a64 < 1e-14 < d64 < 1e-9,
    "double_descent": lambda at, peak, ridge, wide: at == 1 and peak > 10 * ridge > 10 * wide,
    "deblurring": lambda blurred, corner, best: best <= corner < blurred / 2,
    "many_lams": lambda gradient, steps, grid, points: gradient < grid,
}


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")


@pytest.mark.parametrize("name", EXPECTED)
def test_experiment(name, tmp_path):
    run, module = importlib.import_module("harness").run, importlib.import_module(name)
    assert EXPECTED[name](*run(module.experiment, tmp_path, small=True).values())
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_one_command_runs_them_all():
    assert set(importlib.import_module("run_all").NAMES) == set(EXPECTED)


def test_the_benchmark_of_interfaces_times_one_fit(monkeypatch):
    """It reaches past the public interface, so nothing else keeps it in step."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments" / "benchmarks")
    script = importlib.import_module("interfaces")
    X, y = script.synthetic("ridge", 200, 5)(np.random.default_rng(0), 1)
    found = {name: call() for name, call in script.single_fits("ols", X, y).items()}
    expected = found["arrays"].coef
    assert found.pop("command, given its table") == str(found["formula"].summary())
    assert found.pop("estimator").coef_ == pytest.approx(expected)
    for fit in found.values():
        assert fit.coef == pytest.approx(expected)
