"""Evaluates a frozen copy of the agent in each evaluation context, between two chunks of training.

It is a separate compiled function that only reads the agent's state and has its own random keys, so
the training program and its results are the same with and without it.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agent import Agent
from nsbench.context_encoding import Context
from nsbench.environment import Diagnostics, Environment, EvaluationContexts
from nsbench.errors import UsageError, describe_error
from nsbench.runtime import hardware
from nsbench.runtime.compilation import CompiledFunction, TracedFunction
from nsbench.runtime.fingerprint import compute_fingerprint
from nsbench.runtime.job import Job, add_evaluation
from nsbench.runtime.operation_sizes import get_max_operation_size
from nsbench.runtime.stream import Stream, StreamState
from nsbench.storage.schema import RETURN_STEPS
from nsbench.utils.pytrees import remove_batch_axis, remove_weak_types
from nsbench.utils.random_keys import EVALUATION_KEY

WARMUP_STEPS = 200  # These are not scored, so that a filter can first infer the new context.
_MAX_OBSERVATIONS = 256  # The size of the batch for `Agent.measure_networks`.
_MAX_OBSERVATION_ENTRIES = 2**19  # Limits that batch further for images.


class Evaluation(NamedTuple):
    """The result for one seed in one context. Its fields are columns of `evaluations`."""

    episode_return: jax.Array
    episode_count: jax.Array
    diverged: jax.Array
    diagnostics: Diagnostics


class _Totals(NamedTuple):
    """What a rollout accumulates."""

    finished_return: jax.Array  # [] The sum over the episodes that have ended.
    open_return: jax.Array  # [] The return so far of the current episode.
    episode_count: jax.Array
    diverged: jax.Array
    observations: Any  # [observation_count, ...] Evenly spaced inputs of `act`.


class Evaluator:
    """The compiled evaluation of the seeds of one shard.

    Args:
      job: a job with `eval_every`.
      inputs: the shapes [batch_size, ...] of the seeds and of the agent states.
      platform: the platform that will run it.

    Attributes:
      list_contexts: maps the seeds to their `EvaluationContexts` [batch_size, count, ...].
      evaluate: maps (seeds, agent states, contexts) to an `Evaluation` [batch_size, count].
      code: a hash of what both compute for one seed.
    """

    def __init__(self, job: Job, inputs: tuple[np.ndarray, Any], platform: str) -> None:
        seeds, (seed, agent_state) = inputs[0], remove_batch_axis(inputs)
        list_contexts = TracedFunction(functools.partial(_list_contexts, job), platform, seed)
        self.list_contexts = CompiledFunction(jax.vmap(list_contexts), platform, True, seeds)
        contexts, count = self.list_contexts.shapes.context, job.env.count_evaluation_contexts()
        context = remove_batch_axis(remove_batch_axis(contexts))
        evaluate = functools.partial(_evaluate_in_context, job)
        traced = TracedFunction(evaluate, platform, seed, agent_state, context)
        # A seed's contexts share its weights, so each layer is one matrix product for all of them.
        batched = jax.vmap(jax.vmap(traced, (None, None, 0), axis_size=count))
        size = len(seeds) * count * get_max_operation_size(traced.jaxpr)
        self.evaluate = CompiledFunction(
            batched, platform, True, *inputs, contexts, operation_size=size
        )
        self.code = compute_fingerprint(list_contexts.jaxpr, traced.jaxpr)


def find_evaluation_error(env: Environment, agent: Agent) -> str | None:
    """Returns why `agent` cannot be evaluated in `env`, or None if it can. It compiles nothing."""
    try:
        job = add_evaluation(Job(env, agent, {}, [0], steps=1), eval_every=1)
        with hardware.use_standard_numerics("cpu"):
            contexts = jax.eval_shape(functools.partial(_list_contexts, job), np.uint32(0))
            inputs = np.uint32(0), agent.state_like(), remove_batch_axis(contexts.context)
            jax.eval_shape(functools.partial(_evaluate_in_context, job), *inputs)
    except Exception as error:  # A subclass may inherit a method that does not fit its own state.
        return describe_error(error).splitlines()[0]
    return None


def _list_contexts(job: Job, seed: jax.Array) -> EvaluationContexts:
    return job.env.list_evaluation_contexts(job.make_seed_key(seed))


def _evaluate_in_context(
    job: Job, seed: jax.Array, agent_state: Any, context: Context
) -> Evaluation:
    """Runs the warm-up and then the scored rollout, each from the start of an episode.

    The keys depend only on the seed. Differences between steps, contexts and agents therefore
    contain less noise, and none for an agent that has not changed.
    """
    agent = job.agent.with_mean_action() if job.eval_action == "mean" else job.agent
    stream, scored_steps = Stream(job.env.fix_context(context), agent), job.eval_steps
    assert scored_steps
    key = jax.random.fold_in(job.make_seed_key(seed), EVALUATION_KEY)
    max_count = max(_MAX_OBSERVATION_ENTRIES // max(math.prod(job.env.spec.obs_shape), 1), 1)
    observation_count = min(_MAX_OBSERVATIONS, max_count, scored_steps)

    def take_step(t: jax.Array, carry: tuple[StreamState, _Totals]) -> tuple[StreamState, _Totals]:
        state, totals = carry
        frozen = agent.keep_learned(state.agent, state.agent)
        index = t * observation_count // scored_steps
        observations = jax.tree.map(
            lambda batch, obs: jax.lax.dynamic_update_index_in_dim(batch, obs, index, 0),
            totals.observations,
            stream.get_agent_observation(state),
        )
        state, record = stream.step(state._replace(agent=frozen), t)
        # Nothing reads the learned fields that `update` returns, so XLA removes their computation.
        state = state._replace(agent=agent.keep_learned(frozen, state.agent))
        step = record.transition
        ended, episode_return = step.terminated | step.truncated, totals.open_return + step.reward
        totals = _Totals(
            finished_return=totals.finished_return + jnp.where(ended, episode_return, 0),
            open_return=jnp.where(ended, 0, episode_return),
            episode_count=totals.episode_count + ended,
            diverged=totals.diverged + record.diverged,
            observations=observations,
        )
        return remove_weak_types((state, totals))

    def start_rollout(index: jax.Array | int, agent_state: Any) -> tuple[StreamState, _Totals]:
        state = stream.init(jax.random.fold_in(key, index), agent.abandon_episode(agent_state))
        observations = jax.tree.map(
            lambda obs: jnp.zeros((observation_count, *obs.shape), obs.dtype),
            stream.get_agent_observation(state),
        )
        totals = _Totals(jnp.float32(0), jnp.float32(0), jnp.int32(0), jnp.int32(0), observations)
        return remove_weak_types((state, totals))

    def run_rollout(agent_state: Any, index: jax.Array) -> tuple[Any, tuple[_Totals, jax.Array]]:
        steps = jnp.where(index == 0, WARMUP_STEPS, scored_steps)
        state, totals = jax.lax.fori_loop(0, steps, take_step, start_rollout(index, agent_state))
        return state.agent, (totals, state.action)

    # A loop over the two rollouts compiles the step once.
    agent_state, rollouts = jax.lax.scan(run_rollout, agent_state, jnp.arange(2))
    totals, action_flag = jax.tree.map(lambda x: x[1], rollouts)
    if job.env.spec.horizon is None:
        episode_return = (totals.finished_return + totals.open_return) * RETURN_STEPS / scored_steps
    else:
        # Given their number, the episodes that end within a fixed number of steps are exchangeable
        # with the first one, so their mean is unbiased. Completing the last episode would bias it.
        episode_return = totals.finished_return / totals.episode_count
    diagnostics = _measure_networks(agent, agent_state, totals.observations)
    return Evaluation(
        episode_return + action_flag, totals.episode_count, totals.diverged, diagnostics
    )


def _measure_networks(agent: Agent, state: Any, observations: Any) -> Diagnostics:
    diagnostics = agent.measure_networks(state, observations)
    if not isinstance(diagnostics, Mapping) or any(map(jnp.ndim, diagnostics.values())):
        raise UsageError(f"{agent.name}'s measure_networks must return a dict of scalars.")
    return {name: jnp.asarray(value, jnp.float32) for name, value in diagnostics.items()}
