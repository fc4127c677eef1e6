"""The interface between a task and a physics engine."""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.models import get_model_params, make_initial_data
from nsbench.envs.task import Params, is_set
from nsbench.errors import UsageError, make_unknown_name_error

_MAX_SPEED = 1e4  # In m/s or rad/s. A faster simulation has diverged, even without a warning.

# The fields of MjData that both engines compute on every step.
_POSE_READINGS = ("xpos", "xquat", "xmat", "xipos", "ximat", "geom_xpos", "geom_xmat")
_KINEMATIC_READINGS = ("site_xpos", "site_xmat", "subtree_com", "cvel", "ten_length", "qacc")
_FORCE_READINGS = ("actuator_force", "qfrc_actuator", "qfrc_constraint", "cfrc_ext")
READINGS = (*_POSE_READINGS, *_KINEMATIC_READINGS, *_FORCE_READINGS, "sensordata")


class Physics(NamedTuple):
    """The complete state of a simulation.

    Attributes:
      qpos, qvel, act, qacc_warmstart: float32 arrays, as in MjData.
      step_count: [] int32, or None if nothing in the model reads the time. It replaces a float32
        time, which would stop advancing.
    """

    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    qacc_warmstart: jax.Array
    step_count: jax.Array | None = None


DATA_FIELDS = Physics._fields[:-1]


class StepResult(NamedTuple):
    physics: Physics
    readings: dict[str, jax.Array]  # As after `mj_step`, they precede the last integration.
    diverged: jax.Array


class Engine(abc.ABC):
    """Steps one simulation of `model`, as a pure function.

    Attributes:
      params: the model's fields by MuJoCo's names, and the external force "body_force" [nbody, 3].
      readings: the shapes of the fields of MjData that a step returns. "cfrc_ext" excludes
        "body_force", which would reveal a hidden wind.
      initial_data: the state at `keyframe`. Its mocap poses apply to every step.
    """

    def __init__(
        self, model: mujoco.MjModel, substeps: int, readings: Sequence[str], keyframe: str | None
    ) -> None:
        for name in set(readings) - set(READINGS):
            raise make_unknown_name_error("reading", name, READINGS)
        if "sensordata" in readings and model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_SENSOR:
            raise UsageError('readings has "sensordata", but the model disables the flag sensor.')
        self.model, self.substeps, self._keyframe = model, substeps, keyframe
        data = self.initial_data
        self.readings = {name: getattr(data, name).shape for name in readings}
        self._fields = get_model_params(model)
        self.params = self._fields | {"body_force": np.zeros((model.nbody, 3))}

    @property
    def initial_data(self) -> mujoco.MjData:
        return make_initial_data(self.model, self._keyframe)

    def make_physics_state(self, qpos: jax.Array, qvel: jax.Array) -> Physics:
        """Returns the state at the start of an episode, with the solver's warm start cleared."""
        model, act = self.model, _to_array(self.initial_data.act)
        reads_time = model.nplugin or mujoco.mjtSensor.mjSENS_CLOCK.value in model.sensor_type
        return Physics(qpos, qvel, act, jnp.zeros_like(qvel), jnp.int32(0) if reads_time else None)

    def get_initial_ctrl(self) -> jax.Array:
        """Returns [nu]: the keyframe's controls."""
        return _to_array(self.initial_data.ctrl)

    def prepare(self, params: Params) -> Params:
        """Returns `params` with the constants that derive from the model's fields updated."""
        return params

    def step(self, params: Params, physics: Physics, ctrl: jax.Array) -> StepResult:
        """Applies the controls `ctrl` [nu] for `substeps` steps of the model with `params`."""
        result, readings, diverged = self._run_substeps(params, physics, ctrl, self.substeps)
        state_vector = jnp.concatenate([getattr(result, name) for name in DATA_FIELDS])
        if physics.step_count is not None:
            result = result._replace(step_count=physics.step_count + 1)
        return StepResult(result, readings, diverged | has_diverged(state_vector, result.qvel))

    def compute_readings(self, params: Params, physics: Physics) -> dict[str, jax.Array]:
        """Returns the readings at the start of an episode. As in Gymnasium, "cfrc_ext" is 0."""
        if not self.readings:
            return {}
        readings = self._run_substeps(params, physics, self.get_initial_ctrl(), 0).readings
        return {n: jnp.zeros_like(x) if n == "cfrc_ext" else x for n, x in readings.items()}

    @abc.abstractmethod
    def _run_substeps(
        self, params: Params, physics: Physics, ctrl: jax.Array, substeps: int
    ) -> StepResult:
        """Runs `mj_step` `substeps` times, or `mj_forward` if `substeps` is 0."""

    def _get_time(self, fields: Params, physics: Physics) -> jax.Array | None:
        """Returns the simulation time in seconds, or None if nothing in the model reads it."""
        if physics.step_count is None:
            return None
        seconds = self.substeps * fields.get("opt.timestep", self.model.opt.timestep)
        return self.initial_data.time + seconds * jnp.float32(physics.step_count)


def select_changed_fields(params: Params, names: Iterable[str]) -> Params:
    """Returns the model fields that a factor has set, or that `prepare` has derived.

    Args:
      params: a task's parameters.
      names: the model's fields. MJX also derives "stat.meaninertia", which is not among them.
    """
    return {x: params[x] for x in [*names, "stat.meaninertia"] if is_set(params.get(x))}


def get_applied_wrench(body_force: jax.Array | np.ndarray) -> jax.Array:
    """Returns MuJoCo's `xfrc_applied` [nbody, 6] for the forces `body_force` [nbody, 3]."""
    return jnp.pad(jnp.asarray(body_force, jnp.float32), ((0, 0), (0, 3)))


def has_diverged(state_vector: jax.Array, qvel: jax.Array) -> jax.Array:
    """Returns whether `state_vector` is not finite, or a speed in `qvel` is implausibly high."""
    return ~(jnp.isfinite(state_vector).all() & (jnp.abs(qvel) < _MAX_SPEED).all())


def _to_array(values: np.ndarray) -> jax.Array:
    """Converts to float32. Zeros are traced as a broadcast, which needs no constant buffer."""
    return jnp.float32(values) if values.any() else jnp.zeros(values.shape, jnp.float32)
