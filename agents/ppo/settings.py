"""PPO's settings."""

import dataclasses

from nsbench.environment import MAX_STEPS
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class PPOSettings(Settings):
    pretraining_steps: int = setting(1_000_000, low=0, high=MAX_STEPS)  # It is rounded up.
    width: int = setting(128, low=1, high=8192)
    envs: int = setting(10, low=1, high=65_536)
    rollout: int = setting(200, low=1, high=65_536)  # Steps per environment and update.
    epochs: int = setting(4, low=1, high=1000)
    minibatches: int = setting(8, low=1, high=65_536)
    lr: float = setting(7e-4, low=0)
    anneal: bool = True  # Whether the learning rates decay linearly to 0.
    gamma: float = setting(0.97, low=0, high=1)
    gae_lambda: float = setting(0.9, low=0, high=1)
    clip: float = setting(0.2, low=0)
    entropy: float = setting(0.0, low=0)
    deviation: float = setting(0.6, low=1e-3)  # The initial standard deviation of an action.
    greedy: bool = False  # Whether the online phase takes the mode of the policy.
