"""What an expression may say: R's spellings, and the nodes of a syntax tree that are allowed."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from jaxreg.formula.transforms import (
    CONSTANTS,
    CONTRASTS,
    ELEMENTWISE,
    STATEFUL,
)
from jaxreg.status import InputError

QUOTED = r"""`[^`]*`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""

ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.And: lambda *values: reduce(np.logical_and, values),
    ast.Or: lambda *values: reduce(np.logical_or, values),
    ast.Not: np.logical_not,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Invert: np.logical_not,
}
COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


# R's signs. Python would read x^2 as an exclusive or, and a > 0 & b as a > (0 & b).
_SPELLINGS = {"^": "**", "&": " and ", "|": " or ", "!": " not ", "as.": ""}
_REMEDIES = {
    "ns": 'Use cr(x, df=…, constraints="center")',
    "relevel": 'Use C(x, Treatment("level"))',
    "cbind": 'Write "successes / trials ~ …", with the trials as weights',
    "ifelse": "Use where",
    "c": "Write a list in square brackets, as in [3, 6]",
}


def as_python(text: str) -> str:
    signs = rf"{QUOTED}|\^|&&?|\|\|?|!(?!=)|(?<![\w.])as\.(?=factor\()"
    return re.sub(signs, lambda m: _SPELLINGS.get(m[0], _SPELLINGS.get(m[0][0], m[0])), text)


def abbreviate(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:80]} … {text[-30:]}"


def build_depth_error(text: str) -> InputError:
    return InputError(
        f"The expression {abbreviate(text)!r} in the formula is too long or too deeply nested. "
        "Compute it as a column of the data."
    )


def parse(text: str) -> ast.expr:
    def spell(match: re.Match) -> str:
        return f"Q({match[0][1:-1]!r})" if match[0][0] == "`" else match[0]

    return ast.parse(re.sub(QUOTED, spell, as_python(text)).strip(), mode="eval").body


def _dotted(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def called(node: ast.AST) -> str | None:
    name = _dotted(node.func) if isinstance(node, ast.Call) else None
    return name and name.removeprefix("np.")


def column_of(node: Any) -> str | None:
    if called(node) == "Q" and len(node.args) == 1 and not node.keywords:
        return str(literal_of(node.args[0]))
    return None if _dotted(node) in CONSTANTS else _dotted(node)


def literal_of(node: ast.expr) -> Any:
    if (name := _dotted(node)) in CONSTANTS:
        return CONSTANTS[name]
    try:
        return ast.literal_eval(node)
    except ValueError:
        if isinstance(node, ast.Call) and called(node) == "c":
            items = ", ".join(map(ast.unparse, node.args))
            raise SyntaxError(
                f"{ast.unparse(node)} is R's syntax for a vector; write the list [{items}]"
            ) from None
        raise SyntaxError(f"write out the value of {ast.unparse(node)}") from None


def settings_of(call: ast.Call, first: int = 0) -> tuple[list[Any], dict[str, Any]]:
    if any(not keyword.arg or keyword.arg.startswith("_") for keyword in call.keywords):
        raise SyntaxError("a keyword is not allowed")
    keywords = {str(keyword.arg): literal_of(keyword.value) for keyword in call.keywords}
    return [literal_of(argument) for argument in call.args[first:]], keywords


def contrasts_of(node: ast.expr) -> Any:
    if (name := called(node) or _dotted(node)) not in CONTRASTS:
        return literal_of(node)  # a matrix, or a dict of columns
    arguments, keywords = settings_of(node) if isinstance(node, ast.Call) else ([], {})
    return CONTRASTS[name](*arguments, **keywords)


def operands_of(node: Any) -> list[ast.expr]:
    """Raises for whatever is not in the language."""
    name = called(node)
    if name in ELEMENTWISE:
        if len(node.args) != ELEMENTWISE[name][1] or node.keywords:
            raise SyntaxError(f"{name} takes {ELEMENTWISE[name][1]} argument(s), without keywords")
        return node.args
    if name in STATEFUL and node.args:
        settings_of(node, 1)
        return node.args[:1]
    if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in ARITHMETIC:
        return [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
    if isinstance(node, ast.BoolOp):
        return node.values
    if isinstance(node, ast.Compare) and all(type(op) in COMPARISONS for op in node.ops):
        return [node.left, *node.comparators]
    if isinstance(node, ast.Constant) or _dotted(node) in CONSTANTS:
        return []
    culprit = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    remedy = "Compute it as a column of the data"
    if isinstance(node, ast.Call):
        remedy += f". If it is a column's name, put it in backticks: `{ast.unparse(node)}`"
    raise SyntaxError(
        f"{culprit} is not among the allowed transforms, such as C, I, log, center, poly and bs. "
        + _REMEDIES.get(culprit, remedy)
    )


def apply_comparisons(node: ast.Compare, values: list[Any]) -> np.ndarray:
    """Return 1.0 where a chain such as a < b <= c holds for its operands' `values`, else 0.0."""
    pairs = zip(node.ops, values, values[1:], strict=False)
    results = [COMPARISONS[type(op)](left, right) for op, left, right in pairs]
    return np.asarray(reduce(np.logical_and, results), float)


def has_text(comparison: ast.Compare) -> bool:
    return any(isinstance(getattr(side, "value", 0), str) for side in operands_of(comparison))


def walk(node: ast.expr) -> Iterator[str]:
    if (name := column_of(node)) is not None:
        yield name
    else:
        for operand in operands_of(node):
            yield from walk(operand)


def stateful_calls(node: Any) -> list[Any]:
    if column_of(node) is not None:
        return []
    inner = [call for operand in operands_of(node) for call in stateful_calls(operand)]
    return inner + [node] * (called(node) in STATEFUL)
