"""Passes the rows of each chunk to a user's callback and to TensorBoard."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from nsbench.errors import UsageError
from nsbench.execution.listeners import RunListener, ShardProgress
from nsbench.recording.columns import BATCH_INDEX, build_table
from nsbench.utils.files import make_slug

_NOT_PLOTTED = {"env", "agent", "trial", "seed", "step", "length", "complete"}


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Up to about one second of steps of one shard, with the table rows that they completed.

    Attributes:
      phase: "stream", or the name of a pretraining phase.
      step: the number of steps that each seed of the shard has taken, over all phases.
    """

    env: str
    agent: str
    phase: str
    step: int
    curves: pd.DataFrame
    episodes: pd.DataFrame
    pretraining: pd.DataFrame
    evaluations: pd.DataFrame

    @classmethod
    def from_progress(cls, progress: ShardProgress) -> Self:
        no_rows, tables = {BATCH_INDEX: np.zeros(0, int), "step": np.zeros(0, int)}, {}
        for name in ("curves", "episodes", "pretraining", "evaluations"):
            columns = progress.rows.get(name, no_rows)
            table = build_table(columns, progress.env, progress.agent, progress.seed_keys)
            tables[name] = table.to_pandas()
        return cls(progress.env, progress.agent, progress.phase, progress.position, **tables)


def make_loggers(
    callback: Callable[[Chunk], Any] | None, tensorboard: Path | None
) -> list[RunListener]:
    """Returns a listener for each argument that is not None. `tensorboard` is a log directory."""
    loggers: list[RunListener] = [] if callback is None else [_CallbackLogger(callback)]
    if tensorboard:
        loggers.append(_TensorBoardLogger(tensorboard))
    return loggers


class _CallbackLogger(RunListener):
    def __init__(self, callback: Callable[[Chunk], Any]) -> None:
        if not callable(callback):
            raise UsageError(f"callback must be a function of one Chunk, got {callback!r}.")
        self._callback = callback

    def on_progress(self, progress: ShardProgress) -> None:
        if progress.rows:
            self._callback(Chunk.from_progress(progress))


class _TensorBoardLogger(RunListener):
    """Writes one TensorBoard run for each trial of each shard, with the means over its seeds."""

    def __init__(self, directory: Path) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise UsageError("TensorBoard is missing. Install nsbench[tensorboard].") from None
        self._directory, self._writer_class = directory, Writer
        self._writers: dict[int, dict[str, Writer]] = {}  # By shard and trial.

    def on_progress(self, progress: ShardProgress) -> None:
        writers = self._writers.setdefault(progress.shard, {})
        for table in _select_scalars(Chunk.from_progress(progress), progress.bin_steps):
            names = [name for name in table if name not in _NOT_PLOTTED]
            means = table.groupby(["trial", "step"])[names].mean()
            for (trial, step), values in zip(means.index, means.to_numpy(float), strict=True):
                if trial not in writers:
                    path = self._directory / _get_log_path(progress, trial)
                    writers[trial] = self._writer_class(str(path))
                for name, value in zip(names, values, strict=True):
                    writers[trial].add_scalar(f"{progress.env}/{name}", value, step)
        for writer in writers.values():
            writer.flush()
        if progress.position == progress.length:
            self._close_writers(progress.shard)

    def on_end(self) -> None:
        for shard in list(self._writers):
            self._close_writers(shard)

    def _close_writers(self, shard: int) -> None:
        for writer in self._writers.pop(shard).values():
            writer.close()


def _select_scalars(chunk: Chunk, bin_steps: int) -> Iterator[pd.DataFrame]:
    """Yields tables with the columns "trial", "step" and the values to plot."""
    if len(chunk.curves):
        yield chunk.curves
    if len(episodes := chunk.episodes):  # A bin gets one point, at the end of its last episode.
        bins = (episodes.step - 1) // bin_steps
        last_steps = episodes.groupby([episodes.trial, bins]).step.transform("max")
        yield episodes[["trial", "episode_return"]].assign(step=last_steps)
    if len(chunk.pretraining):
        for (phase, name), rows in chunk.pretraining.groupby(["phase", "name"]):
            yield rows[["trial", "step"]].assign(**{f"{phase}/{name}": rows.value})
    if len(chunk.evaluations):
        for regime, rows in chunk.evaluations.groupby("regime"):
            returns = {f"evaluation/regime_{regime}": rows.episode_return}
            yield rows[["trial", "step"]].assign(**returns)


def _get_log_path(progress: ShardProgress, trial: str) -> Path:
    seeds = [key.seed for key in progress.seed_keys if key.trial == trial]
    label = f"seed-{seeds[0]}" if len(seeds) == 1 else f"seeds-{seeds[0]}-{seeds[-1]}"
    return Path(*(make_slug(name, "=,") for name in (progress.env, progress.agent, trial)), label)
