"""The prior that regularizes `tune` towards one λ for all groups.

Scores are converted to log likelihoods, so that the prior has the same strength for any loss, any
units of y and any number of rows. The constants were chosen by simulation;
`experiments/benchmarks/tuning.py --small` measures their effect.
"""

from dataclasses import dataclass

import numpy as np

from jaxreg.problem import Problem, counted_response

# A score's least dispersion for counts and classes: that of the model's own variance.
_MIN_DISPERSION = {"log_loss": 1.0, "deviance": 2.0, "brier": 0.5}
# The prior's precision in log λ is 1, plus this times the number of groups per observation.
_PRECISION_PER_GROUP = 6.0
# The gain in log posterior at which half of each group's departure from the common λ is kept.
_HALF_RETENTION_GAIN = 3.0
_MAX_CORRELATION_ROWS = 500


@dataclass(frozen=True)
class Prior:
    """A multivariate t prior on the contrasts of log λ, and a Cauchy one on their mean.

    The heavy tails let groups that really differ move far apart at little extra cost.

    Attributes:
        center: (G,) The common log λ.
        score_unit: The change in the score that equals one unit of log likelihood, times the
            caller's `shrinkage`.
        observation_count: The effective number of independent observations.
    """

    center: np.ndarray
    score_unit: float
    observation_count: float

    def compute_penalty(self, log_lam: np.ndarray) -> tuple[float, np.ndarray]:
        """Return minus the log prior in the units of the score, and its gradient."""
        group_count, mean = len(log_lam), np.mean(log_lam - self.center)
        contrasts = log_lam - self.center - mean
        precision = 1 + _PRECISION_PER_GROUP * group_count / self.observation_count
        contrast_count = max(group_count - 1, 1)
        spread = precision * np.sum(contrasts**2) / contrast_count
        value = contrast_count / 2 * np.log1p(spread) + np.log1p(mean**2 / 2)
        gradient = precision * contrasts / (1 + spread) + mean / (1 + mean**2 / 2) / group_count
        return self.score_unit * value, self.score_unit * gradient

    def shrink_lam(self, log_lam: np.ndarray, gain: float) -> np.ndarray:
        """Move `log_lam` back towards the center if the penalized score's `gain` could be noise."""
        if gain <= 0:
            return self.center
        retention = (gain / np.hypot(gain, _HALF_RETENTION_GAIN * self.score_unit)) ** 2
        return self.center + retention * (log_lam - self.center)


def estimate_information(
    problem: Problem, eta: np.ndarray, scoring: str, score: float, clusters: np.ndarray | None
) -> tuple[float, float]:
    """Return the `score_unit` and `observation_count` of a `Prior`.

    Args:
        eta: (n, targets) The fit at the common λ, without the offset.
        score: Its cross-validation score.
        clusters: (n, k) Integer codes, or None.
    """
    family, is_counted = problem.family, np.asarray(problem.weights) > 0
    y, offset = map(np.asarray, counted_response(problem))
    y, eta = y[is_counted], (eta + offset)[is_counted]
    weights = np.asarray(problem.weights, float)[is_counted]
    weights = weights / weights.sum()

    # For a Gaussian, Δ log likelihood = n Δscore / (2 σ²). Other scores follow their deviance.
    excess = score
    if scoring in ("loss", "log_loss"):
        saturated = np.asarray(family.log_loss(eta, y) - family.deviance(eta, y) / 2)
        excess = score - np.nan_to_num(weights @ saturated.reshape(len(y), -1).mean(1))
    dispersion = 2 * abs(excess)
    if family.is_vetted and (y == np.round(y)).all():
        dispersion = max(dispersion, _MIN_DISPERSION.get(scoring, 0))

    count = 1 / (weights @ weights)  # Kish's effective sample size
    residuals = weights[:, None] * np.asarray(family.score(eta, y), float)
    residuals = residuals / (np.abs(residuals).max() or 1)
    if residuals.any() and family.is_quadratic:
        count = count * _count_independent_targets(residuals)
    if residuals.any() and clusters is not None:
        count = count / max(_compute_design_effect(residuals, c) for c in clusters[is_counted].T)
    return float(dispersion / count), float(count)


def _count_independent_targets(residuals: np.ndarray) -> float:
    """The participation ratio of the residuals' covariance: 1 if the targets are all copies."""
    sample = residuals[:: len(residuals) // _MAX_CORRELATION_ROWS + 1]
    gram = sample @ sample.T
    return np.trace(gram) ** 2 / np.sum(gram**2) if gram.any() else 1.0


def _compute_design_effect(residuals: np.ndarray, codes: np.ndarray) -> float:
    """The factor by which correlation within clusters inflates the variance of a mean."""
    totals = np.zeros((codes.max() + 1, residuals.shape[1]))
    np.add.at(totals, codes, residuals)
    return max(1.0, np.sum(totals**2) / np.sum(residuals**2))
