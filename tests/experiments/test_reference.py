"""Checks that the reference results represent their runs, and that they are still valid."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import run_cli
from synthetic_runs import (
    make_realistic_rows,
    report_without_figures,
    skip_figures,
    write_realistic_run,
    write_run,
)

import nsbench
from nsbench.analysis import scores
from nsbench.experiments import reference_probes
from nsbench.experiments.reports import reference
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.sweeps.plan import read_plan
from nsbench.probe.rollouts import record_probe
from nsbench.recording.dwell_periods import AGE_BINS
from nsbench.settings import get_stored_settings
from nsbench.storage.manifest import read_manifest
from nsbench.storage.probe import PROBE_NAME, write_probe
from nsbench.storage.probe_comparison import find_probe_difference


def write_agent(directory, agent, slope, env="a", **fields):
    fields = {"env": env, "settings": {"width": 256}} | fields
    write_realistic_run(directory / f"{env}-{agent}-{slope}", agent, range(3), slope, **fields)


def publish_runs(*directories):
    reference.save_reference(collect_report_data(directories, reference.OPTIONS))


@pytest.fixture(scope="module")
def published_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    for env in "ab":
        for agent, slope in {"random": 0, "avg": 1, "oracle_avg": 4}.items():
            write_agent(directory / "runs", agent, slope, env)
    return directory


@pytest.fixture
def published_runs(published_directory, monkeypatch):
    """Replaces the package's reference with a synthetic one, and returns its runs' directory."""
    monkeypatch.setattr(reference, "REFERENCE_DIRECTORY", published_directory / "package")
    monkeypatch.setattr(reference_probes, "DIRECTORY", published_directory / "package/probes")
    if not reference.load_reference():
        publish_runs(published_directory / "runs")
    return published_directory / "runs"


def test_reference_gives_the_same_tables_as_its_runs(published_runs, tmp_path):
    for env in "ab":
        write_agent(tmp_path, "context_avg", 3, env)
    actual = report_without_figures(tmp_path, reference=True).tables
    expected = report_without_figures(tmp_path, published_runs).tables
    assert actual.keys() == expected.keys() and len(expected["suite"]) == 4
    for name, table in expected.items():
        pd.testing.assert_frame_equal(actual[name], table)


def test_reference_adds_only_other_agents_on_the_same_scenario(published_runs, tmp_path):
    write_agent(tmp_path, "avg", 2)
    write_agent(tmp_path, "avg", 3, settings={"width": 8}, trial="width=8")
    write_agent(tmp_path, "avg", 2, "b", scenario={"duration": 7})
    report = report_without_figures(tmp_path, reference=True)
    finals = report.tables["leaderboard"].set_index(["scenario", "agent"]).final
    assert set(finals["a"].index) == {"avg", "avg (width=8)", "oracle_avg", "random"}
    assert list(finals["b"].index) == ["avg"] and finals["a", "avg"] == finals["b", "avg"]
    notes = "\n".join(report.notes)
    assert "From the reference results: oracle_avg, random." in notes
    assert "Your avg replaces the reference's on a." in notes
    assert "No reference results for b with this definition" in notes


@pytest.mark.parametrize(
    ("steps", "start", "stop"), [(50_000, 40_000, 50_000), (27_000, 20_000, 26_000)]
)
def test_reference_is_truncated_to_a_shorter_run(published_runs, tmp_path, steps, start, stop):
    def get_episodes(seed, slope):
        return make_realistic_rows(seed, 0, slope, 100_000, 1)["episodes"]

    def make_rows(seed, block):  # The first steps of the reference's avg, with 7 added.
        episodes = get_episodes(seed, 1)
        step, returns = (episodes[key][: steps // 1000] for key in ("step", "episode_return"))
        return {
            "curves": {"step": step, "reward": 0.0, "diverged": 0, "length": 1000},
            "episodes": {"step": step, "episode_return": returns + 7, "terminated": False},
        }

    fields = {"env": "a", "agent": "mine", "steps": steps, "spec": {"horizon": 1000}}
    write_run(tmp_path / "mine", range(3), make_rows, bin_steps=1000, **fields)
    report = report_without_figures(tmp_path, reference=True, baseline="avg")
    row = report.tables["leaderboard"].set_index("agent").loc["oracle_avg"]
    returns = np.mean([get_episodes(seed, 4)["episode_return"] for seed in range(3)], axis=0)
    expected = returns[start // 1000 : stop // 1000].mean(), returns[: stop // 1000].mean()
    assert [row.final, row.lifetime] == pytest.approx(expected, abs=0.5)  # Four digits are stored.
    assert (row.final_start, row.final_stop) == (start, stop)
    row = report.tables["differences"].set_index("agent").loc["mine"]
    assert [row.final, row.lifetime] == pytest.approx([7, 7], abs=0.5)
    assert report.tables["adaptation"].agent.tolist() == ["mine"]
    assert report.tables["regret"].regret.isna().all()
    assert any(f"from step {start:,} (final)" in note for note in report.notes)


def test_reference_is_not_replaced_by_an_external_agent(published_runs, tmp_path):
    write_agent(tmp_path, "avg", 2, external=True)
    board = report_without_figures(tmp_path, reference=True).tables["leaderboard"]
    assert {"avg", "avg (external)"} < set(board.agent)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "no scenario here has reference"), ({"within": 10}, "default skip and within")],
)
def test_reference_rejects_another_budget_or_window(published_runs, tmp_path, options, message):
    write_agent(tmp_path, "avg", 2, steps=200_000)
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.report(tmp_path, reference=True, **options)


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ([{}, {"settings": {"width": 8}, "trial": "width=8"}], "several versions"),
        ([{"unfinished": [1]}], "only finished runs"),
        ([{"env_code": "edited"}], "Publish oracle_avg, random again"),
    ],
)
def test_save_reference_rejects_unsuitable_runs(published_runs, tmp_path, variants, message):
    for slope, fields in enumerate(variants):
        write_agent(tmp_path, "avg", slope, **fields)
    with pytest.raises(nsbench.UsageError, match=message):
        publish_runs(tmp_path)


def test_packaged_reference_matches_the_current_suite_and_agents():
    suite, entries = nsbench.load_suite("core"), reference.load_reference()
    agents = {entry.run.agent for entry in entries}
    plan = read_plan(Path(__file__).parents[2] / "docs/plans/reference.toml", {})
    assert agents == set(plan.settings)
    assert len(entries) == len(agents) * len(suite.scenarios)
    envs = {name: nsbench.make_env(name) for name in suite.scenarios}
    for run, trial, baselines, summaries in entries:
        env = envs[run.env]
        settings = suite.settings(env.name, run.agent) | plan.settings[run.agent]
        agent = nsbench.make_agent(run.agent, env, **settings)
        assert run.settings[trial] == get_stored_settings(agent.settings)
        assert (run.scenario, run.steps) == (env.definition, suite.steps(env))
        assert list(summaries) == list(range(100, 105)) and len(baselines) == 10
        assert len(summaries[100].curve) == len(scores.get_curve_points(run, run.steps))
        assert len(summaries[100].by_age) == len(AGE_BINS)


def test_report_command_shows_the_reference_without_a_directory(tmp_path):
    with skip_figures():
        assert "context_avg" in run_cli("report", "--reference", f"--out={tmp_path}").stdout
    suite = pd.read_csv(tmp_path / "report/suite.csv")
    assert (
        np.isfinite(suite[["score", "final_iqm"]]).all(axis=None) and (suite.scenarios == 7).all()
    )


@pytest.mark.optimised
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in ("cheetah-legs", "reacher-remap") else pytest.mark.long)
        for x in nsbench.load_suite("core").scenarios
    ],
)
def test_core_scenario_matches_the_reference_probe(name):
    expected = reference_probes.load_probe(name)
    probe = record_probe(nsbench.make_env(name), 500_000)
    assert probe.steps == expected.steps >= 500_000
    assert find_probe_difference(expected, probe) is None


def write_reacher_run(directory, probe=None, **changes):
    """Writes a format 1 run with the manifest of the reference's Reacher, and synthetic rows."""
    run = next(x.run for x in reference.load_reference() if x.run.env == "reacher-remap").to_json()
    keys = ("env", "scenario", "spec", "sources", "steps", "bin_steps", "engine", "versions")
    manifest = {key: run[key] for key in (*keys, "env_code")} | {"commit": None}
    write_realistic_run(directory, "mine", [100], 1, **manifest | changes)
    if probe:
        write_probe(directory / PROBE_NAME, probe)
    return directory


