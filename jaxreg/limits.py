"""Refuse at once what cannot fit in memory."""

import os
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxreg.status import InputError

_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MIN_MEMORY = 2**26  # bytes that any process which has imported JAX can allocate


def _read_cgroup_limits() -> Iterator[int]:
    """The limits on this process's cgroup and its ancestors, as a container or Slurm sets them."""
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers:  # cgroup v2
            root, name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for path in (root / directory / name for directory in (relative, *relative.parents)):
            if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                yield int(text)


def memory() -> float:
    """The bytes that the default device has, or infinity if that is not known."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):
        return float("inf")
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_read_cgroup_limits()])


def fits(rows: int, columns: int, copies: int) -> bool:
    byte_count = 8 * rows * columns * copies
    return byte_count <= _MIN_MEMORY or byte_count <= memory()


def refuse_oversized(need: str, rows: int, columns: int, copies: int, remedy: str) -> None:
    """For a job that holds so many `copies` of a float64 matrix of this shape at once."""
    if not fits(rows, columns, copies):
        size = 8e-9 * rows * columns
        raise InputError(
            f"{need} takes a matrix of {rows:,} × {columns:,} numbers ({size:,.1f} GB, and "
            f"{copies * size:,.1f} GB of memory to work in), but the device has "
            f"{memory() / 1e9:,.1f} GB. " + remedy
        )
