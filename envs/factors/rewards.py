"""Reward factors. Every task has `reward_scale`, and reads the others from its parameters."""

from math import inf

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.factors.base import factor
from nsbench.envs.task import Params

_SPEED_FACTORS = ("direction", "heading", "target_speed")
_TARGET_FACTORS = (*_SPEED_FACTORS, "target_velocity", "goal")


def get_default_params() -> Params:
    """Returns the parameters that leave rewards unchanged."""
    return {"reward_scale": np.float32(1)}


def apply_reward_factors(params: Params, reward: jax.Array) -> jax.Array:
    """Returns the float32 reward that the agent receives."""
    return jnp.float32(params["reward_scale"] * reward)


@factor("direction", neutral=1, low=-1, high=1)
def direction(params: Params, value: jax.Array) -> Params:
    """Multiplies the rewarded speed: -1 rewards running backward."""
    return params | {"direction": value}


@factor("heading", neutral=0, low=-7, high=7, angle=True)
def heading(params: Params, value: jax.Array) -> Params:
    """Measures the rewarded speed along this angle from the x axis, in radians."""
    return params | {"heading": value}


@factor("target_speed", neutral=inf, low=-50, high=50)
def target_speed(params: Params, value: jax.Array) -> Params:
    """Rewards -|speed - value|, in m/s, instead of the speed."""
    return params | {"target_speed": value}


@factor("target_velocity", neutral=inf, low=-50, high=50, vector=True, overrides=_SPEED_FACTORS)
def target_velocity(params: Params, value: jax.Array) -> Params:
    """Rewards -‖velocity - value‖ instead of the speed. The value is x or [x, y], in m/s."""
    return params | {"target_velocity": value}


@factor("goal", neutral=0, low=-7, high=7, angle=True)
def goal(params: Params, value: jax.Array) -> Params:
    """Sets the angle of the goal on the unit circle, in radians."""
    return params | {"goal": value}


@factor("goal_position", neutral=inf, low=-100, high=100, vector=True, overrides=_TARGET_FACTORS)
def goal_position(params: Params, value: jax.Array) -> Params:
    """Sets a hidden goal at x or [x, y], which replaces the task's goal or its speed reward."""
    return params | {"goal_position": value}


@factor("bonus", neutral=0, low=-1000, high=1000)
def bonus(params: Params, value: jax.Array) -> Params:
    """Adds this reward on each step in the region x < -1.1, where no episode starts."""
    return params | {"bonus": value}


@factor("reward_scale", neutral=1, low=-1000, high=1000, invalidates=["reward_range"])
def reward_scale(params: Params, value: jax.Array) -> Params:
    """Multiplies the total reward of a step."""
    return params | {"reward_scale": value}
