import functools

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

from nsbench.agents.detectors.glr import GLR, MAX_SAMPLES, compute_bernoulli_kl, compute_gaussian_kl

SAMPLE_COUNT = 300


@functools.partial(jax.jit, static_argnums=(1, 2))
def scan_samples(samples, kl, slot_count):
    test = GLR.init(samples.shape[1], slot_count)
    return jax.lax.scan(lambda test, x: test.update(x, kl), test, samples)[1]


def compute_online_ratios(samples, kl, slot_count=32):
    """Returns the statistic after each sample, as [samples, streams]."""
    return np.asarray(scan_samples(samples, kl, slot_count))


def compute_exact_ratio(samples, kl):
    """Returns the statistic [streams] as a maximum over every split of `samples`, in float64."""

    def compute_kl(p, q):
        if kl is compute_gaussian_kl:
            return (p - q) ** 2 / 2
        p = np.clip(p, 0, 1)
        return scipy.special.rel_entr(p, q) + scipy.special.rel_entr(1 - p, 1 - q)

    n, sums = len(samples), np.cumsum(samples, axis=0, dtype=float)
    j = np.arange(1, n)[:, None]
    mean, mean_before, mean_after = sums[-1] / n, sums[:-1] / j, (sums[-1] - sums[:-1]) / (n - j)
    ratios = j * compute_kl(mean_before, mean) + (n - j) * compute_kl(mean_after, mean)
    return ratios.max(axis=0, initial=0)


@pytest.mark.parametrize("kl", [compute_gaussian_kl, compute_bernoulli_kl])
@settings(deadline=None, derandomize=True, max_examples=25, database=None)
@given(st.integers(0, 999), st.lists(st.floats(0, 1), min_size=1, max_size=4))
def test_glr_matches_brute_force_after_every_sample(kl, seed, segment_means):
    rng = np.random.default_rng(seed)
    means = np.repeat(segment_means, SAMPLE_COUNT // len(segment_means))
    continuous = rng.normal(3 * means) if kl is compute_gaussian_kl else rng.uniform(0, means)
    samples = np.float32(np.column_stack([rng.random(SAMPLE_COUNT) < means, continuous, means]))
    expected = [compute_exact_ratio(samples[:n], kl) for n in range(1, SAMPLE_COUNT + 1)]
    np.testing.assert_allclose(compute_online_ratios(samples, kl), expected, rtol=1e-3, atol=2e-3)


@functools.cache
def run_million_samples():
    """Returns samples and ratios. Stream 0 has a late change, and stream 1 is constant."""
    samples = np.float32(np.random.default_rng(0).random((10**6, 2)) < 0.3)
    samples[-300:, 0], samples[:, 1] = np.arange(300) % 2, 0.025
    return samples, compute_online_ratios(samples, compute_bernoulli_kl)


@pytest.mark.optimised
@pytest.mark.xdist_group("glr_million")
def test_glr_matches_brute_force_after_a_million_samples():
    samples, ratios = run_million_samples()
    expected = compute_exact_ratio(samples, compute_bernoulli_kl)
    np.testing.assert_allclose(ratios[-1], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.optimised
@pytest.mark.xdist_group("glr_million")
def test_glr_remains_zero_for_a_million_constant_samples():
    _, ratios = run_million_samples()
    assert ratios[:, 1].max() < 0.01


@pytest.fixture(scope="module")
def overflowing_run():
    """Returns samples and ratios for a ramp of 280 hull vertices in 24 slots, and then a jump."""
    samples = np.float32(np.append(np.linspace(0, 0.1, 280), np.full(20, 3)))[:, None]
    return samples, compute_online_ratios(samples, compute_gaussian_kl, slot_count=24)


@pytest.mark.xdist_group("glr_overflow")
def test_glr_with_too_few_slots_is_a_lower_bound(overflowing_run):
    samples, ratios = overflowing_run
    assert ratios[279] < 0.5 * compute_exact_ratio(samples[:280], compute_gaussian_kl)


@pytest.mark.xdist_group("glr_overflow")
def test_glr_with_too_few_slots_finds_a_recent_change(overflowing_run):
    samples, ratios = overflowing_run
    assert ratios[-1] == pytest.approx(compute_exact_ratio(samples, compute_gaussian_kl), rel=1e-4)


def test_glr_resets_at_the_largest_float32_count():
    @jax.jit
    def count_after_update(count):
        test = GLR.init(1, 4)._replace(samples=count)
        return test.update(np.zeros(1, np.float32), compute_bernoulli_kl)[0].samples

    assert float(count_after_update(np.float32(MAX_SAMPLES - 1))) == 0
