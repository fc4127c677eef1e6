"""Parses and validates the plan of a sweep, from a TOML file, from keywords, or from both."""

import collections
import dataclasses
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nsbench.agent import AGENTS
from nsbench.analysis import scores
from nsbench.environment import MAX_STEPS, Environment
from nsbench.envs.parsing import scenario
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.experiments.suite import SUITES, Suite, load_suite
from nsbench.experiments.sweeps.evaluation import EvaluationOptions
from nsbench.experiments.sweeps.search import DISTRIBUTIONS, MAX_TRIALS
from nsbench.runtime.job import BIN_STEPS, MAX_SEED, MAX_SEEDS, parse_seeds
from nsbench.settings import Settings, flatten_settings, override_settings, setting
from nsbench.storage.sweep_index import FIRST_REPORTED_SEED
from nsbench.utils.parsing import read_toml
from nsbench.utils.user_modules import import_file
from nsbench.utils.validation import AmbiguousNumber, parse_number, require_bool, require_integer

_TABLES = ("env", "settings", "tuning", "slurm")
_JOB_KEYS = ("suite", "budget", "scenarios", "agents", "steps", "seeds", "first_seed")
_EVALUATION_KEYS = ("eval_every", "eval_action", "eval_steps", "checkpoints")
_KEYS = (
    *_JOB_KEYS,
    *_EVALUATION_KEYS,
    *("forward_transfer", "scratch_steps", "engine", "bin_steps", "shard_width", "import"),
    *_TABLES,
)
# The tables of a scenario in which a plan overrides single entries.
_MERGED_TABLES = ("context", "hint", "jitter", "options", "pixels")
_DEFAULT_STEPS = 100_000
# With these options of sbatch, nsbench could not find or requeue its tasks.
_SUBMISSION_OPTIONS = ("clusters", "parsable", "quiet", "test-only", "wait", "wrap")
RESERVED_OPTIONS = ("array", "job-name", "no-requeue", "signal", *_SUBMISSION_OPTIONS)


@dataclasses.dataclass(frozen=True)
class TuningOptions(Settings):
    """The table [tuning], which docs/sweeps.md describes."""

    seeds: int = setting(5, low=1, high=MAX_SEEDS)
    first_seed: int = setting(0, low=0, high=MAX_SEED - MAX_SEEDS)
    steps: int = setting(0, low=1, high=MAX_STEPS)  # 0 selects the plan's steps.
    samples: int = setting(8, low=1, high=MAX_TRIALS)
    score: str = "final"
    shared: bool = False
    choose: bool = True


@dataclasses.dataclass(frozen=True)
class SlurmOptions(Settings):
    """The table [slurm], which docs/slurm.md describes."""

    partition: str = ""
    account: str = ""
    gpus: int = setting(0, low=0, high=64)
    cpus: int = setting(1, low=1, high=1024)
    time: int = setting(0, low=1, high=10**6)  # In minutes. 0 selects the default.
    memory: str = ""
    tasks: int = setting(1000, low=1, high=10**6)
    setup: tuple[str, ...] = ()
    sbatch: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Plan:
    """A validated plan.

    Attributes:
      scenarios: the (name, overrides) arguments of `make_env` for each scenario.
      settings: the settings by agent. A value may be a list or a distribution.
      steps: None if the plan does not set it. `get_steps` applies the default.
      shard_width: the maximum number of seed runs in a new shard, or None for the default.
      evaluation: the options as the plan gives them. `get_evaluation` applies the suite's default.
      forward_transfer: whether each reported trial also learns each regime from scratch.
      scratch_steps: None if the plan does not set it. `get_scratch_steps` applies the default.
    """

    scenarios: Sequence[tuple[str, Mapping[str, Any]]]
    settings: Mapping[str, Mapping[str, Any]]
    seeds: Sequence[int]
    steps: int | None
    bin_steps: int
    shard_width: int | None
    engine: str
    suite: Suite | None
    budget: str
    tuning: TuningOptions
    cluster: SlurmOptions
    evaluation: EvaluationOptions
    forward_transfer: bool
    scratch_steps: int | None

    @property
    def tuning_seeds(self) -> list[int]:
        return list(range(self.tuning.first_seed, self.tuning.first_seed + self.tuning.seeds))

    def get_steps(self, env: Environment) -> int:
        """Returns the number of steps of each reported seed run in `env`."""
        return self.steps or (self.suite.steps(env, self.budget) if self.suite else _DEFAULT_STEPS)

    def get_evaluation(self, scenario: str) -> EvaluationOptions:
        """Returns the options for the reported jobs of `scenario`."""
        if self.evaluation.every is not None or not self.suite:
            return self.evaluation
        every = self.suite.get_eval_every(scenario, self.budget)
        return dataclasses.replace(self.evaluation, every=every, is_default=True)

    def get_scratch_steps(self, scenario: str, env: Environment, regime_count: int) -> int:
        """Returns the number of steps of each from-scratch run on a regime of `scenario`."""
        steps = self.get_steps(env)
        suite_steps = self.suite.scratch_steps.get(scenario) if self.suite else None
        return self.scratch_steps or min(suite_steps or math.ceil(steps / regime_count), steps)


