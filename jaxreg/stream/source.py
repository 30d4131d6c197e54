"""The caller's batches, checked and cut into blocks of our own size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import jax
import numpy as np

from jaxreg.backend.memory import allocate_aligned
from jaxreg.bad_data import refuse_bad_values
from jaxreg.blocks import BLOCK_NUMBERS, sum_rows
from jaxreg.frames import NamedMatrix, check_indexes, column_names, is_table, select_columns
from jaxreg.inputs import as_shaped, counted_weights
from jaxreg.limits import refuse_oversized
from jaxreg.messages import Message
from jaxreg.operands import as_design
from jaxreg.status import InputError
from jaxreg.stream.codes import Codes
from jaxreg.stream.progress import bar
from jaxreg.tracing import Array, pytree

Batches = Callable[[], Iterable[Any]]

_LARGE_BATCH = 2**19  # numbers; from here a batch is summed where it lies


@pytree
class Block:
    """Rows: X (m, p), y (m, targets) and the weights (m,). y is 0 where the weight is."""

    X: Array
    y: Array
    weights: Array


@dataclass(frozen=True)
class Layout:
    """What the first batch with rows fixes for all."""

    columns: int
    targets: tuple[int, ...]
    has_weights: bool
    names: tuple[str, ...] | None
    responses: tuple[str, ...] | None
    formula: Any


def scramble(bits: Array) -> Array:
    """The last step of SplitMix64: each bit of the result depends on all of these."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def _fingerprint(block: Block) -> int:
    """A sum over the rows, so that neither their order nor the cuts between batches matter."""

    def sum_hashes(X: np.ndarray, weights: np.ndarray, y: np.ndarray) -> np.ndarray:
        hashes = np.zeros(len(X), np.uint64)
        for part in (X, y, weights[:, None]):
            bits, keys = (
                part.view(np.uint64),
                scramble(np.arange(1, part.shape[1] + 1, dtype=np.uint64)),
            )
            # A product modulo 2⁶⁴ carries a change only towards the high bits, so fold those down.
            hashes = scramble(
                hashes + np.einsum("ij,j->i", bits ^ (bits >> np.uint64(29)), keys | np.uint64(1))
            )
        return hashes[weights > 0].sum(keepdims=True)

    return int(sum_rows(sum_hashes, block.X, block.weights, block.y)[0])


