"""The gradients of the scores, and the descent that follows them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import TALL, WIDE, compilations, error, make_data

import jaxreg
from jaxreg import operands, routes
from jaxreg.families import BINOMIAL, GAUSSIAN, as_family
from jaxreg.inputs import pose
from jaxreg.selection import tuning
from jaxreg.selection.calls import for_cv, make_recipe
from jaxreg.selection.folds import make_folds
from jaxreg.selection.gradient import smooth_scores
from jaxreg.selection.study import Study

CALLS = {"ridge": jaxreg.ridge_cv, "logistic": jaxreg.logistic_cv}


def differences(function, at, step=1e-4):
    return [
        (function(at + move) - function(at - move)) / (2 * step) for move in step * np.eye(len(at))
    ]


def tied(shape):
    """Centred columns whose singular values all are 3."""
    X = make_data(shape=shape)[0]
    left, values, right = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    return 3 * (left * (values > 1e-9)) @ right


@pytest.mark.parametrize(
    ("model", "cv", "shape"),
    [
        ("ridge", "loo", TALL),
        ("ridge", "gcv", TALL),
        ("ridge", 3, TALL),
        ("ridge", "loo", WIDE),
        ("ridge", 3, WIDE),
        ("logistic", "alo", TALL),
        ("logistic", 3, TALL),
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_gradients_match_finite_differences(model, cv, shape, is_tied, x64):
    X, y = make_data(model, shape)
    X, index = tied(shape) if is_tied else X, np.arange(shape[1]) % 3
    logs = np.zeros(3) if is_tied else np.array([-1.0, 0.5, -3.0])
    options = {"penalty_factor": np.ones(shape[1]), "tol": 1e-11}
    request = pose(GAUSSIAN if model == "ridge" else BINOMIAL, X, y, options)
    study = Study.of(request.problem, request.tol, None, make_recipe(request, cv, {}, False))
    folds = list(make_folds(cv, study.problem, {})) if cv == 3 else []
    value, gradient = tuning._objective(study, np.ones(shape[1]), index, folds)(logs)

    def score(logs):
        own = options | {"penalty_factor": np.exp(logs)[index]}
        return CALLS[model](X, y, [1.0], cv, **own).scores[0]

    assert value == pytest.approx(score(logs), rel=1e-9)
    assert error(gradient, differences(score, logs)) < 1e-6


SOFT_L1 = jaxreg.Family(lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2))


def make_problem(family, shape):
    """Return X, a y that suits `family`, and the `cv` of its leave-one-out formula."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=shape) * (rng.random(shape) < 0.6)
    eta = X[:, :3] / 2
    if family == "multinomial":
        return X, (eta + rng.gumbel(size=eta.shape)).argmax(1), "alo"
    if family == "gaussian":
        return X, eta + rng.normal(size=eta.shape), "loo"
    return X, sample_responses(rng, "gaussian" if family is SOFT_L1 else family, eta[:, 0]), "alo"


@np.errstate(all="ignore")  # as inside a public call
def check_gradient(family, X, y, cv, **options):
    """Compare the adjoint with finite differences of the score. Return the posed problem."""
    index, base = (
        np.arange(X.shape[1]) % 3,
        1.0 * (np.arange(X.shape[1]) != options.pop("free", -1)),
    )
    options |= {"penalty_factor": base, "tol": 1e-11}
    request = pose(as_family(family, GAUSSIAN), X, y, options)
    request, cv = for_cv(request, cv, None, options)
    recipe = make_recipe(request, cv, options, False)
    study = Study.of(request.problem, request.tol, None, recipe).with_totals()
    folds = list(make_folds(cv, study.problem, {})) if cv == 3 else []
    evaluate, logs = tuning._objective(study, base, index, folds), np.array([-1.0, 0.5, -2.0])
    value, gradient = evaluate(logs)
    factor = base * np.exp(logs)[index]
    penalized = study.changed(penalty=replace(study.problem.penalty, factor=factor))
    expected = smooth_scores(penalized, penalized.problem, np.ones(1), folds)[0, 0]
    assert value == pytest.approx(expected, rel=1e-9)
    assert error(gradient, differences(lambda logs: evaluate(logs)[0], logs)) < 1e-6
    return study.problem


@pytest.mark.parametrize(
    ("family", "scoring"),
    [
        ("gaussian", "squared_error"),
        *(("binomial", scoring) for scoring in ("log_loss", "brier")),
        *(("multinomial", scoring) for scoring in ("log_loss", "brier")),
        *(("poisson", scoring) for scoring in ("log_loss", "deviance", "squared_error")),
        *((SOFT_L1, scoring) for scoring in ("loss", "deviance", "squared_error")),
    ],
)
@pytest.mark.parametrize("has_folds", [False, True])
@pytest.mark.parametrize("shape", [TALL, (24, 30)])
def test_gradients_of_every_family_and_scoring(family, scoring, has_folds, shape, x64):
    X, y, formula = make_problem(family, shape)
    X[:, 4] = np.sin(np.arange(len(y)))  # unpenalized, so it must not separate the classes
    weights = np.arange(len(y)) % 7 / 3
    options = {"scoring": scoring, "weights": weights, "standardize": True, "free": 4}
    if family != "multinomial":
        options["offset"] = np.cos(np.arange(len(y))) / 4
    check_gradient(family, X, y, 3 if has_folds else formula, **options)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("has_folds", [False, True])
