"""Compares the baselines with full-length runs of the agents `random` and `zero`."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import parse_env
from synthetic_runs import clear_baseline_cache, report_without_figures, skip_probes

import nsbench
from nsbench.analysis import scores
from nsbench.analysis.seed_reader import read_seed_runs
from nsbench.experiments.baselines import backfill, jobs, sampled_env
from nsbench.experiments.baselines.cache import hash_package_source
from nsbench.experiments.baselines.estimation import combine_errors
from nsbench.experiments.baselines.storage import BASELINE_NAMES, select_baselines
from nsbench.recording import interval_sums
from nsbench.storage.stored_run import StoredRun

SCORES = ("final", "lifetime", "total_reward")
FORMAT_1_RUN = Path(__file__).parents[1] / "data/early_run"


class Steady(nsbench.Task):
    """The reward is 1 plus the action."""

    spec = nsbench.Spec(obs_shape=(1,), action_size=1, horizon=50)

    def reset(self, params, key):
        return (), jnp.zeros(1)

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.zeros(1), 1 + action[0])


class Falling(Steady):
    """Terminates with a probability that grows with `reward_scale`."""

    def step(self, params, state, action, key):
        falls = jax.random.uniform(key) < 0.02 * params["reward_scale"] ** 2
        return state, nsbench.Outcome(jnp.zeros(1), 1 + action[0], falls)


@pytest.fixture(autouse=True)
def _isolate(tmp_path, monkeypatch, scratch_registries):
    clear_baseline_cache(monkeypatch)
    monkeypatch.chdir(tmp_path)
    nsbench.TASKS.register("steady")(Steady)
    nsbench.TASKS.register("falling")(Falling)
    with skip_probes():
        yield


@pytest.fixture
def expensive_steps(monkeypatch):
    """Samples the tasks above as if they had physics."""
    monkeypatch.setattr(sampled_env, "is_cheap", lambda env: False)


def run_agent(env, agent, directory, seeds=2, steps=200):
    options = {"seeds": seeds, "steps": steps, "workers": 0, "progress": False, "trace": (0, 0)}
    nsbench.run(env, nsbench.make_agent(agent, env), out=directory, **options)
    return StoredRun.open(Path(directory))


def read_scores(run):
    shards = range(len(run.manifest.shards))
    return [
        scores.Returns.from_seed_run(seed_run).compute_scores(seed_run.budget)
        | {"total_reward": scores.sum_over_steps(seed_run.rows["curves"])}
        for shard in shards
        for seed_run in read_seed_runs(run, shard, scores.RETURN_TABLES)
    ]


def compute_baselines(run, env):
    """Returns the baselines by name, and the seeds that had to be simulated."""
    with mock.patch.object(jobs, "run_requests", wraps=jobs.run_requests) as run_requests:
        baselines = jobs.compute_run_baselines(run, env, 0)
    seeds = [s for call in run_requests.call_args_list for x in call.args[0] for s in x.job.seeds]
    return {
        name: list(select_baselines(baselines, name).values()) for name in BASELINE_NAMES
    }, seeds


def test_baselines_of_a_cheap_task_equal_full_length_runs():
    env = nsbench.make_env("linear-slow", duration={"geometric": 100})
    runs = {name: run_agent(env, name, name, steps=2_000) for name in BASELINE_NAMES}
    baselines, _ = compute_baselines(runs["zero"], env)
    for name, run in runs.items():
        assert [x.scores for x in baselines[name]] == list(map(pytest.approx, read_scores(run)))
        assert combine_errors(baselines[name], "final") == 0


@pytest.mark.parametrize(
    "scenario",
    [
        'task = "steady"\nduration = { geometric = 15_000 }\ncontext.reward_scale.uniform = [1, 3]',
        # The period equals the length of a stratum.
        'task = "steady"\nduration = 125\nregimes = [{}, { reward_scale = 3 }]',
        'task = "steady"\nclock = "episodes"\ncontext.reward_scale = {sine = [1, 3], period = 5e3}',
        'task = "falling"\nduration = 33_000\ncontext.reward_scale.choice = [0.3, 1, 3]',
    ],
    ids=["slow", "periodic", "episode_clock", "terminating"],
)
def test_sampled_baselines_are_within_their_stated_error(expensive_steps, scenario):
    env = parse_env(scenario)
    run = run_agent(env, "random", "run", seeds=2, steps=100_000)
    assert sampled_env.choose_design(env, 100_000).sample_steps <= 20_000
    baselines, expected = compute_baselines(run, env)[0]["random"], read_scores(run)
    for score in SCORES:
        true_mean = np.mean([x[score] for x in expected])
        sample_mean = np.mean([x.scores[score] for x in baselines])
        error = combine_errors(baselines, score)
        assert abs(true_mean - sample_mean) < 1.5 * error < 0.3 * true_mean


def test_sampled_baseline_curve_follows_the_schedule(expensive_steps):
    env = parse_env('task = "steady"\nduration = 80_000\nregimes = [{}, { reward_scale = 3 }]')
    (baseline,) = compute_baselines(run_agent(env, "zero", "run", 1, 100_000), env)[0]["zero"]
    assert baseline.curve == pytest.approx([50] * 40 + [150] * 10)
    assert [baseline.scores[x] for x in SCORES] == pytest.approx([150, 70, 140_000], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "changes", "sample_steps"),
    [
        ("cheetah-dir", {}, 250_000),
        ("lilac-cheetah", {}, 250_000),
        ("hopper-physics", {}, 240_000),
        ("hopper-physics", {"clock": "episodes"}, None),
        ("cheetah-dir", {"episodes": False}, None),
        ("cheetah-recurring", {"regimes": [{}, {"direction": -1, "duration": 9}]}, None),
        ("point-goal", {}, None),
    ],
)
def test_choose_design_samples_only_where_skipping_is_valid(name, changes, sample_steps):
    env = nsbench.make_env(name, "mujoco", **changes)
    design = sampled_env.choose_design(env, 5_000_000)
    assert (design and design.sample_steps) == sample_steps
    assert sampled_env.choose_design(nsbench.Wrapper(env), 5_000_000) is None


def test_baseline_cache_supplies_seeds_of_the_same_length():
    env = parse_env('task = "steady"')
    first, simulated = compute_baselines(run_agent(env, "zero", "a"), env)
    assert simulated == [0, 1]
    second, simulated = compute_baselines(run_agent(env, "random", "b", seeds=3), env)
    assert simulated == [2] and second["random"][:2] == first["random"]
    assert compute_baselines(run_agent(env, "zero", "c", steps=300), env)[1] == [0, 1]


def test_baselines_are_shared_by_runs_and_sweeps_and_stored_in_both(monkeypatch):
    env = nsbench.make_env("steady")
    compute_baselines(run_agent(env, "zero", "first"), env)
    keys = {"scenarios": ["steady"], "agents": ["zero"], "steps": 200, "seeds": [1, 2]}
    nsbench.sweep(out="sweep", workers=0, progress=False, **keys)
    assert nsbench.load("sweep/baselines").lives.seed.tolist() == [2, 2]
    assert compute_baselines(run_agent(env, "zero", "run", seeds=3), env)[1] == []

    clear_baseline_cache(monkeypatch)
    monkeypatch.delitem(nsbench.TASKS, "steady")  # The report cannot recompute them.
    for name, seed_count in (("run", 3), ("sweep", 2)):
        report = report_without_figures(shutil.move(name, f"moved[{name}]"))
        assert report.tables["leaderboard"].set_index("agent").seeds["random"] == seed_count
    assert compute_baselines(StoredRun.open(Path("moved[run]")), env)[1] == []


def test_baselines_of_a_deployment_use_its_draw_index():
    env = parse_env('task = "steady"\nduration = 70\ncontext.reward_scale.uniform = [1, 3]')
    trained, _ = compute_baselines(run_agent(env, "zero", "source", 1), env)
    options = {"seeds": 1, "steps": 200, "workers": 0, "progress": False}
    nsbench.run(env, nsbench.deploy("source", env), out="deployed", **options)
    run = StoredRun.open(Path("deployed"))
    deployed, _ = compute_baselines(run, env)
    assert trained["zero"][0].scores != deployed["zero"][0].scores
    assert deployed["zero"][0].scores == pytest.approx(read_scores(run)[0])


def test_baseline_cache_misses_after_an_edit_of_the_reward(monkeypatch):
    for reward in (1.0, 2.0):
        outcome = (), nsbench.Outcome(jnp.zeros(1), reward)
        monkeypatch.setattr(Steady, "step", lambda *_, outcome=outcome: outcome)
        env = parse_env('task = "steady"')
        baselines, _ = compute_baselines(run_agent(env, "zero", f"run{reward}"), env)
        assert baselines["zero"][0].scores["lifetime"] == 50 * reward


@pytest.mark.parametrize("module", [scores, interval_sums, sampled_env])
def test_baseline_cache_key_covers_untraced_code(module):
    with mock.patch.object(Path, "read_bytes", autospec=True, return_value=b"") as read_bytes:
        hash_package_source.__wrapped__()
    assert Path(module.__file__) in [call.args[0] for call in read_bytes.call_args_list]


def test_baseline_cache_is_not_used_for_a_task_with_a_callback(monkeypatch):
    def step(self, params, state, action, key):
        shape = jax.ShapeDtypeStruct((), jnp.float32)
        value = jax.pure_callback(lambda _: reward, shape, action, vmap_method="sequential")
        return state, nsbench.Outcome(jnp.zeros(1), value)

    monkeypatch.setattr(Steady, "step", step)
    for reward in np.float32([1, 2]):
        env = parse_env('task = "steady"')
        baselines, _ = compute_baselines(run_agent(env, "zero", f"run{reward}", 1, 50), env)
        assert baselines["zero"][0].scores["lifetime"] == 50 * reward


def test_baseline_env_hash_covers_the_compiled_model(tmp_path):
    def hash_env(timestep_scale):
        env = nsbench.make_env("reacher-remap", "mujoco")
        env.task.model.opt.timestep *= timestep_scale
        try:
            return jobs.BaselineRequest(tmp_path, env, 100, 1000, "cpu").env_hash
        finally:
            env.task.model.opt.timestep /= timestep_scale

    assert hash_env(1) == hash_env(1) != hash_env(2)


@pytest.mark.parametrize(("commit", "is_computed"), [("0", True), ("0-dirty", False)])
def test_backfill_skips_a_run_whose_model_may_have_been_edited(tmp_path, commit, is_computed):
    env = nsbench.make_env("reacher-remap", "mujoco")
    manifest = jobs.BaselineRequest(tmp_path, env, 100, 1000, "cpu").manifest
    format_1_run = dataclasses.replace(manifest, physics_code=None, commit=commit)
    with mock.patch.object(backfill, "compute_baselines") as compute:
        backfill.backfill_baselines(format_1_run, [0])
    assert compute.called == is_computed


def test_report_names_a_damaged_baseline_file():
    env = parse_env('task = "steady"')
    compute_baselines(run_agent(env, "zero", "run"), env)
    (path,) = Path("run/baselines").iterdir()
    path.write_text(path.read_text().replace('"lifetime": 50.0', '"lifetime": 51.0'))
    with pytest.raises(nsbench.RunError, match=path.name):
        report_without_figures("run")


def test_report_computes_missing_baselines_only_with_unchanged_code(monkeypatch):
    run_agent(parse_env('task = "steady"'), "zero", "run")
    assert report_without_figures("run").tables["leaderboard"].agent.tolist() == ["zero", "random"]
    monkeypatch.setattr(Steady, "step", lambda *_: ((), nsbench.Outcome(jnp.zeros(1), 7.0)))
    assert any("No random baseline covers" in note for note in report_without_figures("run").notes)


@pytest.mark.parametrize(("sample_steps", "agents"), [(100, ["avg"]), (250, ["avg", "random"])])
def test_report_uses_a_format_1_sample_only_if_it_covers_the_run(sample_steps, agents):
    shutil.copytree(FORMAT_1_RUN, "run")
    sample = {"steps": sample_steps, "returns": [-90.0], "rates": [-0.9]}
    Path("run/yardsticks.json").write_text(json.dumps({"random": sample}))
    report = report_without_figures("run")
    assert report.tables["leaderboard"].agent.tolist() == agents
    assert any("No random baseline covers all steps of seeds 100" in x for x in report.notes)


def test_report_computes_the_baselines_of_a_format_1_run():
    with tarfile.open(Path(__file__).parents[1] / "data/format_1/oracle_avg.tar.xz") as archive:
        archive.extractall(filter="data")
    stored = StoredRun.open(Path("run")).manifest
    random = run_agent(nsbench.make_env(stored.env), "random", "random", stored.seeds, stored.steps)
    if random.manifest.env_code != stored.env_code:
        pytest.skip("This version of JAX traces other code than the one that wrote the sample.")
    board = report_without_figures("run").tables["leaderboard"].set_index("agent")
    assert board.lifetime["random"] == pytest.approx(read_scores(random)[0]["lifetime"])
