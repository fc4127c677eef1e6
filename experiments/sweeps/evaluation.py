"""The evaluations and checkpoints that a sweep adds to its reported jobs."""

import dataclasses
from collections.abc import Sequence

from nsbench.runtime.job import Job, add_checkpoints, add_evaluation, choose_default_eval_every
from nsbench.storage.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    """The keys `eval_every`, `eval_action`, `eval_steps` and `checkpoints` of a plan.

    Attributes:
      every: None if it is not set, and 0 if it is turned off.
      is_default: whether `every` comes from the suite.
    """

    every: int | None = None
    action: str = "sample"
    steps: int | None = None
    checkpoints: Sequence[int] = ()
    is_default: bool = False

    def apply_to(self, job: Job, stored: Manifest | None = None) -> Job:
        """Returns `job` with these options. A `stored` run keeps its interval over a suite's."""
        every = self.every
        if every and self.is_default:
            every = choose_default_eval_every(every, job.steps, stored)
        if every:
            job = add_evaluation(job, every, self.action, self.steps)
        return add_checkpoints(job, self.checkpoints)
