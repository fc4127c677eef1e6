"""Checks reports on synthetic runs, for which every number is known."""

import csv
import html.parser
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import synthetic_runs
from support import FAKE_AGENTS_PATH, restore_registries, run_cli
from synthetic_runs import (
    report_without_figures,
    write_continual_run,
    write_realistic_run,
    write_run,
    write_scale,
)

import nsbench
from nsbench.analysis import seed_reader
from nsbench.analysis.intervals import Estimate
from nsbench.experiments.reports import figures, footnotes, formats, options, palette
from nsbench.storage import shard_store
from nsbench.storage.stored_run import StoredRun
from nsbench.utils import user_modules

MARKUP_NAME, MARKUP_ENV = "=1+1<b>_%", r"$\frac{<i>&#~^[ξ"

pytestmark = pytest.mark.xdist_group("report")


def write_finals(directory, agent, finals, env="a", first_seed=0, scale=None, **fields):
    """Writes seed runs of two episodes. Their returns are 0 and one of `finals`."""

    def make_rows(seed, block):
        final = float(finals[seed - first_seed])
        curves = {"step": [100], "reward": final / 100, "diverged": 0, "length": 100}
        episodes = {"step": [50, 100], "episode_return": [0, final], "terminated": [True, False]}
        return {"curves": curves, "episodes": episodes}

    seeds = range(first_seed, first_seed + len(finals))
    fields.setdefault("privileges", ["context"] if agent.startswith("oracle") else [])
    directory = directory / str(len(list(directory.iterdir())))
    write_run(directory, seeds, make_rows, env=env, agent=agent, **fields)
    if scale:
        write_scale(directory, *scale)


def get_table(report, name, *index):
    return report.tables[name].set_index(list(index or ("scenario", "agent")))


@pytest.fixture(scope="module")
def suite_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suite")
    for agent, (a, b) in {
        "random": ([-10, -10, -10], [1, 1, 1]),
        "avg": ([0, 10, 20], [2, 2, 2]),
        "oracle_avg": ([80, 90, 100], [2.5, 3, 3.5]),
        "context_avg": ([40, 50, 90], [3, 3, 3]),
    }.items():
        write_finals(directory, agent, a, "a")
        write_finals(directory, agent, b, "b")
    return report_without_figures(directory)


def test_leaderboard_matches_hand_computed_scores(suite_report):
    leaderboard = get_table(suite_report, "leaderboard").loc["a"]
    row = leaderboard.loc["context_avg"]
    interval = scipy.stats.ttest_1samp([40, 50, 90], 0).confidence_interval()
    assert [row.final, row.final_low, row.final_high] == pytest.approx([60, *interval])
    assert [row.lifetime, row.gap_closed] == pytest.approx([30, 50 / 80])
    expected = {"oracle_avg": 1, "context_avg": 0.7, "avg": 0.2, "random": 0}
    assert leaderboard.normalised.to_dict() == pytest.approx(expected)


def test_regret_table_pairs_seeds(suite_report):
    row = get_table(suite_report, "regret").loc["a", "context_avg"]
    interval = scipy.stats.ttest_rel([80, 90, 100], [40, 50, 90]).confidence_interval()
    assert [row.regret, row.regret_low, row.regret_high] == pytest.approx([30, *interval])
    assert [row.gain, row.final, row.lifetime] == pytest.approx([50, 30, 15])


def test_aggregates_match_hand_computed_scores(suite_report):
    row = get_table(suite_report, "suite", "agent").loc["context_avg"]
    assert row.final_iqm == pytest.approx(scipy.stats.trim_mean([0.5, 0.6, 1, 1, 1, 1], 0.25))
    assert row.final_gap_closed == pytest.approx((0.5 + 0.5) / (0.8 + 0.5))  # A ratio of sums.
    probability = get_table(suite_report, "improvement", "agent", "other").probability
    assert probability["oracle_avg [privileged: context]", "context_avg"] == pytest.approx(12 / 18)


