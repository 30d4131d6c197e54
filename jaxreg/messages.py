"""Error and warning text whose row indices and parameter names an interface can render itself.

The library counts rows from 0 and names its own parameters. The command line shows row numbers
of the file and its options instead, and the estimators show scikit-learn's parameter names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Row:
    """A zero-based row index. It renders as the number alone."""

    index: int

    def __str__(self) -> str:
        return str(self.index)


@dataclass(frozen=True)
class Parameter:
    """A parameter name, and optionally the source text of a value: `Parameter("firth", "True")`."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class Message(str):
    """The concatenation of `parts`, which may be strings, `Row`s, `Parameter`s or messages."""

    parts: tuple[str | Row | Parameter, ...]

    def __new__(cls, *parts: str | Row | Parameter) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(
            leaf for part in parts for leaf in (part.parts if isinstance(part, Message) else [part])
        )
        return message

    def __add__(self, other: str) -> Message:
        return Message(self, other)

    def __radd__(self, other: str) -> Message:
        return Message(other, self)

    def find_part[Part](self, part_type: type[Part]) -> Part | None:
        """Return the first part of `part_type`, if there is one."""
        return next((part for part in self.parts if isinstance(part, part_type)), None)

    def map_parts(
        self,
        map_row: Callable[[Row], str | Row] = lambda row: row,
        map_parameter: Callable[[Parameter], str | Parameter] = lambda parameter: parameter,
    ) -> Message:
        """Return the message with each `Row` and each `Parameter` replaced."""

        def map_part(part: str | Row | Parameter) -> str | Row | Parameter:
            if isinstance(part, Row):
                return map_row(part)
            return map_parameter(part) if isinstance(part, Parameter) else part

        return Message(*map(map_part, self.parts))
