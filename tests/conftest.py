import gc
from pathlib import Path

import jax
import pytest
from hypothesis import settings

MAPS = Path("/proc/self/maps")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# Most of the suite's time is XLA's, on programs that run once. `test_backends.py` turns this off.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory, worker_id):
    """Compiling is most of the suite's time, so the workers of one run share the results."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="module", autouse=True)
def release_compilations():
    """Compiled code holds memory mappings, and Linux allows a process only 65,530."""
    yield
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[True, False], ids=["x64", "x32"])
def bound(request):
    """Runs the test with JAX's x64 flag on and off, and gives the promised relative error."""
    with jax.enable_x64(request.param):
        yield 1e-6 if request.param else 1e-3
