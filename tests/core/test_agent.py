"""The base classes `Agent` and `AgentWrapper`, and the privileges that the stream accepts."""

from typing import Any, NamedTuple

import pytest

import nsbench
from nsbench.agent import AgentWrapper
from nsbench.runtime.stream import Stream

SPEC = nsbench.Spec((1,), 1, horizon=10)


class Learner(nsbench.Agent):
    """Its state is an integer, which each method changes in its own way."""

    phases = ()

    def init(self, key, settings):
        return 0

    def act(self, state, obs, key):
        return state + 1, "action"

    def update(self, state, transition, key):
        return state + 2, {"loss": 0}

    def abandon_episode(self, state):
        return -state

    def keep_learned(self, trained, state):
        return 10 * trained + state

    def blend(self, old, fresh, mix):
        return mix(old, fresh)

    def get_deferred_update(self):
        return nsbench.DeferredUpdate(lambda x: x == 5, lambda x: 100 * x, Learner(self.spec))

    def told(self, regime):
        return "context"

    def pretraining(self, env):
        return self.phases


class NestedState(NamedTuple):
    learner: Any
    label: str


class NestedWrapper(AgentWrapper):
    has_nested_state = True

    def __init__(self):
        super().__init__(SPEC)
        self.learner = Learner(SPEC)


STATE, OTHER_STATE = NestedState(5, "state"), NestedState(3, "other")


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("act", (STATE, None, None), ((6, "state"), "action")),
        ("update", (STATE, None, None), ((7, "state"), {"loss": 0})),
        ("abandon_episode", (STATE,), (-5, "state")),
        ("keep_learned", (OTHER_STATE, STATE), (35, "state")),
        ("blend", (STATE, OTHER_STATE, lambda old, fresh: old - fresh), (2, "state")),
        ("told", (None,), "context"),
    ],
)
def test_agent_wrapper_forwards_with_the_nested_state(method, arguments, expected):
    assert getattr(NestedWrapper(), method)(*arguments) == expected


def test_agent_wrapper_forwards_the_deferred_update():
    agent = NestedWrapper()
    update = agent.get_deferred_update()
    assert update.is_pending(STATE) and not update.is_pending(OTHER_STATE)
    assert update.apply(STATE) == (500, "state")
    assert isinstance(update.inner_agent, NestedWrapper)
    assert update.inner_agent.learner is not agent.learner


def test_agent_wrapper_with_a_nested_state_rejects_pretraining():
    agent = NestedWrapper()
    agent.learner.phases = ["phase"]
    with pytest.raises(nsbench.UsageError, match="Learner pretrains, which NestedWrapper"):
        agent.pretraining(None)


def test_agent_subclass_with_the_method_chore_is_rejected():
    with pytest.raises(TypeError, match=r"Old defines chore, .* get_deferred_update"):
        type("Old", (Learner,), {"chore": lambda self: None})


def test_stream_rejects_an_unknown_privilege_unless_it_is_for_pretraining():
    agent = Learner(SPEC)
    agent.privileges = {"labels in pretraining"}
    Stream(None, agent)
    agent.privileges = {"labels"}
    with pytest.raises(nsbench.UsageError, match="unknown privilege 'labels'"):
        Stream(None, agent)
