"""Locate the header row, and match its names to the model's."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice

MAX_HEADER_ROWS = 100


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.\-\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def find_header(
    rows: Iterable[Sequence[str]], names: Sequence[str], skip_rows: int | None
) -> tuple[tuple[int, int], int]:
    """Return the header's score (matched `names`, nonempty cells) and its row index.

    It is the first row with the most matches, unless that is a title above a wider row.
    """
    start, stop = (0, MAX_HEADER_ROWS) if skip_rows is None else (skip_rows, skip_rows + 1)
    keys, best_score, best_index = set(map(_normalize_name, names)), (0, 0), start
    for index, row in islice(enumerate(rows), start, stop):
        cells = [key for cell in row if (key := _normalize_name(cell))]
        score = len(keys.intersection(cells)), len(cells)
        # A data row may contain a name too, such as the answer "y".
        may_be_header = best_score[1] < 2 or not any(cell.isdecimal() for cell in cells)
        if score[0] > best_score[0] or (score > best_score and may_be_header):
            best_score, best_index = score, index
    return best_score, best_index


def match_names(header: Iterable[str], expected: Sequence[str]) -> list[str]:
    """Return `header`, spelled as in `expected` where only case, spaces or _ . - differ."""
    names = [cell.strip() for cell in header]
    keys = [None if name in expected else _normalize_name(name) for name in names]
    for name in sorted(set(expected).difference(names)):
        indices = [index for index, key in enumerate(keys) if key == _normalize_name(name)]
        if len(indices) > 1:
            choices = " or ".join(repr(names[index]) for index in indices)
            raise ValueError(f"{name!r} could be the column {choices}; spell it as the file does.")
        if indices and names[indices[0]] not in expected:
            names[indices[0]] = name
    return names
