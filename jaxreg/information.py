"""The information matrix at a fit, and the inverse root of its penalised form."""

from collections.abc import Callable

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_vectorized,
)
from jaxreg.basis import Basis
from jaxreg.compiling import jit
from jaxreg.design import projected_gram, weighted_gram
from jaxreg.joint import JointRows, of_target, pin_classes
from jaxreg.lapack import cholesky
from jaxreg.linalg import contract, dot, invert_upper, t_dot
from jaxreg.objective import Rows
from jaxreg.problem import Problem, column_summary, counted_response, mean_lam, shares_of
from jaxreg.reduction import Reduced
from jaxreg.tracing import (
    Array,
    branch,
    is_traced,
    pytree,
    with_derivative,
    zero_with_unknown_derivative,
)
from jaxreg.unformed import Unformed
from jaxreg.views import turn


@pytree
class Whitening:
    """For each of m values of λ, R with Rᵀ (information + penalty) R = I on the active columns.

    The last three fields are None if λ is known to be 0. With K classes, each size below is K times
    as large: θ runs class by class, and `params` term by term.

    Attributes:
        root: (m, k + 1, k + 1) R, in the coordinates θ.
        factor: (m, p + 1, k + 1) The same in those of `params`.
        middle: (m, k + 1, k + 1) Rᵀ information R.
        edf: (m,) Its trace.
        shrinkage: (m,) The trace of Rᵀ penalty R: what `edf` lacks, without a subtraction.
    """

    root: Array
    factor: Array
    middle: Array | None
    edf: Array | None
    shrinkage: Array | None


def whiten(
    reduced: Reduced,
    problem: Problem,
    lams: Array,
    project: Callable[[Array], Array],
    eta: Array | None,
    curvatures: Array | None,
    *,
    has_sums: bool,
    needs_rows: bool,
    max_condition: float,
) -> tuple[Whitening, Array | None]:
    """Also returns the design Z, if it was needed.

    Args:
        project: From a transform to the design in its coordinates.
        eta, curvatures: (n, targets) Without the offset; times the shares of the weight. None for
            least squares.
        has_sums: The Gram matrix and design in `reduced` may be used.
    """
    basis, is_measured = reduced.basis, has_sums and curvatures is None
    classes, shares, gauge = problem.classes, shares_of(problem.weights), None
    weights = shares if curvatures is None else curvatures[:, 0]

    def design() -> Array:
        return reduced.rows.Z if has_sums and reduced.rows else project(basis.transform)

    needs_rows = needs_rows | (isinstance(problem.X, Unformed) and not is_measured)
    Z = design() if needs_rows or classes > 1 or (has_sums and not is_measured) else None
    if is_measured:
        gram = reduced.gram
    elif classes > 1:
        y, offset = counted_response(problem)
        coupled, eta = of_target(Rows(Z, y, shares, offset, None, problem.family)), eta + offset
        gram, gauge = _coupled_information(coupled, eta)
    elif Z is None:
        gram = projected_gram(problem.X, shares, reduced.shift, basis.transform, weights)
    else:
        gram = weighted_gram(Z, weights)

    def grams_in(roots: Array) -> Array:
        if classes > 1:
            return _coupled_information_in(coupled, eta, roots[0])[None]
        rows = jax.tree.map(xp.asarray, design() if Z is None else Z)
        return xp.stack([weighted_gram(turn(rows, R), weights) for R in roots])

    return factor_information(reduced, problem, lams, gram, gauge, grams_in, max_condition), Z


def factor_information(
    reduced: Reduced,
    problem: Problem,
    lams: Array,
    gram: Array,
    gauge: Array | None,
    grams_in: Callable[[Array], Array],
    max_condition: float,
) -> Whitening:
    """From the information `gram`, which `grams_in` measures again in other coordinates."""
    basis = reduced.basis
    penalty = _penalty(reduced, problem, lams) if is_traced(lams) or np.any(lams) else None
    first, is_accurate = _factor(basis, gram, penalty, gauge, None, max_condition)

    def again() -> Whitening:
        # Rounding in a Gram matrix costs twice the digits that rounding in the design does.
        return _factor(basis, grams_in(first.root), penalty, gauge, first.root, max_condition)[0]

    return branch(is_accurate, lambda: first, again)


@jit()
def _coupled_information(rows: Rows, eta: Array) -> tuple[Array, Array]:
    information = rows.hessian(eta)
    return information, rows.gauge(xp.stop_gradient(information.diagonal()))


_coupled_information_in: Callable[..., Array] = jit()(JointRows.hessian_in)


def _penalty(reduced: Reduced, problem: Problem, lams: Array) -> tuple[Array, Array]:
    """The multiple (m,) and the matrix of the penalty, on the scale of the information."""
    family, basis = problem.family, reduced.basis
    multiples = 2 * family.likelihood_scale * mean_lam(family, lams[0], problem.weights.sum())
    movers = (problem.X, problem.penalty, problem.weights if problem.penalty.standardize else None)
    if not is_traced(movers):
        return multiples, basis.penalty
    scale = column_summary(problem, reduced.shift)[3] if problem.penalty.standardize else 1.0
    formula = problem.penalty.matrix(basis.transform[1:], scale)
    matrix = with_derivative(xp.diag(basis.penalty), formula)
    # These inputs turn a basis that does not span all the coefficients, and it is held fixed here.
    turns = (basis.active[1:].sum() < len(reduced.shift)) & (lams > 0).any()
    return multiples, matrix + zero_with_unknown_derivative(movers, turns)


@jit(5)
def _factor(
    basis: Basis,
    gram: Array,
    penalty: tuple[Array, Array] | None,
    gauge: Array | None,
    before: Array | None,
    max_condition: float,
) -> tuple[Whitening, Array]:
    """From the information in θ, or in the coordinates `before`; and whether that was accurate."""
    multiples, matrix = penalty or (xp.zeros(1, gram.dtype), basis.penalty)
    matrix = xp.diag(matrix) if matrix.ndim == 1 else matrix
    classes = gram.shape[-1] // len(matrix)
    active = xp.tile(basis.active, classes)

    def one_lam(multiple: Array, gram: Array, before: Array | None) -> tuple[Whitening, Array]:
        added = multiple * matrix
        if gauge is not None:
            added = xp.kron(xp.eye(classes, dtype=gram.dtype), added) + gauge
        added = added if before is None else t_dot(before, dot(added, before))
        total = gram + added + xp.diag(~active).astype(gram.dtype)
        step = invert_upper(cholesky(total).T) * active[None]
        root = step if before is None else dot(before, step)
        condition = (total.diagonal() * (step**2).sum(1)).max()
        by_class = root.reshape(classes, len(matrix), -1)
        by_class = by_class if gauge is None else pin_classes(by_class, multiple > 0)
        factor = contract(basis.transform, by_class, 1, 1).reshape(-1, len(root))
        if penalty is None:
            return Whitening(root, factor, None, None, None), condition
        middle, shrinkage = t_dot(step, dot(gram, step)), (step * dot(added, step)).sum()
        return Whitening(root, factor, middle, middle.trace(), shrinkage), condition

    if before is None:
        found, condition = map_vectorized(lambda multiple: one_lam(multiple, gram, None), multiples)
    else:
        found, condition = map_vectorized(one_lam, multiples, gram, before)
    return found, ~(condition > max_condition).any()