def test_tables_have_costs_and_terminations(suite_report):
    row = get_table(suite_report, "costs").loc["a", "oracle_avg"]
    assert [row.microseconds, row.diverged, row.privileges] == [pytest.approx(50), 1, "context"]
    assert get_table(suite_report, "adaptation").falls["a", "avg"] == 10


@pytest.fixture
def runs_with_changes(tmp_path):
    """Has changes at steps 10, 40, 70 and 90. The default `skip` omits the first."""
    start, wind = np.array([0, 10, 40, 70, 90]), np.arange(100) % 2
    rows = {
        "curves": {"step": [100], "reward": 0.0, "alarm": 0.03, "diverged": 0, "length": 100},
        "episodes": {"step": [100], "episode_return": 0.0, "terminated": False},
        "segments": {"start": start, "length": 10, "changed": start > 0, "reward": 0}
        | {"wind": start, "complete": start < 90},
        "stays": {"start": start, "regime": [1, 2, 1, 2, 1], "complete": start < 90}
        | {"first_reward": [0, 0, 2, 4.0, 0], "last_reward": [5, 9, 0, 0, 0.0]}
        | {"dip": [math.nan, 9, 1, 3, 9], "recovery": [math.nan, 0, 6, math.nan, 0]},
        "alarms": {"step": [11, 42, 60, 94]},
        "trace": {"step": range(100), "reward": 0.0, "wind": wind, "belief_0": 3.0 * wind},
    }
    write_run(tmp_path / "mine", [0], lambda *_: rows, env="a", agent="mine")
    write_finals(tmp_path, "random", [-100])
    return tmp_path


def test_adaptation_table_matches_hand_computed_metrics(runs_with_changes):
    row = get_table(report_without_figures(runs_with_changes), "adaptation").loc["a", "mine"]
    assert [row.dip, row.recovery, row.never] == [2, math.inf, 0.5]
    assert row.retention == (3 + 1) / (7 + 1)


def test_detection_table_matches_hand_computed_metrics(runs_with_changes):
    row = get_table(report_without_figures(runs_with_changes), "detection").loc["a", "mine"]
    assert [row.delay, row.missed, row.false_share] == pytest.approx([3, 1 / 3, 1 / 3])
    assert [row.false_alarms, row.readout] == pytest.approx([100_000 / 80, 1])
    report = report_without_figures(runs_with_changes, skip=0, within=2)
    row = get_table(report, "detection").loc["a", "mine"]
    assert [row.delay, row.missed] == [1.5, 0.5]


def test_adaptation_table_omits_an_agent_that_has_learned_nothing(runs_with_changes):
    write_scale(runs_with_changes / "mine", -5, 95)  # The return 0 has the score 0.05.
    report = report_without_figures(runs_with_changes)
    row = get_table(report, "adaptation").loc["a", "mine"]
    assert row[["dip", "recovery", "never", "retention"]].isna().all() and row.falls == 0
    assert get_table(report, "lives").dip.isna().all()
    assert any("are below 0.1" in note and note.endswith(": mine on a.") for note in report.notes)


def test_score_needs_no_other_run_and_is_unclipped(tmp_path):
    write_finals(tmp_path, "mine", [0, 20, 40, 410], "a", scale=(10, 110))
    write_finals(tmp_path, "mine", [1, 2, 3, 4], "b", scale=(0, 5))
    report = report_without_figures(tmp_path)
    row, scores = get_table(report, "leaderboard").loc["a", "mine"], [-0.1, 0.1, 0.3, 4]
    interval = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert [row.score, row.score_low, row.score_high] == pytest.approx([1.075, *interval])
    (row,) = report.tables["suite"].itertuples()
    assert row.score == pytest.approx(scipy.stats.trim_mean([*scores, 0.2, 0.4, 0.6, 0.8], 0.25))
    assert row.score_low < row.score < row.score_high < math.inf
    assert "Oracle-normalized" not in report.text and "Score (IQM)" in report.text


