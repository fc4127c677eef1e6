"""A request to run some shards of a job, and its checks against the stored runs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from nsbench.errors import UsageError, describe_error
from nsbench.execution.job_manifest import add_program_fields, build_manifest
from nsbench.runtime.job import Job
from nsbench.runtime.program import Program
from nsbench.runtime.shard import trace_program
from nsbench.storage import run_directory
from nsbench.storage.compatibility import find_trial_difference
from nsbench.storage.manifest import Manifest, read_manifest
from nsbench.storage.stored_run import StoredRun
from nsbench.utils import user_modules


@dataclasses.dataclass(frozen=True)
class ShardRequest:
    """A request to run some shards of a job.

    Attributes:
      path: the run directory.
      width: the number of seed runs in a shard.
      shards: the indices of the shards to run.
      siblings: the runs with other seeds of the job's trials. They must have the same code.
      standalone: whether the job is outside any sweep. Its directory is then locked for the whole
        run, and its imported files must not have changed.
      needs_probe: False for a run that no report compares, such as a baseline job.
    """

    job: Job
    path: Path
    width: int
    platform: str
    shards: Sequence[int]
    siblings: Sequence[Path] = ()
    standalone: bool = False
    needs_probe: bool = True
    # Holds the program between `check_code` and `pop_program`.
    _programs: list[Program] = dataclasses.field(default_factory=list, init=False, compare=False)

    def without_finished_shards(self) -> "ShardRequest":
        """Returns a copy with only the unfinished shards. Raises RunError if a file is missing."""
        if not (run := StoredRun.open(self.path, self.job.steps)):
            return self
        stores = [run.open_shard(shard) for shard in self.shards]
        for store in stores:
            store.check_files_exist()
        return dataclasses.replace(self, shards=[x.index for x in stores if not x.is_finished])

    def build_manifest(self, device: str | None = None) -> tuple[Manifest, dict[str, bytes]]:
        """Returns the manifest before tracing, and the source files to store.

        Adding an agent to a sweep changes the imported files, so a sweep compares only the
        traced program.
        """
        stored = None if self.standalone else read_manifest(self.path)
        imported = {} if stored else user_modules.get_imported_sources()
        sources = {**self.job.env.sources, **imported}
        manifest = build_manifest(self.job, self.width, self.platform, device, sources)
        if stored:
            manifest = dataclasses.replace(manifest, sources=stored.sources | manifest.sources)
        return manifest, sources

    def check_code(self) -> None:
        """Raises UsageError if the traced job differs from its stored run or from a sibling."""
        if any(map(read_manifest, [self.path, *self.siblings])):
            try:
                program = self.pop_program()
            except Exception as error:
                cause = describe_error(error).splitlines()[0]
                raise UsageError(f"the job in {self.path} no longer traces: {cause}") from error
            self.check_stored_runs(add_program_fields(self.build_manifest()[0], program))
            if self.shards:
                self._programs.append(program)

    def pop_program(self) -> Program:
        """Returns and releases the program that `check_code` traced, or else traces the job."""
        if self._programs:
            return self._programs.pop()
        return trace_program(self.job, self.width, self.platform)

    def check_stored_runs(self, manifest: Manifest) -> None:
        """Raises UsageError if `manifest` conflicts with the stored run or with a sibling."""
        run_directory.check_resumable(StoredRun.open(self.path), manifest)
        for path in self.siblings:
            if (other := read_manifest(path)) and (key := find_trial_difference(other, manifest)):
                raise UsageError(
                    f"{path} contains other seeds of this job, and the {key} has changed. "
                    "Choose another directory."
                )
