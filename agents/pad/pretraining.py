"""PAD's pretraining: an online phase of SAC that also trains the self-supervised task."""

from typing import Any, NamedTuple

import jax
import optax

from nsbench.agent import Transition
from nsbench.agents.common.episode_returns import EpisodeReturns
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.pad.self_supervision import Adaptation, SelfSupervisedTask
from nsbench.agents.pad.settings import PADSettings
from nsbench.agents.sac.agent import SAC, LearnerState, SACState, init_adam
from nsbench.agents.sac.networks import Weights
from nsbench.environment import Diagnostics, Environment, Spec
from nsbench.phase import Pretraining
from nsbench.runtime.stream import Stream, StreamState
from nsbench.utils.pytrees import declare_format_1_fields


class PretrainingSAC(SAC):
    """Its `extra` is the task's weights without the trunk, and their Adam state with the trunk."""

    metric_names = (*SAC.metric_names, "task_loss")

    def __init__(self, spec: Spec, settings: PADSettings) -> None:
        self.trunk_depth = settings.shared
        super().__init__(spec, settings)
        self.task = SelfSupervisedTask(self.networks, settings.task)

    def init(self, key: jax.Array, settings: Any) -> SACState:
        key, task_key = jax.random.split(key)
        state = super().init(key, settings)
        trunk = state.learned.weights["trunk"]
        task_weights = self.task.init(task_key, trunk)
        extra = task_weights, init_adam(task_weights | {"trunk": trunk})
        return state._replace(learned=state.learned._replace(extra=extra))

    def update_learner(
        self, settings: Any, state: LearnerState, batch: Transition, mask: jax.Array, key: jax.Array
    ) -> LearnerState:
        # Both steps start from the same trunk, so XLA computes their forward pass through it once.
        (task_weights, optimizer_state), trunk = state.extra, state.weights["trunk"]
        sac_key, task_key = jax.random.split(key)
        state = super().update_learner(settings, state, batch, mask, sac_key)
        adaptation = Adaptation(task_weights | {"trunk": trunk}, optimizer_state)
        adaptation, loss = self.task.step(settings.lr, adaptation, batch, mask, task_key)
        trunk_update = optax.tree.sub(adaptation.weights.pop("trunk"), trunk)
        weights = state.weights | {"trunk": optax.tree.add(state.weights["trunk"], trunk_update)}
        metrics = {**state.metrics, "task_loss": loss}
        return state._replace(weights=weights, extra=tuple(adaptation), metrics=metrics)


@declare_format_1_fields(adaptation="now")
class PADState(NamedTuple):
    """The result of pretraining, and the state of the online phase."""

    settings: Any
    policy: Weights  # The policy's "branch" and "actor", which are frozen in the online phase.
    moments: Moments
    pretrained: Weights  # `adaptation.weights` at the end of pretraining.
    adaptation: Adaptation

    @classmethod
    def from_sac(cls, sac: SACState) -> "PADState":
        """Returns the state in which PAD starts if pretraining ends with the state `sac`."""
        weights, (task_weights, _) = sac.learned.weights, sac.learned.extra
        pretrained = task_weights | {"trunk": weights["trunk"]}
        policy = {name: weights[name] for name in ("branch", "actor")}
        return cls(sac.settings, policy, sac.moments, pretrained, Adaptation.init(pretrained))


class PADPretrainingState(NamedTuple):
    agent: PADState  # The state in which PAD would start if pretraining ended now.
    stream: StreamState
    returns: EpisodeReturns


class PADPretraining(Pretraining):
    name = "pretraining"

    def __init__(self, sac: PretrainingSAC, env: Environment) -> None:
        self.stream = Stream(env, sac)
        self.steps = self.env_steps = sac.settings.pretraining_steps

    def init(self, key: jax.Array, agent_state: PADState) -> PADPretrainingState:
        init_key, key = jax.random.split(key)
        stream = self.stream.init(key, self.stream.agent.init(init_key, agent_state.settings))
        return PADPretrainingState(PADState.from_sac(stream.agent), stream, EpisodeReturns.init())

    def step(
        self, state: PADPretrainingState, t: jax.Array
    ) -> tuple[PADPretrainingState, Diagnostics]:
        stream, record = self.stream.step(state.stream, t)
        step = record.transition
        returns, _ = state.returns.add_reward(step.reward, step.terminated | step.truncated)
        metrics = {name: x for name, x in record.diagnostics.items() if x.ndim == 0}
        metrics |= {"reward": step.reward, "diverged": record.diverged}
        if self.stream.env.spec.horizon:
            metrics["episode_return"] = returns.last
        return PADPretrainingState(PADState.from_sac(stream.agent), stream, returns), metrics

    def get_checked_state(self, state: PADPretrainingState) -> dict[str, SACState]:
        return {"agent": state.stream.agent}
