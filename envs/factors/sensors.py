"""Factors that transform an observation. Every task with a vector observation has them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.factors.actions import distort_signal
from nsbench.envs.factors.base import MDP_FIELDS, factor
from nsbench.envs.task import Params, is_set


def get_default_params(spec: Spec) -> Params:
    """Returns the parameters that leave observations unchanged."""
    if len(spec.obs_shape) != 1:
        return {}
    (size,) = spec.obs_shape
    params = {name: np.zeros(size) for name in ("sensor_bias", "sensor_noise", "sensor_dropout")}
    params["sensor_scale"] = np.ones(size)
    return params | ({"sensor_order": np.arange(size)} if size > 1 else {})


def apply_sensor_factors(params: Params, obs: jax.Array, key: jax.Array) -> jax.Array:
    """Returns `obs` after distortion, dropout and permutation, in that order."""
    noise_key, dropout_key = jax.random.split(key)
    obs = distort_signal(params, "sensor", obs, noise_key)
    if is_set(probability := params.get("sensor_dropout")):
        obs = jnp.where(jax.random.bernoulli(dropout_key, probability), 0, obs)
    if is_set(order := params.get("sensor_order")):
        obs = obs[order.astype(jnp.int32)]
    return obs


@factor("sensor_scale", neutral=1, low=-1000, high=1000, parts="sensor", invalidates=MDP_FIELDS)
def sensor_scale(params: Params, value: jax.Array) -> Params:
    """Multiplies an entry of the observation."""
    return params | {"sensor_scale": value * params["sensor_scale"]}


@factor("sensor_bias", neutral=0, low=-1000, high=1000, parts="sensor", invalidates=MDP_FIELDS)
def sensor_bias(params: Params, value: jax.Array) -> Params:
    """Adds an offset to an entry of the observation."""
    return params | {"sensor_bias": value + params["sensor_bias"]}


@factor("sensor_noise", neutral=0, low=0, high=1000, parts="sensor", invalidates=MDP_FIELDS)
def sensor_noise(params: Params, value: jax.Array) -> Params:
    """Adds Gaussian noise with this standard deviation to an entry of the observation."""
    return params | {"sensor_noise": jnp.hypot(value, params["sensor_noise"])}


@factor("sensor_dropout", neutral=0, low=0, high=1, parts="sensor", invalidates=MDP_FIELDS)
def sensor_dropout(params: Params, value: jax.Array) -> Params:
    """Sets an entry of the observation to 0 with this probability on each step."""
    return params | {"sensor_dropout": value + (1 - value) * params["sensor_dropout"]}


@factor("sensor_order", neutral=0, low=0, high=math.inf, permutation=True, invalidates=MDP_FIELDS)
def sensor_order(params: Params, value: jax.Array) -> Params:
    """Permutes the observation: its entry i becomes the task's entry value[i]."""
    return params | {"sensor_order": value}
