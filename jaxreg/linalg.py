"""Matrix products at full precision, and the linear algebra that the solvers share."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from jax import lax

from jaxreg.backend import xp
from jaxreg.backend.modes import FLOAT32, FLOAT64, working_dtype
from jaxreg.compiling import jit
from jaxreg.lapack import cholesky, eigh, qr, solve_lower, triangularize
from jaxreg.lapack import cholesky_solve as cholesky_solve
from jaxreg.lapack import invert_upper as invert_upper
from jaxreg.sharding import row_of
from jaxreg.threads import multiply_in_parallel
from jaxreg.tracing import Array, pytree, static
from jaxreg.unformed import Unformed

_EPSILONS = {dtype: float(np.finfo(dtype).eps) for dtype in (FLOAT32, FLOAT64)}


def contract(a: Array, b: Array, axis_a: int, axis_b: int) -> Array:
    """Every product goes through here: by default a GPU would round float32 inputs to TF32."""
    if isinstance(b, Unformed):
        return xp.moveaxis(contract(b, a, axis_b, axis_a), 0, -1)
    if isinstance(a, Unformed):
        return _unformed_product(a, xp.moveaxis(b, axis_b, 0), axis_a == 0)
    if not xp.has_jax_array((a, b)):
        return _contract_in_numpy(a, b, axis_a % a.ndim, axis_b % b.ndim)
    shape: list[int] = []
    operands, axes = [], []
    for array, axis in ((a, axis_a % a.ndim), (b, axis_b % b.ndim)):
        # Under `vmap`, axes of length 1 would lead XLA to a kernel that is three times slower.
        units = [i for i, size in enumerate(array.shape) if size == 1 and i != axis]
        shape = shape + ([size for i, size in enumerate(array.shape) if i != axis])
        operands.append(lax.squeeze(array, units) if units else array)
        axes.append((axis - sum(i < axis for i in units),))
    numbers: Any = (tuple(axes), ((), ()))
    return lax.dot_general(operands[0], operands[1], numbers, lax.Precision.HIGHEST).reshape(shape)


def _contract_in_numpy(a: np.ndarray, b: np.ndarray, axis_a: int, axis_b: int) -> Array:
    """One matrix product. `np.matmul` would take one for each entry of the leading axes."""
    if axis_a != a.ndim - 1:
        a = a.transpose(*range(axis_a), *range(axis_a + 1, a.ndim), axis_a)
    if axis_b:
        b = b.transpose(axis_b, *range(axis_b), *range(axis_b + 1, b.ndim))
    outer_a, outer_b = a.shape[:-1], b.shape[1:]
    product = _multiply(
        a.reshape(math.prod(outer_a), len(b)), b.reshape(len(b), math.prod(outer_b))
    )
    return product.reshape(outer_a + outer_b)[()]


def _multiply(a: np.ndarray, b: np.ndarray) -> Array:
    """`dot` has a third of the overhead of `@`, but copies a block that is not contiguous."""
    return a.dot(b) if a.size + b.size < 4096 else multiply_in_parallel(a, b)


def _are_numpy_matrices(a: Array, b: Array) -> bool:
    return type(a) is np.ndarray and type(b) is np.ndarray and a.ndim <= 2 and b.ndim <= 2


@jit(2)
def _unformed_product(matrix: Unformed, vectors: Array, is_transposed: bool) -> Array:
    multiply = matrix.t_times if is_transposed else matrix.times
    return multiply(vectors.reshape(len(vectors), -1)).reshape(-1, *vectors.shape[1:])


def dot(a: Array, b: Array) -> Array:
    """a b, over the last axis of `a` and the first of `b`."""
    return _multiply(a, b) if _are_numpy_matrices(a, b) else contract(a, b, -1, 0)


def dot_t(a: Array, b: Array) -> Array:
    """a bᵀ, over the last axis of both."""
    return _multiply(a, b.T) if _are_numpy_matrices(a, b) else contract(a, b, -1, -1)


def t_dot(a: Array, b: Array) -> Array:
    """aᵀ b, over the first axis of both."""
    return _multiply(a.T, b) if _are_numpy_matrices(a, b) else contract(a, b, 0, 0)


def tall_t_dot(a: Array, b: Array) -> Array:
    """`t_dot` for matrices of many rows. XLA's CPU product is faster once aᵀ is written out."""
    return dot(xp.optimization_barrier(a.T), b)


def weighted_mean(shares: Array, y: Array) -> Array:
    """Of each column of y. Starting from a real row makes that of a constant column exact."""
    first = row_of(y, shares.argmax())
    return first + dot(shares, y - first[None])


