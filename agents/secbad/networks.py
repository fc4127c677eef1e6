"""SeCBAD's encoder and decoders. Leading axes are batch axes."""

from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from nsbench.agent import Transition, as_contextual
from nsbench.agents.common import networks
from nsbench.agents.common.running_statistics import Moments
from nsbench.environment import Spec
from nsbench.utils.pytrees import declare_format_1_fields

_DECODER_WIDTHS = 64, 32


class EncoderInputs(NamedTuple):
    """A transition as vectors, or the `Moments` of each of these vectors."""

    obs: Any
    action: Any
    next_obs: Any
    change: Any  # next_obs - obs
    reward: Any

    @classmethod
    def from_step(cls, spec: Spec, step: Transition) -> Self:
        obs = networks.encode_obs(spec, as_contextual(step.obs).obs)
        next_obs = networks.encode_obs(spec, as_contextual(step.next_obs).obs)
        action = networks.encode_action(spec, step.action)
        return cls(obs, action, next_obs, next_obs - obs, step.reward[..., None])

    @classmethod
    def make_zeros(cls, spec: Spec, batch_shape: tuple[int, ...] = ()) -> Self:
        size = networks.get_obs_size(spec)
        return cls(*(jnp.zeros((*batch_shape, n)) for n in (size, spec.action_size, size, size, 1)))

    def standardize_with(self, moments: "EncoderInputs") -> "EncoderInputs":
        return EncoderInputs(*map(networks.standardize_inputs, moments, self))


class Belief(NamedTuple):
    """A diagonal Gaussian over the latent context."""

    mean: Array
    log_variance: Array

    def sample_context(self, noise: Array) -> Array:
        """Returns a reparameterized sample, given standard normal `noise`."""
        return self.mean + jnp.exp(0.5 * self.log_variance) * noise

    def compute_kl(self, other: "Belief") -> Array:
        """Returns KL(self ‖ other)."""
        log_ratio = self.log_variance - other.log_variance
        distance = (self.mean - other.mean) ** 2 * jnp.exp(-other.log_variance)
        return 0.5 * jnp.sum(jnp.expm1(log_ratio) - log_ratio + distance, axis=-1)

    def match_mixture(self, weights: Array) -> "Belief":
        """Returns the Gaussian with the moments of the mixture over the first axis."""
        mean = weights @ self.mean
        variance = weights @ (jnp.exp(self.log_variance) + (self.mean - mean) ** 2)
        return Belief(mean, jnp.log(variance))


class Decoder(nn.Module):
    """Returns the log-density of `target` under a Gaussian that depends on `z` and `inputs`."""

    @nn.compact
    def __call__(self, z: Array, inputs: tuple[Array, ...], target: Array, min_std: float) -> Array:
        # With separate layers, `z` and `inputs` are each projected once, before they broadcast.
        x = nn.Dense(_DECODER_WIDTHS[0])(z)
        if inputs:
            x += nn.Dense(_DECODER_WIDTHS[0], use_bias=False)(jnp.concatenate(inputs, axis=-1))
        outputs = networks.MLP(_DECODER_WIDTHS[1:], 2 * target.shape[-1], gain=0.1)(nn.relu(x))
        mean, raw_std = jnp.split(outputs, 2, axis=-1)
        std = min_std + nn.softplus(raw_std + 0.5)
        return jax.scipy.stats.norm.logpdf(target, mean, std).sum(axis=-1)


class Model(nn.Module):
    """A GRU encoder whose state determines a `Belief`, and decoders of rewards and states."""

    latents: int
    recurrent: int
    decode_states: bool

    def setup(self) -> None:
        self.embeddings = [nn.Dense(size) for size in (16, 32, 16)]
        self.from_inputs = nn.Dense(3 * self.recurrent)
        self.from_state = nn.Dense(3 * self.recurrent, kernel_init=nn.initializers.orthogonal())
        self.head = nn.Dense(2 * self.latents)
        self.rewards, self.states = Decoder(), Decoder()

    def __call__(self, inputs: EncoderInputs) -> dict[str, Array]:
        """Calls every layer, so that `init` creates all parameters."""
        state = self.update_state(jnp.zeros(self.recurrent), self.embed_inputs(inputs))
        return self.compute_log_probs(self.compute_belief(state).mean, inputs, 1.0)

    def embed_inputs(self, inputs: EncoderInputs) -> Array:
        """Returns the [3 × recurrent] input projection of the GRU."""
        obs = jnp.concatenate([inputs.next_obs, inputs.change], axis=-1)
        parts = zip(self.embeddings, (inputs.action, obs, inputs.reward), strict=True)
        return self.from_inputs(nn.relu(jnp.concatenate([layer(x) for layer, x in parts], axis=-1)))

    def update_state(self, state: Array, embedded: Array) -> Array:
        """Takes one GRU step, with a bias of 1 on the update gate."""
        x_new, x_reset, x_update = jnp.split(embedded, 3, axis=-1)
        h_new, h_reset, h_update = jnp.split(self.from_state(state), 3, axis=-1)
        candidate = jnp.tanh(x_new + nn.sigmoid(x_reset + h_reset) * h_new)
        return candidate + nn.sigmoid(x_update + h_update + 1) * (state - candidate)

    def compute_belief(self, state: Array) -> Belief:
        mean, log_variance = jnp.split(self.head(state), 2, axis=-1)
        return Belief(mean, jnp.clip(log_variance, -12, 6))

    def compute_log_probs(self, z: Array, step: EncoderInputs, min_std: float) -> dict[str, Array]:
        """Returns the log-densities of the "reward" and, if decoded, the "state" change."""
        reward_inputs = step.obs, step.action, step.next_obs
        log_probs = {"reward": self.rewards(z, reward_inputs, step.reward, min_std)}
        if self.decode_states:
            log_probs["state"] = self.states(z, (step.obs, step.action), step.change, min_std)
        return log_probs


@declare_format_1_fields(hazard_counts="ends")
class ModelParams(NamedTuple):
    """Everything that pretraining learns about the context."""

    params: optax.Params
    moments: EncoderInputs
    beliefs: Moments  # These standardize the belief for the policy.
    hazard_counts: Array  # [2, AGE_BIN_COUNT] The numbers of segment ends and of steps per age bin.
