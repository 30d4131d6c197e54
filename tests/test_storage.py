"""Saved fits and paths."""

import io
import json
import os
import pathlib
import pickle
import re
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from reference import LAMS, make_data, make_table

import jaxreg
from jaxreg import storage

DATA = make_table()
X, Y = make_data()
SAVED = pathlib.Path(__file__).parent / "saved"
RELEASE = SAVED / "0.4.1"


def rank_deficient():
    with pytest.warns(jaxreg.FitWarning):
        return jaxreg.ols(X[:, [0, 1, 2, 3, 3]], Y)


@pytest.fixture
def file(tmp_path):
    jaxreg.save(tmp_path / "fit", jaxreg.formula.ols("y ~ center(x) + g + log(k) + z", DATA))
    return tmp_path / "fit"


def rewrite(file, change, member="model.json"):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = change(members[member])
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jaxreg.ols(X, Y, cov_type="hc3"),
        lambda: jaxreg.ridge(X, Y, 1.0, inference=False, intercept=False, history=True),
        lambda: jaxreg.ridge_path(X, Y, LAMS),
        lambda: jaxreg.logistic(X, np.where(Y > 3, "é\n", "=1")),
        lambda: jaxreg.logistic_path(X, np.arange(40) % 3, LAMS),
        lambda: jaxreg.formula.ols("y ~ poly(x, 2) + C(g, Sum) + scale(z)", DATA),
        rank_deficient,
    ],
)
def test_everything_comes_back(make, tmp_path):
    fit = make()
    jaxreg.save(tmp_path / "fit", fit)
    loaded = jaxreg.load(tmp_path / "fit")
    assert jax.tree.structure(loaded) == jax.tree.structure(fit)
    for found, expected in zip(*map(jax.tree.leaves, (loaded, fit)), strict=True):
        assert_array_equal(found, expected, strict=True)
    rows = DATA[:40] if fit.formula else X
    assert_array_equal(loaded.predict(rows), fit.predict(rows))


def test_a_float32_fit_comes_back_as_numpy(tmp_path):
    fit = jaxreg.ridge(jnp.asarray(X), Y, 1.0)
    jaxreg.save(tmp_path / "fit", fit)
    loaded = jaxreg.load(tmp_path / "fit")
    assert isinstance(loaded.coef, np.ndarray)
    assert_allclose(loaded.predict_interval(X), fit.predict_interval(X), rtol=1e-4)


def test_a_users_family_must_be_given_again(tmp_path):
    def loss(eta, y):
        return jnp.sqrt(1 + (eta - y) ** 2)

    fit = jaxreg.glm(X, Y, loss)
    jaxreg.save(tmp_path / "fit", fit)
    assert_array_equal(jaxreg.load(tmp_path / "fit", family=loss).predict(X), fit.predict(X))
    for family, message in (
        (None, "Pass it again"),
        (lambda eta, y: (eta - y) ** 2, "another loss"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxreg.load(tmp_path / "fit", family=family)


def test_files_of_version_1():
    """They were saved from `make_table()`, and must never be made again."""
    fit = jaxreg.load(SAVED / "fit-1.jaxreg")
    text = "count ~ g + bs(x, df=3) + center(z) + k + I(k**2)"
    peer = smf.glm(text, DATA, family=sm.families.Poisson(), offset=np.log(DATA.k)).fit(tol=1e-12)
    expected = peer.get_prediction(DATA[:5], offset=np.log(DATA.k[:5]))
    assert_allclose(fit.predict(DATA[:5]), expected.predicted_mean, rtol=1e-9)
    assert_allclose(fit.predict_interval(DATA[:5]), expected.conf_int(), rtol=1e-6)
    assert fit.aic == pytest.approx(peer.aic)
    assert "Formula: count ~ g + bs(x, df=3)" in str(fit.summary())

    for name, call, y in (
        ("ridge", jaxreg.ridge_path, "y"),
        ("logistic", jaxreg.logistic_path, "sick"),
    ):
        path = jaxreg.load(SAVED / f"{name}-path-1.jaxreg")
        columns = DATA.assign(a=DATA.g == "a", b=DATA.g == "b")[["x", "z", "k", "a", "b"]]
        fresh = call(columns, DATA[y], LAMS)
        assert_allclose(path.predict(columns.iloc[:, ::-1]), fresh.predict(columns), rtol=1e-6)
        assert_allclose(path.residual_norm, fresh.residual_norm, rtol=1e-6)


def test_a_pickle_of_release_0_2_opens():
    fit, path = pickle.loads((SAVED / "results-0.2.pickle").read_bytes())
    fresh = jaxreg.ols(DATA[["x", "z"]].to_numpy(), DATA.y.to_numpy())
    assert_allclose(fit.predict_interval([[2, 0]]), fresh.predict_interval([[2, 0]]))
    assert str(fit.summary()) == str(fresh.summary())
    assert path.predict_class([[9, 0]])[0] == "yes"


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASE.glob("*.[jp][ai]*")))
def test_results_of_release_0_4_1_keep_their_numbers(name, tmp_path):
    """Release 0.4.1 fitted `data.csv`, and reported `expected.json`. Never regenerate them."""
    path, data = RELEASE / name, pd.read_csv(RELEASE / "data.csv")[:8]
    expected = json.loads((RELEASE / "expected.json").read_text())[path.stem]
    family = (lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2)) if path.stem == "user_family" else None
    is_pickle = path.suffix == ".pickle"
    result = pickle.loads(path.read_bytes()) if is_pickle else jaxreg.load(path, family=family)
    fit, X = result, data[["x", "z"]].to_numpy()
    if isinstance(result, jaxreg.Selection):
        fit = result.fit
        assert_allclose(result.scores, expected.pop("scores"), rtol=1e-12)
        assert_allclose(result.path.predict(X)[np.argmin(result.scores)], fit.predict(X))
    elif not isinstance(result, jaxreg.Fit):
        fit = result.fit_
        assert result.predict(X).tolist() == pytest.approx(expected.pop("estimator_predict"))
    jaxreg.save(tmp_path / "fit", fit)
    rows = data if fit.formula else X
    for version in (fit, jaxreg.load(tmp_path / "fit", family=family)):
        found = {
            "predict": version.predict(rows),
            "conf_int": version.conf_int(allow_bias=True),
            "predict_interval": version.predict_interval(rows, allow_bias=True),
        }
        for key, value in expected.items():
            actual = found[key] if key in found else getattr(version, key)
            assert_allclose(actual, value, rtol=1e-9, err_msg=key)
        assert fit.terms[-1] in str(version.summary())
        assert len(version.to_frame()) == len(fit.terms)


