import functools

import jax
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

import nsbench
from nsbench import Situated, Spec, Transition
from nsbench.agents.avg.agent import AVG, AVGSettings
from nsbench.utils import pytrees

SPEC = Spec(obs_shape=(3,), action_size=2, horizon=100)
WIDTH = 6

pytestmark = pytest.mark.xdist_group("avg")


def get_named_params(state, network):
    named_leaves = pytrees.get_named_leaves(getattr(state, network)["params"])
    return {name: np.array(leaf, float) for name, leaf in named_leaves.items()}


class ReferenceAVG:
    """AVG from its equations, in NumPy with float64. Its gradients are finite differences."""

    def __init__(self, state, settings, factored):
        self.settings, self.factored = settings, factored
        self.params = {name: get_named_params(state, name) for name in ("actor", "critic")}
        self.squares = {name: dict.fromkeys(params, 0.0) for name, params in self.params.items()}
        self.obs_moments = RunningMeanStd(shape=SPEC.obs_shape)
        self.rewards, self.discounts, self.returns = [], [], []
        self.open_return, self.step_count = 0.0, 0

    def normalize_obs(self, obs):
        self.obs_moments.update(np.array(obs, float)[None])
        return (obs - self.obs_moments.mean) / np.sqrt(self.obs_moments.var + 1e-8)

    def apply_layer(self, network, name, x):
        kernel, bias = self.params[network][f"{name}.kernel"], self.params[network][f"{name}.bias"]
        return x @ (kernel if len(kernel) == len(x) else kernel.T) + bias

    def compute_features(self, network, x):
        for name in ("first", "second"):
            x = self.apply_layer(network, name, x)
            x = np.where(x > 0, x, 0.01 * x)
        return x / np.linalg.norm(x)

    def sample_action(self, x, noise):
        """Returns the action and its log density."""
        features = self.compute_features("actor", x)
        mean = self.apply_layer("actor", "mean", features)
        variance = np.exp(np.clip(self.apply_layer("actor", "log_variance", features), -20, 2))
        sample = mean + np.sqrt(variance) * noise
        density = np.exp(-((sample - mean) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
        return np.tanh(sample), np.log(density / (1 - np.tanh(sample) ** 2)).sum()

    def compute_q(self, x, action):
        features = self.compute_features("critic", np.append(x, action))
        return self.apply_layer("critic", "value", features)[0]

    def compute_gradient(self, network, compute_loss):
        gradient = {}
        for name, weights in self.params[network].items():
            gradient[name] = np.zeros_like(weights)
            for index in np.ndindex(weights.shape):
                original, losses = weights[index], []
                for offset in (1e-8, -1e-8):
                    weights[index] = original + offset
                    losses.append(compute_loss())
                weights[index], gradient[name][index] = original, (losses[0] - losses[1]) / 2e-8
        return gradient

    def update_sigma(self, soft_reward, discount, terminated):
        self.rewards.append(soft_reward)
        self.discounts.append(discount)
        self.open_return += soft_reward
        if terminated:
            self.returns.append(self.open_return)
            self.open_return = 0.0
        mean_square = np.mean(np.square(self.returns)) if self.returns else 0
        variance = max(np.var(self.rewards) + np.var(self.discounts) * mean_square, 1e-4)
        return 1 if variance <= 0.01 and not self.returns else np.sqrt(variance)

    def apply_gradient(self, network, gradient, learning_rate):
        squares = self.squares[network]
        for name, g in gradient.items():
            square = squares[name] = 0.999 * squares[name] + 0.001 * g**2
            epsilon = 1e-8
            if self.factored:  # Adafactor's estimate, computed from the full g².
                square, epsilon = square + 1e-16, 0
                if g.ndim == 2:
                    square = np.outer(square.sum(1), square.sum(0)) / square.sum()
            root = np.sqrt(square / (1 - 0.999**self.step_count))
            self.params[network][name] -= learning_rate * g / (root + epsilon)

    def update(self, x, noise, reward, next_x, next_noise, terminated):
        """Updates both networks, and returns the TD error."""
        alpha, discount = self.settings.alpha, 0 if terminated else self.settings.gamma
        action, log_prob = self.sample_action(x, noise)
        sigma = self.update_sigma(reward - alpha * log_prob, discount, terminated)
        next_action, next_log_prob = self.sample_action(next_x, next_noise)
        target = reward + discount * (self.compute_q(next_x, next_action) - alpha * next_log_prob)

        def compute_td_error():
            return (target - self.compute_q(x, action)) / sigma

        def compute_actor_loss():
            action, log_prob = self.sample_action(x, noise)
            return alpha * log_prob - self.compute_q(x, action)

        td_error = compute_td_error()
        actor_gradient = self.compute_gradient("actor", compute_actor_loss)
        critic_gradient = self.compute_gradient("critic", lambda: compute_td_error() ** 2)
        self.step_count += 1
        self.apply_gradient("actor", actor_gradient, self.settings.actor_lr)
        self.apply_gradient("critic", critic_gradient, self.settings.critic_lr)
        return td_error


@functools.cache
def compile_agent(name):
    """Returns an agent, its initial state, and a compiled function that acts and updates."""
    agent = nsbench.make_agent(name, SPEC, width=WIDTH)

    @jax.jit
    def take_step(state, transition, keys):
        state, action = agent.act(state, transition.obs, keys[0])
        state, diagnostics = agent.update(state, transition._replace(action=action), keys[1])
        return state, action, diagnostics["td_error"], state.td_scale.sigma

    settings = jax.tree.map(np.float32, agent.settings)
    return agent, jax.jit(agent.init)(jax.random.key(0), settings), take_step


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("avg", 1e-4), ("factored_avg", 3e-4)],  # A smaller ε amplifies the finite differences' noise.
)
def test_avg_updates_match_a_float64_reference(name, tolerance):
    agent, state, take_step = compile_agent(name)
    reference = ReferenceAVG(state, agent.settings, factored=name == "factored_avg")
    rng = np.random.default_rng(0)
    obs = rng.normal(2, 3, 3).astype(np.float32)
    x = reference.normalize_obs(obs)
    for t, keys in enumerate(jax.random.split(jax.random.key(1), (10, 2))):
        noise, next_noise = (np.array(jax.random.normal(key, (2,)), float) for key in keys)
        next_obs, reward = rng.normal(2, 3, 3).astype(np.float32), np.float32(rng.normal())
        terminated, truncated = t in (4, 8), t == 2
        transition = Transition(obs, None, reward, next_obs, terminated, truncated)
        state, action, td_error, _ = take_step(state, transition, keys)
        np.testing.assert_allclose(action, reference.sample_action(x, noise)[0], atol=1e-3)

        next_x = reference.normalize_obs(next_obs)
        expected = reference.update(x, noise, reward, next_x, next_noise, terminated)
        assert float(td_error) == pytest.approx(expected, abs=2e-3)
        obs, x = next_obs, next_x
        if terminated or truncated:
            obs = rng.normal(2, 3, 3).astype(np.float32)
            x = reference.normalize_obs(obs)

    for network, expected in reference.params.items():  # Each weight has changed by about 0.02.
        for path, actual in get_named_params(state, network).items():
            np.testing.assert_allclose(actual, expected[path], atol=tolerance, err_msg=path)


