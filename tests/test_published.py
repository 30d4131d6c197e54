"""R's fits, NIST's certified values and reported hard cases. They skip without the files."""

import json
import re
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import SHARED

import jaxreg


def cases(*patterns):
    files = sorted(file for pattern in patterns for file in SHARED.glob(pattern))
    return pytest.mark.parametrize("file", files, ids=lambda file: file.stem)


@cases("r/linear*.json", "r/logistic*.json", "r/firth*.json", "r/poisson*.json")
def test_every_value_that_r_reports(file):
    case = json.loads(file.read_text())
    X, y, weights = np.array(case["X"]), np.array(case["y"]), case["w"]
    poisson = partial(jaxreg.glm, family="poisson")
    call = {"gaussian": jaxreg.ols, "poisson": poisson}.get(case["family"], jaxreg.logistic)
    offset = case.get("offset_values")
    data = {"weights": weights, "offset": offset}
    options = data | ({"firth": True} if case["family"] == "firth" else {})
    fit = call(X, y, **options)
    checks = jaxreg.diagnose(fit, X, y, **data)
    special = {
        "coef": lambda: fit.params,
        "conf_int": fit.conf_int,
        "profile_conf_int": lambda: jaxreg.profile_conf_int(fit, X, y, **data),
        "first5_fit": lambda: fit.predict(X[:5], offset and offset[:5]),
        "first5_conf_int": lambda: fit.predict_interval(
            X[:5], kind="mean", offset=offset and offset[:5]
        ),
        "first5_pred_int": lambda: fit.predict_interval(X[:5], weights=weights and weights[:5]),
    }
    inputs = "source family formula weights offset terms rows X y w classes offset_values"
    for key in sorted(case.keys() - {*inputs.split(), "profile_conf_int_confint"}):
        expected = case[key]
        if key in special:
            found = special[key]()
        elif key.startswith("stderr_"):
            found = call(X, y, cov_type=key[-3:], **options).stderr
        elif key == "breusch_pagan":
            found = [getattr(checks.breusch_pagan, name) for name in expected]
            expected = list(expected.values())
        else:
            found = getattr(fit if hasattr(fit, key) else checks, key)
        assert_allclose(found, expected, rtol=1e-8, err_msg=key)


@cases("r/multinomial*.json")
def test_every_value_of_a_multinomial_fit(file):
    case = json.loads(file.read_text())
    fit = jaxreg.logistic(case["X"], np.array(case["classes"])[case["y"]])
    tables = {key: getattr(fit, key) for key in ("stderr", "statistic", "pvalue")}
    for key, found in (tables | {"coef": fit.params, "conf_int": fit.conf_int()}).items():
        assert_allclose(found.swapaxes(0, 1)[1:], case[key], rtol=1e-8, err_msg=key)
    for key in ("n", "loglik", "aic", "bic", "deviance", "null_deviance"):
        assert_allclose(getattr(fit, key), case[key], rtol=1e-10, err_msg=key)
    assert_allclose(fit.predict(case["X"][:5]), case["first5_fit"], rtol=1e-8)


@cases("r/*.json")
def test_each_model_from_its_csv_and_formula(file):
    case, data = json.loads(file.read_text()), pd.read_csv(file.with_suffix(".csv"))
    calls = {
        "gaussian": jaxreg.formula.ols,
        "poisson": partial(jaxreg.formula.glm, family="poisson"),
        "firth": partial(jaxreg.formula.logistic, firth=True),
    }
    call = calls.get(case["family"], jaxreg.formula.logistic)
    fit = call(case["formula"], data, weights=case["weights"], offset=case["offset"])
    assert [re.sub(r"\[T\.|]", "", term) for term in fit.terms[1:]] == case["terms"][1:]
    assert (fit.n, fit.n_dropped) == (case["n"], len(data) - case["n"])
    for found, key in ((fit.params, "coef"), (fit.stderr, "stderr")):
        assert_allclose(found.T[1:] if found.ndim > 1 else found, case[key], rtol=1e-8)
    assert fit.loglik == pytest.approx(case["loglik"], rel=1e-9)
    if "first5_fit" in case:
        assert_allclose(fit.predict(data)[case["rows"][:5]], case["first5_fit"], rtol=1e-8)
    if "cooks" in case:
        assert_allclose(jaxreg.diagnose(fit, data).cooks[case["rows"]], case["cooks"], rtol=1e-8)


def digits(found, certified):
    """The log relative error, or the absolute one where the certified value is 0."""
    return -np.log10(
        1e-99 + np.max(np.abs(found - certified) / np.where(certified, np.abs(certified), 1))
    )


CEILINGS = {"Filip": 7.6, "Wampler2": 13.2, "Pontius": 13.5, "Norris": 14.1}


@cases("nist/*.json")
def test_nist(file, x64):
    case = json.loads(file.read_text())
    X, y = np.array(case["X"]), np.array(case["y"])
    certified = {key: np.array(value) for key, value in case["certified"].items()}

    def call(X, y):
        return jaxreg.ols(X, y, intercept=case["intercept"])

    is_hardest = file.stem in ("Filip", "Wampler5")
    for fit in [call(X, y), *([jax.jit(call)(X, y)] if is_hardest else [])]:
        assert digits(fit.params, certified["coef"]) > CEILINGS.get(file.stem, 14.6) - 0.3
        for name, key in (("stderr", "stderr"), ("sigma", "residual_sd"), ("r2", "r2")):
            assert digits(getattr(fit, name), certified[key]) > (6 if file.stem == "Filip" else 11)


@cases("hard/loo*.json")
@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
def test_reported_cases_of_leave_one_out(file):
    case = json.loads(file.read_text())
    options = {key: case[key] for key in ("weights", "intercept") if case.get(key) is not None}
    best = jaxreg.ridge_cv(case["X"], case["y"], case["lam"], **options)
    assert_allclose(best.scores, case["expect"]["loo_mse"], rtol=case["rtol"])


@cases("hard/ols*.json", "hard/ridge*.json", "hard/logit*.json")
def test_reported_hard_cases(file):
    case = json.loads(file.read_text())
    X, y = (np.array(case[key], case["dtype"]) for key in "Xy")
    options = {
        key: case[key] for key in ("lam", "weights", "intercept") if case.get(key) is not None
    }
    call, expected = getattr(jaxreg, case["call"]), case["expect"]
    if "refuse" in expected:
        with pytest.raises(jaxreg.FitError):
            call(X, y, **options)
        return
    with warnings.catch_warnings(
        action="ignore" if "fitted" in expected else "error", category=jaxreg.FitWarning
    ):
        fit = call(X, y, **options)
    found = {"coef": fit.coef, "intercept": fit.intercept, "fitted": fit.predict(X)}
    found |= {"stderr": fit.stderr, "r2": fit.r2}
    for key in expected:
        assert_allclose(found[key], expected[key], rtol=case["rtol"], err_msg=key)
