"""A workload with its data on the device, in float32 and float64, beside the device's own bound.

`run.py` starts this for each workload if JAX has an accelerator, or with --device.
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from contenders import contenders
from timing import largest_error, least_time


def timed(call):
    return least_time(lambda: jax.block_until_ready(call()), 5)


def rates(dtype):
    """Operations a second in a square product at full precision, and bytes a second in a sum."""
    order = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (order, order), dtype)
    long = jnp.tile(square, (8, 1))
    product = timed(lambda: jnp.dot(square, square, precision="highest"))[0]
    return 2 * order**3 / product, long.nbytes / timed(long.sum)[0]


def least_operations(model, X, y, lams):
    """One symmetric Gram matrix, and for a likelihood one gradient at each λ."""
    columns = min(X.shape[-2:])
    if model in ("ridge", "ols", "loo", "targets"):
        return X.size * (columns + 2 * y.size // len(y))
    classes = len(np.unique(y)) if model == "multinomial" else 1
    return X.size * (columns + 4 * classes * (len(lams) if lams.any() else 1))


def main(folder, model, precision):
    with Path(folder, "data").open("rb") as file:
        X, y, lams, expected = pickle.load(file)
    name = next(name for name in contenders(model) if "vmap" not in name or "jit" in name)
    run = contenders(model)[name][0](None)
    jax.config.update("jax_enable_x64", precision == "float64")
    on_device = jax.block_until_ready(jnp.asarray(X, precision))
    label = f"jaxreg, {precision} on {jax.devices()[0].device_kind}"
    try:
        warm, first, found = timed(lambda: run(on_device, jnp.asarray(y), lams))
    except ValueError as error:
        return print(f"| {label} | refused: {str(error)[:60]} | | | | |")
    speed, bandwidth = rates(precision)
    bound = max(least_operations(model, X, y, lams) / speed, on_device.nbytes / bandwidth)
    limits = f"{speed / 1e12:.3g} TFLOP/s, {bandwidth / 1e9:.0f} GB/s"
    error = largest_error(np.asarray(found), expected)
    times = f"{warm:.3g} | {first:.3g}"
    print(f"| {label} | {times} | | {error:.0e} | bound {bound:.2g} s ({limits}) |")


if __name__ == "__main__":
    main(*sys.argv[1:])
