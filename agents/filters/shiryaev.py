"""Shiryaev's sequential test for a change of the context estimate.

A channel's hypotheses also reset on model errors, but the estimate then soon returns. So the test's
evidence is the distance of the estimate from its recent mean, and only a persistent shift raises an
alarm.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nsbench.utils.pytrees import declare_format_1_fields

_ALARM_LOG_ODDS = 4.6  # A probability of 99%.
_MIN_LOG_ODDS = -1e30
_MAX_EVIDENCE = 3.5  # Per step, so that an alarm takes several steps.
_MIN_REFERENCE_RATE = 0.05  # The reference follows a drift, which must not raise an alarm.
_SETTLING_STEPS = 3  # After an alarm, the reference equals the estimate for this many steps.


@declare_format_1_fields(reference="anchor", age_if_changed="young")
class ShiryaevTest(NamedTuple):
    reference: jax.Array  # [size] The moving average of the estimate since the last alarm.
    since_alarm: jax.Array  # [] int32. The number of steps since the last alarm.
    age_at_alarm: jax.Array  # [] The segment's expected age at that alarm.
    log_odds: jax.Array  # [] Of a change since that alarm.
    age_if_changed: jax.Array  # [] The segment's expected age, given such a change.

    @classmethod
    def init(cls, size: int) -> Self:
        reference, zero = jnp.zeros(size, jnp.float32), jnp.float32(0)
        return cls(reference, jnp.int32(0), zero, jnp.float32(_MIN_LOG_ODDS), zero)

    @property
    def age(self) -> jax.Array:
        """The expected age of the segment, which is 1 on the step of a change."""
        age = self.age_at_alarm + self.since_alarm
        return age + jax.nn.sigmoid(self.log_odds) * (self.age_if_changed - age)

    def update(self, estimate: jax.Array, hazard: jax.Array, jump: float) -> tuple[Self, jax.Array]:
        """Tests one estimate.

        Args:
          estimate: [size] the context estimate.
          hazard: the prior probability of a change at this step.
          jump: the distance from `reference` above which `estimate` is evidence of a change.

        Returns:
          The new state, and whether to raise an alarm.
        """
        distance = jnp.sum((estimate - self.reference) ** 2) / jump**2
        evidence = jnp.clip(3 * jnp.log(distance + 1e-30), -_MAX_EVIDENCE, _MAX_EVIDENCE)
        prior = jnp.logaddexp(self.log_odds, jnp.log(hazard))
        age_if_changed = 1 + jnp.exp(self.log_odds - prior) * self.age_if_changed
        log_odds = prior - jnp.log1p(-hazard) + evidence

        alarm = log_odds > _ALARM_LOG_ODDS
        since_alarm = jnp.where(alarm, 0, self.since_alarm + 1)
        sample_count = 1 + jnp.maximum(since_alarm - _SETTLING_STEPS, 0)
        rate = jnp.maximum(1 / sample_count, _MIN_REFERENCE_RATE)
        return self._replace(
            reference=self.reference + rate * (estimate - self.reference),
            since_alarm=since_alarm,
            age_at_alarm=jnp.where(alarm, age_if_changed, self.age_at_alarm),
            log_odds=jnp.where(alarm, _MIN_LOG_ODDS, log_odds),
            age_if_changed=age_if_changed,
        ), alarm
