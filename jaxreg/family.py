"""A family is a loss for each row. Everything else about it is derived here."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.modes import working_dtype
from jaxreg.backend.row_kernels import apply_to_rows
from jaxreg.linalg import dot, epsilon
from jaxreg.minima import Expansion, descend, expand, polish
from jaxreg.probing import Null, probe_null
from jaxreg.tracing import Array

_MIN_FLOAT32_SIZE = 4096  # with fewer rows, the further operations cost more than they save


@dataclass(frozen=True)
class Family:
    """A model for `glm`, `glm_path` and `glm_cv`, from its loss. `docs/families.md` has more.

    Attributes:
        loss: The loss of one row, from the two numbers η and y, written with `jax.numpy`. It must
            be convex and twice differentiable in η.
        mean: The mean of y at η, for `predict`. It is not needed if the loss is least at η = y.
        name: For summaries; by default that of `loss`.
        is_likelihood: The loss is a negative log likelihood, at its exact scale. Standard errors
            are then classical by default; otherwise they are sandwich errors.

    Examples:
        >>> import jax.numpy as jnp
        >>> robust = jaxreg.Family(lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2))
        >>> print(jaxreg.glm([0, 1, 2, 3, 4, 5], [0, 1, 2, 99, 4, 5], robust).coef.round(2))
        [1.04]
    """

    loss: Callable[[Array, Array], Array]
    mean: Callable[[Array], Array] | None = None
    name: str = ""
    is_likelihood: bool = field(default=False, kw_only=True)
    # A hash of what `loss` computes, so that a change in a global that it reads recompiles.
    _trace: int = field(default=0, repr=False, kw_only=True)

    # The rest is not public. The solvers, selection and inference know a family only by these
    # traits and methods, which the built-in families override where they know more.

    # The loss is (η − y)², and the stated objective is its sum over the rows, not its mean.
    is_quadratic: ClassVar[bool] = False
    # A row has one η per class, on the last axis, and a shift of them all changes nothing.
    is_joint: ClassVar[bool] = False
    # y holds labels.
    has_classes: ClassVar[bool] = False
    # y holds counts, which can vary more than the model allows.
    has_counts: ClassVar[bool] = False
    # The variance of y has a factor that is estimated, so tests use t and F.
    has_dispersion: ClassVar[bool] = False
    # The loss is positive, and it and its score keep their relative accuracy as they tend to 0.
    has_exact_tails: ClassVar[bool] = False
    # The loss is known to be a convex negative log likelihood, with the canonical link.
    is_vetted: ClassVar[bool] = False
    # Its curvature changes by at most e^(growth · the largest change in η).
    growth: ClassVar[float | None] = None
    max_curvature: ClassVar[float | None] = None
    # The factor that makes the loss a negative log likelihood, at unit dispersion.
    likelihood_scale: ClassVar[float] = 1.0
    scorings: ClassVar[tuple[str, ...]] = ("loss", "deviance", "squared_error")
    ratio: ClassVar[str | None] = None  # what exp(coef) is called
    domain: ClassVar[str] = ""  # why `admits` refuses a y

    @property
    def title(self) -> str:
        name = self.name or getattr(self.loss, "__name__", "<lambda>")
        return "Regression with " + ("a custom loss" if name == "<lambda>" else f"the loss {name}")

    def trace_loss(self, eta: Array, y: Array, axis: int) -> Array:
        """`value` of JAX arrays. Autodiff derives every derivative from this."""
        return jnp.vectorize(self.loss)(eta, y).astype(eta.dtype)

    def differentiate(
        self,
        eta: Array,
        y: Array,
        orders: tuple[int, ...] = (0, 1, 2),
        axis: int = -1,
        has_float32_value: bool = False,
    ) -> Sequence[Array]:
        """The derivatives in η of each row's loss, of these `orders`; order 0 is the loss.

        Args:
            axis: Where a joint family's classes lie. The loss has length 1 there.
            has_float32_value: The loss, but not its derivatives, may be computed in float32, which
                saves the slowest step, a float64 logarithm.
        """
        if xp.has_jax_array((eta, y)):
            return _differentiate(self, orders, has_float32_value, eta, y, axis)
        traced_orders = (0, 1, 2, 3) if 3 in orders else (0, 1, 2)
        options = self, traced_orders, has_float32_value and eta.size > _MIN_FLOAT32_SIZE
        return apply_to_rows(
            _differentiate, options, (eta, y), orders, axis if self.is_joint else None
        )

    def value(self, eta: Array, y: Array, axis: int = -1) -> Array:
        """Each row's loss. A joint family's classes lie along `axis`, which is left at length 1."""
        return self.differentiate(eta, y, (0,), axis)[0]

    def score(self, eta: Array, y: Array, axis: int = -1) -> Array:
        """∂loss/∂η of each row."""
        return self.differentiate(eta, y, (1,), axis)[0]

    def curvature(self, eta: Array, y: Array, axis: int = -1) -> Array:
        """∂²loss/∂η² of each row.

        That of a joint family is a matrix, and this returns the probabilities that bound it: it is
        at least the least of them, and shrinks by no larger factor than any of them does.
        """
        return self.differentiate(eta, y, (2,), axis)[0]

    def linearize_score(self, eta: Array, y: Array, axis: int) -> Callable[[Array], Array]:
        """The product of each row's curvature, a number or a matrix, with a change in its η."""
        if not self.is_joint:
            return partial(operator.mul, self.curvature(eta, y))
        if xp.has_jax_array((eta, y)):
            return jax.linearize(lambda eta: self.score(eta, y, axis), eta)[1]
        return lambda change: apply_to_rows(_push_score, (self,), (eta, y, change), (0,), axis)[0]

    def admits(self, y: Array) -> Array:
        return y == y

    def level(self, shares: Array, y: Array, offset: Array | None) -> Array:
        """The best intercept (targets,) without columns, for y and the offset (n, targets)."""
        data = shares, y[:, 0], xp.zeros_like(shares) if offset is None else offset[:, 0]

        def mean_loss(shares: Array, y: Array, offset: Array) -> Expansion:
            return lambda level: [dot(shares, row) for row in self.differentiate(level + offset, y)]

        shares, y, offset = xp.stop_gradient(data)
        found = descend(mean_loss(shares, y, offset), dot(shares, y - offset))
        return polish(mean_loss(*data), found)[None]

    def null(self, shares: Array, y: Array, offset: Array) -> Null:
        level = self.level(shares, y, offset)[0]
        return probe_null(self.differentiate, shares, y[:, 0], offset[:, 0], level)

    def _minimize_rows(self, y: Array) -> tuple[Array, Array]:
        """Return the η that minimizes each row's loss, and whether the loss is unbounded below."""
        y = xp.stop_gradient(y)
        loss, eps = partial(self.differentiate, y=y), epsilon(y)
        end = expand(loss, descend(loss, y))
        # An unbounded loss still falls where the search ends: far out, or at a pole at η = 0.
        decrease = xp.fmin(end.slope**2 / xp.abs(end.bend), xp.abs(end.slope * end.at))
        size = xp.abs(end.value) + xp.nan_to_num(xp.abs(self.value(xp.ones_like(y), y)), posinf=0)
        is_extreme = (xp.abs(end.at) > 16) | (xp.abs(end.at) < eps)
        return end.at, is_extreme & (decrease > eps**0.5 * size)

    def has_deviance(self, y: Array) -> Array:
        """Whether each row's loss is bounded below, so that a saturated model exists."""
        return xp.ones(y.shape, bool) if self.is_vetted else ~self._minimize_rows(y)[1]

    def least_loss(self, y: Array) -> Array:
        """The least loss of each row; 0 if it has none, so that differences of deviances hold."""
        eta, is_unbounded = self._minimize_rows(y)
        eta = polish(partial(self.differentiate, y=y), xp.where(is_unbounded, 1, eta))
        return xp.where(is_unbounded, 0, self.value(eta, y))

    def deviance(self, eta: Array, y: Array) -> Array:
        """Each row's deviance, at weight 1."""
        return 2 * self.likelihood_scale * (self.value(eta, y) - self.least_loss(y))

    def constant(self, y: Array, weights: Array) -> Array:
        """What a row's log likelihood has beside −weight · loss."""
        return xp.zeros_like(y)

    def log_loss(self, eta: Array, y: Array) -> Array:
        """The score of a held-out row."""
        return self.value(eta, y)

    @property
    def has_mean(self) -> bool:
        return self.mean is not None or _is_least_at_y(self)

    def response(self, eta: Array, axis: int = -1) -> Array:
        """The mean of y."""
        if not self.has_mean:
            raise ValueError(
                "The family's loss does not tell the mean of y. Pass it, as in "
                "Family(loss, mean=jnp.exp), or use linear_predictor."
            )
        return eta if self.mean is None else self.expand_mean(eta)[0]

    def expand_mean(self, eta: Array) -> Sequence[Array]:
        """The mean of y, and its derivative in η."""
        if self.mean is None:
            return eta, xp.ones_like(eta)
        if xp.has_jax_array((eta,)):
            return _expand_mean(self, eta)
        return apply_to_rows(_expand_mean, (self,), (eta,), (0, 1))

    def squared_error(self, eta: Array, y: Array) -> Array:
        return (self.response(eta) - y) ** 2

    def error_rate(self, eta: Array, y: Array) -> Array:
        """Of a family that `has_classes`."""
        return xp.where(eta > 0, 1 - y, y)


