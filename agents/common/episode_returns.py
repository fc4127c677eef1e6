"""Episode returns, as the pretraining phases report them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class EpisodeReturns(NamedTuple):
    """Sums of rewards, with one entry per environment."""

    discounted: jax.Array  # The discounted sum over the current episode.
    running: jax.Array  # The undiscounted sum over the current episode.
    last: jax.Array  # The return of the last completed episode, or NaN before the first.

    @classmethod
    def init(cls, shape: tuple[int, ...] = ()) -> "EpisodeReturns":
        zeros = jnp.zeros(shape)
        return cls(zeros, zeros, zeros + jnp.nan)

    def add_reward(
        self, reward: jax.Array, done: jax.Array, gamma: float = 1.0
    ) -> tuple["EpisodeReturns", jax.Array]:
        """Returns the sums after one step, and the discounted sum before `done` resets it."""
        discounted, running = gamma * self.discounted + reward, self.running + reward
        last = jnp.where(done, running, self.last)
        return EpisodeReturns(discounted * ~done, running * ~done, last), discounted
