import dataclasses

import jax
import numpy as np
import pytest

import nsbench
from nsbench import Spec, Transition
from nsbench.utils import pytrees

SPEC = Spec(obs_shape=(3,), action_size=2, horizon=4)
OBS = np.float32([0, 1, 2])
TRACE_DECAY = 0.99 * 0.8
# With the published step sizes, the weights would change by less than the tests' tolerance.
LARGE_STEPS = {"actor_lr": 0.01, "critic_lr": 0.02}


class ReferenceNetwork:
    """A network and its update rules from the equations, in NumPy with float64.

    Its gradients are finite differences.
    """

    def __init__(self, params):
        leaves = pytrees.get_named_leaves(jax.device_get(params["params"]))
        self.weights = np.concatenate([np.ravel(x) for x in leaves.values()]).astype(float)
        self.indices, start = {}, 0
        for name, leaf in leaves.items():
            self.indices[name] = start + np.arange(leaf.size).reshape(leaf.shape)
            start += leaf.size
        self.trace, self.maxima, self.histories = 0.0, 0.0, {}

    def __call__(self, x, weights):
        def apply_layer(name, x):
            kernel, bias = (weights[self.indices[f"{name}.{part}"]] for part in ("kernel", "bias"))
            return x @ (kernel if len(kernel) == len(x) else kernel.T) + bias

        for name in ("first", "second"):
            x = apply_layer(name, x)
            x = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
            x = np.where(x > 0, x, 0.01 * x)
        names = ["last"] if "last.bias" in self.indices else ["mean", "std"]
        return np.concatenate([apply_layer(name, x) for name in names])

    def update_average(self, name, value, decay):
        values = self.histories.setdefault(name, [])
        values.append(value)
        return np.average(values, axis=0, weights=decay ** np.arange(len(values))[::-1])

    def update(self, agent_name, objective, delta, is_actor, is_discrete=False):
        offsets = 1e-7 * np.eye(len(self.weights))
        g = np.array([objective(self.weights + e) - objective(self.weights - e) for e in offsets])
        g /= 2e-7
        z = self.trace = TRACE_DECAY * self.trace + g
        if agent_name == "stream_ac":
            kappa = 3 if is_actor else 2
            self.weights += min(1, 1 / (kappa * max(abs(delta), 1) * np.abs(z).sum())) * delta * z
            return
        if agent_name in ("stream_ac_2026", "stream_rac"):
            self.maxima = np.maximum(0.99995 * self.maxima, np.abs(delta * z))
            step_size = LARGE_STEPS["actor_lr" if is_actor else "critic_lr"]
            self.weights += step_size * delta * z / (self.maxima + 1e-8)
            return
        d = np.sqrt(self.update_average("g", g**2, 0.999)) + 1e-8
        energy = self.update_average("energy", np.sum(g**2 / d), TRACE_DECAY)
        bound = 20 * np.sqrt(self.update_average("square", delta**2, 0.9998))
        delta = np.clip(delta, -bound, bound)
        eta = 0.01 if is_discrete else 0.05
        delta *= eta / self.update_average("size", abs(delta), 0.9998) if is_actor else 0.5
        self.weights += delta * z / d / np.sqrt(energy * np.sum(z**2 / d))


def compute_std(samples):
    return np.sqrt((np.var(samples, axis=0, ddof=1) if len(samples) > 1 else 1) + 1e-8)


def make_dense_state(agent, rng):
    """Returns an initial state with dense random weights.

    A sparse initialization puts units exactly on the ReLU's kink, where finite differences fail.
    """

    def replace_weights(network):
        params = jax.tree.map(lambda w: np.float32(rng.normal(0, 0.5, w.shape)), network.params)
        return network._replace(params=params)

    @jax.jit  # XLA removes the unused sparse initialization.
    def init_state(settings):
        state = agent.init(jax.random.key(0), settings)
        actor, critic = replace_weights(state.actor), replace_weights(state.critic)
        return state._replace(actor=actor, critic=critic)

    return init_state(jax.tree.map(np.float32, agent.settings))


class ReferenceStream:
    """Draws random transitions, and normalizes their observations and rewards in float64."""

    def __init__(self, agent_name):
        self.name, self.rng = agent_name, np.random.default_rng(1)
        self.observations, self.reward_traces = [], []

    def draw_obs(self, time):
        """Returns a new observation, and the network input for it."""
        self.observations.append(np.float32(self.rng.normal(2, 3, 3)))
        x = self.observations[-1] - np.mean(self.observations, axis=0, dtype=float)
        x /= compute_std(self.observations)
        return self.observations[-1], np.append(
            x, time / 4 - 0.5
        ) if self.name == "stream_ac" else x

    def __iter__(self):
        """Yields a transition, its time, both inputs, its scaled reward and its discount."""
        time, (obs, x) = 0, self.draw_obs(0)
        for t in range(8):
            reward, terminated, truncated = np.float32(self.rng.normal()), t == 5, t == 3
            next_obs, next_x = self.draw_obs(time + 1)
            discount = 0 if terminated or (truncated and self.name == "stream_ac") else 0.99
            is_2026 = self.name in ("stream_ac_2026", "stream_rac")
            decay = 0.99 * (time > 0) if is_2026 else discount
            self.reward_traces.append(reward + (decay * self.reward_traces[-1] if t else 0))
            transition = Transition(obs, None, reward, next_obs, terminated, truncated)
            yield transition, time, x, next_x, reward / compute_std(self.reward_traces), discount
            time, obs, x = time + 1, next_obs, next_x
            if terminated or truncated:
                time, (obs, x) = 0, self.draw_obs(0)


