"""Choosing λ for logistic regression, and what paths say of themselves."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import FITS, PATHS, TALL, WIDE, error, exact, make_data
from scipy.special import expit
from sklearn import metrics
from sklearn.model_selection import LeaveOneOut, StratifiedKFold

import jaxreg
from jaxreg.families import BINOMIAL
from jaxreg.inputs import pose
from jaxreg.selection import alo
from jaxreg.selection.folds import make_folds

pytestmark = pytest.mark.filterwarnings("ignore:The best λ is at the end")
LAMS = np.geomspace(1e-8, 10, 10)
METRICS = {
    "log_loss": metrics.log_loss,
    "brier": metrics.brier_score_loss,
    "error_rate": lambda y, p, **options: metrics.zero_one_loss(y, p > 0.5, **options),
    "auc": lambda y, p, **options: 1 - metrics.roc_auc_score(y, p, **options),
}


def test_folds_equal_refits_for_every_scoring():
    (X, y), splitter = make_data("logistic"), StratifiedKFold(3)
    X[1::4] = X[::4]  # ties for the AUC
    weights = np.linspace(1, 3, 40)
    options = {"weights": weights, "offset": np.full(40, 0.3), "standardize": True}
    expected = {name: np.zeros(len(LAMS[::3])) for name in METRICS}
    for train, test in splitter.split(X, y):
        own = options | {"weights": weights * np.isin(range(40), train)}
        for i, lam in enumerate(LAMS[::3]):
            level, coef = exact("logistic", X, y, lam, **own)
            predicted = expit(level + (X[test] * coef).sum(1) + 0.3)
            for name, metric in METRICS.items():
                score = metric(y[test], predicted, sample_weight=weights[test])
                expected[name][i] += score * weights[test].sum() / weights.sum()
    for name in METRICS:
        best = jaxreg.logistic_cv(
            X, np.where(y, "yes", "no"), LAMS, splitter, scoring=name, **options
        )
        assert_allclose(best.scores[::3], expected[name], rtol=1e-6, err_msg=name)
    assert list(best.fit.classes) == ["no", "yes"]
    assert error(best.fit.coef, exact("logistic", X, y, best.lam, **options)[1]) < 1e-8


def test_a_number_of_folds_is_stratified():
    y = np.arange(103) < 10
    for fold in make_folds(5, pose(BINOMIAL, y * 1.0, y, {}).problem, {}):
        test = fold.test[fold.is_real]
        assert y[test].sum() == 2
        assert sorted([*test, *np.flatnonzero(fold.train)]) == list(range(103))


@pytest.mark.parametrize("shape", [TALL, WIDE])
@pytest.mark.parametrize("signal", [1, 30])
@pytest.mark.parametrize("seed", range(3))
def test_the_default_picks_a_lam_that_true_refits_approve(shape, signal, seed):
    rng, (X, _) = np.random.default_rng(seed), make_data(shape=shape, seed=seed)
    y = signal * (X[:, 0] - np.median(X[:, 0])) / X[:, 0].std() > rng.logistic(size=len(X))
    true, found = (jaxreg.logistic_cv(X, y, LAMS, cv).scores for cv in (LeaveOneOut(), "alo"))
    assert true[found.argmin()] <= 1.02 * true.min()
    assert found.min() == pytest.approx(true.min(), rel=0.03)


def test_a_row_that_alone_prevents_separation_is_refitted():
    X, y = make_data("logistic", (200, 5))
    X[:, 0] = 0
    X[[*np.flatnonzero(y)[:5], np.flatnonzero(y == 0)[0]], 0] = 1
    true, found = (jaxreg.logistic_cv(X, y, LAMS, cv).scores for cv in (LeaveOneOut(), "alo"))
    assert_allclose(found, true, rtol=3e-3)


def test_on_many_rows_interpolated_steps_match_those_of_each_lam():
    X, y = make_data("logistic", (4000, 50))
    lams, weights = (
        np.random.default_rng(0).permutation(np.r_[0, np.geomspace(1e-5, 10, 39)]),
        1 + y,
    )
    best = jaxreg.logistic_cv(X, y, lams, weights=weights)
    A, shares = np.column_stack([np.ones(4000), X]), weights / weights.sum()
    for lam, params, score in zip(lams, best.path.params, best.scores, strict=True):
        eta, penalty = A @ params, np.r_[0, np.full(50, 2 * lam)]
        curvature = shares * expit(eta) * expit(-eta)
        solved = np.linalg.solve((A.T * curvature) @ A + np.diag(penalty), A.T).T
        reach = (solved * A).sum(1)
        pull = shares * ((expit(eta) - y) * reach + solved @ (penalty * params))
        eta += pull / (1 - curvature * reach)
        assert score == pytest.approx(shares @ (np.logaddexp(0, eta) - y * eta), rel=3e-6)
    assert X.size * 50 > alo._LARGE_WORK


def test_the_auc_of_a_large_lam_is_that_of_its_direction():
    X, y = make_data("logistic")
    centred = X - X.mean(axis=0)
    products = centred * (y - y.mean())[:, None]
    ranked = (centred * (products.sum(0) - products)).sum(1)
    found = jaxreg.logistic_cv(X, y, LAMS * 1e4, scoring="auc").scores[-1]
    assert found == pytest.approx(1 - metrics.roc_auc_score(y, ranked), abs=0.01)


def test_the_default_grid_at_any_scale():
    X, y = make_data("logistic")
    best, scaled = jaxreg.logistic_cv(X, y, cv=3), jaxreg.logistic_cv(X * 1e30, y, cv=3)
    assert scaled.lam == pytest.approx(best.lam * 1e60, rel=1e-4)
    nearby = jaxreg.logistic_cv(X, y, best.lam * np.geomspace(0.8, 1.25, 50), 3)
    assert nearby.lam == pytest.approx(best.lam, rel=0.01)


def test_a_separated_lam_scores_infinity_and_the_rest_stand():
    X, _ = make_data("logistic")
    y, lams = X[:, 0] > np.median(X[:, 0]), np.r_[0, LAMS[1:]]
    with pytest.warns(jaxreg.FitWarning, match="At lam = 0 .*separated"):
        best = jaxreg.logistic_cv(X, y, lams)
    assert (best.scores[0], best.status[0]) == (np.inf, jaxreg.Status.SEPARATED)
    assert np.isfinite(best.scores[1:]).all()
    y[X[:, 0].argmax()] = False  # now only the fold without that row is separated
    with pytest.warns(jaxreg.FitWarning, match="with rows held out: .*separated"):
        best = jaxreg.logistic_cv(X, y, lams, 3)
    assert best.path.converged.all()
    assert best.scores[0] == np.inf


def test_a_class_that_a_fold_lacks_is_refused():
    X, _ = make_data("logistic")
    with pytest.raises(ValueError, match="Row 7 is the only one"):
        jaxreg.logistic_cv(X, np.arange(40) == 7, LAMS)
    with pytest.raises(ValueError, match="fold 0 have one class only"):
        jaxreg.logistic_cv(X, np.arange(40) < 9, LAMS, [(np.arange(14, 40), np.arange(14))])


@pytest.mark.parametrize("cv", ["alo", 3])
def test_under_jit(cv, x64):
    X, y = make_data("logistic")
    found = jax.jit(lambda X, y: jaxreg.logistic_cv(X, y, LAMS, cv).scores)(X, y)
    assert_allclose(found, jaxreg.logistic_cv(X, y, LAMS, cv).scores, rtol=1e-6)


@pytest.mark.parametrize("model", FITS)
@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_a_paths_degrees_of_freedom_and_norms(model, shape):
    (X, y), lams = make_data(model, shape), np.geomspace(1e3, 1e-3, 10)
    options = {"weights": np.linspace(1, 2, len(y)), "standardize": True}
    path = PATHS[model](X, y, lams, **options, **({"edf": True} if model == "logistic" else {}))
    fits = [FITS[model](X, y, lam, **options) for lam in lams]
    assert_allclose(path.edf, [fit.edf for fit in fits], rtol=1e-6)
    assert_allclose(path.residual_norm**2, [fit.deviance for fit in fits], rtol=2e-6)
    scale = np.sqrt(np.cov(X.T, aweights=options["weights"], ddof=0).diagonal())
    assert_allclose(path.penalty_norm, np.linalg.norm(path.coef * scale, axis=1))


def test_a_small_residual_norm_keeps_its_digits():
    X, y = make_data()
    y, lams = X[:, 0] + 1e-9 * y, np.r_[0, np.geomspace(1e-9, 1, 9)]
    expected = [np.sqrt(jaxreg.ridge(X, y, lam).deviance) for lam in lams]
    assert_allclose(jaxreg.ridge_path(X, y, lams).residual_norm, expected, rtol=1e-5)


def test_a_logistic_path_has_edf_on_request():
    with pytest.raises(jaxreg.NoInferenceError, match="edf=True"):
        _ = jaxreg.logistic_path(*make_data("logistic"), LAMS).edf


def test_difference_operators():
    image = np.random.default_rng(0).normal(size=(3, 5))
    expected = [*np.diff(image, 2, axis=0).ravel(), *np.diff(image, 2, axis=1).ravel()]
    assert_allclose(jaxreg.difference_operator((3, 5), 2) @ image.ravel(), expected)
    for shape, order in ((2, 2), (4, 0), (2.5, 1), ((), 1)):
        with pytest.raises(ValueError, match="pass"):
            jaxreg.difference_operator(shape, order)
