"""The rows of a table that a formula is fitted to."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxreg.formula.columns import Rows, Table, mask_blanks, quoted
from jaxreg.formula.expressions import Expression
from jaxreg.tracing import is_traced


def complete_rows(table: Table, expressions: list[Expression]) -> Rows:
    names = dict.fromkeys(name for expression in expressions for name in expression.columns)
    return Rows(table, np.flatnonzero(~table.are_missing(names)))


def fitted_rows(
    table: Table, expressions: list[Expression], extras: dict[str, Any]
) -> tuple[Rows, int]:
    rows, dropped = kept_rows(table, expressions, extras)
    if not len(rows.positions):
        refuse_empty([table], expressions)
    return rows, dropped


def kept_rows(
    table: Table, expressions: list[Expression], extras: dict[str, Any]
) -> tuple[Rows, int]:
    """Also counts the rows with a gap. Those of weight zero have no say in levels or knots."""
    is_kept = np.zeros(table.size, bool)
    is_kept[complete_rows(table, expressions).positions] = True
    arrays = {
        option: array
        for option, value in extras.items()
        if value is not None and not is_traced(value)
        if (array := np.asarray(value, object if isinstance(value, list) else None)).ndim
        if len(array) == table.size  # or the fit refuses it
    }
    for array in arrays.values():
        is_text = array.dtype.kind in "OUT"
        cells = mask_blanks(pd.Series(array.ravel(), dtype=object)) if is_text else array
        is_missing = np.asarray(pd.isna(cells)).reshape(table.size, -1 if table.size else 0)
        is_kept = is_kept & ~is_missing.any(axis=1)
    dropped = int((~is_kept).sum())
    if "weights" in arrays and arrays["weights"].ndim == 1:
        is_kept[is_kept] = arrays["weights"][is_kept] != 0
    return Rows(table, np.flatnonzero(is_kept)), dropped


def refuse_empty(parts: Iterable[Table], expressions: list[Expression]) -> NoReturn:
    names = dict.fromkeys(name for one in expressions for name in one.columns)
    size, gaps = 0, Counter[str]()
    for part in parts:
        size += part.size
        gaps.update({name: part[name].isna().sum() for name in names})
    if not size:
        raise ValueError("The data has no rows.")
    worst = max(gaps, key=gaps.__getitem__)
    cause = f" {quoted(worst)} is missing in {gaps[worst]:,} of {size:,}." * bool(gaps[worst])
    raise ValueError(f"No row is both complete and of positive weight.{cause}")
