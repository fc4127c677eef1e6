"""Builds the catalog from the registries, as text for a terminal or as docs/catalogue.md."""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import nsbench
from nsbench import AGENTS, SCHEDULES, TRANSFORMS, WRAPPERS, BraxTask, Task
from nsbench.envs import registration
from nsbench.envs.factors.base import FACTORS, Factor
from nsbench.envs.factors.binding import get_declared_factors, get_task_parts, list_task_factors
from nsbench.envs.schedules.distributions import DISTRIBUTIONS
from nsbench.envs.tasks import get_task_class
from nsbench.errors import UsageError
from nsbench.experiments.suite import SUITES, load_suite
from nsbench.registry import get_keyword_parameters, get_summary
from nsbench.settings import flatten_settings

_HEADER = """\
# Catalog

`nsbench list --markdown` generates this page from the registries. [Scenarios](scenarios.md)
explains how to combine its entries."""
_COMMON_FACTORS = ("action_", "sensor_", "reward_scale")
_TASK_NOTE = "Tasks also have the factors action_…, sensor_… and reward_scale."
_AGENT_NOTE = "The following sections list the settings of the agents' components."
_COMPONENT_REGISTRIES: dict[str, Mapping[str, Any]] = {
    "network": nsbench.NETWORKS,
    "update_rule": nsbench.UPDATE_RULES,
    "conditioning": nsbench.CONDITIONINGS,
    "filter": nsbench.FILTERS,
    "detector": nsbench.DETECTORS,
}


class Section(NamedTuple):
    title: str
    usage: str
    entries: Mapping[str, Sequence[str]]  # By name, a summary and further lines.
    note: str = ""


def build_page() -> str:
    parts = [_HEADER]
    for title, usage, entries, note in list_sections(load_brax=True):
        items = [f"- `{name}`: {'<br>'.join(lines)}" for name, lines in entries.items()]
        parts += filter(None, [f"## {title}", f"`{usage}`", note, "\n".join(items)])
    return "\n\n".join(parts)


def format_text(section: Section) -> str:
    lines = [f"{section.title} ({section.usage})", *textwrap.wrap(section.note, 100)]
    for name, texts in section.entries.items():
        wrapped = [x for text in texts for x in textwrap.wrap(text, 78, break_on_hyphens=False)]
        label, indent = f"  {name:<19} ", "\n" + " " * 22
        lines.append((label if len(label) == 22 else f"  {name}{indent}") + indent.join(wrapped))
    return "\n".join(lines)


def list_sections(load_brax: bool) -> Iterator[Section]:
    """Yields all sections. Brax's tasks have details only with `load_brax`, which takes seconds."""
    scenarios = {name: [registration.describe_scenario(name)] for name in registration.SCENARIOS}
    yield Section("Scenarios", "--env=NAME", scenarios)
    yield Section("Suites", "--suite=NAME", {name: _describe_suite(name) for name in SUITES})
    tasks = {name: _describe_task(name, load_brax) for name in registration.list_tasks()}
    usage = '--env=NAME if stationary, or task = "NAME" in a scenario'
    yield Section("Tasks", usage, tasks, _TASK_NOTE)
    factors = {name: _describe_factor(entry) for name, entry in FACTORS.items()}
    yield Section("Factors", "NAME = VALUE or NAME.PART = VALUE in a scenario", factors)
    usage = "FACTOR = { NAME = [...], OPTION = ... }"
    yield Section("Distributions", usage, _describe_options(DISTRIBUTIONS, 2))
    yield Section("Schedules", usage, _describe_options(SCHEDULES, 2))
    yield Section("Wrappers", 'wrappers = ["NAME"] in a scenario', _describe_wrappers())
    usage = "--agent=NAME --set=agent.SETTING=VALUE"
    yield Section("Agents", usage, _describe_settings(AGENTS), _AGENT_NOTE)
    for kind, registry in _COMPONENT_REGISTRIES.items():
        usage = f"--set=agent.{kind}=NAME --set=agent.{kind}.SETTING=VALUE"
        title = f"{kind.replace('_', ' ').capitalize()}s"
        yield Section(title, usage, _describe_settings(registry))
    usage = "--set=agent.transforms=NAME+NAME --set=agent.transforms.NAME.SETTING=VALUE"
    yield Section("Transformations", usage, _describe_settings(TRANSFORMS))


def build_task_section(name: str) -> Section:
    return Section("Task", f"--env={name}", {name: _describe_task(name, True)}, _TASK_NOTE)