def test_suite_table_never_mixes_the_fixed_and_the_oracle_scale(tmp_path):
    for agent, final in {"random": 0, "mine": 5, "oracle_avg": 10}.items():
        write_finals(tmp_path, agent, [final], "a", scale=(0, 100))
        write_finals(tmp_path, agent, [final], "b")
    report = report_without_figures(tmp_path)
    rows = get_table(report, "suite", "agent").loc["mine"]
    np.testing.assert_allclose(rows[["scenarios", "score"]].astype(float), [[1, 0.05], [1, np.nan]])
    assert "No score on b: no suite gives it fixed returns." in report.notes
    assert "Oracle-normalized" in report.text and rows.final_iqm.tolist() == [0.5, 0.5]


def test_continual_tables_match_hand_computed_metrics(tmp_path):
    for agent, retained in {"forgetful": 20, "retentive": 100}.items():
        write_continual_run(tmp_path / agent, agent, [0, 1], retained)
    assert get_table(report_without_figures(tmp_path), "transfer").unit.tolist() == ["return"] * 2
    write_scale(tmp_path / "forgetful", 0, 200)
    report = report_without_figures(tmp_path)
    forgetting = get_table(report, "forgetting").forgetting["a"].to_dict()
    assert forgetting == pytest.approx({"forgetful": 0.4, "retentive": 0})
    assert get_table(report, "plasticity").plasticity_loss.tolist() == pytest.approx([0, 0])
    row = get_table(report, "networks").loc["a", "forgetful"]
    assert [row.initial_dormant_fraction, row.dormant_fraction, row.weight_norm] == [0, 0.5, 17]
    write_scale(tmp_path / "forgetful", 80, 280)
    assert {"forgetting", "plasticity"}.isdisjoint(report_without_figures(tmp_path).tables)


def test_report_prefers_evaluated_duplicates_and_notes_different_evaluation_options(tmp_path):
    write_continual_run(tmp_path / "0", "mine", [0, 1, 2], 20, eval_every=None)
    write_continual_run(tmp_path / "1", "mine", [0, 1], 20, eval_action="mean")
    write_continual_run(tmp_path / "2", "other", [0, 1], 100, eval_action="sample")
    write_scale(tmp_path / "1", 0, 200)
    report = report_without_figures(tmp_path)
    assert get_table(report, "forgetting").forgetting["a", "mine"] == pytest.approx(0.4)
    assert "mine on a has evaluations on 2 of 3 seeds." in report.notes
    assert [note for note in report.notes if "differ in" in note] == [
        "The evaluations on a differ in eval_action: mean for mine; sample for other."
    ]


@pytest.fixture(scope="module")
def ablation_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ablation")
    for env, scale in {"a": (0, 100), "b": (0, 50)}.items():
        write_finals(directory, "avg", [0, 10, 20], env, scale=scale)
        write_finals(directory, "oracle_avg", [80, 90, 100], env)
        write_finals(directory, "context_avg", [40, 50, 90], env, settings={"filter": "default"})
        fields = {"settings": {"filter": "mine"}, "trial": "filter=mine"}
        write_finals(directory, "context_avg", [49, 86, 7], env, first_seed=1, **fields)
    return directory


def test_baseline_gives_differences_on_the_shared_seeds(ablation_runs):
    report = report_without_figures(ablation_runs, baseline="context_avg")
    rows = get_table(report, "differences", "agent").loc["context_avg (filter=mine)"]
    interval = scipy.stats.ttest_rel([49, 86], [50, 90]).confidence_interval()
    assert rows.iloc[0][["seeds", "final_low", "final_high"]].tolist() == pytest.approx(
        [2, *interval]
    )
    assert rows.score.tolist() == pytest.approx([-0.025, -0.05, -0.0375])  # The last is the mean.


