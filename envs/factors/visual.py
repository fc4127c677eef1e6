"""Visual factors. They change only the rendered images."""

import jax
import numpy as np

from nsbench.envs.factors.base import FACTORS, factor
from nsbench.envs.task import Params

MAX_DISTRACTORS = 8

_PIXELS = "pixels = true"


def get_default_params() -> Params:
    """Returns the parameters that leave an image unchanged."""
    return {
        name: np.full(3, entry.neutral, np.float32) if entry.vector else np.float32(entry.neutral)
        for name, entry in FACTORS.items()
        if entry.__module__ == __name__
    }


@factor("body_colour", neutral=0, low=-1, high=1, vector=True, requirement=_PIXELS)
def body_color(params: Params, value: jax.Array) -> Params:
    """Adds [red, green, blue] to the color of each geom, which is clipped to [0, 1]."""
    return params | {"body_colour": value}


@factor("floor_colour", neutral=0, low=-1, high=1, vector=True, requirement=_PIXELS)
def floor_color(params: Params, value: jax.Array) -> Params:
    """Adds [red, green, blue] to the color of the floor."""
    return params | {"floor_colour": value}


@factor("sky_colour", neutral=0, low=-1, high=1, vector=True, requirement=_PIXELS)
def sky_color(params: Params, value: jax.Array) -> Params:
    """Adds [red, green, blue] to the color of the sky."""
    return params | {"sky_colour": value}


@factor("background", neutral=0, low=0, high=1, requirement=_PIXELS)
def background(params: Params, value: jax.Array) -> Params:
    """Blends the floor and the sky with moving color waves, which have this weight."""
    return params | {"background": value}


@factor("light", neutral=1, low=0, high=4, requirement=_PIXELS)
def light(params: Params, value: jax.Array) -> Params:
    """Multiplies the brightness of the image."""
    return params | {"light": value}


@factor("light_angle", neutral=0, low=-7, high=7, angle=True, requirement=_PIXELS)
def light_angle(params: Params, value: jax.Array) -> Params:
    """Rotates the sun about the vertical axis, in radians."""
    return params | {"light_angle": value}


@factor("camera_yaw", neutral=0, low=-7, high=7, angle=True, requirement=_PIXELS)
def camera_yaw(params: Params, value: jax.Array) -> Params:
    """Rotates the camera about the vertical axis through its target, in radians."""
    return params | {"camera_yaw": value}


@factor("camera_pitch", neutral=0, low=-1.6, high=1.6, requirement=_PIXELS)
def camera_pitch(params: Params, value: jax.Array) -> Params:
    """Raises the camera above its target, in radians."""
    return params | {"camera_pitch": value}


@factor("camera_distance", neutral=1, low=0.25, high=8, requirement=_PIXELS)
def camera_distance(params: Params, value: jax.Array) -> Params:
    """Multiplies the camera's distance from its target."""
    return params | {"camera_distance": value}


@factor("distractors", neutral=0, low=0, high=MAX_DISTRACTORS, whole=True, requirement=_PIXELS)
def distractors(params: Params, value: jax.Array) -> Params:
    """Sets the number of colored spheres that move through the view."""
    return params | {"distractors": value}
