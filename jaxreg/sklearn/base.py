"""What the estimators share: the checks of their parameters and of their data."""

import inspect
from functools import lru_cache
from numbers import Real
from typing import Any, ClassVar, NoReturn

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import validate_data

from jaxreg.frames import NamedMatrix
from jaxreg.inputs import as_shaped
from jaxreg.mapped import is_mapped
from jaxreg.messages import Message, Parameter
from jaxreg.precision import as_numbers
from jaxreg.results import Fit
from jaxreg.status import FitError, InputError, Status

# Values that ask for the plain L2 model, beside each parameter's default.
_PLAIN = {
    "l1_ratio": (0, None),
    "l1_ratios": ([0], None),
    "dual": (False,),
    "intercept_scaling": (1,),
}
_WHY = {
    **dict.fromkeys(("l1_ratio", "l1_ratios"), "jaxreg has only the L2 penalty"),
    "positive": "jaxreg has no bounds",
    "dual": "jaxreg chooses the form itself",
}


class Estimator:
    """Goes before a class of scikit-learn's.

    Attributes:
        fit_: The `jaxreg.Fit`, with its standard errors, intervals and summary.
    """

    fit_: Fit
    # Any other parameter, those of later releases too, must keep its default.
    _supported: ClassVar[tuple[str, ...]]

    def _check_parameters(self: Any) -> None:
        self._validate_params()
        for name, default in _inherited_defaults(self.__class__).items():
            if name not in self._supported:
                allowed = (default, *_PLAIN.get(name, ()))
                if not any(_same(getattr(self, name), value) for value in allowed):
                    self._refuse(name, _WHY.get(name, "leave it at its default"))

    def _refuse(self, name: str, why: str) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} does not support {name}={getattr(self, name)!r}: {why}."
        )

    def _read(
        self, X: Any, y: Any, sample_weight: Any, **checks: Any
    ) -> tuple[NamedMatrix, Any, Any]:
        self._check_parameters()
        # The fit finds NaN in X without a pass of its own.
        checks |= {"accept_sparse": "csr", "ensure_all_finite": False}
        X, y = validate_data(self, X, y, dtype=None if is_mapped(X) else np.float64, **checks)
        names = getattr(self, "feature_names_in_", None)
        if isinstance(sample_weight, Real):
            sample_weight = np.full(len(y), sample_weight)
        if sample_weight is not None:
            reason = f"X has {len(y)} rows"
            sample_weight = as_shaped("sample_weight", np.asarray(sample_weight), reason, (len(y),))
        return NamedMatrix(X, None if names is None else tuple(names)), y, sample_weight

    def _route(self, sample_weight: Any, params: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The splitter's arguments, such as groups, and whether the scores are weighted."""
        if not get_config()["enable_metadata_routing"]:
            if params:
                raise ValueError(
                    f"fit takes {sorted(params)} only if enable_metadata_routing=True."
                )
            return {}, True
        routed = process_routing(self, "fit", sample_weight=sample_weight, **params)
        if others := set(routed.scorer.score) - {"sample_weight"}:
            raise ValueError(f"jaxreg passes only sample_weight to a scorer, not {sorted(others)}.")
        return routed.splitter.split, "sample_weight" in routed.scorer.score

    @property
    def set_callbacks(self) -> NoReturn:
        raise AttributeError("jaxreg's solvers do not support callbacks.")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.sparse, tags.array_api_support = True, False
        return tags


def read_candidates(name: str, values: Any) -> np.ndarray:
    """Validate the grid `alphas` or `Cs`. Both allow no penalty, and neither an infinite one."""
    grid = as_numbers(name, values)
    if grid.ndim != 1 or not grid.size:
        advice = f" has shape {grid.shape}; pass a list of at least one candidate."
        raise InputError(Message(Parameter(name), advice))
    is_valid = grid > 0 if name == "Cs" else (grid >= 0) & (grid < np.inf)
    if not is_valid.all():
        domain = "above 0" if name == "Cs" else "that are finite and at least 0"
        advice = f" holds {grid[~is_valid][0]:g}; pass values {domain}."
        raise FitError(Message(Parameter(name), advice), Status.INVALID_LAM)
    return grid


@lru_cache(maxsize=64)
def _inherited_defaults(kind: type) -> dict[str, Any]:
    """A user's subclass may have parameters of its own, which are not ours to judge."""
    original = next(c for c in kind.__mro__ if c.__module__.startswith("sklearn.linear"))
    inherited, own = (inspect.signature(c).parameters for c in (original, kind))
    return {name: parameter.default for name, parameter in own.items() if name in inherited}


def _same(value: Any, other: Any) -> bool:
    return value is other or np.array_equal(np.asarray(value, object), np.asarray(other, object))
