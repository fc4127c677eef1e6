"""PPO's advantage estimate, its loss, and the loop that minimizes a loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nsbench.agent import Transition
from nsbench.agents.ppo.networks import Categorical, Gaussian
from nsbench.agents.ppo.settings import PPOSettings
from nsbench.environment import Diagnostics

_VALUE_WEIGHT = 0.5


class Samples(NamedTuple):
    """[batch] The training data of the actor and the critic."""

    inputs: Array
    sample: Array  # The action before clipping.
    log_prob: Array  # Under the policy that collected the rollout.
    advantage: Array
    value_target: Array
    valid: Array


def compute_gae(
    settings: PPOSettings, step: Transition, value: Array, next_value: Array, valid: Array
) -> Array:
    """Returns GAE(λ), which bootstraps at a truncation and stops at the end of any episode.

    Args:
      settings: provides `gamma` and `gae_lambda`.
      step: [steps, ...] transitions.
      value: [steps, ...] the values of their observations.
      next_value: [steps, ...] the values of their next observations.
      valid: [steps, ...] False where the TD error counts as 0.
    """
    td_errors = valid * (step.reward + settings.gamma * ~step.terminated * next_value - value)
    decays = settings.gamma * settings.gae_lambda * ~(step.terminated | step.truncated)

    def add_error(next_advantage: Array, row: Any) -> tuple[Array, Array]:
        td_error, decay = row
        advantage = td_error + decay * next_advantage
        return advantage, advantage

    return jax.lax.scan(add_error, jnp.zeros_like(value[0]), (td_errors, decays), reverse=True)[1]


def compute_loss(
    settings: PPOSettings, policy: Gaussian | Categorical, value: Array, batch: Samples
) -> tuple[Array, Diagnostics]:
    """Returns the clipped surrogate loss with its value and entropy terms, and metrics.

    Args:
      settings: provides `clip` and the `entropy` coefficient.
      policy: [batch] the current actor's distributions for `batch.inputs`.
      value: [batch] the current critic's values for `batch.inputs`.
      batch: a minibatch.
    """
    log_ratio = policy.log_prob(batch.sample) - batch.log_prob
    ratio = jnp.exp(jnp.minimum(log_ratio, 20))
    advantage = jax.nn.standardize(batch.advantage, epsilon=1e-8)
    clipped_ratio = jnp.clip(ratio, 1 - settings.clip, 1 + settings.clip)
    surrogate = jnp.minimum(ratio * advantage, clipped_ratio * advantage)
    value_loss, entropy = (value - batch.value_target) ** 2, policy.entropy
    losses = _VALUE_WEIGHT * value_loss - surrogate - settings.entropy * entropy
    metrics = {"value_loss": value_loss, "entropy": entropy, "policy_kl": ratio - 1 - log_ratio}
    return jnp.mean(batch.valid * losses), jax.tree.map(jnp.mean, metrics)


def minimize_loss(
    loss_fn: Callable[..., Any], optimizer: optax.GradientTransformation, state: Any, batches: Array
) -> tuple[Any, Diagnostics]:
    """Takes one gradient step for each row of `batches`.

    Args:
      loss_fn: maps the parameters and a row of `batches` to the loss and metrics.
      optimizer: the optimizer.
      state: the parameters and the optimizer's state.
      batches: [steps, ...] indices or random keys that select the data of each step.

    Returns:
      The new `state`, and the means of the metrics.
    """

    def take_step(state: Any, batch: Array) -> tuple[Any, Diagnostics]:
        params, optimizer_state = state
        gradient, metrics = jax.grad(loss_fn, has_aux=True)(params, batch)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), metrics

    state, metrics = jax.lax.scan(take_step, state, batches)
    return state, jax.tree.map(jnp.mean, metrics)
