"""The built-in families. They are losses too; closed forms only save searches and probes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.backend import xp
from jaxreg.backend.xp import gammaln, logit
from jaxreg.family import Family
from jaxreg.linalg import dot, epsilon, weighted_mean
from jaxreg.probing import Null
from jaxreg.status import Status
from jaxreg.tracing import Array, branch, is_traced


class _BuiltIn(Family):
    is_vetted = has_exact_tails = True
    growth = 1.0

    def __reduce__(self) -> str:
        return self.name.upper()  # pickle the constants below by name

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def title(self) -> str:
        return f"{self.name.capitalize()} regression"

    def trace_loss(self, eta: Array, y: Array, axis: int) -> Array:
        return self.loss(eta, y)

    def least_loss(self, y: Array) -> Array:
        return xp.zeros_like(y)

    def response(self, eta: Array, axis: int = -1) -> Array:
        assert self.mean is not None
        return self.mean(eta)

    def _null(self, level: Array, curvature: Array, value: Array, has_minimum: Array) -> Null:
        one = xp.ones_like(curvature)
        noise = 0 * one if self.has_exact_tails else curvature
        status = xp.where(has_minimum, np.int32(Status.OK), np.int32(Status.ONE_CLASS))
        return Null(level, one, curvature, value, noise, noise, status)


class _Gaussian(_BuiltIn):
    is_quadratic = has_dispersion = True
    max_curvature = 2.0
    likelihood_scale = 0.5
    scorings = ("squared_error",)

    def value(self, eta: Array, y: Array, axis: int = -1) -> Array:
        return self.loss(eta, y)  # plain arithmetic, which needs no kernel

    def level(self, shares: Array, y: Array, offset: Array | None) -> Array:
        return weighted_mean(shares, y if offset is None else y - offset)

    def null(self, shares: Array, y: Array, offset: Array) -> Null:
        """y has been centred, and the offset taken from it."""
        zero = xp.zeros((), y.dtype)
        return self._null(zero, zero + 2, zero, True)

    def constant(self, y: Array, weights: Array) -> Array:
        return xp.log(xp.where(weights > 0, weights, 1)) / 2


def _binomial_loss(eta: Array, y: Array) -> Array:
    # One test picks both the linear term and the exponent's sign. With max and abs the gradient
    # is wrong at η = 0, and softplus loses the curvature in one tail.
    is_positive = (eta > 0).astype(eta.dtype)
    return (is_positive - y) * eta + jnp.log1p(jnp.exp((1 - 2 * is_positive) * eta))


class _Binomial(_BuiltIn):
    has_classes = True
    max_curvature = 0.25
    scorings = ("log_loss", "brier", "error_rate", "auc")
    ratio = "odds ratio"
    domain = "A traced y lies in [0, 1] or is ±1, unless classes is given."

    @property
    def title(self) -> str:
        return "Logistic regression"

    def admits(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def level(self, shares: Array, y: Array, offset: Array | None) -> Array:
        if offset is None:
            return logit(weighted_mean(shares, y))
        return super().level(shares, y, offset)

    def null(self, shares: Array, y: Array, offset: Array) -> Null:
        mean, rest = dot(shares, y[:, 0]), dot(shares, 1 - y[:, 0])
        level = logit(xp.minimum(mean, 1 - epsilon(mean)))  # with extreme weights it can round to 1
        return self._null(
            level - dot(shares, offset[:, 0]),
            mean * xp.maximum(rest, epsilon(mean)),
            self.least_loss(mean),
            (mean > 0) & (rest > 0),
        )

    def least_loss(self, y: Array) -> Array:
        is_inside = (y > 0) & (y < 1)
        if not (is_traced(y) or is_inside.any()):
            return xp.zeros_like(y)
        y = xp.where(is_inside, y, 0.5)
        return is_inside * -(y * xp.log(y) + (1 - y) * xp.log1p(-y))

    def constant(self, y: Array, weights: Array) -> Array:
        def log_ways() -> Array:
            return gammaln(weights + 1) - gammaln(weights * y + 1) - gammaln(weights * (1 - y) + 1)

        return branch(((y == 0) | (y == 1)).all(), lambda: xp.zeros_like(y), log_ways)

    def squared_error(self, eta: Array, y: Array) -> Array:
        """The mean over a row's trials."""
        return y * self.response(-eta) ** 2 + (1 - y) * self.response(eta) ** 2


def _poisson_loss(eta: Array, y: Array) -> Array:
    # Half the deviance. In exp(η) − yη, terms of size y ln y would drown it.
    count = jnp.where(y > 0, y, 1)
    excess = eta - jnp.log(count)
    return count * jnp.exp(excess) - y * (1 + excess)


