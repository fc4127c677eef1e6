"""Converts the records of one externally driven seed into tables, and saves them."""

import collections
import time
import warnings
from typing import Any

import numpy as np
import pyarrow as pa

from nsbench.environment import MAX_STEPS
from nsbench.errors import UsageError, describe_failure
from nsbench.execution import shard_loop
from nsbench.experiments.gymnasium_adapter.external_run import ExternalRun
from nsbench.recording.recorder import RecorderOptions
from nsbench.recording.stream_recorder import StreamRecorder
from nsbench.runtime.stream import Stream
from nsbench.storage.manifest import Manifest, write_manifest
from nsbench.storage.schema import DEFAULT_TRACE_STEPS
from nsbench.storage.shard_writer import lock_shard
from nsbench.utils import files

_CHUNK_STEPS = 1_000  # It divides `AGE_BLOCK_STEPS` and `DEFAULT_TRACE_STEPS`.
_ACTIVE = np.ones(1, bool)


class SeedWriter:
    """Records one seed. It creates the seed's directory on the second step.

    Attributes:
      step_count: the number of steps taken, up to the budget.
      is_lockstep: whether another seed is stepped in lockstep. Set it before the second step.
      is_closed: whether it has stopped recording.
    """

    _manifest: Manifest
    _recorder: StreamRecorder

    def __init__(self, run: ExternalRun, seed: int) -> None:
        self.run, self.seed, self.step_count = run, seed, 0
        self.is_lockstep = self.is_closed = self._has_directory = False
        self._rows: list[np.ndarray] = []
        self._failure: dict[str, Any] | None = None
        # Without a budget, any step may be among the last. Their trace is held until the end.
        self._holds_trace = not (run.steps or run.trace)
        max_chunks = DEFAULT_TRACE_STEPS // _CHUNK_STEPS + 1
        self._trace: collections.deque[pa.Table] = collections.deque(maxlen=max_chunks)

    def add_step(self, row: np.ndarray) -> None:
        """Records a step. Steps beyond the budget are ignored."""
        if self.is_closed:
            if self.step_count == self.run.steps:
                return
            raise UsageError(
                f"the recording of seed {self.seed} has ended after {self.step_count:,} steps. "
                "Call reset() with a new seed."
            )
        if self.step_count == 1 or len(self._rows) == _CHUNK_STEPS:
            # After an exception the recorder may hold part of a chunk, and must not be saved.
            self.is_closed = True
            if self._has_directory:
                self._record_chunk()
            else:
                self._create_directory()
            self.is_closed = False
        self._rows.append(row)
        self.step_count += 1
        if self.step_count == self.run.steps:
            self.close()

    def close(self, is_interrupted: bool = False, extend_probe: bool = True) -> None:
        """Saves the remaining steps. Without a budget, the run finishes unless `is_interrupted`."""
        if self.is_closed or not self.step_count:
            return
        self.is_closed = True
        if not self._has_directory:
            self._create_directory()
        self._add_rows()
        self._save(is_last_step=not is_interrupted)
        if not self.run.steps and extend_probe:
            self.run.store_probe(self.seed, self.step_count)
        if self.step_count < self._manifest.steps:
            budget = f" of {self.run.steps:,}" if self.run.steps else ""
            self._warn(f"stopped after {self.step_count:,}{budget} steps, and is unfinished.")
        elif other := self.run.find_other_length(self.seed, self.step_count):
            self._warn(
                f"has {self.step_count:,} steps and seed {other.seeds[0]} has {other.steps:,}, so "
                "a report does not pool them. Pass the same steps to to_gymnasium for every seed."
            )

    def _create_directory(self) -> None:
        self._manifest = manifest = self.run.create_directory(self.seed, self.is_lockstep)
        start, stop = (0, MAX_STEPS) if self._holds_trace else manifest.trace_window
        options = RecorderOptions(
            manifest.env, manifest.agent, manifest.bin_steps, (start, stop), manifest.shards[0]
        )
        assert self.run.compiled.recorded_env
        self._recorded_env = self.run.compiled.recorded_env
        self._recorder = StreamRecorder(options, self._recorded_env.layout)
        self._recorder.add_chunk(0, 0, (), _ACTIVE)  # Creates the columns.
        self._has_directory = True
        self._start_time = self._save_time = time.monotonic()

    def _record_chunk(self) -> None:
        self._add_rows()
        if time.monotonic() > self._save_time + shard_loop.SAVE_SECONDS:
            self._save(is_last_step=False)

    def _add_rows(self) -> None:
        """Passes the buffered steps to the recorder. As in a run, a non-finite action fails."""
        rows, self._rows = self._rows, []
        if self._failure:
            return
        first = self.step_count - len(rows)
        blocks, valid_count = self._recorded_env.make_blocks(rows)
        if valid_count:
            self._recorder.add_chunk(first, valid_count, blocks, _ACTIVE)
        if self._holds_trace:
            self._trace.append(self._recorder.pop_table("trace"))
        if valid_count < len(rows):
            self._failure = {"phase": Stream.name, "step": first + valid_count, "field": "action"}
            warnings.warn(describe_failure(self.seed, **self._failure), stacklevel=1)

    def _save(self, is_last_step: bool) -> None:
        directory, recorder = self.run.get_directory(self.seed), self._recorder
        if not self.run.steps:  # A run that may continue is at least one step longer.
            self._manifest = self._manifest.with_steps(self.step_count + (not is_last_step))
            with files.report_write_errors(directory):
                write_manifest(directory, self._manifest)
        tables = recorder.pop_tables()
        if self._holds_trace and is_last_step:
            tables["trace"] = pa.concat_tables(self._trace)
        record = {"steps": int(recorder.step_counts[0]), "diverged": int(recorder.diverged[0])}
        progress = {
            "position": self.step_count,
            "lives": [record | {"failure": self._failure}],
            "timed": [self.step_count, time.monotonic() - self._start_time],
        }
        with lock_shard(directory, self._manifest, 0) as writer:
            writer.write_save(progress, tables, {})
        self._save_time = time.monotonic()

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.run.get_directory(self.seed)} {message}", stacklevel=1)
