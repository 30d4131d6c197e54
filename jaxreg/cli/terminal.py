"""Progress, warnings and errors. All go to standard error, so that a result can be piped."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import typer
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from jaxreg.formula.columns import NotNumericError
from jaxreg.messages import Message, Parameter, Row
from jaxreg.status import InputError

_OPTION_NAMES = {
    name: f"--{name.replace('_', '-')}"
    for name in (
        *("allow_bias", "clusters", "cov_type", "cv", "firth", "lam", "lams", "offset"),
        *("standardize", "weights"),
    )
} | {"level": "--interval", "cv_groups": "--clusters"}

type RowNumbers = Callable[[int], int]


def is_interactive() -> bool:
    return sys.stderr.isatty() and Console(stderr=True).is_interactive


@contextmanager
def show_progress(description: str) -> Iterator[Callable[..., None]]:
    """Draw a progress bar on a terminal. Yield a function of `total`, `completed` or `advance`."""
    if not is_interactive():
        yield lambda **_: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), text, BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        yield partial(progress.update, progress.add_task(description, total=None))


def _format_option(parameter: Parameter) -> str | Parameter:
    if (option := _OPTION_NAMES.get(parameter.name)) is None:
        return parameter
    value = parameter.value
    return option if value in (None, "True") else f"{option} {str(value).strip('"\'')}"


def render_message(text: object, get_row_number: RowNumbers | None = None) -> str:
    """Return a message, error or warning with the command's option names and the file's rows."""
    if isinstance(text, InputError):
        text = text.message
    elif isinstance(text, BaseException) and len(text.args) == 1:
        text = text.args[0] if isinstance(text.args[0], Message) else text
    if not isinstance(text, Message):
        return str(text)

    def format_row(row: Row) -> str:
        return str(get_row_number(row.index) if get_row_number else row)

    return "".join(map(str, text.map_parts(format_row, _format_option).parts))


def print_note(message: str) -> None:
    typer.echo(message, err=True)


@contextmanager
def render_messages(get_row_number: RowNumbers | None = None) -> Iterator[list[str]]:
    """Render the block's errors, and print its warnings, which the yielded list also collects."""
    lines: list[str] = []

    def print_warning(warning: Warning | str, *_: object, **__: object) -> None:
        lines.append(f"Warning: {render_message(warning, get_row_number)}")
        print_note(lines[-1])

    with warnings.catch_warnings():
        warnings.showwarning = print_warning  # type: ignore[assignment]
        try:
            yield lines
        except NotNumericError as error:
            hint = _suggest_reading_option(error.value)
            raise ValueError(render_message(error, get_row_number) + hint) from error
        except ValueError as error:
            raise ValueError(render_message(error, get_row_number)) from error


def _suggest_reading_option(cell: str) -> str:
    if re.fullmatch(r"[-+−]?[\d.\s]*,[\d,.]+([eE][-+]?\d+)?", cell):
        return " For decimal commas pass --decimal ',' and for grouped digits --thousands."
    if re.fullmatch(r"[-+−]?\d+([.'’\s]\d{3})+([.,]\d*)?", cell):
        return " For grouped digits pass --thousands."
    return "" if re.search(r"(?!0)\d", cell) else " If it marks a missing value, pass it as --na."


def print_error(error: BaseException) -> None:
    message = str(error) or "There is not enough memory."
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    print_note(f"Error: {' '.join(message.splitlines())}")
