"""A fit as a table, for a terminal or a notebook."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np

from jaxreg.distributions import chi2_tail
from jaxreg.hypotheses import HypothesisTest, format_pvalue
from jaxreg.messages import Message, Parameter
from jaxreg.statistics import Statistics
from jaxreg.status import Status
from jaxreg.tracing import is_traced

_FIELDS = (
    *("params", "stderr", "statistic", "pvalue", "edf", "df_resid", "sigma", "r2", "r2_adj"),
    *("deviance", "null_deviance", "loglik", "aic", "bic"),
)
_HC3 = Parameter("cov_type", '"hc3"')


@dataclass(frozen=True)
class Table:
    """The first row is the header, and the first column holds names. A note may be a `Message`."""

    title: str
    rows: list[list[str]]
    notes: list[str]

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [
            "  ".join(
                [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]
            ).rstrip()
            for name, *cells in self.rows
        ]
        return "\n".join([self.title, "", *lines, "", *self.notes]).rstrip()

    def html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            name = f'<th style="text-align: left">{escape(cells[0])}</th>'
            rest = (f'<{tag} style="text-align: right">{escape(c)}</{tag}>' for c in cells[1:])
            return f"<tr>{name}{''.join(rest)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows[1:])
        return (
            f"<p><strong>{escape(self.title)}</strong></p>"
            f"<table><thead>{row(self.rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
            f"<p>{'<br>'.join(map(escape, self.notes))}</p>"
        )


@dataclass(frozen=True, repr=False)
class Summary:
    """One table per target or class. It prints as text, and a notebook shows it as HTML."""

    tables: list[Table]

    def map_notes(self, render: Callable[[str], str]) -> Summary:
        """Return the summary with each note replaced by `render(note)`."""
        return Summary([replace(one, notes=list(map(render, one.notes))) for one in self.tables])

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self.tables)

    def _repr_html_(self) -> str:
        # These classes stop notebooks from reading a name with dollar signs as mathematics.
        tables = "".join(table.html() for table in self.tables)
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def summarise(fit: Statistics, lam: Any, level: float, allow_bias: bool = False) -> Summary:
    if is_traced(fit) or np.ndim(fit.status):
        raise ValueError("summary() describes one concrete fit; call it outside jit and vmap.")
    targets = range(fit.coef.shape[1]) if fit._predictor.has_targets else [None]
    fields: dict[str, Any] = {name: np.asarray(getattr(fit, name)) for name in _FIELDS}
    interval = np.asarray(fit._compute_conf_int(level, allow_bias))
    fields["lower"], fields["upper"] = np.moveaxis(interval, -1, 0)
    fields["lam"] = np.broadcast_to(lam, fields["edf"].shape)
    test = fit.overall_test
    fields["test"], fields["df"] = np.asarray(test.statistic), np.asarray(test.df)
    if test.df_resid is not None:
        fields["test_df"] = np.asarray(test.df_resid)

    def table(target: int | None) -> Table:
        own: dict[str, Any] = {
            name: (a if target is None or not a.ndim else a[..., target])[()]
            for name, a in fields.items()
        }
        own["has_interval"] = allow_bias or not own["lam"] > 0
        overall = HypothesisTest(own["test"], own["df"], own.get("test_df"), "All slopes zero")
        is_noted = fit._has_fits or target == targets[-1]
        notes = _notes(fit, own, overall, test.name) if is_noted else []
        return Table(_title(fit, own["lam"], target), _rows(fit, own, level), notes)

    has_reference = fit._classes > 1 and not lam > 0
    return Summary([table(target) for target in targets[has_reference:]])


def _title(fit: Statistics, lam: float, target: int | None) -> str:
    model = fit._predictor.family.title
    if fit._has_dispersion:
        model = "Ridge regression" if lam > 0 else "Least squares"
    if fit.classes is None and fit._predictor.responses and not fit._has_fits:
        model += f" for {fit._response_name}"
    elif fit.classes is not None:
        labels = np.asarray(fit.classes).tolist()
        model = "Firth logistic regression" if fit._inferred.firth else model
        model += f" for {fit._response_name} = {labels[1 if target is None else target]!r}"
        model += f" against {labels[0]!r}" * (target is not None and not lam > 0)
    title = f"{model}{f', lam = {lam:.6g}' if lam > 0 else ''}, {int(fit.n):,} rows"
    if fit.n_dropped:
        title += f" ({fit.n_dropped:,} more dropped for missing values)"
    if fit._has_fits:
        return f"{title}, target {fit._column_labels['target'][target]}"
    return title


def _rows(fit: Statistics, own: dict[str, Any], level: float) -> list[list[str]]:
    def numbers(values: Any, digits: int = 5) -> list[str]:
        return ["–" if np.isnan(v) else f"{v:#.{digits}g}".rstrip(".") for v in values]

    columns = {"": list(fit.terms), "estimate": numbers(own["params"])}
    columns["std. error"] = numbers(own["stderr"], 4)
    if not own["lam"] > 0:
        columns["z" if fit._test_df is None else "t"] = numbers(own["statistic"], 4)
        columns["p-value"] = ["–" if np.isnan(p) else format_pvalue(p) for p in own["pvalue"]]
    bounds = {f"{50 * (1 - level):.6g}%": own["lower"], f"{50 * (1 + level):.6g}%": own["upper"]}
    bounds = bounds if own["has_interval"] else {}
    ratio = fit._predictor.family.ratio
    columns |= {"coef " * bool(ratio) + tail: numbers(bound) for tail, bound in bounds.items()}
    if ratio:
        with np.errstate(over="ignore"):
            columns[ratio] = numbers(np.exp(own["params"]), 4)
            columns |= {f"ratio {tail}": numbers(np.exp(end), 4) for tail, end in bounds.items()}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _describe_clusters(fit: Statistics, fields: dict[str, Any]) -> list[str]:
    counts, names = fit.cluster_counts, fit._inferred.cluster_names
    if counts is None or names is None:
        return ["Standard errors are cluster-robust."]
    variables = [
        f"{name or (f'column {index}' if len(names) > 1 else 'label')} ({count:,} clusters)"
        for index, (name, count) in enumerate(zip(names, counts.tolist(), strict=True))
    ]
    df = int(counts.min()) - 1
    notes = [
        f"Standard errors are cluster-robust, by {' and '.join(variables)}.",
        f"Tests and intervals use {df:,} degree{'s' * (df != 1)} of freedom.",
    ]
    if fit.status == Status.OK and np.isnan(fields["stderr"]).any():
        notes.append("A cluster variance that is negative or only rounding error is shown as –.")
    return notes


def _notes(fit: Statistics, own: dict[str, Any], test: HypothesisTest, method: str) -> list[str]:
    freedom = f"on {round(float(own['df_resid']), 2):,.10g} degrees of freedom"
    if fit._has_dispersion:
        r2 = "R²" if fit._predictor.has_intercept else "Uncentred R²"
        notes = [
            f"Residual standard error {own['sigma']:.4g} {freedom}",
            f"{r2} {own['r2']:z.4f}, adjusted {own['r2_adj']:z.4f}",
        ]
    else:
        notes = [f"Deviance {own['deviance']:.6g} {freedom}, null {own['null_deviance']:.6g}"]
        if (has_deviance := fit._inferred.likelihood.has_deviance) is not None and not has_deviance:
            notes = ["There is no deviance: the loss of some row has no minimum."]
    if (pearson := fit._inferred.likelihood.pearson) is not None and own["df_resid"] > 0:
        statistic = np.asarray(pearson)[0]
        dispersion, pvalue = statistic / own["df_resid"], chi2_tail(statistic, own["df_resid"])
        assumption = ", where the model assumes 1" if fit._inferred.has_likelihood else ""
        notes.append(f"Pearson dispersion {dispersion:.3g}{assumption}")
        if fit.cov_type == "classical" and dispersion > 1 and pvalue < 0.01:
            notes.append(Message("Overdispersion makes these errors too small; use ", _HC3, "."))
    if fit.formula:
        notes.insert(0, f"Formula: {fit.formula}")
    if not np.isnan(test.statistic):
        notes.append(str(test).replace(":", f" ({method.lower().replace('wald', 'Wald')}):", 1))
    if fit._inferred.has_likelihood:
        criteria = f"AIC {own['aic']:.6g}, BIC {own['bic']:.6g}"
        notes.append(f"Log likelihood {own['loglik']:.6g}, {criteria}")
    elif fit._predictor.family.is_vetted:
        notes.append(f"Log pseudolikelihood {own['loglik']:.6g}; the weighted data is not counts.")
    if fit.cov_type == "cluster":
        notes += _describe_clusters(fit, own)
    elif fit.cov_type != "classical":
        notes.append(f"Standard errors are robust ({fit.cov_type.upper()}).")
    elif not (fit._predictor.family.is_vetted or fit._predictor.family.is_likelihood):
        condition = "These hold if the loss is minus a log likelihood; if not, use "
        notes.append(Message(condition, _HC3, "."))
    if own["lam"] > 0:
        notes += [
            f"Effective degrees of freedom {own['edf']:.4g}",
            Message(
                "Standard errors show sampling variation at this ",
                Parameter("lam"),
                ". They leave out the bias that the",
            ),
            "penalty adds, so there are no p-values"
            + (", and the intervals undercover." if own["has_interval"] else " or intervals."),
        ]
    if fit.status != Status.OK:
        notes.append(Status(int(fit.status)).message)
    return notes