def compile_step(agent):
    """Returns a function that acts and updates. It also returns the mean action."""

    @jax.jit
    def take_step(state, transition, keys):
        _, mean_action = agent.with_mean_action().act(state, transition.obs, keys[0])
        state, action = agent.act(state, transition.obs, keys[0])
        state, diagnostics = agent.update(state, transition._replace(action=action), keys[1])
        return state, action, mean_action, diagnostics["td_error"]

    return take_step


def assert_same_weights(state, actor, critic):
    for actual, expected in ((state.actor, actor), (state.critic, critic)):
        weights = ReferenceNetwork(actual.params).weights
        np.testing.assert_allclose(weights, expected.weights, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "is_discrete"),
    [
        pytest.param("stream_ac", False, marks=pytest.mark.optimised),
        pytest.param("intentional_ac", False, marks=pytest.mark.optimised),
        ("stream_ac_2026", False),
        ("intentional_ac", True),
    ],
)
def test_trace_ac_updates_match_a_float64_reference(name, is_discrete):
    spec = dataclasses.replace(SPEC, action_size=3, discrete=True) if is_discrete else SPEC
    agent = nsbench.make_agent(name, spec, width=6, **LARGE_STEPS if "2026" in name else {})
    state, take_step = make_dense_state(agent, np.random.default_rng(0)), compile_step(agent)
    actor, critic = ReferenceNetwork(state.actor.params), ReferenceNetwork(state.critic.params)

    def compute_gaussian(weights):
        mean, raw_std = np.split(actor(x, weights), 2)
        return mean, np.logaddexp(0, raw_std)

    def compute_objective(weights):
        if is_discrete:
            probabilities = np.exp(actor(x, weights)) / np.exp(actor(x, weights)).sum()
            entropy = -np.sum(probabilities * np.log(probabilities))
            return np.log(probabilities[sample]) + 0.01 * np.sign(delta) * entropy
        mean, std = compute_gaussian(weights)
        log_density = -0.5 * (np.log(2 * np.pi * std**2) + ((sample - mean) / std) ** 2)
        entropy = 0.5 * np.log(2 * np.pi * np.e * std**2)
        return np.sum(log_density + 0.01 * np.sign(delta) * entropy)

    def compute_value(weights):
        return critic(x, weights)[0]

    all_keys = jax.random.split(jax.random.key(1), (8, 2))
    for keys, step in zip(all_keys, ReferenceStream(name), strict=True):
        transition, time, x, next_x, reward, discount = step
        state, action, mean_action, td_error = take_step(state, transition, keys)
        if is_discrete:
            logits = actor(x, actor.weights)
            sample = np.argmax(logits + np.asarray(jax.random.gumbel(keys[0], (3,))))
            assert (action, mean_action) == (sample, np.argmax(logits))
        else:
            mean, std = compute_gaussian(actor.weights)
            sample = mean + std * np.asarray(jax.random.normal(keys[0], (2,)))
            np.testing.assert_allclose(
                [action, mean_action], np.clip([sample, mean], -1, 1), atol=2e-3
            )

        delta = (
            reward + discount * critic(next_x, critic.weights)[0] - compute_value(critic.weights)
        )
        assert float(td_error) == pytest.approx(delta, abs=2e-3)
        if time == 0:
            actor.trace, critic.trace = 0.0, 0.0
        actor.update(name, compute_objective, delta, is_actor=True, is_discrete=is_discrete)
        critic.update(name, compute_value, delta, is_actor=False)
    assert_same_weights(state, actor, critic)


def test_stream_rac_updates_match_a_float64_reference():
    agent = nsbench.make_agent("stream_rac", SPEC, width=6, entropy=0.5, **LARGE_STEPS)
    state, take_step = make_dense_state(agent, np.random.default_rng(0)), compile_step(agent)
    actor, critic = ReferenceNetwork(state.actor.params), ReferenceNetwork(state.critic.params)

    def sample_action(x, noise, weights):
        """Returns the action, and its value Q - τ log π."""
        mean, raw_std = np.split(actor(x, weights), 2)
        std = np.logaddexp(0, raw_std)
        action = np.tanh(mean + std * noise)
        density = np.exp(-(noise**2) / 2) / np.sqrt(2 * np.pi * std**2) / (1 - action**2)
        return action, critic(np.append(x, action), critic.weights)[0] - 0.25 * np.log(
            density
        ).sum()

    def compute_objective(weights):
        return sample_action(x, noise, weights)[1]

    def compute_q(weights):
        return critic(np.append(x, expected_action), weights)[0]

    all_keys = jax.random.split(jax.random.key(1), (8, 2))
    for keys, step in zip(all_keys, ReferenceStream("stream_rac"), strict=True):
        transition, time, x, next_x, reward, discount = step
        state, action, mean_action, td_error = take_step(state, transition, keys)
        if time == 0:
            first_noise = np.array(jax.random.normal(keys[0], (2,)), float)
            expected_action, critic.trace = sample_action(x, first_noise, actor.weights)[0], 0.0
        expected_mean = sample_action(x, 0, actor.weights)[0]
        np.testing.assert_allclose(
            [action, mean_action], [expected_action, expected_mean], atol=2e-3
        )

        noise, next_noise = np.array(jax.random.normal(keys[1], (2, 2)), float)
        next_action, next_value = sample_action(next_x, next_noise, actor.weights)
        delta = reward + discount * next_value - compute_q(critic.weights)
        assert float(td_error) == pytest.approx(delta, abs=2e-3)
        actor.trace = 0.0
        actor.update("stream_rac", compute_objective, 1.0, is_actor=True)
        critic.update("stream_rac", compute_q, delta, is_actor=False)
        expected_action = next_action
    assert_same_weights(state, actor, critic)


