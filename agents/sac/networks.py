"""SAC's networks and loss. All arrays have a leading batch axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nsbench.agent import Situated, Transition
from nsbench.agents.common.distributions import sample_squashed_gaussian
from nsbench.agents.common.networks import MLP, standardize_inputs
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.sac.encoder import Branch, Layers, crop_images
from nsbench.agents.sac.settings import SACSettings
from nsbench.environment import Diagnostics, Spec
from nsbench.errors import UsageError

Weights = dict[str, Any]

_LOG_VARIANCE_RANGE = -20.0, 4.0


class Networks:
    """The encoder, the actor and two critics. Only the critics' loss trains the encoder.

    `depth` is the number of layers in the trunk. If it is 0, vectors have no encoder.
    """

    def __init__(self, spec: Spec, settings: SACSettings, context_size: int, depth: int) -> None:
        self.spec, self.settings, self.context_size = spec, settings, context_size
        self.has_encoder = spec.pixels or depth > 0
        windows, size = ((1, 1),) * depth, settings.width
        if spec.pixels:
            windows = ((settings.kernel, settings.stride),) + ((3, 1),) * (settings.convs - 1)
            size, side = settings.filters, min(spec.obs_shape[:2]) - settings.margin
            if (side - settings.kernel) // settings.stride < 2 * (settings.convs - 1):
                raise UsageError(
                    f"margin={settings.margin}, stride={settings.stride} and convs={settings.convs}"
                    f" give an empty feature map for images of {spec.obs_shape[0]} pixels."
                )
            if depth > settings.convs:
                raise UsageError(f"shared must be at most convs={settings.convs}, got {depth}.")
        self.trunk = Layers(windows[:depth], size)
        self.branch = Branch(Layers(windows[depth:], size), settings.features)
        self.actor = MLP((settings.width, settings.width), 2 * spec.action_size, gain=0.1)
        self.critic = MLP((settings.width, settings.width), 1)

    def init(self, key: Array) -> Weights:
        keys, weights = jax.random.split(key, 5), {}
        x = self.make_example_input()
        if self.has_encoder:
            x, weights["trunk"] = self.trunk.init_with_output(keys[0], x)
            x, weights["branch"] = self.branch.init_with_output(keys[1], x)
        features = jnp.zeros(x.shape[1] + self.context_size)
        critic_inputs = jnp.append(features, jnp.zeros(self.spec.action_size))
        critics = [self.critic.init(key, critic_inputs) for key in keys[3:]]
        return weights | {"actor": self.actor.init(keys[2], features), "critics": critics}

    def init_moments(self) -> Moments:
        """Returns the initial observation statistics, which are empty for images."""
        return Moments.init((0,) if self.spec.pixels else self.spec.obs_shape)

    def make_example_input(self) -> Array:
        return self.preprocess_obs(self.init_moments(), jnp.zeros((1, *self.spec.obs_shape)))

    def preprocess_obs(self, moments: Moments, obs: Array, key: Array | None = None) -> Array:
        """Standardizes vectors, or crops images as `crop_images` does and maps them to ±0.5."""
        if not self.spec.pixels:
            return standardize_inputs(moments, obs)
        obs = crop_images(obs, self.settings.margin, key)
        return (obs / 255 if obs.dtype == jnp.uint8 else obs) - 0.5

    def preprocess_batch(self, moments: Moments, batch: Transition, keys: Array) -> Transition:
        """Preprocesses `batch.obs` and `batch.next_obs`, each with one of the two `keys`."""
        obs, next_obs = (
            x._replace(obs=self.preprocess_obs(moments, x.obs, key))
            for x, key in zip((batch.obs, batch.next_obs), keys, strict=True)
        )
        return batch._replace(obs=obs, next_obs=next_obs)

    def encode_obs(self, weights: Weights, obs: Array) -> Array:
        """Applies the "trunk" and the "branch" of `weights` to preprocessed observations."""
        return self.branch.apply(weights["branch"], self.trunk.apply(weights["trunk"], obs))

    def compute_features(self, weights: Weights, inputs: Situated) -> Array:
        """Returns the actor's input: the encoded observation followed by the context."""
        encoded = self.encode_obs(weights, inputs.obs) if self.has_encoder else inputs.obs
        return jnp.concatenate([encoded, inputs.context], axis=-1)

    def sample_actions(
        self, actor: Weights, features: Array, key: Array | None = None
    ) -> tuple[Array, Array]:
        """Returns actions and their log-densities. If `key` is None, the noise is 0."""
        mean, log_variance = jnp.split(self.actor.apply(actor, features), 2, axis=-1)
        noise = 0 * mean if key is None else jax.random.normal(key, mean.shape)
        log_variance = jnp.clip(log_variance, *_LOG_VARIANCE_RANGE)
        return jax.vmap(sample_squashed_gaussian)(mean, log_variance, noise)

    def compute_q(self, critics: list[Weights], features: Array, action: Array) -> Array:
        """Returns the [2, batch] action values."""
        inputs = jnp.concatenate([features, action], axis=-1)
        return jnp.stack([self.critic.apply(critic, inputs)[:, 0] for critic in critics])

    def compute_loss(
        self, weights: Weights, targets: Any, gamma: Any, batch: Transition, mask: Array, key: Array
    ) -> tuple[Array, Diagnostics]:
        """Returns the sum of the critics', the actor's and the temperature's losses, and metrics.

        The gradient of each loss reaches only its own weights.

        Args:
          weights: all trained weights, including "log_temperature".
          targets: the weights of the two target critics.
          gamma: the discount factor.
          batch: preprocessed transitions.
          mask: [batch] False for the rows to ignore.
          key: the key for sampling actions.
        """
        frozen, keys = jax.lax.stop_gradient(weights), jax.random.split(key)
        temperature = jnp.exp(frozen["log_temperature"])
        features = self.compute_features(weights, batch.obs)
        next_features = self.compute_features(frozen, batch.next_obs)
        action, log_prob = self.sample_actions(frozen["actor"], next_features, keys[0])
        next_q = self.compute_q(targets, next_features, action).min(axis=0)
        target = batch.reward + gamma * ~batch.terminated * (next_q - temperature * log_prob)
        q = self.compute_q(weights["critics"], features, batch.action)
        critic_loss = jnp.sum((q - target) ** 2, axis=0)

        features = jax.lax.stop_gradient(features)
        action, log_prob = self.sample_actions(weights["actor"], features, keys[1])
        policy_q = self.compute_q(frozen["critics"], features, action).min(axis=0)
        objective = policy_q - temperature * log_prob
        excess_entropy = jax.lax.stop_gradient(self.spec.action_size - log_prob)
        losses = critic_loss - objective + jnp.exp(weights["log_temperature"]) * excess_entropy
        metrics = {"critic_loss": critic_loss, "q": q[0], "entropy": -log_prob}
        metrics = {name: compute_masked_mean(mask, x) for name, x in metrics.items()}
        return compute_masked_mean(mask, losses), metrics | {"temperature": temperature}


def compute_masked_mean(mask: Array, values: Array) -> Array:
    return jnp.sum(jnp.where(mask, values, 0)) / jnp.maximum(jnp.sum(mask), 1)
