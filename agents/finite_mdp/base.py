"""State indexing for finite MDPs, and the base class of the optimistic agents."""

import abc
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agent import Agent, Observation, Transition, as_contextual
from nsbench.environment import Diagnostics, Spec
from nsbench.errors import UsageError
from nsbench.settings import Settings
from nsbench.utils.pytrees import declare_format_1_fields

_MAX_TABLE_ENTRIES = 10**8


class IndexedTransition(NamedTuple):
    """A transition with its states as indices, and its reward scaled to [0, 1]."""

    state: jax.Array
    action: jax.Array
    reward: jax.Array
    next_state: jax.Array
    continues: jax.Array  # False if the episode has ended, so that the next state's value is 0.


class FiniteIndexer:
    """Converts the observations of a finite, episodic MDP to state indices.

    Args:
      spec: the environment's spec. Any other kind of environment raises UsageError.
      component_name: the agent or detector to name in errors.
    """

    def __init__(self, spec: Spec, component_name: str) -> None:
        if not (spec.discrete and spec.states):
            raise UsageError(
                f"{component_name} needs discrete actions and a finite, fully observed state: no "
                "delay, no sensor factor, and no wrapper that omits `states` from its spec. The "
                "suite tabular has such scenarios."
            )
        if not spec.reward_range:
            raise UsageError(f"{component_name} needs a known reward range, so no reward_scale.")
        if not spec.horizon:
            raise UsageError(f"{component_name} needs episodes, but the horizon is None.")
        self.horizon = spec.horizon
        self.state_count, self.action_count = math.prod(spec.states), spec.action_size
        self._spec, self._name, self._reward_range = spec, component_name, spec.reward_range

    def index_state(self, obs: Observation) -> jax.Array:
        coordinates = tuple(jnp.int32(as_contextual(obs).obs))
        return jnp.ravel_multi_index(coordinates, self._spec.states, mode="clip")

    def index_transition(self, step: Transition) -> IndexedTransition:
        low, high = self._reward_range
        reward = jnp.clip((step.reward - low) / (high - low), 0, 1)
        state, next_state = self.index_state(step.obs), self.index_state(step.next_obs)
        continues = ~(step.terminated | step.truncated)
        return IndexedTransition(state, step.action, reward, next_state, continues)

    def get_features(self) -> np.ndarray:
        """Returns the features φ(s, a) of a linear MDP, as [states, actions, feature_size]."""
        if not len(self._spec.features):
            raise UsageError(
                f"{self._name} needs a linear MDP with known features, so no slip and no "
                "action_order. The suite linear has such scenarios."
            )
        features = np.array(self._spec.features, np.float32)
        return features.reshape(self.state_count, self.action_count, -1)

    def check_table_size(self, entry_count: int) -> None:
        if entry_count > _MAX_TABLE_ENTRIES:
            raise UsageError(
                f"{self._name} needs a table of {entry_count:,} entries, but the limit is "
                f"{_MAX_TABLE_ENTRIES:,}. Reduce the horizon or the number of states."
            )


@declare_format_1_fields(statistics="memory")
class OptimisticState(NamedTuple):
    settings: Any  # The settings and the statistics have the subclass's types.
    stage: jax.Array  # [] int32. h, the number of steps taken in this episode.
    q: jax.Array  # [horizon, states, actions] Upper confidence bounds on the action values.
    statistics: Any


class OptimisticAgent(Agent):
    """Acts greedily on optimistic action values for each stage h, and breaks ties at random."""

    def __init__(self, spec: Spec, settings: Settings | None = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        self.indexer = FiniteIndexer(spec, self.name)
        if context_size:
            raise UsageError(f"{self.name} takes no context, but context_size is {context_size}.")
        self.shape = self.indexer.horizon, self.indexer.state_count, self.indexer.action_count
        self.indexer.check_table_size(max(x.size for x in jax.tree.leaves(self.state_like())))

    @abc.abstractmethod
    def _init_statistics(self) -> Any:
        """Returns the initial `OptimisticState.statistics`."""

    @abc.abstractmethod
    def _update_values(self, state: OptimisticState, step: IndexedTransition) -> OptimisticState:
        """Returns `state` with `q` and `statistics` updated by one transition."""

    def _get_max_returns(self, *shape: int) -> jax.Array:
        """Returns H - h, the maximum return from each stage, broadcast to [horizon, *shape]."""
        steps_left = jnp.arange(self.shape[0], 0, -1, dtype=jnp.float32)
        return jnp.broadcast_to(steps_left, (*shape[::-1], len(steps_left))).T

    def init(self, key: jax.Array, settings: Settings) -> OptimisticState:
        q = self._get_max_returns(*self.shape[1:])
        return OptimisticState(settings, jnp.int32(0), q, self._init_statistics())

    def act(self, state: OptimisticState, obs: Observation, key: jax.Array) -> tuple:
        q = state.q[state.stage, self.indexer.index_state(obs)]
        return state, sample_masked_action(q == q.max(), key)

    def update(
        self, state: OptimisticState, transition: Transition, key: jax.Array
    ) -> tuple[OptimisticState, Diagnostics]:
        step = self.indexer.index_transition(transition)
        state = self._update_values(state, step)
        return state._replace(stage=(state.stage + 1) * step.continues), {}

    def abandon_episode(self, state: OptimisticState) -> OptimisticState:
        return state._replace(stage=jnp.int32(0))

    def keep_learned(self, trained: OptimisticState, state: OptimisticState) -> OptimisticState:
        return trained._replace(stage=state.stage)

    def with_mean_action(self) -> Agent:
        return self  # It is always greedy.


def sample_masked_action(mask: jax.Array, key: jax.Array) -> jax.Array:
    """Returns the index of a uniformly random true entry of `mask` [actions]."""
    return jnp.argmax(mask * (1 + jax.random.uniform(key, mask.shape))).astype(jnp.int32)
