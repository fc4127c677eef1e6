"""Policy Adaptation during Deployment (Hansen et al. 2021, arXiv 2007.04309)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from nsbench.agent import AGENTS, Agent, Transition, as_contextual, get_agent_name
from nsbench.agents.common.network_metrics import compute_network_metrics
from nsbench.agents.common.networks import compute_activations
from nsbench.agents.pad.pretraining import PADPretraining, PADState, PretrainingSAC
from nsbench.agents.pad.self_supervision import Adaptation
from nsbench.agents.pad.settings import PADSettings
from nsbench.agents.sac.agent import require_supported_spec
from nsbench.agents.sac.networks import Weights
from nsbench.environment import Diagnostics, Environment, Spec
from nsbench.utils.control_flow import select_tree


def _get_policy_weights(state: PADState) -> Weights:
    """Returns the adapted "trunk", and the policy's "branch" and "actor"."""
    return state.policy | {"trunk": state.adaptation.weights["trunk"]}


@AGENTS.register("frozen_pad")
class FrozenPAD(Agent):
    """An ablation of PAD: the same pretrained network, without adaptation."""

    defaults = PADSettings()
    lifelong = False
    adjustable = ("adapt_lr", "adapt_head", "crops", "restore")

    def __init__(self, spec: Spec, settings: PADSettings | None = None) -> None:
        super().__init__(spec, settings)
        require_supported_spec(spec, self.name)
        self.sac = PretrainingSAC(spec, self.settings)
        self.networks = self.sac.networks

    @property
    def learner_name(self) -> str:
        return get_agent_name(FrozenPAD)

    def init(self, key: jax.Array, settings: PADSettings) -> PADState:
        return PADState.from_sac(self.sac.init(key, settings))

    def act(self, state: PADState, obs: jax.Array, key: jax.Array) -> tuple[PADState, jax.Array]:
        inputs = jax.vmap(as_contextual)(self.networks.preprocess_obs(state.moments, obs[None]))
        weights = _get_policy_weights(state)
        features = self.networks.compute_features(weights, inputs)
        actions, _ = self.networks.sample_actions(weights["actor"], features)
        return state, actions[0]

    def update(
        self, state: PADState, transition: Transition, key: jax.Array
    ) -> tuple[PADState, Diagnostics]:
        return state, {}

    def abandon_episode(self, state: PADState) -> PADState:
        return self.discard_adaptation(state) if self.settings.restore else state

    def keep_learned(self, trained: PADState, state: PADState) -> PADState:
        """Keeps the trunk with which the next episode would start."""
        return self.abandon_episode(trained)

    def discard_adaptation(self, state: PADState) -> PADState:
        """Returns `state` with the pretrained trunk, from which each deployment starts."""
        return state._replace(adaptation=Adaptation.init(state.pretrained))

    def with_mean_action(self) -> Agent:
        return self  # It always takes the mean action.

    def measure_networks(self, state: PADState, observations: jax.Array) -> Diagnostics:
        inputs = jax.vmap(as_contextual)(self.networks.preprocess_obs(state.moments, observations))
        weights = _get_policy_weights(state)
        features = self.networks.compute_features(weights, inputs)
        activations = compute_activations(self.networks.actor, weights["actor"], features)
        return compute_network_metrics({"actor": (weights, activations)})

    def pretraining(self, env: Environment) -> Sequence[PADPretraining]:
        if not self.settings.pretraining_steps:
            return []
        return [PADPretraining(self.sac, env.unshifted() if self.settings.unshifted else env)]


@AGENTS.register("pad")
class PAD(FrozenPAD):
    """SAC, pretrained without shifts. It then adapts its encoder online, without rewards."""

    def update(
        self, state: PADState, transition: Transition, key: jax.Array
    ) -> tuple[PADState, Diagnostics]:
        keys, count = jax.random.split(key, 3), self.settings.crops if self.spec.pixels else 1
        obs, next_obs = (
            jax.vmap(as_contextual)(jnp.repeat(x[None], count, 0))
            for x in (transition.obs, transition.next_obs)
        )
        batch = transition._replace(obs=obs, next_obs=next_obs)
        batch = self.networks.preprocess_batch(state.moments, batch, keys[:2])
        adaptation, loss = self.sac.task.step(
            state.settings.adapt_lr, state.adaptation, batch, jnp.ones(count, bool), keys[2]
        )
        if not self.settings.adapt_head:
            weights = state.pretrained | {"trunk": adaptation.weights["trunk"]}
            adaptation = adaptation._replace(weights=weights)
        if self.settings.restore:
            done = transition.terminated | transition.truncated
            adaptation = select_tree(done, Adaptation.init(state.pretrained), adaptation)
        return state._replace(adaptation=adaptation), {"task_loss": loss}
