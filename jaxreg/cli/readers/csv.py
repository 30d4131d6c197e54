"""Delimited UTF-8 text as batches of strings. `csv` finds the header, and `pyarrow.csv` parses."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxreg.cli.readers.header import MAX_HEADER_ROWS, find_header, match_names
from jaxreg.cli.readers.options import ROW_COLUMN, ReadOptions, Requirements
from jaxreg.cli.readers.strings import build_batch, find_filled_rows, get_bytes, match_cells

_BLOCK_BYTES = 2**22  # also the maximum length of a row
_SHORT_ROW = (
    "has fewer cells than the header has names, so its values may be in the wrong columns. "
    "Correct the row, or pass --pad-rows if only its last cells are missing."
)
_LONG_ROW = (
    "has more cells than the header has names. Name every column, row names too, and put quotes "
    'around a cell that holds the separator, such as "1,234".'
)


class CsvReader:
    """`errors` maps each defect to the first row that has it; that row may be in the footer."""

    def __init__(self, path: Path, options: ReadOptions, requirements: Requirements) -> None:
        self._path, self._options, self._requirements = path, options, requirements
        self.errors: dict[str, int] = {}
        self._has_line_breaks = False
        names, given = requirements.names, {"\\t": "\t", "tab": "\t"}.get(options.sep or "")
        if len((given := given or options.sep) or "") > 1:
            raise ValueError(f"--sep is {given!r}; pass one character, or tab.")
        headers = {
            sep: find_header(self._scan_rows(sep), names, options.skip_rows)
            for sep in given or ",;\t|"
        }
        self.sep = max(headers, key=lambda sep: headers[sep][0])
        (match_count, _), self._header_index = headers[self.sep]
        rows = islice(self._scan_rows(self.sep), self._header_index, None)
        header, *sample = list(islice(rows, MAX_HEADER_ROWS)) or [[]]
        options.require_rows(any(map(str.strip, header)))
        if names and not match_count:
            raise ValueError(
                f"{options.path} has no header with the column {names[0]!r}; a row starts "
                f"{self.sep.join(header)[:60]!r}. Check the name, --sep and --encoding."
            )
        self.names, self._header_width = match_names(header, names), len(header)
        while not self.names[-1]:
            self.names.pop()
        # Rows may end with more or fewer separators than the header does.
        widths = Counter(len(row) for row in [header, *sample] if any(map(str.strip, row)))
        self._width = max(widths.most_common(1)[0][0], len(self.names))

    def _scan_rows(self, sep: str, *suffix: str) -> Iterator[list[str]]:
        """Parse the file, then the lines of `suffix`, in Python: for the header and for errors."""
        row_count = 0
        csv.field_size_limit(2**22)
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                for row in csv.reader(chain(file, suffix), delimiter=sep, skipinitialspace=True):
                    yield row
                    row_count += 1
        except csv.Error as error:
            raise ValueError(f"A quote in row {row_count + 1} is never closed.") from error

    def _validate_syntax(self) -> None:
        """Raise for an invalid encoding, or an unclosed quote, which consumes the added line."""
        row, cells = max(enumerate(self._scan_rows(self.sep, "\n", "end"), 1))
        if cells != ["end"]:
            raise ValueError(f"A quote in row {row} is never closed.")

    @cached_property
    def _blank_lines(self) -> list[int]:
        """Arrow does not distinguish a blank line from a row of empty cells."""
        return [row for row, cells in enumerate(self._scan_rows(self.sep), 1) if len(cells) < 2]

    def _parse_blocks(self) -> Iterator[tuple[pa.RecordBatch, dict[int, list[str]]]]:
        """Yield each block's rows of the usual width, and the cells of its other rows."""
        ragged: dict[int, list[str]] = {}

        def collect_row(row: Any) -> str:
            ragged[row.number] = next(
                csv.reader([row.text], delimiter=self.sep, skipinitialspace=True)
            )
            return "skip"

        names, start = list(map(str, range(self._width))), 1
        blocks = pyarrow.csv.open_csv(
            pa.OSFile(str(self._path)),
            # With threads, Arrow does not report the numbers of ragged rows.
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self.sep,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=collect_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        for block in chain(blocks, [pa.RecordBatch.from_pylist([], blocks.schema)]):
            stop, others = start + len(block), {}
            for row in sorted(ragged):
                if row <= stop:
                    others[row], stop = ragged.pop(row), stop + 1
            rows = np.setdiff1d(np.arange(start, stop), list(others), assume_unique=True)
            columns = [*(self._trim_cells(cells, rows) for cells in block.columns), rows]
            yield pa.record_batch(columns, build_batch({}, names).schema), others
            start = stop

    def read_batches(self, report_progress: Callable[..., None]) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._read_batches(report_progress)
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._validate_syntax()
            raise ValueError(f"{self._options.path} is not a table of text: {error}") from error

    def _read_batches(self, report_progress: Callable[..., None]) -> Iterator[pa.RecordBatch]:
        count, has_gaps, wide_rows = len(self.names), False, []
        for batch, ragged in self._parse_blocks():
            report_progress(advance=_BLOCK_BYTES, total=self._path.stat().st_size)
            for row, cells in ragged.items():
                cells[:] = map(str.strip, cells)
                if row > self._header_index + 1 and any(cells):
                    self._check_width(row, cells)
                    wide_rows += [row] * (len(cells) > max(self._width, self._header_width))
            if ragged:
                others = build_batch(ragged, batch.schema.names[:-1])
                batch = pa.concat_batches([batch, others]).sort_by(ROW_COLUMN)
            batch = batch[np.searchsorted(batch[ROW_COLUMN], self._header_index + 2) :]
            *columns, rows = batch.columns
            if (is_long := find_filled_rows(columns[count:], len(rows))).any():
                self._add_error(_LONG_ROW, rows[is_long.argmax()].as_py())
            is_filled = find_filled_rows(columns, len(rows))
            has_gaps |= bool((is_filled & ~find_filled_rows([columns[count - 1]], len(rows))).any())
            batch = pa.record_batch([*columns[:count], rows], build_batch({}, self.names).schema)
            if self._requirements.is_prediction and count > 1 and not is_filled.all():
                batch = batch.filter(is_filled | ~np.isin(rows, self._blank_lines))
            yield batch
        if self._has_line_breaks or _SHORT_ROW in self.errors or self._options.pad_rows:
            self._validate_syntax()
        if has_gaps and wide_rows:  # the extra empty cell may be a shifted missing value
            self._add_error(_LONG_ROW, wide_rows[0])

    def _add_error(self, defect: str, row: int) -> None:
        self.errors[defect] = min(row, self.errors.get(defect, row))

    def _check_width(self, row: int, cells: list[str]) -> None:
        is_short = len(cells) < len(self.names) or (len(cells) < self._width and not cells[-1])
        if any(cells[len(self.names) :]):
            self._add_error(_LONG_ROW, row)
        elif is_short and not self._options.pad_rows:
            self._add_error(_SHORT_ROW, row)

    def _trim_cells(self, cells: pa.Array, rows: np.ndarray) -> pa.Array:
        """Remove surrounding spaces, and quotes that follow a space, which Arrow treats as text."""
        if get_bytes(cells).view(np.int8).min() > ord(" "):  # non-ASCII bytes are negative
            return cells
        if (breaks := pc.count_substring_regex(cells, r"\r\n?|\n").to_numpy()).any():
            self._has_line_breaks = True
            is_rows = breaks * (self._width - 1) == pc.count_substring(cells, self.sep).to_numpy()
            for row in rows[is_rows & (breaks > 0) & (self._width > 2)][:1]:
                raise ValueError(f"A quote in row {row} encloses the rows below it. Remove it.")
        if (is_quoted := match_cells(cells, ' +".*" *')).any():
            unquoted = pc.replace_substring_regex(cells, '^ +"|" *$', "")
            cells = pc.if_else(is_quoted, pc.replace_substring(unquoted, '""', '"'), cells)
        return pc.utf8_trim_whitespace(pc.utf8_rtrim(cells, "\0"))
