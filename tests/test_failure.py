"""Bad input: errors outside `jit` and `vmap`, and a status for the lane concerned under them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import FITS, LAMS, WIDE, error, exact, exact_coefs, make_data
from scipy import sparse

import jaxreg
from jaxreg import FitWarning, SeparationError, Status

X, Y = make_data("logistic")


def spoil(array, index, value):
    array = np.array(array, object if isinstance(value, str) else float)
    array[index] = value
    return array


@pytest.mark.parametrize("model", FITS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoil(X, (7, 2), np.nan)}, "X is NaN in row 7, column 2"),
        ({"X": spoil(X, (0, 4), -np.inf)}, "X is infinite in row 0, column 4"),
        ({"X": pd.DataFrame(spoil(X, (7, 2), np.nan), columns=list("abcde"))}, "column 'c'"),
        ({"X": np.ma.masked_greater(X, X.max() - 1e-9)}, "X is NaN"),
        ({"X": spoil(X, (3, 1), "12 kg")}, "X holds '12 kg' in row 3, column 1"),
        ({"X": X * [1, 1e200, 1, 1, 1]}, "Column 1 of X has size"),
        ({"X": X * [1, 1, 1e-200, 1, 1]}, "Column 2 of X has size"),
        ({"X": X + 0j}, "real numbers"),
        ({"weights": sparse.csr_array(X)}, "toarray"),
        ({"X": X[None]}, r"X has shape \(1, 40, 5\)"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"y": spoil(Y, 6, np.nan)}, "y is NaN in row 6"),
        ({"y": spoil(Y, 6, np.inf)}, "y is infinite in row 6"),
        ({"y": Y[:39]}, r"y has shape \(39,\), but X has 40 rows"),
        ({"lam": -1.0}, "lam is negative"),
        ({"lam": np.nan}, "lam is NaN"),
        ({"lam": [1.0, 2.0]}, "_path takes many"),
        ({"weights": spoil(np.ones(40), 3, -2)}, r"weights is negative \(-2\) in row 3"),
        ({"weights": spoil(np.ones(40), 3, np.inf)}, "weights is infinite in row 3"),
        ({"weights": np.zeros(40)}, "All weights are zero"),
        ({"weights": np.ones(4)}, "weights has shape"),
        ({"offset": spoil(Y, 9, np.nan)}, "offset is NaN in row 9"),
        ({"penalty_factor": [1, -1, 1, 1, 1]}, r"penalty_factor is negative \(-1\) at \[1\]"),
        ({"penalty_factor": np.ones(5), "tikhonov": np.eye(5)}, "not both"),
        ({"tikhonov": np.eye(4)}, "tikhonov has shape"),
        ({"solver": "saga"}, "choose one of"),
        ({"optimizer": "adam"}, "optax optimiser"),
        ({"solver": "newton", "max_iter": -1}, "max_iter"),
        ({"tol": -1.0}, "tol"),
    ],
)
def test_bad_input_is_named(model, change, message):
    with pytest.raises(ValueError, match=message):
        FITS[model](**{"X": X, "y": Y, "lam": 0.1} | change)


def test_a_misspelt_option_and_bad_grids():
    with pytest.raises(TypeError, match="'weight'"):
        jaxreg.ols(X, Y, weight=Y)
    with pytest.raises(ValueError, match="at least one"):
        jaxreg.ridge_path(X, Y, [])
    with pytest.raises(ValueError, match=r"lams is negative \(-1\) at \[3\]"):
        jaxreg.ridge_path(X, Y, spoil(LAMS, 3, -1))
    with pytest.raises(ValueError, match="no closed form"):
        jaxreg.logistic(X, Y, solver="closed_form")


@pytest.mark.parametrize("change", [{"y": np.ones(40)}, {"y": ["a"] * 40}, {"weights": Y}])
def test_one_class_is_refused(change):
    with pytest.raises(ValueError, match="one class"):
        jaxreg.logistic(**{"X": X, "y": Y, "lam": 0.1} | change)


def separated(kind):
    Z = X.copy()
    if kind == "complete":
        Z[:, 3] = Y + 0.4 * np.sin(np.arange(40))
    elif kind == "ties":
        Z[:, 3] = Y * (np.arange(40) % 2)
    elif kind == "one row":
        Z[:, 3] = np.arange(40) == 1
    else:
        Z[:, :4] = np.round(4 * Z[:, :4])
        Z[:, 3] = Z[:, 1] + Y * (np.arange(40) % 2)
    return Z


@pytest.mark.parametrize("solver", ["auto", "newton", "gradient_descent"])
@pytest.mark.parametrize(
    ("kind", "columns"),
    [("complete", "3"), ("ties", "3"), ("one row", "3"), ("difference", "1, 3")],
)
def test_separation_names_the_columns_and_the_way_out(solver, kind, columns):
    with pytest.raises(SeparationError, match=f"lam > 0.*of X: {columns}\\.$"):
        jaxreg.logistic(separated(kind), Y, solver=solver)


def test_separation_by_free_columns_and_in_wide_data():
    Z = separated("ties")
    assert jaxreg.logistic(Z, Y, 0.1, penalty_factor=[0, 1, 1, 1, 1]).converged
    with pytest.raises(SeparationError, match="unpenalized column of X: 3"):
        jaxreg.logistic(Z, Y, 0.1, penalty_factor=[1, 1, 1, 0, 1])
    with pytest.raises(SeparationError):
        jaxreg.logistic(*make_data("logistic", WIDE))


@pytest.mark.parametrize("kind", ["complete", "ties"])
def test_one_separated_lam_leaves_the_rest_of_a_path(kind):
    Z, lams = separated(kind), spoil(LAMS, 9, 0)
    with pytest.warns(FitWarning, match=r"At lam = 0 \(1 of 10\).*separated"):
        path = jaxreg.logistic_path(Z, Y, lams)
    assert path.status.tolist() == [Status.OK] * 9 + [Status.SEPARATED]
    assert np.isnan(path.params[9]).all()
    assert error(path.coef[:9], exact_coefs("logistic", Z, Y, lams[:9])) < 1e-6


@pytest.mark.parametrize("model", FITS)
def test_under_vmap_only_the_bad_lanes_fail(bound, model):
    lanes = [
        (X, Y, 0.1, Status.OK),
        (spoil(X, (7, 2), np.inf), Y, 0.1, Status.INVALID_DATA),
        (X, spoil(Y, 3, np.nan), 0.1, Status.INVALID_DATA),
        (X, Y, -1.0, Status.INVALID_LAM),
        (X, Y, 0.0, Status.OK),
    ]
    if model == "logistic":
        lanes += [
            (X, 0 * Y, 0.1, Status.ONE_CLASS),
            (X, 2 * Y, 0.1, Status.INVALID_DATA),
            (separated("complete"), Y, 0.0, Status.SEPARATED),
            (separated("ties"), Y, 0.0, Status.SEPARATED),
        ]
    *arguments, statuses = map(np.array, zip(*lanes, strict=True))
    fits = jax.jit(jax.vmap(FITS[model]))(*arguments)
    assert fits.status.tolist() == statuses.tolist()
    assert np.isnan(fits.params[statuses > 0]).all()
    for lane, lam in ((0, 0.1), (4, 0.0)):
        assert error(fits.coef[lane], exact(model, X, Y, lam)[1]) < bound


def test_a_failed_lane_has_a_nan_gradient_and_plain_grad_still_raises():
    slope = jax.grad(lambda lam: jaxreg.ridge(X, Y, lam).coef[0])
    assert jnp.isnan(jax.vmap(slope)(jnp.array([1.0, -1.0]))).tolist() == [False, True]
    with pytest.raises(ValueError, match="lam is negative"):
        slope(-1.0)
