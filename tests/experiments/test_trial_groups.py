"""Checks that each trial of a search runs with its own values, however its agent reads them."""

import dataclasses
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.experiments.sweeps import trial_groups
from nsbench.phase import Pretraining
from nsbench.runtime.stream import get_state_bytes
from nsbench.settings import override_settings

pytestmark = pytest.mark.usefixtures("no_probes")


@dataclasses.dataclass(frozen=True)
class InnerSettings(nsbench.Settings):
    gain: float = 1.0


@dataclasses.dataclass(frozen=True)
class ConstantSettings(nsbench.Settings):
    value: float = 0.5
    inner: InnerSettings = InnerSettings()


class Identity(nsbench.Task):
    """The reward is the action."""

    spec = nsbench.Spec(obs_shape=(1,), action_size=1, horizon=10)

    def reset(self, params, key):
        return (), jnp.zeros(1)

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.zeros(1), action[0])


class Traced(nsbench.Agent):
    """Takes the action `value`, which it keeps in its state."""

    defaults = ConstantSettings()

    def init(self, key, settings):
        return settings.value

    def act(self, state, obs, key):
        return state, jnp.full(1, state)

    def update(self, state, transition, key):
        return state, {}


class Reciprocal(Traced):
    def init(self, key, settings):
        return 0.01 / self.settings.value


class Branching(Traced):
    """Only the value 0.2 changes the program."""

    def init(self, key, settings):
        return -settings.value if self.settings.value == 0.2 else settings.value


class Nested(Traced):
    def __init__(self, spec, settings):
        super().__init__(spec, settings)
        self._gain = settings.inner.gain

    def init(self, key, settings):
        return settings.value * self._gain


class OnHost(Traced):
    def act(self, state, obs, key):
        def get_action(_):
            return np.full(1, self.settings.value, np.float32)

        return state, jax.pure_callback(get_action, obs, obs, vmap_method="sequential")


class IdleState(NamedTuple):
    agent: Any


class Idle(Pretraining):
    name, env_steps = "idle", 0

    def __init__(self, steps):
        self.steps = steps

    def init(self, key, agent_state):
        return IdleState(agent_state)

    def step(self, state, t):
        return state, {}


class Pretrained(Traced):
    def pretraining(self, env):
        return [Idle(round(100 * self.settings.value))]


class Broken(Traced):
    def init(self, key, settings):
        raise ArithmeticError("init is broken")


@pytest.fixture
def env(scratch_registries):
    nsbench.TASKS.register("identity")(Identity)
    return nsbench.make_env("identity")


def group_values(env, cls, name, values):
    trials = {str(x): cls(env.spec, override_settings(cls.defaults, {name: x})) for x in values}
    return [list(map(float, group.trials)) for group in trial_groups.group_trials(env, trials)]


@pytest.mark.parametrize(
    ("cls", "name", "expected"),
    [
        (Traced, "value", [[0.1, 0.2, 0.3]]),
        (Branching, "value", [[0.1, 0.3], [0.2]]),
        (Nested, "value", [[0.1, 0.2, 0.3]]),
        (Nested, "inner.gain", [[0.1], [0.2], [0.3]]),
        (OnHost, "value", [[0.1], [0.2], [0.3]]),
        (Pretrained, "value", [[0.1], [0.2], [0.3]]),
        (nsbench.restart(Reciprocal, "episodes"), "value", [[0.1], [0.2], [0.3]]),
    ],
)
def test_group_trials_separates_floats_that_are_not_traced(env, cls, name, expected):
    assert group_values(env, cls, name, [0.1, 0.2, 0.3]) == expected


def test_group_trials_traces_a_large_grid_twice(env):
    with mock.patch.object(trial_groups, "Program", wraps=trial_groups.Program) as trace:
        assert len(group_values(env, Traced, "value", np.linspace(0, 1, 500).tolist())) == 1
    assert trace.call_count == 2


def test_sweep_runs_each_trial_with_its_own_value_and_names_a_failing_one(env, tmp_path):
    nsbench.AGENTS.register("reciprocal")(Reciprocal)
    nsbench.AGENTS.register("broken")(Broken)
    keys = {"scenarios": ["identity"], "agents": ["reciprocal", "broken"]}
    keys |= {"settings": {"value": [1.0, 0.1, 0.0]}, "tuning": {"choose": False}}
    with pytest.raises(nsbench.RunError, match="ZeroDivisionError"):
        nsbench.sweep(out=tmp_path, steps=10, seeds=1, workers=0, progress=False, **keys)
    returns = nsbench.load(tmp_path).episodes.set_index("trial").episode_return
    assert returns.to_dict() == pytest.approx({"value=1.0": 0.1, "value=0.1": 1.0})
    messages = [path.read_text() for path in sorted(tmp_path.glob("failures/**/*.txt"))]
    assert [x.partition(":")[0] for x in messages] == ["ZeroDivisionError", "ArithmeticError"]


def test_get_state_bytes_raises_the_error_of_init(env):
    with pytest.raises(ArithmeticError, match="init is broken"):
        get_state_bytes(env, Broken(env.spec))
