"""A task and agents with known scores and small programs, for `--import`."""

import dataclasses
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import nsbench


@nsbench.TASKS.register("lever")
class Lever(nsbench.Task):
    """The reward is the action."""

    spec = nsbench.Spec(obs_shape=(1,), action_size=1, horizon=10)

    def reset(self, params, key):
        return (), jnp.zeros(1)

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.zeros(1), action[0], jnp.array(False))


@dataclasses.dataclass(frozen=True)
class PushSettings(nsbench.Settings):
    force: float = 0.5
    noise: float = 0.0
    divisor: int = 1


@nsbench.AGENTS.register("push")
class Push(nsbench.Agent):
    """Has an episode return of 10 × force / divisor, and fails if force is above 1."""

    defaults = PushSettings()

    def init(self, key, settings):
        return settings

    def act(self, state, obs, key):
        force = jnp.where(state.force > 1, jnp.nan, state.force)
        return state, (force + state.noise * jax.random.normal(key, (1,))) / state.divisor

    def update(self, state, transition, key):
        return state, {"received_reward": transition.reward}


nsbench.AGENTS.register("=1+1<b>_%")(type("MarkupName", (Push,), {"__module__": __name__}))


@nsbench.AGENTS.register("faulty")
class FaultyAgent(Push):
    def update(self, state, transition, key):
        raise ArithmeticError("update is faulty")


class HostAgent(Push):
    def act(self, state, obs, key):
        state, action = super().act(state, obs, key)
        shape = jax.ShapeDtypeStruct(action.shape, action.dtype)
        return state, jax.pure_callback(self.run_on_host, shape, action, vmap_method="expand_dims")


@nsbench.AGENTS.register("crashing")
class CrashingAgent(HostAgent):
    """Terminates its process if the file `crash` exists."""

    def run_on_host(self, action):
        return os._exit(7) if Path("crash").exists() else np.asarray(action)


@nsbench.AGENTS.register("slow")
class SlowAgent(HostAgent):
    """Sleeps for 0.1 s per step and touches the file `stepping`, while the file `sleep` exists."""

    def run_on_host(self, action):
        if Path("sleep").exists():
            Path("stepping").touch()
            time.sleep(0.1)
        return np.asarray(action)
