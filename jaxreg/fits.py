"""Single fits: least squares, ridge, logistic regression, and any other family."""

from typing import Any, Unpack

from jaxreg.estimate import fit_single
from jaxreg.families import GAUSSIAN, MULTINOMIAL, as_family
from jaxreg.family import Family
from jaxreg.inputs import as_shaped, pose
from jaxreg.messages import Message, Parameter
from jaxreg.options import FitOptions, check_names
from jaxreg.precision import follows_input
from jaxreg.results import Fit
from jaxreg.status import InputError
from jaxreg.tracing import is_traced


def ols(X: Any, y: Any, **options: Unpack[FitOptions]) -> Fit:
    """Least squares: minimise Σ wᵢ (yᵢ − b − xᵢᵀr)².

    With dependent columns it warns, and returns the coefficients of least norm.

    Args:
        X: (n, p) The predictors, without a column of ones.
        y: (n,), or (n, k) for k targets.
        **options: See `jaxreg.Options` and `jaxreg.FitOptions`.

    Examples:
        >>> fit = jaxreg.ols([[0], [1], [2], [3]], [1, 3, 5, 7])
        >>> print(fit.params.round(6))
        [1. 2.]
    """
    return ridge(X, y, 0.0, **options)


@follows_input
def ridge(X: Any, y: Any, lam: Any, **options: Unpack[FitOptions]) -> Fit:
    """Ridge or Tikhonov regression: minimise Σ wᵢ (yᵢ − b − xᵢᵀr)² + λ ‖r‖².

    Args:
        X: (n, p) The predictors, without a column of ones.
        y: (n,), or (n, k) for k targets.
        lam: λ ≥ 0, which is scikit-learn's `alpha`; or (k,), one for each target.
        **options: See `jaxreg.Options` and `jaxreg.FitOptions`.

    Examples:
        >>> fit = jaxreg.ridge([[0], [1], [2], [3]], [1, 3, 5, 7], lam=5.0)
        >>> print(fit.coef.round(6))
        [1.]
    """
    check_names(options, FitOptions)
    request = pose(GAUSSIAN, X, y, options)
    per_target = request.problem.y.shape[1:] if request.has_targets else ()
    lam = as_shaped(
        "lam", lam, "ridge fits one λ per target (ridge_path takes many)", (), per_target
    )
    return fit_single(request, lam, options)


@follows_input
def logistic(
    X: Any,
    y: Any,
    lam: Any = 0.0,
    *,
    classes: Any = None,
    firth: bool = False,
    **options: Unpack[FitOptions],
) -> Fit:
    """Logistic regression: minimise Σ wᵢ lossᵢ / Σ wᵢ + λ ‖r‖².

    With k ≥ 3 classes it is multinomial, and `coef` is (p, k). At λ = 0 the first class is the
    reference, and its column is 0; at λ > 0 the columns sum to 0.

    Args:
        X: (n, p) The predictors, without a column of ones.
        y: (n,) Any labels, or proportions in [0, 1] with the trials as `weights`.
        lam: λ ≥ 0. scikit-learn's `C` is 1 / (2 λ Σ wᵢ).
        classes: The labels; of two, the second is modelled. By default, those of y, in the
            declared order of a categorical, and else sorted.
        firth: Add half the log determinant of the information to the log likelihood. The
            coefficients then are finite even on separated data, and less biased.
        **options: See `jaxreg.Options` and `jaxreg.FitOptions`.

    Raises:
        SeparationError: The unpenalised columns separate the classes.

    Examples:
        >>> fit = jaxreg.logistic([[0], [1], [2], [3]], ["no", "yes", "no", "yes"])
        >>> print(fit.coef.round(4), fit.predict_class([[0], [3]]))
        [0.9082] ['no' 'yes']
    """
    return _fit("logistic", MULTINOMIAL, X, y, lam, options, classes, bool(firth))


@follows_input
def glm(
    X: Any,
    y: Any,
    family: Any,
    lam: Any = 0.0,
    *,
    classes: Any = None,
    **options: Unpack[FitOptions],
) -> Fit:
    """Any family: minimise Σ wᵢ loss(ηᵢ, yᵢ) / Σ wᵢ + λ ‖r‖².

    Args:
        X: (n, p) The predictors, without a column of ones.
        y: (n,) The response.
        family: "poisson", "binomial", "multinomial", a `jaxreg.Family`, or just its loss.
        lam: λ ≥ 0. The `alpha` of scikit-learn's `PoissonRegressor` is 2λ.
        classes: As in `logistic`.
        **options: See `jaxreg.Options` and `jaxreg.FitOptions`.

    Examples:
        >>> fit = jaxreg.glm([0, 0, 1, 1], [2, 4, 6, 30], "poisson", offset=np.log([1, 2, 1, 5]))
        >>> print(np.exp(fit.params).round(6))
        [2. 3.]
    """
    return _fit("glm", as_family(family), X, y, lam, options, classes)


def _fit(
    name: str,
    family: Family,
    X: Any,
    y: Any,
    lam: Any,
    options: FitOptions,
    classes: Any,
    firth: bool = False,
) -> Fit:
    check_names(options, FitOptions)
    request = pose(family, X, y, options, classes, firth)
    lam = as_shaped("lam", lam, f"{name} fits one λ ({name}_path takes many)", ())
    if firth and (is_traced(lam) or lam != 0):
        reason = " is a penalty of its own; leave "
        raise InputError(Message(Parameter("firth", "True"), reason, Parameter("lam"), " out."))
    return fit_single(request, lam, options)
