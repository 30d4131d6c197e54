"""Levels and contrasts: matching labels to levels, and the arguments of `C()`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from formulaic.transforms.contrasts import Contrasts, SASContrasts, TreatmentContrasts
from formulaic.utils.sentinels import UNSET

from jaxreg.formula.columns import as_label
from jaxreg.labels import is_blank, normalize_label
from jaxreg.messages import Message, Parameter
from jaxreg.status import InputError

if TYPE_CHECKING:
    from jaxreg.formula.expressions import Expression
    from jaxreg.formula.factors import Factor


def match_levels(labels: Sequence[Any], levels: Sequence[Any]) -> np.ndarray:
    """Return the index of each label in `levels`, or -1.

    An exact match comes first. Otherwise text is compared in normal form, and numbers as text,
    since a file in which a column's levels all happen to be digits reads as numbers.
    """
    indices = {normalize_label(str(level)): index for index, level in enumerate(levels)}
    exact = {level: index for index, level in enumerate(levels)}
    return np.array(
        [exact.get(label, indices.get(normalize_label(str(label)), -1)) for label in labels], int
    )


def validate_categorical(expression: Expression, may_be_labels: bool) -> None:
    """Raise if `C()` or one of its arguments could not take effect."""
    if not expression.is_categorical:
        return
    levels, contrasts = expression.levels, expression.contrasts
    if not may_be_labels:
        cause = "this value must be numeric. Remove C(…), or for classes fit a logistic model"
    elif levels is not None and not (isinstance(levels, list | tuple) and len(levels) > 1):
        cause = 'levels must be a list of at least two labels, as in levels=["a", "b"]'
    elif levels and any(level is None or is_blank(level) for level in levels):
        cause = "a missing value or blank text cannot be a level. Fill in those cells first"
    elif levels and len({normalize_label(as_label(level)) for level in levels}) < len(levels):
        cause = "levels lists a label twice"
    elif not (contrasts is None or isinstance(contrasts, Contrasts) or _is_matrix(contrasts)):
        cause = (
            'the second argument must be contrasts, such as Treatment("a"), Sum or a matrix. '
            "To order the levels, pass levels=[…]"
        )
    else:
        return
    raise InputError(f"Cannot use {expression.text}: {cause}.", column=expression.column)


def _is_matrix(contrasts: Any) -> bool:
    rows = list(contrasts.values()) if isinstance(contrasts, dict) else contrasts
    return (
        isinstance(rows, list | tuple)
        and bool(rows)
        and all(isinstance(row, list | tuple) for row in rows)
    )


def resolve_contrasts(contrasts: Any, levels: Sequence[Any]) -> Any:
    """Return `contrasts` with its reference level, if it has one, spelled as in `levels`."""
    if isinstance(contrasts, TreatmentContrasts) and contrasts.base is not UNSET:
        index = match_levels([contrasts.base], levels)[0]
        return replace(contrasts, base=levels[index]) if index >= 0 else contrasts
    return contrasts


def needs_reference_level(contrasts: Any) -> bool:
    """Return whether `contrasts` would be lost in a term that has a column for every level."""
    return isinstance(contrasts, Contrasts) and contrasts != TreatmentContrasts()


def order_response_levels(expression: Expression, levels: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the classes of a response, with the reference level of its contrasts first."""
    contrasts = expression.contrasts
    if contrasts is None:
        return levels
    if not isinstance(contrasts, TreatmentContrasts):
        raise InputError(
            f"The response {expression.text} cannot have these contrasts. Order its classes with "
            'levels=[…], or choose the reference class with Treatment("…").',
            column=expression.column,
        )
    index = len(levels) - 1 if isinstance(contrasts, SASContrasts) else 0
    if contrasts.base is not UNSET and (index := match_levels([contrasts.base], levels)[0]) < 0:
        raise InputError(
            f"The reference {contrasts.base!r} of the response is not among its classes "
            f"{list(levels[:10])}.",
            column=expression.column,
        )
    return levels[index], *levels[:index], *levels[index + 1 :]


def validate_classes_option(outcome: Factor, classes: Any) -> None:
    """Raise if `classes` would override an order that the response's `C()` declares."""
    expression = outcome.expression
    if classes is None or (expression.levels is None and expression.contrasts is None):
        return
    if tuple(np.ravel(classes).tolist()) != outcome.levels:
        raise InputError(
            Message(
                Parameter("classes"),
                f" conflicts with the order that {expression.text} declares; give only one.",
            )
        )
