"""Binds a factor to a task: the parts that it can select, and the values that it can take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import WRAPPERS
from nsbench.envs.factors import actions, rewards, sensors
from nsbench.envs.factors.base import FACTORS, Factor, WrapperFactor
from nsbench.envs.task import Params, Parts, Task
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.validation import require_integer, require_real


def get_task_params(task: Task) -> Params:
    """Returns the task's default parameters, with those of the factors that every task has."""
    shared = actions.get_default_params(task.spec) | sensors.get_default_params(task.spec)
    return shared | rewards.get_default_params() | task.params


def get_task_parts(task: Task) -> dict[str, Parts]:
    """Returns the task's parts by kind, including the entries of its actions and observations."""
    action_parts = Parts(1 if task.spec.discrete else task.spec.action_size, {})
    motor_parts = task.parts.get("motor", action_parts)
    return {
        "action": motor_parts if motor_parts.total == action_parts.total else action_parts,
        "sensor": Parts(task.spec.obs_shape[0] if task.spec.obs_shape else 0, {}),
        **task.parts,
    }


def list_task_factors(task: Task) -> list[str]:
    """Returns the names of the factors that `task` supports, in their order of application."""
    params, parts = get_task_params(task), get_task_parts(task)
    return [
        name
        for name, factor in FACTORS.items()
        if factor.needs in params
        and name not in task.lacks
        and (factor.parts is None or parts.get(factor.parts, Parts(0, {})).of(None))
    ]


def get_declared_factors(wrapper_name: str) -> dict[str, WrapperFactor]:
    """Returns the factors that the registered wrapper `wrapper_name` declares."""
    factors = getattr(WRAPPERS[wrapper_name], "factors", {})
    items = factors.items() if isinstance(factors, Mapping) else ()
    return {name: factor for name, factor in items if isinstance(factor, WrapperFactor)}


