"""The base class of the tasks that simulate an MJCF file on either engine."""

import abc
import collections
import dataclasses
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.engines.actuators import fix_muscle_forces, get_control_ranges
from nsbench.envs.engines.engine import READINGS, Physics
from nsbench.envs.engines.models import load_model
from nsbench.envs.engines.support import check_model
from nsbench.envs.scene import Pose
from nsbench.envs.task import Outcome, Params, Parts, Task, TaskWrapper
from nsbench.envs.tasks.robots.model_task import ModelTask, get_engine_class
from nsbench.errors import UsageError, reject_renamed_methods
from nsbench.settings import Settings, setting
from nsbench.utils.validation import require_integer


class Data(types.SimpleNamespace):
    """The simulation's fields that a robot's methods can read.

    Attributes:
      qpos, qvel, act, and each of `Robot.readings`: as in MjData after `mj_step`.
      ctrl: [nu] the applied controls, in the actuators' units.
      command: [nu] the controls before the action factors.
      origin: [plane] the offset that converts a position to world coordinates.
      moved: [plane] the displacement of `position` during the step. `observe` cannot read it.
    """

    def __getattr__(self, name: str) -> Any:
        if name in READINGS:
            raise UsageError(f'data has no {name} unless the robot has readings = ("{name}",).')
        raise AttributeError(f"data has no {name}, only {', '.join(vars(self))}.")


@dataclasses.dataclass(frozen=True)
class RobotOptions(Settings):
    control_cost: float = setting(0.0, low=0)  # The weight of the squared controls.


class RobotState(NamedTuple):
    """A robot's state, in coordinates whose origin moves with the robot."""

    physics: Physics  # Relative to `origin`.
    position: jax.Array  # [plane] The last value of `Robot.position`, relative to `origin`.
    origin: jax.Array  # [plane]


