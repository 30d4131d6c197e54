"""Ten groups of columns: jaxreg's `tune` against himalaya's random search, in time and error.

With --small: `tune` against one λ, on data small enough to overfit the score.
"""

import argparse
import time

import numpy as np
from himalaya.ridge import GroupRidgeCV

import jaxreg
from jaxreg.families import GAUSSIAN, as_family


def compare(seed, n, p):
    """Seconds, and the mean squared error on 20,000 new rows, for each contender."""
    rng, groups = np.random.default_rng(seed), np.arange(p) * 10 // p
    X = rng.normal(size=(n + 20_000, p)) + 0.5 * rng.normal(size=(n + 20_000, 10))[:, groups]
    signal = X @ (rng.normal(size=p) * np.array([1, 1, 0.5, 0.3, 0.1, 0.03, 0, 0, 0, 0])[groups])
    y = signal / signal.std() + rng.normal(size=len(X))

    def himalaya(X, y):
        search = {"alphas": np.logspace(-2, 6, 17), "progress_bar": False}
        options = {"solver_params": search, "fit_intercept": True, "random_state": seed}
        return GroupRidgeCV(groups, **options).fit(X, y)

    contenders = {
        "jaxreg tune, first call": lambda X, y: jaxreg.tune(X, y, groups).fit,
        "jaxreg tune, warm": lambda X, y: jaxreg.tune(X, y, groups).fit,
        "jaxreg ridge_cv, one λ": lambda X, y: jaxreg.ridge_cv(X, y).fit,
        "himalaya GroupRidgeCV, 100 draws": himalaya,
    }
    for name, run in contenders.items():
        start = time.perf_counter()
        model = run(X[:n], y[:n])
        yield name, time.perf_counter() - start, np.mean((model.predict(X[n:]) - y[n:]) ** 2)


def compare_small(family, coef, repeat_count=10):
    """The test deviance of `tune` without and with shrinkage, over that of one λ."""
    rng, groups, totals = np.random.default_rng(0), np.arange(len(coef)), np.zeros(3)
    for _ in range(repeat_count):
        X = rng.normal(size=(5040, len(coef)))
        y = {
            "gaussian": rng.normal(X @ coef),
            "binomial": 1.0 * (rng.logistic(X @ coef) > 0),
            "poisson": 1.0 * rng.poisson(np.exp(X @ coef)),
        }[family]
        train = X[:40], y[:40]
        results = [jaxreg.tune(*train, groups, family=family, shrinkage=s) for s in (0, 1)]
        results += [
            jaxreg.ridge_cv(*train) if family == "gaussian" else jaxreg.glm_cv(*train, family)
        ]
        for index, result in enumerate(results):
            eta = result.fit.linear_predictor(X[40:])
            totals[index] += np.mean(np.asarray(as_family(family, GAUSSIAN).deviance(eta, y[40:])))
    return totals[:2] / totals[2]


def print_small_table():
    print("| Family | Coefficients | `shrinkage=0` | Default |\n|---|---|--:|--:|")
    for family, size in {"gaussian": 0.3, "binomial": 0.4, "poisson": 0.15}.items():
        designs = {"All equal": np.full(10, size), "One nonzero": 6 * size * np.eye(10)[0]}
        for name, coef in designs.items():
            plain, shrunk = compare_small(family, coef)
            print(f"| {family} | {name} | {plain:.3f} | {shrunk:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1500)
    parser.add_argument("--columns", type=int, default=300)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    if arguments.small:
        print_small_table()
        return
    print("| Seed | | Time, s | Error on new rows |\n|---|---|--:|--:|")
    for seed in range(arguments.seeds):
        for name, seconds, error in compare(seed, arguments.rows, arguments.columns):
            print(f"| {seed} | {name} | {seconds:.3g} | {error:.4f} |", flush=True)


if __name__ == "__main__":
    main()
