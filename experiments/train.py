"""Trains an agent on an environment, over many seeds.

  nsbench train --env=cheetah-dir --agent=context_avg --seeds=4 --steps=500_000 --out=runs/dir

Repeating the command resumes the run, and a larger --steps extends it.

  nsbench train --suite=core --env=hopper-physics --agent=oracle_avg
  nsbench train --env=cheetah-recurring --agent=avg --eval_every=25_000 --checkpoints=50_000
  nsbench train --from=runs/dir --frozen --env=held-out.toml
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import nsbench
from nsbench.errors import RunError, UsageError
from nsbench.experiments.cli import binary
from nsbench.experiments.cli.binary import parse_integer, read_integer_flag
from nsbench.utils.garbage_collection import pause_garbage_collection

_ENV = flags.DEFINE_string("env", None, "A scenario, a task or a scenario file. See nsbench list.")
_AGENT = flags.DEFINE_string("agent", None, "An agent. See nsbench list. Default: that of --from.")
_SEEDS = flags.DEFINE_string("seeds", None, "The seed count. Default: 4, or by --suite or --from.")
_FIRST_SEED = flags.DEFINE_string(
    "first_seed", None, "The first seed. Default: 0, 100 with --suite, or that of --from."
)
_STEPS = flags.DEFINE_string("steps", None, "Steps per seed. Default: 100_000, or the suite's.")
_OUT = flags.DEFINE_string("out", None, "The output directory. Default: runs/ENV-AGENT.")
_SET = flags.DEFINE_multi_string("set", [], binary.SET_HELP)
_SUITE = flags.DEFINE_string("suite", None, "A suite that provides the steps, seeds and settings.")
_BUDGET = flags.DEFINE_string("budget", None, "The suite's budget: quick or paper. Default: quick.")
_FROM = flags.DEFINE_string("from", None, "A run or a sweep. Each seed starts from its state.")
_FROM_STEP = flags.DEFINE_string("from_step", None, "With --from: a checkpoint. Default: the end.")
_FROM_ENV = flags.DEFINE_string("from_env", None, "With --from: its scenario, if it has several.")
_FROM_TRIAL = flags.DEFINE_string("from_trial", None, "With --from: its trial, if it has several.")
_FROZEN = flags.DEFINE_boolean("frozen", False, "With --from: stops the agent's learning.")
_SEED_SHIFT = flags.DEFINE_string(
    "seed_shift", None, "With --from: a seed offset; 0 replays its draws. Default: new draws."
)
_ENGINE = flags.DEFINE_string("engine", "auto", "mujoco (the C engine), mjx or auto.")
_WORKERS = flags.DEFINE_string("workers", None, binary.WORKERS_HELP)
_TRACE = flags.DEFINE_string(
    "trace", None, "START:STOP, the steps to record individually. Default: the last 5,000."
)
_BIN_STEPS = flags.DEFINE_string("bin_steps", "1000", "Steps per row of the curves.")
_EVAL_EVERY = flags.DEFINE_string("eval_every", None, binary.EVAL_EVERY_HELP)
_EVAL_ACTION = flags.DEFINE_string("eval_action", "sample", binary.EVAL_ACTION_HELP)
_EVAL_STEPS = flags.DEFINE_string("eval_steps", None, binary.EVAL_STEPS_HELP)
_CHECKPOINTS = flags.DEFINE_list("checkpoints", None, binary.CHECKPOINTS_HELP)
_TENSORBOARD = flags.DEFINE_boolean("tensorboard", False, "Writes curves into OUT/tensorboard.")


def main() -> None:
    with pause_garbage_collection():  # These modules import JAX, which --help does not need.
        from nsbench.agents.wrappers.source_run import SourceRun
        from nsbench.environment import MAX_STEPS
        from nsbench.runtime.job import MAX_SEED, MAX_SEEDS
        from nsbench.storage.sweep_index import FIRST_REPORTED_SEED

    env_name = _check_required_flags()
    settings, changes = binary.parse_assignments(_SET.value)
    seed_shift = read_integer_flag(_SEED_SHIFT, 0, MAX_SEED)
    from_step = read_integer_flag(_FROM_STEP, 1, MAX_STEPS)
    agent_name, source = _AGENT.value or "", None
    if _FROM.value is not None:
        selectors = {"agent": _AGENT.value, "env": _FROM_ENV.value}
        source = SourceRun(_FROM.value, _FROM_TRIAL.value, seed_shift, from_step, **selectors)
        agent_name = agent_name or source.manifest.agent
    suite = None if _SUITE.value is None else nsbench.load_suite(_SUITE.value)
    default_seeds, budget = range(4), _BUDGET.value or "quick"
    if suite:
        env_name = suite.locate_scenario(env_name)
        settings = suite.settings(env_name, agent_name, budget, deployed=bool(source)) | settings
        changes = suite.merge_changes(env_name, budget, changes)
        default_seeds = range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + suite.budget(budget).seeds)
    seeds = _read_seeds(source.seeds if source else default_seeds)
    steps = read_integer_flag(_STEPS, 1, MAX_STEPS)
    options = {
        "bin_steps": read_integer_flag(_BIN_STEPS, 1, MAX_STEPS),
        "workers": read_integer_flag(_WORKERS, 0, MAX_SEEDS),
        "trace": _read_trace(MAX_STEPS),
        "eval_every": read_integer_flag(_EVAL_EVERY, 0, MAX_STEPS),
        "eval_action": _EVAL_ACTION.value,
        "eval_steps": read_integer_flag(_EVAL_STEPS, 1, MAX_STEPS),
        "checkpoints": binary.read_integer_list_flag(_CHECKPOINTS, 1, MAX_STEPS),
        "tensorboard": _TENSORBOARD.value,
    }

    directory = _get_output_directory(env_name, agent_name, from_step)
    env = _make_env(env_name, directory, len(seeds), changes)
    steps = steps or (suite.steps(env, budget) if suite else 100_000)
    if source:
        arguments = {"agent": agent_name, "frozen": _FROZEN.value, "seed_shift": seed_shift}
        arguments |= {"trial": _FROM_TRIAL.value, "step": from_step, "from_env": _FROM_ENV.value}
        if reserved := settings.keys() & arguments.keys():
            raise UsageError(f"agent.{min(reserved)} cannot be set with --from. See --help.")
        agent = nsbench.deploy(_FROM.value, env, **arguments, **settings)
    else:
        agent = nsbench.make_agent(agent_name, env, **settings)
    default_eval_every = suite and suite.get_eval_every(env_name, budget)
    if default_eval_every and options["eval_every"] is None:
        options["eval_every"] = _choose_eval_every(env, agent, steps, directory, default_eval_every)
    results = nsbench.run(env, agent, seeds=seeds, steps=steps, out=directory, **options)

    from nsbench.experiments.cli.train_summary import print_summary
    from nsbench.experiments.scoring.scales import store_suite_scale

    if suite:
        store_suite_scale(directory, suite, env_name, env)
    print_summary(results, env, directory, options["workers"])
    if failed_count := int(results.lives.failed.sum()):
        raise RunError(f"{failed_count} of {len(seeds)} seeds failed.")


def _check_required_flags() -> str:
    """Raises UsageError if a required flag is missing, and returns --env."""
    if not _ENV.value or not (_AGENT.value or _FROM.value):
        raise UsageError("train requires --env and --agent. `nsbench list` shows the choices.")
    source_flags = _FROZEN, _SEED_SHIFT, _FROM_STEP, _FROM_ENV, _FROM_TRIAL
    for flag, required in (*((flag, _FROM) for flag in source_flags), (_BUDGET, _SUITE)):
        if flag.value and not required.value:
            raise UsageError(f"--{flag.name} requires --{required.name}.")
    return _ENV.value


def _read_seeds(default: Sequence[int]) -> Sequence[int]:
    from nsbench.runtime.job import MAX_SEED, MAX_SEEDS

    if _SEEDS.value is None and _FIRST_SEED.value is None:
        return default
    count = read_integer_flag(_SEEDS, 1, MAX_SEEDS, len(default))
    first = read_integer_flag(_FIRST_SEED, 0, MAX_SEED + 1 - count, default[0])
    return range(first, first + count)


def _read_trace(max_steps: int) -> tuple[int, int] | None:
    if _TRACE.value is None:
        return None
    start_text, colon, stop_text = _TRACE.value.partition(":")
    if not colon:
        raise UsageError(f"--trace={_TRACE.value} must have the form --trace=1000:2000.")
    start = parse_integer("--trace's START", start_text or "0", 0, max_steps)
    return start, parse_integer("--trace's STOP", stop_text or str(max_steps), start, max_steps)


def _choose_eval_every(env: Any, agent: Any, steps: int, directory: Path, default: int) -> int:
    """Returns a suite's `default`, unless the stored run or the agent rules it out."""
    from nsbench.runtime.evaluation import find_evaluation_error
    from nsbench.runtime.job import choose_default_eval_every
    from nsbench.storage.manifest import read_manifest

    stored = read_manifest(directory)
    if not stored and (reason := find_evaluation_error(env, agent)):
        print(f"nsbench: running without the suite's evaluations: {reason}", file=sys.stderr)
        return 0
    return choose_default_eval_every(default, steps, stored)


def _get_output_directory(env_name: str, agent_name: str, from_step: int | None) -> Path:
    name = f"{Path(env_name.replace('brax/', 'brax-')).stem}-{agent_name}"
    if _FROM.value:
        name += "-frozen" if _FROZEN.value else "-deployed"
    if from_step:
        name += f"-{from_step}"
    return Path(_OUT.value or f"runs/{name}").expanduser()


def _make_env(name: str, directory: Path, seed_count: int, changes: Mapping[str, Any]) -> Any:
    """Builds the environment. With --engine=auto, a run stored in `directory` keeps its engine."""
    from nsbench.envs.registration import make_env_for_run
    from nsbench.storage.run_directory import open_output_directory

    engine, stored = _ENGINE.value, open_output_directory(directory)
    if engine == "auto" and stored and stored.manifest.engine != "jax":
        engine = stored.manifest.engine
    env = make_env_for_run(name, engine, seed_count, changes)
    if engine != _ENGINE.value:
        env.engine_reason = f"the run in {directory} was started with it"
    return env


if __name__ == "__main__":
    binary.run_command(main)
