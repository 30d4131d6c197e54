"""Translate the model options of `fit` and `sweep` into library calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg import formula
from jaxreg.cli.options import ModelName
from jaxreg.cli.readers.chunk_store import ChunkStore
from jaxreg.cli.readers.options import ReadOptions, Requirements
from jaxreg.cli.readers.table import read_table
from jaxreg.cli.terminal import is_interactive, print_note, show_progress
from jaxreg.formula.columns import NotNumericError
from jaxreg.formula.model import option_expression, require_terms
from jaxreg.formula.parsing import named_expressions
from jaxreg.formula.states import NeedsAllRowsError
from jaxreg.options import ROW_OPTIONS
lazy from jaxreg import stream
lazy from jaxreg.formula.chunked import ChunkedDesign

_MAX_LAMS = 10_000
_ROWS_PER_COLUMN = 10  # with fewer, a stream's square matrices exceed the design matrix


@dataclass(frozen=True)
class Job:
    """A fit or a cross-validation, as the command's options specify it.

    Attributes:
        text: The formula.
        options: The library's options, with None for those not given.
        lam: The penalty, or None to select it from `lams` by `cv`.
        has_report: The rows are required after the fit, for its residuals.
    """

    model: ModelName
    text: str
    options: dict[str, Any]
    lam: float | None = None
    lams: Any = None
    cv: str | None = None
    has_report: bool = False

    @property
    def requirements(self) -> Requirements:
        try:
            expressions, has_dot = named_expressions(self.text)
        except ValueError:  # raised again with the header, which may show the cause
            expressions, has_dot = [], False
        given = {option: text for option in ROW_OPTIONS if (text := self.options.get(option))}
        computed = {option: option_expression(text, ()) for option, text in given.items()}
        labels = [one.column for one in expressions if one.is_categorical and one.column]
        if "clusters" in given:
            labels += [given["clusters"], *computed["clusters"].columns]
        compared = [name for one in (*expressions, *computed.values()) for name in one.text_columns]
        return Requirements(
            [name for one in expressions for name in one.columns],
            self.text,
            has_dot,
            given,
            compared=compared,
            labels=labels,
        )

    def read_table(self, options: ReadOptions) -> ChunkStore:
        """Options that conflict with --stream are rejected before the file is read."""
        if options.stream:
            with _suggest_no_stream():
                self._validate_streamable()
        return read_table(options, self.requirements)

    def _validate_streamable(self) -> None:
        flags = {name: self.options.get(name) for name in ("offset", "clusters", "firth")}
        flags["report"] = self.has_report
        is_logistic_cv = self.model == ModelName.logistic and self.lam is None
        for is_conflict, cause, remedy in (
            (self.model == ModelName.poisson, "--model poisson", "Pick another model"),
            (is_logistic_cv, "Cross-validating a logistic fit", "Fit it with one --lam"),
            # A stream assigns different folds, and its GCV has no standard errors.
            (self.cv not in (None, "loo", "evidence"), f"--cv {self.cv}", "Use loo or evidence"),
            *((is_given, f"--{name}", "Leave it out") for name, is_given in flags.items()),
        ):
            if is_conflict:
                raise NeedsAllRowsError(f"{cause} needs all the rows in memory. {remedy}")

    def run(self, table: ChunkStore, must_stream: bool) -> Any:
        """Return a fit, or a selection if `lam` is None. Load a table that cannot be streamed."""
        with self._suggest_logistic(), _suggest_no_stream():
            if table.is_streamed and (design := self._build_design(table, must_stream)):
                return self._fit_stream(design)
            with show_progress("Fitting" if self.lam is not None else "Sweeping"):
                return self.fit_frame(table.load())

    def _build_design(self, table: ChunkStore, must_stream: bool) -> ChunkedDesign | None:
        try:
            self._validate_streamable()
            with show_progress("Finding the categories and terms"):
                weights, has_classes = self.options["weights"], self.model == ModelName.logistic
                design = ChunkedDesign(self.text, table, weights or None, has_classes)
        except NeedsAllRowsError as error:
            if must_stream:
                raise
            print_note(f"Loading all {table.row_count:,} rows. {error} to stream them.")
            return None
        is_tall = table.row_count >= _ROWS_PER_COLUMN * len(design.names)
        return design if is_tall or must_stream else None

    @property
    def _arguments(self) -> dict[str, Any]:
        given = {option: value for option, value in self.options.items() if value}
        if self.cv is not None:
            given["cv"] = int(self.cv) if self.cv.isdecimal() else self.cv
        penalty = {"lams": self.lams} if self.lam is None else {"lam": self.lam}
        return given | penalty | {"inference": True}

    def fit_frame(self, data: Any) -> Any:
        calls: dict[ModelName, Any] = {
            ModelName.logistic: (formula.logistic, formula.logistic_cv),
            ModelName.poisson: (formula.glm, formula.glm_cv),
        }
        call = calls.get(self.model, (formula.ridge, formula.ridge_cv))[self.lam is None]
        family = ["poisson"] * (self.model == ModelName.poisson)
        return call(self.text, data, *family, **self._arguments)

    def _fit_stream(self, design: ChunkedDesign) -> Any:
        arguments = self._arguments
        arguments |= {"intercept": design.model.has_intercept, "progress": is_interactive()}
        arguments.pop("weights", None)  # the batches include them
        if self.lam is None:
            require_terms(self.text, design.names)
            return stream.ridge_cv(design, **arguments)
        call: Any = stream.logistic if self.model == ModelName.logistic else stream.ridge
        return call(design, **arguments)

    @contextmanager
    def _suggest_logistic(self) -> Iterator[None]:
        try:
            yield
        except NotNumericError as error:
            is_response = error.column == self.requirements.names[0]
            if error.is_all_text and is_response and self.model != ModelName.logistic:
                raise ValueError(
                    f"The response {error.column!r} is text, such as {error.value[:60]!r}. "
                    "For classes pass --model logistic."
                ) from error
            raise


@contextmanager
def _suggest_no_stream() -> Iterator[None]:
    try:
        yield
    except NeedsAllRowsError as error:
        raise ValueError(f"{error}, or pass --no-stream.") from error


def parse_lam(lam: str | None, model: ModelName) -> float | None:
    """Return the penalty, or None to cross-validate."""
    if model == ModelName.ols and lam is not None:
        raise ValueError("--model ols has no penalty; pass --model ridge, or leave --lam out.")
    if lam is None:
        return None if model == ModelName.ridge else 0.0
    return None if lam == "auto" else _parse_penalty(lam, "--lam", "a number from 0 up, or auto")


def parse_lams(lams: str | None) -> np.ndarray | None:
    if lams is None:
        return None
    form = f"values such as 0.1,1,10, or LOW:HIGH:COUNT above 0 with up to {_MAX_LAMS:,} values"
    values = [
        _parse_penalty(part, "--lams", form) for part in lams.split(":" if ":" in lams else ",")
    ]
    if ":" not in lams:
        return np.array(values)
    if len(values) != 3 or min(values) == 0 or values[2] % 1 or values[2] > _MAX_LAMS:
        raise ValueError(f"--lams has {lams!r}; pass {form}.")
    return np.geomspace(values[0], values[1], int(values[2]))


def _parse_penalty(text: str, option: str, form: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = np.nan
    if not 0 <= value < np.inf:
        raise ValueError(f"{option} has {text!r}; pass {form}.")
    return value
