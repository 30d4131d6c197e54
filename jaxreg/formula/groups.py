"""The `clusters` and `cv_groups` options of a formula fit, such as "firm + year" or "firm:year"."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.formula.columns import Rows, Table, factorise
from jaxreg.formula.expressions import Expression
from jaxreg.messages import Message, Parameter
from jaxreg.status import InputError

GROUP_OPTIONS = ("clusters", "cv_groups")

_CATEGORICAL_CALL = re.compile(r"(?:C|factor|as\.factor)\((.*)\)")
_SIGNS = frozenset("()[]{}*/+-^<>=!&|%~,`")


@dataclass(frozen=True)
class Grouping:
    """Each of the `terms` is a tuple of columns, whose combinations of labels are the groups."""

    option: str
    text: str
    terms: tuple[tuple[str, ...], ...]

    @staticmethod
    def parse(option: str, text: str, columns: Container[str]) -> Grouping:
        """Parse a sum of interactions of columns. Text that is one of `columns` is that column."""
        terms: dict[frozenset[str], tuple[str, ...]] = {}
        for term in _split(text, "+", columns):
            names = [_read_name(option, text, part, columns) for part in _split(term, ":", columns)]
            terms.setdefault(frozenset(names), tuple(dict.fromkeys(names)))
        if option == "cv_groups" and len(terms) > 1:
            cells = ":".join(name for term in terms.values() for name in term)
            raise InputError(
                Message(
                    Parameter(option),
                    f" is {text!r}, but folds need one label per row, and labels cannot be added. "
                    f"Name one column, or write {cells!r} for the combinations.",
                )
            )
        return Grouping(option, text, tuple(terms.values()))

    def build_expression(self) -> Expression:
        """Return an expression that reads the same columns. It is never evaluated."""
        names = list(dict.fromkeys(name for term in self.terms for name in term))
        if len(names) == 1:
            return Expression(names[0], is_column=True)
        return Expression(" + ".join(f"Q({name!r})" for name in names))

    def encode(self, table: Table, index: Any) -> Any:
        """Return group codes, with NaN in the rows where a label is missing.

        For `clusters` they are a frame with this `index` and a column for each term, and for
        `cv_groups` a vector.
        """
        codes = {":".join(term): _encode_cells(table, term) for term in self.terms}
        if self.option == "cv_groups":
            return next(iter(codes.values()))
        return pd.DataFrame(
            codes, index if index is not None and len(index) == table.size else None
        )


def _split(text: str, separator: str, columns: Container[str]) -> list[str]:
    """Split `text` outside backticks, unless it is the name of a column."""
    if text in columns:
        return [text]
    parts = re.split(rf"{re.escape(separator)}(?=(?:[^`]*`[^`]*`)*[^`]*$)", text)
    return [part.strip() for part in parts]


def _read_name(option: str, text: str, part: str, columns: Container[str]) -> str:
    if part not in columns and (call := _CATEGORICAL_CALL.fullmatch(part)):
        part = call[1].strip()
    if part in columns or (part and _SIGNS.isdisjoint(part) and not re.fullmatch(r"[\d.]+", part)):
        return part
    if quoted_name := re.fullmatch(r"""`([^`]+)`|Q\((["'])(.+)\2\)""", part):
        return quoted_name[1] or quoted_name[3]
    multiway = '"a + b" for multiway clustering, ' * (option == "clusters")
    raise InputError(
        Message(
            Parameter(option),
            f" is {text!r}, but labels do not support arithmetic or functions. Name a column, or "
            f'write {multiway}"a:b" for the combinations of two columns. Compute anything else as '
            "a column of the data.",
        )
    )


def _encode_cells(table: Table, names: tuple[str, ...]) -> np.ndarray:
    """Return a code per row for the combinations of the columns, in lexicographic order."""
    rows = Rows(table, np.flatnonzero(~table.are_missing(names)))
    cells = factorise(rows.cells(names[0]))[0]
    for name in names[1:]:
        codes, labels = factorise(rows.cells(name))
        # Renumbering after each column keeps the product below the square of the row count.
        cells = np.unique(cells * len(labels) + codes, return_inverse=True)[1]
    result = np.full(table.size, np.nan)
    result[rows.positions] = cells
    return result
