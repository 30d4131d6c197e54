"""Convert columns of strings to numbers, booleans or text, and reject ambiguous cells."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreg.cli.readers.options import ReadOptions, Requirements
from jaxreg.cli.readers.strings import match_cells, try_cast

UNCACHED_FORMULA = "\0="  # no cell of a workbook can hold this text

# pandas would add "None", which is a common category.
_DEFAULT_MARKERS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>")
_GROUPED = r"[-+−]?[1-9]\d{0,2}\.\d{3}"
_SHEET_ERROR = r"#[A-Z][A-Z/0]{2,7}!|#NAME\?|#GETTING_DATA|#{4,}"
_REGIONS = ("EU", "EMEA", "APAC", "LATAM")  # beside these, NA may be North America
_SAMPLE_SIZE = 1000  # distinct values from which a text column's kind is determined


def mask_numbers(values: pa.Array, markers: Collection[str]) -> pa.Array:
    """Set the numbers that equal one of `markers` to null: "-999" matches -999.0."""
    for marker in markers:
        if (number := try_cast(pa.array([re.sub(r"\.0*$", "", marker)]), values.type)) is not None:
            values = pc.if_else(pc.equal(values, number[0]), None, values)
    return values


class ColumnParser:
    """Converts one column, batch by batch.

    One cell can make the whole column text. If that follows a batch that was converted to another
    type, `requires_reread` is true, and a second pass returns text throughout.
    """

    def __init__(
        self, name: str, options: ReadOptions, requirements: Requirements, sep: str | None = None
    ) -> None:
        self._name, self._options = name, options
        self._levels = requirements.levels.get(name, ())
        self._is_labels = name in requirements.labels
        self._is_text = name in requirements.compared or bool(self._levels)
        self._is_verbatim = self._is_text or self._is_labels
        defaults = () if "" in options.na else set(_DEFAULT_MARKERS).difference(self._levels)
        self._markers = pa.array(["", *defaults, *options.na])
        self._may_be_grouped = sep == ";" and not (options.decimal or options.thousands)
        self._kinds: set[str] = set()
        self._spellings: dict[object, str] = {}
        self._first_rows: dict[str, int] = {}  # of a sample of the text, and of suspect cells
        self._grouped_cell: tuple[str, int] | None = None
        self._na_row: int | None = None

    @property
    def requires_reread(self) -> bool:
        return self._is_text and bool(self._kinds)

    def restart(self) -> bool:
        """Prepare for a second pass, and return whether this column requires one."""
        requires_reread, self._kinds = self.requires_reread, set()
        if requires_reread:
            self._first_rows.clear()
        return requires_reread

    def parse(self, cells: pa.Array, rows: pa.Array) -> pa.Array:
        is_plain = not (self._is_text or self._options.thousands or self._options.decimal == ",")
        if self._options.na or not is_plain or (values := _cast_numbers(cells)) is None:
            if self._na_row is None and (index := pc.index(cells, "NA").as_py()) >= 0:
                self._na_row = rows[index].as_py()
            cells = pc.if_else(pc.is_in(cells, self._markers), None, cells)
            if cells.null_count == len(cells):
                return pa.nulls(len(cells))
            values = None if self._is_text else self._convert(cells, is_plain)
        if values is not None and self._accept_values(cells, values):
            if self._may_be_grouped and pa.types.is_floating(values.type):
                self._find_grouped_digits(cells, rows)
            return values
        self._is_text = True
        if "\xa0" not in "".join(map(str, self._levels)):  # a saved fit may have such a level
            cells = pc.replace_substring(cells, "\xa0", " ")
        self.scan_text(cells, rows)
        # With plain numbers, the library's error names the cell that is not one.
        return cells if self._is_verbatim else self._normalize_numbers(cells)

    def _normalize_numbers(self, cells: pa.Array) -> pa.Array:
        """Rewrite local numbers. Groups need three digits, or they could be decimals."""
        point, mark = self._options.decimal or ".", self._options.thousands
        group = r"[\s\pZ]" if mark and mark.isspace() else re.escape(mark or "\0")
        digits = rf"([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)"
        pattern = rf"[-+−]?({digits}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"
        plain = pc.replace_substring_regex(cells, group, "") if mark else cells
        plain = pc.replace_substring(pc.replace_substring(plain, point, "."), "−", "-")
        return pc.if_else(match_cells(cells, pattern), plain, cells)

    def _convert(self, cells: pa.Array, is_plain: bool) -> pa.Array | None:
        if self._find_decimal_point(cells) is not None:
            return None
        values = _cast_numbers(cells) if is_plain else None
        if (
            values is not None
            or (values := _cast_numbers(self._normalize_numbers(cells))) is not None
        ):
            markers = pa.array(self._options.na, pa.string())
            return mask_numbers(values, self._normalize_numbers(markers).to_pylist())
        is_boolean = match_cells(cells, "(?i)true|false").sum() == len(cells) - cells.null_count
        return cells.cast(pa.bool_()) if is_boolean else None

    def _find_decimal_point(self, cells: pa.Array) -> int | None:
        if self._options.decimal != ",":
            return None
        is_dotted = match_cells(cells, r"[-+−]?\d*\.\d+([eE][-+]?\d+)?")
        if self._options.thousands == ".":
            is_dotted = is_dotted & ~match_cells(cells, _GROUPED)
        return int(is_dotted.argmax()) if is_dotted.any() else None

    def _accept_values(self, cells: pa.Array, values: pa.Array) -> bool:
        """Return whether `values` have the earlier batches' kind, and keep labels distinct."""
        kind = "boolean" if values.type == pa.bool_() else "number"
        if self._kinds - {kind}:
            return False
        if self._is_labels:
            pairs = pa.table({"cell": cells, "value": values}).drop_null()
            for pair in pairs.group_by(["cell", "value"]).aggregate([]).to_pylist():
                cell, value = pair["cell"], pair["value"]
                is_rounded = isinstance(value, float) and abs(value) >= 2**53
                if is_rounded or self._spellings.setdefault(value, cell) != cell:
                    return False
        self._kinds.add(kind)
        return True

    def _find_grouped_digits(self, cells: pa.Array, rows: pa.Array) -> None:
        is_grouped = match_cells(cells, _GROUPED)
        if is_grouped.sum() < pc.sum(pc.match_substring(cells, ".")).as_py():
            self._may_be_grouped, self._grouped_cell = False, None
        elif is_grouped.any() and not (self._grouped_cell or self._is_labels):
            self._grouped_cell = (
                cells[is_grouped.argmax()].as_py(),
                rows[is_grouped.argmax()].as_py(),
            )

    def scan_text(self, cells: pa.Array, rows: pa.Array) -> None:
        distinct = cells.unique().drop_null()
        is_recorded = match_cells(distinct, rf"\.+|{_SHEET_ERROR}|\x00=")
        is_recorded = is_recorded | (
            np.arange(len(distinct)) < _SAMPLE_SIZE - len(self._first_rows)
        )
        recorded = distinct.filter(is_recorded)
        first_rows = rows.take(pc.index_in(recorded, cells)).to_pylist()
        for cell, row in zip(recorded.to_pylist(), first_rows, strict=True):
            self._first_rows.setdefault(cell, row)
        index = None if self._is_verbatim else self._find_decimal_point(cells)
        if index is not None:
            raise ValueError(
                f"Column {self._name!r} has {cells[index]} in row {rows[index]}, but --decimal is "
                "a comma. Pass --thousands '.' if the point groups digits."
            )

    def validate(self) -> None:
        """Raise for a cell that is ambiguous or invalid, given the whole column."""
        column, texts, na = f"Column {self._name!r}", self._first_rows, self._options.na
        if self._grouped_cell and not self._is_text:
            raise ValueError(
                "{} has {} in row {}, and three digits follow every point in it. If the point "
                "groups digits, pass --decimal ',' --thousands '.', and otherwise "
                "--decimal '.'.".format(column, *self._grouped_cell)
            )
        is_numeric = any(re.fullmatch(r"[-+]?[\d.,]*\d", text) for text in texts)
        claim = f"{column} {'looks numeric' if is_numeric else 'holds text'}"
        for text, row in texts.items():
            if text == UNCACHED_FORMULA:
                raise ValueError(
                    f"{column} has a formula with no cached value in row {row}. Open the workbook "
                    "in a spreadsheet program, recalculate it and save it."
                )
            is_dot = not text.strip(".") and "" not in na and text not in self._levels
            if is_dot or re.fullmatch(_SHEET_ERROR, text):
                raise ValueError(
                    f"{claim}, but row {row} holds {text!r}. Correct the value, or pass --na "
                    f"{text!r} if it is missing{", or --na '' if it is a category" * is_dot}."
                )
        codes = [text for text in texts if re.fullmatch("[A-Z]{2}", text)]
        regions = [text for text in texts if text in _REGIONS]
        codes = regions or codes * (2 * len(codes) > len(texts))
        if self._na_row and codes and "NA" not in (*na, *texts):
            raise ValueError(
                f"{column} has NA in row {self._na_row}, among codes such as {codes[0]}. Pass "
                "--na NA if it is a missing value, or --na '' if it is a code."
            )


def _cast_numbers(cells: pa.Array) -> pa.Array | None:
    """Return int64 if every cell is an integer, else float64, or None if a cell is no number."""
    floats = try_cast(cells, pa.float64())
    if floats is None or pc.any(pc.is_nan(floats)).as_py():
        return None
    integers = try_cast(cells, pa.int64())
    return floats if integers is None else integers
