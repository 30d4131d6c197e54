"""From a reduced problem to the task that an iterative solver works on."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.modes import is_tracing
from jaxreg.joint import of_target
from jaxreg.linalg import dot
from jaxreg.narrow import is_narrow
from jaxreg.objective import Rows
from jaxreg.reduction import Reduced
from jaxreg.solvers.batched import BatchedTask
from jaxreg.solvers.coupled import DenseTask, KroneckerTask, KrylovTask
from jaxreg.solvers.matrix_free import DiagonalTask, ExactDiagonalTask
from jaxreg.solvers.mixed import MixedTask
from jaxreg.solvers.model import Settings, Task
from jaxreg.solvers.streamed import StreamTask
from jaxreg.tracing import Array, replace
from jaxreg.unformed import Unformed
from jaxreg.views import narrowed, row_squares

# In classes × columns. Up to the first the whole Hessian is the quickest model; beyond the second
# no solver forms it.
_SMALL, MAX_DENSE = 150, 2500
# Stored entries × λ × classes. The compilation takes about five seconds, and so does SciPy here.
_MIN_COMPILED_SPARSE_WORK = 2e7
_MAX_BATCHED_WORK = 1e6  # for each λ; up to here its own Hessian costs less than the calls saved
_MIN_MIXED_SIZE = 2**19  # entries of Z; with fewer, a second loss kernel costs more than it saves


def _size(reduced: Reduced) -> int:
    return len(reduced.level) * len(reduced.gram) if reduced.family.is_joint else 0


def has_dense_hessian(reduced: Reduced) -> bool:
    is_small = _size(reduced) <= MAX_DENSE and not reduced.is_matrix_free
    return is_small or reduced.passes is not None


def rough_settings(reduced: Reduced, settings: Settings) -> Settings | None:
    """Those of a first attempt with a cheaper model, if one is worth making."""
    is_small = _size(reduced) <= _SMALL and not reduced.is_matrix_free
    if is_small or settings.solver != "auto" or settings.history or reduced.passes:
        return None
    if has_dense_hessian(reduced):
        return replace(settings, max_iter=min(40, settings.max_iter // 2), gives_up=True)
    return replace(settings, max_iter=min(100, settings.max_iter // 2))


def repays_compilation(reduced: Reduced, lam_count: int) -> bool:
    """Whether XLA's sparse products, three times as fast as SciPy's, save more than they cost."""
    if not (reduced.is_matrix_free and reduced.rows and reduced.rows.Z.is_sparse):
        return False
    work = reduced.rows.Z.X.rows.values.size * lam_count * len(reduced.level)
    return work >= _MIN_COMPILED_SPARSE_WORK


def _repays_float32(rows: Rows) -> bool:
    n, k = rows.Z.shape
    return (
        rows.Z.dtype == np.float64
        and rows.prior is None
        and n >= 4 * k
        and n * k >= _MIN_MIXED_SIZE
    )


def _is_tiny_sweep(rows: Rows, lam_count: int) -> bool:
    if is_tracing() or isinstance(rows.Z, Unformed) or rows.prior is not None or lam_count == 1:
        return False
    n, k = rows.Z.shape
    return (n + k) * (k + 20) ** 2 <= _MAX_BATCHED_WORK and lam_count * rows.Z.size <= 2**21


def make_task(
    reduced: Reduced,
    target: Array,
    tol: Array,
    *,
    is_rough: bool = False,
    is_automatic: bool = False,
    lam_count: int = 1,
) -> Task:
    """If the solver `is_automatic`, the task may suit the size of the problem."""
    assert reduced.rows is not None
    rows, basis, null = of_target(reduced.rows, target), reduced.basis, reduced.null
    kind: type[Task] = Task
    if reduced.passes is not None:
        kind = StreamTask
    elif reduced.is_matrix_free:
        kind = DiagonalTask if is_rough else ExactDiagonalTask
    elif rows.classes > 1:
        kind = (
            KroneckerTask if is_rough else DenseTask if has_dense_hessian(reduced) else KrylovTask
        )
    elif is_narrow(rows.Z):
        rows = replace(rows, columns=rows.Z.T)
    elif is_automatic and _is_tiny_sweep(rows, lam_count):
        kind = BatchedTask
    elif is_automatic and _repays_float32(rows):
        kind = MixedTask
    size = rows.classes * len(basis.penalty)
    is_level = basis.active & (xp.arange(len(basis.active)) == 0)
    own = xp.where(is_level[None], null.level.reshape(-1, 1), 0).ravel()
    given = None if reduced.start is None else reduced.start.reshape(-1, size)[target]
    start, ceiling = _choose_start(rows, own, given, null.value_noise)
    task = kind(
        rows=rows,
        gram=reduced.gram,
        penalty=xp.tile(basis.penalty, rows.classes),
        active=xp.tile(basis.active, rows.classes),
        row_lengths=None if reduced.is_matrix_free else _row_lengths(rows),
        units=xp.tile(basis.units, rows.classes),
        scale=reduced.scale[target],
        resolution=reduced.resolution[target],
        curvature=reduced.curvature,
        null=null,
        start=start,
        tol=tol,
        ceiling=ceiling,
    )
    if isinstance(task, MixedTask) and not isinstance(rows.Z, Unformed):
        return replace(task, float32_rows=rows.narrow_to_float32())
    if isinstance(task, StreamTask):
        return replace(task, source=reduced.passes, census=reduced.census)
    if isinstance(task, DiagonalTask):
        weakest = xp.argsort(xp.at(xp.where(basis.active, basis.penalty, np.inf))[0].set(-1))
        task = replace(task, block=weakest[: 1 + reduced.free_columns])
    return replace(task, rough=narrowed(rows.Z)) if is_rough else task  # type: ignore[call-arg]


def _row_lengths(rows: Rows) -> Array:
    return row_squares(rows.Z) if rows.columns is None else sum(rows.columns**2)


def _choose_start(rows: Rows, own: Array, given: Array | None, noise: Array) -> tuple[Array, Array]:
    """The start, and `Task.ceiling`.

    Where a loss grows as e^η, Newton's method comes down by only 1 in η at each step. So a start
    that is `given` is dropped if it is hopelessly far up.
    """
    if rows.family.max_curvature:
        return own if given is None else given, np.inf

    def height(theta: Array) -> Array:
        loss = dot(rows.shares, rows.losses(rows.times(theta) + rows.offset))
        return xp.where(xp.isfinite(loss), loss, np.inf)

    if given is not None:
        own = xp.where(height(given) < height(own) + 1e8 * noise, given, own)
    return own, height(own) + noise
