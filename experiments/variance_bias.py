"""By how much does the maximum-likelihood estimate of σ² fall short?"""

import numpy as np
from harness import main

import jaxreg


def experiment(figure, rng, small):
    n, repeats = 20, 2000 if small else 20_000
    X, noise = rng.normal(size=(n, 14)), rng.normal(size=(n, repeats))
    columns = np.array([2, 9] if small else [1, 2, 4, 6, 9, 12, 14])
    fits = [jaxreg.ols(X[:, :p], noise) for p in columns]
    likeliest = np.array([fit.sigma2_ml.mean() for fit in fits])
    unbiased = np.array([fit.sigma2.mean() for fit in fits])

    axes, rank = figure.subplots(), columns + 1
    axes.plot(rank, 1 - rank / n, "k:", label="(n − p) / n")
    axes.plot(rank, likeliest, "o", label="sigma2_ml")
    axes.plot(rank, unbiased, "s", label="sigma2")
    axes.set(xlabel=f"parameters p, at n = {n}", ylabel="mean estimate / σ²")
    axes.legend()
    return {
        "mean sigma2_ml / σ² at p = n / 2": likeliest[rank == n // 2][0],
        "mean sigma2 / σ² at p = n / 2": unbiased[rank == n // 2][0],
    }


if __name__ == "__main__":
    main(experiment)
