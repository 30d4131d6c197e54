"""Concrete data on a CPU compiles nothing, and a call leaves the process as it found it."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import FITS, LAMS, PATHS, compilations, error, logistic_error, make_data
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

import jaxreg
from jaxreg import formula, limits, stream, threads
from jaxreg import sklearn as estimators

ROBUST = jaxreg.Family(lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2))


def read_inference(fit, X):
    return str(fit.summary()), fit.cov, fit.aic, fit.conf_int(), fit.predict_interval(X)


def fit_dependent_columns(X, y):
    with pytest.warns(jaxreg.FitWarning, match="rank deficient"):
        return jaxreg.ols(np.c_[X, X[:, 0]], y).stderr


def refuse_separation(X, y):
    with pytest.raises(jaxreg.SeparationError):
        jaxreg.logistic(X, X[:, 0] > np.median(X[:, 0]))


def refuse_nonconvex_loss(X, y):
    with pytest.raises(jaxreg.FitError, match="convex"):
        jaxreg.glm(X, y, lambda eta, y: jnp.log1p((eta - y) ** 2))


def make_classes(y, count):
    return np.argsort(np.argsort(y + np.cos(np.arange(len(y))) * 9)) * count // len(y)


def make_frame(X, y):
    return pd.DataFrame({"x": X[:, 0], "g": np.arange(len(y)) % 3, "y": y})


CALLS = {
    "ols": lambda X, y: read_inference(jaxreg.ols(X, y), X),
    "robust": lambda X, y: read_inference(jaxreg.ols(X, y, cov_type="hc3"), X),
    "clusters": lambda X, y: read_inference(jaxreg.ols(X, y, clusters=np.arange(len(y)) % 9), X),
    "tikhonov": lambda X, y: jaxreg.ridge(X, y, 1, tikhonov=jaxreg.difference_operator(X.shape[1])),
    "wide": lambda X, y: jaxreg.logistic_path(X.T, np.arange(X.shape[1]) % 2, LAMS[:2]),
    "dependent": fit_dependent_columns,
    "logistic": lambda X, y: read_inference(jaxreg.logistic(X, make_classes(y, 2)), X),
    "multinomial": lambda X, y: read_inference(jaxreg.logistic(X, make_classes(y, X.shape[1])), X),
    "poisson": lambda X, y: read_inference(jaxreg.glm(X, make_classes(y, 7), "poisson"), X),
    "own_loss": lambda X, y: read_inference(jaxreg.glm(X, y, ROBUST), X),
    "firth": lambda X, y: jaxreg.logistic(X, y > 3, firth=True).stderr,
    "separated": refuse_separation,
    "not_convex": refuse_nonconvex_loss,
    "ridge_path": lambda X, y: jaxreg.ridge_path(X, y, LAMS).edf,
    "logistic_path": lambda X, y: jaxreg.logistic_path(X, y > 3, LAMS, edf=True).residual_norm,
    "ridge_cv": lambda X, y: [jaxreg.ridge_cv(X, y, cv=cv) for cv in ("loo", "evidence", 3)],
    "logistic_cv": lambda X, y: [jaxreg.logistic_cv(X, y > 3, cv=cv) for cv in ("alo", 3)],
    "tune": lambda X, y: jaxreg.tune(X, y, np.arange(X.shape[1]) % 2),
    "diagnose": lambda X, y: str(jaxreg.diagnose(jaxreg.ols(X, y), X, y)),
    "bootstrap": lambda X, y: jaxreg.bootstrap(jaxreg.ols(X, y), X, y, 9).conf_int(),
    "profile": lambda X, y: jaxreg.profile_conf_int(jaxreg.logistic(X, y > 3), X, y > 3),
    "anova": lambda X, y: jaxreg.anova(jaxreg.ols(X[:, :1], y), jaxreg.ols(X, y)),
    "losses": lambda X, y: jaxreg.losses.logistic_loss(X[0], X, y > 3),
    "sparse": lambda X, y: (
        jaxreg.ridge(sparse.kron(sparse.eye_array(30), X), np.tile(y, 30), 1).stderr
    ),
    "stream": lambda X, y: stream.logistic(lambda: [(X, y > 3)], cov_type="hc1").stderr,
    "stream_cv": lambda X, y: stream.ridge_cv(lambda: [(X, y)]),
    "formula": lambda X, y: formula.ols("y ~ bs(x, df=4) + C(g)", make_frame(X, y)).summary(),
    "estimator": lambda X, y: estimators.LogisticRegressionCV().fit(X, y > 3).predict_proba(X),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_compiles_nothing(name):
    with compilations() as seen:
        for shape in ((83, 3), (101, 4)):
            X, y = make_data(shape=shape)
            X.flags.writeable = y.flags.writeable = False
            CALLS[name](X, y)
    assert not seen


@pytest.mark.parametrize("model", FITS)
def test_jax_arrays_compile_nothing_and_give_jax_arrays(model, bound):
    X, y = jax.device_put(make_data(model, (67, 3)))
    with compilations() as seen:
        fit, path = FITS[model](X, y, 0.0), PATHS[model](X, y, LAMS)
        results = fit.params, fit.stderr, fit.pvalue, fit.conf_int(), fit.aic, fit.predict(X)
        results += path.params, path.predict(X), path[0].coef
        str(fit.summary())
    assert not seen
    assert all(isinstance(array, jax.Array) and array.dtype == X.dtype for array in results)


def test_any_jax_argument_gives_jax_results(x64):
    X, y = make_data("logistic")
    assert isinstance(jaxreg.logistic(X, jnp.asarray(y)).coef, jax.Array)


@pytest.mark.parametrize("lam", [0.1, jnp.asarray(0.1)], ids=["numpy", "jax"])
def test_results_do_not_read_arguments_after_the_call(lam):
    X, y = make_data(shape=(20_000, 60))
    factor, lams = np.ones(60), np.array([0.1, 1.0])
    fit = jaxreg.ridge(X, y, lam, penalty_factor=factor)
    path = jaxreg.ridge_path(X, y, lams, penalty_factor=factor, tol=lam)
    expected = fit.intercept + X @ np.asarray(fit.coef), np.array(path.penalty_norm)
    predictions = fit.predict(X)
    for array in (X, y, factor, lams):
        array[:] = np.nan
    assert error(predictions, expected[0]) < 1e-5
    assert_array_equal(path.penalty_norm, expected[1])
    assert_allclose(path.lams, [0.1, 1.0])


def test_results_have_the_same_bits_whatever_ran_before():
    X, y = make_data("logistic", (9000, 70))
    first = jaxreg.logistic_cv(X, y, LAMS, 3)
    jaxreg.ridge_cv(X[:500], y[:500])
    second = jaxreg.logistic_cv(X.copy(), y, LAMS, 3)
    for actual, expected in zip(*map(jax.tree.leaves, (second, first)), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("scale", [1, 30])
def test_float32_steps_leave_float64_accuracy(scale):
    """With `scale` 30 the columns are so correlated that float32 stalls early."""
    X, y = make_data("logistic", (9000, 70))
    X = X + (scale - 1) * X[:, :1]
    lams = np.logspace(0, -7, 20)
    path = jaxreg.logistic_path(X, y, lams)
    for lam, params in zip(lams, path.params, strict=True):
        assert logistic_error(X, y, lam, params) < 1e-7


def test_blas_limit_is_read_at_each_call_and_restored(monkeypatch):
    X, y = make_data(shape=(20_000, 60))
    pools, get_pool = [], threads._get_pool
    monkeypatch.setattr(threads, "_get_pool", lambda: pools.append(1) or get_pool())
    for limit in (2, 1, 2):
        with threadpool_limits(limit, "blas"):
            pools.clear()
            before = threadpool_info()
            jaxreg.ols(X, y)
            assert bool(pools) == (limit == 2)
            assert threadpool_info() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_child_fits_or_gets_an_error():
    script = """
        import os, signal, jax, jaxreg, numpy as np
        X = np.random.default_rng(0).normal(size=(20_000, 60))
        y, on_device = X[:, 0] + np.cos(np.arange(len(X))) > 0, jax.numpy.ones((9, 2)) * 2
        expected = jaxreg.logistic(X, y).coef
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(100)
        assert (jaxreg.logistic(X, y).coef == expected).all()
        try:
            jaxreg.ridge(on_device, np.arange(9), 1.0)
        except RuntimeError as error:
            os._exit("forkserver" not in str(error))
        os._exit(1)
    """
    child = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job/step",
            {"slurm/job/memory.max": "1000", "slurm/job/step/memory.max": "max"},
        ),
        ("3:cpu:/\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": "1000"}),
        ("0::/host/path", {"memory.max": "1000"}),
    ],
)
def test_memory_limit_is_found_in_nested_cgroups(membership, files, tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator has its own limit")
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert limits.memory() == 1000
