"""Runs one shard to its end, and saves it periodically."""

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from nsbench.errors import RunError, describe_failure
from nsbench.execution.listeners import ShardProgress
from nsbench.runtime import hardware, profiling
from nsbench.runtime.program import Program
from nsbench.runtime.shard import Shard
from nsbench.storage.manifest import read_manifest
from nsbench.storage.shard_writer import ShardWriter, lock_shard
from nsbench.utils import pytrees
from nsbench.utils.task_queue import TaskQueue

SAVE_SECONDS = 20.0
_QUICK_SAVE_SECONDS = 2.0  # A slower save, as of a replay buffer, lengthens the save interval.
_MAX_TRACE_BYTES = 2**26  # Above this size, buffered trace rows are written before the next save.
_MAX_PENDING_WRITES = 6  # Covers the chunks that finish while a large checkpoint is written.

ProgressCallback = Callable[[ShardProgress], None]


def run_shard(
    program: Program,
    directory: Path,
    index: int,
    device: Any,
    on_progress: ProgressCallback,
    is_stopping: Callable[[], bool],
) -> None:
    """Runs a shard from its last save to its end.

    On an accelerator, one thread records each chunk and calls `on_progress`, and another writes
    the files, while the next chunk runs. A CPU worker has one core, and does both in sequence.

    Args:
      program: the traced job.
      directory: the run directory, which has been claimed for the job.
      index: the index of the shard.
      device: the JAX device.
      on_progress: is called after each chunk.
      is_stopping: is polled after each chunk. If it returns True, the shard saves and stops.
    """
    seed_keys = program.job.seed_keys[index * program.width : (index + 1) * program.width]
    overlap = should_overlap(device)
    if (manifest := read_manifest(directory)) is None:
        raise RunError(f"the run in {directory} has been deleted.")
    with (
        hardware.report_out_of_memory(),
        lock_shard(directory, manifest, index) as writer,
        TaskQueue(_MAX_PENDING_WRITES if overlap else 0) as write_queue,
        TaskQueue(3 if overlap else 0) as record_queue,  # Each chunk submits three tasks.
    ):
        shard = Shard(program, seed_keys, device, record_queue, manifest.checkpoint_positions)
        if writer.position:
            writer.verify_tables()
            shard.restore_checkpoint(vars(writer.save), writer.read_checkpoint())
        saver = _Saver(writer, write_queue)

        def publish_chunk(shard_copy: Shard, save_seconds: float) -> None:
            on_progress(_get_progress(shard_copy, index, save_seconds))

        should_stop, save_seconds = is_stopping(), 0.0
        while not (shard.done or should_stop):
            shard.run_chunk()
            shard_copy = shard.copy_progress()
            record_queue.submit(publish_chunk, shard_copy, save_seconds)
            should_stop, start_time = is_stopping(), time.monotonic()
            record_queue.submit(saver.save_if_due, shard_copy, should_stop)
            save_seconds += 0 if overlap else time.monotonic() - start_time
            write_queue.raise_if_failed()


def should_overlap(device: Any) -> bool:
    """Returns whether the host is idle while `device` runs a chunk."""
    return device.platform != "cpu"


class _Saver:
    """Decides when a shard is saved, and submits the writes to `queue`."""

    def __init__(self, writer: ShardWriter, queue: TaskQueue) -> None:
        self._writer, self._queue, self._saved_position = writer, queue, writer.position
        self._next_save_time = time.monotonic() + SAVE_SECONDS

    def save_if_due(self, shard: Shard, force: bool) -> None:
        """Saves `shard`, whose recorder must have reached `shard.position`."""
        is_required = shard.position in (shard.stage.stop, *shard.checkpoint_positions)
        is_due = is_required or time.monotonic() > self._next_save_time
        if (force or is_due) and shard.position > self._saved_position:
            # Each pending save holds a copy of the state, so the timer waits for this one.
            self._saved_position, self._next_save_time = shard.position, math.inf
            tables = shard.recorder.pop_tables()
            self._queue.submit(self._write_save, shard.get_status(), tables, shard.get_checkpoint())
        elif shard.recorder.get_trace_bytes() > _MAX_TRACE_BYTES:
            table = shard.recorder.pop_table("trace")
            self._queue.submit(self._writer.stage_rows, "trace", shard.position, table)

    def _write_save(
        self, status: dict[str, Any], tables: dict[str, pa.Table], checkpoint: dict[str, Any]
    ) -> None:
        start_time = time.monotonic()
        checkpoint["state"] = pytrees.to_arrays(checkpoint["state"])  # Releases the device's copy.
        self._writer.write_save(status, tables, checkpoint)
        now = time.monotonic()
        self._next_save_time = now + SAVE_SECONDS * max((now - start_time) / _QUICK_SAVE_SECONDS, 1)


def _get_progress(shard: Shard, index: int, save_seconds: float) -> ShardProgress:
    job, failures = shard.program.job, zip(shard.seed_keys, shard.failures, strict=True)
    return ShardProgress(
        env=job.env.name,
        agent=job.agent.name,
        shard=index,
        seed_keys=shard.seed_keys,
        position=shard.position,
        length=shard.program.length,
        bin_steps=job.bin_steps,
        phase=shard.stage.phase.name,
        reward=shard.recorder.reward,
        rows=shard.recorder.pop_latest_rows(),
        failures=[describe_failure(key.seed, **failure) for key, failure in failures if failure],
        timings=copy.copy(profiling.TIMINGS),
        save_seconds=save_seconds,
    )
