"""Arrays that are spread over many devices, which may belong to many processes.

XLA partitions products and sums by itself. These are the steps that it would gather the rows for.
Inside `jit` only an array's mesh is known, so its rows are split over the whole of that mesh.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxreg.backend import xp
from jaxreg.backend.modes import is_host_array
from jaxreg.backend.xp import HOST_TYPES
from jaxreg.tracing import Array, Deferred, is_staging, is_traced, leaves_at_hand


def _mesh_with(kind: AxisType, array: Any) -> Any:
    is_jax = type(array) not in HOST_TYPES and isinstance(array, jax.Array)
    mesh = jax.typeof(array).sharding.mesh if is_jax else None
    return mesh if mesh and not mesh.empty and kind in mesh.axis_types else None


def mesh_of(array: Any) -> Any:
    """The mesh that the first axis can be split over, or None."""
    mesh = _mesh_with(AxisType.Auto, array)
    can_split = mesh and not mesh.manual_axes and array.ndim and len(array) % mesh.size == 0
    return mesh if can_split and mesh.size > 1 else None


def is_spread(tree: Any) -> bool:
    return any(_mesh_with(AxisType.Auto, leaf) for leaf in leaves_at_hand(tree))


def shares_host_memory(tree: Any) -> bool:
    """Whether NumPy can read these concrete arrays where they lie, at the speed of the device."""
    return all(is_host_array(leaf) for leaf in leaves_at_hand(tree) if isinstance(leaf, jax.Array))


def on_each_device[T](function: Callable[..., T], mesh: Any, parts: Any, shared: Any = ()) -> T:
    """`function(*parts, *shared)` on each device, with its part of the first axis of `parts`.

    The results are joined along their first axis. The function must close over no array.
    """
    split = PartitionSpec(mesh.axis_names)
    specs: dict[str, Any] = {"in_specs": (split, PartitionSpec()), "out_specs": split}
    mapped = jax.shard_map(lambda a, b: function(*a, *b), mesh=mesh, check_vma=False, **specs)
    return mapped(parts, shared)


def everywhere[T](tree: T, mesh: Any) -> T:
    """On every device. Left to itself, XLA would split small results, and all that they touch."""
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def by_device(mesh: Any, *arrays: Array) -> list[Array]:
    """With a new first axis for the devices, so that a `vmap` over it moves no rows."""
    return [array.reshape(mesh.size, len(array) // mesh.size, *array.shape[1:]) for array in arrays]


def row_of(array: Array, index: Array) -> Array:
    if not mesh_of(array):
        return array[index]
    is_chosen = (jnp.arange(len(array)) == index).reshape(-1, *(1,) * (array.ndim - 1))
    return jnp.where(is_chosen, array, 0).sum(0)


def largest(values: Array, count: int) -> Array:
    """The places of the `count` largest of `values` (n,), in falling order."""
    if not (mesh := mesh_of(values)):
        return xp.find_largest(values, count)

    def own(values: Array, places: Array) -> tuple[Array, Array]:
        best, where = lax.top_k(values, min(count, len(values)))
        return best, places[where]

    places = jnp.arange(len(values), dtype=np.int32)
    best, places = everywhere(on_each_device(own, mesh, (values, places)), mesh)
    return places[lax.top_k(best, count)[1]]


def readable[T](tree: T) -> T:
    """With a copy on every device of each concrete array that other processes hold parts of.

    They must all make this call.
    """

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or is_traced(leaf) or leaf.is_fully_addressable:
            return leaf
        sharding: Any = leaf.sharding
        return jax.device_put(leaf, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(copy, tree) if jax.distributed.is_initialized() else tree


def on_host(array: Any) -> np.ndarray:
    return np.asarray(readable(array))


def beside_rows(X: Any, array: Array) -> Array:
    """An array with an entry for each row of a spread X, on the devices that hold those rows."""
    mesh = mesh_of(X)
    if mesh_of(array):
        return array
    if is_traced(X, array) or is_staging():
        split = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return lax.with_sharding_constraint(array, split) if is_staging() else array
    sharding = NamedSharding(X.sharding.mesh, PartitionSpec(*X.sharding.spec[:1]))
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def with_auto_axes[T](function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """The call, with XLA left to place what it computes even if the mesh's axes are explicit."""
    at_hand = jax.tree.leaves((args, kwargs), _is_opaque)
    explicit = [leaf for leaf in at_hand if _mesh_with(AxisType.Explicit, leaf)]
    if not explicit:
        return function(*args, **kwargs)
    if not (is_traced(at_hand) or is_staging()):
        mesh = explicit[0].sharding.mesh
        auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        with jax.set_mesh(None):
            args, kwargs = _on_mesh((args, kwargs), auto)
            return _on_mesh(function(*args, **kwargs), mesh)

    leaves, structure = jax.tree.flatten((args, kwargs))
    results: list[Any] = []

    def call(*arrays: Array) -> list[Array]:
        args, kwargs = jax.tree.unflatten(structure, _put_back(leaves, arrays))
        found, kinds = jax.tree.flatten(function(*args, **kwargs))
        results[:] = [a if is_traced(a) else jax.device_get(a) for a in found], kinds
        return _arrays(results[0])

    whole = NamedSharding(jax.typeof(explicit[0]).sharding.mesh, PartitionSpec())
    found = jax.sharding.auto_axes(call, out_sharding=whole)(*_arrays(leaves))
    return jax.tree.unflatten(results[1], _put_back(results[0], found))


def _on_mesh[T](tree: T, mesh: Any) -> T:
    """On a mesh of the same devices, with other types of axes. Nothing moves."""

    def retype(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)):
            return leaf
        return jax.device_put(leaf, NamedSharding(mesh, leaf.sharding.spec))

    return jax.tree.map(retype, tree)


def _is_opaque(node: Any) -> bool:
    """A result's deferred part would be computed, and a long list holds plain numbers."""
    return isinstance(node, Deferred) or (isinstance(node, list | tuple) and len(node) > 10_000)


def _arrays(leaves: list[Any]) -> list[Array]:
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def _put_back(leaves: list[Any], arrays: Any) -> list[Any]:
    new = iter(arrays)
    return [next(new) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
