"""MuJoCo, MJX and Brax write nothing to the console or the working directory of a new process."""

import subprocess
import sys

import cloudpickle

import nsbench


def test_engines_load_and_diverge_without_output_or_log_file(tmp_path):
    code = """
import jax, nsbench
nsbench.make_env("hopper", "mjx")
engine = nsbench.make_env("half_cheetah", "mujoco").task.simulator
assert abs(engine.model.body_mass.sum() - 14) < 1e-9

def step(ctrl):
    physics = engine.make_physics_state(jax.numpy.zeros(9), jax.numpy.zeros(9))
    return engine.step(engine.params, physics, jax.numpy.full(6, ctrl))

assert jax.jit(step)(float("nan")).diverged
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_brax_task_unpickles_without_output():
    payload = cloudpickle.dumps(nsbench.make_env("brax/inverted_pendulum"))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).task.env.backend)"
    process = subprocess.run([sys.executable, "-c", code], input=payload, capture_output=True)
    assert (process.stdout, process.stderr) == (b"mjx\n", b"")
