"""A basis for the coefficients in which the problem is small and well conditioned.

With coef = T θ, the columns of X T have unit size and are far from dependent, and the penalty is
diagonal. T has min(n, p) columns, so wide problems are solved in n dimensions. It does not depend
on λ. Two quick routes use a Gram matrix and say whether that was safe; the careful one uses QR.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg import design, host
from jaxreg.backend import xp
from jaxreg.blocks import to_device
from jaxreg.compiling import jit
from jaxreg.design import Moments
from jaxreg.lapack import cholesky, eigh
from jaxreg.linalg import (
    cholesky_solve,
    divide,
    dot,
    dot_t,
    epsilon,
    inverse_norm,
    norm,
    orthonormal,
    probe,
    t_dot,
)
from jaxreg.penalties import Diagonal, Penalty
from jaxreg.problem import penalty_scale, rounding_noise
from jaxreg.rank import MARGIN, factorisation_noise, row_space
from jaxreg.tracing import Array, pytree, static
from jaxreg.views import Scaling, Stored

# The largest condition number of a Gram matrix that leaves the promised digits, with room to spare.
_MAX_TALL_CONDITION = {np.dtype(np.float64): 1e6, np.dtype(np.float32): 1e2}
_MAX_WIDE_CONDITION = {np.dtype(np.float64): 1e7, np.dtype(np.float32): 1e2}


@pytree
class Columns:
    """What the routes need to know of each column; every array is (p,).

    Attributes:
        centre: Subtracted from X − shift: the mean, or −shift if there is no intercept.
        spread: The weighted root mean square about the centre.
        noise: The spread that rounding alone would give.
        scale: The scale on which the column is penalised.
    """

    centre: Array
    spread: Array
    noise: Array
    scale: Array
    diagonal: Diagonal
    intercept: bool = static()
    may_be_free: bool = static()


@pytree
class Kernel:
    """Wide data, through the eigenvectors of its n × n Gram matrix.

    Attributes:
        rows: (n, p) Centred and weighted, in the coordinates in which the penalty is ‖u‖².
        left, squares: (n, n), (n,) The eigenvectors and eigenvalues; 0 beyond the rank.
        roots: (n,) If `rows` is unformed it is only centred, and these are to weight it.
        spans: Only centring and weights of zero lower the rank.
    """

    rows: Array
    left: Array
    squares: Array
    columns: Columns
    roots: Array | None = None
    spans: bool = static(default=True)

    def combine(self, duals: Array) -> Array:
        """The combinations `duals` (..., n) of the rows."""
        if self.roots is None:
            return dot(duals, self.rows)
        weighted = duals * xp.broadcast_to(self.roots, duals.shape)
        return dot(weighted, self.rows) * compute_metric(self.columns)

    @jit()
    def to_params(self, theta: Array) -> Array:
        # In these units the duals have the size of the coefficients, and so cannot underflow.
        columns, unit = self.columns, xp.sqrt(self.squares[-1])
        duals = dot_t(divide(theta[..., 1:], divide(self.squares, unit)), self.left)
        coef = divide(divide(self.combine(duals), unit), columns.diagonal.root)
        level = columns.intercept * theta[..., 0] - dot(coef, columns.centre)
        return xp.concatenate([level[..., None], coef], axis=-1)


@pytree
class Basis:
    """The map from θ (k + 1,) to `params`. θ[0] is the level at the centre of the data.

    Attributes:
        source: `transform` (p + 1, k + 1), whose columns beyond the rank are zero; or what
            applies it, where forming it would cost more than the fit.
        penalty: (k + 1,) The penalty is Σ penalty · θ².
        active: (k + 1,) The columns of `transform` that are in use.
        units: (k + 1,) The length of the coefficients in each of them.
        blur: (k + 1,) The relative rounding error in each column of X T.
        unique: (2,) Whether the minimum is unique at λ = 0, and at λ > 0.
        doubt: The size of what float32 may have wrongly dropped, over the penalty factors.
    """

    source: Array | Kernel | Scaling
    penalty: Array
    active: Array
    units: Array
    blur: Array
    unique: Array
    doubt: Array

    @property
    def transform(self) -> Array:
        if not isinstance(self.source, Kernel):
            return self.source
        return self.source.to_params(np.eye(len(self.penalty))).T

    def to_params(self, theta: Array) -> Array:
        if isinstance(self.source, Kernel | Scaling):
            return self.source.to_params(theta)
        return dot_t(theta, self.source)

    def pull_back(self, gradient: Array) -> Array:
        """From a gradient in `params` to that in θ."""
        theta = xp.zeros((*gradient.shape[:-1], len(self.penalty)), gradient.dtype)
        return jax.vjp(self.to_params, theta)[1](gradient)[0]


@jit(3)
def describe(moments: Moments, origin: Array, penalty: Penalty, intercept: bool) -> Columns:
    variance, mean = moments.variance, moments.shift + moments.mean
    spread = xp.sqrt(variance if intercept else variance + mean**2)
    noise = rounding_noise(origin, mean, variance)
    scale = penalty_scale(penalty.standardize, intercept, variance, noise)
    may_be_free = not (penalty.factor is None and penalty.tikhonov is None) or (
        penalty.standardize and not intercept
    )
    centre = moments.mean if intercept else -moments.shift
    return Columns(
        centre, spread, noise, scale, penalty.diagonalise(scale, spread), intercept, may_be_free
    )


def _assemble(
    columns: Columns, vectors: Array, penalty: Array, unique: Any = None, doubt: Any = 0.0
) -> Basis:
    """A basis from `vectors` (p, k) in the penalty's diagonal coordinates."""
    slopes = columns.diagonal.to_coef(vectors)
    level = xp.pad(-dot(columns.centre, slopes), (1, 0), constant_values=float(columns.intercept))
    transform = xp.concatenate([level[None], xp.pad(slopes, ((0, 0), (1, 0)))])
    blur = epsilon(vectors) * norm(columns.diagonal.carry(columns.spread)[:, None] * vectors, 0)
    penalty, units, blur = xp.pad(xp.stack([penalty, norm(slopes, 0), blur]), ((0, 0), (1, 0)))
    unique = xp.full(2, True) if unique is None else unique
    active = (transform != 0).any(axis=0)
    return Basis(transform, penalty, active, units, blur, unique, xp.asarray(doubt, vectors.dtype))