class Knob:
    """A factor binding: one entry of a context, `factor` or `factor.part`, bound to a task.

    Attributes:
      name: the entry's name in a scenario file.
      low: the minimum valid value on this task.
      high: the maximum valid value on this task.
      size: the length of a vector value, or 0 if the value must be a scalar.
      neutral: the value that leaves the task unchanged.
    """

    def __init__(self, task: Task, name: str) -> None:
        self.name, self._task = name, task
        self.factor_name, dot, part = name.partition(".")
        self.factor = _get_supported_factor(task, self.factor_name)
        self.low, self.high = task.limits.get(self.factor_name, (self.factor.low, self.factor.high))
        self._parts = get_task_parts(task).get(self.factor.parts or "")
        self._indices = self._get_part_indices(part if dot else None)
        self.size = len(self._indices)
        if self.factor.vector:
            self.size = np.shape(get_task_params(task)[self.factor.needs])[-1]
        # A scalar sets the first entry of a vector factor, and otherwise every selected part.
        self._scalar_mask = (np.arange(self.size) == 0) | (not self.factor.vector)
        self.neutral: np.ndarray = np.array(self.factor.neutral, float)
        if self.factor.permutation:
            self.neutral, self.high = np.arange(self.size, dtype=float), self.size - 1

    def parse(self, written: object) -> np.ndarray:
        """Validates a scenario's number or list of `size` numbers, and returns it as an array."""
        if not isinstance(written, list):
            value: np.ndarray = np.array(self._parse_number(written))
        elif len(written) == self.size > 0:
            value = np.array([self._parse_number(entry) for entry in written])
        else:
            vector = f" or a list of {self.size}{self._format_part_names()}" if self.size else ""
            raise UsageError(
                f"{self.name} must be a number{vector}, got {written}. For a distribution, "
                f"write {{ uniform = [low, high] }} or {{ choice = {written} }}."
            )
        if np.isinf(value).any() and not np.isinf(value).all():
            raise UsageError(f"{self.name} must not mix inf with finite numbers, got {written}.")
        if self.factor.permutation and not np.array_equal(np.sort(value, None), self.neutral):
            raise UsageError(
                f"{self.name} must be a permutation of 0 to {self.size - 1}, got {written}. "
                "For a random permutation, write { shuffle = true }."
            )
        self._check_value(value)
        return value

    def parse_all(self, written: object) -> np.ndarray:
        """Validates a list of values, and returns them as a [values] or [values, size] array."""
        if not isinstance(written, list) or not written:
            raise UsageError(f"{self.name} requires a non-empty list of values, got {written!r}.")
        return self.stack([self.parse(value) for value in written])

    def stack(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Stacks parsed values. If any is a vector, the scalars are expanded to vectors."""
        if any(value.ndim for value in values):
            values = [x if x.ndim else np.where(self._scalar_mask, x, 0) for x in values]
        return np.stack(values)

    def check_axes(self, axes: Iterable[int]) -> None:
        """Raises UsageError if the task does not allow a vector that is nonzero along `axes`."""
        self._check_value(np.isin(np.arange(self.size), list(axes)).astype(float))

    def apply(self, params: Params, value: jax.Array) -> Params:
        """Returns `params` with the factor applied at `value`, which has shape [] or [size]."""
        if self.factor.vector and not value.ndim:
            value = jnp.where(self._scalar_mask, value, 0)
        if self._parts is not None:
            shape = (self._parts.total, *value.shape) if self.factor.vector else self._parts.total
            neutral = jnp.full(shape, self.factor.neutral, jnp.float32)
            value = neutral.at[np.array(self._indices)].set(value)
        return self.factor.apply(params, value)

    def _check_value(self, value: np.ndarray) -> None:
        for axis in np.flatnonzero(value):
            if axis in self._task.dead_axes.get(self.factor_name, ()):
                raise UsageError(f"{self.name} must be 0 on the inactive axis {'xyz'[axis]}.")
        if self.factor_name not in self._task.wrapper_factors:
            self._task.check_factor(self.factor_name, self._indices, value)

    def _format_part_names(self) -> str:
        """Returns the names of a vector's entries in parentheses, or "" if any has no name."""
        if self._parts is None or self.factor.vector:
            return ""
        by_index = {indices[0]: name for name, indices in reversed([*self._parts.indices.items()])}
        names = [by_index[index] for index in self._indices if index in by_index]
        return f" ({', '.join(names)})" if len(names) == self.size else ""

    def _parse_number(self, raw_value: Any) -> float:
        if raw_value == self.factor.neutral and not isinstance(raw_value, bool):
            return float(raw_value)
        require_number = require_integer if self.factor.whole else require_real
        return float(require_number(self.name, raw_value, self.low, self.high))

    def _get_part_indices(self, part: str | None) -> list[int]:
        if self._parts is None:
            if part is not None:
                raise UsageError(f"{self.name} is invalid: {self.factor_name} has no parts.")
            return []
        if part is None or part in self._parts.indices:
            return self._parts.of(part)
        valid_names = list(self._parts.indices)
        if self.factor.parts in ("action", "motor", "sensor"):
            if part in map(str, range(self._parts.total)):
                return [int(part)]
            valid_names.append(f"0 to {self._parts.total - 1}")
        raise make_unknown_name_error(f"part in {self.name!r}:", part, valid_names)


def _get_supported_factor(task: Task, name: str) -> Factor:
    """Returns the factor `name`, or raises UsageError if `task` does not support it."""
    if name in task.wrapper_factors:
        wrapper_factor: WrapperFactor = task.wrapper_factors[name]
        return wrapper_factor.to_factor(name)
    supported, factor = list_task_factors(task), FACTORS.get(name)
    if name in supported:
        return factor
    if factor and factor.needs in get_task_params(task):
        valid_names = ", ".join(sorted(supported))
        raise UsageError(f"the factor {name!r} has no effect on this task. Valid: {valid_names}.")
    if factor and factor.requirement:
        raise UsageError(f"the factor {name!r} requires {factor.requirement} in the scenario.")
    for wrapper_name in WRAPPERS:
        if name in get_declared_factors(wrapper_name):
            raise UsageError(f'the factor {name!r} requires wrappers = ["{wrapper_name}"].')
    raise make_unknown_name_error("factor for this task", name, [*supported, *task.wrapper_factors])
