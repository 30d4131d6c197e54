"""Vectorized operations on Arrow string arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreg.cli.readers.options import ROW_COLUMN


def get_bytes(cells: pa.Array) -> np.ndarray:
    """Return a view of all the text, whose range rules out most per-cell work on numbers."""
    return np.frombuffer(cells.buffers()[2] or b"0", np.uint8)


def is_text_type(arrow_type: pa.DataType) -> bool:
    value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def match_cells(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the cells that match `pattern` in full."""
    matches = pc.match_substring_regex(cells, f"^(?:{pattern})$")
    return matches.fill_null(False).to_numpy(zero_copy_only=False)


def try_cast(cells: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    try:
        cells[:16].cast(arrow_type)  # each invalid cell is slow, so fail early
        return cells.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def build_batch(rows: dict[int, list[str]], names: list[str]) -> pa.RecordBatch:
    """Build a batch from the cells of each row number, padded or truncated to `names`."""
    columns = [
        pa.array([row[index] if index < len(row) else "" for row in rows.values()], pa.string())
        for index in range(len(names))
    ]
    return pa.record_batch([*columns, pa.array(list(rows), pa.int64())], [*names, ROW_COLUMN])


def find_filled_rows(columns: list[pa.Array], row_count: int) -> np.ndarray:
    is_filled = np.zeros(row_count, bool)
    for cells in columns:
        if is_filled.all():
            break
        is_filled |= pc.binary_length(cells).to_numpy() > 0
    return is_filled
