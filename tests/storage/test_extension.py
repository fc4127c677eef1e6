"""Extending a finished run, and withdrawing an unfinished extension."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from counter_runs import (
    ENV,
    EXTENDED_STEPS,
    SEEDS,
    STEPS,
    get_directory,
    interrupt_when,
    read_files,
    run_counter,
    write_files,
)
from support import Counter, CounterSettings, assert_same_results

import nsbench
from nsbench.agents.wrappers.source_run import SourceRun
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.seed_summary import ReportOptions
from nsbench.storage.compatibility import hash_source_run
from nsbench.storage.stored_run import StoredRun

pytestmark = pytest.mark.xdist_group("storage")


def test_extension_accepts_any_directory_name(get_expected, tmp_path):
    names = ["lr[1]", "a b*?#%41|{x}~", "lr=1e-3,γ:0.9", "gs:", "a\\b'\"$"]
    directory, seeds = tmp_path.joinpath(*names, "".join(names)), SEEDS[:1]
    run_counter(directory, STEPS, seeds)
    extended = run_counter(directory, EXTENDED_STEPS, seeds)
    assert_same_results(extended, get_expected(EXTENDED_STEPS, seeds))
    assert nsbench.load(tmp_path).lives.finished.all()


def test_extension_keeps_unknown_files(directory):
    names = ["shards/00000/checkpoint-300-backup/data", "curves/user.parquet", "notes.txt"]
    write_files(directory, read_files(directory) | dict.fromkeys(map(Path, names), b"user"))
    run_counter(directory, EXTENDED_STEPS)
    assert [(directory / name).read_bytes() for name in names] == [b"user"] * 3


def test_extension_does_not_change_loaded_results(directory):
    loaded = nsbench.load(directory)
    run_counter(directory, EXTENDED_STEPS)
    assert loaded.trace.step.max() + 1 == loaded.curves.step.max() == STEPS
    assert loaded.lives.steps.max() == STEPS


@pytest.fixture(scope="module")
def half_extended_files(get_expected, tmp_path_factory):
    directory = tmp_path_factory.mktemp("half_extended")
    shutil.copytree(get_directory(get_expected()), directory, dirs_exist_ok=True)
    with interrupt_when(lambda shard: shard.seed_keys[0].seed == 1 and shard.position > STEPS):
        run_counter(directory, EXTENDED_STEPS)
    assert nsbench.load(directory).lives.steps.tolist() == [EXTENDED_STEPS, STEPS + 1]
    return read_files(directory)


@pytest.fixture
def half_extended(half_extended_files, tmp_path):
    """A run whose first shard has finished an extension, while its second has saved one step."""
    write_files(tmp_path / "run", half_extended_files)
    return tmp_path / "run"


def test_report_shows_finished_length_during_extension(half_extended):
    data = collect_report_data([half_extended], ReportOptions())
    assert [x.steps for x in data.scenarios[0].agents[0].ended.values()] == [STEPS, STEPS]
    assert f"to {EXTENDED_STEPS} steps" in data.notes[0]


def test_deployment_source_is_finished_length_during_extension(half_extended, get_expected):
    source = SourceRun(half_extended, None)
    expected = SourceRun(get_directory(get_expected()), None)
    assert hash_source_run(source.manifest) == hash_source_run(expected.manifest)
    assert source.manifest.steps == STEPS
    np.testing.assert_equal(source.read_arrays(source.seeds), expected.read_arrays(expected.seeds))


def test_withdrawn_extension_restores_results(half_extended, get_expected):
    assert_same_results(run_counter(half_extended), get_expected())
    assert_same_results(nsbench.load(half_extended), get_expected(), states=False)
    assert pd.read_parquet(half_extended / "curves").step.tolist() == [STEPS, STEPS]


def test_withdrawn_extension_keeps_its_progress(half_extended, get_expected):
    run_counter(half_extended)
    assert StoredRun.open(half_extended).saved_steps == EXTENDED_STEPS
    assert_same_results(run_counter(half_extended, EXTENDED_STEPS), get_expected(EXTENDED_STEPS))
    assert pd.read_parquet(half_extended / "curves").step.tolist() == [EXTENDED_STEPS] * 2


@pytest.fixture(scope="module")
def long_extension_files(get_expected, tmp_path_factory):
    """A run that was interrupted just after the start of an extension to 10^9 steps."""
    directory = tmp_path_factory.mktemp("long_extension")
    shutil.copytree(get_directory(get_expected()), directory, dirs_exist_ok=True)
    with interrupt_when(lambda shard: shard.position > STEPS + 4):
        run_counter(directory, 10**9)
    return read_files(directory)


def test_extension_cannot_end_with_an_incomplete_trace(long_extension_files, tmp_path):
    write_files(tmp_path, long_extension_files)
    with pytest.raises(nsbench.UsageError, match="steps must be 300 or at least 5,3"):
        run_counter(tmp_path, 1000)


def test_shortened_extension_equals_one_run(long_extension_files, tmp_path, get_expected):
    write_files(tmp_path, long_extension_files)
    shortened = run_counter(tmp_path, 6000)
    assert_same_results(shortened, get_expected(6000))
    pd.testing.assert_frame_equal(shortened.beliefs, get_expected(6000).beliefs)


def test_withdrawal_succeeds_after_a_kill_before_finalization(directory, get_expected):
    with mock.patch.object(StoredRun, "finalize"):
        run_counter(directory, EXTENDED_STEPS)
    assert_same_results(run_counter(directory), get_expected())


def test_extension_keeps_the_trial_label_after_the_defaults_change(directory, get_expected):
    agent = Counter(ENV.spec, CounterSettings())
    agent.defaults = CounterSettings(gain=0.5)
    extended = run_counter(directory, EXTENDED_STEPS, agent=agent)
    assert_same_results(extended, get_expected(EXTENDED_STEPS))
