"""Settings: frozen dataclasses that are pytrees, and that `--set` can change by name.

Float fields are leaves, so they are traced and a grid of them is one program. Other fields
(ints, strings, bools) may decide shapes, and are static.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax

from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.registry import Registry
from nsbench.utils import validation

S = TypeVar("S", bound="Settings")
_NO_PARTS = "none"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base class of settings. Subclasses are frozen dataclasses with a default per field."""

    def __init_subclass__(cls) -> None:
        def flatten_fields(settings: Settings) -> tuple[list[Any], Any]:
            fields = dataclasses.fields(settings)
            traced = tuple(f.name for f in fields if _is_traced(f))
            static = tuple((f.name, getattr(settings, f.name)) for f in fields if not _is_traced(f))
            leaves = [(jax.tree_util.GetAttrKey(n), getattr(settings, n)) for n in traced]
            return leaves, (traced, static)

        def unflatten_fields(layout: Any, leaves: Iterable[Any]) -> Settings:
            traced, static = layout
            return cls(**dict(zip(traced, leaves, strict=True)), **dict(static))

        jax.tree_util.register_pytree_with_keys(cls, flatten_fields, unflatten_fields)


def is_settings(node: object) -> bool:
    """Returns whether `node` is a `Settings`, as the `is_leaf` of a pytree operation."""
    return isinstance(node, Settings)


def setting(default: Any, *, low: float = -math.inf, high: float = math.inf) -> Any:
    """Declares a numeric field of a `Settings` class, whose valid range is [low, high]."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def declare_inline(default: Settings | None = None) -> Any:
    """Declares a field of nested settings whose names have no prefix."""
    return dataclasses.field(default=default or Settings(), metadata={"inline": True})


@dataclasses.dataclass(frozen=True)
class RegistryChoice(Settings):
    """A registered component and its settings: `filter=my_gru`, then `filter.lr=1e-4`."""

    name: str = ""
    settings: Settings = declare_inline()


def declare_choice(registry: Registry[Any], name: str) -> Any:
    """Declares a field that selects an entry of `registry`, and nests its settings."""
    default = RegistryChoice(name, registry[name].defaults)
    return dataclasses.field(default=default, metadata={"registry": registry})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PartChoice:
    """The registered parts that fill one setting of a learner, each with its own settings."""

    entries: tuple[RegistryChoice, ...] = ()


def declare_part(registry: Registry[Any], name: str) -> Any:
    """Declares a field that selects one part: `network=layer_norm`, then `network.depth=3`."""
    default = PartChoice((RegistryChoice(name, registry[name].defaults),))
    return dataclasses.field(default=default, metadata={"registry": registry})


def declare_part_list(registry: Registry[Any]) -> Any:
    """Declares a field that lists parts: `transforms=a+b`, then `transforms.a.rate=0.1`."""
    return dataclasses.field(default=PartChoice(), metadata={"registry": registry, "list": True})


def flatten_settings(
    settings: Settings, prefix: str = "", *, omit_default_parts: bool = False
) -> dict[str, Any]:
    """Returns the value of every setting by its dotted name.

    Args:
      settings: the values.
      prefix: begins every name.
      omit_default_parts: whether to omit each `PartChoice` that equals its field's default.
    """
    flat: dict[str, Any] = {}
    flatten = functools.partial(flatten_settings, omit_default_parts=omit_default_parts)
    for field in dataclasses.fields(settings):
        value, name = getattr(settings, field.name), prefix + field.name
        if isinstance(value, RegistryChoice):
            flat |= {name: value.name} | flatten(value.settings, f"{name}.")
        elif isinstance(value, PartChoice):
            if omit_default_parts and value == field.default:
                continue
            flat[name] = "+".join(entry.name for entry in value.entries) or _NO_PARTS
            for entry in value.entries:
                flat |= flatten(entry.settings, _get_part_prefix(field, name, entry.name))
        elif isinstance(value, Settings):
            flat |= flatten(value, _get_prefix(field, prefix))
        else:
            flat[name] = getattr(value, "__name__", value)  # A function is stored by its name.
    return flat


def get_stored_settings(settings: Settings) -> dict[str, Any]:
    """Returns the flattened `settings` as a manifest stores them.

    A part that is its field's default is omitted, as in format 1, which had no parts. The default
    of such a field must therefore never change, whereas an agent's `defaults` may.
    """
    return flatten_settings(settings, omit_default_parts=True)


def restore_omitted_parts(stored: Mapping[str, Any], defaults: Settings) -> dict[str, Any]:
    """Returns the overrides of an agent's `defaults` that reproduce the `stored` settings."""
    current, declared = flatten_settings(defaults), flatten_settings(_reset_parts(defaults))
    omitted = {k: x for k, x in declared.items() if k.partition(".")[0] not in stored}
    return {name: x for name, x in omitted.items() if current.get(name) != x} | dict(stored)


