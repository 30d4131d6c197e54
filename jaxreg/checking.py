"""Check a function's autodiff derivatives against finite differences and supplied formulas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg.precision import as_numbers, follows_input
from jaxreg.tracing import Array, is_staging, is_traced

MAX_PARAMETERS = 2000  # the check compares whole Hessians
_HALVINGS = {2: 16, 4: 28, 8: 48}  # of the step, by the size of a float


@dataclass(frozen=True)
class Comparison:
    """One derivative from autodiff beside a reference, at the entry that agrees least.

    Attributes:
        entry: The parameter, or for a Hessian the two, such as "at['w'][2]".
        tolerance: The difference allowed at this entry.
    """

    name: str
    entry: str
    autodiff: float
    reference: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return abs(self.autodiff - self.reference) <= self.tolerance < np.inf

    def __str__(self) -> str:
        return (
            f"{'ok  ' if self.ok else 'FAIL'} {self.name}: worst at {self.entry}, autodiff "
            f"{self.autodiff:.9g} against {self.reference:.9g} (difference "
            f"{abs(self.autodiff - self.reference):.1e}, allowed {self.tolerance:.1e})"
        )


@dataclass(frozen=True, repr=False)
class DerivativeReport:
    """The outcome of `check_derivatives`. It is true if `ok`, and prints one line a comparison."""

    comparisons: tuple[Comparison, ...]
    dtype: np.dtype

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = f"The derivatives {'agree' if self.ok else 'DISAGREE'} ({self.dtype})."
        return "\n  ".join([verdict, *map(str, self.comparisons)])


@follows_input
def check_derivatives(
    f: Callable[..., Any],
    at: Any,
    *args: Any,
    grad: Callable[..., Any] | None = None,
    hessian: Callable[..., Any] | None = None,
) -> DerivativeReport:
    """Check the gradient and Hessian of the scalar `f(at, *args)` with respect to `at`.

    Autodiff is compared with extrapolated central differences, which catches a wrong
    `custom_jvp`, and with the formulas if given. Each entry's tolerance comes from the precision
    and from the rounding errors measured there, so the units of `f` and `at` do not matter.

    Args:
        at: An array, or any pytree of arrays, with at most 2,000 numbers.
        grad: `grad(at, *args)` returns the gradient, shaped like `at` or flat.
        hessian: `hessian(at, *args)` returns a square matrix over the flattened `at`, or a
            pytree as `jax.hessian` does.

    Examples:
        >>> X, y = np.array([[1.0, 2.0], [3.0, -1.0]]), np.array([1.0, 0.0])
        >>> f, formula = jaxreg.losses.logistic_loss, jaxreg.analytic.logistic_loss_gradient
        >>> jaxreg.check_derivatives(f, np.array([0.3, -0.2]), X, y, grad=formula).ok
        True
    """
    if is_traced(at, args) or is_staging():
        raise ValueError(
            "check_derivatives needs concrete values; call it outside jit, vmap and grad."
        )
    at = jax.tree.map(lambda leaf: jnp.asarray(as_numbers("at", leaf)), at)
    point, unflatten = ravel_pytree(at)
    if not 0 < point.size <= MAX_PARAMETERS:
        raise ValueError(
            f"at holds {point.size} numbers; check from 1 to {MAX_PARAMETERS} at a time."
        )

    def flat(point: Array) -> Array:
        return f(unflatten(point), *args)

    value = jnp.asarray(flat(point))
    if value.shape != () or not jnp.isfinite(value):
        raise ValueError(f"f must return one finite number at `at`, not {value}.")
    dtype = min(value.dtype, point.dtype, key=lambda dtype: dtype.itemsize)
    eps = float(jnp.finfo(dtype).eps)

    def value_and_gradient(point: Array) -> Array:
        value, gradient = jax.value_and_grad(flat)(point)
        return jnp.append(gradient, value)

    # Row j holds the derivatives in parameter j: of the gradient, and last of the value.
    exact = np.column_stack([jax.jacrev(jax.grad(flat))(point).T, jax.grad(flat)(point)]).astype(
        np.float64
    )
    estimate, error = _finite_differences(
        value_and_gradient, np.asarray(point), eps, _HALVINGS[dtype.itemsize]
    )
    entries = [
        f"at{jax.tree_util.keystr(path)}{list(index) if index else ''}"
        for path, leaf in jax.tree.leaves_with_path(at)
        for index in np.ndindex(leaf.shape)
    ]
    curvature = np.sqrt(np.abs(np.nan_to_num(np.diagonal(exact))))
    # The size of the terms that were summed, which an entry that cancels to zero does not show.
    terms = np.abs(exact) + np.outer(
        curvature, np.append(curvature, curvature @ np.abs(np.asarray(point)) + np.sqrt(abs(value)))
    )
    rounding = 200 * eps * terms + float(jnp.finfo(dtype).tiny)
    tolerance = 10 * error + rounding + eps**0.6 * np.abs(exact)

    comparisons = []
    for name, formula, part in (
        ("gradient", grad, np.s_[:, -1]),
        ("Hessian", hessian, np.s_[:, :-1]),
    ):
        comparisons.append(
            _compare(
                f"{name} by finite differences",
                exact[part],
                estimate[part],
                tolerance[part],
                entries,
            )
        )
        if formula is not None:
            supplied = _flatten(name, formula(at, *args), at, exact[part].shape)
            allowed = rounding + eps**0.6 * np.abs(exact) + np.minimum(error, eps**0.6 * terms)
            comparisons.append(
                _compare(f"supplied {name}", exact[part], supplied, allowed[part], entries)
            )
    return DerivativeReport(tuple(comparisons), np.dtype(dtype))


def _finite_differences(
    function: Callable[[Array], Array], point: np.ndarray, eps: float, halvings: int
) -> tuple[np.ndarray, np.ndarray]:
    """The Jacobian, transposed, and its error.

    No one step suits every scale. So steps are halved over many decades, Richardson's rule
    removes their leading errors, and each entry takes the step where successive estimates agree.
    """
    evaluate = _batched(function, point)
    estimates, errors = [], []
    for j in range(len(point)):
        steps = 2.0 ** (np.ceil(np.log2(max(abs(point[j]), 1))) + 4 - np.arange(halvings))
        points = np.tile(point, (2, halvings, 1))
        points[..., j] += np.stack([steps, -steps]).astype(point.dtype)
        above, below = evaluate(points.reshape(2 * halvings, -1)).reshape(2, halvings, -1)
        with np.errstate(all="ignore"):  # long steps may leave the function's domain
            widths = (points[0, :, j] - points[1, :, j]).astype(np.float64)[:, None]
            estimate = (above - below) / widths
            noise = eps * (np.abs(above) + np.abs(below)) / widths
            for order in (4, 16):
                estimate, noise = (order * estimate[1:] - estimate[:-1]) / (order - 1), noise[1:]
            change = np.abs(np.diff(estimate, axis=0))
            error = np.nan_to_num(
                np.maximum(change[1:], change[:-1]) + noise[1:-1], nan=np.inf, posinf=np.inf
            )
            estimate = estimate[1:-1]
            # Long steps can agree by accident, as on the flat tails of a saturating loss. An
            # estimate is only as good as its agreement with those at all shorter steps.
            for i in range(len(error) - 1):
                gap = np.abs(estimate[i] - estimate[i + 1 :]) - 4 * error[i + 1 :]
                is_resolved = error[i + 1 :] < np.abs(estimate[i + 1 :]) / 100
                error[i] = np.fmax(error[i], np.where(is_resolved, gap, 0).max(axis=0))
        best = error.argmin(axis=0)[None]
        estimates.append(np.take_along_axis(estimate, best, 0)[0])
        errors.append(np.take_along_axis(error, best, 0)[0])
    return np.array(estimates), np.array(errors)


def _batched(
    function: Callable[[Array], Array], point: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """`function` on many points: compiled, unless it branches on values as plain `grad` allows."""
    try:
        jax.eval_shape(function, point)
    except jax.errors.JAXTypeError, jax.errors.JAXIndexError:
        return lambda points: np.array([function(jnp.asarray(one)) for one in points], np.float64)
    compiled = jax.jit(lambda points: jax.lax.map(function, points))
    return lambda points: np.asarray(compiled(points), np.float64)


def _flatten(name: str, supplied: Any, at: Any, shape: tuple[int, ...]) -> np.ndarray:
    leaves = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(supplied)]
    sizes = [leaf.size for leaf in jax.tree.leaves(at)]
    if sum(leaf.size for leaf in leaves) != np.prod(shape):
        raise ValueError(
            f"The supplied {name} has shapes {[leaf.shape for leaf in leaves]}; "
            f"it must hold {shape} numbers."
        )
    if len(shape) == 2 and [leaf.size for leaf in leaves] == [a * b for a in sizes for b in sizes]:
        blocks = iter(leaves)
        return np.block([[next(blocks).reshape(a, b) for b in sizes] for a in sizes])
    return np.concatenate([leaf.ravel() for leaf in leaves]).reshape(shape)


def _compare(
    name: str, exact: np.ndarray, reference: np.ndarray, tolerance: np.ndarray, entries: list[str]
) -> Comparison:
    with np.errstate(all="ignore"):
        excess = np.where(np.isfinite(tolerance), np.abs(exact - reference) / tolerance, np.nan)
    worst = np.unravel_index(excess.argmax(), excess.shape)  # NaN counts as the largest
    entry = " × ".join(entries[i] for i in worst)
    return Comparison(
        name, entry, float(exact[worst]), float(reference[worst]), float(tolerance[worst])
    )
