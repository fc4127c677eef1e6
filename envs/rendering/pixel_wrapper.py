"""A task wrapper that replaces the observation with rendered images."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.environment import Spec
from nsbench.envs.factors import visual
from nsbench.envs.rendering.renderer import VisualNoise, render_scene
from nsbench.envs.scene import Pose
from nsbench.envs.task import Outcome, Params, Task, TaskWrapper, is_set
from nsbench.errors import UsageError
from nsbench.settings import Settings, setting
from nsbench.utils.pytrees import declare_format_1_fields
from nsbench.utils.random_keys import KEY_OFFSET

# The model fields that rendering reads from the unmodified model.
_KINEMATIC_FIELDS = ("body_pos", "body_quat", "jnt_pos", "jnt_axis", "qpos0")
_GEOM_FIELDS = ("geom_pos", "geom_quat", "geom_size", "geom_rgba", "mat_rgba")
_NOISE_KEY = KEY_OFFSET + 2  # `LSMDP` folds the two preceding values into the same key.


@dataclasses.dataclass(frozen=True)
class PixelOptions(Settings):
    """The scenario's table `pixels`."""

    size: int = setting(64, low=8, high=512)
    frames: int = setting(3, low=1, high=16)
    samples: int = setting(1, low=1, high=4)  # Rays along each side of a pixel.


@declare_format_1_fields(visual_noise="weather")
class PixelState(NamedTuple):
    task: Any
    visual_noise: VisualNoise
    frames: jax.Array  # [size, size, 3 × frames] uint8, with the newest last.


class PixelWrapper(TaskWrapper):
    """Observes the latest frames as a [size, size, 3 × frames] array of multiples of 1/255."""

    def __init__(self, task: Task, options: PixelOptions) -> None:
        super().__init__(task)
        self._options, self._scene = options, task.scene()
        spec, frames = task.spec, options.frames
        shape = options.size, options.size, 3 * frames
        self.spec = Spec(shape, spec.action_size, spec.horizon, spec.discrete, frames=frames)
        self.params = task.params | visual.get_default_params()
        self.parts = {kind: parts for kind, parts in task.parts.items() if kind != "sensor"}
        self.lacks = task.lacks if self._scene.floor else [*task.lacks, "floor_colour"]

    def prepare(self, params: Params) -> Params:
        for name in _KINEMATIC_FIELDS + _GEOM_FIELDS:
            if is_set(params.get(name)):
                raise UsageError(f"a factor sets {name}, but pixels show only its default value.")
        return self.task.prepare(params)

    def reset(self, params: Params, key: jax.Array) -> tuple[PixelState, jax.Array]:
        task_state, _ = self.task.reset(params, key)
        noise = VisualNoise.sample(jax.random.fold_in(key, _NOISE_KEY))
        frames = jnp.tile(self._render_frame(params, task_state, noise), self._options.frames)
        return PixelState(task_state, noise, frames), frames / 255

    def step(
        self, params: Params, state: PixelState, action: jax.Array, key: jax.Array
    ) -> tuple[PixelState, Outcome]:
        task_state, outcome = self.task.step(params, state.task, action, key)
        noise = state.visual_noise._replace(time=state.visual_noise.time + 1)
        frames = jnp.dstack([state.frames[..., 3:], self._render_frame(params, task_state, noise)])
        diverged = outcome.diverged | ~jnp.isfinite(outcome.obs).all()  # uint8 frames hide NaNs.
        outcome = outcome._replace(obs=frames / 255, diverged=diverged)
        return PixelState(task_state, noise, frames), outcome

    def get_pose(self, state: PixelState) -> Pose:
        return self.task.get_pose(state.task)

    def _render_frame(self, params: Params, task_state: Any, noise: VisualNoise) -> jax.Array:
        pose, shape = self.task.get_pose(task_state), (self._options.size, self._options.size)
        return render_scene(self._scene, params, pose, noise, shape, self._options.samples)
