"""Score a grid of λ by any of the methods, and pick the best."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from jaxreg import core
from jaxreg.estimate import solve_path
from jaxreg.inputs import Request
from jaxreg.penalties import Penalty
from jaxreg.reduction import Reduced
from jaxreg.report import refuse_invalid
from jaxreg.selection.alo import approximate_leave_one_out
from jaxreg.selection.folds import Fold
from jaxreg.selection.gradient import with_derivatives
from jaxreg.selection.grid import Choice, choose, default_lams
from jaxreg.selection.kfold import cross_validate
from jaxreg.selection.leverage_one import held_out_errors, leave_one_out
from jaxreg.selection.scoring import (
    STEPWISE,
    Curve,
    score_units,
    to_curve,
)
from jaxreg.selection.smoother import evidence, make_smoother, tally_rows
from jaxreg.selection.stability import find_stable_minimum
from jaxreg.selection.study import Recipe, Study
from jaxreg.selection.verdict import mark_failures, refuse_few_rows, report_scores
from jaxreg.solution import Solution, input_status
from jaxreg.spectrum import Spectrum, spectrum_of
from jaxreg.tracing import (
    Array,
    branch,
    detach,
    is_traced,
    select,
    zero_with_unknown_derivative,
)

_EXTENSION, _MAX_EXTENSIONS = 1e-3, 2  # the factor on the least λ, and how often it is applied


@dataclass(frozen=True)
class Search:
    """Attributes:
    reduced: The whole problem, if later fits may use it.
    solved: What `solve_path` returns, if the scores needed it.
    """

    lams: Array
    curve: Curve
    choice: Choice
    reduced: Reduced | None
    solved: tuple[Solution, core.Common, Reduced | None] | None


def search(
    request: Request,
    given: Array | None,
    recipe: Recipe,
    folds: Iterable[Fold],
    smooth: Callable[..., Curve] | None = None,
    extension_count: int = 0,
) -> Search:
    """`smooth` takes the place of `smoother_curve`.

    A matrix-free problem has no spectrum to bound its default grid. Outside transformations, that
    grid is extended downwards while the score still falls at its end; `extension_count` says how
    often it has been.
    """
    problem, method = request.problem, recipe.method
    study = Study.of(problem, request.tol, given, recipe)
    study = study.with_totals() if method == "folds" else study
    reduced, spectrum, lams = _prepare(request, study, given)
    can_extend = given is None and reduced.is_matrix_free and study.is_eager
    if extension_count:
        lams = lams * np.geomspace(_EXTENSION**extension_count, 1, len(lams), dtype=lams.dtype)
    fixed, units = detach(lams), score_units(reduced.scale, recipe.per_target)
    moves = is_traced(problem, lams)
    folds = list(folds) if moves or can_extend else folds
    # Under a transformation the fits reduce the data themselves, in their own way.
    shared = None
    if study.is_eager:
        shared = replace(reduced, rows=None) if study.is_direct else reduced

    solved, own = None, input_status(reduced.status, fixed[:, None])
    if not problem.family.is_quadratic:
        # Approximate leave-one-out reads the coefficients in the basis of `reduced`.
        solved = solve_path(request, lams, reduced if method == "alo" else shared)
        own = solved[0].status
    if solved and method == "alo":
        curve = approximate_leave_one_out(study, reduced, detach(solved[0]), fixed)
    elif spectrum and method != "folds":
        curve = (smooth or smoother_curve)(study, reduced, spectrum, fixed, units)
    else:
        study = study.with_guide(reduced, solved[0]) if solved else study
        curve = cross_validate(study, folds, fixed, units)

    curve, best = mark_failures(curve, own), None
    if can_extend and extension_count < _MAX_EXTENSIONS and _is_falling_at_low_end(curve):
        return search(request, given, recipe, folds, smooth, extension_count + 1)
    if given is None and spectrum and problem.family.is_quadratic and method != "evidence":
        best = find_stable_minimum(
            replace(reduced, rows=None), spectrum, study.problem.weights, fixed, curve.scores
        )
    if moves:
        scores = with_derivatives(curve.scores, problem, study.tol, lams, list(folds), recipe)
        stderr = curve.stderr + zero_with_unknown_derivative((problem, lams))
        curve = Curve(scores, stderr, curve.status)
    choice = choose(lams, curve, given is None and recipe.scoring not in STEPWISE, best)
    report_scores(fixed, curve, own)
    return Search(lams, curve, choice, shared, solved)


def _is_falling_at_low_end(curve: Curve) -> bool:
    """Whether the least λ has the best score, by more than 1%, for any target."""
    scores = np.asarray(curve.scores)
    return bool((scores[0] + 0.01 * np.abs(scores[0]) < scores[1:].min(axis=0)).any())


def leave_one_out_errors(request: Request, lams: Array, recipe: Recipe) -> tuple[Array, Reduced]:
    """y less its prediction from the other rows, (n, L, targets), for concrete data."""
    study = Study.of(request.problem, request.tol, lams, recipe)
    reduced, spectrum, lams = _prepare(request, study, lams)
    assert spectrum is not None
    errors = held_out_errors(study, reduced, make_smoother(reduced, spectrum, lams), lams)
    return errors, replace(reduced, rows=None)


def _prepare(
    request: Request, study: Study, lams: Array | None
) -> tuple[Reduced, Spectrum | None, Array]:
    """Reduce and check the whole problem, and make a grid if there is none."""
    zero = np.zeros((), study.problem.dtype)
    is_smoother = study.recipe.method in ("loo", "gcv", "evidence")
    needs_spectrum = lams is None or is_smoother
    reduced = study.reduce(zero if needs_spectrum else detach(lams), keep_rows=is_smoother)
    refuse_invalid(request, detach(lams), reduced.status)
    refuse_few_rows(study.problem)
    if reduced.is_matrix_free and lams is None:
        return reduced, None, default_lams(reduced, None)
    if not needs_spectrum:
        return reduced, None, lams
    spectrum = spectrum_of(reduced, zero)
    return reduced, spectrum, default_lams(reduced, spectrum) if lams is None else lams


def smoother_curve(
    study: Study, reduced: Reduced, spectrum: Spectrum, lams: Array, units: Array
) -> Curve:
    recipe, smoother = study.recipe, make_smoother(reduced, spectrum, lams)
    if recipe.method == "evidence":
        return evidence(smoother, replace(reduced, rows=None), spectrum, lams, recipe.per_target)
    if recipe.method == "gcv":
        return to_curve(tally_rows(smoother, smoother.shares, units, True), units)
    curve = leave_one_out(study, reduced, smoother, lams, units)
    if study.problem.penalty.is_plain:
        return curve

    def with_plain_zeros() -> Curve:
        # A refit at λ = 0 that is not unique has the least norm, as under a fading plain penalty.
        plain, zero = study.changed(penalty=Penalty()), np.zeros(1, lams.dtype)
        reduced = plain.reduce(zero, keep_rows=True)
        at_zero = smoother_curve(plain, reduced, spectrum_of(reduced, zero[0]), zero, units)
        return select(lams == 0, at_zero, curve)

    return branch((lams > 0).all() | (smoother.gaps > 0.01).all(), lambda: curve, with_plain_zeros)
