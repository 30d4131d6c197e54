"""Errors and warnings in scikit-learn's terms: its parameter names and its warning category."""

from collections.abc import Callable
from functools import wraps

from sklearn.exceptions import ConvergenceWarning

from jaxreg.messages import Message, Parameter
from jaxreg.report import map_warnings
from jaxreg.status import FitWarning, InputError, Status

_PARAMETER_NAMES = {
    "lam": "alpha",
    "lams": "alphas",
    "weights": "sample_weight",
    "intercept": "fit_intercept",
}
# A remedy may name one of these, which only the library's own calls take.
_LIBRARY_PARAMETERS = ("firth", "cov_type", "inference")


class FitConvergenceWarning(FitWarning, ConvergenceWarning):
    """The solver reached `max_iter`. Filters for either base class match it."""


def _rename_parameter(parameter: Parameter) -> str | Parameter:
    if parameter.name in _LIBRARY_PARAMETERS:
        return f"{parameter} (to jaxreg's own functions)"
    return Parameter(_PARAMETER_NAMES.get(parameter.name, parameter.name), parameter.value)


def _build_warning(text: str) -> FitWarning:
    message = Message(text)
    category = FitConvergenceWarning if Status.MAX_ITER.message in message else FitWarning
    return category(message.map_parts(map_parameter=_rename_parameter))


def translate_messages[**P, T](fit: Callable[P, T]) -> Callable[P, T]:
    """Decorate an estimator's `fit`."""

    @wraps(fit)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with map_warnings(_build_warning):
                return fit(*args, **kwargs)
        except InputError as error:
            error.message = error.message.map_parts(map_parameter=_rename_parameter)
            error.args = (error.message, *error.args[1:])
            error.parameter = _PARAMETER_NAMES.get(error.parameter or "", error.parameter)
            raise

    return call
