"""How a fit ended, and the errors and warnings that report it."""

from enum import IntEnum

from jaxreg.messages import Message, Parameter, Row


class Status(IntEnum):
    """The outcome of one fit. Codes above `MAX_ITER` are failures, with NaN coefficients."""

    OK = 0
    RANK_DEFICIENT = 1
    MAX_ITER = 2
    SEPARATED = 3
    PRECISION = 4
    DIVERGED = 5
    INVALID_LAM = 6
    INVALID_DATA = 7
    ONE_CLASS = 8
    NOT_CONVEX = 9
    NOT_FINITE = 10

    @property
    def message(self) -> str:
        """A description of the cause and its remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "The fit converged.",
    Status.RANK_DEFICIENT: Message(
        "The coefficients are not unique; these are the ones of least norm. "
        "Drop a dependent column, or penalize it with ",
        Parameter("lam"),
        " > 0.",
    ),
    Status.MAX_ITER: Message(
        "The solver stopped at max_iter before converging. Raise ", Parameter("max_iter"), "."
    ),
    Status.SEPARATED: Message(
        "The classes are separated, so no finite coefficients minimize the loss. Pass ",
        Parameter("firth", "True"),
        ", penalize the separating columns with ",
        Parameter("lam"),
        " > 0, or drop them.",
    ),
    Status.PRECISION: Message(
        "Rounding errors would spoil the coefficients. In float32, turn x64 on with "
        'jax.config.update("jax_enable_x64", True) or pass NumPy arrays; otherwise raise ',
        Parameter("lam"),
        ", or drop nearly dependent columns.",
    ),
    Status.DIVERGED: "The optimizer diverged. Lower its learning rate, or use the default.",
    Status.INVALID_LAM: Message(Parameter("lam"), " must be finite and at least 0."),
    Status.INVALID_DATA: (
        "An argument holds NaN, an infinite or negative weight, or a value out of range. "
        "Repeat the call outside jit and vmap to learn which."
    ),
    Status.ONE_CLASS: (
        "Among the rows of positive weight, y has only one class, or lacks one of its classes, or "
        "has no count above 0, so no finite intercept fits it. Add rows of the missing kind."
    ),
    Status.NOT_CONVEX: (
        "The family's loss is not convex in η, or has no curvature, or falls without limit, so no "
        "fit is known to be the best. Check its sign; use a smooth convex loss, without clipping."
    ),
    Status.NOT_FINITE: (
        "The family's loss or its slope is NaN or infinite at the start or next to the best fit. "
        "Check that y is in its range, write it with stable functions such as logaddexp and "
        "log_ndtr, or pass an init at which it is finite."
    ),
}


class InputError(ValueError):
    """An argument is invalid.

    Attributes:
        message: The text, which is also `str(error)`.
        parameter: The name of the argument, or None. By default the first that `message` names.
        row: The zero-based index of the row, or None. By default the first that `message` names.
        column: The name or zero-based index of the column, or None.
    """

    def __init__(
        self,
        message: str,
        *,
        parameter: str | None = None,
        row: int | None = None,
        column: str | int | None = None,
    ) -> None:
        self.message = Message(message)
        super().__init__(self.message)
        first_parameter, first_row = self.message.find_part(Parameter), self.message.find_part(Row)
        self.parameter = first_parameter.name if first_parameter and not parameter else parameter
        self.row = first_row.index if first_row and row is None else row
        self.column = column


class FitError(InputError):
    """A fit failed; `status` says how."""

    def __init__(
        self,
        message: str,
        status: Status = Status.INVALID_DATA,
        *,
        parameter: str | None = None,
        row: int | None = None,
        column: str | int | None = None,
    ) -> None:
        super().__init__(message, parameter=parameter, row=row, column=column)
        self.status = status


class SeparationError(FitError):
    """A hyperplane separates the classes, so the minimum does not exist."""


class NoInferenceError(AttributeError, ValueError):
    """This fit does not have the statistic that was asked for."""


class FitWarning(UserWarning):
    """A fit is rank deficient or unconverged, or one λ of a path failed."""
