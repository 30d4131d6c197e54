"""A memory-mapped array as X. Compiled code asks the host for one block of rows at a time."""

import mmap
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax import lax

from jaxreg.backend.memory import allocate_aligned
from jaxreg.backend.modes import is_tracing
from jaxreg.blocks import BLOCK_NUMBERS
from jaxreg.tracing import Array, is_traced, pytree
from jaxreg.views import ByBlocks, Stored

# Compiled code knows an array only by its number, so it serves others, and keeps no file open.
_arrays: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
_numbers = count()


@pytree
class Mapped(ByBlocks, Stored):
    """What is stored is the array less `origin` (p,), which float32 holds exactly."""

    number: Array
    origin: Array

    @property
    def array(self) -> np.ndarray | None:
        """If that is the matrix itself, in the rows that are kept."""
        if is_traced(self) or np.any(self.base) or np.any(self.origin):
            return None
        return np.asarray(_array(self.number))

    def stored_block(self, first: Array, count: int) -> Array:
        shape, dtype = (count, self.shape[1]), np.dtype(self.dtype)

        def read_rows(number: Any, first: Any, origin: Any) -> np.ndarray:
            rows, block = _array(number)[int(first) :][:count], allocate_aligned(shape, dtype)
            with np.errstate(all="ignore"):
                return np.subtract(
                    rows, np.asarray(origin, np.float64), out=block, casting="unsafe"
                )

        if not is_tracing():
            return read_rows(self.number, first, self.origin)
        # The callback runs in a thread where x64 may be off, so the numbers travel as bits.
        words = (*shape, 2) if dtype == np.float64 else shape

        def read(*arguments: Any) -> np.ndarray:
            return read_rows(*arguments).view(np.uint32).reshape(words)

        arguments = self.number, jax.numpy.uint32(first), self.origin.astype(np.float32)
        kind = jax.ShapeDtypeStruct(words, np.uint32)
        bits = jax.pure_callback(
            read, kind, *map(lax.stop_gradient, arguments), vmap_method="sequential"
        )
        return lax.bitcast_convert_type(bits, dtype)

    def row_products(self, metric: np.ndarray) -> np.ndarray:
        array, shift = _array(self.number), np.asarray(self.origin) - np.asarray(self.base)
        products, kept = np.zeros((len(self), len(self))), np.asarray(self.kept)[:, None]
        size = max(BLOCK_NUMBERS // len(self), 512)
        for first in range(0, len(shift), size):
            part = slice(first, first + size)
            columns = np.where(kept, (array[:, part] - shift[part]) * metric[part], 0)
            products += columns @ columns.T
        return products


def _array(number: Any) -> np.ndarray:
    if (array := _arrays.get(int(number))) is None:
        raise ValueError("The memory-mapped X is gone. Open it outside jit, and keep it.")
    return array


def is_mapped(value: Any) -> bool:
    """Whether this is a matrix of numbers in a file, and too large to load without a thought."""
    if not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
        return False
    owner: Any = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_large = value.ndim == 2 and value.size > 4 * BLOCK_NUMBERS
    return is_large and value.dtype.kind in "biuf" and isinstance(owner, mmap.mmap)


def register(array: np.ndarray, weights: np.ndarray, origin: np.ndarray) -> Mapped:
    number, origin = next(_numbers) % 2**31, origin.astype(np.float32).astype(np.float64)
    _arrays[number] = array
    return Mapped(origin, weights > 0, np.array(number, np.int32), origin)
