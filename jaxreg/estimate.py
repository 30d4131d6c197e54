"""The steps of every public fit: solve the posed problem, report, and build the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxreg import core
from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_vectorized,
)
from jaxreg.compiling import jit
from jaxreg.covariance import Sampling
from jaxreg.inference import Inference, infer
from jaxreg.inputs import Request, as_sampling, for_edf, for_lams
from jaxreg.joint import pin_classes
from jaxreg.limits import refuse_oversized
from jaxreg.linalg import dot
from jaxreg.options import FitOptions
from jaxreg.predictor import Predictor
from jaxreg.reduction import Reduced
from jaxreg.report import report, report_inference
from jaxreg.results import Fit, Path
from jaxreg.solution import Solution
from jaxreg.status import Status
from jaxreg.threads import blas_threads_for
from jaxreg.tracing import (
    Array,
    Deferred,
    is_traced,
    replace,
    with_derivative,
)
from jaxreg.tradeoff import Tradeoff, measure_tradeoff


def solve_path(
    request: Request, lams: Array, reduced: Reduced | None = None
) -> tuple[Solution, core.Common, Reduced | None]:
    found = core.solve(request.problem, lams[:, None], request.tol, request.settings, reduced)
    report(request, lams, found[0].status, *found[1:], is_path=True)
    return found


def fit_path(request: Request, lams: Array, with_edf: bool) -> Path:
    request = for_lams(for_edf(request, with_edf), lams)
    columns = request.problem.X.shape[1] * request.problem.y.shape[1]
    refuse_oversized("The path", len(lams), columns, 4, "Pass fewer lams at a time.")
    lams = narrow_lams(lams, request.problem.dtype)
    with blas_threads_for(request.problem.X):
        return finish_path(request, lams, *solve_path(request, lams), with_edf)


def finish_path(
    request: Request,
    lams: Array,
    solution: Solution,
    common: core.Common,
    reduced: Reduced | None,
    with_edf: bool,
) -> Path:
    compute = partial(measure_tradeoff, request.problem, lams, reduced, solution, with_edf)
    tradeoff = Deferred(None, compute) if is_traced(solution) else Deferred(compute())
    return build_path(request, lams, solution, common.shift, tradeoff)


def build_path(
    request: Request, lams: Array, solution: Solution, shift: Array, tradeoff: Deferred[Tradeoff]
) -> Path:
    fields: Any = (
        *_fields(request, lams, solution, shift, is_path=True),
        xp.asarray(lams),
        tradeoff,
    )
    return Path(*fields)


def fit_single(request: Request, lam: Array, options: FitOptions) -> Fit:
    sampling = as_sampling(options, request.problem, lam)
    return fit_once(for_lams(request, lam), lam, sampling)


def _is_least_squares(request: Request, lam: Array) -> bool:
    return request.settings.solver == "closed_form" and not (
        is_traced(lam) or np.count_nonzero(lam)
    )


def fit_once(
    request: Request,
    lam: Array,
    sampling: Sampling | None,
    reduced: Reduced | None = None,
    refine: bool = True,
    infer: Callable[..., Inference] = infer,
) -> Fit:
    """The fit at `lam`, () or (targets,), with inference if there is a `sampling`."""
    problem, settings = request.problem, request.settings
    lam = narrow_lams(lam, problem.dtype)
    grid = lam.reshape(1, -1)
    if refine and _is_least_squares(request, lam):
        settings = replace(settings, refine=problem.dtype == np.float64 and not problem.is_wide)
    with blas_threads_for(problem.X):
        solution, common, reduced = core.solve(problem, grid, request.tol, settings, reduced)
        report(request, lam, solution.status, common, reduced, is_path=False)
        return finish_fit(request, lam, solution, common, reduced, sampling, infer)


def finish_fit(
    request: Request,
    lam: Array,
    solution: Solution,
    common: core.Common,
    reduced: Reduced | None,
    sampling: Sampling | None,
    infer: Callable[..., Inference],
) -> Fit:
    inference = None
    if sampling is not None:
        fitted = request.problem, lam.reshape(1, -1), solution, common, reduced
        known = {"has_weights": request.has_weights, "has_offset": request.has_offset}
        compute = partial(infer, *fitted, sampling, **known)
        if is_traced(solution, sampling):
            inference = Deferred(None, compute)
        else:
            inference = Deferred(compute())
            report_inference(inference.get())
    fields: Any = (
        *_fields(request, lam, solution, common.shift, is_path=False),
        inference,
        xp.asarray(lam),
    )
    return Fit(*fields)


def narrow_lams(lams: Array, dtype: np.dtype) -> Array:
    """Narrowing must not turn a valid λ into 0 or infinity: those mean something else."""
    if not isinstance(lams, np.ndarray):
        return lams
    limits, is_positive = np.finfo(dtype), (lams > 0) & (lams < np.inf)
    within = np.minimum(np.maximum(lams, limits.tiny), limits.max)
    return np.where(is_positive, within, lams).astype(dtype)


def _fields(
    request: Request, lams: Array, solution: Solution, shift: Array, *, is_path: bool
) -> tuple[Any, ...]:
    """Those of `Estimates`."""
    problem = request.problem
    high = problem.origin.astype(problem.dtype)
    origin = np.stack([high, problem.origin - high]).astype(problem.dtype)
    if problem.family.is_joint:
        solution = replace(solution, params=_pin(solution.params, lams))
    *fields, history, level, centre = _unpack(
        solution,
        shift,
        origin if problem.dtype == np.float32 else origin[: int(high.any())],
        request.y_origin.astype(problem.dtype),
        problem.intercept,
        request.has_targets,
        is_path,
    )
    if not request.settings.history:
        history = None
    elif not is_traced(solution.n_iter):
        history = history[..., : np.max(np.asarray(solution.n_iter)) + 1]
    predictor = Predictor(
        centre,
        request.labels,
        problem.family,
        request.names,
        problem.intercept,
        request.has_offset,
        request.has_targets,
        request.responses,
        request.formula,
    )
    return *fields, history, level, predictor


@jit()
def _pin(params: Array, lams: Array) -> Array:
    return map_vectorized(pin_classes, params, lams.ravel() > 0)


@jit(4, 5, 6)
def _unpack(
    solution: Solution,
    shift: Array,
    origin: Array,
    y_origin: Array,
    has_intercept: bool,
    has_targets: bool,
    is_path: bool,
) -> tuple[Array, ...]:
    # A product, because `where(ok, params, nan)` would give a failed fit a gradient of zero.
    mark = xp.where(solution.status <= Status.MAX_ITER, 1, np.nan).astype(shift.dtype)
    params = solution.params * mark[:, None, None]
    coef = params[..., 1:]
    centre = has_intercept * xp.concatenate([origin, shift[None]])
    level = (
        params[..., 0] + y_origin[None]
        if has_intercept
        else mark[:, None] * xp.zeros_like(y_origin)[None]
    )
    intercept = level - dot(coef, centre.sum(0))
    if has_intercept:
        known = solution.intercept + (y_origin[None] - dot(coef, origin.sum(0)))
        intercept = with_derivative(xp.where(xp.isnan(known), intercept, known), intercept)
    coef = coef.swapaxes(1, 2)
    if not has_targets:
        coef, intercept, level = coef[..., 0], intercept[..., 0], level[..., 0]
    fields = (
        coef,
        intercept,
        solution.status,
        solution.n_iter,
        solution.history * mark[:, None],
        level,
    )
    return *(fields if is_path else (field[0] for field in fields)), centre
