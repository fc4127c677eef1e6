import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optimization import enable_optimization
from support import assert_same_trees, run_cli

import nsbench

SMALL = {"pixels": {"size": 12, "frames": 1}, "horizon": 20}


def shares_run(test):
    """The legacy CPU emitter of the unoptimized tests takes minutes on the pretraining loop."""
    return pytest.mark.optimised(pytest.mark.xdist_group("pad")(test))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory, env = tmp_path_factory.mktemp("pad"), nsbench.make_env("point-colours", **SMALL)
    settings = {"width": 32, "batch": 32, "warmup": 200, "gamma": 0.8, "margin": 0, "crops": 2}
    settings |= {"filters": 8, "features": 16, "lr": 3e-3, "replay": 4096}
    agent = nsbench.make_agent("pad", env, convs=1, shared=1, pretraining_steps=2000, **settings)
    with enable_optimization():
        nsbench.run(env, agent, seeds=[0], steps=30, workers=0, bin_steps=500, out=directory)
    return directory


@pytest.fixture
def results(run_directory):
    return nsbench.load(run_directory)


@shares_run
def test_pad_pretraining_learns_from_pixels(results):
    metrics = results.pretraining.groupby("name").value.last()
    assert metrics.reward > 0.55 and metrics.task_loss < 0.1
    assert metrics.episode_return == pytest.approx(20 * metrics.reward, rel=0.2)


@shares_run
def test_pad_adapts_its_trunk_and_restores_it_after_each_episode(results):
    state = results.agent_state(0)
    kernels = (jax.tree.leaves(x["trunk"])[1] for x in (state.pretrained, state.adaptation.weights))
    assert not np.array_equal(*kernels)
    assert state.adaptation.optimizer_state[0].count == 10  # The first episode had 20 of 30 steps.


@shares_run
def test_trace_omits_pixel_observations(results):
    assert not any(name.startswith("obs") for name in results.trace)


def test_pad_pretrains_without_factors():
    env = nsbench.make_env("point-goal")
    (phase,) = nsbench.make_agent("pad", env).pretraining(env)
    assert env.factors and not phase.stream.env.factors


def test_pad_without_restore_changes_only_its_adaptation_and_keeps_it():
    agent = nsbench.make_agent("pad", nsbench.Spec((2,), 2, 100), width=8, restore=False)

    @jax.jit
    def update_once(key):
        initial = agent.init(key, agent.settings)
        step = nsbench.Transition(jnp.ones(2), jnp.ones(2), 0.0, jnp.zeros(2), True, False)
        return initial, agent.abandon_episode(agent.update(initial, step, key)[0])

    initial, updated = update_once(jax.random.key(0))
    assert_same_trees(initial._replace(adaptation=None), updated._replace(adaptation=None))
    assert updated.adaptation.optimizer_state[0].count == 1


@shares_run
def test_deployed_pad_ignores_rewards(run_directory, results):
    class NaNRewards(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            return state, step._replace(reward=jnp.nan * step.reward)

    env = NaNRewards(nsbench.make_env("point-colours", **SMALL))
    agent = nsbench.deploy(run_directory, env, seed_shift=0)
    deployed = nsbench.run(env, agent, seeds=[0], steps=30, workers=0)
    assert deployed.trace.reward.isna().all() and deployed.lives.pretraining_steps[0] == 2000
    np.testing.assert_array_equal(*(x.trace.filter(like="action") for x in (results, deployed)))


@shares_run
@pytest.mark.long
def test_frozen_pad_deploys_from_the_network_of_pad(run_directory, results):
    env = nsbench.make_env("point-colours", **SMALL)
    agent = nsbench.deploy(run_directory, env, agent="frozen_pad", seed_shift=0)
    actions = nsbench.run(env, agent, seeds=[0], steps=30, workers=0).trace.action_0
    assert actions[0] == pytest.approx(results.trace.action_0[0], abs=1e-7)
    assert not np.allclose(actions, results.trace.action_0)


@shares_run
def test_sac_cannot_deploy_from_pad(run_directory):
    with pytest.raises(nsbench.UsageError, match=r"pad\b.*\bsac|sac\b.*\bpad"):
        nsbench.deploy(run_directory, nsbench.make_env("point-colours", **SMALL), agent="sac")


@shares_run
def test_render_writes_one_frame_per_step_of_a_pixel_agent(run_directory):
    process = run_cli("render", run_directory, "--steps=12", "--width=160", "--frozen")
    assert process.returncode == 0 and not process.stderr, process.stderr
    frames = list(iter(imageio.get_reader(run_directory / "video.mp4")))  # Its len() is infinite.
    assert len(frames) == 12 and frames[0].shape[1] == 160
    # The reward chart is blank in the first frame, and drawn in the last.
    assert frames[0][-8:, 60:150].min() > 235 > frames[-1][-14:, 60:150].min()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "task"), [("point-goal", "inverse"), ("point-pixels", "rotation")]
)
def test_pad_learns_from_states_and_with_the_rotation_task(name, task):
    env = nsbench.make_env(name)
    settings = {"width": 64, "batch": 32, "gamma": 0.9, "restore": False, "task": task}
    agent = nsbench.make_agent("pad", env, pretraining_steps=3000, **settings)
    results = nsbench.run(env, agent, seeds=[0], steps=250, workers=0)
    assert results.pretraining.groupby("name").value.last().reward > 0.5
    assert results.agent_state(0).adaptation.optimizer_state[0].count == 250


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lock", {}, "pad requires continuous actions"),
        ("point-goal", {"task": "rotation"}, "requires square images"),
        ("point-pixels", {"task": "jigsaw"}, "unknown task"),
        ("point-pixels", {"convs": 5}, "empty feature map"),
        ("point-pixels", {"shared": 3}, "shared must be at most convs=2"),
    ],
)
def test_pad_rejects_invalid_settings(name, settings, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent("pad", nsbench.make_env(name), **settings)
