"""Registries of agents, tasks and other components, for built-in and user-defined entries."""

import collections
import importlib
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.validation import reject_ambiguous_numbers, require_real

T = TypeVar("T")

# By the kind of a registry, the module whose import registers all its built-in entries.
_BUILTIN_MODULES = {
    "agent": "nsbench.agents.registration",
    "detector": "nsbench.agents.registration",
    "filter": "nsbench.agents.registration",
    "network": "nsbench.agents.registration",
    "update rule": "nsbench.agents.registration",
    "conditioning": "nsbench.agents.registration",
    "transformation": "nsbench.agents.registration",
    "distribution": "nsbench.envs.schedules.distributions",
    "factor": "nsbench.envs.factors",
    "schedule": "nsbench.envs.schedules.drift",
    "task": "nsbench.envs.tasks",
    "wrapper": "nsbench.envs.wrappers.fatigue",
}
_BUILTIN_PACKAGES = ("nsbench.agents.", "nsbench.envs.")


class Registry(collections.UserDict[str, T]):
    """A mapping from names to entries that imports the built-in entries on first use.

    An unknown name raises UsageError.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, T] = {}
        self._builtin_names: set[str] = set()
        self._pending_module = _BUILTIN_MODULES.get(kind)

    @property
    def data(self) -> dict[str, T]:  # type: ignore[override]
        # While a built-in module is being imported, importing the others would be circular.
        if (module := self._pending_module) and not _is_importing_builtin():
            importlib.import_module(module)
            self._pending_module = None
        return self._entries

    def __missing__(self, name: str) -> T:
        raise make_unknown_name_error(self.kind, name, self)

    # The inherited `get` and `pop` expect KeyError, and the inherited `copy` assigns `data`.
    def get(self, name: str, default: Any = None) -> Any:
        return self.data.get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        return self.data.pop(name, *default)

    def copy(self) -> Any:
        return dict(self.data)

    def register(self, name: str) -> Callable[[Any], Any]:
        """Returns a decorator that adds its argument under `name`."""

        def add_entry(entry: Any) -> Any:
            if _is_importing_builtin():
                self._builtin_names.add(name)
            # A module may replace its own entry, as when a notebook cell is run again.
            elif name in self and (
                name in self._builtin_names or self[name].__module__ != entry.__module__
            ):
                raise UsageError(f"the {self.kind} {name!r} exists already. Choose another name.")
            self[name] = entry
            return entry

        return add_entry

    def build_entry(self, name: str, *arguments: Any, options: Mapping[str, Any]) -> Any:
        """Calls the entry `name` with `arguments`, and with `options` as validated keywords."""
        entry: Any = self[name]
        keywords = get_keyword_parameters(entry, len(arguments))
        kinds = [parameter.kind for parameter in inspect.signature(entry).parameters.values()]
        for option, value in options.items():
            label = f"{name}'s {option}"
            if not entry.__module__.startswith(_BUILTIN_PACKAGES):  # Those check with their ranges.
                reject_ambiguous_numbers(label, value)
            if option in keywords:
                default = keywords[option].default
                if isinstance(default, bool | str) and type(value) is not type(default):
                    raise UsageError(f"{label} must be like {default!r}, not {value!r}.")
                if type(default) in (int, float):
                    require_real(label, value)
            elif inspect.Parameter.VAR_KEYWORD not in kinds:
                raise make_unknown_name_error(f"option of {name}:", option, keywords)
        for option, keyword in keywords.items():
            if keyword.default is keyword.empty and option not in options:
                raise UsageError(f"{name} needs the option {option}.")
        return entry(*arguments, **options)


def _is_importing_builtin() -> bool:
    """Returns whether the top-level code of a module of built-in entries is on the call stack."""
    return any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__name__", "").startswith(_BUILTIN_PACKAGES)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def get_keyword_parameters(entry: Any, positional_count: int) -> dict[str, inspect.Parameter]:
    """Returns the named parameters of `entry` after its first `positional_count`."""
    parameters = list(inspect.signature(entry).parameters.values())[positional_count:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def get_summary(entry: object) -> str:
    """Returns the first line of the docstring of `entry`."""
    return (entry.__doc__ or "").strip().partition("\n")[0]
