"""The result of `diagnose`, and its reading in plain words."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.distributions import chi2_tail, two_sided
from jaxreg.frames import Library, RowLabels, make_frame
from jaxreg.hypotheses import HypothesisTest, format_pvalue
from jaxreg.messages import Message, Parameter
from jaxreg.tables import grid_frame, refuse_batch
from jaxreg.tracing import Array, is_traced, pytree, static

_LEVEL = 0.01  # five tests at this level raise a false alarm on about one sound fit in twenty
_COOKS = 0.5
_VIF = 10
_DISPERSION = 1.2
_SHOWN = 6
_HC3 = Parameter("cov_type", '"hc3"')
_PER_ROW = (
    *("fitted", "residuals", "pearson", "deviance", "standardized", "studentized"),
    *("leverage", "cooks"),
)


@pytree
class Diagnostics:
    """Per-row fields are (n,), aligned with X; with k targets, fields gain a last axis of k.

    Rows of weight zero have NaN residuals, and no leverage or influence. Whatever divides by
    1 − leverage is NaN where the leverage is 1.

    Attributes:
        fitted: The mean response.
        residuals: y − fitted.
        pearson: The residuals over their standard deviation at unit dispersion.
        deviance: The signed roots of the rows' deviances.
        standardized: `pearson` / √(dispersion · (1 − leverage)).
        studentized: As R's `rstudent`: each row against the fit without it.
        leverage: The diagonal of the hat matrix.
        cooks: Cook's distance.
        vif: (p,) Variance inflation factors; infinite for dependent columns.
        condition_number: Of the weighted columns, centred beside an intercept, at length 1.
        trend: The test of curvature in the residuals along the linear predictor.
        durbin_watson: Of `pearson`, in the order of the rows.
        breusch_pagan, normality: Koenker's and Jarque and Bera's tests; for linear fits, else None.
        dispersion: Σ `pearson`² / `df_resid`, which the Poisson model holds to be 1; else None.
    """

    fitted: Array
    residuals: Array
    pearson: Array
    deviance: Array
    standardized: Array
    studentized: Array
    leverage: Array
    cooks: Array
    vif: Array
    condition_number: Array
    trend: HypothesisTest
    durbin_watson: Array
    durbin_watson_pvalue: Array
    breusch_pagan: HypothesisTest | None
    normality: HypothesisTest | None
    df_resid: Array
    columns: tuple[str, ...] = static()
    dispersion: Array | None = None
    _rows: RowLabels | None = static(default=None)
    _targets: tuple[str, ...] | None = static(default=None)
    _is_robust: Array = False  # of the fit's covariance

    @property
    def _row_names(self) -> Any:
        rows = self._rows
        return rows.index.tolist() if rows and rows.is_shown else range(len(self.fitted))

    @property
    def _target_names(self) -> Any:
        return self._targets or range(self.fitted.shape[1])

    def to_frame(self, *, library: Library = "pandas") -> Any:
        """The per-row fields. Those of one target keep the index of a pandas X."""
        refuse_batch(self, np.ndim(self.condition_number))
        columns = {name: getattr(self, name) for name in _PER_ROW}
        if self.fitted.ndim > 1:
            axes = {"row": range(len(self.fitted)), "target": self._target_names}
            return grid_frame(axes, columns, library)
        frame = make_frame({}, columns, library)
        return frame.set_axis(self._rows.index) if self._rows and library == "pandas" else frame

    def target(self, index: int) -> Diagnostics:
        """Those of one of several targets."""
        shared = {"condition_number": self.condition_number, "_is_robust": self._is_robust}
        per_target = replace(self, condition_number=None, _is_robust=None)
        return replace(jax.tree.map(lambda a: a[..., index][()], per_target), **shared)

    @property
    def findings(self) -> list[str]:
        """What looks wrong, a sentence or two each. Rows are positions in X, from 0."""
        own = jax.tree.map(lambda array: np.asarray(array)[()], self)
        if own.residuals.ndim == 1:
            return [*_assumptions(own), *_rows(own), *_columns(own)]
        return [
            Message(f"Target {name}: ", finding)
            for index, name in enumerate(self._target_names)
            for finding in own.target(index).findings
        ]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.condition_number):
            return f"Diagnostics(residuals of shape {self.residuals.shape})"
        findings = self.findings
        rows = f"{len(self.residuals):,} rows"
        if not findings:
            return f"Nothing looks wrong in the residuals of these {rows}."
        bullets = (textwrap.fill(f"- {text}", 88, subsequent_indent="  ") for text in findings)
        return "\n".join([f"In the fit to these {rows} (counted from 0):", *bullets])


def _assumptions(found: Diagnostics) -> Iterator[str]:
    def evidence(name: str, pvalue: Any) -> str:
        return f"({name} p {format_pvalue(pvalue, '= ')})"

    if not np.isfinite(found.standardized).any():
        yield "The fit passes through every row, which leaves no residuals to check."
        return
    if found.trend.pvalue < _LEVEL:
        yield (
            f"The residuals bend with the fitted values {evidence('trend', found.trend.pvalue)}. "
            "A power, an interaction or a transformation may be missing."
        )
    if not found._is_robust and found.dispersion is not None and found.dispersion > _DISPERSION:
        pvalue = chi2_tail(found.dispersion * found.df_resid, found.df_resid)
        if pvalue < _LEVEL:
            yield Message(
                f"The counts vary {found.dispersion:.3g} times as much as the model allows "
                f"{evidence('Pearson', pvalue)}. Classical standard errors are then too small; ",
                "use ",
                _HC3,
                ".",
            )
    if found.breusch_pagan and found.breusch_pagan.pvalue < _LEVEL:
        yield Message(
            f"The variance changes with X {evidence('Breusch–Pagan', found.breusch_pagan.pvalue)}. "
            "Classical standard errors are then wrong; use ",
            _HC3,
            ", or ",
            Parameter("weights"),
            ".",
        )
    if found.normality and found.normality.pvalue < _LEVEL:
        yield (
            f"The residuals are not normal {evidence('Jarque–Bera', found.normality.pvalue)}. "
            "That matters most to intervals for new observations."
        )
    if found.durbin_watson_pvalue < _LEVEL:
        yield Message(
            "The residuals of neighbouring rows are correlated "
            f"{evidence(f'Durbin–Watson {found.durbin_watson:.2f},', found.durbin_watson_pvalue)}. "
            "Unless the rows were sorted by y, the standard errors are wrong; try ",
            Parameter("clusters"),
            ".",
        )


def _listed(names: Any, values: Array, is_listed: Array) -> str:
    """The largest few, such as "3 (5.1), 8 (-4.2) and 12 more"."""
    chosen = np.flatnonzero(is_listed)
    chosen = chosen[np.argsort(-np.abs(values[chosen]), kind="stable")]
    shown = ", ".join(f"{names[i]!r} ({values[i]:.3g})" for i in chosen[:_SHOWN])
    more = f" and {len(chosen) - _SHOWN:,} more" if len(chosen) > _SHOWN else ""
    return f"{'s' * (len(chosen) > 1)} {shown}{more}"


def _rows(found: Diagnostics) -> Iterator[str]:
    rows, n = found._row_names, np.isfinite(found.pearson).sum()
    df = np.inf if found.normality is None else found.df_resid - 1
    if (is_outlier := n * two_sided(found.studentized, df) < _LEVEL).any():  # Bonferroni
        listed = _listed(rows, found.studentized, is_outlier)
        yield f"Outliers, with their studentised residuals: row{listed}. Check their y."
    if (is_influential := found.cooks > _COOKS).any():
        listed = _listed(rows, found.cooks, is_influential)
        yield f"Dropping one row would move the coefficients far. By Cook's distance: row{listed}."
    typical = found.leverage.sum() / n
    if (is_remote := found.leverage > min(max(3 * typical, 0.5), 0.99)).any():
        listed = _listed(rows, found.leverage, is_remote)
        yield f"Unusual in X, and so mostly fitted by themselves. By leverage: row{listed}."


def _columns(found: Diagnostics) -> Iterator[str]:
    if (is_inflated := found.vif > _VIF).any():
        yield (
            "Other columns nearly reproduce these, so their separate effects are uncertain. "
            f"By VIF: column{_listed(found.columns, found.vif, is_inflated)}. "
            f"The condition number is {found.condition_number:.3g}."
        )
