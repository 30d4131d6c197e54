"""Plots of one fit."""

from __future__ import annotations  # or `inspect.signature` would look for the type-only imports

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betaincinv, ndtri

from jaxreg.findings import Diagnostics
from jaxreg.frames import NamedMatrix
from jaxreg.inputs import counted_weights
from jaxreg.labels import encode
from jaxreg.plot.canvas import GUIDE, literal, new_axes, of_target, one_target
from jaxreg.precision import as_numbers
from jaxreg.results import Fit
from jaxreg.revisit import as_fitted
from jaxreg.status import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _scatter(ax: Axes, x: Any, y: Any, **style: Any) -> None:
    thinning = min(1.0, (300 / len(x)) ** 0.5)
    ax.scatter(
        x, y, s=4 + 12 * thinning, alpha=max(0.7 * thinning, 0.08), linewidths=0, **style
    ).set_rasterized(len(x) > 5000)


def _smooth(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """The means of y in groups of neighbouring x."""
    order = np.flatnonzero(np.isfinite(x + y))
    if len(order) >= 12:
        groups = np.array_split(order[np.argsort(x[order])], min(int(len(order) ** 0.4), 30))
        ax.plot(*np.transpose([(x[g].mean(), y[g].mean()) for g in groups]), color="C3")


def residuals(diagnostics: Diagnostics, axes: Any = None) -> Any:
    """The four classic panels for the result of `diagnose`, with the worst rows numbered.

    Args:
        axes: Four axes, in an array of any shape.
    """
    if not isinstance(diagnostics, Diagnostics):
        raise TypeError("Pass the result of jaxreg.diagnose(fit, X, y).")
    if diagnostics.residuals.ndim > 1:
        raise InputError("This plot shows one target; pass diagnostics.target(index).")
    axes = new_axes(2, 2, size=(9, 7)) if axes is None else axes
    if np.size(axes) != 4:
        raise InputError(f"axes holds {np.size(axes)} axes; pass four.")
    fitted, pearson, scaled, leverage, cooks = (
        np.asarray(getattr(diagnostics, name))
        for name in ("fitted", "pearson", "standardized", "leverage", "cooks")
    )
    known = np.flatnonzero(np.isfinite(scaled))
    quantiles = np.full(len(scaled), np.nan)
    quantiles[known[np.argsort(scaled[known])]] = ndtri((np.arange(len(known)) + 0.5) / len(known))
    spread, standard = np.sqrt(np.abs(scaled)), "standardised residual"
    panels = (
        (fitted, pearson, np.abs(pearson), "Residuals", "fitted value", "Pearson residual"),
        (quantiles, scaled, spread, "Normal Q–Q", "normal quantile", standard),
        (fitted, spread, spread, "Scale and location", "fitted value", f"√|{standard}|"),
        (leverage, scaled, cooks, "Influence", "leverage", standard),
    )
    (first, second, third, fourth), names = np.ravel(axes), diagnostics._row_names
    for ax, (x, y, badness, title, xlabel, ylabel) in zip(np.ravel(axes), panels, strict=True):
        _scatter(ax, x, y)
        ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
        for row in known[np.argsort(-badness[known])[:3]]:
            ax.annotate(
                names[row], (x[row], y[row]), (3, 3), textcoords="offset points", fontsize=8
            )
    first.axhline(0, **GUIDE)
    _smooth(first, fitted, pearson)
    second.axline((0, 0), slope=1, **GUIDE)
    _smooth(third, fitted, spread)
    fourth.axhline(0, **GUIDE)
    fourth.set(xlim=(0, fourth.get_xlim()[1]), ylim=fourth.get_ylim())
    h = np.linspace(1e-3, 1, 200) * min(fourth.get_xlim()[1], 0.999)
    for distance, dashes in ((0.5, "--"), (1, "-")):
        limit = np.sqrt(distance * leverage.sum() * (1 - h) / h)
        if limit.min() < np.abs(fourth.get_ylim()).max():
            style = {"color": "C3", "linestyle": dashes, "linewidth": 1}
            fourth.plot(h, limit, label=f"Cook's distance {distance}", **style)
            fourth.plot(h, -limit, **style)
            fourth.legend(fontsize=8)
    return axes


def _response(fit: Fit, y: Any, weights: np.ndarray) -> np.ndarray:
    if np.shape(y) not in ((len(weights),), (len(weights), 1)):
        raise InputError(f"y has shape {np.shape(y)}, but X has {len(weights)} rows.")
    if fit.classes is None:
        return as_numbers("y", y).ravel()
    return encode(y, fit.classes, weights)[0]


def fit(
    fit: Fit,
    X: Any,
    y: Any = None,
    column: int | str = 0,
    *,
    level: float = 0.95,
    offset: float | None = None,
    allow_bias: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The data and the fitted mean along one column, with the others held at their means.

    The bands are for the mean and, in an unweighted linear fit, for a new observation. With several
    columns, a linear fit's points are adjusted to the others' means too.

    Args:
        column: Its position in X, or its name.
        offset: The offset at which to draw the curve, if the fit had one. The points are not moved.
        allow_bias: Draw the band for the mean of a penalized fit; see `Fit.conf_int`.
    """
    one_target(fit._predictor.has_targets)
    first = fit._predictor.has_intercept
    index = fit._positions(column)[0] - first if isinstance(column, str) else column
    given, y, _ = as_fitted(fit, X, y)
    X = np.asarray(fit._predictor.match_columns(given))
    y = _response(fit, y, counted_weights(given, None, len(X)))
    name, ylabel = fit.terms[first:][index], fit._response_name
    grid = np.tile(np.nanmean(X, axis=0), (200, 1))
    is_adjusted = fit._has_dispersion and X.shape[1] > 1
    if is_adjusted:
        y = y - np.delete(X - grid[0], index, 1) @ np.delete(np.asarray(fit.coef), index)
    x = grid[:, index] = np.linspace(np.nanmin(X[:, index]), np.nanmax(X[:, index]), len(grid))
    rows = NamedMatrix(grid, None)
    offsets = None if offset is None else np.full(len(grid), offset)

    ax = ax or new_axes()
    _scatter(ax, X[:, index], y, color="0.25")
    ax.plot(x, fit.predict(rows, offsets), color="C0", label="fit")
    bands = {"mean": ("the mean", 0.35), "observation": ("a new observation", 0.12)}
    if not fit._has_dispersion or fit._inferred.has_weights:
        del bands["observation"]
    if not (allow_bias or fit._is_classical):
        del bands["mean"]
    for kind, (meaning, alpha) in bands.items():
        interval = fit.predict_interval(rows, level, kind=kind, offset=offsets, allow_bias=True)
        ends = np.asarray(interval).T
        label = f"{100 * level:g}% for {meaning}"
        ax.fill_between(x, *ends, color="C0", alpha=alpha, linewidth=0, label=label)
    ylabel += ", adjusted for the other columns" * is_adjusted
    if fit.classes is not None:
        ylabel = f"probability of {np.asarray(fit.classes).tolist()[1]!r}"
    ax.set(xlabel=literal(name), ylabel=literal(ylabel))
    ax.legend()
    return ax


def coefficients(
    fit: Fit,
    *,
    level: float = 0.95,
    intercept: bool = False,
    target: int | None = None,
    allow_bias: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient with its Wald interval.

    Args:
        target: The column of `coef` to show, if there are several targets or classes.
        allow_bias: Draw the intervals of a penalized fit; see `Fit.conf_int`.
    """
    params, ends = (
        of_target(array, target, fit._predictor.has_targets, 1)
        for array in (fit.params, fit._compute_conf_int(level, allow_bias))
    )
    first = int(fit._predictor.has_intercept and not intercept)
    names, places = fit.terms[first:], np.arange(len(fit.terms) - first)
    ax = ax or new_axes(size=(6.4, min(1.2 + 0.3 * len(names), 30)))
    ax.axvline(0, **GUIDE)
    has_intervals = not np.isnan(ends[first:]).all()
    if has_intervals:
        ax.hlines(places, *ends[first:].T)
    ax.plot(params[first:], places, "o")
    ax.set_yticks(places, map(literal, names))
    xlabel = f"estimate and {100 * level:g}% interval" if has_intervals else "estimate"
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=xlabel)
    return ax


def calibration(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    bins: int = 10,
    weights: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Observed against predicted shares, in bins of like weight, with Jeffreys' 95% intervals.

    X and y may be held-out data, which is the fairer test.
    """
    one_target(fit._classes > 1)
    X, y, extras = as_fitted(fit, X, y, weights=weights, offset=offset)
    predicted = np.asarray(fit.predict_proba(X, extras["offset"]))[:, 1]
    weights = np.asarray(counted_weights(X, extras["weights"], len(predicted)))
    observed = _response(fit, y, weights)
    predicted, observed, weights = (a[weights > 0] for a in (predicted, observed, weights))
    edges = np.quantile(
        predicted, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf"
    )
    _, index = np.unique(np.searchsorted(edges, predicted), return_inverse=True)
    trials, expected, events = (np.bincount(index, weights * a) for a in (1, predicted, observed))
    ends = betaincinv(events + 0.5, trials - events + 0.5, [[0.025], [0.975]])

    ax = ax or new_axes(size=(5, 4.8))
    ax.axline((0, 0), slope=1, **GUIDE)
    ax.vlines(expected / trials, *np.sort([*ends, events / trials], axis=0)[::2])
    ax.plot(expected / trials, events / trials, "o")
    ax.set(xlabel="predicted probability", ylabel="observed share")
    return ax


def convergence(fits: Fit | Mapping[str, Fit], *, ax: Axes | None = None) -> Axes:
    """The objective at each step, above the least value that any of the fits reached.

    Args:
        fits: A fit with `history=True`, or several fits of one problem, by name.
    """
    named = fits if isinstance(fits, Mapping) else {"": fits}
    if any(one.loss_history is None for one in named.values()):
        raise InputError("A fit has no loss_history; fit it with history=True.")
    histories = {name: np.asarray(one.loss_history) for name, one in named.items()}
    least = min(history.min() for history in histories.values())
    ax = ax or new_axes()
    lines: list[Any] = []
    for history in histories.values():
        floor = np.finfo(history.dtype).eps * (abs(least) or history.max() or 1)
        gaps = np.maximum(history - least, floor)
        lines += ax.semilogy(gaps, marker="." if len(gaps) < 50 else "")
    ax.set(xlabel="step", ylabel="objective above its least value")
    ax.locator_params(axis="x", integer=True)
    if isinstance(fits, Mapping):
        ax.legend(lines, [literal(str(name)) for name in named])
    return ax
