"""Seeds whose agent or physics produces non-finite values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from counter_runs import ENV, run_counter
from support import Counter, CounterSettings, assert_same_trees

import nsbench
from nsbench.runtime import hardware

pytestmark = pytest.mark.xdist_group("failures")


@pytest.fixture(scope="module", autouse=True)
def _use_one_shard():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "choose_shard_width", lambda seed_count, *_: seed_count)
        yield


@pytest.fixture(scope="module")
def partly_failed(tmp_path_factory):
    """A run of 6 seeds that was extended after some of them failed on step 1,234."""
    directory = tmp_path_factory.mktemp("partly_failed")
    agent = Counter(ENV.spec, CounterSettings(nan_at=1234))
    for steps in (2000, 3000):
        with pytest.warns(UserWarning, match="failed"):
            results = run_counter(directory, steps, 6, agent=agent)
    return results


@pytest.fixture(scope="module")
def healthy():
    return run_counter(steps=3000, seeds=6)


def test_nan_state_is_reported_for_its_seed(partly_failed, healthy):
    failed = partly_failed.lives.query("failed")
    assert failed.seed.tolist() == healthy.trace.query("step == 0 and action_0 > 0").seed.tolist()
    assert 0 < len(failed) < 6
    rows = failed[["steps", "failed_step", "failed_field"]].drop_duplicates()
    assert rows.to_numpy().tolist() == [[1234, 1234, "agent.total"]]


def test_nan_state_keeps_the_earlier_steps_and_the_other_seeds(partly_failed, healthy):
    truncated = run_counter(steps=1234, seeds=6)
    for seed, has_failed in enumerate(partly_failed.lives.failed):
        expected = truncated if has_failed else healthy
        assert partly_failed.agent_state(seed).total == expected.agent_state(seed).total
        for table in ("curves", "segments", "by_age", "trace"):
            actual_rows, expected_rows = (
                getattr(results, table).query(f"seed == {seed}").drop(columns="trial")
                for results in (partly_failed, expected)
            )
            assert actual_rows.to_dict("list") == expected_rows.to_dict("list")


def test_infinite_action_fails_its_seed():
    with pytest.warns(UserWarning, match="failed"):
        results = run_counter(seeds=6, agent=Counter(ENV.spec, CounterSettings(gain=np.inf)))
    rows = results.lives[["failed_step", "failed_field", "finished"]]
    assert rows.to_numpy().tolist() == [[0, "action", True]] * 6


class TransientValueAgent(Counter):
    """Its total equals `value` only after step 150. Its field `best` is -inf from the start."""

    def init(self, key, settings):
        return {"steps": 0, "total": 0.0, "best": -jnp.inf, "weights": jnp.ones(1000)}

    def act(self, state, obs, key):
        return state, jnp.zeros(2)

    def update(self, state, transition, key):
        total = jnp.where(state["steps"] == 150, self.value, 0.0)
        weights = self.growth * state["weights"]
        return state | {"steps": state["steps"] + 1, "total": total, "weights": weights}, {}


@pytest.mark.parametrize(
    ("value", "growth", "step", "field"),
    [
        (np.nan, 1, 150, "agent.total"),
        (np.inf, 1, 150, "agent.total"),
        (0.0, 2, 127, "agent.weights"),
    ],
)
def test_new_non_finite_value_fails_a_seed_on_its_step(value, growth, step, field):
    agent = TransientValueAgent(ENV.spec)
    agent.value, agent.growth = value, growth
    with pytest.warns(UserWarning, match="failed"):
        results = run_counter(seeds=1, agent=agent)
    assert results.lives[["failed_step", "failed_field"]].to_numpy().tolist() == [[step, field]]
    assert np.isfinite(results.agent_state(0)["weights"]).all()


class NaNInjector(nsbench.Wrapper):
    """Sets the velocities of the seed `target_seed` to NaN before steps 50 and 51."""

    def init(self, key):
        state, obs = self.env.init(key)
        return (state, jnp.int32(0), jax.random.key_data(key)[-1] == self.target_seed), obs

    def step(self, state, action):
        state, t, is_target = state
        qvel = jnp.where(is_target & (t // 2 == 25), jnp.nan, state.task.physics.qvel)
        task = state.task._replace(physics=state.task.physics._replace(qvel=qvel))
        state, step = self.env.step(state._replace(task=task), action)
        return (state, t + 1, is_target), step._replace(diagnostics={"clock": t})

    def regime(self, state):
        return self.env.regime(state[0])


def run_with_divergence(target_seed):
    env = NaNInjector(nsbench.make_env("half_cheetah", "mujoco"))
    env.target_seed = target_seed
    return run_counter(steps=200, seeds=4, env=env, agent=nsbench.make_agent("avg", env, width=8))


@pytest.fixture(scope="module")
def diverged():
    return run_with_divergence(1)


def test_divergence_is_counted_and_ends_the_episode(diverged):
    assert diverged.lives.diverged.tolist() == diverged.curves.diverged.tolist() == [0, 2, 0, 0]
    episodes = diverged.episodes[["seed", "length", "diverged"]]
    assert episodes.to_numpy().tolist() == [[1, 51, True], [1, 1, True]]
    assert diverged.curves.clock.tolist() == [99.5, (19_900 - 101) / 198, 99.5, 99.5]


def test_divergence_does_not_reach_the_agent(diverged):
    state = diverged.agent_state(1)
    assert state.critic_optimizer.steps == 198
    assert state.obs_moments.samples == 198 + 3  # The first observations of three episodes.
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_divergence_does_not_affect_the_other_seeds(diverged):
    expected = run_with_divergence(99)
    for seed in (0, 2, 3):
        assert_same_trees(diverged.agent_state(seed), expected.agent_state(seed))
