"""Applies `make_env`'s keyword arguments to a scenario definition."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nsbench.envs.parsing.schedules import flatten_table
from nsbench.errors import UsageError


def apply_changes(definition: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a new definition with `changes`. A dotted name replaces one entry of a table."""
    merged = dict(definition)
    if changes.keys() & {"task", "regimes", "context", "schedules"}:
        merged.pop("held_out", None)  # It was chosen to complement the regimes that are replaced.
    for name, value in sorted(changes.items()):
        key, dot, entry = name.partition(".")
        table = merged.get(key, {})
        if not dot:
            merged[key] = value
        elif key in ("context", "hint", "jitter"):
            merged[key] = flatten_table(key, table) | {entry: value}
        elif key in ("options", "pixels") and isinstance(table, Mapping):
            merged[key] = {**table, entry: value}
        elif key != "pixels":
            raise UsageError(f"{name} cannot be changed separately. Give the full value of {key}.")
        elif changes.get(key) is False:
            raise UsageError(f"{name} = {value!r} has no effect: pixels is false.")
        else:
            merged[key] = {entry: value}
    return merged


def to_toml_types(value: Any) -> Any:
    """Converts tuples and arrays to the types of a TOML file. An `AmbiguousNumber` is kept."""
    if isinstance(value, Mapping):
        return {str(key): to_toml_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_toml_types(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is not None and not isinstance(value, str | int | float):
        raise UsageError(f"a scenario value must be a number, string, list or table: {value!r}.")
    return value


def format_changes(changes: Mapping[str, Any]) -> str:
    """Returns the suffix of an environment's name, such as "(episodes=false)"."""
    encoder = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", "="))
    items = [
        f"{key}=" + re.sub('[" ]', "", encoder.encode(x)) for key, x in sorted(changes.items())
    ]
    return f"({','.join(items)})" if items else ""
