import errno
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import nsbench
from nsbench.probe.writer import ProbeWriter
from nsbench.runtime import compilation_cache
from nsbench.runtime.compilation_cache import get_cache_path, use_compilation_cache

CART = """
<mujoco><option timestep="0.01"/>
  <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="{mass}"/>
  </body></worldbody>
  <actuator><motor joint="x" ctrlrange="-1 1"/></actuator>
</mujoco>"""


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("NSBENCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler(monkeypatch, cache_path):
    """A spy on XLA's compiler."""
    spy = mock.Mock(wraps=compilation_cache._compile_uncached)
    monkeypatch.setattr(compilation_cache, "_compile_uncached", spy)
    return spy


@pytest.fixture
def set_jax_option():
    previous = dict(jax.config.values)
    names = []

    def set_option(name, value):
        names.append(name)
        jax.config.update(name, value)

    yield set_option
    for name in names:
        jax.config.update(name, previous[name])


def compile_product(factor=3.0, **jit_options):
    """Returns 2 * `factor` from a new function, which JAX's in-memory caches do not contain."""
    with use_compilation_cache():
        return float(jax.jit(lambda x: factor * x, **jit_options)(np.float32(2)))


def get_entry_inodes(cache_path):
    """A rewritten entry has a new inode."""
    return {path.name: path.stat().st_ino for path in cache_path.iterdir()}


def test_cache_distinguishes_constants_and_compiler_options(compiler):
    assert [compile_product(3.0), compile_product(3.0), compile_product(4.0)] == [6, 6, 8]
    assert compiler.call_count == 2
    compile_product(3.0, compiler_options={"xla_cpu_enable_fast_min_max": True})
    assert compiler.call_count == 3


@pytest.mark.parametrize(
    "patch",
    [
        mock.patch.object(compilation_cache, "get_cpu_identity", lambda: "another CPU"),
        mock.patch.object(jax, "__version__", "0.0.1"),
        mock.patch.dict("os.environ", XLA_FLAGS="--xla_cpu_enable_fast_math=true"),
        mock.patch.dict("os.environ", PJRT_NPROC="999"),
    ],
    ids=["cpu", "jax_version", "xla_flags", "thread_count"],
)
def test_cache_misses_in_another_environment(compiler, patch):
    compile_product()
    with patch:
        compile_product()
    compile_product()
    assert compiler.call_count == 2


def test_cache_ignores_compilations_outside_its_context(cache_path):
    assert jax.jit(lambda x: 3 * x)(np.float32(2)) == 6
    assert not cache_path.exists()


def test_cached_executable_calls_the_current_callback(compiler):
    def run_callback(callback):
        with use_compilation_cache():
            return jax.jit(lambda x: jax.pure_callback(callback, x, x))(np.float32(4))

    assert [run_callback(np.sqrt), run_callback(np.square)] == [2, 16]
    assert compiler.call_count == 1


def test_cache_replaces_corrupt_entry(compiler, cache_path):
    compile_product()
    (entry,) = cache_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [compile_product(), compile_product()] == [6, 6]
    assert compiler.call_count == 2


def test_cache_replaces_entry_that_xla_rejects(compiler, cache_path):
    compile_product()
    (entry,) = cache_path.iterdir()
    compilation_cache.open_cache().write_entry(entry.stem, b"not an executable")
    assert [compile_product(), compile_product()] == [6, 6]
    assert compiler.call_count == 2


def test_read_only_cache_serves_hits_and_warns_once_on_misses(compiler, monkeypatch, caplog):
    compile_product(3.0)
    fail = mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    monkeypatch.setattr("os.utime", fail)
    monkeypatch.setattr("nsbench.utils.files.open_atomic", fail)
    assert [compile_product(3.0), compile_product(4.0), compile_product(5.0)] == [6, 8, 10]
    assert compiler.call_count == 3
    assert caplog.text.count("Read-only file system") == 1


def test_cache_skips_shared_directory_with_warning(cache_path, caplog):
    cache_path.mkdir()
    cache_path.chmod(0o777)
    assert compile_product() == 6
    assert not list(cache_path.iterdir())
    assert f"another user owns {cache_path} or can write to it" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("jax_enable_compilation_cache", False), ("jax_compilation_cache_max_size", 0)],
)
def test_jax_config_disables_the_cache_and_is_exported(cache_path, set_jax_option, name, value):
    set_jax_option(name, value)
    compile_product()
    assert not cache_path.exists()
    assert compilation_cache.get_cache_environment()[name.upper()] == str(value)


def test_get_cache_path_follows_precedence(monkeypatch, set_jax_option):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delenv("NSBENCH_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    set_jax_option("jax_compilation_cache_dir", "gs://bucket/jax")
    assert get_cache_path() == Path.home() / ".cache" / "nsbench"
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert get_cache_path() == Path("/xdg/nsbench")
    set_jax_option("jax_compilation_cache_dir", "/jax")
    assert get_cache_path() == Path("/jax/nsbench")
    monkeypatch.setenv("NSBENCH_CACHE_DIR", "/explicit")
    assert get_cache_path() == Path("/explicit")


@pytest.mark.usefixtures("scratch_registries")
def test_cached_c_engine_program_uses_the_current_model(tmp_path, cache_path, monkeypatch):
    monkeypatch.setattr(ProbeWriter, "submit", lambda *_: None)  # Each model has its own probe.

    @nsbench.TASKS.register("cart")
    class Cart(nsbench.Robot):
        file = tmp_path / "cart.xml"
        substeps, reset_noise = 1, 0

        def reward(self, params, data):
            return data.qvel[0]

    def check_velocity(mass):
        Cart.file.write_text(CART.format(mass=mass))
        env = nsbench.make_env("cart", "mujoco")
        agent = nsbench.make_agent("random", env)
        trace = nsbench.run(env, agent, seeds=1, steps=20, workers=0, progress=False).trace
        np.testing.assert_allclose(trace.reward, trace.action_0.cumsum() * 0.01 / mass, atol=1e-7)

    check_velocity(mass=1)
    inodes = get_entry_inodes(cache_path)
    check_velocity(mass=4)
    assert inodes and get_entry_inodes(cache_path) == inodes


def test_to_gymnasium_reuses_entries(compiler):
    def take_first_step():
        gym_env = nsbench.to_gymnasium(nsbench.make_env("point-goal"))
        gym_env.reset(seed=0)
        return gym_env.step(np.ones(2, np.float32))[0]

    expected = take_first_step()
    compiler.reset_mock()
    np.testing.assert_array_equal(take_first_step(), expected)
    compiler.assert_not_called()
