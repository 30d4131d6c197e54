"""Memory-mapped X gives the results of an array, and is never loaded."""

import tracemalloc

import jax
import numpy as np
import pytest
from reference import error, make_data

import jaxreg
from jaxreg.sklearn import Ridge

SHAPE, LAMS = (66_000, 64), np.logspace(0, -6, 8)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    X, y = make_data("logistic", SHAPE)
    X[:, 0] += 1e6
    file = tmp_path_factory.mktemp("mapped") / "X.npy"
    np.save(file, X)
    return np.load(file, mmap_mode="r"), X, y


CALLS = {
    "ols": lambda X, y: jaxreg.ols(X, y, cov_type="hc3").stderr,
    "logistic": lambda X, y: jaxreg.logistic(X, y).stderr,
    "path": lambda X, y: jaxreg.logistic_path(X, y, LAMS).predict(X),
    "loo": lambda X, y: jaxreg.ridge_cv(X, y).scores,
    "folds": lambda X, y: jaxreg.ridge_cv(X, y, cv=3).scores,
    "estimator": lambda X, y: Ridge().fit(X, y).coef_,
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_those_of_the_array(data, name):
    mapped, X, y = data
    assert error(CALLS[name](mapped, y), CALLS[name](X, y)) < 1e-7


def test_memory_does_not_follow_the_file(tmp_path, monkeypatch):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (200_000, 100))
    rng = np.random.default_rng(0)
    rng.standard_normal(dtype=np.float32, out=X)
    y = X[:, 0] + rng.logistic(size=len(X)) > 0
    monkeypatch.setattr(jaxreg.blocks, "has_accelerator", lambda: False)  # for small blocks
    tracemalloc.start()
    fit = jaxreg.logistic(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes
    assert np.abs((y - fit.predict(X)) @ X).max() < 1e-6


def test_a_transformation_keeps_the_digits_of_an_offset_column(data, bound):
    mapped, X, y = data
    coef = jax.jit(lambda y: jaxreg.ridge(mapped, y, 1.0).coef)(y)
    assert error(coef, jaxreg.ridge(X, y, 1.0).coef) < bound


def test_vmap_over_weights(data, x64):
    mapped, X, y = data
    weights = np.random.default_rng(0).random((2, len(y)))
    actual = jax.vmap(lambda w: jaxreg.ridge(mapped, y, 1.0, weights=w).coef)(weights)
    for coef, own in zip(actual, weights, strict=True):
        assert error(coef, jaxreg.ridge(X, y, 1.0, weights=own).coef) < 1e-7


def test_a_bad_row_is_named_unless_its_weight_is_zero(data, tmp_path):
    _, X, y = data
    mapped = np.memmap(tmp_path / "X", np.float64, "w+", shape=SHAPE, order="F")
    mapped[:] = X
    mapped[60_000, 7] = np.inf
    with pytest.raises(ValueError, match="infinite in row 60000, column 7"):
        jaxreg.logistic(mapped, y)
    weights = 1.0 * (np.arange(len(y)) != 60_000)
    found, expected = (jaxreg.logistic(each, y, weights=weights) for each in (mapped, X))
    assert error(found.coef, expected.coef) < 1e-9


def test_a_wide_file(tmp_path):
    X, y = make_data("ridge", (70, 61_000))
    np.save(tmp_path / "X.npy", X)
    found, expected = (jaxreg.ridge_cv(each, y) for each in (np.load(tmp_path / "X.npy", "r"), X))
    assert error(found.scores, expected.scores) < 1e-8
    assert error(found.fit.coef, expected.fit.coef) < 1e-6
