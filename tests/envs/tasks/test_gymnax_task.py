import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import run_steps

import nsbench
from nsbench.envs.tasks.gymnax_task import register_gymnax

pytestmark = pytest.mark.usefixtures("scratch_registries")


@dataclasses.dataclass(frozen=True)
class CartParams:
    mass: float = 1  # It is read only through `inverse_mass`.
    inverse_mass: float = 1.0
    wall: int = 10
    obs_size: int = 2
    max_steps_in_episode: int = 4


class Cart:
    """Has the interface of gymnax 1.x. A force from 0 to 4 moves it toward a wall."""

    default_params = CartParams()

    def action_space(self, params):
        return SimpleNamespace(low=0.0, high=4.0, shape=(1,))

    def observation_space(self, params):
        return SimpleNamespace(shape=(1, 2))

    def reset_env(self, key, params):
        return jnp.zeros((1, params.obs_size)), {"position": 0.0, "time": 0}

    def step_env(self, key, state, action, params):
        position, time = state["position"] + action[0] * params.inverse_mass, state["time"] + 1
        obs = jnp.array([[position, time / params.max_steps_in_episode]])
        return obs, {"position": position, "time": time}, action, position >= params.wall, {}


class LegacyCart(Cart):
    """As before gymnax 1.0, its flag includes the time limit."""

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done | (state["time"] >= params.max_steps_in_episode), info


def derive_inverse_mass(params):
    return dataclasses.replace(params, inverse_mass=1 / params.mass)


def run_forces(env, forces):
    return jax.device_get(run_steps(env, jax.random.key(0), np.float32(forces)[:, None] / 2 - 1)[1])


@pytest.mark.parametrize("cart", [Cart(), LegacyCart()])
def test_gymnax_task_separates_termination_from_truncation(cart):
    register_gymnax("cart", cart)
    env = nsbench.make_env("cart")
    assert env.spec == nsbench.Spec(obs_shape=(2,), action_size=1, horizon=4)
    # The first episode times out, and the second reaches the wall on its last step.
    forces = [1, 1, 1, 1, 4, 3, 0, 3]
    steps = run_forces(env, forces)
    assert steps.reward.tolist() == forces
    assert steps.next_obs.T.tolist() == [[1, 2, 3, 4, 4, 7, 7, 10], [0.25, 0.5, 0.75, 1] * 2]
    assert steps.obs[:, 0].tolist() == [1, 2, 3, 0, 4, 7, 7, 0]
    assert np.flatnonzero(steps.truncated).tolist() == [3]
    assert np.flatnonzero(steps.terminated).tolist() == [7]
    assert run_forces(nsbench.make_env("cart", horizon=9), [1] * 6).obs[-1, 0] == 6


def test_schedule_drives_gymnax_parameters():
    register_gymnax("cart", Cart(), derive=derive_inverse_mass)
    regimes = [{}, {"cart_mass": 0.5, "cart_wall": 5}]
    steps = run_forces(nsbench.make_env("cart", duration=2, regimes=regimes), [1] * 4)
    assert steps.next_obs[:, 0].tolist() == [1, 2, 4, 6]
    assert steps.terminated.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"cart_mass": 2}, "cart_mass has no effect"),
        ({"cart_obs_size": 3}, "cart_obs_size has no effect"),
        ({"cart_wall": 2.5}, "must be an integer"),
    ],
)
def test_gymnax_task_rejects_an_invalid_factor(context, message):
    register_gymnax("cart", Cart())
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env("cart", context=context)


def test_gymnax_task_has_discrete_actions_and_one_hot_states():
    class Chain(Cart):
        action_space = observation_space = staticmethod(lambda params: SimpleNamespace(n=3))

        def reset_env(self, key, params):
            return 0, 0

        def step_env(self, key, state, action, params):
            return action, action, 0, False, {}

    register_gymnax("chain_of_three", Chain())
    env = nsbench.make_env("chain_of_three")
    assert env.spec == nsbench.Spec((3,), 3, 4, discrete=True)
    steps = run_steps(env, jax.random.key(0), np.int32([2, 1]))[1]
    assert steps.obs.tolist() == [[0, 0, 1], [0, 1, 0]]


def test_register_gymnax_rejects_unsupported_environments():
    class Unbounded(Cart):
        def action_space(self, params):
            return SimpleNamespace(low=0.0, high=np.inf, shape=(1,))

    for name, env, message in [
        ("hopper", Cart(), "exists already"),
        ("cart", SimpleNamespace(step_env=Cart().step_env), "without wrappers"),
        ("cart", Unbounded(), "finite bounds"),
    ]:
        with pytest.raises(nsbench.UsageError, match=message):
            register_gymnax(name, env)
