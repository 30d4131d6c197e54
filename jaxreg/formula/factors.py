"""One factor of a formula, with what it learnt from the fitted rows."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from formulaic.transforms import C

from jaxreg.formula.categories import match_levels, resolve_contrasts, validate_categorical
from jaxreg.formula.census import Census
from jaxreg.formula.columns import Rows, as_label, factorise, is_numeric
from jaxreg.formula.expressions import Expression
from jaxreg.formula.rows import complete_rows
from jaxreg.frames import MAX_EXACT_INTEGER
from jaxreg.messages import Message, Row
from jaxreg.status import InputError


class Sample(Protocol):
    """The fitted rows, as a factor learns from them."""

    def census(self, name: str) -> Census:
        """Of a column, in all the rows of the table."""

    def learn(self, expression: Expression, is_labels: bool) -> tuple[list[Any] | None, list[Any]]:
        """The labels that occur, in order, or None for numbers; and the transforms' states."""

    def get_first_rows(self) -> Rows:
        """Return the fitted rows of the first chunk that has any."""

    def iter_dropped_rows(self) -> Iterator[Rows]:
        """Yield the rows that are not fitted, chunk by chunk."""


@dataclass(frozen=True)
class HeldSample:
    """Rows that are all in memory."""

    rows: Rows

    def census(self, name: str) -> Census:
        return Census.of(self.rows.table, name)

    def learn(self, expression: Expression, is_labels: bool) -> tuple[list[Any] | None, list[Any]]:
        values, states = label_values(expression, self.rows, None, is_labels)
        return None if values is None else factorise(values)[1], states

    def get_first_rows(self) -> Rows:
        return self.rows

    def iter_dropped_rows(self) -> Iterator[Rows]:
        if len(self.rows.positions) < self.rows.table.size:
            yield self.rows.get_complement()


@dataclass(frozen=True)
class Factor:
    """Attributes:
    name: The column's if it `is_column`, and otherwise an expression.
    levels: The categories, the reference first; None for numbers.
    states: JSON: what each transform in it learnt, innermost first.
    scales: JSON: `Expression.scales`.
    dropped_levels: The categories that only dropped rows have. Their predictions are NaN.
    """

    name: str
    is_column: bool
    levels: tuple[Any, ...] | None
    states: str
    scales: str = "{}"
    dropped_levels: tuple[Any, ...] = ()

    @cached_property
    def expression(self) -> Expression:
        expression = Expression(self.name, self.is_column)
        expression.scales = json.loads(self.scales)
        return expression

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @staticmethod
    def learn(
        expression: Expression,
        sample: Sample,
        may_be_labels: bool = True,
        splits_booleans: bool = False,
    ) -> Factor:
        validate_categorical(expression, may_be_labels)
        expression.learn_scales(sample.get_first_rows)
        column, declared = expression.column, expression.levels
        census = sample.census(column) if column and not expression.is_categorical else None
        is_boolean = expression.is_condition or (census is not None and census.holds_booleans)
        is_labels = may_be_labels and (
            expression.is_categorical
            or (is_boolean and splits_booleans)
            or (census is not None and census.holds_labels(expression.is_implicit))
        )
        found, states = sample.learn(expression, is_labels)
        levels = None
        if found is not None:
            levels = tuple(found if declared is None else map(as_label, declared))
        is_column, scales = expression.text == column, json.dumps(expression.scales)
        return Factor(expression.text, is_column, levels, json.dumps(states), scales)

    def learn_dropped_levels(self, sample: Sample) -> Factor:
        """Return this factor with its `dropped_levels`."""
        if self.levels is None:
            return self
        labels: dict[Any, None] = {}
        for dropped in sample.iter_dropped_rows():
            complete = complete_rows(dropped.table, [self.expression]).positions
            rows = Rows(dropped.table, np.intersect1d(dropped.positions, complete))
            # A row that is not fitted may hold anything, such as the logarithm's invalid argument.
            with suppress(ValueError):
                labels |= dict.fromkeys(factorise(self._evaluate(rows))[1])
        is_unknown = match_levels(list(labels), self.levels) < 0
        unknown = [label for label, is_new in zip(labels, is_unknown, strict=True) if is_new]
        return replace(self, dropped_levels=tuple(factorise(pd.Series(unknown, dtype=object))[1]))

    def exclude_dropped_levels(self, rows: Rows) -> Rows:
        """Return the `rows` whose category is not one of `dropped_levels`."""
        if not (self.dropped_levels and len(rows.positions)):
            return rows
        levels = self.levels or ()
        codes = _encode_labels(self._evaluate(rows), (*levels, *self.dropped_levels))
        return Rows(rows.table, rows.positions[codes < len(levels)])

    def _evaluate(self, rows: Rows) -> Any:
        return _evaluate(self.expression, rows, json.loads(self.states), self.levels is not None)[0]

    def values(self, rows: Rows) -> Any:
        """Numbers, or each row's place among the `levels`."""
        values = self._evaluate(rows)
        if self.levels is None:
            return values
        codes = _encode_labels(values, self.levels)
        if (codes < 0).any():
            first = int(np.argmax(codes < 0))
            known = ", ".join(map(repr, self.levels[:10])) + ", …" * (len(self.levels) > 10)
            raise InputError(
                Message(
                    f"{self.expression.column or self.name!r} has the category "
                    f"{as_label(pd.Series(values).iloc[first])!r} in row ",
                    Row(rows.position(first)),
                    f", which the model has not seen. It knows {known}.",
                ),
                column=self.expression.column,
            )
        return codes

    def for_formulaic(self, values: Any) -> Any:
        if self.levels is None:
            return values
        levels = pd.Index(self.levels, dtype=object)
        contrasts = resolve_contrasts(self.expression.contrasts, self.levels)
        return C(pd.Categorical.from_codes(values, levels), contrasts)


def _encode_labels(values: Any, levels: tuple[Any, ...]) -> np.ndarray:
    """Return the index of each value in `levels`, or -1."""
    codes, distinct = pd.factorize(pd.Series(values))
    return match_levels([as_label(value) for value in distinct], levels)[codes]


def _refuse_inexact_integers(expression: Expression, rows: Rows) -> None:
    """Expressions are computed in float64, which would merge the categories of large integers."""
    for name in expression.columns:
        cells = rows.cells(name)
        is_integer = is_numeric(cells) and pd.api.types.infer_dtype(cells) == "integer"
        if is_integer and max(int(cells.max()), -int(cells.min())) > MAX_EXACT_INTEGER:
            raise InputError(
                f"{expression.text} computes categories from column {name!r}, whose integers are "
                "too large for float64 arithmetic. Compute them as a column of the data.",
                column=name,
            )


def label_values(
    expression: Expression, rows: Rows, states: Any, is_labels: bool
) -> tuple[Any, Any]:
    """The values if they are labels, as any text is, and otherwise None; and the states."""
    if is_labels and expression.column is None and not expression.has_comparison:
        _refuse_inexact_integers(expression, rows)
    values, states = _evaluate(expression, rows, states, is_labels)
    is_text = expression.column is None and np.asarray(values).dtype.kind == "U"
    return values if is_labels or is_text else None, states


def _evaluate(expression: Expression, rows: Rows, states: Any, is_labels: bool) -> tuple[Any, Any]:
    if is_labels and expression.column is not None:
        return rows.cells(expression.column), []
    values, states = expression.evaluate(rows, states)
    return values > 0 if is_labels and expression.is_condition else values, states
