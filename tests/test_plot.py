import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from reference import LAMS, make_data

import jaxreg
from jaxreg import plot

X, Y = make_data()
FRAME = pd.DataFrame(X, columns=[r"$\nonsense$", "_b", "c", "d", "e"])


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())


def test_the_residual_panels_show_the_diagnostics():
    found = jaxreg.diagnose(jaxreg.ols(X, Y), X, Y)
    axes = Figure().subplots(2, 2)
    assert plot.residuals(found, axes) is axes
    assert_allclose(axes[0, 0].collections[0].get_offsets(), np.c_[found.fitted, found.pearson])
    assert axes[1, 1].texts[0].get_text() == str(found.cooks.argmax())
    axes[0, 0].figure.savefig(io.BytesIO())


def test_the_points_of_a_fit_keep_their_residuals(ax):
    fit = jaxreg.ols(FRAME, Y)
    assert plot.fit(fit, FRAME, Y, r"$\nonsense$", ax=ax) is ax
    x, y = np.transpose(ax.collections[0].get_offsets())
    assert_allclose(y - np.interp(x, *ax.lines[0].get_data()), Y - fit.predict(X), atol=1e-12)
    assert len(ax.collections) == 3


def test_coefficient_intervals(ax):
    fit = jaxreg.ols(FRAME, Y)
    plot.coefficients(fit, level=0.9, ax=ax)
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], fit.conf_int(0.9)[1:])


def test_calibration_and_the_probability_curve(ax):
    X, y = make_data("logistic")
    labels = np.where(y, "yes", "no")
    fit = jaxreg.logistic(X, labels)
    predicted, observed = plot.calibration(fit, X, labels, bins=4, ax=ax).lines[1].get_data()
    order = fit.predict(X).argsort().reshape(4, 10)
    assert_allclose([predicted, observed], [fit.predict(X)[order].mean(1), y[order].mean(1)])
    assert plot.fit(fit, X, labels, ax=ax).get_ylabel() == "probability of 'yes'"


def test_a_path_that_reaches_zero(ax):
    path = jaxreg.ridge_path(FRAME, Y, np.r_[0, LAMS[1:]])
    plot.path(path, ax=ax)
    assert ax.get_xscale() == "symlog"
    labels = [text.get_text() for text in ax.get_legend().texts]
    assert_allclose(ax.lines[1 + labels.index("_b")].get_ydata()[0], path.coef[0, 1])


def test_convergence(ax):
    X, y = make_data("logistic")
    fit = jaxreg.logistic(X, y, history=True)
    assert len(plot.convergence({"auto": fit}, ax=ax).lines[0].get_ydata()) == fit.n_iter + 1
    with pytest.raises(ValueError, match="history=True"):
        plot.convergence(jaxreg.logistic(X, y))


def test_the_score_curve_shows_the_scores_in_order_and_the_choices(ax):
    best = jaxreg.ridge_cv(X, Y, LAMS)
    curve, chosen, sparing = plot.scores(best, ax=ax).lines
    order = np.argsort(LAMS)
    assert_allclose(curve.get_xydata(), np.c_[LAMS, best.scores][order])
    assert (chosen.get_xdata()[0], sparing.get_xdata()[0]) == (best.lam, best.lam_1se)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx((best.scores + best.stderr).max())


def test_the_l_curve_shows_the_norms(ax):
    path = jaxreg.ridge_path(X, Y, LAMS)
    expected = np.c_[path.residual_norm, path.penalty_norm][np.argsort(LAMS)]
    assert_allclose(plot.l_curve(path, ax=ax).lines[0].get_xydata(), expected)
