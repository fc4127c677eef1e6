"""Metrics of how one seed run adapts to context changes. docs/metrics.md has the definitions."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nsbench.analysis.scores import Rows, compute_binned_mean


class Recovery(NamedTuple):
    """The response of the reward to changes.

    Attributes:
      dip: the mean drop of the reward after a change.
      steps: the median recovery time. It is infinite if at least half never recover.
      never: the fraction of dwell periods that end before the reward recovers.
    """

    dip: float
    steps: float
    never: float


def compute_recovery(dwell_periods: Rows, since: int = 0) -> Recovery:
    """Returns the recovery over the complete rows of `stays` that start at `since` or later."""
    dip = np.asarray(dwell_periods["dip"], float)
    is_scored = _select_periods(dwell_periods, since) & ~np.isnan(dip)
    if not is_scored.any():
        return Recovery(math.nan, math.nan, math.nan)
    steps = np.asarray(dwell_periods["recovery"], float)[is_scored]
    median = np.median(np.where(np.isnan(steps), np.inf, steps))
    return Recovery(_compute_mean(dip[is_scored]), float(median), _compute_mean(np.isnan(steps)))


def compute_revisit_rewards(dwell_periods: Rows, since: int = 0) -> tuple[float, float]:
    """Returns the mean reward rates at the end of a regime's visit, and at the start of its next.

    The later visits are the complete rows of `stays` that start at step `since` or later.
    """
    if not len(dwell_periods["start"]):
        return math.nan, math.nan
    regime = np.asarray(dwell_periods["regime"])
    order = np.argsort(regime, kind="stable")
    earlier, later = order[:-1], order[1:]
    is_revisit = (regime[earlier] == regime[later]) & _select_periods(dwell_periods, since)[later]
    last_rewards = np.asarray(dwell_periods["last_reward"], float)[earlier[is_revisit]]
    first_rewards = np.asarray(dwell_periods["first_reward"], float)[later[is_revisit]]
    return _compute_mean(last_rewards), _compute_mean(first_rewards)


class Detection(NamedTuple):
    """The accuracy of an agent's alarms.

    Attributes:
      delay: the mean delay of the detected changes, in steps.
      missed: the fraction of changes that were not detected.
      false_share: the fraction of alarms that match no change.
      false_alarms: the number of alarms that match no change.
    """

    delay: float
    missed: float
    false_share: float
    false_alarms: float


def compute_detection(
    changes: ArrayLike, alarms: ArrayLike, since: int = 0, within: float = math.inf
) -> Detection:
    """Matches each change to the first alarm at or after it, if that precedes the next change.

    Args:
      changes: the sorted steps of the context changes.
      alarms: the sorted steps of the alarms.
      since: the first step whose changes and alarms are scored.
      within: the maximum delay of a match.
    """
    changes, alarms = np.asarray(changes), np.asarray(alarms)
    alarm_indices = np.searchsorted(alarms, changes)
    next_alarms = np.append(alarms, np.inf)[alarm_indices]
    delays = next_alarms - changes
    is_detected = (next_alarms < np.append(changes[1:], np.inf)) & (delays <= within)
    is_false = ~np.isin(np.flatnonzero(alarms >= since), alarm_indices[is_detected])
    is_scored = changes >= since
    delay = _compute_mean(delays[is_detected & is_scored])
    missed = _compute_mean(~is_detected[is_scored])
    return Detection(delay, missed, _compute_mean(is_false), int(is_false.sum()))


def compute_reward_by_age(rows: Rows, since: int, ages: np.ndarray) -> np.ndarray:
    """Returns [ages]: the mean reward in each bin of steps since a change.

    It uses the rows of `by_age` whose block ends after step `since`.
    """
    if not len(rows["age"]):
        return np.full(len(ages), np.nan)
    count = np.where(rows["after_change"] & (rows["step"] > since), rows["count"], 0)
    return compute_binned_mean(rows["age"], rows["reward"], count, ages)


def _select_periods(dwell_periods: Rows, since: int) -> np.ndarray:
    """Returns a mask. Counting the incomplete last period only if it recovered would be biased."""
    start = np.asarray(dwell_periods["start"])
    if not len(start):
        return np.zeros(0, bool)
    return (start >= since) & np.asarray(dwell_periods["complete"])


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan
