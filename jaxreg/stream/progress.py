"""Progress bars, on stderr."""

from typing import Any

lazy from tqdm import tqdm


def bar(description: str, total: int | None, progress: bool | None) -> Any:
    """A count of rows. Unless `progress` decides, it is drawn on a terminal, after two seconds."""
    return tqdm(
        desc=description,
        total=total,
        unit=" rows",
        unit_scale=True,
        leave=False,
        delay=0 if progress else 2,
        disable=None if progress is None else not progress,
    )
