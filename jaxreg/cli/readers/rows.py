"""Rows that are not data: empty rows, the footer, and totals."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreg.cli.readers.options import ROW_COLUMN, ReadOptions
from jaxreg.cli.readers.strings import find_filled_rows, get_bytes, is_text_type, match_cells

_SUM = (
    r"(?:grand |overall |sub[- ]?)?totals?(?: \(.*| all.*| of .*| g[eé]n[eé]ral)?|sub-?total .*"
    r"|sum|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?|insgesamt|totaal|totale|somme"
    r"|razem|итого|всего|合計|合计|总计|小計|小计"
)
_MEAN = r"(?:grand |overall )?(?:average|mean)|avg|mittelwert|moyenne"
_QUALIFIED = r"(?:totals?|average|mean)(?: for)?\W+(.+)|(.+?)\W+(?:(?:sub-?)?total|average)|all"
_RATING = r"(?:very )?(?:good|poor|bad)|excellent|fair|great|terrible|(?:above|below)[- ]average"
_FOOTER_ROWS = 8


def drop_empty_rows(
    batches: Iterable[pa.RecordBatch], keeps_inner: bool
) -> Iterator[pa.RecordBatch]:
    """With `keeps_inner`, drop only those at the end of the file."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        is_filled = find_filled_rows(batch.columns[:-1], len(batch))
        stop = np.flatnonzero(is_filled)[-1] + 1 if is_filled.any() else 0
        if stop:
            yield from pending
            yield batch[:stop] if keeps_inner or is_filled.all() else batch.filter(is_filled)
            pending = []
        if keeps_inner and stop < len(batch):
            pending.append(batch[stop:])


def drop_footer(batches: Iterable[pa.RecordBatch], row_count: int) -> Iterator[pa.RecordBatch]:
    pending = deque[pa.RecordBatch]()
    for batch in batches:
        pending.append(batch)
        while pending and sum(map(len, pending)) - len(pending[0]) >= row_count:
            yield pending.popleft()
    if (kept_count := sum(map(len, pending)) - row_count) > 0:
        yield pending[0][:kept_count]


@dataclass
class _Label:
    """The rows in which a column has one label, such as "Total", and the cells above them."""

    rows: list[int] = field(default_factory=list)
    predecessors: set[str | None] = field(default_factory=set)
    summarizes_group: bool = False  # as "North Total" does, below a row that has "North"


class RowValidator:
    """Finds total rows in the batches that it scans, and reports them and other invalid rows."""

    def __init__(self, options: ReadOptions, is_prediction: bool) -> None:
        self._options, self._keeps_totals = options, options.keeps_totals(is_prediction)
        self._labels: dict[tuple[int, str], _Label] = {}
        self._row_count, self._last_rows = 0, list[int]()
        self._sums: dict[str, tuple[float, float]] = {}  # of each column, and its last value

    def scan(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        previous = None
        for batch in batches:
            for index, cells in enumerate([] if self._keeps_totals else batch.columns):
                if is_text_type(cells.type):
                    self._find_labels(batch, index, previous)
            self._row_count += len(batch)
            self._last_rows += batch[ROW_COLUMN][-_FOOTER_ROWS:].to_pylist()
            previous = batch[-1:]
            yield batch

    def add_numbers(self, columns: dict[str, pa.Array]) -> None:
        for name, values in columns.items():
            if values.type in (pa.int64(), pa.float64()):
                total = self._sums.get(name, (0, 0))[0] + (pc.sum(values).as_py() or 0)
                self._sums[name] = total, values[-1].as_py() or 0

    def _find_labels(self, batch: pa.RecordBatch, column: int, previous: pa.RecordBatch) -> None:
        cells = batch.column(column).cast(pa.string())
        if (get_bytes(cells) | 0x20).max() <= ord("e"):  # no letters, but for an exponent
            return
        for index in np.flatnonzero(
            match_cells(cells, rf"(?i)\W*({_SUM}|{_MEAN}|{_QUALIFIED})\W*")
        ):
            text = cells[index].as_py()
            label = self._labels.setdefault((column, text), _Label())
            label.rows.append(batch[ROW_COLUMN][index].as_py())
            above = batch[index - 1 : index] if index else previous
            label.predecessors.add(above.column(column)[0].as_py() if above else None)
            if above and len(label.rows) == 1 and (match := re.fullmatch(_QUALIFIED, text, re.I)):
                before, after = ([str(c[0]) for c in b.columns] for b in (above, batch[index:]))
                has_more_gaps = after.count("") > before.count("")
                label.summarizes_group = has_more_gaps or (match[1] or match[2]) in before

    def _is_total(self, text: str, label: _Label) -> bool:
        """A label may instead be a category, such as the rating "Average"."""
        count, share = len(label.rows), len(label.rows) / self._row_count
        if re.fullmatch(rf"\W*({_SUM})\W*", text, re.I):
            return count == 1 or share <= 0.4  # a total sums two rows or more
        if not re.fullmatch(rf"\W*({_MEAN})\W*", text, re.I):
            return count == 1 and (label.summarizes_group or label.rows == self._last_rows[-1:])
        if any(re.fullmatch(_RATING, above or "", re.I) for above in label.predecessors):
            return False
        # Each mean ends a block of rows: blocks of different labels, or long identical blocks.
        block_count = len(label.predecessors)
        ends_blocks = block_count == count or (block_count == 1 and share < 0.15)
        return ends_blocks and label.predecessors.isdisjoint([None, text])

    def find_totals(self) -> dict[int, str]:
        """Return the label of each total row, by row number."""
        labels = [(t, label) for (_, t), label in self._labels.items() if self._is_total(t, label)]
        return {row: text for text, label in labels for row in label.rows}

    def validate(self, errors: dict[str, int]) -> None:
        """Raise for a total row, or for the first of the reader's `errors` above the footer."""
        options, totals = self._options, self.find_totals()
        options.require_rows(self._row_count > 0)
        errors = {text: row for text, row in errors.items() if row <= self._last_rows[-1]}
        sum_count = sum(
            1e-4 * last > abs(total - 2 * last) for total, last in self._sums.values() if last > 3
        )
        if (
            sum_count > max(len(self._sums) / 2, 1)
            and self._row_count > 4
            and not self._keeps_totals
        ):
            defect = "holds the sums of the rows above it. Pass --totals keep if it is data."
            errors[defect] = self._last_rows[-1]
        if totals and options.totals is None:
            errors = {
                f"says {totals[min(totals)]!r}, and may not be data. Pass --totals drop to omit "
                f"such rows ({len(totals):,} here), or --totals keep to fit them.": min(totals)
            }
        for defect, row in sorted(errors.items(), key=lambda error: error[1]):
            count = sum(row <= last_row for last_row in self._last_rows[-_FOOTER_ROWS:])
            footer = f"--skip-footer {count + (options.skip_footer or 0)}"
            is_footer = row in self._last_rows[-_FOOTER_ROWS:]
            hint = f" If it starts a footer, pass {footer} to stop above it." * is_footer
            raise ValueError(f"Row {row} of {options.path} {defect}{hint}")
