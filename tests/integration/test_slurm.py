"""Checks sweeps on a real single-node Slurm, such as the one that `.ci/slurm` starts.

The commands that submit run in a subprocess, since importing submitit closes all logging handlers.
"""

import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import FAKE_AGENTS_PATH, assert_same_results, run_cli, run_cli_process

import nsbench
from nsbench.experiments.sweeps import slurm_queue

NAME = "=1+1<b>_%"
FLAGS = ("sweep", f"--import={FAKE_AGENTS_PATH}", "--scenarios=lever", "--set=agent.noise=0.1")


def run_slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def has_single_node():
    """The nodes of a larger cluster would not share the temporary directory."""
    return shutil.which("sinfo") and run_slurm("sinfo", "--noheader", "--format=%D").split() == [
        "1"
    ]


pytestmark = pytest.mark.skipif(not has_single_node(), reason="there is no single-node Slurm")


@pytest.fixture(autouse=True)
def _isolate(tmp_path, tmp_path_factory, monkeypatch):
    """Baselines that another test has cached would change the number of tasks."""
    monkeypatch.setenv("NSBENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.mark.waits
def test_task_requeued_at_five_time_limits_matches_an_uninterrupted_one(tmp_path):
    flags = (*FLAGS, "--agents=slow", "--seeds=1", "--steps=5000")
    on_slurm = (*flags, "--out=out", "--on=slurm", "--time=20")
    (tmp_path / "sleep").touch()
    result = run_cli_process(*on_slurm)
    assert result.returncode == 0, result.stderr
    job = re.search(r"as job (\d+)", result.stderr)[1]
    try:
        assert "already" in run_cli_process(*on_slurm).stderr
        rejected = run_cli_process(*on_slurm, "--seeds=2")
        assert rejected.returncode == 2 and "scancel --name=nsbench-out-" in rejected.stderr

        saved = set()
        for restart_count in range(1, 6):
            expire_time_limit(f"{job}_1", restart_count)
            saved |= {path.name for path in tmp_path.glob("out/runs/*/shards/*/checkpoint-*[0-9]")}
        assert len(saved) == 5
        assert re.search(r"1 done, 1 (queued|running)", run_cli("status", "out").stdout)
        (tmp_path / "sleep").unlink()
        assert run_cli_process(*on_slurm, "--wait").returncode == 0
    finally:
        run_slurm("scancel", job)
    assert run_cli(*flags, "--out=uninterrupted").returncode == 0
    requeued = nsbench.load("out")
    assert requeued.lives.steps.tolist() == [5000]
    assert_same_results(requeued, nsbench.load("uninterrupted"))


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


def get_job_field(job, name):
    return re.search(rf"\b{name}=(\S+)", run_slurm("scontrol", "show", "job", job))[1]


def expire_time_limit(task, restart_count):
    """Shortens the time limit once `task` is stepping, so that start-up time does not matter."""
    wait_until(Path("stepping").exists)
    elapsed_minutes = int(get_job_field(task, "RunTime").split(":")[1])
    run_slurm("scontrol", "update", f"JobId={task}", f"TimeLimit={elapsed_minutes + 2}")
    wait_until(lambda: get_job_field(task, "Restarts") == str(restart_count))
    run_slurm("scontrol", "update", f"JobId={task}", "TimeLimit=20")
    Path("stepping").unlink()


@pytest.mark.waits
def test_task_survives_more_preemptions_than_max_batch_requeue(tmp_path):
    if "GraceTime=600" not in run_slurm("scontrol", "show", "partition", "low"):
        pytest.skip("the partitions of .ci/slurm are missing")
    flags = (*FLAGS, "--agents=slow", "--seeds=1", "--steps=5000")
    on_slurm = (*flags, "--out=out", "--on=slurm", "--partition=low", "--cpus=8", "--setup=set -e")
    (tmp_path / "sleep").touch()
    job = re.search(r"as job (\d+)", run_cli_process(*on_slurm).stderr)[1]

    def preempt_task(restart_count):
        wait_until(lambda: f"{job}.0" in run_slurm("squeue", "--steps", "--format=%i").split())
        run_slurm("sbatch", "--partition=high", "-c8", "--output=/dev/null", "--wrap=true")
        wait_until(lambda: get_job_field(job, "Restarts") == str(restart_count))
        wait_until(lambda: get_job_field(job, "JobState") != "COMPLETING")
        assert get_job_field(job, "Priority") != "0"

    try:
        for restart_count in range(1, 6):  # Most of these arrive before it handles signals.
            preempt_task(restart_count)
        wait_until(lambda: any(tmp_path.glob("out/runs/*/shards/*")))
        preempt_task(6)
        (tmp_path / "sleep").unlink()
        result = run_cli_process(*on_slurm, "--wait")
        assert result.returncode == 0, result.stderr
    finally:
        run_slurm("scancel", job)
    assert nsbench.load(tmp_path / "out").lives.steps.tolist() == [5000]


def test_flags_override_slurm_variables_and_wait_reports_held_tasks(tmp_path):
    env = {"SBATCH_PARTITION": "nowhere", "SBATCH_TIMELIMIT": "7", "SBATCH_JOB_NAME": "other"}
    env |= {"SBATCH_NO_REQUEUE": "1", "SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "5-9"}
    env |= {"SBATCH_ACCOUNT": "lab", "SQUEUE_STATES": "RUNNING", "SLURM_CLUSTERS": "other"}
    partition = run_slurm("sinfo", "--noheader", "--format=%R").split()[0]
    flags = [*FLAGS, "--agents=push", "--set=agent.force=[0.2, 0.7]", "--out=out", "--on=slurm"]
    flags += [f"--partition={partition}", "--time=20", "--sbatch=--hold", "--wait"]
    result = run_cli_process(*flags, env=env)
    try:
        assert result.returncode == 1 and "Slurm holds" in result.stderr, result.stderr
        array, tuned = re.search(r"as job (\d+) and (\d+)", result.stderr).groups()
        fields = [get_job_field(array, name) for name in ("TimeLimit", "Requeue", "Account")]
        assert fields == ["00:20:00", "1", "lab"]
        assert "Slurm holds" in run_cli("status", "out").stdout
        run_slurm("scontrol", "release", tuned)  # It still depends on the held array.
        wait_until(lambda: get_job_field(tuned, "Reason") == "Dependency")
        assert slurm_queue.read_queue(tmp_path / "out").is_stalled
    finally:
        run_slurm("scancel", f"--name={slurm_queue.get_job_name(tmp_path / 'out')}")


def test_sweep_tunes_and_names_failures_with_shell_syntax_in_its_options(tmp_path):
    partition = run_slurm("sinfo", "--noheader", "--format=%R").split()[0]
    flags = [*FLAGS, f"--agents={NAME},faulty", "--steps=50", "--seeds=1", f"--out={NAME}"]
    flags += ["--set=agent.force=[0.2, 0.7]", "--set=tuning.seeds=1", "--on=slurm", "--wait"]
    flags += [f"--partition={partition}", f"--account={NAME};touch hacked", "--time=00:20:00"]
    flags += ["--setup=echo ready >> prepared", "--sbatch=--comment=$(touch hacked)", "--tasks=2"]
    result = run_cli_process(*flags)
    assert result.returncode == 1
    assert "did not finish: faulty on lever." in result.stderr
    table = nsbench.load(NAME).lives[["agent", "trial", "seed", "finished"]]
    assert table.to_numpy().tolist() == [[NAME, "force=0.7,noise=0.1", 100, True]]
    # Two tasks run the first round, one chooses the trial, and one runs it.
    assert (tmp_path / "prepared").read_text() == "ready\n" * 4
    assert sorted(path.name for path in tmp_path.iterdir()) == [NAME, "prepared"]
    script = min((tmp_path / NAME).glob("slurm/*_submission.sh")).read_text()
    assert f"#SBATCH --account='{NAME};touch hacked'\n" in script and "--time=20\n" in script


def test_sweep_reports_a_rejected_job_in_one_line():
    result = run_cli_process(*FLAGS, "--agents=push", "--on=slurm", "--partition=nowhere")
    assert result.returncode == 1 and "invalid partition" in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_sweep_rejects_a_directory_that_slurm_would_misread():
    result = run_cli_process(*FLAGS, "--agents=push", "--on=slurm", "--out=100%jobs")
    assert result.returncode == 2 and "Slurm misreads '%j'" in result.stderr
