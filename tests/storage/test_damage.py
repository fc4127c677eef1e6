"""Seeded property tests: any damage to a run gives the right data or an error naming the file."""

import contextlib
import copy
import errno
import functools
import hashlib
import itertools
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from counter_runs import (
    AGENT,
    EXTENDED_STEPS,
    SEEDS,
    STEPS,
    get_directory,
    read_files,
    run_counter,
    write_files,
)
from support import TABLES, assert_same_trees

import nsbench
from nsbench.execution import shard_loop
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.seed_summary import ReportOptions
from nsbench.probe.writer import ProbeWriter
from nsbench.storage import checkpoint, shard_store, shard_writer
from nsbench.storage.shard_store import locate_table_file
from nsbench.storage.stored_run import StoredRun
from nsbench.utils import files, pytrees

pytestmark = pytest.mark.xdist_group("storage")

ONE_SEED = SEEDS[:1]
DISK_FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


_read_arrays, _written_files = {}, {}


@pytest.fixture
def memoize_orbax(monkeypatch):
    """Calls orbax once for each distinct checkpoint, since it takes most of the time."""

    def read_once(path):
        key = frozenset(read_files(path).items())
        if key not in _read_arrays:
            _read_arrays[key] = checkpoint.read_checkpoint(path)
        return copy.deepcopy(_read_arrays[key])

    def write_once(path, arrays):
        key = tuple(x.tobytes() for group in arrays.values() for x in group.values())
        if key not in _written_files:
            checkpoint.write_checkpoint(path, arrays)
            _written_files[key] = read_files(path)
        write_files(path, _written_files[key])
        return [path / name for name in _written_files[key]]

    monkeypatch.setattr(shard_store, "read_checkpoint", read_once)
    monkeypatch.setattr(shard_writer, "write_checkpoint", write_once)


def assert_same_results(actual, expected):
    """Is equivalent to `support.assert_same_results`, and faster."""
    for name in TABLES:
        assert getattr(actual, name).equals(getattr(expected, name)), name
    for seed in expected.lives.seed:
        assert_same_trees(actual.agent_state(seed), expected.agent_state(seed))


def flip_bit(data, rng):
    flipped = bytearray(data)
    flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(flipped)


DAMAGES = {
    "deleted": lambda data, rng: None,
    "emptied": lambda data, rng: b"",
    "truncated": lambda data, rng: data[: rng.randrange(len(data))],
    "bit_flipped": flip_bit,
}


def call_or_check_error(expected_text, function, *arguments):
    """Returns the result of `function`, or None if it raises one line with `expected_text`."""
    try:
        return function(*arguments)
    except (nsbench.RunError, nsbench.UsageError) as error:
        assert str(expected_text) in str(error) and "\n" not in str(error)
        return None


def get_report_scores(directory):
    (scenario,) = collect_report_data([directory], ReportOptions()).scenarios
    return {seed: x.numbers["lifetime"] for seed, x in scenario.agents[0].ended.items()}


def check_reading(directory, damaged_path, expected):
    try_call = functools.partial(call_or_check_error, damaged_path)
    scores = try_call(get_report_scores, directory.parent)
    assert scores in (None, {0: pytest.approx(expected.episodes.episode_return.mean())})
    if (results := try_call(nsbench.load, directory.parent)) is None:
        return
    for name in TABLES:
        if (table := try_call(getattr, results, name)) is not None:
            assert table.equals(getattr(expected, name)), name
    if (state := try_call(results.agent_state, 0)) is not None:
        np.testing.assert_equal(state, pytrees.to_arrays(expected.agent_state(0)))


@pytest.mark.usefixtures("memoize_orbax")
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_file_gives_right_data_or_named_error(damage, get_expected, tmp_path, caplog):
    rng, directory = random.Random(damage), tmp_path / "run"
    original = read_files(get_directory(get_expected(STEPS, ONE_SEED)))
    assert len(original) > 15
    for name in sorted(name for name, data in original.items() if data):
        contents = original | {name: DAMAGES[damage](original[name], rng)}
        contents = {name: data for name, data in contents.items() if data is not None}
        write_files(directory, contents)
        check_reading(directory, directory / name, get_expected(STEPS, ONE_SEED))

        try_run = functools.partial(call_or_check_error, directory / name, run_counter, directory)
        try_run(STEPS, ONE_SEED)
        if extended := try_run(EXTENDED_STEPS, ONE_SEED):
            assert_same_results(extended, get_expected(EXTENDED_STEPS, ONE_SEED))
        else:
            remaining = read_files(directory)
            changed = [x for x in contents if remaining.get(x) != contents[x]]
            assert changed in ([], [Path("manifest.json")]), name  # It records the extension.
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("name", ["manifest.json", "shards/00000/status.json"])
def test_flipped_bit_in_metadata_never_changes_results(name, get_expected, directory, full):
    rng, original = random.Random(name), (directory / name).read_bytes()
    for _ in range(5000 if full else 300):
        (directory / name).write_bytes(flip_bit(original, rng))
        table = call_or_check_error(directory / name, lambda: nsbench.load(directory).lives)
        assert table is None or table.equals(get_expected().lives)


def describe_snapshot(snapshot):
    """Omits the contents of temporary files and directories, which no reader opens."""
    description = {}
    for path, data in snapshot.items():
        parent, is_temporary, _ = str(path).partition(".orbax-checkpoint-tmp")
        if is_temporary or files.is_temporary(path.name):
            description[parent] = None
        else:
            description[path] = data
    return description


