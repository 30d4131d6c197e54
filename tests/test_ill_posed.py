"""The default grid skips spurious minima of ill-posed problems, and only those."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg

SIZE, DRAW_COUNT = 64, 100
POINTS = (np.arange(SIZE) + 0.5) / SIZE


def make_problem(name):
    """Return the matrix and the solution of a first-kind integral equation."""
    if name == "shaw":
        angles = np.pi * (POINTS - 0.5)
        cosines, sines = np.cos(angles), np.sin(angles)
        X = np.pi / SIZE * ((cosines[:, None] + cosines) * np.sinc(sines[:, None] + sines)) ** 2
        return X, 2 * np.exp(-6 * (angles - 0.8) ** 2) + np.exp(-2 * (angles + 0.5) ** 2)
    if name == "baart":
        angles = np.pi * POINTS
        return np.pi / SIZE * np.exp(angles[:, None] / 2 * np.cos(angles)), np.sin(angles)
    if name == "phillips":
        points = 12 * POINTS - 6
        distances = np.abs(points[:, None] - np.r_[points, 0]).clip(max=3)
        values = 1 + np.cos(np.pi * distances / 3)
        return 12 / SIZE * values[:, :-1], values[:, -1]
    return np.exp(-(((POINTS[:, None] - POINTS) / 0.05) ** 2)), np.sin(7 * POINTS)


def sample_targets(X, coef):
    return (X @ coef)[:, None] + 1e-3 * np.random.default_rng(0).normal(size=(SIZE, DRAW_COUNT))


@pytest.mark.parametrize("name", ["shaw", "baart", "phillips", "blur"])
@pytest.mark.parametrize(("cv", "order"), [("gcv", 0), ("loo", 0), ("gcv", 1), (5, 0)])
def test_spurious_minima_are_rare(name, cv, order):
    X, expected = make_problem(name)
    options = {"tikhonov": jaxreg.difference_operator(SIZE, order=order)} if order else {}
    Y = sample_targets(X, expected)
    best = jaxreg.ridge_cv(X, Y, cv=cv, per_target=True, intercept=False, **options)
    errors = np.linalg.norm(best.fit.coef.T - expected, axis=1) / np.linalg.norm(expected)
    assert (errors > 0.5).sum() <= 3
    assert (best.lam_1se >= best.lam).all()


def test_streams_and_jit_skip_the_same_minimum(x64):
    X, expected = make_problem("shaw")
    Y, options = sample_targets(X, expected), {"cv": "gcv", "intercept": False, "inference": False}
    best = jaxreg.ridge_cv(X, Y, per_target=True, **options)
    y = Y[:, best.scores.argmin(axis=0).argmin()]
    best = jaxreg.ridge_cv(X, y, **options)
    assert best.lam > 1e6 * best.lams[best.scores.argmin()]
    streamed = jaxreg.stream.ridge_cv(lambda: [(X[:30], y[:30]), (X[30:], y[30:])], **options)
    compiled = jax.jit(lambda X, y: jaxreg.ridge_cv(X, y, **options).lam)(X, y)
    assert_allclose(np.log10([streamed.lam, compiled]), np.log10(best.lam), atol=0.5)


def test_columns_of_unequal_scale_keep_the_global_minimum():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(SIZE, 10))
    Y = X @ rng.normal(0, 0.2, (10, DRAW_COUNT)) + rng.normal(size=(SIZE, DRAW_COUNT))
    best = jaxreg.ridge_cv(X * np.geomspace(1e-3, 1e3, 10), Y, per_target=True)
    distance = np.abs(np.log(best.lam / best.lams[best.scores.argmin(axis=0)]))
    assert (distance <= 1.001 * np.log(best.lams[1] / best.lams[0])).all()


def test_matrix_free_grid_extends_while_the_score_falls():
    rng = np.random.default_rng(0)
    X = sparse.random_array((6000, 1510), density=0.005, rng=rng, format="csr")
    y = X @ rng.normal(size=1510) + 1e-4 * rng.normal(size=6000)
    assert jaxreg.ridge_cv(X, y, cv=3, inference=False).scores.min() < 1e-7
