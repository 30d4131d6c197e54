"""Rows whose loss couples one η per class. Their curvature is a matrix, which autodiff applies.

θ is flat, one class after the other. In a pass the classes lie along the axis before the rows, so
that sums over them run on contiguous memory.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    cond,
    map_sequential,
    map_vectorized,
    scan,
)
from jaxreg.backend.modes import is_tracing
from jaxreg.backend.row_kernels import BLOCK_SIZE
from jaxreg.blocks import map_rows, sum_products, sum_rows
from jaxreg.linalg import dot, dot_t, t_dot
from jaxreg.objective import Rows
from jaxreg.tracing import Array, pytree
from jaxreg.unformed import Unformed

# The product of each row's matrix with a vector of its own; the vectors are (classes, n).
Bend = Callable[[Array], Array]


@pytree
class JointRows(Rows):
    """y, the offset, η and the scores are (n, classes)."""

    @property
    def classes(self) -> int:
        return self.y.shape[1]

    def _sum_at[T](self, theta: Array, term: Callable[..., T], *others: Array) -> T:
        """η is (B, classes, rows)."""

        def block(Z: Array, shares: Array, *columns: Array) -> T:
            offset, *rest = (column.reshape(len(Z), -1).T[None] for column in columns)
            return term(Z, shares, dot_t(self._by_class(theta), Z) + offset, *rest)

        arrays = (self.Z, self.shares, self.offset, self.y, *others)
        width = len(theta) * self.classes
        if is_tracing():
            return sum_products(block, *arrays, depth=4 * width)
        return sum_products(block, *arrays, depth=16 * width, rows=max(BLOCK_SIZE // width, 256))

    def evaluate(self, theta: Array) -> tuple[Array, Array]:
        def term(Z: Array, shares: Array, eta: Array, y: Array) -> tuple[Array, Array]:
            losses, scores = self._differentiate(eta, y, (0, 1), 1)
            return dot(losses[:, 0], shares), dot(shares[None, None] * scores, Z).reshape(
                theta.shape
            )

        return self._sum_at(theta, term)

    def expand(self, theta: Array) -> tuple[Array, Array, tuple[Array, Array, Array]]:
        eta = self.times(theta) + self.offset
        losses, score, curvature = self._differentiate(eta, self.y, (0, 1, 2))
        gradient = t_dot(self.shares[:, None] * score, self.Z).ravel()
        return dot(self.shares, losses[:, 0]), gradient, (eta, score, curvature)

    def shortfall(
        self, theta: Array, slack: Array, shifts: Array, base: Array, drift: Array, reach: Array
    ) -> Array:
        def term(Z: Array, shares: Array, eta: Array, y: Array, *rows: Array) -> Array:
            base, drift, reach = rows
            lost = base + drift * shifts[:, None, None] - slack * self.family.curvature(eta, y, 1)
            return dot(xp.maximum(lost, 0), shares * reach[0, 0]).sum(1)

        return self._sum_at(theta, term, base, drift, reach)

    def times(self, theta: Array) -> Array:
        return dot_t(self.Z, self._by_class(theta))

    def scatter(self, eta: Array, score: Array, curvature: Array, noise: Array) -> Array:
        terms = self.shares * xp.abs(score).max(1) * (1 + xp.abs(eta).max(1))
        return dot(terms, terms) / self.classes

    def centred(self, theta: Array) -> Array:
        by_class = self._by_class(theta)
        return (by_class - by_class.mean(-2, keepdims=True)).reshape(theta.shape)

    def own_derivatives(self, eta: Array) -> tuple[Array, Array]:
        score, probabilities = self._differentiate(eta, self.y.T[None], (1, 2), 1)
        return score, probabilities * (1 - probabilities)

    def hessian_times(self, theta: Array, rough: Array | None = None) -> Callable[[Array], Array]:
        """A `rough` product, which only steers a step, reuses the probabilities p.

        A row's matrix is diag(p) − p pᵀ, which ignores a shift of all classes. Shifting the row's
        own class to 0 keeps its p, which may be near 1, from being subtracted from 1.
        """
        if rough is None or isinstance(rough, Unformed):
            return super().hessian_times(theta, rough)
        y, shares = self.y.T[None].astype(rough.dtype), self.shares.astype(rough.dtype)
        probabilities = self.family.response(self.predictors(theta, rough), 1)
        weighted = probabilities * shares[None, None]

        def multiply(v: Array, lanes: slice) -> Array:
            def term(Z: Array, probabilities: Array, weighted: Array, y: Array) -> Array:
                change = dot_t(vectors, Z)
                change = change - xp.sum_products_over_classes(y.T, change)
                change = change - xp.sum_products_over_classes(probabilities.T, change)
                return dot(weighted.T * change, Z)

            vectors = self._by_class(v[lanes]).astype(rough.dtype)
            arrays = rough, probabilities[lanes].T, weighted[lanes].T, y.T
            if is_tracing():
                return term(*arrays)
            width = len(vectors) * self.classes
            return sum_rows(term, *arrays, depth=8 * width, rows=max(2 * BLOCK_SIZE // width, 256))

        def product(v: Array) -> Array:
            if is_tracing() or not v.any():
                return multiply(v, slice(None)).reshape(v.shape).astype(v.dtype)
            first, last = np.flatnonzero(v.any(axis=1))[[0, -1]]  # lanes that are done pass zeros
            lanes = slice(first, last + 1)
            return xp.at(xp.zeros_like(v))[lanes].set(multiply(v, lanes).reshape(v[lanes].shape))

        return product

    def _each_class[T](self, function: Callable[[Array, Array], T], bend: Bend, like: Array) -> T:
        """`function(a, W[a])` for each class a, with W the rows' matrices that `bend` applies."""
        classes = xp.arange(self.classes)

        def one_class(a: Array) -> T:
            return function(a, bend(xp.where(classes[:, None] == a, xp.ones_like(like), 0)))

        return map_sequential(one_class, classes)

    def assemble(self, bend_at: Callable[[Array, Array], Bend], *arrays: Array) -> Array:
        """The mean of W ⊗ z zᵀ, with each row's W from `bend_at` and two `arrays` (n, classes)."""
        size, dtype = self.classes * self.Z.shape[1], self.Z.dtype

        def term(Z: Array, shares: Array, first: Array, second: Array) -> Array:
            columns = xp.optimization_barrier(Z.T)

            def block(a: Array, b: Array, curvature: Array) -> Array:
                weights = (shares * curvature * xp.where(a == b, 0.5, 1)).astype(dtype)
                zeros = xp.zeros((len(columns),) * 2, dtype)
                return cond(b < a, lambda: zeros, lambda: dot(columns * weights[None], Z))

            def row(a: Array, curvatures: Array) -> Array:
                return map_sequential(
                    lambda pair: block(a, *pair), (xp.arange(self.classes), curvatures)
                )

            return self._each_class(row, bend_at(first.T, second.T), first.T)

        upper = sum_rows(term, self.Z, self.shares, *arrays).swapaxes(1, 2).reshape(size, size)
        return upper + upper.T

    def hessian(self, eta: Array, curvature: Array | None = None) -> Array:
        return self.assemble(self.bend, eta, self.y)

    def hessian_in(self, eta: Array, root: Array) -> Array:
        """rootᵀ `hessian` root, without the digits that forming the Hessian first would lose."""

        def term(Z: Array, shares: Array, eta: Array, y: Array) -> Array:
            U = dot_t(self._by_class(root.T), Z)
            bent = shares[None, None] * map_vectorized(self.bend(eta.T, y.T), U)
            return dot_t(U.reshape(len(U), -1), bent.reshape(len(U), -1))

        return sum_rows(term, self.Z, self.shares, eta, self.y, depth=self.classes * len(root))

    def kronecker_factors(self, eta: Array) -> tuple[Array, Array]:
        """A (classes, classes) and G (k, k), with the Hessian near A ⊗ G.

        Both are sums of products of two probabilities, so nothing cancels near a probability of 1.
        """
        probabilities = self.family.response(eta.T, 0)
        products = dot_t(probabilities * self.shares[None], probabilities)
        products = xp.where(xp.eye(self.classes, dtype=bool), 0, products)
        among = xp.diag(products.sum(1)) - products
        traces = (probabilities[1:] * xp.cumsum(probabilities[:-1], 0)).sum(0)
        return among, self.gram(traces / dot(self.shares, traces))

    def gauge(self, diagonal: Array) -> Array:
        sizes = xp.diag(self._by_class(diagonal).mean(0) / self.classes)
        return xp.tile(sizes, (self.classes, self.classes))

    def pulls(self, eta: Array, root: Array, pull: Array) -> tuple[Array, Array]:
        """The step in each row's η itself."""
        classes, k, dtype = self.classes, self.Z.shape[1], self.Z.dtype
        inverse = dot_t(root, root)
        blocks = inverse.reshape(classes, k, classes * k).astype(dtype)
        drift = self.times(dot(inverse, pull).astype(dtype))

        def steps(Z: Array, shares: Array, eta: Array, y: Array, drift: Array) -> Array:
            def reaches(block: Array) -> Array:
                return (dot(Z, block).reshape(len(Z), classes, k) * Z[:, None]).sum(-1).T

            reach = shares[None, None] * map_sequential(reaches, blocks).astype(eta.dtype)
            hat = map_vectorized(self.bend(eta.T, y.T), reach)
            first = (reach * self.family.score(eta, y).T[None]).sum(1) + shares[None] * drift.T
            step = solve_each(xp.eye(classes, dtype=eta.dtype)[..., None] - hat, first)
            return xp.concatenate([step, hat.trace()[None]]).T

        found = map_rows(
            steps, self.Z, self.shares, eta, self.y, drift, depth=classes * max(k, 4 * classes)
        )
        return found[:, :-1], found[:, -1]

    def left_out(self, eta: Array, pulls: Array) -> Array:
        return eta + pulls


