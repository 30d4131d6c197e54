"""How close do autodiff and finite differences come to the gradient derived by hand?"""

import jax
import jax.numpy as jnp
import numpy as np
from harness import main

from jaxreg import analytic, losses


def experiment(figure, rng, small):
    n, p, steps = 200 if small else 2000, 5, np.logspace(-12, 0, 49)
    X, at = (rng.normal(size=shape).astype(np.float32) for shape in ((n, p), p))
    y = 1.0 * (rng.random(n) < 0.5)
    by_hand = analytic.logistic_loss_gradient(at, X, y, 0.1)

    def error(gradient):
        return np.linalg.norm(np.asarray(gradient) - by_hand, axis=-1) / np.linalg.norm(by_hand)

    def loss(coef):
        return losses.logistic_loss(coef, X, y, 0.1)

    numbers, moves = {}, steps[:, None, None] * np.eye(p)
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), ("float32", "float64"), strict=True):
        with jax.enable_x64(dtype == "float64"):
            point, each = jnp.asarray(at, dtype), jax.jit(jax.vmap(jax.vmap(loss)))
            above, below, middle = (np.asarray(each(at + m)) for m in (moves, -moves, 0 * moves))
            autodiff = error(jax.jit(jax.grad(loss))(point))
        central = error((above - below) / (2 * steps[:, None]))
        axes.loglog(steps, error((above - middle) / steps[:, None]), label="forward differences")
        axes.loglog(steps, central, label="central differences")
        axes.axhline(autodiff, color="black", label="autodiff")
        axes.set(title=dtype, xlabel="step", ylabel="relative error")
        numbers |= {f"autodiff, {dtype}": autodiff, f"best differences, {dtype}": central.min()}
    figure.axes[0].legend(loc="lower left")
    return numbers


if __name__ == "__main__":
    main(experiment)
