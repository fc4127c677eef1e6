"""Whole runs with evaluations and kept checkpoints."""

import functools
import os
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from counter_runs import get_directory, interrupt_when, read_files
from support import FAKE_AGENTS_PATH, assert_same_results, assert_same_trees, restore_registries

import nsbench
from nsbench.execution import shard_request
from nsbench.probe.writer import ProbeWriter
from nsbench.storage.schema import EVALUATION_COLUMNS
from nsbench.utils.user_modules import import_file

pytestmark = pytest.mark.xdist_group("evaluation_runs")

AGENTS_PATH = FAKE_AGENTS_PATH.with_name("scripted_agents.py")
SCENARIO_PATH = FAKE_AGENTS_PATH.with_name("four_skills.toml")
DURATION = 32  # Of a visit. It takes `skill_learner` from a return of 0 to one of 8.
STEPS = 4 * DURATION + 10
EVALUATED = {"eval_every": DURATION, "checkpoints": [40, 2 * DURATION]}


@pytest.fixture(scope="module")
def run_skills():
    """Returns a function that runs `skill_learner`, traces each job once and writes no probe."""
    programs, trace_program = {}, shard_request.trace_program

    def get_program(job, *arguments):
        key = repr((job, arguments))
        if key not in programs:
            programs[key] = trace_program(job, *arguments)
        return programs[key]

    def run(out=None, steps=STEPS, settings=(("noise", 0.1),), **options):
        options = {"seeds": 1, "workers": 0, "progress": False} | options
        return nsbench.run(env, get_agent(settings), steps=steps, out=out, **options)

    with restore_registries(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_request, "trace_program", get_program)
        patch.setattr(ProbeWriter, "submit", lambda *_: None)
        patch.setattr(os, "fsync", lambda descriptor: None)
        import_file(AGENTS_PATH)
        env = nsbench.make_env(SCENARIO_PATH)
        get_agent = functools.cache(lambda x: nsbench.make_agent("skill_learner", env, **dict(x)))
        yield run


@pytest.fixture(scope="module")
def evaluated(run_skills):
    return run_skills(**EVALUATED)


@pytest.fixture
def directory(evaluated, tmp_path):
    return shutil.copytree(get_directory(evaluated), tmp_path / "run")


def assert_same_evaluated_results(a, b):
    assert_same_results(a, b)
    pd.testing.assert_frame_equal(a.evaluations, b.evaluations, check_exact=True)


def test_evaluations_cover_the_start_each_multiple_and_the_end(evaluated):
    table = evaluated.evaluations
    assert table.step.unique().tolist() == [0, 32, 64, 96, 128, STEPS]
    assert table.regime.tolist() == table.sensor_bias.tolist() == 6 * [0, 1, 2, 3]
    assert table.held_out.equals(table.regime == 3) and table.complete.equals(table.step < STEPS)
    assert table.sensor_bias.dtype == evaluated.segments.sensor_bias.dtype
    assert table.mean_obs.equals(table.sensor_bias)
    assert table.query("regime == 0").skill_sum.tolist() == [0, 1, 2, 3, 3, 3]


def test_evaluation_noise_is_constant_over_steps_and_shared_by_agents(evaluated, run_skills):
    (held_out_return,) = evaluated.evaluations.query("held_out").episode_return.unique()
    other = run_skills(settings=(("noise", 0.1), ("rate", 0.0)), eval_every=STEPS, seeds=2)
    returns = other.evaluations.groupby("seed").episode_return.unique()
    assert returns[0].tolist() == [held_out_return] and held_out_return not in (0, *returns[1])


def test_evaluation_and_checkpoints_change_no_training_result(evaluated, run_skills):
    plain = run_skills()
    assert_same_results(evaluated, plain)
    for name in ("program", "code", "env_code"):
        assert getattr(plain.runs[0].manifest, name) == getattr(evaluated.runs[0].manifest, name)
    assert plain.evaluations.empty and tuple(plain.evaluations) == EVALUATION_COLUMNS


@pytest.mark.long
@pytest.mark.parametrize(
    "env_name, engine, agent_name, settings",
    [
        ("cheetah-recurring", "mujoco", "context_avg", {"width": 16}),
        ("hopper-physics", "mjx", "oracle_avg", {"width": 16}),
        ("point-goal", "auto", "restart_avg", {"width": 16}),
    ],
)
def test_evaluation_changes_no_result_of_a_network_learner(env_name, engine, agent_name, settings):
    env = nsbench.make_env(env_name, engine=engine, horizon=50)
    agent = nsbench.make_agent(agent_name, env, **settings)
    run = functools.partial(nsbench.run, env, agent, seeds=1, steps=300, workers=0, progress=False)
    evaluated = run(eval_every=70, eval_steps=50, eval_action="mean")
    assert_same_results(evaluated, run())
    assert np.isfinite(evaluated.evaluations[["episode_return", "weight_norm"]]).all(axis=None)


