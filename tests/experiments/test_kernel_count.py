import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nsbench.experiments.timing import hlo
from nsbench.experiments.timing.control_flow import label_control_flow


def run_nested_loops(limits):
    """Runs 3 steps. Each has a loop of `limit` iterations, and only the last takes branch 1."""

    def iterate_sine(limit, value):
        return jax.lax.while_loop(
            lambda x: x[0] < limit, lambda x: (x[0] + 1, jnp.sin(x[1])), (0, value)
        )[1]

    def take_step(values, index):
        values = jax.vmap(iterate_sine)(limits, values)
        return jax.lax.cond(index == 2, jnp.cos, jnp.tanh, values), None

    return jax.lax.scan(take_step, jnp.ones(len(limits)), jnp.arange(3))[0]


def count_executions(function, argument):
    """Returns the HLO of `function` for the default device, and its execution counts."""
    jaxpr = jax.make_jaxpr(function)(argument)
    hlo_text = jax.jit(label_control_flow(jaxpr)).lower(argument).compile().as_text()
    counts = collections.Counter(dict.fromkeys(hlo.list_labels(hlo_text), 0))
    (result,) = jax.jit(label_control_flow(jaxpr, counts))(argument)
    jax.effects_barrier()
    np.testing.assert_allclose(result, jax.jit(function)(argument), rtol=1e-6)
    return hlo_text, counts


@pytest.fixture(scope="module")
def hlo_and_counts():
    return count_executions(run_nested_loops, np.int32([1, 7, 4]))


def test_label_control_flow_counts_the_slowest_seed_and_each_branch(hlo_and_counts):
    assert sorted(hlo_and_counts[1].values()) == [1, 2, 3 * 7]


def test_list_computations_matches_the_counts_to_the_compiled_program(hlo_and_counts):
    computations = hlo.list_computations(*hlo_and_counts)
    assert {x.description: x.execution_count for x in computations if x.description != "call"} == {
        "chunk": 1,
        "loop of 3": 3,
        "loop condition": 3 * 8,
        "loop body": 3 * 7,
        "branch 0": 2,
        "branch 1": 1,
    }
    assert all(x.launch_count > 0 for x in computations if x.description.startswith("branch"))


def test_list_computations_counts_an_unrolled_loop_once():
    def count_to_six(value):
        def count_to_limit(value, limit):
            return jax.lax.while_loop(lambda x: x < limit, lambda x: x + 1, value), None

        return jax.lax.scan(count_to_limit, value, jnp.array([2.0, 6.0]), unroll=2)[0]

    computations = hlo.list_computations(
        *count_executions(jax.vmap(count_to_six), np.float32([0, 1]))
    )
    assert sum(x.execution_count for x in computations if x.description == "loop body") == 6
