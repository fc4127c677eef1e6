"""Optimistic tabular Q-learning: UCBMQ, and the base learner of RestartQ-UCB."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import AGENTS
from nsbench.agents.finite_mdp.base import IndexedTransition, OptimisticAgent, OptimisticState
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class UCBMQSettings(Settings):
    bonus: float = setting(1.0, low=0)  # The coefficient of the bonus 1/√n + (H - h)/n.


class UCBMQStatistics(NamedTuple):
    visits: jax.Array  # [horizon, states, actions] int32. n.
    mean: jax.Array  # [horizon, states, actions] Q without the bonus.
    value: jax.Array  # [horizon + 1, states] The upper bound on V, which never increases.
    bias: jax.Array  # [horizon, states, actions, states] The paper's bias-value function.


@AGENTS.register("ucbmq")
class UCBMQ(OptimisticAgent):
    """UCB Momentum Q-learning (Ménard et al. 2021), for tabular tasks."""

    defaults = UCBMQSettings()

    def _init_statistics(self) -> UCBMQStatistics:
        _, state_count, action_count = self.shape
        return UCBMQStatistics(
            visits=jnp.zeros(self.shape, jnp.int32),
            mean=jnp.zeros(self.shape, jnp.float32),
            value=jnp.pad(self._get_max_returns(state_count), ((0, 1), (0, 0))),
            bias=self._get_max_returns(state_count, action_count, state_count),
        )

    def _update_values(self, state: OptimisticState, step: IndexedTransition) -> OptimisticState:
        old, horizon, h = state.statistics, self.indexer.horizon, state.stage
        index = h, step.state, step.action
        n = old.visits[index] + 1
        rate, momentum = 1 / n, horizon / (horizon + n) * (n - 1) / n
        next_values, bias = old.value[h + 1], old.bias[index]
        target = step.reward + step.continues * next_values[step.next_state]
        correction = (next_values - bias)[step.next_state] * step.continues
        mean = old.mean[index] + rate * (target - old.mean[index]) + momentum * correction
        bonus = state.settings.bonus * (jnp.sqrt(rate) + (horizon - h) * rate)
        q = state.q.at[index].set(mean + jnp.minimum(bonus, horizon - h))
        value = jnp.clip(q[h, step.state].max(), 0, old.value[h, step.state])
        statistics = UCBMQStatistics(
            visits=old.visits.at[index].set(n),
            mean=old.mean.at[index].set(mean),
            value=old.value.at[h, step.state].set(value),
            bias=old.bias.at[index].set(bias + (rate + momentum) * (next_values - bias)),
        )
        return state._replace(q=q, statistics=statistics)


@dataclasses.dataclass(frozen=True)
class QUCBSettings(Settings):
    bonus: float = setting(0.05, low=0)  # The coefficient of the bonus H/√n.


class QUCBStatistics(NamedTuple):
    """The current round of each (h, s, a). Each field is [horizon, states, actions]."""

    length: jax.Array  # int32. The number of visits after which the round ends.
    visits: jax.Array  # int32. The number of visits so far.
    mean: jax.Array  # The mean of the round's targets.


@AGENTS.register("q_ucb")
class QUCB(OptimisticAgent):
    """Q-learning that updates a value after each round of visits, with growing rounds.

    A round is what RestartQ-UCB (arXiv 2010.03161) calls a stage. The first has H visits, and each
    is 1 + 1/H times as long as the last.
    """

    defaults = QUCBSettings()

    def _init_statistics(self) -> QUCBStatistics:
        visits, mean = jnp.zeros(self.shape, jnp.int32), jnp.zeros(self.shape, jnp.float32)
        return QUCBStatistics(visits + self.indexer.horizon, visits, mean)

    def _update_values(self, state: OptimisticState, step: IndexedTransition) -> OptimisticState:
        index, horizon = (state.stage, step.state, step.action), self.indexer.horizon
        length, visits, mean = (table[index] for table in state.statistics)
        next_value = state.q[jnp.minimum(state.stage + 1, horizon - 1), step.next_state].max()
        visits += 1
        mean += (step.reward + step.continues * next_value - mean) / visits
        ends = visits == length
        bound = jnp.where(ends, mean + state.settings.bonus * horizon / jnp.sqrt(visits), jnp.inf)
        entry = QUCBStatistics(length + ends * (length // horizon), visits * ~ends, mean * ~ends)
        statistics = jax.tree.map(lambda table, x: table.at[index].set(x), state.statistics, entry)
        return state._replace(q=state.q.at[index].min(bound), statistics=statistics)
