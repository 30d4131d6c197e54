"""How often does a 95% predictive interval hold the new observation?"""

from harness import main

import jaxreg


def experiment(figure, rng, small):
    repeats, sizes = (2000, [8, 64]) if small else (20_000, [6, 8, 12, 16, 32, 64, 128])
    X, new = rng.normal(size=(max(sizes), 3)), rng.normal(size=(20, 3))
    coverage = {"exact": [], "plug-in": []}
    for n in sizes:
        fit = jaxreg.ols(X[:n], X[:n].sum(1, keepdims=True) + rng.normal(size=(n, repeats)))
        y = new.sum(1, keepdims=True) + rng.normal(size=(len(new), repeats))
        for kind, shares in coverage.items():
            ends = fit.predictive(new, plug_in=kind == "plug-in").interval(0.95)
            shares.append(((ends[..., 0] < y) & (y < ends[..., 1])).mean())

    axes = figure.subplots()
    axes.axhline(0.95, color="black", linestyle=":")
    for kind, shares in coverage.items():
        axes.semilogx(sizes, shares, "o-", label=kind)
    axes.set(xlabel="rows, for three columns", ylabel="coverage")
    axes.legend()
    return {f"{kind} at n = 8": shares[sizes.index(8)] for kind, shares in coverage.items()}


if __name__ == "__main__":
    main(experiment)
