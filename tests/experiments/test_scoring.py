"""Checks the fixed score and the continual-learning metrics on stored runs."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import restore_registries
from synthetic_runs import report_without_figures, skip_probes

import nsbench
from nsbench.experiments import reference_probes
from nsbench.experiments.reports.reference import load_reference
from nsbench.experiments.scoring.scales import find_scale, store_suite_scale
from nsbench.storage.environment_identity import StoredEnvironment

pytestmark = pytest.mark.xdist_group("scoring")

SCENARIO = 'task = "skill"\nduration = 20\nregimes = [{ skill = 0 }, { skill = 1 }]\n'
SUITE = """
[budgets]
quick = { steps = 80, seeds = 2, eval_every = 20 }
[scenarios."scenarios/skills.toml"]
[scales]
"scenarios/skills.toml" = { baseline = 0, expert = 10, method = "By construction." }
"""
NEVER_LEARNS, FORGETS_ALL = "rate=0.0", "retention=0.0"
FORGETS_NOTHING, TRANSFERS = "default", "sharing=0.5"


class SkillTask(nsbench.Task):
    """The observation shows the regime, and the reward is the action."""

    spec = nsbench.Spec(obs_shape=(1,), action_size=1, horizon=10)
    params = {"skill": np.float32(0)}

    def reset(self, params, key):
        return (), jnp.reshape(params["skill"], 1)

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.reshape(params["skill"], 1), action[0])


@dataclasses.dataclass(frozen=True)
class SkillSettings(nsbench.Settings):
    rate: float = 0.1
    retention: float = 1.0
    sharing: float = 0.0


class UnfreezableAgent(nsbench.Agent):
    """Acts with its skill in the current regime, which grows by `rate` per step up to 1.

    The other skill is multiplied by `retention`, and is at least `sharing` times the current one.
    """

    defaults = SkillSettings()

    def init(self, key, settings):
        return settings, jnp.zeros(2)

    def act(self, state, obs, key):
        return state, state[1][obs.astype(int)]

    def update(self, state, transition, key):
        settings, skills = state
        is_current = jax.nn.one_hot(transition.obs[0].astype(int), 2)
        current = jnp.minimum(skills @ is_current + settings.rate, 1)
        other = jnp.maximum(settings.retention * skills, settings.sharing * current)
        return (settings, jnp.where(is_current, current, other)), {}


class SkillAgent(UnfreezableAgent):
    def keep_learned(self, trained, state):
        return trained


def register_skill_task():
    nsbench.TASKS.register("skill")(SkillTask)
    nsbench.factor("skill", neutral=0, low=0, high=1)(lambda params, x: {"skill": x})


def run_sweep(directory, **keys):
    (directory / "scenarios").mkdir(exist_ok=True)
    (directory / "scenarios/skills.toml").write_text(SCENARIO)
    (directory / "mine.toml").write_text(SUITE)
    defaults = {"suite": directory / "mine.toml", "agents": ["skill"], "out": directory / "out"}
    with restore_registries(), skip_probes():
        register_skill_task()
        nsbench.AGENTS.register("skill")(SkillAgent)
        nsbench.AGENTS.register("unfreezable")(UnfreezableAgent)
        return nsbench.sweep(workers=0, progress=False, **defaults | keys)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """Returns a sweep of scripted agents, whose suite and scenario files have been deleted."""
    directory = tmp_path_factory.mktemp("skills")
    settings = {"rate": [0, 0.1], "retention": [0, 1], "sharing": [0, 0.5]}
    keys = {"tuning": {"choose": False}, "shard_width": 16, "checkpoints": [10]}
    run_sweep(directory, settings=settings, forward_transfer=True, **keys)
    shutil.rmtree(directory / "scenarios")
    (directory / "mine.toml").unlink()
    return directory / "out"


def test_scripted_agents_have_the_known_metrics(sweep_directory):
    table = nsbench.compute_continual_metrics(nsbench.load(sweep_directory))
    assert len(table) == 16 and set(table.unit) == {"score"}
    # From scratch, a visit's rewards sum to 4.5 + 10. With a skill of 0.5, they sum to 3.5 + 15.
    columns = ["learned", "forgetting", "isolated_forgetting", "zero_shot_transfer"]
    expected = {
        NEVER_LEARNS: [False, 0, 0, 0, 0, 0],
        FORGETS_ALL: [True, 1, 1, 0, 0, 0],
        FORGETS_NOTHING: [True, 0, 0, 0, 0, 0],
        TRANSFERS: [True, 0, 0, 0.5, (18.5 - 14.5) / (20 - 14.5), 0],
    }
    for trial, values in expected.items():
        rows = table[table.trial == trial][[*columns, "forward_transfer", "plasticity_loss"]]
        np.testing.assert_allclose(rows.to_numpy(float), [values] * 2, atol=1e-5, err_msg=trial)


def test_scores_use_the_stored_scale_of_a_users_suite(sweep_directory):
    scores = nsbench.compute_scores(nsbench.load(sweep_directory)).groupby("trial").score.mean()
    assert scores[[NEVER_LEARNS, FORGETS_ALL, FORGETS_NOTHING]].tolist() == pytest.approx(
        [0, 0.725, 1]
    )


def test_scratch_jobs_are_neither_loaded_nor_reported(sweep_directory, tmp_path):
    assert set(nsbench.load(sweep_directory).lives.env) == {"skills"}
    leaderboard = report_without_figures(sweep_directory, out=tmp_path).tables["leaderboard"]
    assert set(leaderboard.scenario) == {"skills"}
    scratch = nsbench.load(sweep_directory / "scratch")
    assert scratch.lives.steps.tolist() == [40] * 32 and scratch.evaluations.empty


def test_sweep_keeps_checkpoints(sweep_directory):
    state = nsbench.load(sweep_directory).agent_state(100, trial=TRANSFERS, step=10)
    assert [x.tolist() for x in state.values() if x.ndim] == [pytest.approx([1, 0.5])]


def test_forward_transfer_needs_all_scratch_jobs(sweep_directory, tmp_path):
    copy = shutil.copytree(sweep_directory, tmp_path / "copy")
    shutil.rmtree(min((copy / "scratch").iterdir()))
    table = nsbench.compute_continual_metrics(nsbench.load(copy))
    assert table.forward_transfer.isna().all() and table.forgetting.notna().all()


def test_metrics_without_a_scale_are_in_units_of_the_return(sweep_directory, tmp_path):
    copy = shutil.copytree(sweep_directory, tmp_path / "copy", ignore=lambda *_: ["scales"])
    with pytest.warns(UserWarning, match="no score on skills: no suite gives it fixed returns"):
        assert nsbench.compute_scores(nsbench.load(copy)).score.isna().all()
    table = nsbench.compute_continual_metrics(nsbench.load(copy)).groupby("trial").first()
    assert table.loc[FORGETS_ALL, ["unit", "forgetting"]].tolist() == ["return", pytest.approx(10)]
    assert table.learned[[NEVER_LEARNS, FORGETS_ALL]].tolist() == [False, True]


def test_learned_computes_missing_baselines_or_warns(sweep_directory, tmp_path):
    ignore = shutil.ignore_patterns("scales", "baselines")
    results = nsbench.load(shutil.copytree(sweep_directory, tmp_path / "copy", ignore=ignore))
    with pytest.warns(UserWarning, match="learned is False for skill on skills"):
        assert not nsbench.compute_continual_metrics(results).learned.any()
    with restore_registries():
        register_skill_task()
        table = nsbench.compute_continual_metrics(results).groupby("trial").first()
    assert table.learned[[NEVER_LEARNS, FORGETS_ALL]].tolist() == [False, True]


def test_suite_argument_replaces_the_stored_scale(sweep_directory, tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "scenarios/skills.toml").write_text(SCENARIO)
    (tmp_path / "other.toml").write_text(SUITE.replace("expert = 10", "expert = 5"))
    results = nsbench.load(sweep_directory)
    assert nsbench.compute_scores(results, tmp_path / "other.toml").score.max() == 2
    (tmp_path / "scenarios/skills.toml").write_text(SCENARIO.replace("20", "30"))
    with pytest.warns(UserWarning, match="suite other, version 1 apply only to the unmodified"):
        nsbench.compute_scores(results, tmp_path / "other.toml")


def test_tuning_jobs_have_no_evaluations_and_the_chosen_trial_has_scratch_jobs(tmp_path):
    keys = {"settings": {"rate": [0, 0.1]}, "tuning": {"seeds": 1}, "seeds": 1, "shard_width": 2}
    results = run_sweep(tmp_path, forward_transfer=True, scratch_steps=10, **keys)
    assert nsbench.load(tmp_path / "out/tuning").evaluations.empty
    assert set(results.evaluations.step) == {0, 20, 40, 60, 80}
    assert nsbench.load(tmp_path / "out/scratch").lives.trial.tolist() == ["default"] * 2
    assert nsbench.compute_continual_metrics(results).forward_transfer.tolist() == [0]


def test_agent_that_cannot_be_frozen_is_an_error_only_with_explicit_evaluation(tmp_path):
    keys = {"agents": ["unfreezable"], "dry_run": True}
    with pytest.warns(UserWarning, match="unfreezable on skills runs without evaluation"):
        run_sweep(tmp_path, **keys)
    with pytest.raises(nsbench.UsageError, match=r"unfreezable on skills: .*keep_learned"):
        run_sweep(tmp_path, eval_every=20, settings={"rate": [0, 0.1]}, **keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scratch_steps": 10}, "scratch_steps requires forward_transfer"),
        ({"forward_transfer": "yes"}, "forward_transfer must be true or false"),
        ({"eval_every": -1}, "eval_every must be from 0"),
        ({"eval_action": "greedy"}, "greedy"),
        ({"checkpoints": [81]}, "81"),
        ({"suite": "core", "eval_action": "mean"}, "eval_action requires eval_every"),
    ],
)
def test_sweep_rejects_invalid_evaluation_keys(keys, message, tmp_path):
    with pytest.raises(nsbench.UsageError, match=message):
        run_sweep(tmp_path, **keys)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def reference_entries():
    return load_reference()


def test_reference_agents_score_at_most_1(reference_entries):
    for entry in reference_entries:
        scale = find_scale([entry.read_environment()])
        finals = [summary.numbers["final"] for summary in entry.summaries.values()]
        assert scale.normalize(finals).mean() <= 1, (entry.run.agent, entry.run.env)


def test_baseline_is_the_better_of_the_references_random_and_zero(reference_entries):
    for entry in (x for x in reference_entries if x.run.agent == "oracle_avg"):
        means = [
            np.mean([x.scores["lifetime"] for key, x in entry.baselines.items() if key[0] == name])
            for name in ("random", "zero")
        ]
        # The sampled targets of cheetah-vel deviate from their expectation.
        tolerance = 0.11 if entry.run.env == "cheetah-vel" else 0.005
        assert abs(find_scale([entry.read_environment()]).normalize(max(means))) < tolerance


@pytest.mark.parametrize(
    ("fields", "probe", "reason"),
    [
        ({"env": "cheetah-dir(duration=50)+Delay"}, "cheetah-dir", "only to the unmodified"),
        ({"env": "cheetah-dir+Delay"}, "cheetah-dir", "only to the unmodified scenario"),
        ({"env": "./cheetah-dir.toml"}, "cheetah-dir", "no suite gives it fixed returns"),
        ({"scenario": {"task": "half_cheetah"}}, "cheetah-dir", "only to the unmodified"),
        ({}, "cheetah-legs", "differ from those in the suite core, version 2"),
        ({}, "absent", "no probe shows"),
    ],
)
def test_builtin_scale_does_not_apply_to_a_modified_run(fields, probe, reason, reference_entries):
    run = next(x.run for x in reference_entries if x.run.env == "cheetah-dir")
    run, probe = dataclasses.replace(run, **fields), reference_probes.load_probe(probe)
    assert reason in find_scale([StoredEnvironment(run, probe)])


def test_builtin_scale_applies_if_only_the_evaluated_regimes_differ(reference_entries):
    run = next(x.run for x in reference_entries if x.run.env == "cheetah-dir")
    fields = {
        "env": "cheetah-dir(eval_contexts=1)",
        "scenario": run.scenario | {"eval_contexts": 1},
    }
    probe = reference_probes.load_probe("cheetah-dir")
    assert find_scale([StoredEnvironment(dataclasses.replace(run, **fields), probe)]).expert == 3433


def test_stored_scales_must_agree_and_do_not_apply_to_changes(reference_entries, tmp_path):
    entry = next(x for x in reference_entries if x.run.env == "reacher-remap")
    text = "budgets.quick = { steps = 1, seeds = 1 }\nscenarios.reacher-remap = {}\n"
    env, changed_env = (nsbench.make_env(entry.run.env, **x) for x in ({}, {"duration": 7}))
    for name, expert in {"a": 1, "b": 2}.items():
        path = tmp_path / f"{name}.toml"
        path.write_text(f"{text}scales.reacher-remap = {{ baseline = 0, expert = {expert} }}")
        store_suite_scale(tmp_path / name, nsbench.load_suite(path), entry.run.env, env)
    store_suite_scale(tmp_path / "c", nsbench.load_suite(path), entry.run.env, changed_env)
    changed = dataclasses.replace(entry.run, env=changed_env.name, scenario=changed_env.definition)
    assert "unmodified" in find_scale([StoredEnvironment(changed, None)], [tmp_path / "c"])
    environments = [entry.read_environment()]
    assert find_scale(environments, [tmp_path / "b", tmp_path / "c"]).suite == "b, version 1"
    assert "different fixed returns" in find_scale(environments, [tmp_path / x for x in "ab"])
