"""Fits to batches equal those in memory, in few passes and in memory that does not grow."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import compilations, error, exact, make_data

import jaxreg
from jaxreg import stream
from jaxreg.stream import source, survey

SHAPE, LAMS = (700, 5), np.logspace(1, -5, 20)
STATISTICS = ("params", "stderr", "loglik", "aic", "bic", "deviance", "null_deviance", "df_resid")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Of 128 rows, so that these few rows take many."""
    monkeypatch.setattr(source, "BLOCK_NUMBERS", 128 * 64)


class Batches:
    """Ragged and empty batches, which reuse one buffer."""

    def __init__(self, *arrays, cuts=(0, 1, 1, 40, 333, 334, 600)):
        self.arrays, self.cuts, self.passes = arrays, cuts, 0

    def __call__(self):
        self.passes += 1
        buffer = np.empty_like(self.arrays[0])
        for X, *others in zip(*(np.split(a, self.cuts) for a in self.arrays), strict=True):
            buffer[: len(X)] = X
            yield buffer[: len(X)], *others


def weighted(model, seed=0):
    X, y = make_data(model, SHAPE, seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(y)).astype(float)
    weights[128:300] = 0
    X[weights == 0] = np.nan
    return X, y, weights


def assert_same(found, expected, names=STATISTICS, rtol=1e-9):
    assert type(found) is type(expected)
    for name in names:
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol, 1e-13, name)


@pytest.mark.parametrize("cov_type", ["classical", "hc1", "hc3"])
@pytest.mark.parametrize("intercept", [True, False])
def test_ols(cov_type, intercept):
    X, y, weights = weighted("ridge")
    batches, options = Batches(X, y, weights), {"cov_type": cov_type, "intercept": intercept}
    fit, expected = stream.ols(batches, **options), jaxreg.ols(X, y, weights=weights, **options)
    assert_same(fit, expected, (*STATISTICS, "r2", "sigma2", "cov", "pvalue"))
    assert batches.passes == (1 if cov_type == "classical" else 2)
    assert str(fit.summary()) == str(expected.summary())
    new = np.nan_to_num(X[:3])
    found, wanted = (f.predict_interval(new, weights=1.0) for f in (fit, expected))
    np.testing.assert_allclose(found, wanted, 1e-9)


def test_a_streamed_fit_is_an_ordinary_one(tmp_path):
    X, y = make_data("ridge", SHAPE)
    fit = stream.ols(Batches(X + 100, y))
    jaxreg.save(tmp_path / "fit", fit)
    np.testing.assert_array_equal(jaxreg.load(tmp_path / "fit").predict(X), fit.predict(X))
    expected = jaxreg.diagnose(jaxreg.ols(X + 100, y), X + 100, y)
    np.testing.assert_allclose(jaxreg.diagnose(fit, X + 100, y).cooks, expected.cooks, 1e-7)


@pytest.mark.parametrize("model", ["ridge", "logistic"])
def test_columns_with_large_offsets_and_a_drift_keep_their_digits(model):
    X, y = make_data(model, (300, 3))
    X += [1e9, -1e12, 0]
    X[:, 0] += np.arange(300) / 30
    y = y + 1e9 * (model == "ridge")
    fit = getattr(stream, model)(Batches(X, y), 0.0)
    intercept, coef = exact(model, X, y, 0.0)
    assert error(fit.coef, coef) < 1e-11
    assert fit.intercept == pytest.approx(intercept, rel=1e-11)
    np.testing.assert_allclose(fit.predict(X), getattr(jaxreg, model)(X, y, 0.0).predict(X), 1e-10)


def test_nearly_dependent_columns_and_nearly_no_noise():
    X, y = make_data("ridge", (300, 3))
    X[:, 2] = X[:, 0] + 1e-6 * X[:, 2]
    assert error(stream.ols(Batches(X, y)).coef, exact("ridge", X, y, 0.0)[1]) < 1e-8
    y = X[:, :2] @ [1, 2] + 1e-7 * y
    assert_same(stream.ols(Batches(X[:, :2], y)), jaxreg.ols(X[:, :2], y), ["sigma2"], 1e-7)


