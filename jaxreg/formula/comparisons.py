"""Comparisons of values that are not floats: categories, dates, durations, text and integers.

The fit records the scale of each comparison. New rows are compared on that scale whatever their
type, so a dict of strings or a CSV file gives the predictions that the fitted frame gives.
"""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.formula import dates, syntax
from jaxreg.formula.categories import match_levels
from jaxreg.formula.columns import Rows, as_label, is_numeric
from jaxreg.frames import MAX_EXACT_INTEGER
from jaxreg.labels import is_blank, normalize_label
from jaxreg.messages import Message, Row
from jaxreg.status import InputError

# JSON: a "type", with "categories" for "ordinal" and "timezone" for "date".
Scale = dict[str, Any]

_EXPECTED = {
    "date": "a date in the form 2024-09-01",
    "duration": 'a duration such as "2 days", or a time such as "09:30"',
    "integer": "a number",
}


def learn_scale(node: ast.Compare, rows: Rows) -> Scale | None:
    """Return the scale on which to evaluate `node`, or None if that is float64."""
    operands = syntax.operands_of(node)
    names = [name for operand in operands if (name := syntax.column_of(operand)) is not None]
    literals = [value for operand in operands if (value := _read_literal(operand)) is not None]
    if not (names and len(rows.positions)) or len(names) + len(literals) < len(operands):
        return None
    if any(map(is_blank, literals)):
        raise TypeError("blank text is a missing value, and rows with one are dropped.")
    columns = [rows.cells(name) for name in names]
    is_ordering = not all(isinstance(op, ast.Eq | ast.NotEq) for op in node.ops)
    has_numbers = not all(isinstance(literal, str) for literal in literals)

    values = [_strip_categories(column) for column in columns]
    if not has_numbers and (scale := _learn_time_scale(values, literals, is_ordering)):
        return scale
    if is_ordering and (categories := _find_declared_order(columns)) is not None:
        return {"type": "ordinal", "categories": categories}
    if any(map(is_numeric, values)) or has_numbers:
        are_integers = all(pd.api.types.infer_dtype(column) == "integer" for column in values)
        is_large = not literals or any(
            isinstance(literal, int) and abs(literal) >= MAX_EXACT_INTEGER for literal in literals
        )
        return {"type": "integer"} if are_integers and is_large else None
    if is_ordering and not literals:
        return None  # two text columns have no order, and are read as numbers
    if is_ordering and (value := _find_date_text(values)) is not None:
        raise TypeError(
            f"the order of the day, month and year in {value!r} is ambiguous. Convert the column "
            "to dates, or write it in the form 2024-09-01."
        )
    return {"type": "text"}


def _read_literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


def _strip_categories(column: pd.Series) -> pd.Series:
    """Return a sample with the type of the values: the categories, if it is categorical."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if is_categorical and not (column.cat.ordered and column.cat.categories.dtype.kind == "O"):
        return column.cat.categories.to_series()
    return column


def _find_date_text(columns: list[pd.Series]) -> Any:
    return next((column.iloc[0] for column in columns if dates.is_date_text(column.iloc[0])), None)


def _learn_time_scale(
    columns: list[pd.Series], literals: list[str], is_ordering: bool
) -> Scale | None:
    for column in columns:
        first, kind = column.iloc[0], pd.api.types.infer_dtype(column)
        if kind.startswith("time"):
            return {"type": "duration"}
        is_date = kind.startswith(("date", "period"))
        if kind == "string" and dates.is_unambiguous_date_text(first):
            is_date = is_ordering or all(map(dates.is_unambiguous_date_text, literals))
            first = pd.Timestamp(first.strip())
        if is_date:
            timezone = getattr(first, "tzinfo", None)
            return {"type": "date", "timezone": timezone and str(timezone)}
    return None


def _find_declared_order(columns: list[pd.Series]) -> list[Any] | None:
    """Return the categories of the categorical columns, unless numeric order applies to them."""
    orders = []
    for column in columns:
        if not isinstance(column.dtype, pd.CategoricalDtype):
            continue
        categories, is_ordered = column.cat.categories, column.cat.ordered
        if is_numeric(categories.to_series()):
            if categories.is_monotonic_increasing or not is_ordered:
                continue
        elif not is_ordered and _find_date_text([categories.to_series()]) is not None:
            continue
        orders.append([as_label(category) for category in categories])
    if any(order != orders[0] for order in orders):
        raise TypeError("the columns have different categories; declare one order for both.")
    return orders[0] if orders else None


def compare_on_scale(node: ast.Compare, scale: Scale, rows: Rows) -> np.ndarray:
    """Return 1.0 in the rows where the comparison holds, and 0.0 in the others.

    Only distinct values are converted. Their ranks among all the operands are then compared.
    """
    convert = _get_converter(scale)
    operands = [_convert_operand(one, scale, convert, rows) for one in syntax.operands_of(node)]
    ordered = sorted({key for _, keys in operands for key in keys})
    ranks = {key: rank for rank, key in enumerate(ordered)}
    values = [np.array([ranks[key] for key in keys], np.intp)[codes] for codes, keys in operands]
    return syntax.apply_comparisons(node, values)


def _get_converter(scale: Scale) -> Callable[[Any], Any]:
    """Return a function from a value to its sort key, which raises ValueError if it has none."""
    match scale["type"]:
        case "ordinal":
            return partial(_find_category_rank, categories=scale["categories"])
        case "date":
            return partial(dates.convert_to_timestamp, timezone=scale["timezone"])
        case "duration":
            return dates.convert_to_timedelta
        case "integer":
            return _convert_to_number
        case _:
            return lambda value: normalize_label(str(value))


def _find_category_rank(value: Any, categories: list[Any]) -> int:
    if (rank := int(match_levels([as_label(value)], categories)[0])) < 0:
        raise ValueError(value)
    return rank


def _convert_to_number(value: Any) -> int | float:
    label = as_label(value)
    if isinstance(label, str):
        return int(label) if label.strip().lstrip("-+").isdecimal() else float(label)
    return label


def _convert_operand(
    operand: ast.expr, scale: Scale, convert: Callable[[Any], Any], rows: Rows
) -> tuple[Any, list[Any]]:
    """Return each row's index among the operand's distinct values, and their sort keys."""
    expected = (
        _EXPECTED.get(scale["type"]) or f"one of the categories {scale.get('categories', [])[:10]}"
    )
    if (name := syntax.column_of(operand)) is None:
        literal = _read_literal(operand)
        try:
            key = convert(literal)
        except ValueError:
            raise TypeError(f"{literal!r} is not {expected}.") from None
        is_naive = scale["type"] == "date" and scale["timezone"] is None
        if is_naive and pd.Timestamp(literal.strip()).tz is not None:
            raise TypeError(f"{literal!r} has a time zone, but the column has none.")
        return 0, [key]
    cells = rows.cells(name)
    if scale["type"] == "text" and is_numeric(cells):
        raise TypeError(f"column {name!r} holds numbers, not text")
    codes, distinct = pd.factorize(cells)
    keys = []
    for code, value in enumerate(distinct):
        try:
            keys.append(convert(value))
        except ValueError:
            row = Row(rows.position(int(np.argmax(codes == code))))
            raise InputError(
                Message(
                    f"Column {name!r} holds {as_label(value)!r} in row ",
                    row,
                    f", which is not {expected}. Correct the value.",
                ),
                column=name,
            ) from None
    return codes, keys
