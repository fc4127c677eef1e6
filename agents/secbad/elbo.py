"""The per-segment ELBO, on subsequences of a stream that can contain several segments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agents.secbad.networks import Belief, Decoder, EncoderInputs, Model
from nsbench.agents.secbad.settings import VariBADSettings
from nsbench.environment import Diagnostics
from nsbench.utils.pytrees import declare_format_1_fields


@declare_format_1_fields(inputs="seen", is_first="begins")
class Subsequence(NamedTuple):
    """[steps] Consecutive transitions."""

    inputs: EncoderInputs
    hint: jax.Array  # [steps, 0] if there is no hint.
    is_first: jax.Array  # Whether the transition starts a segment.
    valid: jax.Array
    state: jax.Array  # [recurrent] The GRU's state before the first transition.


def find_segment_starts(is_first: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the start index and the length of each step's segment, within the subsequence."""
    steps = jnp.arange(len(is_first))
    start = jax.lax.cummax(jnp.where(is_first, steps, 0))
    next_starts = jnp.append(jnp.where(is_first, steps, len(steps))[1:], len(steps))
    return start, jax.lax.cummin(next_starts, reverse=True) - start


def compute_losses(
    model: Model, settings: VariBADSettings, params: Any, sequence: Subsequence, key: jax.Array
) -> Diagnostics:
    """Returns the terms of the negative ELBO by name, as means over the steps.

    The belief before each transition is decoded on `settings.decodes` transitions, sampled from the
    past and the future of that transition's segment. Each belief is the prior of the next one.

    Args:
      model: the encoder and the decoders.
      settings: provides `decodes` and `noise`.
      params: the parameters of `model`, and those of the hint decoder, which may be empty.
      sequence: standardized transitions.
      key: the key for sampling transitions and contexts.
    """
    weights, hint_weights = params
    target_key, noise_key = jax.random.split(key)

    def encode_step(state: jax.Array, step: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        embedded, is_first, valid = step
        state = state * ~is_first
        next_state = model.apply(weights, state, embedded, method=Model.update_state) * valid
        return next_state, (state, next_state)

    inputs, hint, is_first, valid, initial_state = sequence
    embedded = model.apply(weights, inputs, method=Model.embed_inputs)
    _, states = jax.lax.scan(encode_step, initial_state, (embedded, is_first, valid))
    prior, posterior = (model.apply(weights, x, method=Model.compute_belief) for x in states)
    initial_kl = prior.compute_kl(Belief(jnp.zeros(()), jnp.zeros(())))
    kl = valid * posterior.compute_kl(prior) + is_first * initial_kl

    start, length = find_segment_starts(is_first)
    indices = jax.random.randint(target_key, (settings.decodes, len(start)), start, start + length)
    z = prior.sample_context(jax.random.normal(noise_key, prior.mean.shape))
    targets = jax.tree.map(lambda x: x[indices], inputs)
    log_probs = model.apply(weights, z, targets, settings.noise, method=Model.compute_log_probs)
    if hint_weights:
        log_probs["hint"] = Decoder().apply(hint_weights, z, (), hint[indices], settings.noise)
    weight = length * valid[indices]
    losses = {f"{name}_loss": -jnp.mean(weight * x) for name, x in log_probs.items()}
    return losses | {"belief_kl": jnp.mean(kl)}


def sum_losses(settings: VariBADSettings, losses: Diagnostics) -> jax.Array:
    weighted = {**losses, "belief_kl": settings.kl_weight * losses["belief_kl"]}
    return jnp.stack(list(weighted.values())).sum()
