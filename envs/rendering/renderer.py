"""Renders a scene by ray casting, and applies the visual factors."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.factors.visual import MAX_DISTRACTORS
from nsbench.envs.rendering import ray_casting
from nsbench.envs.rendering.ray_casting import Vector, advance_ray, compute_dot
from nsbench.envs.scene import Floor, Pose, Scene, View
from nsbench.envs.task import Params, is_set

TAN_HALF_FOV = math.tan(math.radians(45 / 2))  # Half the image's height at unit depth.
_FLOOR_COLOR = np.array([0.3, 0.38, 0.46], np.float32)
_SKY_COLOR = np.array([0.5, 0.66, 0.85], np.float32)
_AMBIENT = 0.45  # The brightness of a surface that the sun does not light.
_WAVE_COUNT = 2  # In each color channel of the moving background.

ImageShape = tuple[int, int]
"""The height and the width, in pixels."""

Coordinates = np.ndarray | jax.Array
"""Image coordinates, which are 0 at the center and ±1 at the top and bottom edges."""

GeomSubset = Mapping[str, tuple[jax.Array, jax.Array]]
"""Maps a shape name to (geom indices, count). Only the first `count` indices are in the subset."""


class VisualNoise(NamedTuple):
    """The motion of the background and the distractors, which each episode samples."""

    waves: jax.Array  # [4, waves, 3] in [-1, 1]: the frequencies in x, y and time, and the phase.
    paths: jax.Array  # [3, distractors, 3] in [-1, 1]: the frequencies, the phases and the color.
    time: jax.Array  # [] int32, in frames.

    @classmethod
    def sample(cls, key: jax.Array) -> "VisualNoise":
        """Samples the noise at the start of an episode."""
        wave_key, path_key = jax.random.split(key)
        waves = jax.random.uniform(wave_key, (4, _WAVE_COUNT, 3), minval=-1)
        paths = jax.random.uniform(path_key, (3, MAX_DISTRACTORS, 3), minval=-1)
        return cls(waves, paths, jnp.int32(0))


class Camera(NamedTuple):
    position: jax.Array  # [3]
    axes: jax.Array  # [3, 3] The right, up and forward directions.
    distance: jax.Array  # [] The distance from the target.


class Frame(NamedTuple):
    """The inputs of one image. `scene` and `pose` include the distractors and `body_colour`."""

    scene: Scene
    params: Params
    pose: Pose
    noise: VisualNoise
    camera: Camera
    sun: Vector  # The unit vector that points at the sun.


class RayHits(NamedTuple):
    """The nearest geom and the floor along each ray, as [rays] arrays. A miss has distance inf."""

    geom_distance: jax.Array
    geom_color: jax.Array  # [3, rays] It includes the lighting.
    floor_distance: jax.Array | float
    floor_light: jax.Array | float  # The brightness of the floor's pattern, with any shadow.


def render_scene(
    scene: Scene, params: Params, pose: Pose, noise: VisualNoise, shape: ImageShape, samples: int
) -> jax.Array:
    """Renders an image without shadows.

    Args:
      scene: the static geometry and the camera.
      params: parameters that include those of the visual factors.
      pose: the positions and rotations of the geoms.
      noise: the state of the background and the distractors.
      shape: the size of the image.
      samples: a pixel is the mean of `samples` × `samples` rays.

    Returns:
      A [height, width, 3] uint8 image.
    """
    height, width = shape
    y, x = (get_sample_coordinates(size, height, samples) for size in shape)
    camera = make_camera(scene.view, params)
    ray = get_ray_directions(camera, x, y[:, None])
    frame = make_frame(scene, params, pose, noise, camera)
    colors = shade_rays(frame, ray, trace_rays(frame, ray), x, y)
    colors = colors.reshape(3, height, samples, width, samples).mean(axis=(2, 4))
    return quantize_colors(colors).transpose(1, 2, 0)


def make_frame(
    scene: Scene, params: Params, pose: Pose, noise: VisualNoise, camera: Camera
) -> Frame:
    """Applies the visual factors that are the same for all rays."""
    azimuth = math.radians(scene.view.azimuth + 210) + params["light_angle"]
    sun = [0.6 * jnp.cos(azimuth), 0.6 * jnp.sin(azimuth), 0.8]
    scene = scene._replace(colours=jnp.clip(scene.colours + params["body_colour"], 0, 1))
    frame = Frame(scene, params, pose, noise, camera, sun)
    return _add_distractors(frame) if is_set(params["distractors"]) else frame


def get_sample_coordinates(size: int, height: int, samples: int) -> np.ndarray:
    """Returns the [size × samples] image coordinates of the rays along an axis of `size` pixels."""
    return ((np.arange(size * samples, dtype=np.float32) + 0.5) / samples - size / 2) * 2 / height


def quantize_colors(colors: jax.Array) -> jax.Array:
    """Converts values in [0, 1] to uint8."""
    return jnp.round(255 * colors).astype(jnp.uint8)


def get_ray_directions(camera: Camera, x: Coordinates, y: Coordinates) -> Vector:
    """Returns the flattened unit rays through the image coordinates, which are broadcast."""
    right, up, forward = camera.axes
    rays = [jnp.ravel(forward[i] + TAN_HALF_FOV * (right[i] * x - up[i] * y)) for i in range(3)]
    return ray_casting.normalize_vector(rays)


def trace_rays(
    frame: Frame, ray: Vector, geoms: GeomSubset | None = None, occluders: GeomSubset | None = None
) -> RayHits:
    """Intersects the camera's rays with the geoms and the floor.

    Args:
      frame: the result of `make_frame`.
      ray: the unit directions.
      geoms: the geoms that the rays can hit. None means all geoms.
      occluders: the geoms that cast a shadow on the floor. None means no shadows.
    """
    origin = [*frame.camera.position]
    distance, cosine, index = _find_nearest_geoms(frame, origin, ray, geoms)
    color = frame.scene.colours.T[:, index] * (_AMBIENT + (1 - _AMBIENT) * jnp.maximum(cosine, 0))
    if not frame.scene.floor:
        return RayHits(distance, color, jnp.inf, 0.0)
    floor_distance, floor_light = _intersect_floor(frame.scene.floor, frame.pose, origin, ray)
    if occluders is not None:
        floor_point = advance_ray(origin, ray, jnp.minimum(floor_distance, 1e3))
        occluder_distance = _find_nearest_geoms(frame, floor_point, frame.sun, occluders)[0]
        floor_light *= jnp.where(jnp.isinf(occluder_distance), 1, 0.65)
    return RayHits(distance, color, floor_distance, floor_light)


def shade_rays(
    frame: Frame, ray: Vector, hits: RayHits, x: Coordinates, y: Coordinates
) -> jax.Array:
    """Returns the [3, len(y) × len(x)] colors, in [0, 1], of the rays through a coordinate grid."""
    scene, params, _, noise, camera, _ = frame
    backdrop = jnp.clip(_SKY_COLOR + params["sky_colour"], 0, 1)[:, None] * (1 - 0.6 * ray[2] ** 2)
    if scene.floor:
        floor = jnp.clip(_FLOOR_COLOR + params["floor_colour"], 0, 1)[:, None] * hits.floor_light
        # Fog hides the distant squares, which would alias.
        visibility = jnp.minimum(2 * camera.distance / hits.floor_distance, 0.95) ** 2
        backdrop += visibility * (floor - backdrop)
    if is_set(params["background"]):
        backdrop += params["background"] * (_compute_waves(noise, x, y) - backdrop)
    colors = jnp.where(hits.geom_distance < hits.floor_distance, hits.geom_color, backdrop)
    return jnp.clip(params["light"] * colors, 0, 1)


def make_camera(view: View, params: Params) -> Camera:
    """Returns the camera of `view`, moved by the camera factors."""
    yaw = math.radians(view.azimuth) + params["camera_yaw"]
    pitch = math.radians(view.elevation) - params["camera_pitch"]
    right = jnp.array([jnp.sin(yaw), -jnp.cos(yaw), 0])
    cos_pitch = jnp.cos(pitch)
    forward = jnp.array([cos_pitch * jnp.cos(yaw), cos_pitch * jnp.sin(yaw), jnp.sin(pitch)])
    distance = view.distance * params["camera_distance"]
    axes = jnp.stack([right, jnp.cross(right, forward), forward])
    return Camera(jnp.array(view.target) - distance * forward, axes, distance)


def group_geoms(scene: Scene) -> dict[str, list[int]]:
    """Maps each shape name in `scene`, in sorted order, to the indices of its geoms."""
    names = sorted(set(scene.shapes))
    return {name: [i for i, shape in enumerate(scene.shapes) if shape == name] for name in names}


def _add_distractors(frame: Frame) -> Frame:
    """Appends `MAX_DISTRACTORS` spheres. The unused ones are behind the camera."""
    scene, params, pose, noise, camera, _ = frame
    frequency, phase, color = noise.paths
    amplitude = np.array([0.3, 0.3, 0.1], np.float32)  # In camera distances.
    offsets = jnp.sin(0.15 * frequency * noise.time + math.pi * phase) * amplitude
    depths = jnp.where(np.arange(MAX_DISTRACTORS) < params["distractors"], 0.85, -1e3)
    positions = camera.position + camera.distance * offsets.at[:, 2].add(depths) @ camera.axes
    sizes = jnp.full((MAX_DISTRACTORS, 3), 0.035 * camera.distance)
    rotations = jnp.broadcast_to(jnp.eye(3), (MAX_DISTRACTORS, 3, 3))
    scene = scene._replace(
        shapes=list(scene.shapes) + ["sphere"] * MAX_DISTRACTORS,
        sizes=jnp.concatenate([scene.sizes, sizes]),
        colours=jnp.concatenate([scene.colours, 0.5 + 0.5 * color]),
    )
    positions = jnp.concatenate([pose.positions, positions])
    rotations = jnp.concatenate([pose.rotations, rotations])
    return frame._replace(scene=scene, pose=Pose(positions, rotations, pose.origin))


def _find_nearest_geoms(
    frame: Frame, origin: Vector, ray: Vector, subset: GeomSubset | None
) -> tuple[jax.Array, ...]:
    """Returns the nearest geom's distance, cosine of incidence of the sun and index, as [rays]."""

    def intersect_geom(shape_name: str, nearest: tuple, index: jax.Array) -> tuple[tuple, None]:
        axes, position = frame.pose.rotations[index].T, frame.pose.positions[index]
        local_origin, local_ray, local_sun = (
            [compute_dot([*axis], vector) for axis in axes]
            for vector in (advance_ray(origin, [*position], -1), ray, frame.sun)
        )
        size = jnp.asarray(frame.scene.sizes)[index]
        distance, normal = ray_casting.SHAPES[shape_name](size, local_origin, local_ray)
        hit = distance, compute_dot(normal, local_sun), index
        is_nearer = distance < nearest[0]
        return tuple(jnp.where(is_nearer, *pair) for pair in zip(hit, nearest, strict=True)), None

    shape = jnp.broadcast_shapes(jnp.shape(origin[0]), jnp.shape(ray[0]))
    nearest = jnp.full(shape, jnp.inf), jnp.zeros(shape), jnp.zeros(shape, jnp.int32)
    for shape_name, indices in group_geoms(frame.scene).items():
        body = functools.partial(intersect_geom, shape_name)
        if subset is None:
            nearest = jax.lax.scan(body, nearest, jnp.array(indices))[0]
        elif shape_name in subset:
            nearest = _scan_prefix(body, nearest, *subset[shape_name])
    return nearest


