"""What the data leaves undetermined: which columns, and which combinations of the parameters."""

from jaxreg import design
from jaxreg.backend import xp
from jaxreg.basis import Columns
from jaxreg.compiling import jit
from jaxreg.linalg import divide, dot, dot_t, epsilon, norm
from jaxreg.penalties import Penalty
from jaxreg.rank import factorisation_noise, row_space
from jaxreg.tracing import Array, pytree


@pytree
class Ambiguity:
    """The row space of the dependent columns, each in units of its rounding noise.

    Attributes:
        scale: (p,) 1 / noise for the dependent columns, and 0 for the others.
        centre: (p,) Of X − shift.
        vectors: (p, k) Orthonormal or zero.
        nullity: The number of directions that are undetermined.
    """

    scale: Array
    centre: Array
    vectors: Array
    nullity: Array

    @property
    def dependent(self) -> Array:
        return self.scale > 0

    def is_identified(self, rows: Array) -> Array:
        """Whether rows (q, p + 1) · params is the same for every minimiser."""
        scaled = (rows[:, 1:] - rows[:, :1] * self.centre[None]) * self.scale[None]
        outside = scaled - dot_t(dot(scaled, self.vectors), self.vectors)
        # The fit's own rows obey the dependence only up to their noise.
        return norm(outside) <= 1e3 * xp.abs(rows[:, 0]) + epsilon(rows) ** 0.5 * norm(scaled)


def find_ambiguity(
    X: Array, shares: Array, shift: Array, columns: Columns, penalty: Penalty, is_penalised: Array
) -> Ambiguity:
    matrix = design.factor(X, shares, shift, columns.centre)
    return _find(matrix, columns, penalty, xp.asarray(is_penalised))


@jit()
def _find(matrix: Array, columns: Columns, penalty: Penalty, is_penalised: Array) -> Ambiguity:
    matrix, movable = penalty.constrain(matrix, columns.scale, is_penalised)
    noise = columns.noise + factorisation_noise(norm(matrix, axis=0), min(matrix.shape))
    scale = movable * xp.where(noise > 0, divide(1, noise), 1 / epsilon(noise))
    space = row_space(matrix, noise, scale)
    return Ambiguity(
        scale * space.dependent, columns.centre, space.vectors, movable.sum() - space.rank
    )
