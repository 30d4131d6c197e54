"""The `jaxreg` command. `docs/command-line.md` is its manual."""

from typing import Annotated
lazy from importlib.metadata import version

import typer

from jaxreg.cli.commands.fit import run_fit
from jaxreg.cli.commands.predict import run_predict
from jaxreg.cli.commands.sweep import run_sweep
from jaxreg.cli.commands.verify import run_verify
from jaxreg.cli.terminal import print_error, render_messages

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
for command in (run_fit, run_sweep, run_predict, run_verify):
    app.command(command.__name__.removeprefix("run_"))(command)


@app.callback(invoke_without_command=True)
def handle_global_options(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Linear, ridge, logistic and Poisson regression on CSV, TSV, Parquet and xlsx files."""
    if show_version or not context.invoked_subcommand:
        typer.echo(f"jaxreg {version('jaxreg')}" if show_version else context.get_help())
        raise typer.Exit


def run(arguments: list[str]) -> int:
    """Return the exit status: 1 for invalid data or an invalid model, 2 for a usage error."""
    try:
        with render_messages():
            return app(arguments, prog_name="jaxreg", standalone_mode=False) or 0
    except (ValueError, OSError, MemoryError) as error:
        print_error(error)
        return 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer has no public base for its usage errors
            raise
        print_error(ValueError(f"{error.format_message()} See jaxreg --help."))
        return 2
