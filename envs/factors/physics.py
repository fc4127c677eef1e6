"""Physics factors. The parameters are the fields of a MuJoCo model."""

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.factors.base import factor
from nsbench.envs.task import Params, is_set


@factor("gravity", needs="opt.gravity", neutral=1, low=0, high=10)
def gravity(params: Params, value: jax.Array) -> Params:
    """Multiplies gravity."""
    return params | {"opt.gravity": value * params["opt.gravity"]}


@factor("slope", needs="opt.gravity", neutral=0, low=-0.3, high=0.3)
def slope(params: Params, value: jax.Array) -> Params:
    """Inclines the ground along x by this angle, in radians, by tilting gravity."""
    (x, y, z), cos, sin = params["opt.gravity"], jnp.cos(value), jnp.sin(value)
    if "ground_angle" in params:  # See `SpeedLimiter`.
        params = params | {"ground_angle": value}
    return params | {"opt.gravity": jnp.stack([cos * x + sin * z, y, cos * z - sin * x])}


@factor("mass", needs="body_mass", neutral=1, low=0.1, high=20, parts="body")
def mass(params: Params, value: jax.Array) -> Params:
    """Multiplies a body's mass and its inertia."""
    return params | {
        "body_mass": value * params["body_mass"],
        "body_inertia": value[:, None] * params["body_inertia"],
    }


@factor("payload", needs="body_mass", neutral=0, low=0, high=50, parts="mount")
def payload(params: Params, value: jax.Array) -> Params:
    """Adds a point mass, in kg, at a body's center: by default the torso, or an arm's hand."""
    return params | {"body_mass": value + params["body_mass"]}


@factor("friction", needs="geom_friction", neutral=1, low=0.01, high=10, parts="surface")
def friction(params: Params, value: jax.Array) -> Params:
    """Multiplies the friction between a body and the ground.

    A contact uses the larger friction of its two geoms, or that of the geom with higher priority.
    The ground therefore takes the minimum scale, and a geom with a larger scale starts from the
    friction of its contacts.
    """
    old, body, priority = params["geom_friction"], params["geom_bodyid"], params["geom_priority"]
    is_fixed = params["body_treeid"] < 0  # Welded to the world or to a mocap body.
    is_ground = is_fixed[body] & (params["geom_contype"] + params["geom_conaffinity"] > 0)
    min_scale = jnp.min(value[~is_fixed])
    scale = jnp.where(is_fixed, min_scale, value)[body][:, None]
    is_tied = priority == np.max(priority[is_ground], initial=0)
    contact = jnp.maximum(old, is_tied[:, None] * jnp.max(old[is_ground], axis=0, initial=0))
    params = params | {"geom_friction": scale * jnp.where(scale > min_scale, contact, old)}
    if len(params["pair_friction"]):  # An explicit contact pair has its own friction.
        pair = body[np.stack([params["pair_geom1"], params["pair_geom2"]], axis=1)]
        scale = jnp.min(value[pair], axis=1, keepdims=True, where=~is_fixed[pair], initial=jnp.inf)
        params["pair_friction"] = jnp.where(jnp.isinf(scale), 1, scale) * params["pair_friction"]
    return params


@factor("damping", needs="dof_damping", neutral=1, low=0.1, high=10, parts="damper")
def damping(params: Params, value: jax.Array) -> Params:
    """Multiplies a joint's damping."""
    return _scale_polynomial(params, "dof_damping", value)


@factor("stiffness", needs="jnt_stiffness", neutral=1, low=0, high=5, parts="spring")
def stiffness(params: Params, value: jax.Array) -> Params:
    """Multiplies the stiffness of a joint's spring."""
    return _scale_polynomial(params, "jnt_stiffness", value)


@factor("gear", needs="actuator_gear", neutral=1, low=-3, high=3, parts="motor")
def gear(params: Params, value: jax.Array) -> Params:
    """Multiplies a motor's strength: 0 disables it, and -1 reverses it."""
    if "actuator_strength" in params:  # See `ActuatorScaler`.
        return params | {"actuator_strength": value * params["actuator_strength"]}
    return params | {"actuator_gear": value[:, None] * params["actuator_gear"]}


@factor("wind", needs="body_force", neutral=0, low=-10, high=10, parts="body", vector=True)
def wind(params: Params, value: jax.Array) -> Params:
    """Applies a force to each body, in newtons: a scalar along x, or a vector [x, y, z]."""
    return params | {"body_force": params["body_force"] + value}


def _scale_polynomial(params: Params, name: str, value: jax.Array) -> Params:
    """Scales the linear coefficients `name`, and the higher-order ones if there are any."""
    coefficients = params.get(f"{name}poly", 0)
    if is_set(coefficients) or np.any(coefficients):
        params = params | {f"{name}poly": value[:, None] * coefficients}
    return params | {name: value * params[name]}
