"""Queries of JAX's state that decide which backend runs. None of them changes a setting."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace

# Below this many elements, a transfer and a compilation cost more than an accelerator saves.
_MIN_ACCELERATOR_SIZE = 2**20
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

with jax.core.eval_context():
    _EVAL_TRACE = find_top_trace(())
_fork_state = {"parent_used_xla": False, "is_unusable": False}


def is_tracing() -> bool:
    """Whether any JAX transformation is active, the caller's or one of jaxreg's own."""
    return find_top_trace(()) is not _EVAL_TRACE


def suspend_tracing() -> AbstractContextManager[None]:
    """Return a context in which operations on concrete arrays run at once."""
    return jax.core.eval_context() if is_tracing() else nullcontext()


def working_dtype() -> np.dtype:
    """The floating-point type of JAX's current precision."""
    return FLOAT64 if jax.enable_x64.value else FLOAT32


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def needs_accelerator(array: Any) -> bool:
    """Whether an array on the host should be transferred to an accelerator."""
    return array.size >= _MIN_ACCELERATOR_SIZE and has_accelerator()


def is_host_array(array: jax.Array) -> bool:
    """Whether NumPy can read this JAX array in place, and no faster device is available."""
    if isinstance(array, jax.core.Tracer) or has_accelerator():
        return False
    return array.sharding.num_devices == 1


def check_xla_usable() -> None:
    """Raise in a forked child, where XLA would wait for threads that only the parent has."""
    if _fork_state["is_unusable"]:
        raise RuntimeError(
            "This process was forked after JAX had started its threads, so JAX would deadlock. "
            'Start workers with multiprocessing.get_context("forkserver") or "spawn".'
        )


def _record_xla_use() -> None:
    from jax._src.xla_bridge import backends_are_initialized  # JAX has no public query

    _fork_state["parent_used_xla"] = backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_record_xla_use,
        after_in_child=lambda: _fork_state.update(is_unusable=_fork_state["parent_used_xla"]),
    )
