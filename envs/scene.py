"""The geometry of a task for rendering. Shapes, sizes and angles follow MuJoCo's conventions."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BALL_COLOR = np.array([[0.85, 0.55, 0.25]], np.float32)


class View(NamedTuple):
    """A camera that looks at `target`, with a vertical field of view of 45°."""

    target: tuple[float, float, float]
    distance: float
    azimuth: float = 90.0  # In degrees. At 90, the camera looks along y.
    elevation: float = -15.0  # In degrees.


class Floor(NamedTuple):
    """A horizontal plane with a checkerboard pattern."""

    height: float = 0.0
    tile: float = 0.5  # The side length of a square.
    centre: tuple[float, float] = 0.0, 0.0
    reach: tuple[float, float] = np.inf, np.inf  # The half extents along x and y.


class Scene(NamedTuple):
    """The properties of the geoms, the floor and the camera that are constant over time."""

    shapes: Sequence[str]  # [geoms] "sphere", "capsule", "ellipsoid", "cylinder" or "box".
    sizes: np.ndarray | jax.Array  # [geoms, 3]
    colours: np.ndarray | jax.Array  # [geoms, 3] RGB in [0, 1].
    floor: Floor | None
    view: View


def make_ball_scene(radius: float, floor: Floor, view: View) -> Scene:
    """Returns a scene with one sphere."""
    return Scene(["sphere"], np.full((1, 3), radius, np.float32), _BALL_COLOR, floor, view)


class Pose(NamedTuple):
    """The placement of a scene's geoms at one step."""

    positions: jax.Array  # [geoms, 3]
    rotations: jax.Array  # [geoms, 3, 3]
    origin: jax.Array  # [2] The point on the floor to which positions and the camera are relative.

    @classmethod
    def of_ball(cls, place: jax.Array) -> "Pose":
        """Returns the pose of one sphere whose center is at `place`, [x, y], and at height 0."""
        return cls(jnp.append(place, 0.0)[None], jnp.eye(3)[None], jnp.zeros(2))
