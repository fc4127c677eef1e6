"""Suites: TOML files that list scenarios, with budgets, fixed returns and the agents' settings."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nsbench.agent import AGENTS, Agent, AgentWrapper
from nsbench.analysis.scores import ScoreScale
from nsbench.environment import MAX_STEPS, Environment
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.settings import Settings, flatten_settings, override_settings
from nsbench.utils.parsing import read_toml
from nsbench.utils.validation import require_integer, require_real

SUITES = {path.stem: path for path in sorted(Path(__file__).parent.glob("suites/*.toml"))}

_SCENARIO_TABLES = ("scales", "eval_every", "scratch_steps")
_BUDGET_TABLES = ("by_budget", "changes")
_KEYS = ("description", "version", "episodes", "budgets", "scenarios")
_SCALE_KEYS = ("baseline", "expert", "method")

_Tables = Mapping[str, Mapping[str, Any]]
T = TypeVar("T")


class Budget(NamedTuple):
    steps: int | None  # None if the suite counts episodes.
    seeds: int
    width: int | None  # None if the suite's agents have no networks.


@dataclasses.dataclass(frozen=True)
class Suite:
    """A versioned benchmark. A scenario's key is its name, or the absolute path of its file.

    Attributes:
      budgets: the budgets by name. The built-in suites have "quick" and "paper".
      scenarios: by scenario and agent, the settings that differ from the agent's defaults.
      by_budget: by budget and agent, settings that override those of `scenarios`.
      changes: by budget, overrides that apply to every scenario of the suite.
      episodes: the number of episodes per seed, if the budgets have no `steps`.
      scales: by scenario, the fixed returns of its score.
      eval_every: by scenario, the steps between evaluations.
      budget_eval_every: by budget, `eval_every` for the other scenarios.
      scratch_steps: by scenario, the length of the from-scratch runs for forward transfer.
      path: the file of a user's suite, or None for a built-in one.
    """

    name: str
    description: str
    version: int
    budgets: Mapping[str, Budget]
    scenarios: Mapping[str, _Tables]
    by_budget: Mapping[str, _Tables] = dataclasses.field(default_factory=dict)
    changes: _Tables = dataclasses.field(default_factory=dict)
    episodes: int | None = None
    scales: Mapping[str, ScoreScale] = dataclasses.field(default_factory=dict)
    eval_every: Mapping[str, int] = dataclasses.field(default_factory=dict)
    budget_eval_every: Mapping[str, int] = dataclasses.field(default_factory=dict)
    scratch_steps: Mapping[str, int] = dataclasses.field(default_factory=dict)
    path: Path | None = None

    def steps(self, env: Environment, budget: str = "quick") -> int:
        """Returns the number of steps per seed in `env`."""
        if self.episodes is None:
            return self.budget(budget).steps or 0
        steps = self.episodes * (env.spec.horizon or MAX_STEPS)
        if steps > MAX_STEPS:
            raise UsageError(
                f"the suite {self.name} counts episodes, and {self.episodes:,} episodes of "
                f"{env.name} exceed {MAX_STEPS:,} steps. Set steps explicitly."
            )
        return steps

    def budget(self, name: str) -> Budget:
        if name not in self.budgets:
            raise make_unknown_name_error("budget", name, self.budgets)
        return self.budgets[name]

    def get_eval_every(self, scenario: str, budget: str = "quick") -> int | None:
        """Returns the steps between evaluations on `scenario`, or None if it is not evaluated."""
        return self.eval_every.get(scenario, self.budget_eval_every.get(budget)) or None

    def locate_scenario(self, name: str) -> str:
        """Returns the key of the scenario `name`, or `name` if the suite does not have it.

        A path may be relative to the working directory, or else to the suite's file.
        """
        if not self.path or not Path(name).suffix:
            return name
        path = Path(name).expanduser()
        path = (path if path.exists() else self.path.parent / path).resolve()
        return next((key for key in self.scenarios if Path(key).resolve() == path), name)

    def merge_changes(
        self, scenario: str, budget: str, overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the budget's changes to `scenario` for `make_env`, with `overrides` applied."""
        changes = self.changes.get(budget, {}) if scenario in self.scenarios else {}
        kept = {key: x for key, x in changes.items() if key.partition(".")[0] not in overrides}
        return {**kept, **overrides}

    def settings(
        self, scenario: str, agent: str, budget: str = "quick", *, deployed: bool = False
    ) -> dict[str, Any]:
        """Returns the settings for `make_agent`, or for `deploy` if `deployed`.

        A learner's table also applies to the agents that are built on it. A deployed agent keeps
        its network's width, and gets only the settings that `Agent.adjustable` allows.
        """
        if scenario not in self.scenarios:
            kind = f"scenario of the suite {self.name}:"
            raise make_unknown_name_error(kind, scenario, self.scenarios)
        agent_class, width = AGENTS[agent], self.budget(budget).width
        has_width = "width" in flatten_settings(agent_class.defaults)
        settings = {"width": width} if width and has_width and not deployed else {}
        for tables in (self.scenarios[scenario], self.by_budget.get(budget, {})):
            for name, table in tables.items():
                try:
                    override_settings(AGENTS[name].defaults, table)
                except UsageError as error:
                    raise UsageError(f"{name} in the suite {self.name}: {error}") from None
                if _inherits_table(agent_class, AGENTS[name]):
                    settings |= table
            settings |= tables.get(agent, {})
        if deployed and agent_class.adjustable is not None:
            return {name: x for name, x in settings.items() if name in agent_class.adjustable}
        return settings


