"""Outside `jit` and `vmap`, turn a status into an error or a warning that names its cause."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from jaxreg.bad_data import (
    column_ranges,
    column_sizes,
    name_columns,
    refuse_data,
)
from jaxreg.core import Common
from jaxreg.identification import find_ambiguity
from jaxreg.inference import Inference
from jaxreg.inputs import Request
from jaxreg.linalg import dot
from jaxreg.messages import Message, Parameter
from jaxreg.problem import is_valid_lam, problem_on_device, shares_of
from jaxreg.reduction import Reduced, reduce
from jaxreg.sharding import on_host
from jaxreg.status import FitError, FitWarning, SeparationError, Status
from jaxreg.tracing import Array, detach, is_traced
from jaxreg.views import Stored

_MAX_NAMED = 50  # columns of an unformed X that are looked at, to explain a separation


def _separating_columns(request: Request, direction: Array, penalised: bool) -> str:
    problem = detach(request.problem)
    X, y, counted = problem.X, on_host(problem.y), on_host(problem.weights) > 0
    direction, candidates = np.abs(on_host(direction)), np.arange(X.shape[1])
    if isinstance(X, Stored):
        strongest = np.argsort(-direction * column_sizes(X, counted))[:_MAX_NAMED]
        candidates = np.sort(strongest[direction[strongest] > 0])
        X = np.asarray(dot(X, (np.arange(X.shape[1])[:, None] == candidates).astype(X.dtype)))
    low, high = column_ranges(X, counted)
    effect = (high - low).clip(min=0 if problem.intercept else np.maximum(-low, high))
    effect *= direction[candidates]
    is_used = effect > 1e-3 * effect.max()
    # Many directions separate if one does. Columns that do it alone are the useful ones to name.
    is_alone = np.zeros_like(is_used)
    for shares in y.T if problem.family.has_classes and problem.intercept else ():
        ones, zeros = (
            column_ranges(X, counted & (shares > 0)),
            column_ranges(X, counted & (shares < 1)),
        )
        is_alone |= is_used & ((ones[0] >= zeros[1]) | (ones[1] <= zeros[0]))
    columns = candidates[is_alone if is_alone.any() else is_used]
    kind = "unpenalized column" if penalised else "column"
    kind += "s" * (len(columns) > 1)
    return f"Separating {kind} of X: {name_columns(columns, request.names)}."


def _separation(request: Request) -> str:
    """Only two classes have Firth's way out."""
    family = request.problem.family
    if family.has_classes and not family.is_joint:
        return Status.SEPARATED.message
    cause = "The classes are separated" if family.has_classes else "Some rows are separated"
    example = ", as a category with only zero counts is" * (not family.has_classes)
    return Message(
        f"{cause}{example}, so no finite coefficients minimize the loss. "
        "Penalize the separating columns with ",
        Parameter("lam"),
        " > 0, or drop them.",
    )


def _explain(
    request: Request, common: Common, reduced: Reduced | None, status: Status, lam: Array
) -> str:
    penalised = bool((np.asarray(lam) > 0).all())
    problem = detach(request.problem)
    if status == Status.SEPARATED:
        direction = common.directions[int(penalised)]
        return _separation(request) + f" {_separating_columns(request, direction, penalised)}"
    if status == Status.MAX_ITER:
        return status.message + f" It was {request.settings.max_iter}."
    if status == Status.PRECISION and not problem.family.is_vetted:
        return "The loss is too flat near the best fit to fix it, or else: " + status.message
    if status != Status.RANK_DEFICIENT:
        return status.message
    if problem.is_wide and not penalised:
        return "X is rank deficient: it has more columns than rows. " + status.message
    if reduced is None:
        problem = problem_on_device(problem)
        reduced = reduce(problem, np.zeros((), problem.dtype), keep_rows=False)
    shares, penalty = shares_of(problem.weights), problem.penalty
    described = reduced.columns
    if reduced.is_matrix_free:
        is_dependent = ~reduced.basis.active[1:] & (described.diagonal.root == 0)
    else:
        found = find_ambiguity(problem.X, shares, reduced.shift, described, penalty, penalised)
        is_dependent = found.dependent
    columns = np.flatnonzero(is_dependent)
    beside = " (with the intercept)" if problem.intercept else ""
    shown = name_columns(columns, request.names)
    return f"X is rank deficient; dependent columns{beside}: {shown}. " + status.message