@pytest.mark.parametrize("rows", [700, 4])
def test_dependent_columns_give_the_least_norm(rows):
    X, y = (a[:rows] for a in make_data("ridge", SHAPE))
    X[:, 4], X[:, 3] = X[:, 0] - 2 * X[:, 1], 7.0
    with pytest.warns(jaxreg.FitWarning, match="rank deficient"):
        fit, expected = stream.ols(Batches(X, y)), jaxreg.ols(X, y)
    assert_same(fit, expected, ("params", "stderr", "rank", "df_resid"), 1e-8)


@pytest.mark.parametrize(
    "options",
    [{"standardize": True}, {"tikhonov": np.diff(np.eye(5), axis=0)}, {"solver": "newton"}],
    ids=lambda options: next(iter(options)),
)
def test_ridge_with_many_targets(options):
    X, y, weights = weighted("ridge")
    Y = np.column_stack([y, 50 - y**2])
    batches, whole = Batches(X, Y, weights), {"weights": weights, **options}
    path = stream.ridge_path(batches, 100 * LAMS, **options)
    assert batches.passes == 1
    names = ("params", "edf", "residual_norm", "penalty_norm")
    assert_same(path, jaxreg.ridge_path(X, Y, 100 * LAMS, **whole), names, 1e-7)
    if "solver" not in options:
        fit = stream.ridge(batches, [3.0, 80.0], cov_type="hc2", **options)
        assert_same(fit, jaxreg.ridge(X, Y, [3.0, 80.0], cov_type="hc2", **whole))


@pytest.mark.parametrize("cv", ["loo", "gcv", "evidence"])
def test_ridge_cv(cv):
    X, y, weights = weighted("ridge")
    batches = Batches(X, y, weights)
    best, expected = stream.ridge_cv(batches, cv=cv), jaxreg.ridge_cv(X, y, cv=cv, weights=weights)
    assert batches.passes == (2 if cv == "loo" else 1)
    assert_same(best, expected, ("lams", "scores", *["stderr"] * (cv == "loo")))
    assert_same(best.fit, expected.fit, ("lam", *STATISTICS), 1e-6)
    assert_same(pickle.loads(pickle.dumps(best)).path, expected.path, ["params"])


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize("rows", [700, 5])
def test_leave_one_out_with_rows_of_leverage_one(rows):
    X, y = (a[:rows] for a in make_data("ridge", SHAPE))
    X[:, 0], X[3, 1] = np.arange(rows) == rows - 1, 1e7
    lams, batches = np.r_[0, np.logspace(-9, 3, 7)], Batches(X, y)
    assert_same(stream.ridge_cv(batches, lams), jaxreg.ridge_cv(X, y, lams), ["scores"], 1e-7)
    assert batches.passes == 2


def test_folds_take_one_pass_whatever_the_batches():
    X, y, weights = weighted("ridge")
    batches, lams = Batches(X, y, weights), np.logspace(-2, 4, 7)
    best = stream.ridge_cv(batches, lams, 4, standardize=True)
    assert batches.passes == 1
    dealt = survey._deal(0, weights > 0, 4, 0)
    assert np.ptp(np.bincount(dealt[weights > 0].astype(int))) <= 1
    pairs = [(dealt != fold, dealt == fold) for fold in range(4)]
    expected = jaxreg.ridge_cv(X, y, lams, pairs, weights=weights, standardize=True)
    assert_same(best, expected, ("scores", "stderr", "lam"))
    assert_same(best.fit, expected.fit)