@pytest.mark.optimised  # It shares the program of the test above.
@pytest.mark.parametrize(("terminated", "expected_target"), [(False, 10.9), (True, 1.0)])
def test_avg_bootstraps_through_truncation_only(terminated, expected_target):
    _, state, take_step = compile_agent("avg")
    constant_value = {"kernel": np.zeros((1, WIDTH), np.float32), "bias": np.float32([10])}
    state = state._replace(
        critic={"params": state.critic["params"] | {"value": constant_value}},
        settings=jax.tree.map(np.float32, AVGSettings(width=WIDTH, alpha=0.0)),
    )
    obs, keys = np.ones(3, np.float32), jax.random.split(jax.random.key(0))
    transition = Transition(obs, None, np.float32(1), -obs, terminated, not terminated)
    _, _, td_error, sigma = jax.device_get(take_step(state, transition, keys))
    assert 10 + td_error * sigma == pytest.approx(expected_target, abs=1e-5)


@pytest.mark.optimised  # It shares the program of the test above.
def test_avg_initializes_orthogonal_kernels_and_zero_biases():
    _, state, _ = compile_agent("avg")
    for network in ("actor", "critic"):
        for name, x in get_named_params(state, network).items():
            if name.endswith("kernel"):
                np.testing.assert_allclose(x @ x.T, np.eye(len(x)), atol=1e-5)
            else:
                assert not x.any()


def test_factored_avg_halves_the_state():
    dense_bytes, factored_bytes = (
        pytrees.count_bytes(nsbench.make_agent(name, SPEC).state_like())
        for name in ("avg", "factored_avg")
    )
    assert factored_bytes / dense_bytes == pytest.approx(0.5, abs=0.02)


def test_avg_does_not_normalize_the_context():
    agent = AVG(SPEC, AVGSettings(width=8), context_size=1)

    @jax.jit
    def take_first_action(context):
        key, obs = jax.random.key(0), Situated(np.ones(3, np.float32), context)
        state, action = agent.act(agent.init(key, agent.settings), obs, key)
        return action, state.obs_moments.mean

    # Normalization would map any first context to almost 0, and so give equal actions.
    (low, _), (high, obs_mean) = (take_first_action(np.float32([z])) for z in (-1, 1))
    assert np.abs(np.subtract(low, high)).max() > 0.05
    assert obs_mean.shape == (3,)


def test_avg_rejects_discrete_actions():
    with pytest.raises(nsbench.UsageError, match="continuous actions"):
        nsbench.make_agent("avg", Spec((3,), 4, 10, discrete=True))
