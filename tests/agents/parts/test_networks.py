import jax
import numpy as np
import pytest

from nsbench.agents.parts.networks import ERKNetwork, ERKSettings, compute_erk_densities


@pytest.mark.parametrize(
    ("density", "expected"),
    [
        (301 / 10_100, [200 / 10_000, 1]),  # c = 1 would give the second kernel 101 weights.
        (150.5 / 10_100, [100 / 10_000, 50.5 / 100]),  # c = 0.5.
        (1, [1, 1]),
    ],
)
def test_erk_densities_match_hand_worked_cases(density, expected):
    assert compute_erk_densities([(100, 100), (100, 1)], density) == pytest.approx(
        expected, abs=2e-4
    )


def test_erk_network_keeps_each_units_share_of_weights_and_at_least_one():
    network = ERKNetwork(40, ERKSettings(sparsity_percent=90))
    kernels = [
        np.ones((40, 40), np.float32),
        np.ones((40, 1), np.float32),
        np.ones((1, 1), np.float32),
    ]
    # The last kernel is dense, and c = (164.1 - 1) / 121 = 1.35, so the second is dense too.
    # Then c = 123.1 / 80, which leaves 3.08 weights to each unit of the first.
    adjusted = jax.jit(network.adjust_kernels)(jax.random.key(0), kernels)
    assert [set(np.count_nonzero(x, axis=0)) for x in jax.device_get(adjusted)] == [{3}, {40}, {1}]
    sparse = jax.jit(ERKNetwork(40, ERKSettings(sparsity_percent=99)).adjust_kernels)
    assert set(np.count_nonzero(sparse(jax.random.key(0), kernels[:1])[0], axis=0)) == {1}