def test_a_new_file_does_not_claim_version_1(file):
    """Release 0.4.1 would ignore the new fields, and report other degrees of freedom."""
    with zipfile.ZipFile(file) as archive:
        assert json.loads(archive.read("model.json"))["version"] == 2
    rewrite(file, lambda text: text.replace(b'"is_legacy"', b'"other"'))
    with pytest.raises(ValueError, match="'is_legacy' is missing"):
        jaxreg.load(file)


def test_the_docs_list_every_field():
    page = (pathlib.Path(__file__).parents[1] / "docs" / "saving.md").read_text("utf-8")
    for record in storage.RECORDS:
        row = re.search(rf"^\| `{record}` \|(.*)", page, re.MULTILINE)[1]
        assert set(re.findall(r"`(\w+)`", row)) >= set(storage.record_fields(record)[1])


def test_damage_is_an_error_or_changes_nothing(file):
    content, expected = file.read_bytes(), jaxreg.load(file)
    cuts = [content[:size] for size in (0, 10, len(content) // 2, len(content) - 1)]
    flips = [
        content[:i] + bytes([content[i] ^ 0x10]) + content[i + 1 :]
        for i in range(0, len(content), 23)
    ]
    messages = []
    for damaged in (*cuts, *flips, pickle.dumps(expected)):
        file.write_bytes(damaged)
        try:
            loaded = jaxreg.load(file)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert jax.tree.all(jax.tree.map(np.array_equal, loaded, expected))
    assert len(messages) > len(flips) / 2
    assert all("is damaged" in message for message in messages)


def test_a_newer_file(file):
    rewrite(file, lambda text: json.dumps(json.loads(text) | {"version": 3, "result": None}))
    with pytest.raises(ValueError, match="version 3, from a newer jaxreg"):
        jaxreg.load(file)


def as_npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.mark.parametrize(
    ("member", "change"),
    [
        ("model.json", lambda text: text.replace(b"log(k)", b"open('made', 'w')")),
        ("model.json", lambda text: text.replace(b"center(x)", b"center(x.tofile('made'))")),
        ("model.json", lambda text: text.replace(b'"Covariance"', b'"Popen"')),
        ("result/coef.npy", lambda _: as_npy(np.array([print] * 5))),
        ("result/coef.npy", lambda _: as_npy(np.ones(4))),
    ],
)
def test_an_edited_file_is_refused_and_runs_nothing(file, member, change, monkeypatch):
    monkeypatch.chdir(file.parent)
    rewrite(file, change, member)
    with pytest.raises(ValueError, match="is damaged"):
        jaxreg.load(file)
    assert os.listdir() == ["fit"]


def test_a_transform_never_learns_from_new_rows(file):
    rewrite(file, lambda text: text.replace(rb"\"center\"", rb"\"other\""))
    with pytest.raises(ValueError, match="lacks what center learnt"):
        jaxreg.load(file).predict(DATA)


def test_a_failed_save_leaves_the_old_file(file, monkeypatch):
    content, fit = file.read_bytes(), jaxreg.ols(X, Y)

    def fail(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        jaxreg.save(file, fit)
    assert (os.listdir(file.parent), file.read_bytes()) == (["fit"], content)


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="Pass its fit or its path"):
        jaxreg.save(tmp_path / "fit", jaxreg.ridge_cv(X, Y))
    with pytest.raises(ValueError, match="Cannot save the label"):
        jaxreg.save(tmp_path / "fit", jaxreg.logistic(X, np.where(Y > 3, b"a", b"b")))
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        jaxreg.save(tmp_path / "absent" / "fit", jaxreg.ols(X, Y))
    assert not os.listdir(tmp_path)
