"""Signals, kills and full disks during `nsbench train` on the C engine."""

import os
import signal
import subprocess
import time
from typing import NamedTuple

import psutil
import pytest
from support import NSBENCH, assert_same_results, run_cli, run_cli_process

import nsbench
from nsbench.probe.writer import ProbeWriter

SEED_COUNT, STEPS = 2, 20_000
FLAGS = (
    "train",
    "--env=cheetah-dir",
    "--agent=random",
    f"--seeds={SEED_COUNT}",
    f"--steps={STEPS}",
)

# Each name maps to the number of workers, and a function of the command's and workers' processes.
INTERRUPTIONS = {
    "terminal_sigint": (2, lambda parent, _: os.killpg(parent.pid, signal.SIGINT)),
    "sigterm": (1, lambda parent, _: parent.terminate()),
    "sigint_in_physics_callback": (0, lambda parent, _: parent.send_signal(signal.SIGINT)),
    "slurm_sigterm": (2, lambda parent, _: os.killpg(parent.pid, signal.SIGTERM)),
    "sigkill": (1, lambda parent, _: parent.kill()),
    "worker_sigkill": (1, lambda _, workers: workers[0].kill()),
}
LONG_INTERRUPTIONS = ("sigint_in_physics_callback", "slurm_sigterm")

shares_interrupted_run = pytest.mark.xdist_group("interruptions")


class Outcome(NamedTuple):
    returncode: int
    stderr: str
    new_saved_steps: int = 0


def count_saved_steps(directory):
    return nsbench.load(directory).lives.steps.sum() if any(directory.iterdir()) else 0


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def interrupt_command(directory, worker_count, send_signal):
    """Starts the command, and calls `send_signal` after its first step."""
    command = [*NSBENCH, *FLAGS, f"--out={directory}", f"--workers={worker_count}"]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    initial_steps = count_saved_steps(directory)
    with subprocess.Popen(command, **options) as parent:
        while "%" not in (line := parent.stderr.readline()):
            assert line
        workers = psutil.Process(parent.pid).children(recursive=True)
        assert bool(workers) == bool(worker_count)
        send_signal(parent, workers)
        stderr = parent.stderr.read()  # This returns only when the workers have also closed it.
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
    return Outcome(parent.returncode, stderr, count_saved_steps(directory) - initial_steps)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("interrupted")


@pytest.fixture(scope="module")
def outcomes(directory, full):
    """Interrupts the run in `directory` in each way in turn. Returns the outcomes by name."""
    names = [name for name in INTERRUPTIONS if full or name not in LONG_INTERRUPTIONS]
    outcomes = {name: interrupt_command(directory, *INTERRUPTIONS[name]) for name in names}
    process = run_cli_process(*FLAGS, f"--out={directory}", "--workers=1", max_file_kb=20)
    return outcomes | {"full_disk": Outcome(process.returncode, process.stderr)}


@shares_interrupted_run
@pytest.mark.parametrize(
    ("name", "returncode"),
    [
        ("terminal_sigint", 130),
        ("sigterm", 143),
        pytest.param("sigint_in_physics_callback", 130, marks=pytest.mark.long),
        pytest.param("slurm_sigterm", 143, marks=pytest.mark.long),
    ],
)
def test_signal_saves_the_run(outcomes, name, returncode):
    outcome = outcomes[name]
    assert outcome.returncode == returncode and outcome.new_saved_steps > 0
    assert "same command" in outcome.stderr and "Traceback" not in outcome.stderr


@shares_interrupted_run
def test_sigkill_ends_the_workers_silently(outcomes):
    assert outcomes["sigkill"].returncode == -signal.SIGKILL
    assert "Traceback" not in outcomes["sigkill"].stderr


@shares_interrupted_run
@pytest.mark.parametrize(
    ("name", "message"),
    [("worker_sigkill", "a worker died with signal SIGKILL"), ("full_disk", "could not save")],
)
def test_worker_failure_is_reported_in_one_line(outcomes, name, message):
    returncode, stderr, _ = outcomes[name]
    assert returncode == 1 and message in stderr.splitlines()[-1] and "Traceback" not in stderr


@shares_interrupted_run
def test_interrupted_run_resumes_to_the_same_results(outcomes, directory, capsys, monkeypatch):
    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)
    env = nsbench.make_env("cheetah-dir", "mujoco")
    seeds = nsbench.load(directory).lives.seed.tolist()
    options = {"seeds": seeds, "steps": STEPS, "workers": 0}
    assert count_saved_steps(directory) < SEED_COUNT * STEPS
    resumed = nsbench.run(env, nsbench.make_agent("random", env), out=directory, **options)
    assert "Resuming at" in capsys.readouterr().err
    assert_same_results(resumed, nsbench.run(env, nsbench.make_agent("random", env), **options))


@pytest.mark.parametrize(("number", "returncode"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_signal_during_startup_ends_the_workers(tmp_path, number, returncode):
    command = [*NSBENCH, *FLAGS, f"--out={tmp_path}", "--workers=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        while not psutil.Process(parent.pid).children():
            time.sleep(0.05)
        time.sleep(0.3)
        parent.send_signal(number)
        stderr = parent.communicate(timeout=60)[1]  # The workers also hold this pipe open.
    assert parent.returncode == returncode and "Traceback" not in stderr


def test_unwritable_checkpoint_is_reported_in_one_line(tmp_path):
    flags = ("train", "--env=point-goal", "--agent=avg", "--seeds=1", "--steps=20", "--out=run")
    env = {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    process = run_cli_process(*flags, cwd=tmp_path, env=env, max_file_kb=200)
    (message,) = [line for line in process.stderr.splitlines() if "%" not in line]
    assert process.returncode == 1 and "could not save" in message and "File too large" in message


@pytest.mark.long
def test_kill_while_orbax_is_writing_loses_nothing(tmp_path):
    module = tmp_path / "save_every_chunk.py"
    module.write_text("from nsbench.execution import shard_loop\nshard_loop.SAVE_SECONDS = 0")
    flags = ["train", "--env=point-goal", "--agent=random", "--seeds=1", "--steps=400_000"]
    directory = tmp_path / "interrupted"
    arguments = [*flags, f"--import={module}", f"--out={directory}"]
    for _ in range(3):
        initial_paths, temporary_paths = set(directory.glob("shards/*/checkpoint-*")), set()
        options = {"stderr": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen([*NSBENCH, *arguments], **options) as parent:
            while len(temporary_paths - initial_paths) < 3:  # Two saves are then complete.
                assert parent.poll() is None
                temporary_paths |= set(directory.glob("shards/*/checkpoint-*-tmp*"))
            os.killpg(parent.pid, signal.SIGKILL)
        saved_steps = count_saved_steps(directory)
        assert 0 < saved_steps == nsbench.load(directory).curves.length.sum() < 400_000

    assert run_cli_process(*arguments).returncode == 0
    assert run_cli(*flags, f"--out={tmp_path / 'expected'}").returncode == 0
    assert_same_results(nsbench.load(directory), nsbench.load(tmp_path / "expected"))
    assert len(list(directory.glob("shards/*/checkpoint-*"))) == 1
