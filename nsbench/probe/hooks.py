"""What a probe can use of an environment beyond `init` and `step`."""

from typing import Any

import jax

from nsbench.environment import Environment, unwrap_env


class ProbeHooks:
    """The default treats the environment as a black box, and reaches late steps by stepping it.

    Attributes:
      skips_dynamics: whether `make_schedule_envs` returns any environment.
    """

    skips_dynamics = False

    def hash_untraced_physics(self) -> str | None:
        """Returns a hash of the physics inputs that are not in the trace, if there are any."""
        return None

    def make_cpu_env(self) -> Environment | None:
        """Returns an equivalent environment that is cheaper to probe on a CPU, if there is one."""
        return None

    def make_schedule_envs(self) -> list[Environment]:
        """Returns cheap substitutes for the environment that advance only its schedule.

        Their states have the structure of the environment's own.
        """
        return []

    def randomize_state(self, state: Any, key: jax.Array, scale: jax.Array) -> Any:
        """Returns `state` with a new state of the task, at the same point of the schedule.

        Args:
          state: from the environment or a schedule environment, possibly inside wrappers' states.
          key: determines the new state.
          scale: 0 for an initial state, up to 1 for a state far from all initial ones.
        """
        return state


def get_probe_hooks(env: Environment) -> ProbeHooks:
    """Calls `make_probe_hooks` of the environment inside the wrappers of `env`, if it has one."""
    hooks: ProbeHooks = getattr(unwrap_env(env), "make_probe_hooks", ProbeHooks)()
    return hooks
