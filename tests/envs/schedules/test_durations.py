import jax
import numpy as np
import pytest
import scipy.stats

from nsbench.envs.schedules.durations import parse_duration


@pytest.mark.parametrize(
    ("table", "cdf"),
    [
        ({"uniform": [3, 7]}, scipy.stats.randint(3, 8).cdf),
        ({"log_uniform": [100, 100_000]}, scipy.stats.loguniform(100, 100_000).cdf),
        ({"geometric": 4}, scipy.stats.geom(1 / 4).cdf),
        ({"geometric": 1}, lambda k: k >= 1),
        ({"geometric": 1e8}, scipy.stats.geom(1e-8).cdf),
        ({"normal": [79.5, 20], "min": 60}, lambda k: scipy.stats.norm(80, 20).cdf(k + 1)),
        ({"normal": [5, 4]}, lambda k: scipy.stats.norm(5, 4).cdf(k + 0.5)),
    ],
)
def test_duration_samples_follow_the_cdf(table, cdf):
    keys = jax.random.split(jax.random.key(0), 20_000)
    durations = np.asarray(jax.jit(jax.vmap(parse_duration(table)))(keys))
    values, counts = np.unique(durations, return_counts=True)
    assert values[0] >= 1
    np.testing.assert_allclose(np.cumsum(counts) / len(durations), cdf(values), atol=0.015)
