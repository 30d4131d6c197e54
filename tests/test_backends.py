"""One set of conformance tests for the NumPy and the JAX backend. Every input is read-only."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose, assert_array_equal
from reference import TALL, WIDE, compilations, error, exact, make_data
from scipy import sparse

import jaxreg
from jaxreg import family, lapack
from jaxreg.backend import modes, xp
from jaxreg.backend.control_flow import fori_loop, map_sequential, map_vectorized, scan, while_loop
from jaxreg.families import BINOMIAL, MULTINOMIAL, POISSON

LAMS = np.array([1.0, 1e-3, 0.03])


def freeze(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


@pytest.fixture(params=["numpy", "jax"])
def run(request):
    """Call a function of arrays directly, or compiled with XLA's optimizations, as users have."""

    def call(function, *arrays):
        arrays = jax.device_put(list(map(freeze, arrays)))
        if request.param == "jax":
            return jax.jit(function)(*arrays)
        with compilations() as seen:
            result = function(*arrays)
        assert not seen
        return result

    jax.config.update("jax_disable_most_optimizations", False)
    yield call
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.parametrize(
    ("model", "shape", "is_singular", "bound"),
    [("ridge", TALL, True, False), ("ridge", WIDE, False, True), ("logistic", TALL, False, False)],
    indirect=["bound"],
)
def test_paths_reach_the_promised_accuracy_in_the_working_dtype(
    run, bound, model, shape, is_singular
):
    X, y = make_data(model, shape)
    X[:, 3] = 2 * X[:, 1] if is_singular else X[:, 3]
    weights = np.arange(len(y)) % 3 / 2
    fit_path = getattr(jaxreg, f"{model}_path")
    path = run(lambda X, y, w: fit_path(X, y, LAMS, weights=w, standardize=True), X, y, weights)
    expected = [exact(model, X, y, lam, weights, standardize=True)[1] for lam in LAMS]
    assert error(path.coef, expected) < bound
    for leaf in (leaf for leaf in jax.tree.leaves(path) if hasattr(leaf, "dtype")):
        assert isinstance(leaf, jax.Array)
        assert leaf.dtype.kind != "f" or leaf.dtype == modes.working_dtype()
    assert path.status.dtype == np.int32


@pytest.mark.parametrize(
    ("name", "bound"), [("poisson", False), ("multinomial", True)], indirect=["bound"]
)
def test_single_fits_agree_with_float64_numpy(run, bound, name):
    X, y = make_data("logistic", (120, 4))
    y = y + (np.arange(len(y)) % 3 == 0)
    options = {"classes": (0, 1, 2)} if name == "multinomial" else {}

    def fit(X, y):
        result = jaxreg.glm(X, y, name, cov_type="hc1", **options)
        return result.coef, result.loglik, result.cov

    for actual, expected in zip(run(fit, X, y), fit(freeze(X), freeze(y)), strict=True):
        assert actual.dtype == modes.working_dtype()
        assert error(np.nan_to_num(actual).ravel(), np.nan_to_num(expected).ravel()) < bound


@contextmanager
def use_accelerator_route(monkeypatch):
    """Send every array to JAX, as a large one is if there is an accelerator."""
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(modes, "_MIN_ACCELERATOR_SIZE", 1000)
        with compilations() as seen:
            yield
    assert seen


@pytest.mark.parametrize("model", ["ridge", "logistic"])
def test_accelerator_route_matches_numpy(model, monkeypatch):
    X, y = map(freeze, make_data(model, (7000, 40)))
    choose, lams = getattr(jaxreg, f"{model}_cv"), np.r_[1e-6, 1e-3, 0.3, 10, 1e6]
    expected = choose(X, y, lams, 3)
    with use_accelerator_route(monkeypatch):
        monkeypatch.setattr(jaxreg.host, "_blocks", None)
        for data in (X, sparse.csr_array(X)):
            actual = choose(data, y, lams, 3)
            assert type(actual.scores) is np.ndarray
            assert error(actual.scores, expected.scores) < 1e-6
            assert error(actual.fit.stderr, expected.fit.stderr) < 1e-6


def test_compiled_sparse_solver_matches_scipy_products(monkeypatch):
    rng = np.random.default_rng(0)
    X = sparse.random_array((1600, 1700), density=0.004, rng=rng, format="csr")
    y = X @ rng.normal(size=1700) + rng.logistic(size=1600) > 0
    with compilations() as seen:
        expected = jaxreg.logistic_path(X, y, LAMS)
        assert not seen
        monkeypatch.setattr(jaxreg.solvers.tasks, "_MIN_COMPILED_SPARSE_WORK", 0)
        actual = jaxreg.logistic_path(X, y, LAMS)
        assert seen
    assert error(actual.coef, expected.coef) < 1e-6