def record_snapshots(directory, function, exhaustive):
    """Calls `function`, and returns each state in which a kill could have left `directory`.

    Unless `exhaustive` is set, states that differ only inside temporary files count as one.
    """
    snapshots, describe = [], dict if exhaustive else describe_snapshot

    def record_and_call(operation, *arguments, **keywords):
        # orbax writes from threads, so its temporary files can vanish during the copy.
        with contextlib.suppress(FileNotFoundError):
            snapshot = read_files(directory)
            if not snapshots or describe(snapshot) != describe(snapshots[-1]):
                snapshots.append(snapshot)
        return operation(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, functools.partial(record_and_call, getattr(os, name)))
        function()
    return snapshots


def test_kill_during_first_run_resumes_to_same_results(get_expected, tmp_path, full, request):
    directory = tmp_path / "run"
    snapshots = record_snapshots(directory, lambda: run_counter(directory, STEPS, ONE_SEED), full)
    assert len(snapshots) > 20
    request.getfixturevalue("memoize_orbax")
    for snapshot in snapshots:
        write_files(directory, snapshot)
        if (directory / "manifest.json").exists():
            results = nsbench.load(directory)
            assert results.curves.step.sum() == results.lives.steps.sum()
        assert_same_results(run_counter(directory, STEPS, ONE_SEED), get_expected(STEPS, ONE_SEED))


@pytest.fixture(scope="module")
def extension_snapshots(get_expected, tmp_path_factory, full):
    directory = tmp_path_factory.mktemp("extension")
    write_files(directory, read_files(get_directory(get_expected())))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_loop, "SAVE_SECONDS", 0)  # Every chunk is saved.
        return record_snapshots(directory, lambda: run_counter(directory, EXTENDED_STEPS), full)


def test_kill_during_extension_keeps_the_finished_files(extension_snapshots, tmp_path):
    """Each file of the finished length exists and has the checksum that its status lists."""
    finished_lengths, directory = [], tmp_path / "run"
    for snapshot in extension_snapshots:
        write_files(directory, snapshot)
        finished = StoredRun.open(directory).get_finished_run()
        finished_lengths.append(finished.manifest.steps)
        for shard in finished.shards:
            assert shard.position == finished.manifest.steps and shard.save.checksums
            for name, checksum in shard.save.checksums.items():
                data = locate_table_file(directory / name).read_bytes()
                assert hashlib.sha256(data).hexdigest() == checksum
    assert finished_lengths == sorted(finished_lengths)
    assert set(finished_lengths) == {STEPS, EXTENDED_STEPS}


def assert_finished_results(directory, get_expected, seeds):
    finished = StoredRun.open(directory).get_finished_run()
    results = nsbench.Results([finished], AGENT)
    assert_same_results(results, get_expected(finished.manifest.steps, seeds))


@pytest.mark.usefixtures("memoize_orbax")
def test_kill_during_extension_resumes_to_same_results(
    extension_snapshots, get_expected, tmp_path, full
):
    directory = tmp_path / "run"
    for snapshot in extension_snapshots[:: 1 if full else len(extension_snapshots) // 12]:
        write_files(directory, snapshot)
        assert_finished_results(directory, get_expected, SEEDS)
        assert_same_results(run_counter(directory, EXTENDED_STEPS), get_expected(EXTENDED_STEPS))
        assert len(list(directory.glob("shards/*/checkpoint*"))) == len(SEEDS)
        assert len(list(directory.glob("curves/*"))) == len(SEEDS)


def test_full_disk_during_any_sync_loses_nothing(get_expected, tmp_path, full):
    directory = tmp_path / "run"
    original = read_files(get_directory(get_expected(STEPS, ONE_SEED)))
    extend_run = functools.partial(run_counter, directory, EXTENDED_STEPS, ONE_SEED)
    for failing_call in itertools.count(0, 1 if full else 5):
        write_files(directory, original)
        errors = itertools.chain([None] * failing_call, [DISK_FULL], itertools.repeat(None))
        with mock.patch.object(os, "fsync", side_effect=errors):
            if call_or_check_error("No space left", extend_run):
                break
        assert_finished_results(directory, get_expected, ONE_SEED)
        assert_same_results(extend_run(), get_expected(EXTENDED_STEPS, ONE_SEED))
    assert failing_call > 20


def test_save_syncs_every_file_before_the_commit(tmp_path, monkeypatch):
    synced_inodes, unsynced_paths, replace = set(), [], os.replace
    directory = tmp_path / "run"

    def check_commit(source, destination):
        if Path(destination).name == "status.json":
            paths = (path for path in directory.rglob("*") if path.name != ".lock")
            unsynced_paths.append([x for x in paths if x.stat().st_ino not in synced_inodes])
        replace(source, destination)

    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)  # It writes from another thread.
    monkeypatch.setattr(os, "fsync", lambda file: synced_inodes.add(os.fstat(file).st_ino))
    monkeypatch.setattr(os, "replace", check_commit)
    run_counter(directory, STEPS, ONE_SEED)
    assert unsynced_paths[-1] == []


def test_unreadable_checkpoint_does_not_replace_the_old_one(get_expected, directory, monkeypatch):
    import orbax.checkpoint as ocp

    save = ocp.PyTreeCheckpointer.save

    def save_without_index(self, path, *arguments, **keywords):
        save(self, path, *arguments, **keywords)
        (path / "manifest.ocdbt").unlink()

    monkeypatch.setattr(ocp.PyTreeCheckpointer, "save", save_without_index)
    with pytest.raises(nsbench.RunError, match=f"checkpoint-{EXTENDED_STEPS}"):
        run_counter(directory, EXTENDED_STEPS)
    assert_same_results(run_counter(directory), get_expected())
