import dataclasses
import re
import shutil

import jax
import numpy as np
import pytest
from support import (
    Counter,
    CounterSettings,
    assert_same_results,
    assert_same_trees,
    restore_registries,
    run_cli,
)

import nsbench
from nsbench.runtime import hardware
from nsbench.runtime.job import make_job
from nsbench.storage.manifest import read_manifest, write_manifest
from nsbench.storage.sweep_index import JobRecord, SweepIndex, TuningRecord
from nsbench.utils import pytrees

pytestmark = pytest.mark.xdist_group("deploy")

SEEDS, STEPS, CHECKPOINT = [3, 4], 60, 25


def make_gear_env(low, high):
    return nsbench.make_env("point_mass", duration=20, context={"gear.x": {"uniform": [low, high]}})


ENV = make_gear_env(0.5, 1)


@dataclasses.dataclass(frozen=True)
class LearnerSettings(CounterSettings):
    width: int = 2
    scale: float = 1.0  # `init` copies it into the state.


class Learner(Counter):
    """A `Counter` that can be frozen. It never changes its field `key`."""

    defaults = LearnerSettings()

    def init(self, key, settings):
        keys = jax.random.split(key, settings.width)
        return super().init(keys, settings)._replace(total=settings.scale)

    def keep_learned(self, trained, state):
        return trained


def run_agent(agent, seeds=SEEDS, steps=STEPS, env=ENV, **options):
    return nsbench.run(env, agent, seeds=seeds, steps=steps, progress=False, workers=0, **options)


def get_draws(results, seed):
    """Returns the contexts of `seed`, and its first action."""
    segments, trace = (x[x.seed == seed] for x in (results.segments, results.trace))
    return [*segments["gear.x"], trace.action_0.iloc[0]]


def get_seed_key(directory, **options):
    job = make_job(ENV, nsbench.deploy(directory, ENV, **options), SEEDS, STEPS)
    return tuple(jax.random.key_data(job.make_seed_key(SEEDS[0])).tolist())


def list_changed_fields(directory, results, seed):
    """Returns the format 1 names of the fields that differ from those in `directory`."""
    state = results.agent_state(seed)
    old, new = map(pytrees.to_arrays, (nsbench.load(directory).agent_state(seed), state))
    names = pytrees.get_format_1_names(state)
    return {names[name] for name in old if not np.array_equal(old[name], new[name])}


@pytest.fixture(scope="module", autouse=True)
def registered_agents():
    with restore_registries():
        nsbench.AGENTS.register("counter")(Counter)
        nsbench.AGENTS.register("oracle_learner")(nsbench.oracle(Learner))
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory, registered_agents):
    directory = tmp_path_factory.mktemp("source")
    run_agent(nsbench.make_agent("oracle_learner", ENV), out=directory, checkpoints=[CHECKPOINT])
    return directory


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, source):
    directory = tmp_path_factory.mktemp("deployment")
    run_agent(nsbench.deploy(source, ENV, gain=0.5), out=directory)
    return directory


@pytest.fixture(scope="module")
def source_with_failures(tmp_path_factory, registered_agents):
    directory = tmp_path_factory.mktemp("source_with_failures")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="failed"):
        patch.setattr(hardware, "choose_shard_width", lambda *_: 3)
        agent = Counter(ENV.spec, CounterSettings(nan_at=5))
        run_agent(agent, seeds=6, steps=9, out=directory, checkpoints=[2])
    return directory


def test_deploy_continues_the_state_with_the_new_settings(source, deployment):
    results = nsbench.load(deployment)
    assert list_changed_fields(source, results, 4) == {"settings.gain", "updates", "total"}
    state = results.agent_state(4)
    assert (state.updates, state.settings.gain) == (2 * STEPS, 0.5)


def test_train_frozen_keeps_every_weight_and_continues_to_infer(tmp_path):
    directory = tmp_path / "source"
    run_agent(nsbench.make_agent("context_avg", ENV, width=4), [3], 300, out=directory)
    flags = [f"--from={directory}", "--frozen", "--env=point-goal", "--steps=250"]
    process = run_cli("train", *flags, cwd=tmp_path)
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    assert "frozen" in process.stdout and "300 steps of pretraining" in process.stdout
    results = nsbench.load(tmp_path / "runs/point-goal-context_avg-frozen")
    assert results.lives[["seed", "pretraining_steps"]].to_numpy().tolist() == [[3, 300]]
    fields = list_changed_fields(directory, results, 3)
    assert {"z", "filter.reward.hypotheses.mean"} <= fields
    pattern = r"z|learner\.(noise|episode_starts)|filter\.(belief|segment\..*|\w+\.(last|hypoth.*))"
    assert not {name for name in fields if not re.fullmatch(pattern, name)}


