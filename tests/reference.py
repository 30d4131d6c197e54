"""Test data, and reference fits that share no code with jaxreg.

Each new shape compiles anew, so the tests draw on a few.
"""

from contextlib import contextmanager
from pathlib import Path

import jax
import mpmath
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxreg

SHARED = Path(__file__).parents[2] / "shared" / "reference"
TALL, WIDE = (40, 5), (10, 16)
LAMS = np.array([1e-2, 10.0, 1e-6, 1e-2, 1e4, 1e-4, 1.0, 0.3, 1e-3, 1e-9])
FITS = {"ridge": jaxreg.ridge, "logistic": jaxreg.logistic}
PATHS = {"ridge": jaxreg.ridge_path, "logistic": jaxreg.logistic_path}


def make_data(model="ridge", shape=TALL, seed=0):
    """Correlated, unequally scaled, uncentred columns, and a response that fits `model`."""
    rng = np.random.default_rng(seed)
    n, p = shape
    Z = rng.normal(size=shape) + 0.7 * rng.normal(size=(n, 1))
    eta = Z @ rng.normal(size=p) / p**0.5
    X = (Z + rng.normal(size=p)) * np.geomspace(0.3, 5, p)
    if model == "ridge":
        return X, 3 + eta + rng.normal(size=n)
    y = (rng.random(n) < expit(eta)).astype(float)
    y[:2] = 0, 1
    return X, y


def error(found, expected):
    """The largest relative 2-norm error along the last axis."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert found.shape == expected.shape
    return np.max(np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def _mp(array):
    return np.vectorize(mpmath.mpf, otypes=[object])(np.asarray(array, float))


@mpmath.workdps(150)
def exact(
    model,
    X,
    y,
    lam,
    weights=None,
    offset=None,
    intercept=True,
    standardize=False,
    penalty_factor=None,
    tikhonov=None,
    rounded=True,
):
    """(intercept, coef) at 150 digits. A vanishing extra ridge picks the fit of least norm."""
    n, p = np.shape(X)
    X, y, w = _mp(X), _mp(y), _mp(np.ones(n) if weights is None else weights)
    offset = _mp(np.zeros(n) if offset is None else offset)
    if tikhonov is None:
        P = np.diag(_mp(np.ones(p) if penalty_factor is None else penalty_factor))
    else:
        P = _mp(tikhonov).T @ _mp(tikhonov)
    if standardize:
        scale = (w @ (X - w @ X / w.sum()) ** 2 / w.sum()) ** 0.5
        P = P * np.outer(scale, scale)
    penalty = _mp(np.zeros((p + 1, p + 1)))
    penalty[1:, 1:] = 2 * mpmath.mpf(float(lam)) * P + _mp(np.eye(p)) * mpmath.mpf(10) ** -80
    penalty[0, 0] = mpmath.mpf(not intercept)
    A = np.column_stack([_mp(np.full(n, intercept)), X])
    exp, log1p = np.frompyfunc(mpmath.exp, 1, 1), np.frompyfunc(mpmath.log1p, 1, 1)

    def derivatives(params):
        eta = A @ params + offset
        if model == "ridge":
            loss, score, curvature = w * (eta - y) ** 2, 2 * w * (eta - y), 2 * w
        else:
            mean, share = 1 / (1 + exp(-eta)), w / w.sum()
            loss, score, curvature = (
                share * (log1p(exp(eta)) - y * eta),
                share * (mean - y),
                share * mean * (1 - mean),
            )
        return loss.sum() + params @ penalty @ params / 2, A.T @ score + penalty @ params, curvature

    params = _mp(np.zeros(p + 1))
    for _ in range(300):
        value, gradient, curvature = derivatives(params)
        hessian = mpmath.matrix(((A.T * curvature) @ A + penalty).tolist())
        step = np.array(list(mpmath.lu_solve(hessian, mpmath.matrix(gradient.tolist()))))
        if model == "ridge" or abs(A @ step).max() < 1e-15:
            params = (params - step).astype(float if rounded else object)
            return params[0], params[1:]
        while derivatives(params - step)[0] > value:
            step = step / 2
        params = params - step
    raise AssertionError("the reference did not converge")


@mpmath.workdps(250)
def exact_stderr(model, X, y, weights):
    """The unpenalised params, and their classical standard errors."""
    # Powers of two rescale exactly, and keep the columns clear of `exact`'s vanishing ridge.
    units = 2.0 ** np.round(np.log2(np.r_[1, np.std(X, axis=0)]))
    A, w = _mp(np.column_stack([np.ones(len(X)), X]) / units), _mp(weights)
    params = np.append(*exact(model, X / units[1:], y, 0.0, weights, rounded=False))
    if model == "ridge":
        w = w / (w @ (_mp(y) - A @ params) ** 2 / (len(y) - len(params)))
    else:
        w = w / (2 * np.frompyfunc(mpmath.cosh, 1, 1)(A @ params / 2)) ** 2
    cov = np.array((mpmath.matrix(((A.T * w) @ A).tolist()) ** -1).tolist())
    return params.astype(float) / units, np.sqrt(np.diag(cov).astype(float)) / units


def exact_coefs(model, X, y, lams, **options):
    return np.array([exact(model, X, y, lam, **options)[1] for lam in lams])


def logistic_error(X, y, lam, params):
    """The relative error in the coefficients, by one exact Newton step. For large problems."""
    A = np.column_stack([np.ones(len(X)), X])
    penalty, eta = np.r_[0, np.full(X.shape[1], 2 * lam)], A @ params
    hessian = (A.T * (expit(eta) * expit(-eta))) @ A / len(y) + np.diag(penalty)
    score = np.where(y > 0, -expit(-eta), expit(eta))
    step = np.linalg.solve(hessian, A.T @ score / len(y) + penalty * params)
    return np.linalg.norm(step[1:]) / np.linalg.norm(params[1:])


def make_table(n=60):
    """Numbers, categories, and a response of each kind. The values need no random generator."""
    i = np.arange(n)
    x, z = np.round(2 + np.sin(i * 1.7) + i / n, 3), np.round(np.cos(i * i * 0.37), 3)
    g, noise = np.array(["b", "a", "None"])[i * i % 7 % 3], np.sin(i**3 * 0.11)
    eta = x - 2.5 + z / 2 + (g == "a")
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": g,
            "k": i % 4 + 1,
            "y": np.round(eta + noise, 3),
            "sick": np.where(eta + 2.5 * noise > 0.3, "yes", "no"),
            "count": np.round(np.exp(1 + eta / 2 + noise / 2)).astype(int),
        }
    )


@contextmanager
def compilations():
    seen = []

    def listen(event, *args, **kwargs):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