def _describe_task(name: str, load_brax: bool) -> list[str]:
    task_class = get_task_class(name)
    summary = get_summary(task_class)
    if issubclass(task_class, BraxTask) and not load_brax:
        return [f"{summary} Details: nsbench list --task={name}"]
    try:
        task = task_class(task_class.engines[0], task_class.defaults)
    except UsageError as error:
        return [summary, f"It cannot be loaded: {error}"]
    spec = task.spec
    actions = f"{spec.action_size} discrete" if spec.discrete else spec.action_size
    factors = [
        f"{factor} {_format_range(*task.limits[factor])}" if factor in task.limits else factor
        for factor in list_task_factors(task)
        if not factor.startswith(_COMMON_FACTORS)
    ]
    options = flatten_settings(task_class.defaults)
    return [
        summary,
        f"observation: {'×'.join(map(str, spec.obs_shape))}; actions: {actions}; "
        f"horizon: {spec.horizon}; engines: {', '.join(task_class.engines)}",
        *_format_list("factors", factors),
        *_describe_parts(task),
        *_format_list("options", [f"{key}={value}" for key, value in options.items()]),
    ]


def _describe_parts(task: Task) -> Iterator[str]:
    """Yields one line for each group of factors that have the same parts."""
    parts = get_task_parts(task)
    groups: dict[tuple[str, ...], dict[str, None]] = {}
    for name in list_task_factors(task):
        if (kind := FACTORS[name].parts) and parts[kind].indices:
            label = f"{kind}_…" if name.startswith(_COMMON_FACTORS) else name
            groups.setdefault(tuple(parts[kind].indices), {})[label] = None
    for part_names, labels in groups.items():
        yield f"{', '.join(labels)} parts: {', '.join(part_names)}"


def _describe_factor(factor: Factor) -> list[str]:
    values = f"{_format_range(factor.low, factor.high)}; neutral {factor.neutral:g}"
    if factor.permutation:
        values = "a permutation"
    elif factor.whole:
        values = f"integer in {values}"
    return [get_summary(factor), f"{values}; has parts" if factor.parts else values]


def _describe_wrappers() -> dict[str, list[str]]:
    entries = _describe_options(WRAPPERS, 1)
    for wrapper, lines in entries.items():
        factors = [
            f"{name}={x.default:g} {_format_range(x.low, x.high)}"
            for name, x in get_declared_factors(wrapper).items()
        ]
        lines += _format_list("factors", factors)
    return entries


def _describe_suite(name: str) -> list[str]:
    suite = load_suite(name)
    lines = [suite.description, *_format_list("scenarios", suite.scenarios)]
    for label, (steps, seeds, width) in suite.budgets.items():
        length = f"{steps:,} steps" if steps else f"{suite.episodes:,} episodes"
        lines.append(f"{label}: {length}, {seeds} seeds" + (f", width {width}" if width else ""))
    return lines


def _describe_options(registry: Mapping[str, Any], skip_count: int) -> dict[str, list[str]]:
    return {
        name: [get_summary(x), *_format_list("options", get_keyword_parameters(x, skip_count))]
        for name, x in registry.items()
    }


def _describe_settings(registry: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        name: [
            get_summary(entry),
            *_format_list("privileged", sorted(getattr(entry, "privileges", ()))),
            *_format_list("settings", _list_defaults(name, registry)),
        ]
        for name, entry in sorted(registry.items())
    }


def _list_defaults(name: str, registry: Mapping[str, Any]) -> list[str]:
    """Returns an entry's default settings, without those that another entry lists.

    An entry PREFIX_BASE refers to the entry BASE if it has that entry's defaults, apart from the
    conditioning.
    """
    defaults = flatten_settings(registry[name].defaults)
    references, listed = [], {}
    for base in sorted(registry, key=len, reverse=True):
        inherited = flatten_settings(registry[base].defaults) if name.endswith(f"_{base}") else {}
        shared = {k: x for k, x in inherited.items() if not k.startswith("conditioning")}
        if shared and shared.items() <= defaults.items():
            references, listed = [f"see `{base}`"], inherited
            break
    for kind, components in _COMPONENT_REGISTRIES.items():
        if str(defaults.get(kind)) in components:
            listed |= flatten_settings(components[defaults[kind]].defaults, f"{kind}.")
    return references + [f"{k}={v}" for k, v in defaults.items() if (k, v) not in listed.items()]


def _format_list(label: str, items: Collection[str]) -> list[str]:
    return [f"{label}: {', '.join(items)}"] if items else []


def _format_range(low: float, high: float) -> str:
    return f"[{low:g}, {high:g}]"
