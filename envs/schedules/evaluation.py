"""The contexts on which a seed is evaluated, and timelines that are fixed at one context."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import Context
from nsbench.environment import MAX_STEPS, EvaluationContexts
from nsbench.envs.schedules.base import Schedule
from nsbench.envs.schedules.piecewise import Piecewise
from nsbench.envs.schedules.timeline import ClockedSchedule, Timeline
from nsbench.utils.control_flow import select_tree

DEFAULT_CONTEXT_COUNT = 8
_MAX_SEARCHED_SEGMENTS = 4096
_MAX_SEGMENTS_UNTIL_REGIME = 2**18  # The limit instead, while a listed regime is missing.
# The limits for a schedule that can only be stepped tick by tick. One with segments is often
# searched to its limit, whereas a drift gives a new context at each visit.
_MAX_SEGMENTED_TICKS, _MAX_DRIFT_TICKS = 2**20, 2**24
_NOMINAL_HORIZON = 1000  # The assumed episode length of a task without a time limit.


class EvaluationOptions(NamedTuple):
    """The scenario's keys `eval_contexts` and `held_out`."""

    max_count: int = DEFAULT_CONTEXT_COUNT
    held_out: Sequence[Mapping[str, np.ndarray]] = ()  # Each has every entry of the context.


def list_contexts(
    timeline: Timeline, options: EvaluationOptions, horizon: int | None, key: jax.Array
) -> EvaluationContexts:
    """Returns the evaluation contexts of the seed whose timeline starts from `key`."""
    count = count_trained_contexts(timeline, options)
    first = timeline.context(timeline.init(key))
    context = {name: jnp.broadcast_to(x, (count, *x.shape)) for name, x in first.items()}
    valid = jnp.ones(count, bool)
    if regimes := _get_listed_regimes(timeline):
        context |= {name: jnp.asarray(rows) for name, rows in regimes.items()}
    elif count > 1:
        context, valid = _ContextSearch(timeline, horizon, count).run(key, context)
    for row in options.held_out:
        context = {name: jnp.append(x, row[name][None], 0) for name, x in context.items()}
    valid = jnp.append(valid, np.ones(len(options.held_out), bool))
    return EvaluationContexts(context, valid, jnp.arange(len(valid)) >= count)


def count_trained_contexts(timeline: Timeline, options: EvaluationOptions) -> int:
    """Returns the number of evaluation contexts that are not held out."""
    if regimes := _get_listed_regimes(timeline):
        return _count_rows(regimes)
    min_count = 1 + sum(_count_rows(regimes) - 1 for regimes in _get_regime_lists(timeline))
    max_count = math.prod(map(_count_values, timeline.schedules))
    return int(min(max(options.max_count, min_count), max_count))


def fix_timeline(timeline: Timeline, get_context: Callable[[jax.Array], Context]) -> Timeline:
    """Returns a copy whose context is `get_context(key)` forever, with the same noise and codes."""
    fixed = copy.copy(timeline)
    fixed.schedules, fixed.key_offsets = [ClockedSchedule(_Fixed(get_context))], [0]
    return fixed


class _Fixed(Schedule):
    """Its state is the context."""

    codes = ()

    def __init__(self, get_context: Callable[[jax.Array], Context]) -> None:
        self._get_context = get_context

    def init(self, key: jax.Array) -> Context:
        return self._get_context(key)

    def step(self, state: Context) -> Context:
        return state

    def context(self, state: Context) -> Context:
        return state


def _count_values(clocked: ClockedSchedule) -> float:
    """Returns an upper bound on the number of distinct contexts of a schedule."""
    if (codes := clocked.schedule.codes) is None:
        return math.inf
    return math.prod(len(x.table) if x.kind == "one_hot" else math.inf for x in codes)


def _get_listed_regimes(timeline: Timeline) -> dict[str, np.ndarray]:
    """Returns the distinct regimes by entry, or {} unless one list is all that varies."""
    varying_names = [set(encoding.names) for encoding in timeline.codes if encoding.size]
    return next((x for x in _get_regime_lists(timeline) if varying_names == [set(x)]), {})


def _get_regime_lists(timeline: Timeline) -> list[dict[str, np.ndarray]]:
    """Returns the distinct regimes by entry, for each schedule that has a list of them."""
    schedules = [x.schedule for x in timeline.schedules if isinstance(x.schedule, Piecewise)]
    return [regimes for x in schedules if (regimes := x.list_distinct_regimes())]


def _count_rows(regimes: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(regimes.values())))


def _is_found(found: Context, context: Mapping[str, Any]) -> jax.Array:
    """Returns whether a row of `found` [count, ...] has all the entries of `context`."""
    matches = [(found[name] == x).reshape(len(found[name]), -1) for name, x in context.items()]
    return jnp.concatenate(matches, axis=1).all(axis=1).any()


class _SearchState(NamedTuple):
    schedules: tuple[Any, ...]
    step: jax.Array
    visit_count: jax.Array
    found_count: jax.Array
    found: Context  # Each entry is [count, ...].


