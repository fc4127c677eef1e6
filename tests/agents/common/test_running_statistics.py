import jax
import numpy as np
import pytest

from nsbench.agents.common.running_statistics import Moments
from nsbench.runtime import hardware


def add_samples(moments, samples):
    """Uses the runner's compiler options, which must not simplify the compensation away."""

    def scan_samples(moments, samples):
        return jax.lax.scan(lambda m, x: (m.add(x), None), moments, samples)[0]

    options = hardware.get_compiler_options(jax.default_backend(), True)
    return jax.jit(scan_samples, compiler_options=options)(moments, samples)


def test_moments_match_numpy():
    samples = np.random.default_rng(0).normal(100, 0.1, (5000, 3)).astype(np.float32)
    moments = add_samples(Moments.init((3,)), samples)
    np.testing.assert_allclose(moments.mean, samples.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, samples.var(0, dtype=float), rtol=1e-4)


@pytest.mark.optimised
def test_moments_still_change_after_2_to_the_24_samples():
    initial = Moments(np.int32(2**24), np.ones(2, np.float32), np.zeros(2, np.float32))
    moments = add_samples(initial, np.full(100_000, 2, np.float32))
    weight = 100_000 / (2**24 + 100_000)
    assert moments.mean == pytest.approx(1.005925, abs=1e-6)
    assert moments.variance == pytest.approx((1 - weight) + weight * (1 - weight), abs=1e-6)
