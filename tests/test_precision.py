import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, LAMS, PATHS, TALL, WIDE, error, exact, exact_coefs, make_data

import jaxreg
from jaxreg import Status

MILD_LAMS = LAMS.clip(min=1e-5)


@pytest.mark.parametrize("model", FITS)
def test_numpy_in_gives_numpy_float64_whatever_the_flag(bound, model):
    X, y = (array.astype(np.float32) for array in make_data(model))
    flag = jax.config.jax_enable_x64
    fit = FITS[model](X, y, 0.1)
    assert jax.config.jax_enable_x64 == flag
    for array in (fit.coef, fit.intercept, fit.predict(X), jaxreg.losses.squared_error(X[0], X, y)):
        assert isinstance(array, np.ndarray | np.float64)
        assert array.dtype == np.float64
    assert error(fit.coef, exact(model, X, y, 0.1)[1]) < 1e-7


def test_importing_changes_no_setting():
    code = (
        "import jax; before = dict(jax.config.values); import jaxreg; jaxreg.ols([0, 1], [1, 2]); "
        "assert all(jax.config.values[k] == v for k, v in before.items())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("model", FITS)
def test_jax_in_gives_jax_at_its_precision(bound, model, shape):
    X, y = map(jnp.asarray, make_data(model, shape))
    path = PATHS[model](X, y, MILD_LAMS)
    assert isinstance(path.coef, jax.Array)
    assert path.coef.dtype == path.predict(X).dtype == X.dtype
    assert error(path.coef[:5], exact_coefs(model, X, y, MILD_LAMS[:5])) < bound


@pytest.mark.parametrize("solver", ["newton", "gradient_descent"])
def test_the_other_solvers_in_float32(solver):
    X, y = map(jnp.asarray, make_data("logistic"))
    assert (
        error(jaxreg.logistic(X, y, 1e-3, solver=solver).coef, exact("logistic", X, y, 1e-3)[1])
        < 1e-3
    )


@pytest.mark.parametrize("model", FITS)
def test_float64_data_is_centred_before_it_is_narrowed(model):
    X, y = make_data(model)
    X[:, 0] += 1.7e12
    y += 1e9 * (model == "ridge")
    expected = PATHS[model](X, y, MILD_LAMS)
    fits = jax.vmap(lambda lam: FITS[model](X, y, lam))(MILD_LAMS)
    assert fits.coef.dtype == np.float32
    assert error(fits.coef, expected.coef) < 1e-4
    assert_allclose(fits.intercept, expected.intercept, rtol=1e-3)
    assert_allclose(fits.predict(X), expected.predict(X), rtol=1e-4)
    weighted = jax.vmap(lambda w: FITS[model](X, y, 1e-2, weights=w).coef)(jnp.ones((1, 40)))
    assert error(weighted[0], expected.coef[0]) < 1e-4


@pytest.mark.parametrize("model", FITS)
def test_float32_is_right_or_fails_naming_x64(model):
    outcomes = set()
    for seed, gap in enumerate(np.geomspace(1e-1, 3e-6, 12)):
        X, y = make_data(model, seed=seed)
        X[:, 1] = X[:, 0] + gap * X[:, 1]
        X, y = jnp.asarray(X), jnp.asarray(y)
        for lam in (0.0, 1e-6, 1.0):
            try:
                coef = FITS[model](X, y, lam).coef
            except jaxreg.FitError as failure:
                outcomes.add((failure.status, "x64" in str(failure), lam == 1 or gap > 1e-2))
            else:
                assert error(coef, exact(model, X, y, lam)[1]) < 1e-3, (gap, lam)
    assert outcomes == {(Status.PRECISION, True, False)}


def test_exactly_collinear_data_works_in_float32():
    X, y = make_data()
    X[:, 2:] = np.arange(40)[:, None] % 3 == np.arange(3)
    X, y = jnp.asarray(X), jnp.asarray(y)
    assert error(jaxreg.ridge_path(X, y, LAMS).coef, exact_coefs("ridge", X, y, LAMS)) < 1e-3


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize(("model", "solver"), [("ridge", "auto"), ("logistic", "auto")])
def test_every_matrix_product_asks_for_full_precision(model, solver, shape):
    def prediction(X, y, lams, L):
        return (
            PATHS[model](X, y, lams, tikhonov=L, standardize=True, solver=solver).predict(X).sum()
        )

    arguments = *make_data(model, shape), LAMS, np.eye(shape[1])
    text = jax.jit(jax.grad(prediction, (0, 1, 2))).lower(*arguments).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot" in line]
    assert len(products) > 20
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
