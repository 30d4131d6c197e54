"""Checks that need several devices. `test_devices.py` runs them in other processes."""

import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from reference import make_data

import jaxreg

ROWS, LAMS = 1256, np.logspace(2, -5, 8)  # 4 × 2 × 157 rows, a size that nothing else has

CALLS = {
    "ols": lambda X, y, lams, **o: _estimates(jaxreg.ols(X, y, cov_type="hc3", **o)),
    "ridge_path": lambda X, y, lams, **o: jaxreg.ridge_path(X, y, lams, **o).params,
    "ridge_cv": lambda X, y, lams, **o: _choice(jaxreg.ridge_cv(X, y, 100 * lams, **o)),
    "ridge_folds": lambda X, y, lams, **o: _choice(jaxreg.ridge_cv(X, y, 100 * lams, 3, **o)),
    "logistic_path": lambda X, y, lams, **o: jaxreg.logistic_path(X, y, lams, **o).params,
    "logistic_cv": lambda X, y, lams, **o: _choice(jaxreg.logistic_cv(X, y, lams, **o)),
    "logistic_folds": lambda X, y, lams, **o: _choice(jaxreg.logistic_cv(X, y, lams, 3, **o)),
}


def _estimates(fit):
    return fit.params, fit.stderr, fit.loglik


def _choice(best):
    return best.scores, best.lam, best.fit.params, best.fit.stderr


def data(is_hard=False):
    """If it `is_hard`, the columns are nearly dependent, and one row has a leverage of 1."""
    X, y = make_data("logistic", (ROWS, 14))
    if is_hard:
        X[:, 1] = X[:, 0] + 1e-5 * X[:, 1]
        X[:, 2] = np.arange(ROWS) == 700
    return X, y


def spread(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("rows")))


def auto_mesh():
    return Mesh(jax.devices(), ("rows",))


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= 1e-6 * np.linalg.norm(b), (a, b)


def assert_rows_stay(text, may_share_vectors=False):
    """No device holds, and so none is sent, an array with an entry for every row."""
    whole = set(re.findall(rf"\w+\[((?:\d+,)*{ROWS}(?:,\d+)*)\]", text))
    allowed = {f"{ROWS}", f"{ROWS},1", f"3,{ROWS}", f"1,{ROWS}"} if may_share_vectors else set()
    assert whole <= allowed, whole
    assert "all-reduce" in text


def rows():
    for name, call in CALLS.items():
        X, y = data(is_hard=name in ("ridge_path", "ridge_cv"))
        arrays = spread(auto_mesh(), X, y)
        assert_close(call(*arrays, LAMS), call(X, y, LAMS))


def compiled(name):
    X, y = data()
    arrays = spread(auto_mesh(), X, y)
    code = jax.jit(CALLS[name]).lower(*arrays, LAMS).compile()
    assert_rows_stay(code.as_text(), "folds" in name)
    assert_close(code(*arrays, LAMS), CALLS[name](X, y, LAMS))


def explicit():
    X, y = data()
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
    arrays, expected = spread(mesh, X, y), jaxreg.ols(X, y)
    fit = jaxreg.ols(*arrays)
    assert_close(
        (*_estimates(fit), fit.predict(arrays[0])), (*_estimates(expected), expected.predict(X))
    )
    assert str(fit.summary()) == str(expected.summary())
    with jax.set_mesh(mesh):
        code = jax.jit(CALLS["ridge_path"]).lower(*arrays, LAMS).compile()
        found = code(*arrays, LAMS), CALLS["logistic_path"](*arrays, LAMS)
    assert_rows_stay(code.as_text())
    assert_close(found, [CALLS[name](X, y, LAMS) for name in ("ridge_path", "logistic_path")])


def lams():
    (X, y), (grid,) = data(), spread(auto_mesh(), LAMS)
    for name in ("ridge_path", "ridge_cv", "logistic_path", "logistic_folds"):
        assert_close(CALLS[name](X, y, grid), CALLS[name](X, y, LAMS))
    coef = jaxreg.logistic_path(X, y, grid).coef
    assert [shard.data.shape for shard in coef.addressable_shards] == [(2, 14)] * 4


def faults():
    X, y = data()
    X[:, 3] = y - 0.5
    with pytest.raises(jaxreg.SeparationError, match="X: 3"):
        jaxreg.logistic(*spread(auto_mesh(), X, y))
    X[1000, 5] = np.nan
    with pytest.raises(ValueError, match="NaN in row 1000, column 5"):
        jaxreg.ols(*spread(auto_mesh(), X, y))


def pair():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children = [subprocess.Popen([sys.executable, __file__, f"process:{port}:{i}"]) for i in (0, 1)]
    try:
        assert [child.wait(900) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()


def process(port, index):
    """One of two, each with two devices and with only its own rows."""
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, int(index), coordinator_bind_address=f"127.0.0.1:{port}"
    )
    X, y = data()
    own = slice(0, 801) if index == "0" else slice(801, None)
    *arrays, weights = jaxreg.shard_rows(X[own], y[own])
    assert not arrays[0].is_fully_addressable
    for call in CALLS.values():
        assert_close(call(*arrays, LAMS, weights=weights), call(X, y, LAMS))
    grid = jax.make_array_from_callback(LAMS.shape, weights.sharding, LAMS.__getitem__)
    assert_close(CALLS["logistic_path"](X, y, grid), CALLS["logistic_path"](X, y, LAMS))

    X[900, 5] = np.nan
    *arrays, weights = jaxreg.shard_rows(X[own], y[own])
    with pytest.raises(ValueError, match="X is NaN in row 901, column 5"):
        jaxreg.ols(*arrays, weights=weights)
    with pytest.raises(ValueError, match="same columns"):
        jaxreg.shard_rows(X[own, int(index) :], y[own])
    *arrays, weights = jaxreg.shard_rows(*(a[: 800 * int(index)] for a in (X, y)))
    assert_close(jaxreg.ols(*arrays, weights=weights).params, jaxreg.ols(X[:800], y[:800]).params)


if __name__ == "__main__":
    for name, *arguments in (check.split(":") for check in sys.argv[1:]):
        globals()[name](*arguments)
