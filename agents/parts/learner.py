"""The base class of the learners that consist of replaceable parts."""

import abc
import copy
from collections.abc import Mapping
from typing import Any, Self

import jax

from nsbench.agent import Agent, Observation
from nsbench.agents.common.network_metrics import compute_network_metrics
from nsbench.agents.parts.assembly import LearnerParts, NetworkSpec
from nsbench.agents.parts.layers import Layers
from nsbench.agents.parts.module import ForwardPass
from nsbench.environment import Diagnostics, Spec
from nsbench.settings import Settings


class StreamingLearner(Agent):
    """An actor and a critic that learn from one transition at a time.

    The settings `network`, `update_rule`, `conditioning` and `transforms` select its parts.
    """

    _takes_mean_action = False

    def __init__(self, spec: Spec, settings: Settings | None = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        self._parts = LearnerParts(self.settings, context_size, self._get_network_specs())

    @abc.abstractmethod
    def _get_network_specs(self) -> Mapping[str, NetworkSpec]:
        """Returns the specs of "actor" and "critic", or raises UsageError for `self.spec`."""

    @abc.abstractmethod
    def _get_params(self, state: Any) -> Mapping[str, Any]:
        """Returns the parameters of "actor" and "critic"."""

    @abc.abstractmethod
    def _run_networks(self, state: Any, obs: Observation) -> Mapping[str, ForwardPass]:
        """Applies "actor" and "critic" to `obs`. A critic Q(s, a) receives the mean action."""

    def get_layers(self, state: Any) -> dict[str, Layers]:
        """Returns the layers of "actor" and of "critic", with each kernel as [fan_in, size]."""
        return {k: self._parts.get_layers(k, x) for k, x in self._get_params(state).items()}

    def with_mean_action(self) -> Self:
        agent = copy.copy(self)
        agent._takes_mean_action = True
        return agent

    def measure_networks(self, state: Any, observations: Any) -> Diagnostics:
        passes = jax.vmap(lambda obs: self._run_networks(state, obs))(observations)
        params = self._get_params(state)
        return compute_network_metrics({k: (x, passes[k].activations) for k, x in params.items()})

    def _get_parts(self, state: Any) -> LearnerParts:
        """Returns the parts with the traced settings of `state`."""
        return self._parts.bind_settings(state.settings)
