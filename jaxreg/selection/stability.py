"""Reject the spurious minima that least-squares scores have on ill-posed problems.

Beyond the last direction that carries signal the score is nearly flat in log λ, while the variance
of the coefficients grows without bound. Noise in a few more directions then moves the global
minimum by decades. So a local minimum or a plateau at a larger λ is preferred, unless an F test
shows that the directions it discards carry signal.
"""

import numpy as np

from jaxreg.backend import xp
from jaxreg.basis import Kernel
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, dot_t
from jaxreg.problem import count_rows
from jaxreg.reduction import Reduced
from jaxreg.solution import solver_lams
from jaxreg.spectrum import Spectrum
from jaxreg.tracing import Array

# The bound on the p-value is about 10 times too large, so exp(-5) is a level of about 0.001.
_MAX_THRESHOLD = 5.0
# Mean variance inflation factors. Up to the first, the global minimum is always kept. Beyond the
# second, the threshold rises to its maximum even if the signal is weak.
_HARMLESS_INFLATION, _SEVERE_INFLATION = 5.0, 1e6


@jit()
def find_stable_minimum(
    reduced: Reduced, spectrum: Spectrum, weights: Array, lams: Array, scores: Array
) -> Array:
    """Return the index into `lams` of the λ to use, for each column of `scores` (L, columns).

    `lams` is a default grid, which rises, and `spectrum` is anchored at 0.
    """
    kept, lost = spectrum.shrinkage(solver_lams(reduced, lams))
    indices = xp.arange(len(lams))[:, None]
    lowest = scores.min(axis=0)
    best = xp.where(scores <= lowest[None], indices, 0).max(axis=0)

    variances = kept**2 * (spectrum.rates > 0)[None]
    inflation = divide(dot(variances, _compute_inflation(reduced, spectrum)), variances.sum(1))
    inflation = inflation[best]
    # If the fit explains little, one real direction is much of the signal: demand less of it.
    signal_to_noise = xp.maximum(divide(scores[-1], lowest), inflation / _SEVERE_INFLATION)
    odds = xp.minimum(inflation / _HARMLESS_INFLATION, signal_to_noise)
    threshold = xp.minimum(xp.log(xp.maximum(odds, 1)), _MAX_THRESHOLD)

    null_df = count_rows(weights, reduced.census) - reduced.basis.active.sum()
    null_df = null_df.astype(lost.dtype)
    residual_df = null_df + lost.sum(1)
    # Near interpolation the test against `best` has no power. So each λ is also tested against
    # the λ that leaves half of its residual degrees of freedom.
    halfway = (residual_df[None] <= residual_df[:, None] / 2).sum(1) - 1
    significance = xp.maximum(
        _compute_significance(scores, lost, null_df, best[None]),
        _compute_significance(scores, lost, null_df, xp.maximum(halfway[:, None], best[None])),
    )
    is_stable = _find_flat_points(scores) & (significance < threshold[None])
    return xp.maximum(best, xp.where(is_stable, indices, 0).max(axis=0))


def _compute_inflation(reduced: Reduced, spectrum: Spectrum) -> Array:
    """(k,) The variance inflation factor of each direction: 1 if the columns are orthogonal."""
    columns = reduced.columns
    if isinstance(reduced.basis.source, Kernel):  # the directions would take n × p numbers
        return xp.median(divide(columns.spread, columns.diagonal.root)) ** 2 * spectrum.rates
    directions = spectrum.rotate(reduced.basis.transform[1:])
    return ((columns.spread[:, None] * directions) ** 2).sum(0)


def _find_flat_points(scores: Array) -> Array:
    """(L, columns) The mask of local minima of the score, and of its positive slope in log-log."""
    is_minimum = _find_local_minima(scores, np.inf)
    slopes = xp.asarray(xp.gradient(xp.log(scores), axis=0))
    return is_minimum | ((slopes > 0) & _find_local_minima(slopes, -np.inf))


def _find_local_minima(values: Array, boundary: float) -> Array:
    padded = xp.pad(values, ((1, 1), (0, 0)), constant_values=boundary)
    return (values <= padded[:-2]) & (values <= padded[2:])


def _compute_significance(scores: Array, lost: Array, null_df: Array, reference: Array) -> Array:
    """(L, columns) Minus the log p-value of each score's excess over that at index `reference`.

    If the directions between the two λ hold only noise, the residual sum of squares at `reference`
    and its increase are weighted sums of χ² variables, with weights `lost`². Their ratio is about
    F distributed, with Satterthwaite's degrees of freedom; this is Chernoff's bound on its tail.
    """
    indices, squares = xp.arange(len(scores))[:, None], lost**2
    residual_df, expected_rss = null_df + lost.sum(1), null_df + squares.sum(1)
    gram = null_df + dot_t(squares, squares)
    increase = expected_rss[indices] - expected_rss[reference]
    variance = gram[indices, indices] - 2 * gram[indices, reference] + gram[reference, reference]
    numerator_df = divide(increase**2, variance).clip(1, lost.shape[1])
    denominator_df = divide(expected_rss[reference] ** 2, gram[reference, reference]).clip(min=1)

    score_ratio = scores / xp.take_along_axis(scores, reference, axis=0)
    rss_ratio = score_ratio * (residual_df[indices] / residual_df[reference]) ** 2
    statistic = xp.maximum(divide((rss_ratio - 1) * expected_rss[reference], increase), 1)
    total_df = numerator_df + denominator_df
    pooled = xp.log1p(numerator_df * (statistic - 1) / total_df)
    return (total_df * pooled - numerator_df * xp.log(statistic)) / 2
