"""Ridge regression as a linear smoother: leave-one-out, GCV and the evidence, with no refit.

With U orthonormal under the weights, b = Uᵀ W y, and φⱼ(λ) the share of direction j that is lost,

    residual = residual at 0 + U (φ b),        1 − leverage = (1 − leverage at 0) + w U² φ.

Neither subtracts anything that depends on λ. `leverage_one` mends the two terms at 0.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import map_sequential
from jaxreg.blocks import BLOCK_NUMBERS, in_groups, map_rows, sum_rows, ungroup
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, dot_t, epsilon, t_dot
from jaxreg.problem import count_rows
from jaxreg.reduction import Reduced
from jaxreg.selection.scoring import Curve, Tally, in_units
from jaxreg.solution import solver_lams
from jaxreg.spectrum import Spectrum
from jaxreg.tracing import Array, pytree
from jaxreg.views import row_squares


@pytree
class Smoother:
    """Attributes:
    U: (n, k).
    b: (k, targets).
    residuals: (n, targets) At λ = 0.
    gaps: (n,) 1 − leverage at λ = 0.
    count, spare: The number of rows, and that less the rank.
    lost: φ, (L, k).
    """

    U: Array
    b: Array
    shares: Array
    residuals: Array
    gaps: Array
    count: Array
    spare: Array
    lost: Array

    def shrunk_squares(self, power: int) -> Array:
        """(L, targets) The mean square of the residuals for a power of 2; the objective for 1."""
        return dot(self.shares, self.residuals**2)[None] + dot(self.lost**power, self.b**2)

    def rise(self, U: Array, lost: Array) -> Array:
        """(rows, L, targets) How far each residual has moved from that at λ = 0."""
        return dot(U, lost.T[:, :, None] * self.b[:, None])

    def errors(self, U: Array, residuals: Array, gaps: Array, lost: Array) -> Array:
        """(rows, L, targets) Of leave-one-out, if `gaps` (rows, L) is 1 − leverage."""
        return (residuals[:, None] + self.rise(U, lost)) / gaps[..., None]

    def map_lams[T](self, function: Callable[..., T], rows: int, *arrays: Array) -> T:
        """`function` of a few λ at a time, so that their residuals fit in the cache."""
        count = len(self.lost)
        numbers = count * max(rows, len(self.b)) * self.b.shape[1]
        index = in_groups(count, -(-numbers // BLOCK_NUMBERS))
        return ungroup(
            map_sequential(lambda group: function(*group), [a[index] for a in arrays]), count
        )


def _positive(reduced: Reduced, spectrum: Spectrum, lams: Array) -> Array:
    """On the solvers' scale, and at least a λ that shrinks nothing beyond the rounding.

    A row of leverage 1 then gets the limit of its 0 / 0, which is the fit of least norm.
    """
    floor = divide(epsilon(lams) ** 2, spectrum.rates.max())
    return xp.maximum(solver_lams(reduced, lams), xp.maximum(floor, np.finfo(lams.dtype).tiny))


def leverage_gaps(U: Array, shares: Array, spare: Array) -> Array:
    return xp.where(shares > 0, (spare > 0) * (1 - shares * row_squares(U)), 1)


@jit()
def make_smoother(reduced: Reduced, spectrum: Spectrum, lams: Array) -> Smoother:
    """`reduced` has its rows, and `spectrum` is anchored at 0."""
    assert reduced.rows is not None
    U, y, shares = spectrum.rotate(reduced.rows.Z), reduced.rows.y, reduced.rows.shares
    b = spectrum.rotate(reduced.cross).T
    residuals = y - dot(U, b)
    correction = t_dot(U, shares[:, None] * residuals)  # for the rounding in the Gram matrix
    count = count_rows(shares, reduced.census)
    spare = count - reduced.basis.active.sum()
    return Smoother(
        U,
        b + correction,
        shares,
        (spare > 0) * (residuals - dot(U, correction)),
        leverage_gaps(U, shares, spare),
        count,
        spare,
        spectrum.shrinkage(_positive(reduced, spectrum, lams))[1],
    )


@jit(3)
def tally_rows(smoother: Smoother, shares: Array, units: Array, is_pooled: bool) -> Tally:
    """The squared leave-one-out errors. If `is_pooled`, all rows have the mean leverage: GCV."""
    mean_gaps = (smoother.spare + smoother.lost.sum(1)) / smoother.count

    def block(U: Array, shares: Array, residuals: Array, gaps: Array) -> Tally:
        squares = None if is_pooled else U * U

        def some_lams(lost: Array, mean_gaps: Array) -> tuple[Array, ...]:
            gap = mean_gaps[None]
            if not is_pooled:
                gap = gaps[:, None] + shares[:, None] * dot_t(squares, lost)
            errors = smoother.errors(U, residuals, gap, lost)
            return Tally.of(shares, in_units(errors**2, units)).sums

        sums = smoother.map_lams(some_lams, len(U), smoother.lost, mean_gaps)
        return replace(Tally.of(shares, shares), sums=sums)  # type: ignore[arg-type]

    return sum_rows(block, smoother.U, shares, smoother.residuals, smoother.gaps)


@jit()
def row_errors(smoother: Smoother) -> Array:
    def block(U: Array, _: Array, shares: Array, residuals: Array, gaps: Array) -> Array:
        gaps = gaps[:, None] + dot_t(shares[:, None] * U * U, smoother.lost)
        return smoother.errors(U, residuals, gaps, smoother.lost)

    shares = smoother.shares
    return map_rows(block, smoother.U, shares, shares, smoother.residuals, smoother.gaps)


@jit(4)
def evidence(
    smoother: Smoother, reduced: Reduced, spectrum: Spectrum, lams: Array, per_target: bool
) -> Curve:
    """Minus the log marginal likelihood per row, with σ² at its best and free directions flat."""
    shares, is_penalised = smoother.shares, spectrum.rates > 0
    n, contrasts = smoother.count, smoother.spare + is_penalised.sum()
    # With the weights' geometric mean at 1, their Jacobian drops out.
    typical = xp.exp(xp.log(xp.where(shares > 0, shares, 1)).sum() / (shares > 0).sum())
    if reduced.census is not None:
        typical = xp.exp(reduced.census.log_weights / n) / reduced.total_weight
    variance = smoother.shrunk_squares(1) / (typical * contrasts)
    occam = -xp.log(xp.where(is_penalised[None], smoother.lost, 1)).sum(1)
    below = xp.log(_positive(reduced, spectrum, lams)) - xp.log(solver_lams(reduced, lams))
    # Below the floor on λ, the directions that the residuals do not make up for keep their slope.
    occam = occam + xp.where(
        is_penalised.any() & (smoother.spare > 0), is_penalised.sum() * below, 0
    )
    scores = (contrasts * (xp.log(2 * np.pi * variance) + 1) + occam[:, None]) / (2 * n)
    if not per_target:  # a constant target is infinitely likely at every λ, and so has no say
        has_say = (reduced.scale > 0) | ~(reduced.scale > 0).any()
        scores = scores.mean(1, keepdims=True, where=has_say[None])
    return Curve(scores, xp.full_like(scores, np.nan), xp.zeros(len(scores), np.int32))
