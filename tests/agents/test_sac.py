import jax
import numpy as np
import pytest

import nsbench
from nsbench import Situated, Transition
from nsbench.agents.sac.encoder import Layers
from nsbench.agents.sac.replay import ReplayBuffer
from nsbench.agents.sac.settings import SACSettings

KEY = jax.random.key(0)


def test_replay_buffer_samples_the_latest_transitions_with_their_frames():
    replay = ReplayBuffer(nsbench.Spec((1, 1, 3), 1, None, frames=3), SACSettings(replay=16), 1)

    @jax.jit
    def add_and_sample(state, last, has_last, obs):
        state = replay.add_step(state, last, has_last, obs)
        return state, replay.sample_batch(state, KEY, 300)

    def make_obs(frames):
        return Situated(np.float32(frames).reshape(1, 1, 3) / 255, np.float32(frames[-1:]))

    rng, state, history = np.random.default_rng(0), jax.jit(replay.init)(), []
    frames, has_last = [1] * 3, False
    last = Transition(None, np.zeros(1), 0.0, make_obs([0] * 3), True, True)
    for t in range(1, 120):
        state, sample = add_and_sample(state, last, has_last, make_obs(frames))
        if t > 1:
            (obs, action, reward, next_obs, terminated, *_), mask = jax.device_get(sample)
            fields = obs.obs, next_obs.obs, action, reward, terminated, next_obs.context
            rows = np.column_stack([x.reshape(300, -1) for x in fields])[mask]
            assert set(history[-4:]) <= set(map(tuple, rows)) <= set(history[-15:])
        event = rng.choice(["none", "terminated", "truncated", "diverged"], p=[0.76] + [0.08] * 3)
        terminated, truncated = bool(event == "terminated"), bool(event == "truncated")
        next_frames, action = [*frames[1:], 2 * t], np.full(1, t, float)
        last = Transition(None, action, -1.0 * t, make_obs(next_frames), terminated, truncated)
        if has_last := bool(event != "diverged"):
            history.append((*frames, *next_frames, t, -t, terminated, 2 * t))
        frames = next_frames if event == "none" else [2 * t + 1] * 3


@pytest.mark.parametrize(("kernel", "stride"), [(4, 4), (3, 2), (3, 1)])
def test_layers_match_the_xla_convolution(kernel, stride):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 14, 13, 3))
    weights = rng.normal(size=(kernel, kernel, 3, 5)) / kernel
    params = {"Dense_0": {"kernel": weights.reshape(-1, 5), "bias": np.zeros(5)}}
    actual = jax.jit(Layers(((kernel, stride),), 5).apply)({"params": params}, images)
    expected = jax.lax.conv_general_dilated(
        images, weights, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(actual, np.maximum(expected, 0), atol=1e-5)


@pytest.mark.parametrize("name", ["sac", "pad"])
def test_temperature_follows_adam_with_the_reference_settings(name):
    agent = nsbench.make_agent(name, nsbench.Spec((2,), 1, None), width=4, replay=64, lr=0.1)
    sac = agent.sac if name == "pad" else agent
    obs = Situated(np.eye(2, dtype=np.float32), np.zeros((2, 0), np.float32))
    batch = Transition(obs, np.zeros((2, 1)), np.ones(2), obs, np.zeros(2, bool), None)

    def take_step(state, key):
        state = sac.update_learner(agent.settings, state, batch, np.ones(2, bool), key)
        return state, (state.weights["log_temperature"], state.metrics["entropy"])

    @jax.jit
    def run_updates(key):
        state = sac.init(key, agent.settings).learned
        return jax.lax.scan(take_step, state, jax.random.split(key, 30))[1]

    log_temperatures, entropies = jax.device_get(run_updates(KEY))
    expected, mean, square = np.log(0.1), 0.0, 0.0
    for t, entropy in enumerate(np.float64(entropies), 1):
        gradient = np.exp(expected) * (entropy + 1)  # The target entropy is -1.
        mean, square = 0.5 * mean + 0.5 * gradient, 0.999 * square + 0.001 * gradient**2
        expected -= 1e-4 * mean / (1 - 0.5**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
        assert log_temperatures[t - 1] == pytest.approx(expected, abs=3e-6)


@pytest.mark.long
def test_sac_learns_from_states_and_the_true_context():
    env = nsbench.make_env("point-goal", horizon=25, duration=40)
    agent = nsbench.make_agent("oracle_sac", env, width=64, batch=64, warmup=300, gamma=0.8)
    results = nsbench.run(env, agent, seeds=[0], steps=4000, workers=0)
    assert results.curves.reward.iloc[-1] > 0.55  # The reward at the center is 0.
    assert results.curves.entropy.iloc[-1] == pytest.approx(-2, abs=2)
