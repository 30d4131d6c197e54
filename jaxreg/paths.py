"""Sweeps: the fits at many λ, for little more than the cost of a few."""

from typing import Any, Unpack

from jaxreg.estimate import fit_path
from jaxreg.families import GAUSSIAN, MULTINOMIAL, as_family
from jaxreg.family import Family
from jaxreg.inputs import as_lams, pose
from jaxreg.options import Options, check_names
from jaxreg.precision import follows_input
from jaxreg.results import Path


def _sweep(
    family: Family,
    X: Any,
    y: Any,
    lams: Any,
    options: Options,
    classes: Any = None,
    edf: bool = False,
) -> Path:
    check_names(options, Options)
    request = pose(family, X, y, options, classes)
    return fit_path(request, as_lams(lams), with_edf=bool(edf))


@follows_input
def ridge_path(X: Any, y: Any, lams: Any, **options: Unpack[Options]) -> Path:
    """`ridge` at each of `lams`, which may be in any order, repeated or zero.

    Examples:
        >>> path = jaxreg.ridge_path([[0], [1], [2], [3]], [1, 3, 5, 7], [5.0, 0.0, 15.0])
        >>> print(path.coef[:, 0].round(6))
        [1.  2.  0.5]
    """
    return _sweep(GAUSSIAN, X, y, lams, options)


@follows_input
def logistic_path(
    X: Any, y: Any, lams: Any, *, classes: Any = None, edf: bool = False, **options: Unpack[Options]
) -> Path:
    """`logistic` at each of `lams`, which may be in any order, repeated or zero.

    A λ at which the fit fails gets NaN, a status and a warning; the others stand.

    Args:
        edf: Compute the effective degrees of freedom too, at the cost of a Hessian for each λ.

    Examples:
        >>> path = jaxreg.logistic_path([[0], [1], [2], [3]], [0, 1, 0, 1], [0.0, 1.0])
        >>> print(path.coef[:, 0].round(4), path.converged)
        [0.9082 0.1081] [ True  True]
    """
    return _sweep(MULTINOMIAL, X, y, lams, options, classes, edf)


@follows_input
def glm_path(
    X: Any,
    y: Any,
    family: Any,
    lams: Any,
    *,
    classes: Any = None,
    edf: bool = False,
    **options: Unpack[Options],
) -> Path:
    """`glm` at each of `lams`, as `logistic_path` is `logistic`.

    Examples:
        >>> path = jaxreg.glm_path([0, 0, 1, 1], [1, 3, 5, 7], "poisson", [0.0, 1.0])
        >>> print(np.exp(path.coef[:, 0]).round(3))
        [3.    1.397]
    """
    return _sweep(as_family(family), X, y, lams, options, classes, edf)
