"""What the solvers must know of a loss that nobody has vouched for, found by evaluating it."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import fori_loop, scan
from jaxreg.linalg import divide, dot, epsilon
from jaxreg.minima import expand
from jaxreg.status import Status
from jaxreg.tracing import Array, pytree

# From η and y to each row's loss and its first two derivatives.
RowLoss = Callable[[Array, Array], Sequence[Array]]

_SAMPLE = 64  # rows whose loss is probed for convexity
# Far uphill no fit can lie, and formulas that are sound elsewhere give only rounding errors.
_REACH = 25


@pytree
class Null:
    """The fit without columns. It is where the solvers start, and it sets their units.

    Attributes:
        level: Its intercept, or near it: one number, or one for each class.
        scale: The change in η over which the loss bends.
        curvature: The mean curvature over that distance.
        value: The mean loss of a family that has classes, else 0.
        value_noise, score_noise: The size of the terms that cancel in a row's loss and score.
        status: What is wrong with the loss on this y, if anything.
        support: About how many rows carry the curvature, if that may be few of them.
    """

    level: Array
    scale: Array
    curvature: Array
    value: Array
    value_noise: Array
    score_noise: Array
    status: Array
    support: Array | None = None


def probe_null(loss: RowLoss, shares: Array, y: Array, offset: Array, level: Array) -> Null:
    """From the best `level`, with y and the offset (n,)."""
    eta, eps = level + offset, epsilon(level)

    def mean_score(eta: Array) -> Array:
        point = expand(lambda eta: loss(eta, y), eta)
        return xp.where(point.is_finite.all(), dot(shares, point.slope), np.nan)

    here = expand(lambda eta: loss(eta, y), eta)
    pull = dot(shares, xp.abs(here.slope))

    # The curvature at one point can be nearly 0, as between the rows of a robust loss; a secant's
    # cannot. The scale is the distance over which the mean score changes by a typical row's.
    def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_short = mean_score(eta + 2**middle) - mean_score(eta - 2**middle) < pull
        return xp.where(is_short, middle, ends[0]), xp.where(is_short, ends[1], middle)

    limit = xp.asarray(np.finfo(eta.dtype).maxexp / 2 - 4, eta.dtype)
    scale = 2 ** fori_loop(int(np.log2(np.finfo(eta.dtype).maxexp)), bisect, (-limit, limit))[0]
    # A y without spread says nothing of the scale.
    size = dot(shares, xp.abs(eta))
    scale = xp.where((pull > 0) & (scale > 64 * eps * size), scale, xp.where(size > 0, size, 1) / 2)
    below, above = mean_score(eta - scale), mean_score(eta + scale)
    curvature = xp.nan_to_num((above - below) / (2 * scale), nan=dot(shares, here.bend))
    curvature = xp.maximum(curvature, pull / (8 * scale))  # the change may all lie just beyond
    score_noise = pull + curvature * scale
    value_noise = dot(shares, xp.abs(here.value) + xp.abs(here.slope * eta)) + score_noise * scale

    rows = xp.concatenate([np.linspace(0, len(y) - 1, _SAMPLE).astype(int), _extremes(y)])
    is_convex = _is_convex(loss, eta[rows], y[rows], scale, score_noise)
    usual = _usual_score(loss, y[rows])
    has_minimum = rises(loss, eta[rows], y[rows], scale, usual).any(1).all()
    is_convex = is_convex & (has_minimum | (pull <= 1e-3 * usual))  # or it falls without limit
    status = xp.select(
        [~here.is_finite.all(), ~is_convex, ~has_minimum],
        [Status.NOT_FINITE, Status.NOT_CONVEX, Status.ONE_CLASS],
        Status.OK,
    )
    bends = divide(here.bend, here.bend.max()) * (shares > 0)
    support = divide(bends.sum() ** 2, dot(bends, bends))
    noises = value_noise, score_noise
    return Null(level, scale, curvature, 0 * pull, *noises, status.astype(np.int32), support)


def _extremes(y: Array) -> Array:
    return xp.append(y.argmin(), y.argmax())


def _usual_score(loss: RowLoss, y: Array) -> Array:
    """At η = 0, where a loss that falls for ever has not yet flattened."""
    slopes = xp.abs(expand(lambda eta: loss(eta, y), xp.zeros_like(y)).slope)
    return xp.where(xp.isfinite(slopes), slopes, 0).mean().clip(max=1)


def _is_convex(loss: RowLoss, eta: Array, y: Array, scale: Array, pull: Array) -> Array:
    """Whether each row's slope only rises on the way out from `eta`, and some row is curved."""
    distances = np.r_[0, 2 ** np.arange(-5, 20.1, 0.5)].astype(eta.dtype)[:, None, None]
    sides = np.array([-1, 1], eta.dtype)[None, :, None]
    points = expand(
        lambda eta: loss(eta, y[None, None]), eta[None, None] + sides * distances * scale
    )
    slopes, sizes = sides * points.slope, xp.abs(points.slope) + pull
    is_out = ~points.is_finite | (points.value - points.value[:1] > _REACH * scale * sizes[:1])
    is_seen = xp.cumsum(is_out, 0) == 0
    falls = xp.cummax(xp.where(is_seen, slopes, -np.inf)) - slopes > 0.01 * sizes
    is_concave = falls | (points.bend * scale < -0.01 * sizes)
    is_curved = (is_seen & (points.bend > 0)).any() | (
        expand(lambda eta: loss(eta, y), y).bend > 0
    ).any()
    is_straight = ~is_curved & (is_seen & (slopes != 0)).any()
    return ~(is_seen & is_concave).any() & ~is_straight


def rises(loss: RowLoss, eta: Array, y: Array, scale: Array, noise: Array) -> Array:
    """(2, n) Whether each row's loss ever rises as η falls, and as η grows."""
    sides = np.array([-1, 1], eta.dtype)[:, None]

    def look(found: Array, distance: Array) -> tuple[Array, None]:
        point = expand(lambda eta: loss(eta, y[None]), eta[None] + sides * distance * scale)
        return found | (sides * point.slope > 64 * epsilon(eta) * noise), None

    distances = np.r_[0, 4.0 ** np.arange(-1, 20)].astype(eta.dtype)
    return scan(look, xp.zeros((2, len(y)), bool), distances)[0]
