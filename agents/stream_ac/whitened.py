"""The learner of `context_ac`, `oracle_ac` and `context_free_ac`. See docs/context-ac.md."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import nsbench.agents.parts.whitened_rule  # noqa: F401  (registers the default update rule)
from nsbench.agent import AGENTS
from nsbench.agents.parts.assembly import LearnerParts
from nsbench.agents.parts.conditioning import CONDITIONINGS
from nsbench.agents.parts.update_rules import UPDATE_RULES
from nsbench.agents.stream_ac.agents import IntentionalAC
from nsbench.agents.stream_ac.base import TraceSettings
from nsbench.agents.stream_ac.policies import get_mean_and_std
from nsbench.settings import PartChoice, declare_part, setting


@dataclasses.dataclass(frozen=True)
class WhitenedACSettings(TraceSettings):
    gamma: float = setting(0.985, low=0, high=1)
    trace_decay: float = setting(0.85, low=0, high=1)
    entropy: float = setting(0.02, low=0)
    update_rule: PartChoice = declare_part(UPDATE_RULES, "whitened")
    conditioning: PartChoice = declare_part(CONDITIONINGS, "sign")
    actor_eta: float = setting(0.4, low=0)
    critic_eta: float = setting(0.8, low=0)
    initial_std: float = setting(0.37, low=1e-3, high=10)  # Of a continuous action.
    bound_penalty: float = setting(0.3, low=0)  # On the part of a mean action outside ±1.


@AGENTS.register("context_free_ac")
class WhitenedAC(IntentionalAC):
    """An actor-critic with traces and whitened updates. It is `context_ac` without a context."""

    defaults = WhitenedACSettings()

    def _compute_bonus(
        self, settings: Any, outputs: jax.Array, entropy: jax.Array, td_error: jax.Array
    ) -> jax.Array:
        """Also penalizes a mean outside ±1, where clipping removes all noise from the action."""
        bonus = super()._compute_bonus(settings, outputs, entropy, td_error)
        if self.spec.discrete:
            return bonus
        mean, std = get_mean_and_std(outputs)
        penalty = 0.5 * jnp.sum(jax.nn.relu(jnp.abs(mean) - 1) ** 2 / jax.lax.stop_gradient(std))
        return bonus - settings.bound_penalty * jnp.sign(td_error) * penalty

    def _init_params(
        self, parts: LearnerParts, keys: Mapping[str, jax.Array], conditioning: Any
    ) -> Mapping[str, Any]:
        params = dict(super()._init_params(parts, keys, conditioning))
        if not self.spec.discrete:
            output = params["actor"]["params"]["last"]
            raw_std = jnp.log(jnp.expm1(parts.settings.initial_std))
            output["bias"] = output["bias"].at[self.spec.action_size :].set(raw_std)
        return params
