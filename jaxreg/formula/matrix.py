"""From factors to the columns of the design. formulaic picks the contrasts that give full rank."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import types

from jaxreg.formula.categories import needs_reference_level
from jaxreg.formula.columns import ALIAS_OF_ONE, Rows, aliased
from jaxreg.formula.factors import Factor
from jaxreg.frames import stack_columns
from jaxreg.status import InputError

Terms = tuple[tuple[str, ...], ...]

# A design is refused if it is both this large and this many times the columns that it comes from.
_MAX_BYTES, _MAX_GROWTH = 4e9, 10


def build(
    factors: Mapping[str, Factor], terms: Terms, has_intercept: bool, rows: Rows, is_fitting: bool
) -> tuple[np.ndarray, Terms]:
    """The design, with NaN in the table's other rows, and the names of each term's columns.

    If it `is_fitting`, contrasts that have no effect on the design are an error.
    """
    values = {name: factor.values(rows) for name, factor in factors.items()}
    _refuse_huge(factors, terms, values, rows.table.size)
    uses = Counter(name for term in terms for name in term)

    def is_plain(term: tuple[str, ...]) -> bool:
        name = term[0]
        is_vector = factors[name].levels is None and _width(values[name]) is None
        return len(term) == 1 and uses[name] == 1 and is_vector

    # formulaic's time grows with the square of the number of terms, so it gets only what it must.
    hard = [term for term in terms if not is_plain(term)]
    names = dict.fromkeys(name for term in hard for name in term)
    inputs = {aliased(name): factors[name].for_formulaic(values[name]) for name in names}
    expanded: dict[tuple[str, ...], dict[str, np.ndarray]] = {}
    if hard:
        expanded, reduced = _expand(hard, inputs, has_intercept, len(rows.positions))
        if is_fitting:
            _refuse_unused_contrasts([factors[n] for n in names if aliased(n) not in reduced])
    parts = [expanded.get(term, {term[0]: values[term[0]]}) for term in terms]
    columns, n = [column for part in parts for column in part.values()], rows.table.size
    kept = None if len(rows.positions) == n else rows.positions
    return stack_columns(columns, n, kept), tuple(map(tuple, parts))


def _refuse_unused_contrasts(full_rank_factors: list[Factor]) -> None:
    for factor in full_rank_factors:
        if needs_reference_level(factor.expression.contrasts):
            raise InputError(
                f"The contrasts in {factor.name} would have no effect: without an intercept or a "
                "lower-order term, every level gets its own column. Add that term, or remove the "
                "contrasts.",
                column=factor.expression.column,
            )


def _width(values: Any) -> int | None:
    """Of a basis, such as a spline's."""
    if isinstance(values, dict):
        return len(values)
    return values.shape[1] if values.ndim > 1 else None


def _refuse_huge(factors: Mapping[str, Factor], terms: Terms, values: Any, n: int) -> None:
    widths = {name: len(f.levels or ()) or _width(values[name]) or 1 for name, f in factors.items()}
    sizes = [math.prod(widths[name] for name in term) for term in terms]
    if 8 * n * sum(sizes) > _MAX_BYTES and sum(sizes) > _MAX_GROWTH * len(factors):
        raise ValueError(
            f"The design would have {sum(sizes):,} columns ({8e-9 * n * sum(sizes):,.0f} GB), "
            f"{max(sizes):,} of them from {':'.join(terms[np.argmax(sizes)])}. "
            "Leave that term out, or merge its categories."
        )


def _expand(
    terms: list[tuple[str, ...]], inputs: dict[str, Any], has_intercept: bool, n: int
) -> tuple[dict[tuple[str, ...], dict[str, np.ndarray]], set[str]]:
    """Return each term's named columns, and the factors that some term codes with contrasts.

    The factors are only looked up, so formulaic evaluates nothing.
    """
    one = [types.Term([types.Factor("1", eval_method="literal")])] * has_intercept
    products = [
        types.Term(types.Factor(aliased(n), eval_method="lookup") for n in term) for term in terms
    ]
    formula = SimpleFormula(one + products, _ordering="none")
    try:
        matrix: Any = formula.get_model_matrix(
            pd.DataFrame(index=range(n)), context=inputs, na_action="ignore", output="pandas"
        )
    except (FormulaicError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot code the categories of the formula: {error}") from error
    parts = matrix.model_spec.structure[has_intercept:]
    scoped = [factor for part in parts for term in part.scoped_terms for factor in term.factors]
    columns = {
        term: {name.replace(ALIAS_OF_ONE, "1"): matrix[name].to_numpy() for name in part.columns}
        for term, part in zip(terms, parts, strict=True)
    }
    return columns, {factor.factor.expr for factor in scoped if factor.reduced}
