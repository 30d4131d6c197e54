"""Implicit derivatives of the fits, against finite differences of 150-digit solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, LAMS, PATHS, TALL, WIDE, error, exact, make_data

import jaxreg


def along_a_line(model, X, y, lam, moving, **options):
    """A functional of the fit as the `moving` inputs follow a line, by jaxreg and exactly."""
    rng = np.random.default_rng(5)
    inputs = {"X": X, "y": y if model == "ridge" else 0.1 + 0.8 * y, "lam": np.float64(lam)}
    inputs |= {"weights": 1 + rng.random(len(y))} | options
    moves = {
        name: rng.normal(size=np.shape(inputs[name])) * (lam if name == "lam" else 1)
        for name in moving
    }
    if "penalty_factor" in moves:
        moves["penalty_factor"] *= inputs["penalty_factor"]
    mix = rng.normal(size=X.shape[1] + 1)

    def at(t):
        return inputs | {name: inputs[name] + t * move for name, move in moves.items()}

    def found(t):
        fit = FITS[model](**at(t))
        return mix[0] * fit.intercept + (mix[1:] * fit.coef).sum()

    h = 2.0**-10
    values = np.array([mix @ np.append(*exact(model, **at(t * h))) for t in range(-2, 3)])
    return (
        found,
        values @ [1, -8, 0, 8, -1] / (12 * h),
        values @ [-1, 16, -30, 16, -1] / (12 * h**2),
    )


def assert_two_derivatives(found, first, second, rtol=1e-5):
    value, slope = jax.jit(lambda t: jax.jvp(jax.grad(found), (t,), (1.0,)))(0.0)
    assert_allclose([value, slope], [first, second], rtol=rtol)


ALL = ("X", "y", "lam", "weights")


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("model", FITS)
def test_two_derivatives_in_all_inputs(x64, model, shape):
    X, y = make_data(model, shape)
    assert_two_derivatives(*along_a_line(model, X, y, 0.05, (*ALL, "offset"), offset=X[:, 0] / 3))


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
@pytest.mark.parametrize("name", ["penalty_factor", "tikhonov"])
def test_two_derivatives_with_a_moving_penalty(x64, shape, name):
    X, y = make_data(shape=shape)
    p = shape[1]
    penalty = {name: np.arange(p) % 4.0 if name == "penalty_factor" else np.diff(np.eye(p), axis=0)}
    assert_two_derivatives(
        *along_a_line("ridge", X, y, 0.5, (*ALL, name), standardize=True, **penalty)
    )


@pytest.mark.parametrize("lam", [0.0, 1e-13])
@pytest.mark.parametrize("moving", [("X",), ("y", "weights")], ids=["X", "rest"])
def test_derivatives_of_the_least_norm_interpolant(x64, lam, moving):
    X, y = make_data(shape=WIDE)
    found, first, second = along_a_line("ridge", X, y, lam, moving)
    assert_allclose(jax.jit(jax.grad(found))(0.0), first, rtol=1e-6)
    if "X" in moving:
        assert_allclose(jax.jit(jax.grad(jax.grad(found)))(0.0), second, rtol=1e-5)


def test_derivatives_that_break_a_collinearity(x64):
    X, y = make_data()
    X[:, 3] = X[:, 1]
    X[:, 4] = 2.0
    assert_two_derivatives(*along_a_line("ridge", X, y, 2.0, ALL))


def test_a_mixed_derivative_with_x_outermost(x64):
    X, y = make_data(shape=WIDE)

    def direct(X, lam):
        X = X - X.mean(axis=0)
        return jnp.linalg.solve(X.T @ X + lam * jnp.eye(16), X.T @ y)[0]

    def mixed(f):
        return jax.grad(jax.grad(f, 1))(X, 0.7).ravel()

    assert error(mixed(lambda X, lam: jaxreg.ridge(X, y, lam).coef[0]), mixed(direct)) < 1e-9


def test_tied_singular_values(bound):
    X, y = make_data()
    Q = np.linalg.qr(X)[0]

    def coef(lam):
        return jaxreg.ridge(Q, y, lam, intercept=False).coef

    assert error(jax.jacrev(coef)(1.0), -Q.T @ y / 4) < bound
    assert error(jax.hessian(coef)(1.0), Q.T @ y / 4) < bound


@pytest.mark.parametrize("model", FITS)
def test_gradients_through_paths_and_vmap(bound, model):
    X, y = make_data(model)
    lams = LAMS.clip(1e-3, 10)

    def slope(lam):
        ends = [exact(model, X, y, lam * (1 + h))[1].sum() for h in (-1e-4, 1e-4)]
        return (ends[1] - ends[0]) / (2e-4 * lam)

    def total(lam):
        return FITS[model](X, y, lam).coef.sum()

    expected = [slope(lam) for lam in lams]
    assert_allclose(jax.vmap(jax.grad(total))(lams), expected, rtol=10 * bound)
    assert_allclose(
        jax.grad(lambda lams: jax.vmap(total)(lams).sum())(lams), expected, rtol=10 * bound
    )
    assert_allclose(
        jax.grad(lambda lams: PATHS[model](X, y, lams).coef.sum())(lams), expected, rtol=10 * bound
    )


def test_the_derivative_does_not_depend_on_the_solver(x64):
    X, y = make_data("logistic")

    def slope(solver):
        return jax.grad(lambda lam: jaxreg.logistic(X, y, lam, solver=solver).predict(X[:3]).sum())(
            0.1
        )

    assert_allclose(slope("gradient_descent"), slope("auto"), rtol=1e-6)


def test_the_derivative_in_a_weight_of_zero_is_the_rows_influence(x64):
    X, y = make_data()
    weights = np.arange(40) % 2.0
    gradient = jax.grad(lambda w: jaxreg.ols(X, y, weights=w).coef[0])(weights)
    A = np.column_stack([np.ones(40), X])
    residuals = y - jaxreg.ols(X, y, weights=weights).predict(X)
    assert error(gradient, np.linalg.solve((A.T * weights) @ A, A.T)[1] * residuals) < 1e-10


def test_derivatives_in_lam_alone_are_those_with_moving_data(x64):
    X, y = make_data()
    options = {"weights": np.linspace(0, 2, 40), "standardize": True}

    def total(lam, X):
        return (jaxreg.ridge(X, y, lam, **options).params ** 2).sum()

    for derive in (jax.grad, jax.hessian):
        assert_allclose(derive(total)(3.0, X), jax.jit(derive(total))(3.0, X), rtol=1e-9)
