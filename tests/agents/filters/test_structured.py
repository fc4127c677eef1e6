import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.agents.filters.structured.action_map import RowPosterior

SPEC = nsbench.Spec((4,), 2, None)
STEP_COUNT, SEGMENT_STEPS = 20_000, 200
SEGMENTS = np.arange(STEP_COUNT) // SEGMENT_STEPS
IS_SCORED = (SEGMENTS >= 70) & (np.arange(STEP_COUNT) % SEGMENT_STEPS >= 20)

pytestmark = pytest.mark.xdist_group("structured_filter")


def test_row_posterior_matches_bayesian_linear_regression():
    rng, initial = np.random.default_rng(0), RowPosterior.init(3)
    actions, measured = rng.normal(size=(2, 20, 3))
    variances = rng.uniform(1e-3, 1e-2, size=(20, 3))

    def observe_step(posterior, data):
        return posterior.observe(*data, drift=0.0)

    posterior, _ = jax.jit(jax.lax.scan, static_argnums=0)(
        observe_step, initial, (actions, measured, variances)
    )
    for row in range(3):
        weighted = actions.T / variances[:, row]
        precision = 1e3 * np.eye(3) + weighted @ actions
        expected = np.linalg.solve(precision, 1e3 * np.eye(3)[row] + weighted @ measured[:, row])
        np.testing.assert_allclose(posterior.mean[0, row], expected, atol=1e-4)
        np.testing.assert_allclose(posterior.covariance[0, row] @ precision, np.eye(3), atol=1e-3)


@functools.cache
def get_stream_function():
    context_filter = nsbench.FILTERS["structured"](SPEC)

    def take_step(state, transition):
        state, z, diagnostics = context_filter.update(state, transition)
        # Each column is the action to take for one unit action of the learner.
        inverse = jax.vmap(context_filter.map_action, (None, 0), 1)(state, jnp.eye(2))
        return state, (inverse, z, diagnostics["alarm"])

    def run_stream(transitions):
        state = context_filter.init(jax.random.key(0), context_filter.settings)
        return jax.lax.scan(take_step, state, transitions)[1]

    return jax.jit(run_stream)


def run_linear_system(matrices, directions):
    """Returns the inverse action maps, the codes and the alarms, under random actions."""
    rng = np.random.default_rng(0)
    actions, effects = rng.uniform(-1, 1, (STEP_COUNT, 2)), rng.normal(size=(2, 4))
    forces = np.einsum("tij,tj->ti", matrices, actions) @ effects
    obs = np.zeros((STEP_COUNT + 1, 4))
    for t, force in enumerate(forces + 0.05 * rng.normal(size=forces.shape)):
        obs[t + 1] = 0.7 * obs[t] + force
    reward = directions * (2 + obs[1:, 0]) + 0.1 * rng.normal(size=STEP_COUNT)
    arrays = map(np.float32, (obs[:-1], actions, reward, obs[1:]))
    return jax.device_get(get_stream_function()(nsbench.Transition(*arrays, None, None)))


def make_signs():
    return np.random.default_rng(1).choice([-1, 1], (100, 2))[SEGMENTS, None] * np.eye(2)


def make_rotations():
    angles = np.random.default_rng(1).uniform(-np.pi, np.pi, 100)[SEGMENTS]
    cos, sin = np.cos(angles), np.sin(angles)
    return np.moveaxis(np.array([[cos, -sin], [sin, cos]]), -1, 0)


@pytest.mark.optimised
@pytest.mark.parametrize("make_matrices", [make_signs, make_rotations])
def test_mapped_actions_have_the_same_effect_in_every_regime(make_matrices):
    matrices = make_matrices()
    inverses, _, _ = run_linear_system(matrices, 1)
    products = (matrices @ inverses)[IS_SCORED]  # Any constant orthogonal matrix is correct.
    assert np.abs(products - products.mean(axis=0)).mean() < 0.05
    assert abs(np.linalg.det(products.mean(axis=0))) > 0.95


@pytest.mark.optimised
def test_stationary_system_has_a_constant_map_and_code_and_no_alarm():
    inverses, z, alarms = run_linear_system(np.eye(2) * np.ones((STEP_COUNT, 1, 1)), 1)
    assert np.abs(inverses[2_000:] - np.eye(2)).max() < 0.15
    assert z[2_000:, 0].min() > 0.9 and not alarms[2_000:].any()


@pytest.mark.optimised
def test_code_reverses_at_the_first_reversal_of_the_reward_and_returns():
    directions = np.where((SEGMENTS >= 70) & (SEGMENTS < 90), -1, 1)
    _, z, alarms = run_linear_system(np.eye(2) * np.ones((STEP_COUNT, 1, 1)), directions)
    assert (directions * z[:, 0])[IS_SCORED].min() > 0.8
    assert alarms[14_000:14_020].any() and alarms[18_000:18_020].any()


@pytest.mark.parametrize(
    ("spec", "settings"),
    [(SPEC, {"filter.actions.enabled": False}), (nsbench.Spec((4,), 2, 9, discrete=True), {})],
)
def test_filter_without_an_action_map_keeps_the_action(spec, settings):
    agent, action = nsbench.make_agent("context_ac", spec, **settings), jnp.ones(2)
    assert agent.filter.map_action(agent.state_like().filter, action) is action


def test_filter_rejects_more_actions_than_its_limit():
    with pytest.raises(nsbench.UsageError, match="at most 100 actions, got 101"):
        nsbench.make_agent("context_ac", nsbench.Spec((4,), 101, None))