def read_plan(path: str | os.PathLike[str] | None, keys: Mapping[str, Any]) -> Plan:
    """Returns the validated plan, after running the Python files that its key "import" names.

    Args:
      path: a TOML file, or None. Relative paths in the file start at its directory.
      keys: keys of a plan that override the file's. Those with the value None are ignored.
    """
    overrides = _validate_keys({key: value for key, value in keys.items() if value is not None})
    from_file: dict[str, Any] = {}
    plan_directory = Path() if path is None else Path(path).expanduser().parent
    if path is not None:
        try:
            from_file = _validate_keys(read_toml(Path(path).expanduser())[0])
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    for directory, table in ((plan_directory, from_file), (Path(), overrides)):
        for file in _get_strings(table, "import"):
            import_file(directory / Path(file).expanduser())
    plan = from_file | overrides
    plan |= {name: from_file.get(name, {}) | overrides.get(name, {}) for name in _TABLES}

    suite = None
    if "suite" in plan:
        suite = _load_plan_suite(plan["suite"], Path() if "suite" in overrides else plan_directory)
    if "budget" in plan and not suite:
        raise UsageError("a budget needs a suite.")
    budget = str(plan.get("budget", "quick"))
    default_seed_count = suite.budget(budget).seeds if suite else 5
    entries = _to_list(plan.get("scenarios", list(suite.scenarios) if suite else []))
    directory = Path() if "scenarios" in overrides else plan_directory
    scenarios = [_parse_scenario(entry, directory, plan["env"]) for entry in entries]
    if suite:
        scenarios = [(suite.locate_scenario(name), x) for name, x in scenarios]
        scenarios = [(name, suite.merge_changes(name, budget, x)) for name, x in scenarios]
    agents = list(dict.fromkeys(_get_strings(plan, "agents")))
    if not scenarios or not agents:
        raise UsageError("a sweep needs agents, and a suite or scenarios. See `nsbench list`.")
    if (engine := plan.get("engine", "auto")) not in scenario.ENGINES:
        raise make_unknown_name_error("engine", engine, scenario.ENGINES)
    tuning = override_settings(TuningOptions(), _add_prefix("tuning.", plan["tuning"]), "tuning.")
    if tuning.score not in scores.SCORES:
        raise make_unknown_name_error("tuning.score", tuning.score, scores.SCORES)
    layers = [table.get("settings", {}) for table in (from_file, overrides)]
    forward_transfer = require_bool("forward_transfer", plan.get("forward_transfer", False))
    if "scratch_steps" in plan and not forward_transfer:
        raise UsageError("scratch_steps requires forward_transfer.")
    parsed = Plan(
        scenarios=scenarios,
        settings=_merge_settings(layers, agents, _get_strings(from_file, "agents")),
        seeds=_parse_plan_seeds(plan.get("seeds", default_seed_count), plan.get("first_seed")),
        steps=_get_count(plan, "steps", MAX_STEPS),
        bin_steps=_get_count(plan, "bin_steps", MAX_STEPS) or BIN_STEPS,
        shard_width=_get_count(plan, "shard_width", MAX_SEEDS),
        engine=engine,
        suite=suite,
        budget=budget,
        tuning=tuning,
        cluster=_parse_slurm_options(_add_prefix("slurm.", plan["slurm"])),
        evaluation=_parse_evaluation(plan),
        forward_transfer=forward_transfer,
        scratch_steps=_get_count(plan, "scratch_steps", MAX_STEPS),
    )
    if (unused := plan.keys() & {"eval_action", "eval_steps"}) and all(
        parsed.get_evaluation(name).every is None for name, _ in scenarios
    ):
        raise UsageError(f"{min(unused)} requires eval_every.")
    return parsed


