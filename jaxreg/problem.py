"""A regression problem as the caller posed it, and its objective."""

from functools import partial

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.blocks import to_device
from jaxreg.compiling import jit
from jaxreg.family import Family
from jaxreg.firth import Jeffreys
from jaxreg.linalg import dot, dot_t, epsilon
from jaxreg.penalties import Penalty
from jaxreg.sharding import beside_rows, mesh_of, row_of
from jaxreg.tracing import Array, detach, pytree, replace, static
from jaxreg.views import Stored


@pytree
class Census:
    """What a few rows cannot tell of the many that they stand in for. Weights of 0 do not count.

    Attributes:
        concentration, least_share: Σ s² and min s, over the rows' shares s of the weight.
        log_weights: Σ log w.
        least_loss: The mean of the least loss that any η gives each row.
    """

    count: Array
    concentration: Array
    least_share: Array
    log_weights: Array
    least_loss: Array


@pytree
class Problem:
    """Data, family and penalty.

    Throughout the core, `params` (..., p + 1) holds a level and then the coefficients, with
    η = level + (X − shift) · coef + offset for a `shift` near the column means.

    Attributes:
        X: (n, p), perhaps `Stored`.
        y: (n, targets). A joint family's targets are its classes, and y is one-hot.
        weights: (n,).
        offset: (n, 1) or (n, targets).
        origin: (p,) What was subtracted from the columns, to keep digits that X could not hold.
        init: (targets, p + 1) The intercept and coefficients to start from, or None.
        dtype: The precision of the solvers. Concrete data may be held in a higher one.
        census: If these rows only have the moments of the real ones, which came in batches.
        is_matrix_free: X, which is unformed, is only multiplied by, and nothing is factored.
        free_columns: Then at most so many columns go unpenalised.
    """

    X: Array
    y: Array
    weights: Array
    offset: Array
    origin: Array
    penalty: Penalty
    init: Array | None
    family: Family = static()
    intercept: bool = static()
    firth: bool = static()
    dtype: np.dtype = static()
    census: Census | None = None
    is_matrix_free: bool = static(default=False)
    free_columns: int = static(default=0)

    @property
    def is_wide(self) -> bool:
        return self.X.shape[1] > self.X.shape[0]

    @property
    def classes(self) -> int:
        """How many targets one loss couples."""
        return self.y.shape[1] if self.family.is_joint else 1


def problem_on_device(problem: Problem) -> Problem:
    if problem.X is not None:
        problem = replace(problem, X=to_device(problem.X, problem.dtype))
    return aligned_with_rows(jax.tree.map(lambda leaf: to_device(leaf, problem.dtype), problem))


def aligned_with_rows(problem: Problem) -> Problem:
    """If X is spread over devices, so is all else that has an entry for each row."""
    X, y, weights, offset = problem.X, problem.y, problem.weights, problem.offset
    if not mesh_of(X):
        return problem
    y, weights, offset = (beside_rows(X, array) for array in (y, weights, offset))
    return replace(problem, y=y, weights=weights, offset=offset)


@jit()
def shares_of(weights: Array) -> Array:
    """The weights scaled to sum to 1, without overflow."""
    scaled = weights / xp.stop_gradient(weights.max())
    return scaled / scaled.sum()


def count_rows(weights: Array, census: Census | None) -> Array:
    return (weights > 0).sum() if census is None else census.count


def counted_response(problem: Problem) -> tuple[Array, Array]:
    """y and the offset. A quadratic loss has it all in y.

    Rows of weight zero may hold anything, and a loss may be NaN at 0, so they copy a real row.
    """
    counted, real = problem.weights[:, None] > 0, problem.weights.argmax()
    if problem.family.is_quadratic:
        y, offset = (xp.where(counted, a, 0) for a in (problem.y, problem.offset))
        return y - offset, xp.zeros_like(offset)
    y, offset = (xp.where(counted, a, row_of(a, real)[None]) for a in (problem.y, problem.offset))
    return y, offset


