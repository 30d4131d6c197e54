"""Do least-squares estimates scatter as σ² (XᵀX)⁻¹ says?"""

import numpy as np
from harness import main
from scipy import stats

import jaxreg


def experiment(figure, rng, small):
    n, repeats, truth = 12, 2000 if small else 20_000, np.array([1.0, 2.0, -1.0])
    X = rng.normal(size=(n, 2)) @ [[1, 0.8], [0, 0.6]]
    A = np.column_stack([np.ones(n), X])
    fit = jaxreg.ols(X, (A @ truth)[:, None] + rng.normal(size=(n, repeats)))  # a target a repeat
    cov = np.linalg.inv(A.T @ A)

    left, right = figure.subplots(1, 2)
    left.plot(*fit.coef[:, :2000], ".", markersize=2)
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.sqrt(stats.chi2.ppf(0.95, 2)) * np.array([np.cos(angles), np.sin(angles)])
    left.plot(*(truth[1:, None] + np.linalg.cholesky(cov[1:, 1:]) @ circle), label="95%, in theory")
    left.set(xlabel="first coefficient", ylabel="second coefficient")
    t, grid = (fit.coef[0] - truth[1]) / fit.stderr[1], np.linspace(-5, 5, 101)
    right.hist(t, grid, density=True, alpha=0.6)
    right.plot(grid, stats.t.pdf(grid, n - 3), label=f"Student's t, {n - 3} degrees of freedom")
    right.set(xlabel="error / standard error")
    for axes in (left, right):
        axes.legend(loc="upper right")
    return {
        "largest bias, in standard errors": max(
            abs(fit.params.mean(1) - truth) / np.sqrt(cov.diagonal())
        ),
        "relative gap in the covariance": np.linalg.norm(np.cov(fit.params) - cov)
        / np.linalg.norm(cov),
    }


if __name__ == "__main__":
    main(experiment)
