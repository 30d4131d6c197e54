"""Student's t distributions and their intervals, for estimates and for new observations."""

from typing import Any

import numpy as np

from jaxreg.distributions import critical_value, t_cdf, t_log_peak, t_quantile
from jaxreg.messages import Message, Parameter
from jaxreg.precision import as_numbers, reads_on_host
from jaxreg.status import InputError, NoInferenceError
from jaxreg.tracing import Array, is_traced, namespace, pytree


def mask_biased_interval(interval: Array, is_penalized: Array, *, strict: bool) -> Array:
    """Set `interval` (..., 2) to NaN where `is_penalized`, which broadcasts against (...).

    Raises:
        NoInferenceError: `strict` is set, and every interval is known to be penalized.
    """
    if strict and not is_traced(is_penalized) and np.all(is_penalized):
        raise NoInferenceError(
            Message(
                "A penalized estimate is biased, so an interval around it does not hold its "
                "level. Fit with ",
                Parameter("lam", "0"),
                ", or pass ",
                Parameter("allow_bias", "True"),
                " for an interval that shows sampling variation only.",
            )
        )
    return namespace(interval, is_penalized).where(is_penalized[..., None], np.nan, interval)


@reads_on_host
@pytree
class Predictive:
    """mean + scale · T for each new row, with T Student's t; a `df` of None makes T normal.

    The arguments of the methods broadcast against `mean`.

    Attributes:
        mean, scale, df: (n,), or (n, k) for k targets.
    """

    mean: Array
    scale: Array
    df: Array | None

    @property
    def _df(self) -> Array:
        return np.inf if self.df is None else self.df

    def _standardise(self, y: Any) -> Array:
        with np.errstate(all="ignore"):  # a perfect fit has a scale of 0
            return (as_numbers("y", y) - self.mean) / self.scale

    def log_density(self, y: Any) -> Array:
        t = self._standardise(y)
        xp = namespace(t)
        with np.errstate(all="ignore"):
            shape = t**2 if self.df is None else (self.df + 1) * xp.log1p(t**2 / self.df)
            return t_log_peak(self._df) - shape / 2 - xp.log(self.scale)

    def cdf(self, y: Any) -> Array:
        return t_cdf(self._standardise(y), self._df)

    def quantile(self, probability: Any) -> Array:
        probability = as_numbers("probability", probability)
        if not is_traced(probability) and not ((probability >= 0) & (probability <= 1)).all():
            raise InputError(f"probability is {probability}; pass values from 0 to 1.")
        return self.mean + self.scale * t_quantile(probability, self._df)

    def interval(self, level: Any = 0.95) -> Array:
        """The central interval: a last axis holds its two ends."""
        half = self.scale * critical_value(level, self._df)
        return namespace(half).stack([self.mean - half, self.mean + half], axis=-1)

    def __repr__(self) -> str:
        return f"Predictive(mean={self.mean}, scale={self.scale}, df={self.df})"
