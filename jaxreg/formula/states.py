"""What the transforms learn, such as a mean or knots, from values that come in parts.

Each state is the one that formulaic would learn from all the values at once, up to rounding.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreg.formula.splines import Parts, learn_spline
from jaxreg.formula.transforms import bind_settings, freeze, transform, validate_poly_degree
from jaxreg.status import InputError

_DIGIT_BITS = 16
_SIGN = np.uint64(2**63)


class NeedsAllRowsError(InputError):
    """Something cannot be done with one part of the rows at a time."""


def learn_state(name: str, arguments: list[Any], keywords: dict[str, Any], parts: Parts) -> Any:
    """`parts()` yields what the transform acts on."""
    settings = bind_settings(name, arguments, keywords)

    def learnt_from(values: Any) -> dict[str, Any]:
        state: dict[str, Any] = {}
        transform(name, np.asarray(values), arguments, keywords, state)
        return state

    if name == "bs":
        return freeze(learn_spline(settings, parts, _quantiles))
    if name == "poly":
        validate_poly_degree(settings, parts)
        return {} if settings["raw"] else freeze(_polynomials(parts, settings["degree"]))
    if name in ("center", "scale", "standardize"):
        return freeze(_scaling(parts, learnt_from(next(parts())), settings))
    if settings["df"] is not None:
        raise NeedsAllRowsError(
            f"Placing the knots of this {name}(…) needs all the rows in memory. Give it knots=[…] "
            "in place of df, or use bs(x, df=…)"
        )
    ends = np.array([(x.min(), x.max()) for x in parts()])
    state = learnt_from([ends.min(), ends.max()])
    if settings.get("constraints") == "center":
        free = state | {"constraints": None}
        bases = (
            transform(name, x, [], {"extrapolation": _bounding(settings)}, free) for x in parts()
        )
        state["constraints"] = _mean(np.column_stack([*basis.values()]) for basis in bases)[None]
    return freeze(state)


def _bounding(settings: dict[str, Any]) -> str:
    """A spline is centred before the rows beyond its bounds are set to zero."""
    return "extend" if settings["extrapolation"] == "zero" else settings["extrapolation"]


def _total(parts: Iterator[np.ndarray]) -> tuple[Any, int]:
    sums, sizes = zip(*((part.sum(axis=0), len(part)) for part in parts), strict=True)
    return np.sum(sums, axis=0), sum(sizes)


def _mean(parts: Iterator[np.ndarray]) -> Any:
    return np.divide(*_total(parts))


def _scaling(parts: Parts, state: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The `state` of one part, with those of all in place of its estimates."""
    if settings.get("center", True) is True:
        state["center"] = _mean(parts())
    if settings.get("scale", settings.get("rescale")) is True:
        centre = 0 if state["center"] is None else state["center"]
        squares, n = _total((x - centre) ** 2 for x in parts())
        state["scale"] = np.sqrt(squares / (n - state["ddof"]))
    return state


def _polynomials(parts: Parts, degree: int) -> dict[str, Any]:
    """Stieltjes' recurrence, P₊ = (x − alpha) P − (‖P‖² / ‖P₋‖²) P₋, with a pass for each P."""
    alpha: list[float] = []
    norms: list[float] = []

    def moments(x: np.ndarray) -> np.ndarray:
        before, latest = np.zeros_like(x), np.ones_like(x)
        for k, shift in enumerate(alpha):
            before, latest = latest, (x - shift) * latest - norms[k] / norms[k - 1] * before
        return np.array([np.sum(latest**2), np.sum(x * latest**2)])

    for _ in range(degree + 1):
        norm, moment = sum(map(moments, parts()), np.zeros(2))
        norms.append(norm)
        alpha.append(moment / norm)
    return {"alpha": alpha[:degree], "norms2": norms}


def _quantiles(parts: Parts, count: int) -> list[float]:
    """Evenly spaced, and interpolated as NumPy's are."""
    if not count:
        return []
    places = (sum(map(len, parts())) - 1) * np.linspace(0, 1, count + 2)[1:-1]
    low, high = _ranked(parts, np.r_[np.floor(places), np.ceil(places)].astype(int)).reshape(2, -1)
    return (low + (high - low) * (places % 1)).tolist()


def _ranked(parts: Parts, ranks: np.ndarray) -> np.ndarray:
    """The values at these places in sorted order. Each pass finds 16 more of their bits."""
    found, base = np.zeros(len(ranks), np.uint64), 2**_DIGIT_BITS
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts = {prefix: np.zeros(base, int) for prefix in found}
        for x in parts():
            bits = x.astype(np.float64).view(np.uint64)
            keys = np.where(bits >= _SIGN, ~bits, bits | _SIGN) >> shift  # in the order of x
            prefixes, digits = keys >> _DIGIT_BITS, keys.astype(np.uint16)
            for prefix, count in counts.items():
                count += np.bincount(digits[prefixes == prefix], minlength=base)
        for j, prefix in enumerate(found):
            digit = int(np.searchsorted(counts[prefix].cumsum(), ranks[j], side="right"))
            ranks[j] -= counts[prefix][:digit].sum()
            found[j] = prefix << _DIGIT_BITS | digit
    return np.where(found >= _SIGN, found ^ _SIGN, ~found).view(np.float64)
