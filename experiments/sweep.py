"""Runs scenarios × agents × settings × seeds, locally or on a Slurm cluster.

  nsbench sweep --suite=core --agents=avg,oracle_avg,context_avg --out=runs/core
  nsbench sweep --plan=sweep.toml --on=slurm --partition=long --time=04:00:00

Repeating the command runs only the missing jobs, also after adding agents, seeds or steps. Flags
override the plan. A setting with several values is tuned on seeds that are not reported:

  nsbench sweep --scenarios=point-goal --agents=avg --set='agent.actor_lr=[1e-3, 3e-3]'
"""

import shlex
from pathlib import Path

from absl import flags

import nsbench
from nsbench.errors import RunError, UsageError
from nsbench.experiments.cli import binary

_PLAN = flags.DEFINE_string("plan", None, "A TOML file with the keys of a sweep.")
_PLAN_FLAGS = [
    flags.DEFINE_string("suite", None, "A suite's name, or its TOML file."),
    flags.DEFINE_string("budget", None, "The suite's budget: quick or paper. Default: quick."),
    flags.DEFINE_list("scenarios", None, "Scenarios, tasks or scenario files."),
    flags.DEFINE_list("agents", None, "The names of agents. See nsbench list."),
    flags.DEFINE_string("steps", None, "Steps per seed. Default: 100_000, or the suite's."),
    flags.DEFINE_string("seeds", None, "The number of seeds. Default: 5, or the suite's."),
    flags.DEFINE_string("first_seed", None, "The first reported seed. Default: 100."),
    flags.DEFINE_string("engine", None, "mujoco (the C engine), mjx or auto. Default: auto."),
    flags.DEFINE_string("bin_steps", None, "Steps per row of the curves. Default: 1000."),
    flags.DEFINE_string("shard_width", None, "The maximum number of seed runs in one batch."),
    flags.DEFINE_string("eval_every", None, "Steps between evaluations. 0 turns a suite's off."),
    flags.DEFINE_string("eval_action", None, "The evaluated action: sample (default) or mean."),
    flags.DEFINE_string("eval_steps", None, "Scored steps per regime in an evaluation."),
    flags.DEFINE_list("checkpoints", None, "The steps at which the agents' states are kept."),
    flags.DEFINE_boolean("forward_transfer", None, "Also learns each regime from scratch."),
    flags.DEFINE_string("scratch_steps", None, "Steps of each run from scratch."),
]
_SET = flags.DEFINE_multi_string(
    "set", [], f"{binary.SET_HELP} Tuning: 'agent.alpha=[0.03, 0.1]', tuning.seeds=3."
)
_OUT = flags.DEFINE_string(
    "out", None, "The output directory. Default: runs/SUITE, runs/PLAN or runs/sweep."
)
_DRY_RUN = flags.DEFINE_boolean("dry_run", False, "Lists the jobs without running them.")
_TENSORBOARD = flags.DEFINE_boolean("tensorboard", False, "Writes curves into OUT/tensorboard.")
_ON = flags.DEFINE_string("on", "local", "The executor: local or slurm.")
_WORKERS = flags.DEFINE_string("workers", None, binary.WORKERS_HELP)
_SLURM_FLAGS = [
    flags.DEFINE_string("partition", None, "Slurm: the partition."),
    flags.DEFINE_string("account", None, "Slurm: the account."),
    flags.DEFINE_string("gpus", None, "Slurm: GPUs per task. Default: 0."),
    flags.DEFINE_string("cpus", None, "Slurm: cores per task. Default: 1."),
    flags.DEFINE_string("memory", None, "Slurm: memory per task, such as 4G."),
    flags.DEFINE_string("time", None, "Slurm: minutes or HH:MM:SS until a requeue. Default: 240."),
    flags.DEFINE_string("tasks", None, "Slurm: the maximum array size. Default: 1000."),
    flags.DEFINE_multi_string("setup", None, "Slurm: a shell command to run first. Repeatable."),
    flags.DEFINE_multi_string("sbatch", None, "Slurm: an option such as --qos=long. Repeatable."),
]
_WAIT = flags.DEFINE_boolean("wait", False, "Slurm: blocks until the sweep has ended.")


def main() -> None:
    prefixes = "agent", "env", "tuning"
    settings, changes, tuning = binary.parse_assignments(_SET.value, prefixes, searches=True)
    slurm_options = {flag.name: flag.value for flag in _SLURM_FLAGS if flag.present}
    if _ON.value != "slurm" and (slurm_options or _WAIT.value):
        raise UsageError(f"--{next(iter(slurm_options), 'wait')} requires --on=slurm.")
    keys = {flag.name: flag.value for flag in _PLAN_FLAGS}
    out = _OUT.value or f"runs/{Path(_PLAN.value or str(keys['suite'] or 'sweep')).stem}"
    results = nsbench.sweep(
        _PLAN.value,
        out=out,
        on=_ON.value,
        workers=binary.read_integer_flag(_WORKERS, 0, 10**5),
        wait=_WAIT.value,
        dry_run=_DRY_RUN.value,
        tensorboard=_TENSORBOARD.value,
        settings=settings,
        env=changes,
        tuning=tuning,
        slurm=slurm_options,
        **keys,
    )
    if not _DRY_RUN.value:
        print(f"Next: nsbench {'report' if results else 'status'} {shlex.quote(out)}")
    if results and (failed := int(results.lives.failed.sum())):
        raise RunError(f"{failed} of {len(results.lives)} seed runs failed.")


if __name__ == "__main__":
    binary.run_command(main)
