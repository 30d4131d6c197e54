"""The columns of a table, read as numbers or as labels."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.frames import check_indexes, column_names, is_frame, preserve_integers, stack_columns
from jaxreg.labels import is_blank, normalize_label, unify_spellings
from jaxreg.messages import Message, Row
from jaxreg.status import InputError

_NUMERIC = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
# A number as people write it: 1,234 or 1 234,5 or $5 or (5.00) or 5%.
_DRESSED = r"[-+−('$€£¥\s]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?[-)%$€£¥*\s]*"
# With a bound or a unit. A few of these alone are bands or doses; otherwise they are measurements.
_QUALIFIED = rf"[<>≤≥~]?{_DRESSED}(?:(?:[°µ]|[^\W\d])[\w/°.]{{0,7}})?"
# What people and spreadsheets put in place of a number.
_STAND_IN = r"(?i)\W*|#[A-Z/0]+[!?]?|n\.?/?[ad]\.?|nan|missing|error"
_FEW_LEVELS = 10


class NotNumericError(InputError):
    """A cell that is not a number is in a column that must be numeric.

    Attributes:
        value: The text of the cell.
        others: The number of other such cells in the column.
        is_all_text: Whether the column is mostly text, not numbers with a few invalid cells.
    """

    def __init__(
        self, column: str, claim: str, row: int, value: str, remedy: str, is_all_text: bool
    ) -> None:
        self._cause = Message(
            f"Column {column!r} {claim}, but row ", Row(row), f" holds {value[:60]!r}"
        )
        super().__init__(self._cause, column=column)
        self._arguments = column, claim, row, value, remedy, is_all_text
        self.value, self.remedy, self.is_all_text, self.others = value, remedy, is_all_text, 0
        self.add_others(0)

    def add_others(self, count: int) -> None:
        self.others += count
        more = f" (and {self.others:,} more like it)" * bool(self.others)
        self.message = Message(self._cause, f"{more}. {self.remedy}")
        self.args = (self.message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, vars(self) | {"args": self.args}


def map_parts[T](function: Callable[[Any], T], parts: Iterable[Any]) -> Iterator[T]:
    """`map` over the parts of a table. An error for a stray cell counts those of all the parts."""
    first = None
    for part in parts:
        try:
            result = function(part)
        except NotNumericError as error:
            if first is None:
                first = error
            elif error.column == first.column:
                first.add_others(1 + error.others)
        except ValueError:
            if first is None:
                raise
        else:
            if first is None:
                yield result
    if first is not None:
        raise first


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() else f"`{name}`"


# formulaic takes a column named 1 for the intercept, so it gets this name in its place.
ALIAS_OF_ONE = "1\N{INVISIBLE SEPARATOR}"


def aliased(name: str) -> str:
    return ALIAS_OF_ONE if name == "1" else name


class Table:
    """A pandas or polars frame, or a mapping of columns. Only those that are used get converted.

    If it is part of a longer table, `first` is the position there of its first row. Blank text
    is read as missing, unless the table `is_legacy`: read for a model of jaxreg 0.4.1 or earlier.
    """

    def __init__(self, data: Any, first: int = 0, is_legacy: bool = False) -> None:
        if isinstance(data, Mapping):
            data = _build_frame(data, is_legacy)
        if not (is_frame(data) and hasattr(data, "shape")):
            raise ValueError(
                f"data is a {type(data).__name__}; pass a dataframe or a dict of columns, "
                "after the formula."
            )
        self._data, self.names, self.size = data, column_names(data) or (), len(data)
        self.first, self._is_legacy = first, is_legacy
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            self._places.setdefault(name, []).append(place)
        self._read: dict[str, pd.Series] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def require(self, name: str) -> None:
        if name not in self:
            folded = {known.strip().lower(): known for known in self.names}
            near = [key for key in folded if key.partition("(")[0].strip() == name.lower()]
            near = near or difflib.get_close_matches(name.lower(), folded, 1)
            known = ", ".join(map(repr, self.names[:12])) + ", …" * (len(self.names) > 12)
            hint = f"Is it {quoted(folded[near[0]])}?" if near else f"It has {known}."
            raise InputError(f"The data has no column {name!r}. {hint}", column=name)
        if len(self._places[name]) > 1:
            raise InputError(
                f"The data has several columns named {name!r}; rename them.", column=name
            )

    def __getitem__(self, name: str) -> pd.Series:
        """Its index is the positions of the rows."""
        if name not in self._read:
            self.require(name)
            data, place = self._data, self._places[name][0]
            if isinstance(data, pd.DataFrame):
                series = data.iloc[:, place]
            else:
                series = _convert_polars(data[name], self._is_legacy)
            series = series.set_axis(range(self.first, self.first + self.size)).rename(name)
            self._read[name] = series if self._is_legacy else mask_blanks(series)
        return self._read[name]

    def are_missing(self, names: Any) -> np.ndarray:
        missing = np.zeros(self.size, bool)
        for name in names:
            missing |= self[name].isna().to_numpy()
        return missing

    def numbers(self, names: Any) -> np.ndarray:
        rows = Rows(self, np.arange(self.size))
        return stack_columns([rows.numbers(name) for name in names], self.size)


def _build_frame(data: Mapping[Any, Any], is_legacy: bool) -> pd.DataFrame:
    """Pair the columns of a dict by position. pandas would align series on their indexes."""
    check_indexes(data=data)
    columns = {key: _convert_column(value, is_legacy) for key, value in data.items()}
    lengths = {len(column): key for key, column in columns.items()}
    if len(lengths) > 1:
        (length, key), (other_length, other_key), *_ = lengths.items()
        raise InputError(
            f"Column {key!r} has {length:,} rows, but column {other_key!r} has {other_length:,}. "
            "Give all columns the same length and index.",
            column=str(other_key),
        )
    return pd.DataFrame(columns, copy=False)


def _convert_column(value: Any, is_legacy: bool) -> Any:
    if isinstance(value, pd.Series):
        return value.reset_index(drop=True)
    if type(value).__module__.startswith("polars"):
        return _convert_polars(value, is_legacy)
    return preserve_integers(value) if isinstance(value, list) or np.ndim(value) else [value]


def _convert_polars(series: Any, is_legacy: bool) -> pd.Series:
    """Convert without pyarrow, which polars' own conversion needs."""
    values, kind = preserve_integers(series), type(series.dtype).__name__
    if values is not series:
        return pd.Series(values, dtype=object)
    values = series.to_numpy()
    if kind == "Enum":
        values = pd.Categorical(values, series.dtype.categories.to_list())
    column = pd.Series(values, dtype="category" if kind == "Categorical" else None, copy=False)
    if (timezone := getattr(series.dtype, "time_zone", None)) and not is_legacy:
        return column.dt.tz_localize("UTC").dt.tz_convert(timezone)
    return column


