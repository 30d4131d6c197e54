"""`jaxreg fit`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxreg.cli import options, output
from jaxreg.cli.job import Job, parse_lam
from jaxreg.cli.options import ModelName
from jaxreg.cli.readers.options import ReadOptions
from jaxreg.cli.terminal import render_message, render_messages, show_progress
lazy from jaxreg.cli.html_report import render_report
lazy from jaxreg.storage import save as save_result


@options.add_read_options
def run_fit(
    read_options: ReadOptions,
    data: options.Data,
    formula: options.Formula,
    model: options.Model = None,
    lam: options.Lam = None,
    as_json: options.Json = False,
    save: options.Save = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with plots.")] = None,
    cv: options.Cv = None,
    standardize: options.Standardize = False,
    weights: options.Weights = None,
    offset: options.Offset = None,
    clusters: options.Clusters = None,
    cov_type: options.CovType = None,
    firth: options.Firth = False,
    allow_bias: options.AllowBias = False,
) -> None:
    """Fit a model, and print its coefficients and statistics."""
    model = model or (ModelName.ols if lam is None else ModelName.ridge)
    penalty = parse_lam(lam, model)
    if firth and (model != ModelName.logistic or penalty != 0):
        raise ValueError("--firth requires --model logistic, and no --lam.")
    if cv is not None and penalty is not None:
        raise ValueError("--cv requires --lam auto.")
    given = {"standardize": standardize, "weights": weights, "offset": offset, "firth": firth}
    given |= {"clusters": clusters, "cov_type": cov_type}
    job = Job(model, formula, given, penalty, cv=cv, has_report=report is not None)
    output.validate_outputs([data], save, report)
    table = job.read_table(read_options)
    with render_messages(table.get_row_number) as warning_lines:
        result = job.run(table, bool(read_options.stream))
        fit, selection = (result.fit, result) if penalty is None else (result, None)
        if save:
            save_result(save, fit)
        if report:
            with show_progress("Drawing the report"):
                frame = table.load()
                page = render_report(fit, selection, frame, data.name, warning_lines, allow_bias)
                output.write_text(report, [page])
    if as_json:
        fields = output.get_fit_fields(fit, selection, allow_bias)
        typer.echo(output.to_json({"model": model.value} | fields))
    else:
        typer.echo(str(fit.summary(allow_bias=allow_bias).map_notes(render_message)))
        if selection:
            typer.echo(output.describe_selection(selection))