def _load_plan_suite(name: object, directory: Path) -> Suite:
    """Loads a built-in suite, or a file whose relative path starts at `directory`."""
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"suite must be a name or a path, got {name!r}.")
    path = directory / Path(name).expanduser()
    is_file = name not in SUITES and (path.suffix or path.is_file())
    return load_suite(path if is_file else name)


def _parse_evaluation(plan: Mapping[str, Any]) -> EvaluationOptions:
    every = plan.get("eval_every")
    checkpoints = _to_list(plan.get("checkpoints", []))
    return EvaluationOptions(
        every=None if every is None else _parse_integer("eval_every", every, 0, MAX_STEPS),
        action=plan.get("eval_action", EvaluationOptions.action),
        steps=_get_count(plan, "eval_steps", MAX_STEPS),
        checkpoints=[_parse_integer("a checkpoint", x, 1, MAX_STEPS) for x in checkpoints],
    )


def _validate_keys(table: dict[str, Any]) -> dict[str, Any]:
    for key, value in table.items():
        if key not in _KEYS:
            raise make_unknown_name_error("key", key, _KEYS)
        if key in _TABLES and not isinstance(value, Mapping):
            raise UsageError(f"{key} must be a table, got {value!r}.")
    return table


def _is_sequence(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _to_list(value: Any) -> list[Any]:
    return list(value) if _is_sequence(value) else [value]


def _get_strings(table: Mapping[str, Any], key: str) -> list[str]:
    values = _to_list(table.get(key, []))
    if invalid := [x for x in values if not isinstance(x, str | os.PathLike)]:
        raise UsageError(f"{key} must be a list of strings, but contains {invalid[0]!r}.")
    return [os.fspath(x) for x in values]


def _get_count(table: Mapping[str, Any], key: str, high: int) -> int | None:
    return _parse_integer(key, table[key], 1, high) if key in table else None


def _parse_integer(key: str, value: object, low: int, high: int) -> int:
    return require_integer(key, parse_number(key, value), low, high)


def _add_prefix(prefix: str, table: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + key: value for key, value in table.items()}


def _parse_plan_seeds(seeds: Any, first_seed: object) -> list[int]:
    if isinstance(seeds, Iterable) and not isinstance(seeds, str):
        if first_seed is not None:
            raise UsageError("first_seed requires a number of seeds, but seeds is a list.")
        return parse_seeds(seeds)
    count = _parse_integer("seeds", seeds, 1, MAX_SEEDS)
    first_seed = FIRST_REPORTED_SEED if first_seed is None else first_seed
    start = _parse_integer("first_seed", first_seed, 0, MAX_SEED + 1 - count)
    return list(range(start, start + count))


def _parse_scenario(
    entry: object, directory: Path, shared_overrides: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Returns the name or path of a scenario and its overrides, flattened as for --set."""
    table: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    if not isinstance(name := table.pop("name", None), str | os.PathLike):
        raise UsageError('a scenario must be "NAME" or { name = "NAME", duration = 50 }.')
    overrides: dict[str, Any] = {}
    for key, value in (*table.items(), *shared_overrides.items()):
        # TOML parses `context.mass = 2` as a table, but it overrides only that entry.
        is_merged = key in _MERGED_TABLES and isinstance(value, Mapping) and value
        overrides |= _add_prefix(f"{key}.", value) if is_merged else {key: value}
    for key in overrides:
        if key.partition(".")[0] not in scenario.KEYS:
            raise make_unknown_name_error("key of a scenario:", key, scenario.KEYS)
    path = directory / Path(name).expanduser()
    return str(path) if path.suffix and path.is_file() else os.fspath(name), overrides


def _merge_settings(
    layers: Sequence[Mapping[str, Any]], agents: Sequence[str], file_agents: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Returns the settings of each of `agents`. Those of `file_agents` are accepted and ignored.

    A later layer overrides an earlier one, and an agent's table overrides the common settings.
    """
    known_agents = [*agents, *(agent for agent in file_agents if agent in AGENTS)]
    defaults = {agent: flatten_settings(AGENTS[agent].defaults) for agent in known_agents}
    settings: dict[str, dict[str, Any]] = {agent: {} for agent in agents}
    for layer in map(_flatten_tables, layers):
        common: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        specific: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for name, value in layer.items():
            names = {name, name.partition(".")[0]}  # `filter.x` is valid wherever `filter` is.
            if agent := next((x for x in AGENTS if name.startswith(f"{x}.")), None):
                if agent not in defaults:  # A script may pass one table to several sweeps.
                    warnings.warn(f"{name} has no effect: {agent} is not in agents.", stacklevel=2)
                specific[agent][name.removeprefix(f"{agent}.")] = value
            elif matches := [x for x in defaults if names & defaults[x].keys()]:
                for agent in matches:
                    common[agent][name] = value
            else:
                valid_names = set().union(*defaults.values())
                raise make_unknown_name_error("setting of these agents:", name, valid_names)
        for agent in agents:
            settings[agent] |= common[agent] | specific[agent]
    return settings


def _flatten_tables(table: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings by dotted name. A distribution remains a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if hasattr(value, "tolist"):  # A NumPy or JAX array.
            flat[key] = value.tolist()
        elif not isinstance(value, Mapping):
            flat[key] = list(value) if _is_sequence(value) else value
        elif len(value) == 1 and value.keys() <= set(DISTRIBUTIONS):
            flat[key] = {kind: _to_list(bounds) for kind, bounds in value.items()}
        else:
            flat |= _add_prefix(f"{key}.", _flatten_tables(value))
    return flat


def _parse_slurm_options(table: dict[str, Any]) -> SlurmOptions:
    for key, value in table.items():
        if key in ("slurm.setup", "slurm.sbatch"):
            table[key] = tuple(_get_strings(table, key))
        elif key in ("slurm.partition", "slurm.account", "slurm.memory") and type(value) is int:
            table[key] = str(value)
        elif key == "slurm.time":
            table[key] = _parse_minutes(value)
    cluster = override_settings(SlurmOptions(), table, "slurm.")
    for text in (cluster.partition, cluster.account, cluster.memory, *cluster.sbatch):
        if not text.isprintable():
            raise UsageError(f"{text!r} must be one line, since it is written to a batch script.")
    if not re.fullmatch(r"([0-9]+([KMGT]B?)?)?", cluster.memory, re.IGNORECASE):
        raise UsageError(f"slurm.memory must have the form 4G or 1500M, got {cluster.memory!r}.")
    for option in cluster.sbatch:
        if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option):
            raise UsageError(f"an sbatch option must have the form --qos=long, got {option!r}.")
        name = option.removeprefix("--").partition("=")[0]  # sbatch accepts abbreviations.
        if any(reserved.startswith(name) for reserved in RESERVED_OPTIONS):
            raise UsageError(f"slurm.sbatch cannot include {option}: nsbench needs it unchanged.")
    return cluster


def _parse_minutes(value: object) -> int | str:
    """Accepts only the unambiguous time formats of Slurm, which reads 4:00 as four minutes."""
    text = value.text if isinstance(value, AmbiguousNumber) else str(value).strip()
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return (24 * days + hours) * 60 + minutes + math.ceil(seconds / 60)
    if not re.fullmatch(r"[\d_]+(\.0)?", text):
        raise UsageError(f"slurm.time must be minutes, 04:00:00 or 2-00:00:00, got {text!r}.")
    return text
