"""`status.json`, the commit record of a shard."""

import dataclasses
from pathlib import Path
from typing import Any

from nsbench.storage.schema import TABLE_SCHEMAS
from nsbench.utils import files

STATUS_NAME = "status.json"


@dataclasses.dataclass(frozen=True)
class Save:
    """One committed state of a shard. The field names are keys of `status.json`.

    Attributes:
      position: the number of steps taken, over all phases.
      length: the final position requested at the time. It determines the traced steps.
      lives: for each seed, its "steps", its count of "diverged" steps, and its "failure".
      timed: the number of steps that were timed, and their duration in seconds.
      frames: the names of the Parquet files of each table.
      checksums: SHA-256 digests by path relative to the run's directory. Format 1 has none.
      kept_positions: the earlier positions whose checkpoints are kept.
    """

    position: int = 0
    length: int | None = None
    lives: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    timed: list[float] = dataclasses.field(default_factory=lambda: [0.0, 0.0])
    frames: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    kept_positions: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class ShardStatus:
    """The saves of a shard.

    Attributes:
      latest: the save from which the shard resumes.
      finished: during an extension, the save at `Manifest.finished_steps`.
    """

    latest: Save = Save()
    finished: Save | None = None

    @property
    def saves(self) -> list[Save]:
        return [self.latest, self.finished] if self.finished else [self.latest]

    def find_save(self, position: int) -> Save | None:
        """Returns the save at `position`, if there is one."""
        return next((save for save in self.saves if save.position == position), None)


def read_status(path: Path, require_checksum: bool) -> ShardStatus:
    """Returns the status in the file `path`. Raises RunError if it is damaged."""
    data = files.read_json(path, require_checksum)
    with files.report_parse_errors(path):
        if unknown := data["frames"].keys() - TABLE_SCHEMAS.keys():  # Format 1 has no checksum.
            raise ValueError(f"it lists the unknown table {min(unknown)!r}.")
        finished = data.pop("finished", None)
        return ShardStatus(Save(**data), finished and Save(**finished))


def write_status(path: Path, status: ShardStatus) -> None:
    """Atomically replaces the file `path`, which commits a save."""
    finished = status.finished and vars(status.finished)
    files.write_json(path, {**vars(status.latest), "finished": finished})