def _rescaled_basis(columns: Columns, scales: Array, penalty: Array) -> Basis:
    """`_assemble` of the vectors diag(scales), without its p × p products where it can."""
    if columns.diagonal.transform is not None:
        return _assemble(columns, xp.diag(scales), penalty)
    level = xp.pad(-columns.centre * scales, (1, 0), constant_values=float(columns.intercept))
    units, blur = xp.pad(scales, (1, 0)), xp.pad(epsilon(scales) * columns.spread * scales, (1, 0))
    transform = xp.concatenate([level[None], xp.diag(units)[1:]])
    active, unique = (units != 0) | (level != 0), xp.full(2, True)
    return Basis(transform, xp.pad(penalty, (1, 0)), active, units, blur, unique, blur[0])


def centred_gram(moments: Moments, centre: Array) -> Array:
    """The weighted mean of (Xs − centre)(Xs − centre)ᵀ."""
    assert moments.gram is not None
    excess = moments.mean - centre
    return moments.gram - xp.outer(moments.mean, moments.mean) + xp.outer(excess, excess)


@jit(3)
def scaled_basis(
    columns: Columns, moments: Moments, ridge: Array, dtype: np.dtype
) -> tuple[Basis, Array, Array]:
    """For n ≥ p: only rescale the columns.

    Returns the basis, the Gram matrix (k, k) in it, and whether that matrix plus `ridge` times
    the penalty is well enough conditioned for `dtype`.
    """
    diagonal = columns.diagonal
    varies = columns.spread > columns.noise
    gram = xp.where(varies[:, None] & varies, centred_gram(moments, columns.centre), 0)
    gram = diagonal.from_columns(diagonal.from_columns(gram).T)
    unit = divide(1, xp.sqrt(xp.maximum(gram.diagonal(), 0)))
    gram = gram * unit[:, None] * unit
    penalty = (diagonal.root * unit) ** 2
    if not len(unit):  # the intercept alone
        return _rescaled_basis(columns, unit, penalty), gram, np.True_

    # Errors in the Gram matrix follow the size of the products that were summed, and a column
    # close to its own rounding noise must be left to the careful route.
    limit = _MAX_TALL_CONDITION[dtype]
    summed = xp.maximum(xp.sqrt(moments.squares), columns.spread)
    exposure = xp.maximum(summed, 16 * MARGIN * columns.noise * limit**0.5)
    factor = cholesky(gram + xp.diag(ridge * penalty + (unit == 0)))
    condition = inverse_norm(
        partial(cholesky_solve, factor), unit * diagonal.carry(varies * exposure)
    )
    is_safe = (condition <= limit) & ((unit > 0) | (ridge * diagonal.root > 0)).all()
    return _rescaled_basis(columns, unit, penalty), gram, is_safe