def mask_blanks(column: pd.Series) -> pd.Series:
    """Return `column` with empty and whitespace-only text set to missing."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        blanks = list(filter(is_blank, column.cat.categories))
        return column.cat.remove_categories(blanks) if blanks else column
    if column.dtype.kind not in "OU":
        return column
    try:
        blanks = list(filter(is_blank, column.unique().tolist()))
    except TypeError, NotImplementedError:  # lists or records, which `refuse_other_types` reports
        return column
    return column.mask(column.isin(blanks)) if blanks else column


def is_numeric(column: pd.Series) -> bool:
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in _NUMERIC
    return column.dtype.kind in "biuf"


@dataclass(frozen=True)
class Rows:
    """Some rows of a table. Errors name them by their positions in it."""

    table: Table
    positions: np.ndarray

    def position(self, place: int) -> int:
        """In the whole table."""
        return self.table.first + int(self.positions[place])

    def get_complement(self) -> Rows:
        """Return the other rows of the table."""
        return Rows(self.table, np.delete(np.arange(self.table.size), self.positions))

    def cells(self, name: str) -> pd.Series:
        column = self.table[name]
        return column if len(self.positions) == len(column) else column.iloc[self.positions]

    def numbers(self, name: str) -> np.ndarray:
        """In float64, since powers and products of integers overflow silently."""
        cells = self.cells(name)
        if not is_numeric(cells):
            refuse_other_types(cells)
            refuse_text(cells, "must hold numbers", "Correct the value.")
            cells = cells.astype(object).mask(_is_word(cells, "true"), 1)
            cells = cells.mask(_is_word(cells, "false"), 0)
        return cells.to_numpy(np.float64, na_value=np.nan)


def is_mostly_numbers(counts: pd.Series) -> bool:
    """By cells or by distinct values, since one word may fill most of the rows."""

    def match(pattern: str) -> np.ndarray:
        return np.array([bool(re.fullmatch(pattern, str(v)[:60])) for v in counts.index], bool)

    counts = counts[~match(_STAND_IN)]
    is_number = match(f"(?i:true|false)|{_DRESSED}")
    if len(counts) > _FEW_LEVELS or is_number.any():
        is_qualified = match(_QUALIFIED) & ~is_number
        units = {re.sub(r"^[^A-Za-z]*", "", str(value)) for value in counts.index[is_qualified]}
        if len(units) <= max(_FEW_LEVELS, is_number.sum()):  # otherwise codes, such as 7590-VHVEG
            is_number = is_number | is_qualified
    by_cells = 2 * counts[is_number].sum() >= counts.sum()
    return bool(is_number.any() and (by_cells or is_number.mean() > 0.5))


def refuse_other_types(column: pd.Series) -> None:
    kind = pd.api.types.infer_dtype(column)
    if kind in ("mixed", "unknown-array") and not column.map(pd.api.types.is_hashable).all():
        raise InputError(
            f"Column {column.name!r} holds lists or records; leave it out.", column=str(column.name)
        )
    if kind.startswith(("date", "time", "period", "complex")):
        raise InputError(
            f"Column {column.name!r} has type {kind}. Convert it to real numbers, such as days "
            f"since a start, or write C({quoted(str(column.name))}) for categories.",
            column=str(column.name),
        )


def _is_word(cells: pd.Series, *words: str) -> pd.Series:
    return cells.astype(str).str.lower().isin(words)


def refuse_text(column: pd.Series, claim: str, remedy: str, has_numbers: bool = False) -> None:
    """`has_numbers` tells of the whole column, if this is a part of it."""
    cells = column.dropna()
    is_text = pd.to_numeric(cells.astype(str), errors="coerce").isna()
    if is_text.all() and not has_numbers:  # then TRUE and FALSE are the numbers, if they occur
        is_text = ~_is_word(cells, "true", "false")
    if is_text.any():
        row = is_text.idxmax()
        is_all_text = not is_mostly_numbers(cells.value_counts())
        error = NotNumericError(
            str(cells.name), claim, int(row), str(cells[row]), remedy, is_all_text
        )
        error.add_others(int(is_text.sum()) - 1)
        raise error


def as_label(value: Any) -> str | int | float | bool:
    """What JSON can hold. Whole numbers are integers, whether or not a gap made them floats."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float) else str(value)


def factorise(values: Any) -> tuple[np.ndarray, list[Any]]:
    """Each value's place among the labels that occur, which are sorted or in their own order.

    Canonically equivalent Unicode text is one label.
    """
    series = pd.Series(values)
    is_ordered = isinstance(series.dtype, pd.CategoricalDtype)
    codes, found = pd.factorize(series, sort=is_ordered)
    labels = [as_label(value) for value in found]
    replacements = unify_spellings(labels)
    labels = [replacements.get(label, label) for label in labels]
    ranked = list(dict.fromkeys(labels))
    if not is_ordered:
        ranked.sort(key=lambda label: (isinstance(label, str), normalize_label(label)))
    places = {label: place for place, label in enumerate(ranked)}
    return np.array([places[label] for label in labels], np.intp)[codes], ranked
