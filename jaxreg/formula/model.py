"""A formula as it was fitted: all that it takes to turn another table into X."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.formula.categories import order_response_levels
from jaxreg.formula.columns import Rows, Table
from jaxreg.formula.expressions import Expression
from jaxreg.formula.factors import Factor, HeldSample, Sample
from jaxreg.formula.groups import GROUP_OPTIONS, Grouping
from jaxreg.formula.matrix import Terms, build
from jaxreg.formula.parsing import (
    Parsed,
    named_expressions,
    parse,
    refuse_unquoted_names,
    validate_formula_type,
)
from jaxreg.formula.rows import complete_rows, fitted_rows
from jaxreg.frames import NamedMatrix, check_indexes, find_indexes, stack_columns
from jaxreg.labels import build_label_array
from jaxreg.messages import Message, Parameter
from jaxreg.status import InputError


@dataclass(frozen=True)
class Model:
    """It holds text and numbers only, so that it can be saved, and be a key of `jit`'s cache.

    Attributes:
        outcomes: The left side.
        factors, terms: The right side. A term is the names of the factors that it multiplies.
        extras: Pairs of an option, such as "weights", and the factor that gives it.
        names: Of each term's columns in the design.
        dropped: The rows that had a missing value.
        groupings: Pairs of "clusters" or "cv_groups", and the text that the option was given.
        is_legacy: Whether jaxreg 0.4.1 or earlier fitted it. Such a model predicts as it did then:
            blank text is a level, and no prediction is masked as unidentified.
    """

    text: str
    outcomes: tuple[Factor, ...]
    factors: tuple[Factor, ...]
    terms: Terms
    has_intercept: bool
    has_classes: bool
    extras: tuple[tuple[str, Factor], ...]
    names: Terms
    dropped: int
    groupings: tuple[tuple[str, str], ...] = ()
    is_legacy: bool = True

    @property
    def responses(self) -> tuple[str, ...]:
        return tuple(outcome.name for outcome in self.outcomes)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for f in self.factors for name in f.expression.columns))

    def check(self) -> None:
        for factor in (*self.outcomes, *self.factors, *dict(self.extras).values()):
            Expression(factor.name, factor.is_column)
        named_expressions(self.text)

    def _matrix(self, rows: Rows) -> tuple[np.ndarray, Terms]:
        if not len(rows.positions):
            return np.full((rows.table.size, sum(map(len, self.names))), np.nan), self.names
        factors = {factor.name: factor for factor in self.factors}
        X, names = build(factors, self.terms, self.has_intercept, rows, not self.names)
        if self.names and names != self.names:
            raise ValueError("The formula no longer gives the columns that it was fitted with.")
        return X, names

    def design(self, data: Any) -> np.ndarray:
        table = Table(data, is_legacy=self.is_legacy)
        rows = complete_rows(table, [factor.expression for factor in self.factors])
        for factor in self.factors:
            rows = factor.exclude_dropped_levels(rows)
        return self._matrix(rows)[0]

    def extra(self, option: str, data: Any, given: Any) -> Any:
        if given is not None and not isinstance(given, str):
            return given
        factor = dict(self.extras).get(option)
        if given is None and factor is None:
            return None
        table = Table(data, is_legacy=self.is_legacy)
        if option in GROUP_OPTIONS:
            text = given or dict(self.groupings).get(option) or (factor.name if factor else "")
            return Grouping.parse(option, text, table).encode(table, _find_index(data, {}))
        if given is not None:
            factor = _learn_extra(_parse_numeric_option(given, table), table)
        return factor and _spread(factor, complete_rows(table, [factor.expression]))

    def arguments(self, data: Any, extras: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        table = Table(data, is_legacy=self.is_legacy)
        found = {option: self.extra(option, data, given) for option, given in extras.items()}
        factors = (*self.outcomes, *self.factors, *dict(self.extras).values())
        rows, _ = fitted_rows(table, [factor.expression for factor in factors], found)
        return *self.pose(rows), found

    def pose(self, rows: Rows) -> tuple[NamedMatrix, Any]:
        """X and y, in which the other rows of the table are dropped."""
        X, names = self._matrix(rows)
        is_dropped = np.ones(len(X), bool)
        is_dropped[rows.positions] = False
        y: Any
        if self.has_classes:
            y = _labels(self.outcomes[0], rows)
        else:
            y = np.column_stack([_spread(outcome, rows) for outcome in self.outcomes])
            y = y[:, 0] if len(self.outcomes) == 1 else y
        flat = tuple(name for term in names for name in term)
        return NamedMatrix(X, flat, replace(self, names=names), is_dropped), y


@dataclass(frozen=True)
class Plan:
    """All that a formula says before any row is read. `extras` are the options that it computes."""

    text: str
    parsed: Parsed
    factors: dict[str, Expression]
    extras: dict[str, Expression]
    groupings: dict[str, Grouping]
    has_classes: bool

    @staticmethod
    def read(text: str, table: Table, given: dict[str, Any], has_classes: bool) -> Plan:
        texts = {option: value for option, value in given.items() if isinstance(value, str)}
        extras: dict[str, Expression] = {}
        groupings: dict[str, Grouping] = {}
        for option, value in texts.items():
            if option in GROUP_OPTIONS:
                groupings[option] = Grouping.parse(option, value, table)
                extras[option] = groupings[option].build_expression()
            else:
                extras[option] = _parse_numeric_option(value, table)
        taken = {name for extra in extras.values() for name in extra.columns}
        try:
            for name in (name for one in named_expressions(text)[0] for name in one.columns):
                table.require(name)
            parsed = parse(text, [name for name in table.names if name not in taken])
        except ValueError:
            refuse_unquoted_names(text, table.names)
            raise
        if parsed.offsets:
            if given.get("offset") is not None:
                raise InputError(
                    Message(
                        "The offset is both in the formula and in ",
                        Parameter("offset"),
                        "; give one.",
                    )
                )
            extras["offset"] = Expression(" + ".join(parsed.offsets))
        factors = {factor.text: factor for term in parsed.terms for factor in term}
        if not (factors or parsed.has_intercept):
            raise ValueError(f"The formula {text!r} has no terms and no intercept.")
        _refuse_shape(text, parsed.responses, factors, has_classes)
        return Plan(text, parsed, factors, extras, groupings, has_classes)

    @property
    def expressions(self) -> list[Expression]:
        return [*self.parsed.responses, *self.factors.values(), *self.extras.values()]

    def learn(self, sample: Sample, sources: dict[str, Factor], dropped: int) -> Model:
        """The model, as yet without `names`. `sources` are the `extras`, learnt."""
        parsed, has_classes = self.parsed, self.has_classes
        # Alone beside an intercept, a boolean's two levels are one column of 0 and 1.
        crossed = {
            f.text for term in parsed.terms for f in term if term[1:] or not parsed.has_intercept
        }
        outcomes = tuple(
            _order_classes(Factor.learn(one, sample, has_classes, has_classes))
            for one in parsed.responses
        )
        factors = [
            _varying(Factor.learn(one, sample, splits_booleans=name in crossed))
            for name, one in self.factors.items()
        ]
        return Model(
            self.text,
            outcomes,
            tuple(factor.learn_dropped_levels(sample) for factor in factors),
            tuple(tuple(factor.text for factor in term) for term in parsed.terms),
            parsed.has_intercept,
            has_classes,
            tuple(sources.items()),
            (),
            dropped,
            tuple((option, grouping.text) for option, grouping in self.groupings.items()),
            is_legacy=False,
        )


def learn(
    text: str, data: Any, given: dict[str, Any], has_classes: bool
) -> tuple[NamedMatrix, Any, dict[str, Any]]:
    """X, y and the options. Those of `ROW_OPTIONS` that are `given` may be names, or arrays."""
    validate_formula_type(text)  # before the data, since the two may be swapped
    table = Table(data)
    plan = Plan.read(text, table, given, has_classes)
    check_indexes(data=data, **given)
    numeric = {
        option: _learn_extra(extra, table)
        for option, extra in plan.extras.items()
        if option not in plan.groupings
    }
    index = _find_index(data, given)
    found = given | extra_values(numeric, table)
    found |= {option: grouping.encode(table, index) for option, grouping in plan.groupings.items()}
    rows, dropped = fitted_rows(table, plan.expressions, found)
    if "cv_groups" in plan.groupings:  # a splitter sees the dropped rows too, and refuses NaN
        found["cv_groups"] = np.nan_to_num(found["cv_groups"])
    # The factor of a grouping only records its columns: labels need mean nothing in another table.
    sources = {
        option: numeric.get(option) or Factor(extra.text, extra.text == extra.column, (), "[]")
        for option, extra in plan.extras.items()
    }
    model = plan.learn(HeldSample(rows), sources, dropped)
    return *model.pose(rows), found | {"intercept": model.has_intercept}


def _find_index(data: Any, given: dict[str, Any]) -> Any:
    """Return the pandas index of the data or of an option, if there is one."""
    return next((index for _, index in find_indexes({"data": data} | given)), None)


def _order_classes(outcome: Factor) -> Factor:
    if outcome.levels is None:
        return outcome
    return replace(outcome, levels=order_response_levels(outcome.expression, outcome.levels))


def extra_values(sources: dict[str, Factor], table: Table) -> dict[str, np.ndarray]:
    return {k: _spread(f, complete_rows(table, [f.expression])) for k, f in sources.items()}


def _refuse_shape(
    text: str, responses: list[Expression], factors: dict[str, Expression], has_classes: bool
) -> None:
    if has_classes and len(responses) > 1:
        raise ValueError(f"The formula {text!r} has several responses; this model takes one.")
    if both := [response.text for response in responses if response.text in factors]:
        raise ValueError(f"{both[0]!r} is on both sides of the formula; take it off the right.")
    if "Intercept" in factors:
        raise ValueError("A column is named 'Intercept'; the formula adds its own, so drop it.")


def require_terms(text: str, names: Any) -> None:
    if not names:
        raise ValueError(f"The formula {text!r} has no terms, so λ has nothing to shrink.")


def _varying(factor: Factor) -> Factor:
    if factor.levels is not None and len(factor.levels) < 2:
        raise InputError(
            f"{factor.name!r} is {factor.levels[0]!r} in every fitted row, so it explains nothing. "
            "Leave it out.",
            column=factor.expression.column,
        )
    return factor


def option_expression(name: str, table: Container[str]) -> Expression:
    """Return an expression with the `columns` that an option reads, whichever option it is."""
    with suppress(InputError):
        return Grouping.parse("clusters", name, table).build_expression()
    return _parse_numeric_option(name, table)


def _parse_numeric_option(name: str, table: Container[str]) -> Expression:
    """Weights or an offset name a column, or else compute one."""
    return Expression(name, name in table or not set(name) & set("(*/+-^<>=`"))


def _learn_extra(expression: Expression, table: Table) -> Factor:
    return Factor.learn(
        expression, HeldSample(complete_rows(table, [expression])), may_be_labels=False
    )


def _spread(factor: Factor, rows: Rows) -> np.ndarray:
    """A number for each row of the table, and NaN for the others."""
    values = np.asarray(factor.values(rows))
    if values.shape != rows.positions.shape or factor.levels is not None:
        raise ValueError(f"{factor.name!r} must be one number for each row.")
    return stack_columns([values], rows.table.size, rows.positions)[:, 0]


def _labels(outcome: Factor, rows: Rows) -> Any:
    """The classes or proportions, in the column's own type. Dropped rows repeat a real one.

    Levels are returned as a categorical, which carries their order to the fit.
    """
    column = outcome.expression.column
    if outcome.levels is not None:
        values = outcome.values(rows)
    elif column is not None and (cells := rows.cells(column).infer_objects()).dtype.kind in "biu":
        values = cells.to_numpy(cells.dtype.type)
    else:
        values = _spread(outcome, rows)[rows.positions]
    y = np.full(rows.table.size, values[0], values.dtype)
    y[rows.positions] = values
    if outcome.levels is None:
        return y
    # Levels of mixed type become text, in which 1 and "1" coincide.
    codes, categories = pd.factorize(build_label_array(outcome.levels))
    return pd.Categorical.from_codes(codes[y], categories)
