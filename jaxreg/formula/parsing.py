"""From the text of a formula to its responses and terms, by formulaic's parser."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import Factor, Token

from jaxreg.formula.columns import ALIAS_OF_ONE, aliased
from jaxreg.formula.expressions import Expression
from jaxreg.formula.operators import PARSER, validate_operators
from jaxreg.formula.syntax import QUOTED, abbreviate, as_python, build_depth_error
from jaxreg.status import InputError

_TOKENISER = DefaultFormulaParser(include_intercept=False)


@dataclass(frozen=True)
class Parsed:
    """Each term is a product of factors. `offsets` are those written as offset(…)."""

    responses: list[Expression]
    terms: list[list[Expression]]
    offsets: list[str]
    has_intercept: bool


def validate_formula_type(text: Any) -> None:
    if not isinstance(text, str):
        raise InputError(
            f'The formula is a {type(text).__name__}; pass text such as "y ~ x" first.',
            parameter="formula",
        )


def _sides(text: Any) -> tuple[str, str]:
    validate_formula_type(text)
    tilde = next((found for found in re.finditer(f"{QUOTED}|~", text) if found[0] == "~"), None)
    if tilde is None or not (text[: tilde.start()].strip() and text[tilde.end() :].strip()):
        raise ValueError(f'The formula {text!r} needs a response and terms, as in "y ~ x + z".')
    validate_operators(text[tilde.end() :])
    return as_python(text[: tilde.start()]).strip(), as_python(text[tilde.end() :]).strip()


def _unreadable(text: str, error: Exception) -> ValueError:
    if isinstance(error, RecursionError | MemoryError) or "too many nested" in str(error):
        return build_depth_error(text)
    cause = str(error).partition("\n")[0] or type(error).__name__
    return InputError(
        f"Cannot read {abbreviate(text)!r} in the formula: {cause} "
        "Put names with spaces, parentheses or signs in backticks."
    )


def refuse_unquoted_names(text: str, names: Iterable[str]) -> None:
    """Raise if `text`, which could not be read, has a column name that needs backticks."""
    unquoted = re.sub(QUOTED, "``", text)
    for name in sorted(names, key=len, reverse=True):
        needs_backticks = re.search(r"[^\w.]", name.strip()) and re.search(r"\w", name)
        if needs_backticks and re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", unquoted):
            cause = "parentheses" if "(" in name else "spaces or signs"
            raise InputError(
                f"The name of the column {name!r} has {cause}, which a formula reads as syntax. "
                f"Put it in backticks: `{name}`.",
                column=name,
            ) from None


def _tokens(side: str) -> list[Token]:
    try:
        return list(_TOKENISER.get_tokens(side))
    except (FormulaicError, SyntaxError, IndexError, RecursionError, MemoryError) as error:
        raise _unreadable(side, error) from error


def _is_operand(token: Token) -> bool:
    return token.kind in (Token.Kind.NAME, Token.Kind.PYTHON)


def _text(factor: Factor) -> str:
    return factor.expr.replace(ALIAS_OF_ONE, "1")


def _offset(factor: Factor) -> str | None:
    is_code = factor.eval_method is Factor.EvalMethod.PYTHON
    return _text(factor)[6:] if is_code and factor.expr.startswith("offset(") else None


def _expression(factor: Factor) -> Expression:
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        raise ValueError(f"The formula has the number {factor.expr}; put arithmetic inside I(…).")
    expression = Expression(_text(factor), factor.eval_method is Factor.EvalMethod.LOOKUP)
    expression.is_implicit = factor.token is None
    return expression


def _responses(side: str) -> list[Expression]:
    """y1 + y2 is two targets, as in formulaic. Anything else is arithmetic, as in R."""
    tokens = _tokens(side)
    if len(tokens) % 2 and all(map(_is_operand, tokens[::2])) and set(tokens[1::2]) <= {"+"}:
        return [_expression(token.to_factor()) for token in tokens[::2]]
    return [Expression(side)]


def named_expressions(text: str) -> tuple[list[Expression], bool]:
    """All that a formula names, even to subtract it, responses first; and whether it has a dot."""
    left, right = _sides(text)
    expressions, tokens = _responses(left), _tokens(right)
    for factor in (token.to_factor() for token in tokens if _is_operand(token)):
        offset = _offset(factor)
        expressions.append(Expression(offset) if offset else _expression(factor))
    return expressions, "." in tokens


def parse(text: str, available: Iterable[str]) -> Parsed:
    """A dot stands for those of the `available` columns that no response or offset uses."""
    left, right = _sides(text)
    responses = _responses(left)
    offsets = [_offset(token.to_factor()) for token in _tokens(right) if _is_operand(token)]
    others = responses + [Expression(offset) for offset in offsets if offset]
    used = {name for expression in others for name in expression.columns}
    context = {
        "__formulaic_variables_available__": [aliased(n) for n in available if n not in used]
    }
    try:
        # Only the right side: on the left, formulaic's parser evaluates code.
        source = right.replace("`1`", f"`{ALIAS_OF_ONE}`")
        formula: Any = Formula.from_spec(source, parser=PARSER, context=context)
    except InputError:
        raise
    except (FormulaicError, SyntaxError, RecursionError, StopIteration, ValueError) as error:
        raise _unreadable(right, error) from error
    products = [term.factors for term in formula if term.degree]
    is_offset = [len(factors) == 1 and _offset(factors[0]) for factors in products]
    distinct = dict.fromkeys(
        f for term in products if term[1:] or not _offset(term[0]) for f in term
    )
    expressions = {factor: _expression(factor) for factor in distinct}
    return Parsed(
        responses,
        [
            [expressions[factor] for factor in f]
            for f, skip in zip(products, is_offset, strict=True)
            if not skip
        ],
        [offset for offset in is_offset if offset],
        len(products) < len(formula),
    )
