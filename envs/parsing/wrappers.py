"""Parses the key `wrappers` of a scenario."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nsbench.envs.factors.base import FACTORS, WrapperFactor
from nsbench.envs.factors.binding import get_declared_factors
from nsbench.envs.parsing.schedules import Table
from nsbench.errors import UsageError


class WrapperEntry(NamedTuple):
    name: str
    options: Mapping[str, Any]


def parse_wrappers(definition: Table) -> list[WrapperEntry]:
    """Returns the scenario's wrappers, innermost first."""
    entries, wrappers = [], definition.get("wrappers", [])
    for wrapper in wrappers if isinstance(wrappers, list) else [wrappers]:
        options = dict(wrapper) if isinstance(wrapper, Mapping) else {"name": wrapper}
        if not isinstance(name := options.pop("name", None), str):
            raise UsageError('a wrapper must be "NAME", or { name = "NAME", option = 1 }.')
        entries.append(WrapperEntry(name, options))
    return entries


def collect_factors(wrappers: Sequence[WrapperEntry]) -> dict[str, WrapperFactor]:
    """Returns the factors that `wrappers` declare. Equal declarations share one factor."""
    factors: dict[str, WrapperFactor] = {}
    for wrapper in wrappers:
        for name, factor in get_declared_factors(wrapper.name).items():
            if name in FACTORS or factors.setdefault(name, factor) != factor:
                raise UsageError(
                    f"the wrapper {wrapper.name} declares the factor {name!r}, which exists "
                    "already. Choose another name."
                )
    return factors
