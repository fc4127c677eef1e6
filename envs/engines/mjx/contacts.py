"""Two MJX colliders that find the same contacts as the C engine."""

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.engines.mjx.quiet_import import GeomInfo, collision_primitive, math, mjx
from nsbench.envs.engines.mjx.small_linalg import compute_cross, compute_dot

_SEARCH_POINTS, _SEARCH_ROUNDS = 16, 5  # They resolve 1e-6 of a capsule's length.
_NO_CONTACT_DISTANCE = 1e6


@collision_primitive.collider(ncon=2)
def _collide_plane_capsule(plane: GeomInfo, capsule: GeomInfo) -> tuple[jax.Array, ...]:
    """Returns one contact at each end, with the friction pyramid aligned with the capsule's axis.

    MJX does not align it if the capsule is within 30° of the plane's normal, as Ant's legs often
    are. That would change a third of Ant's steps, by up to 3 rad/s.
    """
    normal, axis, (radius, half_length, _) = plane.mat[:, 2], capsule.mat[:, 2], capsule.size
    ends = capsule.pos + np.array([[1], [-1]]) * half_length * axis
    distances = compute_dot(ends - plane.pos, normal) - radius
    positions = ends - normal * (radius + distances[:, None] / 2)
    tangent = axis - normal * compute_dot(normal, axis)
    length = jnp.sqrt(compute_dot(tangent, tangent))
    default_tangent = jnp.where(jnp.abs(normal[1]) < 0.5, np.eye(3)[1], np.eye(3)[2])
    tangent = jnp.where(length > 1e-6, tangent / jnp.maximum(length, 1e-6), default_tangent)
    frame = jnp.stack([normal, tangent, compute_cross(normal, tangent)])
    return distances, positions, jnp.broadcast_to(frame, (2, 3, 3))


@collision_primitive.collider(ncon=2)
def _collide_capsule_cylinder(capsule: GeomInfo, cylinder: GeomInfo) -> tuple[jax.Array, ...]:
    """Returns one contact, where the capsule's axis is nearest to the cylinder.

    MJX finds two by an inexact gradient descent, which causes errors of up to 1 m/s on Pusher.
    """
    center = cylinder.mat.T @ (capsule.pos - cylinder.pos)
    half_axis = cylinder.mat.T @ capsule.mat[:, 2] * capsule.size[1]

    def compute_distance(t: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the signed distance of the axis at t in [-1, 1], and its spatial gradient."""
        point = center + t * half_axis
        radius = jnp.maximum(jnp.linalg.norm(point[:2]), 1e-12)
        excess = jnp.stack([radius, jnp.abs(point[2])]) - cylinder.size[:2]
        outside = jnp.linalg.norm(jnp.maximum(excess, 0))
        weights = jnp.where(
            outside > 0,
            jnp.maximum(excess, 0) / jnp.maximum(outside, 1e-12),
            jnp.arange(2) == jnp.argmax(excess),
        )
        normal = jnp.append(weights[0] * point[:2] / radius, jnp.copysign(weights[1], point[2]))
        return outside + jnp.minimum(excess.max(), 0), normal

    # The distance is convex in t, so its slope changes sign once.
    def narrow_interval(low: jax.Array, width: jax.Array) -> tuple[jax.Array, None]:
        normal = jax.vmap(compute_distance)(low + width * np.arange(1, _SEARCH_POINTS))[1]
        return low + width * jnp.sum(jnp.sum(normal * half_axis, axis=1) < 0), None

    widths = jnp.float32(2 / _SEARCH_POINTS ** np.arange(1, _SEARCH_ROUNDS + 1))
    t = jax.lax.scan(narrow_interval, jnp.float32(-1), widths)[0] + widths[-1] / 2
    distance, normal = compute_distance(t)
    distance -= capsule.size[0]
    position = center + t * half_axis - normal * (capsule.size[0] + distance / 2)
    # `mjx.make_data` allocates two contacts for this pair of types, so the second is inactive.
    return (
        jnp.stack([distance, _NO_CONTACT_DISTANCE]),
        jnp.broadcast_to(cylinder.pos + cylinder.mat @ position, (2, 3)),
        jnp.broadcast_to(math.make_frame(-cylinder.mat @ normal), (2, 3, 3)),
    )


COLLIDERS = {
    (mjx.GeomType.PLANE, mjx.GeomType.CAPSULE): _collide_plane_capsule,
    (mjx.GeomType.CAPSULE, mjx.GeomType.CYLINDER): _collide_capsule_cylinder,
}
