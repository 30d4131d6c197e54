"""The uncertainty of a single fit's predictions."""

from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.blocks import map_rows
from jaxreg.compiling import jit
from jaxreg.covariance import Covariance, class_log_odds
from jaxreg.inputs import as_shaped
from jaxreg.precision import follows_input, reads_on_host
from jaxreg.predictive import Predictive
from jaxreg.predictor import for_each_fit
from jaxreg.statistics import Statistics
from jaxreg.status import InputError
from jaxreg.tracing import Array, is_traced, pytree
from jaxreg.views import formed


def _with_level(X: Array, has_intercept: bool) -> Array:
    return xp.pad(X, ((0, 0), (1, 0)), constant_values=float(has_intercept))


@jit(2)
def _deviations(covariance: Covariance, X: Array, has_intercept: bool) -> Array:
    """(targets, n) Of η at the centred rows."""

    def block(X: Array, _: Array) -> Array:
        return covariance.deviations(_with_level(X, has_intercept)).T

    unused = xp.ones(len(X), X.dtype)
    depth = len(covariance.scale) * covariance.factor.shape[-1]
    return (map_rows(block, X, unused, depth=depth) if len(X) else block(X, unused)).T


@reads_on_host
@pytree
class Intervals(Statistics):
    def _mean_distribution(self, X: Any, offset: Any) -> Predictive:
        """Of the estimate of η at each row of X."""
        rows, first = self._centred_rows(X), self._predictor.has_intercept
        scale = self._per_target(_deviations(self._inferred.covariance, rows, first), 0)
        df = None if self._test_df is None else self._reference_df
        return Predictive(self.linear_predictor(X, offset), scale, df)

    def _centred_rows(self, X: Any) -> Array:
        return formed(
            self._predictor.design(X), "An interval for each row", "Pass fewer at a time."
        )

    @follows_input
    @for_each_fit
    def predictive(
        self, X: Any, offset: Any = None, *, weights: Any = None, plug_in: bool = False
    ) -> Predictive:
        """The distribution of a new y at each row of X, under a linear fit.

        Args:
            weights: The precisions of the new rows; a weighted fit needs them.
            plug_in: Give Normal(mean, `sigma2_ml`), which ignores the error of the estimates and
                so is too narrow, in place of the exact Student's t.
        """
        if not self._has_dispersion:
            other = "predict" if self.classes is None else "predict_proba"
            raise InputError(
                f'Only a linear fit has this distribution; use {other} or kind="mean".'
            )
        is_from_table = weights is None or isinstance(weights, str)  # where NaN is a missing cell
        weights = self._predictor.extra("weights", X, weights)
        if weights is None and self._inferred.has_weights:
            raise InputError(
                "The fit was weighted, so the variance of a new y depends on its weight. "
                'Pass weights for the new rows, or ask predict_interval for kind="mean".'
            )
        mean = self._mean_distribution(X, offset)
        n, reason = len(mean.mean), f"X has {len(mean.mean)} rows"
        weights = as_shaped("weights", 1.0 if weights is None else weights, reason, (), (n,))
        if not is_traced(weights) and (weights <= 0 if is_from_table else ~(weights > 0)).any():
            raise InputError("The weights of new rows must be positive.")
        weights = xp.broadcast_to(weights, (n,)).reshape(n, *[1] * self._predictor.has_targets)
        noise = xp.sqrt(self._per_param(self.sigma2_ml if plug_in else self.sigma2) / weights)
        if plug_in:
            return Predictive(mean.mean, noise, None)
        return Predictive(mean.mean, xp.hypot(mean.scale, noise), mean.df)

    @follows_input
    @for_each_fit
    def predict_interval(
        self,
        X: Any,
        level: Any = 0.95,
        *,
        kind: str | None = None,
        offset: Any = None,
        weights: Any = None,
        allow_bias: bool = False,
    ) -> Array:
        """An interval for each row of X: a last axis holds its two ends.

        Args:
            kind: "observation", for a new y, is the default of linear fits. "mean", for the mean
                response or the probability, is that of the others.
            weights: The precisions of new observations; a weighted linear fit needs them.
            allow_bias: Return intervals for the mean of a penalized fit, as in `conf_int`.
                Intervals for new observations do not need it.

        Examples:
            >>> fit = jaxreg.ols([1, 2, 3, 4, 5], [2, 1, 5, 3, 5])
            >>> print(fit.predict_interval([3], kind="mean").round(2))
            [[1.12 5.28]]
        """
        if kind not in (None, "mean", "observation"):
            raise InputError(f'kind is {kind!r}; choose "mean" or "observation".')
        if kind == "observation" or (kind is None and self._has_dispersion):
            return self.predictive(X, offset, weights=weights).interval(level)
        interval = self._compute_mean_interval(X, level, offset)
        return interval if allow_bias else self._mask_biased(interval, strict=True)

    def _compute_mean_interval(self, X: Any, level: Any, offset: Any) -> Array:
        if self._classes > 1:
            eta = self.linear_predictor(X, offset)
            rows = _with_level(self._centred_rows(X), self._predictor.has_intercept)
            odds = Predictive(*class_log_odds(self._inferred.covariance, rows, eta), self._test_df)
            return xp.expit(odds.interval(level))
        family, eta = self._predictor.family, self._mean_distribution(X, offset)
        ends = family.response(eta.interval(level))
        if family.is_vetted:
            return ends
        # A user's mean may fall with η, or have a pole or a turn inside the interval.
        centre = xp.asarray(eta.mean)[:, None]
        middle, slope = family.expand_mean(centre)
        ends = xp.where(slope < 0, ends[:, ::-1], ends)
        return xp.where((ends - middle) * np.array([[-1, 1]]) >= 0, ends, np.nan)
