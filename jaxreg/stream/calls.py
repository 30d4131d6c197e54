"""The public calls: survey the batches, and hand the small problem to the ordinary steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from numbers import Integral
from typing import Any, Concatenate, Unpack

import numpy as np

from jaxreg import core
from jaxreg.bad_data import refuse_bad_values
from jaxreg.estimate import finish_fit, finish_path, fit_once, fit_path
from jaxreg.inputs import Request, as_cov_type, as_lams, as_sampling, as_shaped, refuse_joint_matrix
from jaxreg.messages import Message, Parameter
from jaxreg.options import ROW_OPTIONS, CVOptions, FitOptions, Options, check_names
from jaxreg.precision import follows_input
from jaxreg.reduction import Reduced, reduce
from jaxreg.report import refuse_invalid, report
from jaxreg.results import Fit, Path
from jaxreg.selection.calls import make_recipe, select_lam
from jaxreg.selection.folds import as_seed, make_folds
from jaxreg.selection.result import Selection
from jaxreg.solution import Solution
from jaxreg.status import InputError
from jaxreg.stream.codes import Codes
from jaxreg.stream.inference import infer
from jaxreg.stream.leave_one_out import streamed_curve
from jaxreg.stream.passes import Frame, StreamPasses
from jaxreg.stream.source import Batches, Source, off_device
from jaxreg.stream.survey import pose_survey, take_survey
from jaxreg.tracing import Array, is_staging, is_traced


def _streamed[**P, T](function: Callable[Concatenate[Source, P], T]) -> Callable[..., T]:
    """Open the source under the caller's settings, and then work in float64 on NumPy arrays."""

    @wraps(function)
    def call(batches: Batches, *args: Any, progress: bool | None = None, **options: Any) -> T:
        if is_traced(args, options) or is_staging():
            raise InputError(
                "jaxreg.stream calls Python for its data, so it cannot be transformed."
            )
        for name in ROW_OPTIONS:
            if options.get(name) is not None:
                remedy = "yield (X, y, weights)" if name == "weights" else "fit the data in memory"
                reason = Message("jaxreg.stream takes no ", Parameter(name, ""))
                raise InputError(reason + f" for the rows; {remedy}.")
        args = tuple(map(off_device, args))
        options = {name: off_device(value) for name, value in options.items()}
        return follows_input(function)(Source(batches, progress), *args, **options)

    return call


def _checked(name: str, lams: Array) -> Array:
    """Bad values are refused before the data is read."""
    refuse_bad_values({name: lams}, [1])
    return lams


def _is_robust(options: Any) -> bool:
    return as_cov_type(options) != "classical"


def ols(batches: Batches, **options: Any) -> Fit:
    """`jaxreg.ols` in one pass, or two for robust errors."""
    return ridge(batches, 0.0, **options)


@_streamed
def ridge(batches: Source, lam: Any, **options: Unpack[FitOptions]) -> Fit:
    """`jaxreg.ridge` in one pass, or two for robust errors."""
    check_names(options, FitOptions)
    reason = "ridge fits one λ per target (ridge_path takes many)"
    lam = _checked("lam", as_shaped("lam", lam, reason, (), (None,)))
    request = pose_survey(take_survey(batches, is_only_pass=not _is_robust(options)), options)
    lam = as_shaped("lam", lam, reason, (), batches.layout.targets)
    sampling = as_sampling(options, request.problem, lam)
    reduced = reduce(request.problem, lam, keep_rows=request.settings.solver != "closed_form")
    return fit_once(request, lam, sampling, reduced, infer=partial(infer, batches, request))


@_streamed
def ridge_path(batches: Source, lams: Any, **options: Unpack[Options]) -> Path:
    """`jaxreg.ridge_path` in one pass."""
    check_names(options, Options)
    lams = _checked("lams", as_lams(lams))
    return fit_path(pose_survey(take_survey(batches, is_only_pass=True), options), lams, False)


