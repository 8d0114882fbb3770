"""Shared set-up: two CPU devices, or whatever device is there, and the folder of real data sets."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

# Set before JAX loads, and inherited by the processes that tests start.
if os.environ.get("FEDJAX_UNLEARN_TEST_DEVICE"):
    # Workers and their children share the device, and the tolerances are those of float32.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    if "deterministic_ops" not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = (
            f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true"
        )
else:
    os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# Compiling is most of the tests' time, and their data is small.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


# One cache of compiled programs for all workers and their children, and not the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["FEDJAX_UNLEARN_CACHE"] = _CACHE.name
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_CACHE.name}/compiled")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets; the test is skipped where it is absent."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("FEDJAX_UNLEARN_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"No data sets in {folder}; set FEDJAX_UNLEARN_TEST_DATA.")
    return folder


@pytest.fixture(scope="module", autouse=True)
def _room_to_compile():
    """Compiled programs hold memory maps. Linux allows 65,530, and XLA crashes beyond that."""
    programs = sys.modules.get("fedjax_unlearn.federated.programs")
    if programs:
        # Programs are dropped here, between modules, and not amid a test that counts compilations.
        programs._MOST_NEW_MAPS = 50_000
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        sys.modules["jax"].clear_caches()


@pytest.fixture(scope="module")
def optimized():
    """XLA's optimisations on, as users have them: they decide how sums are rounded."""
    import jax

    for disabled in (False, True):
        jax.config.update("jax_disable_most_optimizations", disabled)
        jax.clear_caches()
        if not disabled:
            yield


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    from tests import samples

    folder = tmp_path_factory.mktemp("trained")
    samples.train(folder / "run", samples.save_clients(folder / "data.npz", "abcdef"))
    return folder


@pytest.fixture
def run(_trained, tmp_path):
    """A run of six rounds on the clients a to f, in `tmp_path/run` with `tmp_path/data.npz`."""
    from fedjax_unlearn.runs import Run

    shutil.copytree(_trained, tmp_path, dirs_exist_ok=True)
    run = Run.open(tmp_path / "run")
    run.update(tmp_path / "data.npz")
    return run
