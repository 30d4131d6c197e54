"""What a short job costs: small fits, a whole script, and a gradient."""

import subprocess
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import linear_model
from timing import largest_error, time_for
from workloads import synthetic

import jaxreg

SCRIPT = """
import numpy as np, {module}
rng = np.random.default_rng(0)
X = rng.normal(size=(200, 5))
y = 1 * (X.sum(1) + 2 * rng.logistic(size=200) > 0)
print({fit}.summary())
"""


def row(label, call, other, against):
    """The two calls take turns, so that a busy spell of the machine slows them alike."""
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    own, theirs = np.min([[time_for(f, 0.2) for f in (call, other)] for _ in range(4)], axis=0)
    times = f"{1e3 * first:.3g} | {1e3 * own:.3g} | {against} | {1e3 * theirs:.3g}"
    print(f"| {label} | {times} | {own / theirs:.2f} |", flush=True)


def single_fits(rng):
    X, y = synthetic("ridge", 200, 5)(rng, 1)
    least_squares = linear_model.LinearRegression()
    row("`ols`, 200 × 5", partial(jaxreg.ols, X, y), partial(least_squares.fit, X, y), "sklearn")
    peer = partial(linear_model.Ridge(solver="cholesky").fit, X, y)
    row("`ridge`, 200 × 5", partial(jaxreg.ridge, X, y, 1.0), peer, "sklearn")
    X, y = synthetic("logistic", 200, 5)(rng, 1)
    model = partial(linear_model.LogisticRegression, alpha=0, solver="newton-cholesky")
    exact = model(tol=1e-12).fit(X, y).coef_
    peers = (model(tol=tol) for tol in 10.0 ** -np.arange(2, 13))
    peer = next(peer for peer in peers if largest_error(peer.fit(X, y).coef_, exact) <= 1e-6)
    row("`logistic`, 200 × 5", partial(jaxreg.logistic, X, y), partial(peer.fit, X, y), "sklearn")
    X, y = synthetic("ridge", 500_000, 100)(rng, 1)
    peer = partial(linear_model.Ridge(solver="cholesky").fit, X, y)
    row("`ridge`, 500,000 × 100", partial(jaxreg.ridge, X, y, 1.0), peer, "sklearn")


def whole_scripts():
    def script(module, fit):
        command = [sys.executable, "-c", SCRIPT.format(module=module, fit=fit)]
        return partial(subprocess.run, command, check=True, capture_output=True)

    peer = script("statsmodels.api as sm", "sm.Logit(y, sm.add_constant(X)).fit()")
    row("A whole script", script("jaxreg", "jaxreg.logistic(X, y)"), peer, "statsmodels")


def gradient(rng, fit, n, p):
    X, y = synthetic(fit.__name__, n + n // 4, p)(rng, 1)

    def loss(lam, X, y):
        return jnp.mean((fit(X[:n], y[:n], lam).predict(X[n:]) - y[n:]) ** 2)

    def finished(function, *data):
        return lambda: jax.block_until_ready(function(0.01, *data))

    label = f"`grad` through `{fit.__name__}`, {n:,} × {p}"
    with jax.enable_x64(True):
        row(label, finished(jax.grad(loss), X, y), finished(loss, X, y), "the fit")
        data = jnp.asarray(X), jnp.asarray(y)
        jitted = (finished(jax.jit(f), *data) for f in (jax.grad(loss), loss))
        row(f"{label}, under `jit`", *jitted, "the fit")


def main():
    rng = np.random.default_rng(0)
    print("| Job | First, ms | Warm, ms | Against | ms | Time over theirs |")
    print("|---|--:|--:|---|--:|--:|")
    single_fits(rng)
    whole_scripts()
    for fit in (jaxreg.ridge, jaxreg.logistic):
        gradient(rng, fit, 5000, 50)
        gradient(rng, fit, 100_000, 100)


if __name__ == "__main__":
    main()
