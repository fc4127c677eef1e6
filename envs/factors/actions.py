"""Factors that transform an agent's action before it reaches the task. Every task has them."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.factors.base import MDP_FIELDS, factor
from nsbench.envs.task import Params, is_set

MAX_DELAY = 64

_motor_factor = functools.partial(factor, parts="action")


def get_default_params(spec: Spec) -> Params:
    """Returns the parameters that leave actions unchanged."""
    size = spec.action_size
    if spec.discrete:
        return {"action_order": np.arange(size), "action_delay": np.zeros(1)}
    params = {name: np.zeros(size) for name in ("action_delay", "action_bias", "action_noise")}
    params["action_scale"] = np.ones(size)
    mixing: Params = {"action_order": np.arange(size), "action_rotation": np.zeros(())}
    return params | mixing if size > 1 else params


def init_history(params: Params) -> jax.Array | None:
    """Returns the [MAX_DELAY, action entries] buffer of past actions, or None without a delay."""
    delay = params["action_delay"]
    return jnp.zeros((MAX_DELAY, len(delay)), jnp.float32) if is_set(delay) else None


def apply_action_factors(
    params: Params, history: jax.Array | None, command: jax.Array, key: jax.Array
) -> tuple[jax.Array | None, jax.Array]:
    """Permutes, rotates, delays, distorts and clips an action, in that order.

    Args:
      params: the task's parameters.
      history: the buffer from `init_history`, with the newest action first.
      command: the agent's action: [] if it is discrete, and otherwise [action_size].
      key: the key for the action noise.

    Returns:
      The updated history and the applied action. If no action factor is set, the applied action is
      the object `command`.
    """
    action, is_discrete = command, command.ndim == 0
    if is_set(order := params.get("action_order")):
        order = order.astype(jnp.int32)
        action = order[action] if is_discrete else action[order]
    if is_set(angle := params.get("action_rotation")):
        paired_size = len(action) // 2 * 2
        (x, y), cos, sin = action[:paired_size].reshape(-1, 2).T, jnp.cos(angle), jnp.sin(angle)
        rotated = jnp.stack([cos * x - sin * y, sin * x + cos * y], axis=1).ravel()
        action = action.at[:paired_size].set(rotated)
    if history is not None:
        past = jnp.concatenate([action.reshape(1, -1), history], dtype=jnp.float32)
        delayed = jnp.take_along_axis(past, params["action_delay"].astype(jnp.int32)[None], axis=0)
        history, action = past[:-1], delayed.reshape(action.shape).astype(action.dtype)
    action = distort_signal(params, "action", action, key)
    return history, action if is_discrete or action is command else jnp.clip(action, -1, 1)


def distort_signal(params: Params, prefix: str, signal: jax.Array, key: jax.Array) -> jax.Array:
    """Returns scale · signal + bias + noise, from the parameters that start with `prefix`."""
    if is_set(scale := params.get(f"{prefix}_scale")):
        signal = scale * signal
    if is_set(bias := params.get(f"{prefix}_bias")):
        signal = signal + bias
    if is_set(noise_std := params.get(f"{prefix}_noise")):
        signal = signal + noise_std * jax.random.normal(key, signal.shape, jnp.float32)
    return signal


@factor("action_order", neutral=0, low=0, high=math.inf, permutation=True, invalidates=["features"])
def action_order(params: Params, value: jax.Array) -> Params:
    """Sends the action's entry value[i] to motor i, or maps a discrete action i to value[i]."""
    return params | {"action_order": value}


@factor("action_rotation", neutral=0, low=-7, high=7, angle=True)
def action_rotation(params: Params, value: jax.Array) -> Params:
    """Rotates each pair of the action's entries, (0, 1), (2, 3) and so on, in radians."""
    return params | {"action_rotation": value}


@_motor_factor("action_delay", neutral=0, low=0, high=MAX_DELAY, whole=True, invalidates=MDP_FIELDS)
def action_delay(params: Params, value: jax.Array) -> Params:
    """Delays a motor's action by this many steps. Actions from before the episode are 0."""
    return params | {"action_delay": jnp.maximum(params["action_delay"], value)}


@_motor_factor("action_scale", neutral=1, low=-10, high=10)
def action_scale(params: Params, value: jax.Array) -> Params:
    """Multiplies a motor's action before clipping to [-1, 1]: 0 disables it, and -1 reverses it."""
    return params | {"action_scale": value * params["action_scale"]}


@_motor_factor("action_bias", neutral=0, low=-2, high=2)
def action_bias(params: Params, value: jax.Array) -> Params:
    """Adds an offset to a motor's action."""
    return params | {"action_bias": value + params["action_bias"]}


@_motor_factor("action_noise", neutral=0, low=0, high=10)
def action_noise(params: Params, value: jax.Array) -> Params:
    """Adds Gaussian noise with this standard deviation to a motor's action."""
    return params | {"action_noise": jnp.hypot(value, params["action_noise"])}
