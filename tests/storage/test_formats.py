"""Runs of each released format open completely. The samples must never be regenerated."""

import json
import shutil
import tarfile
from pathlib import Path

import imageio.v2 as imageio
import jax
import numpy as np
import pandas as pd
import pytest
from support import run_cli
from write_samples import DEPLOYMENT_STEPS, SEED, hash_state, summarize_table

import nsbench
from nsbench.experiments.reports import figures
from nsbench.probe.writer import ProbeWriter
from nsbench.runtime.job import make_job
from nsbench.runtime.stream import Stream
from nsbench.settings import flatten_settings
from nsbench.utils import pytrees

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
ARCHIVES = {
    path.name.removesuffix(".tar.xz"): path
    for path in sorted(DATA_DIRECTORY.glob("format_1/*.tar.xz"))
}
# The columns of a report that depend only on the stored rows, and not on baselines.
REPORT_COLUMNS = {
    "leaderboard": ["final", "lifetime", "steps", "seeds", "pretraining_steps"],
    "lives": ["seed", "lifetime", "total_reward", "falls"],
}


def select_samples(*quick_names):
    """Parametrizes a test over all samples. Those not in `quick_names` run only with --full."""
    samples = [
        pytest.param(name, marks=() if name in quick_names else pytest.mark.long)
        for name in ARCHIVES
    ]
    return pytest.mark.parametrize("sample", samples, indirect=True)


@pytest.fixture(params=ARCHIVES)
def sample(request, tmp_path):
    """Returns the extracted directory, and the values that the writing version read from it."""
    with tarfile.open(ARCHIVES[request.param]) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "run", json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture
def no_figures(monkeypatch):
    for name in ("plot_scenario", "plot_comparison_group"):
        monkeypatch.setattr(figures, name, lambda *_: ())


def test_samples_are_all_present():
    assert len(ARCHIVES) == 20


def test_load_returns_the_stored_tables(sample):
    directory, expected = sample
    results = nsbench.load(directory)
    for table, columns in expected["tables"].items():
        actual = summarize_table(getattr(results, table))
        for column, summary in columns.items():
            is_numeric = not any(isinstance(value, str) for value in summary)
            expected_summary = pytest.approx(summary, rel=1e-9) if is_numeric else summary
            assert actual[column] == expected_summary, (table, column)
    assert results.evaluations[["seed", "step", "regime", "episode_return"]].empty


def test_agent_state_is_typed_and_gives_the_stored_first_action(sample):
    directory, expected = sample
    state = nsbench.load(directory).agent_state(SEED)
    assert not isinstance(state, dict)
    stored_names = pytrees.get_format_1_names(state)
    hashes = {stored_names[name]: digest for name, digest in hash_state(state).items()}
    assert expected["state"].items() <= hashes.items()

    env = nsbench.make_env(expected["scenario"])
    agent = nsbench.deploy(directory / expected["run_directory"], env, frozen=True)
    assert jax.tree.structure(state) == jax.tree.structure(agent.state_like())

    def get_first_action(inherited):
        agent_state = make_job(env, agent, [SEED], 1).init_agent(SEED, agent.settings, inherited)
        stream = Stream(env, agent)
        stream_state = stream.init(jax.random.key(SEED), agent_state)
        return stream.step(stream_state, np.int32(0))[1].transition.action

    action = jax.jit(get_first_action)(state)  # XLA drops the update and the environment's step.
    np.testing.assert_allclose(np.ravel(action), expected["deployment_actions"][0], atol=1e-4)


@pytest.mark.parametrize("sample", ["change_point", "oracle_avg"], indirect=True)
def test_avg_with_a_context_keeps_the_gate_of_format_1(sample, tmp_path, no_figures):
    directory, expected = sample
    agent = nsbench.deploy(directory, nsbench.make_env(expected["scenario"]))
    assert flatten_settings(agent.defaults)["conditioning"] == "sign"
    assert flatten_settings(agent.settings)["conditioning"] == "gate"
    board = nsbench.report(directory, out=tmp_path / "report").tables["leaderboard"]
    assert f"{agent.name} (conditioning=gate" in board.agent[0]


