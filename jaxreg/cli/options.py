"""The arguments and options that several commands share."""

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxreg.cli.readers.options import ReadOptions, TotalsPolicy


class ModelName(StrEnum):
    ols = "ols"
    ridge = "ridge"
    logistic = "logistic"
    poisson = "poisson"


def _model_option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Model", **settings)


def _file_option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Reading the file", **settings)


Data = Annotated[
    Path, typer.Argument(help="A CSV, TSV, Parquet or xlsx file, or - for standard input.")
]
Formula = Annotated[str, typer.Argument(help='Such as "y ~ x + log(z) + C(group)", or "y ~ .".')]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Save = Annotated[Path | None, typer.Option(help="Save the fit, for `jaxreg predict`.")]

Model = Annotated[
    ModelName | None, _model_option("By default ols, or ridge if there is a penalty.")
]
Lam = Annotated[
    str | None, _model_option("The penalty λ, or auto to cross-validate.", metavar="VALUE|auto")
]
Lams = Annotated[
    str | None, _model_option("Such as 0.1,1,10, or 1e-3:1e3:25 for a logarithmic grid.")
]
Cv = Annotated[str | None, _model_option("loo, gcv, evidence, alo, or a number of folds.")]
Weights = Annotated[
    str | None, _model_option("A column of precisions, or of trials.", metavar="COLUMN")
]
Offset = Annotated[str | None, _model_option("Added to the linear predictor.", metavar="COLUMN")]
Clusters = Annotated[
    str | None, _model_option('Cluster labels, such as firm or "firm + year".', metavar="COLUMNS")
]
CovType = Annotated[str | None, _model_option("hc0 to hc3, for robust standard errors.")]
Standardize = Annotated[bool, _model_option("Penalize in standard deviations.", "--standardize")]
AllowBias = Annotated[
    bool,
    typer.Option("--allow-bias", help="Give intervals for a penalized fit, although it is biased."),
]
Firth = Annotated[bool, _model_option("Firth's penalty, for separated classes.", "--firth")]


def _declare_read_options(
    sep: Annotated[
        str | None, _file_option("By default, whichever of , ; tab and | splits the header.")
    ] = None,
    decimal: Annotated[str | None, _file_option("The decimal mark; by default a point.")] = None,
    thousands: Annotated[
        str | None, _file_option("The mark between groups of three digits.")
    ] = None,
    encoding: Annotated[str, _file_option("Such as cp1252 or utf-16.")] = "utf-8",
    sheet: Annotated[str | None, _file_option("Of an xlsx file; by default the first.")] = None,
    skip_rows: Annotated[
        int | None, _file_option("Rows above the header; by default it is detected.", min=0)
    ] = None,
    skip_footer: Annotated[
        int | None, _file_option("Rows at the end that are not data.", min=0)
    ] = None,
    totals: Annotated[
        TotalsPolicy | None, _file_option("What to do with rows labeled Total, Sum or Average.")
    ] = None,
    pad_rows: Annotated[
        bool, _file_option("A row with too few cells lacks its last ones.", "--pad-rows")
    ] = False,
    na: Annotated[
        list[str] | None, _file_option("Another marker of a missing value, such as -999.")
    ] = None,
    stream: Annotated[
        bool | None,
        _file_option("Hold one chunk of rows at a time; by default, if there are many."),
    ] = None,
) -> None:
    """The signature declares the options that become the fields of `ReadOptions`."""


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for reading `data` to `command`, which gets them as its first argument."""
    command_parameters = list(signature(command).parameters.values())[1:]
    read_parameters = signature(_declare_read_options).parameters

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        fields = {name: arguments.pop(name) for name in read_parameters}
        fields["na"] = fields["na"] or ()
        command(ReadOptions(arguments["data"], **fields), **arguments)

    run_command.__signature__ = Signature([*command_parameters, *read_parameters.values()])  # type: ignore[attr-defined]
    return run_command
