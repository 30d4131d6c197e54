import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, compilations, make_data
from scipy import stats

import jaxreg
from jaxreg import FitWarning, batching
from jaxreg.resampling import refits, threefry

X, Y = make_data()
WEIGHTS, CLUSTERS = 1.0 + np.arange(40) % 3, np.arange(40) // 4


@pytest.mark.parametrize("clusters", [None, CLUSTERS], ids=["rows", "clusters"])
def test_the_wild_bootstrap_has_the_robust_covariance(clusters):
    data = {"weights": WEIGHTS, "offset": X[:, 0] ** 2, "clusters": clusters}
    fit = jaxreg.ols(X, Y, cov_type="hc2" if clusters is None else "cluster", **data)
    found = jaxreg.bootstrap(fit, X, Y, 10_000, method="wild", **data)
    expected = fit.cov * (1 if clusters is None else 9 / 10 * 34 / 39)
    scale = np.sqrt(np.diag(expected))
    assert_allclose((found.cov - expected) / np.outer(scale, scale), 0, atol=0.06)
    assert_allclose((found.params.mean(axis=0) - fit.params) / scale, 0, atol=0.04)
    assert_allclose(found.stderr, found.params.std(axis=0, ddof=1))
    tails = [0.1, 0.9]
    if clusters is not None:  # the expanded percentile interval of 10 clusters
        tails = stats.norm.cdf(stats.t.ppf(tails, 9) * np.sqrt(10 / 9))
    assert_allclose(found.conf_int(0.8), np.quantile(found.params, tails, axis=0).T)


def test_pairs_are_refits_of_resampled_rows_with_the_same_penalty():
    # With three rows there are only ten resamples.
    x, y, options = np.array([0.0, 1, 3]), np.array([1.0, 0, 4]), {"penalty_factor": [2.0]}
    found = jaxreg.bootstrap(jaxreg.ridge(x, y, 0.5, **options), x, y, 5400).params
    draws = np.array(list(np.ndindex(3, 3, 3)))
    every = np.array([jaxreg.ridge(x[rows], y[rows], 0.5, **options).params for rows in draws])
    matches = np.abs(found[:, None] - every).max(axis=-1) < 1e-12
    assert matches.any(axis=1).all()
    assert_allclose(
        matches.mean(axis=0) * 27, (np.abs(every[:, None] - every).max(-1) < 1e-12).sum(0), 0.3
    )


def test_replicates_depend_only_on_the_seed(monkeypatch, x64):
    fit = jaxreg.ols(X, Y)
    first = jaxreg.bootstrap(fit, X, Y, 20, seed=3).params
    assert not np.allclose(jaxreg.bootstrap(fit, X, Y, 20, seed=4).params, first)
    monkeypatch.setattr(batching, "_CHUNK_NUMBERS", 20 * 840)
    monkeypatch.setattr(refits, "_CHUNK_SIZE", 7 * 40)
    assert_allclose(jaxreg.bootstrap(fit, X, Y, 60, seed=3).params[:20], first, rtol=1e-10)
    jitted = jax.jit(lambda key, y: jaxreg.bootstrap(fit, X, y, 40, seed=key).params)
    assert_allclose(jitted(jax.random.key(3), Y)[:20], first, rtol=1e-10)
    assert np.isnan(jitted(jax.random.key(3), Y[::-1])).all()


def test_failed_and_unidentified_replicates_are_nan_and_reported():
    X, y = make_data("logistic")
    with pytest.warns(FitWarning, match="of 200 replicates.*separated"):
        found = jaxreg.bootstrap(jaxreg.logistic(X, y), X, y, 200)
    is_failed = found.status == jaxreg.Status.SEPARATED
    assert 0 < is_failed.sum() < 100
    assert (np.isnan(found.params) == is_failed[:, None]).all()
    assert np.isfinite(found.stderr).all()

    X[:, 4] = np.arange(40) < 2
    with pytest.warns(FitWarning, match="rare category"):
        found = jaxreg.bootstrap(jaxreg.ols(X, Y), X, Y, 60)
    assert np.isnan(found.params).any(axis=0).tolist() == [False] * 5 + [True]


