"""Many devices and many processes. JAX fixes its devices when it starts, so `devices.py` does the
work in other processes, on CPUs."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

SCRIPT = Path(__file__).with_name("devices.py")


def run(devices, *checks, prefix=()):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": str(devices)}
    settings["JAX_COMPILATION_CACHE_DIR"] = jax.config.jax_compilation_cache_dir
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [*prefix, sys.executable, "-W", "error::RuntimeWarning", SCRIPT, *checks]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    "check",
    [
        "rows explicit faults",
        "lams",
        "compiled:ols compiled:ridge_path compiled:ridge_cv compiled:ridge_folds",
        "compiled:logistic_path compiled:logistic_cv",
    ],
)
def test_four_devices(check):
    run(4, *check.split())


def test_two_processes():
    """Gloo listens at the host's own address, so that must be on loopback."""
    setup = 'ip link set lo up && hostname localhost && exec "$@"'
    private = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", setup, "sh"]
    if shutil.which("unshare") and subprocess.run([*private, "true"]).returncode == 0:
        run(2, "pair", prefix=private)
    elif socket.gethostbyname(socket.gethostname()).startswith("127."):
        run(2, "pair")
    else:
        pytest.skip("There is no private network, and the host's name is not on loopback.")
