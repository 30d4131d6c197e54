"""What cannot fit is refused with its size."""

import numpy as np
import pytest
from reference import error, make_data

import jaxreg

X, Y = make_data("logistic", (4, 200_000))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jaxreg.ridge(X, Y, 1.0, inference=True), "200,001 × 200,001.*inference=False"),
        (lambda: jaxreg.logistic(X, Y, 1.0, cov_type="hc1"), "320.0 GB"),
        (lambda: jaxreg.ridge(X, Y, 1.0, tikhonov=X), "penalty_factor"),
        (lambda: jaxreg.ridge_path(X, Y, np.ones(10**6)), "fewer lams"),
        (lambda: jaxreg.stream.ols(lambda: [(X, Y)]), "ordinary calls"),
    ],
)
def test_a_request_that_cannot_fit_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_standard_errors_of_many_columns_need_no_covariance():
    fit = jaxreg.ridge(X, Y, 1e6)
    centred = X - X.mean(0)
    hat = np.linalg.solve(centred @ centred.T + 1e6 * np.eye(4), centred)
    assert error(fit.stderr[1:], np.sqrt(fit.sigma2 * (hat**2).sum(0))) < 1e-8
    with pytest.raises(ValueError, match=r"320\.0 GB.*stderr"):
        _ = fit.cov
