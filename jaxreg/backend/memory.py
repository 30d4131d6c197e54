"""Host buffers: aligned so that JAX can share them, and reused by the allocator."""

import math
from typing import Any

import numpy as np

_ALIGNMENT = 64  # JAX's CPU backend borrows a NumPy buffer aligned to this, and copies any other


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array that JAX can read without a copy."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count < 2**16:  # a copy is quicker than finding the address
        return np.empty(shape, dtype)
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    first = -buffer.ctypes.data % _ALIGNMENT
    return buffer[first : first + byte_count].view(dtype).reshape(shape)


def _raise_trim_threshold() -> None:
    """Let glibc reuse the temporaries of one block of rows for the next, without page faults.

    It returns free memory to the kernel above twice the size of the largest buffer freed so far,
    counting those of up to 32 MB (mallopt(3)). This buffer is never touched, so it costs nothing.
    """
    np.empty(30 * 2**20, np.uint8)


_raise_trim_threshold()
