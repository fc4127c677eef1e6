"""A Brax environment on its `mjx` backend, with Brax's observation and reward."""

import abc
import contextlib
import importlib
import io
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.engines import models
from nsbench.envs.engines.engine import get_applied_wrench, has_diverged, select_changed_fields
from nsbench.envs.scene import Pose
from nsbench.envs.task import TASKS, Outcome, Params, is_set
from nsbench.envs.tasks.robots.humanoids import HUMANOID_LIMITS, STANDUP_LIMITS
from nsbench.envs.tasks.robots.model_task import ModelTask
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.runtime import hardware
from nsbench.settings import Settings

BRAX = "brax/"
_ORIGIN = "nsbench_origin"  # The key in a state's `info` of the robot's offset along the ground.
_LOCK = threading.RLock()  # Overlapping temporary replacements would be undone in the wrong order.


class BraxTask(ModelTask):
    """A Brax environment. Factors set the fields of MJX's model in its `sys`.

    Brax's copies of those fields, such as `sys.link.inertia` and `sys.actuator`, do not change.
    They do not affect the physics, and the humanoids observe them.

    Set `plane` only if the environment does not observe its position along the ground.
    """

    engines = ("mjx",)

    @abc.abstractmethod
    def make(self) -> Any:
        """Returns the `brax.envs.PipelineEnv`, with no wrapper for episodes, resets or batches."""

    def __init__(self, engine: str, options: Settings | None = None) -> None:
        super().__init__(engine, options)
        with _silence_brax():
            self.env = self.make()
            obs = jax.eval_shape(lambda: self.env.reset(jax.random.PRNGKey(0))).obs
        if self.env.backend != "mjx":
            raise UsageError(f'a Brax environment needs backend="mjx", not {self.env.backend!r}.')
        if not hasattr(obs, "shape") or len(obs.shape) != 1:
            raise UsageError("a Brax environment's observation must be one vector.")
        self.spec = Spec(obs.shape, self.env.action_size, self.horizon)

        # An environment may have changed `sys` after converting it from the model.
        sys = self.env.unwrapped.sys
        self.set_model(sys.mj_model)
        self._fields: Params = {}
        for name in models.get_model_params(self.model):
            owner, _, field = name.rpartition(".")
            if field in (values := vars(sys.opt if owner else sys)):
                self._fields[name] = np.array(values[field])
        self.params = self._fields | {"body_force": np.zeros((self.model.nbody, 3))} | self.params

    def __reduce__(self) -> tuple[object, ...]:
        return _allocate_task, (type(self),), vars(self)

    def prepare(self, params: Params) -> Params:
        from nsbench.envs.engines.mjx.constants import derive_constants

        params = params | self.actuator_scaler.scale_fields(params)
        fields = select_changed_fields(params, self._fields)
        return params | derive_constants(self.model, fields, self.env.unwrapped.sys)

    def reset(self, params: Params, key: jax.Array) -> tuple[Any, jax.Array]:
        with self._patch_physics(params):
            state = self.env.reset(jax.random.key_data(key))
        return self._normalize_state(state), state.obs

    def step(
        self, params: Params, state: Any, action: jax.Array, key: jax.Array
    ) -> tuple[Any, Outcome]:
        force = self.speed_limiter.limit_force(params, state.pipeline_state.qvel, self.env.dt)
        wrench = get_applied_wrench(force) if is_set(force) else 0.0
        with self._patch_physics(params):
            result = _add_wrench(self._step_env(_add_wrench(state, wrench), action), -wrench)
            data = result.pipeline_state
            if "command" in params:  # Observe the same physics, but the agent's original action.
                with mock.patch.object(self.env.unwrapped, "pipeline_step", lambda *_: data):
                    result = result.replace(obs=self._step_env(state, params["command"]).obs)
        diverged = self.update_diverged(has_diverged(data.qpos, data.qvel), params, data.qvel)
        outcome = Outcome(result.obs, result.reward, result.done > 0, diverged)
        return self._normalize_state(result), outcome

    def get_pose(self, state: Any) -> Pose:
        return self.compute_pose(state.pipeline_state.qpos, state.info.get(_ORIGIN, jnp.zeros(0)))

    def _step_env(self, state: Any, action: jax.Array) -> Any:
        """Steps a copy of `state`, since Brax's environments mutate the state's dicts."""
        return self.env.step(jax.tree.map(lambda leaf: leaf, state), action)

    @contextlib.contextmanager
    def _patch_physics(self, params: Params) -> Iterator[None]:
        """Makes this task's environment use the model of `params` and nsbench's MJX stages."""
        from nsbench.envs.engines.mjx.pipeline import load_brax_pipeline

        env = self.env.unwrapped
        center = self.model.actuator_ctrlrange.mean(axis=1, dtype=np.float32)

        def step(sys: Any, state: Any, ctrl: jax.Array, *arguments: object) -> Any:
            ctrl = self.actuator_scaler.mirror_targets(params, ctrl, center)
            return load_brax_pipeline().step(sys, state, ctrl, *arguments)

        with _silence_brax(), hardware.use_standard_numerics():
            sys = env.sys.tree_replace(select_changed_fields(params, self._fields))
            pipeline = types.SimpleNamespace(init=load_brax_pipeline().init, step=step)
            with mock.patch.multiple(env, sys=sys, _pipeline=pipeline):
                yield

    def _normalize_state(self, state: Any) -> Any:
        """Moves the robot back to the origin, and gives `reset` and `step` the same dtypes."""
        data, plane = state.pipeline_state, self.plane
        if plane:
            origin = state.info.get(_ORIGIN, 0) + data.q[:plane]
            state = state.replace(info=state.info | {_ORIGIN: origin})
            q, positions = data.q.at[:plane].set(0), data.x.pos.at[:, :plane].add(-data.q[:plane])
            data = data.replace(q=q, qpos=q, x=data.x.replace(pos=positions))
        reward, done = jnp.float32(state.reward), jnp.float32(state.done)
        return state.replace(pipeline_state=data, reward=reward, done=done)