def epsilon(array: Array) -> float:
    """That of the array's type, or of the working precision if NumPy has promoted the array."""
    return max(_EPSILONS[array.dtype], _EPSILONS[working_dtype()])


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, and 0 where the denominator is 0."""
    if type(denominator) is np.ndarray:
        if np.count_nonzero(denominator) == denominator.size:
            return numerator / denominator
    elif isinstance(denominator, np.generic) and denominator:
        return numerator / denominator
    zero = denominator == 0
    return xp.where(zero, 0, numerator / xp.where(zero, 1, denominator))


def norm(array: Array, axis: int = -1) -> Array:
    """The 2-norm, safe from overflow and underflow of the squares."""
    if type(array) is np.ndarray and array.dtype == FLOAT64:
        lengths = np.sqrt(np.vecdot(array, array, axis=axis))
        if np.count_nonzero((lengths > 1e-140) & (lengths < 1e140)) == lengths.size:
            return lengths
    largest = xp.abs(array).max(axis, keepdims=True, initial=0)
    return largest.squeeze(axis) * xp.sqrt((divide(array, largest) ** 2).sum(axis))


def probe(like: Array) -> Array:
    """A fixed vector as long as the last axis of `like`, unrelated to any data."""
    return _draw_probe(like.shape[-1], like.dtype)


@lru_cache(maxsize=8)
def _draw_probe(size: int, dtype: np.dtype) -> np.ndarray:
    vector = np.random.default_rng(0).standard_normal(size).astype(dtype)
    vector.flags.writeable = False
    return vector


def length(array: Array, axis: int = -1) -> Array:
    """The 2-norm of an array whose squares are known to be in range. It compiles faster."""
    return xp.sqrt(xp.vecdot(array, array) if axis == -1 else (array * array).sum(axis))


def inverse_norm(solve: Callable[[Array], Array], scale: Array) -> Array:
    """Estimate ‖S A⁻¹ S‖, with S = diag(scale), by two steps of the power method."""
    once = scale * solve(scale * probe(scale))
    return divide(length(scale * solve(scale * once)), length(once))


def lagrange_weights(nodes: Array, points: Array) -> Array:
    """(points, nodes) From values at the nodes to their polynomial at the points."""
    ratios = (points[:, None, None] - nodes[None, None]) / (nodes[:, None] - nodes[None])[None]
    return xp.where(np.eye(len(nodes), dtype=bool)[None], 1, ratios).prod(-1)


def gram_root(rows: Array, middle: Array | None = None) -> tuple[Array, Array]:
    """Two lower triangular factors, whose product L has L Lᵀ = rows · middle · rowsᵀ.

    The first is constant and holds the ill-conditioning of `rows`; the second is differentiable.
    """
    outer = triangularize(xp.stop_gradient(rows).T).T
    basis = solve_lower(outer, rows)
    return outer, cholesky(dot_t(basis if middle is None else dot(basis, middle), basis))


def pivoted_factor(matrix: Array) -> tuple[Array, Array]:
    """The R, with min(m, p) rows, and the column order of a column-pivoted QR."""
    _, upper, order = qr(matrix, pivoting=True)
    return upper, order


def orthonormal(columns: Array) -> Array:
    """An orthonormal basis of the span of `columns`, zero columns last.

    Sorted rows and pivoted columns keep Householder QR accurate row by row, so rows of wildly
    different size all keep their digits (Cox and Higham, 1998).
    """
    order = xp.argsort(-xp.abs(columns).max(axis=1))
    basis, _, _ = qr(columns[order], pivoting=True)
    return basis[xp.argsort(order)]


@pytree
class Pencil:
    """(A + t B)⁻¹ for every small t, as V diag(1 / (1 + t · rates)) Vᵀ.

    If it `is_rough`, the eigenproblem was solved in float32, which is quicker. Without `rates`
    it serves only t = 0.
    """

    vectors: Array
    rates: Array
    is_rough: bool = static()

    def solve(self, t: Array, rhs: Array) -> Array:
        """Apply the inverse to `rhs` (..., k), whose leading axes broadcast with `t`."""
        if self.rates is None:
            return dot_t(dot(rhs, self.vectors), self.vectors)
        divisors = xp.maximum(1 + t[..., None] * self.rates, epsilon(rhs))
        return dot_t(dot(rhs, self.vectors) / divisors, self.vectors)

    def error(self, t: Array) -> Array:
        """The relative error of `solve`: the rates are exact only to ε times the largest."""
        if self.rates is None:
            return xp.zeros_like(t)
        eps = epsilon(np.float32() if self.is_rough else self.rates)
        lowest, highest = t * self.rates[0], t * self.rates[-1]
        rounding = eps * len(self.rates) ** 0.5 * (xp.abs(lowest) + xp.abs(highest))
        return rounding / xp.clip(1 + xp.minimum(lowest, highest), eps**2, 1)


def factor_pencil(matrix: Array, slope: Array | None, *, is_rough: bool) -> Pencil:
    """Factor a positive definite A with a symmetric B. Without B, only t = 0 is served."""
    vectors = invert_upper(cholesky(matrix).T)
    if slope is None:
        return Pencil(vectors, None, is_rough)
    half = slope[:, None] * vectors if slope.ndim == 1 else dot(slope, vectors)
    whitened = t_dot(vectors, half)
    size = xp.abs(whitened).max()
    scaled = divide(whitened, size).astype(np.float32 if is_rough else matrix.dtype)
    rotation, rates = (part.astype(matrix.dtype) for part in eigh(scaled))
    return Pencil(dot(vectors, rotation), size * rates, is_rough)
