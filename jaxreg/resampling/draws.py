"""The random counts and signs of the replicates. NumPy and JAX give the same ones for a seed."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import xp
from jaxreg.clusters import Clusters
from jaxreg.compiling import jit
from jaxreg.resampling import threefry
from jaxreg.tracing import Array

_THREEFRY = "threefry2x32"


def as_key(seed: Any) -> Array:
    """Return a typed JAX key, from an integer or a key of either kind."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    return jax.random.wrap_key_data(seed) if np.shape(seed) == (2,) else jax.random.key(seed)


def derive_keys(seed: Any, indices: Array) -> Array:
    """Return the JAX key of each replicate in `indices`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(as_key(seed), indices)


def _index_groups(groups: Clusters, weights: Array) -> tuple[Array, Array]:
    """Each row's index among the counted groups, and their number: a weight of 0 deletes a row."""
    totals = xp.cumsum(groups.are_counted(weights), dtype=np.int32)
    return (totals - 1).clip(min=0)[groups.index], totals[-1]


@jit()
def draw_counts(key: Array, groups: Clusters, weights: Array) -> Array:
    """(n,) How often the replicate of a JAX `key` draws each row."""
    index, count = _index_groups(groups, weights)
    draws = jax.random.randint(key, (groups.size,), 0, count, jnp.int32)
    is_used = (jnp.arange(groups.size) < count).astype(weights.dtype)
    return Clusters(draws, groups.size).sum(is_used)[index]


@jit()
def draw_signs(key: Array, groups: Clusters, weights: Array) -> Array:
    """(n,) The sign that the replicate of a JAX `key` gives each row."""
    signs = 2 * jax.random.randint(key, (groups.size,), 0, 2, jnp.int32) - 1
    return signs[_index_groups(groups, weights)[0]]


def _get_threefry_key(seed: Any) -> np.ndarray | None:
    """The (2,) words of the seed's key, or None if JAX would use another generator."""
    if not jax.config.jax_threefry_partitionable:
        return None
    is_default = (
        jax.config.jax_default_prng_impl == _THREEFRY and not jax.config.jax_random_seed_offset
    )
    if is_default and isinstance(seed, Integral) and 0 <= int(seed) < 2**31:
        return np.array([0, seed], np.uint32)
    key = as_key(seed)
    return np.asarray(jax.random.key_data(key)) if jax.random.key_impl(key) == _THREEFRY else None


class HostSampler:
    """`draw_counts` and `draw_signs` for concrete data, as (replicates, n) NumPy arrays."""

    def __init__(self, seed: Any, groups: Clusters, weights: np.ndarray) -> None:
        self._seed, self._key, self._size = seed, _get_threefry_key(seed), groups.size
        self._index, count = _index_groups(groups, weights)
        self._count = int(count)

    def _draw_integers(self, replicates: np.ndarray, limit: int) -> np.ndarray:
        """One integer below `limit` for each of the `replicates` and each counted group."""
        if self._key is not None:
            keys = threefry.fold_in(self._key[None], replicates)[0]
            return threefry.draw_integers(keys, self._count, limit)
        keys = derive_keys(self._seed, replicates)
        draws = jax.vmap(lambda key: jax.random.randint(key, (self._size,), 0, limit, jnp.int32))
        return np.asarray(draws(keys))[:, : self._count]

    def draw_counts(self, replicates: np.ndarray) -> np.ndarray:
        draws = self._draw_integers(replicates, self._count)
        return np.array([np.bincount(row, minlength=self._count)[self._index] for row in draws])

    def draw_signs(self, replicates: np.ndarray) -> np.ndarray:
        return (2 * self._draw_integers(replicates, 2) - 1).take(self._index, axis=1)
