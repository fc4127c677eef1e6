import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_runs import run_agent, run_seed
from support import assert_same_results, assert_same_trees

import nsbench
from nsbench.runtime import hardware
from nsbench.runtime.stream import Stream
from nsbench.settings import override_settings

HARD_AND_SOFT = pytest.mark.parametrize("soft", [False, True])


@functools.cache
def run_timed_restart(soft):
    """Returns the diagnostics of two episodes, and the learner before and after their restart."""
    env = nsbench.make_env("point_mass")
    settings = {"width": 8, "detector.every": 150, "soft": soft, "shrink": 0.25, "perturb": 0.5}
    agent = nsbench.make_agent("timed_avg", env, **settings)
    deferred = agent.get_deferred_update()

    @jax.jit
    def run_and_restart(key):
        # No restart is due before the last step, so the steps need not compile one.
        state, records = run_seed(env, deferred.inner_agent, 200, key)
        return records.diagnostics, state.learner, deferred.apply(state).learner

    return jax.device_get(run_and_restart(jax.random.key(0)))


@HARD_AND_SOFT
@pytest.mark.xdist_group("timed_restart")
def test_restart_waits_for_the_end_of_the_episode(soft):
    diagnostics, _, _ = run_timed_restart(soft)
    assert np.flatnonzero(diagnostics["alarm"]).tolist() == [149]
    assert np.flatnonzero(diagnostics["restart"]).tolist() == [199]


@HARD_AND_SOFT
@pytest.mark.xdist_group("timed_restart")
def test_restart_resets_the_optimizers_and_the_td_scale(soft):
    _, old, new = run_timed_restart(soft)
    assert old.actor_optimizer.steps == old.td_scale.steps.samples == 200
    assert not any(x.any() for x in jax.tree.leaves((new.actor_optimizer, new.critic_optimizer)))
    assert new.td_scale.steps.samples == 0


@HARD_AND_SOFT
@pytest.mark.xdist_group("timed_restart")
def test_restart_keeps_the_observation_statistics_only_if_soft(soft):
    _, _, new = run_timed_restart(soft)
    assert new.obs_moments.samples == (202 if soft else 0)


@HARD_AND_SOFT
@pytest.mark.xdist_group("timed_restart")
def test_restart_draws_new_orthogonal_weights(soft):
    _, old, new = run_timed_restart(soft)
    before, after = (state.actor["params"]["second"]["kernel"] for state in (old, new))
    drawn = (after - 0.25 * before) / 0.5 if soft else after
    np.testing.assert_allclose(drawn @ drawn.T, np.eye(8), atol=1e-5)


