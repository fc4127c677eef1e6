"""Rollouts that compile one program each, and return NumPy arrays."""

import jax
import numpy as np

import nsbench


def run_env(env, actions, seed=0):
    """Returns the stacked steps of `env` for `actions`, from its initial state."""

    def run_actions(seed, actions):
        return jax.lax.scan(env.step, env.init(jax.random.key(seed))[0], actions)[1]

    return jax.device_get(jax.jit(run_actions)(seed, actions))


def run_timeline(timeline, step_count, episode_steps=None, seed=0):
    """Returns the stacked regimes of `timeline`, with episodes of `episode_steps`, and no task."""
    steps, episode_steps = np.arange(1, step_count + 1), episode_steps or step_count + 1

    def advance_state(state, inputs):
        return timeline.advance_clock(state, *inputs), timeline.regime(state)

    def run_clock(seed, inputs):
        return jax.lax.scan(advance_state, timeline.init(jax.random.key(seed)), inputs)[1]

    inputs = steps // episode_steps, steps % episode_steps == 0
    return jax.device_get(jax.jit(run_clock)(seed, inputs))


def sample_regimes(step_count, **scenario_keys):
    """Returns the stacked regimes of a point mass scenario with `scenario_keys`."""
    return run_timeline(nsbench.make_env("point_mass", **scenario_keys).timeline, step_count)