VECTOR, MATRIX = np.array([3.0, -1, 3, 0.5]), np.arange(12.0).reshape(4, 3) ** 2 % 7
INDEX = np.array([2, 0, 2, 1])
DEFINITE = MATRIX.T @ MATRIX
OPERATIONS = {
    "where": lambda v, m, i: (xp.where(v > 0, 1, np.nan), xp.where(v[0] > 0, v[1], 0)),
    "pad": lambda v, m, i: (xp.pad(v, (1, 0), constant_values=2), xp.pad(m, ((0, 2), (1, 0)))),
    "constructors": lambda v, m, i: (xp.zeros(2), xp.eye(2), xp.full(2, 0.5), xp.diag(v)),
    "broadcast": lambda v, m, i: (xp.broadcast_to(v, (1, 4)), xp.broadcast_to(v, (2, 4))),
    "ties": lambda v, m, i: (xp.argsort(v), xp.find_largest(v, 3)),
    "segments": lambda v, m, i: (xp.sum_segments(v, i, 3), xp.sum_segments(m, i, 4)),
    "at": lambda v, m, i: (xp.at(v)[i].add(v), xp.at(m)[1:, 0].set(9)),
    "while": lambda v, m, i: while_loop(lambda a: a[0] < 20, lambda a: 2 * a, v),
    "fori": lambda v, m, i: fori_loop(3, lambda index, a: a + m[:, index], v),
    "scan": lambda v, m, i: scan(lambda a, b: (a + b[0], a * b[1]), v[0], (v, m)),
    "map": lambda v, m, i: (map_sequential(xp.cumsum, m), map_vectorized(xp.maximum, v, m)),
    "cholesky": lambda v, m, i: lapack.cholesky_solve(lapack.cholesky(m.T @ m), m),
    "indefinite": lambda v, m, i: lapack.cholesky(-m.T @ m).diagonal(),
    "singular": lambda v, m, i: xp.isfinite(lapack.invert_upper(xp.diag(v - 0.5))).all(),
    "eigh": lambda v, m, i: (lapack.eigh(m.T @ m)[1], lapack.eigh(np.nan * m[:3])[1]),
    "svd": lambda v, m, i: lapack.singular_values(xp.at(m)[0, 0].set(np.inf)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_has_the_semantics_of_jax(name, bound):
    dtype = modes.working_dtype()
    arrays = freeze(VECTOR.astype(dtype)), freeze(MATRIX.astype(dtype)), freeze(INDEX)
    with np.errstate(all="ignore"):
        results = OPERATIONS[name](*arrays), jax.jit(OPERATIONS[name])(*arrays)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert isinstance(actual, np.ndarray | np.generic)
        assert actual.shape == expected.shape
        assert actual.dtype.kind == "i" or actual.dtype == expected.dtype
        assert_allclose(actual, expected, rtol=bound)


LOSSES = {
    "binomial": BINOMIAL,
    "poisson": POISSON,
    "logaddexp": jaxreg.Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta),
    "mixed": jaxreg.Family(lambda eta, y: jnp.tanh(eta) ** 2 + jnp.clip(eta - y, -1, 2) ** 3 * 1),
    "compiled": jaxreg.Family(lambda eta, y: -log_ndtr((2 * y - 1) * eta)),
    "vector": jaxreg.Family(lambda eta, y: jnp.sum((eta - y * jnp.arange(3)) ** 4)),
}


@pytest.mark.parametrize("row_count", [0, 7, 50_001])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_derivatives_in_numpy_equal_those_in_jax(name, row_count, bound):
    rng, dtype = np.random.default_rng(0), modes.working_dtype()
    eta = freeze(rng.normal(0, 2, (3, row_count)).astype(dtype))
    y = freeze(rng.integers(2, size=(1, row_count)).astype(dtype))
    expected = jax.jit(LOSSES[name].differentiate)(eta, y)
    for actual, reference in zip(LOSSES[name].differentiate(eta, y), expected, strict=True):
        assert (type(actual), actual.dtype, actual.shape) == (np.ndarray, dtype, eta.shape)
        assert_allclose(actual, reference, rtol=bound, atol=bound / 100)


@pytest.mark.parametrize(("shape", "axis"), [((5, 3), -1), ((2, 11, 9000), 1), ((4, 6), 0)])
def test_multinomial_derivatives_hold_for_any_class_count_and_axis(shape, axis, x64):
    rng = np.random.default_rng(0)
    eta, change, noise = (freeze(rng.normal(0, 9, shape)) for _ in range(3))
    y = freeze(1.0 * (noise == noise.max(axis, keepdims=True)))

    def differentiate(eta, y, change):
        product = MULTINOMIAL.linearize_score(eta, y, axis)(change)
        return *MULTINOMIAL.differentiate(eta, y, axis=axis), product

    results = differentiate(eta, y, change), jax.jit(differentiate)(eta, y, change)
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-13)


def test_binomial_derivatives_keep_their_digits_in_the_tails(x64):
    eta = np.array([-700.0, -40, 0, 40, 700])
    value, score, curvature = BINOMIAL.differentiate(eta, 1.0 * (eta > 0))
    tail = np.exp(-np.abs(eta))
    assert_allclose(value, np.log1p(tail), rtol=1e-14)
    assert_allclose(np.abs(score), tail / (1 + tail), rtol=1e-14)
    assert_allclose(curvature, tail / (1 + tail) ** 2, rtol=1e-14)


def test_a_loss_is_traced_once_for_all_shapes(monkeypatch):
    traces, differentiate = [], family._differentiate
    monkeypatch.setattr(family, "_differentiate", lambda *a: traces.append(1) or differentiate(*a))
    coefs = [jaxreg.logistic(*make_data("logistic", (n, n // 20)), 0.1).coef for n in (40, 61, 99)]
    assert_array_equal(list(map(len, coefs)), [2, 3, 4])
    assert len(traces) == 1
