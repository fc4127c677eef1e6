"""Regime orders, clocks, combined schedules, and the noise on a context."""

import jax
import numpy as np
import pytest
from env_rollouts import run_env, run_timeline, sample_regimes
from support import assert_same_trees

import nsbench

TWO_REGIMES = [{}, {"goal": 1}]
SAMPLED_GEAR = {"gear.x": {"uniform": [0, 1], "duration": 4}}
COMBINED_GROUP = pytest.mark.xdist_group("combined_schedules")


def run_point_mass(step_count, **scenario_keys):
    return run_env(nsbench.make_env("point_mass", **scenario_keys), np.zeros((step_count, 2)))


def test_order_once_uses_each_duration_and_never_leaves_the_last_regime():
    regimes = [{"duration": 3}, {"goal": 1}, {"gear": [1, 2], "duration": {"uniform": [4, 4]}}, {}]
    regime = sample_regimes(15, order="once", duration=2, regimes=regimes)
    assert regime.segment.tolist() == [0] * 3 + [1] * 2 + [2] * 4 + [3] * 6
    assert regime.context["gear"][4:6].tolist() == [[1, 1], [1, 2]]


def test_markov_order_follows_its_transition_matrix():
    matrix = np.array([[0, 0.9, 0.1], [0.5, 0.5, 0], [1, 0, 0]])
    regimes = [*TWO_REGIMES, {"goal": 2}]
    regime = sample_regimes(20_000, duration=1, regimes=regimes, order={"markov": matrix})
    indices, counts = np.int32(regime.context["goal"]), np.zeros((3, 3))
    np.add.at(counts, (indices[:-1], indices[1:]), 1)
    assert indices[0] == 0 and not counts[matrix == 0].any()
    np.testing.assert_allclose(counts / counts.sum(axis=1, keepdims=True), matrix, atol=0.02)
    np.testing.assert_array_equal(regime.changed[1:], np.diff(indices) != 0)


def test_segment_ends_exactly_after_2_to_the_24_steps():
    timeline = nsbench.make_env("point_mass", duration=2**24, regimes=TWO_REGIMES).timeline

    def advance_state(state, _):
        return timeline.advance_clock(state, 0, np.False_), timeline.regime(state)

    @jax.jit
    def run_last_steps():
        state, skipped = timeline.init(jax.random.key(0)), 2**24 - 2
        (piecewise,) = state.schedules
        piecewise = piecewise._replace(remaining_ticks=piecewise.remaining_ticks - skipped)
        state = state._replace(schedules=(piecewise,), age=state.age + skipped)
        return jax.lax.scan(advance_state, state, length=4)[1]

    regime = run_last_steps()
    assert regime.age.tolist() == [2**24 - 1, 2**24, 1, 2]
    assert regime.context["goal"].tolist() == [0, 0, 1, 1]


def test_episodes_clock_changes_the_context_only_between_episodes():
    regime = run_point_mass(30, horizon=5, clock="episodes", duration=2, regimes=TWO_REGIMES).regime
    assert regime.context["goal"].tolist() == [0] * 10 + [1] * 10 + [0] * 10
    assert regime.age.tolist() == list(range(1, 11)) * 3


def test_episode_steps_clock_restarts_with_each_episode():
    steps = run_point_mass(14, horizon=7, clock="episode_steps", duration=3, regimes=TWO_REGIMES)
    assert steps.regime.context["goal"].tolist() == [0, 0, 0, 1, 1, 1, 0] * 2
    assert steps.regime.segment.tolist() == [0, 0, 0, 1, 1, 1, 2, 3, 3, 3, 4, 4, 4, 5]
    assert np.flatnonzero(steps.regime.changed).tolist() == [3, 6, 10, 13]


def test_episode_steps_clock_is_independent_of_earlier_episode_lengths():
    keys = {"duration": {"uniform": [1, 4]}, "context": {"goal": {"uniform": [0, 1]}}}
    timeline = nsbench.make_env("point_mass", clock="episode_steps", **keys).timeline
    short, long = (
        run_timeline(timeline, 3 * length, length).context["goal"].reshape(3, length)
        for length in (8, 20)
    )
    np.testing.assert_array_equal(short, long[:, :8])
    assert len(np.unique(short[:, 0])) == 3


@pytest.fixture(scope="module")
def combined_regime():
    """Four schedules: segments of 4, 6 and 10 steps, and a linear drift."""
    context = SAMPLED_GEAR | {"gear.y": {"linear": [0, 2], "over": 8}}
    schedules = [{"duration": 10, "regimes": [{"reward_scale": 2}, {"reward_scale": 2}]}]
    return sample_regimes(13, duration=6, regimes=TWO_REGIMES, context=context, schedules=schedules)


@COMBINED_GROUP
def test_timeline_starts_a_segment_whenever_a_schedule_does(combined_regime):
    assert np.flatnonzero(combined_regime.age == 1).tolist() == [0, 4, 6, 8, 10, 12]
    assert np.flatnonzero(combined_regime.changed).tolist() == [4, 6, 8, 12]


@COMBINED_GROUP
def test_timeline_runs_a_linear_drift_beside_segments(combined_regime):
    assert combined_regime.context["gear.y"].tolist() == [*np.arange(8) / 4, 2, 2, 2, 2, 2]


@COMBINED_GROUP
def test_schedule_samples_are_independent_of_other_schedules(combined_regime):
    expected = sample_regimes(13, context=SAMPLED_GEAR).context["gear.x"]
    np.testing.assert_array_equal(combined_regime.context["gear.x"], expected)


def test_jitter_reaches_the_task_and_hint_noise_does_not():
    keys = {"episodes": False, "duration": 7, "context": {"reward_scale": {"choice": [1, 2]}}}
    exact = run_point_mass(5000, **keys)
    noisy = run_point_mass(5000, **keys, jitter=0.3, hint={"reward_scale": 0.4})
    assert not exact.regime.hint
    assert_same_trees(noisy.regime.context, exact.regime.context)
    true_scale = exact.regime.context["reward_scale"]
    applied_scale = noisy.reward / exact.reward * true_scale
    noise = [applied_scale - true_scale, noisy.regime.hint["reward_scale"] - applied_scale]
    np.testing.assert_allclose(np.cov(noise), np.diag([0.09, 0.16]), atol=0.01)


@pytest.mark.parametrize("is_privileged", [False, True])
def test_hint_reaches_only_an_agent_that_declares_the_privilege(is_privileged):
    env = nsbench.make_env("point-goal", hint=0.5)

    class HintLogger(type(nsbench.make_agent("zero", env))):
        privileges = frozenset({"hint"} if is_privileged else ())

        def update(self, state, transition, key):
            assert transition.regime is None
            return state, {} if transition.hint is None else {"received": transition.hint[0]}

    results = nsbench.run(env, HintLogger(env.spec), seeds=1, steps=300, workers=0, progress=False)
    trace = results.trace
    assert (trace["hint.goal"] - trace.goal).std() == pytest.approx(0.5, rel=0.15)
    assert ("received" in trace) == is_privileged == (results.lives.privileges[0] == "hint")
    if is_privileged:
        np.testing.assert_allclose(trace.received, trace["hint.goal"], atol=1e-6)
