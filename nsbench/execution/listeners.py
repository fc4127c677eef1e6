"""The events of a run, and the interface that receives them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nsbench.recording.columns import Columns
from nsbench.runtime.job import SeedRunKey
from nsbench.runtime.profiling import Timings


class InitialProgress(NamedTuple):
    """The state of all shards before the workers start.

    Attributes:
      seed_counts: the number of seed runs in each shard.
      positions: the saved position of each shard.
      lengths: the final position of each shard.
      worker_count: the number of workers.
      platform: the platform of a standalone run, or "any" for a sweep.
    """

    seed_counts: Sequence[int]
    positions: Sequence[int]
    lengths: Sequence[int]
    worker_count: int
    platform: str


class ShardProgress(NamedTuple):
    """The state of one shard after a chunk.

    Attributes:
      shard: its index in the sequences of `InitialProgress`.
      position: the number of steps taken, over all phases.
      length: the final position.
      reward: the mean reward of the chunk, or NaN if the phase records none.
      rows: the result of `Recorder.pop_latest_rows`.
      failures: a message for each seed run that has failed.
      timings: the cumulative timings of the worker's process.
      save_seconds: the cumulative seconds for which saves have paused this shard.
    """

    env: str
    agent: str
    shard: int
    seed_keys: Sequence[SeedRunKey]
    position: int
    length: int
    bin_steps: int
    phase: str
    reward: float
    rows: Mapping[str, Columns]
    failures: list[str]
    timings: Timings
    save_seconds: float


class RunListener:
    """Receives the events of a run, one call at a time. The default methods do nothing."""

    def on_start(self, progress: InitialProgress) -> None:
        """Is called before the workers start."""

    def on_progress(self, progress: ShardProgress) -> None:
        """Is called after each chunk, from the thread of its worker."""

    def on_end(self) -> None:
        """Is called after the workers have stopped, also after an error."""