def _scan_prefix(body: Callable, carry: tuple, values: jax.Array, count: jax.Array) -> tuple:
    """Returns the final carry of `lax.scan` over `values[:count]`, for a traced `count`."""
    return jax.lax.fori_loop(0, count, lambda i, carry: body(carry, values[i])[0], carry)


def _intersect_floor(floor: Floor, pose: Pose, origin: Vector, ray: Vector) -> tuple:
    """Returns the floor's [rays] distance and brightness. It is invisible from below."""
    is_hit = (ray[2] < -1e-6) & (origin[2] > floor.height)
    distance = (floor.height - origin[2]) / jnp.minimum(ray[2], -1e-6)
    index_sum = jnp.int32(0)
    for axis, x in enumerate(advance_ray(origin, ray, distance)[:2]):
        is_hit &= jnp.abs(x - floor.centre[axis]) <= floor.reach[axis]
        index_sum += jnp.int32(jnp.floor((x + pose.origin[axis] % (2 * floor.tile)) / floor.tile))
    return jnp.where(is_hit, distance, jnp.inf), jnp.where(index_sum & 1, 1.0, 0.7)


def _compute_waves(noise: VisualNoise, x: Coordinates, y: Coordinates) -> jax.Array:
    """Returns the [3, rays] background. Expanding sin(a + b) avoids one sine per ray."""
    x_frequency, y_frequency, time_frequency, phase = noise.waves[..., None, None]
    a = 5 * x_frequency * x + 0.3 * time_frequency * noise.time + math.pi * phase
    b = 5 * y_frequency * y[:, None]
    waves = jnp.sin(a) * jnp.cos(b) + jnp.cos(a) * jnp.sin(b)
    return 0.5 + 0.5 * waves.mean(axis=0).reshape(3, -1)
