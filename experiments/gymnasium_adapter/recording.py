"""Enforces that what is stepped through an adapter is a run, on the schedule of its seed."""

import os
import sys
import weakref
from typing import Any

import numpy as np

from nsbench.errors import UsageError
from nsbench.experiments.gymnasium_adapter.external_run import ExternalRun
from nsbench.experiments.gymnasium_adapter.seed_writer import SeedWriter
from nsbench.runtime.job import MAX_SEED
from nsbench.storage.sweep_index import FIRST_REPORTED_SEED
from nsbench.utils.validation import require_integer

# By `ExternalRun.path_prefix`, the writer that has most recently taken its first step.
_latest_writers: weakref.WeakValueDictionary[Any, SeedWriter] = weakref.WeakValueDictionary()


class Recording:
    """Records the seeds of one environment or sub-environment, one after the other."""

    def __init__(self, run: ExternalRun) -> None:
        self._run = run
        self._writer: SeedWriter | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self._writer and self._writer.step_count:
            raise UsageError("an environment with out cannot be copied after its first step.")
        return vars(self)

    def check_reset(self, seed: int | None, is_mid_episode: bool) -> None:
        """Raises UsageError if `reset(seed=seed)` would depart from the seed's schedule."""
        writer = self._writer
        is_active = writer is not None and writer.step_count > 0 and not writer.is_closed
        if seed is not None:
            if writer and is_active:
                raise UsageError(
                    f"reset(seed={seed}) would restart the schedule after {writer.step_count:,} "
                    f"recorded steps of seed {writer.seed}. Pass a seed only to the first reset(), "
                    "or call close() before the next seed."
                )
            self._run.check_unused(require_integer("seed", seed, 0, MAX_SEED))
        elif writer is None:
            raise UsageError(
                "with out, the first reset() requires a seed, which selects the schedule. "
                f"The suites' seeds start at {FIRST_REPORTED_SEED}."
            )
        elif is_active and is_mid_episode:
            raise UsageError(
                f"reset() during an episode would make seed {writer.seed} incomparable with other "
                "runs. Evaluate and check an environment without out, and limit episodes with the "
                "scenario's horizon."
            )

    def start_seed(self, seed: int) -> None:
        """Records the following steps as `seed`, which `check_reset` has accepted."""
        self._writer = SeedWriter(self._run, seed)

    def add_step(self, row: np.ndarray) -> None:
        writer = self._writer
        assert writer
        if not writer.step_count:
            previous = _latest_writers.get(self._run.path_prefix)
            if previous and previous.step_count == 1 and not previous.is_closed:
                previous.is_lockstep = writer.is_lockstep = True
            _latest_writers[self._run.path_prefix] = writer
            weakref.finalize(self, _close_abandoned, writer, os.getpid())
        writer.add_step(row)

    def close(self) -> None:
        if self._writer:
            self._writer.close(is_interrupted=_is_failure(sys.exception()))


def _close_abandoned(writer: SeedWriter, process_id: int) -> None:
    """Closes the writer of an environment that is garbage collected, or is open at exit."""
    if os.getpid() == process_id:  # A forked process has a copy of the writer.
        # An interactive session continues after an exception, and keeps it in `last_value`.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        # A probe needs a thread, which cannot start at exit.
        writer.close(is_interrupted=_is_failure(uncaught), extend_probe=False)


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):  # A SIGTERM handler usually exits with a nonzero status.
        return bool(error.code)
    return isinstance(error, Exception | KeyboardInterrupt)
