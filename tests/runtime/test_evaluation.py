"""The protocol of one evaluation, and the validation of its arguments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Counter, parse_env, restore_registries

import nsbench
from nsbench.runtime import hardware
from nsbench.runtime.evaluation import WARMUP_STEPS, Evaluator, find_evaluation_error
from nsbench.runtime.job import choose_default_eval_every, make_job
from nsbench.runtime.shard import trace_program

HORIZON = 10
TWO_REGIMES = "duration = 50\nregimes = [{ sensor_bias = 0.25 }, { sensor_bias = -0.5 }]"


class Echo(nsbench.Task):
    """The reward is the action."""

    spec = nsbench.Spec(obs_shape=(1,), action_size=1, horizon=HORIZON)

    def reset(self, params, key):
        return jax.random.bernoulli(key), jnp.zeros(1)

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.zeros(1), action[0], jnp.array(False))


class CoinFlip(Echo):
    """Pays 1 per step, and terminates half of its episodes on their first step."""

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.zeros(1), jnp.float32(1), state)


class Unstable(Echo):
    """Pays 1 per step, and diverges on the fourth step of each episode."""

    can_diverge = True

    def reset(self, params, key):
        return jnp.int32(0), jnp.zeros(1)

    def step(self, params, state, action, key):
        outcome = nsbench.Outcome(jnp.zeros(1), jnp.float32(1), jnp.array(False))
        return state + 1, outcome._replace(diverged=state == 3)


class TrackerState(NamedTuple):
    weight: jax.Array  # Learned.
    belief: jax.Array  # Reaches a new observation within 100 steps.
    episode_step: jax.Array


class Tracker(nsbench.Agent):
    """Acts with weight × belief on the first step of an episode, and with 0 afterward."""

    def init(self, key, settings):
        return TrackerState(jnp.float32(1), jnp.ones(1), jnp.int32(3))  # In the middle of one.

    def act(self, state, obs, key):
        return state, jnp.where(state.episode_step == 0, state.weight * state.belief, 0)

    def update(self, state, transition, key):
        belief = state.belief + jnp.clip(transition.next_obs - state.belief, -1 / 64, 1 / 64)
        episode_step = jnp.where(transition.truncated, 0, state.episode_step + 1)
        return TrackerState(self.learn_weight(state.weight), belief, episode_step), {}

    def learn_weight(self, weight):
        return weight / 2

    def abandon_episode(self, state):
        return state._replace(episode_step=jnp.int32(0))

    def keep_learned(self, trained, state):
        return state._replace(weight=trained.weight)


class Constant(Tracker):
    value = 0.5

    def act(self, state, obs, key):
        return state, jnp.full(1, self.value)


def make_env(task, scenario=""):
    with restore_registries():
        nsbench.TASKS.register("task_under_test")(task)
        return parse_env(f'task = "task_under_test"\n{scenario}')


def evaluate_initial_state(env, agent, seed_count=1, **options):
    """Returns an `Evaluation` of arrays [seed_count, contexts]."""
    job = make_job(env, agent, 1, 1, eval_every=1, **options)
    seeds, state = np.arange(seed_count, dtype=np.uint32), agent.init(None, None)
    states = jax.tree.map(lambda x: np.repeat(np.asarray(x)[None], seed_count, axis=0), state)
    evaluator, device = Evaluator(job, (seeds, states), "cpu"), hardware.get_cpu()
    contexts = evaluator.list_contexts(device, seeds).context
    return jax.device_get(evaluator.evaluate(device, seeds, states, contexts))


@pytest.mark.parametrize("horizon", [HORIZON, 7])  # With 7, the warm-up ends within an episode.
def test_evaluation_scores_fresh_episodes_after_inference_with_frozen_weights(horizon):
    env = make_env(Echo, f"horizon = {horizon}\n{TWO_REGIMES}")
    result = evaluate_initial_state(env, Tracker(env.spec), eval_steps=2 * horizon)
    assert WARMUP_STEPS >= 100
    assert result.episode_return.tolist() == [[0.25, -0.5]]
    assert result.episode_count.tolist() == [[2, 2]]


def test_evaluation_does_not_execute_learning():
    calls = []

    class HostLearner(Tracker):
        def learn_weight(self, weight):
            callback = lambda x: calls.append(x) or x  # noqa: E731
            return jax.pure_callback(callback, jax.typeof(weight), weight, vmap_method="sequential")

    env = make_env(Echo)
    evaluate_initial_state(env, HostLearner(env.spec))
    assert calls == []


def test_evaluation_does_not_copy_learned_arrays():
    class ReplayLearner(Constant):
        def init(self, key, settings):
            return jnp.zeros(2**20)

        def act(self, state, obs, key):
            return state, state[obs.astype(int)]

        def update(self, state, transition, key):
            return state.at[0].set(transition.reward), {}

        def abandon_episode(self, state):
            return state

        def keep_learned(self, trained, state):
            return trained

    env = make_env(Echo, TWO_REGIMES)
    inputs = np.zeros(1, np.uint32), jax.ShapeDtypeStruct((1, 2**20), np.float32)
    evaluator = Evaluator(make_job(env, ReplayLearner(env.spec), 1, 1, eval_every=1), inputs, "cpu")
    lowered = evaluator.evaluate.__getstate__()["_function"]
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**20


def test_evaluation_gives_an_oracle_the_evaluated_context():
    class Oracle(Tracker):
        privileges = frozenset({"context", "regime"})

        def told(self, regime):
            return regime.context["sensor_bias"].reshape(1)

        def act(self, state, obs, key):
            return state, obs.context + state.belief

        def update(self, state, transition, key):
            return state._replace(belief=self.told(transition.regime)), {}

        def measure_networks(self, state, observations):
            return {"context_sum": observations.context.sum()}

    env = make_env(Echo, TWO_REGIMES)
    result = evaluate_initial_state(env, Oracle(env.spec))
    assert result.episode_return.tolist() == [[2 * 0.25 * HORIZON, 2 * -0.5 * HORIZON]]
    assert result.diagnostics["context_sum"].tolist() == [[256 * 0.25, 256 * -0.5]]


def test_evaluation_is_unbiased_with_early_termination():
    """Completing the episode in progress at `eval_steps` would give a mean of about 7.2."""
    env = make_env(CoinFlip)
    result = evaluate_initial_state(env, Constant(env.spec), 2000, eval_steps=HORIZON)
    assert result.episode_return.mean() == pytest.approx((1 + HORIZON) / 2, abs=0.3)
    assert result.episode_count.min() == 1 and result.episode_count.max() > 5


def test_evaluation_without_episodes_reports_reward_per_thousand_steps():
    env = make_env(Echo, "episodes = false")
    result = evaluate_initial_state(env, Constant(env.spec), eval_steps=50)
    assert (result.episode_return.item(), result.episode_count.item()) == (500, 0)


@pytest.mark.parametrize("action, expected_return", [(0.5, 3), (np.nan, np.nan)])
def test_evaluation_counts_divergences_and_flags_non_finite_actions(action, expected_return):
    env = make_env(Unstable)
    agent = Constant(env.spec)
    agent.value = action
    result = evaluate_initial_state(env, agent, eval_steps=12)
    np.testing.assert_equal(result.episode_return.item(), expected_return)
    assert result.diverged.item() == (12 if np.isnan(action) else 3)


@pytest.mark.parametrize(
    "scenario, expected_steps",
    [("", 1000), ("horizon = 300", 1200), ("horizon = 5000", 5000), ("horizon = 200_000", 10_000)],
)
def test_default_eval_steps_cover_whole_horizons(scenario, expected_steps):
    env = make_env(Echo, scenario)
    assert make_job(env, Tracker(env.spec), 1, 1, eval_every=1).eval_steps == expected_steps


@pytest.mark.parametrize(
    "options, message",
    [
        ({"eval_every": -1}, "eval_every must be from 0"),
        ({"eval_every": True}, "eval_every must be a finite number"),
        ({"eval_every": 9}, "eval_every must be at least 10 for steps=100,000"),
        ({"eval_every": 10, "eval_steps": HORIZON - 1}, "eval_steps must be from 10 to 100,000"),
        ({"eval_every": 10, "eval_action": "greedy"}, "unknown eval_action 'greedy'"),
        ({"eval_every": 10, "eval_action": "mean"}, "Tracker cannot take its mean action"),
        ({"eval_action": "mean"}, "require eval_every"),
        ({"checkpoints": 5}, "checkpoints must be a list"),
        ({"checkpoints": [100_001]}, "step must be from 1 to 100,000"),
        ({"checkpoints": range(1, 102)}, "at most 100 steps"),
    ],
)
def test_make_job_rejects_invalid_evaluation_arguments(options, message):
    env = make_env(Echo)
    with pytest.raises(nsbench.UsageError, match=message):
        make_job(env, Tracker(env.spec), 1, 100_000, **options)


@pytest.mark.parametrize(
    "diagnostics, message",
    [({"norms": np.zeros(2)}, "dict of scalars"), ({"regime": 0.0}, "column 'regime' already")],
)
def test_tracing_rejects_invalid_network_diagnostics(diagnostics, message):
    env = make_env(Echo)
    agent = Tracker(env.spec)
    agent.measure_networks = lambda state, observations: diagnostics
    with pytest.raises(nsbench.UsageError, match=message):
        trace_program(make_job(env, agent, 1, 1, eval_every=1), 1, "cpu")


def test_default_interval_grows_to_stay_within_the_evaluation_limit():
    intervals = [choose_default_eval_every(100, steps, None) for steps in (1, 10**6, 10**6 + 1)]
    assert intervals == [100, 100, 200]


def test_find_evaluation_error_names_the_cause():
    class StaleSubclass(Tracker):
        def measure_networks(self, state, observations):
            return {"norm": state.renamed_field}

    env = make_env(Echo)
    assert find_evaluation_error(env, Tracker(env.spec)) is None
    assert "Counter cannot be frozen" in find_evaluation_error(env, Counter(env.spec))
    assert "renamed_field" in find_evaluation_error(env, StaleSubclass(env.spec))
