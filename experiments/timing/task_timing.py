"""Times a task's step in isolation, and the Gymnasium adapter."""

import gc
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import nsbench
from nsbench.environment import Environment, unwrap_env
from nsbench.envs.factors.binding import get_task_params
from nsbench.envs.lsmdp import LSMDP
from nsbench.envs.rendering.pixel_wrapper import PixelWrapper
from nsbench.runtime import hardware
from nsbench.utils.control_flow import apply_if

_STEPS_PER_CALL = 200


def time_task_step(env: Environment, batch_size: int, platform: str, seconds: float) -> float:
    """Returns the µs per step and seed, with random actions and without factors or rendering."""
    env = unwrap_env(env)
    assert isinstance(env, LSMDP)
    task = env.task.task if isinstance(env.task, PixelWrapper) else env.task
    params, agent = task.prepare(get_task_params(task)), nsbench.make_agent("random", env)

    def run_steps(key: jax.Array) -> Any:
        start, obs = task.reset(params, key)

        def take_step(state: Any, key: jax.Array) -> tuple[Any, Any]:
            action = agent.act(agent.init(key, agent.settings), obs, key)[1]
            state, outcome = task.step(params, state, action, key)
            return apply_if(jnp.asarray(outcome.terminated), lambda _: start, state), outcome

        return jax.lax.scan(take_step, start, jax.random.split(key, _STEPS_PER_CALL))

    options = hardware.get_compiler_options(platform, True)
    run_batch = jax.jit(jax.vmap(run_steps), compiler_options=options)
    with hardware.use_standard_numerics(platform), jax.default_device(jax.devices(platform)[0]):
        keys = jax.random.split(jax.random.key(0), batch_size)
        (microseconds,) = _time_steppers([lambda: jax.block_until_ready(run_batch(keys))], seconds)
    return microseconds / batch_size


def find_gymnasium_id(env: Environment) -> str | None:
    """Returns the ID of the Gymnasium environment whose step does the same work, or None."""
    if env.spec.pixels or env.definition.get("repeat", 1) != 1:
        return None
    words = env.definition.get("task", "").split("_")
    gymnasium_id = f"{''.join(map(str.capitalize, words))}-v5"
    return gymnasium_id if gymnasium_id in gymnasium.registry else None


def time_gymnasium_steps(
    gym_envs: Sequence[gymnasium.Env[Any, Any]], seconds: float
) -> list[float]:
    """Returns each environment's µs per step, with random actions and with its resets."""

    def make_stepper(gym_env: gymnasium.Env[Any, Any]) -> Callable[[], None]:
        gym_env.reset(seed=0)
        actions = [np.asarray(gym_env.action_space.sample()) for _ in range(_STEPS_PER_CALL)]

        def take_steps() -> None:
            for action in actions:
                if any(gym_env.step(action)[2:4]):
                    gym_env.reset()

        return take_steps

    return _time_steppers([make_stepper(gym_env) for gym_env in gym_envs], seconds)


def _time_steppers(steppers: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Returns each function's µs per step. They alternate, so that load affects them equally."""
    for stepper in steppers:
        stepper()  # The first call compiles.
    totals, call_count = np.zeros(len(steppers)), 0
    while totals.sum() < seconds:
        totals += [timeit.timeit(stepper, gc.enable, number=1) for stepper in steppers]
        call_count += 1
    return list(1e6 * totals / call_count / _STEPS_PER_CALL)
