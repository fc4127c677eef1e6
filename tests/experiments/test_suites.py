import dataclasses
import functools
import hashlib
import json
import re
from pathlib import Path

import pytest

import nsbench
from nsbench.agents.avg.agent import AVG
from nsbench.analysis.scores import ScoreScale
from nsbench.experiments import reference_probes
from nsbench.experiments.suite import SUITES
from nsbench.experiments.sweeps.plan import read_plan
from nsbench.probe.rollouts import record_probe
from nsbench.runtime import hardware
from nsbench.runtime.stream import get_state_bytes
from nsbench.storage.probe_comparison import find_probe_difference

# Published results cite these versions, so any change to a suite requires a new version.
SUITE_HASHES = {
    ("core", 2): "dfe50ec33a0e",
    ("lifelong", 2): "2519d92fb044",
    ("linear", 1): "bef997029051",
    ("secbad", 1): "da5d5ddb4fb9",
    ("secbad-paper", 1): "9fe7243ab3d2",
    ("tabular", 1): "65efc92e99e0",
    ("visual", 1): "61ee855c2e5d",
}
FIXED_RETURNS = {
    ("core", 2): [
        *[(0, 3433), (0, 1660), (-1000, -686), (146, 437)],
        *[(-6, 273), (0.3, 29.8), (-11.84, -5.81)],
    ],
    ("lifelong", 2): [(0, 4500), (0, 4500), (146, 1900), (0, 4500)],
}


