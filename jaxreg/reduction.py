"""All the work that does not depend on λ: from a problem to its well-conditioned form."""

import numpy as np

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.backend.modes import needs_accelerator
from jaxreg.basis import (
    Basis,
    Columns,
    Kernel,
    describe,
)
from jaxreg.blocks import to_device
from jaxreg.compiling import jit
from jaxreg.design import Moments
from jaxreg.family import Family
from jaxreg.firth import Jeffreys
from jaxreg.lapack import cholesky
from jaxreg.linalg import cholesky_solve, dot, dot_t, epsilon
from jaxreg.objective import Passes, Rows
from jaxreg.probing import Null
from jaxreg.problem import Census, Problem
from jaxreg.rebasing import (
    Rebasing,
)
from jaxreg.response import MAGNITUDES, Response, respond
from jaxreg.sharding import mesh_of, on_host
from jaxreg.status import Status
from jaxreg.tracing import Array, branch, is_traced, pytree, replace, static
from jaxreg.views import Scaling, Stored


@pytree
class Reduced:
    """A problem in the coordinates θ of `basis`, where its design is Z (n, k + 1).

    Attributes:
        gram: (k + 1, k + 1) The weighted mean of z zᵀ, with 1 on the diagonal of unused columns.
            If it `is_matrix_free`, only that diagonal.
        cross: (targets, k + 1) The weighted mean of y z.
        resolution: (targets,) About one standard error of θ.
        rows: Z and the response, for the iterative solvers; None for the closed form.
        start: (targets, k + 1) The caller's starting point, or None.
        status: What is wrong with the data, if anything.
        guide: (L, targets, k + 1) The path of a like problem, for a sweep to follow; or None.
        passes: Over the real rows, if `rows` only stand in for them.
        free_columns: See `Problem`.
    """

    basis: Basis
    columns: Columns
    shift: Array
    gram: Array
    cross: Array
    level: Array
    scale: Array
    resolution: Array
    total_weight: Array
    rows: Rows | None
    start: Array | None
    status: Array
    family: Family = static()
    guide: Array | None = None
    null: Null = None  # type: ignore[assignment]  # a saved least-squares result may lack it
    census: Census | None = None
    passes: Passes | None = static(default=None)
    free_columns: int = static(default=0)

    @property
    def is_matrix_free(self) -> bool:
        return isinstance(self.basis.source, Scaling)

    @property
    def curvature(self) -> Array:
        """A row's largest curvature, or a typical one if there is no largest."""
        return self.family.max_curvature or self.null.curvature

    @property
    def is_orthonormal(self) -> bool:
        """Whether `gram` is the identity, and Z spans every response."""
        return isinstance(self.basis.source, Kernel) and self.basis.source.spans


def _stays_on_host(problem: Problem) -> bool:
    is_stream = problem.census is not None  # its solver calls the source, so it cannot be compiled
    return isinstance(problem.X, np.ndarray) and (is_stream or not needs_accelerator(problem.X))


def _whole(problem: Problem) -> Array:
    return problem.X if problem.census is not None else to_device(problem.X, problem.X.dtype)


type Sums = tuple[Response, Moments]


def _operand(problem: Problem) -> Array:
    return problem.X if _stays_on_host(problem) else _whole(problem)


def take_sums(problem: Problem, X: Array | None = None) -> Sums:
    """The one pass that every route needs. `X` is the problem's, if it is on its device already."""
    response = respond(replace(problem, X=None))
    measure = design.column_moments if problem.is_matrix_free else design.moments
    return response, measure(_operand(problem) if X is None else X, response.shares, response.y)


@pytree
class Totals:
    """The sums over NumPy data, from which those over most of its rows follow by subtraction."""

    weights: np.ndarray
    response: Response
    moments: Moments

    @staticmethod
    def of(problem: Problem) -> Totals | None:
        if problem.is_wide or not _stays_on_host(problem):
            return None
        return Totals(problem.weights, *take_sums(problem))

    def of_part(self, problem: Problem) -> Sums | None:
        """For the same problem with lower weights; None if that would be no quicker, or rounder."""
        with np.errstate(all="ignore"):  # bad weights get their status further on
            lost = (self.weights - problem.weights) / self.weights.sum()
        rows, whole = np.flatnonzero(lost), self.response
        if not len(rows):
            return whole, self.moments
        if 2 * len(rows) > len(lost) or not (lost.min() >= 0 and lost.sum() < 0.9):
            return None
        y = np.asarray(whole.y)[rows]
        if not problem.family.is_quadratic:
            response = respond(replace(problem, X=None))
        elif (np.einsum("i,ij,ij->j", lost[rows], y, y) <= 0.999 * np.square(whole.scale)).all():
            total = problem.weights.sum()
            response = replace(whole, shares=problem.weights / total, total_weight=total)
        else:
            return None
        moments = design.subtract_rows(self.moments, problem.X[rows], lost[rows], y)
        return None if moments is None else (response, moments)


