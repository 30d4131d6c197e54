"""Choose λ by cross-validation, at little more than the cost of the sweep."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, Unpack

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.core import needs_rows
from jaxreg.covariance import Sampling
from jaxreg.estimate import finish_path, fit_once, narrow_lams, solve_path
from jaxreg.families import GAUSSIAN, MULTINOMIAL, as_family
from jaxreg.inference import Inference, infer
from jaxreg.inputs import (
    Request,
    as_lams,
    as_sampling,
    for_edf,
    for_lams,
    pose,
    refuse_joint_matrix,
    with_factor,
)
from jaxreg.messages import Message, Parameter
from jaxreg.options import CVOptions, check_names
from jaxreg.penalties import Penalty
from jaxreg.precision import follows_input
from jaxreg.response import respond
from jaxreg.results import Path
from jaxreg.routes import can_leave_one_out
from jaxreg.selection.alo import is_too_sharp
from jaxreg.selection.cluster_splits import get_cluster_codes, resolve_cluster_cv
from jaxreg.selection.folds import Fold, make_folds
from jaxreg.selection.result import PathRecipe, Selection
from jaxreg.selection.scoring import Curve
from jaxreg.selection.search import Search, search
from jaxreg.selection.study import Recipe
from jaxreg.selection.verdict import report_end
from jaxreg.status import InputError
from jaxreg.threads import blas_threads_for
from jaxreg.tracing import Array, detach, is_traced
from jaxreg.unformed import Unformed

# Approximate leave-one-out takes the whole Hessian, and a classes × classes solve for each row.
_MAX_ALO_PARAMS, _MAX_ALO_CLASSES = 1500, 30


@follows_input
def ridge_cv(
    X: Any,
    y: Any,
    lams: Any = None,
    cv: Any = None,
    *,
    per_target: bool = False,
    **options: Unpack[CVOptions],
) -> Selection:
    """`ridge` at the λ of least cross-validated mean squared error.

    Args:
        lams: (L,) The candidates. By default a grid spans the spectrum of X, and the best λ is
            sought between its points; a spurious minimum of an ill-posed problem is skipped.
        cv: "loo" for exact leave-one-out, "gcv", "evidence" for the marginal likelihood, a number
            of shuffled folds, a scikit-learn splitter, or pairs of training and test rows. The
            default is "loo", but five folds for a sparse X that is too large for that. Given
            `clusters`, the default is five folds, and folds and "loo" hold out whole clusters.
        per_target: Choose a λ for each column of y.
        **options: See `jaxreg.Options`, `jaxreg.FitOptions` and `jaxreg.CVOptions`.

    Examples:
        >>> x = np.arange(20.0)
        >>> best = jaxreg.ridge_cv(x, x + 20 * np.cos(5 * x), [1.0, 300.0, 1e5])
        >>> print(best.lam, best.scores.round())
        300.0 [253. 246. 250.]
    """
    check_names(options, CVOptions)
    request = pose(GAUSSIAN, X, y, options)
    request, cv = for_cv(request, cv, lams, options)
    recipe = make_recipe(request, cv, options, bool(per_target) and request.has_targets)
    return select_lam(request, lams, recipe, _folds(request, cv, options), options)


@follows_input
def logistic_cv(
    X: Any,
    y: Any,
    lams: Any = None,
    cv: Any = None,
    *,
    classes: Any = None,
    edf: bool = False,
    **options: Unpack[CVOptions],
) -> Selection:
    """`logistic` at the λ of least cross-validated log loss, or of another `scoring`.

    Args:
        lams: As in `ridge_cv`.
        cv: "alo" for approximate leave-one-out, a number of shuffled and stratified folds, a
            scikit-learn splitter, or pairs of training and test rows. The default is "alo", but
            five folds where many classes and columns would make that too slow. Given `clusters`,
            the default is five folds, and folds and "alo" hold out whole clusters.
        edf: As in `logistic_path`, for the result's path.
        **options: See `jaxreg.Options`, `jaxreg.FitOptions` and `jaxreg.CVOptions`.

    Examples:
        >>> x = np.arange(40.0)
        >>> print(jaxreg.logistic_cv(x, x + 25 * np.cos(5 * x) > 20, [1e-3, 1.0, 1e3]).lam)
        1.0
    """
    return glm_cv(X, y, MULTINOMIAL.name, lams, cv, classes=classes, edf=edf, **options)


@follows_input
def glm_cv(
    X: Any,
    y: Any,
    family: Any,
    lams: Any = None,
    cv: Any = None,
    *,
    classes: Any = None,
    edf: bool = False,
    **options: Unpack[CVOptions],
) -> Selection:
    """`glm` at the λ of least cross-validated loss. The other arguments are `logistic_cv`'s.

    The default `cv` is also five folds where the loss bends too sharply for "alo".

    Examples:
        >>> x = np.arange(40.0)
        >>> counts = np.round(3 + x / 10 + 3 * np.cos(5 * x))
        >>> print(jaxreg.glm_cv(x, counts, "poisson", [1e-3, 10.0, 1e5]).lam)
        10.0
    """
    check_names(options, CVOptions)
    request = pose(as_family(family), X, y, options, classes)
    request, cv = for_cv(for_edf(request, edf), cv, lams, options)
    recipe = make_recipe(request, cv, options, False)
    return select_lam(request, lams, recipe, _folds(request, cv, options), options, bool(edf))


def for_cv(request: Request, cv: Any, lams: Any, options: CVOptions) -> tuple[Request, Any]:
    """Also returns `cv`, or the default."""
    weights = request.problem.weights
    if (codes := get_cluster_codes(options, weights)) is not None:
        leave_one_out = "loo" if request.problem.family.is_quadratic else "alo"
        cv = resolve_cluster_cv(cv, codes, weights, leave_one_out)
    cv = _default_cv(request) if cv is None else cv
    if isinstance(cv, str) and cv in ("loo", "gcv", "evidence", "alo"):
        return with_factor(request, f"cv={cv!r}", "Use folds, such as cv=5."), cv
    return request if lams is None else for_lams(request, as_lams(lams)), cv


def _default_cv(request: Request) -> str | int:
    problem = request.problem
    if not can_leave_one_out(problem):
        return 5
    if problem.family.is_quadratic:
        return "loo"
    classes, p = problem.classes, problem.X.shape[1]
    is_large = classes > 1 and (classes * (p + 1) > _MAX_ALO_PARAMS or classes > _MAX_ALO_CLASSES)
    if problem.family.is_vetted or is_traced(problem.y, problem.weights, problem.offset):
        return 5 if is_large else "alo"
    with jax.core.eval_context():
        null = respond(detach(replace(problem, X=None, penalty=Penalty(), init=None))).null
        return 5 if is_too_sharp(null, problem) else "alo"


def _folds(request: Request, cv: Any, options: CVOptions) -> Iterable[Fold]:
    """Made only as they are needed, and so after the data has been checked."""
    if not isinstance(cv, str):
        yield from make_folds(cv, detach(request.problem), options)


def make_recipe(request: Request, cv: Any, options: CVOptions, per_target: bool) -> Recipe:
    family = request.problem.family
    names = ("loo", "gcv", "evidence") if family.is_quadratic else ("alo",)
    is_splitter = hasattr(cv, "split") and not isinstance(cv, str | type)
    if not (
        cv in names if isinstance(cv, str) else is_splitter or isinstance(cv, Integral | Iterable)
    ):
        choices = f"{', '.join(map(repr, names))}, a number of folds or a splitter"
        raise InputError(Message(Parameter("cv"), f" is {cv!r}; pass {choices}."))
    if options.get("cv_groups") is not None and not is_splitter:
        raise ValueError("cv_groups needs a splitter as cv, such as GroupKFold(5).")
    if isinstance(cv, str):
        refuse_joint_matrix(request.problem, f"cv={cv!r}", "Use folds, such as cv=5.")
    scorings = family.scorings
    scoring = options.get("scoring") or scorings[0]
    if scoring not in scorings:
        choices = " or ".join(map(repr, scorings))
        raise InputError(Message(Parameter("scoring"), f" is {scoring!r}; choose {choices}."))
    as_sampling(options, request.problem, np.zeros(()))  # to refuse bad options before the work
    return Recipe(cv if isinstance(cv, str) else "folds", scoring, per_target, request.settings)


def select_lam(
    request: Request,
    given: Any,
    recipe: Recipe,
    folds: Iterable[Fold],
    options: CVOptions,
    with_edf: bool = False,
    smooth: Callable[..., Curve] | None = None,
    infer: Callable[..., Inference] = infer,
) -> Selection:
    """The last two arguments serve data whose rows are not in the request."""
    problem = request.problem
    given = None if given is None else narrow_lams(as_lams(given), problem.dtype)
    shape = problem.y.shape[1:] * recipe.per_target
    sampling = as_sampling(options, problem, np.zeros(shape))
    with blas_threads_for(problem.X):
        best = _select(request, given, sampling, recipe, folds, with_edf, smooth, infer)
    if given is not None:
        report_end(detach(best.lam), best.is_at_end)
    return best


def _select(
    request: Request,
    given: Array | None,
    sampling: Sampling | None,
    recipe: Recipe,
    folds: Iterable[Fold] = (),
    with_edf: bool = False,
    smooth: Callable[..., Curve] | None = None,
    infer: Callable[..., Inference] = infer,
) -> Selection:
    found = search(request, given, recipe, folds, smooth)
    path = _path(request, found, with_edf)
    curve, choice = found.curve, found.choice
    fields = (curve.scores, curve.stderr, choice.lam, choice.lam_1se, choice.is_at_end)
    scores, stderr, lam, lam_1se, is_at_end = (
        a if recipe.per_target else a[..., 0] for a in fields
    )
    fit = fit_once(request, lam, sampling, found.reduced, infer=infer)
    lams, names = xp.asarray(found.lams), (recipe.method, recipe.scoring)
    return Selection(lams, scores, stderr, curve.status, lam, lam_1se, is_at_end, fit, path, *names)


def _path(request: Request, found: Search, with_edf: bool) -> Path | PathRecipe:
    lams, reduced = found.lams, found.reduced
    is_lazy = request.has_targets and request.settings.solver == "closed_form"
    is_lazy = is_lazy & (not (isinstance(request.problem.X, Unformed) and request.problem.is_wide))
    if (
        is_lazy
        and reduced
        and not (is_traced(request, lams) or needs_rows(request.problem, reduced))
    ):
        return PathRecipe.of(request, reduced, lams)
    return finish_path(
        request, lams, *(found.solved or solve_path(request, lams, reduced)), with_edf
    )