def _reset_parts(settings: S) -> S:
    """Returns a copy of `settings` in which each part is its field's default."""
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        if isinstance(value := getattr(settings, field.name), PartChoice):
            changes[field.name] = field.default
        elif isinstance(value, Settings):
            changes[field.name] = _reset_parts(value)
    return dataclasses.replace(settings, **changes)


def override_settings(settings: S, values: Mapping[str, Any], prefix: str = "") -> S:
    """Returns a copy of `settings` with some values replaced.

    Args:
      settings: the original values.
      values: the new values by dotted name. Text is parsed, and types and ranges are validated.
      prefix: begins every name in `values`.
    """
    changed = _replace_values(settings, values, prefix)
    valid = flatten_settings(changed, prefix)
    for name in values:
        if name not in valid:
            raise make_unknown_name_error("setting", name, valid)
    return changed


def _replace_values(settings: S, values: Mapping[str, Any], prefix: str) -> S:
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        old, name = getattr(settings, field.name), prefix + field.name
        if isinstance(old, RegistryChoice):
            choice = values.get(name, old.name)
            changes[field.name] = _replace_choice(field, [old], choice, values, f"{name}.")
        elif isinstance(old, PartChoice):
            choices = [entry.name for entry in old.entries]
            if name in values:
                choices = _parse_part_names(field, name, values[name])
            entries = (
                _replace_choice(field, old.entries, x, values, _get_part_prefix(field, name, x))
                for x in choices
            )
            changes[field.name] = PartChoice(tuple(entries))
        elif isinstance(old, Settings):
            changes[field.name] = _replace_values(old, values, _get_prefix(field, prefix))
        elif name in values:
            changes[field.name] = _parse_value(field, name, values[name])
    return dataclasses.replace(settings, **changes)


def _replace_choice(
    field: dataclasses.Field[Any],
    old_choices: Iterable[RegistryChoice],
    choice: str,
    values: Mapping[str, Any],
    prefix: str,
) -> RegistryChoice:
    """Applies `values` to the entry `choice`, which keeps its settings if it was chosen before."""
    settings = next((old.settings for old in old_choices if old.name == choice), None)
    if settings is None:
        settings = field.metadata["registry"][choice].defaults
    return RegistryChoice(choice, _replace_values(settings, values, prefix))


def _parse_part_names(field: dataclasses.Field[Any], name: str, value: Any) -> list[str]:
    """Returns the names in `value`. Those of a list may be a sequence, or joined by + or commas."""
    names = [value]
    if field.metadata.get("list") and isinstance(value, str):
        names = (
            []
            if value.strip().lower() in ("", _NO_PARTS)
            else re.split(r"\s*[+,]\s*", value.strip())
        )
    elif field.metadata.get("list") and isinstance(value, list | tuple):
        names = list(value)
    if not all(isinstance(item, str) for item in names):
        kind = field.metadata["registry"].kind
        raise UsageError(f"{name} must name a registered {kind}, not {value!r}.")
    if repeated := [item for item in names if names.count(item) > 1]:
        raise UsageError(f"{name} lists {repeated[0]} twice.")
    return names


def _get_part_prefix(field: dataclasses.Field[Any], name: str, part_name: str) -> str:
    return f"{name}.{part_name}." if field.metadata.get("list") else f"{name}."


def _parse_value(field: dataclasses.Field[Any], name: str, value: Any) -> Any:
    default: Any = field.default
    value_type: Any = float if _is_traced(field) else type(default)
    if value_type is bool:
        return validation.require_bool(name, value)
    if value_type in (int, float):
        require = validation.require_integer if value_type is int else validation.require_real
        return require(name, validation.parse_number(name, value), *field.metadata.get("range", ()))
    if not isinstance(value, value_type):
        raise UsageError(f"{name} must be a {value_type.__name__}, not {value!r}.")
    if value_type is tuple and set(map(type, default)) in ({int}, {float}, {int, float}):
        items = [validation.parse_number(name, item) for item in value]
        validation.reject_ambiguous_numbers(name, items)
        return tuple(items)
    return value


def _get_prefix(field: dataclasses.Field[Any], prefix: str) -> str:
    return prefix if field.metadata.get("inline") else f"{prefix}{field.name}."


def _is_traced(field: dataclasses.Field[Any]) -> bool:
    return field.type in (float, "float") or isinstance(field.default, Settings | PartChoice)


# `__init_subclass__` does not see the base class, which stands for "no settings".
jax.tree_util.register_static(Settings)
