"""Return-based scaling of the TD error, as in AVG's reference code."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nsbench.agents.common.running_statistics import Moments
from nsbench.utils.control_flow import select_tree


class TDScale(NamedTuple):
    """The statistics of σ² = Var(r) + Var(γ_t) · mean(G²), where G is an undiscounted return."""

    steps: Moments  # [2] Of each step's reward and discount.
    squared_returns: Moments
    open_return: jax.Array  # G so far. As in the reference code, a truncation does not reset it.

    @classmethod
    def init(cls) -> Self:
        return cls(Moments.init((2,)), Moments.init(), jnp.float32(0))

    def update(self, reward: jax.Array, discount: jax.Array, terminated: jax.Array) -> "TDScale":
        total, returns = self.open_return + reward, self.squared_returns
        returns = select_tree(terminated, returns.add(total**2), returns)
        steps = self.steps.add(jnp.stack([reward, discount]))
        return TDScale(steps, returns, jnp.where(terminated, 0.0, total))

    @property
    def sigma(self) -> jax.Array:
        """σ, which is 1 while σ² is at most 0.01 and no episode has terminated."""
        reward_variance, discount_variance = self.steps.variance
        variance = reward_variance + discount_variance * self.squared_returns.mean
        variance = jnp.maximum(variance, 1e-4)
        is_warming_up = (variance <= 0.01) & (self.squared_returns.samples == 0)
        return jnp.where(is_warming_up, 1.0, jnp.sqrt(variance))