@_streamed
def ridge_cv(
    batches: Source,
    lams: Any = None,
    cv: Any = "loo",
    *,
    per_target: bool = False,
    **options: Unpack[CVOptions],
) -> Selection:
    """`jaxreg.ridge_cv`: "loo" takes two passes; "gcv", "evidence" and a number of folds, one."""
    check_names(options, CVOptions)
    is_named = isinstance(cv, str) and cv in ("loo", "gcv", "evidence")
    if not (is_named or (isinstance(cv, Integral) and int(cv) >= 2)):
        choices = "'loo', 'gcv', 'evidence' or a number of folds from 2 up"
        raise InputError(Message(Parameter("cv"), f" is {cv!r}; a stream takes {choices}."))
    lams = None if lams is None else _checked("lams", as_lams(lams))
    count, is_only_pass = 1 if is_named else int(cv), cv != "loo" and not _is_robust(options)
    seed: Any = np.random.SeedSequence(as_seed(options)).entropy
    survey = take_survey(batches, is_only_pass=is_only_pass, folds=count, seed=seed)
    if survey.census.count < 2:
        raise InputError("X has one row of positive weight; cross-validation needs at least two.")
    request = pose_survey(survey, options)
    recipe = make_recipe(request, cv, options, bool(per_target) and request.has_targets)
    dealt = np.arange(count).repeat(len(request.problem.y) // count)
    pairs = ((dealt != fold, dealt == fold) for fold in range(count))
    folds = () if is_named else make_folds(pairs, request.problem, {})
    hooks: Any = (partial(step, batches, request) for step in (streamed_curve, infer))
    return select_lam(request, lams, recipe, folds, options, False, *hooks)


def _pose_logistic(source: Source, classes: Any, options: Any) -> tuple[Request, bool]:
    """Return the request, and whether the weighted responses are counts."""
    if options.get("solver", "auto") not in ("auto", "newton") or options.get("optimizer"):
        reason = "A streamed logistic fit is solved by Newton's method; leave "
        raise InputError(Message(reason, Parameter("solver"), " out."))
    source.codes = Codes(classes)
    survey = take_survey(source, is_only_pass=False)
    request = pose_survey(survey, options)
    refuse_joint_matrix(request.problem, "A streamed fit", "Fit the data in memory.")
    return replace(request, settings=replace(request.settings, solver="auto")), survey.has_counts


def _solve_logistic(
    source: Source, request: Request, lams: Array, *, is_path: bool
) -> tuple[Solution, core.Common, Reduced]:
    problem, grid = request.problem, lams.reshape(-1, 1)
    reduced = reduce(problem, grid, keep_rows=True)
    refuse_invalid(request, lams, reduced.status)
    streamed = replace(reduced, passes=StreamPasses(source, Frame.of(request, reduced)))
    solution, common, _ = core.solve(problem, grid, request.tol, request.settings, streamed)
    report(request, lams, solution.status, common, reduced, is_path=is_path)
    return solution, common, reduced


@_streamed
def logistic(
    batches: Source, lam: Any = 0.0, *, classes: Any = None, **options: Unpack[FitOptions]
) -> Fit:
    """`jaxreg.logistic`, with a pass for each of Newton's steps."""
    check_names(options, FitOptions)
    lam = _checked(
        "lam", as_shaped("lam", lam, "logistic fits one λ (logistic_path takes many)", ())
    )
    as_cov_type(options)
    request, has_counts = _pose_logistic(batches, classes, options)
    sampling = as_sampling(options, request.problem, lam, has_counts)
    solved = _solve_logistic(batches, request, lam, is_path=False)
    return finish_fit(request, lam, *solved, sampling, partial(infer, batches, request))


@_streamed
def logistic_path(
    batches: Source, lams: Any, *, classes: Any = None, **options: Unpack[Options]
) -> Path:
    """`jaxreg.logistic_path`. All λ share each pass."""
    check_names(options, Options)
    lams = _checked("lams", as_lams(lams))
    request, _ = _pose_logistic(batches, classes, options)
    return finish_path(request, lams, *_solve_logistic(batches, request, lams, is_path=True), False)
