"""What frames, formulas, the estimators and the command line cost over the array call."""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from sklearn import linear_model
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_score
from workloads import WORKLOADS, synthetic

import jaxreg
import jaxreg.sklearn
from jaxreg.cli.job import Job
from jaxreg.cli.options import ModelName
from jaxreg.formula.model import learn

STATSMODELS = """
import sys, pandas, statsmodels.formula.api as smf
data = pandas.read_csv(sys.argv[1])
print(smf.logit("y ~ " + " + ".join(data.columns[:-1]), data).fit().summary())
"""


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(title, calls, rounds):
    """The calls take turns, so that a busy spell of the machine slows them alike."""
    times = np.array([[seconds(call) for call in calls.values()] for _ in range(1 + rounds)])
    warm = times[1:].min(axis=0)
    for name, first, least in zip(calls, times[0], warm, strict=True):
        print(
            f"| {title} | {name} | {first:.3g} | {least:.3g} | {least / warm[0]:.2f} |", flush=True
        )


def as_table(X, y):
    return pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])]).assign(y=y)


def single_fits(model, X, y):
    is_linear, table = model == "ols", as_table(X, y)
    lam = 0.0 if is_linear else 1 / (2 * len(y))
    job = Job(ModelName(model), "y ~ .", {}, lam)
    call = jaxreg.ols if is_linear else partial(jaxreg.logistic, lam=lam)
    estimator = jaxreg.sklearn.LinearRegression if is_linear else jaxreg.sklearn.LogisticRegression
    one_block = pd.DataFrame(X, columns=table.columns[:-1])
    by_column = pl.DataFrame({name: table[name].to_numpy(copy=True) for name in one_block})
    design = learn("y ~ .", table, {}, not is_linear)[:2]
    formula = jaxreg.formula.ols if is_linear else partial(jaxreg.formula.logistic, lam=lam)
    return {
        "arrays": lambda: call(X, y),
        "pandas": lambda: call(one_block, table.y),
        "estimator": lambda: estimator().fit(X, y),
        "formula, given its design": lambda: call(*design),
        "formula": lambda: formula("y ~ .", table),
        "command, given its table": lambda: str(job.fit_frame(table).summary()),
        "polars": lambda: call(by_column, y),
    }


def ridge_selection(X, y):
    alphas = np.logspace(-2, 4, 100)
    return {
        "arrays": lambda: jaxreg.ridge_cv(X, y, alphas),
        "estimator": lambda: jaxreg.sklearn.RidgeCV(alphas).fit(X, y),
    }


def logistic_selection(X, y):
    alphas, folds = np.logspace(4, -2, 50), StratifiedKFold(5)
    options = {"alphas": alphas, "scoring": "neg_log_loss"}
    return {
        "arrays": lambda: jaxreg.logistic_cv(X, y, alphas / (2 * len(y)), folds),
        "estimator": lambda: jaxreg.sklearn.LogisticRegressionCV(**options).fit(X, y),
    }


def uneven_folds(X, y):
    groups = np.random.default_rng(0).integers(37, size=len(y))
    score = partial(cross_val_score, X=X, y=y, groups=groups, cv=GroupKFold(10))
    # As in `run.py`, the peer gets the loosest tolerance at which it is within 1e-6.
    model = partial(linear_model.LogisticRegression, solver="newton-cholesky")
    exact = model(tol=1e-12).fit(X, y).coef_
    for tol in 10.0 ** -np.arange(2, 13):
        peer = model(tol=tol)
        if np.linalg.norm(peer.fit(X, y).coef_ - exact) <= 1e-6 * np.linalg.norm(exact):
            break
    return {
        "estimator": lambda: score(jaxreg.sklearn.LogisticRegression()),
        "scikit-learn": lambda: score(peer),
    }


def commands(folder, X, y):
    """Whole processes."""
    as_table(X, y).to_csv(file := Path(folder, "data.csv"), index=False)
    run = partial(subprocess.run, check=True, capture_output=True)
    command = [sys.executable, "-m", "jaxreg", "fit", file, "y ~ .", "--model", "logistic"]
    return {
        "jaxreg fit": lambda: run(command),
        "statsmodels script": lambda: run([sys.executable, "-c", STATSMODELS, file]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    rng = np.random.default_rng(parser.parse_args().seed)
    warnings.simplefilter("ignore")

    def data(model, n, p):
        return synthetic(model, n, p)(rng, 1)

    print(
        "| Workload | Interface | First, s | Warm, s | Over the first row |\n|---|---|--:|--:|--:|"
    )
    compare("ols, 500,000 × 100", single_fits("ols", *data("ridge", 500_000, 100)), 7)
    compare("logistic, 200,000 × 100", single_fits("logistic", *data("logistic", 200_000, 100)), 5)
    compare("logistic, flights", single_fits("logistic", *WORKLOADS["flights"].make(rng, 1)), 15)
    compare("logistic, 200 × 5", single_fits("logistic", *data("logistic", 200, 5)), 30)
    compare("leave-one-out, 100,000 × 200", ridge_selection(*data("ridge", 100_000, 200)), 3)
    compare("5 folds, 20,000 × 100", logistic_selection(*data("logistic", 20_000, 100)), 3)
    compare("cross_val_score, 50,000 × 60", uneven_folds(*data("logistic", 50_000, 60)), 2)
    for n, p in ((200, 5), (200_000, 40)):
        with tempfile.TemporaryDirectory() as folder:
            compare(f"command, {n:,} × {p}", commands(folder, *data("logistic", n, p)), 2)


if __name__ == "__main__":
    main()
