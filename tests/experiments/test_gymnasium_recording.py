import copy
import functools
import gc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import TABLES

import nsbench
from nsbench.execution import shard_loop
from nsbench.experiments.gymnasium_adapter import adapter, seed_writer
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.reference import OPTIONS
from nsbench.storage import schema
from nsbench.storage.probe import PROBE_NAME

CHUNK_STEPS, TRACE_STEPS, BIN_STEPS = 50, 100, 70
STEPS = 260  # More than the trace, and no multiple of a chunk or of a bin.


class Scripted(nsbench.Agent):
    """Its action is exact in float32, so that it is the same in NumPy and in JAX."""

    def init(self, key, settings):
        return jnp.int32(0)

    def act(self, state, obs, key):
        return state + 1, choose_action(jnp, obs, state)

    def update(self, state, transition, key):
        return state, {}


def choose_action(numpy, obs, step):
    return numpy.where(obs[..., :2] > 0, -0.25, 0.5) + numpy.where(step % 7 < 2, 1.0, 0.0)


class Terminating(nsbench.TASKS["point_mass"]):
    """Ends episodes at times that depend on the seed, by termination and by divergence."""

    can_terminate = True

    def step(self, params, state, action, key):
        state, outcome = super().step(params, state, action, key)
        ends = {"terminated": state[0] > 0.7, "diverged": state[1] > 0.9}
        return state, outcome._replace(**ends)


@pytest.fixture(scope="module")
def env():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(nsbench.TASKS.data, "point_mass", Terminating)
        patch.setattr(seed_writer, "_CHUNK_STEPS", CHUNK_STEPS)
        for module in (schema, seed_writer):
            patch.setattr(module, "DEFAULT_TRACE_STEPS", TRACE_STEPS)
        # Every adapter of a test shares the compiled functions.
        patch.setattr(adapter, "CompiledEnv", functools.cache(adapter.CompiledEnv))
        yield nsbench.make_env("point-goal", horizon=20, duration=30, hint=0.1)


@pytest.fixture(scope="module")
def expected(env):
    options = {"steps": STEPS, "bin_steps": BIN_STEPS, "workers": 0, "progress": False}
    return nsbench.run(env, Scripted(env.spec), seeds=[3, 4], **options)


@pytest.fixture
def make_recorded(env, tmp_path):
    options = {"out": tmp_path, "agent": "Scripted", "bin_steps": BIN_STEPS}
    return functools.partial(nsbench.to_gymnasium, env, **options)


def run_policy(gym, seed, steps, nan_step=None):
    obs, _ = gym.reset(seed=seed)
    for step in range(steps):
        action = choose_action(np, obs, step) * (np.nan if step == nan_step else 1)
        obs, _, terminated, truncated, _ = gym.step(action)
        if terminated or truncated:
            obs, _ = gym.reset()
    return gym


def assert_same_tables(actual, expected):
    for name in TABLES:
        # An external agent's size is unknown.
        omitted = ["external", "agent_bytes"] if name == "lives" else []
        tables = (getattr(results, name).drop(columns=omitted) for results in (actual, expected))
        pd.testing.assert_frame_equal(*tables, rtol=1e-5, atol=1e-5, obj=name)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("budget", [STEPS, None])