@pytest.mark.parametrize("name", SUITES)
def test_suite_content_matches_its_version(name):
    suite = nsbench.load_suite(name)
    scenarios = [nsbench.make_env(n).definition | {"description": ""} for n in suite.scenarios]
    optional = [suite.by_budget, suite.changes, suite.eval_every, suite.scratch_steps]
    optional.append({name: x for name, x in suite.budget_eval_every.items() if x})
    content = [suite.budgets, suite.scenarios, scenarios, *filter(None, optional)]
    text = json.dumps(content, sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == SUITE_HASHES[name, suite.version]
    returns = [(scale.baseline, scale.expert) for scale in suite.scales.values()]
    assert returns == FIXED_RETURNS.get((name, suite.version), [])


def test_suite_settings_of_a_learner_apply_to_agents_that_wrap_it(scratch_registries):
    nsbench.AGENTS.register("mine")(nsbench.context(AVG))
    settings = nsbench.load_suite("core").settings
    assert settings("swimmer-drift", "mine") == {"width": 128, "alpha": 0.04}
    assert settings("swimmer-drift", "oracle_avg", "paper") == {"width": 256, "alpha": 0.04}
    assert settings("swimmer-drift", "zero") == {}


def test_suite_settings_of_a_wrapper_apply_only_to_it():
    suite = nsbench.load_suite("tabular")
    tables = {"restartq_ucb": {"soft": True}}
    suite = dataclasses.replace(suite, scenarios={"lock-fast": tables})
    assert suite.settings("lock-fast", "restartq_ucb") == {"soft": True}
    assert suite.settings("lock-fast", "timed_ucbmq") == {}


def test_suite_settings_for_a_deployment_omit_what_training_has_fixed():
    assert nsbench.load_suite("core").settings("swimmer-drift", "avg", deployed=True) == {
        "alpha": 0.04
    }
    settings = nsbench.load_suite("visual").settings("point-pixels", "pad", deployed=True)
    assert settings == {"adapt_head": False, "adapt_lr": 5e-4}


@pytest.mark.parametrize(("name", "agent"), [("secbad", "secbad"), ("visual", "pad")])
def test_sweep_applies_the_settings_and_changes_of_a_budget(name, agent, tmp_path, capsys):
    scenario = next(iter(nsbench.load_suite(name).scenarios))
    options = {"scenarios": [scenario], "agents": [agent], "out": tmp_path, "dry_run": True}
    nsbench.sweep(suite=name, budget="paper", seeds=1, **options)
    expected = {
        "secbad": ["rollout=400", "entropy=0.01", "decode_states=False", "10,603,200"],
        "visual": ["pixels.size=100", "convs=11", "shared=8", "To run: 1"],
    }
    printed = capsys.readouterr().out
    assert all(text in printed for text in expected[name]), printed


def test_suite_override_replaces_all_budget_changes_under_its_key():
    suite = nsbench.load_suite("visual")
    assert suite.merge_changes("point-pixels", "paper", {"pixels": False}) == {"pixels": False}
    assert suite.merge_changes("point-goal", "paper", {}) == {}


def test_shard_width_is_limited_by_the_size_of_the_pretraining_state():
    env = nsbench.make_env("point-pixels", **{"pixels.size": 100})
    size = get_state_bytes(env, nsbench.make_agent("pad", env, replay_mb=4096))
    assert size == pytest.approx(100_000 * 100 * 100 * 3, rel=0.02)
    assert hardware.choose_shard_width(30, 1, lambda: size) == 2


def test_suite_steps_are_computed_from_episodes():
    suite = nsbench.load_suite("tabular")
    steps = [suite.steps(nsbench.make_env(name)) for name in ("lock-fast", "river-slow")]
    assert steps == [250_000, 1_000_000] and "width" not in suite.settings("lock-fast", "avg")
    with pytest.raises(nsbench.UsageError, match="counts episodes"):
        suite.steps(nsbench.make_env("point-goal", episodes=False))


def test_sweep_with_batched_shards_reports_regret_and_restarts(tmp_path):
    results = nsbench.sweep(
        scenarios=["lock-swap"],
        agents=["restartq_ucb"],
        steps=12_500,
        seeds=5,
        shard_width=4,
        out=tmp_path,
        workers=0,
    )
    assert [run["shard_width"] for run in results.manifests.values()] == [3]
    row = nsbench.report(tmp_path).tables["dynamic_regret"].iloc[0]
    assert row.restarts == pytest.approx(2)
    optimal_return = row.dynamic_regret / 2500 + results.episodes.episode_return.mean()
    assert optimal_return == pytest.approx(0.9134, rel=0.01)


USER_SUITE = """
description = "Mine."
[budgets]
quick = { steps = 1_000, seeds = 3, width = 16, eval_every = 500 }
[scenarios]
point-goal = { oracle_avg.gamma = 0.5, context_avg.filter.hazard = 0.01, avg.alpha = 0.2 }
"scenarios/far.toml" = {}
[scales]
point-goal = { baseline = -5, expert = 80.5 }
[eval_every]
"scenarios/far.toml" = 0
"""


def write_suite(directory, text=USER_SUITE, name="mine.toml"):
    (directory / "scenarios").mkdir(exist_ok=True)
    (directory / "scenarios/far.toml").write_text('task = "point_mass"')
    (directory / name).write_text(text)
    return directory / name


def test_user_suite_has_paths_relative_to_its_file(tmp_path):
    suite = nsbench.load_suite(write_suite(tmp_path))
    far = str(tmp_path / "scenarios/far.toml")
    assert list(suite.scenarios) == ["point-goal", far]
    assert suite.locate_scenario("scenarios/far.toml") == far
    assert suite.scales == {"point-goal": ScoreScale(-5, 80.5, "", "mine, version 1")}
    assert [suite.get_eval_every(name) for name in suite.scenarios] == [500, None]
    (tmp_path / "plan.toml").write_text('suite = "mine.toml"\nagents = ["zero"]')
    assert read_plan(tmp_path / "plan.toml", {}).scenarios == [("point-goal", {}), (far, {})]


def test_user_suite_never_has_the_name_of_a_builtin_one(tmp_path):
    assert nsbench.load_suite(write_suite(tmp_path, name="core.toml")).name == "./core.toml"


def test_suite_settings_of_a_variant_do_not_apply_to_its_learner(tmp_path):
    settings = functools.partial(nsbench.load_suite(write_suite(tmp_path)).settings, "point-goal")
    assert settings("avg") == {"width": 16, "alpha": 0.2}
    assert settings("oracle_avg") == {"width": 16, "alpha": 0.2, "gamma": 0.5}
    assert settings("context_avg") == {"width": 16, "alpha": 0.2, "filter.hazard": 0.01}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[scales]", "[scale]", "unknown key 'scale'. Did you mean scales"),
        ("expert = 80.5", "expert = -5", "scales.point-goal.expert must exceed the baseline -5"),
        ("expert = 80.5", "expert = 3.400", "ambiguous"),
        ("expert = 80.5", "expert = nan", "finite"),
        (", expert = 80.5", "", "scales.point-goal needs the return expert"),
        ("point-goal = { baseline", "point = { baseline", r"unknown scenario in \[scales\]"),
        ('"scenarios/far.toml" = {}', "far.toml = {}", 'needs quotes: "far.toml"'),
        ('"scenarios/far.toml" = {}', '"near.toml" = {}', "near.toml, which does not exist"),
        ("seeds = 3, ", "", "budgets.quick needs seeds"),
        ("width", "widht", "unknown key of budgets.quick: 'widht'"),
        ("{}\n", "3\n", "must be a table, got 3"),
        ("avg.alpha", "avg.alhpa", "avg in the suite mine: unknown setting 'alhpa'"),
        (", avg.alpha", ", agv.alpha", "agv in the suite mine: unknown agent"),
    ],
)
def test_user_suite_with_a_mistake_gives_a_one_line_error(old, new, message, tmp_path):
    path = write_suite(tmp_path, USER_SUITE.replace(old, new))
    with pytest.raises(nsbench.UsageError, match=message) as error:
        nsbench.load_suite(path).settings("point-goal", "zero")
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["core", "lifelong"])
def test_suite_has_a_scale_for_each_scenario_and_sets_the_width_of_each_learner(name):
    suite = nsbench.load_suite(name)
    assert suite.scales.keys() == suite.scenarios.keys()
    assert all(map(reference_probes.load_probe, suite.scenarios))
    assert all(scale.method for scale in suite.scales.values())
    for agent in (x for x in nsbench.AGENTS if re.search("avg|_r?ac", x)):
        assert suite.settings(next(iter(suite.scenarios)), agent, "paper")["width"] == 256, agent


def test_lifelong_has_enough_training_steps_per_evaluated_regime():
    suite = nsbench.load_suite("lifelong")
    for name in suite.scenarios:
        regime_count = nsbench.make_env(name).count_evaluation_contexts()
        assert suite.get_eval_every(name) >= 5_000 * regime_count


@pytest.mark.long
@pytest.mark.optimised
@pytest.mark.parametrize("name", nsbench.load_suite("lifelong").scenarios)
def test_lifelong_scenario_matches_the_probe_of_its_fixed_returns(name):
    probe = record_probe(nsbench.make_env(name), 2_000_000)
    assert find_probe_difference(reference_probes.load_probe(name), probe) is None


def test_suite_in_the_manual_is_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs/suites.md").read_text("utf-8")
    (tmp_path / "mine.toml").write_text(re.search("```toml\n(.*?)```", page, re.S)[1])
    (tmp_path / "slow.toml").touch()
    suite = nsbench.load_suite(tmp_path / "mine.toml")
    assert suite.settings("point-goal", "avg") == {"width": 64, "gamma": 0.9}
