"""Files that are replaced whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def resolve_target(path: str | os.PathLike[str]) -> Path:
    """The file that writing to `path` would replace; a link stays. Raises if there can be none."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {os.fspath(path)}: it is a folder or a device; name a file.")
    return target


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place only once it is complete and on the disk."""
    target = resolve_target(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
