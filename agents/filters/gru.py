"""A baseline filter: a GRU that is trained to predict the next transition."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.common.layers import Linear
from nsbench.agents.common.optimizers import RMSProp, RMSPropState, apply_annealed_step
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.common.transition_scaling import ScaledTransition, TransitionScaler
from nsbench.agents.common.world_model import WorldModels
from nsbench.agents.filters.base import FILTERS, Filter
from nsbench.environment import Spec
from nsbench.settings import Settings, setting
from nsbench.utils.pytrees import declare_format_1_fields


@dataclasses.dataclass(frozen=True)
class GRUSettings(Settings):
    size: int = setting(16, low=1, high=1024)  # The length of z.
    width: int = setting(64, low=1, high=8192)
    lr: float = setting(2.53e-3, low=0)  # The initial learning rate.
    anneal: float = setting(8390.0, low=1)  # The learning rate is lr / √(1 + steps / anneal).
    memory: float = setting(1.96, low=-20, high=20)  # A constant bias of the update gate.
    reward_weight: float = setting(6.15, low=0)  # Relative to the weight of the dynamics loss.
    gain: float = setting(1.75, low=0)  # The multiplier of the output z.


class GRUCell(nn.Module):
    """A GRU cell over a one-layer encoding of the transition."""

    size: int
    width: int

    @nn.compact
    def __call__(self, z: jax.Array, step: ScaledTransition, update_bias: float) -> jax.Array:
        x = nn.silu(Linear(self.width, name="encoder")(jnp.concatenate(step)))
        reset, update = jnp.split(Linear(2 * self.size, name="gates")(jnp.append(x, z)), 2)
        candidate = jnp.tanh(Linear(self.size, name="new")(jnp.append(x, nn.sigmoid(reset) * z)))
        return candidate + nn.sigmoid(update + update_bias) * (z - candidate)


@declare_format_1_fields(optimizer="optimiser", previous_z="before")
class GRUState(NamedTuple):
    settings: GRUSettings
    moments: Moments  # Of the transitions.
    params: tuple  # Of the cell and of the world models.
    optimizer: RMSPropState
    previous_z: jax.Array  # [size] z before `last`.
    last: ScaledTransition


@FILTERS.register("gru")
class GRU(Filter):
    """A GRU that learns to predict the next transition, with one step of backpropagation."""

    defaults = GRUSettings()

    def __init__(self, spec: Spec, settings: GRUSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.scaler = TransitionScaler(spec, "the GRU filter")
        self.size, width = self.settings.size, self.settings.width
        self.cell = GRUCell(self.size, width)
        self.models = WorldModels(
            self.scaler.obs_size, width, self.size, self.scaler.has_finite_states
        )

    def init(self, key: jax.Array, settings: GRUSettings) -> GRUState:
        keys, z = jax.random.split(key, 3), jnp.zeros(self.size, jnp.float32)
        moments, step = self.scaler.init()
        params = self.cell.init(keys[0], z, step, 0.0), self.models.init(keys[1:], step)
        return GRUState(settings, moments, params, RMSProp().init(params), z, step)

    def update(self, state: GRUState, transition: Transition) -> tuple[GRUState, jax.Array, dict]:
        settings = state.settings
        moments, step = self.scaler.update(state.moments, transition)

        def compute_loss(params: tuple) -> tuple[jax.Array, tuple[jax.Array, dict]]:
            z = self.cell.apply(params[0], state.previous_z, state.last, settings.memory)
            dynamics_loss, reward_loss = self.models.compute_losses(params[1], step, z)
            losses = {"dynamics_loss": dynamics_loss, "reward_loss": reward_loss}
            return dynamics_loss + settings.reward_weight * reward_loss, (z, losses)

        gradient, (previous_z, losses) = jax.grad(compute_loss, has_aux=True)(state.params)
        z = self.cell.apply(state.params[0], previous_z, step, settings.memory)
        params, optimizer = apply_annealed_step(
            state.params, gradient, state.optimizer, settings.lr, settings.anneal
        )
        state = GRUState(settings, moments, params, optimizer, previous_z, step)
        return state, settings.gain * z, losses

    def keep_learned(self, trained: GRUState, state: GRUState) -> GRUState:
        return trained._replace(previous_z=state.previous_z, last=state.last)
