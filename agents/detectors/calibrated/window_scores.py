"""Score statistics of a model's errors over a window, compared with those of earlier windows.

A model's bias changes slowly with the policy, and so cancels in that comparison.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

_MAX_FACTOR = 2.0  # Of each standardized error, action and prediction.
_TYPICAL_SQUARE = 0.7  # Of a clipped error.
_MEAN_RATE, _VARIANCE_RATE, _MIN_VARIANCE = 0.15, 0.03, 0.05
_MAX_DEVIATION, _UNCLIPPED_WINDOWS = 3.0, 10  # An outlier must not hide the next window's.


class WindowScores(NamedTuple):
    """The products of each output's error with each action, 1, the prediction and the error.

    These are the scores for a change of an actuator's gain, an offset, a scale and the noise.
    """

    sums: jax.Array  # [action_size + 3, output_size] Over the current window.
    step_count: jax.Array  # [] Of the current window.
    mean: jax.Array  # The moving average of earlier windows' sums, each divided by √step_count.
    variance: jax.Array  # That of their squared deviations from `mean`.
    window_count: jax.Array  # []

    @classmethod
    def init(cls, action_size: int, output_size: int) -> Self:
        zeros = jnp.zeros((action_size + 3, output_size), jnp.float32)
        return cls(zeros, jnp.int32(0), zeros, zeros, jnp.int32(0))

    def add_step(
        self, errors: jax.Array, predictions: jax.Array, action: jax.Array, is_included: jax.Array
    ) -> "WindowScores":
        """Adds standardized `errors`, `predictions` [output_size] and `action` [action_size]."""
        errors, predictions, action = (
            jnp.clip(x, -_MAX_FACTOR, _MAX_FACTOR) for x in (errors, predictions, action)
        )
        others = jnp.stack([errors, errors * predictions, errors**2 - _TYPICAL_SQUARE])
        scores = jnp.concatenate([action[:, None] * errors, others])
        return self._replace(
            sums=self.sums + is_included * scores, step_count=self.step_count + is_included
        )

    def discard_window(self) -> "WindowScores":
        return self._replace(sums=jnp.zeros_like(self.sums), step_count=jnp.int32(0))

    def close_window(self) -> tuple["WindowScores", jax.Array]:
        """Returns the state for the next window, and the log deviation of this one.

        The deviation is a mean of fourth powers, which favors a change of few scores.
        """
        delta = self.sums * jax.lax.rsqrt(jnp.maximum(self.step_count, 1.0)) - self.mean
        std, count = jnp.sqrt(self.variance + _MIN_VARIANCE), self.window_count + 1
        fourth_powers = (delta / std) ** 4
        limit = jnp.where(count > _UNCLIPPED_WINDOWS, _MAX_DEVIATION * std, jnp.inf)
        delta = jnp.clip(delta, -limit, limit)
        state = self.discard_window()._replace(
            mean=self.mean + jnp.maximum(1 / count, _MEAN_RATE) * delta,
            variance=self.variance
            + jnp.maximum(1 / count, _VARIANCE_RATE) * (delta**2 - self.variance),
            window_count=count,
        )
        return state, 0.5 * jnp.log(jnp.mean(fourth_powers) + 1e-9)
