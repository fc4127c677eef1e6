"""The joint posterior over a segment's age and its context, for any model of the context."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_EMPTY_LOG_WEIGHT = -1e30
_BINS_PER_OCTAVE = 6
AGE_BIN_COUNT = 2 + 31 * _BINS_PER_OCTAVE


class Candidates(NamedTuple):
    """[candidates] Hypotheses about the step at which the current segment started."""

    age: jax.Array  # The number of transitions since that step.
    log_weight: jax.Array
    belief: Any  # The belief about the context, given those transitions.

    @property
    def most_probable(self) -> "Candidates":
        index = jnp.argmax(self.log_weight)
        return jax.tree.map(lambda x: x[index], self)


def init_candidates(prior: Any, count: int) -> Candidates:
    return Candidates(
        age=jnp.zeros(count, jnp.int32),
        log_weight=jnp.full(count, _EMPTY_LOG_WEIGHT, jnp.float32).at[0].set(0),
        belief=jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), prior),
    )


def update_candidates(
    candidates: Candidates,
    prior: Any,
    hazard: jax.Array,
    compute_log_likelihood: Callable[[Any], jax.Array],
    update_beliefs: Callable[[Any], Any],
) -> Candidates:
    """Returns the posterior after one transition.

    The update is exact while a slot is empty. After that, the new candidate replaces the least
    probable one, whose weight is merged into the candidate that is nearest to it in age.

    Args:
      candidates: the posterior before the transition, with at least two slots.
      prior: the belief before a segment's first transition.
      hazard: [candidates] the probability that each candidate's segment has just ended.
      compute_log_likelihood: maps beliefs to the [candidates] log-likelihoods of the transition.
      update_beliefs: maps the beliefs before the transition to those after it.
    """
    age, log_weight, belief = candidates
    hazard = jnp.where(age == 0, 1, hazard)
    new_log_weight = jax.nn.logsumexp(log_weight + jnp.log(hazard))
    log_weight = jnp.maximum(log_weight + jnp.log1p(-hazard), _EMPTY_LOG_WEIGHT)

    evicted, slots = jnp.argmin(log_weight), jnp.arange(len(log_weight))
    is_new = slots == evicted
    is_nearest = slots == jnp.argmin(jnp.where(is_new, jnp.inf, jnp.abs(age - age[evicted])))
    log_weight = jnp.where(is_nearest, jnp.logaddexp(log_weight, log_weight[evicted]), log_weight)

    def reset_belief(leaf: jax.Array, prior_leaf: jax.Array) -> jax.Array:
        return jnp.where(is_new.reshape(-1, *[1] * jnp.ndim(prior_leaf)), prior_leaf, leaf)

    belief = jax.tree.map(reset_belief, belief, prior)
    log_weight = jnp.where(is_new, new_log_weight, log_weight) + compute_log_likelihood(belief)
    log_weight = jnp.maximum(jax.nn.log_softmax(log_weight), _EMPTY_LOG_WEIGHT)
    return Candidates(jnp.where(is_new, 1, age + 1), log_weight, update_beliefs(belief))


def get_age_bin(age: jax.Array, episode_ended: jax.Array) -> jax.Array:
    """Returns the logarithmic bin of `age`, or bin 0 directly after the end of an episode."""
    octaves = jnp.log2(jnp.maximum(age, 1))
    return jnp.where(episode_ended, 0, 1 + jnp.int32(_BINS_PER_OCTAVE * octaves + 1e-3))


def estimate_hazard(prior: float, counts: jax.Array, age_bin: jax.Array) -> jax.Array:
    """Returns the posterior mean of the hazard in `age_bin`.

    Args:
      prior: the prior hazard, with the weight of one segment. In bin 0 the prior is 0.5.
      counts: [2, AGE_BIN_COUNT] the numbers of segment ends and of steps in each bin.
      age_bin: indices from `get_age_bin`.
    """
    prior_steps = jnp.where(age_bin == 0, 2, 1 / prior)
    return jnp.minimum((counts[0, age_bin] + 1) / (counts[1, age_bin] + prior_steps), 1 - 1e-6)


def find_boundaries(ages: jax.Array) -> jax.Array:
    """Returns [steps, ...] whether a segment starts at each step, given the most probable ages.

    It works backward: the age at the last step of a segment determines where that segment starts.
    """

    def step_backward(next_age: jax.Array, estimate: jax.Array) -> tuple[jax.Array, jax.Array]:
        age = jnp.where(next_age > 1, next_age - 1, estimate)
        return age, age == 1

    return jax.lax.scan(step_backward, jnp.zeros_like(ages[0]), ages, reverse=True)[1]
