"""Runs an agent in one compiled program, without the runner's recording and storage."""

import jax
import numpy as np

import nsbench
from nsbench.agents.baselines import Random
from nsbench.runtime.stream import Stream
from nsbench.settings import override_settings


def run_seed(env, agent, step_count, key):
    """Returns the final agent state and the stacked records of one seed. It is not compiled."""
    stream = Stream(env, agent)
    state = stream.init(key, agent.init(key, agent.settings))
    state, records = jax.lax.scan(stream.step, state, np.arange(step_count))
    return state.agent, records


def run_agent(env, agent, step_count):
    """Returns the result of `run_seed` for one fixed seed, compiled as one program."""
    return jax.jit(lambda: run_seed(env, agent, step_count, jax.random.key(0)))()


def collect_alarms(env, agent, step_count, seed_count, vectorize=True):
    """Returns the diagnostic `alarm` as [seed_count, step_count].

    `vectorize` runs the seeds under `vmap` instead of in sequence, which is faster for many seeds.
    """

    def get_alarms(key):
        return run_seed(env, agent, step_count, key)[1].diagnostics["alarm"]

    keys = jax.random.split(jax.random.key(0), seed_count)
    alarms = jax.jit(jax.vmap(get_alarms))(keys) if vectorize else jax.lax.map(get_alarms, keys)
    return np.asarray(alarms)


def make_detecting_agent(env, detector, **settings):
    """Returns an agent that takes random actions and runs `detector` with `settings`."""
    agent_class = nsbench.restart(Random, detector)
    overrides = {f"detector.{name}": value for name, value in settings.items()}
    return agent_class(env.spec, override_settings(agent_class.defaults, overrides))