def solve_each(matrices: Array, rhs: Array) -> Array:
    """Gauss–Jordan on (m, m, n) and (m, n). LAPACK would take the n small systems one by one.

    They are I − hat, with the hat matrix's eigenvalues in [0, 1), and so are not pivoted.
    """

    def eliminate(table: Array, index: Array) -> tuple[Array, None]:
        row = table[index] / table[index, index][None]
        return xp.at(table - table[:, index][:, None] * row[None])[index].set(row), None

    table = xp.concatenate([matrices, rhs[:, None]], axis=1)
    return scan(eliminate, table, xp.arange(len(rhs)))[0][:, -1]


def of_target(rows: Rows, target: Array = 0) -> Rows:
    """From y and an offset with a column per target, those of one loss."""
    if rows.family.is_joint:
        offset = xp.broadcast_to(rows.offset, rows.y.shape)
        return JointRows(rows.Z, rows.y, rows.shares, offset, None, rows.family)
    offset = rows.offset[:, target if rows.offset.shape[1] > 1 else 0]
    return Rows(rows.Z, rows.y[:, target], rows.shares, offset, rows.prior, rows.family)


def pin_classes(params: Array, is_penalised: Array) -> Array:
    """Shift `params` (classes, ...) as they are reported: to a sum of 0, or a first class of 0."""
    return params - xp.where(is_penalised, params.mean(0), params[0])[None]
