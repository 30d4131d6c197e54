"""Tail probabilities and quantiles, from SciPy. Infinite `df` gives the normal or χ² limit.

JAX has no t quantile, and its beta functions lose digits at large `df`, in float32 all of them.
Traced arguments therefore reach SciPy through a callback, and are evaluated in float64.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from jaxreg.tracing import Array, is_traced, refuse_derivatives


def _on_host(function: Callable[..., np.ndarray]) -> Callable[..., Array]:
    def evaluate(arguments: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(function(*arguments.astype(np.float64)), arguments.dtype)

    def call(*arguments: Array) -> Array:
        if not any(isinstance(argument, jax.Array) for argument in arguments):
            return evaluate(np.array(np.broadcast_arrays(*arguments), np.float64))[()]
        dtype = jnp.result_type(float)
        stacked = jnp.stack(jnp.broadcast_arrays(*arguments), axis=-1).astype(dtype)
        if not is_traced(stacked):
            return jnp.asarray(evaluate(np.moveaxis(np.asarray(stacked), -1, 0)))
        stacked = refuse_derivatives("A p-value or quantile", stacked)

        # The callback's thread knows nothing of a `jax.enable_x64` scope, so the bits travel.
        def callback(raw: Array) -> np.ndarray:
            values = np.ascontiguousarray(raw).view(dtype)[..., 0]
            return evaluate(np.moveaxis(values, -1, 0))[..., None].copy().view(np.uint16)

        raw = lax.bitcast_convert_type(stacked, jnp.uint16)
        result = jax.ShapeDtypeStruct((*raw.shape[:-2], raw.shape[-1]), raw.dtype)
        raw = jax.pure_callback(callback, result, raw, vmap_method="broadcast_all")
        return lax.bitcast_convert_type(raw, dtype)

    return call


@_on_host
def t_cdf(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(df), special.ndtr(t), special.stdtr(df, t))


@_on_host
def t_quantile(probability: np.ndarray, df: np.ndarray) -> np.ndarray:
    is_normal = np.isinf(df) | (probability == 0) | (probability == 1)
    return np.where(is_normal, special.ndtri(probability), special.stdtrit(df, probability))


@_on_host
def t_log_peak(df: np.ndarray) -> np.ndarray:
    """The log density at zero."""
    ratio = np.where(np.isinf(df), 1, special.poch(df / 2, 0.5) / np.sqrt(df / 2))
    return np.log(ratio / np.sqrt(2 * np.pi))


@_on_host
def f_tail(f: np.ndarray, df: np.ndarray, df_resid: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(df_resid), special.chdtrc(df, f * df), special.fdtrc(df, df_resid, f))


def chi2_tail(statistic: Array, df: Array) -> Array:
    return f_tail(statistic / df, df, np.inf)


def two_sided(t: Array, df: Array) -> Array:
    """From the lower tail, so that tiny p-values keep their digits."""
    return 2 * t_cdf(-abs(t), df)


def critical_value(level: Array, df: Array) -> Array:
    """The half-width, in standard errors, of a central interval."""
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level is {level}; pass a probability between 0 and 1, such as 0.95.")
    return -t_quantile((1 - level) / 2, df)
