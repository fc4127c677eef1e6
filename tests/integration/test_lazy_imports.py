"""The first use of nsbench in a process in which none of its modules is imported yet."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.xdist_group("lazy_imports")

PROGRAMS = {
    "listing_initializes_no_backend": """
for name in nsbench.__all__:
    getattr(nsbench, name)
sys.argv = ["nsbench", "list"]
from nsbench.experiments.main import main
try:
    main()
except SystemExit as error:
    assert not error.code
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
""",
    "lookup_loads_builtins": "assert nsbench.AGENTS['avg'].__name__ == 'AVG'",
    "lookup_after_partial_import_loads_builtins": """
import nsbench.agents.wrappers.restart
assert "oracle_avg" in nsbench.AGENTS
""",
    "other_operations_load_builtins": """
import pytest
assert "sine" in nsbench.SCHEDULES
with pytest.raises(nsbench.UsageError, match="exists already"):
    nsbench.factor("mass", needs="x", neutral=0, low=0, high=1)(lambda params, value: params)
assert nsbench.TASKS.get("hopper") and nsbench.TASKS.get("none") is None
assert "residuals" in list(nsbench.DETECTORS)
assert {"averages", "change_point", "gru"} <= dict(nsbench.FILTERS).keys()
""",
}

# Each program runs in a fork, so that the third-party libraries are imported only once.
DRIVER = """
import gc, json, os, sys
gc.disable()
import nsbench
nsbench.load
statuses = {"load_imports_no_jax": int("jax" in sys.modules)}
import flax.linen, optax
for name, code in json.loads(sys.argv[1]).items():
    if os.fork() == 0:
        exec(code)
        os._exit(0)
    statuses[name] = os.wait()[1]
print("\\n" + json.dumps(statuses))
"""


@pytest.fixture(scope="module")
def process():
    command = [sys.executable, "-c", DRIVER, json.dumps(PROGRAMS)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["load_imports_no_jax", *PROGRAMS])
def test_first_use_in_a_new_process(process, name):
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1])[name] == 0, process.stderr
