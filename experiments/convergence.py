"""How fast do the closed form, Newton's method and gradient descent converge?

Times are warm, and of whole fits that stop at each of several tolerances.
"""

import time

import numpy as np
import optax
from harness import main

import jaxreg


def experiment(figure, rng, small):
    n, p = (300, 5) if small else (50_000, 50)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    y = X @ rng.normal(size=p) * 2 / np.sqrt(p) + rng.logistic(size=n)
    descent = {"optimizer": optax.sgd(1.0)}
    runs = {
        "ridge, closed form": (jaxreg.ridge, y, {}),
        "ridge, Newton": (jaxreg.ridge, y, {"solver": "newton"}),
        "logistic, Newton": (jaxreg.logistic, y > 0, {"solver": "newton"}),
        "logistic, descent": (jaxreg.logistic, y > 0, descent),
    }
    by_step, by_time = figure.subplots(1, 2)
    numbers = {}
    for name, (model, response, options) in runs.items():

        def fit(tol, model=model, response=response, options=options):
            start = time.perf_counter()
            found = model(X, response, 1e-4, tol=tol, history=True, inference=False, **options)
            return time.perf_counter() - start, found

        best = fit(1e-11)[1]
        seconds, fits = zip(*map(fit, (1e-1, 1e-3, 1e-5, 1e-7)), strict=True)
        errors = [np.linalg.norm(one.coef - best.coef) / np.linalg.norm(best.coef) for one in fits]
        excess = best.loss_history / best.loss_history[-1] - 1
        by_step.semilogy(excess.clip(min=1e-16), ".-", label=name)
        by_time.loglog(seconds, np.maximum(errors, 1e-16), "o-")
        numbers[f"steps to 1e-7, {name}"] = fits[-1].n_iter
    by_step.set(xlabel="step", ylabel="relative excess of the objective")
    by_step.set_xscale("symlog", linthresh=10)
    by_step.set_xlim(left=-0.5)
    by_step.legend(fontsize="small")
    by_time.set(xlabel="seconds", ylabel="relative error of the coefficients")
    by_time.tick_params(axis="x", which="minor", labelbottom=False)
    return numbers


if __name__ == "__main__":
    main(experiment)
