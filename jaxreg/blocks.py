"""Passes over the rows in blocks, so that temporaries stay in cache and do not grow with n."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.backend import xp
from jaxreg.backend.control_flow import fori_loop, map_vectorized
from jaxreg.backend.memory import allocate_aligned
from jaxreg.backend.modes import has_accelerator, is_tracing, needs_accelerator
from jaxreg.lapack import triangularize
from jaxreg.sharding import by_device, everywhere, mesh_of, on_each_device
from jaxreg.threads import share_rows
from jaxreg.tracing import Array, is_traced
from jaxreg.unformed import Unformed, is_sparse

BLOCK_NUMBERS = 2**20  # 8 MB in float64: large enough for BLAS, small enough for the cache
# The rounding in a reflector's inner product grows linearly with its length if entries repeat, as
# those of indicator columns do. Beyond this length it could hide that two columns are dependent.
MAX_QR_ROWS = 512
_NUMPY_BLOCK_NUMBERS = 2**18  # NumPy fuses nothing, so a block's temporaries share its cache


def block_numbers() -> int:
    """The size of a block. An accelerator has no cache to fit, and pays for each step of a loop."""
    if not is_tracing():
        return _NUMPY_BLOCK_NUMBERS
    return 64 * BLOCK_NUMBERS if has_accelerator() else BLOCK_NUMBERS


def is_small(*arrays: Array) -> bool:
    """Whether a few more passes over the arrays would take no time that anyone could notice."""
    return sum(array.size for array in arrays) <= 2**17


def block_rows(n: int, width: int, depth: int = 0) -> int:
    """Rows per block: an even split, with enough rows to outweigh a width × width update."""
    target = max(block_numbers() // max(width, depth, 64), 4 * width if depth <= width else 256)
    return -(-n // -(-n // target))


def _limit_block_rows(X: Array, size: int) -> int:
    return min(size, -(-16 * BLOCK_NUMBERS // X.shape[1])) if isinstance(X, Unformed) else size


def _read_blocks(part: range, size: int, X: Array, *others: Array) -> Iterator[list[Array]]:
    """The rows in `part` of concrete arrays, in even blocks of at most `size` rows."""
    count = -(-len(part) // _limit_block_rows(X, size))
    for index in range(count):
        first, last = (part.start + len(part) * end // count for end in (index, index + 1))
        block = X.block(first, last - first) if isinstance(X, Unformed) else X[first:last]
        yield [block, *(array[first:last] for array in others)]


def _add_trees[T](first: T, second: T) -> T:
    return jax.tree.map(xp.add, first, second)


def _add_parts[T](start: T, parts: T) -> T:
    return jax.tree.map(lambda total, each: total + each.sum(0), start, parts)


def fold_rows[T](
    step: Callable[..., T],
    start: T,
    X: Array,
    weights: Array,
    *others: Array,
    depth: int = 0,
    merge: Callable[[T, T], T] = _add_parts,
) -> T:
    """Fold `step(carry, X, weights, *others)` over blocks of rows.

    In JAX the last block overlaps the one before it; its repeated rows get weight 0.

    Args:
        depth: How many numbers a step holds for each row, if that is more than X has.
        merge: On many devices each folds its own rows from zeros. This joins `start` to their
            results, which are stacked.
    """
    if not is_tracing():
        size = block_rows(len(X), X.shape[1], depth)
        for block in _read_blocks(range(len(X)), size, X, weights, *others):
            start = step(start, *block)
        return start
    if mesh := mesh_of(X):
        own = partial(_fold_blocks, step, depth, jax.tree.map(xp.zeros_like, start))
        return everywhere(
            merge(start, map_vectorized(own, *by_device(mesh, X, weights, *others))), mesh
        )
    return _fold_blocks(step, depth, start, X, weights, *others)


def _fold_blocks[T](
    step: Callable[..., T], depth: int, start: T, X: Array, weights: Array, *others: Array
) -> T:
    n = len(X)
    size = _limit_block_rows(X, block_rows(n, X.shape[1], depth))
    is_unformed = isinstance(X, Unformed)
    if size == n and not is_unformed:
        return step(start, X, weights, *others)

    def fold(index: Array, carry: T) -> T:
        first = xp.minimum(index * size, n - size)
        block_weights, *rest = (xp.slice_rows(a, first, size) for a in (weights, *others))
        block = X.block(first, size) if is_unformed else xp.slice_rows(X, first, size)
        is_new = first + xp.arange(size) >= index * size
        return step(carry, block, xp.where(is_new, block_weights, 0), *rest)

    # A derivative would keep every block, and so form X.
    return fori_loop(-(-n // size), jax.checkpoint(fold) if is_unformed else fold, start)


def _shapes_of[T](function: Callable[..., T], *arrays: Array) -> T:
    return jax.eval_shape(function, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays))


def sum_rows[T](
    term: Callable[..., T], X: Array, weights: Array, *others: Array, depth: int = 0, rows: int = 0
) -> T:
    """Sum the pytree `term(X, weights, *others)` over blocks of rows.

    Args:
        depth: As in `fold_rows`.
        rows: The rows in a block of NumPy's, in place of the default.
    """
    if not is_tracing():
        size = rows or block_rows(len(X), X.shape[1], depth)
        if size >= len(X) and not isinstance(X, Unformed):
            return term(X, weights, *others)

        def sum_part(part: range) -> T:
            blocks = _read_blocks(part, size, X, weights, *others)
            return reduce(_add_trees, (term(*block) for block in blocks))

        return reduce(_add_trees, share_rows(sum_part, len(X), max(X.shape[1], depth), X.shape[1]))
    shapes = _shapes_of(term, X, weights, *others)
    zeros = jax.tree.map(lambda shape: xp.zeros(shape.shape, shape.dtype), shapes)

    def add(total: T, *block: Array) -> T:
        return _add_trees(total, term(*block))

    return fold_rows(add, zeros, X, weights, *others, depth=depth)


def sum_products[T](term: Callable[..., T], X: Array, *others: Array, **sizes: int) -> T:
    """`sum_rows` of a `term` that only multiplies by X."""
    return term(X, *others) if is_sparse(X) else sum_rows(term, X, *others, **sizes)


def map_rows(
    function: Callable[..., Array], X: Array, weights: Array, *others: Array, depth: int = 0
) -> Array:
    """The rows of `function(X, weights, *others)`, computed in blocks."""
    if not is_tracing():
        size = block_rows(len(X), X.shape[1], depth)

        def map_part(part: range) -> list[Array]:
            return [function(*block) for block in _read_blocks(part, size, X, weights, *others)]

        parts = share_rows(map_part, len(X), max(X.shape[1], depth), X.shape[1])
        return xp.concatenate([block for part in parts for block in part])
    own = partial(_map_blocks, function, depth)
    if mesh := mesh_of(X):
        return lax.collapse(map_vectorized(own, *by_device(mesh, X, weights, *others)), 0, 2)
    return own(X, weights, *others)


def _map_blocks(
    function: Callable[..., Array], depth: int, X: Array, weights: Array, *others: Array
) -> Array:
    shape = _shapes_of(function, X, weights, *others)

    def write(result: Array, X: Array, _: Array, index: Array, *block: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(result, function(X, *block), index[0], 0)

    empty = xp.zeros(shape.shape, shape.dtype)
    return _fold_blocks(write, depth, empty, X, weights, xp.arange(len(X)), weights, *others)


def in_groups(count: int, groups: int) -> np.ndarray:
    """The indices below `count`, in at most so many equal rows. The last index fills up."""
    size = -(-count // min(groups, count))
    return np.arange(-(-count // size) * size).clip(max=count - 1).reshape(-1, size)


def ungroup[T](tree: T, count: int) -> T:
    """Results for the rows of `in_groups`, with one leading axis again."""
    return jax.tree.map(
        lambda array: array.reshape(math.prod(array.shape[:2]), *array.shape[2:])[:count], tree
    )


def factor_rows(rows: Callable[..., Array], upper: Array, *arrays: Array) -> Array:
    """The triangular factor of `upper` with `rows(X, weights, *others)` below it."""

    def extend(upper: Array, below: Array) -> Array:
        # In one QR, each small product of `below` would be rounded to the size of `upper`.
        return triangularize(xp.concatenate([upper, triangularize(below)]))

    def own_factor(rows: Array) -> Array:
        zeros, ones = xp.zeros(upper.shape, rows.dtype), xp.ones(len(rows), rows.dtype)
        return factor_rows(lambda rows, is_new: is_new[:, None] * rows, zeros, rows, ones)

    if mesh := mesh_of(arrays[0]):
        return extend(upper, everywhere(on_each_device(own_factor, mesh, (rows(*arrays),)), mesh))
    depth = block_numbers() // (MAX_QR_ROWS * (64 if is_tracing() and has_accelerator() else 1))
    return fold_rows(lambda upper, *block: extend(upper, rows(*block)), upper, *arrays, depth=depth)


def to_device(array: Array, dtype: Any) -> Array:
    """Convert a floating-point array to `dtype`, and move the array to where it is computed on.

    A NumPy array stays in NumPy unless a transformation is active or an accelerator should have it.
    """
    if not (is_tracing() or isinstance(array, jax.Array) or needs_accelerator(array)):
        return array.astype(dtype) if array.dtype.kind == "f" and array.dtype != dtype else array
    if isinstance(array, Unformed):  # its leaves are aligned already
        return jax.tree.map(lambda a: a if is_traced(a) else jax.device_put(a), array.astype(dtype))
    dtype = dtype if array.dtype.kind == "f" else array.dtype
    if isinstance(array, np.ndarray) and array.size > BLOCK_NUMBERS:
        aligned = allocate_aligned(array.shape, dtype)  # five times faster than JAX's own copy
        aligned[...] = array
        return jax.device_put(aligned)
    return jnp.array(array, dtype) if isinstance(array, np.ndarray) else jnp.asarray(array, dtype)
