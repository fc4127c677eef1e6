import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import nsbench
from nsbench.analysis import readout


def make_signed_rewards(step_count):
    """Returns transitions whose reward is ±s, and the sign, which is drawn every 200 steps."""
    rng, done = np.random.default_rng(0), np.zeros(step_count, bool)
    sign = np.repeat(rng.choice([-1, 1], step_count // 200), 200)
    obs, action = rng.normal(size=(step_count + 1, 1)), rng.normal(size=(step_count, 1))
    return nsbench.Transition(obs[:-1], action, sign * obs[:-1, 0], obs[1:], done, done), sign


def run_filter(name, transitions):
    """Returns z after each transition."""
    context_filter = nsbench.FILTERS[name](nsbench.Spec((1,), 1, None))

    @jax.jit
    def scan_transitions(transitions):
        settings = jax.tree.map(jnp.float32, context_filter.settings)
        state = context_filter.init(jax.random.key(0), settings)
        return jax.lax.scan(lambda s, step: context_filter.update(s, step)[:2], state, transitions)[
            1
        ]

    return np.asarray(scan_transitions(transitions))


@pytest.mark.parametrize("name", ["gru", "single_hypothesis"])
def test_filter_infers_the_sign_of_a_multiplicative_reward(name):
    transitions, sign = make_signed_rewards(30_000)
    z = run_filter(name, transitions)
    assert readout.compute_r2(z[-5000:], sign[-5000:, None]) > 0.8


def test_moving_averages_output_the_last_transition_and_its_average():
    step, _ = make_signed_rewards(200)
    raw = pd.DataFrame(np.c_[step.obs, step.action, step.next_obs - step.obs, step.reward])
    scaled = ((raw - raw.expanding().mean()) / raw.expanding().std(ddof=0)).fillna(0)
    settings = nsbench.FILTERS["averages"].defaults
    expected = np.c_[scaled.iloc[:, 1:], scaled.ewm(alpha=settings.rate, adjust=False).mean()]
    np.testing.assert_allclose(run_filter("averages", step) / settings.gain, expected, atol=1e-3)
