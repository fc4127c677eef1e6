"""A user's own loop gets full float32 precision on a GPU, without `nsbench.run`."""

import cloudpickle
import jax
import jax.numpy as jnp
import pytest

import nsbench
from nsbench.precision import use_full_precision
from nsbench.runtime.stream import Stream


def list_gpu_products(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    return products


@pytest.fixture
def default_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision(None):  # On a GPU, conftest.py requests full precision.
        yield


class Rotated(nsbench.Wrapper):
    def step(self, state, action):
        return self.env.step(state, jnp.ones((2, 2)) @ action)


@pytest.mark.usefixtures("default_gpu")
@pytest.mark.parametrize("name", ["avg", "context_avg", "restart_avg", "intentional_ac"])
def test_agent_has_full_precision_in_a_vmapped_loop(name):
    env = nsbench.make_env("point-goal", seeds=1)
    agent = nsbench.make_agent(name, env, width=4)
    stream, keys = Stream(env, agent), jax.random.split(jax.random.key(0), 3)
    states = jax.eval_shape(jax.vmap(lambda k: stream.init(k, agent.init(k, agent.settings))), keys)
    step = jax.vmap(jax.jit(stream.step), (0, None))  # `vmap` runs after the agent has returned.
    assert all("HIGHEST" in line for line in list_gpu_products(step, states, jnp.int32(0)))


@pytest.mark.usefixtures("default_gpu")
def test_user_wrapper_has_full_precision():
    env = Rotated(nsbench.make_env("point-goal"))
    state = jax.eval_shape(env.init, jax.random.key(0))[0]
    assert all("HIGHEST" in line for line in list_gpu_products(env.step, state, jnp.zeros(2)))


@pytest.mark.usefixtures("default_gpu")
def test_trace_for_a_cpu_requests_no_precision():
    env = Rotated(nsbench.make_env("point-goal"))
    with use_full_precision("cpu"):
        state = jax.eval_shape(env.init, jax.random.key(0))[0]
        products = list_gpu_products(env.step, state, jnp.zeros(2))
    assert not any("HIGHEST" in line for line in products)


def test_local_subclass_can_be_pickled_for_a_worker():
    class Local(nsbench.Agent):
        def init(self, key, settings):
            return settings

    assert cloudpickle.loads(cloudpickle.dumps(Local.init))(None, None, 3) == 3


def test_precision_wrappers_keep_the_method_resolution_order():
    class Short(nsbench.Task):
        horizon = 50

    class Combined(Short, nsbench.Robot):
        pass

    assert Combined.prepare is nsbench.Robot.prepare


@pytest.mark.usefixtures("default_gpu")
def test_static_method_has_full_precision():
    class Stateless(nsbench.Agent):
        @staticmethod
        def init(key, settings):
            return jnp.ones((2, 2)) @ settings

    assert all("HIGHEST" in x for x in list_gpu_products(Stateless.init, None, jnp.ones(2)))
