"""`nsbench.run` without worker processes."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counter_runs import AGENT, ENV, interrupt_when, run_counter
from support import Counter, CounterSettings, assert_same_results

import nsbench
import nsbench.agents.registration
from nsbench.experiments.timing.cases import get_default_scenario
from nsbench.runtime import hardware
from nsbench.runtime.job import make_job
from nsbench.runtime.program import Program
from nsbench.runtime.shard import Shard
from nsbench.utils import pytrees


def test_extension_equals_one_run_regardless_of_saves(tmp_path, monkeypatch):
    expected = run_counter(steps=9000)
    monkeypatch.setattr("nsbench.execution.shard_loop.SAVE_SECONDS", 0.05)
    run_counter(tmp_path, 6050)
    extended = run_counter(tmp_path, 9000)
    assert_same_results(extended, expected)
    assert extended.trace.step.tolist() == list(range(4000, 9000)) * 2
    assert len(list(tmp_path.glob("*/*.parquet"))) == 2 * 8
    assert len(list(tmp_path.glob("shards/*/checkpoint-*"))) == 2


def test_step_is_traced_and_compiled_once_per_call(tmp_path):
    act_calls, compiled_names = [], []

    class CountingAgent(Counter):
        def act(self, *arguments):
            act_calls.append(1)
            return super().act(*arguments)

    def record_compilation(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            compiled_names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for call_count, steps in enumerate((300, 20_000), start=1):
            run_counter(tmp_path, steps, agent=CountingAgent(ENV.spec))
            assert len(act_calls) == compiled_names.count("jit(_run_chunk)") == call_count
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


class PrivilegeChecker(Counter):
    def act(self, state, obs, key):
        assert isinstance(obs, nsbench.Situated) == ("context" in self.privileges)
        return super().act(state, obs, key)

    def update(self, state, transition, key):
        assert (transition.regime is None) == ("regime" not in self.privileges)
        if not self.privileges:
            return state, {}
        contexts = {"now": transition.obs.context[1], "next": transition.next_obs.context[1]}
        return state, contexts | {"received_age": transition.regime.age}


def test_agent_without_privileges_receives_no_ground_truth():
    results = run_counter(seeds=1, agent=PrivilegeChecker(ENV.spec))
    assert results.lives.privileges.tolist() == [""]


def test_privileged_agent_receives_the_context_and_the_regime():
    agent = PrivilegeChecker(ENV.spec)
    agent.privileges = frozenset({"context", "regime"})
    results = run_counter(steps=2000, seeds=1, agent=agent)
    trace, expected = results.trace, np.where(results.trace.goal > 0, 1, -1)
    assert trace.changed.any() and results.lives.privileges.tolist() == ["context,regime"]
    np.testing.assert_array_equal(trace.now, expected)
    np.testing.assert_array_equal(trace.next[:-1], expected[1:])
    np.testing.assert_array_equal(trace.received_age, trace.age)


class WarmUpState(NamedTuple):
    agent: Any


class WarmUp(nsbench.Pretraining):
    name, steps, env_steps = "warm-up", 1500, 24_000

    def init(self, key, agent_state):
        return WarmUpState(agent_state)

    def step(self, state, t):
        return WarmUpState(state.agent._replace(total=state.agent.total + 1)), {"t": t}


class Pretrained(Counter):
    def pretraining(self, env):
        return [WarmUp()]


@pytest.fixture(scope="module")
def pretrained():
    return run_counter(seeds=1, agent=Pretrained(ENV.spec))


@pytest.mark.xdist_group("pretraining")
def test_pretraining_is_recorded_and_precedes_the_stream(pretrained):
    rows = pretrained.pretraining[["step", "value"]]
    assert rows.to_numpy().tolist() == [[1000, 499.5], [1500, 1249.5]]
    assert pretrained.lives[["steps", "pretraining_steps"]].to_numpy().tolist() == [[300, 24_000]]
    assert pretrained.trace.belief_0[0] == pytest.approx(1500 + pretrained.trace.reward[0])


@pytest.mark.xdist_group("pretraining")
def test_pretraining_resumes_to_the_same_results(pretrained, tmp_path):
    agent = Pretrained(ENV.spec)
    for position in (50, 1500):  # Within the phase, and at its end.
        with interrupt_when(lambda shard, position=position: shard.position >= position):
            run_counter(tmp_path, seeds=1, agent=agent)
        assert not nsbench.load(tmp_path).lives.finished.any()
    assert_same_results(run_counter(tmp_path, seeds=1, agent=agent), pretrained)


def test_float_settings_share_one_program():
    job = make_job(ENV, AGENT, seeds=1, steps=5)
    trials = {"half": CounterSettings(0.5), "full": CounterSettings(1.0)}
    job = dataclasses.replace(job, trials=trials)
    shard = Shard(Program(job, 2, "cpu"), job.seed_keys, jax.devices("cpu")[0])
    while not shard.done:
        shard.run_chunk()
    trace = shard.recorder.pop_tables()["trace"].to_pandas()
    half, full = (trace["action_0"][trace["trial"] == trial] for trial in job.trials)
    np.testing.assert_array_equal(2 * half, full)


def test_early_chunks_are_short():
    """A long chunk across the end of SAC's warm-up would need gigabytes of memory."""
    steps = []
    run_counter(steps=5000, seeds=1, callback=lambda chunk: steps.append(chunk.step))
    assert steps[-1] == 5000 and min(step for step in steps if step > 1000) < 1200