def _inherits_table(agent: type[Agent], owner: type[Agent]) -> bool:
    """Returns whether the settings that a suite has for `owner` also apply to `agent`."""
    if issubclass(owner, AgentWrapper):
        return False
    settings_class = type(owner.defaults)
    bases = [base for base in AGENTS.values() if base is not owner and issubclass(owner, base)]
    if any(type(base.defaults) is settings_class for base in bases):  # A variant, like an oracle.
        return issubclass(_get_learner_class(agent), owner)
    return any(isinstance(x, settings_class) for x in _list_components(agent.defaults))


def _get_learner_class(agent: type[Agent]) -> type[Agent]:
    inner = getattr(agent, "learner_class", None)
    return _get_learner_class(inner) if inner else agent


def _list_components(settings: Settings) -> list[Settings]:
    """Returns `settings`, followed by all nested settings whose names have no prefix."""
    fields = dataclasses.fields(settings)
    children = [getattr(settings, x.name) for x in fields if x.metadata.get("inline")]
    return [settings, *(x for child in children for x in _list_components(child))]


def get_suite_settings(scenario: str, learner: str) -> dict[str, Any]:
    """Returns the settings that any suite has specifically for `learner` on `scenario`."""
    tables = [x.scenarios.get(scenario, {}).get(learner, {}) for x in load_builtin_suites()]
    return {name: value for table in tables for name, value in table.items()}


def find_suite_settings(scenario: str, settings: Mapping[str, Any]) -> set[str]:
    """Returns the keys of the suites' tables for `scenario` that `settings` matches entirely."""
    tables = [x for s in load_builtin_suites() for x in s.scenarios.get(scenario, {}).values()]
    return {name for table in tables if table.items() <= settings.items() for name in table}


@functools.cache
def load_builtin_suites() -> list[Suite]:
    """Returns the suites of `SUITES`."""
    return [load_suite(name) for name in SUITES]


def load_suite(name: str | os.PathLike[str]) -> Suite:
    """Loads a suite.

    Args:
      name: the name of a built-in suite, or the path of a TOML file.

    Returns:
      The suite, with its `scenarios`, `scales`, `budget()`, `steps()` and `settings()`.

    Raises:
      UsageError: if there is no such suite, or its file is invalid.
    """
    path = Path(name).expanduser().absolute()
    is_builtin = isinstance(name, str) and name in SUITES
    if is_builtin:
        path, label = SUITES[str(name)], str(name)
    elif path.suffix or path.is_file():
        # The scores of a user's core.toml must not be attributed to the built-in suite.
        label = f"./{path.name}" if path.stem in SUITES else path.stem
    else:
        raise make_unknown_name_error("suite", str(name), SUITES)
    try:
        suite = _parse_suite(read_toml(path)[0], label, path.parent)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    return suite if is_builtin else dataclasses.replace(suite, path=path)


