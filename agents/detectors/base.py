"""The interface of a change detector, whose alarms restart a learner."""

import abc
from typing import Any, ClassVar

import jax

from nsbench import precision
from nsbench.agent import Transition
from nsbench.agents.baselines import sample_uniform_action
from nsbench.environment import Diagnostics, Spec
from nsbench.registry import Registry
from nsbench.settings import Settings


class Detector(abc.ABC):
    """Tests transitions for a change, with a state of fixed size. Each restart calls `init` again.

    Attributes:
      defaults: the default settings.
      privileges: the same as `Agent.privileges`, except that "context" is not allowed.
      probes: whether the detector chooses the actions of some episodes, called probe episodes.
    """

    defaults: ClassVar[Settings] = Settings()
    privileges: ClassVar[frozenset[str]] = frozenset()
    probes: ClassVar[bool] = False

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
    def update(
        self, state: Any, transition: Transition, probing: jax.Array
    ) -> tuple[Any, jax.Array, Diagnostics]:
        """Tests one transition.

        Args:
          state: the detector's state.
          transition: the transition, with raw observations.
          probing: [] bool, whether the transition belongs to a probe episode.

        Returns:
          The new state, a bool that is true if the environment has changed, and diagnostics.
        """

    def probe_share(self, state: Any, restarts: jax.Array) -> jax.Array | float:
        """Returns the fraction of episodes that are probes, given the number of `restarts`."""
        return 0.0

    def probe(self, obs: jax.Array, key: jax.Array) -> jax.Array:
        """Returns the action for `obs` in a probe episode. The default is uniformly random."""
        return sample_uniform_action(self.spec, key)

    def abandon_episode(self, state: Any) -> Any:
        """Clears any per-episode state. It replaces `update` when the simulation diverges."""
        return state


DETECTORS: Registry[type[Detector]] = Registry("detector")
