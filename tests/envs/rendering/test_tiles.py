import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import nsbench
from nsbench.envs.factors import visual
from nsbench.envs.rendering import ray_casting, renderer
from nsbench.envs.rendering.tiles import render_tiled

SHAPE, SAMPLES = (100, 170), 2  # Neither side is a multiple of the tile size.
NOISE = renderer.VisualNoise(
    waves=np.random.default_rng(1).uniform(-1, 1, (4, 2, 3)),
    paths=np.random.default_rng(2).uniform(-1, 1, (3, visual.MAX_DISTRACTORS, 3)),
    time=0,
)


def render_without_culling(scene, params, pose, noise):
    """Tests every ray against every geom, for visibility and for shadows."""
    y, x = (renderer.get_sample_coordinates(size, SHAPE[0], SAMPLES) for size in SHAPE)
    camera = renderer.make_camera(scene.view, params)
    ray = renderer.get_ray_directions(camera, x, y[:, None])
    frame = renderer.make_frame(scene, params, pose, noise, camera)
    all_geoms = {
        name: (jnp.array(indices), len(indices))
        for name, indices in renderer.group_geoms(frame.scene).items()
    }
    colors = renderer.shade_rays(frame, ray, renderer.trace_rays(frame, ray, None, all_geoms), x, y)
    colors = colors.reshape(3, SHAPE[0], SAMPLES, SHAPE[1], SAMPLES).mean(axis=(2, 4))
    return renderer.quantize_colors(colors).transpose(1, 2, 0)


@pytest.mark.parametrize("floor", [nsbench.Floor(-0.2), None])
def test_render_tiled_matches_rendering_without_culling(floor):
    rng, shapes = np.random.default_rng(0), [*ray_casting.SHAPES] * 2
    sizes, colors = np.float32(rng.uniform(0.05, 0.5, (2, len(shapes), 3)))
    scene = nsbench.Scene(shapes, sizes, 2 * colors, floor, nsbench.View((0, 0, 0.5), 3))

    @jax.jit
    def render_both(factors, pose, noise):
        params = visual.get_default_params() | factors
        tiled = render_tiled(scene, params, pose, noise, SHAPE, SAMPLES)
        return tiled, render_without_culling(scene, params, pose, noise)

    # At a distance of 0.3, some geoms and shadows are behind the camera or cross its plane.
    for camera_distance in (0.3, 0.3, 0.5, 1.0, 1.0, 2.0):
        factors = {name: rng.uniform(-3, 3) for name in ("camera_yaw", "light_angle")}
        factors |= {"camera_distance": camera_distance, "background": 0.3, "distractors": 3}
        positions = rng.uniform([-1.5, -1.5, -0.3], 1.5, (len(shapes), 3))
        rotations = Rotation.from_quat(rng.normal(size=(len(shapes), 4))).as_matrix()
        pose = nsbench.Pose(positions, rotations, rng.random(2))
        tiled, expected = jax.device_get(render_both(factors, pose, NOISE))
        # Rounding can move a ray across an edge, but only in isolated pixels.
        assert (np.abs(np.int32(tiled) - expected).max(axis=-1) > 1).sum() <= 3


def test_render_tiled_draws_the_shadow_of_a_geom_outside_the_image():
    view = nsbench.View((0, 0, 0), 2, elevation=-80)
    scene = nsbench.Scene(["sphere"], np.full((1, 3), 0.3), np.ones((1, 3)), nsbench.Floor(), view)
    params = visual.get_default_params()

    @jax.jit
    def render_both(noise):
        pose = nsbench.Pose.of_ball(jnp.zeros(2))
        sun = renderer.make_frame(scene, params, pose, noise, camera=None).sun
        pose = pose._replace(positions=10 * jnp.array([sun]))  # The shadow is at the center.
        tiled = render_tiled(scene, params, pose, noise, SHAPE, 1)
        return tiled, renderer.render_scene(scene, params, pose, noise, SHAPE, 1)

    shadowed, lit = jax.device_get(render_both(NOISE))
    darkening = np.int32(lit[..., 2]) - shadowed[..., 2]
    assert darkening[45:55, 80:90].min() > 15 and np.abs(darkening[:10]).mean() < 0.1
