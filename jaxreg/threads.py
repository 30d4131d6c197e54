"""The threads of BLAS, and a pool of jaxreg's own that works on parts of the rows instead."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, reduce
from itertools import islice
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  # loads SciPy's BLAS, so that the controller finds it
from threadpoolctl import LibController, ThreadpoolController

from jaxreg.backend.control_flow import map_sequential, stack_trees
from jaxreg.backend.modes import is_tracing
from jaxreg.backend.xp import Array

_MAX_SERIAL_ORDER = 800  # up to this order of matrix, a second BLAS thread costs more than it gains
_MIN_LIMITED_SIZE = 2**11  # below it BLAS uses one thread anyway
_SIZE_PER_THREAD = 2**19  # elements; less work does not repay waking a thread
_PRODUCTS_PER_ELEMENT = 16  # BLAS does so many multiplications in the time that one read takes
_MIN_PARALLEL_SIZE = 2**13  # with shorter arrays, threads mostly wait for the interpreter's lock


@cache
def _find_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _SingleThreadedBlas:
    """A reentrant, thread-safe context in which BLAS uses one thread.

    After each small factorization OpenBLAS's workers spin for a tenth of a second, which slows
    the products that follow by a third. The limit is the process's, so the first thread to enter
    sets it, and the last to leave restores the user's.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._saved_counts: list[int] = []

    def _read_counts(self) -> list[int]:
        if self._depth:
            return self._saved_counts
        return [library.get_num_threads() for library in _find_blas_libraries()]

    def _write_counts(self, counts: Iterable[int]) -> None:
        for library, count in zip(_find_blas_libraries(), counts, strict=True):
            library.set_num_threads(count)

    @property
    def is_active(self) -> bool:
        return self._depth > 0

    def get_thread_count(self) -> int:
        """The number of threads that the user currently grants BLAS."""
        with self._lock:
            return min(self._read_counts(), default=1)

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._saved_counts = self._read_counts()
                self._write_counts(1 for _ in self._saved_counts)
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._write_counts(self._saved_counts)

    def reset_after_fork(self) -> None:
        """The threads that held the lock or the limit do not exist in a child."""
        self._lock = threading.Lock()
        if self._depth:
            self._write_counts(self._saved_counts)
        self._depth = 0


single_threaded_blas = _SingleThreadedBlas()
_thread_state = threading.local()


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "jaxreg")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=single_threaded_blas.reset_after_fork)


def blas_threads_for(X: Any) -> AbstractContextManager[None]:
    """The setting under which to fit X."""
    is_limited = X.size > _MIN_LIMITED_SIZE and min(X.shape) <= _MAX_SERIAL_ORDER
    return single_threaded_blas if is_limited else nullcontext()


def _map_parallel[T](work: Callable[[Any], T], items: list[Any]) -> list[T]:
    """`work` on each item. Inside such a call a further one is serial, with the same results."""
    thread_count = min(single_threaded_blas.get_thread_count(), len(items))
    if thread_count < 2 or getattr(_thread_state, "is_working", False):
        with single_threaded_blas:
            return list(map(work, items))
    is_x64, device = jax.enable_x64.value, jax.default_device.value
    results: list[Any] = [None] * len(items)
    pending = list(enumerate(items))[::-1]

    def drain() -> None:
        _thread_state.is_working = True
        try:  # each thread has its own settings
            with jax.enable_x64(is_x64), jax.default_device(device), np.errstate(all="ignore"):
                while True:
                    try:
                        index, item = pending.pop()
                    except IndexError:
                        return
                    results[index] = work(item)
        finally:
            pending.clear()  # after an error or an interrupt, the other threads stop too
            _thread_state.is_working = False

    with single_threaded_blas:
        futures = [_get_pool().submit(drain) for _ in range(thread_count - 1)]
        try:
            drain()
        finally:
            errors = [future.exception() for future in futures if not future.cancel()]
    if error := next(filter(None, errors), None):
        raise error
    return results


def map_side_by_side[T](work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """`work` on independent jobs, so that each fills the serial stretches of the others."""
    items = iter(items)
    while batch := list(islice(items, 16)):
        # A last job without a partner uses all the threads itself.
        paired_count = len(batch) - len(batch) % 2
        yield from _map_parallel(work, batch[:paired_count])
        yield from map(work, batch[paired_count:])


def map_entries[T](function: Callable[[Any], T], inputs: Array, size: int) -> T:
    """`map_sequential`, but in parallel if each call works on arrays of a large `size`."""
    if is_tracing() or size < _MIN_PARALLEL_SIZE:
        return map_sequential(function, inputs)
    return stack_trees(list(map_side_by_side(function, inputs)))


def multiply_in_parallel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b. While BLAS has one thread, the pool splits the longest axis of a large product."""
    row_count, depth, column_count = len(a) if a.ndim == 2 else 1, len(b), b.size // max(len(b), 1)
    work = a.size + b.size + a.size * column_count // _PRODUCTS_PER_ELEMENT
    is_serial = getattr(_thread_state, "is_working", False) or not single_threaded_blas.is_active
    if work < 2 * _SIZE_PER_THREAD or is_serial:
        return a @ b
    if depth >= max(row_count, column_count):

        def sum_part(part: range) -> np.ndarray:
            return a[..., part.start : part.stop] @ b[part.start : part.stop]

        return reduce(np.add, share_rows(sum_part, depth, work // depth, 1))
    if column_count > row_count:
        return multiply_in_parallel(b.T, a.T).T if a.ndim == 1 else _fill_product(a, b, work, 1)
    return _fill_product(a, b, work, 0)


def _fill_product(a: np.ndarray, b: np.ndarray, work: int, axis: int) -> np.ndarray:
    product = np.empty(a.shape[:-1] + b.shape[1:], np.result_type(a, b))

    def fill(part: range) -> None:
        own = slice(part.start, part.stop)
        if axis:
            np.matmul(a, b[:, own], out=product[:, own])
        else:
            np.matmul(a[own], b, out=product[own])

    share_rows(fill, product.shape[axis], work // product.shape[axis], 1)
    return product


def share_rows[T](work: Callable[[range], T], n: int, width: int, order: int) -> list[T]:
    """`work` on consecutive parts of n rows of `width` elements each, in parallel.

    BLAS's own threads would share only the products, and not the copying and centering. They are
    left to do so if the `order` of the matrices in those products is large.
    """
    count = min(n, n * width // _SIZE_PER_THREAD)
    if count < 2 or order > _MAX_SERIAL_ORDER:
        return [work(range(n))]
    count = min(count, single_threaded_blas.get_thread_count())
    return _map_parallel(work, [range(n * i // count, n * (i + 1) // count) for i in range(count)])
