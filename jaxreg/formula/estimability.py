"""What a rank-deficient formula fit needs in order to tell which predictions are identified.

A fit with inference has that in its covariance. For the other results it is computed here.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg import fits
from jaxreg.frames import NamedMatrix
from jaxreg.identification import Ambiguity
from jaxreg.predictor import Estimates
from jaxreg.report import map_warnings
from jaxreg.selection.result import Selection
from jaxreg.status import Status
from jaxreg.tracing import detach, is_traced

_DESIGN_OPTIONS = ("weights", "intercept", "penalty_factor", "tikhonov", "standardize")


def attach_ambiguities(result: Any, X: NamedMatrix, options: dict[str, Any]) -> Any:
    """Return a fit, path, selection or tuning whose predictors can mask unidentified rows."""
    if isinstance(result, Estimates):
        return _attach(result, X, options)
    fit = _attach(result.fit, X, options)
    has_path = isinstance(result, Selection) and not is_traced(result.lams, fit.status)
    # The path is computed lazily, so it is read only if it can be rank deficient.
    if has_path and (fit.status == Status.RANK_DEFICIENT or np.min(result.lams) == 0):
        result = replace(result, _path=_attach(result.path, X, options))
    return result if fit is result.fit else replace(result, fit=fit)


def _attach[Result: Estimates](result: Result, X: NamedMatrix, options: dict[str, Any]) -> Result:
    if result._has_covariance_ambiguity or not X.names:
        return result
    status, lams = result.status, result._lam_per_fit
    if not is_traced(status, lams):
        is_deficient = np.asarray(status) == Status.RANK_DEFICIENT
        if not is_deficient.any():
            return result
        lams = np.asarray(lams)[is_deficient]
    # The plain penalty makes every fit at λ > 0 unique.
    is_plain = options.get("penalty_factor") is None and options.get("tikhonov") is None
    has_zero = is_traced(lams) or np.any(lams == 0)
    has_positive = not is_plain and (is_traced(lams) or np.any(lams > 0))
    ambiguities = (
        _find_ambiguity(result, X, 0.0, options) if has_zero else None,
        _find_ambiguity(result, X, 1.0, options) if has_positive else None,
    )
    return replace(result, _predictor=replace(result._predictor, ambiguities=ambiguities))


def _find_ambiguity(
    result: Estimates, X: NamedMatrix, lam: float, options: dict[str, Any]
) -> Ambiguity | None:
    """Return the ambiguity of least squares on the same design, around the center of `result`.

    It depends on the design, the weights and whether λ is 0, but not on y or the family.
    """
    shared = {name: options[name] for name in _DESIGN_OPTIONS if options.get(name) is not None}
    shared = {name: detach(value) if is_traced(value) else value for name, value in shared.items()}
    with map_warnings(lambda _: None):
        probe = fits.ridge(X, np.arange(len(X.values)) % 2, lam, inference=True, **shared)
    if (ambiguity := probe._inferred.covariance.ambiguity) is None:
        return None
    shift = probe._predictor.centre.sum(0) - result._predictor.centre.sum(0)
    return replace(ambiguity, centre=ambiguity.centre + shift)
