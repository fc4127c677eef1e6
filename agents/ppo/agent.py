"""Proximal Policy Optimization (Schulman et al. 2017, arXiv 1707.06347)."""

from collections.abc import Collection, Sequence
from typing import Any

from nsbench.agent import AGENTS
from nsbench.agents.common.networks import get_obs_size
from nsbench.agents.ppo.base import FrozenPolicy
from nsbench.agents.ppo.networks import Actor
from nsbench.agents.ppo.settings import PPOSettings
from nsbench.agents.ppo.training import PPOPretraining
from nsbench.environment import Environment, Spec
from nsbench.errors import UsageError

_MAX_ROLLOUT_FLOATS = 2**28


@AGENTS.register("ppo")
class PPO(FrozenPolicy):
    """Context-free PPO. It pretrains on copies of the scenario and is then frozen."""

    defaults = PPOSettings()
    adjustable: Collection[str] = ("greedy",)

    def __init__(self, spec: Spec, settings: Any = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        self.actor = Actor(spec, self.settings.width)
        if len(spec.obs_shape) != 1:
            raise UsageError(f"{self.name} requires vector observations, got {spec.obs_shape}.")
        count, minibatches = self.settings.envs * self.settings.rollout, self.settings.minibatches
        if count % minibatches or count < 2 * minibatches:
            raise UsageError(
                f"envs × rollout = {count:,} steps cannot be split into {minibatches:,} equal "
                "minibatches of at least 2 steps."
            )
        if (size := count * (get_obs_size(spec) + self.settings.width)) > _MAX_ROLLOUT_FLOATS:
            raise UsageError(
                "envs × rollout × (width + observation size) must be at most "
                f"{_MAX_ROLLOUT_FLOATS:,}, got {size:,}."
            )

    def pretraining(self, env: Environment) -> Sequence[PPOPretraining]:
        return [PPOPretraining(self, env)] if self.settings.pretraining_steps else []
