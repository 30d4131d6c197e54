"""What happens to the test error as the number of columns passes the number of rows?"""

import jax
import numpy as np
from harness import main

import jaxreg


def experiment(figure, rng, small):
    n, total, repeats = (20, 80, 10) if small else (50, 200, 100)
    counts, lams = np.arange(2, total + 1, 2), np.r_[1e-8, np.logspace(-1, 3, 17)]
    X, truth = rng.normal(size=(repeats, n, total)), rng.normal(size=total)
    truth /= np.linalg.norm(truth)
    Y = X @ truth + 0.3 * rng.normal(size=(repeats, n))

    @jax.jit
    def test_errors(is_used):
        """Columns of zeros stand for those left out, so that X keeps its shape."""

        def one(X, y):
            coef = jaxreg.ridge_path(X * is_used, y, lams, intercept=False).coef
            return ((coef - truth[None]) ** 2).sum(1) + 0.3**2

        return jax.numpy.median(jax.vmap(one)(X, Y), axis=0)

    errors = np.array([test_errors(np.arange(total) < count) for count in counts])
    axes = figure.subplots()
    axes.semilogy(counts / n, errors[:, 0], label="λ = 1e-8: least squares, of least norm")
    axes.semilogy(counts / n, errors.min(1), label="ridge at the best λ")
    axes.set(xlabel="columns / rows", ylabel="median test error")
    axes.legend()
    return {
        "p / n at the peak": counts[errors[:, 0].argmax()] / n,
        "error at the peak": errors[:, 0].max(),
        "error of ridge there": errors[errors[:, 0].argmax()].min(),
        "error at p = 4n": errors[-1, 0],
    }


if __name__ == "__main__":
    main(experiment)
