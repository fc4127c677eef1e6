"""Combines the schedules of a scenario, each on a clock, and adds noise to their contexts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import Context, ContextEncoding, encode_context, make_scaled_encoding
from nsbench.environment import Regime
from nsbench.envs.factors.base import FACTORS
from nsbench.envs.factors.binding import Knob
from nsbench.envs.schedules.base import Schedule
from nsbench.envs.schedules.piecewise import hash_name
from nsbench.envs.task import Task
from nsbench.errors import UsageError
from nsbench.utils.control_flow import apply_if
from nsbench.utils.pytrees import declare_format_1_fields

CLOCKS = ("steps", "episodes", "episode_steps")

# Values that are folded into the timeline's key. They exceed every segment index.
_SCHEDULE_KEY_OFFSET, _NOISE_KEY = 2**31, 2**31 - 1


class ClockedSchedule(NamedTuple):
    """A schedule and its clock. On the clock "episode_steps", it restarts with each episode."""

    schedule: Schedule
    clock: str = "steps"

    def context(self, state: Any) -> Context:
        """Returns the schedule's context as float32."""
        return {name: jnp.float32(x) for name, x in self.schedule.context(state).items()}

    def init(self, key: jax.Array, episode: jax.Array | int) -> Any:
        """Returns the schedule's first state. Only the clock "episode_steps" uses `episode`."""
        is_per_episode = self.clock == "episode_steps"
        return self.schedule.init(jax.random.fold_in(key, episode) if is_per_episode else key)

    def advance_clock(
        self, state: Any, key: jax.Array, episode: jax.Array, done: jax.Array, stepped: bool
    ) -> tuple[Any, jax.Array]:
        """Returns the next state, and whether a segment starts. See `Timeline.advance_clock`."""
        if self.clock == "episodes":
            next_state = apply_if(done, self.schedule.step, state)
        else:
            next_state = self.schedule.step(state) if stepped else state
        is_start = self.schedule.segment(next_state) != self.schedule.segment(state)
        if self.clock == "episode_steps":
            return apply_if(done, lambda _: self.init(key, episode), next_state), is_start | done
        return next_state, is_start


@declare_format_1_fields(schedules="strands", step_count="steps")
class TimelineState(NamedTuple):
    """The state of a timeline at the next step. `Regime` defines `segment`, `age` and `changed`."""

    key: jax.Array
    schedules: tuple[Any, ...]  # The state of each schedule.
    segment: jax.Array
    age: jax.Array
    changed: jax.Array
    step_count: jax.Array | None  # It keys the noise, and is None without jitter or a hint.


