"""Read the required columns of a file, with the row numbers that a spreadsheet shows."""

import codecs
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxreg.cli.readers.chunk_store import ChunkStore
from jaxreg.cli.readers.columns import ColumnParser
from jaxreg.cli.readers.csv import CsvReader
from jaxreg.cli.readers.options import ROW_COLUMN, ReadOptions, Requirements
from jaxreg.cli.readers.rows import RowValidator, drop_empty_rows, drop_footer
from jaxreg.cli.terminal import print_note, show_progress
lazy from jaxreg.cli.readers.parquet import ParquetReader
lazy from jaxreg.cli.readers.workbook import WorkbookReader


def read_table(options: ReadOptions, requirements: Requirements) -> ChunkStore:
    """The file is parsed once, unless total rows are dropped or a column turns out to be text."""
    suffix = options.path.suffix.lower()
    if suffix in (".xls", ".ods", ".json", ".gz", ".zip", ".feather"):
        raise ValueError(
            f"{options.path} is not CSV, TSV, Parquet or xlsx; save it as one of them."
        )
    is_parquet, is_workbook = suffix in (".parquet", ".pq"), suffix in (".xlsx", ".xlsm")
    reader_type = ParquetReader if is_parquet else WorkbookReader if is_workbook else CsvReader
    with (
        _open_seekable(
            options.path, options.encoding if reader_type is CsvReader else "utf-8"
        ) as path,
        show_progress(f"Reading {options.path.name}") as report,
    ):
        reader: Any = reader_type(path, options, requirements)
        read_rows = partial(reader.read_batches, report)
        if not is_parquet:
            read_rows = partial(_read_data_rows, read_rows, options, requirements)
        used = requirements.find_used_columns(reader.names)
        indices = {n: i for i, n in enumerate(reader.names) if n in used or n in requirements.names}
        if (
            requirements.has_dot
            and "" in reader.names
            and _has_unnamed_values(next(read_rows(), None))
        ):
            print_note("A column with no name in the header is left out.")
        sep = getattr(reader, "sep", None)
        parsers = {name: ColumnParser(name, options, requirements, sep) for name in indices}
        totals: list[int] = []
        if options.totals == "drop":
            validator = RowValidator(options, requirements.is_prediction)
            deque(validator.scan(read_rows()), maxlen=0)
            totals = list(validator.find_totals())

        def convert_batches() -> Iterator[pa.RecordBatch]:
            validator = RowValidator(options, requirements.is_prediction)
            for batch in validator.scan(read_rows()):
                batch = batch.filter(~np.isin(batch[ROW_COLUMN], totals)) if totals else batch
                rows, columns = batch[ROW_COLUMN], {n: batch.column(i) for n, i in indices.items()}
                for name, cells in columns.items():
                    if not is_parquet:
                        columns[name] = parsers[name].parse(cells, rows)
                    elif cells.type == pa.string():
                        parsers[name].scan_text(cells, rows)
                if len(batch) and not any(parser.requires_reread for parser in parsers.values()):
                    validator.add_numbers({name: columns[name] for name in used})
                    yield pa.record_batch(columns | {ROW_COLUMN: rows})
            validator.validate(getattr(reader, "errors", {}))

        categoricals = reader.categoricals if is_parquet else {}
        table = ChunkStore(convert_batches(), options.stream, categoricals)
        if any([parser.restart() for parser in parsers.values()]):  # noqa: C419
            del table  # or both would occupy the disk
            table = ChunkStore(convert_batches(), options.stream, categoricals)
    for name in sorted(used, key=indices.__getitem__):
        parsers[name].validate()
    return table


def _read_data_rows(
    read_batches: Callable[[], Any], options: ReadOptions, requirements: Requirements
) -> Iterator[pa.RecordBatch]:
    batches = drop_empty_rows(read_batches(), keeps_inner=requirements.is_prediction)
    return drop_footer(batches, options.skip_footer or 0)


def _has_unnamed_values(batch: pa.RecordBatch | None) -> bool:
    indices = batch.schema.get_all_field_indices("") if batch else []
    return any(any(batch.column(index).to_pylist()) for index in indices)  # type: ignore[union-attr]


@contextmanager
def _open_seekable(path: Path, encoding: str) -> Iterator[Path]:
    """Yield `path`, or a temporary UTF-8 copy of a pipe, of `-` or of text in another encoding.

    Arrow can decode, but on a background thread that blocks the interpreter's exit after an error.
    """
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is unknown; try cp1252.") from error
    try:
        if is_utf8 and path.is_file():
            yield path
            return
        with tempfile.TemporaryDirectory() as directory:
            source = nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb")
            with source as file, Path(directory, "data").open("wb") as copy:
                blocks = iter(partial(file.read, 2**20), b"")
                if not is_utf8:
                    blocks = map(str.encode, codecs.iterdecode(blocks, encoding))
                copy.writelines(blocks)
            yield Path(copy.name)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Pass its --encoding, such as cp1252 or utf-16."
        ) from error
