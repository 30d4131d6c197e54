"""What went wrong in a choice of λ: in statuses, and outside `jit` and `vmap` in words."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.messages import Message, Parameter, Row
from jaxreg.problem import Problem
from jaxreg.report import name_lams, warn
from jaxreg.selection.scoring import Curve
from jaxreg.sharding import on_host
from jaxreg.status import FitError, Status
from jaxreg.tracing import Array, detach, is_traced


def refuse_few_rows(problem: Problem) -> None:
    if is_traced(problem.weights, problem.y):
        return
    is_counted, y = on_host(problem.weights > 0), problem.y
    if is_counted.sum() < 2:
        raise ValueError("X has one row of positive weight; cross-validation needs at least two.")
    if not problem.family.has_classes:
        return
    y = on_host(y)
    for rows in is_counted & np.concatenate([y > 0, y < 1], axis=1).T:
        if rows.sum() < 2:
            raise FitError(
                Message("Row ", Row(int(rows.argmax())))
                + " is the only one of its class in y, so no fit without it exists. "
                "Cross-validation needs at least two rows of each class.",
                Status.ONE_CLASS,
            )


@jit()
def mark_failures(curve: Curve, own: Array) -> Curve:
    """`own` is the status of the fits to all rows."""
    status = xp.maximum(curve.status, own)
    is_lost = xp.isnan(curve.scores).any(axis=1) & (status <= Status.MAX_ITER)
    status = xp.where(is_lost, int(Status.PRECISION), status)
    is_failed = (status > Status.MAX_ITER)[:, None]
    scores = xp.where(is_failed, np.inf, curve.scores)
    return Curve(scores, xp.where(is_failed, np.nan, curve.stderr), status)


def report_refits(lams: np.ndarray, status: np.ndarray, own: Array) -> None:
    """The path has reported its `own` statuses already."""
    if (status > Status.MAX_ITER).all():
        worst = Status(status.max())
        raise FitError("No λ could be scored. " + worst.message, worst)
    is_new = (status >= Status.MAX_ITER) & (status != np.asarray(own))
    for code in map(Status, np.unique(status[is_new])):
        affected = lams[is_new & (status == code)]
        outcome = " The scores there are infinite." * (code > Status.MAX_ITER)
        warn(name_lams(affected, lams) + ", with rows held out: " + code.message + outcome)


def report_scores(lams: Array, curve: Curve, own: Array) -> None:
    if is_traced(curve.status, lams):
        return
    report_refits(np.asarray(lams), np.asarray(curve.status), own)
    scores = detach(curve.scores)
    if not is_traced(scores) and np.isposinf(np.asarray(scores)).all(axis=0).any():
        message = Message("No λ has a finite score; the evidence needs ", Parameter("lams"))
        raise FitError(message + " above 0.", Status.INVALID_LAM)


def report_end(lam: Array, is_at_end: Array) -> None:
    """Of the caller's own grid."""
    if is_traced(lam, is_at_end):
        return
    lam, is_at_end = np.atleast_1d(lam, is_at_end)
    if is_at_end.any():
        ends = " or ".join(f"{end:g}" for end in np.unique(lam[is_at_end]))
        targets = f" for {is_at_end.sum():,} of {len(is_at_end):,} targets" * (len(is_at_end) > 1)
        lams = Parameter("lams")
        cause = Message("The best λ is at the end of ", lams, f" ({ends}){targets}, ")
        warn(Message(cause, "so a better one may lie beyond. Widen ", lams, ", or leave it out."))
