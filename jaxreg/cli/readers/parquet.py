"""Parquet as typed batches. Only required columns, and text that may say "Total", are decoded."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas.core.arrays.arrow.extension_types  # noqa: F401  # or periods are read as integers
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jaxreg.cli.readers.columns import mask_numbers
from jaxreg.cli.readers.header import match_names
from jaxreg.cli.readers.options import ROW_COLUMN, ReadOptions, Requirements
from jaxreg.cli.readers.strings import is_text_type

_BATCH_CELLS = 2**20
_BUFFER_BYTES = 2**16  # per column; without a buffer a whole row group is read at once


class ParquetReader:
    """`categoricals` maps each categorical that Arrow reads as plain values to its order flag."""

    def __init__(self, path: Path, options: ReadOptions, requirements: Requirements) -> None:
        if any((options.skip_rows, options.skip_footer, options.decimal, options.thousands)):
            raise ValueError("Parquet has its own header and types; pass only --na and --totals.")
        self._options = options
        with self._translate_errors():
            self._file = pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        schema, metadata = self._file.schema_arrow, self._file.metadata.metadata or {}
        pandas_metadata = schema.pandas_metadata or {}
        # A pandas index is a column only if the model names it. A range has no stored values.
        indexes, names = pandas_metadata.get("index_columns", []), requirements.names
        fields = [name for name in schema.names if name not in indexes or name in names]
        self._ranges = {
            index["name"]: index
            for index in indexes
            if isinstance(index, dict) and index["name"] in set(names).difference(fields)
        }
        fields = [*self._ranges, *fields]
        header = match_names(fields, names)
        selected = requirements.find_used_columns(header).union(names)
        is_scanned = not options.keeps_totals(requirements.is_prediction)
        texts = {field.name for field in schema if is_scanned and is_text_type(field.type)}
        self._fields = {
            n: f for n, f in zip(header, fields, strict=True) if n in selected or f in texts
        }
        self.names = list(self._fields)
        is_ordered = {
            column["name"]: column["metadata"]["ordered"]
            for column in pandas_metadata.get("columns", [])
            if column["pandas_type"] == "categorical"
        }
        if serialized := metadata.get(b"ARROW:schema"):
            written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized)))
            is_ordered |= {
                f.name: f.type.ordered for f in written if pa.types.is_dictionary(f.type)
            }
        self.categoricals = {
            n: is_ordered[f] for n, f in self._fields.items() if f in is_ordered and n in selected
        }

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"{self._options.path} is damaged, or is not Parquet.") from error

    def read_batches(self, report_progress: Callable[..., None]) -> Iterator[pa.RecordBatch]:
        stored, start = [name for name in self._fields.values() if name not in self._ranges], 0
        with self._translate_errors():
            for batch in self._file.iter_batches(_BATCH_CELLS // (len(stored) + 1), columns=stored):
                rows = np.arange(start, start + len(batch))
                columns = {
                    name: self._mask_markers(batch[field])
                    if (index := self._ranges.get(field)) is None
                    else index["start"] + index["step"] * rows
                    for name, field in self._fields.items()
                }
                yield pa.record_batch(columns | {ROW_COLUMN: rows + 1})
                start += len(batch)
                report_progress(completed=start, total=self._file.metadata.num_rows)

    def _mask_markers(self, values: pa.Array) -> pa.Array:
        if values.type in (pa.large_string(), pa.string_view()):
            values = values.cast(pa.string())
        if not self._options.na:
            return values
        if values.type == pa.string() or pa.types.is_dictionary(values.type):
            is_marker = pc.is_in(values.cast(pa.string()), pa.array(self._options.na, pa.string()))
            return values.take(pa.array(np.arange(len(values)), mask=np.array(is_marker)))
        is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        is_number |= pa.types.is_decimal(values.type)
        return mask_numbers(values, self._options.na) if is_number else values
