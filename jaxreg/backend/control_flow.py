"""Loops with the semantics of `jax.lax`: traced under a transformation, and else Python's own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxreg.backend import xp
from jaxreg.backend.modes import is_tracing
from jaxreg.backend.xp import Array


def while_loop[T](should_continue: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    if is_tracing():
        return lax.while_loop(should_continue, step, state)
    while should_continue(state):
        state = step(state)
    return state


def fori_loop[T](count: Array, step: Callable[[Array, T], T], state: T) -> T:
    if is_tracing():
        return lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state


def cond[T](predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_tracing():
        return lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def stack_trees[T](trees: Sequence[T]) -> T:
    """Stack the leaves of like pytrees along a new first axis."""
    if len(trees) == 1:
        leaves, structure = jax.tree_util.tree_flatten(trees[0])
        arrays = (leaf if hasattr(leaf, "dtype") else xp.asarray(leaf) for leaf in leaves)
        return jax.tree_util.tree_unflatten(structure, [array[None] for array in arrays])
    return jax.tree.map(lambda *leaves: xp.asarray(leaves), *trees)


def _unstack_tree(tree: Any) -> list[Any]:
    leaves, structure = jax.tree_util.tree_flatten(tree)
    return [
        jax.tree_util.tree_unflatten(structure, [leaf[i] for leaf in leaves])
        for i in range(len(leaves[0]))
    ]


def scan[T](step: Callable[[T, Any], tuple[T, Any]], state: T, inputs: Any) -> tuple[T, Any]:
    """`inputs` must have at least one entry along its first axis."""
    if is_tracing():
        return lax.scan(step, state, inputs)
    outputs = []
    for entry in _unstack_tree(inputs):
        state, output = step(state, entry)
        outputs.append(output)
    return state, stack_trees(outputs)


def map_sequential[T](function: Callable[[Any], T], inputs: Any) -> T:
    """`lax.map`: apply `function` to each entry along the first axis of the pytree `inputs`."""
    if is_tracing():
        return lax.map(function, inputs)
    return stack_trees([function(entry) for entry in _unstack_tree(inputs)])


def map_vectorized[T](function: Callable[..., T], *inputs: Any) -> T:
    """`jax.vmap(function)(*inputs)`. NumPy loops in Python, so the first axis should be short."""
    if is_tracing():
        return jax.vmap(function)(*inputs)
    return map_sequential(lambda entries: function(*entries), inputs)
