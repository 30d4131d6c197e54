"""Leave-one-out for the rows that a fit nearly passes through, whatever their y.

Their error is a ratio of two small numbers. Each row's unit vector is projected off the columns,
which gives both with twice the digits of a subtraction. The few rows whose ratio is still in doubt
are refitted.
"""

from dataclasses import replace

import numpy as np

from jaxreg.backend import xp
from jaxreg.basis import Kernel
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, dot_t, epsilon, length, t_dot
from jaxreg.problem import counted_response
from jaxreg.rebasing import SHARP
from jaxreg.reduction import Reduced
from jaxreg.selection.kfold import refit_rows
from jaxreg.selection.scoring import Curve, Tally, in_units, to_curve
from jaxreg.selection.smoother import Smoother, row_errors, tally_rows
from jaxreg.selection.study import Study
from jaxreg.sharding import largest
from jaxreg.tracing import Array, branch, is_traced

SMALL_GAP = 0.02
_TOLERANCE = {np.dtype(np.float64): 1e-9, np.dtype(np.float32): 3e-4}  # of a score, for each row


def leave_one_out(
    study: Study, reduced: Reduced, smoother: Smoother, lams: Array, units: Array
) -> Curve:
    def plain(smoother: Smoother = smoother) -> Curve:
        return to_curve(tally_rows(smoother, smoother.shares, units, False), units)

    def careful() -> Curve:
        mended, doubtful = _mend_rows(reduced, smoother)

        def refitted() -> Curve:
            eta, status = refit_rows(study, reduced, doubtful, lams)
            y = counted_response(study.problem)[0][doubtful]
            shares = xp.where(doubtful >= 0, mended.shares[doubtful], 0)
            tally = Tally.of(shares, in_units((y[:, None] - eta) ** 2, units))
            tally = tally + tally_rows(
                mended, xp.at(mended.shares)[doubtful].add(-shares), units, False
            )
            return replace(to_curve(tally, units), status=status)

        return branch((doubtful < 0).all(), lambda: plain(mended), refitted)

    return branch(_is_plain(reduced, smoother), plain, careful)


def held_out_errors(study: Study, reduced: Reduced, smoother: Smoother, lams: Array) -> Array:
    """(n, L, targets) The errors whose squares `leave_one_out` sums. For concrete data."""
    if _is_plain(reduced, smoother):
        return np.asarray(row_errors(smoother))
    mended, doubtful = _mend_rows(reduced, smoother)
    errors = np.array(row_errors(mended))
    if len(doubtful):
        y = np.asarray(counted_response(study.problem)[0])[doubtful]
        errors[doubtful] = y[:, None] - refit_rows(study, reduced, doubtful, lams)[0]
    return errors


def _is_plain(reduced: Reduced, smoother: Smoother) -> Array:
    if reduced.is_orthonormal and np.max(np.asarray(smoother.shares)) <= 0.5:
        return True  # both terms at λ = 0 vanish, and the kernel is well conditioned
    return ~(smoother.gaps < SMALL_GAP).any()


def _mend_rows(reduced: Reduced, smoother: Smoother) -> tuple[Smoother, Array]:
    """Also returns the rows that are still in doubt; under a transformation, among many −1."""
    (n, k), count = smoother.U.shape, (smoother.gaps < SMALL_GAP).sum()
    size = min(n, int(k / (1 - SMALL_GAP)) + 1)  # the leverages sum to at most k
    if not is_traced(count):
        size = min(size, 4 ** int(np.ceil(np.log(max(int(count), 16)) / np.log(4))))
    blur = reduced.basis.blur.max()
    if blur.dtype == np.float64 and not isinstance(reduced.basis.source, Kernel):
        blur = xp.minimum(blur, SHARP)  # or the rows were projected in extended precision
    mended, doubtful = _mend(smoother, blur, size)
    if not is_traced(doubtful):
        doubtful = np.asarray(doubtful)[np.asarray(doubtful) >= 0]
    return mended, doubtful


@jit(2)
def _mend(smoother: Smoother, blur: Array, size: int) -> tuple[Smoother, Array]:
    """Mends the `size` rows of most leverage. Returns those in doubt, and −1 for the others."""
    rows = largest(-smoother.gaps, size)
    roots, eps = xp.sqrt(smoother.shares), epsilon(blur)
    u = roots[rows, None] * smoother.U[rows]
    residuals = roots[:, None] * smoother.residuals
    noise = 8 * eps + blur

    def project() -> tuple[Array, Array]:
        U, weights = smoother.U, roots[:, None]
        rest = xp.at(-weights * dot_t(U, u))[rows, xp.arange(size)].add(1)
        rest = rest - weights * dot(U, t_dot(U, weights * rest))
        return length(rest, 0), t_dot(rest, residuals)

    exact = xp.zeros(size, u.dtype), xp.zeros((size, residuals.shape[1]), u.dtype)
    distance, residual = branch(smoother.spare == 0, lambda: exact, project)
    is_off = distance > 8 * noise
    distance, residual = is_off * distance, is_off[:, None] * residual

    def doubt(lost: Array, training: Array) -> Array:
        """(L, size) How much of any score could be each row's rounding."""
        gap = (distance[:, None] ** 2 + dot_t(u * u, lost))[..., None]
        error = xp.abs(residual[:, None] + smoother.rise(u, lost)) / gap
        above = is_off[:, None, None] * length(residuals, 0)[None, None]
        above = above + xp.sqrt(dot(lost**2, smoother.b**2))[None]
        below = distance[:, None] + xp.sqrt(dot_t(u * u, lost**2)) + noise * lost.max(1)[None]
        slack = noise * (above + 2 * error * below[..., None]) / gap
        least_score = training + (xp.fmax(error - slack, 0) ** 2).sum(0)
        return divide(slack * (2 * error + slack), least_score[None]).max(-1).T

    doubts = smoother.map_lams(doubt, size, smoother.lost, smoother.shrunk_squares(2)).max(0)
    is_mended = smoother.gaps[rows] < SMALL_GAP
    gaps = xp.where(is_mended, distance**2, smoother.gaps[rows])
    residual = xp.where(
        is_mended[:, None], divide(residual, roots[rows, None]), smoother.residuals[rows]
    )
    mended = replace(
        smoother,
        gaps=xp.at(smoother.gaps)[rows].set(gaps),
        residuals=xp.at(smoother.residuals)[rows].set(residual),
    )
    return mended, xp.where(is_mended & ~(doubts <= _TOLERANCE[blur.dtype]), rows, -1)