@pytest.mark.parametrize("shape", [TALL, (24, 30)])
@pytest.mark.parametrize("intercept", [False, True])
def test_gradients_with_sparse_X(family, has_folds, shape, intercept, monkeypatch, x64):
    monkeypatch.setattr(operands, "_ONE_BLOCK", 0)
    X, y, formula = make_problem(family, shape)
    cv = 3 if has_folds else formula
    assert check_gradient(family, scipy.sparse.csr_array(X), y, cv, intercept=intercept).X.is_sparse


@pytest.mark.parametrize("family", ["gaussian", "poisson", "multinomial"])
def test_gradients_of_matrix_free_fits(family, monkeypatch, x64):
    monkeypatch.setattr(operands, "_ONE_BLOCK", 0)
    monkeypatch.setattr(routes, "_prefers_products", lambda problem: True)
    X, y, _ = make_problem(family, (60, 12))
    assert check_gradient(family, scipy.sparse.csr_array(X), y, 3).is_matrix_free


@pytest.mark.parametrize("cv", [3, "loo", "gcv"])
@pytest.mark.parametrize("shape", [(40, 6), (30, 5000)])
def test_gradients_with_an_incomplete_basis(cv, shape, x64):
    X, y, _ = make_problem("gaussian", shape)
    X[:, 1], X[:, 5] = X[:, 0], 2.0
    check_gradient("gaussian", X / shape[1] ** 0.5, y, cv)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "multinomial", SOFT_L1])
