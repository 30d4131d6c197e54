"""A SciPy sparse matrix as X. It is laid out twice, so that both of its products only gather.

SciPy multiplies concrete data, and XLA data that is traced or on an accelerator.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy import sparse

from jaxreg.backend import xp
from jaxreg.backend.control_flow import fori_loop, map_sequential
from jaxreg.backend.memory import allocate_aligned
from jaxreg.backend.modes import is_tracing
from jaxreg.blocks import in_groups, ungroup
from jaxreg.linalg import dot
from jaxreg.threads import share_rows
from jaxreg.tracing import Array, pytree, with_derivative
from jaxreg.views import Stored

_WIDTHS = (1, 2, 4, 8, 16)
_CHUNK_COST = 4  # of adding a chunk's sum to its line, in entries
_MIN_CHUNKED_ENTRIES = 2**18  # with fewer, XLA is unlikely to multiply by the matrix
_LANES = 16  # vectors in one product
_PIECE = 1024  # chunks scattered at a time
_OFFSET = 4  # a column whose mean is so many standard deviations from 0 is stored centred


@pytree
class Lines:
    """The rows of a matrix, or its columns, each cut into chunks of equally many entries.

    Attributes:
        values, places: (chunks, width) Filled up with values of 0.
        owners: (chunks,) The line of each chunk, rising; beyond the last for the filling.
        starts: (lines + 1,) The first chunk of each line.
    """

    values: Array
    places: Array
    owners: Array
    starts: Array

    @staticmethod
    def of(matrix: Any) -> Lines:
        """The lines of a CSR or CSC matrix."""
        lengths = np.diff(matrix.indptr)
        if not is_tracing() and matrix.nnz < _MIN_CHUNKED_ENTRIES:  # SciPy's own layout
            owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
            return Lines(matrix.data[:, None], matrix.indices[:, None], owners, matrix.indptr)
        width = min(_WIDTHS, key=lambda size: (-(-lengths // size)).sum() * (size + _CHUNK_COST))
        counts = -(-lengths // width)
        starts = np.r_[0, np.cumsum(counts)]
        chunks = _PIECE * max(-(-starts[-1] // _PIECE), 1)
        owners = np.repeat(np.arange(len(starts)), np.r_[counts, chunks - starts[-1]])
        left = np.r_[lengths, 0][owners] - width * (np.arange(chunks) - starts[owners])
        is_entry = np.arange(width) < left[:, None]

        values, places = (allocate_aligned(is_entry.shape, kind) for kind in (np.float64, np.int32))
        for table, entries in ((values, matrix.data), (places, matrix.indices)):
            table[:] = 0
            table[is_entry] = entries
        return Lines(values, places, owners.astype(np.int32), starts.astype(np.int32))

    def to_scipy(self, length: int, lines: range | None = None) -> Any:
        """A CSR view, with a row of this `length` for each of the `lines`, or for all."""
        starts = np.asarray(self.starts)
        starts = starts if lines is None else starts[lines.start : lines.stop + 1]
        values, places = (np.asarray(a)[starts[0] : starts[-1]] for a in (self.values, self.places))
        pointers = (starts - starts[0]) * values.shape[1]
        matrix = sparse.csr_array((len(starts) - 1, length), dtype=values.dtype)
        # The constructor would copy a slice that is much shorter than its array.
        matrix.data, matrix.indices, matrix.indptr = values.ravel(), places.ravel(), pointers
        return matrix

    def totals(self, sums: Array) -> Array:
        """From the sum of each chunk to that of each line."""
        if not xp.has_jax_array((sums, self.owners)):
            # `reduceat` sums pairwise. The rounding of a running sum would hide dependent columns.
            is_empty = self.starts[:-1] == self.starts[1:]
            return np.where(
                is_empty, 0, np.add.reduceat(np.append(sums, sums.dtype.type(0)), self.starts[:-1])
            )
        sums = xp.optimization_barrier(sums)  # fused into the scatter, they would use one core
        return jax.ops.segment_sum(sums, self.owners, len(self.starts) - 1, indices_are_sorted=True)

    def times(self, vectors: Array) -> Array:
        count = vectors.shape[1]
        if not is_tracing():
            return self._multiply_in_scipy(np.ascontiguousarray(vectors, self.values.dtype))
        if count > 2 * _LANES:
            groups = vectors.T[in_groups(count, -(-count // _LANES))]
            return ungroup(map_sequential(lambda group: self.times(group.T).T, groups), count).T
        vectors = xp.optimization_barrier(vectors[:, 0] if count == 1 else vectors)

        def term(slot: int) -> Array:
            found = (
                jnp.asarray(vectors)
                .at[self.places[:, slot]]
                .get(mode="promise_in_bounds", wrap_negative_indices=False)
            )
            return found * (self.values[:, slot] if count == 1 else self.values[:, slot, None])

        # Written out, the terms make one loop. A sum over an axis would store them all first.
        terms = map(term, range(self.values.shape[1]))
        return self.totals(sum(terms)).reshape(-1, count)

    def _multiply_in_scipy(self, vectors: np.ndarray) -> np.ndarray:
        line_count = len(self.starts) - 1
        work_per_line = (vectors.shape[1] + 2) * (self.values.size // line_count + 1)
        parts = share_rows(
            lambda lines: self.to_scipy(len(vectors), lines) @ vectors, line_count, work_per_line, 1
        )
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def of_owners(self, each: Array) -> Array:
        """(chunks, 1) From a number for each line."""
        return xp.take(each, self.owners, mode="clip")[:, None]


@pytree
class Sparse(Stored):
    rows: Lines
    columns: Lines

    @property
    def is_sparse(self) -> bool:
        return True

    def stored_block(self, first: Array, count: int) -> Array:
        if not is_tracing():
            return self.rows.to_scipy(self.shape[1], range(first, first + count)).toarray()
        rows = jax.tree.map(xp.asarray, self.rows)
        piece_length = min(_PIECE, len(rows.owners))
        begin, end = rows.starts[first], rows.starts[first + count]

        def scatter(piece: Array, block: Array) -> Array:
            # The last piece may reach back, and sets some entries again.
            start = xp.minimum(begin + piece * _PIECE, len(rows.owners) - piece_length)
            values, places, owners = (
                xp.slice_rows(array, start, piece_length)
                for array in (rows.values, rows.places, rows.owners[:, None])
            )
            lines = xp.where((owners >= first) & (values != 0), owners - first, count)
            return block.at[lines, places].set(values, mode="drop")

        empty = xp.zeros((count, self.shape[1]), self.dtype)
        return fori_loop(-(-(end - begin) // _PIECE), scatter, empty)

    def times(self, vectors: Array) -> Array:
        product = self.rows.times(vectors) + dot(self.base, vectors)[None]
        return xp.where(self.kept[:, None], product, 0)

    def t_times(self, vectors: Array) -> Array:
        vectors = xp.where(self.kept[:, None], vectors, 0)
        return self.columns.times(vectors) + xp.outer(self.base, vectors.sum(0))

    def squared(self) -> Sparse:
        def square(lines: Lines, base: Array) -> Lines:
            return replace(lines, values=lines.values * (lines.values + 2 * base))

        rows = square(self.rows, self.base[self.rows.places])
        columns = square(self.columns, self.columns.of_owners(self.base))
        return Sparse(self.base**2, self.kept, rows, columns)

    def column_totals(self, function: Callable[[Array], Array], weights: Array) -> Array:
        columns, weights = self.columns, self.kept * weights
        own = xp.where(columns.values != 0, weights[columns.places], 0)
        terms = own * function(columns.values + columns.of_owners(self.base))
        rest = weights.sum() - columns.totals(own.sum(1))
        # A full column's rest is 0, or the rounding in it would make a constant column vary.
        is_full = columns.totals((own > 0).sum(1)) == (weights > 0).sum()
        rest = with_derivative(xp.where(is_full, 0, rest), rest)
        return columns.totals(terms.sum(1)) + rest * function(self.base)

    def column_products(self, weights: np.ndarray) -> np.ndarray:
        """Xᵀ W X, for concrete data."""
        weights = weights * np.asarray(self.kept)
        return _gram(self.rows.to_scipy(self.shape[1]), weights, np.asarray(self.base))

    def row_products(self, metric: np.ndarray) -> np.ndarray:
        stored, base = self.columns.to_scipy(len(self)), np.asarray(self.base)
        sides = stored.T @ (metric**2 * base) + np.square(metric * base).sum() / 2
        return _gram(stored, metric**2, np.zeros(len(self))) + sides + sides[:, None]


def _gram(stored: Any, weights: np.ndarray, base: np.ndarray) -> np.ndarray:
    weighted = stored.copy()
    weighted.data *= np.repeat(weights, np.diff(stored.indptr))
    sides = np.outer(base, stored.T @ weights + weights.sum() * base / 2)
    return (stored.T.tocsr() @ weighted).toarray() + sides + sides.T


def is_scipy_sparse(value: Any) -> bool:
    return hasattr(type(value), "tocsr")


def clean_rows(X: Any) -> Any:
    """A copy in float64, by rows, with each entry stored once."""
    if X.dtype.kind == "c":
        raise ValueError("X is complex; pass real numbers.")
    X = X.reshape(-1, 1) if X.ndim == 1 else X
    matrix = sparse.csr_array(X.astype(np.float64, copy=False), copy=True)
    matrix.sum_duplicates()
    return matrix


def as_array(matrix: Any) -> np.ndarray:
    array = np.zeros(matrix.shape)
    array[np.repeat(np.arange(len(array)), np.diff(matrix.indptr)), matrix.indices] = matrix.data
    return array


def lay_out(matrix: Any, weights: np.ndarray) -> Sparse:
    """From the result of `clean_rows`, which is used up. Rows of weight 0 are emptied."""
    kept = weights > 0
    if not kept.all():
        matrix.data[np.repeat(~kept, np.diff(matrix.indptr))] = 0
    matrix.eliminate_zeros()
    with np.errstate(all="ignore"):  # bad values get their status further on
        shares = kept * weights / weights[kept].sum()
        mean, squares = shares @ matrix, shares @ matrix.power(2)
        base = np.where(mean**2 > _OFFSET**2 * (squares - mean**2), mean, 0)
    if base.any():  # these columns have few zeros, so few entries are added
        matrix = matrix - sparse.csr_array(kept[:, None]) @ sparse.csr_array(base[None])
    return Sparse(base, kept, Lines.of(matrix), Lines.of(matrix.tocsc()))
