"""Checks sweeps in this process. tests/integration has those with subprocesses and Slurm."""

import contextlib
import shutil
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from support import FAKE_AGENTS_PATH, restore_registries, run_cli
from synthetic_runs import report_without_figures, skip_probes

import nsbench
from nsbench.execution import shard_request
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.sweeps import baseline_planning, sbatch_variables, search, slurm
from nsbench.experiments.sweeps.plan import SlurmOptions, read_plan


@pytest.fixture(autouse=True)
def _work_beside_fake_agents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(FAKE_AGENTS_PATH, tmp_path)


def run_sweep(plan=None, **keys):
    """Imports fake_agents.py again, as a new command would, and runs a sweep."""
    defaults = {"out": "out", "workers": 0, "progress": False, "import": "fake_agents.py"}
    if not plan:
        defaults |= {"scenarios": ["lever"], "agents": ["push"], "steps": 100, "seeds": 2}
    with restore_registries(), skip_probes():
        return nsbench.sweep(plan, **defaults | keys)


def get_final_returns(results):
    return results.episodes.groupby(["agent", "trial", "seed"]).episode_return.last()


def get_mean_returns(results):
    return sorted(results.episodes.groupby("env").episode_return.mean())


def get_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("*/*/*/*.parquet")}


def test_sweep_traces_a_resumed_job_once():
    run_sweep()
    trace = mock.Mock(wraps=shard_request.trace_program)
    with mock.patch.object(shard_request, "trace_program", trace):
        run_sweep(steps=150)
    assert [call.args[0].agent.name for call in trace.call_args_list].count("push") == 1


def test_sweep_adds_only_missing_runs_and_matches_a_single_sweep():
    noisy = {"settings": {"noise": 0.1}}
    run_sweep(**noisy)
    first = get_modification_times()
    run_sweep(**noisy)
    assert get_modification_times() == first

    # The new agent is in the same file as the existing one.
    with Path("fake_agents.py").open("a") as file:
        file.write('\n\n@nsbench.AGENTS.register("late")\nclass Late(Push):\n    pass\n')
    keys = {"agents": ["push", "late"], "seeds": 4, "shard_width": 2, **noisy}  # Wider shards.
    assert len(run_sweep(**keys).lives) == 8 and get_modification_times().items() >= first.items()

    extended, single = run_sweep(**keys, steps=150), run_sweep(**keys, steps=150, out="single")
    assert extended.lives.steps.tolist() == [150] * 8
    pd.testing.assert_frame_equal(extended.episodes, single.episodes, atol=1e-5)


