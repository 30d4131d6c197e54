"""The operators between terms: formulaic's, with a fast power and errors for common mistakes."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Operator, OrderedSet, Term

from jaxreg.formula.columns import quoted
from jaxreg.formula.syntax import QUOTED, abbreviate
from jaxreg.status import InputError

_MAX_TERMS = 100_000
_MAX_PRODUCTS = 2_000_000  # of two terms, in one expansion; each takes a few microseconds

# A call's opening parenthesis is matched with its name, to tell it from one that groups terms.
_TOKENS = re.compile(rf"{QUOTED}|[\w.]+\s*\(|[(){{}}]|[<>=!]=|[<>!~]|\|\|?|&&?")


def validate_operators(right_side: str) -> None:
    """Raise for `|`, `~` or a condition outside a function call, where only terms can be."""
    openers: list[re.Match[str]] = []
    call_depth = 0
    for token in _TOKENS.finditer(right_side):
        symbol = token[0]
        if symbol[0] in "`\"'":
            continue
        if symbol[-1] in "({":
            openers.append(token)
            call_depth += symbol != "("
        elif symbol in ")}":
            call_depth -= bool(openers) and openers.pop()[0] != "("
        elif not call_depth:
            group = _find_group(right_side, openers[-1].start()) if openers else None
            raise InputError(_describe_operator(right_side, token, group), parameter="formula")


def _find_group(text: str, start: int) -> str:
    """Return the text inside the parentheses that open at `start`."""
    depth = 0
    for token in _TOKENS.finditer(text, start):
        depth += (token[0][-1] == "(") - (token[0] == ")")
        if not depth:
            return text[start + 1 : token.start()].strip()
    return text[start + 1 :].strip()


def _describe_operator(text: str, token: re.Match[str], group: str | None) -> str:
    symbol, before, after = token[0], text[: token.start()], text[token.end() :]
    if symbol == "~":
        return "The formula has several parts. Give one ~."
    if symbol[0] != "|" or re.search(r"[<>]|[=!]=", re.sub(QUOTED, "", group or "")):
        condition = group or f"{before.rpartition('+')[2]}{symbol}{after.partition('+')[0]}".strip()
        return (
            f"The formula has the condition {abbreviate(condition)} among its terms. "
            f"Put it inside I(…): I({abbreviate(condition)})."
        )
    names = re.split(r"[+:/|]", (group or text).rpartition("|")[2])
    name = names[0].strip() or "g"
    fixed_effects = " + ".join(f"C({name.strip()})" for name in names if name.strip()) or "C(g)"
    if group is None:
        cause = (
            "The formula has several parts: | introduces fixed effects or instruments in other "
            "packages, and jaxreg does not support that syntax."
        )
    else:
        cause = f"({group}) is a random effect, and jaxreg does not fit mixed models."
    return (
        f"{cause} For fixed effects, add {fixed_effects} as terms; for cluster-robust standard "
        f"errors, pass {name!r} as clusters. A logical or goes inside I(…)."
    )


def _get_single_term(terms: OrderedSet[Term]) -> str | None:
    """Return the text of the only term besides the intercept, if the formula spells one out."""
    variables = [term for term in terms if term.degree]
    if len(variables) != 1 or variables[0].factors[0].token is None:  # the dot has no token
        return None
    return " * ".join(
        quoted(factor.expr) if factor.eval_method.value == "lookup" else factor.expr
        for factor in variables[0].factors
    )


def _build_power_error(base: str, exponent: str) -> InputError:
    base = f"({base})" if " * " in base else base
    return InputError(
        "Among the terms of a formula, ^, * and : form interactions, and the interaction of "
        f"{base} with itself is {base}. For the power, write I({base}^{exponent}).",
        parameter="formula",
    )


def _validate_size(product_count: int, term_count: int = 0) -> None:
    if product_count > _MAX_PRODUCTS or term_count > _MAX_TERMS:
        raise InputError(
            f"The formula expands to too many interactions; the limit is {_MAX_TERMS:,}. "
            "Limit their order, as in (a + b + c)^2.",
            parameter="formula",
        )


def _expand_power(base: OrderedSet[Term], power: OrderedSet[Term]) -> OrderedSet[Term]:
    """Return the interactions of up to `power` terms, in the order of the full product.

    Duplicates are removed after each multiplication, so the work is proportional to the size of
    the result, not to len(base) ** power.
    """
    exponent = " + ".join(map(str, power))
    if exponent != "1" and (term := _get_single_term(base)) is not None:
        raise _build_power_error(term, exponent or "…")
    if not exponent.isdecimal() or int(exponent) < 1:
        raise InputError(
            "The order of interactions after ^ must be a positive whole number. "
            "For arithmetic, use I(…), as in I(x^2).",
            parameter="formula",
        )
    terms = base
    for _ in range(min(int(exponent), len(base)) - 1):
        _validate_size(len(terms) * len(base))
        terms = OrderedSet(term * factor for term in terms for factor in base)
        _validate_size(0, len(terms))
    return terms


def _expand_product(
    expand: Callable[..., Any], left: OrderedSet[Term], right: OrderedSet[Term]
) -> Any:
    if len(left) == 1 and list(left) == list(right) and (term := _get_single_term(left)):
        raise _build_power_error(term, "2")
    _validate_size(len(left) * len(right))
    terms = expand(left, right)
    _validate_size(0, len(terms))
    return terms


class _OperatorResolver(DefaultOperatorResolver):
    @property
    def operators(self) -> list[Operator]:
        return [_replace_expansion(operator) for operator in super().operators]


def _replace_expansion(operator: Operator) -> Operator:
    expand: Callable[..., Any]
    if operator.symbol in ("**", "^"):
        expand = _expand_power
    elif operator.symbol in ("*", ":"):
        expand = partial(_expand_product, operator.to_terms)
    else:
        return operator
    return Operator(
        operator.symbol,
        arity=2,
        precedence=operator.precedence,
        associativity=operator.associativity,
        to_terms=expand,
    )


PARSER = DefaultFormulaParser(operator_resolver=_OperatorResolver())
