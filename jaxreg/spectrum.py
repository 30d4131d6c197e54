"""The directions in which the penalty acts alone, each at its own rate."""

import numpy as np

from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.lapack import cholesky, right_singular
from jaxreg.linalg import dot, epsilon, invert_upper, pivoted_factor
from jaxreg.reduction import Reduced
from jaxreg.tracing import Array, branch, pytree
from jaxreg.views import turn


@pytree
class Spectrum:
    """(gram + λ diag(penalty))⁻¹ = V diag(1 / (1 + (λ − anchor) · rates)) Vᵀ for every λ ≥ anchor.

    Unlike a `Pencil`, it holds each rate to nearly full precision, however far apart they are.

    Attributes:
        vectors: V, (k, k); None for the identity.
        rates: (k,) Zero in the directions that are free or unused.
    """

    vectors: Array | None
    rates: Array
    anchor: Array

    def rotate(self, rows: Array) -> Array:
        return rows if self.vectors is None else turn(rows, self.vectors)

    def shrinkage(self, lams: Array) -> tuple[Array, Array]:
        """The share (L, k) of each direction that is kept, and, without a subtraction, lost."""
        pull = (lams - self.anchor)[:, None] * self.rates[None]
        pull = xp.minimum(pull, float(np.finfo(pull.dtype).max) / 8)
        return 1 / (1 + pull), pull / (1 + pull)


def spectrum_of(reduced: Reduced, anchor: Array) -> Spectrum:
    """`anchor` is on the solvers' scale, and at least the λ that the problem was reduced for."""
    return decompose(
        None if reduced.is_orthonormal else reduced.gram, reduced.basis.penalty, anchor
    )


def decompose(gram: Array | None, penalty: Array, anchor: Array) -> Spectrum:
    """A `gram` of None is the identity."""
    if gram is None:
        return Spectrum(None, penalty, 0 * anchor)
    quick, is_sharp = _decompose(gram, penalty, anchor, False)
    return branch(is_sharp, lambda: quick, lambda: _decompose(gram, penalty, anchor, True)[0])


@jit(3)
def _decompose(
    gram: Array, penalty: Array, anchor: Array, is_graded: bool
) -> tuple[Spectrum, Array]:
    """Also returns whether the rates are close enough for a plain SVD to resolve them."""
    inverse = invert_upper(cholesky(gram + xp.diag(anchor * penalty)).T)
    matrix = xp.sqrt(penalty)[:, None] * inverse
    if is_graded:
        # The matrix is well conditioned but for the sizes of its rows. Pivoted QR and then the QR
        # iteration find such a matrix's singular values to high relative accuracy.
        upper, order = pivoted_factor(matrix[xp.argsort(-xp.abs(matrix).max(axis=1))])
        right, values = right_singular(upper, is_graded=True)
        right = right[xp.argsort(order)]
    else:
        right, values = right_singular(matrix)
    is_penalised = xp.arange(len(values)) < (penalty > 0).sum()
    is_blurred = is_penalised & (values < epsilon(values) ** 0.35 * values[0])
    rates = xp.where(is_penalised, values**2, 0)
    return Spectrum(dot(inverse, right), rates, anchor), ~is_blurred.any()
