"""The covariance of the parameters, held as a factor so that it keeps its digits."""

from collections.abc import Callable

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_sequential,
    map_vectorized,
)
from jaxreg.blocks import fold_rows, map_rows, sum_rows
from jaxreg.clusters import Clustering, Clusters
from jaxreg.compiling import jit
from jaxreg.identification import Ambiguity
from jaxreg.lapack import solve_lower
from jaxreg.linalg import divide, dot, dot_t, epsilon, gram_root, norm, t_dot, tall_t_dot
from jaxreg.tracing import Array, pytree, static

COV_TYPES = ("classical", "hc0", "hc1", "hc2", "hc3", "cluster")


@pytree
class Sampling:
    """How the caller says that the rows were sampled.

    Attributes:
        cov_type: One of `COV_TYPES`, or "auto" if `is_likelihood` is traced: then it is
            "classical" where that holds, and "hc1" elsewhere.
        is_likelihood: () Whether the loss is a log likelihood of this data. None means True.
    """

    clusters: Clustering | None
    cov_type: str = static()
    is_likelihood: Array | None = None


@pytree
class Covariance:
    """scale² · F M Fᵀ for each target, over the level at the centre of X and the coefficients.

    F Fᵀ is the inverse of the penalised information per unit of weight. The methods take `rows`
    (q, p + 1), and describe rows · params; they give NaN for a row that is not identified.

    Attributes:
        factor: F, (1 or targets, p + 1, k + 1).
        middle: M, (1 or targets, k + 1, k + 1); None for the identity.
        scale, is_unique: (targets,).
        ambiguity: None if every target's fit is unique.
        variance_floor: (targets,) Of a cluster-robust M: a variance uᵀ M u along a unit vector u
            is rounding error or negative unless it exceeds this, and is then reported as NaN.
    """

    factor: Array
    middle: Array | None
    scale: Array
    is_unique: Array
    ambiguity: Ambiguity | None
    variance_floor: Array | None = None

    def _whiten(self, rows: Array) -> Array:
        return dot(rows, self.factor.swapaxes(0, 1)).swapaxes(0, 1)

    def _each(self, function: Callable[..., Array], whitened: Array) -> tuple[Array, Array]:
        """`function(A, M)` for each F and M, with the rows of A = rows · F scaled to length 1.

        Also returns their lengths times `scale`, (targets, q).
        """
        lengths = norm(xp.stop_gradient(whitened))
        units = divide(whitened, lengths[..., None])
        if self.middle is not None and len(units) < len(self.middle):
            found = map_sequential(lambda middle: function(units[0], middle), self.middle)
        else:
            found = map_vectorized(function, units, self.middle)
        return found, self.scale[:, None] * lengths

    def is_identified(self, rows: Array) -> Array:
        if self.ambiguity is None:
            return xp.ones((len(self.scale), len(rows)), bool)
        terms = len(self.ambiguity.scale) + 1
        by_class = xp.stop_gradient(rows).reshape(len(rows), terms, -1)
        each = map_vectorized(self.ambiguity.is_identified, xp.moveaxis(by_class, 2, 0))
        return self.is_unique[:, None] | each.all(0)[None]

    def _intercept_rows(self, centre: Array) -> Array:
        classes = self.factor.shape[1] // (len(centre) + 1)
        return parameter_rows(centre, classes, 1)

    def parameters_identified(self, centre: Array) -> Array:
        """`is_identified` of `parameter_rows`, which would be too large for many columns."""
        first = self.is_identified(self._intercept_rows(centre))
        is_known = (
            xp.ones(len(centre), bool) if self.ambiguity is None else ~self.ambiguity.dependent
        )
        slopes = self.is_unique[:, None] | xp.repeat(is_known, first.shape[1])[None]
        return xp.concatenate([first, slopes], axis=1)

    def _is_degenerate(self, variances: Array, lengths: Array) -> Array:
        """Compare the `variances` (targets, q) of unit vectors with `variance_floor`."""
        if self.variance_floor is None:
            return xp.zeros(variances.shape, bool)
        # A row of length 0 is a constant, such as a prediction at 0 without an intercept.
        is_constant = (lengths == 0) & (self.scale > 0)[:, None]
        return ~(variances > self.variance_floor[:, None]) & ~is_constant

    def _deviations(self, whitened: Array, is_identified: Array) -> Array:
        variances, lengths = self._each(lambda A, M: (_times(A, M) * A).sum(-1), whitened)
        is_zero = variances <= 0
        roots = xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, variances)))
        is_valid = is_identified & ~self._is_degenerate(variances, lengths)
        return xp.where(is_valid, lengths * roots, np.nan)

    @jit()
    def deviations(self, rows: Array) -> Array:
        """The standard errors, (targets, q)."""
        return self._deviations(self._whiten(rows), self.is_identified(rows))

    def parameter_deviations(self, centre: Array) -> Array:
        """`deviations` of `parameter_rows`."""
        first = self._whiten(self._intercept_rows(centre))
        whitened = xp.at(self.factor)[:, : first.shape[1]].set(first)
        return self._deviations(whitened, self.parameters_identified(centre))

    @jit()
    def matrix(self, rows: Array) -> Array:
        """The covariance matrices, (targets, q, q)."""
        products, lengths = self._each(lambda A, M: dot_t(_times(A, M), A), self._whiten(rows))
        variances = products.diagonal(axis1=1, axis2=2)
        known = self.is_identified(rows) & ~self._is_degenerate(variances, lengths)
        products = (products + products.mT) / 2 * (lengths[:, :, None] * lengths[:, None])
        return xp.where(known[:, :, None] & known[:, None], products, np.nan)

    @jit()
    def distance(self, rows: Array, differences: Array) -> Array:
        """dᵀ V⁻¹ d for the `differences` d (targets, q); NaN if their covariance V is singular."""
        eps = epsilon(self.factor)

        def inverse_root(A: Array, M: Array | None) -> tuple[Array, Array]:
            outer, inner = gram_root(A, M)
            is_regular = xp.abs(outer.diagonal()).min() > 16 * len(A) * eps
            is_regular = is_regular & (
                inner.diagonal().min() > eps ** (1 / 3) * inner.diagonal().max()
            )
            root = solve_lower(inner, solve_lower(outer, xp.eye(len(A), dtype=A.dtype)))
            return xp.where(is_regular, root, np.nan), inner.diagonal().min() ** 2

        (roots, pivots), lengths = self._each(inverse_root, self._whiten(rows))
        is_valid = self.is_identified(rows) & ~self._is_degenerate(pivots[:, None], lengths)
        whitened = (roots * (differences / lengths)[:, None]).sum(-1)
        return xp.where(is_valid.all(-1), (whitened**2).sum(-1), np.nan)


