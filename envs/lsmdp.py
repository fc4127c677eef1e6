"""The latent situational MDP: a task whose parameters follow a hidden context."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.context_encoding import Context, get_encoded_size
from nsbench.environment import Environment, EvaluationContexts, Regime, Spec, Step
from nsbench.envs.factors import actions, rewards, sensors
from nsbench.envs.factors.binding import get_task_params
from nsbench.envs.probe_hooks import LSMDPProbeHooks
from nsbench.envs.schedules import evaluation
from nsbench.envs.schedules.piecewise import INFINITE_DURATION, Piecewise
from nsbench.envs.schedules.timeline import ClockedSchedule, Timeline, TimelineState, has_changed
from nsbench.envs.task import Outcome, Params, Task
from nsbench.errors import UsageError
from nsbench.utils import pytrees
from nsbench.utils.control_flow import apply_if
from nsbench.utils.random_keys import KEY_OFFSET

_ACTION_KEY, _SENSOR_KEY = KEY_OFFSET, KEY_OFFSET + 1


class EnvState(NamedTuple):
    task: Any
    history: jax.Array | None  # The buffer of delayed actions.
    timeline: TimelineState
    params: Params  # Only the parameters that depend on the context.
    key: jax.Array  # It is constant. Each step folds in `episode` and `episode_steps`.
    episode: jax.Array  # [] int32.
    episode_steps: jax.Array  # [] int32.


class LSMDP(Environment):
    """A task whose factors follow a timeline. A context change does not reset the task's state.

    Args:
      name: the `env` column of the results.
      task: the task that the factors modify.
      timeline: the schedules of the context.
      horizon: the steps after which an episode is truncated, or None for no truncation.
      terminates: if False, the task's terminations are ignored.
      definition: the scenario definition, for the manifest.
      sources: the scenario's files by name, which a run stores.

    Attributes:
      evaluation_options: the scenario's held-out regimes, and its limit on other contexts.
    """

    evaluation_options = evaluation.EvaluationOptions()

    def __init__(
        self,
        name: str,
        task: Task,
        timeline: Timeline,
        horizon: int | None,
        terminates: bool = True,
        definition: Mapping[str, Any] | None = None,
        sources: Mapping[str, bytes] | None = None,
    ) -> None:
        self.name, self.task, self.timeline, self._terminates = name, task, timeline, terminates
        self.definition, self.sources = definition or {}, {**task.sources, **(sources or {})}
        self.engine, self.codes = task.engine, timeline.codes
        self.default_params = get_task_params(task)
        self.factors = {binding.factor_name for binding in timeline.bindings}
        invalid_fields = {field for x in timeline.bindings for field in x.factor.invalidates}
        self.spec = dataclasses.replace(
            task.spec,
            horizon=horizon,
            context_size=get_encoded_size(self.codes),
            hint_size=sum(timeline.sizes.values()),
            **{field: getattr(Spec, field) for field in invalid_fields},  # The defaults: unknown.
        )

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, key: jax.Array) -> tuple[EnvState, jax.Array]:
        timeline_key, key = jax.random.split(key)
        timeline, zero = self.timeline.init(timeline_key), jnp.int32(0)
        params = self.compute_params(self.timeline.get_applied_context(timeline))
        task_state, history, obs = self._start_episode(params, key, zero)
        return EnvState(task_state, history, timeline, params, key, zero, zero), obs

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state: EnvState, action: jax.Array) -> tuple[EnvState, Step]:
        action, params = jnp.asarray(action), self.default_params | state.params
        steps = state.episode_steps + 1
        key = _get_step_key(state.key, state.episode, steps)
        command, action_key = self._clip_action(action), jax.random.fold_in(key, _ACTION_KEY)
        history, applied = actions.apply_action_factors(params, state.history, command, action_key)
        if applied is not command:
            params["command"] = command
        task_state, outcome = self.task.step(params, state.task, applied, key)
        self._check_outcome(outcome)
        pytrees.check_same_shapes({"task": state.task}, {"task": task_state})
        next_obs = self._apply_sensors(params, outcome.obs, key)
        reward = rewards.apply_reward_factors(params, outcome.reward)

        is_finite = [jnp.isfinite(x).all() for x in (action, outcome.obs, reward)]
        diverged = outcome.diverged | ~jnp.stack(is_finite).all()
        diverged = diverged if self.task.can_diverge else jnp.array(False)
        terminated = jnp.asarray(outcome.terminated, bool) & self._terminates & ~diverged
        timed_out = self.spec.horizon is not None and steps >= self.spec.horizon
        truncated = (diverged | timed_out) & ~terminated
        next_state = state._replace(task=task_state, history=history, episode_steps=steps)
        next_state, obs = self._prepare_step(next_state, next_obs, terminated | truncated)
        return next_state, Step(
            obs=obs,
            next_obs=jnp.where(diverged, obs, next_obs),
            reward=jnp.where(diverged, 0.0, reward),
            terminated=terminated,
            truncated=truncated,
            diverged=diverged,
            regime=self.regime(state),
            diagnostics={},
        )

    @functools.partial(jax.jit, static_argnums=0)
    def reset(self, state: EnvState) -> tuple[EnvState, jax.Array]:
        obs = jnp.zeros(self.spec.obs_shape, jnp.float32)
        return self._prepare_step(state, obs, jnp.array(True), stepped=False)

    def regime(self, state: EnvState) -> Regime:
        return self.timeline.regime(state.timeline)

    def unshifted(self) -> "LSMDP":
        timeline = Timeline(self.task, [ClockedSchedule(Piecewise([INFINITE_DURATION], {}, {}))])
        return LSMDP(self.name, self.task, timeline, self.spec.horizon, self._terminates)

    def list_evaluation_contexts(self, key: jax.Array) -> EvaluationContexts:
        timeline_key, _ = jax.random.split(key)
        return self._list_timeline_contexts(timeline_key)

    def count_evaluation_contexts(self, include_held_out: bool = True) -> int:
        count = evaluation.count_trained_contexts(self.timeline, self.evaluation_options)
        return count + len(self.evaluation_options.held_out) if include_held_out else count

    def fix_context(self, context: Context) -> "LSMDP":
        entries = {name: jnp.asarray(x, jnp.float32) for name, x in context.items()}
        if (sizes := {name: x.size for name, x in entries.items()}) != self.timeline.sizes:
            raise UsageError(f"context must have entries of sizes {self.timeline.sizes}: {sizes}.")
        return self._fix_timeline(lambda _: entries)

    def fix_regime(self, index: int) -> "LSMDP":
        """Returns a copy in which each seed has only its own evaluation context `index`."""

        def get_context(timeline_key: jax.Array) -> Context:
            contexts = self._list_timeline_contexts(timeline_key)
            return {name: rows[index] for name, rows in contexts.context.items()}

        return self._fix_timeline(get_context)

    def make_probe_hooks(self) -> LSMDPProbeHooks:
        """Returns the hooks with which a probe skips the physics."""
        return LSMDPProbeHooks(self)

    def compute_params(self, context: Context) -> Params:
        """Returns the parameters that `context` sets, and those that are derived from them."""
        defaults = params = self.default_params
        for binding in self.timeline.bindings:
            params = binding.apply(dict(params), context[binding.name])
        if unknown := params.keys() - defaults.keys():
            raise UsageError(f"a factor sets {sorted(unknown)}, which this task does not have.")

        def select_changed(params: Params) -> Params:
            changed = {k: jnp.asarray(v) for k, v in params.items() if v is not defaults.get(k)}
            return {k: jnp.float32(v) if v.dtype.kind == "f" else v for k, v in changed.items()}

        return select_changed(self.task.prepare(defaults | select_changed(params)))

    def _list_timeline_contexts(self, timeline_key: jax.Array) -> EvaluationContexts:
        options, horizon = self.evaluation_options, self.spec.horizon
        return evaluation.list_contexts(self.timeline, options, horizon, timeline_key)

    def _fix_timeline(self, get_context: Callable[[jax.Array], Context]) -> "LSMDP":
        env = copy.copy(self)
        env.timeline = evaluation.fix_timeline(self.timeline, get_context)
        env.evaluation_options = evaluation.EvaluationOptions()
        return env

    def _prepare_step(
        self, state: EnvState, obs: jax.Array, done: jax.Array, stepped: bool = True
    ) -> tuple[EnvState, jax.Array]:
        """Applies the context of the next step, and starts a new episode if `done`."""
        episode = state.episode + done
        timeline = self.timeline.advance_clock(state.timeline, episode, done, stepped)
        old, new = map(self.timeline.get_applied_context, (state.timeline, timeline))
        params = apply_if(has_changed(old, new), lambda _: self.compute_params(new), state.params)
        task_state, history, obs = apply_if(
            done,
            lambda _: self._start_episode(params, state.key, episode),
            (state.task, state.history, obs),
        )
        steps = jnp.where(done, 0, state.episode_steps)
        return EnvState(task_state, history, timeline, params, state.key, episode, steps), obs

    def _start_episode(self, params: Params, key: jax.Array, episode: jax.Array) -> tuple[Any, ...]:
        """Returns the task's state, the action history and the observation."""
        params, key = self.default_params | params, _get_step_key(key, episode, 0)
        task_state, obs = self.task.reset(params, key)
        return task_state, actions.init_history(params), self._apply_sensors(params, obs, key)

    def _check_outcome(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Outcome):
            raise UsageError(f"{self.name}'s step must return a state and an nsbench.Outcome.")
        for field in ("reward", "terminated", "diverged"):
            if shape := jnp.shape(getattr(outcome, field)):
                raise UsageError(f"{self.name}'s {field} must be one value, not of shape {shape}.")

    def _apply_sensors(self, params: Params, obs: jax.Array, key: jax.Array) -> jax.Array:
        obs, shape = jnp.asarray(obs, jnp.float32), self.spec.obs_shape
        if obs.shape != shape:
            raise UsageError(f"{self.name}'s observation has shape {obs.shape}, and not {shape}.")
        return sensors.apply_sensor_factors(params, obs, jax.random.fold_in(key, _SENSOR_KEY))

    def _clip_action(self, action: jax.Array) -> jax.Array:
        shape = () if self.spec.discrete else (self.spec.action_size,)
        if action.shape != shape:
            raise UsageError(f"{self.name} takes an action of shape {shape}, not {action.shape}.")
        return self.spec.clip_action(action)


def find_env_state(state: Any) -> EnvState:
    """Returns the `EnvState` inside the state of an `LSMDP`'s wrappers."""

    def is_env_state(node: Any) -> bool:
        return isinstance(node, EnvState)

    env_state: EnvState = next(filter(is_env_state, jax.tree.leaves(state, is_env_state)))
    return env_state


def _get_step_key(key: jax.Array, episode: jax.Array, step: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, episode), step)
