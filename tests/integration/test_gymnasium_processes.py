"""Gymnasium's registry and recording, in new processes."""

import subprocess
import sys

import pytest

import nsbench

RECORD_WITHOUT_CLOSE = """
import sys, gymnasium
env = gymnasium.make("nsbench.gym:nsbench/point-goal-v1", out=sys.argv[1], agent="mine")
env.reset(seed=int(sys.argv[2]))
for _ in range(10):
    env.step(env.action_space.sample())
assert sys.argv[2] == "0"
"""


def test_registration_does_not_import_jax():
    code = "import sys, nsbench.gym; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.long
def test_parallel_processes_save_at_exit_and_a_crash_is_unfinished(tmp_path):
    command = [sys.executable, "-c", RECORD_WITHOUT_CLOSE, tmp_path]
    processes = [subprocess.Popen([*command, x], stderr=subprocess.PIPE, text=True) for x in "01"]
    errors = [process.communicate()[1] for process in processes]
    assert "Traceback" not in errors[0] and "is unfinished" in errors[1], errors
    results = nsbench.load(tmp_path)
    assert results.lives[["steps", "finished"]].values.tolist() == [[10, True], [10, False]]
    assert results.trace.query("seed == 0").step.tolist() == list(range(10))
