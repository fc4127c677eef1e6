"""A circular replay buffer that stores each observation, and each stacked frame, only once."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Situated, Transition
from nsbench.agents.sac.settings import SACSettings
from nsbench.environment import Spec
from nsbench.errors import UsageError
from nsbench.utils.pytrees import declare_format_1_fields


@declare_format_1_fields(has_step="taken")
class Rows(NamedTuple):
    """[capacity] An observation and the step taken from it. The next row has its successor."""

    obs: jax.Array  # For images, only the newest frame, as uint8.
    context: jax.Array
    depth: jax.Array  # The number of its earlier frames that the preceding rows hold.
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    has_step: jax.Array  # False for the last observation of an episode.


class ReplayState(NamedTuple):
    rows: Rows
    head: jax.Array  # The index of the newest observation.
    filled: jax.Array  # The number of rows in use.


class ReplayBuffer:
    """Pure functions of a `ReplayState`. `replay` and `replay_mb` limit the capacity."""

    def __init__(self, spec: Spec, settings: SACSettings, context_size: int) -> None:
        self.spec, self.context_size, self._frame_shape = spec, context_size, spec.obs_shape
        if spec.pixels:
            self._frame_shape = *spec.obs_shape[:2], spec.obs_shape[2] // spec.frames
        self._dtype = jnp.dtype(jnp.uint8 if spec.pixels else jnp.float32)
        frame_bytes = math.prod(self._frame_shape) * self._dtype.itemsize
        self.capacity = min(settings.replay, settings.replay_mb * 2**20 // frame_bytes)
        if self.capacity < 4 * spec.frames:
            raise UsageError(
                f"replay={settings.replay:,} and replay_mb={settings.replay_mb:,} hold "
                f"{self.capacity} observations, but at least {4 * spec.frames} are required."
            )

    def init(self) -> ReplayState:
        rows = Rows(
            obs=jnp.zeros((self.capacity, *self._frame_shape), self._dtype),
            context=jnp.zeros((self.capacity, self.context_size), jnp.float32),
            depth=jnp.zeros(self.capacity, jnp.int32),
            action=jnp.zeros((self.capacity, self.spec.action_size), jnp.float32),
            reward=jnp.zeros(self.capacity, jnp.float32),
            terminated=jnp.zeros(self.capacity, bool),
            has_step=jnp.zeros(self.capacity, bool),
        )
        return ReplayState(rows, jnp.int32(-1), jnp.int32(0))

    def add_step(
        self, state: ReplayState, last: Transition, has_last: jax.Array, obs: Situated
    ) -> ReplayState:
        """Stores the previous transition `last`, if `has_last`, and the current observation."""
        rows, head = state.rows, state.head
        is_first = ~has_last | last.terminated | last.truncated
        added_count = jnp.int32(has_last) + is_first
        next_depth = jnp.minimum(rows.depth[head] + 1, self.spec.frames - 1)
        rows = _write_row(rows, head, action=last.action, reward=last.reward)
        rows = _write_row(rows, head, terminated=last.terminated, has_step=has_last)
        writes = (1, last.next_obs, next_depth), (added_count, obs, next_depth * ~is_first)
        for offset, (frame, context), depth in writes:
            if self.spec.pixels:
                frame = jnp.round(255 * frame[..., -self._frame_shape[2] :])
            index = (head + offset) % self.capacity
            rows = _write_row(rows, index, obs=frame, context=context, depth=depth, has_step=False)
        filled = jnp.minimum(state.filled + added_count, self.capacity)
        return ReplayState(rows, (head + added_count) % self.capacity, filled)

    def sample_batch(
        self, state: ReplayState, key: jax.Array, count: int
    ) -> tuple[Transition, jax.Array]:
        """Returns [count] random rows, with uint8 images, and a mask of those that have a step."""
        # In a full buffer, the earlier frames of the oldest rows have been overwritten.
        usable_count = jnp.minimum(state.filled, self.capacity - self.spec.frames + 1)
        index = (state.head - jax.random.randint(key, (count,), 1, usable_count)) % self.capacity
        rows = state.rows

        def read_obs(index: jax.Array) -> Situated:
            lags = reversed(range(self.spec.frames))
            frames = [rows.obs[index - jnp.minimum(lag, rows.depth[index])] for lag in lags]
            return Situated(jnp.concatenate(frames, axis=-1), rows.context[index])

        obs, next_obs = read_obs(index), read_obs((index + 1) % self.capacity)
        action, reward, terminated = rows.action[index], rows.reward[index], rows.terminated[index]
        batch = Transition(obs, action, reward, next_obs, terminated, jnp.zeros(count, bool))
        return batch, rows.has_step[index]


def _write_row(rows: Rows, index: jax.Array, **values: jax.typing.ArrayLike) -> Rows:
    for name, value in values.items():
        column = getattr(rows, name)
        rows = rows._replace(**{name: column.at[index].set(jnp.asarray(value, column.dtype))})
    return rows
