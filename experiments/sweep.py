"""Check the derivatives, then sweep λ for ridge and logistic regression on real data.

The data ships with scikit-learn: diabetes (Efron, Hastie, Johnstone and Tibshirani, 2004) and
Wisconsin breast cancer (Wolberg, Street and Mangasarian, 1995).
"""

import argparse
import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.model_selection import train_test_split

import jaxreg
from jaxreg import analytic, losses


def derivatives_agree(name, X, y):
    report = jaxreg.check_derivatives(
        getattr(losses, name),
        0.1 / np.abs(X).max(axis=0),
        X,
        y,
        0.5,
        grad=getattr(analytic, f"{name}_gradient"),
        hessian=getattr(analytic, f"{name}_hessian"),
    )
    print(f"{name}: {report}\n")
    return report.ok


def squared_error(path, X, y):
    return ((path.predict(X) - y) ** 2).mean(axis=1)


def log_loss(path, X, y):
    return -np.log(path.predict_proba(X)[:, np.arange(len(y)), y]).mean(axis=1)


def sweep(axes, title, fit_path, score, X, y, lams):
    """Fit on three quarters of the rows, and score every λ on the rest."""
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    path = fit_path(X, y, lams, standardize=True)
    coef = path.coef * X.std(axis=0)
    scores = score(path, X_test, y_test)
    best = scores.argmin()

    print(f"{title}: {len(X)} × {X.shape[1]}, {path.converged.sum()} of {len(path)} fits converged")
    print(f"{'lam':>12}{'norm of coef':>15}{'held-out ' + score.__name__.replace('_', ' '):>25}")
    for i in sorted({*range(0, len(lams), 11), best}):
        print(
            f"{lams[i]:12.3g}{np.linalg.norm(coef[i]):15.4g}{scores[i]:25.5g}",
            "← best" * int(i == best),
        )
    print()
    axes.semilogx(lams, coef, linewidth=1)
    axes.axvline(lams[best], color="black", linestyle=":", label="best on held-out rows")
    axes.set(title=title, xlabel="λ", ylabel="coefficient per standard deviation")
    axes.legend()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="paths.png", help="where to save the plot")
    output = parser.parse_args().output
    diabetes = load_diabetes(return_X_y=True, scaled=False)
    cancer = load_breast_cancer(return_X_y=True)
    if not (
        derivatives_agree("ridge_loss", *diabetes) and derivatives_agree("logistic_loss", *cancer)
    ):
        sys.exit("The derivatives disagree.")

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    sweep(
        left,
        "Ridge, diabetes",
        jaxreg.ridge_path,
        squared_error,
        *diabetes,
        np.logspace(-1, 5, 100),
    )
    sweep(
        right,
        "Logistic, breast cancer",
        jaxreg.logistic_path,
        log_loss,
        *cancer,
        np.logspace(-5, 1, 100),
    )
    figure.savefig(output, dpi=130)
    print(f"Saved the paths to {output}")


if __name__ == "__main__":
    main()
