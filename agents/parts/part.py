"""The base class of networks, update rules, conditionings and transformations."""

import copy
from typing import Any, ClassVar, Self

from nsbench.settings import Settings


class Part:
    """A component of a streaming learner that a setting selects by its registered name.

    Attributes:
      defaults: the default settings.
      settings: the part's settings. Their floats are Python numbers in the constructor and traced
        in every other method, so a part need not store them in its state.
    """

    defaults: ClassVar[Settings] = Settings()

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings: Any = self.defaults if settings is None else settings

    def bind_settings(self, settings: Settings) -> Self:
        """Returns a copy of the part with the traced `settings`."""
        part = copy.copy(self)
        part.settings = settings
        return part