def test_shard_memory_does_not_grow_with_steps():
    job = make_job(ENV, AGENT, seeds=1, steps=10**6)
    shard, sizes = Shard(Program(job, 1, "cpu"), job.seed_keys, jax.devices("cpu")[0]), []
    for position in (20_000, 200_000):
        while shard.position < position:
            shard.run_chunk()
        shard.recorder.pop_tables()
        sizes.append(pytrees.count_bytes([shard.get_checkpoint(), dict(shard.recorder._rows)]))
    assert sizes[0] == sizes[1] < 30_000


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        ("avg", "cheetah-legs"),
        ("context_avg", "point-goal"),
        *(pytest.param(name, None, marks=pytest.mark.long) for name in sorted(nsbench.AGENTS)),
    ],
)
def test_gpu_program_has_full_precision_and_no_host_callback(name, scenario):
    scenario = scenario or get_default_scenario(name).replace("cheetah-dir", "reacher-remap")
    env = nsbench.make_env(scenario, "mjx")
    for stage in Program(make_job(env, nsbench.make_agent(name, env), 2, 10), 2, "gpu").stages:
        with hardware.use_standard_numerics("gpu"):
            traced = jax.jit(stage._run_chunk).trace(stage.init.shapes, 0, 1)
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert all("HIGHEST" in line for line in products) and "callback" not in text
    assert len(products) > 10 or env.spec.states


class ShapeChangingAgent(Counter):
    def update(self, state, transition, key):
        return state._replace(total=jnp.zeros(2)), {}


class ReservedColumnAgent(Counter):
    def update(self, state, transition, key):
        return state, {"reward": transition.reward}


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (AGENT, {"steps": 2**31}, "steps must be from 1 to 2,000,000,000"),
        (AGENT, {"seeds": [1, 2, 1]}, "seed 1 is given twice"),
        (AGENT, {"seeds": []}, "number of seeds"),
        (AGENT, {"seeds": [-1]}, "a seed must be"),
        (AGENT, {"trace": (5, 2)}, "trace's stop"),
        (Counter(nsbench.Spec((3,), 2, 100)), {}, "was built for"),
        ("avg", {}, "make_agent"),
        (ShapeChangingAgent(ENV.spec), {}, r"agent.total goes from float32\[\] to float32\[2\]"),
        (ReservedColumnAgent(ENV.spec), {}, "column 'reward'"),
    ],
)
def test_invalid_argument_is_rejected_before_any_write(tmp_path, agent, options, message):
    with pytest.raises(nsbench.UsageError, match=message):
        run_counter(tmp_path / "run", agent=agent, **options)
    assert not (tmp_path / "run").exists()


def test_manifest_records_settings_versions_and_sources(tmp_path):
    run_counter(tmp_path, 1, 1, agent=nsbench.make_agent("oracle_avg", ENV, width=4))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["settings"]["width=4"]["actor_lr"] == 6.3e-3
    assert manifest["versions"]["jax"] == jax.__version__
    assert (manifest["engine"], manifest["device"]) == ("jax", "cpu")
    assert manifest["privileges"] == ["context"]
    assert (tmp_path / "sources/point-goal.toml").read_bytes() == ENV.sources["point-goal.toml"]
