"""Test results, and the comparison of nested fits."""

from __future__ import annotations  # or `inspect.signature` would look for the type-only imports

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.distributions import chi2_tail, f_tail
from jaxreg.precision import reads_on_host
from jaxreg.status import InputError
from jaxreg.tracing import Array, is_traced, namespace, pytree, static

if TYPE_CHECKING:
    from jaxreg.results import Fit

LR_OR_WALD = "Likelihood ratio or Wald test"


@reads_on_host
@pytree
class HypothesisTest:
    """An F test on `df` and `df_resid` degrees of freedom; a χ² test if `df_resid` is None."""

    statistic: Array
    df: Array
    df_resid: Array | None
    name: str = static()

    @property
    def pvalue(self) -> Array:
        if self.df_resid is None:
            return chi2_tail(self.statistic, self.df)
        return f_tail(self.statistic, self.df, self.df_resid)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.statistic):
            return f"HypothesisTest({self.name}, statistic={self.statistic}, df={self.df})"
        kind, rest = ("χ²", "") if self.df_resid is None else ("F", f" and {self.df_resid:.10g}")
        degrees = "degree" if self.df == 1 and not rest else "degrees"
        return (
            f"{self.name}: {kind} = {self.statistic:.4g} on {self.df:.10g}{rest} {degrees} of "
            f"freedom, p {format_pvalue(self.pvalue, '= ')}"
        )


def select_test(
    is_robust: Array, robust: HypothesisTest, classical: HypothesisTest, name: str = LR_OR_WALD
) -> HypothesisTest:
    """Choose between two χ² tests for each batch element."""
    xp = namespace(is_robust, robust, classical)
    statistic = xp.where(is_robust, robust.statistic, classical.statistic)
    df = xp.where(is_robust, robust.df, classical.df).astype(classical.df.dtype)
    return HypothesisTest(statistic[()], df[()], None, name)


def format_pvalue(pvalue: Any, equals: str = "") -> str:
    tiny = np.finfo(pvalue.dtype).tiny
    return f"< {5 * tiny:.0e}" if pvalue < tiny else f"{equals}{float(pvalue):.3g}"


def is_lost_in_rounding(gain: Array, df: Array, deviance: Array, df_resid: Array | None) -> Array:
    """Whether rounding could move a `gain`, which is a difference of deviances, by 1%.

    A gain counts as at least its expectation under the null hypothesis.
    """
    xp = namespace(gain, deviance)
    dispersion = 1 if df_resid is None else deviance / xp.maximum(df_resid, 1)
    return 8 * np.finfo(deviance.dtype).eps * deviance > 0.01 * xp.maximum(gain, df * dispersion)


def deviance_test(
    gain: Array, df: Array, deviance: Array, df_resid: Array | None, is_valid: Array
) -> HypothesisTest:
    """Of the `gain` in deviance for `df` parameters: F if the dispersion is estimated, else χ²."""
    xp = namespace(gain, is_valid)
    with np.errstate(all="ignore"):  # a perfect fit has an infinite F
        gain = xp.where(is_valid & (df > 0), xp.maximum(gain, 0), np.nan)[()]
        if df_resid is None:
            return HypothesisTest(gain, df, None, "Likelihood ratio")
        ratio = xp.where(df_resid > 0, gain / df / (deviance / df_resid), np.nan)[()]
    return HypothesisTest(ratio, df, df_resid, "Analysis of variance")


_NOT_NESTED = (
    "With a robust cov_type, anova needs each column of the smaller fit to be a column of the "
    "larger, and cannot tell that it is. Name the columns alike in both, or use large.wald_test."
)


def _match_columns(small: Fit, large: Fit, tolerance: float) -> Array:
    """Return which columns of `small` (rows) may equal which of `large`, by their moments."""
    xp, first, second = namespace(small, large), small._inferred, large._inferred

    def get_moments(fit: Fit) -> Array:
        mean = fit._inferred.centre + fit._inferred.column_mean
        root_mean_square = xp.hypot(mean, fit._inferred.column_spread)
        return xp.stack([root_mean_square, mean * small._predictor.has_intercept], axis=-1)

    def differ(expected: Array, actual: Array) -> Array:
        return abs(expected[..., :, None] - actual[..., None, :]) > tolerance  # NaN is unknown

    expected, actual = get_moments(small)[..., None, :], get_moments(large)[..., None, :, :]
    matches = (abs(actual - expected) <= tolerance * expected[..., :1]).all(-1)
    if first.column_correlation is None or second.column_correlation is None:
        return matches
    if small._predictor.has_intercept != large._predictor.has_intercept:
        return matches  # only one of the spreads, which scale the correlations, is centered
    return matches & ~differ(first.column_correlation, second.column_correlation)


