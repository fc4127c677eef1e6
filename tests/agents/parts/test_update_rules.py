import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.agents.common.optimizers import FactoredMoments, RMSPropState
from nsbench.agents.parts.trace_rules import IntentionalUpdate
from nsbench.agents.parts.update_rules import NetworkRole, UpdateStep
from nsbench.runtime import hardware
from nsbench.utils import pytrees


def test_intentional_update_clips_an_error_to_20_times_its_root_mean_square():
    rule = IntentionalUpdate(NetworkRole("critic", has_trace=True))

    def take_step(state, td_error):
        return rule.apply(state, 0.0, UpdateStep(1.0, td_error, -td_error, 0.0, False, 0.5, 2.0))

    td_errors = np.ones(5000, np.float32)
    td_errors[-1] = 1000
    _, updates = jax.jit(lambda: jax.lax.scan(take_step, rule.init(0.0), td_errors))()
    mean_square = np.average(td_errors**2, weights=0.9998 ** np.arange(5000)[::-1])
    expected = [0.5, 0.5 * 20 * np.sqrt(mean_square)]
    np.testing.assert_allclose(np.asarray(updates)[-2:], expected, rtol=1e-3)


def make_step(gradient, td_error, trace_decay=0.5):
    return UpdateStep(gradient, td_error, None, trace_decay, False, 0.1, 10.0)


@pytest.mark.optimised
@pytest.mark.parametrize("is_sparse", [False, True])
def test_intentional_update_matches_numpy_for_kernels_of_any_row_count(is_sparse):
    rule, rng = IntentionalUpdate(NetworkRole("critic", True, is_sparse)), np.random.default_rng(0)
    shapes = [(128, 128), (17, 128), (12, 128), (1, 128), (9, 40), (128,), (1,)]
    gradient, trace, squares = ([rng.normal(size=(2, *x)) for x in shapes] for _ in range(3))
    gradient, squares = [g * (g > -1) for g in gradient], [1e-4 * x**2 for x in squares]

    def compute_update(gradient, trace, squares):
        zeros = jax.tree.map(jnp.zeros_like, gradient)
        state = rule.init(zeros)._replace(trace=trace, squares=squares, steps=10**6)
        return rule.apply(state, zeros, make_step(gradient, 2.0))[1]

    options = hardware.get_compiler_options(jax.default_backend(), optimize=True)
    function = jax.jit(jax.vmap(compute_update), compiler_options=options)
    trees = (
        function(*jax.tree.map(np.float32, (gradient, trace, squares))),
        gradient,
        trace,
        squares,
    )
    actual, g, z, v = (np.hstack([np.reshape(x, (2, -1)) for x in tree]) for tree in trees)
    z, d = 0.5 * z + g, np.sqrt(np.where(is_sparse & (g == 0), v, 0.999 * v + 0.001 * g**2)) + 1e-8
    energies = 0.5 * np.sum(g**2 / d, axis=1) * np.sum(z**2 / d, axis=1)
    error = 20 * np.sqrt(0.0002 * 2**2)  # δ is clipped, because its past values were 0.
    expected = 0.1 * error * z / d / np.sqrt(energies)[:, None]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-10)


def test_rmsprop_rule_descends_the_negative_td_error_times_the_trace():
    rule = nsbench.UPDATE_RULES["rmsprop"](NetworkRole("critic", has_trace=True))

    def take_step(state, inputs):
        return rule.apply(state, 0.0, make_step(*inputs))

    inputs = np.float32([1, 2]), np.float32([3, -1])  # δz is 3, and then -2.5.
    _, updates = jax.jit(lambda: jax.lax.scan(take_step, rule.init(0.0), inputs))()
    mean_square = np.average([3**2, 2.5**2], weights=[0.999, 1])
    np.testing.assert_allclose(updates, [0.1, -0.1 * 2.5 / np.sqrt(mean_square)], rtol=1e-4)


@pytest.mark.parametrize("name", ["obgd", "max_normalized", "intentional", "rmsprop"])
def test_clear_entries_zeroes_traces_and_averages_second_moments(name):
    rule = nsbench.UPDATE_RULES[name](NetworkRole("critic", has_trace=True))
    values = {"w": np.float32([[1, 2], [3, 6]])}

    @jax.jit
    def clear_state(mask):
        state = jax.tree.map(lambda x: x + (values["w"] if x.ndim else 1), rule.init(values))
        return pytrees.get_named_leaves(rule.clear_entries(state, mask))

    for path, leaf in clear_state({"w": np.array([[True, False], [False, False]])}).items():
        expected = [[3 if "squares" in path else 0, 2], [3, 6]] if leaf.ndim else 1
        np.testing.assert_array_equal(leaf, expected, err_msg=path)


def test_factored_rmsprop_clears_the_moments_of_reset_inputs_and_outputs():
    rule = nsbench.UPDATE_RULES["factored_rmsprop"](NetworkRole("critic", has_trace=False))
    rows, columns = np.array([False, False, True]), np.array([True, False])
    mask = {"params": {"first": {"kernel": (rows[:, None] | columns).T, "bias": columns}}}
    moments = FactoredMoments(np.float32([1, 2, 6]), np.float32([1, 3]), np.float32([2, 4]))
    cleared = jax.jit(rule.clear_entries)(RMSPropState(1, {"first": moments}), mask)
    assert [x.tolist() for x in cleared.squares["first"]] == [[1, 2, 3], [2, 3], [3, 4]]
