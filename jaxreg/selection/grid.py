"""The default grid of λ, and the best point of a curve of scores."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, epsilon
from jaxreg.reduction import Reduced
from jaxreg.selection.scoring import Curve
from jaxreg.spectrum import Spectrum
from jaxreg.tracing import Array, is_traced, pytree

_DECADES = 22  # a wider spectrum gets more points
_WINDOW = 7  # scores through which a polynomial is drawn


def default_lams(reduced: Reduced, spectrum: Spectrum | None) -> Array:
    """Evenly spaced in log λ, from where the penalty does nothing to where it leaves nothing."""
    low, high = _ends(reduced, spectrum)
    count = 32 if spectrum is None else 100 if reduced.family.is_quadratic else 50
    spans = (high - low) / np.log(10) / _DECADES
    if is_traced(low):
        return xp.exp(xp.linspace(low, high, count))
    count = count * int(np.ceil(spans))
    return np.exp(np.linspace(float(low), float(high), count)).astype(low.dtype)


@jit()
def _ends(reduced: Reduced, spectrum: Spectrum | None) -> tuple[Array, Array]:
    """Logarithms. A direction is halved at a λ of 1 / rate, times half the loss's curvature."""
    rates = reduced.basis.penalty if spectrum is None else spectrum.rates
    family, eps = reduced.family, epsilon(rates)
    fastest = xp.where(rates.max() > 0, rates.max(), 1)
    slowest = xp.where(rates > 0, rates, fastest).min()
    below, above = eps**0.375, 1e4
    unit = reduced.total_weight if family.is_quadratic else reduced.null.curvature / 2
    if spectrum is None:
        # The columns stand in for the directions. Products get slow as λ falls, so the grid ends
        # where a typical column is all but free.
        fastest = xp.nan_to_num(xp.nanmedian(xp.where(rates > 0, rates, np.nan)), nan=1)
        below, above = 1e-3, 1e3
    elif family.is_quadratic:
        # The less noise there is beside the signal, the less shrinkage is best.
        explained = (spectrum.rotate(reduced.cross) ** 2).sum(1)
        noise = 1 - divide(explained, reduced.scale**2)
        has_residuals = reduced.basis.unique[0] | (noise > eps**0.5)
        margin = xp.where(has_residuals, noise * divide(reduced.resolution, reduced.scale) ** 2, 1)
        below = xp.clip(margin.min() / 100, eps**0.75, below)
    limits = np.log([np.finfo(rates.dtype).tiny, np.finfo(rates.dtype).max]) * 0.97
    ends = (
        xp.log(unit)
        + xp.stack([xp.log(below), np.log(above)])
        - xp.log(xp.stack([fastest, slowest]))
    )
    low, high = xp.nan_to_num(ends).clip(*limits).astype(rates.dtype)
    return low, high


@pytree
class Choice:
    """For each column of scores."""

    lam: Array
    lam_1se: Array
    is_at_end: Array


@jit(2)
def choose(lams: Array, curve: Curve, is_refined: bool, best: Array | None = None) -> Choice:
    """Of equal scores the largest λ wins. If the choice `is_refined`, `lams` is a default grid.

    `best` (columns,) holds indices into `lams` to use instead of those of the lowest scores.
    """
    scores, columns = curve.scores, xp.arange(curve.scores.shape[1])

    def largest_within(limit: Array) -> Array:
        return xp.where(scores <= limit[None], lams[:, None], -1).argmax(axis=0)

    best = largest_within(scores.min(axis=0)) if best is None else best
    least, stderr = scores[best, columns], curve.stderr[best, columns]
    lam = lams[best]
    is_end = (lam == lams.max()) | ((lam == lams.min()) & (lam > 0))
    is_flat = (scores <= (least + 64 * epsilon(least) * xp.abs(least))[None]).all(axis=0)
    is_flat = is_flat | xp.isneginf(least)
    if is_refined:
        lam = lam * ((lams[1] / lams[0]) ** _offset_of_minimum(scores, best))
    sparing = xp.maximum(lam, lams[largest_within(least + stderr)])
    mark = xp.where(least < np.inf, 1, np.nan)
    sparing = sparing * xp.where(xp.isnan(stderr), np.nan, mark)
    return Choice(lam * mark, sparing, is_end & ~is_flat)


def _offset_of_minimum(scores: Array, best: Array) -> Array:
    """In steps from `best`. Scores are analytic in log λ, so a local polynomial follows them."""
    half = _WINDOW // 2
    middle, nodes = best.clip(half, len(scores) - 1 - half), np.arange(-half, half + 1)
    window = xp.take_along_axis(scores, middle[None] + nodes[:, None], axis=0)
    inverse = np.linalg.inv(np.vander(nodes)).astype(scores.dtype)
    values = dot(inverse, window - window[half][None])
    powers = np.arange(_WINDOW - 1, 0, -1, dtype=scores.dtype)[:, None]
    slopes = powers * values[:-1]
    bends = powers[1:] * slopes[:-1]

    def at(coefficients: Array, x: Array) -> Array:
        total = 0
        for coefficient in coefficients:
            total = total * x + coefficient
        return total

    x = start = (best - middle).astype(scores.dtype)
    low, high = xp.maximum(start - 1, -half), xp.minimum(start + 1, half)
    for _ in range(4):
        x = (x - divide(at(slopes, x), at(bends, x))).clip(low, high)
    previous = xp.take_along_axis(scores, xp.maximum(best - 1, 0)[None], axis=0)[0]
    is_minimum = xp.take_along_axis(scores, best[None], axis=0)[0] <= previous  # not a plateau
    return xp.where(is_minimum & (at(values, x) < at(values, start)), x - start, 0)
