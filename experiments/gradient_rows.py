"""Which rows drive the gradient of the logistic loss?"""

import jax
import numpy as np
from harness import main

import jaxreg


def experiment(figure, rng, small):
    n = 300 if small else 2000
    X = rng.normal(size=(n, 2))
    y = 1.0 * (X @ [4, -4] + rng.logistic(size=n) > 0)
    fit = jaxreg.logistic(X, y, intercept=False)
    one_row = jax.grad(lambda coef, x, y: jaxreg.losses.logistic_loss(coef, x[None], y[None]))
    pulls = np.linalg.norm(jax.vmap(one_row, (None, 0, 0))(fit.coef, X, y), axis=1)
    shares = np.cumsum(np.sort(pulls)[::-1]) / pulls.sum()
    is_wrong = fit.predict_class(X) != y

    left, right = figure.subplots(1, 2)
    left.scatter(*X.T, s=1 + 40 * pulls, c=y, cmap="coolwarm", alpha=0.6, linewidths=0)
    left.set(title="area: the size of the row's gradient")
    right.plot(np.arange(1, n + 1) / n, shares)
    right.set(xlabel="share of the rows, strongest first", ylabel="share of the summed sizes")
    return {
        "share of rows that are misclassified": is_wrong.mean(),
        "their share of the summed sizes": pulls[is_wrong].sum() / pulls.sum(),
    }


if __name__ == "__main__":
    main(experiment)