def test_grid_compiles_once_and_is_tuned_and_reported_on_separate_seeds(tmp_path, monkeypatch):
    monkeypatch.setenv("NSBENCH_CACHE_DIR", str(tmp_path / "cache"))
    compiled = []

    def record_event(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:  # The trial with force=1.5 fails.
        results = run_sweep(settings={"force": [0.2, 0.7, 1.5]}, tuning={"seeds": 3, "steps": 50})
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert sum("chunk" in name for name in compiled) == 3  # Baselines, grid and chosen trial.
    expected = {("push", "force=0.7", 100): 7, ("push", "force=0.7", 101): 7}
    assert get_final_returns(results).to_dict() == pytest.approx(expected)
    tuned = nsbench.load("out/tuning").lives
    assert set(tuned.seed) == {0, 1, 2} and tuned.budget.tolist() == [50] * 9


def test_larger_grid_runs_only_new_trials_and_replaces_the_reported_one():
    run_sweep(settings={"force": [0.2, 0.7]}, seeds=1, tuning={"seeds": 1})
    before = get_modification_times()
    results = run_sweep(settings={"force": [0.2, 0.7, 0.9]}, seeds=1, tuning={"seeds": 1})
    assert get_modification_times().items() >= before.items()
    assert set(results.lives.trial) == {"force=0.9"} and len(nsbench.load("out/tuning").lives) == 3
    tables = report_without_figures("out").tables
    assert tables["leaderboard"].final[0] == pytest.approx(9)
    assert tables["tuning"].score.tolist() == pytest.approx([9, 7, 2])
    assert tables["tuning"].chosen.tolist() == ["yes", "", ""]


def test_shared_tuning_chooses_the_best_mean_rank(monkeypatch):
    monkeypatch.setattr(baseline_planning, "find_uncovered_seeds", lambda *_: [])
    Path("plans").mkdir()
    Path("plans/up.toml").write_text('task = "lever"')
    Path("plans/plan.toml").write_text("""
        scenarios = [
          "up.toml",
          { name = "lever", horizon = 5 },
          { name = "lever", context.reward_scale = -100 },
        ]
        agents = ["push"]
        steps = 5_000
        seeds = 1
        settings.push.force = [0.1, 0.6]
        tuning = { seeds = 1, shared = true }
    """)
    results = run_sweep("plans/plan.toml", steps=20)
    assert set(results.lives.trial) == {"force=0.6"}
    assert get_mean_returns(results) == pytest.approx([-600, 3, 6])
    with pytest.raises(nsbench.UsageError, match="is shared with"):
        run_sweep("plans/plan.toml", steps=20, scenarios=["lever"])
    results = run_sweep("plans/plan.toml", steps=20, tuning={"shared": False})
    assert get_mean_returns(results) == pytest.approx([-100, 3, 6])


def test_sweep_without_choosing_reports_all_trials_with_one_job_per_integer_value():
    grid = {"force": [0.2, 0.4], "divisor": [1, 2]}
    results = run_sweep(settings=grid, seeds=1, tuning={"choose": False})
    assert sorted(get_final_returns(results)) == pytest.approx([1, 2, 2, 4])
    assert len(results.manifests) == 2


def test_tuning_prefers_a_finished_trial_that_is_worse_than_random():
    results = run_sweep(settings={"force": [1.5, -0.5]}, tuning={"seeds": 2})
    assert set(results.lives.trial) == {"force=-0.5"}
    table = report_without_figures("out").tables["tuning"][["trial", "failed", "score"]]
    assert table.to_numpy().tolist() == [["force=-0.5", 0, -5], ["force=1.5", 2, -5]]


def test_tuning_chooses_none_if_every_trial_fails():
    for _ in range(2):
        with pytest.raises(nsbench.RunError, match="chose no trial, since all failed: push on"):
            run_sweep(settings={"force": [1.5, 2.0]}, tuning={"seeds": 1})
    assert not Path("out/runs").exists()
    assert "chose none, since every trial FAILED" in run_cli("status", "out").stdout
    assert any("every trial of push" in note for note in report_without_figures("out").notes)


def test_random_search_has_stable_draws_that_follow_the_distribution():
    space = {"lr": {"log_uniform": [1e-4, 1]}, "gamma": {"uniform": [0.99, 0.999]}}
    space |= {"width": {"uniform": [1, 4]}, "alpha": [1, 2]}
    few, many = (search.generate_trials(space, {"width": 256}, n) for n in (3, 1000))
    assert len(few) == 6 and few == many[:6]
    frame = pd.DataFrame(many)
    assert np.log10(frame.lr).quantile([0.25, 0.75]).tolist() == pytest.approx([-3, -1], abs=0.2)
    assert frame.gamma.between(0.99, 0.999).all() and frame.gamma.nunique() > 300
    assert frame.width.value_counts(normalize=True).tolist() == pytest.approx([0.25] * 4, abs=0.05)


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    shutil.copy(FAKE_AGENTS_PATH, directory)
    (directory / "mine.toml").write_text('task = "lever"')
    with contextlib.chdir(directory), mock.patch.object(sys, "path", list(sys.path)):
        run_sweep(scenarios=["mine.toml"])
    return directory


_CODE_EDIT = "fake_agents.py", "/ state.divisor", "/ state.divisor / 2"
_SCENARIO_EDIT = "mine.toml", '"lever"', '"lever"\nhorizon = 5'


@pytest.mark.xdist_group("finished_sweep")
@pytest.mark.parametrize(
    ("edit", "keys", "message"),
    [
        (_CODE_EDIT, {}, "code .*has changed"),
        (_CODE_EDIT, {"seeds": 3}, "code .*has changed"),
        (_CODE_EDIT, {"first_seed": 500}, "code .*has changed"),
        (_CODE_EDIT, {"steps": 200}, "code .*has changed"),
        (("fake_agents.py", "float = 0.5", "float = 0.9"), {}, "defaults have changed"),
        (_SCENARIO_EDIT, {"seeds": 3}, "has been edited"),
        (_SCENARIO_EDIT, {"agents": ["zero"]}, "whose code or definition has changed"),
        (None, {"seeds": 3, "steps": 50}, "too far to end"),
        (None, {"seeds": 3, "bin_steps": 7}, "bin_steps = 1000"),
    ],
)
def test_sweep_rejects_an_incompatible_continuation(finished_sweep, edit, keys, message):
    shutil.copytree(finished_sweep, ".", dirs_exist_ok=True)
    if edit:
        name, old, new = edit
        Path(name).write_text(Path(name).read_text().replace(old, new))
    with pytest.raises(nsbench.UsageError, match=message):
        run_sweep(scenarios=["mine.toml"], **keys)
    assert Path("out/sweep.json").read_bytes() == (finished_sweep / "out/sweep.json").read_bytes()


def test_tuning_rejects_a_seed_that_an_earlier_plan_reported():
    run_sweep(settings={"force": 0.9}, first_seed=0, seeds=1)
    with pytest.raises(nsbench.UsageError, match="seed 0 would both"):
        run_sweep(settings={"force": [0.5, 0.9]})


def test_search_treats_a_flat_list_as_one_value_of_a_tuple_setting():
    defaults = {"layers": (4,)}
    assert search.generate_trials({"layers": [8, 8]}, defaults, 1) == [{"layers": (8, 8)}]
    trials = search.generate_trials({"layers": [[8], [2, 2]]}, defaults, 1)
    assert trials == [{"layers": (8,)}, {"layers": (2, 2)}]


def test_read_plan_warns_about_a_setting_of_an_absent_agent():
    keys = {"suite": "core", "agents": "context_avg", "settings": {"avg.gamma": 0.5}}
    with pytest.warns(UserWarning, match="avg.gamma has no effect"):
        assert read_plan(None, keys).settings == {"context_avg": {}}


def test_dry_run_lists_the_jobs_of_a_suite_with_flags_applied():
    flags = ("--suite=core", "--agents=avg,zero", "--seeds=3", "--set=agent.avg.alpha=0.2")
    process = run_cli("sweep", *flags, "--dry_run")
    jobs = [line.split() for line in process.stdout.splitlines() if " runs/" in line]
    assert len(jobs) == 14 and not Path("runs").exists()
    settings = "width=128,actor_lr=0.0002,critic_lr=0.001,alpha=0.2"
    assert jobs[6][4:] == ["hopper-physics", "avg", "100-102", "500,000", settings]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"agents": ["psuh"]}, "Did you mean push"),
        ({"agents": []}, "needs agents"),
        ({"agnets": []}, "unknown key 'agnets'"),
        ({"budget": "paper"}, "needs a suite"),
        ({"scenarios": ["lever", "lever"]}, "two of the scenarios"),
        ({"scenarios": ["secbad-grid"], "agents": ["avg"]}, "avg on secbad-grid: AVG needs"),
        ({"settings": {"froce": 1}}, "Did you mean force"),
        ({"settings": {"push": {"force": [0.1, "much"]}}}, "must be a number"),
        ({"settings": {"force": []}}, "empty list"),
        ({"settings": {"force": {"log_uniform": [0, 1]}}}, "above 0"),
        ({"settings": {"force": {"normal": [0, 1]}}}, "unknown distribution of force: 'normal'"),
        ({"settings": {"force": range(101), "noise": range(100)}}, "10,100 trials"),
        ({"settings": {"force": [0.1, 0.2]}, "first_seed": 4}, "seed 4 would both"),
        ({"env": {"seeds": 3}}, "unknown key of a scenario"),
        ({"tuning": {"score": "best"}}, "Valid: final, lifetime"),
        ({"slurm": {"time": "4:00"}}, "minutes, 04:00:00"),
        ({"slurm": {"account": "a\nrm x"}}, "one line"),
        ({"slurm": {"sbatch": "--job-name=mine"}}, "cannot include --job-name=mine"),
        ({"slurm": {"sbatch": "--job=mine"}}, "cannot include --job=mine"),
        ({"slurm": {"sbatch": "--parsable"}}, "cannot include --parsable"),
        ({"steps": 0}, "steps must be"),
        ({"on": "cloud"}, "Valid: local, slurm"),
        ({"out": "."}, "not an nsbench sweep"),
    ],
)
def test_sweep_rejects_invalid_input_before_writing(keys, message):
    with pytest.raises(nsbench.UsageError, match=message):
        run_sweep(**keys)
    assert [path.name for path in Path().iterdir()] == ["fake_agents.py"]


