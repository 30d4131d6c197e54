"""Gradients and Hessians of `jaxreg.losses`, derived by hand and computed in NumPy.

They exist to check autodiff against, so they share no code with it and no solver uses them. Each
takes the arguments of its loss, with y (n,) and `coef` (p,), or (p, k) for k classes.
W is diag(weights).

Examples:
    >>> jaxreg.analytic.ridge_loss_gradient([2.0], [[1.0], [2.0]], [2.0, 1.0], 0.5)
    array([14.])
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax


def _arrays(
    coef: ArrayLike, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None
) -> list[np.ndarray]:
    weights = np.ones(np.shape(y)) if weights is None else weights
    arrays = [np.asarray(array, np.float64) for array in (coef, X, y, weights)]
    shapes = [array.shape for array in arrays]
    if len(shapes[1]) != 2 or shapes != [shapes[1][1:], shapes[1], shapes[1][:1], shapes[1][:1]]:
        raise ValueError(
            f"coef, X, y and weights have shapes {shapes}; pass (p,), (n, p), (n,) and (n,)."
        )
    return arrays


def _penalty_hessian(p: int, lam: float, tikhonov: ArrayLike | None = None) -> np.ndarray:
    operator = np.eye(p) if tikhonov is None else np.asarray(tikhonov, np.float64)
    return 2 * float(lam) * operator.T @ operator


def squared_error_gradient(
    coef: ArrayLike, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """2 XᵀW(X coef − y)."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    return 2 * X.T @ (weights * (X @ coef - y))


def squared_error_hessian(
    coef: ArrayLike, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """2 XᵀWX."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    return 2 * (X.T * weights) @ X


def ridge_loss_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float,
    tikhonov: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """2 [(XᵀWX + λ LᵀL) coef − XᵀWy], with L = I by default."""
    gradient = squared_error_gradient(coef, X, y, weights=weights)
    return gradient + _penalty_hessian(len(gradient), lam, tikhonov) @ np.asarray(coef)


def ridge_loss_hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float,
    tikhonov: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """2 (XᵀWX + λ LᵀL)."""
    hessian = squared_error_hessian(coef, X, y, weights=weights)
    return hessian + _penalty_hessian(len(hessian), lam, tikhonov)


def logistic_row_scores(coef: ArrayLike, X: ArrayLike, y: ArrayLike) -> np.ndarray:
    """cᵢ = tᵢ − σ(ηᵢ) for labels t in {0, 1}: the log-likelihood's gradient is Σ cᵢ xᵢ.

    |cᵢ| = 1 − P(yᵢ | xᵢ), so the rows that the model predicts badly dominate it.
    """
    coef, X, y, _ = _arrays(coef, X, y, None)
    t, eta = np.maximum(y, 0), X @ coef
    return t * expit(-eta) - (1 - t) * expit(eta)  # t − σ(η), without cancellation in the tails


def logistic_loss_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float = 0.0,
    *,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """−Σ wᵢ σ(−yᵢηᵢ) yᵢ xᵢ / Σ wᵢ + 2λ coef, for labels ±1."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    return (
        -X.T @ (weights * logistic_row_scores(coef, X, y)) / weights.sum() + 2 * float(lam) * coef
    )


def logistic_loss_hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float = 0.0,
    *,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """Σ wᵢ σ(ηᵢ) σ(−ηᵢ) xᵢxᵢᵀ / Σ wᵢ + 2λI."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    eta = X @ coef
    curvature = weights * expit(eta) * expit(-eta) / weights.sum()
    return (X.T * curvature) @ X + _penalty_hessian(len(coef), lam)


def _rates(coef: np.ndarray, X: np.ndarray, offset: ArrayLike | None) -> np.ndarray:
    return np.exp(X @ coef + (0 if offset is None else np.asarray(offset, np.float64)))


def poisson_loss_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float = 0.0,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> np.ndarray:
    """Σ wᵢ (μᵢ − yᵢ) xᵢ / Σ wᵢ + 2λ coef, with μ = exp(X coef + offset)."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    return X.T @ (weights * (_rates(coef, X, offset) - y)) / weights.sum() + 2 * float(lam) * coef


def poisson_loss_hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float = 0.0,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> np.ndarray:
    """Σ wᵢ μᵢ xᵢxᵢᵀ / Σ wᵢ + 2λI."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    curvature = weights * _rates(coef, X, offset) / weights.sum()
    return (X.T * curvature) @ X + _penalty_hessian(len(coef), lam)


def _class_arrays(
    coef: ArrayLike, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray, ...]:
    """Also the probabilities, and their complements without cancellation; both (n, k)."""
    coef = np.asarray(coef, np.float64)
    if coef.ndim != 2:
        raise ValueError(f"coef has shape {coef.shape}; pass (p, k), with a column for each class.")
    _, X, y, weights = _arrays(coef[:, 0], X, y, weights)
    chances = softmax(X @ coef, axis=1)
    return coef, X, y, weights / weights.sum(), chances, chances @ (1 - np.eye(coef.shape[1]))


def multinomial_loss_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float = 0.0,
    *,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """(p, k) Σ wᵢ xᵢ (πᵢ − tᵢ)ᵀ / Σ wᵢ + 2λ coef, with πᵢ the probabilities and tᵢ one-hot."""
    coef, X, y, shares, chances, rest = _class_arrays(coef, X, y, weights)
    scores = np.where(y[:, None] == np.arange(coef.shape[1]), -rest, chances)
    return (X.T * shares) @ scores + 2 * float(lam) * coef


def multinomial_loss_hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    lam: float = 0.0,
    *,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """(p, k, p, k) Σ wᵢ xᵢxᵢᵀ ⊗ (diag πᵢ − πᵢπᵢᵀ) / Σ wᵢ + 2λI."""
    coef, X, y, shares, chances, rest = _class_arrays(coef, X, y, weights)
    is_same = np.eye(coef.shape[1], dtype=bool)
    curvatures = chances[:, :, None] * np.where(is_same, rest[:, None], -chances[:, None])
    hessian = np.einsum("i,ij,il,iab->jalb", shares, X, X, curvatures, optimize=True)
    return hessian + _penalty_hessian(coef.size, lam).reshape(hessian.shape)


def gaussian_log_likelihood_gradient(
    coef: ArrayLike, sigma2: float, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None
) -> tuple[np.ndarray, float]:
    """∂l/∂coef = XᵀW(y − X coef)/σ² and ∂l/∂σ² = −n/(2σ²) + f/(2σ⁴), with f the squared error."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    residuals, n, sigma2 = y - X @ coef, np.count_nonzero(weights), float(sigma2)
    error = weights @ residuals**2
    return X.T @ (weights * residuals) / sigma2, -n / (2 * sigma2) + error / (2 * sigma2**2)


def gaussian_log_likelihood_hessian(
    coef: ArrayLike, sigma2: float, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None
) -> np.ndarray:
    """The (p + 1, p + 1) matrix of second derivatives in `coef` and then σ²."""
    coef, X, y, weights = _arrays(coef, X, y, weights)
    residuals, n, sigma2 = y - X @ coef, np.count_nonzero(weights), float(sigma2)
    mixed = -X.T @ (weights * residuals) / sigma2**2
    variance = n / (2 * sigma2**2) - weights @ residuals**2 / sigma2**3
    return np.block([[-(X.T * weights) @ X / sigma2, mixed[:, None]], [mixed, variance]])
