"""The online phase, in which an agent acts and learns."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import PRETRAINING_ONLY, PRIVILEGES, Agent, Observation, Situated, Transition
from nsbench.context_encoding import concatenate_entries, zero_infinities
from nsbench.environment import Diagnostics, Environment, Regime
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.phase import Phase
from nsbench.utils import pytrees
from nsbench.utils.control_flow import select_tree
from nsbench.utils.random_keys import STREAM_KEY

_MAX_RECORDED_IMAGE_SIZE = 256  # Each number of an observation is a column of the trace.


class StreamState(NamedTuple):
    agent: Any
    env: Any
    obs: jax.Array
    key: jax.Array  # The agent's key. Step t folds in 2t for `act` and 2t + 1 for `update`.
    since_change: jax.Array  # [] int32. The steps since the last change, or since the start.
    action: jax.Array  # [] 0, or NaN from the first non-finite action on, which fails the seed.


class Record(NamedTuple):
    """One step of the stream."""

    transition: Transition  # With raw observations, and with the regime.
    diverged: jax.Array
    since_change: jax.Array  # 1 on the step of a change.
    ends_segment: jax.Array
    diagnostics: Diagnostics
    extras: Any = None  # From `Stream.update_agent`, for the caller of `step`. It is never stored.


class Stream(Phase):
    """The online phase: `agent.act`, `env.step`, `agent.update`.

    It passes a ground-truth field to the agent only if `agent.privileges` lists it.
    """

    name = "stream"

    def __init__(self, env: Environment, agent: Agent) -> None:
        for privilege in agent.privileges:
            if privilege not in PRIVILEGES and not privilege.endswith(PRETRAINING_ONLY):
                raise make_unknown_name_error("privilege", privilege, PRIVILEGES)
        self.env, self.agent = env, agent

    def init(self, key: jax.Array, agent_state: Any) -> StreamState:
        # The environment takes the seed's own key, so `env.init(jax.random.key(3))` is seed 3.
        env_state, obs = self.env.init(key)
        agent_key = jax.random.fold_in(key, STREAM_KEY)
        return StreamState(agent_state, env_state, obs, agent_key, jnp.int32(0), jnp.float32(0))

    def step(self, state: StreamState, t: jax.Array) -> tuple[StreamState, Record]:
        counters = 2 * t.astype(jnp.uint32) + jnp.arange(2, dtype=jnp.uint32)
        act_key, update_key = jax.vmap(jax.random.fold_in, (None, 0))(state.key, counters)
        agent_obs = self.get_agent_observation(state)
        acted_state, action = self.agent.act(state.agent, agent_obs, act_key)
        env_state, step = self.env.step(state.env, action)
        next_regime = self.env.regime(env_state)

        transition = Transition(
            obs=agent_obs,
            action=action,
            reward=step.reward,
            next_obs=self._add_context(step.next_obs, next_regime),
            terminated=step.terminated,
            truncated=step.truncated,
            regime=step.regime if "regime" in self.agent.privileges else None,
            hint=_encode_hint(step.regime) if "hint" in self.agent.privileges else None,
        )
        updated_state, diagnostics, extras = self.update_agent(acted_state, transition, update_key)
        pytrees.check_same_shapes({"agent": acted_state}, {"agent": updated_state}, dtypes=False)
        if shared := diagnostics.keys() & step.diagnostics.keys():
            raise UsageError(f"the agent and the environment both report {sorted(shared)}.")

        # The record omits the features, so that they are computed only for an oracle.
        regime = step.regime._replace(features=jnp.zeros(0))
        raw = transition._replace(obs=state.obs, next_obs=step.next_obs, regime=regime, hint=None)
        if self.env.spec.pixels and state.obs.size > _MAX_RECORDED_IMAGE_SIZE:
            raw = raw._replace(obs=jnp.zeros(0), next_obs=jnp.zeros(0))
        since_change = jnp.where(regime.changed, 1, state.since_change + 1)
        abandoned_state = self.agent.abandon_episode(acted_state)
        agent_state = select_tree(step.diverged, abandoned_state, updated_state)
        action_flag = jnp.where(jnp.isfinite(action).all(), state.action, jnp.nan)
        state = StreamState(agent_state, env_state, step.obs, state.key, since_change, action_flag)
        diagnostics, ends_segment = {**step.diagnostics, **diagnostics}, next_regime.age == 1
        return state, Record(raw, step.diverged, since_change, ends_segment, diagnostics, extras)

    def get_agent_observation(self, state: StreamState) -> Observation:
        """Returns the input of the next `act`."""
        return self._add_context(state.obs, self.env.regime(state.env))

    def update_agent(
        self, agent_state: Any, transition: Transition, key: jax.Array
    ) -> tuple[Any, Diagnostics, Any]:
        """Returns the results of `agent.update`, and the value of `Record.extras`."""
        agent_state, diagnostics = self.agent.update(agent_state, transition, key)
        if not isinstance(diagnostics, Mapping):
            raise UsageError(f"{self.agent.name}'s update must return a state and a dict.")
        return agent_state, diagnostics, None

    def get_checked_state(self, state: StreamState) -> Any:
        # A failure names the first non-finite field, and the agent's state is the likelier cause.
        return collections.OrderedDict(agent=state.agent, action=state.action)

    def mark_trace_only(self, record: Record) -> Record:
        flags = super().mark_trace_only(record)
        regime = flags.transition.regime
        regime = regime._replace(age=True, hint=jax.tree.map(lambda _: True, regime.hint))
        transition = flags.transition._replace(obs=True, action=True, next_obs=True, regime=regime)
        diagnostics = jax.tree.map(lambda x: x.ndim > 1, record.diagnostics)
        return flags._replace(transition=transition, diagnostics=diagnostics)

    def _add_context(self, obs: jax.Array, regime: Regime) -> Observation:
        return Situated(obs, self.agent.told(regime)) if "context" in self.agent.privileges else obs


def get_state_bytes(env: Environment, agent: Agent) -> int:
    """Returns the size of one seed's agent state, or of a pretraining state if that is larger."""
    shapes, key = agent.state_like(), jax.eval_shape(jax.random.key, 0)
    states = [jax.eval_shape(phase.init, key, shapes) for phase in agent.pretraining(env)]
    return max(map(pytrees.count_bytes, [shapes, *states]))


def _encode_hint(regime: Regime) -> jax.Array:
    """Returns [hint_size] the context in the order of its names, with the scenario's noise."""
    values = concatenate_entries(regime.context | regime.hint, sorted(regime.context))
    return zero_infinities(values)