class Timeline:
    """Runs several schedules together. A segment starts whenever one of them starts a segment.

    Args:
      task: the task to which the contexts apply.
      schedules: the scenario's main schedule, followed by the others.
      jitter: for each entry, the standard deviation of per-step noise on the applied value.
      hint: for each entry, the standard deviation of additional noise on the hint only.

    Attributes:
      bindings: the entries of the context, in their order of application.
      codes: the encodings that turn a context into features.
      sizes: the number of scalars in each entry.
      key_offsets: for each schedule after the first, the value that is folded into its key.
    """

    def __init__(
        self,
        task: Task,
        schedules: Sequence[ClockedSchedule],
        jitter: Mapping[str, float] | None = None,
        hint: Mapping[str, float] | None = None,
    ) -> None:
        self.schedules = schedules
        self._noise_stds = {"jitter": jitter or {}, "hint": hint or {}}
        self.key_offsets: list[int] = []
        self.bindings: list[Knob] = []
        self.codes: list[ContextEncoding] = []
        self.sizes: dict[str, int] = {}
        for clocked in schedules:
            shapes = jax.eval_shape(lambda s=clocked: s.context(s.init(jax.random.key(0), 0)))
            for name, value in shapes.items():
                if name in self.sizes:
                    raise UsageError(f"{name} is given twice.")
                self.bindings.append(binding := Knob(task, name))
                if value.shape not in ((), (binding.size or -1,)):
                    raise UsageError(f"a schedule gives {name} a value of shape {value.shape}.")
                self.sizes[name] = value.size
                if clocked.schedule.codes is None:
                    self.codes.append(make_scaled_encoding([name], np.zeros(value.shape), 1))
            self.codes += clocked.schedule.codes or []
            self.key_offsets.append(_SCHEDULE_KEY_OFFSET + hash_name(",".join(shapes)))
        factor_names = [*FACTORS, *task.wrapper_factors]
        self.bindings.sort(key=lambda x: (factor_names.index(x.factor_name), x.name))

    def init(self, key: jax.Array) -> TimelineState:
        """Returns the state at the first step."""
        keys = self.get_schedule_keys(key)
        states = tuple(s.init(k, 0) for s, k in zip(self.schedules, keys, strict=True))
        step_count = jnp.int32(0) if any(self._noise_stds.values()) else None
        return TimelineState(key, states, jnp.int32(0), jnp.int32(1), jnp.array(False), step_count)

    def advance_clock(
        self, state: TimelineState, episode: jax.Array, done: jax.Array, stepped: bool = True
    ) -> TimelineState:
        """Returns the state at the next step.

        Args:
          state: the current state.
          episode: [] int32, the episode index of the next step.
          done: [] bool, whether an episode has just ended.
          stepped: False if the episode was reset without a step.
        """
        states, starts, changes = [], [], []
        keys = self.get_schedule_keys(state.key)
        for schedule, old, key in zip(self.schedules, state.schedules, keys, strict=True):
            new, is_start = schedule.advance_clock(old, key, episode, done, stepped)
            states.append(new)
            starts.append(is_start)
            changes.append(is_start & has_changed(schedule.context(old), schedule.context(new)))
        is_start, changed = jnp.stack(starts).any(), jnp.stack(changes).any()
        if not stepped:  # The next step may already be the first of a segment.
            is_start, changed = is_start & (state.age > 1), changed | state.changed
        segment, age = state.segment + is_start, jnp.where(is_start, 1, state.age + stepped)
        step_count = None if state.step_count is None else state.step_count + stepped
        return TimelineState(state.key, tuple(states), segment, age, changed, step_count)

    def regime(self, state: TimelineState) -> Regime:
        """Returns the regime of the next step."""
        context, hint = self.context(state), {}
        if state.step_count is not None:
            hint = self._add_noise(state, self.get_applied_context(state), "hint")
        features = encode_context(self.codes, context)
        return Regime(context, features, state.segment, state.age, state.changed, hint)

    def context(self, state: TimelineState) -> Context:
        """Returns the union of the schedules' contexts, without noise."""
        contexts = map(ClockedSchedule.context, self.schedules, state.schedules)
        return {name: value for context in contexts for name, value in context.items()}

    def get_applied_context(self, state: TimelineState) -> Context:
        """Returns the context that the task receives: with jitter, clipped to the valid ranges."""
        context = self._add_noise(state, self.context(state), "jitter")
        for binding in self.bindings:
            if binding.name in self._noise_stds["jitter"]:
                value = context[binding.name]
                rounded = jnp.round(value) if binding.factor.whole else value
                clipped = jnp.clip(rounded, binding.low, binding.high)
                context[binding.name] = jnp.where(jnp.isinf(value), value, clipped)
        return context

    def split_table(self, encoding: ContextEncoding) -> dict[str, np.ndarray]:
        """Returns the columns [rows, entry size] of an encoding's table, by entry."""
        offsets = np.cumsum([self.sizes[name] for name in encoding.names])[:-1]
        columns = np.split(np.array(encoding.table), offsets, axis=1)
        return dict(zip(encoding.names, columns, strict=True))

    def _add_noise(self, state: TimelineState, context: Context, kind: str) -> Context:
        """Returns `context` with the Gaussian noise of `kind`, which is "jitter" or "hint"."""
        if state.step_count is None:
            return context
        key = jax.random.fold_in(jax.random.fold_in(state.key, _NOISE_KEY), state.step_count)
        noisy = dict(context)
        for name, std in self._noise_stds[kind].items():
            entry_key = jax.random.fold_in(key, hash_name(f"{kind} {name}"))
            noisy[name] += std * jax.random.normal(entry_key, noisy[name].shape, jnp.float32)
        return noisy

    def get_schedule_keys(self, key: jax.Array) -> list[jax.Array]:
        """Returns one key per schedule. Each depends only on the names of its own entries."""
        return [key, *(jax.random.fold_in(key, np.uint32(x)) for x in self.key_offsets[1:])]


def has_changed(old: Context, new: Context) -> jax.Array:
    """Returns whether any entry of `new` differs from that of `old`."""
    return jnp.array([jnp.any(old[name] != new[name]) for name in old], bool).any()