def _differentiate(
    family: Family,
    orders: tuple[int, ...],
    has_float32_value: bool,
    eta: Array,
    y: Array,
    axis: int = -1,
) -> tuple[Array, ...]:
    """`Family.differentiate` by autodiff. The rows are independent, so one `jvp` serves all."""
    eta = jnp.asarray(eta)

    def derivative(order: int, eta: Array) -> Array:
        if order == 0:
            dtype = np.float32 if has_float32_value else eta.dtype
            return family.trace_loss(eta.astype(dtype), jnp.asarray(y, dtype), axis).astype(
                eta.dtype
            )
        if order == 1:
            return jax.grad(lambda eta: family.trace_loss(eta, y, axis).sum())(eta)
        if family.is_joint:
            return derivative(1, eta) + y
        return jax.jvp(partial(derivative, order - 1), (eta,), (jnp.ones_like(eta),))[1]

    if 1 in orders and 2 in orders and not family.is_joint:  # the jvp's primal is the score
        pair = jax.jvp(partial(derivative, 1), (eta,), (jnp.ones_like(eta),))
        return tuple(pair[k - 1] if k in (1, 2) else derivative(k, eta) for k in orders)
    return tuple(derivative(order, eta) for order in orders)


def _push_score(family: Family, eta: Array, y: Array, change: Array, axis: int) -> tuple[Array]:
    return (jax.jvp(lambda eta: family.score(eta, y, axis), (eta,), (change,))[1],)


def _expand_mean(family: Family, eta: Array) -> tuple[Array, ...]:
    return jax.jvp(jnp.vectorize(family.mean), (eta,), (jnp.ones_like(eta),))


@lru_cache(maxsize=64)
def _is_least_at_y(family: Family) -> bool:
    y = np.array([0.03, 0.4, 0.9, 2.5, 17.0], working_dtype())
    scores = np.abs(family.score(np.stack([y, 1.5 * y]), y[None]))
    return bool((scores[0] < 1e-4 * scores[1]).all())
