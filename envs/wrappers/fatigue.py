"""Motor fatigue: a change of the dynamics that the agent's own actions cause."""

import jax
import jax.numpy as jnp

from nsbench.context_encoding import Context
from nsbench.environment import WRAPPERS, Environment
from nsbench.envs.factors.base import WrapperFactor
from nsbench.envs.wrappers.stateful import StatefulWrapper
from nsbench.errors import UsageError


@WRAPPERS.register("motor_fatigue")
class MotorFatigue(StatefulWrapper):
    """Weakens each motor as it is used, at `fatigue_rate`, and restores it at `recovery_rate`.

    The action a is applied as (1 - f)·a. The fatigue f starts at 0, and is then updated by
    f ← f + fatigue_rate·|a|·(1 - f) - recovery_rate·f, which keeps it in [0, 1].

    Args:
      env: an environment with continuous actions.
      per_episode: whether each episode starts without fatigue.
    """

    factors = {
        "fatigue_rate": WrapperFactor(default=0.002, low=0, high=1),
        "recovery_rate": WrapperFactor(default=0.002, low=0, high=1),
    }
    context_ranges = {"fatigue": (0, 1)}

    def __init__(self, env: Environment, per_episode: bool = False) -> None:
        super().__init__(env)
        if env.spec.discrete:
            raise UsageError("motor_fatigue requires continuous actions.")
        self.per_episode = per_episode

    def init_state(self, key: jax.Array) -> jax.Array:
        return jnp.zeros(self.spec.action_size, jnp.float32)

    def transform_action(
        self, state: jax.Array, action: jax.Array, factors: Context
    ) -> tuple[jax.Array, jax.Array]:
        increase = factors["fatigue_rate"] * jnp.abs(action) * (1 - state)
        return state + increase - factors["recovery_rate"] * state, (1 - state) * action

    def reset_state(self, state: jax.Array) -> jax.Array:
        return jnp.zeros_like(state) if self.per_episode else state

    def get_context(self, state: jax.Array) -> Context:
        return {"fatigue": state}
