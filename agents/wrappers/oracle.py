"""The oracle: a learner that receives the true context."""

from typing import Any

from nsbench.agent import Agent, get_agent_name
from nsbench.agents.parts.context_gating import replace_default_gate
from nsbench.environment import Spec


def oracle(learner: type[Agent]) -> type[Agent]:
    """Returns a subclass of `learner` that receives the true context of each step before it acts.

    Args:
      learner: must accept a `Situated` observation with a context of `self.context_size` numbers.
    """

    # A subclass, because a learner that pretrains passes its own `privileges` to its rollouts.
    class Oracle(learner):  # type: ignore[valid-type, misc]
        __doc__ = f"{learner.__name__}, given the true context."
        privileges = learner.privileges | {"context"}
        defaults = replace_default_gate(learner.defaults)

        def __init__(self, spec: Spec, settings: Any = None) -> None:
            super().__init__(spec, settings, spec.context_size)

        @property
        def learner_name(self) -> str:
            return get_agent_name(learner)

    Oracle.__name__ = f"Oracle{learner.__name__}"
    return Oracle