def test_bad_requests_are_named():
    X, y = make_data("logistic")
    for fit, options, message in [
        (jaxreg.logistic(X, y), {"method": "wild"}, 'use method="pairs"'),
        (jaxreg.ols(X, y), {"method": "block"}, "choose"),
        (jaxreg.ols(X, y), {"replicates": 0}, "from 2 up"),
        (jaxreg.ols(X, y, clusters=CLUSTERS), {}, "pass clusters= again"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxreg.bootstrap(fit, X, y, **options)


def run_under_jit(fit, X, y, replicates, seed=1, **options):
    resample = jax.jit(lambda key: jaxreg.bootstrap(fit, X, y, replicates, seed=key, **options))
    return resample(jax.random.key(seed))


@pytest.mark.parametrize("model", FITS)
def test_direct_refits_are_those_under_vmap(model, x64):
    """Some resamples miss the rare category, and only those need a basis of their own."""
    X, y = make_data(model, (7000, 20))
    X[:, 0], y[:2] = np.arange(7000) < 2, (0.3, 0.6)
    fit = FITS[model](X, y, 0.0)
    with pytest.warns(FitWarning, match="rank deficient"):
        found = jaxreg.bootstrap(fit, X, y, 12, seed=1)
    expected = run_under_jit(fit, X, y, 12)
    assert found.status.tolist() == expected.status.tolist()
    assert 0 < found.status.astype(bool).sum() < 6
    assert_allclose(found.params, expected.params, atol=1e-8)


def test_wild_chunks_are_the_refits_under_vmap(monkeypatch, x64):
    monkeypatch.setattr(refits, "_CHUNK_SIZE", 3 * 80)
    y, data = np.c_[Y + 1e3, Y**2], {"weights": WEIGHTS - 1, "offset": X[:, 0] ** 2}
    fit = jaxreg.ridge(X, y, np.array([0.5, 3.0]), standardize=True, **data)
    options = data | {"method": "wild", "clusters": CLUSTERS}
    result, expected = (
        jaxreg.bootstrap(fit, X, y, 8, seed=1, **options),
        run_under_jit(fit, X, y, 8, **options),
    )
    assert_allclose(result.params, expected.params, rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("ridge", {"lam": np.array([0.5, 3.0]), "penalty_factor": np.arange(5.0)}),
        ("ridge", {"lam": 2.0, "tikhonov": np.diff(np.eye(5), axis=0), "intercept": False}),
        ("ridge", {"lam": 2.0, "standardize": True}),
        ("logistic", {"lam": 0.1}),
        ("logistic", {"lam": 0.1, "standardize": True}),
    ],
)
def test_pairs_equal_separate_weighted_fits(model, options):
    X, y = make_data(model)
    y, data = np.c_[y + 1e3, y**2] if model == "ridge" else y, {"offset": np.sin(X[:, 0])}
    weights, fit_model = WEIGHTS - 1, getattr(jaxreg, model)
    fit = fit_model(X, y, weights=weights, **data, **options)
    result = jaxreg.bootstrap(fit, X, y, 5, seed=2, weights=weights, **data)
    counted = np.flatnonzero(weights)
    for index, params in enumerate(result.params):
        key = jax.random.fold_in(jax.random.key(2), index)
        rows = counted[jax.random.randint(key, (40,), 0, len(counted), np.int32)[: len(counted)]]
        drawn = weights * np.bincount(rows, minlength=40)
        assert_allclose(params, fit_model(X, y, weights=drawn, **data, **options).params, 1e-8)


@pytest.mark.parametrize("limit", [1, 2, 7, 40_000, 2**16, 2**16 + 1, 2**31 - 1])
def test_numpy_draws_equal_those_of_jax(limit):
    key = jax.random.key(2**31 - 5)
    keys = threefry.fold_in(np.asarray(jax.random.key_data(key))[None], np.arange(3))[0]
    for index, draws in enumerate(threefry.draw_integers(keys, 40_000, limit)):
        expected = jax.random.randint(jax.random.fold_in(key, index), (40_000,), 0, limit, np.int32)
        assert (draws == np.asarray(expected)).all()


def test_every_kind_of_seed_is_accepted(x64):
    fit = jaxreg.ols(X, Y)

    def resample(seed):
        return np.asarray(jaxreg.bootstrap(fit, X, Y, 4, seed=seed).params)

    for seed in (3, -3, 2**40):
        assert_allclose(resample(jax.random.key(seed)), resample(seed))
        assert_allclose(resample(jax.random.PRNGKey(seed)), resample(seed))
    assert np.ptp(resample(jax.random.key(3, impl="rbg")), axis=0).all()


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize("clusters", [None, np.arange(53) // 3])
def test_concrete_data_compiles_nothing(clusters):
    X, y = make_data(shape=(53, 4))
    X[:, 3] = np.arange(53) < 2  # some resamples are rank deficient
    with compilations() as compiled:
        for fit, response, method in [
            (jaxreg.ols(X, y), y, "pairs"),
            (jaxreg.ols(X, y), y, "wild"),
            (jaxreg.logistic(X, y > 0, 0.1), y > 0, "pairs"),
            (jaxreg.logistic(X, np.arange(53) % 3, 0.1), np.arange(53) % 3, "pairs"),
        ]:
            result = jaxreg.bootstrap(fit, X, response, 30, method=method, clusters=clusters)
            assert result.params.shape == (30, *fit.params.shape)
            for statistic in (result.stderr, result.cov, result.conf_int(allow_bias=True)):
                assert np.isfinite(statistic).all()
    assert not compiled


@pytest.mark.parametrize("method", ["pairs", "wild"])
def test_memory_does_not_grow_with_replicates(method, monkeypatch):
    monkeypatch.setattr(refits, "_CHUNK_SIZE", 20 * 2000)
    X, y = make_data(shape=(2000, 3))
    fit, peaks = jaxreg.ols(X, y), []
    for replicates in (40, 400):
        tracemalloc.start()
        jaxreg.bootstrap(fit, X, y, replicates, method=method)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
