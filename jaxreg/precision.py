"""Which precision a call runs in, and the conversion of its arguments and results."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend.modes import check_xla_usable, is_host_array, is_tracing, suspend_tracing
from jaxreg.backend.modes import working_dtype as working_dtype
from jaxreg.backend.xp import HOST_TYPES
from jaxreg.frames import column_names, to_array
from jaxreg.messages import Message, Parameter, Row
from jaxreg.sharding import shares_host_memory, with_auto_axes
from jaxreg.sparse import is_scipy_sparse
from jaxreg.status import InputError
from jaxreg.tracing import Array, Deferred, is_staging, is_traced, namespace

_STATIC_PROPERTIES = ("classes", "terms", "formula", "n_dropped")


def _holds_jax(value: Any) -> bool:
    if isinstance(value, list | tuple) and len(value) > 10_000:  # too long to be worth flattening
        value = value[:1]
    return namespace(value) is jnp


def _copy_to_numpy(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.copy() if leaf.ndim else leaf[()]
    is_array = type(leaf) not in HOST_TYPES and isinstance(leaf, np.ndarray | jax.Array)
    return np.array(leaf)[()] if is_array else leaf


def _view_in_numpy(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array) or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    return np.asarray(leaf, np.float32 if leaf.dtype == jnp.bfloat16 else None)


def _fits_in_jax(array: Array) -> bool:
    """Text does not, and without x64 nor do 64-bit labels."""
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and not jax.enable_x64.value:
        return bool((array == array.astype(np.int32)).all())
    return array.dtype.kind in "biuf"


def _copy_to_jax[T](result: T) -> T:
    """With JAX arrays for the numeric NumPy leaves. A pending `Deferred` stays pending."""
    leaves, structure = jax.tree.flatten(
        result, lambda node: isinstance(node, Deferred) and node.is_pending
    )
    copies = {
        index: np.array(leaf)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, np.ndarray | np.generic) and _fits_in_jax(leaf)
    }
    with suspend_tracing():
        moved = jax.device_put(copies)
    return jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])


def follows_input[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """With no JAX array among the arguments, run in float64 and return NumPy arrays.

    Otherwise run at JAX's precision and return JAX arrays. NumPy computes on those too, in place,
    if they are on a CPU and no transformation is active.
    """

    def call_with_jax_arrays(*args: Any, **kwargs: Any) -> T:
        check_xla_usable()
        held = [value for value in (*args, *kwargs.values()) if _holds_jax(value)]
        if is_tracing() or not shares_host_memory(held):
            result = _copy_to_jax(with_auto_axes(function, args, kwargs))
            # JAX runs ahead, and the caller may change or close a NumPy array after the call.
            return result if is_traced(result) else jax.block_until_ready(result)

        def view(value: Any) -> Any:
            return jax.tree.map(_view_in_numpy, value) if _holds_jax(value) else value

        kwargs = {name: view(value) for name, value in kwargs.items()}
        return _copy_to_jax(function(*map(view, args), **kwargs))

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with np.errstate(all="ignore"):  # NaN and overflow are found in the result, and reported
            if any(map(_holds_jax, (*args, *kwargs.values()))) or is_staging():
                return call_with_jax_arrays(*args, **kwargs)
            # The conversion belongs inside: float64 JAX arrays decay outside the scope.
            with jax.enable_x64(True), suspend_tracing():
                return jax.tree.map(_copy_to_numpy, function(*args, **kwargs))

    return call


def _read_on_host(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        first_field = next(iter(vars(self).values()))
        if type(first_field) in HOST_TYPES or is_tracing() or not shares_host_memory(self):
            return method(self, *args, **kwargs)
        with np.errstate(all="ignore"):
            return _copy_to_jax(method(jax.tree.map(_view_in_numpy, self), *args, **kwargs))

    return call


def reads_on_host[T: type](cls: T) -> T:
    """Let NumPy compute the properties and methods of a result that holds JAX arrays on a CPU.

    JAX would compile each of their operations for each shape. They still return JAX arrays.
    """
    for name, member in list(vars(cls).items()):
        if (name.startswith("_") and name != "__getitem__") or name in _STATIC_PROPERTIES:
            continue
        if isinstance(member, property) and not hasattr(member.fget, "__wrapped__"):
            setattr(cls, name, property(_read_on_host(member.fget), doc=member.__doc__))  # type: ignore[arg-type]
        elif isinstance(member, FunctionType) and not hasattr(member, "__wrapped__"):
            setattr(cls, name, _read_on_host(member))
    return cls


def as_numbers(name: str, value: Any) -> Array:
    """`value` in float64, or at the working precision if it is a JAX array or a view of one.

    The result is a JAX array only if NumPy cannot read `value` in place.
    """
    if type(value) is np.ndarray and (
        value.dtype == np.float64 or (value.dtype == working_dtype() and not is_tracing())
    ):
        return value
    if type(value) is float:
        return np.array(value)
    if isinstance(value, jax.Array) or (_holds_jax(value) and is_traced(value)):
        value = value if isinstance(value, jax.Array) else jnp.asarray(value)
        if jnp.iscomplexobj(value):
            raise InputError(Message(Parameter(name), " is complex; pass real numbers."))
        if is_host_array(value):
            return np.asarray(value, working_dtype())
        return value if value.dtype == working_dtype() else value.astype(working_dtype())
    if value is None:
        raise InputError(Message(Parameter(name), " is None; pass numbers."))
    if is_scipy_sparse(value):
        raise InputError(
            Message(Parameter(name), f" is sparse, and must be dense here; pass {name}.toarray().")
        )
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    array = to_array(name, value)
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise InputError(
            Message(Parameter(name), " is not rectangular; give its rows equal lengths.")
        ) from error
    if array.dtype.kind in "cmM":
        raise InputError(
            Message(Parameter(name), f" has type {array.dtype}; convert it to real numbers.")
        )
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        index = next(i for i in np.ndindex(array.shape) if not _is_number(array[i]))
        names = column_names(value)
        message = Message(
            Parameter(name),
            f" holds {array[index]!r}",
            locate(index, names),
            ", which is not a number. For categories or missing values, use jaxreg.formula.",
        )
        raise InputError(message, column=get_column(index, names)) from error


def _is_number(value: Any) -> bool:
    try:
        np.array([value], object).astype(np.float64)
    except TypeError, ValueError:
        return False
    return True


def get_column(index: tuple[int, ...], names: tuple[str, ...] | None) -> str | int | None:
    """Return the name or index of the column of the element at `index`, or None for a vector."""
    if len(index) < 2:
        return None
    return names[index[1]] if names else int(index[1])


def locate(index: tuple[int, ...], names: tuple[str, ...] | None = None) -> Message:
    """Describe the position of an element, such as " in row 3, column 'age'"."""
    if not index:
        return Message()
    column = get_column(index, names)
    return Message(" in row ", Row(int(index[0])), "" if column is None else f", column {column!r}")
