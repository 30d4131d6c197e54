"""Run a JAX function of each row, such as a loss and its derivatives, on NumPy arrays.

The function is traced once for each type, whatever the shapes of the data, and NumPy evaluates
the trace. If it has an operation that NumPy lacks, XLA compiles it for a tile of fixed length.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial

import jax
import numpy as np

from jaxreg.backend.modes import FLOAT32, check_xla_usable, suspend_tracing, working_dtype
from jaxreg.backend.numpy_program import Program, Translation, UnsupportedOperationError
from jaxreg.backend.xp import Array

type RowFunction = Callable[..., Sequence[Array]]

BLOCK_SIZE = 2**16  # elements that are evaluated together, so that the temporaries stay in cache
_TILE_LENGTH = 2**13
_TRACED_CLASS_COUNT = 3


class _Kernel:
    """A function of `input_count` arrays of one type."""

    def __init__(
        self, function: RowFunction, input_count: int, dtype: np.dtype, shape: tuple
    ) -> None:
        self._compiled = jax.jit(function)
        with suspend_tracing():
            traced = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct(shape, dtype)] * input_count)
        self._is_reduced = [aval.shape != shape for aval in traced.out_avals]
        self._extract: Callable[[tuple[int, ...]], Program] | None = None
        try:
            self._extract = cache(Translation(traced).extract)
        except UnsupportedOperationError:
            if shape:  # only a built-in loss couples classes
                raise

    def run(self, arrays: list[Array], outputs: tuple[int, ...], axis: int | None) -> list[Array]:
        if self._extract is None:
            return self._run_in_tiles(arrays, outputs)
        shape, program = arrays[0].shape, self._extract(outputs)
        cut = _choose_cut(shape, axis) if arrays[0].size > 2 * BLOCK_SIZE else None
        if cut is None:
            results = program.run(arrays, axis)
            for position, index in enumerate(outputs):
                if results[position].shape != shape and not self._is_reduced[index]:
                    results[position] = np.broadcast_to(results[position], shape)
            return results
        arrays = [array.reshape((1,) * (len(shape) - array.ndim) + array.shape) for array in arrays]
        results = []
        step = -(-BLOCK_SIZE * shape[cut] // arrays[0].size)
        for first in range(0, shape[cut], step):
            block = (slice(None),) * cut + (slice(first, first + step),)
            parts = program.run([a[block] if a.shape[cut] > 1 else a for a in arrays], axis)
            results = results or [
                np.empty_like(arrays[0], shape=self._get_shape(index, shape, axis))
                for index in outputs
            ]
            for result, part in zip(results, parts, strict=True):
                result[block] = part
        return results

    def _get_shape(self, output: int, shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
        is_reduced = self._is_reduced[output]
        return tuple(
            1 if is_reduced and index == axis else size for index, size in enumerate(shape)
        )

    def _run_in_tiles(self, arrays: list[Array], outputs: tuple[int, ...]) -> list[Array]:
        check_xla_usable()
        shape, size = arrays[0].shape, arrays[0].size
        tiles = np.zeros(
            (len(arrays), max(-(-size // _TILE_LENGTH), 1), _TILE_LENGTH), arrays[0].dtype
        )
        for padded, array in zip(tiles, arrays, strict=True):
            padded.ravel()[:size].reshape(shape)[...] = array
        with suspend_tracing():
            results = [self._compiled(*tile) for tile in tiles.swapaxes(0, 1)]
        joined = (np.concatenate([result[index] for result in results]) for index in outputs)
        return [output[:size].reshape(shape)[()] for output in joined]


def _choose_cut(shape: tuple[int, ...], class_axis: int | None) -> int | None:
    """The axis to split into blocks: the longest, unless that is the classes'."""
    axes = [axis for axis in range(len(shape)) if axis != class_axis]
    return max(axes, key=shape.__getitem__, default=None)


@lru_cache(maxsize=128)  # bounded, because a user may pass any number of losses
def _get_kernel(
    function: RowFunction,
    options: tuple[Hashable, ...],
    input_count: int,
    dtype: np.dtype,
    has_classes: bool,
    is_x64: bool,
) -> _Kernel:
    """`is_x64` is part of the key, because it decides the types of the function's constants."""
    if has_classes:
        return _Kernel(
            partial(function, *options, axis=0), input_count, dtype, (_TRACED_CLASS_COUNT,)
        )
    return _Kernel(partial(function, *options), input_count, dtype, ())


def apply_to_rows(
    function: RowFunction,
    options: tuple[Hashable, ...],
    arrays: Sequence[Array],
    outputs: tuple[int, ...],
    class_axis: int | None = None,
) -> list[Array]:
    """Return these `outputs` of `function(*options, *arrays)`, for concrete NumPy `arrays`.

    The `arrays` broadcast against each other. The results may be read-only.

    Args:
        class_axis: If given, the function also takes it as `axis`, and may reduce over it with
            `keepdims`. Otherwise it treats each element alike.
    """
    dtype = FLOAT32 if arrays[0].dtype == FLOAT32 else working_dtype()
    arrays = [np.asarray(array, dtype) for array in arrays]
    if (shape := np.broadcast(*arrays).shape) != arrays[0].shape:
        arrays[0] = np.broadcast_to(arrays[0], shape)
    has_classes = class_axis is not None
    kernel = _get_kernel(function, options, len(arrays), dtype, has_classes, jax.enable_x64.value)
    with np.errstate(all="ignore"):  # as in JAX, and a `where` computes both of its branches
        return kernel.run(arrays, outputs, class_axis % arrays[0].ndim if has_classes else None)