def reduce(
    problem: Problem,
    lams: Array,
    *,
    keep_rows: bool,
    is_direct: bool = False,
    sums: Sums | None = None,
) -> Reduced:
    """Reduce `problem` for every λ from the least of `lams` up.

    Args:
        is_direct: No iterative solver will use the result.
        sums: If they have been taken already.
    """
    X = _operand(problem)
    lams = on_host(lams) if mesh_of(lams) and not is_traced(lams) else lams  # or all would follow
    response, moments = sums or take_sums(problem, X)
    shares = response.shares
    columns = describe(moments, problem.origin, problem.penalty, problem.intercept)
    status, is_invalid = _check_columns(X, shares, moments, response.status, problem.dtype)

    change = Rebasing(problem, X, response, moments, columns, is_invalid, keep_rows, is_direct)
    if problem.is_matrix_free:
        basis, gram, cross, Z = change.for_products()
    else:
        basis, gram, cross, Z = change.for_wide() if problem.is_wide else change.for_tall(lams)
    reduced = _collect(problem.family, response, columns, moments.shift, basis, gram, cross, status)
    reduced = replace(reduced, basis=basis, free_columns=problem.free_columns)
    if not keep_rows:
        return reduced
    prior = Jeffreys(basis.active, response.total_weight) if problem.firth else None
    rows = Rows(Z, response.y, response.shares, response.offset, prior, problem.family)
    start = None
    if problem.init is not None:
        start = _start(replace(problem, X=_whole(problem)), reduced, Z, shares)
    return replace(reduced, rows=rows, start=start)


def _check_columns(
    X: Array, shares: Array, moments: Moments, status: Array, dtype: np.dtype
) -> tuple[Array, Array]:
    """Add X's faults to `status`. NaN and overflow show in the moments, at no extra pass."""
    smallest, limit = MAGNITUDES[dtype]
    size = xp.abs(moments.shift) + xp.sqrt(moments.squares)
    is_tiny = size < smallest

    def has_entries() -> Array:
        if isinstance(X, Stored):
            return design.absolute_sums(X, shares > 0) > 0
        return ((X != 0) & (shares[:, None] > 0)).any(axis=0)

    def has_underflow() -> Array:
        return (is_tiny & has_entries()).any()

    # A square that underflows would pass for a column of zeros.
    underflows = branch(~is_tiny.any(), lambda: np.False_, has_underflow)
    status = xp.where((size <= limit).all() & ~underflows, status, np.int32(Status.INVALID_DATA))
    return status, status != Status.OK


@jit(0)
def _collect(
    family: Family,
    response: Response,
    columns: Columns,
    shift: Array,
    basis: Basis,
    gram: Array | None,
    cross: Array,
    status: Array,
) -> Reduced:
    ones = xp.ones_like(basis.penalty)
    census = response.census
    concentration = (response.shares**2).sum() if census is None else census.concentration
    return Reduced(
        basis=None,  # type: ignore[arg-type]  # `reduce` adds it; `jit` would copy it
        columns=columns,
        shift=shift,
        gram=ones if gram is None else gram + xp.diag(~basis.active).astype(gram.dtype),
        cross=cross,
        level=response.level,
        scale=response.scale,
        resolution=response.scale * xp.sqrt(concentration),
        total_weight=response.total_weight,
        rows=None,
        start=None,
        status=status,
        family=family,
        null=response.null,
        census=census,
    )


@jit()
def _start(problem: Problem, reduced: Reduced, Z: Array, shares: Array) -> Array:
    """The θ whose η is closest to that of `init`."""
    assert problem.init is not None
    coef = problem.init[:, 1:]
    level = problem.init[:, 0] + dot(coef, reduced.shift) - reduced.level
    if reduced.is_matrix_free:
        return scaled_theta(reduced, level, coef)
    eta = level[:, None] + dot_t(coef, design.shifted(problem.X, shares, reduced.shift))
    return closest_theta(reduced, Z, shares, eta)


@jit()
def scaled_theta(reduced: Reduced, level: Array, coef: Array) -> Array:
    """Of a matrix-free problem, from the two parts of `params`."""
    basis, columns = reduced.basis, reduced.columns
    level = basis.active[0] * (level + dot(coef, columns.centre))
    spread = xp.broadcast_to(basis.active[1:] * columns.spread, coef.shape)
    return xp.concatenate([level[..., None], coef * spread], axis=-1)


@jit()
def closest_theta(reduced: Reduced, Z: Array, shares: Array, eta: Array) -> Array:
    """For each vector along the last axis of `eta` (..., n)."""
    # The Gram matrix is singular if only the penalty makes the problem well posed.
    jitter = epsilon(eta) ** 0.75 * xp.eye(len(reduced.gram), dtype=eta.dtype)
    moments = dot(eta * xp.broadcast_to(shares, eta.shape), Z.astype(eta.dtype))
    return cholesky_solve(cholesky(reduced.gram + jitter), moments)