def is_valid_lam(lams: Array) -> Array:
    return (lams >= 0) & (lams < np.inf)


@jit()
def least_lam(lams: Array) -> Array:
    return xp.where(is_valid_lam(lams), lams, 1).min()


def mean_lam(family: Family, lam: Array, total_weight: Array) -> Array:
    """The λ that goes with the weighted mean of the loss, which is what the solvers minimise."""
    return lam / total_weight if family.is_quadratic else lam


def rounding_noise(origin: Array, mean: Array, variance: Array) -> Array:
    """The spread that rounding alone gives each column; it follows the uncentred size."""
    size = xp.abs(mean) + xp.sqrt(variance)
    return 2 * (epsilon(mean) * size + np.finfo(np.float64).eps.item() * xp.abs(origin))


def penalty_scale(standardize: bool, intercept: bool, variance: Array, noise: Array) -> Array:
    """The scale on which each column is penalised."""
    if not standardize:
        return xp.ones_like(variance)
    constant = variance <= noise**2
    # Beside an intercept a constant column is redundant, and any penalty sets it to zero.
    # Without one it plays the intercept's part, and its scale of 0 leaves it free.
    return xp.where(constant, float(intercept), xp.sqrt(xp.where(constant, 1, variance)))


def _finite(array: Array) -> Array:
    """Rows of weight zero may hold NaN, and count as deleted."""
    return xp.where(xp.isfinite(array), array, 0)


def column_summary(problem: Problem, shift: Array) -> tuple[Array, Array, Array, Array]:
    """X − shift, its weighted mean, and each column's rounding noise and penalty scale."""
    shares = problem.weights / problem.weights.sum()
    X = problem.X - shift
    if isinstance(X, Stored):
        mean = X.column_totals(xp.positive, shares)
        variance = (X.column_totals(xp.square, shares) - mean**2).clip(min=0)
    else:
        X = _finite(X)
        mean = dot(shares, X)
        variance = (shares[:, None] * (X - mean) * (X - mean)).sum(0)
    noise = rounding_noise(problem.origin, shift + mean, variance)
    scale = penalty_scale(problem.penalty.standardize, problem.intercept, variance, noise)
    return X, mean, noise, scale


def objective(
    params: Array, problem: Problem, lams: Array, shift: Array, transform: Array | None
) -> Array:
    """The mean loss plus the penalty, summed over `params` (L, targets, p + 1).

    The solvers minimise this in other coordinates; this form is differentiable in every input.
    Firth's penalty needs the `transform` of a basis, in which its determinant is well conditioned.
    """
    X, _, _, scale = column_summary(problem, shift)
    level, coef = params[..., :1], params[..., 1:]
    eta = level + dot_t(coef, X) + _finite(problem.offset).T[None]
    y, total = _finite(problem.y).T[None], problem.weights.sum()
    shares = problem.weights / total
    if not problem.family.has_exact_tails:  # a deleted row's loss may overflow, or be undefined
        loss, score = (f(*detach((eta, y))) for f in (problem.family.value, problem.family.score))
        is_kept, real = (shares > 0)[None, None] | xp.isfinite(loss + score), shares.argmax()
        eta, y = (xp.where(is_kept, a, row_of(a.T, real).T[..., None]) for a in (eta, y))
    loss = dot(problem.family.value(eta, y, 1), shares)
    if transform is not None:
        penalty = partial(
            Jeffreys(transform.any(axis=0), total).penalty, transform[:1] + dot(X, transform[1:])
        )
        loss = loss + jax.vmap(jax.vmap(penalty))(
            shares[None, None] * problem.family.curvature(eta, y)
        )
    return loss.sum() + total_penalty(params, problem, lams, scale)


def total_penalty(params: Array, problem: Problem, lams: Array, scale: Array) -> Array:
    weight = mean_lam(problem.family, lams, problem.weights.sum())
    return (weight * problem.penalty.value(params[..., 1:], scale)).sum()
