import jax
import mujoco
import numpy as np
import pytest

from nsbench.envs.rendering.ray_casting import SHAPES


@pytest.mark.parametrize("shape", ["sphere", "capsule", "ellipsoid", "cylinder", "box"])
def test_intersection_matches_mujoco(shape):
    rng, size = np.random.default_rng(0), np.array([0.3, 0.5, 0.2])
    origins = rng.normal(size=(500, 3))
    origins *= 2 / np.linalg.norm(origins, axis=1, keepdims=True)
    rays = rng.normal(size=(500, 3)) * 0.3 - origins
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    origins[:3], rays[:3] = 2 * np.eye(3) + 0.05, -np.eye(3)  # Parallel to the axes.
    rays[3] *= -1  # It points away from the geom.
    geom_type = getattr(mujoco.mjtGeom, f"mjGEOM_{shape.upper()}")
    expected_distances, expected_normals = np.zeros(500), np.zeros((500, 3))
    for i in range(500):
        expected_distances[i] = mujoco.mju_rayGeom(
            np.zeros(3),
            np.eye(3).ravel(),
            size,
            origins[i],
            rays[i],
            geom_type,
            expected_normals[i],
        )
    distances, normals = jax.jit(SHAPES[shape])(size, [*origins.T], [*rays.T])
    is_hit = expected_distances >= 0
    assert 100 < is_hit.sum() < 450
    np.testing.assert_allclose(distances, np.where(is_hit, expected_distances, np.inf), atol=1e-3)
    np.testing.assert_allclose(np.transpose(normals)[is_hit], expected_normals[is_hit], atol=5e-3)
