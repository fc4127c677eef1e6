"""A user's parts, on networks whose kernels narrow and so are stored transposed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import restore_registries

import nsbench
from nsbench import Layer, Situated, Transition
from nsbench.settings import flatten_settings, get_stored_settings, restore_omitted_parts

SPEC = nsbench.Spec((7,), 1, 10, context_size=2)
OBS = Situated(np.linspace(-1, 1.6, 7, dtype=np.float32), np.float32([0.6, -0.8]))
HIDDEN_SIZES = (5, 6, 4)

pytestmark = pytest.mark.xdist_group("parts")


@dataclasses.dataclass(frozen=True)
class FillSettings(nsbench.Settings):
    value: float = 7.0


class TanhNetwork(nsbench.Network):
    hidden_sizes = HIDDEN_SIZES

    def init_kernel(self, key, shape):
        return np.float32(np.random.default_rng(shape).normal(0, 0.5, shape))

    def activate(self, x):
        return jnp.tanh(x)


class TraceSGD(nsbench.UpdateRule):
    def apply(self, trace, params, step):
        trace, step_size = step.update_trace(trace), step.step_size * step.td_error
        return trace, jax.tree.map(lambda w, z: w + step_size * z, params, trace)


class Record(nsbench.Transform):
    """Stores what it receives as its state."""

    def apply(self, state, step):
        return {"step": step._replace(network=None, key=None, init_layers=None)}, step


class ResetUnit(nsbench.Transform):
    """Resets unit 1 of the first layer to a constant, and reinitializes unit 2 of the last."""

    defaults = FillSettings()

    def apply(self, state, step):
        def make_masks(layer, unit):
            return [(np.arange(n) == unit) & (i == layer) for i, n in enumerate(HIDDEN_SIZES)]

        step = step.reset_units(make_masks(0, 1), [Layer(self.settings.value, -1.0)] * 3)
        return state, step.reset_units(make_masks(2, 2))


@pytest.fixture(autouse=True)
def _register_parts():
    with restore_registries():
        nsbench.NETWORKS.register("tanh")(TanhNetwork)
        nsbench.UPDATE_RULES.register("sgd")(TraceSGD)
        nsbench.TRANSFORMS.register("record")(Record)
        nsbench.TRANSFORMS.register("reset")(ResetUnit)
        yield


def take_step(agent, settings, key):
    """Returns the initial state, and the state after one transition."""
    initial = agent.init(key, settings)
    moments = initial.obs_moments._replace(samples=jnp.int32(10**9))  # It then changes nothing.
    state, action = agent.act(initial._replace(obs_moments=moments), OBS, key)
    return initial, agent.update(state, Transition(OBS, action, 1.0, OBS, True, False), key)[0]


@functools.cache
def run_custom_avg():
    """Returns the results of one step of `oracle_avg` with the custom parts and sign modulation."""
    parts = {"network": "tanh", "update_rule": "sgd", "conditioning": "sign"}
    agent = nsbench.make_agent("oracle_avg", SPEC, transforms="record+reset", **parts)

    @jax.jit
    def run_agent(settings, key):
        initial, state = take_step(agent, settings, key)
        initial = initial._replace(obs_moments=state.obs_moments)
        return {
            "initial": agent.get_layers(initial),
            "final": agent.get_layers(state),
            "state": state,
            "mean_action": agent.with_mean_action().act(initial, OBS, key)[1],
            "metrics": agent.measure_networks(initial, jax.tree.map(lambda x: x[None], OBS)),
        }

    settings = nsbench.override_settings(agent.settings, {"transforms.reset.value": 3})
    return jax.device_get(run_agent(settings, jax.random.key(0)))


def apply_layers(layers, x):
    """Returns the outputs and the activations under sign modulation, in float64."""
    context = np.append(OBS.context, 0.25)
    axes = np.random.RandomState(0).normal(size=(3, 18))
    projections = context / np.linalg.norm(context) @ (axes / np.sqrt(np.mean(axes**2, axis=0)))
    activations = []
    for (kernel, bias), signs in zip(
        layers[:-1], np.tanh(2 * projections).reshape(3, 6), strict=True
    ):
        activations.append(np.tanh(np.float64(x) @ kernel + bias))
        x, half = activations[-1].copy(), len(bias) // 2
        x[:half] *= signs[:half]
    return x @ layers[-1].kernel + layers[-1].bias, activations


def test_get_layers_gives_the_mean_action_under_sign_modulation():
    results = run_custom_avg()
    layers = results["initial"]["actor"]
    assert [layer.kernel.shape for layer in layers] == [(9, 5), (5, 6), (6, 4), (4, 2)]
    (mean, _), _ = apply_layers(layers, np.concatenate(OBS))
    np.testing.assert_allclose(results["mean_action"], [np.tanh(mean)], atol=1e-5)


def test_measure_networks_uses_the_activations_at_the_mean_action():
    results, x = run_custom_avg(), np.concatenate(OBS)
    for name, inputs in (("actor", x), ("critic", np.append(x, results["mean_action"]))):
        layers = results["initial"][name]
        magnitudes = map(np.abs, apply_layers(layers, inputs)[1])
        is_dormant = np.concatenate([m <= 0.1 * m.mean() for m in magnitudes])
        norm = np.linalg.norm(np.concatenate([np.ravel(w) for w in jax.tree.leaves(layers)]))
        assert results["metrics"][f"{name}_dormant_fraction"] == pytest.approx(is_dormant.mean())
        assert results["metrics"][f"{name}_weight_norm"] == pytest.approx(norm)


def test_transform_receives_the_activations_gradient_and_proposed_update():
    results = run_custom_avg()
    step = results["state"].transforms["actor"]["record"]["step"]
    _, activations = apply_layers(step.old_layers, np.concatenate(OBS))
    np.testing.assert_allclose(
        np.concatenate(step.activations), np.concatenate(activations), atol=1e-5
    )
    first = step.gradient[0]
    np.testing.assert_allclose(first.kernel, np.outer(np.concatenate(OBS), first.bias), atol=1e-5)
    trees = results["initial"]["actor"], step.gradient, step.layers
    for old, gradient, proposed in zip(*map(jax.tree.leaves, trees), strict=True):
        assert gradient.any()
        np.testing.assert_allclose(proposed, old - 6.3e-3 * gradient, atol=1e-6)


@pytest.mark.parametrize("name", ["actor", "critic"])
def test_reset_units_replaces_incoming_weights_and_zeroes_outgoing_ones(name):
    results = run_custom_avg()
    expected = jax.tree.map(np.array, results["state"].transforms[name]["record"]["step"].layers)
    expected[0].kernel[:, 1], expected[0].bias[1], expected[1].kernel[1] = 3, -1, 0
    expected[2].kernel[:, 2] = results["initial"][name][2].kernel[:, 2]
    expected[2].bias[2], expected[3].kernel[2] = 0, 0
    jax.tree.map(np.testing.assert_array_equal, results["final"][name], expected)


def test_custom_rule_has_its_trace_in_the_public_layout_and_cleared_at_reset_units():
    trace = run_custom_avg()["state"].actor_optimizer["params"]
    expected = {
        name: np.zeros(shape, bool) for name, shape in [("first", (9, 5)), ("mean", (4, 1))]
    }
    expected["first"][:, 1] = expected["mean"][2] = True
    for name, is_zero in expected.items():
        np.testing.assert_array_equal(trace[name]["kernel"] == 0, is_zero)


def test_film_starts_as_the_identity_and_learns_from_the_context():
    def run_agent(conditioning):
        settings = {"network": "tanh", "conditioning": conditioning}
        agent = nsbench.make_agent("oracle_factored_avg", SPEC, **settings)
        return take_step(agent, agent.settings, jax.random.key(0))[1].critic["params"]

    film, plain = jax.device_get(jax.jit(lambda: (run_agent("film"), run_agent("input")))())
    np.testing.assert_allclose(film["first"]["kernel"], plain["first"]["kernel"], atol=1e-6)
    # The first step is ±critic_lr, and its sign follows that of the context's entry.
    np.testing.assert_allclose(abs(film["film_1"]["kernel"]), np.full((2, 12), 8.7e-3), rtol=1e-3)
    assert (film["film_1"]["kernel"].prod(axis=0) < 0).all()


@pytest.mark.parametrize("value", ["record+reset", "record, reset", ["record", "reset"]])
def test_transforms_setting_accepts_text_or_a_list(value):
    agent = nsbench.make_agent("avg", SPEC, transforms=value, **{"transforms.reset.value": "2"})
    flat = flatten_settings(agent.settings)
    assert (flat["transforms"], flat["transforms.reset.value"]) == ("record+reset", 2.0)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("avg", {"transforms": "reset+reset"}, "agent.transforms lists reset twice"),
        ("avg", {"transforms": "rest"}, "unknown transformation 'rest'. Did you mean reset"),
        ("avg", {"transforms.reset.value": 1}, "unknown setting 'agent.transforms.reset.value'"),
        ("avg", {"network": TanhNetwork}, "agent.network must name a registered network"),
        ("avg", {"network": "tanh", "network.depth": 3}, "unknown setting 'agent.network.depth'"),
        ("stream_ac", {"update_rule": "factored_rmsprop"}, "does not support eligibility traces"),
    ],
)
def test_make_agent_rejects_invalid_parts(name, settings, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent(name, SPEC, **settings)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda step: step, r"must return \(state, step\)"),
        (
            lambda step: (None, step._replace(layers=step.layers[1:])),
            "must keep the layers' shapes",
        ),
        (lambda step: (None, step.reset_units([np.ones(5, bool)])), "masks must have the shapes"),
    ],
)
def test_update_rejects_an_invalid_transform(apply, message, monkeypatch):
    monkeypatch.setattr(Record, "apply", lambda self, state, step: apply(step))
    agent = nsbench.make_agent("oracle_stream_ac", SPEC, network="tanh", transforms="record")
    with pytest.raises(nsbench.UsageError, match=message):
        jax.eval_shape(functools.partial(take_step, agent), agent.settings, jax.random.key(0))


def test_factored_rmsprop_rejects_a_layer_that_is_applied_twice(monkeypatch):
    def apply_twice(self, x):
        linear = nsbench.Linear(len(x))
        return linear(jnp.tanh(linear(x)))

    monkeypatch.setattr(TanhNetwork, "activate", apply_twice)
    agent = nsbench.make_agent("oracle_factored_avg", SPEC, network="tanh")
    with pytest.raises(nsbench.UsageError, match="applied once, got Linear_0"):
        jax.eval_shape(functools.partial(take_step, agent), agent.settings, jax.random.key(0))


def test_stored_settings_omit_only_default_parts():
    def get_part_names(agent):
        stored = get_stored_settings(agent.settings)
        overrides = restore_omitted_parts(stored, agent.defaults)
        assert nsbench.override_settings(agent.defaults, overrides) == agent.settings
        return stored.keys() - {"width", "actor_lr", "critic_lr", "alpha", "gamma"}

    assert not get_part_names(nsbench.make_agent("factored_avg", SPEC))
    assert not get_part_names(nsbench.make_agent("oracle_avg", SPEC, conditioning="gate"))
    sign_names = {"conditioning", "conditioning.fraction", "conditioning.slope"}
    assert get_part_names(nsbench.make_agent("oracle_avg", SPEC)) == sign_names
    deeper = nsbench.make_agent("avg", SPEC, **{"network.depth": 3})
    assert get_part_names(deeper) == {"network", "network.depth"}

    class RecordingAVG(nsbench.AVG):
        defaults = nsbench.override_settings(nsbench.AVG.defaults, {"transforms": "record"})

    assert get_part_names(RecordingAVG(SPEC)) == {"transforms"}
    assert not get_part_names(RecordingAVG(SPEC, nsbench.AVG.defaults))


@pytest.mark.parametrize("wrap", [nsbench.context, nsbench.oracle])
def test_wrappers_replace_only_the_default_gate(wrap):
    def get_conditioning(learner):
        return flatten_settings(wrap(learner).defaults)["conditioning"]

    class FiLMAVG(nsbench.AVG):
        defaults = nsbench.override_settings(nsbench.AVG.defaults, {"conditioning": "film"})

    assert get_conditioning(nsbench.AVG) == "sign"
    assert get_conditioning(nsbench.AGENTS["restart_avg"]) == "sign"
    assert get_conditioning(FiLMAVG) == "film"
    assert get_conditioning(nsbench.AGENTS["stream_ac"]) == "input"
