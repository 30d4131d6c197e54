"""Choosing λ for ridge regression, against refits at 150 digits."""

import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import TALL, WIDE, error, exact, make_data
from scipy.linalg import null_space
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit

import jaxreg
from jaxreg.selection import kfold

pytestmark = pytest.mark.filterwarnings(
    "ignore:The best λ is at the end", "ignore:.*rank deficient:jaxreg.FitWarning"
)
LAMS = np.array([3.0, 0.0, 1e9, 1e-13, 1e-3])


def refit_errors(X, y, lam, splits, weights, **options):
    """For each split, the held-out weight and weighted sum of squared errors."""
    for train, test in splits:
        kept = weights * np.bincount(train, minlength=len(y))
        level, coef = exact("ridge", X, y, lam, kept, rounded=False, **options)
        with mpmath.workdps(150):
            errors = (y[test].astype(object) - level - X[test].astype(object) @ coef).astype(float)
        yield weights[test].sum(), weights[test] @ errors**2


def pooled(X, y, splits, weights=None, lams=LAMS, **options):
    weights, splits = np.ones(len(y)) if weights is None else weights, list(splits)
    sums = [np.sum(list(refit_errors(X, y, lam, splits, weights, **options)), 0) for lam in lams]
    return [total / weight for weight, total in sums]


def hard_case(kind, shape):
    n, p = shape
    X, y = make_data(shape=shape)
    options = {"weights": np.ones(n)}
    if "single" in kind:
        X[:, 1] = np.arange(n) == 2
    if "twins" in kind:
        X[3], X[:, 2] = X[4], X[:, 0]
    if "outlier" in kind:
        X[0, 3] = 1e17
    if "units" in kind:
        X *= 2.0 ** np.resize([40, 0, -30, 3, -9], p)
    if "weights" in kind:
        options["weights"] = np.r_[1e14, 0, 1e-9, np.geomspace(1e-3, 1e3, n - 3)]
    if "free" in kind:
        options["penalty_factor"] = np.r_[0.5, 0, np.arange(1, p - 1)]
    if "tikhonov" in kind:
        options["tikhonov"] = jaxreg.difference_operator(p)
    return X, y, options | {"intercept": "origin" not in kind}


KINDS = ["plain", "single", "single free", "twins", "outlier", "units", "single units", "weights"]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((kind, shape) for kind in KINDS for shape in [(12, 5), (6, 8)]),
        ("tikhonov origin", (6, 8)),
    ],
)
def test_leave_one_out_equals_refits(kind, shape):
    X, y, options = hard_case(kind, shape)
    expected = pooled(X, y, KFold(len(y)).split(X), **options)
    assert_allclose(jaxreg.ridge_cv(X, y, LAMS, **options).scores, expected, rtol=1e-9)


def test_rows_of_leverage_one_are_not_refitted(monkeypatch):
    monkeypatch.setattr(kfold, "without_row", None)
    X, y, _ = hard_case("single", (12, 5))
    assert np.isfinite(jaxreg.ridge_cv(X, y, LAMS).scores).all()


def hat_matrix(X, lam, weights):
    A = np.column_stack([np.ones(len(X)), X])
    penalty = np.diag(np.r_[0, np.full(X.shape[1], lam)])
    return A @ np.linalg.solve((A.T * weights) @ A + penalty, A.T * weights)


