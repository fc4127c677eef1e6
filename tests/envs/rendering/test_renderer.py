import jax
import mujoco
import numpy as np
import pytest

import nsbench
from nsbench.envs.factors import visual
from nsbench.envs.rendering.mujoco_scene import list_visible_geoms
from nsbench.envs.rendering.renderer import VisualNoise, render_scene

SIZE = 64


def render_mujoco_silhouette(model, qpos, view):
    """Returns the [SIZE, SIZE] mask of visible geoms, from MuJoCo's camera and ray casting."""
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_forward(model, data)
    camera, scene = mujoco.MjvCamera(), mujoco.MjvScene(model, 100)
    camera.lookat, camera.distance, camera.azimuth, camera.elevation = view
    mujoco.mjv_updateCamera(model, data, camera, scene)
    position, forward, up = np.zeros((3, 3))
    mujoco.mjv_cameraInModel(position, forward, up, scene)
    offsets, right = (
        np.tan(np.pi / 8) * (2 * np.arange(SIZE) + 1 - SIZE) / SIZE,
        np.cross(forward, up),
    )
    geoms = np.zeros((SIZE, SIZE, 1), np.int32)
    for row, column in np.ndindex(SIZE, SIZE):
        ray = forward + offsets[column] * right - offsets[row] * up
        mujoco.mj_ray(model, data, position, ray, None, True, -1, geoms[row, column])
    return np.isin(geoms[..., 0], list_visible_geoms(model))


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("pusher", "mujoco"),
        pytest.param("hopper", "mjx", marks=pytest.mark.long),
        pytest.param("brax/hopper", "mjx", marks=pytest.mark.long),
    ],
)
def test_render_scene_matches_the_silhouette_from_mujoco(name, engine):
    env = nsbench.make_env(name, engine)
    task, scene = env.task, env.task.scene()
    colors = {"body_colour": np.ones(3), "floor_colour": -np.ones(3), "sky_colour": -np.ones(3)}
    params = visual.get_default_params() | colors

    @jax.jit
    def render_last_state(actions):
        key = jax.random.key(0)
        state = jax.lax.scan(env.step, env.init(key)[0], actions)[0].task
        pose, noise = task.get_pose(state), VisualNoise.sample(key)
        qpos = (state.pipeline_state if "brax" in name else state.physics).qpos
        return qpos, render_scene(scene, params, pose, noise, (SIZE, SIZE), 1)[..., 0] > 0

    qpos, mask = jax.device_get(render_last_state(np.full((10, env.spec.action_size), 0.5)))
    expected = render_mujoco_silhouette(task.model, qpos, scene.view)
    assert expected.sum() > 50 and (mask & expected).sum() / (mask | expected).sum() > 0.98