def _parse_suite(data: dict[str, Any], name: str, directory: Path) -> Suite:
    _check_keys("key", data, (*_KEYS, *_SCENARIO_TABLES, *_BUDGET_TABLES))
    version = require_integer("version", data.get("version", 1), 1)
    episodes = require_integer("episodes", data["episodes"], 1) if "episodes" in data else None
    if not data.get("budgets") or not data.get("scenarios"):
        raise UsageError("a suite needs the tables [budgets] and [scenarios].")
    budgets = _parse_table("budgets", data["budgets"], functools.partial(_parse_budget, episodes))
    scenarios = _parse_by_scenario(data, "scenarios", directory, _parse_agent_tables)
    parse_scale = functools.partial(_parse_scale, f"{name}, version {version}")
    suite = Suite(
        name=name,
        description=_require_text("description", data.get("description", "")),
        version=version,
        budgets=budgets,
        scenarios=scenarios,
        by_budget=_parse_table("by_budget", data.get("by_budget", {}), _parse_agent_tables),
        changes=_parse_table("changes", data.get("changes", {}), _require_table),
        episodes=episodes,
        scales=_parse_by_scenario(data, "scales", directory, parse_scale),
        eval_every=_parse_by_scenario(data, "eval_every", directory, _parse_interval),
        budget_eval_every={
            label: _parse_interval(f"budgets.{label}.eval_every", table.get("eval_every", 0))
            for label, table in data["budgets"].items()
        },
        scratch_steps=_parse_by_scenario(data, "scratch_steps", directory, _parse_count),
    )
    for key in _SCENARIO_TABLES:
        _check_keys(f"scenario in [{key}]:", getattr(suite, key), scenarios)
    for key in _BUDGET_TABLES:
        _check_keys(f"budget in [{key}]:", getattr(suite, key), budgets)
    return suite


def _parse_table(label: str, table: object, parse: Callable[[str, Any], T]) -> dict[str, T]:
    """Returns `parse(dotted name, value)` for each entry of `table`."""
    return {key: parse(f"{label}.{key}", x) for key, x in _require_table(label, table).items()}


def _parse_by_scenario(
    data: Mapping[str, Any], key: str, directory: Path, parse: Callable[[str, Any], T]
) -> dict[str, T]:
    """Parses the table `key` of `data`, and resolves the paths among its keys from `directory`."""
    parsed = {}
    for name, value in _require_table(key, data.get(key, {})).items():
        if isinstance(value, Mapping) and "toml" in value:
            raise UsageError(f'a file name in [{key}] needs quotes: "{name}.toml".')
        path = directory / Path(name).expanduser()
        if path.suffix and not path.is_file():
            raise UsageError(f"[{key}] names the scenario file {path}, which does not exist.")
        if (scenario := os.path.normpath(path) if path.suffix else name) in parsed:
            raise UsageError(f"[{key}] names the scenario {name} twice.")
        parsed[scenario] = parse(f"{key}.{name}", value)
    return parsed


def _parse_budget(episodes: int | None, label: str, value: object) -> Budget:
    table = _require_table(label, value)
    _check_keys(f"key of {label}:", table, (*Budget._fields, "eval_every"))
    if "seeds" not in table or ("steps" in table) == (episodes is not None):
        raise UsageError(f"{label} needs seeds, and either steps or the suite's key episodes.")
    counts: dict[str, Any] = {
        key: _parse_count(f"{label}.{key}", table[key]) if key in table else None
        for key in Budget._fields
    }
    return Budget(**counts)


def _parse_scale(suite: str, label: str, value: object) -> ScoreScale:
    table = _require_table(label, value)
    _check_keys(f"key of {label}:", table, _SCALE_KEYS)
    if missing := [key for key in ("baseline", "expert") if key not in table]:
        raise UsageError(f"{label} needs the return {missing[0]}.")
    baseline, expert = (require_real(f"{label}.{x}", table[x]) for x in ("baseline", "expert"))
    if expert <= baseline:
        raise UsageError(f"{label}.expert must exceed the baseline {baseline:g}, got {expert:g}.")
    method = _require_text(f"{label}.method", table.get("method", ""))
    return ScoreScale(baseline, expert, " ".join(method.split()), suite)


def _parse_agent_tables(label: str, tables: object) -> _Tables:
    return _parse_table(label, tables, _flatten_table)


def _flatten_table(label: str, table: object) -> dict[str, Any]:
    """Returns the values by dotted name. TOML parses `filter.hazard = 1` as a nested table."""
    flat: dict[str, Any] = {}
    for key, value in _require_table(label, table).items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": x for name, x in _flatten_table(label, value).items()}
        else:
            flat[key] = value
    return flat


def _parse_count(label: str, value: object) -> int:
    return require_integer(label, value, 1, MAX_STEPS)


def _parse_interval(label: str, value: object) -> int:
    """Accepts 0, which turns evaluation off."""
    return require_integer(label, value, 0, MAX_STEPS)


def _require_table(label: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{label} must be a table, got {value!r}.")
    return value


def _require_text(label: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{label} must be a string, got {value!r}.")
    return value


def _check_keys(kind: str, keys: Collection[str], valid: Collection[str]) -> None:
    for key in keys:
        if key not in valid:
            raise make_unknown_name_error(kind, key, valid)
