"""The sample of beliefs, and the linear readout of the context from it."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from synthetic_runs import write_run

import nsbench
from nsbench.analysis import readout
from nsbench.execution import shard_loop
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.seed_summary import ReportOptions
from nsbench.probe.writer import ProbeWriter
from nsbench.recording import record_buffer
from nsbench.storage.step_sample import MAX_SAMPLE_SIZE, is_sampled


class TrueBelief(nsbench.Agent):
    """Reports the encoded context, and its step counter as a further entry."""

    privileges = frozenset({"regime"})

    def init(self, key, settings):
        return jnp.float32(0)

    def act(self, state, obs, key):
        return state, jnp.zeros(self.spec.action_size)

    def update(self, state, transition, key):
        return state + 1, {"belief": jnp.append(transition.regime.features, state)}


def run_true_belief(directory, steps, duration=4000, **options):
    regimes = [{"goal": 0}, {"goal": 1}, {"goal": 3}]
    env = nsbench.make_env("point_mass", duration=duration, regimes=regimes)
    options = {"seeds": 2, "workers": 0, "progress": False} | options
    return nsbench.run(env, TrueBelief(env.spec), steps=steps, out=directory, **options)


def get_readouts(directory):
    (line,) = collect_report_data([directory], ReportOptions()).scenarios[0].agents
    return line.get_metric("readout")


@pytest.mark.parametrize("step_count", [1, 4096, 4097, 100_000, 2**20])
def test_sample_has_one_step_of_each_block(step_count):
    steps = np.arange(step_count)
    sample = steps[is_sampled(steps, step_count)]
    block_size = next(2**i for i in range(20) if 2**i * MAX_SAMPLE_SIZE >= step_count)
    np.testing.assert_equal(sample // block_size, np.arange(len(sample)))
    assert step_count // block_size <= len(sample) <= MAX_SAMPLE_SIZE
    assert is_sampled(sample, sample + 1).all()  # The recorder has stored them.
    for period in (2**i for i in range(1, 20) if 2**i < step_count // 100):
        assert np.mean(sample % period < period // 2) == pytest.approx(0.5, abs=0.04)


def test_beliefs_are_independent_of_chunks_saves_and_extension(tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)
    expected = run_true_belief(tmp_path / "uninterrupted", 18_000).beliefs
    assert (expected.groupby("seed").size() == 18_000 // 8).all()
    np.testing.assert_equal(expected.belief_3.to_numpy(), expected.step.to_numpy())
    np.testing.assert_equal(expected.goal.to_numpy(), np.r_[0, 1, 3][expected.step // 4000 % 3])
    assert get_readouts(tmp_path / "uninterrupted") == pytest.approx([1, 1], abs=1e-6)

    monkeypatch.setattr(record_buffer, "_MAX_CHUNK_STEPS", 333)
    monkeypatch.setattr(record_buffer, "_TRANSFER_BYTES", 4096)
    monkeypatch.setattr(record_buffer, "_is_on_host", lambda block: False)
    monkeypatch.setattr(shard_loop, "SAVE_SECONDS", 0.5)
    run_true_belief(tmp_path / "extended", 5001)
    pd.testing.assert_frame_equal(run_true_belief(tmp_path / "extended", 18_000).beliefs, expected)
    assert len(pd.read_parquet(tmp_path / "extended/beliefs")) == len(expected)


@pytest.mark.parametrize("regime_count", [2, 3, 12])
@pytest.mark.parametrize("duration", [1, 7, 250, 1000, 2000, 2990])
def test_readout_of_the_true_context_is_one(duration, regime_count):
    regimes = np.arange(3000) // duration % regime_count
    encodings = [["one_hot", ["goal"], [[i] for i in range(regime_count)]]]
    for belief in (np.eye(regime_count)[regimes], regimes[:, None]):
        score = readout.compute_readout(belief, {"goal": np.float32(regimes)}, encodings)
        assert score == pytest.approx(1, abs=1e-6)


def test_r2_is_the_explained_fraction_of_the_variance():
    context = np.repeat(np.tile([-1.0, 1.0], 50), 200)[:, None]
    noise = np.random.default_rng(0).normal(size=(len(context), 2))
    assert readout.compute_r2(np.c_[3 - 2 * context, 0 * context], context) == pytest.approx(1)
    # The one informative entry has signal variance 1 and noise variance 1.
    assert readout.compute_r2(noise + context * [1, 0], context) == pytest.approx(0.5, abs=0.02)
    assert math.isnan(readout.compute_r2(noise, 0 * context))
    assert math.isnan(readout.compute_r2(noise, np.eye(len(noise), 1)))


def test_r2_of_a_random_walk_is_negative():
    context = np.repeat(np.tile([-1.0, 1.0], 5), 500)[:, None]
    belief = np.random.default_rng(0).normal(size=(5000, 30)).cumsum(axis=0)
    residual = np.linalg.lstsq(np.c_[belief, np.ones(5000)], context)[1].item()
    assert 1 - residual / 5000 > 0.5 and readout.compute_r2(belief, context) < 0


def test_encode_context_matches_the_oracle_input():
    context = {"turn": np.float32([0, math.pi]), "gear": np.float32([0.1, 2]), "mass": np.ones(2)}
    encodings = [["angle", ["turn"], [[0], [1]]], ["one_hot", ["gear"], [[0.1], [1], [2]]]]
    expected = [[1, 0, 1, 0, 0, 1], [-1, 0, 0, 0, 1, 1]]
    np.testing.assert_allclose(readout.encode_context(context, encodings), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("duration", "early_goal", "sample_start", "expected"),
    [(100, 0, None, 1), (4000, 0, None, np.nan), (100, 2, None, np.nan), (4000, 0, 12_000, np.nan)],
)
def test_readout_of_format_1_needs_a_representative_trace(
    tmp_path, duration, early_goal, sample_start, expected
):
    steps = np.arange(20_000)
    goal = np.float32(np.where(steps < duration, early_goal, steps // duration % 2))
    starts = steps[::duration]

    def make_rows(seed, part):
        segments = {"start": starts, "changed": starts > 0, "reward": 0.0 * starts}
        segments["length"] = np.full(len(starts), duration)
        rows = {"step": steps, "reward": 0 * goal, "goal": goal, "belief": goal}
        tables = {
            "curves": {"step": [20_000], "reward": [0.0], "diverged": [0], "length": [20_000]},
            "segments": segments | {"goal": goal[starts], "complete": starts >= 0},
            "trace": {name: column[-5000:] for name, column in rows.items()},
        }
        if sample_start:  # The run was extended, and has a sample of its later steps.
            tables["beliefs"] = {name: column[sample_start:] for name, column in rows.items()}
        return tables

    features = [["one_hot", ["goal"], [[0], [1], [2]]]]
    write_run(tmp_path / "run", [0], make_rows, steps=20_000, features=features)
    np.testing.assert_allclose(get_readouts(tmp_path), [expected], atol=1e-6)
