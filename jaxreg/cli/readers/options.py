"""How to read a file, and which of its columns a model requires."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import pandas as pd

from jaxreg.formula.columns import Table
from jaxreg.formula.model import Plan, option_expression

# Each batch ends with a column of row numbers. Header names are stripped, so none can equal it.
ROW_COLUMN = " row"


class TotalsPolicy(StrEnum):
    keep = "keep"
    drop = "drop"


@dataclass(frozen=True)
class ReadOptions:
    """The command's options of the same names."""

    path: Path
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    na: Sequence[str] = ()
    totals: TotalsPolicy | None = None
    pad_rows: bool = False
    stream: bool | None = None

    def __post_init__(self) -> None:
        if (self.decimal or ".") not in {".", ","} - {self.thousands}:
            raise ValueError("--decimal must be . or , and --thousands must differ from it.")

    def keeps_totals(self, is_prediction: bool) -> bool:
        is_default = is_prediction or self.skip_footer == 0
        return self.totals == TotalsPolicy.keep if self.totals else is_default

    def require_rows(self, has_rows: bool) -> None:
        if not has_rows:
            raise ValueError(f"{self.path} has no rows of data.")


@dataclass(frozen=True)
class Requirements:
    """What a model requires of a table.

    Attributes:
        columns: The columns that the model names.
        formula: The formula of a model that is yet to be fitted.
        has_dot: Whether a `.` in `formula` selects all the other columns.
        options: The text of each library option that names or computes columns, such as weights.
        optional: Columns that are read if present.
        compared: Columns that are compared with a string, and so stay text.
        labels: Columns that hold categories, even if these are numbers.
        levels: The text categories that a saved fit has for a column.
        is_prediction: Rows of empty cells and total rows are kept.
    """

    columns: Sequence[str]
    formula: str | None = None
    has_dot: bool = False
    options: Mapping[str, str] = field(default_factory=dict)
    optional: Sequence[str] = ()
    compared: Collection[str] = ()
    labels: Collection[str] = ()
    levels: Mapping[str, Collection[str]] = field(default_factory=dict)
    is_prediction: bool = False

    @cached_property
    def names(self) -> list[str]:
        """Every name that a header may have to match."""
        texts = self.options.values()
        computed = [name for text in texts for name in option_expression(text, ()).columns]
        return [*self.columns, *computed, *texts, *self.optional]

    def find_used_columns(self, header: Sequence[str]) -> set[str]:
        """Return the columns whose values are used: not `id` in "y ~ . - id". Raise if absent."""
        table = Table(pd.DataFrame(columns=[name for name in header if name]))
        names = [*self.columns, *(name for name in self.optional if name in header)]
        if self.formula is not None:
            plan = Plan.read(self.formula, table, dict(self.options), False)
            names = [name for expression in plan.expressions for name in expression.columns]
        for name in names:
            table.require(name)
        return set(names)
