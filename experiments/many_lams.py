"""With one λ for each group of columns, does a gradient beat a grid?

The count for `tune` leaves out two sweeps of a single λ: for its start, and to check its end.
"""

from itertools import product

import numpy as np
from harness import main

import jaxreg


def experiment(figure, rng, small):
    count, n = (3, 80) if small else (5, 200)
    groups = np.arange(count).repeat(12)
    X = rng.normal(size=(n, len(groups)))
    y = X @ (rng.normal(size=len(groups)) * np.geomspace(1, 0.01, count)[groups])
    y += rng.normal(size=n)
    tuned = jaxreg.tune(X, y, groups, shrinkage=0)
    grid = rng.permutation(list(product(np.logspace(0, 4, 3 if small else 5), repeat=count)))
    scores = [
        jaxreg.ridge_cv(X, y, [1.0], penalty_factor=lams[groups], inference=False).scores[0]
        for lams in grid
    ]

    axes = figure.subplots()
    for label, each in {"gradient": tuned.scores, "grid, in random order": scores}.items():
        axes.semilogx(np.arange(1, len(each) + 1), np.minimum.accumulate(each), label=label)
    axes.set(xlabel="scores computed", ylabel="best leave-one-out error so far")
    axes.legend()
    return {
        "score by gradient": tuned.score,
        "its steps": len(tuned.scores),
        "score on the grid": min(scores),
        "its points": len(grid),
    }


if __name__ == "__main__":
    main(experiment)
