"""Factors of the finite MDPs."""

import math

import jax

from nsbench.envs.factors.base import factor
from nsbench.envs.task import Params

_MAX_DRAW_INDEX = 10**6


@factor("slip", neutral=0, low=0, high=1, invalidates=["features"])
def slip(params: Params, value: jax.Array) -> Params:
    """Sets the probability that a random action replaces the chosen one."""
    return params | {"slip": value}


@factor("end_rewards", neutral=math.inf, low=0, high=1, vector=True)
def end_rewards(params: Params, value: jax.Array) -> Params:
    """Sets the rewards at the ends of the two chains: [first, second]."""
    return params | {"end_rewards": value}


@factor("reward_draw", neutral=0, low=0, high=_MAX_DRAW_INDEX, whole=True)
def reward_draw(params: Params, value: jax.Array) -> Params:
    """Selects a sample of a linear MDP's random reward weights θ by its index."""
    return params | {"reward_draw": value}


@factor("transition_draw", neutral=0, low=0, high=_MAX_DRAW_INDEX, whole=True)
def transition_draw(params: Params, value: jax.Array) -> Params:
    """Selects a sample of a linear MDP's random transition measures μ by its index."""
    return params | {"transition_draw": value}