def test_agents_and_names_change_no_score(ablation_runs):
    flags = ["--agents=Ours,context_avg (filter=mine)", "--name=context_avg=Ours"]
    with synthetic_runs.skip_figures():
        process = run_cli("report", str(ablation_runs), *flags)
    assert process.returncode == 0, process.stderr
    board = pd.read_csv(ablation_runs / "report/leaderboard.csv").query("scenario == 'a'")
    assert board.agent.tolist() == ["Ours", "Ours (filter=mine)"]
    assert board.iloc[0][["score", "gap_closed"]].tolist() == pytest.approx([0.6, 50 / 80])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agents": "avg,contxt_avg"}, "unknown agent 'contxt_avg'. Did you mean context_avg"),
        ({"agents": []}, "at least one name"),
        ({"baseline": "sac"}, "unknown baseline 'sac'"),
        ({"names": {"sac": "SAC"}}, "unknown agent 'sac'"),
        ({"names": {"avg": "oracle_avg"}}, "avg and oracle_avg would both be named"),
        ({"names": {"avg": "two\nlines"}}, "one line of text"),
        ({"figure_size": (800, 600)}, "width of figure_size must be from 2 to 20"),
    ],
)
def test_report_rejects_invalid_options(ablation_runs, arguments, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.report(ablation_runs, **arguments)


def test_options_keep_separators_inside_parentheses():
    assert options.parse_agents("a, b (x=1, y=2),c") == ["a", "b (x=1, y=2)", "c"]
    names = options.parse_display_names(["b (x=1, y=2)=λ=0 (ours)", "a=A (x=1)"])
    assert names == {"b (x=1, y=2)": "λ=0 (ours)", "a": "A (x=1)"}


def test_label_names_a_custom_filter_without_the_default_one(tmp_path):
    settings = {"filter": "mine", "filter.size": 3}
    write_finals(tmp_path, "context_avg", [1], settings=settings, trial="filter=mine,filter.size=3")
    board = report_without_figures(tmp_path).tables["leaderboard"]
    assert board.agent.tolist() == ["context_avg (filter=mine)"]


def test_gap_closed_treats_an_omitted_part_as_the_default(tmp_path):
    def write_variant(agent, final, **parts):
        trial = ",".join(f"{name}={value}" for name, value in parts.items()) or "default"
        write_finals(tmp_path, agent, [final], settings={"width": 8} | parts, trial=trial)

    for agent, final in {"avg": 0, "oracle_avg": 100, "context_avg": 50}.items():
        write_variant(agent, final)
        write_variant(agent, 2 * final + 20 * (agent == "avg"), transforms="redo")
    write_variant("context_avg", 30, conditioning="film")
    settings = {"width": 8, "conditioning": "sign", "conditioning.slope": 1}
    write_finals(tmp_path, "context_avg", [10], settings=settings, trial="conditioning.slope=1")
    write_variant("context_avg", 40, network="wide")  # It has no context-free learner.
    gaps = get_table(report_without_figures(tmp_path), "leaderboard").gap_closed["a"].dropna()
    expected = {"": 0.5, " (transforms=redo)": 80 / 180, " (conditioning=film)": 0.3}
    expected[" (conditioning.slope=1)"] = 0.1
    assert gaps.to_dict() == pytest.approx({f"context_avg{k}": x for k, x in expected.items()})


def test_oracle_with_the_default_conditioning_is_preferred_to_one_with_the_gate(tmp_path):
    write_finals(tmp_path, "random", [0])
    write_finals(tmp_path, "avg", [20])
    write_finals(tmp_path, "restart_avg", [30], learner="avg")
    write_finals(tmp_path, "oracle_avg", [40], settings={"conditioning": "gate"})
    board = get_table(report_without_figures(tmp_path), "leaderboard").loc["a"]
    assert board.gap_closed["restart_avg"] == pytest.approx(0.5)
    write_finals(tmp_path, "oracle_avg", [100])
    board = get_table(report_without_figures(tmp_path), "leaderboard").loc["a"]
    assert board.normalised["oracle_avg (conditioning=gate)"] == pytest.approx(0.4)


def test_external_agent_is_marked_and_never_stands_for_a_built_in_one(tmp_path):
    write_finals(tmp_path, "random", [0])
    write_finals(tmp_path, "context_avg", [5])
    write_finals(tmp_path, "oracle_avg", [10])
    for agent, privileges in {"avg": ["context"], "random": []}.items():
        write_finals(tmp_path, agent, [2], external=True, privileges=privileges)
    report = report_without_figures(tmp_path)
    board = get_table(report, "leaderboard").loc["a"]
    assert board.normalised["context_avg"] == 0.5 and board.gap_closed.isna().all()
    assert board.external.fillna(0)[["avg", "random (external)", "random"]].tolist() == [1, 1, 0]
    assert "avg†§ " in report.text and "\n§ external agent" in report.text


def test_leaderboard_has_no_score_for_a_failed_seed_without_a_baseline(tmp_path):
    write_finals(tmp_path, "avg", [10, 20, 999], failed=[2])
    report = report_without_figures(tmp_path)
    assert math.isnan(get_table(report, "leaderboard").final["a", "avg"])
    assert any("a seed failed, and there is no random baseline" in note for note in report.notes)


def test_leaderboard_imputes_failed_seeds_and_omits_unfinished_ones(tmp_path):
    write_finals(tmp_path, "avg", [10, 20, 999], failed=[2])
    write_finals(tmp_path, "slow", [10, 20, 30, 999], unfinished=[3])
    write_finals(tmp_path, "censored", [999] * 3, failed=[0], unfinished=[1, 2])
    write_finals(tmp_path, "random", [-6, -6, -6, -6])
    report = report_without_figures(tmp_path)
    rows = get_table(report, "leaderboard", "agent").loc[["avg", "slow", "censored"]]
    np.testing.assert_array_equal(rows.final, [8, 20, math.nan])
    assert rows["lives"].tolist() == ["3 (1 failed)", "3 of 4", "0 of 3 (1 failed)"]
    assert re.match(r"Unfinished: slow on a, seeds 0-3 .* has 87% of its steps", report.notes[0])


def test_report_ranks_no_failed_seed_above_a_finished_one(tmp_path):
    for env in "ab":
        write_finals(tmp_path, "random", [-10, 0, 10], env)
        write_finals(tmp_path, "oracle_avg", [100] * 3, env)
        write_finals(tmp_path, "crashed", [999] * 3, env, failed=[0, 1, 2], learner="avg")
        write_finals(tmp_path, "avg", [-20] * 3, env)
        write_finals(tmp_path, "poor", [-50] * 3, env, learner="avg")
    report = report_without_figures(tmp_path)
    board, suite = get_table(report, "leaderboard").loc["a"], get_table(report, "suite", "agent")
    expected = {"oracle_avg": 100, "random": 0, "avg": -20, "poor": -50, "crashed": -50}
    assert board.final.to_dict() == pytest.approx(expected)
    assert list(board.index[-2:]) == list(suite.index[-2:]) == ["poor", "crashed"]
    assert suite["rank"]["crashed"] == 5
    assert suite.final_iqm["crashed"] == pytest.approx((-50 - 10) / 100)
    assert suite.final_gap_closed["crashed"] == pytest.approx((-50 + 20) / (100 + 20))
    assert get_table(report, "improvement", "agent", "other").probability["poor", "crashed"] == 1


def test_report_normalizes_only_on_seeds_that_the_baseline_covers(tmp_path):
    write_finals(tmp_path, "random", [0])
    write_finals(tmp_path, "avg", [5, 1005])
    write_finals(tmp_path, "oracle_avg", [10, 1010])
    report = report_without_figures(tmp_path)
    assert get_table(report, "leaderboard").normalised["a", "avg"] == 0.5
    assert any("No random baseline covers all steps of seeds 1 on a" in x for x in report.notes)


def test_report_pools_only_repeats_of_one_trial(tmp_path):
    scenario = {"task": "point_mass"}
    fields = {"settings": {"width": 256}, "code": "aaaaaaaa", "scenario": scenario}
    write_finals(tmp_path, "avg", [1, 2], **fields)
    write_finals(tmp_path, "avg", [2, 6], first_seed=1, width=2, program="other", **fields)
    changes = [
        {"settings": {"width": 64}, "trial": "width=64"},
        {"code": "bbbbbbbb"},
        {"engine": "mjx"},
        {"scenario": scenario | {"version": 2}},
        {"scenario": scenario | {"duration": 5}},
        {"steps": 110},
    ]
    for i, change in enumerate(changes):
        write_finals(tmp_path, "avg", [100 + i], first_seed=7, **fields | change)
    report = report_without_figures(tmp_path)
    board = report.tables["leaderboard"]
    expected = [(3, 3)] + [(100 + i, 1) for i in range(6)]
    assert sorted(zip(board.final, board.seeds, strict=True)) == expected
    assert not board.duplicated(["scenario", "agent"]).any()
    assert {"avg (width=64)", "avg (mjx)", "avg (jax, code bbbbbb)"} < set(board.agent)
    assert {"a (110 steps)", "a (100 steps, version 2)"} < set(board.scenario)
    assert "Counted once: avg on a has seeds 1 twice." in report.notes
    assert report.tables["suite"].steps.tolist() == [110]  # Versions are not aggregated.


def test_report_separates_runs_with_an_edited_reward(tmp_path, monkeypatch):
    class Scaled(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            return state, step._replace(reward=self.scale * (1 + step.reward))

    monkeypatch.setattr(sys, "path", list(sys.path))
    with restore_registries():
        user_modules.import_file(FAKE_AGENTS_PATH)
        lever = nsbench.make_env("lever")
    for agent, scale in (("zero", 1), ("random", 1), ("zero", 100)):
        env = Scaled(lever)
        env.scale, out = scale, tmp_path / f"{agent}{scale}"
        options = {"seeds": 1, "steps": 100, "workers": 0, "progress": False}
        nsbench.run(env, nsbench.make_agent(agent, env), out=out, **options)
    board = report_without_figures(tmp_path).tables["leaderboard"]
    assert sorted(board.groupby("scenario").agent.agg(sorted)) == [["random", "zero"], ["zero"]]


def test_suite_table_allows_other_seeds_and_engines_on_each_scenario(tmp_path):
    for env, first, fields in (("a", 0, {}), ("b", 50, {"pretraining_steps": 9, "engine": "mjx"})):
        for agent, finals in {"random": [0, 0], "avg": [0, 0], "oracle_avg": [8, 12]}.items():
            write_finals(tmp_path, agent, finals, env, first)
        write_finals(tmp_path, "mine", [4, 6], env, first, learner="avg", **fields)
    report = report_without_figures(tmp_path)
    suite = get_table(report, "suite", "agent")
    assert suite.final_gap_closed["mine"] == 0.5
    assert suite.given["mine"] == "up to 9 steps of pretraining"
    assert suite["rank"].to_dict() == {"oracle_avg": 1, "mine": 2, "avg": 3.5, "random": 3.5}
    assert "b compares agents across engines: jax and mjx." in report.notes


def test_notes_do_not_treat_suite_settings_as_custom(tmp_path):
    for agent, alpha in (("factored_avg", 0.04), ("mine", 0.05)):
        write_finals(tmp_path, agent, [1, 2], "cheetah-dir", settings={"alpha": 0.07})
        fields = {"settings": {"alpha": alpha}, "trial": f"alpha={alpha}"}
        write_finals(tmp_path, agent, [1, 2], "swimmer-drift", **fields)
    notes = [note for note in report_without_figures(tmp_path).notes if "differs between" in note]
    assert notes == ["In the aggregate, mine differs between scenarios in alpha."]


def test_gap_closed_uses_the_same_learner_and_settings(tmp_path):
    for width, (context_free, oracle, mine) in {64: (0, 10, 5), 256: (10, 110, 35)}.items():
        settings = {"settings": {"width": width}, "trial": f"width={width}"}
        write_finals(tmp_path, "avg", [context_free], **settings)
        write_finals(tmp_path, "oracle_avg", [oracle], **settings)
        write_finals(tmp_path, "mine", [mine], learner="avg", **settings)
    write_finals(tmp_path, "unrelated", [50])
    write_finals(tmp_path, "random", [0])
    report = report_without_figures(tmp_path)
    gaps = get_table(report, "leaderboard").gap_closed["a"].dropna()
    assert gaps.to_dict() == {"mine (width=64)": 0.5, "mine (width=256)": 0.25}
    assert any("several oracles" in note for note in report.notes)
    report = report_without_figures(tmp_path, oracle="oracle_avg (width=64)")
    assert get_table(report, "leaderboard").normalised["a", "unrelated"] == 5


def test_notes_name_a_missing_learner_once_for_all_scenarios(tmp_path):
    for env in "ab":
        write_finals(tmp_path, "mine", [1], env, learner="avg")
    (note,) = [note for note in report_without_figures(tmp_path).notes if "No gap" in note]
    assert note.startswith("No gap closed for mine on a, b: it needs one run of avg")


def test_read_seed_runs_separates_the_seeds_of_a_shard_across_batches(tmp_path, monkeypatch):
    write_realistic_run(tmp_path / "run", "avg", [7, 3, 2**31 - 1], 1, 200_000, 4, width=3)
    monkeypatch.setattr(shard_store, "_BATCH_ROWS", 64)
    monkeypatch.setattr(seed_reader, "_IN_MEMORY_BYTES", 100)
    run = StoredRun.open(tmp_path / "run")
    seed_runs = {x.seed: x for x in seed_reader.read_seed_runs(run, 0, ["curves", "stays"])}
    assert list(seed_runs) == [7, 3, 2**31 - 1]
    for seed, seed_run in seed_runs.items():
        blocks = [synthetic_runs.make_realistic_rows(seed, i, 1, 200_000, 4) for i in range(4)]
        for table, column in (("curves", "reward"), ("stays", "dip")):
            expected = np.concatenate([block[table][column] for block in blocks])
            np.testing.assert_array_equal(seed_run.rows[table][column], expected)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """Returns the directory `report/` of a report with figures, whose names contain markup."""
    root = tmp_path_factory.mktemp("markup") / MARKUP_NAME
    for agent, slope in {MARKUP_NAME: 2, "oracle_avg": 3, "random": 0}.items():
        write_realistic_run(root / str(slope), agent, range(3), slope, env=MARKUP_ENV)
    (directory := root / "report").mkdir()
    for name in ("mine.txt", "outdated.png"):
        (directory / name).touch()
    (directory / ".written.json").write_text('["outdated.png"]')
    only_one_diagnostic = mock.patch.object(figures.curves, "list_diagnostics", lambda _: ["q"])
    with mock.patch.multiple(figures, _MAX_TIMELINES=1), only_one_diagnostic:
        process = run_cli("report", MARKUP_NAME, cwd=root.parent)
    assert (process.returncode, process.stderr) == (0, "") and MARKUP_NAME in process.stdout
    return directory


def test_page_escapes_names(markup_report):
    page = Page(markup_report.with_suffix(".html"))
    assert not page.tags & {"b", "script"} and {MARKUP_NAME, MARKUP_ENV} < set(page.texts)


def test_report_replaces_only_its_own_files_and_links_all(markup_report):
    page = Page(markup_report.with_suffix(".html"))
    linked = {link for link in page.links if not link.startswith(("data:", "#"))}
    assert linked ^ {f"report/{x.name}" for x in markup_report.glob("[!.]*")} == {"report/mine.txt"}


def test_figures_are_saved_as_png_and_as_pdf_without_type_3_fonts(markup_report):
    for kind in ("iqm", "profiles", "curves", "changes", "timeline", "diagnostics"):
        assert {path.suffix for path in markup_report.glob(f"*-{kind}*")} == {".pdf", ".png"}
    assert b"/Type3" not in (markup_report / "suite-iqm.pdf").read_bytes()


def test_csv_escapes_formulas(markup_report):
    for path in markup_report.glob("*.csv"):
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells = {cell for row in csv.reader(file) for cell in row}
        assert f"'{MARKUP_NAME}" in cells and not any(cell.startswith("=") for cell in cells)


def test_latex_escapes_names(markup_report, tmp_path):
    table = (markup_report / "leaderboard.tex").read_text("utf-8")
    assert r"=1+1\textless{}b\textgreater{}\_\% &" in table
    if shutil.which("pdflatex") and shutil.which("pdftotext"):
        tables = r"\par ".join(path.read_text("utf-8") for path in markup_report.glob("*.tex"))
        text = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}"
        (tmp_path / "paper.tex").write_text(text + r"\end{document}", "utf-8")
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)
        subprocess.run(["pdftotext", "paper.pdf"], cwd=tmp_path, check=True)
        assert re.search("=1\\+1<b>.%", (tmp_path / "paper.txt").read_text("utf-8"))