class Robot(ModelTask):
    """An MJCF model with a reward. An action in [-1, 1] spans each actuator's control range.

    Attributes:
      file: the MJCF file. A relative path starts from the Python file that defines the class.
      substeps: the number of physics steps per action, which is Gymnasium's `frame_skip`.
      seconds: the simulated time per action.
      keyframe: the name of the keyframe whose state starts each episode.
      reset_noise: the scale of the noise on the initial positions and velocities.
      readings: the fields of MjData that the methods need besides the state, such as "xpos".
    """

    defaults = RobotOptions()
    engines = ("mujoco", "mjx")
    file: ClassVar[str | Path]
    substeps: ClassVar[int] = 1
    keyframe: ClassVar[str | None] = None
    reset_noise: ClassVar[float] = 0.01
    readings: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        reject_renamed_methods(cls, place="set_state")

    def __init__(self, engine: str, options: Settings | None = None) -> None:
        super().__init__(engine, options)
        cls = type(self)
        if not hasattr(self, "file"):
            raise UsageError(f'{cls.__name__} must name its model: file = "robot.xml".')
        module_file = getattr(sys.modules.get(cls.__module__), "__file__", None) or "notebook"
        path = Path(module_file).parent / Path(self.file).expanduser()
        model, self.sources = load_model(path)
        check_model(model, str(path))
        fix_muscle_forces(model)
        self.set_model(model)
        substeps = require_integer("substeps", self.substeps, 1)
        self.seconds = model.opt.timestep * substeps
        engine_class = get_engine_class(self.engine)
        self.simulator = engine_class(model, substeps, self.readings, self.keyframe)
        self.params = self.simulator.params | self.params

        initial = self.simulator.initial_data
        self.initial_qpos = initial.qpos.astype(np.float32)
        self._initial_qvel = initial.qvel.astype(np.float32)
        low, high = get_control_ranges(model, initial.ctrl).T.astype(np.float32)
        self._ctrl_center, self._ctrl_radius = (low + high) / 2, (high - low) / 2

        self.can_terminate = cls.terminated is not Robot.terminated or cls.step is not Robot.step
        self.parts = {**self.parts, "sensor": self._find_sensor_parts()}
        horizon = require_integer("horizon", self.horizon, 1)
        self.spec = Spec((self.parts["sensor"].total,), model.nu, horizon)

    @abc.abstractmethod
    def reward(self, params: Params, data: Data) -> jax.Array:
        """Returns the step's scalar reward, before the control cost is subtracted."""

    def terminated(self, data: Data) -> jax.Array | bool:
        """Returns whether the episode terminates. By default it never does."""
        return False

    def observe(self, data: Data) -> Mapping[str, jax.Array] | jax.Array:
        """Returns the observation, or its components in order, named as sensor factors' parts."""
        return {"positions": data.qpos[self.plane :], "speeds": data.qvel}

    def start(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns qpos [nq] and qvel [nv] at the start of an episode."""
        position_key, speed_key = jax.random.split(key)
        noise = jax.random.uniform(position_key, (self.model.nq,), jnp.float32, -1, 1)
        qpos = self.initial_qpos + self.reset_noise * noise
        qvel = self.reset_noise * self.speed_noise(speed_key)
        return qpos, self._initial_qvel + qvel if self._initial_qvel.any() else qvel

    def speed_noise(self, key: jax.Array) -> jax.Array:
        """Returns [nv]: the noise on the initial velocities, before scaling by `reset_noise`."""
        return jax.random.uniform(key, (self.model.nv,), jnp.float32, -1, 1)

    def position(self, data: Data) -> jax.Array:
        """Returns [plane]: the point whose displacement is `data.moved`."""
        return data.qpos[: self.plane]

    def prepare(self, params: Params) -> Params:
        return self.simulator.prepare(params | self.actuator_scaler.scale_fields(params))

    def reset(self, params: Params, key: jax.Array) -> tuple[RobotState, jax.Array]:
        qpos, qvel = (jnp.asarray(x, jnp.float32) for x in self.start(key))
        nq, nv = self.model.nq, self.model.nv
        if (qpos.shape, qvel.shape) != ((nq,), (nv,)):
            raise UsageError(f"start must return {nq} positions and {nv} speeds.")
        return self.set_state(params, qpos, qvel)

    def set_state(
        self, params: Params, qpos: jax.Array, qvel: jax.Array
    ) -> tuple[RobotState, jax.Array]:
        """Returns the state and observation at `qpos` [nq] and `qvel` [nv], as in Gymnasium."""
        physics = self.simulator.make_physics_state(qpos.at[: self.plane].set(0), qvel)
        origin = qpos[: self.plane]
        data = self._make_data(physics, self.simulator.compute_readings(params, physics), origin)
        return RobotState(physics, self.position(data), origin), self._get_observation(data)

    def step(
        self, params: Params, state: RobotState, action: jax.Array, key: jax.Array
    ) -> tuple[RobotState, Outcome]:
        ctrl = self.controls(action)
        force = self.speed_limiter.limit_force(params, state.physics.qvel, self.seconds)
        physics, readings, diverged = self.simulator.step(
            params | {"body_force": force},
            state.physics,
            self.actuator_scaler.mirror_targets(params, ctrl, self._ctrl_center),
        )
        diverged = self.update_diverged(diverged, params, physics.qvel)
        data = self._make_data(physics, readings, state.origin)
        data.ctrl, data.command = ctrl, self.controls(params.get("command", action))
        obs, position = self._get_observation(data), self.position(data)
        data.moved = position - state.position
        reward = self.reward(params, data) - self.options.control_cost * jnp.sum(ctrl**2)

        shift = physics.qpos[: self.plane]
        physics = physics._replace(qpos=physics.qpos.at[: self.plane].set(0))
        state = RobotState(physics, position - shift, state.origin + shift)
        return state, Outcome(obs, reward, self.terminated(data), diverged)

    def get_pose(self, state: RobotState) -> Pose:
        return self.compute_pose(state.physics.qpos, state.origin, self.keyframe)

    def controls(self, action: jax.Array) -> jax.Array:
        """Maps `action` [nu] from [-1, 1] to the actuators' control ranges."""
        if (self._ctrl_radius == 1).all() and not self._ctrl_center.any():
            return action
        return self._ctrl_center + self._ctrl_radius * action

    def _make_data(self, physics: Physics, readings: Params, origin: jax.Array) -> Data:
        ctrl = self.simulator.get_initial_ctrl()
        return Data(**physics._asdict(), **readings, origin=origin, ctrl=ctrl, command=ctrl)

    def _observe_components(self, data: Data) -> Mapping[str, jax.Array]:
        observation = self.observe(data)
        return observation if isinstance(observation, Mapping) else {"all": observation}

    def _get_observation(self, data: Data) -> jax.Array:
        components = self._observe_components(data).values()
        return jnp.concatenate([jnp.ravel(x) for x in components], dtype=jnp.float32)

    def _find_sensor_parts(self) -> Parts:
        """Returns the indices of each of the observation's components."""

        def observe_zeros() -> Mapping[str, jax.Array]:
            qpos, qvel = jnp.zeros(self.model.nq), jnp.zeros(self.model.nv)
            physics = self.simulator.make_physics_state(qpos, qvel)
            readings = {name: jnp.zeros(shape) for name, shape in self.simulator.readings.items()}
            data = self._make_data(physics, readings, jnp.zeros(self.plane))
            return collections.OrderedDict(self._observe_components(data))  # JAX sorts a dict.

        indices, end = {}, 0
        for name, component in jax.eval_shape(observe_zeros).items():
            indices[name] = range(end, end := end + component.size)
        return Parts(end, {name: span for name, span in indices.items() if span})


def find_robot(task: Task) -> Robot | None:
    """Returns the robot that `task` is or wraps, or None."""
    while isinstance(task, TaskWrapper):
        task = task.task
    return task if isinstance(task, Robot) else None