class _ContextSearch:
    """Finds a seed's first `count` distinct contexts, assuming that no episode ends early.

    It visits the start of each segment. If only drift varies, it visits evenly spaced steps. One
    row is reserved for each listed regime that is still missing, so that a faster schedule cannot
    fill all rows before that regime starts.
    """

    def __init__(self, timeline: Timeline, horizon: int | None, count: int) -> None:
        self._timeline, self._count = timeline, count
        self._horizon = horizon if horizon and horizon < MAX_STEPS else _NOMINAL_HORIZON
        self._varying = {i: x for i, x in enumerate(timeline.schedules) if _count_values(x) > 1}
        self._segmented = {i: x for i, x in self._varying.items() if x.schedule.has_segments}
        self._max_steps = min(map(self._get_step_limit, self._varying.values()))
        self._regime_lists = _get_regime_lists(timeline)

    def run(self, key: jax.Array, found: Context) -> tuple[Context, jax.Array]:
        """Returns the contexts and the validity mask. `found` repeats the first context."""
        keys = self._timeline.get_schedule_keys(key)

        def should_continue(state: _SearchState) -> jax.Array:
            has_missing = self._count_missing_regimes(state.found) > 0
            max_visits = jnp.where(has_missing, _MAX_SEGMENTS_UNTIL_REGIME, _MAX_SEARCHED_SEGMENTS)
            has_budget = (state.visit_count < max_visits) & (state.step < self._max_steps)
            return has_budget & (state.found_count < self._count)

        def visit_next(state: _SearchState) -> _SearchState:
            offset = self._get_next_offset(state)
            is_in_range = offset <= self._max_steps - state.step
            steps = jnp.where(is_in_range, offset, 0)
            schedules = list(state.schedules)
            context: Context = {}
            for index, clocked in self._varying.items():
                skipped = self._skip_steps(
                    clocked, schedules[index], keys[index], state.step, steps
                )
                schedules[index] = skipped
                context |= clocked.context(skipped)
            row = state.found_count
            extended = state.found | {k: state.found[k].at[row].set(x) for k, x in context.items()}
            has_free_row = row + self._count_missing_regimes(extended) < self._count
            is_added = has_free_row & ~_is_found(state.found, context)
            return _SearchState(
                schedules=tuple(schedules),
                step=jnp.where(is_in_range, state.step + steps, self._max_steps),
                visit_count=state.visit_count + 1,
                found_count=state.found_count + is_added,
                found=select_tree(is_added, extended, state.found),
            )

        zero, one = jnp.int32(0), jnp.int32(1)
        state = _SearchState(self._timeline.init(key).schedules, zero, one, one, found)
        state = jax.lax.while_loop(should_continue, visit_next, state)
        return state.found, jnp.arange(self._count) < state.found_count

    def _count_missing_regimes(self, found: Context) -> jax.Array:
        """Returns the number of listed regimes that are in no row of `found`."""
        are_found = [jax.vmap(_is_found, (None, 0))(found, x) for x in self._regime_lists]
        return sum(((~x).sum(dtype=jnp.int32) for x in are_found), jnp.int32(0))

    def _get_next_offset(self, state: _SearchState) -> jax.Array:
        """Returns the number of steps to the next visit."""
        if not self._segmented:
            span = min(max(map(self._get_drift_span, self._varying.values())), self._max_steps)
            return jnp.int32(max(span // (self._count - 1), 1))
        offsets, episode_step = [], state.step % self._horizon
        for index, (schedule, clock) in self._segmented.items():
            ticks = schedule.get_remaining_ticks(state.schedules[index], _MAX_SEGMENTED_TICKS)
            if clock == "episodes":
                max_ticks = MAX_STEPS // self._horizon  # The product must fit in int32.
                offsets.append(jnp.minimum(ticks, max_ticks) * self._horizon - episode_step)
            elif clock == "episode_steps":
                offsets.append(jnp.minimum(ticks, self._horizon - episode_step))
            else:
                offsets.append(ticks)
        return jnp.stack(offsets).min()

    def _get_step_limit(self, clocked: ClockedSchedule) -> int:
        schedule, clock = clocked
        if type(schedule).skip_ticks is not Schedule.skip_ticks:
            return MAX_STEPS
        ticks = _MAX_SEGMENTED_TICKS if schedule.has_segments else _MAX_DRIFT_TICKS
        return min(ticks * self._horizon, MAX_STEPS) if clock == "episodes" else ticks

    def _get_drift_span(self, clocked: ClockedSchedule) -> int:
        """Returns the number of steps in which a drift covers its range."""
        ticks = clocked.schedule.timescale
        if clocked.clock == "episodes":
            return max(ticks, self._count - 1) * self._horizon
        return min(ticks, self._horizon - 1) if clocked.clock == "episode_steps" else ticks

    def _skip_steps(
        self,
        clocked: ClockedSchedule,
        state: Any,
        key: jax.Array,
        step: jax.Array,
        steps: jax.Array,
    ) -> Any:
        """Returns the schedule's state at `step + steps`, given its `state` at `step`."""
        episode, episode_step = jnp.divmod(step + steps, self._horizon)
        if clocked.clock == "episodes":
            return clocked.schedule.skip_ticks(state, episode - step // self._horizon)
        if clocked.clock == "episode_steps":
            restarts = episode > step // self._horizon
            state = jax.lax.cond(restarts, lambda: clocked.init(key, episode), lambda: state)
            steps = jnp.where(restarts, episode_step, steps)
        return clocked.schedule.skip_ticks(state, steps)
