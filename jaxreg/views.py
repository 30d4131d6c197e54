"""Unformed matrices: what the caller's two kinds share, and the designs derived from them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.blocks import map_rows, sum_rows
from jaxreg.compiling import jit
from jaxreg.limits import refuse_oversized
from jaxreg.linalg import dot, t_dot, tall_t_dot
from jaxreg.tracing import Array, pytree, static
from jaxreg.unformed import Unformed


class ByBlocks(Unformed):
    """Its products read the rows."""

    def times(self, vectors: Array) -> Array:
        ones = xp.ones(len(self), self.dtype)
        return map_rows(lambda X, _: dot(X, vectors), self, ones, depth=vectors.shape[1])

    def t_times(self, vectors: Array) -> Array:
        def term(X: Array, is_new: Array, vectors: Array) -> Array:
            return tall_t_dot(is_new[:, None] * vectors, X).T

        return sum_rows(term, self, xp.ones(len(self), self.dtype), vectors)


@pytree
class Stored(Unformed):
    """The caller's X: what is stored, plus `base` (p,), and zeros in the rows that are not `kept`.

    So subtracting a row from every row touches no entry.
    """

    base: Array
    kept: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.kept), len(self.base)

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    def __sub__(self, row: Array) -> Self:
        return replace(self, base=self.base - row)

    def only(self, rows: Array) -> Self:
        return replace(self, kept=self.kept & rows)

    def block(self, first: Array, count: int) -> Array:
        kept = xp.slice_rows(self.kept, first, count)
        return xp.where(kept[:, None], self.stored_block(first, count) + self.base[None], 0)

    def stored_block(self, first: Array, count: int) -> Array:
        raise NotImplementedError

    def squared(self) -> Unformed:
        """Entry by entry, up to rounding in the size of `base`²."""
        return Derived(self, self.kept, (), _square, self.shape[1])

    def column_totals(self, function: Callable[[Array], Array], weights: Array) -> Array:
        """(p,) The weighted sums of a `function` of each entry."""
        return sum_rows(lambda X, weights: dot(weights, function(X)), self, weights)

    def row_products(self, metric: np.ndarray) -> np.ndarray:
        """X diag(metric)² Xᵀ, in the rows that are kept. For concrete data."""
        raise NotImplementedError


def _square(X: Array, weights: Array) -> Array:
    return X * X


@pytree
class Derived(ByBlocks):
    """The rows of `function(X, weights, *arguments)`."""

    X: Unformed
    weights: Array
    arguments: tuple[Array, ...]
    function: Callable[..., Array] = static()
    width: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X), self.width

    @property
    def dtype(self) -> Any:
        return self.X.dtype

    def block(self, first: Array, count: int) -> Array:
        weights = xp.slice_rows(self.weights, first, count)
        return self.function(self.X.block(first, count), weights, *self.arguments)


@pytree
class Scaling:
    """A transform (p + 1, p + 1) that is `level` in its first row, and below that `scales` (p,)."""

    level: Array
    scales: Array

    def to_params(self, theta: Array) -> Array:
        slopes = theta[..., 1:] * xp.broadcast_to(self.scales, theta[..., 1:].shape)
        return xp.concatenate([dot(theta, self.level)[..., None], slopes], axis=-1)


@pytree
class Scaled(Unformed):
    """[1, X] · scaling."""

    X: Stored
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X), len(self.scaling.level)

    @property
    def dtype(self) -> Any:
        return self.X.dtype

    @property
    def is_sparse(self) -> bool:
        return self.X.is_sparse

    def block(self, first: Array, count: int) -> Array:
        slopes = self.X.block(first, count) * self.scaling.scales[None]
        return xp.pad(slopes, ((0, 0), (1, 0))) + self.scaling.level[None]

    def times(self, vectors: Array) -> Array:
        slopes = self.scaling.scales[:, None] * vectors[1:]
        return self.X.times(slopes) + dot(self.scaling.level, vectors)[None]

    def t_times(self, vectors: Array) -> Array:
        slopes = self.scaling.scales[:, None] * self.X.t_times(vectors)
        return xp.pad(slopes, ((1, 0), (0, 0))) + xp.outer(self.scaling.level, vectors.sum(0))

    def column_squares(self, weights: Array) -> Array:
        """(p + 1, m) The diagonal of Zᵀ W Z, for each column of `weights` (n, m)."""
        level, scales = self.scaling.level, self.scaling.scales
        centred = self.X - xp.where(scales > 0, -level[1:] / scales, 0)
        slopes = scales[:, None] ** 2 * centred.squared().t_times(weights)
        return xp.concatenate([level[0] ** 2 * weights.sum(0)[None], slopes])


@pytree
class Turned(Unformed):
    """Z · matrix."""

    Z: Unformed
    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.Z), self.matrix.shape[1]

    @property
    def dtype(self) -> Any:
        return self.Z.dtype

    def block(self, first: Array, count: int) -> Array:
        return dot(self.Z.block(first, count), self.matrix)

    def times(self, vectors: Array) -> Array:
        return self.Z.times(dot(self.matrix, vectors))

    def t_times(self, vectors: Array) -> Array:
        return t_dot(self.matrix, self.Z.t_times(vectors))


def turn(Z: Array, matrix: Array) -> Array:
    """Z · matrix, unformed if Z is."""
    return Turned(Z, matrix) if isinstance(Z, Unformed) else dot(Z, matrix)


def narrowed(Z: Array) -> Array:
    """In float32, unless its rows are worked out as they are read, where digits may cancel."""
    return Z if isinstance(Z, Unformed) and not Z.is_sparse else Z.astype(np.float32)


def row_squares(Z: Array) -> Array:
    """(n,) The squared length of each row."""
    if not isinstance(Z, Unformed):
        return np.einsum("ij,ij->i", Z, Z) if isinstance(Z, np.ndarray) else (Z * Z).sum(1)
    return map_rows(lambda Z, _: row_squares(Z), Z, xp.ones(len(Z), Z.dtype))


def formed(X: Array, need: str, remedy: str) -> Array:
    """As an array, if there is room for what will be done with it."""
    if not isinstance(X, Unformed):
        return X
    refuse_oversized(need, *X.shape, 4, remedy)
    return _all_rows(X)


@jit()
def _all_rows(X: Unformed) -> jax.Array:
    return X.block(0, len(X))
