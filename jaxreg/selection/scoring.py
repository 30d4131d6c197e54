"""The loss of a held-out row, and how such losses are pooled into a score."""

from collections.abc import Callable

import jax
import numpy as np

from jaxreg.backend import xp
from jaxreg.backend.control_flow import (
    map_sequential,
)
from jaxreg.compiling import jit
from jaxreg.family import Family
from jaxreg.linalg import divide, dot
from jaxreg.tracing import Array, is_traced, pytree

# From the family, η (n, ...), y that broadcasts with it, and shares (n,), to each row's loss.
Loss = Callable[[Family, Array, Array, Array], Array]


def _own_loss(family: Family, eta: Array, y: Array, shares: Array) -> Array:
    return family.log_loss(eta, y)


def _deviance(family: Family, eta: Array, y: Array, shares: Array) -> Array:
    return family.deviance(eta, y)


def _squared_error(family: Family, eta: Array, y: Array, shares: Array) -> Array:
    return family.squared_error(eta, y)


def _error_rate(family: Family, eta: Array, y: Array, shares: Array) -> Array:
    return family.error_rate(eta, y)


def _misranking(family: Family, eta: Array, y: Array, shares: Array) -> Array:
    """Terms whose mean is 1 − AUC, and whose spread gives DeLong's standard error of it."""
    y = y.ravel()
    ones, zeros = dot(shares, y), dot(shares, 1 - y)

    def one_column(eta: Array) -> Array:
        order = xp.argsort(eta)
        ends = [xp.searchsorted(eta[order], eta, side) for side in ("left", "right")]

        def below(mass: Array) -> Array:  # a tie counts half
            totals = xp.pad(xp.cumsum(mass[order]), (1, 0))
            return (totals[ends[0]] + totals[ends[1]]) / 2

        zeros_above = 1 - below(divide(shares * (1 - y), zeros))
        ones_below = below(divide(shares * y, ones))
        mean = divide(dot(shares * y, zeros_above), ones)
        return (
            mean
            + divide(y * (zeros_above - mean), ones)
            + divide((1 - y) * (ones_below - mean), zeros)
        )

    return map_sequential(one_column, eta.reshape(len(y), -1).T).T.reshape(eta.shape)


LOSSES: dict[str, Loss] = {
    "loss": _own_loss,
    "log_loss": _own_loss,
    "deviance": _deviance,
    "squared_error": _squared_error,
    "brier": _squared_error,
    "error_rate": _error_rate,
    "auc": _misranking,
}
STEPWISE = ("error_rate", "auc")  # not smooth in λ


@pytree
class Tally:
    """Sums over rows or folds, each with a share s of the weight and a loss l for every λ.

    Attributes:
        count, weight, concentration: Σ 1, Σ s and Σ s².
        sums: Σ s l, Σ s² l and Σ s² l².
    """

    count: Array
    weight: Array
    concentration: Array
    sums: tuple[Array, Array, Array]

    @staticmethod
    def of(shares: Array, losses: Array) -> Tally:
        """From `shares` (n,) and `losses` (n, ...). A share of 0 ignores whatever the loss is."""
        is_counted = (shares > 0).reshape(-1, *(1,) * (losses.ndim - 1))
        terms = shares.reshape(is_counted.shape) * losses
        if is_traced(is_counted) or not is_counted.all():
            terms = xp.where(is_counted, terms, 0)
        sums = terms.sum(0), dot(shares, terms), (terms * terms).sum(0)
        return Tally(is_counted.sum(dtype=shares.dtype), shares.sum(), dot(shares, shares), sums)

    def __add__(self, other: Tally) -> Tally:
        return jax.tree.map(xp.add, self, other)

    def summarise(self) -> tuple[Array, Array]:
        """The weighted mean loss, and its standard error if the units were independent."""
        total, skewed, squares = self.sums
        mean = total / self.weight
        scatter = (squares - 2 * mean * skewed + mean**2 * self.concentration).clip(min=0)
        factor = xp.where(self.count > 1, self.count / (self.count - 1), np.nan)
        return mean, xp.sqrt(factor * scatter) / self.weight


@pytree
class Curve:
    """The `scores` and `stderr` (L, 1 or targets), and the worst `status` (L,) of any refit."""

    scores: Array
    stderr: Array
    status: Array


@jit()
def to_curve(tally: Tally, units: Array) -> Curve:
    scores, stderr = tally.summarise()
    return Curve(scores * units[None], stderr * units[None], xp.zeros(len(scores), np.int32))


def score_units(scale: Array, per_target: bool) -> Array:
    """Losses are tallied in these units (1 or targets,), so that their squares stay in range."""
    size = scale if per_target else scale.max(keepdims=True)
    return xp.where(size > 0, size**2, 1)


def in_units(losses: Array, units: Array) -> Array:
    """From losses (..., targets) to (..., len(units)): the mean over targets that share a λ."""
    losses = losses * (1 / units)
    return losses if len(units) == losses.shape[-1] else losses.mean(-1, keepdims=True)
