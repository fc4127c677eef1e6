import jax
import numpy as np
import pytest
import scipy.stats

from nsbench.agents.common import distributions

X, MEAN, STD = np.float32([[0.5, -2.0], [0.0, 1.0], [0.3, 2.0]])


def test_gaussian_entropy_matches_scipy():
    entropy = jax.jit(distributions.compute_gaussian_entropy)(np.log(STD))
    assert entropy == pytest.approx(scipy.stats.norm(MEAN, STD).entropy().sum(), rel=1e-6)


def test_gaussian_log_density_matches_scipy_without_the_constant():
    log_density = jax.jit(distributions.compute_gaussian_log_density)(X, MEAN, STD)
    expected = scipy.stats.norm(MEAN, STD).logpdf(X).sum() + np.log(2 * np.pi)
    assert log_density == pytest.approx(expected, rel=1e-5)


def test_squashed_gaussian_density_is_finite_where_tanh_saturates():
    def compute_log_density(mean, log_variance):
        return distributions.sample_squashed_gaussian(mean, log_variance, np.float32([20]))[1]

    zeros = np.zeros(1, np.float32)
    value, gradients = jax.jit(jax.value_and_grad(compute_log_density, (0, 1)))(zeros, zeros)
    assert value == pytest.approx(-162.3052, abs=1e-3)
    np.testing.assert_allclose(gradients, [[2], [19.5]], rtol=1e-5)
