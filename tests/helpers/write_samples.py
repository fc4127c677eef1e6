"""Writes one archive for each sample of the current storage format.

    python tests/helpers/write_samples.py OUTPUT_DIRECTORY [SAMPLE ...]

An archive holds the stored directory `run`, and `expected.json` with the values that the writing
version read from it. The archives in format_1 were written by commit 71ad2c5. Never rewrite them.
"""

import hashlib
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from support import TABLES

import nsbench
from nsbench.utils import pytrees

SEED = 100
DEPLOYMENT_STEPS = 5

_CHANGE_POINT = {"width": 4, "filter.dynamics.width": 4, "filter.reward.width": 4}
_PPO = {"pretraining_steps": 80, "width": 4, "envs": 2, "rollout": 20, "minibatches": 2}
_VARIBAD = _PPO | {"latents": 2, "recurrent": 4, "replay": 2}
_SAC = {"width": 4, "batch": 4, "warmup": 20, "replay": 64}
_PAD = _SAC | {"filters": 2, "features": 2, "crops": 2, "pretraining_steps": 40}

# Each name maps to (scenario, agent, settings).
RUNS = {
    "oracle_avg": ("point-goal", "oracle_avg", {"width": 4}),
    "change_point": ("point-goal", "context_avg", _CHANGE_POINT),
    "single_hypothesis": (
        "point-goal",
        "context_factored_avg",
        _CHANGE_POINT | {"filter": "single_hypothesis"},
    ),
    "gru": (
        "point-goal",
        "context_stream_ac",
        {"width": 4, "filter": "gru", "filter.size": 2, "filter.width": 4},
    ),
    "averages": ("point-goal", "context_intentional_ac", {"width": 4, "filter": "averages"}),
    "residuals": ("point-goal", "restart_rtu_ac", {"width": 4, "units": 2, "detector.width": 4}),
    "probes": ("point-goal", "restart_avg", {"width": 4, "detector": "probes"}),
    "truth": ("point-goal", "oracle_restart_stream_ac", {"width": 4, "soft": True}),
    "darling_ucbmq": ("lock-fast", "darling_ucbmq", {"detector.slots": 2}),
    "darling_lsvi_ucb": ("linear-fast", "darling_lsvi_ucb", {"detector.slots": 2}),
    "restartq_ucb": ("lock-fast", "restartq_ucb", {"detector.every": 30}),
    "ppo": ("secbad-grid", "ppo", _PPO),
    "varibad": ("point-goal", "varibad", _VARIBAD),
    "secbad": ("point-goal", "secbad", _VARIBAD | {"candidates": 4}),
    "sac": ("point-goal", "oracle_sac", _SAC),
    "pad": ("point-pixels", "pad", _PAD),
}


def summarize_table(table):
    """Maps each column to its distinct strings, or to [finite count, sum weighted by row index]."""
    summary = {}
    for name, column in table.items():
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float, na_value=np.nan)
            indices = np.flatnonzero(np.isfinite(values))
            summary[name] = [len(indices), float(values[indices] @ (indices + 1))]
        else:
            summary[name] = sorted(set(map(str, column.dropna())))
    return summary


def hash_state(state):
    """Maps each leaf's name to its dtype, its shape and a hash of its bytes."""
    return {
        name: f"{x.dtype}{list(x.shape)} {hashlib.sha256(x.tobytes()).hexdigest()[:12]}"
        for name, x in pytrees.to_arrays(state).items()
    }


def run_agent(env, agent, directory, seeds=(SEED,)):
    options = {"steps": 250, "bin_steps": 100, "trace": (0, 10), "workers": 0, "progress": False}
    nsbench.run(env, agent, seeds=seeds, out=directory, **options)


def write_run(name, directory):
    """Writes the sample `name`, and returns its scenario."""
    if name == "sweep":
        nsbench.sweep(
            scenarios=["point-goal"],
            agents=["avg"],
            settings={"width": 4, "alpha": [0.01, 0.1]},
            tuning={"seeds": 1},
            steps=400,
            seeds=2,
            shard_width=2,
            bin_steps=100,
            out=directory,
            workers=0,
            progress=False,
        )
        return "point-goal"
    if name == "mujoco":
        flags = f"--env=reacher-remap --agent=avg --set=agent.width=4 --first_seed={SEED} --seeds=2"
        flags += " --steps=250 --bin_steps=100 --trace=0:10 --workers=0"
        command = [sys.executable, "-m", "nsbench", "train", *flags.split(), f"--out={directory}"]
        subprocess.run(command, check=True)
        return "reacher-remap"
    if name in ("deployment", "shifted_deployment"):
        seed_shift = 0 if name == "deployment" else SEED
        source_directory = directory.with_name("source")
        env = nsbench.make_env("point-goal")
        agent = nsbench.make_agent("oracle_avg", env, width=4)
        run_agent(env, agent, source_directory, [SEED - seed_shift])
        agent = nsbench.deploy(source_directory, env, frozen=not seed_shift, seed_shift=seed_shift)
        run_agent(env, agent, directory)
        return "point-goal"
    scenario, agent_name, settings = RUNS[name]
    env = nsbench.make_env(scenario)
    run_agent(env, nsbench.make_agent(agent_name, env, **settings), directory)
    return scenario


def read_expected_values(directory, scenario):
    results, env = nsbench.load(directory), nsbench.make_env(scenario)
    (run_directory,) = results.manifests
    agent = nsbench.deploy(run_directory, env, frozen=True, seed_shift=0)
    options = {"steps": DEPLOYMENT_STEPS, "workers": 0, "progress": False}
    trace = nsbench.run(env, agent, seeds=[SEED], **options).trace
    report = nsbench.report(directory, out=directory.with_name("report"))
    state = results.agent_state(SEED)
    assert not isinstance(state, dict)
    return {
        "scenario": scenario,
        "run_directory": run_directory.relative_to(directory).as_posix(),
        "tables": {n: summarize_table(getattr(results, n)) for n in TABLES},
        "report": {n: json.loads(x.to_json(orient="records")) for n, x in report.tables.items()},
        "state": hash_state(state),
        "deployment_actions": trace.filter(regex=r"^action(_\d+)?$").to_numpy().tolist(),
    }


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(output_directory, *names):
    for name in names or (*RUNS, "mujoco", "deployment", "shifted_deployment", "sweep"):
        with tempfile.TemporaryDirectory() as root:
            directory, expected_path = Path(root, "run"), Path(root, "expected.json")
            expected = read_expected_values(directory, write_run(name, directory))
            for path in directory.rglob("commit_success.txt"):  # orbax records an absolute path.
                path.write_text(path.read_text().replace(f"{root}/", ""))
            expected_path.write_text(json.dumps(expected, indent=1))
            with tarfile.open(Path(output_directory, f"{name}.tar.xz"), "w:xz") as archive:
                for path in (directory, expected_path):
                    archive.add(path, path.name, filter=remove_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
