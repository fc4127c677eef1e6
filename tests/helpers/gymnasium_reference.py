"""States and transitions of Gymnasium's robots, which are the reference for nsbench's."""

import functools
from typing import NamedTuple

import gymnasium
import mujoco
import numpy as np


class Samples(NamedTuple):
    """float32 states of a robot under random actions. Each field has one row per state."""

    qpos: np.ndarray
    qvel: np.ndarray
    action: np.ndarray
    has_contact: np.ndarray
    is_at_limit: np.ndarray

    def select_rows(self, indices):
        return Samples(*(field[indices] for field in self))


class Transitions(NamedTuple):
    next_obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def make_gymnasium_env(name, engine="mujoco", **options):
    """Returns Gymnasium's version of the task `name`, with the solver that `engine` uses."""
    title = name.title().replace("_", "").replace("2D", "2d")
    env = gymnasium.make(f"{title}-v5", **options).unwrapped
    if engine == "mjx":
        env.model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    return env


@functools.cache
def sample_states(name):
    env, rng = make_gymnasium_env(name), np.random.default_rng(1)
    env.reset(seed=1)
    rows = []
    for i in range(3 * (96 if "humanoid" in name else 320)):
        action = rng.uniform(-1, 1, env.action_space.shape).astype(np.float32)
        if i % 3 == 0:
            if name == "pusher":  # Random actions would rarely touch the cylinder.
                _move_hand_to_cylinder(env, rng)
            is_at_limit = (env.data.efc_type == mujoco.mjtConstraint.mjCNSTR_LIMIT_JOINT).any()
            has_contact = any(name != "pusher" or x.geom1 > 0 for x in env.data.contact)
            qpos, qvel = np.float32(env.data.qpos), np.float32(env.data.qvel)
            rows.append((qpos, qvel, action, has_contact, is_at_limit))
        if env.step(action * env.action_space.high)[2] or i % 120 == 119:
            env.reset()
    return Samples(*map(np.array, zip(*rows, strict=True)))


def _move_hand_to_cylinder(env, rng):
    """Lowers Pusher's hand beside the cylinder, and sweeps it toward it for a few steps."""
    env.reset()
    qpos = env.data.qpos.copy()
    qpos[:7] = np.add([0.3, 0.39, 0, 0, 0, -0.39, 0], rng.uniform(-0.02, 0.02, 7))
    env.set_state(qpos, env.data.qvel)
    position = np.add(env.get_body_com("tips_arm"), [rng.uniform(0.03, 0.15), 0.19, 0])
    qpos[7:9] = (position - env.model.body("object").pos)[1::-1]
    env.set_state(qpos, env.data.qvel)
    for _ in range(rng.integers(1, 7)):
        env.step(np.array([2, 0, 0, 0, 0, 0, 0]))
    env.set_state(env.data.qpos.copy(), env.data.qvel.copy())


def step_gymnasium(env, samples, wind=0):
    """Takes one step from each of `samples`, with the force `wind` [nbody] along x."""
    rows = []
    for qpos, qvel, action in zip(samples.qpos, samples.qvel, samples.action, strict=True):
        mujoco.mj_resetData(env.model, env.data)
        env.data.xfrc_applied[:, 0] = wind
        env.set_state(qpos.astype(float), qvel.astype(float))
        rows.append(env.step(action * env.action_space.high)[:3])
    return Transitions(*map(np.array, zip(*rows, strict=True)))
