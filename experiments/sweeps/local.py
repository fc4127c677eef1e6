"""Runs the shards of a sweep on the current machine, which may be a node of a cluster."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nsbench.execution.executor import run_requests
from nsbench.execution.listeners import RunListener
from nsbench.execution.loggers import Chunk, make_loggers
from nsbench.execution.progress import ProgressDisplay
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.baselines.jobs import BaselineAgent, run_baseline_requests
from nsbench.experiments.formatting import format_count
from nsbench.storage.sweep_index import BASELINES, record_failure
from nsbench.utils.files import report_write_errors


@dataclasses.dataclass(frozen=True)
class LogOptions:
    """The arguments of `sweep` that select its progress display and its loggers."""

    progress: bool
    callback: Callable[[Chunk], object] | None
    tensorboard_directory: Path | None

    def make_listeners(self, title: str) -> list[RunListener]:
        """Returns the loggers, after a progress display with `title` if `progress` is set."""
        loggers = make_loggers(self.callback, self.tensorboard_directory)
        return [ProgressDisplay(title), *loggers] if self.progress else [*loggers]

    def log_message(self, message: str) -> None:
        """Prints a non-empty `message` to standard error if `progress` is set."""
        if self.progress and message:
            print(message, file=sys.stderr)


def run_locally(
    directory: Path,
    requests: Sequence[ShardRequest],
    worker_limit: int | None,
    log: LogOptions,
    is_stopping: Callable[[], bool] = lambda: False,
) -> int:
    """Runs shards of a sweep, and records their failures in its directory.

    Args:
      directory: the sweep's directory.
      requests: the shards to run.
      worker_limit: the maximum number of CPU workers and of GPUs, or None for the default.
      log: selects the progress display and the loggers.
      is_stopping: is polled. When it returns True, all shards are saved and stopped.

    Returns:
      The number of shards that failed.
    """
    errors = []

    def on_failure(request: ShardRequest, shard: int, error: str) -> None:
        errors.append(error)
        job = request.job
        log.log_message(f"{job.agent.name} on {job.env.name} has failed: {error.splitlines()[0]}")
        with report_write_errors(directory):
            record_failure(directory, request.path, shard, error)

    baselines = [x for x in requests if x.shards and isinstance(x.job.agent, BaselineAgent)]
    others = [x for x in requests if x.shards and not isinstance(x.job.agent, BaselineAgent)]
    if baselines:  # They run first, so that a report of an unfinished sweep has them.
        listeners = log.make_listeners(BASELINES)
        run_baseline_requests(baselines, worker_limit, listeners, on_failure, is_stopping)
    if others and not is_stopping():
        listeners = log.make_listeners(format_count(len(others), "job"))
        run_requests(others, worker_limit, listeners, on_failure, is_stopping)
    return len(errors)