@pytest.mark.parametrize("labels", ["text", "proportions", "three"])
def test_logistic_on_batches_sorted_by_class(labels):
    X, y, weights = weighted("logistic")
    y = {
        "text": np.where(y > 0, "a", "b"),
        "proportions": np.where(np.arange(len(y)) % 3, y, 0.25),
        "three": (y + (np.arange(len(y)) % 3 == 0)).astype(int) * 5 - 5,
    }[labels]
    X, y, weights = (a[np.argsort(y)[::-1]] for a in (X, y, weights))
    batches, options = Batches(X, y, weights), {"cov_type": "hc1" if labels == "three" else "hc3"}
    fit, expected = (
        stream.logistic(batches, **options),
        jaxreg.logistic(X, y, weights=weights, **options),
    )
    assert_same(fit, expected, rtol=1e-8)
    np.testing.assert_array_equal(fit.classes, expected.classes)
    assert batches.passes <= 10

    batches.passes = 0
    path = stream.logistic_path(batches, LAMS, standardize=True)
    expected = jaxreg.logistic_path(X, y, LAMS, weights=weights, standardize=True)
    assert error(path.coef.reshape(20, -1), expected.coef.reshape(20, -1)) < 1e-6
    assert_same(path, expected, ["residual_norm"], 1e-6)
    assert batches.passes <= 10


def test_separation():
    X, y = make_data("logistic", SHAPE)
    X[:, 2] = (y > 0) & (np.arange(len(y)) > 690)
    with pytest.raises(jaxreg.SeparationError, match="column of X: 2"):
        stream.logistic(Batches(X, y))
    y, lams = X[:, 0] > 0, np.r_[LAMS[1:], 0]
    with pytest.warns(jaxreg.FitWarning, match="lam = 0 .*separated"):
        path = stream.logistic_path(Batches(X, y), lams)
    assert np.isnan(path.coef[-1]).all()
    assert error(path.coef[:-1], jaxreg.logistic_path(X, y, lams[:-1]).coef) < 1e-6


def test_frames_are_matched_by_name_and_other_batches_compile_nothing():
    X, y = make_data("logistic", SHAPE)
    frame = pd.DataFrame(X, columns=list("abcde"))
    expected = stream.logistic(Batches(X[:500], y[:500]))
    with compilations() as seen:
        stream.logistic(Batches(X, y, cuts=(3, 17, 99, 650)))
    assert not seen
    fit = stream.logistic(
        lambda: [(frame[:9], y[:9]), ([], []), (frame.iloc[9:500, ::-1], y[9:500])]
    )
    assert fit.terms == ("Intercept", *"abcde")
    assert_same(fit, expected)


@pytest.mark.parametrize("change", ["value", "signs", "label", "weight", "fewer", "spent"])
def test_data_that_changes_between_passes_is_refused(change):
    X, y = make_data("logistic", SHAPE)
    weights, calls = np.ones(len(y)), iter(range(99))

    def batches():
        if next(calls) == 1:
            X[5, 1] = np.nextafter(X[5, 1], 9) if change == "value" else X[5, 1]
            X[6, :2] *= -1 if change == "signs" else 1
            y[7] = 1 - y[7] if change == "label" else y[7]
            weights[8] = {"weight": 2, "fewer": 0}.get(change, 1)
            if change == "spent":
                return
        yield X, y, weights

    for call in (stream.logistic, stream.ridge_cv):
        with pytest.raises(ValueError, match="different data on pass 2"):
            call(batches)
        weights[8], calls = 1, iter(range(99))


def test_the_order_of_the_rows_may_change():
    X, y = make_data("logistic", SHAPE)
    rng = np.random.default_rng(0)

    def batches():
        return ((X[rows], y[rows]) for rows in np.array_split(rng.permutation(len(y)), 3))

    assert_same(stream.logistic(batches), jaxreg.logistic(X, y), rtol=1e-8)


