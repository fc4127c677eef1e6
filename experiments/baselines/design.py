"""The stratified sample of episodes that replaces a full-length run of a baseline."""

import dataclasses

import numpy as np

from nsbench.analysis import scores

_MIN_WINDOWS = 25
_MIN_SAMPLE_STEPS, _MAX_SAMPLE_STEPS = 20_000, 250_000
_SAMPLE_DIVISOR = 10
# Skipping an episode costs one reset, so shorter episodes save little.
_MIN_HORIZON = 20
# A window's last horizon only finishes episodes, so that long ones are not under-represented.
_TERMINATING_WINDOW_HORIZONS = 3


@dataclasses.dataclass(frozen=True)
class SampleDesign:
    """One window of consecutive steps in each stratum of a run.

    Attributes:
      steps: the length of the run that is estimated.
      horizon: the time limit of an episode. Strata and windows start at its multiples.
      can_terminate: whether an episode can end before `horizon`.
      window_count: a multiple of 5, so that the last fifth of the run has its own strata.
    """

    steps: int
    horizon: int
    can_terminate: bool
    window_count: int

    @property
    def window_steps(self) -> int:
        return self.horizon * (_TERMINATING_WINDOW_HORIZONS if self.can_terminate else 1)

    @property
    def sample_steps(self) -> int:
        return self.window_count * self.window_steps

    @property
    def first_final_window(self) -> int:
        return 4 * self.window_count // 5

    @property
    def edges(self) -> np.ndarray:
        """The boundaries of the strata in horizons, with shape [window_count + 1]."""
        split, stop = scores.get_final_start(self.steps) // self.horizon, self.steps // self.horizon
        knots = [0, self.first_final_window, self.window_count]
        return np.interp(np.arange(self.window_count + 1), knots, [0, split, stop]).astype(np.int32)


def design_sample(steps: int, horizon: int, can_terminate: bool) -> SampleDesign | None:
    """Returns the sample for a run of `steps` steps, or None if it would save less than half."""
    design = SampleDesign(steps, horizon, can_terminate, _MIN_WINDOWS)
    target_steps = min(max(steps // _SAMPLE_DIVISOR, _MIN_SAMPLE_STEPS), _MAX_SAMPLE_STEPS)
    window_count = max(target_steps // design.window_steps // 5 * 5, _MIN_WINDOWS)
    design = dataclasses.replace(design, window_count=window_count)
    return design if horizon >= _MIN_HORIZON and 2 * design.sample_steps <= steps else None