def parameter_rows(centre: Array, classes: int = 1, terms: int | None = None) -> Array:
    """The matrix from the level at `centre` and the coefficients to the intercept and them.

    With `terms`, only the rows of the first so many.
    """
    size = len(centre) + 1
    rows = xp.at(xp.eye(terms or size, size, dtype=centre.dtype))[0, 1:].set(-centre)
    return rows if classes == 1 else xp.kron(rows, xp.eye(classes, dtype=centre.dtype))


def _times(A: Array, M: Array | None) -> Array:
    return A if M is None else dot(A, M)


@jit()
def class_log_odds(covariance: Covariance, rows: Array, eta: Array) -> tuple[Array, Array]:
    """Each class's log odds against all the others at `eta` (n, classes), and their errors."""
    class_count = eta.shape[1]
    is_own = xp.eye(class_count, dtype=bool)[None]

    def block(rows: Array, _: Array, eta: Array) -> Array:
        rivals = xp.where(is_own, -np.inf, eta[:, None])
        log_odds, slopes = eta - xp.logsumexp(rivals, axis=2), is_own - xp.softmax(rivals, axis=2)
        gradients = rows[:, None, :, None] * slopes[:, :, None]
        deviations = covariance.deviations(gradients.reshape(eta.size, -1))[0]
        return xp.stack([log_odds, deviations.reshape(eta.shape)], axis=1)

    if not len(rows):
        return eta, eta
    found = map_rows(block, rows, rows[:, 0], eta, depth=class_count**2 * rows.shape[1])
    return found[:, 0], found[:, 1]


def leverage_gap(leverage: Array) -> Array:
    """1 − leverage, and NaN for a row that the fit passes through whatever its y."""
    return xp.where(1 - leverage > epsilon(leverage) ** (2 / 3), 1 - leverage, np.nan)


