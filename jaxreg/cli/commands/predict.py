"""`jaxreg predict`, one chunk of rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import typer

from jaxreg.cli import options, output
from jaxreg.cli.readers.chunk_store import BatchList, ChunkStore
from jaxreg.cli.readers.options import ReadOptions, Requirements
from jaxreg.cli.readers.table import read_table
from jaxreg.cli.terminal import render_messages, show_progress
from jaxreg.formula.columns import Table, map_parts
from jaxreg.results import Fit
lazy from jaxreg.formula.chunked import in_parts
lazy from jaxreg.storage import load

_CELLS_PER_PREDICTION = 16  # the memory of one prediction and its interval as text, in float64s


@options.add_read_options
def run_predict(
    read_options: ReadOptions,
    model: Annotated[Path, typer.Argument(help="A file from --save, or from jaxreg.save.")],
    data: options.Data,
    output_path: Annotated[Path | None, typer.Option("--output", "-o", help="Write here.")] = None,
    interval: Annotated[float | None, typer.Option(help="Add intervals, such as 0.95.")] = None,
    as_json: options.Json = False,
    allow_bias: options.AllowBias = False,
) -> None:
    """Predict each row of a file, as CSV. A row with a missing value gets an empty prediction."""
    if output_path and output_path.suffix.lower() in (".xlsx", ".parquet"):
        raise ValueError(f"--output is {output_path}, but the result is CSV or JSON; rename it.")
    output.validate_outputs([model, data], output_path)
    saved = load(model)
    if saved.status.ndim > (not isinstance(saved, Fit)):
        raise ValueError(f"{model} holds a batch of fits from jax.vmap; save one of them.")
    table = read_table(read_options, _get_requirements(saved, interval is not None))
    pieces = _format_predictions(saved, table, interval, allow_bias, as_json)
    if output_path:
        output.write_text(output_path, pieces)
    else:
        for piece in pieces:
            typer.echo(piece, nl=False)


def _get_requirements(saved: Any, has_interval: bool) -> Requirements:
    formula = saved._predictor.formula
    if formula is None:
        return Requirements(saved.terms[saved._predictor.has_intercept :], is_prediction=True)
    extras = dict(formula.extras)
    factors = [*formula.factors, *filter(None, [extras.get("offset")])]
    has_weights = has_interval and "weights" in extras
    categorical = [f for f in formula.factors if f.levels and f.expression.column]
    return Requirements(
        [name for factor in factors for name in factor.expression.columns],
        optional=extras["weights"].expression.columns if has_weights else (),
        compared=[name for factor in factors for name in factor.expression.text_columns],
        levels={f.expression.column: f.levels for f in categorical if str in map(type, f.levels)},
        is_prediction=True,
    )


def _format_predictions(
    saved: Any, table: ChunkStore, level: float | None, allow_bias: bool, as_json: bool
) -> Iterator[str]:
    """Predict every row before returning any text, so that an error leaves no output."""
    names, chunks = _get_requirements(saved, False).names, BatchList()
    if table.is_streamed:
        chunks.move_to_disk()

    failed_rows: list[int] = []  # the row numbers of the first chunk that has an error

    def predict_chunk(frame: pd.DataFrame) -> dict[str, Any]:
        try:
            data = frame if saved.formula else Table(frame).numbers(names)
            return {"row": frame.index.to_numpy()} | _predict(saved, data, level, allow_bias)
        except ValueError:  # map_parts raises the first error after the last chunk
            if not failed_rows:
                failed_rows.extend(frame.index)
            raise

    width = len(saved.terms) + _CELLS_PER_PREDICTION * saved.params.size // len(saved.terms)
    with (
        show_progress("Predicting") as report_progress,
        render_messages(lambda index: failed_rows[index] if failed_rows else index),
    ):
        for columns in map_parts(predict_chunk, in_parts(table, width)):
            if as_json:
                texts = {name: output.to_json(values)[1:-1] for name, values in columns.items()}
                pieces = list(texts.items())
            else:
                pieces = [("csv", _format_csv(columns, has_header=not len(chunks)))]
            for name, text in pieces:
                chunks.append(pa.record_batch({name: [text]}))
            report_progress(total=table.row_count, advance=len(columns["row"]))
    if as_json:
        return _join_json_columns(list(columns), chunks)
    return (chunks[index][0][0].as_py() for index in range(len(chunks)))


def _join_json_columns(names: list[str], chunks: BatchList) -> Iterator[str]:
    """Yield one JSON object, which may exceed memory, from each chunk's columns in turn."""
    for column, name in enumerate(names):
        yield f"{', ' if column else '{'}{output.to_json(name)}: ["
        for index in range(column, len(chunks), len(names)):
            yield ", " * (index > column) + chunks[index][0][0].as_py()
        yield "]"
    yield "}\n"


def _predict(model: Any, data: Any, level: float | None, allow_bias: bool) -> dict[str, Any]:
    """Return the output columns. A path has those of each λ."""
    if not isinstance(model, Fit):
        return {
            f"{name}[lam={fit.lam:.12g}]": column
            for fit in model
            for name, column in _predict(fit, data, level, allow_bias).items()
        }
    columns = {"prediction": model.predict(data)}
    if level is not None:
        bounds = model.predict_interval(data, level, allow_bias=allow_bias)
        columns["lower"], columns["upper"] = np.moveaxis(bounds, -1, 0)
    for labels in model._column_labels.values():
        columns = {
            f"{name}[{label}]": values[:, index]
            for name, values in columns.items()
            for index, label in enumerate(labels)
        }
    if model.classes is not None:
        predicted = model.predict_class(data)
        is_known, labels = ~pd.isna(predicted), np.full(len(predicted), None)
        labels[is_known] = predicted[is_known].astype(model.classes.dtype).tolist()
        columns["class"] = labels
    return columns


def _escape_formula(cell: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _format_csv(columns: dict[str, Any], has_header: bool) -> str:
    escaped = {
        name: pd.Series(list(map(_escape_formula, values)), dtype=object)
        for name, values in columns.items()
        if values.dtype == object
    }
    return pd.DataFrame(columns | escaped).to_csv(
        index=False, header=has_header, lineterminator="\n"
    )
