"""Measures steps per second through the runner, including physics, learning and recording.

  nsbench speed
  nsbench speed --env=ant --agent=avg --seeds=1,64 --workers=1 --engine=mjx
  nsbench speed --all

Each combination of the lists runs in a temporary directory. Use an idle machine. An agent that
pretrains is timed in that phase; --set=agent.pretraining_steps=0 times its online phase.
"""

from absl import flags

from nsbench.errors import UsageError
from nsbench.experiments.cli import binary
from nsbench.utils.validation import parse_number, require_real

_ENV = flags.DEFINE_list("env", "half_cheetah", "Scenarios, tasks, scenario files, or all (tasks).")
_AGENT = flags.DEFINE_list("agent", "random,avg,factored_avg,context_avg", "Agents, or all.")
_ENGINE = flags.DEFINE_list("engine", "auto", "Engines: mujoco, mjx, auto, or all.")
_SEEDS = flags.DEFINE_list(
    "seeds", [], "Seed counts, or all for 1, 4, 16 and so on to 1024. Default: one per worker."
)
_WORKERS = flags.DEFINE_list("workers", [], "Worker counts. Default: 1, and all cores.")
_GYMNASIUM = flags.DEFINE_boolean("gymnasium", False, "Also times the Gymnasium adapter.")
_ALL = flags.DEFINE_boolean(
    "all",
    False,
    "Times all agents, tasks, engines, pixels and the adapter. --workers defaults to 1.",
)
_SET = flags.DEFINE_multi_string("set", [], binary.SET_HELP)
_SECONDS = flags.DEFINE_string("seconds", "5", "The duration of each measurement.")

_ALL_SEED_COUNTS = [4**power for power in range(6)]  # A shard holds at most 1,024 seeds.


def main() -> None:
    from nsbench import make_env
    from nsbench.experiments.timing import table
    from nsbench.experiments.timing.cases import ALL, Grid, list_all_cases, list_cases
    from nsbench.runtime import hardware
    from nsbench.runtime.job import MAX_SEEDS

    def parse_counts(flag: flags.FlagHolder) -> list[int]:
        return [binary.parse_integer(f"--{flag.name}", text, 1, MAX_SEEDS) for text in flag.value]

    if _ALL.value and (_ENV.present or _AGENT.present or _ENGINE.present):
        raise UsageError("--all cannot be combined with --env, --agent or --engine.")
    seconds = require_real("--seconds", parse_number("--seconds", _SECONDS.value), 0.1, 3600)
    seed_counts = _ALL_SEED_COUNTS if _SEEDS.value == [ALL] else parse_counts(_SEEDS)
    core_count = 1 if _ALL.value else hardware.count_cores()
    worker_counts = parse_counts(_WORKERS) or sorted({1, core_count})
    settings, changes = binary.parse_assignments(_SET.value)
    grid = Grid(seed_counts, worker_counts, settings, changes)
    if _ALL.value:
        cases, adapter_envs = list(list_all_cases(grid)), [make_env("cheetah-dir", seeds=1)]
    else:
        cases = list(list_cases(_ENV.value, _ENGINE.value, _AGENT.value, grid))
        envs = {(case.env.name, case.env.engine): case.env for case in cases}
        adapter_envs = list(envs.values()) if _GYMNASIUM.value else []
    if not cases:
        raise UsageError("no combination of --env, --agent and --engine is compatible.")
    for line in table.format_rows(cases, adapter_envs, seconds):
        print(line, flush=True)


if __name__ == "__main__":
    binary.run_command(main)
