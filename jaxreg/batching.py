"""What a caller's `vmap` does to a solver.

A solver takes data shared by all λ, and `lanes`: a pytree with one leading entry per λ. A `vmap`
over the lanes alone only lengthens that axis, so it reaches the path algorithm. Any other `vmap`
runs in chunks, so that memory does not grow with the number of fits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxreg.blocks import in_groups, ungroup
from jaxreg.tracing import Array, is_staging, is_traced, is_transformed

_CHUNK_NUMBERS = 2**22


class Solver(Protocol):
    """Hashable, so that equal solvers share their compiled code."""

    def __call__(self, shared: Any, lanes: Any, /) -> tuple[Any, Any]:
        """Returns one pytree with a leading axis for the lanes, and one without."""

    def working_set(self, shared: Any, is_batched: Any, are_batched: Any, /) -> int | None:
        """The numbers that each entry of a `vmap` adds, or None to merge it into the lanes."""


@partial(jax.jit, static_argnums=0)
def _staged(solver: Solver, shared: Any, lanes: Any) -> Any:
    # Without the barrier, XLA would fold data that a caller's jit closes over, very slowly.
    return solver(lax.optimization_barrier(shared), lanes)


def _each(function: Callable[[Array], Array], tree: Any) -> Any:
    return jax.tree.map(function, tree)


def count_chunks(size: int, numbers: int) -> int:
    """For `size` jobs that each hold this many `numbers` while they run."""
    return min(size, max(1, -(-size * numbers // _CHUNK_NUMBERS)))


def map_in_chunks[T](
    function: Callable[..., T], arrays: list[Array], chunks: int, closure: Any
) -> T:
    """`vmap(function)(*arrays)`, one chunk at a time. `closure` is what else `function` reads."""
    size = len(arrays[0])
    if chunks == 1:
        return jax.vmap(function)(*arrays)

    def run_chunk(index: Array) -> T:
        return jax.vmap(function)(*(array[index] for array in arrays))

    indices = in_groups(size, chunks)
    if is_traced(arrays, closure) or is_staging():
        return ungroup(lax.map(run_chunk, indices), size)
    # `lax.map` would compile anew at every call.
    return jax.tree.map(lambda *a: jnp.concatenate(a)[:size], *map(run_chunk, indices))


def run(solver: Solver, shared: Any, lanes: Any) -> tuple[Any, Any]:
    """`solver(shared, lanes)`, with the `vmap` rule above. It is not differentiable."""
    if not is_transformed(shared, lanes):
        return solver(shared, lanes)
    call = custom_vmap(partial(_staged, solver))

    @call.def_vmap
    def rule(size: int, batched: list[Any], shared: Any, lanes: Any) -> tuple[Any, Any]:
        is_batched, are_batched = batched
        one = jax.tree.map(
            lambda a, b: jax.ShapeDtypeStruct(a.shape[b:], a.dtype), shared, is_batched
        )
        numbers = solver.working_set(one, is_batched, are_batched)
        if numbers is None:
            lanes = jax.tree.map(
                lambda a, b: a if b else jnp.broadcast_to(a, (size, *a.shape)), lanes, are_batched
            )
            count = jax.tree.leaves(lanes)[0].shape[1]
            found, common = run(
                solver, shared, _each(lambda a: a.reshape(size * count, *a.shape[2:]), lanes)
            )
            found = _each(lambda a: a.reshape(size, count, *a.shape[1:]), found)
        else:
            flags, structure = jax.tree.flatten((is_batched, are_batched))
            chunks = count_chunks(size, numbers)
            mapped = _Mapped(solver, tuple(flags), structure, size, chunks)
            lanes = jax.tree.map(lambda a, b: a.swapaxes(0, 1) if b else a, lanes, are_batched)
            found, common = run(mapped, shared, lanes)
            found = _each(lambda a: a.swapaxes(0, 1), found)
        return (found, common), (
            _each(lambda _: True, found),
            _each(lambda _: numbers is not None, common),
        )

    return call(shared, lanes)


@dataclass(frozen=True)
class _Mapped:
    """A solver mapped over `size` problems. The lanes stay the leading axis, for outer `vmap`s."""

    solver: Solver
    flags: tuple[bool, ...]
    structure: Any
    size: int
    chunks: int

    def __call__(self, shared: Any, lanes: Any) -> tuple[Any, Any]:
        _, are_batched = jax.tree.unflatten(self.structure, self.flags)
        lanes = jax.tree.map(lambda a, b: a.swapaxes(0, 1) if b else a, lanes, are_batched)
        leaves = jax.tree.leaves((shared, lanes))

        def solve_one(*entries: Array) -> Any:
            own = iter(entries)
            merged = [
                next(own) if flag else leaf for leaf, flag in zip(leaves, self.flags, strict=True)
            ]
            return self.solver(*jax.tree.unflatten(self.structure, merged))

        batched = [leaf for leaf, flag in zip(leaves, self.flags, strict=True) if flag]
        found, common = map_in_chunks(solve_one, batched, self.chunks, leaves)
        return _each(lambda a: a.swapaxes(0, 1), found), common

    def working_set(self, shared: Any, is_batched: Any, are_batched: Any) -> int | None:
        inner, _ = jax.tree.unflatten(self.structure, self.flags)
        one = jax.tree.map(lambda a, b: jax.ShapeDtypeStruct(a.shape[b:], a.dtype), shared, inner)
        numbers = self.solver.working_set(one, is_batched, are_batched)
        return None if numbers is None else numbers * -(-self.size // self.chunks)