def test_loggers_receive_the_rows_of_the_results():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    chunks = []
    options = {"steps": 3000, "settings": {"noise": 0.1}, "seeds": 1}
    results = run_sweep(**options, callback=chunks.append, tensorboard=True)
    chunks = [chunk for chunk in chunks if chunk.agent == "push"]
    assert len(chunks) > 3 and chunks[-1].step == 3000
    for name in ("curves", "episodes"):
        rows = pd.concat([getattr(chunk, name) for chunk in chunks], ignore_index=True)
        pd.testing.assert_frame_equal(rows, getattr(results, name), check_dtype=False)
    events = EventAccumulator("out/tensorboard/lever/push/noise=0.1/seed-100").Reload()
    assert set(events.Tags()["tensors"]) >= {"lever/episode_return", "lever/received_reward"}
    points = {x.step: make_ndarray(x.tensor_proto).item() for x in events.Tensors("lever/reward")}
    assert points == pytest.approx(results.curves.set_index("step").reward.to_dict())


def test_callback_error_stops_the_sweep_without_failing_a_job():
    with pytest.raises(ZeroDivisionError):
        run_sweep(callback=lambda chunk: 1 / 0)
    assert not Path("out/failures").exists() and run_sweep().lives.finished.all()


@pytest.mark.parametrize(
    ("cluster", "variable", "is_kept"),
    [
        ({}, "SBATCH_TIMELIMIT", True),
        ({}, "SBATCH_MEM_PER_CPU", True),
        ({"memory": "3G"}, "SBATCH_MEM_PER_CPU", False),
        ({"sbatch": ("--mem-per-cpu=1G",)}, "SBATCH_MEM_PER_NODE", False),
        ({"gpus": 1}, "SBATCH_GRES", False),
        ({"sbatch": ("--constr=h100",)}, "SBATCH_CONSTRAINT", False),
        ({"sbatch": ("--constraint=h100",)}, "SBATCH_QOS", True),
        ({}, "SBATCH_EXPORT", False),
        ({}, "SLURM_JOB_ID", False),
    ],
)
def test_select_variables_drops_those_that_conflict_with_a_flag(cluster, variable, is_kept):
    selected = sbatch_variables.select_variables({variable: "1"}, SlurmOptions(**cluster))
    assert bool(selected) == is_kept


