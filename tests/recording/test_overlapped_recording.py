"""Recording and saving on background threads, as on a GPU."""

import errno
import os
import threading

import pandas as pd
import pytest
from support import Counter, CounterSettings, assert_same_results

import nsbench
from nsbench.execution import shard_loop
from nsbench.execution.job_manifest import build_manifest
from nsbench.recording import record_buffer
from nsbench.runtime import hardware
from nsbench.runtime.job import make_job
from nsbench.runtime.program import Program
from nsbench.runtime.shard import Shard
from nsbench.storage import schema, shard_writer
from nsbench.storage.manifest import write_manifest
from nsbench.storage.stored_run import StoredRun

pytestmark = [
    pytest.mark.xdist_group("overlapped_recording"),
    pytest.mark.filterwarnings("ignore:.*failed"),
]

ENV = nsbench.make_env("point-goal")
AGENT = Counter(ENV.spec, CounterSettings(nan_at=100))
SEED_COUNT, STEPS, TRACE_STEPS = 6, 720, 600  # An extension moves the trace's window.
TIMEOUT_SECONDS = 60


def run_counter(steps=STEPS, **options):
    return nsbench.run(ENV, AGENT, seeds=SEED_COUNT, steps=steps, workers=0, **options)


@pytest.fixture(scope="module", autouse=True)
def single_shard():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "choose_shard_width", lambda seeds, *_: seeds)
        patch.setattr(schema, "DEFAULT_TRACE_STEPS", TRACE_STEPS)
        yield


@pytest.fixture(scope="module")
def sequential_results(single_shard):
    results = run_counter()
    assert 0 < results.lives.failed.sum() < SEED_COUNT
    return results


@pytest.fixture(autouse=True)
def gpu_code_paths(monkeypatch):
    """Enables the background threads, and scales down the sizes that 1,024 seeds exceed."""
    monkeypatch.setattr(shard_loop, "should_overlap", lambda device: True)
    monkeypatch.setattr(shard_loop, "_MAX_TRACE_BYTES", 0)
    monkeypatch.setattr(shard_writer, "_MAX_MERGED_TRACE_BYTES", 0)
    monkeypatch.setattr(record_buffer, "_MAX_CHUNK_BYTES", 50_000)
    monkeypatch.setattr(record_buffer, "_TRANSFER_BYTES", 5000)
    monkeypatch.setattr(record_buffer, "_TILE_SIZE", 30)


@pytest.mark.parametrize("save_seconds", [0, 1000])
def test_overlapped_run_equals_sequential_run(
    sequential_results, save_seconds, tmp_path, monkeypatch
):
    monkeypatch.setattr(shard_loop, "SAVE_SECONDS", save_seconds)
    step_count = run_counter(steps=200, out=tmp_path).lives.steps.sum()
    assert len(list(tmp_path.glob("trace/*"))) > 1
    assert len(pd.read_parquet(tmp_path / "trace")) == step_count
    assert_same_results(run_counter(out=tmp_path), sequential_results)
    assert len(pd.read_parquet(tmp_path / "trace")) == len(sequential_results.trace)


def test_background_save_stores_its_own_step_while_later_chunks_are_recorded(
    sequential_results, tmp_path, monkeypatch
):
    write_save, has_advanced = shard_writer.ShardWriter.write_save, threading.Event()

    def save_after_later_chunks(*arguments):
        assert has_advanced.wait(TIMEOUT_SECONDS)
        write_save(*arguments)
        raise nsbench.RunError("stopped after the first save")

    def signal_after_step_300(chunk):
        if chunk.step > 300:
            has_advanced.set()

    with monkeypatch.context() as patch, pytest.raises(nsbench.RunError, match="first save"):
        patch.setattr(shard_loop, "SAVE_SECONDS", 0)
        patch.setattr(shard_loop, "_MAX_PENDING_WRITES", 1000)
        patch.setattr(shard_writer.ShardWriter, "write_save", save_after_later_chunks)
        run_counter(out=tmp_path, callback=signal_after_step_300)
    assert nsbench.load(tmp_path).lives.steps.tolist() == [1] * SEED_COUNT
    assert_same_results(run_counter(out=tmp_path), sequential_results)
    assert len(pd.read_parquet(tmp_path / "trace")) == len(sequential_results.trace)


def test_background_save_failure_stops_the_run(monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shard_loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(shard_writer, "write_checkpoint", fail_to_write)
    with pytest.raises(nsbench.RunError, match="No space left"):
        run_counter(steps=10**9)


def test_stop_after_a_discarded_chunk_keeps_the_staged_rows(tmp_path, monkeypatch):
    job = make_job(ENV, AGENT, SEED_COUNT, TRACE_STEPS)
    run_chunk, step_counts = Shard.run_chunk, []

    def run_and_count_steps(shard):
        position = shard.position
        run_chunk(shard)
        step_counts.append(shard.position - position)

    monkeypatch.setattr(Shard, "run_chunk", run_and_count_steps)
    program, device = Program(job, SEED_COUNT, "cpu"), hardware.get_cpu()
    write_manifest(tmp_path, build_manifest(job, SEED_COUNT, "cpu", None, {}))
    shard_loop.run_shard(program, tmp_path, 0, device, lambda _: None, lambda: 0 in step_counts)
    store = StoredRun.open(tmp_path).open_shard(0)
    assert store.position == sum(step_counts) <= 100
    assert sum(map(len, store.read_table("trace"))) == SEED_COUNT * store.position
