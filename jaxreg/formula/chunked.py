"""A formula on a table that comes in chunks of rows, and can be gone through many times.

The model is the one that the whole table would give. A column must be text in all chunks or in
none, and a categorical one must have the same categories in all.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.formula.census import Census
from jaxreg.formula.columns import Rows, Table, factorise, map_parts
from jaxreg.formula.expressions import Expression
from jaxreg.formula.factors import Factor, label_values
from jaxreg.formula.model import Model, Plan, extra_values
from jaxreg.formula.rows import complete_rows, kept_rows, refuse_empty
from jaxreg.formula.states import NeedsAllRowsError, learn_state
from jaxreg.frames import NamedMatrix

_BATCH_CELLS = 2**21
_MAX_COLUMNS = 10_000  # their Gram matrix takes 800 MB
_MAX_COUNTED = 100_000  # different values of a column, far more than could be its levels


def in_parts(frames: Iterable[pd.DataFrame], width: int) -> Iterator[pd.DataFrame]:
    """Cut so that `width` numbers for each row take little memory."""
    for frame in frames:
        count = max(math.ceil(len(frame) * width / _BATCH_CELLS), 1)
        size = max(math.ceil(len(frame) / count), 1)
        yield from (frame.iloc[start : start + size] for start in range(0, len(frame) or 1, size))


def _tables(frames: Iterable[pd.DataFrame], width: int = 0) -> Iterator[Table]:
    first = 0
    for frame in in_parts(frames, width):
        yield Table(frame, first)
        first += len(frame)


@dataclass(frozen=True)
class _ChunkedSample:
    frames: Iterable[pd.DataFrame]
    select: Callable[[Table], Rows]
    censuses: dict[str, Census]
    has_dropped_rows: bool = False

    def map(self, function: Callable[[Rows], Any], width: int = 0) -> Iterator[Any]:
        """Over the chunks that have a fitted row."""
        selected = map_parts(self.select, _tables(self.frames, width))
        return map_parts(function, (rows for rows in selected if len(rows.positions)))

    def census(self, name: str) -> Census:
        return self.censuses[name]

    def get_first_rows(self) -> Rows:
        empty = Rows(next(_tables(self.frames)), np.arange(0))
        return next(self.map(lambda rows: rows), empty)

    def iter_dropped_rows(self) -> Iterator[Rows]:
        for table in _tables(self.frames) if self.has_dropped_rows else ():
            if len((rows := self.select(table).get_complement()).positions):
                yield rows

    def learn(self, expression: Expression, is_labels: bool) -> tuple[list[Any] | None, list[Any]]:
        states: list[Any] = []
        for transform in expression.transforms:
            operands = partial(self.map, lambda rows: np.asarray(expression.operand(rows, states)))
            with expression.computing():
                states.append(learn_state(*transform, operands))
        if (column := expression.column) is not None and not is_labels:
            census = self.censuses.get(column)
            if census and census.holds_text:  # it may all be numbers, or in dropped rows
                list(self.map(lambda rows: len(rows.numbers(column))))
            return None, states
        labels = None
        for values in self.map(lambda rows: label_values(expression, rows, states, is_labels)[0]):
            if values is None:
                return None, states
            distinct = pd.Series(values).drop_duplicates()
            if distinct.dtype.kind in "iuf":  # concatenating mixed numeric types gives float64
                distinct = distinct.astype(object)
            labels = pd.concat([labels, distinct]).drop_duplicates()
            if len(labels) > _MAX_COLUMNS:
                raise _too_wide(expression.text)
        return factorise(labels)[1], states


def _too_wide(term: str) -> NeedsAllRowsError:
    return NeedsAllRowsError(
        f"A design of over {_MAX_COLUMNS:,} columns, with most from {term}, needs all the rows in "
        "memory. Leave terms out, merge categories"
    )


class ChunkedDesign:
    """The design of a formula. Calling it yields batches, as `jaxreg.stream` takes them."""

    def __init__(
        self, text: str, frames: Iterable[pd.DataFrame], weights: str | None, has_classes: bool
    ) -> None:
        self._frames = frames
        self._plan = plan = Plan.read(
            text, next(_tables(frames)), {"weights": weights}, has_classes
        )
        if "offset" in plan.extras:
            raise NeedsAllRowsError("An offset needs all the rows in memory. Leave it out")
        tables = partial(_tables, frames)
        columns = {one.column for one in plan.expressions if one.column and not one.is_categorical}
        censuses = {name: Census(name, tables, _MAX_COUNTED) for name in sorted(columns)}
        self._sources = {
            option: Factor.learn(
                extra,
                _ChunkedSample(frames, partial(complete_rows, expressions=[extra]), censuses),
                may_be_labels=False,
            )
            for option, extra in plan.extras.items()
        }
        fitted = dropped = row_count = 0
        for rows, gaps, _ in map_parts(self._select, tables()):
            fitted, dropped = fitted + len(rows.positions), dropped + gaps
            row_count += rows.table.size
            for census in censuses.values():
                census.add(rows.table)
        if not fitted:
            refuse_empty(tables(), plan.expressions)
        sample = _ChunkedSample(
            frames, lambda table: self._select(table)[0], censuses, fitted < row_count
        )
        model = plan.learn(sample, self._sources, dropped)
        self._first = next(sample.map(model.pose, _least_width(model)))

    @property
    def model(self) -> Model:
        return self._first[0].formula  # type: ignore[return-value]

    @property
    def names(self) -> tuple[str, ...]:
        return self._first[0].names or ()

    def _select(self, table: Table) -> tuple[Rows, int, dict[str, np.ndarray]]:
        extras = extra_values(self._sources, table)
        return *kept_rows(table, self._plan.expressions, extras), extras

    def _batch(self, table: Table) -> tuple[Any, ...]:
        rows, _, extras = self._select(table)
        if len(rows.positions):
            return *self.model.pose(rows), *extras.values()
        # These rows are handed on all the same, so that an error counts them.
        X = np.full((table.size, len(self.names)), np.nan)
        dropped = NamedMatrix(X, self.names, self.model, np.ones(table.size, bool))
        return dropped, self._first[1][np.zeros(table.size, int)], *extras.values()

    def __call__(self) -> Iterator[tuple[Any, ...]]:
        return map_parts(self._batch, _tables(self._frames, len(self.names)))


def _least_width(model: Model) -> int:
    """About that of the design, with a spline as one column. Raises if it is too great."""
    levels = {factor.name: len(factor.levels or ()) or 1 for factor in model.factors}
    widths = {":".join(term): math.prod(map(levels.__getitem__, term)) for term in model.terms}
    if sum(widths.values()) > _MAX_COLUMNS:
        raise _too_wide(max(widths, key=widths.__getitem__))
    return sum(widths.values())
