"""The report of a fit: one self-contained HTML page, and its figures."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxreg import plot
from jaxreg.cli.output import describe_selection
from jaxreg.cli.terminal import render_message
from jaxreg.diagnostics import diagnose
from jaxreg.findings import Diagnostics
from jaxreg.frames import RowLabels
from jaxreg.plot.canvas import literal
from jaxreg.results import Fit
from jaxreg.selection.result import Selection

_DPI = 150
_MAX_TERMS, _MAX_TARGETS = 100, 8
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.15rem; margin-top: 2.2rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.7rem; border-bottom: 1px solid #d8dee4; white-space: nowrap }
tbody th { font-weight: normal }
img { max-width: 100% }
"""


def _create_figure(width: float, height: float, *grid: int) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots(*grid)


def _list_targets(fit: Fit) -> Iterator[tuple[int | None, str]]:
    """Yield each column of `coef` that has a plot, and the suffix of its caption."""
    if not fit._column_labels:
        yield None, ""
    for kind, labels in fit._column_labels.items():
        first = int(fit._classes > 1 and fit.lam == 0)  # the reference class
        for target in range(first, len(labels))[:_MAX_TARGETS]:
            yield target, f", {kind} {labels[target]}"


def draw_sweep(selection: Selection) -> Figure:
    figure, (left, right) = _create_figure(11, 4.2, 1, 2)
    target, caption = next(_list_targets(selection.fit))
    plot.scores(selection, ax=left)
    plot.path(selection.path, scale=selection.fit._inferred.column_spread, target=target, ax=right)
    right.set_ylabel(literal(f"coefficient × standard deviation{caption}"))
    right.axvline(selection.lam, color="C3", linewidth=1)
    return figure


def _draw_fit(
    fit: Fit, data: Any, diagnostics: Diagnostics | None, allow_bias: bool
) -> Iterator[tuple[str, Figure]]:
    """Yield each figure, after its caption."""
    for target, caption in _list_targets(fit):
        if fit.coef.size and len(fit.terms) <= _MAX_TERMS:
            figure, ax = _create_figure(8, 0.9 + 0.28 * len(fit.terms))
            plot.coefficients(fit, target=target, ax=ax, allow_bias=allow_bias)
            yield f"Coefficients{caption}", figure
        if diagnostics is not None and np.isfinite(diagnostics.standardized).any():
            figure, axes = _create_figure(9, 7, 2, 2)
            plot.residuals(diagnostics if target is None else diagnostics.target(target), axes)
            yield f"Residuals{caption}", figure
    if fit.classes is not None and fit._classes == 1:
        figure, ax = _create_figure(5, 4.8)
        plot.calibration(fit, data, ax=ax)
        yield "Calibration, on the fitted rows", figure


def _render_figure(caption: str, figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=_DPI, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    width, caption = round(96 * figure.get_figwidth()), escape(caption)
    return f'<h2>{caption}</h2>\n<img alt="{caption}" width="{width}" src="{source}">'


def render_report(
    fit: Fit,
    selection: Selection | None,
    data: Any,
    file_name: str,
    warning_lines: list[str],
    allow_bias: bool,
) -> str:
    """Return the page for `fit`, which was fitted to `data` from `file_name`."""
    title = escape(str(fit.formula))
    parts = [
        f"<h1>{title}</h1>",
        f"<p>Fitted to {escape(file_name)}.</p>",
        fit.summary(allow_bias=allow_bias).map_notes(render_message)._repr_html_(),
    ]
    if selection is not None:
        parts += [
            _render_figure("Choice of λ", draw_sweep(selection)),
            f"<p>{escape(describe_selection(selection))}</p>",
        ]
    diagnostics, findings = None, ["With three or more classes, the residuals are not checked."]
    if fit._classes == 1:
        diagnostics = replace(diagnose(fit, data), _rows=RowLabels(data.index, is_shown=True))
        findings = diagnostics.findings or ["Nothing looks wrong in the residuals."]
    items = "".join(f"<li>{escape(render_message(text))}</li>" for text in warning_lines + findings)
    parts.append(f"<h2>Checks</h2>\n<ul>{items}</ul>\n<p>Rows are numbered as in the file.</p>")
    parts += [_render_figure(*figure) for figure in _draw_fit(fit, data, diagnostics, allow_bias)]
    head = (
        '<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>"
    )
    body = "\n".join(parts)
    page = f"<head>\n{head}\n</head>\n<body>\n{body}\n</body>"
    return f'<!doctype html>\n<html lang="en">\n{page}\n</html>\n'
