"""`jit` and `vmap`: the same answers, few compilations and bounded memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import FITS, LAMS, PATHS, compilations, error, exact, exact_coefs, make_data

import jaxreg
from jaxreg import batching


@pytest.mark.parametrize("model", FITS)
def test_vmap_over_lam_is_the_path(bound, model):
    X, y = make_data(model)
    expected = exact_coefs(model, X, y, LAMS)

    def coef(lam):
        return FITS[model](X, y, lam).coef

    assert error(jax.vmap(coef)(LAMS), expected) < bound
    assert error(jax.jit(jax.vmap(coef))(LAMS), expected) < bound
    assert error(jax.vmap(jax.vmap(coef))(LAMS.reshape(2, 5)).reshape(10, 5), expected) < bound
    steps = jax.vmap(lambda lam: FITS[model](X, y, lam).n_iter)(LAMS)
    assert steps.tolist() == PATHS[model](X, y, jnp.asarray(LAMS)).n_iter.tolist()


def test_jit_may_close_over_all_the_data(bound):
    X, y = make_data()
    assert (
        error(jax.jit(lambda: jaxreg.ridge(X, y, 1.0))().coef, exact("ridge", X, y, 1.0)[1]) < bound
    )


@pytest.mark.parametrize("model", FITS)
def test_vmap_over_weights_in_chunks_inside_a_vmap_over_lam(x64, model, monkeypatch):
    monkeypatch.setattr(batching, "_CHUNK_NUMBERS", 3000)
    X, y = make_data(model)
    weights, lams = np.random.default_rng(0).poisson(2, (7, 40)) * 1.0, LAMS[:2]

    def coefs(lam):
        return jax.vmap(lambda w: FITS[model](X, y, lam, weights=w).coef)(weights)

    expected = np.stack([exact_coefs(model, X, y, lams, weights=w) for w in weights], axis=1)
    assert error(jax.vmap(coefs)(lams), expected) < 1e-6
    if model == "ridge":
        assert error(jax.jit(coefs)(lams[0]), expected[0]) < 1e-6


def test_vmap_over_responses_and_over_paths(bound):
    X, y = make_data()
    responses = np.stack([y, y**2, -y])
    paths = jax.vmap(lambda y: jaxreg.ridge_path(X, y, LAMS))(responses)
    expected = np.stack([exact_coefs("ridge", X, y, LAMS) for y in responses])
    assert error(paths.coef, expected) < bound
    assert paths.predict(X).shape == (3, 10, 40)


@pytest.mark.parametrize("model", FITS)
def test_new_values_never_recompile(model):
    def calls(seed, lam):
        X, y = make_data(model, seed=seed)
        FITS[model](X, y, lam).predict(X)
        PATHS[model](X, y, lam * LAMS)
        jax.vmap(lambda lam: FITS[model](X, y, lam).coef)(lam * LAMS)

    calls(0, 1.0)
    calls(0, 0.0)  # an unpenalised fit has steps of its own
    with compilations() as seen:
        calls(1, 3)
        calls(2, np.float32(0.0))
        assert not seen
        jax.jit(lambda x: x + 1)(1.0)
        assert len(seen) == 1


@pytest.mark.parametrize("model", FITS)
@pytest.mark.parametrize(
    ("sizes", "p"), [((30, 31, 97, 200), 5), ((9, 12, 10), 16), ((9001, 8950), 5)]
)
def test_like_numbers_of_rows_share_their_compilations(model, sizes, p):
    FITS[model](*make_data(model, (sizes[0], p)), 0.1)
    with compilations() as seen:
        for n in sizes[1:]:
            assert FITS[model](*make_data(model, (n, p)), 0.1).n == n
    assert not seen


def test_a_callers_jit_traces_once():
    traces = []

    @jax.jit
    def fit(X, y, lam):
        traces.append(lam)
        return jaxreg.ridge(X, y, lam)

    for seed, lam in enumerate([0.0, 0.5, 9.0]):
        X, y = make_data(seed=seed)
        assert error(fit(X, y, lam).coef, exact("ridge", X, y, lam)[1]) < 1e-3
    assert len(traces) == 1


@pytest.mark.parametrize("over", ["lam", "weights"])
@pytest.mark.parametrize("model", FITS)
def test_memory_does_not_grow_with_the_number_of_fits(model, over):
    n, p, count = 2000, 300, 1000
    X, y, one = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, p), (n,), (count,)))
    batch = one if over == "lam" else jax.ShapeDtypeStruct((count, n), np.float32)

    def coefs(X, y, batch):
        return jax.vmap(lambda value: FITS[model](X, y, **{"lam": 1.0, over: value}).coef)(batch)

    memory = jax.jit(coefs).lower(X, y, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes / 4 < count * p * p / 3


def test_many_small_data_sets_take_the_steps_that_each_takes_alone(x64):
    """Vectorised code has its own compiler faults, which show only in a long batch."""
    X, y = map(
        np.stack, zip(*(make_data("logistic", seed=seed) for seed in range(203)), strict=True)
    )

    def fit(X, y):
        found = jaxreg.logistic(X, y, 1e-3)
        return found.params, found.stderr, found.n_iter

    alone = map(np.array, zip(*map(fit, X, y, strict=True), strict=True))
    for found, expected in zip(jax.jit(jax.vmap(fit))(X, y), alone, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9)
