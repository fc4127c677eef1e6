"""Checks local sweeps with several devices, crashing workers and kills."""

import os
import random
import signal
import subprocess
import sys
import time

import pandas as pd
from support import FAKE_AGENTS_PATH, NSBENCH, assert_same_results, run_cli, run_cli_process
from synthetic_runs import report_without_figures

import nsbench

SWEEP_COMMAND = "sweep", f"--import={FAKE_AGENTS_PATH}"
TWO_GPU_SCRIPT = f"""
import types, jax, nsbench
from nsbench.execution import workers
from nsbench.runtime import hardware
fields = dict(platform="gpu", device_kind="fake", memory_stats=lambda: None)
gpus = [types.SimpleNamespace(cpu=device, **fields) for device in jax.devices()]
hardware.list_gpus, hardware.should_use_gpu = lambda: gpus, lambda _: True
calls, run_real_shard = set(), workers.run_shard
def run_shard(program, path, shard, device, *args):
    calls.add((path.parent.name, device.platform, program.width))
    run_real_shard(program, path, shard, getattr(device, "cpu", device), *args)
workers.run_shard = run_shard
keys = dict(scenarios=["lever"], agents=["push"], steps=20, seeds=6, progress=False, workers=0)
results = nsbench.sweep(out="out", **keys, **{{"import": {str(FAKE_AGENTS_PATH)!r}}})
print(sorted(calls), set(results.episodes.episode_return), len(results.episodes))
"""


def test_sweep_divides_shards_among_gpus(tmp_path):
    """Two CPU devices simulate the GPUs. With an empty cache, the baselines run too."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    env["NSBENCH_CACHE_DIR"] = str(tmp_path / "cache")
    command = [sys.executable, "-c", TWO_GPU_SCRIPT]
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert output == "[('baselines', 'gpu', 12), ('runs', 'gpu', 3)] {5.0} 12\n"


def test_sweep_names_failed_jobs_and_finishes_the_others(tmp_path):
    # No other test caches baselines of 53 steps, so they are a job.
    flags = [*SWEEP_COMMAND, "--scenarios=lever", "--steps=53", "--seeds=1", "--out=out"]
    (tmp_path / "crash").touch()
    process = run_cli_process(*flags, "--agents=faulty,push,crashing", "--workers=1", cwd=tmp_path)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "faulty on lever; crashing on lever." in process.stderr.splitlines()[-1]
    episodes = nsbench.load(tmp_path / "out").episodes
    assert set(episodes.agent) == {"push"} and episodes.episode_return.tolist() == [5] * 5
    status = run_cli("status", "out", cwd=tmp_path).stdout
    assert "ArithmeticError: update is faulty" in status and "status 7" in status
    assert status.endswith("4 jobs: 2 done, 2 failed.\n")
    notes = report_without_figures(tmp_path / "out").notes
    assert sum(note.startswith("Failed: ") for note in notes) == 2

    (tmp_path / "crash").unlink()
    assert run_cli(*flags, "--agents=crashing", cwd=tmp_path).returncode == 0
    assert run_cli("status", "out", cwd=tmp_path).stdout.endswith("3 done, 1 failed.\n")


def test_sweep_killed_at_random_times_matches_an_uninterrupted_one(tmp_path, monkeypatch, full):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "save_often.py").write_text(
        "from nsbench.execution import shard_loop\nshard_loop.SAVE_SECONDS = 0"
    )
    (tmp_path / "mine.toml").write_text(
        'task = "lever"\nduration = 700\ncontext.reward_scale = { choice = [1, 2] }'
    )
    flags = [*SWEEP_COMMAND, "--scenarios=mine.toml", "--agents=push", "--steps=10_000"]
    flags += ["--set=agent.noise=0.3", "--set=agent.force=[0.1, 0.3]"]
    flags += ["--seeds=2", "--set=tuning.seeds=2"]
    command = [*NSBENCH, *flags, "--import=save_often.py", "--out=killed"]
    rng, kill_count = random.Random(0), 0

    def read_statuses():
        return {x: x.read_bytes() for x in tmp_path.glob("killed/*/*/shards/*/status.json")}

    for attempt in range(40 if full else 3):
        workers = f"--workers={attempt % 2}"  # Every second attempt has a worker process.
        with subprocess.Popen([*command, workers], start_new_session=True) as process:
            statuses = read_statuses()
            while read_statuses() == statuses and process.poll() is None:
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 0.5))
            if process.poll() is not None:
                break
            os.killpg(process.pid, signal.SIGKILL)
        kill_count += 1
        assert nsbench.load("killed")
    assert kill_count >= 2

    names = "killed", "uninterrupted"
    assert [run_cli(*flags, f"--out={name}").returncode for name in names] == [0, 0]
    pd.testing.assert_frame_equal(*(report_without_figures(x).tables["leaderboard"] for x in names))
    for stage in ("", "tuning"):
        killed, uninterrupted = (nsbench.load(tmp_path / name / stage) for name in names)
        assert len(killed.stays) > 5 and killed.lives.finished.all()
        assert_same_results(killed, uninterrupted, False)
