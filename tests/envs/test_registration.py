"""The keyword arguments of `make_env`."""

import numpy as np
import pytest
from env_rollouts import run_env

import nsbench


def test_make_env_appends_the_sorted_changes_to_the_name():
    env = nsbench.make_env("point-goal", horizon=9, **{"context.gear": {"choice": (1, 2)}})
    assert env.name == "point-goal(context.gear={choice=[1,2]},horizon=9)"


def test_make_env_rejects_a_repeat_of_zero():
    with pytest.raises(nsbench.UsageError, match="repeat"):
        nsbench.make_env("point_mass", repeat=0)


def test_repeat_divides_the_default_horizon():
    assert nsbench.make_env("inverted_pendulum", repeat=4).spec.horizon == 250


def test_repeat_sums_the_rewards_until_a_termination():
    single, repeated = (
        run_env(nsbench.make_env("inverted_pendulum", repeat=count), np.full((30, 1), 0.1))
        for count in (1, 4)
    )
    step_count, last_step = single.terminated.argmax() + 1, repeated.terminated.argmax()
    assert step_count % 4 and last_step == step_count // 4
    assert repeated.reward[: last_step + 1].sum() == single.reward[:step_count].sum()
    final_obs = single.next_obs[step_count - 1]
    np.testing.assert_allclose(repeated.next_obs[last_step], final_obs, atol=1e-5)
