"""The factor interface: a function from a task's parameters and a value to new parameters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from nsbench.envs.task import Params
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.registry import Registry

ApplyFn = TypeVar("ApplyFn", bound=Callable[[Params, jax.Array], Params])

MDP_FIELDS = ("states", "features")
"""The fields of `Spec` that hold only if the observation is a Markov state."""

_OPTIONAL_SPEC_FIELDS = (*MDP_FIELDS, "reward_range")


@dataclasses.dataclass
class Factor:
    """A registered factor. `factor` documents the fields."""

    apply: Callable[[Params, jax.Array], Params]
    needs: str
    neutral: float
    low: float
    high: float
    parts: str | None
    angle: bool
    whole: bool
    vector: bool
    permutation: bool
    overrides: Sequence[str]
    invalidates: Sequence[str]
    requirement: str

    def __post_init__(self) -> None:
        self.__doc__, self.__module__ = self.apply.__doc__, self.apply.__module__


@dataclasses.dataclass(frozen=True)
class WrapperFactor:
    """A scalar factor that a `StatefulWrapper` reads, and that a scenario can schedule.

    Attributes:
      default: the value in a scenario or a regime that does not set the factor.
      low: the minimum valid value.
      high: the maximum valid value.
      whole: whether the value is an integer. The hooks receive it as float32.
      angle: whether the value is an angle, which is encoded as its cosine and sine.
    """

    default: float
    low: float
    high: float
    whole: bool = False
    angle: bool = False

    def __post_init__(self) -> None:
        if not self.low <= self.default <= self.high:
            raise UsageError(f"low <= default <= high is required, got {self}.")

    def to_factor(self, name: str) -> Factor:
        """Returns a factor with this range that leaves a task's parameters unchanged."""
        return Factor(
            apply=_keep_params,
            needs=name,
            neutral=self.default,
            low=self.low,
            high=self.high,
            parts=None,
            angle=self.angle,
            whole=self.whole,
            vector=False,
            permutation=False,
            overrides=(),
            invalidates=(),
            requirement="",
        )


def _keep_params(params: Params, value: jax.Array) -> Params:
    return params


FACTORS: Registry[Factor] = Registry("factor")
"""Factors are applied in the order of their registration."""


def factor(
    name: str,
    *,
    needs: str | None = None,
    neutral: float,
    low: float,
    high: float,
    parts: str | None = None,
    angle: bool = False,
    whole: bool = False,
    vector: bool = False,
    permutation: bool = False,
    overrides: Sequence[str] = (),
    invalidates: Sequence[str] = (),
    requirement: str = "",
) -> Callable[[ApplyFn], ApplyFn]:
    """Returns a decorator that registers a function `(params, value) -> params` as a factor.

    Args:
      name: the factor's name in scenario files and results.
      needs: the parameter that a task must have to support this factor. The default is `name`.
      neutral: the value that leaves the task unchanged.
      low: the minimum valid value.
      high: the maximum valid value.
      parts: a key of `Task.parts`, if `name.part` may select one part. The value then has one
        entry per part, and is neutral for the parts that are not selected.
      angle: whether the value is an angle, which is encoded as its cosine and sine.
      whole: whether the value is an integer.
      vector: whether the value is a vector with the length of the last axis of the parameter
        `needs`. A scalar in a scenario sets the first entry, and the others are 0.
      permutation: whether the value is such a vector that contains each of 0, 1, ... once. The
        neutral value is the identity permutation.
      overrides: the factors that have no effect unless this one has its neutral value, inf.
      invalidates: the fields of `Spec` that no longer hold under this factor, among "states",
        "features" and "reward_range". The environment's spec omits them.
      requirement: the scenario setting that provides `needs`, for the error message if it is
        missing.
    """
    for field in invalidates:
        if field not in _OPTIONAL_SPEC_FIELDS:
            raise make_unknown_name_error("field in invalidates:", field, _OPTIONAL_SPEC_FIELDS)

    def register_factor(apply_fn: ApplyFn) -> ApplyFn:
        entry = Factor(
            apply=apply_fn,
            needs=needs or name,
            neutral=neutral,
            low=low,
            high=high,
            parts=parts,
            angle=angle,
            whole=whole or permutation,
            vector=vector or permutation,
            permutation=permutation,
            overrides=overrides,
            invalidates=invalidates,
            requirement=requirement,
        )
        FACTORS.register(name)(entry)
        return apply_fn

    return register_factor
