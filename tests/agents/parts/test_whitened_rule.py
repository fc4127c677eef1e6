import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench.agents.parts.update_rules import NetworkRole, UpdateStep
from nsbench.agents.parts.whitened_rule import InverseMoment, WhitenedUpdate

SHAPES = {"first": (3, 5), "last": (5, 2)}  # `Linear` stores the second kernel transposed.


@pytest.mark.optimised
def test_inverse_moment_converges_to_the_damped_inverse_and_remains_stable():
    rng, size, rate, damping = np.random.default_rng(0), 11, 1e-3, 0.05
    mixing = rng.normal(size=(3, size))  # The second moment has rank 3.
    samples = np.float32(rng.normal(size=(100_000, 3)) @ mixing)  # 100 times 1 / rate.
    initial = InverseMoment(jnp.eye(size).at[0, 1].set(1e-3))  # This asymmetry must not grow.

    def add_sample(state, inputs):
        return state.update(*inputs, rate, damping)[0], None

    inputs = samples, np.arange(1, len(samples) + 1)
    matrix = jax.jit(lambda: jax.lax.scan(add_sample, initial, inputs)[0].matrix)()
    moment = mixing.T @ mixing + damping * np.eye(size)
    np.testing.assert_allclose(np.linalg.eigvals(matrix @ moment).real, 1, atol=0.2)
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-4)


def compute_reference_params(network, inputs, gradients, td_errors, episode_starts):
    """Returns each layer's change as [fan_in + 1, size], with explicit inverses in float64."""
    weights = {name: np.zeros((n + 1, m)) for name, (n, m) in SHAPES.items()}
    trace, moment, energies, errors = dict(weights), np.eye(4), [], []

    def compute_average(values, decay):
        return np.average(values, axis=0, weights=decay ** np.arange(len(values))[::-1])

    for t, td_error in enumerate(td_errors):
        energies.append(0)
        for name in SHAPES:
            x, y = np.append(inputs[name][t], 1), gradients[name][t]
            whitened_x = np.linalg.solve(moment, x) if name == "first" else x
            squares = compute_average(gradients[name][: t + 1] ** 2, 0.999)
            direction = np.outer(whitened_x, y / np.sqrt(squares + 1e-3 * squares.mean()))
            energies[-1] += np.sum(direction * np.outer(x, y))
            trace[name] = (0 if episode_starts[t] else 0.7) * trace[name] + direction
        sweep_count, axis = divmod(t + 1, 4)
        sample = np.append(inputs["first"][t], 1) + (-1) ** sweep_count * 0.2**0.5 * np.eye(4)[axis]
        moment += (np.outer(sample, sample) - moment) / (t + 5)
        limit = 3 if network == "actor" else 20
        bound = limit * np.sqrt(compute_average(td_errors[: t + 1] ** 2, 0.9998))
        errors.append(np.clip(td_error, -bound, bound))
        error = errors[-1] / (compute_average(np.abs(errors), 0.9998) if network == "actor" else 1)
        energy = (compute_average(energies, 0.7) + compute_average(energies, 0.999)) / 2
        weights = {k: w + 0.1 * error * 0.3 / energy * trace[k] for k, w in weights.items()}
    return weights


@pytest.mark.parametrize("network", ["actor", "critic"])
def test_whitened_update_matches_explicit_inverses_in_float64(network):
    rng, step_count = np.random.default_rng(0), 30
    inputs = {name: rng.normal(1, size=(step_count, n)) for name, (n, _) in SHAPES.items()}
    gradients = {name: rng.normal(size=(step_count, m)) for name, (_, m) in SHAPES.items()}
    td_errors, episode_starts = rng.normal(size=step_count), np.arange(step_count) % 11 == 0
    td_errors[-2] = 50  # Only the actor clips it.
    rule = WhitenedUpdate(NetworkRole(network, True, hidden_layers=["first"]))
    layers = {
        k: {"kernel": jnp.zeros(sorted(x)), "bias": jnp.zeros(x[1])} for k, x in SHAPES.items()
    }

    def take_step(carry, data):
        inputs, gradients, td_error, episode_starts = data
        gradient = {"params": {name: {"bias": y} for name, y in gradients.items()}}
        factors = {name: (x, None) for name, x in inputs.items()}
        step = UpdateStep(gradient, td_error, None, 0.7, episode_starts, 0.1, 10.0, factors)
        return rule.apply(*carry, step), None

    data, params = (inputs, gradients, td_errors, episode_starts), {"params": layers}
    (_, params), _ = jax.jit(lambda: jax.lax.scan(take_step, (rule.init(params), params), data))()
    first, last = (params["params"][name] for name in SHAPES)
    expected = compute_reference_params(network, *data)
    actual_first = np.vstack([first["kernel"], first["bias"]])
    np.testing.assert_allclose(actual_first, expected["first"], atol=2e-5)
    actual_last = np.vstack([last["kernel"].T, last["bias"]])
    np.testing.assert_allclose(actual_last, expected["last"], atol=2e-5)


def test_whitened_update_rejects_recurrent_parameters():
    agent = nsbench.make_agent("rtu_ac", nsbench.Spec((3,), 2, 10), update_rule="whitened")
    with pytest.raises(nsbench.UsageError, match=r"whitened trains only .* got rtu"):
        agent.state_like()


def test_whitened_update_rejects_the_gate():
    with pytest.raises(nsbench.UsageError, match="whitened cannot mask units"):
        nsbench.make_agent("context_ac", nsbench.Spec((3,), 2, 10), conditioning="gate")
