"""Derivatives in each row's η that only the adjoint of a score needs. All come from autodiff."""

import jax

from jaxreg.backend import xp
from jaxreg.backend.row_kernels import RowFunction, apply_to_rows
from jaxreg.family import Family
from jaxreg.tracing import Array


def differentiate_scoring(family: Family, scoring: str, eta: Array, y: Array) -> Array:
    """Return the gradient in `eta` (n, targets) of each row's `LOSSES[scoring]`."""
    if scoring in ("squared_error", "brier"):
        return _apply_kernel(_differentiate_squared_error, family, eta, y)
    # The other smooth scorings are a multiple of the loss, plus a function of y.
    return (2 * family.likelihood_scale if scoring == "deviance" else 1) * family.score(eta, y)


def contract_third_derivative(family: Family, eta: Array, y: Array, matrices: Array) -> Array:
    """Return the gradient in `eta` (n, K) of ⟨each row's curvature, `matrices` (n, K, K)⟩."""
    if not family.is_joint:
        return family.differentiate(eta, y, (3,))[0] * matrices[:, 0]
    units = xp.eye(eta.shape[1], dtype=eta.dtype)
    return sum(
        _apply_kernel(_push_curvature, family, eta, y, units[index][None], matrices[:, index])
        for index in range(len(units))
    )


def _apply_kernel(function: RowFunction, family: Family, *arrays: Array) -> Array:
    if xp.has_jax_array(arrays):
        return function(family, *(xp.broadcast_to(a, arrays[0].shape) for a in arrays))[0]
    return apply_to_rows(function, (family,), arrays, (0,), -1 if family.is_joint else None)[0]


def _differentiate_squared_error(
    family: Family, eta: Array, y: Array, axis: int = -1
) -> tuple[Array]:
    """`axis` is the last one, both in a row kernel and for whole arrays."""
    return (jax.grad(lambda eta: family.squared_error(eta, y).sum())(eta),)


def _push_curvature(
    family: Family, eta: Array, y: Array, first: Array, second: Array, axis: int = -1
) -> tuple[Array]:
    """The second directional derivative of the score, along `first` and `second`."""

    def push_score(eta: Array) -> Array:
        return jax.jvp(lambda eta: family.score(eta, y, axis), (eta,), (first,))[1]

    return (jax.jvp(push_score, (eta,), (second,))[1],)