def test_recording_gives_the_tables_of_run(make_recorded, expected, tmp_path, budget, monkeypatch):
    monkeypatch.setattr(shard_loop, "SAVE_SECONDS", 0)
    gym = make_recorded(steps=budget)
    for seed in (3, 4):
        run_policy(gym, seed, STEPS + 50 if budget else STEPS)
        if not budget:
            gym.close()
    results = nsbench.load(tmp_path)
    assert_same_tables(results, expected)
    episodes = results.episodes
    assert episodes.terminated.any() and episodes.diverged.any() and (episodes.length == 20).any()
    assert results.lives.external.all()
    ((expected_directory, expected_manifest),) = expected.manifests.items()
    for directory, manifest in results.manifests.items():
        assert manifest["env_code"] == expected_manifest["env_code"]
        assert (directory / PROBE_NAME).read_bytes() == (
            expected_directory / PROBE_NAME
        ).read_bytes()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_batched_recording_gives_the_tables_of_run(make_recorded, expected, tmp_path, mode):
    gym = make_recorded(num_envs=2, autoreset_mode=mode, steps=STEPS, independent=True)
    obs, _ = gym.reset(seed=3)
    step_counts, is_skipped = np.zeros((2, 1), int), np.zeros(2, bool)
    while step_counts.min() < STEPS:
        obs, _, terminated, truncated, _ = gym.step(choose_action(np, obs, step_counts))
        step_counts[~is_skipped] += 1
        is_skipped = (terminated | truncated) & (mode == "NextStep")
    assert_same_tables(nsbench.load(tmp_path), expected)


def test_report_data_pools_the_seeds_beside_a_native_run(make_recorded, expected, tmp_path):
    for seed in (3, 4):
        run_policy(make_recorded(steps=STEPS), seed, STEPS)
    (scenario,) = collect_report_data([tmp_path, *expected.manifests], OPTIONS).scenarios
    external, native = scenario.agents
    assert external.seeds == native.seeds == {3, 4}
    np.testing.assert_allclose(external.get_metric("final"), native.get_metric("final"), rtol=1e-5)


def test_lockstep_seeds_get_a_privilege(make_recorded, tmp_path):
    gyms = [make_recorded(steps=3) for _ in range(3)]
    for seed, gym in enumerate(gyms):
        gym.reset(seed=seed + 10)
    for gym in gyms * 3:
        if any(gym.step(np.zeros(2))[2:4]):
            gym.reset()
    assert nsbench.load(tmp_path).lives.privileges.tolist() == ["parallel environments"] * 3


@pytest.mark.parametrize(
    ("privileges", "reset_keys", "step_keys"),
    [
        (["context in pretraining"], "", ""),
        (["hint"], "", "hint"),
        (["regime"], "", "context features segment age changed hint"),
        (["context"], "context features next_features", "context features next_features"),
    ],
)
def test_info_has_only_the_declared_privileges(
    make_recorded, tmp_path, privileges, reset_keys, step_keys
):
    gym = make_recorded(steps=1, privileges=privileges, pretraining_steps=7)
    assert gym.reset(seed=0)[1].keys() == set(reset_keys.split())
    assert gym.step(np.zeros(2))[4].keys() == {"diverged", *step_keys.split()}
    (row,) = nsbench.load(tmp_path).lives.itertuples()
    assert ([row.privileges], row.pretraining_steps, row.finished) == (privileges, 7, True)


def test_next_features_are_the_features_of_the_following_step(make_recorded):
    gym = make_recorded(steps=70, privileges="context")
    infos = [gym.reset(seed=0)[1]]
    for _ in range(70):
        *_, terminated, truncated, info = gym.step(np.zeros(2))
        infos.append(info)
        if terminated or truncated:
            np.testing.assert_equal(gym.reset()[1]["features"], info["next_features"])
    features = np.array([info["features"] for info in infos[1:]])
    np.testing.assert_equal([info["next_features"] for info in infos[:-1]], list(features))
    assert np.ptp(features, axis=0).any()


def test_reset_cannot_depart_from_the_schedule(make_recorded, tmp_path):
    gym = make_recorded(steps=2)
    with pytest.raises(nsbench.UsageError, match="requires a seed"):
        gym.reset()
    gym.reset(seed=9)  # A seed without steps leaves no directory.
    first_obs = gym.reset(seed=3)[0]
    np.testing.assert_equal(gym.reset()[0], first_obs)
    assert not any(gym.step(np.zeros(2))[2:4])
    with pytest.raises(nsbench.UsageError, match="during an episode"):
        gym.reset()
    with pytest.raises(nsbench.UsageError, match="would restart the schedule after 1 recorded"):
        gym.reset(seed=4)
    with pytest.raises(nsbench.UsageError, match="cannot be copied"):
        copy.deepcopy(gym)
    gym.step(np.zeros(2))
    assert (gym.reset()[0] != first_obs).all()  # After the budget, nothing is recorded.
    assert nsbench.load(tmp_path).lives[["seed", "steps"]].values.tolist() == [[3, 2]]