@pytest.mark.long
def test_deployed_avg_learns_with_new_settings_and_resumes(tmp_path):
    source, directory, env = tmp_path / "source", tmp_path / "run", make_gear_env(1, 2)
    run_agent(nsbench.make_agent("oracle_avg", ENV, width=4), [4], 300, out=source)
    agent = nsbench.deploy(source, env, actor_lr=0)
    expected = run_agent(agent, [4], 200, env)
    fields = list_changed_fields(source, expected, 4)
    assert "critic.params.first.kernel" in fields and "actor.params.first.kernel" not in fields
    assert expected.agent_state(4).obs_moments.samples > 500
    run_agent(agent, [4], 70, env, out=directory)
    assert_same_results(run_agent(agent, [4], 200, env, out=directory), expected)


def test_deployed_oracle_encodes_a_held_out_context_as_in_the_source_run(source):
    env = nsbench.make_env("point_mass", context={"gear.x": 2})
    regime = nsbench.Regime({"gear.x": np.float32(2)}, None, None, None, None)
    features = nsbench.deploy(source, env).told(regime)
    np.testing.assert_allclose(features, [(2 - 0.75) / (0.5 / np.sqrt(12))], rtol=1e-6)


def test_deploy_with_a_seed_shift_gives_the_same_agent_other_regimes(source):
    results = run_agent(nsbench.deploy(source, ENV, frozen=True, seed_shift=1000), [1004])
    assert_same_trees(results.agent_state(1004), nsbench.load(source).agent_state(4))
    assert not set(results.segments["gear.x"]) & set(nsbench.load(source).segments["gear.x"])


def test_deploy_gives_new_draws(source, deployment):
    draws = get_draws(nsbench.load(source), 3) + get_draws(nsbench.load(deployment), 3)
    assert len(set(draws)) == 8


def test_deploy_with_a_seed_shift_of_0_replays_the_draws_at_each_depth(
    source, deployment, tmp_path
):
    replay = run_agent(nsbench.deploy(deployment, ENV, seed_shift=0), [3], out=tmp_path)
    assert get_draws(replay, 3) == get_draws(nsbench.load(deployment), 3)
    source_key = get_seed_key(source, seed_shift=0)
    assert source_key == tuple(jax.random.key_data(jax.random.key(3)).tolist())
    assert nsbench.deploy(tmp_path, ENV).draw_index == nsbench.deploy(deployment, ENV).draw_index
    assert len({source_key, get_seed_key(source), get_seed_key(deployment)}) == 3


def test_deploy_pairs_the_draws_of_deployments_at_the_same_depth(source, source_with_failures):
    expected = get_seed_key(source)
    assert get_seed_key(source, frozen=True) == get_seed_key(source_with_failures) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frozen": True}, "the source run must be"), ({"seed_shift": 0}, "seed_shift")],
)
def test_run_does_not_resume_a_deployment_with_other_options(source, deployment, options, message):
    with pytest.raises(nsbench.UsageError, match=message):
        run_agent(nsbench.deploy(source, ENV, gain=0.5, **options), out=deployment)


