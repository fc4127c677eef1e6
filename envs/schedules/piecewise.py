"""The piecewise-constant schedule. Segment h has a duration G^h and a context c^h."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import Context, make_one_hot_encoding
from nsbench.envs.schedules.base import Schedule
from nsbench.envs.schedules.distributions import ValueDistribution
from nsbench.envs.schedules.durations import DurationDistribution
from nsbench.utils.control_flow import apply_if
from nsbench.utils.pytrees import declare_format_1_fields

ORDERS = ("cycle", "once", "random")
INFINITE_DURATION = 2**31 - 1  # Exceeds MAX_STEPS.


@declare_format_1_fields(regime_index="regime", remaining_ticks="left")
class PiecewiseState(NamedTuple):
    key: jax.Array
    segment: jax.Array  # [] int32.
    regime_index: jax.Array  # [] int32.
    remaining_ticks: jax.Array  # [] int32. It includes the current tick.
    context: Context
    regime_count: jax.Array | None = None  # [] int32, the regimes so far. Only with `recurrence`.


class Piecewise(Schedule):
    """Each segment selects a regime, and samples its duration and other entries with its own key.

    Args:
      durations: the duration distribution of each regime. Without `regimes`, it has length 1.
      distributions: the entries that each segment samples independently.
      regimes: for each entry, an array with one row per regime.
      order: one of `ORDERS`, or a Markov transition matrix. All but "random" start at regime 0.
        With "once", the last duration must be `INFINITE_DURATION`.
      recurrence: without `regimes`, the probability that a segment repeats an earlier sample,
        which is chosen uniformly among those other than the current one.
    """

    def __init__(
        self,
        durations: Sequence[DurationDistribution],
        distributions: Mapping[str, ValueDistribution],
        regimes: Mapping[str, np.ndarray],
        order: str | np.ndarray = "cycle",
        recurrence: float = 0,
    ) -> None:
        self._durations, self._order, self._recurrence = durations, order, recurrence
        self._distributions = dict(sorted(distributions.items()))
        self._regimes = {name: np.float32(regimes[name]) for name in sorted(regimes)}
        self.codes = [distribution.encoding for distribution in self._distributions.values()]
        if regimes:
            rows = np.column_stack(list(self._regimes.values()))
            self.codes = [make_one_hot_encoding(list(self._regimes), rows), *self.codes]

    def init(self, key: jax.Array) -> PiecewiseState:
        regime_count = jnp.int32(0) if self._recurrence else None
        return self._start_segment(key, jnp.int32(0), jnp.int32(0), regime_count)

    def step(self, state: PiecewiseState) -> PiecewiseState:
        return self.skip_ticks(state, 1)

    def skip_ticks(self, state: PiecewiseState, ticks: jax.Array | int) -> PiecewiseState:
        return apply_if(
            state.remaining_ticks == ticks,
            lambda x: self._start_segment(x.key, x.segment + 1, x.regime_index, x.regime_count),
            state._replace(remaining_ticks=state.remaining_ticks - ticks),
        )

    def get_remaining_ticks(self, state: PiecewiseState, max_ticks: int) -> jax.Array:
        return state.remaining_ticks

    def context(self, state: PiecewiseState) -> Context:
        return state.context

    def segment(self, state: PiecewiseState) -> jax.Array:
        return state.segment

    def list_distinct_regimes(self) -> dict[str, np.ndarray]:
        """Returns the distinct rows of `regimes` in order, by entry."""
        if not self._regimes:
            return {}
        rows = np.column_stack(list(self._regimes.values()))
        indices = np.sort(np.unique(rows, axis=0, return_index=True)[1])
        return {name: np.asarray(values)[indices] for name, values in self._regimes.items()}

    def _start_segment(
        self, key: jax.Array, segment: jax.Array, last: jax.Array, regime_count: jax.Array | None
    ) -> PiecewiseState:
        """Returns the state at the first tick of `segment`, which follows the regime `last`."""
        duration_key, context_key = jax.random.split(jax.random.fold_in(key, segment))
        if regime_count is None:
            regime = self._select_regime(context_key, segment, last)
        else:
            regime = self._select_recurring_regime(context_key, last, regime_count)
            regime_count = jnp.maximum(regime_count, regime + 1)
            # Regime i has the samples that segment i would have without recurrence.
            _, context_key = jax.random.split(jax.random.fold_in(key, regime))
        context = {name: jnp.asarray(values)[regime] for name, values in self._regimes.items()}
        for name, distribution in self._distributions.items():
            # The key depends on the name, so adding an entry does not change the others' samples.
            context[name] = distribution.sample(jax.random.fold_in(context_key, hash_name(name)))
        duration_index = regime if regime_count is None else jnp.int32(0)
        duration = self._sample_duration(duration_key, duration_index)
        return PiecewiseState(key, segment, regime, duration, context, regime_count)

    def _select_recurring_regime(
        self, key: jax.Array, last: jax.Array, regime_count: jax.Array
    ) -> jax.Array:
        """Returns an earlier regime other than `last`, or `regime_count` for a new one."""
        recurrence_key, index_key = jax.random.split(key)
        index = jax.random.randint(index_key, (), 0, regime_count - 1, jnp.int32)
        recurs = jax.random.uniform(recurrence_key, dtype=jnp.float32) < self._recurrence
        return jnp.where(recurs & (regime_count > 1), index + (index >= last), regime_count)

    def _select_regime(self, key: jax.Array, segment: jax.Array, last: jax.Array) -> jax.Array:
        if isinstance(self._order, np.ndarray):
            logits = jnp.log(jnp.asarray(self._order, jnp.float32)[last])
            return jnp.where(segment == 0, 0, jax.random.categorical(key, logits).astype(jnp.int32))
        if self._order == "random":
            return jax.random.randint(key, (), 0, len(self._durations), jnp.int32)
        return segment % len(self._durations)

    def _sample_duration(self, key: jax.Array, regime: jax.Array) -> jax.Array:
        fixed_durations = [0 if callable(duration) else duration for duration in self._durations]
        duration = jnp.array(fixed_durations, jnp.int32)[regime]
        for sample in dict.fromkeys(x for x in self._durations if callable(x)):
            uses_sampler = jnp.array([other is sample for other in self._durations])
            duration = jnp.where(uses_sampler[regime], sample(key), duration)
        return duration


def hash_name(name: str) -> int:
    """Returns an integer below 2^31 to fold into a key."""
    return zlib.crc32(name.encode()) >> 1
