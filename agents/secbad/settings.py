"""The settings of SeCBAD, and of its ablation without segmentation."""

import dataclasses

from nsbench.agents.ppo.settings import PPOSettings
from nsbench.settings import setting


@dataclasses.dataclass(frozen=True)
class VariBADSettings(PPOSettings):
    hint: bool = True  # Whether pretraining decodes the hint, which is a privilege.
    decode_states: bool = True
    latents: int = setting(5, low=1, high=1024)
    recurrent: int = setting(128, low=1, high=4096)  # The size of the GRU's state.
    model_lr: float = setting(1e-3, low=0)
    kl_weight: float = setting(0.1, low=0)
    noise: float = setting(0.1, low=1e-3)  # The decoders' minimum standard deviation.
    replay: int = setting(8, low=1, high=10_000)  # The number of stored rollouts.
    model_updates: int = setting(4, low=1, high=1000)  # Gradient steps per rollout.
    model_batch: int = setting(2, low=1, high=4096)  # Subsequences of `rollout` steps.
    decodes: int = setting(4, low=1, high=256)  # Decoded transitions per belief.


@dataclasses.dataclass(frozen=True)
class SeCBADSettings(VariBADSettings):
    boundaries: bool = True  # Whether pretraining gets the true boundaries, which is a privilege.
    hazard: float = setting(0.01, low=1e-9, high=0.5)  # The prior, which true boundaries update.
    candidates: int = setting(16, low=2, high=4096)
    draws: int = setting(4, low=1, high=256)  # Context samples per likelihood estimate.
    mixture: bool = False  # Whether the belief averages over ages, or uses the most probable.


@dataclasses.dataclass(frozen=True)
class HintSeCBADSettings(SeCBADSettings):
    boundaries: bool = False  # It must be false, and `hint` must be true.
