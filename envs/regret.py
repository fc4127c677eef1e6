"""The dynamic regret of a finite task, computed by backward induction."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import Context
from nsbench.environment import Step
from nsbench.envs.lsmdp import LSMDP, EnvState
from nsbench.envs.task import Params
from nsbench.envs.tasks.finite_mdp.base import FiniteTask
from nsbench.errors import UsageError

_MAX_HORIZON = 10_000


class RegretLSMDP(LSMDP):
    """Reports the gap V*_h(s) - Q*_h(s, a) of each action as the diagnostic `regret`.

    For any policy π, the sum over an episode has the expectation V*(s₁) - V^π(s₁).
    """

    task: FiniteTask

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        message = "the regret requires {}. Set options.regret = false."
        if not self.spec.horizon or self.spec.horizon > _MAX_HORIZON:
            raise UsageError(message.format(f"a horizon of at most {_MAX_HORIZON:,} steps"))
        if "action_delay" in self.factors:
            raise UsageError(message.format("a context without action_delay"))

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state: EnvState, action: jax.Array) -> tuple[EnvState, Step]:
        next_state, step = super().step(state, action)
        gap = state.params["gaps"][state.episode_steps, state.task, self._clip_action(action)]
        return next_state, step._replace(diagnostics={"regret": gap})

    def compute_params(self, context: Context) -> Params:
        """Returns the context's parameters, with the [horizon, states, actions] array `gaps`."""
        context_params = super().compute_params(context)
        params = self.default_params | context_params
        pairs = np.indices((math.prod(self.task.spec.states), self.spec.action_size), np.int32)
        get_outcomes = jax.vmap(jax.vmap(functools.partial(self.task.get_outcomes, params)))
        transitions, rewards = get_outcomes(*pairs)  # Both are [states, actions, next states].

        def apply_backup(next_value: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            q = jnp.sum(transitions * (params["reward_scale"] * rewards + next_value), axis=-1)
            q += params["slip"] * (q.mean(axis=1, keepdims=True) - q)
            value = q.max(axis=1)
            return value, value[:, None] - q[:, jnp.int32(params["action_order"])]

        final_value = jnp.zeros(len(transitions), jnp.float32)
        _, gaps = jax.lax.scan(apply_backup, final_value, length=self.spec.horizon, reverse=True)
        return context_params | {"gaps": gaps}
