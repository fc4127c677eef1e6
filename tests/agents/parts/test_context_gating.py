import functools

import jax
import numpy as np
import pytest

import nsbench
from nsbench import Situated, Transition
from nsbench.agents.parts.conditioning import HiddenLayer
from nsbench.agents.parts.context_gating import ContextGating, GateSettings

GATING = ContextGating(1, (2048, 2048))
SQUARE_WAVES = pytest.mark.parametrize(
    ("dwell_steps", "amplitude", "is_active"),
    [(300, 1.5, False), (4000, 1.5, False), (25_000, 1.5, True), (25_000, 0.4, False)],
)

pytestmark = pytest.mark.xdist_group("context_gating")


@jax.jit
def scan_contexts(contexts):
    return jax.lax.scan(lambda s, z: (GATING.update(s, z)[0], None), GATING.init(None), contexts)[0]


@functools.cache
def run_square_wave(dwell_steps, amplitude):
    """Returns the gate's state after a context that alternates between ±`amplitude`."""
    return scan_contexts(
        np.float32(amplitude * (-1) ** (np.arange(200_000) // dwell_steps))[:, None]
    )


get_unit_masks = jax.jit(GATING.encode_context)
get_strength = jax.jit(lambda state: state.strength)
get_step_scale = jax.jit(GATING.get_step_scale)


@SQUARE_WAVES
def test_gate_activates_only_for_a_slow_context_of_high_variance(dwell_steps, amplitude, is_active):
    assert float(get_strength(run_square_wave(dwell_steps, amplitude))) == float(is_active)


@SQUARE_WAVES
def test_gate_anneals_the_learning_rate_only_while_active(dwell_steps, amplitude, is_active):
    rate = float(get_step_scale(run_square_wave(dwell_steps, amplitude)))
    assert rate < 0.5 if is_active else rate == 1


@SQUARE_WAVES
def test_gate_masks_most_units_only_while_active(dwell_steps, amplitude, is_active):
    expected = 0.39 if is_active else 1  # P(N(0, 1) > 0.3) = 0.38.
    for context in np.float32([[0, 0, 0, 0, 0, 0], [1, -1, 0, 0, 0.5, 0]]):
        masks = np.asarray(get_unit_masks(run_square_wave(dwell_steps, amplitude), context))
        assert masks.mean() == pytest.approx(expected, abs=0.03)


@functools.cache
def compile_training(name):
    """Returns a function of `is_active` that trains an oracle agent in the context 1.

    The function returns the resulting change of the action in the contexts 1 and -1.
    """
    spec, obs = nsbench.Spec((2,), 1, None, context_size=1), np.float32([1, -1])
    agent = nsbench.make_agent(f"oracle_{name}", spec, width=16, conditioning="gate")

    def take_step(state, key):
        situated = Situated(obs, np.float32([1]))
        state, action = agent.act(state, situated, key)
        transition = Transition(situated, action, action[0], situated, True, False)
        return agent.update(state, transition, key)[0], None

    def get_actions(state):
        def get_action(context):
            return agent.act(state, Situated(obs, context), jax.random.key(0))[1][0]

        return jax.vmap(get_action)(np.float32([[1], [-1]]))

    @jax.jit
    def measure_action_changes(is_active):
        state = agent.init(jax.random.key(0), agent.settings)
        samples = np.int32(10**9)  # With this many samples, the statistics are constant.
        moments = state.conditioning.moments
        moments = moments._replace(samples=samples, values=moments.values * is_active)
        state = state._replace(
            conditioning=state.conditioning._replace(moments=moments),
            obs_moments=state.obs_moments._replace(samples=samples),
        )
        trained, _ = jax.lax.scan(take_step, state, jax.random.split(jax.random.key(1), 300))
        return abs(get_actions(trained) - get_actions(state))

    return measure_action_changes


@pytest.mark.parametrize("name", ["avg", "factored_avg"])
def test_active_gate_preserves_the_policy_of_the_opposite_context(name):
    trained_change, opposite_change = np.asarray(compile_training(name)(True))
    assert trained_change > 0.02
    assert opposite_change < 1e-5


def test_inactive_gate_lets_training_change_the_policy_of_both_contexts():
    assert np.asarray(compile_training("avg")(False)).min() > 0.02


@pytest.mark.parametrize(("masks", "anneals"), [(True, False), (False, True)])
def test_gate_settings_disable_masking_and_annealing_separately(masks, anneals):
    gating = ContextGating(1, (64,), GateSettings(masks, anneals))

    @jax.jit
    def apply_gating(state, ones):
        x = gating.modulate(gating.encode_context(state, ones[:1]), ones, HiddenLayer("actor", 0))
        return x, gating.adjust_output_gradient(state, ones), gating.get_step_scale(state)

    x, gradient, scale = apply_gating(run_square_wave(25_000, 1.5), np.ones(64, np.float32))
    assert (np.min(x), np.max(gradient)) == ((0, 0) if masks else (1, 1))
    assert (gating.masks_units, scale is not None) == (masks, anneals)