def _find_added_terms(small: Fit, large: Fit, tolerance: float) -> tuple[Array, Array]:
    """Return the indices of the terms that only `large` has, and whether it has all of `small`."""
    first, second = small._predictor, large._predictor
    small_names, large_names = (
        small.terms[first.has_intercept :],
        large.terms[second.has_intercept :],
    )
    has_names = first.names is not None and second.names is not None
    if (
        first.has_offset != second.has_offset
        or first.has_intercept > second.has_intercept
        or len(small_names) > len(large_names)
        or len(small.terms) == len(large.terms)
        or (has_names and not set(small_names) <= set(large_names))
    ):
        raise InputError(_NOT_NESTED)
    matches = _match_columns(small, large, tolerance)
    if has_names:
        matches = matches & np.equal.outer(np.array(small_names, str), np.array(large_names, str))
    xp, is_shared = namespace(matches), matches.any(-2)
    is_nested = matches.any(-1).all(-1) & (is_shared.sum(-1) == len(small_names))
    # One hypothesis serves a whole batch of fits, so its elements must share the same columns.
    common = is_shared.any(tuple(range(is_shared.ndim - 1)))
    is_nested = is_nested & (is_shared == common[(None,) * (is_shared.ndim - 1)]).all(-1)
    if second.has_intercept:
        common = xp.concatenate([np.array([first.has_intercept]), common])
    return xp.argsort(common, stable=True)[: len(large.terms) - len(small.terms)], is_nested


def anova(small: Fit, large: Fit) -> HypothesisTest:
    """Test a fit against a larger one that contains it, on the same rows, y and weights.

    Linear fits get the F test and others the likelihood-ratio test. If `large` has a robust
    `cov_type`, it is Wald's test with that covariance, of the terms that `small` lacks.

    Examples:
        >>> X, y = np.array([[1, 1], [2, 0], [3, 1], [4, 0], [5, 0]]), [2, 1, 5, 3, 5]
        >>> jaxreg.anova(jaxreg.ols(X[:, 0], y), jaxreg.ols(X, y))
        Analysis of variance: F = 34.57 on 1 and 2 degrees of freedom, p = 0.0277
    """
    first, second = small._inferred, large._inferred
    if small._predictor.family.loss is not large._predictor.family.loss:
        raise InputError("anova compares two fits of one family, not one of each of two.")
    if first.edf.shape != second.edf.shape or small._classes != large._classes:
        raise InputError("The fits have different numbers of targets; fit both to the same y.")
    if first.firth or second.firth:
        raise InputError("Firth fits maximise different penalised likelihoods; use wald_test.")
    xp, a, b = namespace(first, second), first.likelihood, second.likelihood
    tolerance = max(np.finfo(sums.deviance.dtype).eps for sums in (a, b)) ** 0.6
    mean_gap, variance_gap = xp.moveaxis(abs(a.y_moments - b.y_moments), -2, 0)
    mean, variance = xp.moveaxis(b.y_moments, -2, 0)
    gain = a.deviance - b.deviance
    own_df = second.df_resid if large._has_dispersion else None
    is_robust = second.is_robust[..., None]
    faults = {
        "A fit is penalised, and then the test does not hold. Fit both with lam = 0.": (
            first.is_penalised | second.is_penalised
        ),
        "The fits differ in their rows or weights. Fit both to the same rows.": (
            (a.n != b.n) | (abs(a.total_weight / b.total_weight - 1) > tolerance)
        )[..., None],
        "The fits have different responses. Fit both to the same y.": (
            (mean_gap > tolerance * (abs(mean) + variance**0.5))
            | (variance_gap > tolerance * variance)
        ),
        "The second fit has no more parameters than the first. Call anova(small, large).": (
            second.rank <= first.rank
        ),
        "The deviances differ by too little for float32. Turn x64 on, or use wald_test.": (
            is_lost_in_rounding(gain, second.rank - first.rank, b.deviance, own_df) & ~is_robust
        ),
        "The smaller fit has the lower deviance, so the larger does not contain it.": (
            gain < -tolerance * (a.deviance + tolerance * b.null_deviance)
        ),
        "Only the smaller fit has a robust cov_type; give it to the larger too.": (
            first.is_robust[..., None] & ~is_robust
        ),
    }
    is_valid = True
    for message, is_faulty in faults.items():
        if not is_traced(is_faulty) and is_faulty.any():
            raise InputError(message)
        is_valid = is_valid & ~is_faulty
    gain, df, is_valid = map(large._per_target, (gain, second.rank - first.rank, is_valid))
    df_resid = large.df_resid if large._has_dispersion else None
    classical = deviance_test(gain, df, large._per_target(b.deviance), df_resid, is_valid)
    if large.cov_type == "classical":
        return classical
    if large.cov_type != "auto":
        return _test_added_terms(small, large, tolerance, is_valid, strict=True)
    robust = _test_added_terms(small, large, tolerance, is_valid, strict=False)
    return select_test(second.is_robust, robust, classical)


def _test_added_terms(
    small: Fit, large: Fit, tolerance: float, is_valid: Array, *, strict: bool
) -> HypothesisTest:
    """Wald's test. If the terms do not show the nesting, it raises if `strict`, else is NaN."""
    try:
        indices, is_nested = _find_added_terms(small, large, tolerance)
    except InputError:
        if strict:
            raise
        return HypothesisTest(large.rank * np.nan, large.rank - small.rank, None, "Wald test")
    if strict and not is_traced(is_nested) and not is_nested.all():
        raise InputError(_NOT_NESTED)
    test = (large.wald_test if strict else large._wald)(large._picking(indices), 0.0)
    is_valid = is_valid & (is_nested[..., None] if large._has_fits else is_nested)
    statistic = namespace(is_valid, test).where(is_valid, test.statistic, np.nan)[()]
    return HypothesisTest(statistic, test.df, test.df_resid, test.name)
