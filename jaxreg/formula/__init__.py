"""The fits, from a formula and a table. `docs/formulas.md` has the details.

Each takes `formula, data` in place of `X, y`, and otherwise the arguments of its namesake.
`weights`, `offset`, `clusters` and `cv_groups` may name columns. The results predict from tables.

Examples:
    >>> data = {"dose": [1, 2, 3, 1, 2, None], "arm": list("aaabbb"), "y": [2, 4, 6, 5, 7, 0]}
    >>> fit = jaxreg.formula.ols("y ~ dose + arm", data)
    >>> print(fit.terms, fit.coef.round(6), fit.n_dropped)
    ('Intercept', 'dose', 'arm[T.b]') [2. 3.] 1
    >>> print(fit.predict({"dose": [4, None], "arm": ["b", "a"]}).round(6))
    [11. nan]
"""

from collections.abc import Callable
from typing import Any, Unpack

from jaxreg import fits, paths
from jaxreg.families import GAUSSIAN, as_family
from jaxreg.formula.categories import validate_classes_option
from jaxreg.formula.estimability import attach_ambiguities
from jaxreg.formula.model import learn, require_terms
from jaxreg.options import ROW_OPTIONS, FitOptions, Options
from jaxreg.results import Fit, Path
lazy from jaxreg.selection import calls, tuning
lazy from jaxreg.selection.result import Selection, Tuning

__all__ = [
    "glm",
    "glm_cv",
    "glm_path",
    "logistic",
    "logistic_cv",
    "logistic_path",
    "ols",
    "ridge",
    "ridge_cv",
    "ridge_path",
    "tune",
]


def _run[T](
    call: Callable[..., T], kind: Any, formula: str, data: Any, options: Any, *arguments: Any
) -> T:
    if "intercept" in options:
        raise ValueError('The formula decides on the intercept; end it with "- 1" to have none.')
    given = {option: options[option] for option in ROW_OPTIONS if option in options}
    X, y, found = learn(formula, data, given, as_family(kind, GAUSSIAN).has_classes)
    if call.__module__ != fits.__name__:
        require_terms(formula, X.names)
    validate_classes_option(X.formula.outcomes[0], options.get("classes"))  # type: ignore[union-attr]
    options = options | found
    return attach_ambiguities(call(X, y, *arguments, **options), X, options)


def ols(formula: str, data: Any, **options: Unpack[FitOptions]) -> Fit:
    """`jaxreg.ols`. "y1 + y2 ~ x" has two targets."""
    return _run(fits.ols, "gaussian", formula, data, options)


def ridge(formula: str, data: Any, lam: Any, **options: Unpack[FitOptions]) -> Fit:
    """`jaxreg.ridge`."""
    return _run(fits.ridge, "gaussian", formula, data, options, lam)


def logistic(formula: str, data: Any, lam: Any = 0.0, **options: Any) -> Fit:
    """`jaxreg.logistic`. The response may be text, booleans, numbers or proportions."""
    return _run(fits.logistic, "binomial", formula, data, options, lam)


def glm(formula: str, data: Any, family: Any, lam: Any = 0.0, **options: Any) -> Fit:
    """`jaxreg.glm`."""
    return _run(fits.glm, family, formula, data, options, family, lam)


def ridge_path(formula: str, data: Any, lams: Any, **options: Unpack[Options]) -> Path:
    """`jaxreg.ridge_path`."""
    return _run(paths.ridge_path, "gaussian", formula, data, options, lams)


def logistic_path(formula: str, data: Any, lams: Any, **options: Any) -> Path:
    """`jaxreg.logistic_path`."""
    return _run(paths.logistic_path, "binomial", formula, data, options, lams)


def glm_path(formula: str, data: Any, family: Any, lams: Any, **options: Any) -> Path:
    """`jaxreg.glm_path`."""
    return _run(paths.glm_path, family, formula, data, options, family, lams)


def ridge_cv(
    formula: str, data: Any, lams: Any = None, cv: Any = "loo", **options: Any
) -> Selection:
    """`jaxreg.ridge_cv`."""
    return _run(calls.ridge_cv, "gaussian", formula, data, options, lams, cv)


def logistic_cv(
    formula: str, data: Any, lams: Any = None, cv: Any = None, **options: Any
) -> Selection:
    """`jaxreg.logistic_cv`."""
    return _run(calls.logistic_cv, "binomial", formula, data, options, lams, cv)


def glm_cv(
    formula: str, data: Any, family: Any, lams: Any = None, cv: Any = None, **options: Any
) -> Selection:
    """`jaxreg.glm_cv`."""
    return _run(calls.glm_cv, family, formula, data, options, family, lams, cv)


def tune(formula: str, data: Any, groups: Any = None, cv: Any = None, **options: Any) -> Tuning:
    """`jaxreg.tune`. By default each term is a group, such as all the levels of a category."""

    def call(X: Any, y: Any, **options: Any) -> Tuning:
        pairs = zip(X.formula.terms, X.formula.names, strict=True)
        by_term = [":".join(term) for term, names in pairs for _ in names]
        return tuning.tune(X, y, by_term if groups is None else groups, cv, **options)

    return _run(call, options.get("family", "gaussian"), formula, data, options)