def test_sweep_chooses_mjx_for_slurm_gpus_without_a_local_gpu(capsys):
    keys = {"scenarios": ["cheetah-dir"], "agents": ["avg"], "seeds": 3000, "slurm": {"gpus": 2}}
    nsbench.sweep(out="out", on="slurm", dry_run=True, **keys)
    # The agent has four shards of 750 seeds, and the baselines have six.
    assert "on mjx, as 5 Slurm tasks" in capsys.readouterr().out


def test_assign_shards_uses_each_shard_once_and_leaves_no_gpu_idle():
    def format_tasks(requests, **cluster):
        tasks = slurm.assign_shards(requests, SlurmOptions(**cluster))
        return ["".join(f"{x.path}{shard}" for x in task for shard in x.shards) for task in tasks]

    a, b = ShardRequest(None, "a", 1, "cpu", [0]), ShardRequest(None, "b", 1, "cpu", [0, 2, 3])
    assert format_tasks([a, b]) == ["a0", "b0", "b2", "b3"]
    assert format_tasks([a, b], cpus=3) == ["a0b0b2", "b3"]
    assert format_tasks([a, b], tasks=2) == ["a0b0", "b2b3"]
    gpu_request = ShardRequest(None, "g", 1, "gpu", [0, 1, 2])
    assert format_tasks([a, gpu_request], gpus=2) == ["g0g1a0", "g2"]
