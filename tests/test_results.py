"""Labels, predictions and the result objects."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import LAMS, make_data
from scipy.special import expit

import jaxreg

X, T = make_data("logistic")
IS_SECOND = T > 0


@pytest.mark.parametrize(
    "classes", [(0, 1), (-1, 1), (-1.0, 1.0), (False, True), (2, 7), (1.0, 2.0), ("no", "yes")]
)
@pytest.mark.parametrize("wrap", [np.asarray, np.ndarray.tolist, pd.Series, pd.Categorical])
def test_any_two_labels_give_one_fit(classes, wrap):
    fit = jaxreg.logistic(X, wrap(np.array(classes)[T.astype(int)]))
    assert_array_equal(fit.coef, jaxreg.logistic(X, T).coef)
    assert fit.classes.tolist() == list(classes)
    assert_array_equal(fit.predict_class(X), np.array(classes)[(fit.predict(X) > 0.5).astype(int)])


def test_classes_chooses_the_modelled_label():
    fit = jaxreg.logistic(X, np.where(IS_SECOND, "yes", "no"), classes=["yes", "no"])
    assert_allclose(fit.coef, -jaxreg.logistic(X, T).coef, rtol=1e-7)


def test_traced_labels(x64):
    expected = jaxreg.logistic(X, T)
    fits = jax.vmap(lambda y: jaxreg.logistic(X, y))(np.stack([T, 2 * T - 1]))
    assert_allclose(fits.coef, [expected.coef] * 2, rtol=1e-7)
    assert fits.classes.tolist() == [[0, 1], [-1, 1]]
    assert_array_equal(fits.predict_class(X)[1], 2 * expected.predict_class(X) - 1)
    fits = jax.vmap(lambda y: jaxreg.logistic(X, y, classes=(3, 5)))(np.stack([3 + 2 * T, 3 + T]))
    assert_allclose(fits.coef[0], expected.coef, rtol=1e-7)
    assert fits.status[1] == jaxreg.Status.INVALID_DATA


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (T * 2.5, {}, "y holds 2.5 in row 1"),
        (np.arange(40) % 3, {"firth": True}, "two classes, but y has 3"),
        (["a", None] + ["b"] * 38, {}, "missing in row 1"),
        (["a", np.nan] + ["a"] * 38, {}, "missing in row 1"),
        (pd.Series(["a", None] + ["b"] * 38, dtype="string"), {}, "missing in row 1"),
        (T, {"classes": (1, 2)}, "not in classes"),
        (T, {"classes": (1, 1)}, "from two to 1,000 different labels"),
    ],
)
def test_bad_labels_are_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.logistic(X, y, **options)


def test_probabilities_keep_their_digits_in_both_columns():
    fit = jaxreg.logistic(X, T)
    eta = fit.intercept + 100 * X @ fit.coef
    assert_allclose(
        fit.predict_proba(100 * X), expit(np.column_stack([-eta, eta])), rtol=1e-10, atol=1e-300
    )


def test_a_path_predicts_indexes_and_iterates():
    path = jaxreg.logistic_path(X, T, LAMS)
    assert_allclose(path.predict(X), expit(path.intercept[:, None] + path.coef @ X.T), rtol=1e-12)
    assert (path.predict_proba(X).shape, path.predict_class(X).shape) == ((10, 40, 2), (10, 40))
    assert_allclose(path[-2].predict(X), path.predict(X)[8], rtol=1e-12)
    assert [fit.lam for fit in path] == LAMS.tolist()
    with pytest.raises(IndexError):
        path[10]


def test_a_fit_with_an_offset_needs_one_to_predict():
    fit = jaxreg.ols(X, T, offset=X[:, 0] ** 2)
    with pytest.raises(ValueError, match="offset"):
        fit.predict(X)
    with pytest.raises(ValueError, match="has 5 columns"):
        fit.predict(X[:, :4], T)
    with pytest.raises(ValueError, match="no classes"):
        fit.predict_proba(X, T)


def test_dataframe_columns_are_named_and_matched():
    frame = pd.DataFrame(X, columns=list("abcde"))
    fit = jaxreg.ols(frame, pd.Series(T))
    assert fit.terms == ("Intercept", *"abcde")
    assert_array_equal(fit.predict(frame[list("edcba")]), fit.predict(X))
    with pytest.raises(ValueError, match="lacks the column 'e'"):
        fit.predict(frame[list("abcd")])


def test_results_are_small_picklable_pytrees():
    fit = jaxreg.logistic(X, np.where(IS_SECOND, "yes", "no"))
    assert all(40 not in np.shape(leaf) for leaf in jax.tree.leaves(fit))
    for copy in (pickle.loads(pickle.dumps(fit)), jax.tree.map(np.copy, fit)):
        assert_array_equal(copy.predict_class(X), fit.predict_class(X))
