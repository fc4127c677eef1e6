"""The MJX engine: MuJoCo in JAX, for a GPU. The compiled loop makes no call to the host."""

import copy
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco

from nsbench.envs.engines import engine
from nsbench.envs.engines.engine import DATA_FIELDS, Engine, Physics, StepResult
from nsbench.envs.engines.mjx import constants, pipeline
from nsbench.envs.engines.mjx.quiet_import import mjx
from nsbench.envs.engines.support import find_features_missing_from_mjx
from nsbench.envs.task import Params
from nsbench.errors import UsageError
from nsbench.runtime import hardware

# MJX omits these forces if the model's values are 0, so a factor that sets them would be ignored.
_OMITTED_IF_ZERO = {"dof_frictionloss", "tendon_frictionloss", "opt.density", "opt.viscosity"}


class MJXEngine(Engine):
    """Simulates with nsbench's MJX pipeline, and rejects a model that it would simulate wrongly."""

    def __init__(
        self, model: mujoco.MjModel, substeps: int, readings: Sequence[str], keyframe: str | None
    ) -> None:
        model = copy.copy(model)
        if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:  # MJX lacks the humanoids' solver.
            model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
        if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_DAMPER:
            # MJX's Euler integrator would still add the disabled damping to the inertia.
            model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP.value
        super().__init__(model, substeps, readings, keyframe)
        try:
            if missing := find_features_missing_from_mjx(model):
                raise NotImplementedError(f"it lacks {', '.join(missing)}")
            self._convert_model({})
        except (NotImplementedError, ValueError) as error:
            message = f"MJX cannot run this model: {str(error).rstrip('.')}. Use the engine mujoco."
            raise UsageError(message) from None

    def prepare(self, params: Params) -> Params:
        fields = engine.select_changed_fields(params, self._fields)
        return params | constants.derive_constants(self.model, fields, self._convert_model({})[0])

    def _run_substeps(
        self, params: Params, physics: Physics, ctrl: jax.Array, substeps: int
    ) -> StepResult:
        fields = engine.select_changed_fields(params, self._fields)
        model, initial_data = self._convert_model(fields)
        xfrc_applied = engine.get_applied_wrench(params["body_force"])

        def run_substep(physics: Physics, time: jax.Array | None) -> tuple[Physics, Params]:
            """Carries only the state, since each substep recomputes the rest of the data."""
            state = {name: getattr(physics, name) for name in DATA_FIELDS}
            data = initial_data.replace(**state, ctrl=ctrl, xfrc_applied=xfrc_applied)
            data = data if time is None else data.replace(time=time)
            data = (pipeline.step if substeps else pipeline.forward)(model, data)
            readings = {n: _get_field(model, data, n).reshape(s) for n, s in self.readings.items()}
            return physics._replace(**{n: getattr(data, n) for n in DATA_FIELDS}), readings

        time = self._get_time(fields, physics)
        with hardware.use_standard_numerics():
            if not substeps:
                return StepResult(*run_substep(physics, time), diverged=jnp.array(False))
            times = None if time is None else time + model.opt.timestep * jnp.arange(substeps)
            physics, readings = jax.lax.scan(run_substep, physics, times, length=substeps)
        last_readings = {name: values[-1] for name, values in readings.items()}
        return StepResult(physics, last_readings, diverged=jnp.array(False))

    def _convert_model(self, fields: Params) -> tuple[mjx.Model, mjx.Data]:
        """Returns MJX's model with `fields` replaced, and its data at qpos0."""
        template = copy.copy(self.model) if _OMITTED_IF_ZERO & fields.keys() else self.model
        for name in _OMITTED_IF_ZERO & fields.keys():
            owner, _, field = name.rpartition(".")
            setattr(template.opt if owner else template, field, 1)
        with jax.ensure_compile_time_eval(), jax.enable_x64(False):
            model = mjx.put_model(template, impl="jax")
            data, initial = mjx.make_data(template, impl="jax"), self.initial_data
            poses = {x: jnp.float32(getattr(initial, x)) for x in ("mocap_pos", "mocap_quat")}
        return model.tree_replace(fields), data.replace(**poses)


def _get_field(model: mjx.Model, data: mjx.Data, name: str) -> jax.Array:
    """Returns the field `name` of `data`. "cfrc_ext" is computed without the applied forces."""
    if name == "cfrc_ext":
        data = data.replace(xfrc_applied=jnp.zeros_like(data.xfrc_applied))
        return mjx.rne_postconstraint(model, data)._impl.cfrc_ext
    return getattr(data, name)