@pytest.mark.parametrize("shape", [TALL, WIDE])
def test_gcv_the_evidence_and_the_standard_errors(shape):
    (X, y), (n, _), lams = make_data(shape=shape), shape, np.geomspace(0.1, 1e3, 5)
    weights, ones = np.linspace(0.5, 3, n), np.ones(n)
    hats = [hat_matrix(X, lam, weights) for lam in lams]
    gcv = [np.average((y - H @ y) ** 2, 0, weights) / (1 - H.trace() / n) ** 2 for H in hats]
    assert_allclose(jaxreg.ridge_cv(X, y, lams, "gcv", weights=weights).scores, gcv, rtol=1e-9)

    losses = np.array(
        [
            ((y - H @ y) / (1 - H.diagonal())) ** 2
            for H in (hat_matrix(X, lam, ones) for lam in lams)
        ]
    )
    best = jaxreg.ridge_cv(X, y, lams)
    assert_allclose(best.stderr, losses.std(axis=1, ddof=1) / n**0.5, rtol=1e-8)
    limit = (best.scores + best.stderr)[best.scores.argmin()]
    assert (best.lam, best.lam_1se) == (
        lams[best.scores.argmin()],
        lams[best.scores <= limit].max(),
    )

    def surprise(y, covariance):
        variance = y @ np.linalg.solve(covariance, y) / len(y)
        return -multivariate_normal(cov=variance * covariance).logpdf(y) / n

    N = null_space(ones[None])
    expected = [surprise(N.T @ y, N.T @ (np.eye(n) + X @ X.T / lam) @ N) for lam in lams]
    assert_allclose(jaxreg.ridge_cv(X, y, lams, "evidence").scores, expected, rtol=1e-9)
    expected = [surprise(y, np.diag(1 / weights) + X @ X.T / lam) for lam in lams]
    found = jaxreg.ridge_cv(X, y, lams, "evidence", weights=weights, intercept=False)
    assert_allclose(found.scores, expected, rtol=1e-9)
    at_zero = jaxreg.ridge_cv(X, y, LAMS, "evidence").scores
    assert at_zero[1] == (np.inf if shape == TALL else pytest.approx(at_zero[3]))


@pytest.mark.parametrize(
    ("kind", "splitter"),
    [
        ("plain", KFold(4, shuffle=True, random_state=0)),
        ("single", KFold(4)),
        ("outlier units", KFold(4)),
        ("weights", TimeSeriesSplit(4)),
        ("twins", ShuffleSplit(4, test_size=8, train_size=28, random_state=0)),
    ],
)
@pytest.mark.parametrize("standardize", [False, True])
def test_folds_equal_refits_on_their_own_scale(kind, splitter, standardize):
    X, y, options = hard_case(kind, TALL)
    lams = LAMS[:3] if kind == "single" and standardize else LAMS
    lams = np.resize(lams, 5)
    found = jaxreg.ridge_cv(X, y, lams, splitter, standardize=standardize, **options)
    expected = pooled(X, y, splitter.split(X), lams=lams, standardize=standardize, **options)
    assert_allclose(found.scores, expected, rtol=1e-8)


def test_groups_reach_the_splitter_and_pairs_stand_for_one():
    X, y = make_data()
    labels = np.array(list("abcd"))[np.arange(40) % 4]
    pairs = list(GroupKFold(4).split(X, y, labels))
    found = jaxreg.ridge_cv(X, y, LAMS, GroupKFold(4), cv_groups=labels)
    assert_allclose(found.scores, pooled(X, y, pairs), rtol=1e-9)
    assert_allclose(jaxreg.ridge_cv(X, y, LAMS, pairs).scores, found.scores, rtol=1e-12)
    means = [total / weight for weight, total in refit_errors(X, y, 3.0, pairs, np.ones(40))]
    assert found.stderr[0] == pytest.approx(np.std(means, ddof=1) / 2)


def test_shuffled_folds_follow_the_seed_and_ignore_deleted_rows():
    X, y = make_data()
    first, again, other = (jaxreg.ridge_cv(X, y, LAMS, 4, seed=seed).scores for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).all()
    assert (first != jaxreg.ridge_cv(X, y, LAMS, KFold(4)).scores).all()
    longer, weights = np.insert(X, [0, 7], np.nan, 0), np.insert(np.ones(40), [0, 7], 0)
    found = jaxreg.ridge_cv(longer, np.insert(y, [0, 7], np.nan), LAMS, 4, weights=weights)
    assert_allclose(found.scores, first, rtol=1e-10)