@jit()
def diagonal_basis(columns: Columns) -> Basis:
    """For products alone: rescale the columns, and leave their dependence to the penalty."""
    root, varies = columns.diagonal.root, columns.spread > columns.noise
    scales = xp.where(varies, divide(1, columns.spread), 0)
    level = xp.pad(-columns.centre * scales, (1, 0), constant_values=columns.intercept)
    active = xp.pad(varies, (1, 0), constant_values=columns.intercept)
    penalty, units = (xp.pad(array, (1, 0)) for array in ((root * scales) ** 2, scales))
    unique = xp.asarray([False, True]) & (varies | (root > 0)).all()
    blur = epsilon(scales) * (units > 0).astype(units.dtype)
    return Basis(Scaling(level, scales), penalty, active, units, blur, unique, 0 * blur[0])


def compute_metric(columns: Columns) -> Array:
    return xp.where(columns.spread > columns.noise, divide(1, columns.diagonal.root), 0)


def stored_kernel(columns: Columns, X: Stored, shares: Array, shift: Array) -> tuple[Kernel, Array]:
    """`factor_kernel` of concrete data in float64, with a diagonal penalty.

    Rows may repeat, since the careful route would have to form X.
    """
    rows, roots = design.shifted(X, shares, shift) - columns.centre, np.sqrt(np.asarray(shares))
    with np.errstate(all="ignore"):
        products = rows.row_products(np.asarray(compute_metric(columns))) * np.outer(roots, roots)
    left, squares = host.eigenpairs(products)
    rank = (squares > squares[-1] / _MAX_WIDE_CONDITION[squares.dtype]).sum()
    kept, rates, is_safe = _trim(columns, left, squares, rank)
    kernel = Kernel(rows, kept, rates, columns, roots, bool(rank == _full_rank(columns, shares)))
    dropped = left[:, : len(left) - rank]
    rest = norm(kernel.combine(dropped @ probe(dropped)))
    return kernel, is_safe & (rest <= 1e-11 * squares[-1] ** 0.5)


def _full_rank(columns: Columns, shares: Array) -> Array:
    """Centring and each weight of zero remove one dimension."""
    return (shares > 0).sum() - int(columns.intercept)


def factor_kernel(columns: Columns, X: Array, shares: Array, shift: Array) -> tuple[Kernel, Array]:
    """For p > n. Also returns whether a basis may be taken from it."""
    array = design.host_array(X, columns, shares, shift)
    if array is not None and columns.diagonal.transform is None:
        root = np.asarray(columns.diagonal.root)
        metric = 1 / np.where(root > 0, root, np.inf)
        shares, shift, centre = map(np.asarray, (shares, shift, columns.centre))
        rows = host.scaled(array, shares, shift, centre, metric)
        pairs = host.row_eigenpairs(rows)
    else:
        rows, pairs = _device_kernel(columns, to_device(X, X.dtype), shares, shift)
    left, squares, is_safe = _trim(columns, *pairs, _full_rank(columns, shares))
    return Kernel(rows, left, squares, columns), is_safe


@jit()
def _device_kernel(columns: Columns, X: Array, shares: Array, shift: Array) -> tuple[Array, Any]:
    rows = columns.diagonal.from_columns(design.factor(X, shares, shift, columns.centre))
    rows = rows * divide(1, columns.diagonal.root)
    return rows, eigh(dot_t(rows, rows))


@jit()
def _trim(columns: Columns, left: Array, squares: Array, rank: Array) -> tuple[Array, Array, Array]:
    diagonal = columns.diagonal
    kept = xp.arange(len(squares)) >= len(squares) - rank
    noise = MARGIN * norm(divide(diagonal.carry(columns.noise), diagonal.root))
    floor = xp.maximum(squares[-1] / _MAX_WIDE_CONDITION[squares.dtype], noise**2)
    is_safe = (~kept | (squares > floor)).all() & (diagonal.root > 0).all()
    is_safe = is_safe & (
        squares[-1] < np.finfo(squares.dtype).max * epsilon(squares) ** 2
    )  # to be inverted
    return xp.where(kept, left, 0), xp.where(kept, squares, 0), is_safe


