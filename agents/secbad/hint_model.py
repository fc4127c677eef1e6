"""A conjugate Gaussian model of a hint that is constant within a segment, apart from noise."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nsbench.agents.common.running_statistics import Moments

_MIN_RELATIVE_VARIANCE = 1e-8  # It keeps the likelihood of a noise-free hint finite.


class HintModel(NamedTuple):
    """The prior of a segment's mean and the noise around it, estimated from one stream's hints."""

    hints: Moments
    differences: Moments  # The absolute differences of consecutive hints.
    previous_hint: jax.Array

    @classmethod
    def init(cls, hint_size: int) -> Self:
        return cls(Moments.init((hint_size,)), Moments.init((hint_size,)), jnp.zeros(hint_size))

    def add_hint(self, hint: jax.Array) -> "HintModel":
        difference = jnp.abs(hint - self.previous_hint) * (self.hints.samples > 0)
        return HintModel(self.hints.add(hint), self.differences.add(difference), hint)

    @property
    def noise_variance(self) -> jax.Array:
        """For noise of standard deviation σ, the mean absolute difference is 2σ/√π.

        The differences include the context changes, which bias the estimate upward.
        """
        min_variance = _MIN_RELATIVE_VARIANCE * (1 + self.hints.mean**2)
        return math.pi / 4 * self.differences.mean**2 + min_variance

    def compute_log_likelihood(self, segment: Moments, hint: jax.Array) -> jax.Array:
        """Returns the predictive log-density of `hint`, given the earlier hints of its segment."""
        prior_mean, prior_variance, noise = (
            self.hints.mean,
            self.hints.variance,
            self.noise_variance,
        )
        prior_weight = noise / (noise + segment.samples * prior_variance)
        mean = prior_weight * prior_mean + (1 - prior_weight) * segment.mean
        std = jnp.sqrt(prior_weight * prior_variance + noise)
        return jax.scipy.stats.norm.logpdf(hint, mean, std).sum()
