"""`jaxreg sweep`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table

from jaxreg.cli import options, output
from jaxreg.cli.job import Job, parse_lams
from jaxreg.cli.options import ModelName
from jaxreg.cli.readers.options import ReadOptions
from jaxreg.cli.terminal import render_messages, show_progress
from jaxreg.writing import write_atomically
lazy from jaxreg.cli.html_report import draw_sweep
lazy from jaxreg.selection.result import Selection
lazy from jaxreg.storage import save as save_result

_SHOWN_LAM_COUNT, _BAR_WIDTH = 20, 24


@options.add_read_options
def run_sweep(
    read_options: ReadOptions,
    data: options.Data,
    formula: options.Formula,
    model: options.Model = None,
    lams: options.Lams = None,
    cv: options.Cv = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the sweep: .png, .svg or .pdf.")] = None,
    as_json: options.Json = False,
    save: options.Save = None,
    standardize: options.Standardize = False,
    weights: options.Weights = None,
    offset: options.Offset = None,
    clusters: options.Clusters = None,
    allow_bias: options.AllowBias = False,
) -> None:
    """Cross-validate many values of the penalty λ, and show their scores."""
    if model == ModelName.ols:
        raise ValueError("--model ols has no penalty to sweep; pass --model ridge.")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {plot}; end it with .png, .svg or .pdf.")
    given = {"standardize": standardize, "weights": weights, "offset": offset, "clusters": clusters}
    job = Job(model or ModelName.ridge, formula, given, lams=parse_lams(lams), cv=cv)
    output.validate_outputs([data], save, plot)
    table = job.read_table(read_options)
    with render_messages(table.get_row_number):
        selection = job.run(table, bool(read_options.stream))
    fit = selection.fit
    if save:
        save_result(save, fit)
    if plot:
        with show_progress("Drawing"), write_atomically(plot) as file:
            draw_sweep(selection).savefig(file, format=plot.suffix[1:].lower(), dpi=150)
    if as_json:
        fields = output.get_fit_fields(fit, selection, allow_bias) | {"path": selection.path.params}
        typer.echo(output.to_json({"model": job.model.value} | fields))
    else:
        Console().print(_build_score_table(selection))
        dropped = f", {fit.n_dropped:,} more dropped for missing values" * bool(fit.n_dropped)
        typer.echo(f"\n{fit.n:,} rows{dropped}.\n{output.describe_selection(selection)}")


def _build_score_table(selection: Selection) -> Table:
    """Tabulate evenly spaced λ and the selected one, with bars for the excess over the minimum."""
    lams, scores, order = selection.lams, selection.scores, np.argsort(selection.lams)
    shown = order[np.linspace(0, len(order) - 1, _SHOWN_LAM_COUNT).round().astype(int)]
    # The selected λ may lie between grid points, or at a local minimum that is not the lowest.
    neighbors = order[max(np.searchsorted(lams[order], selection.lam) - 1, 0) :][:2]
    exact = np.flatnonzero(lams == selection.lam)
    best = exact[0] if len(exact) else neighbors[scores[neighbors].argmin()]
    excess = np.nan_to_num(scores - np.nanmin(scores), posinf=0)
    is_evidence = selection.method == "evidence"
    score_name = "-log evidence" if is_evidence else selection.scoring.replace("_", " ")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for title in ("lam", score_name, "std. error"):
        table.add_column(title, justify="right")
    table.add_column("")
    for index in order[np.isin(order, [*shown, best])]:
        bar = "#" * round(_BAR_WIDTH * excess[index] / (excess.max() or 1))
        numbers = f"{lams[index]:.3g}", f"{scores[index]:#.6g}", f"{selection.stderr[index]:.3g}"
        table.add_row(*numbers, "best" if index == best else bar)
    return table
