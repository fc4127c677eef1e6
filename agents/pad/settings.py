"""PAD's settings."""

import dataclasses

from nsbench.agents.sac.settings import SACSettings
from nsbench.environment import MAX_STEPS
from nsbench.settings import setting


@dataclasses.dataclass(frozen=True)
class PADSettings(SACSettings):
    pretraining_steps: int = setting(20_000, low=0, high=MAX_STEPS)
    unshifted: bool = True  # Whether to pretrain on the task without factors, not on the scenario.
    task: str = "inverse"  # The self-supervised task: "inverse" (dynamics) or "rotation".
    shared: int = setting(2, low=1, high=64)  # The layers that the policy and the task share.
    adapt_lr: float = setting(1e-3, low=0)
    adapt_head: bool = True  # Whether the task's own layers adapt in addition to the trunk.
    crops: int = setting(32, low=1, high=4096)  # Random crops per adaptation step.
    restore: bool = True  # Whether each episode starts from the pretrained weights.
