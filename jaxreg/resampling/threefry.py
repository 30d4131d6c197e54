"""`jax.random`'s default generator in NumPy, bit for bit, so that concrete draws compile nothing.

It is Threefry-2x32 with 20 rounds. A key is a pair of uint32 on the last axis.
"""

import numpy as np

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_BLOCK_SIZE = 2**15  # counters that are hashed together, so that the state stays in cache


def _hash_counters(keys: np.ndarray, counters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two output words (m, n) for `keys` (m, 2) and the uint32 `counters` (n,)."""
    schedule = keys[:, :1], keys[:, 1:], keys[:, :1] ^ keys[:, 1:] ^ _KEY_PARITY
    low = counters + schedule[1]
    high, carried = np.broadcast_to(schedule[0], low.shape).copy(), np.empty_like(low)
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            high += low
            np.right_shift(low, 32 - rotation, out=carried)
            low <<= rotation
            low |= carried
            low ^= high
        high += schedule[group % 3]
        low += schedule[(group + 1) % 3] + np.uint32(group)
    return high, low


def fold_in(keys: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """(m, n, 2) `jax.random.fold_in` of each of `keys` (m, 2) with each of `indices` (n,)."""
    return np.stack(_hash_counters(keys, indices.astype(np.uint32)), axis=-1)


def _draw_bits(keys: np.ndarray, size: int) -> np.ndarray:
    bits, counters = np.empty((len(keys), size), np.uint32), np.arange(size, dtype=np.uint32)
    key_count = max(_BLOCK_SIZE // size, 1)
    for first_key in range(0, len(keys), key_count):
        for first in range(0, size, _BLOCK_SIZE):
            rows, columns = (
                slice(first_key, first_key + key_count),
                slice(first, first + _BLOCK_SIZE),
            )
            np.bitwise_xor(*_hash_counters(keys[rows], counters[columns]), out=bits[rows, columns])
    return bits


def draw_integers(keys: np.ndarray, size: int, limit: int) -> np.ndarray:
    """(m, size) `jax.random.randint(key, (size,), 0, limit, int32)` for each of `keys` (m, 2)."""

    def compute_remainder(values: np.ndarray) -> np.ndarray:
        return values - values // limit * limit  # NumPy vectorizes the quotient, but not %

    high_keys, low_keys = fold_in(keys, np.arange(2)).swapaxes(0, 1)  # as `jax.random.split`
    draws = compute_remainder(_draw_bits(low_keys, size))
    if multiplier := (2**16 % limit) ** 2 % 2**32 % limit:  # JAX's product wraps in uint32
        draws = compute_remainder(
            draws + multiplier * compute_remainder(_draw_bits(high_keys, size))
        )
    return draws.view(np.int32)
