"""The interface of a context filter: f_ψ in z' = f_ψ(z, s, a, r, s')."""

import abc
from typing import Any, ClassVar

import jax

from nsbench import precision
from nsbench.agent import Transition, make_freeze_error
from nsbench.environment import Diagnostics, Spec
from nsbench.registry import Registry
from nsbench.settings import Settings


class Filter(abc.ABC):
    """Infers the context z from one transition at a time, with a state of fixed size.

    Attributes:
      defaults: the default settings.
      size: the length of z. Before the first transition, z is 0.
    """

    defaults: ClassVar[Settings] = Settings()
    size: int

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        precision.wrap_methods(cls, "init", "update")

    def __init__(self, spec: Spec, settings: Settings | None = None) -> None:
        self.spec = spec
        self.settings: Any = self.defaults if settings is None else settings

    @abc.abstractmethod
    def init(self, key: jax.Array, settings: Any) -> Any:
        """Returns the initial state. Store `settings` in it, because its floats are traced."""

    @abc.abstractmethod
    def update(self, state: Any, transition: Transition) -> tuple[Any, jax.Array, Diagnostics]:
        """Returns the new state, the new z [size], and diagnostics."""

    def map_action(self, state: Any, action: jax.Array) -> jax.Array:
        """Returns the action to take when the learner chooses `action`. The default is `action`."""
        return action

    def unmap_action(self, state: Any, action: jax.Array) -> jax.Array:
        """Inverts `map_action`. `state` is the one after the transition that `action` caused."""
        return action

    def keep_learned(self, trained: Any, state: Any) -> Any:
        """Returns `state` with the parameters and statistics of `trained`. Inference continues."""
        raise make_freeze_error(f"the filter {type(self).__name__}")


FILTERS: Registry[type[Filter]] = Registry("filter")
