"""The fixed list of functions that a formula may call."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS, ContrastsRegistry

from jaxreg.formula.splines import Parts, evaluate_padded_spline, learn_spline

_UFUNCS = (
    "abs arccos arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor log log10 "
    "log1p log2 maximum minimum power sign sin sinh sqrt square tan tanh"
)

# With the number of arguments: NumPy would write the result into a further one.
ELEMENTWISE: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), getattr(np, name).nin) for name in _UFUNCS.split()},
    "exp10": (partial(np.power, 10.0), 1),  # formulaic's is the tenth power
    "round": (np.round, 1),
    "clip": (np.clip, 3),
    "where": (np.where, 3),
    "I": (lambda values: values, 1),
}

# These learn a state from the fitted rows, such as a mean or knots, and apply it to new ones.
STATEFUL: dict[str, Callable[..., Any]] = {
    **{name: TRANSFORMS[name] for name in ("center", "scale", "standardize", "poly", "cr", "cc")},
    "bs": partial(TRANSFORMS["bs"], extrapolation="extend"),  # as in R
    "cs": TRANSFORMS["cs"],
}

CONTRASTS: dict[str, Callable[..., Any]] = {
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{
        f"contr.{name}": getattr(ContrastsRegistry, name)
        for name in ("treatment", "sum", "helmert", "diff", "poly", "SAS")
    },
}

CONSTANTS = {"np.pi": np.pi, "np.e": np.e, "TRUE": True, "FALSE": False}


def transform(name: str, values: Any, arguments: Any, keywords: Any, state: dict[str, Any]) -> Any:
    """One of `STATEFUL`. It learns from the `values` whatever the `state` lacks, and adds it."""
    try:
        if name == "bs" and not state:
            x = np.ravel(values)
            settings = bind_settings(name, arguments, keywords)
            state.update(learn_spline(settings, lambda: iter([x]), _compute_quantiles))
        if name == "poly" and not state:
            settings = bind_settings(name, arguments, keywords)
            validate_poly_degree(settings, lambda: iter([np.ravel(values)]))
        if "padding" in state:
            return evaluate_padded_spline(values, bind_settings(name, arguments, keywords), state)
        return STATEFUL[name](values, *arguments, _state=state, **keywords)
    except ValueError as error:
        raise ArithmeticError(error) from error


def bind_settings(name: str, arguments: Any, keywords: Any) -> dict[str, Any]:
    """Return all the arguments of a stateful transform by name, with defaults filled in."""
    call = signature(STATEFUL[name]).bind(None, *arguments, **keywords)
    call.apply_defaults()
    return call.arguments


def validate_poly_degree(settings: dict[str, Any], parts: Parts) -> None:
    """Orthogonal polynomials of degree d exist only on more than d distinct points."""
    degree = settings["degree"]
    if type(degree) is not int or degree < 1:
        raise ArithmeticError(f"the degree is {degree!r}; pass a whole number from 1 up.")
    if settings["raw"]:
        return
    distinct = np.empty(0)
    for x in parts():
        for values in (x[: 100 * degree], x):  # a prefix usually suffices, and is faster to sort
            distinct = np.union1d(distinct, values)
            if len(distinct) > degree:
                return
    remedy = f"Use a degree of at most {len(distinct) - 1}, or C(…) for categories"
    raise ArithmeticError(
        f"degree {degree} needs at least {degree + 1} distinct values, but the fitted rows have "
        f"{len(distinct)}. {remedy if len(distinct) > 1 else 'Leave the term out'}."
    )


def _compute_quantiles(parts: Parts, count: int) -> list[float]:
    return np.quantile(np.concatenate([*parts()]), np.linspace(0, 1, count + 2)[1:-1]).tolist()


def freeze(state: Any) -> Any:
    """A transform's state as JSON can hold it."""
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        return {key: freeze(value) for key, value in state.items()}
    if isinstance(state, dict):  # `poly` counts from 0
        return [freeze(state[key]) for key in range(len(state))]
    return np.asarray(state).tolist()


def thaw(state: dict[str, Any]) -> dict[str, Any]:
    return {key: np.array(v) if isinstance(v, list) else v for key, v in state.items()}
