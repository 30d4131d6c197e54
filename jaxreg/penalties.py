"""Quadratic penalties, and coordinates in which they are diagonal."""

from jaxreg.backend import xp
from jaxreg.linalg import divide, dot, dot_t, epsilon, invert_upper, norm, pivoted_factor, t_dot
from jaxreg.tracing import Array, pytree, static


@pytree
class Diagonal:
    """Coordinates u, with coef = transform u, in which the penalty is ‖root · u‖².

    `transform` is None where it is the identity.
    """

    transform: Array | None
    root: Array

    def from_columns(self, rows: Array) -> Array:
        """Rows (..., p) of the design, in these coordinates."""
        return rows if self.transform is None else dot(rows, self.transform)

    def to_coef(self, columns: Array) -> Array:
        return columns if self.transform is None else dot(self.transform, columns)

    def carry(self, sizes: Array) -> Array:
        """The size in each coordinate of independent errors whose size per column is `sizes`."""
        return sizes if self.transform is None else norm(sizes[:, None] * self.transform, axis=0)

    def pseudo_solve(self, rhs: Array) -> Array:
        """Apply a generalised inverse of the penalty's matrix to `rhs` (..., p)."""
        solved = divide(self.from_columns(rhs), self.root**2)
        return solved if self.transform is None else dot_t(solved, self.transform)


@pytree
class Penalty:
    """Σ factorⱼ cⱼ², or ‖tikhonov c‖², where c is `coef`, times each column's scale if asked."""

    factor: Array | None = None
    tikhonov: Array | None = None
    standardize: bool = static(default=False)

    @property
    def is_plain(self) -> bool:
        """Whether the penalty is ‖coef‖²."""
        return self.factor is None and self.tikhonov is None and not self.standardize

    def value(self, coef: Array, scale: Array = 1.0) -> Array:
        """The penalty of each vector along the last axis of `coef`."""
        coef = coef * scale
        if self.tikhonov is not None:
            coef = dot_t(coef, self.tikhonov)
        return (coef**2 if self.factor is None else self.factor * coef**2).sum(-1)

    def matrix(self, transform: Array, scale: Array) -> Array:
        """(k, k) The penalty as a quadratic form in θ, for coef = `transform` θ."""
        columns = xp.reshape(scale, (-1, 1)) * transform
        if self.tikhonov is not None:
            columns = dot(self.tikhonov, columns)
        return t_dot(columns if self.factor is None else self.factor[:, None] * columns, columns)

    def on_scale(self, scale: Array) -> Penalty:
        """The same penalty, with each column's `scale` fixed whatever the rows."""
        if not self.standardize:
            return self
        if self.tikhonov is not None:
            return Penalty(None, self.tikhonov * scale[None])
        return Penalty(scale**2 if self.factor is None else self.factor * scale**2)

    def constrain(self, matrix: Array, scale: Array, is_active: Array) -> tuple[Array, Array]:
        """Cut the null space of `matrix` down to the part that an active penalty leaves free.

        Returns the new matrix, and the columns that may still change.
        """
        if self.tikhonov is None:
            movable = ~is_active | ((scale if self.factor is None else scale * self.factor) == 0)
            return matrix, movable
        operator = self.tikhonov * scale[None]
        balance = xp.stop_gradient(divide(norm(matrix.ravel()), norm(operator.ravel())))
        rows = is_active * xp.where(balance > 0, balance, 1) * operator
        return xp.concatenate([matrix, rows]), xp.ones(len(scale), bool)

    def diagonalise(self, scale: Array, spread: Array) -> Diagonal:
        """Diagonal coordinates that mix columns only after evening out their `spread`."""
        if self.tikhonov is None:
            return Diagonal(None, scale if self.factor is None else scale * xp.sqrt(self.factor))
        return _diagonalise_operator(self.tikhonov * scale, spread)


def _diagonalise_operator(operator: Array, spread: Array) -> Diagonal:
    """With L/spread = Q diag(root) U by pivoted QR, U unit triangular, u = U (spread · coef)."""
    p, eps = len(spread), epsilon(operator)
    # Beyond this range the rounding in one column of L would outrank another column altogether.
    positive = xp.where(spread > 0, spread, xp.where(spread.max() > 0, spread.max(), 1))
    middle = xp.sqrt(positive.min()) * xp.sqrt(positive.max())
    spread = xp.clip(positive, middle * eps**0.25, middle / eps**0.25)

    scaled = operator / spread
    upper, order = pivoted_factor(scaled)
    upper = xp.pad(upper, ((0, p - len(upper)), (0, 0)))
    pivots = upper.diagonal()
    penalised = xp.abs(pivots) > 8 * p**0.5 * eps * norm(scaled, axis=0)[order]
    unit = xp.where(
        penalised[:, None], divide(upper, pivots[:, None]), xp.eye(p, dtype=upper.dtype)
    )
    transform = invert_upper(unit)[xp.argsort(order)] / spread[:, None]
    return Diagonal(transform, xp.where(penalised, xp.abs(pivots), 0))
