"""A non-finite entry of a large array fails the seed on its step, wherever chunks end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.runtime import hardware
from nsbench.runtime.finite_analysis import expose_written_values
from nsbench.runtime.finite_check import FiniteCheck
from nsbench.runtime.job import make_job
from nsbench.runtime.program import Program
from nsbench.runtime.shard import Shard
from nsbench.runtime.stream import Stream

SIZE, FAULT_STEP = 8192, 150  # At this size, a CPU reduces an array with library kernels.


class ConstantEnv(nsbench.Environment):
    """Adds nothing to the time for tracing and compiling."""

    name, spec = "constant", nsbench.Spec((2,), 2, horizon=None)

    def init(self, key):
        return (), jnp.zeros(2)

    def step(self, state, action):
        obs, false = jnp.zeros(2), jnp.array(False)
        return state, nsbench.Step(obs, obs, obs[0], false, false, false, self.regime(state), {})

    def regime(self, state):
        return nsbench.Regime({}, jnp.zeros(0), jnp.int32(0), jnp.int32(2), jnp.array(False))


ENV = ConstantEnv()


def write_entry(array, value, step):
    return array.at[step % 2].set(value)


# Each maps (array, value, step) to the next array. `value` is non-finite only on FAULT_STEP.
UPDATES = {
    "sum": lambda array, value, step: 0.5 * array + value * (np.arange(SIZE) == 7),
    "overwrite": lambda array, value, step: jnp.where(np.arange(SIZE) == 7, value, 0.0),
    "reset": lambda array, value, step: jnp.where(step == FAULT_STEP + 2, 0, array + value),
    "mask": lambda array, value, step: array * (jnp.arange(SIZE) % 9 == step % 9) + value,
    "scatter": write_entry,
    "scatter_in_jit": jax.jit(write_entry),
    "scatter_in_cond": lambda *xs: jax.lax.cond(xs[2] > 9, write_entry, lambda x, *_: x, *xs),
    "scatter_after_sum": lambda array, value, step: write_entry(array.at[1].add(value), 0, step),
    "slice": lambda array, value, step: jax.lax.dynamic_update_index_in_dim(
        array, value, step % 2, 0
    ),
    "scatter_min": lambda array, value, step: array.at[3].min(-value),
}


class ArrayAgent(nsbench.Agent):
    """Updates an array, on which its actions do not depend."""

    def __init__(self, update_array, fault):
        super().__init__(ENV.spec)
        self.update_array, self.fault = update_array, fault

    def init(self, key, settings):
        return {"step": jnp.int32(0), "array": jnp.zeros(SIZE)}

    def act(self, state, obs, key):
        return state, jnp.zeros(2)

    def update(self, state, transition, key):
        step = state["step"]
        value = jnp.where(step == FAULT_STEP, jnp.float32(self.fault), 1)
        return {"step": step + 1, "array": self.update_array(state["array"], value, step)}, {}


def make_shard(agent, steps=200):
    job = make_job(ENV, agent, 2, steps)
    return Shard(Program(job, 2, "cpu"), job.seed_keys, hardware.get_cpu())


def finish_shard(shard):
    while not shard.done:
        shard.run_chunk()
    return shard


def assert_fails_on_fault_step(agent):
    shard = finish_shard(make_shard(agent))
    assert shard.failures == [{"phase": "stream", "step": FAULT_STEP, "field": "agent.array"}] * 2
    assert np.isfinite(shard.state.agent["array"]).all()


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("update", "fault"),
    [*((update, np.nan) for update in UPDATES), ("scatter", -np.inf), ("scatter_min", np.inf)],
)
def test_finite_check_fails_the_seed_on_the_step_of_the_fault(update, fault):
    assert_fails_on_fault_step(ArrayAgent(UPDATES[update], fault))


def test_finite_check_ignores_a_value_that_is_never_stored():
    def write_if_finite(array, value, step):
        return jnp.where(jnp.isfinite(value), write_entry(array, value, step), array)

    assert finish_shard(make_shard(ArrayAgent(write_if_finite, np.nan))).failures == [None, None]


@pytest.mark.parametrize("writes_nan", [False, True])
def test_finite_check_covers_the_state_before_and_after_a_deferred_update(writes_nan):
    due_step = FAULT_STEP if writes_nan else FAULT_STEP + 2

    def is_pending(state):
        return (state["step"] == due_step) & ~state["is_done"]

    def fill_array(state):
        filled = jnp.zeros(SIZE).at[1].set(np.nan if writes_nan else 0)
        array = jnp.where(is_pending(state), filled, state["array"])
        return state | {"array": array, "is_done": state["is_done"] | is_pending(state)}

    class DeferringAgent(ArrayAgent):
        def init(self, key, settings):
            return super().init(key, settings) | {"is_done": jnp.array(False)}

        def update(self, state, transition, key):
            return state | super().update(state, transition, key)[0], {}

        def get_deferred_update(self):
            return nsbench.DeferredUpdate(is_pending, fill_array, self)

    update, fault = ("scatter", 1) if writes_nan else ("sum", np.nan)
    assert_fails_on_fault_step(DeferringAgent(UPDATES[update], fault))


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_bisection_needs_few_chunks_and_ends_when_a_failure_does_not_repeat(is_repeatable):
    shard, failed_lengths = make_shard(ArrayAgent(write_entry, 1), steps=3000), []
    run_chunk = shard.stage.chunk

    def inject_nan(device, state, first, steps):
        state, blocks, flags = run_chunk(device, state, first, steps)
        if first <= 2000 < first + steps and (is_repeatable or steps > 1):
            failed_lengths.append(int(steps))
            flags = np.full(flags.shape, np.nan)
        return state, blocks, flags

    shard.stage.chunk = inject_nan
    finish_shard(shard)
    assert 0 < len(failed_lengths) <= 1 + np.log2(failed_lengths[0])
    assert shard.recorder.step_counts.tolist() == [2000 if is_repeatable else 3000] * 2
    assert bool(shard.failures[0]) == is_repeatable


@pytest.mark.parametrize(
    ("update", "expected_count"), [("sum", 0), ("scatter", 1), ("scatter_in_jit", 1), ("slice", 1)]
)
def test_analysis_needs_no_pass_over_the_array_for_common_updates(update, expected_count):
    step = jax.make_jaxpr(UPDATES[update])(np.zeros(SIZE, np.float32), 1.0, 0)
    assert len(expose_written_values(step, [0])[1][0]) == expected_count


@pytest.mark.parametrize("name", ["avg", "stream_ac", "sac"])
def test_finite_check_reads_no_large_array_of_a_learner_on_each_step(name):
    agent = nsbench.make_agent(name, ENV, width=160)
    stream = Stream(ENV, agent)
    state = jax.eval_shape(lambda x: stream.init(jax.random.key(0), x), agent.state_like())
    check = FiniteCheck(stream, jax.make_jaxpr(stream.step)(state, np.int32(0)), state)
    assert any("kernel" in field for field in check.fields)
    assert not [field for field in check._read_fields if "kernel" in field or "rows" in field]