def run_oracle_restarts(step_count, output_directory):
    """Runs three seeds of `oracle_restart_ucbmq` in one batch."""
    env = nsbench.make_env("lock-fast")
    agent = nsbench.make_agent("oracle_restart_ucbmq", env)
    options = {"seeds": range(3), "workers": 0, "trace": (0, 3000), "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "choose_shard_width", lambda seed_count, *_: seed_count)
        return nsbench.run(env, agent, steps=step_count, out=output_directory, **options)


@pytest.fixture(scope="module")
def oracle_results(tmp_path_factory):
    return run_oracle_restarts(3000, tmp_path_factory.mktemp("oracle_restarts") / "run")


@pytest.mark.xdist_group("oracle_restarts")
def test_oracle_restart_raises_an_alarm_at_each_change(oracle_results):
    changes = oracle_results.segments[oracle_results.segments.changed]
    assert len(changes) > 10
    assert oracle_results.alarms.step.tolist() == changes.start.tolist()


@pytest.mark.xdist_group("oracle_restarts")
def test_oracle_restart_records_the_regime_privilege(oracle_results):
    assert all(run["privileges"] == ["regime"] for run in oracle_results.manifests.values())


@pytest.mark.xdist_group("oracle_restarts")
def test_run_resumes_with_a_pending_restart(oracle_results, tmp_path):
    run_oracle_restarts(int(oracle_results.alarms.step.min()) + 5, tmp_path / "run")
    assert_same_results(oracle_results, run_oracle_restarts(3000, tmp_path / "run"))


@pytest.mark.xdist_group("oracle_restarts")
def test_deferred_restart_equals_the_restart_in_act(oracle_results, tmp_path, monkeypatch):
    agent_class = nsbench.AGENTS["oracle_restart_ucbmq"]
    monkeypatch.setattr(agent_class, "get_deferred_update", lambda self: None)
    assert_same_results(oracle_results, run_oracle_restarts(3000, tmp_path / "run"))


@functools.cache
def compile_darling():
    """Returns a function of the probe fraction that runs `darling_ucbmq` for 20 episodes."""
    env = nsbench.make_env("river")

    @jax.jit
    def run_darling(settings):
        agent = nsbench.AGENTS["darling_ucbmq"](env.spec, settings)
        return run_seed(env, agent, 400, jax.random.key(0))

    defaults = nsbench.AGENTS["darling_ucbmq"].defaults
    return lambda share: run_darling(override_settings(defaults, {"detector.share": share}))


@pytest.mark.optimised
@pytest.mark.xdist_group("darling")
def test_restart_without_probes_or_alarms_leaves_the_learner_unchanged():
    env = nsbench.make_env("river")
    expected, _ = run_agent(env, nsbench.make_agent("ucbmq", env), 400)
    state, _ = compile_darling()(0.0)
    assert_same_trees(state.learner.statistics, expected.statistics)


@pytest.mark.optimised
@pytest.mark.xdist_group("darling")
def test_probes_are_whole_episodes_at_the_requested_fraction():
    _, records = compile_darling()(0.25)
    probing = np.asarray(records.diagnostics["probing"]).reshape(20, 20)
    assert np.flatnonzero(probing.all(axis=1)).tolist() == [4, 8, 12, 16]
    assert probing.sum() == 80


@pytest.mark.optimised
@pytest.mark.xdist_group("darling")
def test_probe_transitions_reach_the_detector_but_not_the_learner():
    state, _ = compile_darling()(0.25)
    assert np.asarray(state.learner.statistics.visits).sum() == 320
    assert np.asarray(state.detector[1].samples).sum() == 400


@pytest.fixture(params=["restart_stream_ac", "darling_lsvi_ucb"])
def agent_and_env(request):
    if request.param == "darling_lsvi_ucb":
        env = nsbench.make_env("linear-fast")
        return nsbench.make_agent(request.param, env), env
    env = nsbench.make_env("point-goal")
    return nsbench.make_agent(request.param, env, width=8, soft=True, detector="truth"), env


def test_restart_passes_check_agent(agent_and_env):
    nsbench.testing.check_agent(*agent_and_env, steps=300)


def test_frozen_restart_keeps_the_learner_despite_a_pending_restart(agent_and_env):
    agent, _ = agent_and_env

    @jax.jit
    def freeze_after_restart(key):
        trained = agent.init(key, agent.settings)._replace(due=np.True_)
        return trained, agent.keep_learned(trained, agent.get_deferred_update().apply(trained))

    trained, frozen = freeze_after_restart(jax.random.key(0))
    assert not frozen.due
    assert_same_trees(frozen.learner, trained.learner)


def test_soft_restart_rejects_a_learner_without_weights():
    with pytest.raises(nsbench.UsageError, match="ucbmq cannot restart softly"):
        nsbench.make_agent("timed_ucbmq", nsbench.make_env("lock"), soft=True)


def test_restarts_stop_in_a_frozen_deployment_and_resume_in_an_unfrozen_one(tmp_path):
    env = nsbench.make_env("lock")

    def count_restarts(agent, name):
        curves = nsbench.run(
            env, agent, seeds=[0], steps=100, out=tmp_path / name, workers=0
        ).curves
        assert curves.alarm.item() == curves.restart.item()
        return round(100 * curves.restart.item())

    agent = nsbench.make_agent("restartq_ucb", env, **{"detector.every": 10})
    assert count_restarts(agent, "source") == 2
    assert count_restarts(nsbench.deploy(tmp_path / "source", env, frozen=True), "frozen") == 0
    assert count_restarts(nsbench.deploy(tmp_path / "frozen", env, frozen=False), "unfrozen") == 2


@pytest.mark.parametrize(
    ("wrapper", "expected"), [("oracle", {"context", "regime"}), ("context", {"regime"})]
)
def test_wrapper_around_restart_keeps_the_detector_privileges(wrapper, expected):
    env = nsbench.make_env("point-goal")
    agent_class = getattr(nsbench, wrapper)(nsbench.AGENTS["timed_avg"])
    agent = agent_class(env.spec, override_settings(agent_class.defaults, {"detector": "truth"}))
    assert agent.privileges == expected

    def take_first_step(key):  # The detector raises AssertionError if it receives no regime.
        stream = Stream(env, agent)
        return stream.step(stream.init(key, agent.init(key, agent.settings)), jnp.int32(0))

    jax.eval_shape(take_first_step, jax.random.key(0))
