"""The agents avoid the library kernels that are faulty on a CPU."""

import re

import jax
import numpy as np
import pytest

import nsbench
from nsbench.agents.common.world_model import WorldModel
from nsbench.agents.filters.change_point.channel import Channel, ChannelSettings
from nsbench.runtime.job import make_job
from nsbench.runtime.program import Program


@pytest.mark.optimised
def test_channel_accumulates_the_gram_matrix_of_a_large_observation():
    model, settings = WorldModel(4, 348, 4), ChannelSettings(whiten=False, temper=1.0)
    inputs, target = (np.ones(3, np.float32),) * 2, np.zeros(348, np.float32)

    @jax.jit
    def update_once(key):
        channel = Channel.init(key, model, inputs, 1)
        channel, _ = channel.update(model, settings, inputs, target, 1e-3, 0.0)
        return channel.last, channel.learned.information.mean, channel.hypotheses.precision[0]

    sample, information, precision = jax.device_get(update_once(jax.random.key(0)))
    basis = np.float64(sample[1:])
    np.testing.assert_allclose(information, basis @ basis.T, atol=1e-4)
    np.testing.assert_allclose(precision, np.eye(4) + basis @ basis.T, atol=1e-4)


def list_cpu_qr_ranks(jaxpr):
    """Returns the rank of the operand of each QR decomposition that is lowered for a CPU."""
    function = jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr))
    text = function.trace(*jaxpr.in_avals).lower(lowering_platforms=("cpu",)).as_text()
    return [shape.count("x") for shape in re.findall(r"geqrf.* : \(tensor<(\w+)>", text)]


@pytest.mark.parametrize(
    ("name", "settings", "function"),
    [("timed_avg", {}, "chunk"), ("ppo", {"pretraining_steps": 10}, "init")],
)
def test_program_has_no_batched_qr_decomposition_on_a_cpu(name, settings, function):
    env = nsbench.make_env("point-goal")
    job = make_job(env, nsbench.make_agent(name, env, width=8, **settings), 3, 10)
    stage = Program(job, 3, "cpu").stages[0]
    assert set(list_cpu_qr_ranks(getattr(stage, function).jaxpr)) == {2}