@pytest.mark.parametrize("cv", ["loo", 4])
@pytest.mark.parametrize("kind", ["noisy", "tied", "exact"])
def test_many_targets_score_as_each_does_alone(cv, kind):
    rng, (X, _) = np.random.default_rng(1), make_data()
    if kind == "tied":
        X = np.tile(np.linalg.qr(rng.normal(size=(10, 5)))[0], (4, 1))
        cv = cv if cv == "loo" else KFold(4)
    noise = 1e-7 if kind == "exact" else np.geomspace(0.1, 30, 8)
    Y = (X @ rng.normal(size=(5, 8)) + noise * rng.normal(size=(40, 8))) * np.geomspace(1, 1e6, 8)
    alone = [jaxreg.ridge_cv(X, y, LAMS, cv) for y in Y.T]
    best = jaxreg.ridge_cv(X, Y, LAMS, cv, per_target=True)
    assert_allclose(best.scores.T, [one.scores for one in alone], rtol=1e-7)
    assert_allclose(
        best.scores.min(0), best.scores[(LAMS[:, None] == best.lam).argmax(0), range(8)]
    )
    assert error(best.fit.coef.T, jaxreg.ridge(X, Y, best.lam).coef.T) < 1e-9
    assert error(best.path.coef, np.stack([one.path.coef for one in alone], -1)) < 1e-9
    assert_allclose(jaxreg.ridge_cv(X, Y, LAMS, cv).scores, best.scores.mean(1), rtol=1e-9)
    copy = pickle.loads(pickle.dumps(best))
    assert_allclose(copy.path.residual_norm, best.path.residual_norm)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(best)) < best.path.coef.size + 100
    assert not any(np.shape(leaf)[:1] == (40,) for leaf in jax.tree.leaves(best))


@pytest.mark.parametrize("cv", ["loo", "evidence", 4])
@pytest.mark.parametrize(("scale", "noise"), [(1, 1), (1e-60, 1), (1e60, 1), (1, 1e-4)])
def test_the_default_grid_finds_the_optimum_between_its_points(cv, scale, noise):
    X, y = make_data()
    X, y = X * scale, X @ np.arange(5) / 9 + noise * np.cos(np.arange(40) ** 2)
    best = jaxreg.ridge_cv(X, y, cv=cv)

    def score(log):
        return jaxreg.ridge_cv(X, y, np.full(5, np.exp(log)), cv).scores[0]

    start = np.log(best.lam)
    least = minimize_scalar(score, bounds=(start - 8, start + 8), options={"xatol": 1e-3}).fun
    assert score(start) <= min(least, best.scores.min()) + 1e-9 * abs(least)
    assert error(best.fit.coef, jaxreg.ridge(X, y, best.lam).coef) < 1e-9
    assert np.isfinite(best.fit.stderr).all()


def test_large_wide_data_agrees_with_the_dual_formulas():
    X, y = make_data(shape=(70, 2000))
    weights, lams = np.r_[0, np.linspace(1, 2, 69)], np.geomspace(1e-3, 1e6, 5)
    best = jaxreg.ridge_cv(X, y, lams, weights=weights, standardize=True, inference=True)
    X, y, w = X[1:], y[1:], weights[1:]
    scale = np.sqrt(np.average((X - np.average(X, 0, w)) ** 2, 0, w))
    Z = (X - X.mean(axis=0)) / scale
    for i, lam in enumerate(lams):
        bordered = np.block([[Z @ Z.T + np.diag(lam / w), np.ones((69, 1))], [np.ones(69), 0]])
        inverse = np.linalg.inv(bordered)[:-1, :-1]
        duals = inverse @ y
        assert best.scores[i] == pytest.approx(np.average((duals / inverse.diagonal()) ** 2, 0, w))
        assert error(best.path.coef[i], duals @ Z / scale) < 1e-9
        assert best.path.edf[i] == pytest.approx(69 - lam * (inverse.diagonal() / w).sum())
        assert best.path.residual_norm[i] == pytest.approx(lam * np.sqrt(duals**2 @ (1 / w)))
    assert best.fit.edf == pytest.approx(best.path.edf[lams == best.lam][0])
    assert_allclose(best.fit.predict(X), best.path.predict(X)[lams == best.lam][0])


