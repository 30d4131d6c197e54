"""The knots of `bs`, placed as R's `splines::bs` places them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS

Parts = Callable[[], Iterator[np.ndarray]]  # each call yields the values again, chunk by chunk


def learn_spline(
    settings: dict[str, Any], parts: Parts, compute_quantiles: Callable[[Parts, int], list[float]]
) -> dict[str, Any]:
    """Return the state from which formulaic evaluates the basis: the bounds and sorted knots.

    Args:
        settings: The arguments of `bs`, by name.
        compute_quantiles: Returns a given number of evenly spaced interior quantiles.
    """
    degree, df, knots = settings["degree"], settings["df"], settings["knots"]
    if type(degree) is not int or degree < 0:
        raise ArithmeticError(f"degree is {degree!r}; pass a whole number from 0 up.")
    if df is not None and knots is not None:
        raise ArithmeticError("pass df or knots, not both.")
    lower, upper = _find_bounds(settings, parts)
    if df is None:
        interior = _read_knots(knots)
    else:
        minimum_df = degree + bool(settings["include_intercept"])
        if df % 1 or df < max(minimum_df, 1):
            raise ArithmeticError(
                f"df is {df!r}; for degree {degree}, pass a whole number from "
                f"{max(minimum_df, 1)} up."
            )

        def iter_inside() -> Iterator[np.ndarray]:
            return (x[(x >= lower) & (x <= upper)] for x in parts())

        if df > minimum_df and not any(map(len, iter_inside())):
            raise ArithmeticError(f"no fitted value is within the bounds {lower} and {upper}.")
        interior = compute_quantiles(iter_inside, int(df) - minimum_df) if df > minimum_df else []
    inside = [knot for knot in interior if lower < knot < upper]
    state = {
        "lower_bound": lower,
        "upper_bound": upper,
        "knots": sorted([lower, upper] * (degree + 1) + inside),
    }
    if len(inside) < len(interior):
        below_count = sum(knot <= lower for knot in interior)
        state["padding"] = [below_count, len(interior) - len(inside) - below_count]
    return state


def evaluate_padded_spline(x: Any, settings: dict[str, Any], state: dict[str, Any]) -> Any:
    """Return the basis of a spline that has interior knots at or beyond its bounds.

    As in R, each such knot adds a basis function that is zero within the bounds. formulaic would
    extrapolate from the empty interval beside that knot.
    """
    keywords = {name: settings[name] for name in ("degree", "extrapolation")}
    basis = TRANSFORMS["bs"](x, include_intercept=True, _state=state, **keywords)
    below, above = ([np.zeros(len(x))] * count for count in state["padding"])
    columns = dict(enumerate([*below, *basis.values(), *above]))
    if not settings["include_intercept"]:
        del columns[0]
    return FactorValues(
        columns, kind="numerical", spans_intercept=settings["include_intercept"], drop_field=0
    )


def _find_bounds(settings: dict[str, Any], parts: Parts) -> tuple[float, float]:
    lower, upper = settings["lower_bound"], settings["upper_bound"]
    if lower is None or upper is None:
        extremes = np.array([(x.min(), x.max()) for x in parts()])
        lower = extremes.min() if lower is None else lower
        upper = extremes.max() if upper is None else upper
    if not -np.inf < lower < upper < np.inf:
        raise ArithmeticError(
            f"the lower bound {lower} must be finite and below the upper bound {upper}."
        )
    return float(lower), float(upper)


def _read_knots(knots: Any) -> list[float]:
    values = knots if isinstance(knots, list | tuple | set) else [knots] * (knots is not None)
    if not all(isinstance(value, int | float) and np.isfinite(value) for value in values):
        raise ArithmeticError(f"knots is {knots!r}; pass a list of finite numbers.")
    return [float(value) for value in values]
