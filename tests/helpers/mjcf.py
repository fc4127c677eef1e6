"""Registers MJCF texts as tasks, and simulates the same texts with plain MuJoCo."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from fast_keys import make_fast_key

import nsbench

_BRAX_BALL = """<mujoco><option timestep="0.01"/><worldbody><body name="ball">
  <joint name="x" type="slide" axis="1 0 0"/><joint type="slide"/>
  <geom size="0.1" mass="1"/></body></worldbody>
  <actuator><motor joint="x"/></actuator></mujoco>"""


def register_robot(directory, text, **attributes):
    """Registers the task "model", which observes qpos, qvel, act, sensordata and qfrc_actuator."""
    (directory / "model.xml").write_text(text)

    class Model(nsbench.Robot):
        file = directory / "model.xml"
        reset_noise, readings = 0, ("sensordata", "qfrc_actuator")

        def reward(self, params, data):
            return jnp.float32(0)

        def observe(self, data):
            return jnp.concatenate(get_observed_fields(data))

    nsbench.TASKS["model"] = type("Model", (Model,), attributes)


def register_brax_ball(monkeypatch):
    """Registers "ball" with Brax: 1 kg that slides along x and z, and observes its velocity."""
    from brax import envs
    from brax.io import mjcf

    class Ball(envs.PipelineEnv):
        def __init__(self, backend):
            super().__init__(mjcf.loads(_BRAX_BALL), backend, n_frames=10)

        def reset(self, rng):
            data = self.pipeline_init(jnp.zeros(2), jnp.zeros(2))
            return envs.State(data, data.qd, 0.0, 0.0)

        def step(self, state, action):
            data = self.pipeline_step(state.pipeline_state, action)
            return state.replace(pipeline_state=data, obs=data.qd, reward=data.q[0])

    monkeypatch.setattr(envs, "_envs", copy.copy(envs._envs))
    envs.register_environment("ball", Ball)


def get_observed_fields(data):
    return [data.qpos, data.qvel, data.act, data.sensordata, data.qfrc_actuator]


def run_task(env, actions, contexts):
    """Returns the observation after each of `actions`, each under its entry of `contexts`.

    It applies only physical factors. It bypasses the environment's automatic reset, which would
    trace the physics again.
    """

    def step(state, inputs):
        action, context = inputs
        return env.task.step(env.default_params | env.compute_params(context), state, action, None)

    @jax.jit
    def run_episode(*inputs):
        state, _ = env.task.reset(env.default_params, make_fast_key())
        return jax.lax.scan(step, state, inputs)[1]

    stacked_contexts = {name: np.float32([x[name] for x in contexts]) for name in contexts[0]}
    outcome = jax.device_get(run_episode(np.float32(actions), stacked_contexts))
    assert not outcome.diverged.any()
    return outcome.obs


def run_robot(actions, engine="mujoco", context=None, last_context=None):
    """Runs the task "model". `last_context` replaces `context` on the last step."""
    context = context or {}
    last_context = last_context or context
    env = nsbench.make_env("model", engine, context=last_context)
    # The initial observation is unused, and its readings would trace the physics again.
    shapes = env.task.simulator.readings
    env.task.simulator.compute_readings = lambda *_: {n: jnp.zeros(x) for n, x in shapes.items()}
    return run_task(env, actions, [context] * (len(actions) - 1) + [last_context])


def run_mujoco(text, controls, substeps=1):
    """Returns the observation after each control, starting from the first keyframe if any."""
    model = mujoco.MjModel.from_xml_string(text)
    data, observations = mujoco.MjData(model), []
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, 0)
    for data.ctrl in controls:
        mujoco.mj_step(model, data, substeps)
        observations.append(np.concatenate(get_observed_fields(data)))
    return np.array(observations)
