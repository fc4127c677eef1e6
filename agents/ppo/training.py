"""PPO's pretraining phase."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common import networks
from nsbench.agents.common.episode_returns import EpisodeReturns
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.ppo.base import FrozenPolicy, PPOState
from nsbench.agents.ppo.inference import Rollout
from nsbench.agents.ppo.losses import Samples, compute_gae, compute_loss, minimize_loss
from nsbench.agents.ppo.rollout import collect_rollout, init_streams
from nsbench.environment import Diagnostics, Environment
from nsbench.phase import Pretraining
from nsbench.runtime.stream import StreamState
from nsbench.utils.pytrees import declare_format_1_fields

_MAX_GRADIENT_NORM = 0.5


@declare_format_1_fields(optimizer_state="optimiser", trainer="inference")
class TrainingState(NamedTuple):
    agent: PPOState
    critic: optax.Params
    optimizer_state: optax.OptState
    trainer: Any  # The state of the `ModelTrainer`.
    streams: StreamState  # [envs]
    returns: EpisodeReturns  # [envs]
    scale: Moments  # Rewards are divided by this standard deviation of the discounted returns.
    key: jax.Array


class PPOPretraining(Pretraining):
    """Each step of this phase collects one rollout and trains on it."""

    name = "pretraining"

    def __init__(self, policy: FrozenPolicy, env: Environment) -> None:
        self.policy, self.env, settings = policy, env, policy.settings
        self.stride = settings.envs * settings.rollout
        self.steps = -(-settings.pretraining_steps // self.stride)
        self.env_steps = self.steps * self.stride
        self.critic = networks.MLP((settings.width, settings.width), 1, jax.nn.tanh)
        self.trainer = policy.inference.trainer

    def init(self, key: jax.Array, agent_state: PPOState) -> TrainingState:
        critic_key, trainer_key, streams_key, key = jax.random.split(key, 4)
        critic = self.critic.init(critic_key, jnp.zeros(self.policy.input_size))
        return TrainingState(
            agent=agent_state,
            critic=critic,
            optimizer_state=networks.make_clipped_adam().init((agent_state.actor, critic)),
            trainer=self.trainer.init(trainer_key),
            streams=init_streams(self.policy, agent_state, self.env, streams_key),
            returns=EpisodeReturns.init((self.policy.settings.envs,)),
            scale=Moments.init(),
            key=key,
        )

    def step(self, state: TrainingState, t: jax.Array) -> tuple[TrainingState, Diagnostics]:
        agent, settings = state.agent, state.agent.settings
        policy_key, model_key = jax.random.split(jax.random.fold_in(state.key, t))
        lr_scale = 1 - t / self.steps if settings.anneal else 1.0
        first_step = t * settings.rollout
        streams, rollout = collect_rollout(self.policy, agent, self.env, state.streams, first_step)
        transition = rollout.transition
        returns, discounted = jax.lax.scan(
            lambda returns, row: returns.add_reward(row[0], row[1], settings.gamma),
            state.returns,
            (transition.reward, transition.terminated | transition.truncated),
        )
        scale = state.scale.add_batch(discounted)
        state = state._replace(streams=streams, returns=returns, scale=scale)

        samples = self._build_samples(state, rollout)
        state, policy_metrics = self._train_policy(state, samples, lr_scale, policy_key)
        model, trainer, model_metrics = self.trainer.train_model(
            settings, agent.model, state.trainer, rollout, lr_scale, model_key
        )
        moments = agent.moments.add_batch(networks.encode_obs(self.env.spec, transition.obs))
        agent = state.agent._replace(moments=moments, model=model)
        metrics = {"reward": transition.reward.mean(), "diverged": jnp.mean(~rollout.valid)}
        if self.env.spec.horizon:
            metrics["episode_return"] = jnp.nanmean(returns.last)
        metrics |= {**policy_metrics, **model_metrics}
        return state._replace(agent=agent, trainer=trainer), metrics

    def _build_samples(self, state: TrainingState, rollout: Rollout) -> Samples:
        """Returns [steps × envs] samples with their advantages and value targets."""
        extras, step, valid = rollout.extras, rollout.transition, rollout.valid
        value = self.critic.apply(state.critic, extras.inputs)[..., 0]
        next_value = self.critic.apply(state.critic, extras.next_inputs)[..., 0]
        # Rewards are not centered: an offset changes the optimal policy if episodes can terminate.
        reward = jnp.clip(step.reward * jax.lax.rsqrt(state.scale.variance + 1e-8), -10, 10)
        step = step._replace(reward=reward)
        advantage = compute_gae(state.agent.settings, step, value, next_value, valid)
        log_prob = self.policy.actor.apply(state.agent.actor, extras.inputs).log_prob(extras.sample)
        batch = Samples(extras.inputs, extras.sample, log_prob, advantage, value + advantage, valid)
        return jax.tree.map(lambda x: x.reshape(self.stride, *x.shape[2:]), batch)

    def _train_policy(
        self, state: TrainingState, samples: Samples, lr_scale: jax.Array | float, key: jax.Array
    ) -> tuple[TrainingState, Diagnostics]:
        """Trains the actor and the critic for `epochs` passes. The metrics are means over them."""
        settings = state.agent.settings
        optimizer = networks.make_clipped_adam(lr_scale * settings.lr, _MAX_GRADIENT_NORM)

        def compute_batch_loss(params: Any, indices: jax.Array) -> tuple[jax.Array, Diagnostics]:
            (actor, critic), batch = params, jax.tree.map(lambda x: x[indices], samples)
            value = self.critic.apply(critic, batch.inputs)[:, 0]
            policy = self.policy.actor.apply(actor, batch.inputs)
            return compute_loss(settings, policy, value, batch)

        indices = jnp.tile(jnp.arange(self.stride), (settings.epochs, 1))
        indices = jax.random.permutation(key, indices, axis=1, independent=True)
        batches = indices.reshape(settings.epochs * settings.minibatches, -1)
        carry = (state.agent.actor, state.critic), state.optimizer_state
        carry, metrics = minimize_loss(compute_batch_loss, optimizer, carry, batches)
        (actor, critic), optimizer_state = carry
        agent = state.agent._replace(actor=actor)
        return state._replace(agent=agent, critic=critic, optimizer_state=optimizer_state), metrics