def test_trace_ac_one_hot_encodes_the_state_of_a_finite_task():
    spec = Spec((2,), 4, 10, discrete=True, states=(3, 5))
    agent = nsbench.make_agent("intentional_ac", spec, width=6)
    layers = jax.eval_shape(agent.get_layers, agent.state_like())
    assert [layer.kernel.shape for layer in layers["actor"]] == [(8, 6), (6, 6), (6, 4)]


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        ("stream_rac", Spec((3,), 4, 10, discrete=True), "stream_rac needs continuous actions"),
        ("stream_ac", Spec((8, 8, 3), 2, 10), "stream_ac requires vector observations"),
    ],
)
def test_trace_learner_rejects_an_unsupported_spec(name, spec, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent(name, spec)


@pytest.mark.parametrize(
    ("name", "expected_after_truncation"),
    [("stream_ac", 1), ("rtu_ac", 1), ("intentional_ac", 1 + 0.99 + 0.99**2)],
)
def test_reward_trace_resets_as_in_the_reference(name, expected_after_truncation):
    agent = nsbench.make_agent(name, SPEC, width=4)

    def update(state, flags):
        state, _ = agent.update(state, Transition(OBS, OBS[:2], 1.0, OBS, *flags), None)
        return state, state.episode.reward_trace

    flags = np.arange(4) == 3, np.arange(4) == 2  # (terminated, truncated)
    traces = jax.jit(
        lambda: jax.lax.scan(update, agent.init(jax.random.key(0), agent.settings), flags)[1]
    )()
    np.testing.assert_allclose(traces, [1, 1.99, expected_after_truncation, 1], rtol=1e-6)


@pytest.fixture(scope="module")
def rtu_states():
    """Returns the states of `rtu_ac` before and after one step, and two derived from the latter."""
    agent = nsbench.make_agent("rtu_ac", SPEC, width=4, units=2)

    @jax.jit
    def take_step(initial, key):
        state, action = agent.act(initial, OBS, key)
        state, _ = agent.update(state, Transition(OBS, action, 1.0, -OBS, False, False), key)
        return {
            "initial": initial,
            "updated": state,
            "frozen": agent.keep_learned(initial, state),
            "abandoned": agent.abandon_episode(state),
        }

    initial = make_dense_state(agent, np.random.default_rng(0))
    return jax.device_get(take_step(initial, jax.random.key(0)))


@pytest.mark.xdist_group("rtu_states")
def test_frozen_rtu_ac_updates_only_its_memory_and_episode_state(rtu_states):
    old, new = pytrees.to_arrays(rtu_states["initial"]), pytrees.to_arrays(rtu_states["frozen"])
    changed = {name.rpartition(".")[0] for name in old if not np.array_equal(old[name], new[name])}
    assert changed == {"actor.memory", "critic.memory", "episode"}


@pytest.mark.xdist_group("rtu_states")
def test_abandon_episode_resets_the_time_and_the_reward_trace(rtu_states):
    before, after = rtu_states["updated"].episode, rtu_states["abandoned"].episode
    assert (before.time, before.reward_trace) == (1, 1)
    assert (after.time, after.reward_trace) == (0, 0)


@pytest.mark.long
def test_memory_or_true_context_improves_the_return_on_a_hidden_goal():
    env = nsbench.make_env("point-goal")

    def measure_final_return(name):
        agent = nsbench.make_agent(name, env, width=32)
        results = nsbench.run(env, agent, seeds=1, steps=150_000, workers=0, progress=False)
        return results.episodes.query("step > 100_000").episode_return.mean()

    context_free_return = measure_final_return("stream_ac")
    for name in ("rtu_ac", "oracle_stream_ac", "oracle_intentional_ac"):
        assert measure_final_return(name) > context_free_return + 20, name


@pytest.mark.parametrize(
    "name", ["rtu_ac", pytest.param("context_intentional_ac", marks=pytest.mark.long)]
)
def test_trace_ac_passes_check_agent(name):
    nsbench.testing.check_agent(name, steps=250, width=8)