def _allocate_task(cls: type[BraxTask]) -> BraxTask:
    """Imports Brax silently, before unpickling the task's attributes would import it."""
    with _silence_brax():
        importlib.import_module("brax.envs")
    return object.__new__(cls)


def _add_wrench(state: Any, wrench: jax.Array | float) -> Any:
    data = state.pipeline_state
    return state.replace(pipeline_state=data.replace(xfrc_applied=data.xfrc_applied + wrench))


@contextlib.contextmanager
def _silence_brax() -> Iterator[None]:
    """Suppresses Brax's warning that it is unmaintained, and MJX's message that Warp is missing."""
    models.silence_mujoco()
    with _LOCK, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", module=r"(brax|mujoco|jaxopt)\b")
        yield


class _RegisteredBraxTask(BraxTask):
    """The environment `name` of Brax's registry."""

    name: ClassVar[str]

    def make(self) -> Any:
        return importlib.import_module("brax.envs").get_environment(self.name, backend="mjx")


def _make_task_class(name: str, **attributes: object) -> type[BraxTask]:
    attributes |= {"name": name, "__doc__": f"Brax's {name}.", "__module__": __name__}
    return type(name, (_RegisteredBraxTask,), attributes)


def make_brax_task_class(name: str) -> type[BraxTask]:
    """Returns the task "brax/NAME", for a NAME passed to `brax.envs.register_environment`."""
    with _silence_brax():
        from brax.envs import _envs  # There is no public list.

    if name in (f"{BRAX}swimmer", f"{BRAX}fast"):
        raise UsageError(f"{name} does not run on Brax's mjx backend. nsbench has its own swimmer.")
    valid_names = {BRAX + x for x in _envs.keys() - {"swimmer", "fast"}}
    if name not in valid_names:
        raise make_unknown_name_error("task", name, valid_names)
    return _make_task_class(name.removeprefix(BRAX))


_NEVER_TERMINATING = ("halfcheetah", "humanoidstandup", "pusher", "reacher")
_ATTRIBUTES: dict[str, dict[str, object]] = {
    "ant": {"plane": 2},
    "halfcheetah": {"plane": 1, "limits": {"friction": (0.1, 10.0)}},  # It diverges below 0.1.
    "hopper": {"plane": 1},
    "humanoid": {"plane": 2, "limits": HUMANOID_LIMITS},
    "humanoidstandup": {"plane": 2, "limits": STANDUP_LIMITS, "rewards_height": True},
    "inverted_double_pendulum": {},
    "inverted_pendulum": {},
    "pusher": {"props": ("object",), "markers": ("goal",), "carrier": "r_wrist_roll_link"},
    "reacher": {"markers": ("target",), "carrier": "body1"},
    "walker2d": {"plane": 1},
}

for _name, _attributes in _ATTRIBUTES.items():
    _attributes["can_terminate"] = _name not in _NEVER_TERMINATING
    _attributes["divergence_speed"] = 40.0 if "plane" in _attributes else None
    TASKS.register(BRAX + _name)(_make_task_class(_name, **_attributes))
