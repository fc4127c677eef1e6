"""Runs that start worker processes, or that need a new interpreter."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from counter_runs import run_counter
from support import Counter, assert_same_results

import nsbench
from nsbench.probe.writer import ProbeWriter

MULTI_DEVICE_SCRIPT = """
import sys
from counter_runs import run_counter
from nsbench.execution.workers import Worker

device_ids, run_shard = set(), Worker.run_shard

def record_device(worker, *arguments):
    device_ids.add(worker.device.id)
    run_shard(worker, *arguments)

Worker.run_shard = record_device
run_counter(sys.argv[1], seeds=4)
assert device_ids == {0, 1}
"""

UNGUARDED_SCRIPT = """
import dataclasses, jax.numpy as jnp, nsbench

@dataclasses.dataclass(frozen=True)
class Settings(nsbench.Settings):
    force: float = 0.5

class Constant(nsbench.Agent):
    defaults = Settings()
    def init(self, key, settings): return settings
    def act(self, state, obs, key): return state, jnp.full(2, state.force)
    def update(self, state, transition, key): return state, {}

env = nsbench.make_env("point-goal")
results = nsbench.run(env, Constant(env.spec), seeds=2, steps=10, workers=1, progress=False)
print(results.trace.action_0.mean())
"""


@pytest.mark.parametrize("name", ["avg", pytest.param("context_avg", marks=pytest.mark.long)])
@pytest.mark.optimised
def test_extension_on_other_workers_equals_one_run_in_process(name, tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)
    env = nsbench.make_env("cheetah-legs", "mujoco")
    options = {"env": env, "agent": nsbench.make_agent(name, env, width=32)}
    run_counter(tmp_path, 700, workers=1, **options)
    extended = run_counter(tmp_path, 2000, workers=2, **options)
    assert_same_results(extended, run_counter(steps=2000, **options))

    state = nsbench.load(tmp_path).agent_state(seed=1)
    assert getattr(state, "learner", state).actor_optimizer.steps == 2000
    _, action = jax.eval_shape(options["agent"].act, state, jnp.zeros(17), jax.random.key(0))
    assert action.shape == (6,)


def test_shards_on_several_devices_give_the_same_results(tmp_path):
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=2"
    subprocess.run([sys.executable, "-c", MULTI_DEVICE_SCRIPT, tmp_path], env=env, check=True)
    assert_same_results(nsbench.load(tmp_path), run_counter(seeds=4), states=False)


@pytest.mark.filterwarnings("error:running in this process alone")
def test_worker_runs_the_program_that_the_parent_traced(monkeypatch):
    monkeypatch.setattr(Counter, "act", lambda self, state, obs, key: (state, jnp.ones(2)))
    assert (run_counter(workers=1).trace.action_0 == 1).all()


def test_worker_runs_an_agent_from_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "script.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("0.5\n", "")
