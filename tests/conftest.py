import contextlib
import gc
import os
import tempfile
from pathlib import Path

import jax
import pytest
from optimization import disable_optimization, enable_optimization
from support import restore_registries

from nsbench.probe.writer import ProbeWriter

# The test packages that read the probes of their runs.
_PROBE_PACKAGES = ("experiments", "integration", "probe", "storage")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long forms of the tests")


def pytest_configure(config):
    gc.set_threshold(100_000)  # Tracing allocates many objects and frees few.
    if not config.getoption("--full"):
        disable_optimization()
    os.environ.setdefault("PJRT_NPROC", "1")  # One XLA thread per process, as in a worker.
    # The xdist workers and the tests' subprocesses share a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "cpu":  # For the tests that call a layer or a solver directly.
        jax.config.update("jax_default_matmul_precision", "highest")
    cache_options = {"jax_compilation_cache_dir": "", "jax_enable_compilation_cache": True}
    for name, value in cache_options.items():
        jax.config.update(name, value)  # Overrides the developer's own configuration.
        os.environ[name.upper()] = str(value)
    if not hasattr(config, "workerinput"):  # xdist workers and subprocesses inherit the variable.
        cache_directory = tempfile.TemporaryDirectory(prefix="nsbench-test-cache-")
        config.add_cleanup(cache_directory.cleanup)
        os.environ["NSBENCH_CACHE_DIR"] = cache_directory.name


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--full"):
        pytest.skip("It takes --full.")


@pytest.fixture(autouse=True)
def _select_optimization(request):
    """A fixture with a wider scope is built first, so it must call `enable_optimization` itself."""
    is_marked = request.node.get_closest_marker("optimised")
    with enable_optimization() if is_marked else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module")
def no_probes():
    """Runs in this process store no probe, which needs its own compilation for each environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProbeWriter, "submit", lambda *_: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def _skip_unused_probes(request):
    if request.path.relative_to(Path(__file__).parent).parts[0] not in _PROBE_PACKAGES:
        request.getfixturevalue("no_probes")


@pytest.fixture
def one_core(monkeypatch):
    """Runs start one worker, and so compile once."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


def pytest_collection_modifyitems(items):
    """Puts the tests of one task and engine side by side, so that they share a compiled step.

    Those that mostly wait come first, while there is other work for the cores.
    """

    def get_harness_key(item):
        return getattr(getattr(item, "callspec", None), "params", {}).get("harness", ())

    items.sort(key=get_harness_key, reverse=True)
    items.sort(key=lambda item: not item.get_closest_marker("waits"))


@pytest.fixture
def scratch_registries():
    with restore_registries():
        yield