def test_a_best_lam_at_the_end_is_reported():
    X, y = make_data()
    with pytest.warns(jaxreg.FitWarning, match=r"end of lams \(1000\)"):
        assert jaxreg.ridge_cv(X, y, np.geomspace(1e3, 1e7, 5)).is_at_end
    assert not jaxreg.ridge_cv(X, y, np.geomspace(1e-4, 1e4, 5)).is_at_end
    assert not jaxreg.ridge_cv(X, y, LAMS, penalty_factor=np.zeros(5)).is_at_end


def test_a_constant_target_has_no_say_in_the_evidence():
    X, y = make_data()
    found = jaxreg.ridge_cv(X, np.c_[y, np.ones((40, 7))], cv="evidence")
    assert found.lam == pytest.approx(jaxreg.ridge_cv(X, y, cv="evidence").lam, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cv": "alo"}, "cv is 'alo'"),
        ({"cv": 2.5}, "cv is 2.5"),
        ({"cv": KFold}, "cv is <class"),
        ({"cv": GroupKFold(3)}, "as cv_groups"),
        ({"cv": 4, "seed": -1}, "seed is -1"),
        ({"cv": 1}, "from 2 folds"),
        ({"cv": 41}, "number of rows, 40"),
        ({"cv": []}, "no folds"),
        ({"cv": np.arange(40) % 4}, "vector of fold ids.*PredefinedSplit"),
        ({"cv": ["a", "b"] * 20}, "vector of fold ids"),
        ({"cv": [([0, 1], [40])]}, "Fold 0"),
        ({"cv": [([0, 1], [])]}, "no test rows"),
        ({"cv": 4, "cv_groups": np.arange(40)}, "needs a splitter"),
        ({"cv": GroupKFold(2), "cv_groups": [1, 2]}, "cv_groups has shape"),
        ({"scoring": "auc"}, "scoring is 'auc'"),
        ({"lams": -LAMS}, "lams is negative"),
        ({"lams": []}, "at least one"),
        ({"lams": np.zeros(5), "cv": "evidence"}, "above 0"),
        ({"weights": np.eye(40)[0]}, "at least two"),
        ({"offset": np.full(40, np.nan)}, "offset is NaN in row 0"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        jaxreg.ridge_cv(*make_data(), **{"lams": LAMS} | arguments)


@pytest.mark.parametrize(("cv", "is_x64"), [("loo", True), (4, False)])
def test_under_jit_and_vmap_only_a_bad_lane_fails(cv, is_x64):
    sets = [make_data(), hard_case("single", TALL)[:2], make_data(seed=2)]
    X, y = map(np.array, zip(*sets, strict=True))
    expected = [jaxreg.ridge_cv(*data, LAMS, cv) for data in sets[:2]]
    y[2, 0] = np.nan

    def choose(X, y):
        best = jaxreg.ridge_cv(X, y, LAMS, cv, inference=False)
        return best.scores, best.fit.coef, best.status

    with jax.enable_x64(is_x64):
        scores, coef, status = map(np.asarray, jax.jit(jax.vmap(choose))(X, y))
    assert_allclose(scores[:2], [one.scores for one in expected], rtol=1e-9 if is_x64 else 1e-3)
    assert error(coef[0], expected[0].fit.coef) < (1e-9 if is_x64 else 1e-3)
    assert np.isnan(coef[2]).all()
    assert (status[2] == jaxreg.Status.INVALID_DATA).all()


def test_float32_arrays_give_float32():
    X, y = make_data()
    best = jaxreg.ridge_cv(jnp.asarray(X), jnp.asarray(y))
    assert best.scores.dtype == best.fit.coef.dtype == np.float32
    assert best.lam == pytest.approx(jaxreg.ridge_cv(X, y).lam, rel=0.02)
