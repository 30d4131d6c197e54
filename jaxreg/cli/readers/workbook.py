"""A sheet of an xlsx file as a batch of strings."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa

from jaxreg.cli.readers.columns import UNCACHED_FORMULA
from jaxreg.cli.readers.header import find_header, match_names
from jaxreg.cli.readers.options import ReadOptions, Requirements
from jaxreg.cli.readers.strings import build_batch
from jaxreg.cli.terminal import print_note


class WorkbookReader:
    sep = None

    def __init__(self, path: Path, options: ReadOptions, requirements: Requirements) -> None:
        self._path, self._options = path, options
        self.errors: dict[str, int] = {}
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                rows = self._read_text()
        except (KeyError, SyntaxError, TypeError, zipfile.BadZipFile) as error:
            raise ValueError(f"{options.path} is damaged, or is not an xlsx file.") from error
        index = find_header(rows, requirements.names, options.skip_rows)[1]
        options.require_rows(index < len(rows))
        padding = [""] * (max(map(len, rows)) - len(rows[index]))
        self.names = match_names(rows[index] + padding, requirements.names)
        self._batch = build_batch(dict(enumerate(rows[index + 1 :], index + 2)), self.names)

    def read_batches(self, report_progress: Callable[..., None]) -> Iterator[pa.RecordBatch]:
        yield self._batch

    def _read_cells(self, data_only: bool) -> Iterator[Any]:
        with (
            self._path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=data_only)) as book,
        ):
            titles = [sheet.title for sheet in book.worksheets]
            title, listing = self._options.sheet or titles[0], ", ".join(map(repr, titles))
            if title not in titles:
                raise ValueError(f"{self._options.path} has no sheet {title!r}. It has {listing}.")
            if data_only and self._options.sheet is None and len(titles) > 1:
                print_note(f"Reading the first of the sheets {listing}; --sheet picks another.")
            book[title].reset_dimensions()  # the declared ones may exclude cells
            yield from book[title].iter_rows()

    def _read_text(self) -> list[list[str]]:
        with zipfile.ZipFile(self._path) as archive:
            is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            sheets = (archive.read(name) for name in archive.namelist() if "worksheets/" in name)
            has_formulas = any(re.search(rb"[<:]f[ >/]", sheet) for sheet in sheets)
        cells = list(self._read_cells(data_only=True))
        rows = [[self._format_value(cell.value) for cell in row] for row in cells]
        results = {
            (row, index): cells[row][index]
            for row, sources in enumerate(self._read_cells(data_only=False) if has_formulas else ())
            for index, source in enumerate(sources)
            if source.data_type == "f"
        }
        # XlsxWriter stores 0 for every formula. A result that is empty text has the type "str".
        are_placeholders = is_stale and not any(cell.value for cell in results.values())
        for (row, index), cell in results.items():
            if cell.data_type != "str" and (cell.value is None or are_placeholders):
                rows[row][index] = UNCACHED_FORMULA
        return rows

    def _format_value(self, value: Any) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", self._options.decimal or ".")
        return "" if value is None else str(value).strip()