def count_rows_with_reference(directory):
    return len(collect_report_data([directory], reference.OPTIONS, True).scenarios[0].agents)


def test_core_scenario_has_a_score_only_if_it_is_unmodified(tmp_path):
    probe, scale = reference_probes.load_probe("reacher-remap"), nsbench.load_suite("core").scales
    run = read_manifest(write_reacher_run(tmp_path / "original", probe, env_code=None))
    write_reacher_run(
        tmp_path / "edited", probe, env_code=None, scenario=run.scenario | {"duration": 7}
    )
    original, edited = (report_without_figures(tmp_path / x) for x in ("original", "edited"))
    row, (baseline, expert, *_) = original.tables["lives"].iloc[0], vars(scale[run.env]).values()
    assert row.score == pytest.approx((row.final - baseline) / (expert - baseline))
    assert any(note.startswith("Not the whole suite (core") for note in original.notes)
    assert edited.tables["leaderboard"].score.isna().all()
    pattern = "No score on reacher-remap: .* apply only to the unmodified scenario"
    assert any(re.match(pattern, note) for note in edited.notes)


@pytest.mark.optimised
def test_reference_rejects_an_edited_reward(tmp_path, monkeypatch):
    original = reference_probes.load_probe("reacher-remap")
    assert count_rows_with_reference(write_reacher_run(tmp_path / "a", original, env_code="x")) == 7
    task = nsbench.TASKS["reacher"]
    monkeypatch.setattr(task, "defaults", dataclasses.replace(task.defaults, control_cost=0.5))
    edited = record_probe(nsbench.make_env("reacher-remap"), 1)
    with pytest.raises(nsbench.UsageError, match=r"reacher-remap .* their rewards differ"):
        count_rows_with_reference(write_reacher_run(tmp_path / "b", edited))


def test_reference_joins_format_1_only_with_known_code(tmp_path):
    index = json.loads((reference_probes.DIRECTORY / "format_1.json").read_bytes())
    for env_code in index["reacher-remap"]["env_codes"]:
        directory = write_reacher_run(tmp_path / env_code, env_code=env_code)
        assert count_rows_with_reference(directory) == 7
    versions = index["reacher-remap"]["versions"] | {"mujoco": "3.1.0"}
    for name, value in {"env_code": "edited", "commit": "0-dirty", "versions": versions}.items():
        with pytest.raises(nsbench.UsageError, match="has no probe"):
            count_rows_with_reference(write_reacher_run(tmp_path / name, **{name: value}))
