"""A matrix that is never held whole: a sparse one, one in a file, or one derived from those."""

from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_sequential,
)
from jaxreg.tracing import Array


class Unformed:
    """A pytree that `linalg` multiplies by, and that `blocks` reads a few rows at a time."""

    ndim: ClassVar[int] = 2

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        raise NotImplementedError

    @property
    def is_sparse(self) -> bool:
        """Whether a product costs far less than reading the rows."""
        return False

    def block(self, first: Array, count: int) -> Array:
        """(count, columns) Consecutive rows."""
        raise NotImplementedError

    def times(self, vectors: Array) -> Array:
        """(rows, m) From (columns, m)."""
        raise NotImplementedError

    def t_times(self, vectors: Array) -> Array:
        """(columns, m) From (rows, m)."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array) -> Array:
        found = map_sequential(
            lambda row: self.block(row % len(self), 1)[0], xp.asarray(rows).ravel()
        )
        return found.reshape(*np.shape(rows), -1)

    def astype(self, dtype: Any) -> Self:
        if dtype == self.dtype:
            return self
        return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, self)


def is_sparse(matrix: Array) -> bool:
    return isinstance(matrix, Unformed) and matrix.is_sparse
