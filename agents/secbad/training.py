"""Trains SeCBAD's model on PPO's rollouts. No policy gradient reaches the model."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nsbench.agents.common import networks
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.ppo.inference import ModelTrainer, Rollout
from nsbench.agents.ppo.losses import minimize_loss
from nsbench.agents.secbad.age_posterior import find_boundaries
from nsbench.agents.secbad.elbo import Subsequence, compute_losses, sum_losses
from nsbench.agents.secbad.networks import Decoder, EncoderInputs, Model, ModelParams
from nsbench.agents.secbad.settings import VariBADSettings
from nsbench.environment import Diagnostics, Spec
from nsbench.utils.pytrees import declare_format_1_fields

_BELIEF_UPDATE_RATE = 0.1  # Per rollout. The belief statistics must track a changing encoder.


class InferenceExtras(NamedTuple):
    """The results of one inference step. `age_bin` and `count_weight` need true boundaries."""

    age_bin: Array | None  # The bin of the age before the step.
    belief: Array
    age: Array  # The most probable age after the step.
    count_weight: Array | None  # 0 if the age before the step is unknown, and otherwise 1.


@declare_format_1_fields(optimizer_state="optimiser")
class TrainerState(NamedTuple):
    hint_decoder: optax.Params  # Empty if there is no hint.
    hints: Moments
    optimizer_state: optax.OptState
    replay: Subsequence  # [replay × envs] Not standardized.
    rollouts: Array  # The number of rollouts added so far.


class ELBOTrainer(ModelTrainer):
    def __init__(self, spec: Spec, settings: VariBADSettings, network: Model) -> None:
        self.spec, self.settings, self.network = spec, settings, network
        self.hint_size = spec.hint_size if settings.hint else 0

    def init(self, key: Array) -> TrainerState:
        settings = self.settings
        z, hint = jnp.zeros(settings.latents), jnp.zeros(self.hint_size)
        decoder = Decoder().init(key, z, (), hint, 1.0) if self.hint_size else {}
        shapes = jax.eval_shape(self.network.init, key, EncoderInputs.make_zeros(self.spec))
        adam_state = networks.make_clipped_adam().init((optax.tree.zeros_like(shapes), decoder))
        batch_shape = settings.replay * settings.envs, settings.rollout
        replay = Subsequence(
            inputs=EncoderInputs.make_zeros(self.spec, batch_shape),
            hint=jnp.zeros((*batch_shape, self.hint_size)),
            is_first=jnp.zeros(batch_shape, bool),
            valid=jnp.zeros(batch_shape, bool),
            state=jnp.zeros((batch_shape[0], settings.recurrent)),
        )
        return TrainerState(decoder, Moments.init(hint.shape), adam_state, replay, jnp.int32(0))

    def _add_rollout(
        self, model: ModelParams, state: TrainerState, rollout: Rollout
    ) -> tuple[ModelParams, TrainerState]:
        """Stores `rollout` as one subsequence per environment, and updates all statistics."""
        extras: InferenceExtras = rollout.extras.inference
        if extras.count_weight is not None:
            events = jnp.stack([extras.age == 1, rollout.valid]) * extras.count_weight
            counts = jnp.zeros_like(model.hazard_counts).at[:, extras.age_bin].add(events)
            model = model._replace(hazard_counts=model.hazard_counts + counts)

        hint = rollout.extras.hint if self.hint_size else jnp.zeros((*rollout.valid.shape, 0))
        inputs = EncoderInputs.from_step(self.spec, rollout.transition)
        inputs, hint, is_first, valid = jax.tree.map(
            lambda x: x.swapaxes(0, 1), (inputs, hint, find_boundaries(extras.age), rollout.valid)
        )
        gru_state = jax.vmap(lambda memory: memory.candidates.most_probable.belief)(rollout.memory)
        start = state.rollouts % self.settings.replay * self.settings.envs
        replay = jax.tree.map(
            lambda rows, new_rows: jax.lax.dynamic_update_slice_in_dim(rows, new_rows, start, 0),
            state.replay,
            Subsequence(inputs, hint, is_first, valid, gru_state),
        )
        moments = EncoderInputs(*map(Moments.add_batch, model.moments, inputs))
        beliefs = model.beliefs.add_batch(extras.belief, _BELIEF_UPDATE_RATE)
        hints = state.hints.add_batch(hint)
        state = state._replace(hints=hints, replay=replay, rollouts=state.rollouts + 1)
        return model._replace(moments=moments, beliefs=beliefs), state

    def train_model(
        self, settings: Any, model: Any, state: Any, rollout: Rollout, lr_scale: Any, key: Array
    ) -> tuple[ModelParams, TrainerState, Diagnostics]:
        """Stores `rollout`, and takes `model_updates` gradient steps on the replay."""
        model, state = self._add_rollout(model, state, rollout)
        optimizer = networks.make_clipped_adam(lr_scale * settings.model_lr)
        stored_count = jnp.minimum(state.rollouts, settings.replay) * settings.envs

        def compute_batch_loss(params: Any, key: Array) -> tuple[Array, Diagnostics]:
            keys = jax.random.split(key, settings.model_batch + 1)
            indices = jax.random.randint(keys[0], (settings.model_batch,), 0, stored_count)
            batch = jax.tree.map(lambda x: x[indices], state.replay)
            inputs = batch.inputs.standardize_with(model.moments)
            hint = networks.standardize_inputs(state.hints, batch.hint)
            batch = batch._replace(inputs=inputs, hint=hint)
            loss_fn = jax.vmap(functools.partial(compute_losses, self.network, settings, params))
            losses = jax.tree.map(jnp.mean, loss_fn(batch, keys[1:]))
            return sum_losses(settings, losses), losses

        carry = (model.params, state.hint_decoder), state.optimizer_state
        keys = jax.random.split(key, settings.model_updates)
        carry, metrics = minimize_loss(compute_batch_loss, optimizer, carry, keys)
        (params, decoder), optimizer_state = carry
        state = state._replace(hint_decoder=decoder, optimizer_state=optimizer_state)
        return model._replace(params=params), state, metrics