class _Poisson(_BuiltIn):
    has_exact_tails, has_counts = False, True
    scorings = ("log_loss", "deviance", "squared_error")
    ratio = "rate ratio"
    domain = "A Poisson y holds counts or rates, from 0 up."

    def admits(self, y: Array) -> Array:
        return y >= 0

    def level(self, shares: Array, y: Array, offset: Array | None) -> Array:
        exposure = 0 if offset is None else xp.logsumexp(offset, 0, shares[:, None])
        return xp.log(dot(shares, y)) - exposure

    def null(self, shares: Array, y: Array, offset: Array) -> Null:
        mean, level = dot(shares, y[:, 0]), self.level(shares, y, offset)[0]
        return self._null(level, xp.where(mean > 0, mean, 1), 0 * mean, mean > 0)

    def deviance(self, eta: Array, y: Array) -> Array:
        excess = eta - xp.log(xp.where(y > 0, y, 1))
        return 2 * xp.where(y > 0, y * (xp.expm1(excess) - excess), self.value(eta, y))

    def constant(self, y: Array, weights: Array) -> Array:
        small, large = xp.where(y > 200, 1, y), xp.where(y > 200, y, 1)
        plain = small * (xp.log(xp.where(small > 0, small, 1)) - 1) - gammaln(small + 1)
        stirling = -xp.log(2 * np.pi * large) / 2 - (1 - (1 / large) ** 2 / 30) / (12 * large)
        return weights * xp.where(y > 200, stirling, plain)

    def log_loss(self, eta: Array, y: Array) -> Array:
        return self.value(eta, y) - self.constant(y, 1)


def _multinomial_loss(eta: Array, y: Array, axis: int = -1) -> Array:
    # The row's own class against all the others, so that nothing is subtracted from a probability
    # near 1. y is one-hot.
    rivals = jnp.where(y > 0, -jnp.inf, eta)
    top = lax.stop_gradient(rivals.max(axis, keepdims=True))
    lead = top - jnp.where(y > 0, eta, 0).sum(axis, keepdims=True)
    return _binomial_loss(lead + jnp.log(jnp.exp(rivals - top).sum(axis, keepdims=True)), 0)


class _Multinomial(_BuiltIn):
    is_joint = has_classes = True
    growth = 2.0
    max_curvature = 0.5
    scorings = ("log_loss", "brier", "error_rate")
    ratio = "odds ratio"

    def trace_loss(self, eta: Array, y: Array, axis: int) -> Array:
        return _multinomial_loss(eta, y, axis)

    def level(self, shares: Array, y: Array, offset: Array | None) -> Array:
        """With an offset it takes a solver to improve on this."""
        logs = xp.log(dot(shares, y))
        return logs if offset is None else logs - dot(shares, offset)

    def null(self, shares: Array, y: Array, offset: Array) -> Null:
        means = dot(shares, y)
        curvature = (means * (1 - means)).sum() / (len(means) - 1)
        value = -dot(means, xp.log(means))
        return self._null(self.level(shares, y, offset), curvature, value, (means > 0).all())

    def least_loss(self, y: Array) -> Array:
        return xp.zeros_like(y[..., :1])

    def constant(self, y: Array, weights: Array) -> Array:
        return self.least_loss(y)

    def response(self, eta: Array, axis: int = -1) -> Array:
        return xp.softmax(eta, axis)

    def squared_error(self, eta: Array, y: Array) -> Array:
        return super().squared_error(eta, y).sum(-1, keepdims=True)

    def error_rate(self, eta: Array, y: Array) -> Array:
        is_chosen = eta.argmax(-1, keepdims=True) == xp.arange(eta.shape[-1])
        return 1 - (y * is_chosen).sum(-1, keepdims=True)


GAUSSIAN = _Gaussian(lambda eta, y: (eta - y) ** 2, lambda eta: eta, "gaussian")
BINOMIAL = _Binomial(_binomial_loss, xp.expit, "binomial")
POISSON = _Poisson(_poisson_loss, xp.exp, "poisson")
MULTINOMIAL = _Multinomial(_multinomial_loss, xp.softmax, "multinomial")


def as_family(family: Any, *others: Family) -> Family:
    """From the name of a built-in family or of one of the `others`, a `Family`, or a loss."""
    named = {known.name: known for known in (*others, BINOMIAL, POISSON, MULTINOMIAL)}
    if isinstance(family, str) and family in named:
        return named[family]
    family = Family(family) if callable(family) else family
    if not isinstance(family, Family):
        hint = " For least squares use ols or ridge." * (family == "gaussian")
        raise ValueError(
            f"family is {family!r}; pass {', '.join(map(repr, named))} or a jaxreg.Family.{hint}"
        )
    if family.mean is not None:
        _trace("mean", family.mean, 1)
    return replace(family, _trace=_trace("loss", family.loss, 2))


def _trace(name: str, function: Any, arguments: int) -> int:
    """Check a user's function of numbers, and hash what it computes."""
    number = jax.ShapeDtypeStruct((), jnp.result_type(float))
    try:
        # The lambda is new each time, so JAX cannot answer from its cache.
        traced = jax.make_jaxpr(lambda *numbers: function(*numbers))(*[number] * arguments)
    except TypeError as error:
        raise ValueError(
            f"The family's {name} must be a function of {'η and y' if arguments > 1 else 'η'}, "
            "written with jax.numpy, and with jnp.where in place of if."
        ) from error
    if [out.shape for out in traced.out_avals] != [()]:
        raise ValueError(
            f"The family's {name} must give one number for one row. "
            "Pass what differs among the rows as weights or offset."
        )
    if "custom_vjp" in str(traced):
        raise ValueError(
            f"The family's {name} uses jax.custom_vjp, which has no forward-mode derivative. "
            "Define its derivative with jax.custom_jvp."
        )
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ValueError(
            f"The family's {name} reads a value that jit, vmap or grad is tracing. "
            "Its constants must be concrete; loop over them."
        )
    return hash((str(traced), *(np.asarray(const).tobytes() for const in traced.consts)))
