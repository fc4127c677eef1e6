"""Stream AC(λ) of 2024 and of 2026, its recurrent variant, and Intentional AC."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from nsbench.agent import AGENTS
from nsbench.agents.parts.assembly import LearnerParts, NetworkSpec
from nsbench.agents.parts.module import ForwardPass, LearnerModule, NetworkInputs
from nsbench.agents.parts.networks import NETWORKS
from nsbench.agents.parts.update_rules import UPDATE_RULES, StepSize
from nsbench.agents.stream_ac.actor_critic import TraceAC
from nsbench.agents.stream_ac.base import NetworkState, TraceSettings
from nsbench.agents.stream_ac.rtu import RTUParams, RTUState
from nsbench.settings import PartChoice, declare_part, setting

# The published η is for a Gaussian. With it, a softmax policy collapses to one action on CartPole.
_DISCRETE_ETA_SCALE = 0.2


@dataclasses.dataclass(frozen=True)
class StreamSettings(TraceSettings):
    actor_kappa: float = setting(3.0, low=0)  # The step size is 1/κ.
    critic_kappa: float = setting(2.0, low=0)


@AGENTS.register("stream_ac")
class StreamAC(TraceAC):
    """Stream AC(λ) of Elsayed et al. 2024, context-free, with its published settings."""

    defaults = StreamSettings()
    observes_time = True

    def _get_step_sizes(self, settings: StreamSettings) -> tuple[StepSize, StepSize]:
        actor, critic = settings.actor_kappa, settings.critic_kappa
        return StepSize.from_inverse(actor), StepSize.from_inverse(critic)


@dataclasses.dataclass(frozen=True)
class Stream2026Settings(TraceSettings):
    network: PartChoice = declare_part(NETWORKS, "layer_norm_erk")
    update_rule: PartChoice = declare_part(UPDATE_RULES, "max_normalized")
    actor_lr: float = setting(1e-4, low=0)
    critic_lr: float = setting(2e-4, low=0)


@AGENTS.register("stream_ac_2026")
class StreamAC2026(TraceAC):
    """The 2026 revision of Stream AC(λ), context-free, with its published settings."""

    defaults = Stream2026Settings()
    clears_reward_trace = True

    def _get_step_sizes(self, settings: Stream2026Settings) -> tuple[StepSize, StepSize]:
        return StepSize.from_value(settings.actor_lr), StepSize.from_value(settings.critic_lr)

    def _get_network_specs(self) -> Mapping[str, NetworkSpec]:
        """The Gaussian's two parameters have a layer each, which affects their initial density."""
        specs, size = dict(super()._get_network_specs()), self.spec.action_size
        if not self.spec.discrete:
            specs["actor"] = specs["actor"]._replace(output_sizes={"mean": size, "std": size})
        return specs


@dataclasses.dataclass(frozen=True)
class IntentionalSettings(TraceSettings):
    update_rule: PartChoice = declare_part(UPDATE_RULES, "intentional")
    actor_eta: float = setting(0.05, low=0)
    critic_eta: float = setting(0.5, low=0)


@AGENTS.register("intentional_ac")
class IntentionalAC(TraceAC):
    """Intentional AC, context-free, with its published settings."""

    defaults: ClassVar[TraceSettings] = IntentionalSettings()

    def _get_step_sizes(self, settings: IntentionalSettings) -> tuple[StepSize, StepSize]:
        actor_eta = settings.actor_eta * (_DISCRETE_ETA_SCALE if self.spec.discrete else 1)
        return StepSize.from_value(actor_eta), StepSize.from_value(settings.critic_eta)


@dataclasses.dataclass(frozen=True)
class RTUSettings(StreamSettings):
    units: int = setting(32, low=1, high=8192)


@AGENTS.register("rtu_ac")
class RTUAC(StreamAC):
    """Stream AC(λ) with recurrent trace units, trained by the RL loss with exact gradients."""

    defaults = RTUSettings()

    @property
    def learner_name(self) -> str:
        return "stream_ac"

    def _get_network_specs(self) -> Mapping[str, NetworkSpec]:
        specs, h_size = super()._get_network_specs(), 2 * self.settings.units
        return {name: x._replace(input_size=x.input_size + h_size) for name, x in specs.items()}

    def _init_params(
        self, parts: LearnerParts, keys: Mapping[str, jax.Array], conditioning: Any
    ) -> Mapping[str, Any]:
        key_pairs = {name: tuple(jax.random.split(key)) for name, key in keys.items()}
        networks = parts.init_params({name: x[0] for name, x in key_pairs.items()}, conditioning)
        units, input_size = (
            self.settings.units,
            parts.get_layers("actor", networks["actor"])[0].fan_in,
        )
        rtu_size = input_size - 2 * units + self.spec.action_size + 1
        return {
            name: {"network": networks[name], "rtu": RTUParams.init(rtu_key, rtu_size, units)}
            for name, (_, rtu_key) in key_pairs.items()
        }

    def _init_memory(self, params: Any) -> RTUState:
        return RTUState.init(*params["rtu"].kernel.shape[1:])

    def _update_memory(self, state: NetworkState, x: jax.Array, last: jax.Array) -> NetworkState:
        return state._replace(memory=state.memory.step(state.params["rtu"], jnp.append(x, last)))

    def _apply_network(
        self, module: LearnerModule, state: NetworkState, inputs: NetworkInputs
    ) -> tuple[jax.Array, ForwardPass]:
        """Bounds h by tanh, because under a constant input it would grow to dominate the input."""
        h = jnp.tanh(state.memory.get_output(state.params["rtu"]))
        inputs = inputs._replace(x=jnp.append(inputs.x, h))
        return super()._apply_network(
            module, state._replace(params=state.params["network"]), inputs
        )
