"""Products with a small design of few columns, such as a `vmap` over many data sets has.

XLA's batched matrix products are slow at these sizes. With the columns stored as rows, plain
multiplications and sums run along the long axis, two to four times as fast.
"""

from jaxreg.backend.modes import is_tracing
from jaxreg.blocks import block_rows
from jaxreg.tracing import Array
from jaxreg.unformed import Unformed


def is_narrow(X: Array) -> bool:
    if not is_tracing() or isinstance(X, Unformed):
        return False
    return 0 < X.shape[1] <= min(12, len(X)) and block_rows(*X.shape) == len(X)


def combine(columns: Array, weights: Array) -> Array:
    """columnsᵀ weights, for `columns` (k, n) and `weights` (k,)."""
    return sum(column * weight for column, weight in zip(columns, weights, strict=True))


def gram(columns: Array, weights: Array) -> Array:
    """columns diag(weights) columnsᵀ."""
    return ((weights[None] * columns)[:, None] * columns[None]).sum(-1)
