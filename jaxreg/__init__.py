"""Linear, ridge, logistic and Poisson regression in JAX, and any smooth convex loss."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxreg.family import Family
from jaxreg.fits import glm, logistic, ols, ridge
from jaxreg.hypotheses import HypothesisTest, anova
from jaxreg.options import CVOptions, FitOptions, Options
from jaxreg.paths import glm_path, logistic_path, ridge_path
from jaxreg.predictive import Predictive
from jaxreg.results import Fit, Path
from jaxreg.status import (
    FitError,
    FitWarning,
    InputError,
    NoInferenceError,
    SeparationError,
    Status,
)
lazy from jaxreg.checking import DerivativeReport, check_derivatives
lazy from jaxreg.diagnostics import diagnose
lazy from jaxreg.distributed import shard_rows
lazy from jaxreg.findings import Diagnostics
lazy from jaxreg.operators import difference_operator
lazy from jaxreg.profiling import profile_conf_int
lazy from jaxreg.resampling import Bootstrap, bootstrap
lazy from jaxreg.selection.calls import glm_cv, logistic_cv, ridge_cv
lazy from jaxreg.selection.result import Selection, Tuning
lazy from jaxreg.selection.tuning import tune
lazy from jaxreg.storage import load, save

if TYPE_CHECKING:
    from jaxreg import analytic, losses, plot, stream
    from jaxreg import formula as formula
    from jaxreg import sklearn as sklearn

__all__ = [
    "Bootstrap",
    "CVOptions",
    "DerivativeReport",
    "Diagnostics",
    "Family",
    "Fit",
    "FitError",
    "FitOptions",
    "FitWarning",
    "HypothesisTest",
    "InputError",
    "NoInferenceError",
    "Options",
    "Path",
    "Predictive",
    "Selection",
    "SeparationError",
    "Status",
    "Tuning",
    "analytic",
    "anova",
    "bootstrap",
    "check_derivatives",
    "diagnose",
    "difference_operator",
    "glm",
    "glm_cv",
    "glm_path",
    "load",
    "logistic",
    "logistic_cv",
    "logistic_path",
    "losses",
    "ols",
    "plot",
    "profile_conf_int",
    "ridge",
    "ridge_cv",
    "ridge_path",
    "save",
    "shard_rows",
    "stream",
    "tune",
]


_SUBMODULES = ("analytic", "formula", "losses", "plot", "sklearn", "stream")


def __getattr__(name: str) -> Any:
    """A script pays only for the submodules that it uses. Two of them need extras."""
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
    try:
        return importlib.import_module(f"jaxreg.{name}")
    except ModuleNotFoundError as error:
        error.add_note(f'Install what jaxreg.{name} needs with: pip install "jaxreg[{name}]"')
        raise


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