def test_tune_compiles_nothing(family):
    X, y, formula = make_problem(family, (43, 7))
    with compilations() as compiled:
        for cv in (formula, 3):
            jaxreg.tune(X, y, np.arange(7) % 2, cv, family=family)
    assert not compiled


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
def test_tune_follows_float32_input(family):
    X, y, formula = make_problem(family, (200, 6))
    for cv in (formula, 3):
        expected = jaxreg.tune(X, y, np.arange(6) // 3, cv, family=family)
        with jax.enable_x64(False):
            result = jaxreg.tune(jnp.asarray(X), y, np.arange(6) // 3, cv, family=family)
        assert result.lam.dtype == result.fit.coef.dtype == np.float32
        assert result.score == pytest.approx(expected.score, rel=1e-3)


@pytest.mark.parametrize(("model", "cv", "shape"), [("ridge", "loo", WIDE), ("ridge", 3, TALL)])
def test_a_caller_can_differentiate_the_scores(model, cv, shape, x64):
    X, y = make_data(model, shape)
    rng, inputs = np.random.default_rng(0), (X, y, np.linspace(1, 2, len(y)), np.array([2.0]))
    moves = tuple(rng.normal(size=np.shape(array)) for array in inputs)

    def score(t):
        X, y, weights, lams = (
            array + t[0] * move for array, move in zip(inputs, moves, strict=True)
        )
        return CALLS[model](X, y, lams, cv, weights=weights, standardize=True).scores[0]

    assert_allclose(jax.grad(score)(np.zeros(1)), differences(score, np.zeros(1), 1e-5), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "cv", "shape"),
    [("ridge", "loo", TALL), ("ridge", 3, TALL), ("ridge", "loo", WIDE), ("logistic", 3, TALL)],
)
def test_tune_reaches_a_minimum_below_that_of_one_lam(model, cv, shape):
    X, y = make_data(model, shape)
    index = np.arange(shape[1]) % 3
    X = X * np.array([1, 1e4, 1e-3])[index]
    family = "gaussian" if model == "ridge" else "binomial"
    best = jaxreg.tune(X, y, np.array(list("cab"))[index], cv, family=family, shrinkage=0)
    assert best.groups == ("a", "b", "c")
    assert best.converged
    assert_allclose(best.penalty_factor, best.lam[[2, 0, 1]][index])

    def choose(factor):
        return CALLS[model](X, y, [1.0], cv, penalty_factor=factor)

    assert error(best.fit.coef, choose(best.penalty_factor).fit.coef) < 1e-9
    assert best.score == pytest.approx(best.scores.min(), rel=1e-5)
    assert best.score < CALLS[model](X, y, cv=cv, penalty_factor=np.ones(len(index))).scores.min()
    for group in range(3):
        for change in (0.7, 1.4):
            moved = choose(best.penalty_factor * np.where(index == group, change, 1))
            assert moved.scores[0] > best.score * (1 - 1e-5)


def test_with_many_targets_and_a_lam_per_column_noise_is_shut_out():
    rng, (X, _) = np.random.default_rng(0), make_data()
    Y = X[:, :2] @ rng.normal(size=(2, 8)) * 3 + rng.normal(size=(40, 8))
    options = {"penalty_factor": [0, 1, 1, 1, 1], "standardize": True}
    best = jaxreg.tune(X, Y, np.arange(5), shrinkage=0, **options)
    assert best.penalty_factor[0] == 0
    assert best.lam[2:].min() > 100 * best.lam[1]
    assert best.fit.coef.shape == (5, 8)


def test_the_descent_sees_the_refits_of_weak_rows():
    X, y = make_data()
    X[:, 2], y[4] = np.arange(40) == 4, 20
    options = {"penalty_factor": [1, 1, 0, 1, 1], "standardize": True}
    best = jaxreg.tune(X, y, np.arange(5) % 3, shrinkage=0, **options)
    assert best.scores.min() == pytest.approx(best.score, rel=1e-8)
    assert best.score <= jaxreg.ridge_cv(X, y, **options).scores.min()
    nearly_separated = X[:, 0] + 0.2 * np.cos(np.arange(40)) > np.median(X[:, 0])
    best = jaxreg.tune(X, nearly_separated, np.arange(5) % 3, family="binomial", shrinkage=0)
    assert best.scores.min() == pytest.approx(best.score, rel=1e-5)


def sample_responses(rng, family, eta):
    if family == "gaussian":
        return eta + rng.normal(size=len(eta))
    return rng.poisson(np.exp(eta)) if family == "poisson" else rng.logistic(size=len(eta)) < eta


def compare_test_losses(family, coef, groups, repeat_count=6):
    """Return the test loss of `tune` over that of one λ, on 40 rows."""
    rng, losses = np.random.default_rng(0), np.zeros(2)
    X_test = rng.normal(size=(5000, len(coef)))
    y_test = 1.0 * sample_responses(rng, family, X_test @ coef)
    for _ in range(repeat_count):
        X = rng.normal(size=(40, len(coef)))
        y = sample_responses(rng, family, X @ coef)
        single = jaxreg.ridge_cv(X, y) if family == "gaussian" else jaxreg.glm_cv(X, y, family)
        for index, result in enumerate((jaxreg.tune(X, y, groups, family=family), single)):
            eta = result.fit.linear_predictor(X_test)
            losses[index] += as_family(family, GAUSSIAN).deviance(eta, y_test).mean()
    return losses[0] / losses[1]


@pytest.mark.parametrize(
    ("family", "size"), [("gaussian", 0.3), ("binomial", 0.4), ("poisson", 0.15)]
)
def test_tune_is_no_worse_than_one_lam_if_groups_are_alike(family, size):
    assert compare_test_losses(family, np.full(10, size), np.arange(10)) < 1.02


def test_tune_keeps_its_gain_if_groups_differ():
    assert compare_test_losses("gaussian", 1.0 * (np.arange(40) < 10), np.arange(40) // 10) < 0.8


def test_shrinkage_is_invariant_to_units_and_duplicated_targets():
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(40, 10)), np.arange(10) // 2
    y = X[:, 0] + X[:, 1] + rng.normal(size=40)
    expected = jaxreg.tune(X, y, groups)
    assert_allclose(expected.lams[-1], expected.lam)
    assert expected.scores[-1] == pytest.approx(expected.score)
    assert_allclose(jaxreg.tune(X, 1e6 * y, groups).lam, expected.lam, rtol=1e-3)
    assert_allclose(jaxreg.tune(X, np.c_[y, y], groups).lam, expected.lam, rtol=1e-3)
    scales = 100.0 ** np.arange(-2, 3)
    assert jaxreg.tune(X * scales[groups], y, groups).score < 1.05 * expected.score


def test_stopping_early_is_reported():
    with pytest.warns(jaxreg.FitWarning, match="max_steps, 1"):
        assert not jaxreg.tune(*make_data(), np.arange(5) % 3, max_steps=1).converged


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"groups": [0, 1]}, "X has 5 columns"),
        ({"groups": [0, 1, None, 1, 1]}, "missing for column 2"),
        ({"family": "poison"}, "family is 'poison'"),
        ({"tikhonov": np.eye(5)}, "no groups"),
        ({"cv": "evidence"}, "evidence"),
        ({"family": "binomial", "scoring": "auc"}, "no gradient"),
        ({"penalty_factor": -np.ones(5)}, "penalty_factor is negative"),
        ({"max_steps": -1}, "max_steps"),
        ({"shrinkage": -1}, "shrinkage is -1"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        jaxreg.tune(*make_data("logistic"), **{"groups": np.arange(5)} | arguments)