type WarningBuilder = Callable[[str], Warning | None]
_warning_builder = ContextVar[WarningBuilder]("warning_builder", default=FitWarning)


@contextmanager
def map_warnings(build_warning: WarningBuilder) -> Iterator[None]:
    """In this thread, emit `build_warning(message)`, unless None, in place of each `FitWarning`.

    `warnings.catch_warnings` would change the filters of every thread.
    """
    with _warning_builder.set(build_warning):
        yield


def warn(message: str) -> None:
    """Warn at the first frame outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    if (warning := _warning_builder.get()(message)) is not None:
        warnings.warn(warning, stacklevel=level)


def name_lams(affected: np.ndarray, lams: np.ndarray) -> str:
    span = f"{affected.min():g}" + (f" to {affected.max():g}" if np.ptp(affected) else "")
    return f"At lam = {span} ({len(affected)} of {len(lams)})"


def refuse_invalid(request: Request, lams: Array, statuses: Array, name: str = "lams") -> None:
    """Raise if the `statuses` or the `lams`, which may be None, show bad input."""
    if is_traced(statuses, lams):
        return
    statuses = np.asarray(statuses)
    # A loss that fails at only some λ is no fault of the input.
    is_local = (statuses > Status.ONE_CLASS) & (statuses.min() <= Status.ONE_CLASS)
    worst = Status(np.max(statuses * ~is_local))
    if worst >= Status.INVALID_LAM or not (lams is None or is_valid_lam(np.asarray(lams)).all()):
        refuse_data(request, name, lams)
        raise FitError(worst.message + _absent_class(request) * (worst == Status.ONE_CLASS), worst)


def _absent_class(request: Request) -> str:
    if request.problem.classes == 1 or request.labels is None:
        return ""
    y, weights = map(on_host, detach((request.problem.y, request.problem.weights)))
    absent = request.labels.classes.tolist()[y[weights > 0].any(axis=0).argmin()]
    return f" No row has the class {absent!r}."


def report(
    request: Request,
    lams: Array,
    statuses: Array,
    common: Common,
    reduced: Reduced | None,
    *,
    is_path: bool,
) -> None:
    """Raise for bad input and for a single fit that failed. Warn of anything else."""
    if is_traced(statuses):
        return
    if not np.asarray(statuses).any():
        return
    statuses, lams = np.asarray(statuses), np.asarray(detach(lams))
    refuse_invalid(request, lams, statuses, "lams" if is_path else "lam")
    for status in map(Status, np.unique(statuses[statuses > 0])):
        affected = lams[statuses == status] if is_path else lams[None]
        message = _explain(request, common, reduced, status, affected.max(axis=0))
        if is_path:
            outcome = " The coefficients there are NaN." * (status > Status.MAX_ITER)
            warn(Message(name_lams(affected, lams), ": ", message, outcome))
        elif status > Status.MAX_ITER:
            raise (SeparationError if status == Status.SEPARATED else FitError)(message, status)
        else:
            warn(message)


def report_inference(inference: Inference) -> None:
    """Warn of standard errors that are NaN for a reason that the status does not give."""
    is_imprecise = inference.is_imprecise.any()
    middle: Array = inference.covariance.middle
    is_undefined = inference.cov_type in ("hc2", "hc3") and (middle != middle).any()
    if is_imprecise:
        warn(
            "The residuals are lost in float32's rounding, so the standard errors and the other "
            "statistics are NaN. Turn x64 on, pass NumPy arrays, or pass inference=False."
        )
    elif is_undefined:
        warn(
            Message(
                f"A row has leverage 1, as the only row of a category does, so "
                f"{inference.cov_type} is undefined and the standard errors are NaN. Drop the "
                "row, or use ",
                Parameter("cov_type", '"hc1"'),
                ".",
            )
        )