def test_report_executes_no_file_of_the_run(tmp_path, monkeypatch):
    fields = {"scenario": {"task": "mine"}, "sources": {"mine.py": "0"}, "env_code": "0"}
    write_finals(tmp_path, "avg", [1], **fields)
    (tmp_path / "0/sources").mkdir()
    for name in ("0/sources/mine.py", "0/mine.py"):
        (tmp_path / name).write_text("raise SystemError('the report executed this file')")
    monkeypatch.chdir(tmp_path / "0")
    assert any("No random baseline" in note for note in report_without_figures(".").notes)


def test_report_reads_a_stored_run_of_format_1(tmp_path):
    report = report_without_figures(Path(__file__).parents[1] / "data/early_run", out=tmp_path)
    assert report.tables["leaderboard"].lifetime[0] == pytest.approx((-116.26418 - 153.73909) / 2)
    assert any("No final return" in note for note in report.notes)


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (Estimate(1480.3, 1002.3, 1958.3), "1,480 ± 478"),
        (Estimate(-6.0612, -6.68, -5.4424), "−6.06 ± 0.62"),
        (Estimate(0.8712, 0.61, 1.2), "0.87 [0.61, 1.20]"),
        (Estimate(12.0, 3.0, math.inf), "12.0 [3.0, ∞]"),
        (Estimate(4e-4, 3e-4, 5e-4), "0.00040 ± 0.00010"),
        (Estimate(), ""),
    ],
)
def test_table_rounds_a_number_to_its_interval(cell, text):
    table = formats.Table("", "", "", {"x": "X"}, [{"x": cell}, {"x": 1}])
    assert table.format_cells()[1] == [text]


