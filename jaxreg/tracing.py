"""Control flow that suits concrete values and tracers alike."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state

from jaxreg.backend import xp
from jaxreg.backend.modes import is_tracing
from jaxreg.backend.xp import HOST_TYPES
from jaxreg.backend.xp import Array as Array


def static(**options: Any) -> Any:
    """A field of a `pytree` that is part of its structure, and so of `jit`'s cache key."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can flatten."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False, repr=False)(cls))


if TYPE_CHECKING:
    from dataclasses import replace as replace
else:

    def replace(instance, /, **changes):
        """`dataclasses.replace` without `__init__`, which would take a tenth of a small fit."""
        copy = object.__new__(type(instance))
        fields = copy.__dict__
        fields.update(instance.__dict__)
        fields.update(changes)
        return copy


def leaves_at_hand(tree: Any) -> list[Any]:
    """The leaves, with each `Deferred` as one, so that it is not computed."""
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Deferred))


def _holds(kind: type, trees: tuple[Any, ...]) -> bool:
    for tree in trees:  # a plain loop, since a small fit spends much of its time here
        if type(tree) not in HOST_TYPES:
            for leaf in leaves_at_hand(tree):
                if type(leaf) not in HOST_TYPES and isinstance(leaf, kind):
                    return True
    return False


def is_traced(*trees: Any) -> bool:
    return is_tracing() and _holds(jax.core.Tracer, trees)


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if there is a JAX array among the leaves, else NumPy, which need not compile."""
    return jnp if _holds(jax.Array, trees) else np


@jax.jit
def _probe() -> Array:
    return jnp.zeros((), bool)


def is_staging() -> bool:
    """Whether a caller's `jit` or `scan` is recording, which turns even constants into tracers."""
    return is_tracing() and is_traced(_probe())


def is_transformed(*trees: Any) -> bool:
    """Whether any of these is traced, or a caller's `jit` is recording."""
    return is_tracing() and (is_traced(*trees) or is_staging())


def detach[T](tree: T) -> T:
    """`stop_gradient` that leaves concrete arrays where they are, on the host or the device."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def with_derivative(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that is equal to it but rounds worse."""
    return xp.stop_gradient(value) + (formula - xp.stop_gradient(formula))


def zero_with_unknown_derivative(inputs: Any, is_unknown: Array = True) -> Array:
    """0, with a derivative of NaN in each of the `inputs` if `is_unknown`."""
    leaves = [leaf for leaf in jax.tree.leaves(inputs) if is_traced(leaf)] if is_tracing() else []
    return _zero(leaves, is_unknown) if leaves else 0


@jax.custom_jvp
def _zero(inputs: list[Array], is_unknown: Array) -> Array:
    return jnp.zeros((), inputs[0].dtype)


@_zero.defjvp
def _(primals: tuple[list[Array], Array], tangents: tuple[list[Array], Array]) -> tuple[Array, ...]:
    zero, change = _zero(*primals), sum(tangent.sum() for tangent in tangents[0])
    return zero, jnp.where(primals[1], jnp.nan, zero) * change


def refuse_derivatives[T](name: str, tree: T) -> T:
    """`tree`, but differentiating through it raises: `stop_gradient` would give a silent zero."""
    return jax.tree.map(lambda leaf: _refuse(name, leaf) if is_traced(leaf) else leaf, tree)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse(name: str, value: Array) -> Array:
    return value


@_refuse.defjvp
def _(name: str, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(f"{name} is not differentiable; apply jax.lax.stop_gradient to its inputs.")


@jax.tree_util.register_pytree_node_class
class Deferred[T]:
    """A traced value that is computed only if it is read, or leaves the transformation.

    `jit` would drop unused work by itself, but a bare `vmap` or `grad` would not.
    """

    def __init__(self, value: T | None, compute: Callable[[], T] | None = None) -> None:
        self._value = value
        self._pending = compute and (compute, get_opaque_trace_state())

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def get(self) -> T:
        if self._pending:
            compute, trace = self._pending
            if get_opaque_trace_state() != trace:  # the result belongs to an inner transformation
                return compute()
            self._value, self._pending = compute(), None
        return self._value  # type: ignore[return-value]

    def tree_flatten(self) -> tuple[tuple[T], None]:
        return (self.get(),), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[T]) -> Deferred[T]:
        return cls(*children)


@custom_vmap
def _least_of_lanes(value: Array) -> Array:
    return value


@_least_of_lanes.def_vmap
def _(size: int, batched: Any, value: Array) -> tuple[Array, bool]:
    return least_of_lanes(value.min(axis=0)), False


def least_of_lanes(value: Array) -> Array:
    """The minimum of `value` over every enclosing `vmap`; the result is not batched."""
    return _least_of_lanes(value) if is_traced(value) else value


def branch[T](is_easy: Array, easy: Callable[[], T], general: Callable[[], T]) -> T:
    """`easy()` if `is_easy` holds in every lane, else `general()`, which must suit all lanes.

    A concrete condition compiles only the branch taken. A batched one would make `lax.cond`
    run both, so the lanes decide together.
    """
    if type(is_easy) not in HOST_TYPES:
        is_easy = least_of_lanes(is_easy)
        if is_traced(is_easy):
            return lax.cond(is_easy, easy, general)
    return easy() if is_easy else general()


def select[T](condition: Array, chosen: T, other: T) -> T:
    """`where` on two pytrees; `condition` matches the leading axes of each leaf."""
    if type(condition) in (np.bool_, bool) or (
        type(condition) is np.ndarray and not condition.ndim
    ):
        return chosen if condition else other

    def pick(a: Array, b: Array) -> Array:
        trailing = (1,) * (np.ndim(a) - condition.ndim)
        return xp.where(condition.reshape(condition.shape + trailing), a, b)

    return pick(chosen, other) if type(chosen) is np.ndarray else jax.tree.map(pick, chosen, other)
