"""The wrapper that gives a learner the context that a streaming filter infers."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Agent, AgentWrapper, Situated, Transition
from nsbench.agents.filters.base import FILTERS
from nsbench.agents.parts.context_gating import replace_default_gate
from nsbench.environment import Diagnostics, Spec
from nsbench.errors import UsageError
from nsbench.settings import (
    RegistryChoice,
    Settings,
    declare_choice,
    declare_inline,
    override_settings,
)


def context(learner: type[Agent], filter: str = "change_point") -> type[Agent]:
    """Returns an agent class that gives `learner` the context that a filter infers online.

    Args:
      learner: must accept a `Situated` observation with a context of `self.context_size` numbers,
        and must not pretrain.
      filter: the default of the setting `filter`.
    """
    if "context" in learner.privileges:
        raise UsageError(f"{learner.__name__} receives the true context, so it has none to infer.")

    class ContextLearner(Context):
        __doc__ = f"{learner.__name__}, given the context that a streaming filter infers."
        learner_class = learner
        privileges = learner.privileges
        defaults = override_settings(
            ContextSettings(learner=replace_default_gate(learner.defaults)), {"filter": filter}
        )

    ContextLearner.__name__ = f"Context{learner.__name__}"
    return ContextLearner


@dataclasses.dataclass(frozen=True)
class ContextSettings(Settings):
    learner: Settings = declare_inline()
    filter: RegistryChoice = declare_choice(FILTERS, "change_point")


class ContextState(NamedTuple):
    learner: Any
    filter: Any
    z: jax.Array  # [filter.size] The inferred context, which persists across episodes.


class Context(AgentWrapper):
    """Conditions a learner on z, which a filter updates as z' = f(z, s, a, r, s')."""

    learner_class: ClassVar[type[Agent]]
    has_nested_state = True

    def __init__(self, spec: Spec, settings: Any = None) -> None:
        super().__init__(spec, settings)
        choice = self.settings.filter
        self.filter = FILTERS[choice.name](spec, choice.settings)
        self.learner = self.learner_class(spec, self.settings.learner, self.filter.size)
        self.privileges = self.learner.privileges

    def init(self, key: jax.Array, settings: ContextSettings) -> ContextState:
        learner_key, filter_key = jax.random.split(key)
        return ContextState(
            learner=self.learner.init(learner_key, settings.learner),
            filter=self.filter.init(filter_key, settings.filter.settings),
            z=jnp.zeros(self.filter.size, jnp.float32),
        )

    def act(self, state: ContextState, obs: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        state, action = super().act(state, Situated(obs, state.z), key)
        return state, self.filter.map_action(state.filter, action)

    def update(
        self, state: ContextState, transition: Transition, key: jax.Array
    ) -> tuple[ContextState, Diagnostics]:
        unprivileged = transition._replace(regime=None, hint=None)
        filter_state, z, filter_diagnostics = self.filter.update(state.filter, unprivileged)
        if jnp.shape(z) != state.z.shape:
            raise UsageError(
                f"the filter's z has shape {jnp.shape(z)}, and its size is {self.filter.size}."
            )
        obs, next_obs = Situated(transition.obs, state.z), Situated(transition.next_obs, z)
        action = self.filter.unmap_action(filter_state, transition.action)
        transition = transition._replace(obs=obs, action=action, next_obs=next_obs)
        learner_state, diagnostics = self.learner.update(state.learner, transition, key)
        diagnostics = {"belief": z, **filter_diagnostics, **diagnostics}
        return ContextState(learner_state, filter_state, z), diagnostics

    def keep_learned(self, trained: ContextState, state: ContextState) -> ContextState:
        state = super().keep_learned(trained, state)
        return state._replace(filter=self.filter.keep_learned(trained.filter, state.filter))

    def measure_networks(self, state: ContextState, observations: jax.Array) -> Diagnostics:
        """Measures the learner's networks, with the current z as every observation's context."""
        contexts = jnp.broadcast_to(state.z, (len(observations), *state.z.shape))
        return super().measure_networks(state, Situated(observations, contexts))
