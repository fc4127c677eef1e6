"""The task interface: an MDP that is stationary for fixed parameters."""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeGuard

import jax
import numpy as np

from nsbench import precision
from nsbench.environment import Spec
from nsbench.envs.scene import Pose, Scene
from nsbench.errors import UsageError, reject_renamed_methods
from nsbench.registry import Registry
from nsbench.settings import Settings

Params = dict[str, Any]
"""Arrays by name. Defaults are NumPy arrays, and values that a factor has set are JAX arrays."""


def is_set(value: object) -> TypeGuard[jax.Array]:
    """Returns whether a factor has set this parameter. The result is static during tracing."""
    return isinstance(value, jax.Array)


class Outcome(NamedTuple):
    """The result of one step of a task. All fields but `obs` are scalars."""

    obs: jax.Array
    reward: jax.Array
    terminated: jax.Array | bool = False
    diverged: jax.Array | bool = False  # If true, the other fields are invalid.


class Parts(NamedTuple):
    """The components of one kind, such as motors, that `factor.part` can select."""

    total: int
    indices: Mapping[str, Sequence[int]]  # By part name. A name can select several components.
    whole: Sequence[int] | None = None  # The selection without a part name. None selects all.

    def of(self, name: str | None) -> list[int]:
        """Returns the indices of the part `name`, or the default selection if `name` is None."""
        if name is not None:
            return list(self.indices[name])
        return list(range(self.total) if self.whole is None else self.whole)


class Task(abc.ABC):
    """Defines pure `reset` and `step` functions for one seed.

    Attributes:
      defaults: the default options, which a scenario's `options` override. They are not traced.
      engines: the supported engines. "jax" means no physics engine.
      spec: the observation and action shapes.
      params: the default parameters. A task supports the factors whose parameters it has.
      parts: the selectable components by kind, such as "body", "joint", "motor" or "sensor".
      lacks: the factors that have no effect on this task, although it has their parameters.
      dead_axes: for each factor, the entries of its vector that have no effect on this task.
      limits: for each factor, a valid range that is narrower than the factor's own.
      sources: by name, the user's files that define the task outside the traced program.
      can_terminate: whether an outcome can be `terminated`.
      can_diverge: whether an outcome can be `diverged`. If not, the runner never has to revert an
        agent's update.
      wrapper_factors: the `WrapperFactor`s of the scenario's wrappers. Its parser sets them.
    """

    defaults: ClassVar[Settings] = Settings()
    engines: ClassVar[Sequence[str]] = ("jax",)
    spec: Spec
    params: Params = {}
    parts: Mapping[str, Parts] = {}
    lacks: Collection[str] = ()
    dead_axes: Mapping[str, Sequence[int]] = {}
    limits: Mapping[str, tuple[float, float]] = {}
    sources: Mapping[str, bytes] = {}
    can_terminate = True
    can_diverge = True
    wrapper_factors: Mapping[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reject_renamed_methods(cls, placed="get_pose")
        precision.wrap_methods(cls, "prepare", "reset", "step")

    def __init__(self, engine: str, options: Any = None) -> None:
        self.engine = engine if engine in self.engines else self.engines[0]
        self.options: Any = self.defaults if options is None else options

    def check_factor(self, name: str, indices: list[int], value: np.ndarray) -> None:  # noqa: B027
        """Raises UsageError if the factor `name` cannot have `value` on the parts `indices`."""

    def prepare(self, params: Params) -> Params:
        """Returns `params` with the derived parameters updated. It runs once per context change."""
        return params

    @abc.abstractmethod
    def reset(self, params: Params, key: jax.Array) -> tuple[Any, jax.Array]:
        """Returns the state and the observation at the start of an episode."""

    @abc.abstractmethod
    def step(
        self, params: Params, state: Any, action: jax.Array, key: jax.Array
    ) -> tuple[Any, Outcome]:
        """Advances the task by one step.

        Args:
          params: the current parameters. If an action factor is set, `params["command"]` is the
            agent's original action. Observe that one, since `action` would reveal the factors.
          state: the state from `reset` or from the previous step.
          action: the action after the action factors: [] int32 if it is discrete, and otherwise
            [action_size] in [-1, 1].
          key: a new key for each step.

        Returns:
          The next state, with the shapes and dtypes of `state`, and the outcome.
        """

    def scene(self) -> Scene:
        """Returns the static geometry for pixels and videos, which also require `get_pose`."""
        raise UsageError(f"{type(self).__name__} cannot be rendered: it does not define scene().")

    def get_pose(self, state: Any) -> Pose:
        """Returns the positions and rotations of the scene's geoms."""
        raise UsageError(f"{type(self).__name__} must define get_pose(state) to be rendered.")


class TaskWrapper(Task):
    """Forwards attributes and methods to `task`. A subclass defines `step`."""

    def __init__(self, task: Task) -> None:
        self.task, self.engine, self.options, self.spec = task, task.engine, task.options, task.spec
        self.params, self.parts, self.lacks = task.params, task.parts, task.lacks
        self.dead_axes, self.limits, self.sources = task.dead_axes, task.limits, task.sources
        self.can_terminate, self.can_diverge = task.can_terminate, task.can_diverge

    def check_factor(self, name: str, indices: list[int], value: np.ndarray) -> None:
        self.task.check_factor(name, indices, value)

    def prepare(self, params: Params) -> Params:
        return self.task.prepare(params)

    def reset(self, params: Params, key: jax.Array) -> tuple[Any, jax.Array]:
        return self.task.reset(params, key)

    def scene(self) -> Scene:
        return self.task.scene()

    def get_pose(self, state: Any) -> Pose:
        return self.task.get_pose(state)


TASKS: Registry[type[Task]] = Registry("task")
