"""Firth's penalty: minus the logarithm of Jeffreys' prior."""

from jaxreg.backend import xp
from jaxreg.design import weighted_gram
from jaxreg.lapack import cholesky, invert_upper
from jaxreg.tracing import Array, pytree
from jaxreg.views import row_squares, turn


@pytree
class Jeffreys:
    """`active` marks the columns of the design that are in use; the others are zero."""

    active: Array
    total_weight: Array

    def _factor(self, Z: Array, curvatures: Array) -> Array:
        return cholesky(weighted_gram(Z, curvatures) + xp.diag(~self.active).astype(Z.dtype))

    def _from_factor(self, factor: Array) -> Array:
        return -xp.log(factor.diagonal()).sum() / self.total_weight

    def penalty(self, Z: Array, curvatures: Array) -> Array:
        """−½ log det(Zᵀ diag(curvatures) Z), on the scale of the mean loss."""
        return self._from_factor(self._factor(Z, curvatures))

    def differentiate(self, Z: Array, curvatures: Array) -> tuple[Array, Array]:
        """`penalty`, and its gradient (n,) in `curvatures`: −½ zᵀ information⁻¹ z for a row z."""
        factor = self._factor(Z, curvatures)
        quadratic_forms = row_squares(turn(Z, invert_upper(factor.T)))
        return self._from_factor(factor), -quadratic_forms / (2 * self.total_weight)
