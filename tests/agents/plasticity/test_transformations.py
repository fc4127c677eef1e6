"""Compares each transformation with a float64 NumPy calculation, on a network that narrows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import assert_same_trees

import nsbench
from nsbench.agents.parts.layers import Layer
from nsbench.agents.parts.transforms import TRANSFORMS, NetworkStep
from nsbench.settings import override_settings

SIZES, STEPS = (9, 6, 4, 2), 12


def sample_layers(rng, scale, batch_shape=(), sizes=SIZES):
    shapes = [((rows, columns), (columns,)) for rows, columns in itertools.pairwise(sizes)]
    return tuple(
        Layer(*(np.float32(rng.normal(0, scale, batch_shape + shape)) for shape in pair))
        for pair in shapes
    )


def make_data(step_count=STEPS, sizes=SIZES):
    """Returns initial layers, and the updates, gradients and activations of each step."""
    rng = np.random.default_rng(0)
    initial = sample_layers(rng, 0.5, sizes=sizes)
    updates, gradients = (sample_layers(rng, x, (step_count,), sizes) for x in (0.1, 1))
    scales = [np.geomspace(1, 0.01, size) for size in sizes[1:-1]]
    activations = tuple(np.float32(x * rng.normal(size=(step_count, len(x)))) for x in scales)
    return initial, (updates, gradients, activations)


INITIAL, DATA = make_data()
FRESH = sample_layers(np.random.default_rng(1), 0.5)


def run_transform(name, initial=INITIAL, data=DATA, **settings):
    """Returns the layers and the cleared units after each step."""
    transform_class = TRANSFORMS[name]

    @jax.jit
    def run_steps(settings, initial, data):
        transform = transform_class(settings)

        def take_step(carry, inputs):
            (state, old), ((update, gradient, activations), key) = carry, inputs
            proposed = jax.tree.map(jnp.add, old, update)
            step = NetworkStep(
                "actor", proposed, old, gradient, activations, 1, key, lambda _: FRESH
            )
            state, step = transform.apply(state, step)
            return (state, step.layers), (step.layers, step.cleared_units)

        keys = jax.random.split(jax.random.key(0), len(data[2][0]))
        return jax.lax.scan(take_step, (transform.init(keys[0], initial), initial), (data, keys))[1]

    settings = override_settings(transform_class.defaults, settings)
    return jax.device_get(run_steps(settings, initial, data))


def flatten_layers(layers, step=None):
    """Returns float64 copies of [kernel 0, bias 0, kernel 1, ...], at `step` if they have steps."""
    return [np.array(x if step is None else x[step], np.float64) for x in jax.tree.leaves(layers)]


def add_update(weights, step):
    return [w + update for w, update in zip(weights, flatten_layers(DATA[0], step), strict=True)]


def assert_layers_match(layers, step, expected):
    for actual, weights in zip(flatten_layers(layers, step), expected, strict=True):
        np.testing.assert_allclose(actual, weights, atol=2e-6)


@pytest.mark.parametrize("clip_output", [False, True])
def test_weight_clipping_matches_float64(clip_output):
    layers, _ = run_transform("weight_clipping", kappa=1.5, clip_output=clip_output)
    bounds = np.repeat([1.5 / 3, 1.5 / np.sqrt(6), 1.5 / 2 if clip_output else np.inf], 2)
    weights = flatten_layers(INITIAL)
    for step in range(STEPS):
        weights = list(map(np.clip, add_update(weights, step), -bounds, bounds))
        assert_layers_match(layers, step, weights)


def test_l2_init_matches_float64():
    layers, _ = run_transform("l2_init", rate=0.2)
    initial = weights = flatten_layers(INITIAL)
    for step in range(STEPS):
        pairs = zip(add_update(weights, step), initial, strict=True)
        weights = [0.8 * w + 0.2 * w0 for w, w0 in pairs]
        assert_layers_match(layers, step, weights)


def test_shrink_and_perturb_matches_float64():
    layers, _ = run_transform("shrink_and_perturb", shrink=0.4, perturb=0.1, period=5)
    weights = flatten_layers(INITIAL)
    for step in range(STEPS):
        weights = add_update(weights, step)
        if step in (4, 9):
            pairs = zip(weights, flatten_layers(FRESH), strict=True)
            weights = [0.4 * w + 0.1 * noise for w, noise in pairs]
        assert_layers_match(layers, step, weights)


def test_redo_matches_float64():
    layers, cleared = run_transform("redo", threshold=0.3, period=4)
    weights, fresh = flatten_layers(INITIAL), flatten_layers(FRESH)
    for step in range(STEPS):
        weights = add_update(weights, step)
        for index in (1, 0):  # The zero outgoing weights of layer 0 overwrite new ones of layer 1.
            is_dormant = np.zeros(SIZES[index + 1], bool)
            if step % 4 == 3:
                scores = np.abs(np.float64(DATA[2][index][step - 3 : step + 1])).mean(axis=0)
                is_dormant = scores / scores.mean() <= 0.3
                assert is_dormant.any() and not is_dormant.all()
            np.testing.assert_array_equal(cleared[index][step], is_dormant)
            for leaf in (2 * index, 2 * index + 1):
                weights[leaf][..., is_dormant] = fresh[leaf][..., is_dormant]
            weights[2 * index + 2][is_dormant] = 0
        assert_layers_match(layers, step, weights)


def test_continual_backprop_matches_float64():
    step_count, rate, maturity, decay = 1500, 9.7e-4, 300, 0.99
    initial, (updates, gradients, activations) = make_data(step_count)
    updates = jax.tree.map(lambda x: x / 10, updates)
    settings = {"rate": rate, "maturity": maturity, "utility_decay": decay}
    data = updates, gradients, activations
    layers, cleared = run_transform("continual_backprop", initial, data, **settings)

    utilities, ages = ([np.zeros(size) for size in SIZES[1:-1]] for _ in range(2))
    pending, actual, scaled_samples = [0, 0], flatten_layers(initial), []
    for step in range(step_count):
        old, actual = actual, flatten_layers(layers, step)
        weights = list(map(np.add, old, flatten_layers(updates, step)))
        replaced = []
        for index, (utility, age) in enumerate(zip(utilities, ages, strict=True)):
            outgoing = np.abs(old[2 * index + 2]).mean(axis=1)
            utility *= decay
            utility += (1 - decay) * np.abs(activations[index][step]) * outgoing
            age += 1
            mature = np.flatnonzero(age > maturity)
            count, pending[index] = divmod(pending[index] + rate * len(mature), 1)
            units = mature[np.argsort((utility / (1 - decay**age))[mature])[: int(count)]]
            assert np.flatnonzero(cleared[index][step]).tolist() == units.tolist()
            utility[units] = age[units] = 0
            replaced += [(index, unit) for unit in units]
        for index, unit in reversed(replaced):
            column = weights[2 * index][:, unit] = actual[2 * index][:, unit]  # It is random.
            weights[2 * index + 1][unit] = weights[2 * index + 2][unit] = 0
            scaled_samples += list(column / np.sqrt(3 * np.mean(initial[index].kernel ** 2)))
        assert max(np.abs(a - b).max() for a, b in zip(actual, weights, strict=True)) < 1e-6
    assert len(set(scaled_samples)) > 50 and np.abs(scaled_samples).max() <= 1
    assert np.var(scaled_samples) == pytest.approx(1 / 3, rel=0.3)


def test_continual_backprop_replaces_several_units_per_step_in_a_wide_layer():
    initial, data = make_data(8, sizes=(2, 2500, 1))
    _, (cleared,) = run_transform("continual_backprop", initial, data, rate=1e-3, maturity=0)
    assert np.cumsum(cleared.sum(axis=1))[::2].tolist() == [2, 7, 12, 17]


def test_upgd_matches_float64():
    layers, _ = run_transform("upgd", utility_decay=0.9, weight_decay=0.05, noise=0)
    weights = flatten_layers(INITIAL)
    utilities = [np.zeros_like(w) for w in weights]
    for step in range(STEPS):
        updates, gradients = flatten_layers(DATA[0], step), flatten_layers(DATA[1], step)
        for utility, gradient, w in zip(utilities, gradients, weights, strict=True):
            utility[...] = 0.9 * utility - 0.1 * gradient * w
        max_utility = max(utility.max() for utility in utilities)
        weights = [
            0.95 * w + 2 * (1 - scipy.special.expit(utility / max_utility)) * update
            for w, utility, update in zip(weights, utilities, updates, strict=True)
        ]
        assert_layers_match(layers, step, weights)


def test_upgd_adds_uncorrelated_noise_at_zero_utility():
    initial, data = make_data(4000)
    data = jax.tree.map(np.zeros_like, data)
    layers, _ = run_transform("upgd", initial, data, weight_decay=0, noise=0.01)
    samples = np.hstack([np.diff(x, axis=0).reshape(3999, -1) for x in flatten_layers(layers)])
    np.testing.assert_allclose(np.cov(samples.T / 0.01), np.eye(samples.shape[1]), atol=0.1)
    assert np.abs(samples.mean(axis=0) / 0.01).max() < 0.1


def test_upgd_rejects_a_preceding_reset():
    with pytest.raises(nsbench.UsageError, match="upgd must precede redo"):
        step = NetworkStep("actor", *[None] * 7, cleared_units=())
        TRANSFORMS["upgd"]().apply(None, step)


def test_all_transformations_combine_in_a_learner_with_more_inputs_than_units():
    names = "upgd+l2_init+shrink_and_perturb+redo+continual_backprop+weight_clipping"
    settings = {"redo.period": 2, "redo.threshold": 0.9, "weight_clipping.kappa": 0.5}
    settings = {f"transforms.{name}": value for name, value in settings.items()}
    spec = nsbench.Spec((105,), 8, 1000)  # Ant's.
    agent = nsbench.make_agent("factored_avg", spec, width=16, transforms=names, **settings)

    def take_step(state, key):
        obs, next_obs = jax.random.normal(key, (2, 105))
        state, action = agent.act(state, obs, key)
        step = nsbench.Transition(obs, action, obs[0], next_obs, np.False_, np.False_)
        return agent.update(state, step, key)[0], None

    @jax.jit
    def train_agent(key):
        initial = agent.init(key, jax.tree.map(jnp.float32, agent.settings))
        return initial, jax.lax.scan(take_step, initial, jax.random.split(key, 4))[0]

    initial, state = jax.device_get(train_agent(jax.random.key(0)))
    first, second, _ = agent.get_layers(state)["actor"]
    assert first.kernel.shape == (105, 16)
    assert np.abs(first.kernel).max() == pytest.approx(0.5 / np.sqrt(105))
    assert 0 < (~second.kernel.any(axis=1)).sum() < 16  # The outgoing weights of the reset units.
    frozen = agent.keep_learned(initial, state)
    assert_same_trees((frozen.actor, frozen.transforms), (initial.actor, initial.transforms))
