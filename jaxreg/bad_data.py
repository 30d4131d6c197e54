"""Find and name the value that no fit accepts."""

from typing import Any

import numpy as np

from jaxreg.design import absolute_sums
from jaxreg.inputs import Request
from jaxreg.linalg import dot
from jaxreg.messages import Message, Parameter, Row
from jaxreg.precision import get_column, locate
from jaxreg.response import MAGNITUDES
from jaxreg.sharding import beside_rows, mesh_of, on_host, row_of
from jaxreg.status import FitError, Status
from jaxreg.tracing import Array, detach, namespace
from jaxreg.views import Stored


def refuse_bad_values(
    arrays: dict[str, Any], weights: Any, names: tuple[str, ...] | None = None, first: int = 0
) -> None:
    """Raise for the first value that no fit accepts. Rows of weight zero are not looked at.

    `first` is the number of the first row.
    """
    weights = np.asarray(weights)
    for name, value in {"weights": weights, **arrays}.items():
        if value is None:
            continue
        array = np.asarray(value)
        by_row = name in ("X", "y", "offset", "weights")
        is_bad = ~np.isfinite(array)
        if name in ("weights", "lam", "lams", "penalty_factor"):
            is_bad |= array < 0
        if by_row and name != "weights":
            is_bad[weights == 0] = False
        if not is_bad.any():
            continue
        index = tuple(np.argwhere(is_bad)[0].tolist())
        bad = array[index]
        if name in ("y", "offset") and array.shape[1:] == (1,):
            index = index[:1]
        where = (
            locate((first + index[0], *index[1:]), names if name == "X" else None)
            if by_row
            else f" at {list(index)}" * bool(index)
        )
        status = Status.INVALID_LAM if name.startswith("lam") else Status.INVALID_DATA
        column = get_column(index, names if name == "X" else None) if by_row else None
        if np.isfinite(bad):
            message = Message(
                Parameter(name), f" is negative ({bad:g})", where, "; pass values from 0 up."
            )
            raise FitError(message, status, column=column)
        remedy = (
            "Drop the row, fill the value in, or give the row weight 0."
            if by_row
            else "Pass finite values."
        )
        defect = " is NaN" if np.isnan(bad) else " is infinite"
        raise FitError(
            Message(Parameter(name), defect, where, f". {remedy}"), status, column=column
        )
    if not weights.any():
        raise FitError(
            "All weights are zero, which leaves no rows. Give some a positive weight.",
            parameter="weights",
        )


def refuse_data(request: Request, lam_name: str = "lam", lams: Array = None) -> None:
    """Raise if a value in the request is one that no fit accepts."""
    problem = detach(request.problem)
    X, (y, offset, weights) = problem.X, map(on_host, (problem.y, problem.offset, problem.weights))
    counted, rows = weights > 0, {"y": y, "offset": offset}
    others = {"tikhonov": problem.penalty.tikhonov, "init": problem.init}
    factors = {"penalty_factor": problem.penalty.factor, lam_name: lams}
    refuse_bad_values({}, weights)
    if (is_bad := counted & _has_bad_entry(X)).any():
        row = int(is_bad.argmax())
        refuse_bad_values({"X": on_host(row_of(X, row))[None]}, [1], request.names, row)
    refuse_bad_values(rows | others | factors, weights)

    if (is_outside := counted & ~problem.family.admits(y[:, 0])).any():
        row = int(np.argmax(is_outside))
        raise FitError(
            Message(
                Parameter("y"), f" is {y[row, 0]:g} in row ", Row(row), ". ", problem.family.domain
            )
        )
    smallest, largest = MAGNITUDES[problem.dtype]
    remedy = "Change its units" + (", or turn x64 on." if problem.dtype == np.float32 else ".")
    for name, value in ({"X": X} | rows | others).items():
        if value is None:
            continue
        sizes = column_sizes(value, counted if name not in others else np.ones(len(value), bool))
        is_extreme = (sizes > largest) | ((sizes > 0) & (sizes < 100 * smallest) & (name == "X"))
        if is_extreme.any():
            column, names = int(np.argmax(is_extreme)), request.names if name == "X" else None
            shown = name_columns([column], names)
            raise FitError(
                f"Column {shown} of {name} has size {sizes[column]:.1e}; "
                f"{problem.dtype} supports {smallest:g} to {largest:g}. {remedy}",
                parameter=name,
                column=names[column] if names else column,
            )


def _has_bad_entry(X: Array) -> np.ndarray:
    """(n,) X stays where it is, which may be on many devices, or in a file."""
    if isinstance(X, Stored):
        return np.isnan(dot(X, np.zeros(X.shape[1], X.dtype)))
    return ~on_host(namespace(X).isfinite(X).all(1))


def column_ranges(X: Array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the largest entry of each column, in these rows."""
    where = beside_rows(X, rows[:, None]) if mesh_of(X) else rows[:, None]
    low, high = X.min(0, where=where, initial=np.inf), X.max(0, where=where, initial=-np.inf)
    return on_host(low), on_host(high)


def column_sizes(X: Array, rows: np.ndarray) -> np.ndarray:
    if isinstance(X, Stored):
        return np.asarray(absolute_sums(X, rows))
    return np.abs(column_ranges(X, rows)).max(0)


def name_columns(columns: Any, names: tuple[str, ...] | None) -> str:
    shown = ", ".join(repr(names[column]) if names else str(column) for column in columns[:20])
    return shown + (f" and {len(columns) - 20} more" if len(columns) > 20 else "")
