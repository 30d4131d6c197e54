"""Plots along λ."""

from __future__ import annotations  # or `inspect.signature` would look for the type-only imports

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.plot.canvas import GUIDE, literal, new_axes, of_target
from jaxreg.results import Path
from jaxreg.selection.result import Selection

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELS = 12


def _scale_for_lams(ax: Axes, lams: np.ndarray) -> None:
    """`lams` rise."""
    if lams[0] > 0:
        ax.set_xscale("log")
    elif lams[-1] > 0:  # a short linear stretch makes room for λ = 0
        ax.set_xscale("symlog", linthresh=lams[lams > 0][0])
        ax.set_xlim(0, lams[-1])


def scores(best: Selection, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """The scores of a `_cv` call against λ, with a band of one standard error.

    Args:
        target: The column of y to show, if each has its own λ.
    """
    order, has_targets = np.argsort(best.lams), np.ndim(best.lam) > 0
    values, stderr, lam, lam_1se = (
        of_target(array, target, has_targets)
        for array in (best.scores, best.stderr, best.lam, best.lam_1se)
    )
    lams, stderr = np.asarray(best.lams)[order], stderr[order]
    values = np.where(np.isfinite(values), values, np.nan)[order]

    ax = ax or new_axes()
    ax.plot(lams, values, color="C0", marker="." if len(lams) <= 30 else "")
    ax.fill_between(lams, values - stderr, values + stderr, color="C0", alpha=0.2, linewidth=0)
    ax.axvline(float(lam), color="C3", label=f"best: {lam:.3g}")
    if np.isfinite(lam_1se):
        label = f"within one standard error: {lam_1se:.3g}"
        ax.axvline(float(lam_1se), color="C3", linestyle="--", label=label)
    _scale_for_lams(ax, lams)
    if 0 < 20 * np.nanmin(values) < np.nanmax(values):  # or the minimum would be lost on the floor
        ax.set(yscale="log", ylim=(np.nanmin(values) / 2, None))
    names = {"auc": "1 − AUC", "brier": "Brier score"}
    ylabel = names.get(best.scoring, best.scoring.replace("_", " "))
    ax.set(xlabel="λ", ylabel="−log evidence per row" if best.method == "evidence" else ylabel)
    ax.legend()
    return ax


def l_curve(path: Path, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """The penalty's norm against the residuals' norm, on logarithmic axes, with some λ marked.

    Args:
        target: The column of y to show, if there are several.
    """
    order = np.argsort(path.lams)
    norms = (path.residual_norm, path.penalty_norm)
    points = np.array([of_target(norm, target, path._has_fits) for norm in norms])
    order = order[(points[:, order] > 0).all(axis=0)]
    points, lams = points[:, order], np.asarray(path.lams)[order]

    ax = ax or new_axes()
    ax.loglog(*points, marker=".")
    if len(lams):  # the labels are evenly spaced along the curve, where the λ are not
        logs = np.log(points) / np.ptp(np.log(points), axis=1, keepdims=True).clip(min=1e-9)
        distance = np.r_[0, np.cumsum(np.hypot(*np.diff(logs)))]
        marks = np.linspace(0.02, 0.98, 7)[:, None] * distance[-1]
        for index in np.unique(np.abs(distance - marks).argmin(axis=1)):
            label = f"λ = {lams[index]:.2g}"
            ax.annotate(
                label, tuple(points[:, index]), (5, 4), textcoords="offset points", fontsize=8
            )
    ax.margins(x=0.2, y=0.08)
    ax.set(xlabel="residual norm", ylabel="penalty norm")
    return ax


def path(
    path: Path, *, scale: Any = 1.0, target: int | None = None, ax: Axes | None = None
) -> Axes:
    """Each coefficient against λ. The legend names the twelve largest.

    Args:
        scale: (p,) Multiplies the coefficients; `X.std(axis=0)` makes them comparable.
        target: The column of `coef` to show, if there are several targets or classes.
    """
    coef = of_target(path.coef, target, path._predictor.has_targets)
    order = np.argsort(path.lams)
    lams, coef = np.asarray(path.lams)[order], coef[order] * np.asarray(scale)
    names = path.terms[path._predictor.has_intercept :]
    ranking = np.argsort(-np.abs(np.nan_to_num(coef)).max(axis=0))

    ax = ax or new_axes(size=(7.4, 4.4))
    ax.axhline(0, **GUIDE)
    if len(ranking) > _MAX_LABELS:
        ax.plot(lams, coef[:, ranking[_MAX_LABELS:]], color="0.8", linewidth=0.7)
    lines = [
        ax.plot(lams, coef[:, j], linestyle="-" if place < 10 else "--")[0]
        for place, j in enumerate(ranking[:_MAX_LABELS])
    ]
    _scale_for_lams(ax, lams)
    ax.set(xlabel="λ", ylabel="coefficient" if np.ndim(scale) == 0 else "scaled coefficient")
    labels = [literal(names[j]) for j in ranking[:_MAX_LABELS]]
    ax.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
    return ax
