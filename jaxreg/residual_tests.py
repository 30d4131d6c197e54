"""Tests on Pearson residuals, which are 0 in the rows of weight zero.

`whitened` (n, k) is the weighted design in coordinates where its hat matrix is its outer product.
"""

from dataclasses import replace

import numpy as np

from jaxreg.backend import xp
from jaxreg.compiling import jit
from jaxreg.hypotheses import HypothesisTest, deviance_test
from jaxreg.lapack import cholesky
from jaxreg.linalg import cholesky_solve, divide, dot, epsilon, norm, t_dot
from jaxreg.penalties import Penalty
from jaxreg.problem import Problem
from jaxreg.reduction import Reduced, reduce
from jaxreg.status import Status
from jaxreg.tracing import Array


def trend(
    pearson: Array, whitened: Array, roots: Array, eta: Array, df_resid: Array | None
) -> HypothesisTest:
    """Whether η² would improve the fit: Ramsey's RESET, or Pregibon's link test by its score."""
    added = rest = roots * divide(eta, xp.abs(eta).max()) ** 2
    for _ in range(2):
        rest = rest - dot(whitened, dot(rest, whitened))
    is_new = norm(rest) > epsilon(rest) ** 0.5 * norm(added)
    gain = dot(divide(rest, norm(rest)), pearson) ** 2
    df_left = None if df_resid is None else (df_resid - 1).clip(min=0)
    left = ((pearson**2).sum() - gain).clip(min=0)
    return replace(deviance_test(gain, xp.ones(()), left, df_left, is_new), name="Trend")


def robust_trend(scores: Array, U: Array, curvatures: Array, eta: Array) -> HypothesisTest:
    """`trend` with the variance taken from the scores. `U` is `whitened` without its weights."""
    added = divide(eta, xp.abs(eta).max()) ** 2
    rest = added - dot(U, dot(curvatures * added, U))
    is_new = norm(rest) > epsilon(rest) ** 0.5 * norm(added)
    gain = divide(dot(rest, scores), norm(rest * scores)) ** 2
    return replace(deviance_test(gain, xp.ones(()), gain, None, is_new), name="Trend")


def durbin_watson(
    pearson: Array, whitened: Array, counted: Array | None, df_resid: Array
) -> tuple[Array, Array]:
    """The statistic, and its two-sided p-value from a normal with the exact mean and variance."""
    n, columns = len(pearson), xp.column_stack([divide(pearson, norm(pearson)), whitened])
    if counted is not None:
        n, columns = counted.sum(), columns[xp.argsort(~counted, stable=True)]
    steps = xp.diff(columns, axis=0) * (xp.arange(1, len(pearson)) < n)[:, None]
    products = t_dot(steps, steps)
    bends = xp.diff(xp.pad(steps[:, 1:], ((1, 1), (0, 0))), axis=0)
    first = 2 * (n - 1) - products[1:, 1:].trace()
    second = 2 * (3 * n - 4) - 2 * (bends**2).sum() + (products[1:, 1:] ** 2).sum()
    mean = first / df_resid
    variance = 2 * (second - first * mean) / (df_resid * (df_resid + 2))
    statistic = xp.where(pearson.any(), products[0, 0], np.nan)
    return statistic, 2 * xp.ndtr(-xp.abs(statistic - mean) / xp.sqrt(variance))


def jarque_bera(pearson: Array, counted: Array) -> HypothesisTest:
    n = counted.sum()
    centred = xp.where(counted, pearson - pearson.sum() / n, 0)
    scaled = centred / norm(centred) * xp.sqrt(n)
    skewness, kurtosis = (scaled**3).sum() / n, (scaled**4).sum() / n
    statistic = n / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    return HypothesisTest(statistic, xp.full((), 2), None, "Jarque–Bera")


def breusch_pagan(problem: Problem, pearson: Array) -> HypothesisTest:
    """Koenker's studentised form: n R² of the squared residuals (n, targets) on the columns."""
    counted = problem.weights > 0
    squares = xp.nan_to_num(pearson / xp.abs(pearson).max(axis=0, keepdims=True)) ** 2
    auxiliary = replace(
        problem,
        y=squares,
        weights=counted.astype(problem.dtype),
        offset=np.zeros((len(squares), 1), problem.dtype),
        penalty=Penalty(),
        intercept=True,
    )
    return _explained(reduce(auxiliary, np.zeros((1, 1), problem.dtype), keep_rows=False))


@jit()
def _explained(reduced: Reduced) -> HypothesisTest:
    explained = (cholesky_solve(cholesky(reduced.gram), reduced.cross) * reduced.cross).sum(-1)
    df = xp.full(explained.shape, reduced.basis.active.sum() - 1)
    statistic = reduced.total_weight * explained / reduced.scale**2
    is_valid = (reduced.status == Status.OK) & (df > 0) & (df + 1 < reduced.total_weight)
    return HypothesisTest(xp.where(is_valid, statistic, np.nan), df, None, "Breusch–Pagan")
