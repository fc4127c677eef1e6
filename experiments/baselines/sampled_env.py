"""An environment that simulates a sample of episodes, and runs only the schedule between them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.typing import ArrayLike

from nsbench.agents.baselines import sample_uniform_action
from nsbench.environment import Environment, Regime, Step, Wrapper
from nsbench.envs.lsmdp import LSMDP, EnvState
from nsbench.envs.schedules.timeline import TimelineState
from nsbench.experiments.baselines.design import SampleDesign, design_sample
from nsbench.runtime import hardware
from nsbench.utils.control_flow import apply_if
from nsbench.utils.random_keys import KEY_OFFSET

_WINDOW_KEY = KEY_OFFSET + 64  # Above the other values that are folded into a seed's key.


class SampledState(NamedTuple):
    env: EnvState
    anchor: EnvState  # The state at the start of the current window.
    key: jax.Array
    step_count: jax.Array  # [] int32. Simulated steps only.


class SampledEnv(Wrapper):
    """Each window starts a new episode at a random position in its stratum of the seed's schedule.

    The observation before a window's first step is stale, so it suits only agents that ignore it.
    """

    env: LSMDP

    def __init__(self, env: Environment, design: SampleDesign) -> None:
        super().__init__(env)
        self.name, self.spec, self._design = env.name, env.spec, design

    def init(self, key: jax.Array) -> tuple[SampledState, jax.Array]:
        state, obs = self.env.init(key)
        return SampledState(state, state, jax.random.fold_in(key, _WINDOW_KEY), jnp.int32(0)), obs

    def step(self, state: SampledState, action: jax.Array) -> tuple[SampledState, Step]:
        window_steps = self._design.window_steps
        state = apply_if(state.step_count % window_steps == 0, self._start_window, state)
        env_state, step = self.env.step(state.env, action)
        state = state._replace(env=env_state, step_count=state.step_count + 1)
        is_window_end = state.step_count % window_steps == 0
        return state, step._replace(truncated=(step.truncated | is_window_end) & ~step.terminated)

    def regime(self, state: SampledState) -> Regime:
        return self.env.regime(state.env)

    def _start_window(self, state: SampledState) -> SampledState:
        design = self._design
        window, edges = state.step_count // design.window_steps, jnp.asarray(design.edges)
        key = jax.random.fold_in(state.key, window)
        center = jax.random.randint(key, (), edges[window], edges[window + 1], jnp.int32)
        start = jnp.maximum(center - design.window_steps // design.horizon // 2, 0)
        anchor = jax.lax.while_loop(lambda x: x.episode < start, self._skip_episode, state.anchor)
        env_state = anchor
        if design.can_terminate:  # Episode numbers recur in later windows, and need new keys.
            timeline = anchor.timeline._replace(key=jax.random.fold_in(key, _WINDOW_KEY + 1))
            env_state = anchor._replace(key=jax.random.fold_in(key, _WINDOW_KEY), timeline=timeline)
        return state._replace(env=env_state, anchor=anchor)

    def _skip_episode(self, state: EnvState) -> EnvState:
        """Advances the schedule by one horizon, and starts the next episode."""
        timeline = self.env.timeline

        def advance_clock(_: jax.Array, timeline_state: TimelineState) -> TimelineState:
            return timeline.advance_clock(timeline_state, state.episode, jnp.array(False))

        advanced = jax.lax.fori_loop(0, self._design.horizon, advance_clock, state.timeline)
        params = self.env.compute_params(timeline.get_applied_context(advanced))
        return self.env.reset(state._replace(timeline=advanced, params=params))[0]


def choose_design(env: Environment, steps: int) -> SampleDesign | None:
    """Returns the sample for `env`, or None if a full-length run is required or is cheap."""
    # A wrapper can keep state across episodes, which skipping them would change.
    if type(env) is not LSMDP or not env.spec.horizon or is_cheap(env):
        return None
    if any(map(_has_rare_regimes, [env.definition, *env.definition.get("schedules", [])])):
        return None
    can_terminate = _can_terminate(env)
    if can_terminate and any(x.clock == "episodes" for x in env.timeline.schedules):
        return None  # The schedule's position then depends on the length of every episode.
    return design_sample(steps, env.spec.horizon, can_terminate)


def is_cheap(env: Environment) -> bool:
    """Returns whether a step has neither physics nor rendering, and so takes about 1 µs."""
    return env.engine == "jax" and not env.spec.pixels


def _has_rare_regimes(schedule: Mapping[str, Any]) -> bool:
    """Returns whether a regime can have a fraction of the steps that a sample would miss."""
    has_unequal_durations = any("duration" in regime for regime in schedule.get("regimes", []))
    return has_unequal_durations or schedule.get("order", "cycle") not in ("cycle", "random")


def _can_terminate(env: LSMDP) -> bool:
    """Returns False only if terminations are disabled or the task's flag is the constant False."""
    if not env.definition.get("terminate", True):
        return False

    def get_terminated(key: jax.Array) -> ArrayLike:
        (state, _), action = env.init(key), sample_uniform_action(env.spec, key)
        return env.task.step(env.default_params | state.params, state.task, action, key)[
            1
        ].terminated

    with hardware.use_standard_numerics():
        (flag,) = jax.make_jaxpr(get_terminated)(jax.eval_shape(jax.random.key, 0)).jaxpr.outvars
    return not isinstance(flag, Literal) or bool(flag.val)