def test_the_source_runs_under_the_callers_settings_and_may_give_jax_arrays():
    X, y = (a.astype(np.float32) for a in make_data("logistic", SHAPE))

    def batches():
        assert not jax.config.jax_enable_x64
        assert not jax.config.jax_disable_jit
        yield jnp.asarray(X), jnp.asarray(y)

    assert_same(stream.logistic(batches, jnp.float32(0.5)), jaxreg.logistic(X, y, 0.5), rtol=1e-8)


@pytest.mark.parametrize("call", [stream.ols, stream.ridge_cv, stream.logistic])
def test_memory_does_not_grow_with_the_rows(call):
    X, y = make_data("logistic", SHAPE)

    def peak(count):
        tracemalloc.start()
        call(lambda: ((X + 0, y) for _ in range(count)))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    assert peak(40) < peak(2) + 10 * X.nbytes


def test_large_batches_are_read_where_they_lie(monkeypatch):
    monkeypatch.setattr(source, "_LARGE_BATCH", 500)
    X, y, weights = weighted("ridge")
    assert_same(stream.ols(Batches(X, y, weights)), jaxreg.ols(X, y, weights=weights))
    X[500], weights[500] = [0, 0, np.inf, 0, 0], 1
    with pytest.raises(ValueError, match="X is infinite in row 500, column 2"):
        stream.ols(Batches(X, y, weights))


def test_progress(capsys):
    batches = Batches(*make_data("ridge", SHAPE))
    stream.ols(batches)
    assert not capsys.readouterr().err
    stream.ridge_cv(batches, progress=True)
    assert "Pass 2" in capsys.readouterr().err


X3, Y3 = np.eye(3)[:, :2], np.array([0.0, 1.0, 1.0])


@pytest.mark.parametrize(
    ("call", "batches", "options", "message"),
    [
        ("ols", [], {}, "no rows"),
        ("ols", [(X3, Y3, 0 * Y3)], {}, "no rows"),
        ("ols", [X3], {}, r"Batch 0: It must be \(X, y\)"),
        ("ols", [(X3, Y3), (X3[:, :1], Y3)], {}, "Batch 1: X has 1 columns"),
        ("ols", [(X3, Y3), (X3, Y3[:2])], {}, "Batch 1: y has shape"),
        ("ols", [(X3, Y3, Y3), (X3, Y3)], {}, "lacks weights"),
        ("ols", [(X3, Y3, Y3), (X3, Y3, -Y3)], {}, r"weights is negative \(-1\) in row 4"),
        ("ols", [(X3, Y3), (X3, [0, np.nan, 0])], {}, "y is NaN in row 4"),
        ("ols", [(X3 * 1e-200, Y3)], {}, "Change its units"),
        ("ols", [(X3 * 1e200, Y3)], {}, "Change its units"),
        ("ols", [(X3, Y3)], {"weights": Y3}, r"yield \(X, y, weights\)"),
        ("ols", [(np.zeros((2, 300_000)), [0, 1])], {}, "300,000 × 300,000 .* GB"),
        ("ridge", None, {"lam": -1}, "lam is negative"),
        ("ridge_cv", [(X3, Y3)], {"cv": 4}, "number of rows, 3"),
        ("ridge_cv", None, {"cv": [([0], [1])]}, "number of folds"),
        ("logistic", [(X3, ["a"] * 3)], {}, "only one class"),
        ("logistic", [(X3, Y3), (X3, list("aab"))], {}, "mixes text"),
        ("logistic", [(X3, Y3 / 2), (X3, Y3 * 2)], {}, "proportions in some"),
        ("logistic", [(X3, [0, 1, 0]), (X3, [0, 2.5, 1])], {}, "2.5 in row 4"),
        ("logistic", [(X3, list("abc"))], {"classes": ["a", "b"]}, "'c' in row 2"),
        ("logistic", None, {"solver": "gradient_descent"}, "Newton"),
    ],
)
def test_bad_input(call, batches, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(stream, call)(lambda: iter(batches), **options)


def test_a_generator_is_no_source():
    with pytest.raises(TypeError, match="pass a function"):
        stream.ols(iter([(X3, Y3)]))
