import jax
import numpy as np
import optax
import pytest

from nsbench.agents.common.optimizers import RMSProp


def compute_rmsprop_updates(gradients, learning_rate, sparse=False):
    optimizer, zeros = RMSProp(sparse), np.zeros_like(gradients[0])

    def take_step(state, gradient):
        update, state = optimizer.update(zeros, gradient, state, learning_rate)
        return state, update

    return np.asarray(
        jax.jit(lambda: jax.lax.scan(take_step, optimizer.init(zeros), gradients))()[1]
    )


def test_rmsprop_matches_optax_adam_without_momentum():
    scales, adam = np.float32([1e-9, 1e-3, 1, 1e3, 0]), optax.adam(0.01, b1=0)
    gradients = np.random.default_rng(0).normal(size=(30, 5)).astype(np.float32) * scales
    _, expected = jax.lax.scan(lambda s, g: adam.update(g, s)[::-1], adam.init(scales), gradients)
    np.testing.assert_allclose(compute_rmsprop_updates(gradients, 0.01), expected, rtol=1e-4)


@pytest.mark.parametrize(("sparse", "expected"), [(True, -1), (False, -np.sqrt(1000))])
def test_rmsprop_keeps_its_step_size_through_zero_gradients_only_if_sparse(sparse, expected):
    gradients = np.ones(30_001, np.float32)
    gradients[10_000:-1] = 0
    assert compute_rmsprop_updates(gradients, 1.0, sparse)[-1] == pytest.approx(expected, rel=1e-3)
