"""Given `clusters`, no cluster is in both the training and the test rows of a fold."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut

import jaxreg
from jaxreg.families import BINOMIAL, GAUSSIAN
from jaxreg.inputs import pose
from jaxreg.selection.folds import make_folds

pytestmark = pytest.mark.filterwarnings("ignore:The best λ is at the end")
X, Y = make_data()
FIRM, YEAR = np.divmod(np.arange(40), 5)
LAMS = np.geomspace(0.1, 1e3, 5)


def get_splits(clusters, count=5, family=GAUSSIAN, y=Y, weights=None):
    problem = pose(family, X, y, {"weights": weights}).problem
    folds = make_folds(count, problem, {"clusters": clusters})
    return [(np.flatnonzero(fold.train), fold.test[fold.is_real]) for fold in folds]


@pytest.mark.parametrize(
    ("clusters", "fold_count"),
    [(FIRM[:, None], 4), (np.c_[FIRM, YEAR], 16), (np.c_[FIRM, FIRM // 2, np.arange(40)], 4)],
    ids=["one-way", "crossed", "nested"],
)
def test_folds_share_no_cluster_and_test_each_row_once(clusters, fold_count):
    splits = get_splits(clusters, 4)
    assert len(splits) == fold_count
    assert_array_equal(np.sort(np.concatenate([test for _, test in splits])), np.arange(40))
    for train, test in splits:
        assert not any(np.isin(labels[test], labels[train]).any() for labels in clusters.T)


def test_clusters_of_a_rare_class_go_to_different_folds():
    for first in range(7):
        y = np.isin(np.arange(40), [5 * first, 39])
        assert all(y[train].any() for train, _ in get_splits(FIRM, 2, BINOMIAL, y))


@pytest.mark.parametrize("cv", [None, 5])
def test_default_and_fold_count_hold_out_clusters(cv):
    expected = jaxreg.ridge_cv(X, Y, LAMS, get_splits(FIRM)).scores
    assert_allclose(jaxreg.ridge_cv(X, Y, LAMS, cv, clusters=FIRM).scores, expected)


def test_leave_one_out_and_group_splitters_use_clusters():
    for cv, splitter in [("loo", LeaveOneGroupOut()), (GroupKFold(4), GroupKFold(4))]:
        expected = jaxreg.ridge_cv(X, Y, LAMS, splitter, cv_groups=FIRM).scores
        assert_allclose(jaxreg.ridge_cv(X, Y, LAMS, cv, clusters=FIRM).scores, expected)
    expected = jaxreg.ridge_cv(X, Y, LAMS, KFold(4)).scores
    assert_allclose(jaxreg.ridge_cv(X, Y, LAMS, KFold(4), clusters=FIRM).scores, expected)
    assert jaxreg.ridge_cv(X, Y, LAMS, clusters=np.arange(40)).method == "loo"


def test_zero_weights_equal_deleted_rows():
    is_kept = FIRM != 2
    actual = jaxreg.ridge_cv(X, Y, LAMS, clusters=FIRM, weights=1.0 * is_kept)
    expected = jaxreg.ridge_cv(X[is_kept], Y[is_kept], LAMS, clusters=FIRM[is_kept])
    assert_allclose(actual.scores, expected.scores)


def test_logistic_cv_and_tune_hold_out_clusters():
    y = np.median(Y) < Y
    expected = jaxreg.logistic_cv(X, y, LAMS, get_splits(FIRM, 5, BINOMIAL, y)).scores
    assert_allclose(jaxreg.logistic_cv(X, y, LAMS, clusters=FIRM).scores, expected)
    tuned = jaxreg.tune(X, Y, np.arange(5) % 2, clusters=FIRM)
    expected = jaxreg.ridge_cv(X, Y, [1.0], get_splits(FIRM), penalty_factor=tuned.penalty_factor)
    assert tuned.score == pytest.approx(expected.scores[0])


def test_traced_clusters_give_the_same_folds(x64):
    def get_scores(clusters):
        return jaxreg.ridge_cv(X, Y, LAMS, clusters=clusters).scores

    assert_allclose(jax.jit(get_scores)(FIRM), get_scores(FIRM))


@pytest.mark.parametrize(
    ("cv", "clusters", "cause"),
    [
        ("gcv", FIRM, "rows as independent"),
        ("evidence", FIRM, "rows as independent"),
        ("loo", np.c_[FIRM, YEAR], "one concrete variable"),
        (9, FIRM, "number of clusters, 8"),
    ],
)
def test_cv_that_would_split_clusters_is_rejected(cv, clusters, cause):
    with pytest.raises(ValueError, match=cause):
        jaxreg.ridge_cv(X, Y, LAMS, cv, clusters=clusters)
