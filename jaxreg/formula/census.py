"""Whether a column holds numbers, booleans or categories, judged from all its rows."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.formula.columns import (
    Table,
    is_mostly_numbers,
    is_numeric,
    map_parts,
    quoted,
    refuse_other_types,
    refuse_text,
)
from jaxreg.formula.dates import is_date_text
from jaxreg.labels import normalize_label
from jaxreg.messages import Message, Row
from jaxreg.status import InputError

_SHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")


class Census:
    """What a column holds, from each part that is added. Errors search the `parts` for the row."""

    def __init__(self, name: str, parts: Callable[[], Iterable[Table]], limit: float) -> None:
        """Text is counted until it has shown more than `limit` different values."""
        self._name, self._parts, self._limit = name, parts, limit
        self._kinds: set[str] = set()
        self._counts: pd.Series | None = None

    @staticmethod
    def of(table: Table, name: str) -> Census:
        census = Census(name, lambda: [table], np.inf)
        census.add(table)
        return census

    def add(self, part: Table) -> None:
        column = part[self._name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            self._kinds.add("categorical")
        elif not is_numeric(column):
            self._kinds.add("text")
            self._count(column)
        elif pd.api.types.infer_dtype(column) == "boolean":
            self._kinds.add("boolean")
        elif column.notna().any():
            self._kinds.add("number")

    def _count(self, column: pd.Series) -> None:
        refuse_other_types(column)
        if self._counts is None:
            self._counts = column.value_counts(sort=False)
        elif len(self._counts) <= self._limit:
            both = pd.concat([self._counts, column.value_counts(sort=False)])
            self._counts = both.groupby(level=0, sort=False).sum()

    @property
    def holds_text(self) -> bool:
        return self._counts is not None

    @property
    def holds_booleans(self) -> bool:
        return self._kinds == {"boolean"}

    def holds_labels(self, is_implicit: bool = False) -> bool:
        """Return whether the column is categorical, and raise if that is ambiguous.

        A column `is_implicit` if only the dot of the formula selects it.
        """
        if self._counts is None:
            return "categorical" in self._kinds
        name, counts = self._name, self._counts.sort_values(ascending=False, kind="stable")
        # Canonically equivalent spellings are one level.
        level_count = len(set(map(normalize_label, counts.index)))
        is_identifier = level_count > max(counts.sum() / 2, 5)
        removal = f'as in "y ~ . - {quoted(name)}"'
        remedy = f"or write C({quoted(name)}) if the values are categories."
        if is_identifier and is_implicit:
            remedy = f"or leave the column out, {removal}."
        self._refuse_dates(counts, remedy)
        if is_mostly_numbers(counts):
            numbers = pd.to_numeric(counts.index.astype(str), errors="coerce")
            about = "looks numeric", f"Correct the value, {remedy}", numbers.notna().any()
            list(map_parts(lambda part: refuse_text(part[name], *about), self._parts()))
            if (numbers % 1 > 0).any():
                raise InputError(
                    f"Column {name!r} holds numbers as text. Convert it, {remedy}", column=name
                )
        if is_identifier:
            rows = f"{'its first ' * (len(counts) > self._limit)}{counts.sum():,} rows"
            raise InputError(
                f"Column {name!r} has {level_count:,} different values in {rows}, like an "
                "identifier, and each would get a coefficient. Leave it out, "
                + (f"{removal}." if is_implicit else remedy),
                column=name,
            )
        self._refuse_slips(counts.index)
        return True

    def _find_row(self, value: Any) -> Row:
        matches = (part[self._name] == value for part in self._parts())
        return Row(int(next(match.idxmax() for match in matches if match.any())))

    def _refuse_dates(self, counts: pd.Series, remedy: str) -> None:
        is_date = np.array([is_date_text(value) for value in counts.index], bool)
        if is_date.any() and (is_date.mean() > 0.5 or 2 * counts[is_date].sum() > counts.sum()):
            value = next(value for value in self._counts.index if is_date_text(value))  # type: ignore[union-attr]
            raise InputError(
                Message(
                    f"Column {self._name!r} holds dates, such as {str(value)!r} in row ",
                    self._find_row(value),
                    ", and each date would become a category. Convert it to real numbers, such as "
                    f"days since a start, {remedy}",
                ),
                column=self._name,
            )

    def _refuse_slips(self, levels: pd.Index) -> None:
        name, spellings = self._name, dict[str, Any]()
        for level in levels:
            # "Aa" and "AA" are genotypes, but "Yes" and "yes" are one answer.
            key = normalize_label(str(level).strip())
            twin = spellings.setdefault(key.lower() if key[2:] else key, level)
            has_twin = normalize_label(twin) != normalize_label(level)
            if has_twin or level in _SHEET_ERRORS:
                raise InputError(
                    Message(
                        f"Column {name!r} has {f'{twin!r}, and ' * has_twin}in row ",
                        self._find_row(level),
                        f" {level!r}. Correct the value, or write C({quoted(name)}) if that is a "
                        "category.",
                    ),
                    column=name,
                )
