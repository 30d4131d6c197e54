"""What dataframes add to arrays: names, and an index. pandas and polars both stay optional."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Protocol

import numpy as np

from jaxreg.messages import Message, Parameter, Row
from jaxreg.status import InputError
from jaxreg.threads import share_rows

Library = Literal["pandas", "polars"]

MAX_EXACT_INTEGER = 2**53  # float64 cannot represent every integer above it
_LONG = 20_000  # from so many rows, a copy column by column on all cores beats the library's own


class Formula(Protocol):
    """What a result needs of the formula that it was fitted with."""

    @property
    def text(self) -> str: ...

    @property
    def responses(self) -> tuple[str, ...]: ...

    @property
    def dropped(self) -> int: ...

    @property
    def is_legacy(self) -> bool:
        """Whether jaxreg 0.4.1 or earlier fitted it, so that it must predict as it did then."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of a table that the right side reads."""

    def check(self) -> None:
        """Raise if an expression is not in the language."""

    def design(self, data: Any) -> np.ndarray:
        """X for new rows; NaN where a value is missing."""

    def extra(self, option: str, data: Any, given: Any) -> Any:
        """The "weights", "offset" or "clusters" of the rows, unless they are `given`."""

    def arguments(self, data: Any, extras: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """X, y and the `extras`, as they were fitted."""


@dataclass(frozen=True, eq=False)
class NamedMatrix:
    """An X that has been converted already. Rows that `is_dropped` count as of weight zero."""

    values: np.ndarray
    names: tuple[str, ...] | None
    formula: Formula | None = None
    is_dropped: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class RowLabels:
    """A frame's index, in a form that a pytree can carry. Texts use it if it `is_shown`."""

    index: Any
    is_shown: bool = False


def _library(value: Any) -> str | None:
    return _library_of(value.__class__)


@lru_cache(maxsize=64)
def _library_of(own: type) -> str | None:
    for kind in own.__mro__:
        if (name := kind.__module__.partition(".")[0]) in ("pandas", "polars"):
            return name
    return None


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")


def is_table(value: Any) -> bool:
    return is_frame(value) or isinstance(value, Mapping)


def column_names(table: Any) -> tuple[str, ...] | None:
    """Those of a frame, or the name of a series."""
    if isinstance(table, NamedMatrix):
        return table.names
    if is_frame(table):
        return tuple(map(str, table.columns))
    name = getattr(table, "name", None) if _library(table) else None
    return (name,) if name and isinstance(name, str) else None


def index_of(value: Any) -> Any:
    return getattr(value, "index", None) if _library(value) == "pandas" else None


def find_indexes(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return (name, pandas index) of each argument, and of each series in a dict argument."""
    named: list[tuple[str, Any]] = []
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            named.extend((f"{name}[{key!r}]", column) for key, column in value.items())
        else:
            named.append((name, value))
    return [(name, index) for name, value in named if (index := index_of(value)) is not None]


def check_indexes(**arguments: Any) -> None:
    """Rows are paired by position, so pandas indexes that say otherwise are an error."""
    indexed = find_indexes(arguments)
    for name, index in indexed[1:]:
        first, expected = indexed[0]
        if len(index) == len(expected) and not index.equals(expected):
            row = next(
                (i for i, a in enumerate(zip(expected, index, strict=True)) if a[0] != a[1]), 0
            )
            raise InputError(
                Message(
                    f"The indexes of {first} and {name} conflict: row ",
                    Row(row),
                    f" is {expected[row]} in {first}, and {index[row]} in {name}. Align them with "
                    f"{name}.loc[{first}.index], or pair the rows by position with "
                    f"{name}.to_numpy().",
                ),
                parameter=name.partition("[")[0],
            )


def in_column_order(name: str, value: Any, names: tuple[str, ...] | None) -> Any:
    """One value for each column of X. A mapping, or a series with labels, is matched by name."""
    is_series = index_of(value) is not None and not is_frame(value)
    is_labelled = is_series and list(value.index) != list(range(len(value)))
    if names is None or not (is_labelled or isinstance(value, Mapping)):
        return value
    by_name = {str(key): entry for key, entry in value.items()}
    if missing := [column for column in names if column not in by_name]:
        raise InputError(
            Message(
                Parameter(name), f" has no entry for the column {missing[0]!r}; give each one."
            ),
            column=missing[0],
        )
    return [by_name[column] for column in names]


def as_table(value: Any, columns: tuple[str, ...]) -> Any:
    """A series as a mapping: a row if its index has these columns, or else a column by its name."""
    if is_frame(value) or not _library(value):
        return value
    if (labels := index_of(value)) is not None and all(name in labels for name in columns):
        return value.to_dict()
    return {name[0]: value} if (name := column_names(value)) else value


def select_columns(frame: Any, names: tuple[str, ...], parameter: str = "X") -> Any:
    """Of a frame, or of a mapping to columns or to the values of one row."""
    is_mapping = isinstance(frame, Mapping)
    given = column_names(frame) or ()
    if given == names:
        return frame
    labels = {str(label): label for label in (frame if is_mapping else frame.columns)}
    if missing := [name for name in names if name not in labels]:
        raise InputError(
            f"{parameter} lacks the column {missing[0]!r}, which the model was fitted with.",
            parameter=parameter,
            column=missing[0],
        )
    if is_mapping:
        selected = {name: frame[labels[name]] for name in names}
        check_indexes(**{parameter: selected})
        columns = [to_array(f"Column {k!r} of {parameter}", v) for k, v in selected.items()]
        return NamedMatrix(np.column_stack(columns), names)
    if len(set(names)) < len(names) or len(frame[[labels[n] for n in names]].columns) > len(names):
        raise InputError(
            f"Several columns of {parameter} share a name, so they cannot be matched; rename them.",
            parameter=parameter,
        )
    return frame[[labels[name] for name in names]]


def to_array(name: str, value: Any) -> Any:
    """A frame or series as NumPy's, with NaN for missing numbers. Anything else is returned."""
    if isinstance(value, NamedMatrix):
        return value.values
    if not (library := _library(value)):
        return value
    if library == "polars" and not hasattr(value, "shape"):
        raise ValueError(f"{name} is a lazy frame; pass {name}.collect().")
    if not is_frame(value):
        return _column(name, value)
    if all(map(_is_plain, set(value.dtypes))) and (len(value) < _LONG or _is_one_block(value)):
        return value.to_numpy(np.float64) if library == "pandas" else value.cast(float).to_numpy()
    series = value.get_columns() if library == "polars" else [one for _, one in value.items()]
    columns = [_column(f"Column {one.name!r} of {name}", one) for one in series]
    if any(column.dtype.kind not in "biuf" for column in columns):
        return np.column_stack([column.astype(object) for column in columns])
    return stack_columns(columns, len(value))


def _is_plain(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biuf"
    return _library(dtype) == "polars" and (dtype.is_float() or dtype.is_integer())


def _is_one_block(frame: Any) -> bool:
    """Whether pandas holds the numbers as one matrix, which it can give without a copy."""
    if index_of(frame) is None or not frame.shape[1]:
        return False
    return np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:1, 0].to_numpy())


def _is_categorical(dtype: Any) -> bool:
    return type(dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum")


def get_categories(values: Any) -> list[Any] | None:
    """Return the declared categories of a pandas categorical or a polars enum, in their order."""
    if not _library(values):
        return None
    dtypes: Any = list(values.dtypes) if is_frame(values) else [getattr(values, "dtype", None)]
    if len(dtypes) != 1 or type(dtypes[0]).__name__ not in ("CategoricalDtype", "Enum"):
        return None
    return list(dtypes[0].categories)


def preserve_integers(values: Any) -> Any:
    """Return a column of integers with missing values as Python objects, and others unchanged.

    NumPy would convert such a column to float64, which merges integers above 2⁵³.
    """
    library = _library(values)
    if library and is_frame(values) and values.shape[1] == 1:
        values = values.iloc[:, 0] if library == "pandas" else values.to_series()
    if isinstance(values, list | tuple):
        has_large = any(
            isinstance(value, int | np.integer) and abs(int(value)) > MAX_EXACT_INTEGER
            for value in values
        )
        return np.array(values, object) if has_large else values
    if np.ma.is_masked(values) and values.dtype.kind in "iu":
        return np.where(values.mask, np.array(None), values.data.astype(object))
    if library == "polars" and not is_frame(values):
        is_lossy = values.dtype.is_integer() and (values.has_nulls() or "128" in str(values.dtype))
        return np.array(values.to_list(), object) if is_lossy else values
    if library == "pandas" and not is_frame(values):
        dtype = values.dtype.categories.dtype if _is_categorical(values.dtype) else values.dtype
        if dtype.kind in "iu" and values.isna().any():
            return np.array(list(values), object)
    if type(values).__module__.startswith("pyarrow") and getattr(values, "null_count", False):
        return np.array(values.to_pylist(), object)
    return values


def _column(name: str, series: Any) -> np.ndarray:
    dtype = series.dtype
    if _is_categorical(dtype):
        raise ValueError(
            f"{name} is categorical. Use jaxreg.formula, or encode it as columns of 0 and 1."
        )
    if getattr(dtype, "kind", "O") in "biuf" and not isinstance(dtype, np.dtype):
        return series.to_numpy(np.float64, na_value=np.nan)
    array = np.asarray(series)
    if array.dtype.kind in "cmM" or getattr(dtype, "kind", "O") in "mM":
        raise ValueError(f"{name} has type {dtype}; convert it to real numbers.")
    return array


def stack_columns(columns: list[np.ndarray], n: int, rows: Any = None) -> np.ndarray:
    """(n, columns) in float64. If only some `rows` are given, the others are NaN."""
    matrix = np.empty((n, len(columns)), order="F")

    def fill(part: range) -> None:
        for j in part:
            if rows is not None:
                matrix[:, j] = np.nan
            matrix[:, j][slice(None) if rows is None else rows] = columns[j]

    share_rows(fill, len(columns), n, 1)
    return matrix


def make_frame(keys: dict[str, Any], columns: dict[str, Any], library: Library) -> Any:
    """The `keys` become the index in pandas, and the first columns in polars."""
    if library not in ("pandas", "polars"):
        raise ValueError(f'library is {library!r}; choose "pandas" or "polars".')
    module: Any = importlib.import_module(library)
    columns = {name: np.ravel(values) for name, values in columns.items()}
    if library == "polars":  # it refuses a column that has the name of a key
        parts = (*keys.items(), *columns.items())
        return module.DataFrame([module.Series(name, values) for name, values in parts])
    index = module.DataFrame(keys).set_index(list(keys)).index if keys else None
    return module.DataFrame(columns, index)
