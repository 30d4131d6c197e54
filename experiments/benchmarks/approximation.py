"""How good is the λ that approximate leave-one-out picks, judged by true refits?"""

import itertools
import warnings

import numpy as np
from scipy.special import expit
from sklearn.model_selection import LeaveOneOut

import jaxreg

LAMS = np.logspace(-10, 2, 24)
SHAPES = [(200, 5), (60, 50), (60, 150)]
DESIGNS = {
    "normal": lambda rng, n, p: rng.normal(size=(n, p)),
    "correlated": lambda rng, n, p: rng.normal(size=(n, p)) + 2 * rng.normal(size=(n, 1)),
    "sparse": lambda rng, n, p: 1.0 * (rng.random((n, p)) < np.geomspace(0.3, 0.01, p)),
    "heavy-tailed": lambda rng, n, p: rng.standard_t(2, size=(n, p)),
}


def compare(shape, design, signal, level, rng):
    """The error of the chosen λ's score, and how much worse than the best that λ truly is."""
    X = design(rng, *shape)
    eta = X @ rng.normal(size=shape[1])
    y = rng.random(len(X)) < expit(signal * ((eta - eta.mean()) / eta.std() + level))
    if min(y.sum(), (~y).sum()) < 2:
        return np.nan, np.nan
    true, found = (jaxreg.logistic_cv(X, y, LAMS, cv).scores for cv in (LeaveOneOut(), "alo"))
    return abs(found.min() / true[found.argmin()] - 1), true[found.argmin()] / true.min() - 1


def main():
    warnings.simplefilter("ignore", jaxreg.FitWarning)
    rng = np.random.default_rng(1)
    print("| Shape | Problems | Error of the score: median | worst | Excess loss: median | worst |")
    print("|---|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        cases = itertools.product(DESIGNS.values(), (1, 4, 30), (0, -1))
        found = np.array([compare(shape, *case, rng) for case in cases])
        found = found[~np.isnan(found[:, 0])]
        cells = [f"{summary(column):.2%}" for column in found.T for summary in (np.median, np.max)]
        print(f"| {shape[0]} × {shape[1]} | {len(found)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