def test_evaluations_and_checkpoints_survive_interruptions(evaluated, run_skills, tmp_path):
    for position in (1, DURATION, 40):
        with interrupt_when(lambda shard: shard.position >= position):  # noqa: B023
            run_skills(tmp_path, **EVALUATED)
    resumed = run_skills(tmp_path, **EVALUATED)
    assert_same_evaluated_results(resumed, evaluated)
    assert_same_trees(resumed.agent_state(0, step=40), evaluated.agent_state(0, step=40))


def test_extended_run_equals_uninterrupted_run(evaluated, run_skills, tmp_path):
    short = run_skills(tmp_path, 40, eval_every=DURATION)
    assert short.evaluations.step.unique().tolist() == [0, 32, 40]
    assert_same_trees(short.agent_state(0), evaluated.agent_state(0, step=40))
    run_skills(tmp_path, 2 * DURATION, **EVALUATED)  # It keeps the state at the earlier end.
    extended = run_skills(tmp_path, eval_every=DURATION)  # It omits the stored checkpoints.
    assert_same_evaluated_results(extended, evaluated)
    assert extended.runs[0].checkpoint_steps == [40, 64, STEPS]
    assert extended.agent_state(0, step=40).skills.tolist() == [1, 0.25, 0, 0]
    assert len(pd.read_parquet(tmp_path / "evaluations")) == len(evaluated.evaluations)
    assert len(list(tmp_path.glob("shards/*/checkpoint-*"))) == 3


def test_withdrawn_extension_restores_the_last_evaluation(evaluated, run_skills, directory):
    with interrupt_when(lambda shard: shard.position > STEPS):
        run_skills(directory, STEPS + 50, **EVALUATED)
    assert_same_evaluated_results(run_skills(directory, **EVALUATED), evaluated)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"eval_every": 16}, "eval_every must be 32, got 16"),
        ({"eval_every": None}, "eval_every must be 32, got 0"),
        ({"eval_action": "mean"}, "eval_action must be sample, got mean"),
        ({"eval_steps": 8}, "eval_steps must be 1000, got 8"),
        ({"checkpoints": [41]}, "cannot add a checkpoint at step 41"),
    ],
)
def test_resume_rejects_other_evaluation_arguments(run_skills, directory, options, message):
    expected = read_files(directory)
    with pytest.raises(nsbench.UsageError, match=message):
        run_skills(directory, STEPS + 1, **EVALUATED | options)
    assert read_files(directory) == expected


def test_resume_rejects_changed_freezing_code(run_skills, directory, monkeypatch):
    monkeypatch.setattr(nsbench.AGENTS["skill_learner"], "keep_learned", lambda _, old, new: new)
    with pytest.raises(nsbench.UsageError, match="code that evaluations run"):
        run_skills(directory, STEPS + 2, **EVALUATED)


def test_agent_state_rejects_a_missing_or_damaged_checkpoint(directory):
    with pytest.raises(nsbench.UsageError, match=f"no checkpoint at step 41.* 40, 64, {STEPS}"):
        nsbench.load(directory).agent_state(0, step=41)
    path = next(x for x in directory.glob("shards/*/checkpoint-40/**/*") if x.is_file())
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(nsbench.RunError, match="checksum differs"):
        nsbench.load(directory).agent_state(0, step=40)


def test_failed_seed_has_no_later_evaluations(run_skills):
    with warnings.catch_warnings(action="ignore"):  # The skill of regime 0 overflows on step 33.
        results = run_skills(settings=(("retention", 1e30),), **EVALUATED)
    assert results.lives.failed_step.item() == DURATION + 1
    assert results.evaluations.step.unique().tolist() == [0, DURATION]
    assert results.runs[0].checkpoint_steps == [40, 64, STEPS]
    shard = results.runs[0].shards[0]
    assert shard.get_failure(0, DURATION + 1) is None and shard.get_failure(0, DURATION + 2)


def test_callback_receives_each_evaluation_once(evaluated, run_skills):
    chunks = []
    run_skills(**EVALUATED, callback=chunks.append)
    received = pd.concat([x.evaluations for x in chunks if len(x.evaluations)], ignore_index=True)
    pd.testing.assert_frame_equal(received, evaluated.evaluations)


def test_beliefs_sample_the_context_of_an_agent_without_a_belief(evaluated):
    assert evaluated.beliefs.sensor_bias.tolist() == [t // DURATION % 3 for t in range(STEPS)]
    assert not evaluated.beliefs.filter(like="belief").columns.size