def test_recorded_seed_is_never_resumed(env, make_recorded, tmp_path):
    late = make_recorded()
    late.reset(seed=0)
    with pytest.warns(UserWarning, match="stopped after 5 of 10 steps"):
        run_policy(gym := make_recorded(steps=10), 0, 5).close()
    with pytest.raises(nsbench.UsageError, match="has ended after 5 steps"):
        run_policy(gym, None, 1)
    for resume in (lambda: make_recorded().reset(seed=0), lambda: run_policy(late, None, 2)):
        with pytest.raises(nsbench.UsageError, match="seed 0 has been recorded"):
            resume()
    results = nsbench.load(tmp_path)
    assert results.lives[["steps", "budget", "finished"]].values.tolist() == [[5, 10, False]]
    (directory,) = results.manifests
    with pytest.raises(nsbench.UsageError, match="recorded through to_gymnasium"):
        nsbench.run(env, Scripted(env.spec), seeds=[0], steps=10, out=directory)
    with pytest.raises(nsbench.UsageError, match="external"):
        results.agent_state(0)
    with pytest.raises(nsbench.UsageError, match="is a run or a sweep"):
        make_recorded(out=directory)


def test_seeds_of_one_directory_must_have_equal_declarations(make_recorded):
    run_policy(make_recorded(steps=2), 0, 2)
    with pytest.raises(nsbench.UsageError, match=r"privileges must be \[\], .* got \['hint'\]"):
        run_policy(make_recorded(steps=2, privileges=["hint"]), 1, 2)
    with pytest.warns(UserWarning, match="has 3 steps and seed 0 has 2"):
        run_policy(make_recorded(), 1, 3).close()


def test_non_finite_action_fails_the_seed(make_recorded, tmp_path):
    with pytest.warns(UserWarning, match="seed 0 failed at step 55: action is not finite"):
        run_policy(make_recorded(steps=110), 0, 110, nan_step=55)
    results = nsbench.load(tmp_path)
    columns = ["steps", "finished", "failed_step", "failed_field"]
    assert results.lives[columns].values.tolist() == [[55, True, 55, "action"]]
    assert results.trace.step.max() == 54


def test_periodic_save_is_readable_and_unfinished(make_recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_loop, "SAVE_SECONDS", 0)
    with run_policy(make_recorded(), 0, 75):
        results = nsbench.load(tmp_path)
    assert results.lives[["steps", "finished"]].values.tolist() == [[50, False]]
    assert results.curves.step.tolist() == [50]


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(143)], ids=repr)
def test_run_without_a_budget_finishes_unless_an_exception_ends_it(make_recorded, tmp_path, error):
    run_policy(make_recorded(), 0, 5)
    gc.collect()
    with (
        pytest.warns(UserWarning, match="unfinished"),
        pytest.raises(type(error)),
        run_policy(make_recorded(), 1, 5),
    ):
        raise error
    rows = nsbench.load(tmp_path).lives[["steps", "finished"]].values.tolist()
    assert rows == [[5, True], [5, False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": None}, "agent requires out"),
        ({"agent": None}, "agent must be the agent's name"),
        ({"steps": 0}, "steps must be from 1"),
        ({"privileges": ["contxt"]}, "Did you mean context"),
        ({"pretraining_steps": -1}, "pretraining_steps must be at least 0"),
        ({"out": __file__}, "is a file"),
        ({"autoreset_mode": "SameStep"}, "requires num_envs"),
    ],
)
def test_to_gymnasium_rejects_invalid_options(make_recorded, options, message):
    with pytest.raises(nsbench.UsageError, match=message):
        make_recorded(**options)
