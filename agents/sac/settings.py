"""SAC's settings."""

import dataclasses

from nsbench.environment import MAX_STEPS
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class SACSettings(Settings):
    """`convs` and the settings after it configure the image encoder."""

    width: int = setting(256, low=1, high=8192)
    lr: float = setting(1e-3, low=0)
    gamma: float = setting(0.99, low=0, high=1)
    tau: float = setting(0.01, low=0, high=1)  # The Polyak averaging rate of the target critics.
    temperature: float = setting(0.1, low=1e-8)  # The initial value.
    batch: int = setting(128, low=1, high=65_536)
    warmup: int = setting(1000, low=1, high=MAX_STEPS)  # Random steps before learning starts.
    every: int = setting(1, low=1, high=10**6)  # Environment steps per gradient step.
    replay: int = setting(100_000, low=64, high=10**8)  # The maximum capacity in steps.
    replay_mb: int = setting(256, low=1, high=65_536)  # The maximum size of stored observations.
    convs: int = setting(2, low=1, high=64)
    kernel: int = setting(4, low=1, high=16)  # For the first convolution. The others use 3.
    stride: int = setting(4, low=1, high=16)  # For the first convolution. The others use 1.
    filters: int = setting(16, low=1, high=1024)
    features: int = setting(50, low=2, high=8192)
    margin: int = setting(4, low=0, high=511)  # The pixels that cropping removes from each axis.
