"""Renders large images in tiles. Each tile tests only the geoms whose bounding boxes overlap it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.rendering import renderer
from nsbench.envs.rendering.renderer import Camera, GeomSubset, ImageShape, VisualNoise
from nsbench.envs.scene import Pose, Scene
from nsbench.envs.task import Params

_TILE_SHAPE = 32, 32  # In pixels. The rays of a tile fit in the CPU cache.
_CORNER_SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)), np.float32)
_BOX_MARGIN = 1.01  # Covers the float32 rounding of the intersection tests.

# By shape name, the matrix that maps MuJoCo's geom size to the half extents of its bounding box.
_SIZE_TO_EXTENTS = {
    "sphere": [[1, 0, 0], [1, 0, 0], [1, 0, 0]],
    "capsule": [[1, 0, 0], [1, 0, 0], [1, 1, 0]],
    "cylinder": [[1, 0, 0], [1, 0, 0], [0, 1, 0]],
    "ellipsoid": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "box": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
}


def render_tiled(
    scene: Scene, params: Params, pose: Pose, noise: VisualNoise, shape: ImageShape, samples: int
) -> jax.Array:
    """Returns the image of `render_scene` for the same arguments, with shadows on the floor."""
    height, width = shape
    tile_height, tile_width = _TILE_SHAPE
    tile_y = _split_coordinates(height, height, samples, tile_height)
    tile_x = _split_coordinates(width, height, samples, tile_width)

    camera = renderer.make_camera(scene.view, params)
    frame = renderer.make_frame(scene, params, pose, noise, camera)

    def select_geoms(corners: jax.Array) -> GeomSubset:
        return _to_subsets(frame.scene, _find_overlaps(camera, corners, tile_x, tile_y))

    corners = _get_box_corners(frame.scene, frame.pose)
    visible_geoms, occluders = select_geoms(corners), None
    if scene.floor:
        sun = jnp.array(frame.sun)
        occluders = select_geoms(corners - (corners[..., 2:] - scene.floor.height) / sun[2] * sun)

    # One coordinate per ray. XLA does not vectorize the flattened broadcast of `x` and `y`.
    ray_x = jnp.asarray(np.tile(tile_x, tile_y.shape[1]))
    ray_y = jnp.asarray(np.repeat(tile_y, tile_x.shape[1], axis=1))

    def render_tile(arguments: tuple) -> jax.Array:
        row, column, *subsets = arguments
        ray = renderer.get_ray_directions(camera, ray_x[column], ray_y[row])
        trace = functools.partial(renderer.trace_rays, frame, ray)
        geom_count = sum(count for subset in subsets for _, count in (subset or {}).values())
        hits = jax.lax.cond(geom_count > 0, lambda: trace(*subsets), lambda: trace({}))
        x, y = jnp.asarray(tile_x)[column], jnp.asarray(tile_y)[row]
        colors = renderer.shade_rays(frame, ray, hits, x, y)
        colors = colors.reshape(3, samples, tile_height, samples, tile_width)
        # XLA vectorizes this sum on a CPU, but not a reduction over the two axes.
        total = sum(colors[:, i, :, j] for i, j in np.ndindex(samples, samples))
        return renderer.quantize_colors(jnp.asarray(total) / samples**2)

    rows, columns = np.indices((len(tile_y), len(tile_x))).reshape(2, -1)
    tiles = jax.lax.map(render_tile, (rows, columns, visible_geoms, occluders))
    tiles = tiles.reshape(len(tile_y), len(tile_x), 3, tile_height, tile_width)
    image = tiles.transpose(0, 3, 1, 4, 2).reshape(len(tile_y) * tile_height, -1, 3)
    return image[:height, :width]


def _split_coordinates(size: int, height: int, samples: int, tile_size: int) -> np.ndarray:
    """Returns [tiles, samples × tile_size] coordinates along an axis, padded to full tiles."""
    coordinates = renderer.get_sample_coordinates(size, height, samples)
    coordinates = np.pad(coordinates, (0, -size % tile_size * samples), mode="edge")
    by_sample = coordinates.reshape(-1, tile_size, samples).swapaxes(1, 2)
    return by_sample.reshape(-1, samples * tile_size)


def _get_box_corners(scene: Scene, pose: Pose) -> jax.Array:
    """Returns the [geoms, 8, 3] corners of each geom's oriented bounding box."""
    matrices = np.array([_SIZE_TO_EXTENTS[name] for name in scene.shapes], np.float32)
    extents = _BOX_MARGIN * jnp.einsum("gij,gj->gi", matrices, scene.sizes)
    offsets = jnp.einsum("gij,gcj->gci", pose.rotations, extents[:, None] * _CORNER_SIGNS)
    return pose.positions[:, None] + offsets


def _find_overlaps(
    camera: Camera, corners: jax.Array, tile_x: np.ndarray, tile_y: np.ndarray
) -> jax.Array:
    """Returns a [tiles, geoms] mask, false where the hull of `corners` misses a tile's frustum."""
    right, up, depth = jnp.einsum("ij,gcj->igc", camera.axes, corners - camera.position)

    def overlaps_axis(offset: jax.Array, coordinates: np.ndarray) -> jax.Array:
        # These half-space tests do not divide by the depth, so they hold behind the camera too.
        slopes = renderer.TAN_HALF_FOV * coordinates[..., None, None]
        above_min = (offset >= slopes.min(axis=1) * depth).any(axis=-1)
        return above_min & (offset <= slopes.max(axis=1) * depth).any(axis=-1)

    overlaps = overlaps_axis(-up, tile_y)[:, None] & overlaps_axis(right, tile_x)
    return overlaps.reshape(-1, len(corners)) & (depth > 0).any(axis=-1)


def _to_subsets(scene: Scene, selected: jax.Array) -> GeomSubset:
    """Converts a [tiles, geoms] mask to a `GeomSubset` with a leading axis of tiles."""
    subsets = {}
    for name, indices in renderer.group_geoms(scene).items():
        mask = selected[:, np.array(indices)]
        order = jnp.argsort(~mask, stable=True)
        subsets[name] = jnp.array(indices)[order], mask.sum(axis=1)
    return subsets
