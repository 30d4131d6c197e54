"""With collinear columns, how much does ridge gain, and which rule finds the best λ?"""

import numpy as np
from harness import main

import jaxreg


def experiment(figure, rng, small):
    n, p, repeats, lams = 50, 20, 100 if small else 2000, np.logspace(-3, 3, 49)
    X = rng.normal(size=(n, 1)) + 0.15 * rng.normal(size=(n, p))  # correlations of 0.98
    truth = rng.normal(size=p) / 2
    Y = (X @ truth)[:, None] + rng.normal(size=(n, repeats))
    errors = jaxreg.ridge_path(X, Y, lams).coef - truth[:, None]
    bias, variance = (errors.mean(2) ** 2).sum(1), errors.var(2).sum(1)

    axes = figure.subplots()
    for label, curve in {"bias²": bias, "variance": variance, "error": bias + variance}.items():
        axes.loglog(lams, curve, label=label)
    numbers = {"error of least squares": bias[0] + variance[0]}
    numbers["error at the best λ"] = min(bias + variance)
    for method, marker in {"loo": "o", "gcv": "x", "evidence": "s"}.items():
        best = jaxreg.ridge_cv(X, Y, cv=method, per_target=True, inference=False)
        error = ((best.fit.coef - truth[:, None]) ** 2).sum(0).mean()
        axes.plot(np.median(best.lam), error, "k" + marker, fillstyle="none", label=method)
        numbers[f"error by {method}"] = error
    axes.set(xlabel="λ; of a rule, its median", ylabel="in the coefficients", ylim=(0.05, None))
    axes.legend(ncols=2)
    return numbers


if __name__ == "__main__":
    main(experiment)
