"""The base class of the tasks that have a MuJoCo model."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.actuators import ActuatorScaler, get_enabled_mask
from nsbench.envs.engines.c_engine import CEngine
from nsbench.envs.engines.engine import Engine
from nsbench.envs.engines.parts import find_ineffective_factors, find_movable_axes, get_model_parts
from nsbench.envs.engines.plane import check_plane
from nsbench.envs.engines.terminal_speed import SpeedLimiter
from nsbench.envs.factors.base import FACTORS
from nsbench.envs.rendering import mujoco_scene
from nsbench.envs.scene import Pose, Scene, View
from nsbench.envs.task import Params, Task, is_set
from nsbench.errors import UsageError
from nsbench.utils.validation import require_real


class ModelTask(Task):
    """A task whose parameters are the fields of a MuJoCo model, so it has the physical factors.

    Attributes:
      horizon: the maximum number of steps in an episode.
      plane: the number of leading `qpos` entries that are positions on an unbounded, level ground.
        They are reset to 0 after each step, since float32 cannot resolve a step at 100 m.
      limbs: named groups of joints, which a factor can take as one part.
      props: bodies that do not belong to the robot. A factor acts on one only if it names it.
      markers: bodies that only mark a position. No factor acts on them.
      carrier: the body that carries a payload that names no part. By default it is the first.
      view: the camera. By default it shows the whole model.
      terminal_speed: in m/s along each axis. Wind and a slope do not accelerate the robot above it.
      braked_wind: the wind along x, in N, that the default friction brakes with no terminal speed.
      divergence_speed: in m/s. If a factor sets the masses, a faster robot counts as diverged:
        strong motors on light limbs make the Euler integrator create momentum.
      rewards_height: whether an upward wind, which would make the reward unbounded, is rejected.
    """

    horizon: ClassVar[int] = 1000
    plane: ClassVar[int] = 0
    limbs: ClassVar[Mapping[str, Sequence[str]]] = {}
    props: ClassVar[Sequence[str]] = ()
    markers: ClassVar[Sequence[str]] = ()
    carrier: ClassVar[str | None] = None
    view: ClassVar[View | None] = None
    terminal_speed: ClassVar[float] = 10.0
    braked_wind: ClassVar[float] = 0.0
    divergence_speed: ClassVar[float | None] = None
    rewards_height: ClassVar[bool] = False

    def set_model(self, model: mujoco.MjModel) -> None:
        """Sets `model`, and derives its parts and the factors that have no effect on it."""
        check_plane(model, self.plane)
        self.model = model
        self.parts = get_model_parts(model, self.limbs, self.props, self.markers, self.carrier)
        self.actuator_scaler = ActuatorScaler(model)
        terminal_speed = require_real("terminal_speed", self.terminal_speed, 0)
        self.speed_limiter = SpeedLimiter(model, terminal_speed, self.braked_wind)
        self.params = self.params | self.actuator_scaler.params | {"ground_angle": np.float32(0)}
        self._movable_axes = find_movable_axes(model)
        self.lacks = [*self.lacks, *find_ineffective_factors(model)]
        fixed_axes = np.flatnonzero(~self._movable_axes.any(axis=0)).tolist()
        self.dead_axes = {**self.dead_axes, "wind": fixed_axes}

    def check_factor(self, name: str, indices: list[int], value: np.ndarray) -> None:
        model, kind = self.model, FACTORS[name].parts
        if kind in ("motor", "action") and self.parts["motor"].total:
            is_enabled = get_enabled_mask(model)
            if kind == "action" and self.spec.action_size == model.nu:
                is_enabled = np.repeat(is_enabled, model.actuator_ctrlnum)
            if not is_enabled.all() and not is_enabled[indices].any():
                raise UsageError(f"{name} has no effect on an actuator in actuatorgroupdisable.")
        if name == "gear":
            self.actuator_scaler.check_strengths(indices, value)
        elif name == "friction" and value.ndim and not self.parts["surface"].indices:
            raise UsageError("friction must be one number on this model, not a vector.")
        elif name == "payload" and not self._movable_axes[indices].any():
            raise UsageError("payload has no effect on a body whose center of mass cannot move.")
        elif name == "wind":
            for axis in np.flatnonzero(value):
                if not self._movable_axes[indices, axis].any():
                    raise UsageError(f"wind acts on a part that cannot move along {'xyz'[axis]}.")
            if self.rewards_height and value.ndim and value[2] > 0:
                raise UsageError("wind cannot blow upward on a task that rewards height.")

    def update_diverged(self, diverged: jax.Array, params: Params, qvel: jax.Array) -> jax.Array:
        """Returns `diverged`, or true if the robot exceeds `divergence_speed`."""
        if self.divergence_speed is None or not is_set(params["body_mass"]):
            return diverged
        return diverged | self.speed_limiter.exceeds_speed(qvel, self.divergence_speed)

    def scene(self) -> Scene:
        return mujoco_scene.build_scene(self.model, self.plane, self.view)

    def compute_pose(self, qpos: jax.Array, origin: jax.Array, keyframe: str | None = None) -> Pose:
        """Returns the visible geoms' poses at `qpos`. A step's readings lag by one substep.

        Args:
          qpos: [nq] the positions, relative to `origin`.
          origin: [plane] the robot's offset along the ground.
          keyframe: the keyframe that sets the mocap poses.
        """
        engine = get_engine_class(self.engine)(self.model, 1, ("geom_xpos", "geom_xmat"), keyframe)
        physics = engine.make_physics_state(qpos, jnp.zeros(self.model.nv))
        readings = engine.compute_readings(engine.params, physics)
        geoms = mujoco_scene.list_visible_geoms(self.model)
        rotations = readings["geom_xmat"][geoms].reshape(-1, 3, 3)
        return Pose(readings["geom_xpos"][geoms], rotations, jnp.pad(origin, (0, 2 - len(origin))))


def get_engine_class(name: str) -> type[Engine]:
    """Returns the engine "mujoco" or "mjx". MJX is imported on demand, which takes 0.5 s."""
    if name == "mujoco":
        return CEngine
    from nsbench.envs.engines.mjx.engine import MJXEngine

    return MJXEngine
