"""Intersects rays with a geom, in the geom's local frame.

A vector is a list of three arrays of shape [rays], so that a CPU vectorizes over the rays. Each
`intersect_*` function takes MuJoCo's [3] geom size, the rays' origins and their unit directions.
It returns the distances, which are inf for a miss, and the unit normals.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Vector = Sequence[Any]
Hit = tuple[jax.Array, Vector]

_EPSILON = 1e-12


def compute_dot(a: Vector, b: Vector) -> jax.Array:
    """Returns the dot product for each ray."""
    return sum(x * y for x, y in zip(a, b, strict=True))  # type: ignore[return-value]


def advance_ray(origin: Vector, ray: Vector, distance: jax.Array | float) -> Vector:
    """Returns origin + distance · ray."""
    return [x + distance * d for x, d in zip(origin, ray, strict=True)]


def normalize_vector(vector: Vector) -> Vector:
    """Returns `vector` with unit length."""
    scale = jax.lax.rsqrt(compute_dot(vector, vector) + _EPSILON)
    return [x * scale for x in vector]


def intersect_capsule(size: jax.Array, origin: Vector, ray: Vector) -> Hit:
    """Intersects the sphere on the capsule's axis that is nearest to the hit on its cylinder."""
    middle, half_chord, _ = _find_chord(size[0], origin[:2], ray[:2])
    height = jnp.clip(origin[2] + (middle - half_chord) * ray[2], -size[1], size[1])
    return intersect_sphere(size, [*origin[:2], origin[2] - height], ray)


def intersect_sphere(size: jax.Array, origin: Vector, ray: Vector) -> Hit:
    middle, half_chord, is_hit = _find_chord(size[0], origin, ray)
    distance = middle - half_chord
    return _mask_misses(distance, is_hit), [x / size[0] for x in advance_ray(origin, ray, distance)]


def intersect_ellipsoid(size: jax.Array, origin: Vector, ray: Vector) -> Hit:
    def divide_by_size(vector: Vector) -> Vector:
        return [x / size[i] for i, x in enumerate(vector)]

    distance, normal = intersect_sphere(jnp.ones(1), divide_by_size(origin), divide_by_size(ray))
    return distance, normalize_vector(divide_by_size(normal))


def intersect_cylinder(size: jax.Array, origin: Vector, ray: Vector) -> Hit:
    middle, half_chord, is_hit = _find_chord(size[0], origin[:2], ray[:2])
    z_entry, z_exit = _intersect_slab(size[1], origin[2], ray[2])
    is_side, distance = middle - half_chord > z_entry, jnp.maximum(middle - half_chord, z_entry)
    normal = [is_side * x / size[0] for x in advance_ray(origin[:2], ray[:2], distance)]
    is_hit &= distance <= jnp.minimum(middle + half_chord, z_exit)
    return _mask_misses(distance, is_hit), [*normal, ~is_side * -jnp.sign(ray[2])]


def intersect_box(size: jax.Array, origin: Vector, ray: Vector) -> Hit:
    slabs = [_intersect_slab(size[i], origin[i], ray[i]) for i in range(3)]
    (x, x_exit), (y, y_exit), (z, z_exit) = slabs
    distance = jnp.maximum(jnp.maximum(x, y), z)
    on_x, on_y = x >= jnp.maximum(y, z), y >= z
    faces = on_x, ~on_x & on_y, ~on_x & ~on_y
    is_hit = distance <= jnp.minimum(jnp.minimum(x_exit, y_exit), z_exit)
    return _mask_misses(distance, is_hit), [x * -jnp.sign(ray[i]) for i, x in enumerate(faces)]


SHAPES: dict[str, Callable[[jax.Array, Vector, Vector], Hit]] = {
    "sphere": intersect_sphere,
    "capsule": intersect_capsule,
    "ellipsoid": intersect_ellipsoid,
    "cylinder": intersect_cylinder,
    "box": intersect_box,
}


def _find_chord(radius: jax.Array, origin: Vector, ray: Vector) -> tuple[jax.Array, ...]:
    """Intersects a sphere or a circle.

    Returns:
      The distance to the chord's midpoint, half the chord's length, and whether the chord exists.
    """
    inverse_square_norm = 1 / (compute_dot(ray, ray) + _EPSILON)
    middle = -compute_dot(origin, ray) * inverse_square_norm
    midpoint = advance_ray(origin, ray, middle)
    discriminant = radius**2 - compute_dot(midpoint, midpoint)
    return middle, jnp.sqrt(jnp.maximum(discriminant, 0) * inverse_square_norm), discriminant > 0


def _intersect_slab(extent: jax.Array, origin: jax.Array, ray: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the distances at which one coordinate enters and exits [-extent, extent]."""
    inverse = 1 / jnp.where(jnp.abs(ray) < _EPSILON, _EPSILON, ray)
    middle, half_length = -origin * inverse, extent * jnp.abs(inverse)
    return middle - half_length, middle + half_length


def _mask_misses(distance: jax.Array, is_hit: jax.Array) -> jax.Array:
    """Replaces the distance with inf for a miss, and for a hit behind the ray's origin."""
    return jnp.where(is_hit & (distance > 0), distance, jnp.inf)
