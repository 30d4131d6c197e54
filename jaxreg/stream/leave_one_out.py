"""Leave-one-out in a second pass."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.inputs import Request
from jaxreg.linalg import dot
from jaxreg.reduction import Reduced
from jaxreg.selection.leverage_one import SMALL_GAP
from jaxreg.selection.scoring import Curve, Tally, in_units, to_curve
from jaxreg.selection.search import leave_one_out_errors, smoother_curve
from jaxreg.selection.smoother import Smoother, leverage_gaps, make_smoother, tally_rows
from jaxreg.selection.study import Study
from jaxreg.spectrum import Spectrum
from jaxreg.stream.digest import digest
from jaxreg.stream.passes import Frame
from jaxreg.stream.source import Block, Source
from jaxreg.stream.survey import joined
from jaxreg.tracing import Array


@jit()
def _tally(smoother: Smoother, frame: Frame, block: Block, units: Array) -> tuple[Tally, Array]:
    """Of the rows whose leverage is not near 1; and the others."""
    rows = frame.rows(block)
    gaps = leverage_gaps(rows.Z, rows.shares, smoother.spare)
    own = replace(smoother, U=rows.Z, residuals=rows.y - dot(rows.Z, smoother.b), gaps=gaps)
    return tally_rows(own, rows.shares * (gaps >= SMALL_GAP), units, False), gaps < SMALL_GAP


def streamed_curve(
    source: Source,
    request: Request,
    study: Study,
    reduced: Reduced,
    spectrum: Spectrum,
    lams: Array,
    units: Array,
) -> Curve:
    """`smoother_curve`, for a study whose rows stand in for those of the source."""
    if study.recipe.method != "loo":  # a standard error would take each row's residual
        curve = smoother_curve(study, reduced, spectrum, lams, units)
        return replace(curve, stderr=xp.full_like(curve.stderr, np.nan))
    smoother, frame = make_smoother(reduced, spectrum, lams), Frame.of(request, reduced)
    frame = replace(frame, transform=spectrum.rotate(frame.transform))
    tally: Any = None
    others: Any = None
    # The leverages sum to the rank, so few rows are kept. They are scored in memory, beside rows
    # that stand in for all the others.
    kept = []
    for _, block in source.blocks():
        own, is_kept = _tally(smoother, frame, block, units)
        tally, is_kept = own if tally is None else tally + own, np.asarray(is_kept)
        if is_kept.any():
            kept.append(jax.tree.map(lambda part, rows=is_kept: part[rows], block))
        if (weights := block.weights * ~is_kept).any():
            with np.errstate(all="ignore"):  # data that has changed is refused at the end
                others = others + digest(replace(block, weights=weights))
    if not kept:
        return to_curve(tally, units)
    problem, real = request.problem, joined(kept)
    real = replace(real, X=real.X - problem.origin, y=real.y - request.y_origin)
    origin = np.r_[problem.origin, request.y_origin]
    rows = real if others is None else joined([real, others.stand_ins(origin)])
    data = {"X": rows.X, "y": rows.y, "weights": rows.weights, "offset": 0 * rows.y[:, :1]}
    small = replace(request, problem=replace(problem, **data, census=None))
    errors = leave_one_out_errors(small, np.asarray(lams), study.recipe)[0][: len(real.X)]
    tally = tally + Tally.of(real.weights / reduced.total_weight, in_units(errors**2, units))
    return to_curve(tally, units)
