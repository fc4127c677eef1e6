"""Which output directories a run rejects, and which runs `load` joins."""

import json
import shutil

import pytest
from counter_runs import ENV, read_files, run_counter
from support import Counter, CounterSettings, parse_env

import nsbench
from nsbench.probe.writer import ProbeWriter
from nsbench.utils import locks

pytestmark = pytest.mark.xdist_group("storage")


def make_edited_counter(action_scale):
    """Returns an agent named Counter. `action_scale=None` changes only its Python code."""

    def act(self, state, obs, key):
        state, action = Counter.act(self, state, obs, key)
        return state, action if action_scale is None else action_scale * action

    return type("Counter", (Counter,), {"act": act})(ENV.spec)


def make_counter_with_renamed_diagnostic():
    def update(self, *arguments):
        state, diagnostics = Counter.update(self, *arguments)
        diagnostics["twofold"] = diagnostics.pop("twice")
        return state, diagnostics

    return type("Counter", (Counter,), {"update": update})(ENV.spec)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"seeds": 3}, "seeds must be 0 to 1, got 0 to 2"),
        ({"steps": 299}, "steps must be at least 300, got 299"),
        ({"bin_steps": 10}, "bin_steps must be 1000, got 10"),
        ({"trace": (0, 5)}, "trace must be the default"),
        ({"env": nsbench.make_env("point_mass")}, "env must be point-goal"),
        ({"agent": nsbench.make_agent("zero", ENV)}, "agent must be Counter"),
        ({"agent": Counter(ENV.spec, CounterSettings(0.5))}, "agent.gain must be 1.0, got 0.5"),
        ({"agent": make_counter_with_renamed_diagnostic(), "steps": 400}, "code of the agent"),
        ({"agent": make_edited_counter(0.99), "steps": 400}, "code of the agent"),
    ],
)
def test_resume_rejects_a_different_run_and_changes_no_file(directory, options, reason):
    original = read_files(directory)
    with pytest.raises(nsbench.UsageError, match=reason):
        run_counter(directory, **options)
    assert read_files(directory) == original


def test_resume_of_a_finished_run_accepts_refactored_code(directory):
    original = read_files(directory)
    run_counter(directory, agent=make_edited_counter(None))
    assert read_files(directory) == original


def test_resume_rejects_another_schedule_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)
    text = 'task = "point_mass"\nduration = 9\nregimes = [{{}}, {{ goal = {} }}]'
    run_counter(tmp_path, seeds=1, env=parse_env(text.format(1)))
    with pytest.raises(nsbench.UsageError, match="cannot resume"):
        run_counter(tmp_path, seeds=1, env=parse_env(text.format(2)))


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_run_rejects_a_directory_with_other_files(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(nsbench.UsageError, match=f"other files such as {name}"):
        run_counter(tmp_path)
    assert list(read_files(tmp_path).values()) == [b"{}"]


def test_run_rejects_a_locked_directory(directory):
    with locks.lock_directory(directory), pytest.raises(nsbench.UsageError, match="in use"):
        run_counter(directory, 400)


def test_missing_table_file_is_an_error(directory):
    next(directory.glob("curves/*")).unlink()
    with pytest.raises(nsbench.RunError, match="missing or damaged"):
        _ = nsbench.load(directory).curves
    with pytest.raises(nsbench.RunError, match="missing or damaged"):
        run_counter(directory, 400)


def test_load_reads_a_table_without_the_other_files(directory):
    next(directory.glob("curves/*")).unlink()
    shutil.rmtree(next(directory.glob("shards/00000/checkpoint-*")))
    assert len(nsbench.load(directory).episodes) == 6


def test_load_rejects_tables_without_a_status(directory):
    shutil.rmtree(directory / "shards")
    with pytest.raises(nsbench.RunError, match=r"status\.json is missing"):
        nsbench.load(directory)


def test_load_gives_empty_tables_before_the_first_save(directory):
    shutil.rmtree(directory / "shards")
    for path in directory.glob("*/*.parquet"):
        path.unlink()
    results = nsbench.load(directory)
    assert results.lives.steps.tolist() == [0, 0]
    assert results.curves.empty and {"seed", "step", "reward"} <= set(results.curves)


def test_load_joins_runs_of_different_seeds(directory):
    run_counter(directory.parent / "other", seeds=[7])
    assert nsbench.load(directory.parent).curves.seed.tolist() == [0, 1, 7]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"seeds": [1]}, "the same seeds"),
        ({"seeds": [9], "steps": 400}, "different steps"),
        ({"seeds": [9], "agent": make_edited_counter(-1)}, "different code"),
    ],
)
def test_load_rejects_runs_that_cannot_be_pooled(directory, options, reason):
    run_counter(directory.parent / "other", **options)
    with pytest.raises(nsbench.UsageError, match=reason):
        nsbench.load(directory.parent)


def test_load_rejects_a_newer_format(directory):
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(nsbench.UsageError, match="Upgrade nsbench"):
        nsbench.load(directory)
