"""Pure loss functions. X is taken as given: no intercept is added.

They work under `jit`, `vmap` and `grad`, and `jaxreg.analytic` has their derivatives by hand.
Bad input raises a `ValueError`; where values are traced it gives NaN.
"""

import math
from typing import Any

import numpy as np

from jaxreg.backend import xp
from jaxreg.bad_data import refuse_bad_values
from jaxreg.families import BINOMIAL, GAUSSIAN, MULTINOMIAL, POISSON
from jaxreg.family import Family
from jaxreg.frames import check_indexes, column_names, in_column_order
from jaxreg.inputs import as_penalty, as_shaped, as_weights
from jaxreg.labels import from_signs
from jaxreg.linalg import dot
from jaxreg.operands import as_design
from jaxreg.precision import as_numbers, follows_input
from jaxreg.tracing import Array, detach, is_traced

__all__ = [
    "gaussian_log_likelihood",
    "logistic_loss",
    "multinomial_loss",
    "poisson_loss",
    "ridge_loss",
    "squared_error",
]

_RESPONSES: dict[Family, str] = {
    BINOMIAL: "labels in {0, 1} or {-1, 1}, or proportions",
    POISSON: "counts or rates, from 0 up",
    MULTINOMIAL: "each row's class as a column of coef, from 0",
}


def _penalised_loss(
    family: Family,
    coef: Any,
    X: Any,
    y: Any,
    weights: Any,
    lam: Any = 0.0,
    tikhonov: Any = None,
    offset: Any = None,
) -> Array:
    check_indexes(X=X, y=y, weights=weights, offset=offset)
    coef, X = in_column_order("coef", coef, column_names(X)), as_design(X)
    n, p = X.shape
    y = as_shaped("y", y, f"X has {n} rows", (n,), *[(n, None)] * family.is_quadratic)
    shape = (p, None) if family.is_joint else (p, *y.shape[1:])
    coef = as_shaped("coef", coef, f"X has {p} columns and y has shape {y.shape}", shape)
    lam = as_shaped("lam", lam, "it is one number", ())
    offset = np.zeros(n) if offset is None else as_shaped("offset", offset, f"X has {n} rows", (n,))
    weights, penalty = as_weights(weights, n), as_penalty(p, tikhonov=tikhonov)
    arguments = {"X": X, "y": y, "offset": offset, "coef": coef, "lam": lam}

    coef, y, counted = xp.reshape(coef, (p, -1)), xp.reshape(y, (n, -1)), weights[:, None] != 0
    # A row of weight zero is deleted, whatever it holds.
    X, y, offset = (xp.where(counted | xp.isfinite(a), a, 0) for a in (X, y, offset[:, None]))
    eta = dot(X, coef) + offset
    if family.is_joint:
        y = (y == xp.arange(coef.shape[1])[None]).astype(eta.dtype)
        is_admitted = y.any(1, keepdims=True)
    else:
        y = from_signs(y, counted)[0] if family.has_classes else y
        is_admitted = family.admits(y)
    is_valid = (weights >= 0).all() & (lam >= 0) & (is_admitted | ~counted).all()
    is_kept = counted | xp.isfinite(family.log_loss(detach(eta), detach(y)))
    eta, y = (xp.where(is_kept, array, 0) for array in (eta, y))
    total = dot(xp.asarray(weights), family.log_loss(eta, y)).sum()
    loss = total if family.is_quadratic else total / weights.sum()
    loss = (loss + lam * penalty.value(coef.T).sum()) * xp.where(is_valid, 1, np.nan)
    if not is_traced(loss) and not xp.isfinite(loss):
        refuse_bad_values(arguments | {"tikhonov": penalty.tikhonov}, weights)
        if not is_valid:
            raise ValueError(f"y must hold {_RESPONSES[family]}; recode it.")
    return loss


@follows_input
def squared_error(coef: Any, X: Any, y: Any, *, weights: Any = None) -> Array:
    """Σ wᵢ (xᵢᵀ coef − yᵢ)², also summed over targets if `coef` is (p, k) and y is (n, k).

    Examples:
        >>> print(jaxreg.losses.squared_error([2.0], [[1.0], [2.0]], [2.0, 1.0]))
        9.0
    """
    return _penalised_loss(GAUSSIAN, coef, X, y, weights)


@follows_input
def ridge_loss(
    coef: Any, X: Any, y: Any, lam: Any, tikhonov: Any = None, *, weights: Any = None
) -> Array:
    """The squared error plus λ ‖coef‖², or plus λ ‖L coef‖² with `tikhonov` = L (m, p).

    Examples:
        >>> print(jaxreg.losses.ridge_loss([2.0], [[1.0], [2.0]], [2.0, 1.0], 0.5))
        11.0
    """
    return _penalised_loss(GAUSSIAN, coef, X, y, weights, lam, tikhonov)


@follows_input
def logistic_loss(coef: Any, X: Any, y: Any, lam: Any = 0.0, *, weights: Any = None) -> Array:
    """The weighted mean of ln(1 + exp(−yᵢ xᵢᵀ coef)) for labels ±1, plus λ ‖coef‖².

    Labels 0 and 1 give the same value; y may also hold proportions.

    Examples:
        >>> print(jaxreg.losses.logistic_loss([0.0], [[1.0], [2.0]], [-1, 1]).round(4))
        0.6931
    """
    return _penalised_loss(BINOMIAL, coef, X, y, weights, lam)


@follows_input
def poisson_loss(
    coef: Any, X: Any, y: Any, lam: Any = 0.0, *, weights: Any = None, offset: Any = None
) -> Array:
    """The weighted mean of exp(ηᵢ) − yᵢηᵢ + ln yᵢ!, with η = X coef + offset, plus λ ‖coef‖².

    Examples:
        >>> print(jaxreg.losses.poisson_loss([0.0], [[1.0], [2.0]], [0, 2]).round(4))
        1.3466
    """
    return _penalised_loss(POISSON, coef, X, y, weights, lam, offset=offset)


@follows_input
def multinomial_loss(coef: Any, X: Any, y: Any, lam: Any = 0.0, *, weights: Any = None) -> Array:
    """The weighted mean of −ln softmax(xᵢᵀ coef)[yᵢ], plus λ ‖coef‖².

    `coef` is (p, k), and y holds classes from 0 to k − 1.

    Examples:
        >>> print(jaxreg.losses.multinomial_loss(np.zeros((1, 3)), [[1.0], [2.0]], [0, 2]).round(4))
        1.0986
    """
    return _penalised_loss(MULTINOMIAL, coef, X, y, weights, lam)


@follows_input
def gaussian_log_likelihood(
    coef: Any, sigma2: Any, X: Any, y: Any, *, weights: Any = None
) -> Array:
    """The log density of y if each yᵢ is Normal(xᵢᵀ coef, σ² / wᵢ). Rows of weight 0 do not count.

    Examples:
        >>> print(jaxreg.losses.gaussian_log_likelihood([1.0], 1.0, [[1.0]], [1.0]).round(4))
        -0.9189
    """
    sigma2 = as_shaped("sigma2", sigma2, "it is one number", ())
    if not is_traced(sigma2) and not sigma2 > 0:
        raise ValueError(f"sigma2 is {sigma2}; pass a positive variance.")
    error = _penalised_loss(GAUSSIAN, coef, X, y, weights)
    shape = as_numbers("y", y).shape
    weights = as_weights(weights, shape[0])
    log_variances = xp.log(2 * np.pi * sigma2 / xp.where(weights > 0, weights, 1))
    return -(math.prod(shape[1:]) * ((weights > 0) * log_variances).sum() + error / sigma2) / 2
