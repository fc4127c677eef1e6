"""The options of a report, and their validation."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from nsbench.errors import UsageError
from nsbench.utils.validation import require_integer, require_real

DEFAULT_SKIP = 0.2
DEFAULT_FIGURE_SIZE = (5.6, 3.8)  # In inches.

_MIN_INCHES, _MAX_INCHES = 2, 20


class ReportOptions(NamedTuple):
    """The arguments of `report` that affect its tables. `agents=None` shows all agents."""

    skip: float = DEFAULT_SKIP
    within: float = math.inf
    oracle: str | None = None
    baseline: str | None = None
    agents: Sequence[str] | None = None
    names: Mapping[str, str] = MappingProxyType({})


def make_options(
    skip: float = DEFAULT_SKIP,
    within: int | None = None,
    oracle: str | None = None,
    baseline: str | None = None,
    agents: str | Iterable[str] | None = None,
    names: Mapping[str, str] | None = None,
) -> ReportOptions:
    """Validates the arguments of `report` that have these names."""
    max_delay = math.inf if within is None else require_integer("within", within, 0)
    for option, value in (("oracle", oracle), ("baseline", baseline)):
        if not isinstance(value, str | None):
            raise UsageError(f"{option} must be the name of an agent, not {value!r}.")
    if not isinstance(names, Mapping | None):
        raise UsageError(f"names must map agents to their displayed names, not {names!r}.")
    for agent, name in (names or {}).items():
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise UsageError(f"the name of {agent} must be one line of text, not {name!r}.")
    skip = require_real("skip", skip, 0, 0.99)
    return ReportOptions(skip, max_delay, oracle, baseline, parse_agents(agents), dict(names or {}))


def parse_agents(agents: str | Iterable[str] | None) -> list[str] | None:
    """Returns a list of names. A string is split at the commas outside parentheses."""
    if agents is None:
        return None
    if isinstance(agents, str):
        agents = [x.strip() for x in re.split(r",(?![^(]*\))", agents) if x.strip()]
    names = list(agents) if isinstance(agents, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"agents must list at least one name, not {agents!r}.")
    return names


def parse_display_names(assignments: Iterable[str]) -> dict[str, str]:
    """Parses texts of the form AGENT=NAME. An "=" inside AGENT's parentheses is part of it."""
    names = {}
    for text in assignments:
        if not (match := re.fullmatch(r"([^=(]+(?:\(.*?\))?)\s*=(.*)", text)):
            raise UsageError(f"--name={text} must have the form AGENT=NAME.")
        names[match[1].strip()] = match[2].strip()
    return names


def parse_figure_size(text: str) -> tuple[float, float]:
    """Parses text such as 3.3x2.4."""
    try:
        width, height = map(float, re.split("[xX×]", text))
    except ValueError:
        raise UsageError(f"--figure_size={text} must be WIDTHxHEIGHT, such as 3.3x2.4.") from None
    return width, height


def check_figure_size(size: object) -> tuple[float, float]:
    """Returns `size` as a width and a height in inches."""
    if isinstance(size, str) or not isinstance(size, Sequence) or len(size) != 2:
        raise UsageError(f"figure_size must be a width and a height in inches, not {size!r}.")
    width = require_real("the width of figure_size", size[0], _MIN_INCHES, _MAX_INCHES)
    return width, require_real("the height of figure_size", size[1], _MIN_INCHES, _MAX_INCHES)
