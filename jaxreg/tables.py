"""The layout of results as dataframes: one row for each term, λ or row of the data."""

from typing import Any

import numpy as np

from jaxreg.frames import Library, make_frame
from jaxreg.tracing import is_traced


def refuse_batch(result: Any, is_batch: Any) -> None:
    if is_traced(result) or is_batch:
        raise ValueError("to_frame() takes one concrete result; call it outside jit and vmap.")


def named_columns(terms: tuple[str, ...], columns: Any) -> dict[str, Any]:
    if len(set(terms)) < len(terms):
        raise ValueError("Several terms share a name; rename the columns of X.")
    return dict(zip(terms, columns, strict=True))


def grid_frame(axes: dict[str, Any], columns: dict[str, Any], library: Library) -> Any:
    """`axes` holds the labels along each axis of the `columns`, or None for one that they lack."""
    axes = {name: labels for name, labels in axes.items() if labels is not None}
    places = np.indices([len(labels) for labels in axes.values()]).reshape(len(axes), -1)
    keys = {name: np.asarray(axes[name])[place] for name, place in zip(axes, places, strict=True)}
    return make_frame(keys, columns, library)
