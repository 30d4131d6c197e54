"""The array namespace of the numerical core, with the semantics of `jax.numpy`.

A function runs in JAX if one of its positional arguments is a JAX array, and in NumPy otherwise.
One that creates an array does so in JAX while a transformation is active. Code that uses this
namespace must not assign in place (`x -= y` mutates a NumPy array), or index out of range.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax
from scipy import special

from jaxreg.backend.modes import FLOAT32, FLOAT64, is_tracing, working_dtype

# A JAX array, a tracer or a NumPy array: the core passes all three through the same code.
Array = Any
type ArrayFunction = Callable[..., Array]

# A lookup here is several times faster than isinstance(value, jax.Array).
HOST_TYPES = frozenset(
    {np.ndarray, np.float64, np.float32, np.bool_, np.int32, np.int64, float, int, bool, type(None)}
)


def has_jax_array(values: Any) -> bool:
    """Whether `values`, or a list or tuple among them, contains a JAX array."""
    for value in values:
        if type(value) not in HOST_TYPES and (
            has_jax_array(value)
            if isinstance(value, list | tuple)
            else isinstance(value, jax.Array)
        ):
            return True
    return False


def _dispatch(in_numpy: ArrayFunction, in_jax: ArrayFunction) -> ArrayFunction:
    def call(*args: Any, **kwargs: Any) -> Array:
        for arg in args:
            if type(arg) not in HOST_TYPES and has_jax_array((arg,)):
                return in_jax(*args, **kwargs)
        return in_numpy(*args, **kwargs)

    return call


def _dispatch_name(name: str) -> ArrayFunction:
    return _dispatch(getattr(np, name), getattr(jnp, name))


def _dispatch_constructor(name: str) -> ArrayFunction:
    in_numpy, in_jax = getattr(np, name), getattr(jnp, name)

    def call(shape: Any, dtype: Any = None) -> Array:
        return (in_jax if is_tracing() else in_numpy)(shape, dtype or working_dtype())

    return call


def canonicalize(array: Array) -> Array:
    """Narrow a NumPy float64 array if x64 is off, as JAX would."""
    is_narrowed = not jax.enable_x64.value and array.dtype == FLOAT64
    return array.astype(FLOAT32) if is_narrowed else array


# Constructors

zeros = _dispatch_constructor("zeros")
ones = _dispatch_constructor("ones")


def asarray(value: Any, dtype: Any = None) -> Array:
    if is_tracing() or has_jax_array((value,)):
        return jnp.asarray(value, dtype)
    return np.asarray(value, dtype) if dtype else canonicalize(np.asarray(value))


def full(shape: Any, value: Any, dtype: Any = None) -> Array:
    if is_tracing() or has_jax_array((value,)):
        return jnp.full(shape, value, dtype)
    return np.full(shape, value, dtype) if dtype else canonicalize(np.full(shape, value))


def eye(row_count: int, column_count: int | None = None, *, dtype: Any = None) -> Array:
    return (jnp if is_tracing() else np).eye(
        row_count, column_count, dtype=dtype or working_dtype()
    )


def arange(*bounds: int, dtype: Any = None) -> Array:
    return (jnp if is_tracing() else np).arange(*bounds, dtype=dtype)


# Functions whose NumPy form is slow on small arrays, or has other defaults


# The result type of `where` for some pairs of scalars. Scalars are faster than arrays of rank 0.
_SCALAR_TYPES: dict[tuple[type, type], type] = {
    pair: strong
    for strong, weak in ((np.float64, float), (np.float64, int), (np.int32, int), (np.bool_, bool))
    for pair in ((strong, strong), (strong, weak), (weak, strong))
}


def _where(condition: Array, chosen: Array, other: Array) -> Array:
    if type(condition) is np.bool_ and (
        scalar_type := _SCALAR_TYPES.get((type(chosen), type(other)))
    ):
        return scalar_type(chosen if condition else other)
    if type(chosen) is float or type(other) is float:  # two Python scalars would give float64
        are_weak = not (hasattr(chosen, "dtype") or hasattr(other, "dtype"))
        chosen = working_dtype().type(chosen) if are_weak else chosen
    return np.where(condition, chosen, other)


def _stack(arrays: Any, axis: int = 0) -> Array:
    return np.stack(arrays, axis) if axis else np.array(arrays)


def _get_power_of_two(array: Array) -> Array:
    return np.ldexp(0.5, np.frexp(array)[1])


def _truncate_to_power_of_two(array: Array) -> Array:
    return lax.bitcast_convert_type(lax.bitcast_convert_type(array, np.int64) >> 52 << 52, FLOAT64)


def _pad(array: Array, widths: Any, constant_values: Any = 0) -> Array:
    if widths == (1, 0) and array.ndim == 1:  # the intercept's entry, which most calls add
        padded = np.empty(len(array) + 1, array.dtype)
        padded[0], padded[1:] = constant_values, array
        return padded
    widths = [widths] * array.ndim if type(widths[0]) is int else widths
    spans = list(zip(widths, array.shape, strict=True))
    padded = np.zeros([before + size + after for (before, after), size in spans], array.dtype)
    if constant_values:
        padded.fill(constant_values)
    padded[tuple([slice(before, before + size) for (before, _), size in spans])] = array
    return padded


def _clip(array: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(array, low), high)


def _broadcast_to(array: Array, shape: tuple[int, ...]) -> Array:
    if getattr(array, "shape", None) == shape:
        return array
    if isinstance(array, np.ndarray | np.generic) and array.size == math.prod(shape):
        return array.reshape(shape)
    return np.broadcast_to(array, shape)


def _diag(array: Array) -> Array:
    matrix = np.zeros((len(array), len(array)), array.dtype)
    matrix.ravel()[:: len(array) + 1] = array
    return matrix


def _full_like(array: Array, value: Array) -> Array:
    result = np.empty(array.shape, array.dtype)
    result.fill(value)
    return result


where = _dispatch(_where, jnp.where)
pad = _dispatch(_pad, jnp.pad)
clip = _dispatch(_clip, jnp.clip)
broadcast_to = _dispatch(_broadcast_to, jnp.broadcast_to)
diag = _dispatch(_diag, jnp.diag)  # of a vector only
full_like = _dispatch(_full_like, jnp.full_like)
ones_like = _dispatch(partial(_full_like, value=1), jnp.ones_like)
zeros_like = _dispatch(lambda array: np.zeros(array.shape, array.dtype), jnp.zeros_like)
outer = _dispatch(lambda a, b: a[:, None] * b, jnp.outer)
tile = _dispatch(lambda array, count: array if count == 1 else np.tile(array, count), jnp.tile)
# NumPy's own warn if every entry is NaN.
nanmedian = _dispatch(lambda a: a.min() if np.isnan(a).all() else np.nanmedian(a), jnp.nanmedian)
nanmin = _dispatch(np.fmin.reduce, jnp.nanmin)  # of a vector
stack = _dispatch(_stack, jnp.stack)
rint = _dispatch_name("rint")
# Of a positive float64 array: the largest power of two that does not exceed each entry.
floor_to_power_of_two = _dispatch(_get_power_of_two, _truncate_to_power_of_two)
argsort = _dispatch(partial(np.argsort, stable=True), jnp.argsort)

# Functions that NumPy and JAX share

abs = _dispatch_name("abs")
add = _dispatch_name("add")
append = _dispatch_name("append")
atleast_1d = _dispatch_name("atleast_1d")
atleast_3d = _dispatch_name("atleast_3d")
column_stack = _dispatch_name("column_stack")
concatenate = _dispatch_name("concatenate")
cumprod = _dispatch_name("cumprod")
cumsum = _dispatch_name("cumsum")
diff = _dispatch_name("diff")
exp = _dispatch_name("exp")
expand_dims = _dispatch_name("expand_dims")
expm1 = _dispatch_name("expm1")
fmax = _dispatch_name("fmax")
fmin = _dispatch_name("fmin")
hypot = _dispatch_name("hypot")
isfinite = _dispatch_name("isfinite")
isinf = _dispatch_name("isinf")
isnan = _dispatch_name("isnan")
isneginf = _dispatch_name("isneginf")
kron = _dispatch_name("kron")
lexsort = _dispatch_name("lexsort")
linspace = _dispatch_name("linspace")
log = _dispatch_name("log")
log1p = _dispatch_name("log1p")
logical_not = _dispatch_name("logical_not")
maximum = _dispatch_name("maximum")
minimum = _dispatch_name("minimum")
moveaxis = _dispatch_name("moveaxis")
nan_to_num = _dispatch_name("nan_to_num")
gradient = _dispatch_name("gradient")
median = _dispatch_name("median")
positive = _dispatch_name("positive")
ptp = _dispatch_name("ptp")
repeat = _dispatch_name("repeat")
reshape = _dispatch_name("reshape")
resize = _dispatch_name("resize")
roll = _dispatch_name("roll")
searchsorted = _dispatch_name("searchsorted")
select = _dispatch_name("select")
sign = _dispatch_name("sign")
sort = _dispatch_name("sort")
sqrt = _dispatch_name("sqrt")
square = _dispatch_name("square")
take = _dispatch_name("take")
take_along_axis = _dispatch_name("take_along_axis")

# Special functions

expit = _dispatch(special.expit, jax.nn.sigmoid)
gammaln = _dispatch(special.gammaln, jax.scipy.special.gammaln)
logit = _dispatch(special.logit, jax.scipy.special.logit)
logsumexp = _dispatch(special.logsumexp, jax.nn.logsumexp)
ndtr = _dispatch(special.ndtr, jax.scipy.special.ndtr)
softmax = _dispatch(special.softmax, jax.nn.softmax)

# Operations of `jax.lax`


def _sum_segments(values: Array, index: Array, count: int) -> Array:
    if values.ndim == 1:
        return np.bincount(index, values, count)[:count].astype(values.dtype, copy=False)
    return accumulate_segments(np.zeros((count, *values.shape[1:]), values.dtype), index, values)


def _find_largest(values: Array, count: int) -> Array:
    values = np.where(np.isnan(values), np.inf, values)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], stable=True)[:count]].astype(np.int32)


def _round_to_26_bits(array: Array) -> Array:
    return ((array.view(np.int64) + 2**26) >> 27 << 27).view(FLOAT64)


# (values, index, count) The sum of the rows of `values` at each index below `count`.
sum_segments = _dispatch(_sum_segments, jax.ops.segment_sum)
# (values, count) The indices of the `count` largest values, in descending order.
find_largest = _dispatch(_find_largest, lambda values, count: lax.top_k(values, count)[1])
# (array, first, count) Consecutive rows, from an index that may be traced.
slice_rows = _dispatch(lambda a, first, count: a[first : first + count], lax.dynamic_slice_in_dim)
round_to_26_bits = _dispatch(_round_to_26_bits, lambda array: lax.reduce_precision(array, 11, 25))
bitcast = _dispatch(lambda array, dtype: array.view(dtype), lax.bitcast_convert_type)
cummax = _dispatch(np.maximum.accumulate, lax.cummax)
# The product of the vectors along the last axis. On a GPU, `jnp.vecdot` may round to TF32.
vecdot = _dispatch(np.vecdot, lambda a, b: (a * b).sum(-1))
# Of two arrays (batch, classes, rows), with a class axis of length 1 in the result.
sum_products_over_classes = _dispatch(
    lambda a, b: np.einsum("...kn,...kn->...n", a, b)[:, None],
    lambda a, b: (a * b).sum(1, keepdims=True),
)
stop_gradient = _dispatch(lambda value: value, lax.stop_gradient)
# Keeps XLA from fusing or constant-folding across it.
optimization_barrier = _dispatch(lambda value: value, lax.optimization_barrier)


def accumulate_segments(sums: Array, index: Array, values: Array) -> Array:
    """Add each row of `values` to that row of `sums`. NumPy does so in place."""
    if has_jax_array((sums, index, values)):
        return jnp.asarray(sums).at[index].add(values)
    np.add.at(sums, index, values)
    return sums


def set_rows(array: Array, index: Array, rows: Array) -> Array:
    """Return `array` with these `rows` at `index`. A negative index is skipped."""
    if has_jax_array((array, index, rows)):
        return jnp.asarray(array).at[index].set(rows, mode="drop", wrap_negative_indices=False)
    is_set = index >= 0
    return at(array)[index[is_set]].set(rows[is_set]) if is_set.any() else array


class at:
    """`at(array)[index].set(value)` is `array.at[index].set(value)`: it returns a copy."""

    __slots__ = ("array", "index")

    def __init__(self, array: Array) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> at:
        self.index = index
        return self

    def _update(self, name: str, update: Callable[..., None], value: Array) -> Array:
        if has_jax_array((self.array, self.index, value)):
            return getattr(jnp.asarray(self.array).at[self.index], name)(value)
        copy = self.array.copy()
        update(copy, self.index, value)
        return copy

    def set(self, value: Array) -> Array:
        return self._update("set", np.ndarray.__setitem__, value)

    def add(self, value: Array) -> Array:
        """Repeated indices accumulate."""
        return self._update("add", np.add.at, value)
