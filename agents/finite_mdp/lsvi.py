"""Least-squares value iteration with upper confidence bounds (Jin et al. 2020)."""

import dataclasses

import jax
import jax.numpy as jnp

from nsbench.agent import AGENTS
from nsbench.agents.common.linalg import invert_precision
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.finite_mdp.base import IndexedTransition, OptimisticAgent, OptimisticState
from nsbench.settings import Settings, setting
from nsbench.utils.control_flow import apply_if


@dataclasses.dataclass(frozen=True)
class LSVISettings(Settings):
    bonus: float = setting(1.0, low=0)  # β.
    ridge: float = setting(1.0, low=1e-2)  # λ.


@AGENTS.register("lsvi_ucb")
class LSVIUCB(OptimisticAgent):
    """LSVI-UCB, for linear MDPs with known features.

    Unlike the paper's algorithm, it stores no transitions. Σ φ·V(s') equals (Σ φ·one_hot(s'))·V, so
    the mean of φ ⊗ (φ, r, one_hot(s')) for each stage is a sufficient statistic of the regression.
    """

    defaults = LSVISettings()

    def _init_statistics(self) -> Moments:
        state_count, _, size = self.indexer.get_features().shape
        shape = size, size + 1 + state_count
        return jax.vmap(lambda: Moments.init(shape), axis_size=self.indexer.horizon)()

    def _update_values(self, state: OptimisticState, step: IndexedTransition) -> OptimisticState:
        phi = jnp.asarray(self.indexer.get_features())[step.state, step.action]
        one_hot = jax.nn.one_hot(step.next_state, self.indexer.state_count, dtype=jnp.float32)
        sample = phi[:, None] * jnp.concatenate([phi, step.reward[None], step.continues * one_hot])
        moments = jax.tree.map(lambda x: x[state.stage], state.statistics).add(sample)
        moments = jax.tree.map(lambda x, new: x.at[state.stage].set(new), state.statistics, moments)
        q = apply_if(~step.continues, lambda _: self._plan_values(state.settings, moments), state.q)
        return state._replace(q=q, statistics=moments)

    def _plan_values(self, settings: LSVISettings, moments: Moments) -> jax.Array:
        """Returns Q_h = min(w_hᵀφ + β √(φᵀΛ_h⁻¹φ), H - h) for all stages, by backward induction."""
        features = self.indexer.get_features()
        size = features.shape[-1]
        phi = features.reshape(-1, size)  # [pairs, size]
        sums = moments.values[:, 0] * moments.samples[:, None, None] / settings.ridge
        gram, rewards, successors = jnp.split(sums, [size, size + 1], axis=-1)
        inverse, _ = jax.vmap(invert_precision)(jnp.eye(size, dtype=jnp.float32) + gram)
        solved = jnp.sum(inverse[..., None] * phi.T, axis=2)  # [horizon, size, pairs] λΛ⁻¹φ.
        variance = jnp.maximum(jnp.sum(solved * phi.T, axis=1), 0) / settings.ridge

        def back_up(next_value: jax.Array, stage: tuple) -> tuple[jax.Array, jax.Array]:
            solved, rewards, successors, bonus, max_return = stage
            targets = rewards + jnp.sum(successors * next_value, axis=1, keepdims=True)
            q = jnp.minimum(jnp.sum(targets * solved, axis=0) + bonus, max_return)
            q = q.reshape(self.shape[1:])
            return q.max(axis=1), q

        bonus = settings.bonus * jnp.sqrt(variance)
        stages = solved, rewards, successors, bonus, self._get_max_returns()
        final_value = jnp.zeros(self.indexer.state_count, jnp.float32)
        return jax.lax.scan(back_up, final_value, stages, reverse=True)[1]
