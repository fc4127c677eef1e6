"""SeCBAD, and its ablation without segmentation."""

from collections.abc import Sequence
from typing import Any

from nsbench.agent import AGENTS, get_agent_name
from nsbench.agents.common.networks import get_obs_size
from nsbench.agents.ppo.agent import PPO
from nsbench.agents.ppo.training import PPOPretraining
from nsbench.agents.secbad.inference import (
    EpisodeInference,
    HintPretrainedInference,
    InferredBoundaryInference,
)
from nsbench.agents.secbad.settings import HintSeCBADSettings, SeCBADSettings, VariBADSettings
from nsbench.environment import Environment, Spec
from nsbench.errors import UsageError

_MAX_REPLAY_FLOATS = 2**29
_PRIVILEGE_NAMES = {"hint": "hint in pretraining", "regime": "boundaries in pretraining"}


@AGENTS.register("varibad")
class VariBAD(PPO):
    """SeCBAD without segmentation: its belief covers the whole episode, as in VariBAD."""

    defaults = VariBADSettings()
    inference_class: type[EpisodeInference] = EpisodeInference

    def __init__(self, spec: Spec, settings: Any = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        settings = self.settings
        size = settings.replay * settings.envs * settings.rollout * 3 * get_obs_size(spec)
        if size > _MAX_REPLAY_FLOATS:
            raise UsageError(
                f"replay={settings.replay:,} would store {size:,} floats per seed, which exceeds "
                f"the limit of {_MAX_REPLAY_FLOATS:,}."
            )
        self.inference = self.inference_class(spec, settings)
        if settings.pretraining_steps:
            privileges = self.inference.get_pretraining_inference().privileges
            self.privileges |= {_PRIVILEGE_NAMES[name] for name in privileges}

    @property
    def learner_name(self) -> str:
        return get_agent_name(PPO)


@AGENTS.register("secbad")
class SeCBAD(VariBAD):
    """Pretrained PPO, given a belief about the context of the inferred current segment."""

    defaults = SeCBADSettings()
    adjustable = ("greedy", "draws", "mixture", "hazard")
    inference_class = InferredBoundaryInference


@AGENTS.register("secbad_hint")
class HintSeCBAD(SeCBAD):
    """SeCBAD as its paper trains it: pretraining infers the segment boundaries from the hint."""

    defaults = HintSeCBADSettings()
    inference_class = HintPretrainedInference

    def __init__(self, spec: Spec, settings: Any = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        if self.settings.boundaries or not self.settings.hint:
            raise UsageError(
                f"{self.name} requires hint=true and boundaries=false. Otherwise, use secbad."
            )

    def pretraining(self, env: Environment) -> Sequence[PPOPretraining]:
        if self.settings.pretraining_steps and not env.spec.hint_size:
            raise UsageError(f"{self.name} requires a hint, and {env.name} has no context.")
        return super().pretraining(env)
