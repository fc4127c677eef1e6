import jax
import numpy as np
import pytest

import nsbench


def test_network_metrics_match_a_hand_worked_case():
    # The mean magnitudes are [2, 0.09, 0.11, 1.8], so the threshold is 0.1.
    layer = np.float32([[-4, 0.18, 0.11, 1.8], [0, 0, -0.11, 1.8]])
    networks = {
        "actor": ({"a": np.float32([3]), "b": np.float32([[4]])}, [layer]),
        "critic": (np.float32([12]), [np.zeros((2, 2), np.float32), 100 * layer]),
    }
    assert jax.device_get(jax.jit(nsbench.compute_network_metrics)(networks)) == pytest.approx(
        {
            "dormant_fraction": 4 / 10,
            "actor_dormant_fraction": 1 / 4,
            "critic_dormant_fraction": 3 / 6,
            "weight_norm": 13,
            "actor_weight_norm": 5,
            "critic_weight_norm": 12,
        }
    )
