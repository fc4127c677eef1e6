"""With `-n0 -s --full`, this file prints the coverage figures of docs/validation.md."""

import math

import numpy as np
import pytest
import scipy.stats

from nsbench.analysis import intervals


def test_mean_has_the_t_interval():
    seeds = [0, 25, 50, 75, 100]
    mean, low, high = intervals.estimate_mean(seeds)
    assert (low, high) == pytest.approx(
        tuple(scipy.stats.ttest_1samp(seeds, 0).confidence_interval())
    )
    assert mean == 50 and high - low > 40
    assert intervals.estimate_mean([*seeds, math.nan], skip_missing=True) == (mean, low, high)
    assert np.isnan(intervals.estimate_mean([*seeds, math.nan])).all()


def test_estimate_of_one_seed_has_no_interval():
    one = [np.array([[3.0, 1.0]])] * 7
    for value, *bounds in (
        intervals.estimate_mean([3.0]),
        intervals.estimate_median([3.0]),
        intervals.estimate_ratio(one),
        intervals.estimate_interquartile_mean(one),
    ):
        assert value == pytest.approx(3) and np.isnan(bounds).all()


def test_ratio_bounds_are_the_critical_values_of_a_t_test():
    numerator, denominator = np.array([3.0, 5, 4, 8, 6]), np.array([7.0, 9, 6, 12, 8])
    value, *bounds = intervals.estimate_ratio([np.c_[numerator, denominator]])
    assert value == pytest.approx(26 / 42)
    for bound in bounds:
        assert scipy.stats.ttest_1samp(numerator - bound * denominator, 0).pvalue == pytest.approx(
            0.05
        )
    assert intervals.estimate_ratio([np.c_[numerator, denominator - 8]])[1:] == (
        -math.inf,
        math.inf,
    )
    assert np.isnan(intervals.estimate_ratio([np.c_[numerator, -denominator]])).all()


def test_median_accepts_infinite_values():
    assert intervals.estimate_median([4, 1, math.inf, 2, 3, math.nan]) == (3, 1, math.inf)


def test_aggregates_match_hand_computed_values():
    strata = [np.array([[0.0, 2], [1, 1], [2, 3]]), np.array([[4.0, 9], [9, 10], [30, 11]])]
    scores = [0, 0.5, 1, 0.4, 0.9, 3]  # The oracle's means are 2 and 10.
    assert intervals.estimate_interquartile_mean(strata).value == pytest.approx(0.7)
    assert scipy.stats.trim_mean(scores, 0.25) == pytest.approx(0.7)
    assert intervals.estimate_profile(strata, np.array([-1, 0.5, 3])).value.tolist() == [1, 0.5, 0]
    # Of nine pairs in each: one win and two ties, and three wins and one tie.
    assert intervals.estimate_improvement_probability(strata).value == pytest.approx(5.5 / 18)


def test_interquartile_mean_weights_scenarios_equally():
    strata = [np.tile([0.2, 1], (4, 1)), np.tile([0.8, 1], (40, 1))]
    assert intervals.estimate_interquartile_mean(strata).value == pytest.approx(0.5)


def test_interquartile_mean_is_unbounded_if_the_normalizer_may_be_zero():
    value, low, high = intervals.estimate_interquartile_mean([np.c_[1:6, [30.0, -5, -4, 2, 20]]])
    assert 0 < low < value < 1 and high == math.inf


def test_improvement_probability_of_one_has_a_wide_interval():
    value, low, high = intervals.estimate_improvement_probability([np.c_[5:10, 0:5].astype(float)])
    assert value == high == 1 and 0.4 < low < 0.8


NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.gamma(4, size=shape) / 2 - 2,
    "heavy-tailed": lambda rng, shape: rng.standard_t(4, size=shape) / math.sqrt(2),
}
LEVELS = np.array([0.1, 0.3, 0.5, 0.6, 0.8, 0.9, 1.1])
SCALES = np.array([0.1, 0.3, 0.2, 0.35, 0.05, 0.3, 0.15])


def sample_scores(rng, noise, seeds):
    """Returns [scenarios, seeds, 2] correlated scores of an agent and an oracle of mean 1."""
    deviations = 0.5 * noise(rng, (7, seeds, 1)) + 0.87 * noise(rng, (7, seeds, 2))
    return np.stack([LEVELS, np.ones(7)], axis=1)[:, None] + SCALES[:, None, None] * deviations


ESTIMATES = {  # Each estimator, and an independent computation of its true value.
    "mean": (lambda x: intervals.estimate_mean(x[1, :, 0]), lambda x: LEVELS[1]),
    "difference": (
        lambda x: intervals.estimate_mean(x[1, :, 1] - x[1, :, 0]),
        lambda x: 1 - LEVELS[1],
    ),
    "median": (lambda x: intervals.estimate_median(x[1, :, 0]), lambda x: np.median(x[1, :, 0])),
    "ratio": (lambda x: intervals.estimate_ratio(x[3:4]), lambda x: LEVELS[3]),
    "gap": (  # Each scenario is scaled by its oracle's mean. The context-free agent scores 0.2.
        lambda x: intervals.estimate_ratio((x - 0.2) / x[..., 1:].mean(axis=1, keepdims=True)),
        lambda x: (LEVELS.mean() - 0.2) / 0.8,
    ),
    "iqm": (
        intervals.estimate_interquartile_mean,
        lambda x: scipy.stats.trim_mean(x[..., 0].ravel(), 0.25),
    ),
    "profile": (
        lambda x: intervals.estimate_profile(x, np.array([0.7])),
        lambda x: np.mean(x[..., 0] > 0.7),
    ),
    "probability": (
        intervals.estimate_improvement_probability,
        lambda x: np.mean(x[:, 1:, 0] > x[:, :-1, 1]),
    ),
}


@pytest.mark.parametrize("seeds", [5, 30])
@pytest.mark.parametrize("name", ESTIMATES)
def test_interval_coverage_is_between_92_and_98_percent(name, seeds, full, monkeypatch):
    estimate, compute_true_value = ESTIMATES[name]
    experiment_count = 4000 if full else 600
    if not full:
        monkeypatch.setattr(intervals, "RESAMPLE_COUNT", 250)
    for kind in NOISES if full else ["normal"]:
        rng = np.random.default_rng(seeds)
        true_value = compute_true_value(sample_scores(rng, NOISES[kind], 100_000))
        estimates = [
            estimate(sample_scores(rng, NOISES[kind], seeds)) for _ in range(experiment_count)
        ]
        coverage = np.mean(
            [(low <= true_value) & (true_value <= high) for _, low, high in estimates]
        )
        print(f"\n{name}, {seeds} seeds, {kind}: {coverage:.1%}", end="")
        assert 0.92 <= coverage <= 0.98


def test_score_iqm_is_the_mean_of_the_middle_half_of_unclipped_scores():
    estimate = intervals.estimate_score_iqm([[-3, 0.2, 0.4, 0.1], [1.2, 1.4, 9, 1.5]])
    assert estimate.value == pytest.approx((0.2 + 0.4 + 1.2 + 1.4) / 4)
    assert estimate.low < estimate.value < estimate.high
    assert np.isnan(intervals.estimate_score_iqm([[0.1, 0.2], [np.nan, 1]])).all()