@pytest.mark.parametrize(
    ("scenario", "settings", "message"),
    [
        ("hopper", {}, r"obs_shape \(2,\), and hopper has \(11,\)"),
        ("point-goal", {}, "no input for goal"),
        ("point_mass", {}, "expects gear.x"),
        (None, {"width": 9}, "a setting that decides a shape"),
        (None, {"scale": 2}, "scale cannot change.* field total"),
    ],
)
def test_deploy_rejects_an_incompatible_env_or_setting(source, scenario, settings, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.deploy(source, nsbench.make_env(scenario) if scenario else ENV, **settings)


def test_run_rejects_a_seed_that_the_source_run_lacks(source):
    with pytest.raises(nsbench.UsageError, match="no agent for seed 0"):
        run_agent(nsbench.deploy(source, ENV), seeds=2)


def test_deploy_rejects_an_unfinished_run(source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "copy")
    shutil.rmtree(directory / "shards/00001")
    for path in directory.glob("*/00001-*.parquet"):
        path.unlink()
    with pytest.raises(nsbench.UsageError, match="has not finished"):
        nsbench.deploy(directory, ENV)
    with pytest.raises(nsbench.UsageError, match="checkpoints: none yet"):
        nsbench.deploy(directory, ENV, step=CHECKPOINT)


def test_deploy_rejects_freezing_an_agent_without_keep_learned(source_with_failures):
    with pytest.raises(nsbench.UsageError, match="keep_learned"):
        nsbench.deploy(source_with_failures, ENV, frozen=True)


def test_deploy_keeps_the_state_and_the_failure_of_each_seed(source_with_failures, monkeypatch):
    monkeypatch.setattr(hardware, "choose_shard_width", lambda *_: 3)
    trained = nsbench.load(source_with_failures)
    with pytest.warns(UserWarning, match="failed"):
        deployed = run_agent(nsbench.deploy(source_with_failures, ENV), range(1, 6), steps=9)
    assert 0 < deployed.lives.failed.sum() < 5
    assert deployed.lives.failed.tolist() == trained.lives.failed.tolist()[1:]
    for seed in deployed.lives.query("not failed").seed:
        assert deployed.agent_state(seed).updates == 18
        assert_same_trees(deployed.agent_state(seed).key, trained.agent_state(seed).key)


@pytest.mark.parametrize(("frozen", "label"), [(False, ""), (True, ",frozen")])
def test_deploy_from_a_checkpoint_is_labelled_with_its_step(source, frozen, label):
    agent = nsbench.deploy(source, ENV, step=CHECKPOINT, frozen=frozen)
    job = make_job(ENV, agent, SEEDS, STEPS)
    assert list(job.trials) == [f"from={ENV.name},from_step={CHECKPOINT}{label}"]
    assert agent.pretraining_steps == agent.description["steps"] == CHECKPOINT
    assert agent.read_states(SEEDS).updates.tolist() == [CHECKPOINT] * 2


def test_deployments_from_two_steps_load_together(source, deployment, tmp_path):
    shutil.copytree(deployment, tmp_path / "final")
    agent = nsbench.deploy(source, ENV, step=CHECKPOINT, gain=0.5)
    assert run_agent(agent, out=tmp_path / "early").agent_state(4).updates == CHECKPOINT + STEPS
    lives = nsbench.load(tmp_path).lives
    assert sorted(lives.groupby("trial").pretraining_steps.max()) == [CHECKPOINT, STEPS]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 7}, f"no checkpoint at step 7. Its checkpoints: {CHECKPOINT}, {STEPS}"),
        ({"step": 0}, "step must be"),
        ({"from_env": "hopper"}, "unknown env of"),
        ({"trial": "gain=9"}, "unknown trial of"),
    ],
)
def test_deploy_rejects_an_unknown_selection(source, options, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.deploy(source, ENV, **options)


def test_deploy_ignores_a_failure_after_the_checkpoint(source_with_failures):
    early, final = (nsbench.deploy(source_with_failures, ENV, step=step) for step in (2, None))
    assert any(map(final.get_failure, range(6))) and not any(map(early.get_failure, range(6)))


def test_deploy_and_render_reject_an_external_run(source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "copy")
    write_manifest(directory, dataclasses.replace(read_manifest(directory), external=True))
    for load_agent in (nsbench.render, lambda path: nsbench.deploy(path, ENV)):
        with pytest.raises(nsbench.UsageError, match="to_gymnasium, so it has no agent state"):
            load_agent(directory)


def make_sweep_index(directory, run, jobs):
    """Writes a sweep whose jobs are copies of `run`, each given as (env, agent, trial, seeds)."""
    index = SweepIndex(directory, "mujoco", 0, 1000)
    for number, (env, agent, trial, seeds) in enumerate(jobs):
        path = shutil.copytree(run, directory / f"runs/{number:03d}-job")
        manifest = read_manifest(path)
        (settings,) = manifest.settings.values()
        changes = {"env": env, "agent": agent, "settings": {trial: settings}, "seeds": seeds}
        shards = [[[trial, seed]] for seed in seeds]
        write_manifest(path, dataclasses.replace(manifest, shards=shards, **changes))
        relative_path = path.relative_to(directory).as_posix()
        job = JobRecord(relative_path, env, agent, {trial: {}}, seeds, STEPS, "cpu", width=1)
        index.entries.append(job)
    index.write_json()
    return index


def test_deploy_selects_the_tuned_trial_of_a_sweep_with_the_seeds_of_all_its_jobs(source, tmp_path):
    name = "oracle_learner"
    jobs = [("a", name, "x", [0, 1]), ("a", name, "y", [3, 4]), ("a", name, "y", [6, 5])]
    jobs += [("a", "counter", "x", [0, 1]), ("b", name, "x", [0, 1])]
    index, options = make_sweep_index(tmp_path, source, jobs), {}
    for argument, value, choices in [
        ("from_env", "a", "'a', 'b'"),
        ("agent", name, f"'counter', '{name}'"),
        ("trial", None, "'x', 'y'"),
    ]:
        with pytest.raises(nsbench.UsageError, match=f"Choose one with {argument}: {choices}"):
            nsbench.deploy(tmp_path, ENV, **options)
        options[argument] = value

    index.choices = [TuningRecord("a", name, ["x", "y"], [], [0], STEPS, "final", False, trial="y")]
    index.write_json()
    agent = nsbench.deploy(tmp_path, ENV, **options)
    expected = nsbench.deploy(source, ENV).read_states([4, 3, 3, 4])
    assert_same_trees(agent.read_states([5, 6, 3, 4]), expected)
    assert nsbench.deploy(tmp_path, ENV, **options | {"trial": "x"}).description["trial"] == "x"