@pytest.mark.parametrize("sample", ["oracle_avg"], indirect=True)
def test_deploy_rejects_a_part_that_would_misread_the_weights(sample):
    directory, expected = sample
    env = nsbench.make_env(expected["scenario"])
    nsbench.deploy(directory, env, network="penultimate_norm")
    for name, value in {"network": "layer_norm", "conditioning": "input"}.items():
        with pytest.raises(nsbench.UsageError, match=f"{name} cannot change"):
            nsbench.deploy(directory, env, **{name: value})


@select_samples("mujoco", "secbad", "deployment", "sweep")
def test_report_gives_the_stored_scores(sample, tmp_path, no_figures):
    directory, expected = sample
    tables = nsbench.report(directory, out=tmp_path / "report").tables
    for table, columns in REPORT_COLUMNS.items():
        actual, stored = (
            rows.query("agent not in ['random', 'zero']")[columns].to_numpy(float)
            for rows in (tables[table], pd.DataFrame(expected["report"][table]))
        )
        assert stored.size
        np.testing.assert_allclose(actual, stored, rtol=1e-6)


@select_samples("mujoco")
def test_train_from_a_sample_gives_the_stored_actions(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)
    directory, expected = sample
    flags = [f"--from={directory / expected['run_directory']}", f"--env={expected['scenario']}"]
    flags += ["--frozen", "--seed_shift=0", "--seeds=1", f"--steps={DEPLOYMENT_STEPS}"]
    process = run_cli("train", *flags, "--workers=0", f"--out={tmp_path / 'deployed'}")
    assert process.returncode == 0, process.stderr
    actions = nsbench.load(tmp_path / "deployed").trace.filter(regex=r"^action(_\d+)?$")
    np.testing.assert_allclose(actions, expected["deployment_actions"], atol=1e-3)


@select_samples("deployment")
def test_render_writes_a_video_of_a_sample(sample, tmp_path):
    directory, expected = sample
    run_directory = directory / expected["run_directory"]
    path = nsbench.render(run_directory, out=tmp_path / "video.gif", steps=3, width=160)
    assert len(imageio.mimread(path)) == 3


def test_load_reads_an_early_run_of_format_1():
    results = nsbench.load(DATA_DIRECTORY / "early_run")
    rows = results.lives[["agent", "trial", "seed", "steps", "finished"]]
    assert rows.to_numpy().tolist() == [["avg", "width=2", 100, 250, True]]
    assert results.curves.reward.tolist() == pytest.approx([-1.1626418, -1.5373909, -0.3713948])
    assert results.episodes.episode_return.tolist() == pytest.approx([-116.26418, -153.73909])
    assert results.segments.length.tolist() == [58, 137, 55]
    assert results.by_age["count"].sum() == 250
    assert results.trace.action_0.tolist() == pytest.approx([0.6089296, -0.9669880, 0.7251332])
    assert results.alarms.empty
    assert results.agent_state(100).obs_moments.samples == 253


def test_load_and_report_read_an_early_sweep_of_format_1(tmp_path, no_figures):
    directory = DATA_DIRECTORY / "early_sweep"
    results = nsbench.load(directory)
    rows = results.lives[["agent", "trial", "seed", "steps"]]
    assert rows.to_numpy().tolist() == [["avg", "width=2,alpha=0.01", 100, 250]]
    assert results.stays.length.sum() == 250 and len(nsbench.load(directory / "tuning").lives) == 2
    tables = nsbench.report(directory, out=tmp_path).tables
    assert tables["leaderboard"].agent.tolist() == ["avg", "random", "zero"]
    assert tables["tuning"].score.tolist() == pytest.approx([-84.762841, -136.174718])


def test_status_of_format_1_with_a_damaged_table_name_is_an_error(tmp_path):
    directory = shutil.copytree(DATA_DIRECTORY / "early_run", tmp_path / "run")
    path = directory / "shards/00000/status.json"
    path.write_text(path.read_text().replace('"episodes"', '"episodeq"'))
    with pytest.raises(nsbench.RunError, match=r"status\.json is damaged"):
        nsbench.load(directory)
