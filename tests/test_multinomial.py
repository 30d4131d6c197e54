"""Three or more classes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from reference import LAMS, error
from scipy.special import expit, logit, softmax
from sklearn.datasets import load_iris
from sklearn.model_selection import StratifiedKFold

import jaxreg
from jaxreg import FitWarning, NoInferenceError, SeparationError, Status, analytic, losses
from jaxreg.solvers import tasks


def make_classes(n, p, k, strength=1.0):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(n, p)) + 0.7 * rng.normal(size=(n, 1))
    y = (strength * Z @ rng.normal(size=(p, k)) / p**0.5 + rng.gumbel(size=(n, k))).argmax(1)
    y[: 2 * k] = np.arange(2 * k) % k
    return (Z + rng.normal(size=p)) * np.geomspace(0.3, 5, p), y


X, Y = make_classes(60, 3, 3)
LARGER = make_classes(600, 25, 6)  # beyond the size at which the whole Hessian is used first
WEIGHTS = np.random.default_rng(1).integers(1, 4, 60)


def newton_error(X, y, lam, params):
    """The relative error in the coefficients, by one exact Newton step."""
    A, params = sm.add_constant(X, has_constant="add"), np.asarray(params, float)
    params = params - params.mean(1, keepdims=True)
    penalty = 2 * lam * (np.indices(params.shape)[0] > 0)
    hessian = analytic.multinomial_loss_hessian(params, A, y).reshape(params.size, -1)
    hessian += np.diag(penalty.ravel()) + np.kron(
        np.eye(len(params)), np.ones((params.shape[1],) * 2)
    )
    gradient = analytic.multinomial_loss_gradient(params, A, y) + penalty * params
    step = np.linalg.solve(hessian, gradient.ravel()).reshape(params.shape)
    return np.linalg.norm(step[1:]) / np.linalg.norm(params[1:])


@pytest.mark.parametrize("size", [0.0, 0.3, 100.0])
def test_derivatives_by_hand(size, x64):
    coef, arguments = size * np.cos(np.arange(9.0)).reshape(3, 3), (X, Y, 0.01)
    for automatic, by_hand in (
        (jax.grad, analytic.multinomial_loss_gradient),
        (jax.hessian, analytic.multinomial_loss_hessian),
    ):
        found = automatic(losses.multinomial_loss)(coef, *arguments, weights=WEIGHTS)
        assert_allclose(found, by_hand(coef, *arguments, weights=WEIGHTS), rtol=1e-11, atol=1e-15)


def test_the_gradient_keeps_its_digits_in_the_tail(x64):
    coef = np.array([[50.0, 0, -3]])
    found = jax.grad(losses.multinomial_loss)(coef, [[1.0]], [0])
    assert_allclose(found, analytic.multinomial_loss_gradient(coef, [[1.0]], [0]), rtol=1e-13)
    with pytest.raises(ValueError, match="class as a column"):
        losses.multinomial_loss(coef, [[1.0]], [3])


def test_unpenalised_the_first_class_is_the_reference():
    labels = np.array(["ash", "elm", "oak"])
    fit, expected = (
        jaxreg.logistic(X, labels[Y]),
        sm.MNLogit(Y, sm.add_constant(X)).fit(disp=False, tol=1e-14),
    )
    assert_array_equal(fit.params[:, 0], 0)
    assert np.isnan([fit.stderr[:, 0], fit.pvalue[:, 0], fit.cov[:, 0, 0, 1]]).all()
    assert_allclose(fit.params[:, 1:], expected.params, rtol=1e-9)
    cov = fit.cov[:, 1:, :, 1:].transpose(1, 0, 3, 2).reshape(8, 8)
    assert_allclose(cov, expected.cov_params(), rtol=1e-8)
    found = [fit.aic, fit.lr, fit.lr_pvalue, fit.r2, fit.df_resid]
    names = ("aic", "llr", "llr_pvalue", "prsquared", "df_resid")
    assert_allclose(found, [getattr(expected, name) for name in names], rtol=1e-6)
    assert_allclose(fit.predict_proba(X), expected.predict(), rtol=1e-9)
    assert_array_equal(fit.predict_class(X), labels[expected.predict().argmax(1)])
    assert str(fit.summary()).count("against 'ash'") == 2

    slopes = fit.params[1, 1:]
    test = fit.wald_test("x0")
    assert test.df == 2
    assert_allclose(test.statistic, slopes @ np.linalg.solve(fit.cov[1, 1:, 1, 1:], slopes))
    smaller = jaxreg.logistic(X[:, 1:], labels[Y])
    assert jaxreg.anova(smaller, fit).df == 2


def test_intervals_for_probabilities():
    fit, row = jaxreg.logistic(X, Y), np.r_[1, X[0]]
    chances = softmax(row @ fit.params)
    slopes = row[None, :, None] * ((np.eye(3) - chances) / (1 - chances[:, None]))[:, None]
    spread = np.einsum("cja,jalb,clb->c", slopes, np.nan_to_num(fit.cov), slopes) ** 0.5
    expected = expit(logit(chances)[:, None] + 1.959963984540054 * spread[:, None] * [-1, 1])
    assert_allclose(fit.predict_interval(X[:1])[0], expected, rtol=1e-9)


def test_robust_errors():
    model = sm.MNLogit(Y, sm.add_constant(X))
    expected = model.fit(disp=False, tol=1e-14, cov_type="HC0").bse
    assert_allclose(jaxreg.logistic(X, Y, cov_type="hc0").stderr[:, 1:], expected, rtol=1e-8)
    singly = jaxreg.logistic(X, Y, clusters=np.arange(60))
    assert_allclose(singly.stderr[:, 1:], expected * (60 / 59) ** 0.5, rtol=1e-8)
    assert singly.overall_test.df == 6


def test_penalised_all_classes_are_alike():
    fit = jaxreg.logistic(X, Y, 0.02, weights=WEIGHTS)
    repeated = np.repeat(X, WEIGHTS, axis=0), np.repeat(Y, WEIGHTS)
    assert newton_error(*repeated, 0.02, fit.params) < 1e-9
    assert_allclose(fit.params.sum(1), 0, atol=1e-14)

    information = analytic.multinomial_loss_hessian(
        fit.params, sm.add_constant(X), Y, weights=WEIGHTS
    )
    information = information.reshape(12, 12)
    inverse = np.linalg.pinv(information + np.diag(np.r_[np.zeros(3), np.full(9, 0.04)]), 1e-12)
    assert_allclose(fit.cov.reshape(12, 12), inverse @ information @ inverse / WEIGHTS.sum(), 1e-8)
    assert_allclose([fit.edf, 60 - fit.df_resid], np.trace(inverse @ information))
    assert_allclose(jaxreg.logistic_path(X, Y, [0.02], weights=WEIGHTS, edf=True).edf, fit.edf)


def test_an_offset_and_no_intercept():
    fit, shift = jaxreg.logistic(X, Y), np.outer(X[:, 0], [0, 1, -2])
    moved = jaxreg.logistic(X, Y, offset=shift)
    assert_allclose(moved.coef[0], fit.coef[0] - [0, 1, -2], atol=1e-9)
    assert_allclose(moved.predict(X, shift), fit.predict(X))
    null = jaxreg.logistic(np.ones(60), Y, offset=shift, intercept=False)
    assert_allclose(moved.null_deviance, null.deviance)
    assert null.stderr.shape == (1, 3)


@pytest.mark.parametrize("data", [(X, Y), LARGER], ids=["small", "larger"])
def test_a_path_is_accurate_at_every_lam(data, bound):
    lams = np.r_[LAMS[:-1], 0]
    path = jaxreg.logistic_path(jnp.asarray(data[0]), data[1], lams)
    assert path.coef.shape == (10, data[0].shape[1], data[1].max() + 1)
    assert path.residual_norm.shape == path.penalty_norm.shape == (10,)
    assert not path.coef[-1, :, 0].any()
    for lam, params in zip(lams, path.params, strict=True):
        assert newton_error(*data, lam, params) < bound


def with_empty_cell(X, y):
    """The last column marks a few rows, none of which is of class 2."""
    return np.column_stack([X[:, :-1], (np.arange(len(y)) < 30) & (y != 2)]), y


@pytest.fixture(params=[False, True], ids=["formed", "never formed"])
def is_matrix_free(request, monkeypatch):
    """`LARGER` then stands for a problem whose Hessian is too large to form."""
    if request.param:
        monkeypatch.setattr(tasks, "MAX_DENSE", 0)
    return request.param


def test_a_rare_category_at_faint_lams(is_matrix_free):
    # The limit is not part of jit's key, so each case has a shape of its own.
    X, y = with_empty_cell(LARGER[0][:, int(is_matrix_free) :], LARGER[1])
    lams = np.r_[np.geomspace(1e-1, 1e-11, 9), 0]
    with pytest.warns(FitWarning, match="Rounding" if is_matrix_free else r"separated.*X: 24\."):
        path = jaxreg.logistic_path(X, y, lams)
    assert np.isnan(path.coef[-1]).all()
    for lam, params in zip(lams[:-1], path.params[:-1], strict=True):
        assert newton_error(X, y, lam, params) < 1e-6
    with pytest.warns(FitWarning, match="separated"):
        jaxreg.logistic_path(X, X[:, :6].argmax(1), lams)

    def total(lam):
        return jaxreg.logistic(X, y, lam, inference=False).coef[0, 0]

    with jax.enable_x64(True):
        assert_allclose(jax.grad(total)(0.01), (total(0.010001) - total(0.009999)) / 2e-6, 1e-5)


def test_separation_names_the_column():
    with pytest.raises(SeparationError, match=r"X: 2\.") as caught:
        jaxreg.logistic(*with_empty_cell(X, Y))
    assert "firth" not in str(caught.value)
    with pytest.raises(SeparationError, match="unpenalized column"):
        jaxreg.logistic(*with_empty_cell(X, Y), 1.0, penalty_factor=[1, 1, 0])


def test_dependent_columns():
    with pytest.warns(FitWarning, match="0, 2"):
        fit = jaxreg.logistic(X[:, [0, 1, 0]], Y)
    whole = jaxreg.logistic(X[:, :2], Y)
    assert_allclose(2 * fit.coef[0], whole.coef[0], atol=1e-9)
    assert_allclose(fit.stderr[[0, 2]], whole.stderr[[0, 2]], rtol=1e-8)
    assert np.isnan(fit.stderr[[1, 3]]).all()
    assert fit.rank == 6


def test_wide_data():
    X, y = make_classes(12, 20, 3)
    assert newton_error(X, y, 1e-4, jaxreg.logistic(X, y, 1e-4).params) < 1e-8


@pytest.mark.parametrize("solver", ["newton", "gradient_descent"])
def test_other_solvers(solver):
    fit = jaxreg.logistic(X, Y, 0.01, solver=solver, history=True, init=np.ones((4, 3)))
    assert newton_error(X, Y, 0.01, fit.params) < 1e-6
    expected = (
        losses.multinomial_loss(fit.params, sm.add_constant(X), Y) + 0.01 * (fit.coef**2).sum()
    )
    assert_allclose(fit.loss_history[-1], expected)


def test_derivatives_through_a_fit(x64):
    def read(step):
        fit = jaxreg.logistic(X, Y, 0.05 + step, weights=1 + step * WEIGHTS, cov_type="classical")
        return fit.params[:, 1].sum() + fit.stderr.sum()

    assert_allclose(jax.grad(read)(0.0), (read(1e-6) - read(-1e-6)) / 2e-6, rtol=1e-6)


def test_vmap_over_labels(x64):
    labels = np.stack([Y, Y[::-1], Y % 2, Y + 1])
    fits = jax.vmap(lambda y: jaxreg.logistic(X, y, classes=[0, 1, 2]))(labels)
    assert fits.status.tolist() == [Status.OK, Status.OK, Status.ONE_CLASS, Status.INVALID_DATA]
    single = jaxreg.logistic(X, Y[::-1])
    for name in ("params", "stderr", "pvalue", "aic", "cov"):
        assert_allclose(getattr(fits, name)[1], getattr(single, name), rtol=1e-8, err_msg=name)
    assert_array_equal(fits.predict_class(X)[1], single.predict_class(X))


@pytest.mark.parametrize("scoring", ["log_loss", "brier", "error_rate"])
@pytest.mark.filterwarnings("ignore:The best λ is at the end")
def test_scores_of_folds(scoring):
    expected, hot = 0, np.eye(3)[Y]
    for train, test in StratifiedKFold(4).split(X, Y):
        chances = jaxreg.logistic_path(X, Y, LAMS, weights=np.isin(np.arange(60), train)).predict(X)
        each = {
            "log_loss": -np.log((chances * hot).sum(-1)),
            "brier": ((chances - hot) ** 2).sum(-1),
            "error_rate": chances.argmax(-1) != Y,
        }
        expected += each[scoring][:, test].sum(1) / 60
    best = jaxreg.logistic_cv(X, Y, LAMS, StratifiedKFold(4), scoring=scoring)
    assert_allclose(best.scores, expected, rtol=1e-6)
    assert best.fit.coef.shape == (3, 3)


def test_approximate_leave_one_out_and_its_gradient(x64):
    folds = [(np.delete(np.arange(60), row), [row]) for row in range(60)]
    best = jaxreg.logistic_cv(X, Y, LAMS)
    assert best.method == "alo"
    assert_allclose(best.scores, jaxreg.logistic_cv(X, Y, LAMS, folds).scores, rtol=1e-2)
    tuned = jaxreg.tune(X, Y, [0, 1, 1], family="multinomial")
    assert tuned.score < best.scores.min()


def test_plots_pick_a_class():
    fit, path = jaxreg.logistic(X, Y), jaxreg.logistic_path(X, Y, LAMS)
    ax = jaxreg.plot.coefficients(fit, target=2, ax=Figure().subplots())
    assert_allclose(ax.lines[-1].get_xdata(), fit.coef[:, 2])
    ax = jaxreg.plot.path(path, target=1, ax=Figure().subplots())
    assert_allclose(
        np.sort([line.get_ydata()[0] for line in ax.lines[1:]]), np.sort(path.coef[-1, :, 1])
    )
    assert len(jaxreg.plot.l_curve(path, ax=Figure().subplots()).lines[0].get_xdata()) == len(LAMS)
    with pytest.raises(ValueError, match="two classes"):
        jaxreg.plot.calibration(fit, X, Y)


def test_bootstrap():
    fit = jaxreg.logistic(X, Y, 0.05)
    draws = jaxreg.bootstrap(fit, X, Y, 200)
    assert draws.cov.shape == fit.cov.shape
    assert_allclose(draws.stderr, np.einsum("jaja->ja", draws.cov) ** 0.5)
    assert error(draws.stderr.ravel(), fit.stderr.ravel()) < 0.3


def test_a_hundred_classes_and_a_thousand_columns():
    X, y = make_classes(1200, 1000, 100, strength=3)
    fit = jaxreg.logistic(X, y, 0.05)
    gradient = analytic.multinomial_loss_gradient(fit.params, sm.add_constant(X), y)
    gradient[1:] += 0.1 * fit.coef
    assert np.linalg.norm(gradient) / 0.1 < 1e-7 * np.linalg.norm(fit.coef)
    with pytest.raises(NoInferenceError):
        fit.stderr  # noqa: B018
    with pytest.raises(ValueError, match=r"80\.2 GB.*inference=False"):
        jaxreg.logistic(X, y, 0.05, inference=True)
    with pytest.raises(ValueError, match="cv=5"):
        jaxreg.logistic_cv(X, y, cv="alo")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxreg.logistic(X, Y, classes=[0, 1, 2, 7]), "No row has the class 7"),
        (lambda: jaxreg.logistic(X, Y, offset=np.ones(60)), "one per class"),
        (lambda: jaxreg.logistic(X, Y, cov_type="hc3"), "hc1"),
        (lambda: jaxreg.logistic(X, np.r_[np.nan, Y[1:]]), "y is NaN in row 0"),
        (lambda: jaxreg.logistic(np.ones(2000), np.arange(2000)), "2,000 classes"),
        (lambda: jaxreg.logistic_cv(X, Y, scoring="auc"), "choose"),
        (lambda: jaxreg.logistic_cv(X, np.r_[5, Y[1:]]), "Row 0 is the only one of its class"),
        (lambda: jaxreg.diagnose(jaxreg.logistic(X, Y), X, Y), "at most two classes"),
        (lambda: jaxreg.profile_conf_int(jaxreg.logistic(X, Y), X, Y), "at most two classes"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_failed_extrapolation_restarts_from_the_last_solution():
    X, y = load_iris(return_X_y=True)
    path = jaxreg.logistic_path(X, y, np.geomspace(5.32e-9, 6973, 50))
    assert path.converged.all()
    assert path.n_iter.max() < 100