class Source:
    """Attributes:
    codes: Turns labels into numbers; None if y holds numbers.
    """

    layout: Layout

    def __init__(self, batches: Batches, progress: bool | None) -> None:
        if not callable(batches):
            raise TypeError(
                f"batches is a {type(batches).__name__}; pass a function that yields the batches "
                "anew at each call, such as lambda: iter(a_list)."
            )
        self.codes: Codes | None = None
        self._batches, self._progress, self._has_x64 = batches, progress, jax.enable_x64.value
        self._passes = 0
        self._rows: int | None = None
        self._first_pass: tuple[int, int] | None = None

    def _as_caller(self, function: Callable[..., Any], *args: Any) -> Any:
        """The caller's code runs with the settings of JAX that it was called under."""
        with jax.enable_x64(self._has_x64):
            return function(*args)

    def _check(self, batch: Any, first: int) -> Block | None:
        if not (isinstance(batch, tuple | list) and len(batch) in (2, 3)):
            raise ValueError("It must be (X, y) or (X, y, weights).")
        given, y, weights = batch[0], batch[1], batch[2] if len(batch) > 2 else None
        check_indexes(X=given, y=y, weights=weights)
        known, X = getattr(self, "layout", None), given
        if known and known.names and is_table(X) and len(y):
            X = select_columns(X, known.names)
        if known and known.responses and known.targets and is_table(y) and len(y):
            y = select_columns(y, known.responses, "y")
        X, y, has_weights = off_device(as_design(X)), off_device(y), weights is not None
        n, reason = len(X), f"X has {len(X)} rows"
        if not (n or np.size(y)):
            return None
        weights = off_device(counted_weights(given, weights, n))
        if not (np.isfinite(weights) & (weights >= 0)).all():
            refuse_bad_values({}, weights, first=first)
        if self.codes is None:
            numbers = as_shaped("y", y, reason, (n,), (n, None))
        elif np.shape(y) in ((n,), (n, 1)):
            numbers = self.codes.number(y, weights, first)
        else:
            raise ValueError(f"y has shape {np.shape(y)}, but {reason}; pass one label per row.")
        if known is None:
            formula = given.formula if isinstance(given, NamedMatrix) else None
            names = column_names(given), formula.responses if formula else column_names(y)
            known = self.layout = Layout(
                X.shape[1], numbers.shape[1:], has_weights, *names, formula
            )
            remedy = "Fit a sparse or memory-mapped X with the ordinary calls, or drop columns."
            refuse_oversized("A stream", known.columns, known.columns, 24, remedy)
        for is_like, fault in (
            (X.shape[1] == known.columns, f"X has {X.shape[1]} columns"),
            (numbers.shape[1:] == known.targets, f"y has rows of shape {numbers.shape[1:]}"),
            (
                has_weights == known.has_weights,
                "It has weights" if has_weights else "It lacks weights",
            ),
        ):
            if not is_like:
                raise ValueError(f"{fault}, unlike the batches before it.")
        numbers = numbers.reshape(n, -1)
        numbers = numbers if weights.all() else np.where(weights[:, None] > 0, numbers, 0)
        return Block(X, numbers, weights)

    def _checked(self) -> Iterator[Block]:
        self._passes += 1
        end, first = object(), 0
        batches = self._as_caller(lambda: iter(self._batches()))
        with bar(f"Pass {self._passes}", self._rows, self._progress) as shown:
            for number in count():
                if (batch := self._as_caller(next, batches, end)) is end:
                    break
                try:
                    block = self._check(batch, first)
                except ValueError as error:
                    _prefix_batch_number(error, batch, number)
                    raise
                if block is not None:
                    yield block
                    first += len(block.X)
                    shown.update(len(block.X))
        self._rows = first

    def _cut(self, keeps_large: bool) -> Iterator[tuple[int, Block]]:
        filled, first = 0, 0
        buffers: list[np.ndarray] = []
        for batch in self._checked():
            (n, p), parts = batch.X.shape, jax.tree.leaves(batch)
            size = max(BLOCK_NUMBERS // max(p + batch.y.shape[1], 64), 4 * p)
            if keeps_large and n * p >= _LARGE_BATCH and n >= 4 * p:
                if filled:
                    yield first - filled, _padded(buffers, filled)
                yield first, batch
                filled, first = 0, first + n
                continue
            taken = 0
            while taken < n:  # copied at once, since the caller may reuse its arrays
                if not filled:
                    buffers = [allocate_aligned((size, *a.shape[1:]), np.float64) for a in parts]
                rows = min(size - filled, n - taken)
                for buffer, part in zip(buffers, parts, strict=True):
                    buffer[filled : filled + rows] = part[taken : taken + rows]
                filled, taken, first = filled + rows, taken + rows, first + rows
                if filled == size:
                    yield first - size, Block(*buffers)
                    filled = 0
        if filled:
            yield first - filled, _padded(buffers, filled)

    def blocks(self, *, is_only_pass: bool = False) -> Iterator[tuple[int, Block]]:
        """One pass: the blocks that have any weight, each with the number of its first row.

        They have one shape, unless this is the only pass. At its end, other data is an error.
        """
        rows = fingerprint = 0
        for first, block in self._cut(is_only_pass):
            if block.weights.any():
                rows += int(np.count_nonzero(block.weights))
                found = 0 if is_only_pass else _fingerprint(block)
                yield first, block
                fingerprint = (fingerprint + int(found)) % 2**64
        if self._first_pass is None and not rows:
            raise ValueError("batches gave no rows of positive weight; yield at least one.")
        self._first_pass = self._first_pass or (rows, fingerprint)
        if (rows, fingerprint) != self._first_pass:
            before = self._first_pass[0]
            change = f"{rows:,} rows, not {before:,}" if rows != before else "other values"
            raise ValueError(
                f"batches gave different data on pass {self._passes} than on the first: {change}. "
                "It must start again at each call, and yield the same rows."
            )


def _prefix_batch_number(error: ValueError, batch: Any, number: int) -> None:
    """Name the batch in `error`, unless a formula made it: then its caller never sees batches."""
    X = batch[0] if isinstance(batch, tuple | list) and batch else None
    if isinstance(X, NamedMatrix) and X.formula is not None:
        return
    if isinstance(error, InputError):
        error.message = Message(f"Batch {number}: ", error.message)
        error.args = (error.message,)
    else:
        error.args = (f"Batch {number}: {error}",)


def off_device(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _padded(buffers: list[np.ndarray], filled: int) -> Block:
    for buffer in buffers:
        buffer[filled:] = 0
    return Block(*buffers)