@jit()
def kernel_basis(kernel: Kernel) -> Basis:
    """The right singular vectors."""
    penalty, metric = divide(1, kernel.squares), divide(1, kernel.columns.diagonal.root)
    vectors = metric[:, None] * t_dot(kernel.rows, kernel.left * penalty)
    return _assemble(kernel.columns, vectors, penalty, unique=xp.asarray([False, True]))


def unformed_basis(kernel: Kernel, shares: Array) -> tuple[Basis, Array]:
    """`kernel_basis` without its products, and the design Z in it, whose Gram matrix is I.

    It serves concrete data, with a diagonal penalty.
    """
    squares, left, shares = map(np.asarray, (kernel.squares, kernel.left, shares))
    penalty = np.pad(1 / np.where(squares > 0, squares, np.inf), (1, 0))
    active = np.r_[kernel.columns.intercept, squares > 0]
    blur = epsilon(squares) * squares[-1] * penalty
    basis = Basis(
        kernel, penalty, active, np.sqrt(penalty), blur, np.array([False, True]), 0 * blur[0]
    )
    roots = np.sqrt(np.where(shares > 0, shares, np.inf))[:, None]
    return basis, np.column_stack([np.full(len(left), active[0], left.dtype), left / roots])


def _principal(matrix: Array, noise: Array, metric: Array) -> tuple[Array, Array, Array, Array]:
    """Vectors T that span diag(metric)² · (row space), such that matrix · T has unit columns that
    are far from dependent and T / metric has orthogonal columns.

    Returns T (p, k), the squared lengths of T / metric, the rank and `RowSpace.doubt`.
    """
    space = row_space(matrix, noise, metric)
    vectors = metric[:, None] * space.vectors
    # A rotation to triangular form puts all the ill-conditioning into the columns' lengths.
    kept = xp.arange(vectors.shape[1]) < space.rank
    vectors = dot(vectors, orthonormal(dot(matrix, vectors).T) * kept)
    unit = divide(1, norm(dot(matrix, vectors), axis=0))
    return vectors * unit, unit**2, space.rank, space.doubt


@jit()
def careful_basis(columns: Columns, matrix: Array) -> Basis:
    """For any shape, rank and scaling, from the centred `design.factor`."""
    k, p = matrix.shape
    diagonal, dtype = columns.diagonal, matrix.dtype
    matrix = diagonal.from_columns(matrix)
    noise = diagonal.carry(columns.noise + factorisation_noise(columns.spread, k))
    is_free = diagonal.root == 0
    metric = divide(1, diagonal.root)

    if columns.may_be_free:
        # The free columns act as the intercept does: the others are centred on them.
        free, _, free_rank, free_dropped = _principal(matrix, noise, is_free.astype(dtype))
        fitted = dot(matrix, free)
        unused = xp.arange(free.shape[1]) >= free_rank
        factor = cholesky(t_dot(fitted, fitted) + xp.diag(unused.astype(dtype)))
        explained = xp.zeros((p, free.shape[1]), dtype)
        remainder = matrix
        for _ in range(2):  # as in any centring, the second pass removes the rounding of the first
            explained = explained + cholesky_solve(factor, t_dot(remainder, fitted))
            remainder = matrix - dot_t(fitted, explained)
        inherited = norm(explained * norm(noise[:, None] * free, axis=0))
        vectors, penalty, rank, dropped = _principal(remainder, noise + inherited, metric)
        vectors = vectors - dot(free, t_dot(explained, vectors))
        vectors = free + xp.where(unused, xp.roll(vectors, free_rank, axis=1), 0)
        penalty = xp.where(unused, xp.roll(penalty, free_rank), 0)
        unique = xp.stack([free_rank + rank == p, free_rank == is_free.sum()])
        dropped = dropped + free_dropped
    else:
        vectors, penalty, rank, dropped = _principal(matrix, noise, metric)
        unique = xp.stack([rank == p, np.True_])
    if k < p:  # if only centring lowers the rank, nothing real was dropped
        dropped = dropped * (
            vectors.any(axis=0).sum() < matrix.any(axis=1).sum() - columns.intercept
        )
    # The residuals may correlate with it by three times what chance would give.
    doubt = xp.where((is_free & (dropped > 0)).any(), np.inf, 3 * norm(dropped * metric**2))
    return _assemble(columns, vectors, penalty, unique, doubt if dtype == np.float32 else 0.0)
