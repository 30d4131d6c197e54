"""The statistics of a single fit, read from its `Inference`. They follow R's `lm` and `glm`."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.covariance import parameter_rows
from jaxreg.distributions import two_sided
from jaxreg.hypotheses import (
    LR_OR_WALD,
    HypothesisTest,
    deviance_test,
    is_lost_in_rounding,
    select_test,
)
from jaxreg.inference import Inference
from jaxreg.inputs import MAX_INFERENCE_COLUMNS, as_shaped
from jaxreg.limits import refuse_oversized
from jaxreg.linalg import dot_t, gram_root
from jaxreg.messages import Message, Parameter
from jaxreg.precision import as_numbers, follows_input, reads_on_host
from jaxreg.predictive import Predictive, mask_biased_interval
from jaxreg.predictor import Estimates, for_each_fit
from jaxreg.status import InputError, NoInferenceError
from jaxreg.tracing import Array, Deferred, branch, is_traced, namespace, pytree


@reads_on_host
@pytree
class Statistics(Estimates):
    """With k targets, every statistic gains a last axis of k. `docs/inference.md` defines them."""

    _inference: Deferred[Inference] | None

    @property
    def _inferred(self) -> Inference:
        if self._inference is None:
            raise NoInferenceError(
                "This fit has no inference: it is from a path, or had inference=False, or has over "
                f"{MAX_INFERENCE_COLUMNS:,} columns or many λ. Fit it with inference=True."
            )
        return self._inference.get()

    def _per_target(self, array: Array, axis: int = -1) -> Array:
        """Move the axis of targets last, or drop it if y was a vector."""
        array = namespace(array).moveaxis(array, axis, -1)
        return array if self._has_fits else array[..., 0][()]

    @property
    def _estimated(self) -> Array:
        """For each class, 1; but NaN for a reference class, which is 0 by definition."""
        is_first = np.arange(self._classes) == 0
        is_fixed = ~self._inferred.is_penalised & xp.reshape(
            is_first, (1,) * self.status.ndim + (-1,)
        )
        return xp.where(is_fixed, np.nan, 1).astype(self.coef.dtype)

    def _per_param(self, array: Array) -> Array:
        """Make a statistic of the whole fit broadcast against `params`."""
        return (
            array[..., None, :]
            if self._has_fits
            else array[(..., *[None] * (1 + (self._classes > 1)))]
        )

    def _quotient(self, numerator: Array, denominator: Array, is_valid: Array = True) -> Array:
        with np.errstate(all="ignore"):  # perfect fits and constant responses give inf and NaN
            return namespace(self).where(is_valid, numerator / denominator, np.nan)[()]

    @property
    def _has_dispersion(self) -> bool:
        return self._predictor.family.has_dispersion

    @property
    def _is_classical(self) -> Array:
        return ~self._per_target(self._inferred.is_penalised)

    @property
    def _test_df(self) -> Array | None:
        """The degrees of freedom of t and F tests; None if tests use the normal and χ² limits."""
        counts = self._inferred.cluster_counts
        if counts is None:
            return self.df_resid if self._has_dispersion else None
        xp, df_resid = namespace(counts, self._inferred.df_resid), self._inferred.df_resid
        df = (counts.min(-1, keepdims=True) - 1).astype(df_resid.dtype)
        return self._per_target(xp.broadcast_to(df, df_resid.shape))

    @property
    def _reference_df(self) -> Array:
        """Of the t distribution that tests and intervals use, aligned with `params`."""
        df = self._test_df
        return np.inf if df is None else self._per_param(df)

    @property
    def cluster_counts(self) -> Array | None:
        """(k,) The number of clusters in each cluster variable; None without `clusters`."""
        return self._inferred.cluster_counts

    @property
    def cov_type(self) -> str:
        """The covariance in use.

        If traced data chooses the default, it is "auto" inside the transformation, and in a batch
        where some elements have "classical" and others "hc1".
        """
        inference = self._inferred
        if inference.cov_type != "auto" or is_traced(inference.is_likelihood):
            return inference.cov_type
        is_robust = np.asarray(inference.is_robust)
        return "hc1" if is_robust.all() else "auto" if is_robust.any() else "classical"

    @property
    def n(self) -> Array:
        """The rows of positive weight."""
        return self._inferred.likelihood.n

    @property
    def rank(self) -> Array:
        """The number of independent parameters, the intercept included."""
        return self._per_target(self._inferred.rank)

    @property
    def edf(self) -> Array:
        """The effective degrees of freedom: the trace of the hat matrix, or `rank` at λ = 0."""
        return self._per_target(self._inferred.edf)

    @property
    def df_resid(self) -> Array:
        """n − `edf`."""
        return self._per_target(self._inferred.df_resid)

    @property
    def stderr(self) -> Array:
        """Aligned with `params`; NaN for those that the data does not identify."""
        first = int(not self._predictor.has_intercept)
        stderr = self._per_target(self._inferred.stderr[..., first * self._classes :], -2)
        if self._classes == 1:
            return stderr
        return stderr.reshape(*stderr.shape[:-1], -1, self._classes) * self._estimated[..., None, :]

    @property
    def statistic(self) -> Array:
        """t for linear fits and Wald's z for others; NaN if the fit is penalised."""
        return self._quotient(self.params, self.stderr, self._per_param(self._is_classical))

    @property
    def pvalue(self) -> Array:
        """Two-sided; NaN if the fit is penalised."""
        return two_sided(self.statistic, self._reference_df)

    def conf_int(self, level: Any = 0.95, *, allow_bias: bool = False) -> Array:
        """Wald intervals for `params`: a last axis holds their two ends.

        Args:
            allow_bias: Return the intervals of a penalized fit. They are centered on the biased
                estimate, so they cover the true coefficient less often than `level`.

        Raises:
            NoInferenceError: The fit is penalized, and `allow_bias` is false. Under `jit` and
                `vmap`, and if only some targets are penalized, those intervals are NaN instead.
        """
        interval = self._compute_conf_int(level, allow_bias=True)
        return interval if allow_bias else self._mask_biased(interval, strict=True)

    def _compute_conf_int(self, level: Any = 0.95, allow_bias: bool = False) -> Array:
        """Return `conf_int`, with NaN where that raises an error. Tables and plots use it."""
        interval = Predictive(self.params, self.stderr, self._reference_df).interval(level)
        return interval if allow_bias else self._mask_biased(interval, strict=False)

    def _mask_biased(self, interval: Array, *, strict: bool) -> Array:
        return mask_biased_interval(interval, self._per_param(~self._is_classical), strict=strict)

    @property
    @follows_input
    @for_each_fit
    def cov(self) -> Array:
        """The sampling covariance of `params` at a fixed λ; of k classes, (p + 1, k, p + 1, k)."""
        cov = self._per_target(self._inferred.covariance.matrix(self._parameter_rows), 0)
        if self._classes == 1:
            return cov
        marks = xp.outer(self._estimated, self._estimated)
        return cov.reshape(self.params.shape * 2) * marks[None, :, None]

    @property
    def _parameter_rows(self) -> Array:
        count, copies = len(self.terms) * self._classes, 4 * len(self._inferred.edf)
        refuse_oversized(
            "The covariance", count, count, copies, "stderr and conf_int need no matrix."
        )
        rows = parameter_rows(xp.asarray(self._inferred.centre), self._classes)
        return rows if self._predictor.has_intercept else rows[self._classes :]

    @property
    def _is_identified(self) -> Array:
        """Aligned with `params`."""
        found = self._inferred.covariance.parameters_identified(xp.asarray(self._inferred.centre))
        return found[:, 0 if self._predictor.has_intercept else self._classes :].T.reshape(
            self.params.shape
        )

    @property
    def odds_ratios(self) -> Array:
        """exp(`params`). `exp(conf_int())` gives their intervals."""
        if not self._predictor.family.has_classes:
            raise NoInferenceError("Only a logistic fit has odds ratios.")
        with np.errstate(over="ignore"):
            return namespace(self).exp(self.params)

    @property
    def deviance(self) -> Array:
        """For a linear fit, the weighted sum of squared residuals."""
        return self._mask_deviance(self._inferred.likelihood.deviance)

    @property
    def null_deviance(self) -> Array:
        """Of the fit with the offset and the intercept alone."""
        return self._mask_deviance(self._inferred.likelihood.null_deviance)

    def _mask_deviance(self, deviance: Array) -> Array:
        """Return NaN if a row's loss is unbounded below, since no saturated model exists then."""
        if (exists := self._inferred.likelihood.has_deviance) is not None:
            deviance = namespace(deviance).where(exists[..., None], deviance, np.nan)
        return self._per_target(deviance)

    @property
    def loglik(self) -> Array:
        """Without any penalty. A linear fit's is at `sigma2_ml`.

        It is NaN for a user's loss that is not declared a likelihood, and the pseudolikelihood for
        a logistic or Poisson fit whose weight × y is not a count.
        """
        loglik = self._per_target(self._inferred.likelihood.loglik)
        return loglik if self._predictor.family.is_vetted else self._mask_non_likelihood(loglik)

    def _mask_non_likelihood(self, value: Array) -> Array:
        """Return NaN where the loss is no likelihood: `value` then has an arbitrary scale."""
        if (is_likelihood := self._inferred.is_likelihood) is None:
            return value
        # A product, because `where(is_likelihood, value, nan)` would have a gradient of zero.
        return value * namespace(is_likelihood).where(is_likelihood, 1, np.nan).astype(value.dtype)

    @property
    @follows_input
    @for_each_fit
    def penalized_loglik(self) -> Array:
        """What a Firth fit maximises: `loglik` plus half the log determinant of the information."""
        inference, first = self._inferred, int(not self._predictor.has_intercept)
        if not inference.firth:
            raise NoInferenceError("Only a fit with firth=True has a penalized_loglik.")
        factor = inference.covariance.factor[0, first:, first:]
        if factor.shape[-1] != factor.shape[-2]:
            return self.loglik * np.nan
        volume = sum(xp.log(xp.abs(part.diagonal())).sum() for part in gram_root(factor))
        volume = volume - factor.shape[-1] * xp.log(inference.likelihood.total_weight) / 2
        return xp.where(xp.isfinite(volume), self.loglik - volume, np.nan)

    @property
    def aic(self) -> Array:
        """Counts `edf` parameters, and σ for a linear fit. NaN if the loss is no likelihood."""
        return self._compute_information_criterion(2)

    def _compute_information_criterion(self, cost_per_parameter: Array) -> Array:
        cost = cost_per_parameter * (self.edf + self._has_dispersion)
        return self._mask_non_likelihood(cost - 2 * self.loglik)

    @property
    def _rows(self) -> Array:
        return self.n[..., None] if self._has_fits else self.n

    @property
    def bic(self) -> Array:
        return self._compute_information_criterion(namespace(self).log(self._rows))

    @property
    def sigma2(self) -> Array:
        """The unbiased s² = `deviance` / `df_resid`. Other than for linear fits it is 1."""
        if not self._has_dispersion:
            return 1 + 0 * self._per_target(self._inferred.likelihood.deviance)
        return self._quotient(self.deviance, self.df_resid, self.df_resid > 0)

    @property
    def sigma2_ml(self) -> Array:
        """The maximum-likelihood `deviance` / n, which is biased low."""
        return self.deviance / self._rows if self._has_dispersion else self.sigma2

    @property
    def sigma(self) -> Array:
        return self.sigma2**0.5

    @property
    def r2(self) -> Array:
        """1 − `deviance` / `null_deviance`; uncentred without an intercept."""
        return 1 - self._quotient(self.deviance, self.null_deviance, self.null_deviance > 0)

    @property
    def _intercepts(self) -> int:
        return self._predictor.has_intercept * max(self._classes - 1, 1)

    @property
    def r2_adj(self) -> Array:
        df_null = self._rows - self._intercepts
        return 1 - self._quotient((1 - self.r2) * df_null, self.df_resid, self.df_resid > 0)

    @property
    def overall_test(self) -> HypothesisTest:
        """That all of `coef` is 0: F or likelihood ratio, or Wald's for robust and Firth fits."""
        has_slopes = len(self.terms) > self._predictor.has_intercept
        cov_type, is_firth = self.cov_type, self._inferred.firth
        if not has_slopes or (cov_type == "classical" and not is_firth):
            return self._null_comparison(self.df_resid if self._has_dispersion else None)
        slopes = self._picking(range(self._predictor.has_intercept, len(self.terms)))
        if cov_type != "auto" or is_firth:
            return self._wald(slopes, 0.0)
        is_robust, classical = self._inferred.is_robust, self._null_comparison(None)
        test = replace(classical, name=LR_OR_WALD)
        return branch(
            ~is_robust.any(),
            lambda: test,
            lambda: select_test(is_robust, self._wald(slopes, 0.0), classical),
        )

    def _null_comparison(self, df_resid: Array | None) -> HypothesisTest:
        sums = self._inferred.likelihood
        deviance, null_deviance = map(self._per_target, (sums.deviance, sums.null_deviance))
        gain, df = null_deviance - deviance, self.rank - self._intercepts
        is_valid = self._is_classical & (not self._inferred.firth) & ~(self.null_deviance <= 0)
        is_valid = is_valid & ~is_lost_in_rounding(gain, df, deviance, df_resid)
        return deviance_test(gain, df, deviance, df_resid, is_valid)

    @property
    def _f_test(self) -> HypothesisTest:
        if not self._has_dispersion:
            raise NoInferenceError("Only a linear fit has an F test; use lr and lr_pvalue.")
        return self.overall_test

    @property
    def f(self) -> Array:
        """The statistic of a linear fit's `overall_test`."""
        return self._f_test.statistic

    @property
    def f_pvalue(self) -> Array:
        return self._f_test.pvalue

    @property
    def _lr_test(self) -> HypothesisTest:
        if self._has_dispersion:
            raise NoInferenceError("For a linear fit the F test is exact; use f and f_pvalue.")
        has_robust_lr = self._inferred.has_robust_lr and self.cov_type != "classical"
        return self.overall_test if has_robust_lr else self._null_comparison(None)

    @property
    def lr(self) -> Array:
        """The likelihood-ratio statistic, `null_deviance` − `deviance`; Wald's if robust."""
        return self._lr_test.statistic

    @property
    def lr_pvalue(self) -> Array:
        return self._lr_test.pvalue

    def wald_test(self, hypothesis: Any, values: Any = 0.0) -> HypothesisTest:
        """Test that `hypothesis` · `params` = `values`, with the fit's `cov_type`.

        Args:
            hypothesis: A matrix with one column per entry of `params`, or one row of it, or the
                names of some `terms`. With k classes, the columns follow `params.ravel()`.
            values: One number, or one per row.

        Examples:
            >>> X, y = np.array([[1, 1], [2, 0], [3, 1], [4, 0], [5, 0]]), [2, 1, 5, 3, 5]
            >>> jaxreg.ols(X, y).wald_test("x1")
            Wald test: F = 34.57 on 1 and 2 degrees of freedom, p = 0.0277
        """
        size = len(self.terms) * self._classes
        if not is_traced(hypothesis) and any(isinstance(v, str) for v in np.ravel(hypothesis)[:1]):
            hypothesis = self._picking(self._positions(hypothesis))
        reason = f"the fit has {size} params"
        hypothesis = as_shaped("hypothesis", hypothesis, reason, (size,), (None, size))
        hypothesis = hypothesis.reshape(-1, size)
        count = len(hypothesis)
        values = as_shaped("values", values, f"the hypothesis has {count} rows", (), (count,))
        test = self._wald(hypothesis, values)
        if not is_traced(test) and np.isnan(test.statistic).all():
            if not self._is_classical.any():
                raise NoInferenceError(
                    Message(
                        "A penalised fit is biased, so the test does not hold. Fit with ",
                        Parameter("lam", "0"),
                        ".",
                    )
                )
            raise InputError(
                "The hypothesis cannot be tested: its rows are dependent or not finite, or involve "
                "params without a standard error, or outnumber the clusters. Drop some rows."
            )
        return test

    def _picking(self, positions: Any) -> Array:
        """The hypothesis that picks these terms, in every class but the reference."""
        xp = namespace(positions)
        rows = xp.eye(len(self.terms))[xp.asarray(positions)]
        return xp.kron(rows, np.eye(self._classes)[self._classes > 1 :])

    def _positions(self, names: Any) -> list[int]:
        names = np.atleast_1d(names).tolist()
        if unknown := [name for name in names if name not in self.terms]:
            raise InputError(f"There is no term {unknown[0]!r}; see fit.terms.")
        return [self.terms.index(name) for name in names]

    @follows_input
    @for_each_fit
    def _wald(self, hypothesis: Array, values: Array) -> HypothesisTest:
        covariance, count = self._inferred.covariance, len(hypothesis)
        hypothesis, params = xp.asarray(hypothesis), xp.asarray(self.params)
        differences = dot_t(params.reshape(hypothesis.shape[1], -1).T, hypothesis)
        differences = differences - xp.reshape(as_numbers("values", values), (1, -1))
        if count > covariance.factor.shape[-1]:
            distance = xp.full(len(differences), np.nan)
        else:
            distance = covariance.distance(dot_t(hypothesis, self._parameter_rows.T), differences)
        distance = xp.where(self._is_classical, self._per_target(distance), np.nan)
        df = xp.full(distance.shape, count)
        if (test_df := self._test_df) is not None:
            return HypothesisTest(distance / count, df, test_df, "Wald test")
        return HypothesisTest(distance, df, None, "Wald test")
