"""The expressions in a formula, such as log(x + 1).

formulaic would hand them to Python's `eval`. Here a syntax tree is walked instead, which knows
columns, literals, arithmetic and the listed transforms, so a formula can run nothing else.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxreg.formula import syntax
from jaxreg.formula.columns import Rows, is_numeric
from jaxreg.formula.comparisons import Scale, compare_on_scale, learn_scale
from jaxreg.formula.transforms import (
    ELEMENTWISE,
    STATEFUL,
    freeze,
    thaw,
    transform,
)
from jaxreg.messages import Message, Row
from jaxreg.status import InputError

_CATEGORICAL = ("C", "factor")


class Expression:
    """One factor of a formula: a bare column if `is_column`, or else code, which is checked.

    Attributes:
        scales: The `Scale` of each comparison that is not between floats, by its source text.
        is_implicit: Whether only the dot of the formula selects the column.
    """

    def __init__(self, text: str, is_column: bool = False) -> None:
        self.text = text
        self.contrasts: Any = None
        self.levels: Any = None
        self.scales: dict[str, Scale] = {}
        self.is_implicit = False
        try:
            tree = ast.Name(text) if is_column else syntax.parse(text)
            self.is_categorical = syntax.called(tree) in _CATEGORICAL
            if self.is_categorical:
                tree = self._unwrap(tree)
            self._tree = tree
            self.column = text if is_column else syntax.column_of(tree)
            self.columns = (text,) if is_column else tuple(dict.fromkeys(syntax.walk(tree)))
        except RecursionError, MemoryError:  # Python's parser raises either at its depth limit
            raise syntax.build_depth_error(text) from None
        except (SyntaxError, TypeError) as error:
            if "too many nested" in str(error):
                raise syntax.build_depth_error(text) from None
            raise InputError(
                f"Cannot read {syntax.abbreviate(text)!r} in the formula: {error}."
            ) from error
        if not self.columns:
            raise ValueError(f"{text!r} in the formula uses no column.")

    @property
    def is_condition(self) -> bool:
        tree: Any = self._tree
        tree = tree.args[0] if syntax.called(tree) == "I" else tree
        is_negation = isinstance(getattr(tree, "op", None), ast.Not | ast.Invert)
        return is_negation or isinstance(tree, ast.Compare | ast.BoolOp)

    @property
    def has_comparison(self) -> bool:
        return any(isinstance(node, ast.Compare) for node in ast.walk(self._tree))

    @property
    def text_columns(self) -> list[str]:
        """Those that it compares with text."""
        nodes = [
            n for n in ast.walk(self._tree) if isinstance(n, ast.Compare) and syntax.has_text(n)
        ]
        return [
            name
            for node in nodes
            for side in syntax.operands_of(node)
            if (name := syntax.column_of(side))
        ]

    def _unwrap(self, call: Any) -> ast.expr:
        """What C(values, contrasts, levels=…) wraps."""

        def read(data: ast.expr, contrasts: Any = None, *, levels: Any = None) -> ast.expr:
            self.contrasts = contrasts and syntax.contrasts_of(contrasts)
            self.levels = levels and syntax.literal_of(levels)
            return data

        read.__qualname__ = "C"
        return read(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})

    def learn_scales(self, get_rows: Callable[[], Rows]) -> None:
        """Set `scales` from the column types of the first fitted rows."""
        nodes = [node for node in ast.walk(self._tree) if isinstance(node, ast.Compare)]
        if nodes:
            rows = get_rows()
            with self.computing():
                scales = {ast.unparse(node): learn_scale(node, rows) for node in nodes}
            self.scales = {text: scale for text, scale in scales.items() if scale is not None}

    def evaluate(self, rows: Rows, states: list[Any] | None) -> tuple[Any, list[Any]]:
        """The values, and the states of the transforms: those given, or else those they learnt."""
        if self.column is not None:
            return rows.numbers(self.column), []
        return self._compute(self._tree, rows, states)

    @property
    def transforms(self) -> list[tuple[str, list[Any], dict[str, Any]]]:
        """The name and the settings of each that learns a state, in the order of the states."""
        return [
            (str(syntax.called(call)), *syntax.settings_of(call, 1))
            for call in syntax.stateful_calls(self._tree)
        ]

    def operand(self, rows: Rows, states: list[Any]) -> Any:
        """What the next transform acts on, after those that have their `states`."""
        tree = syntax.stateful_calls(self._tree)[len(states)].args[0]
        first = len(states) - len(syntax.stateful_calls(tree))
        return self._compute(tree, rows, states[first:])[0]

    def _compute(self, tree: ast.expr, rows: Rows, states: Any) -> tuple[Any, list[Any]]:
        evaluation = _Evaluation(rows, states, self.scales)
        with self.computing():
            return evaluation.finite(tree), evaluation.learnt

    @contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except RecursionError:
            raise syntax.build_depth_error(self.text) from None
        except (ArithmeticError, LookupError, TypeError) as error:
            raise InputError(f"Cannot compute {syntax.abbreviate(self.text)!r}: {error}") from error


class _Evaluation:
    def __init__(self, rows: Rows, states: list[Any] | None, scales: dict[str, Scale]) -> None:
        self.rows, self.states, self.scales = rows, states, scales
        self.learnt: list[Any] = []

    def finite(self, node: ast.expr) -> Any:
        """R would drop a row such as log(−1) as if it were missing."""
        values = self.value(node)
        for part in values.values() if isinstance(values, dict) else [values]:
            part = np.asarray(part)
            if part.dtype.kind == "f" and not np.isfinite(part).all():
                index = tuple(np.argwhere(~np.isfinite(np.atleast_1d(part)))[0])
                raise InputError(
                    Message(
                        f"{ast.unparse(node)} is {np.atleast_1d(part)[index]} in row ",
                        Row(self.rows.position(int(index[0]))),
                        ". Drop the row, or change the formula.",
                    ),
                    column=next(syntax.walk(node), None),
                )
        return values

    def value(self, node: Any) -> Any:
        if (column := syntax.column_of(node)) is not None:
            return self.rows.numbers(column)
        name, operands = syntax.called(node), syntax.operands_of(node)
        if name in STATEFUL:
            return self._apply(name, node)
        if isinstance(node, ast.Compare):
            return self._compare(node, operands)
        if not operands:
            constant = syntax.literal_of(node)
            return constant if isinstance(constant, str) else float(constant)
        function = ELEMENTWISE[name][0] if name else syntax.ARITHMETIC[type(node.op)]
        values = np.asarray(function(*map(self.value, operands)))
        return values.astype(float) if values.dtype == bool else values

    def _compare(self, node: ast.Compare, operands: list[ast.expr]) -> np.ndarray:
        if self.scales and (scale := self.scales.get(ast.unparse(node))):
            return compare_on_scale(node, scale, self.rows)

        def side(operand: ast.expr) -> Any:
            if not syntax.has_text(node) or (column := syntax.column_of(operand)) is None:
                return self.value(operand)
            if is_numeric(cells := self.rows.cells(column)):
                raise TypeError(f"column {column!r} holds numbers, not text")
            return cells.astype(str).to_numpy(object)

        return syntax.apply_comparisons(node, list(map(side, operands)))

    def _apply(self, name: str, call: ast.Call) -> Any:
        values, (arguments, keywords) = self.finite(call.args[0]), syntax.settings_of(call, 1)
        known = None if self.states is None else self.states[len(self.learnt)]
        state = thaw(known or {})
        values = transform(name, values, arguments, keywords, state)
        self.learnt.append(freeze(state))
        if known is not None and self.learnt[-1] != known:
            raise LookupError(f"the model lacks what {name} learnt from the fitted rows")
        return values
