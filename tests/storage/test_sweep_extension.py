"""Extending a finished sweep from 100 to 200 steps, with an interruption."""

import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from counter_runs import interrupt_when
from support import FAKE_AGENTS_PATH, restore_registries

import nsbench
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.seed_summary import ReportOptions
from nsbench.experiments.sweeps import driver
from nsbench.probe.writer import ProbeWriter

pytestmark = pytest.mark.xdist_group("sweep_extension")

PLAN = {
    "scenarios": ["lever"],
    "agents": ["push", "random"],
    "seeds": 1,
    "import": "fake_agents.py",
    "settings": {"noise": 0.1, "force": [0.2, 0.4]},
    "tuning": {"seeds": 1},
}


def run_sweep(directory, steps):
    return nsbench.sweep(out=directory, steps=steps, workers=0, progress=False, **PLAN)


def get_scores(directory):
    return {
        (line.agent, line.trial, seed, scenario.steps): summary.numbers["final"]
        for scenario in collect_report_data([directory], ReportOptions()).scenarios
        for line in scenario.agents
        for seed, summary in line.ended.items()
    }


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Changes to a directory with a copy of one sweep after each command."""
    root = tmp_path_factory.mktemp("stages")
    shutil.copy(FAKE_AGENTS_PATH, root)
    with pytest.MonkeyPatch.context() as patch, restore_registries():
        patch.setattr(ProbeWriter, "submit", lambda *_: None)
        patch.setattr(sys, "path", list(sys.path))
        patch.chdir(root)
        run_sweep("extended", 100)
        shutil.copytree("extended", "finished")
        with interrupt_when(lambda x: x.program.job.agent.name == "push" and x.position > 100):
            run_sweep("extended", 200)  # `random` finishes, and the tuning of `push` does not.
        shutil.copytree("extended", "interrupted")
        run_sweep("extended", 100)
        shutil.copytree("extended", "withdrawn")
        with mock.patch.object(driver, "finalize_sweep"):  # As on Slurm with no command waiting.
            run_sweep("extended", 200)
        shutil.copytree("extended", "withdrawn_late")
        run_sweep("withdrawn_late", 100)
        run_sweep("extended", 200)
        yield


@pytest.mark.parametrize("stage", ["interrupted", "withdrawn", "withdrawn_late"])
def test_report_shows_the_finished_length(stages, stage):
    expected = get_scores(Path("finished"))
    assert {key[0] for key in expected} == {"push", "random"}
    assert get_scores(Path(stage)) == expected


def test_load_shows_the_finished_length_after_a_withdrawal(stages):
    assert nsbench.load("withdrawn").lives.steps.tolist() == [100, 100]


def test_completed_extension_replaces_the_previous_results(stages):
    directory = Path("extended")
    assert {(key[0], key[-1]) for key in get_scores(directory)} == {("push", 200), ("random", 200)}
    assert not list(directory.rglob("_*.parquet"))
    assert not list(directory.glob("runs/**/checkpoint-100"))


@pytest.mark.parametrize("name", ["sweep.json", "runs/*/manifest.json", "runs/*/episodes/*"])
def test_missing_file_of_a_sweep_is_an_error(stages, tmp_path, name):
    directory = shutil.copytree("extended", tmp_path / "sweep")
    path = next(directory.glob(name))
    path.unlink()
    with pytest.raises(nsbench.RunError, match=re.escape(str(path))):
        collect_report_data([tmp_path], ReportOptions())
    with pytest.raises(nsbench.RunError, match=re.escape(str(path))):
        run_sweep(directory, 200)
