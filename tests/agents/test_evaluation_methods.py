"""`with_mean_action` and `measure_networks` of the batch learners, the baselines and wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.agents.wrappers.context import ContextState
from nsbench.settings import override_settings

SPEC, DISCRETE_SPEC = nsbench.Spec((3,), 2, 10), nsbench.Spec((3,), 4, 10, discrete=True)
OBSERVATIONS = np.float32(np.random.default_rng(0).normal(size=(16, 3)))


def make_random_state(agent):
    """Returns a state of `agent` with random weights and unit statistics, without compiling."""
    rng = np.random.default_rng(0)

    def make_leaf(path, leaf):
        name = jax.tree_util.keystr(path)
        if name.endswith(".values"):  # The mean and the variance of `Moments`.
            return np.stack([np.full(leaf.shape[1:], x, np.float32) for x in (0, 1)])
        if "'params'" not in name:
            return np.ones(leaf.shape, leaf.dtype)
        weights = np.float32(rng.normal(0, 0.3, leaf.shape))
        if name.endswith("['bias']"):
            weights[0] = -50  # Each ReLU layer has a dormant unit.
        return weights

    return jax.tree.map_with_path(make_leaf, agent.state_like())


def run_mlp(params, x, activation):
    """Returns the hidden activations and the output of an `MLP`, in float64."""
    *hidden, output = (params[name] for name in sorted(params))
    activations = []
    for layer in hidden:
        activations.append(x := activation(np.float64(x) @ layer["kernel"] + layer["bias"]))
    return activations, x @ output["kernel"] + output["bias"]


def apply_relu(x):
    return np.maximum(x, 0)


def compute_dormant_fraction(activations):
    scores = [np.abs(x).mean(axis=0) for x in activations]
    return np.mean([score <= 0.1 * score.mean() for score in scores])


def evaluate_agent(agent, state):
    """Returns the mean action for each observation, and the network diagnostics."""

    @jax.jit
    def evaluate_state(state):
        keys = jax.random.split(jax.random.key(0), len(OBSERVATIONS))
        act = jax.vmap(lambda obs, key: agent.with_mean_action().act(state, obs, key)[1])
        return act(OBSERVATIONS, keys), agent.measure_networks(state, jnp.asarray(OBSERVATIONS))

    return jax.device_get(evaluate_state(state))


@pytest.mark.parametrize("spec", [SPEC, DISCRETE_SPEC])
def test_ppo_evaluation_methods_match_float64(spec):
    agent = nsbench.make_agent("ppo", spec, width=8)
    state = make_random_state(agent)
    activations, outputs = run_mlp(state.actor["params"]["MLP_0"], OBSERVATIONS, np.tanh)
    actions, metrics = evaluate_agent(agent, state)
    expected = outputs.argmax(axis=1) if spec.discrete else np.clip(outputs, -1, 1)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert metrics["dormant_fraction"] == pytest.approx(compute_dormant_fraction(activations))
    weights = np.concatenate([x.ravel() for x in jax.tree.leaves(state.actor)])
    assert metrics["weight_norm"] == pytest.approx(np.linalg.norm(weights), rel=1e-5)


def test_sac_evaluation_methods_match_float64():
    agent = nsbench.make_agent("sac", SPEC, width=8, replay=64, batch=2)
    state = make_random_state(agent)
    weights = state.learned.weights
    actor, outputs = run_mlp(weights["actor"]["params"], OBSERVATIONS, apply_relu)
    actions, metrics = evaluate_agent(agent, state)
    np.testing.assert_allclose(actions, np.tanh(outputs[:, :2]), atol=1e-5)
    inputs = np.c_[OBSERVATIONS, actions]
    critics = [run_mlp(x["params"], inputs, apply_relu)[0] for x in weights["critics"]]
    for name, activations in {"actor": actor, "critic": critics[0] + critics[1]}.items():
        expected = compute_dormant_fraction(activations)
        assert metrics[f"{name}_dormant_fraction"] == pytest.approx(expected) and expected > 0


@pytest.mark.parametrize(
    ("name", "spec"), [("secbad", SPEC), ("pad", nsbench.Spec((16, 16, 3), 2, 10))]
)
def test_measure_networks_returns_scalars_with_a_belief_or_images(name, spec):
    agent = nsbench.make_agent(name, spec, width=8, pretraining_steps=0).with_mean_action()
    observations = jax.ShapeDtypeStruct((5, *spec.obs_shape), jnp.float32)
    metrics = jax.eval_shape(agent.measure_networks, agent.state_like(), observations)
    assert metrics["dormant_fraction"].shape == metrics["weight_norm"].shape == ()


def test_context_measures_its_learner_with_the_current_z():
    class ContextReporter(nsbench.AGENTS["zero"]):
        def measure_networks(self, state, observations):
            return {"contexts": observations.context}

    agent = nsbench.context(ContextReporter)(SPEC)
    state = ContextState((), None, np.arange(6.0))
    contexts = agent.measure_networks(state, OBSERVATIONS)["contexts"]
    np.testing.assert_array_equal(contexts, np.tile(state.z, (16, 1)))


@pytest.mark.parametrize("name", ["random", "zero"])
def test_mean_action_of_a_continuous_baseline_is_0(name):
    agent = nsbench.make_agent(name, SPEC).with_mean_action()
    assert not agent.act((), OBSERVATIONS[0], jax.random.key(0))[1].any()


class UpdateCounter(nsbench.Agent):
    """Counts its updates, and takes the lock's correct action once it has had one."""

    def init(self, key, settings):
        return jnp.int32(0)

    def act(self, state, obs, key):
        return state, jnp.int32(state == 0)

    def update(self, state, transition, key):
        return state + 1, {}

    def keep_learned(self, trained, state):
        return trained

    def measure_networks(self, state, observations):
        return {"updates": state, "mean_reward": observations.context[0, -1]}


class ProbingTimer(nsbench.DETECTORS["steps"]):
    probes = True

    def probe_share(self, state, restarts):
        return 0.5


@pytest.mark.usefixtures("scratch_registries")
def test_evaluated_copy_infers_the_context_and_neither_restarts_nor_probes():
    nsbench.DETECTORS.register("probing_timer")(ProbingTimer)
    regimes = [{"end_rewards": [1, 0.25]}, {"end_rewards": [0.25, 1]}]
    env = nsbench.make_env("lock", regimes=regimes, duration=100)
    agent_class = nsbench.restart(nsbench.context(UpdateCounter), "probing_timer")
    settings = {"detector.every": 20, "filter": "averages"}
    agent = agent_class(env.spec, override_settings(agent_class.defaults, settings))
    options = {"eval_every": 5, "eval_steps": 50, "workers": 0, "progress": False}
    results = nsbench.run(env, agent, seeds=[0], steps=20, **options)
    assert results.trace.probing.iloc[10] and results.trace.restart.iloc[19]
    first, second = (rows.set_index("step") for _, rows in results.evaluations.groupby("regime"))
    assert first.updates.tolist() == [0, 5, 10, 10, 15]
    assert first.episode_return[0] < 0.2 < first.episode_return.loc[5:].min()
    assert first.episode_return.loc[5:].nunique() == 1
    assert (first.mean_reward > second.mean_reward).loc[5:].all()