def test_latex_has_one_precision_per_column_and_the_best_in_bold():
    oracle = footnotes.AgentLabel("oracle", (("†", "privileged: context"),))
    rows = [
        {"scenario": "a", "agent": oracle, "x": Estimate(1480.3, 1002.3, 1958.3), "y": 0.5},
        {"scenario": "a", "agent": "avg", "x": Estimate(-6.0612, -6.68, -5.4424), "y": 0.25},
        {"scenario": "b", "agent": "avg", "x": Estimate(7.0, 6.0, 8.0), "y": 0.125},
    ]
    headings = {key: key for key in rows[0]}
    table = formats.Table("", "", "", headings, rows, best={"x": formats.HIGHEST, "y": -1})
    assert table.format_latex().splitlines()[4:-1] == [
        r"a & oracle\textsuperscript{$\dagger$} & "
        r"{\bfseries\boldmath 1,480.30 $\pm$ 478.00} & 0.500 \\",
        r" & avg & $-$6.06 $\pm$ 0.62 & {\bfseries\boldmath 0.250} \\",
        r"\midrule",
        r"b & avg & 7.00 $\pm$ 1.00 & 0.125 \\",
        r"\bottomrule",
        r"\multicolumn{4}{l}{\footnotesize $\dagger$ privileged: context} \\",
    ]


def test_every_table_shows_the_privileges_of_its_agents(markup_report):
    page = Page(markup_report.with_suffix(".html"))
    names = [index for index, text in enumerate(page.texts) if text == "oracle_avg"]
    assert len(names) > 5 and {page.texts[index + 1] for index in names} == {"†"}
    for path in markup_report.glob("*.tex"):
        if "oracle" in (text := path.read_text("utf-8")):
            assert "privileged: context" in text, path.name
    for path in markup_report.glob("*.csv"):
        for _, row in pd.read_csv(path).iterrows():
            if row.agent.startswith("oracle_avg"):
                assert "context" in row.get("privileges", row.agent), path.name


def test_assign_styles_gives_distinct_and_stable_styles():
    styles = palette.assign_styles([f"agent{i}" for i in range(22)])
    assert len(set(styles.values())) == len(styles)
    expected = palette.assign_styles(["mine"])["mine"]
    assert palette.assign_styles(["mine", "avg", "zero"])["mine"] == expected
