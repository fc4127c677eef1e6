"""Compares each table with pandas on the trace, and the trace with the environment."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import Counter, parse_env, run_steps

import nsbench
from nsbench.recording import stream_recorder
from nsbench.runtime import hardware, shard

pytestmark = pytest.mark.xdist_group("tables")

AGE_BLOCK_STEPS = 2_000
STEPS = 2_345  # After the first block of `by_age`, and within a bin, an episode and a segment.
SEEDS = [5, 6, 7]  # The second shard is padded.
ENV = """
task = "point_mass"
duration = { uniform = [20, 90] }
context = { goal = { choice = [0, 2] } }
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    env, directory = parse_env(ENV), tmp_path_factory.mktemp("tables")
    options = {"steps": STEPS, "trace": (0, STEPS), "workers": 0, "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "choose_shard_width", lambda *_: 2)
        for module in (shard, stream_recorder):
            patch.setattr(module, "AGE_BLOCK_STEPS", AGE_BLOCK_STEPS)
        nsbench.run(env, Counter(env.spec), seeds=SEEDS, out=directory, **options)
    return nsbench.load(directory)


@pytest.fixture(scope="module")
def trace(results):
    return results.trace.astype({"reward": float})


def assert_columns(table, **expected):
    for name, values in expected.items():
        np.testing.assert_allclose(
            table[name].astype(float), np.asarray(values, float), atol=1e-9, err_msg=name
        )


def test_trace_matches_the_environment_with_the_same_seed(trace):
    rows = trace[trace.seed == 7]
    actions = rows[["action_0", "action_1"]].to_numpy()
    step = jax.device_get(run_steps(parse_env(ENV), jax.random.key(7), actions)[1])
    assert rows.step.tolist() == list(range(STEPS))
    np.testing.assert_allclose(rows[["next_obs_0", "next_obs_1"]], step.next_obs, atol=1e-5)
    np.testing.assert_allclose(rows[["obs_0", "obs_1"]][1:], step.obs[:-1], atol=1e-5)
    np.testing.assert_allclose(rows.reward, step.reward, atol=1e-5)
    np.testing.assert_allclose(rows.belief_0, np.cumsum(step.reward), rtol=1e-3, atol=1e-2)
    assert_columns(
        rows, goal=step.regime.context["goal"], age=step.regime.age, truncated=step.truncated
    )


def test_curves_are_means_over_bins(results, trace):
    bins = trace.groupby(["seed", trace.step // 1000])
    reward, length = bins.reward.mean(), bins.size()
    assert_columns(results.curves, step=bins.step.max() + 1, reward=reward, twice=2 * reward)
    assert_columns(results.curves, length=length, complete=length == 1000, seed=bins.seed.first())


def test_episodes_are_sums_over_complete_episodes(results, trace):
    episodes = trace[trace.step < 2_300].groupby(["seed", trace.step // 100])
    assert_columns(results.episodes, step=episodes.step.max() + 1, length=100, terminated=False)
    assert_columns(results.episodes, episode_return=episodes.reward.sum())


def test_segments_are_means_over_segments(results, trace):
    segments = trace.groupby(["seed", "segment"])
    changed = segments.goal.first().groupby("seed").diff().fillna(0) != 0
    assert_columns(results.segments, start=segments.step.min(), length=segments.size())
    assert_columns(results.segments, reward=segments.reward.mean(), goal=segments.goal.first())
    assert_columns(results.segments, changed=changed, segment=segments.segment.first())
    assert 0.3 < changed.mean() < 0.7


def test_by_age_has_means_by_block_and_age_bin(results, trace):
    changes = trace.groupby("seed").changed.cumsum()
    age = trace.groupby(["seed", changes]).cumcount() + 1
    edges = np.sort(results.by_age.age.unique())
    assert edges[:14].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24]
    age_bin = pd.Series(edges[np.searchsorted(edges, age, "right") - 1], name="age_bin")
    block_end = np.where(trace.step < AGE_BLOCK_STEPS, AGE_BLOCK_STEPS, STEPS)
    groups = trace.groupby(["seed", block_end, changes > 0, age_bin]).reward.agg(["mean", "size"])
    assert_columns(results.by_age, reward=groups["mean"], count=groups["size"])
    keys = groups.index.to_frame(name=["seed", "step", "after_change", "age"])
    assert_columns(results.by_age, **keys)


def test_alarms_lists_the_steps_with_an_alarm(results):
    assert results.alarms.step.tolist() == list(range(699, STEPS, 700)) * len(SEEDS)


@pytest.mark.parametrize("name", ["curves", "episodes", "segments", "by_age", "lives"])
def test_table_has_the_key_columns(results, name):
    table = getattr(results, name)
    labels = table[["env", "agent", "trial"]].drop_duplicates().to_numpy().tolist()
    assert labels == [["test", "Counter", "default"]]
    assert table.seed.unique().tolist() == SEEDS


def test_finished_table_is_readable_as_plain_parquet(results):
    (directory,) = results.manifests
    plain = pd.read_parquet(directory / "curves").sort_values(["seed", "step"], ignore_index=True)
    pd.testing.assert_frame_equal(plain, results.curves)


def test_agent_state_of_an_unregistered_agent_is_a_dict_of_arrays(results, trace):
    state = results.agent_state(seed=6)
    assert state["updates"] == STEPS
    assert state["total"] == trace[trace.seed == 6].belief_0.iloc[-1]