@pytree
class Meat:
    """The sum of the outer products of the rows' gradients: scale² · `middle`, for each target.

    Attributes:
        rounding_error: (targets,) With clusters, a bound on the rounding error of `middle`.
        total_score_squared: (targets,) With clusters, the squared norm of the sum of all gradients,
            in the units of `middle`. Without a penalty it is the solver's squared error.
        cluster_counts: (k,) The number of clusters in each cluster variable.
    """

    middle: Array
    scale: Array
    rounding_error: Array | None = None
    total_score_squared: Array | None = None
    cluster_counts: Array | None = None

    def __add__(self, other: Meat) -> Meat:
        scale = xp.maximum(self.scale, other.scale)
        parts = (divide(m.scale, scale)[:, None, None] ** 2 * m.middle for m in (self, other))
        return Meat(sum(parts), scale)


@jit()
def robust_meat(
    sampling: Sampling, Z: Array, scores: Array, curvatures: Array, shares: Array, roots: Array
) -> Meat:
    """In the coordinates `roots` (1 or targets, k, k), in which the information is I.

    Args:
        scores, curvatures: (n, targets or classes) Times each row's share of the weight.
    """
    clusters, cov_type, size = sampling.clusters, sampling.cov_type, roots.shape[-1]
    by_target = scores.reshape(len(Z), -1, size // Z.shape[1])
    scale = xp.abs(xp.stop_gradient(by_target)).max((0, 2))

    def one_target(target: Array) -> tuple[Array, ...]:
        root = roots[xp.minimum(target, len(roots) - 1)]

        def gradients(Z: Array, shares: Array, scores: Array, curvatures: Array) -> Array:
            scores = (shares > 0)[:, None] * scores
            if scores.shape[1] > 1:
                return dot((scores[:, :, None] * Z[:, None]).reshape(len(Z), -1), root)
            U = dot(Z, root)
            if cov_type in ("hc2", "hc3"):
                gap = leverage_gap(curvatures * (U * U).sum(-1))[:, None]
                scores = scores / (xp.sqrt(gap) if cov_type == "hc2" else gap)
            return scores * U

        def products(*block: Array) -> Array:
            each = gradients(*block)
            return tall_t_dot(each, each)

        rows = Z, shares, divide(by_target[:, target], scale[target]), curvatures[:, target]
        if clusters is None:
            return (sum_rows(products, *rows, depth=size),)
        return _compute_cluster_meat(clusters, gradients, rows, size)

    middle, *errors = map_sequential(one_target, xp.arange(len(scale)))
    if clusters is None:
        return Meat(middle, scale)
    return Meat(middle, scale, errors[0], errors[1], clusters.count_clusters(shares))


def _compute_cluster_meat(
    clustering: Clustering, gradients: Callable[..., Array], rows: tuple[Array, ...], size: int
) -> tuple[Array, Array, Array]:
    """Return `Meat`'s `middle`, `rounding_error` and `total_score_squared` for one target.

    As in R's `sandwich::vcovCL`, each partition has its own factor G / (G − 1).
    """
    shares = rows[1]

    def add_block(carry: tuple[Array, Array], *block: Array) -> tuple[Array, Array]:
        each = gradients(*block[:-1])
        return xp.accumulate_segments(carry[0], block[-1], each), carry[1] + (each * each).sum(0)

    def sum_by_cluster(clusters: Clusters) -> tuple[Array, Array]:
        zeros = xp.zeros((clusters.size, size), shares.dtype)
        return fold_rows(
            add_block, (zeros, xp.zeros_like(zeros[0])), *rows, clusters.index, depth=size
        )

    middle = magnitude = 0
    for sign, clusters in zip(clustering.signs, clustering.partitions, strict=True):
        sums, row_squares = sum_by_cluster(clusters)
        count = clusters.are_counted(shares).sum()
        term = t_dot(sums, sums) * xp.where(count > 1, divide(count, count - 1), np.nan)
        middle, magnitude = middle + sign * term, magnitude + term.diagonal()
    # The unclustered squares set the scale where the sums in every cluster cancel.
    rounding_error = 32 * epsilon(sums) * (magnitude + row_squares).max()
    return middle, xp.stop_gradient(rounding_error), xp.stop_gradient((sums.sum(0) ** 2).sum())
