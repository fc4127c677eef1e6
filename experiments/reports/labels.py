"""Assigns the shortest names that distinguish the scenarios and the agents of a report."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from nsbench.experiments.baselines.storage import BASELINE_NAMES
from nsbench.experiments.reports.model import LEARNER_PARTS, AgentResults, ScenarioResults
from nsbench.experiments.suite import find_suite_settings, get_suite_settings
from nsbench.storage.environment_identity import PHYSICS_LIBRARIES, get_physics_versions

T = TypeVar("T", AgentResults, ScenarioResults)

# The trial labels of format 1 omit these settings, which are no longer the defaults.
_FORMAT_1_DEFAULTS = (("conditioning", "gate"), ("detector", "residuals"))


def name_scenarios(scenarios: Sequence[ScenarioResults]) -> None:
    """Appends qualifiers to the names of scenarios that have the same name."""
    _assign_names(
        {scenario: [] for scenario in scenarios},
        lambda scenario: f"{scenario.steps:,} steps",
        lambda scenario: f"version {scenario.run.scenario.get('version', 1)}",
        lambda scenario: f"definition {scenario.group.key[:6]}",
    )


def name_agents(scenarios: Sequence[ScenarioResults]) -> None:
    """Appends qualifiers to the names of agents.

    A custom setting is shown on all scenarios if the agent has several values of it on any one.
    One that selects a component, such as a filter, is always shown.
    """
    values = collections.defaultdict(set)
    for scenario in scenarios:
        for results in (results for results in scenario.agents if not results.run.external):
            fixed = {k: x for k, x in results.settings.items() if k not in results.searched}
            # The name "" represents whether the agent was tuned.
            for name, value in (fixed | {"": bool(results.searched)}).items():
                values[results.agent, name, scenario].add(repr(value))
    varying = {(agent, name) for (agent, name, _), reprs in values.items() if len(reprs) > 1}
    native_agents = {x.agent for s in scenarios for x in s.agents if not x.run.external}
    native_agents.update(BASELINE_NAMES)
    for scenario in scenarios:
        _assign_names(
            {x: _list_qualifiers(x, varying, native_agents) for x in scenario.agents},
            lambda results: results.trial,
            lambda results: results.run.engine,
            lambda results: results.run.platform,
            *(functools.partial(_describe_version, name) for name in PHYSICS_LIBRARIES["mjx"]),
            lambda results: f"code {str(results.run.code)[:6]}",
            lambda results: results.key[:6],
        )


def find_custom_settings(results: AgentResults) -> dict[str, object]:
    """Returns the settings that are not tuned, a suite's for this scenario, or the defaults."""
    run = results.run
    suite = get_suite_settings(run.env, run.learner) | get_suite_settings(run.env, run.agent)
    # A learner's table also applies to its variants, which have other names.
    excluded = {*results.searched, *find_suite_settings(run.env, results.settings)}

    def is_custom(name: str, value: object) -> bool:
        if name in suite:
            return bool(suite[name] != value)
        return f",{name}=" in f",{results.trial}" or (name, value) in _FORMAT_1_DEFAULTS

    return {k: x for k, x in results.settings.items() if k not in excluded and is_custom(k, x)}


def _list_qualifiers(
    results: AgentResults, varying: set[tuple[str, str]], native_agents: set[str]
) -> list[str]:
    if results.run.external:
        return ["external"] if results.agent in native_agents else []
    has_tuned_component = any(_is_component(results, name) for name in results.searched)
    is_tuning_shown = has_tuned_component or (results.searched and (results.agent, "") in varying)
    qualifiers, settings = ["tuned"] if is_tuning_shown else [], find_custom_settings(results)
    for name, value in settings.items():
        # Other results do not store a default part, so its settings cannot be in `varying`.
        part = name.partition(".")[0]
        edits_part = part in LEARNER_PARTS and part not in (*settings, *results.searched)
        if (results.agent, name) in varying or _is_component(results, name) or edits_part:
            qualifiers.append(f"{name}={value}")
    if source := results.run.origin:
        step = f" at step {source['step']:,}" if "step" in source else ""
        qualifiers.append(f"from {source['env']}{step}" + (", frozen" if source["frozen"] else ""))
    return qualifiers


def _is_component(results: AgentResults, name: str) -> bool:
    """Returns whether the setting `name` selects a component, such as a filter."""
    return name in LEARNER_PARTS or (
        "." not in name and isinstance(results.settings.get(name), str)
    )


def _describe_version(library: str, results: AgentResults) -> str:
    return f"{library} {get_physics_versions(results.run).get(library, 'unused')}"


def _assign_names(qualifiers: dict[T, list[str]], *tie_breakers: Callable[[T], str]) -> None:
    """Appends `qualifiers` to the names, and then each tie breaker that separates equal names."""
    for get_qualifier in tie_breakers:
        groups = collections.defaultdict(list)
        for item, texts in qualifiers.items():
            groups[item.name, tuple(texts)].append(item)
        for group in groups.values():
            if len(set(map(get_qualifier, group))) > 1:
                for item in group:
                    qualifiers[item].append(get_qualifier(item))
    for item, texts in qualifiers.items():
        if texts:
            item.name += f" ({', '.join(texts)})"
