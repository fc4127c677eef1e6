import jax
import numpy as np
import pytest
from agent_runs import collect_alarms, make_detecting_agent

import nsbench
from nsbench.analysis import metrics


@pytest.mark.optimised  # The steps take longer than compiling.
@pytest.mark.parametrize(
    ("task", "detector", "change", "change_step", "max_delay"),
    [
        ("lock", "tabular", {"action_order": [1, 0]}, 4000, 300),
        ("lock", "tabular", {"end_rewards": [0.25, 1]}, 20_000, 10_000),
        ("linear_mdp", "linear", {"transition_draw": 1}, 10_000, 3000),
        ("point_mass", "residuals", {"goal": 3}, 8000, 500),
        ("point_mass", "calibrated", {"gear.x": 0.8}, 12_000, 1000),
        ("point_mass", "probes", {"gear.x": -1}, 10_000, 4000),
    ],
)
def test_detector_raises_one_alarm_after_a_change(task, detector, change, change_step, max_delay):
    env = nsbench.make_env(task, regimes=[{}, change], order="once", duration=change_step)
    settings = {"share": 0.5} if detector == "probes" else {}
    agent = make_detecting_agent(env, detector, **settings)
    for alarms in collect_alarms(
        env, agent, change_step + max_delay, seed_count=2, vectorize=False
    ):
        assert alarms.sum() == 1
        assert metrics.compute_detection([change_step], np.flatnonzero(alarms)).missed == 0


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("detector", "settings"), [("tabular", {"share": 0, "slots": 16}), ("probes", {"share": 0.5})]
)
def test_detector_raises_no_alarm_in_a_stationary_grid(detector, settings):
    env = nsbench.make_env("grid_world", horizon=10, context={"slip": 0.1, "goal_position": 2})
    agent = make_detecting_agent(env, detector, **settings)
    assert not collect_alarms(env, agent, 10_000, seed_count=30).any()


@pytest.mark.long
@pytest.mark.parametrize(("detector", "detects"), [("probes", True), ("residuals", False)])
def test_only_probes_detect_a_change_outside_the_visited_states(detector, detects):
    env = nsbench.make_env("point-hidden")
    agent = nsbench.make_agent("restart_avg", env, width=64, detector=detector)
    alarms = collect_alarms(env, agent, 200_000, seed_count=3)
    assert not alarms[:, :100_000].any()
    assert (alarms.any(axis=1) == detects).all()


@pytest.fixture(scope="module")
def linear_env():
    return nsbench.make_env("linear_mdp")


@pytest.mark.parametrize("spans", [1, 3, 1000])
def test_linear_probe_set_spans_the_features(linear_env, spans):
    probe_set = make_detecting_agent(linear_env, "linear", spans=spans).detector.probe_set
    assert probe_set.sum() == min(5 * spans, 120)
    assert np.linalg.matrix_rank(np.array(linear_env.spec.features)[probe_set.ravel()]) == 5


@pytest.mark.parametrize("spans", [1, 3, 1000])
def test_linear_probe_actions_are_in_the_probe_set(linear_env, spans):
    detector = make_detecting_agent(linear_env, "linear", spans=spans).detector
    states = np.flatnonzero(detector.probe_set.any(axis=1))

    @jax.jit
    def sample_actions(obs):
        return jax.vmap(detector.probe)(obs, jax.random.split(jax.random.key(0), len(obs)))

    actions = np.asarray(sample_actions(np.float32(states)[:, None]))
    assert detector.probe_set[states, actions].all()


@pytest.mark.parametrize(("last_segment", "expected"), [(3, True), (4, False), (-1, False)])
def test_oracle_detector_reports_a_change_whose_first_step_diverged(last_segment, expected):
    detector = nsbench.DETECTORS["truth"](nsbench.Spec((1,), 1, 10))
    regime = nsbench.Regime({}, (), segment=np.int32(4), age=np.int32(2), changed=np.False_)
    transition = nsbench.Transition(None, None, None, None, None, None, regime=regime)
    assert detector.update(last_segment, transition, False)[1] == expected
