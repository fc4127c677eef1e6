"""Extracts what an image needs from an environment's state, and renders it afterwards."""

import collections
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nsbench.environment import Environment, unwrap_env
from nsbench.envs.factors import visual
from nsbench.envs.lsmdp import LSMDP, find_env_state
from nsbench.envs.rendering.pixel_wrapper import PixelState
from nsbench.envs.rendering.renderer import VisualNoise
from nsbench.envs.rendering.tiles import render_tiled
from nsbench.envs.scene import Pose
from nsbench.envs.task import Params
from nsbench.errors import UsageError
from nsbench.runtime import hardware
from nsbench.runtime.compilation import CompiledFunction

_SUPERSAMPLING = 2  # Rays along each side of a pixel.
_PREFETCH_COUNT = 2  # Images that XLA renders while the caller processes an earlier one.


class SceneState(NamedTuple):
    """The inputs of one image."""

    visual_params: Params  # Only those that the context sets.
    pose: Pose
    noise: VisualNoise


class VideoCamera:
    """The camera of an environment's task.

    Raises:
      UsageError: if the environment cannot be rendered.
    """

    def __init__(self, env: Environment) -> None:
        env = unwrap_env(env)
        if not isinstance(env, LSMDP):
            raise UsageError("the environment is not built from a scenario.")
        self._task, self._scene = env.task, env.task.scene()

    def get_scene_state(self, state: Any) -> SceneState:
        """Returns the image inputs from an environment's `state`, which may include wrappers."""
        env_state = find_env_state(state)
        pose = self._task.get_pose(env_state.task)
        if not isinstance(env_state.task, PixelState):
            return SceneState({}, pose, VisualNoise.sample(jax.random.key(0)))
        visual_names = visual.get_default_params()
        params = {name: x for name, x in env_state.params.items() if name in visual_names}
        return SceneState(params, pose, env_state.task.visual_noise)

    def compile_renderer(
        self, state_shapes: SceneState, shape: tuple[int, int]
    ) -> CompiledFunction:
        """Compiles the function from a `SceneState` to a [*shape, 3] uint8 image."""

        def render_image(state: SceneState) -> jax.Array:
            params = visual.get_default_params() | state.visual_params
            return render_tiled(self._scene, params, state.pose, state.noise, shape, _SUPERSAMPLING)

        # The loops over a tile's geoms have data-dependent trip counts, which would stall a GPU.
        renderer = CompiledFunction(render_image, "cpu", True, state_shapes)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state_shapes)
        renderer(hardware.get_cpu(), zeros)  # The first call compiles.
        return renderer


def render_images(
    renderer: CompiledFunction, states: SceneState, steps: range
) -> Iterator[np.ndarray]:
    """Yields the image for each of `steps`, which index the rows of `states`."""
    pending: collections.deque[jax.Array] = collections.deque()
    for step in steps:
        state = jax.tree.map(operator.itemgetter(step), states)
        pending.append(renderer(hardware.get_cpu(), state))
        if len(pending) > _PREFETCH_COUNT:
            yield np.asarray(pending.popleft())
    yield from map(np.asarray, pending)
