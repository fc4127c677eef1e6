"""How worker processes receive, compile and cache a traced program."""

import os
import subprocess
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Counter, CounterSettings, assert_same_results, run_cli_process

import nsbench
from nsbench.execution.progress import ProgressDisplay
from nsbench.runtime import hardware

pytestmark = pytest.mark.xdist_group("worker_programs")

ENV = nsbench.make_env("point-goal")


def run_agent(agent, env=ENV, seeds=1, steps=20, **options):
    return nsbench.run(env, agent, seeds=seeds, steps=steps, progress=False, **options)


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    monkeypatch.setenv("NSBENCH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.filterwarnings("error:running in this process alone")
def test_worker_resumes_a_program_with_lapack_callbacks_and_constants_without_tracing(tmp_path):
    # jax 0.12 passes large constants as arguments, outside the lowered module.
    numpy_table, jax_table = np.linspace(0, 1, 200).reshape(100, 2), jnp.linspace(-1, 0, 100)
    keys, log_path = jax.random.split(jax.random.key(0), 100), tmp_path / "process_ids.txt"

    class Solver(Counter):
        def act(self, state, obs, key):
            with log_path.open("a") as log:
                print(os.getpid(), file=log)
            self.leaked_tracer, index = obs, state.updates
            rotation = jnp.linalg.qr(jax.random.normal(keys[index], (2, 2)))[0]
            action = rotation[0] * (jnp.asarray(numpy_table)[index] + jax_table[index])
            return state, jax.pure_callback(np.tanh, action, action, vmap_method="expand_dims")

    run_agent(Solver(ENV.spec), workers=1, steps=10, out=tmp_path / "run")
    assert log_path.read_text() == f"{os.getpid()}\n"
    resumed = run_agent(Solver(ENV.spec), workers=1, out=tmp_path / "run")
    assert_same_results(resumed, run_agent(Solver(ENV.spec), workers=0))


def test_run_falls_back_to_the_parent_for_an_unpicklable_callback():
    class Locker(Counter):
        def act(self, state, obs, key):
            lock = threading.Lock()

            def get_action(obs):
                with lock:
                    return np.ones(2, np.float32)

            return state, jax.pure_callback(get_action, obs[:2], obs, vmap_method="sequential")

    with pytest.warns(UserWarning, match="in this process alone.*cannot pickle"):
        assert (run_agent(Locker(ENV.spec), workers=1).trace.action_0 == 1).all()


def test_run_finishes_all_shards_with_the_workers_that_fit_into_memory(monkeypatch):
    memory, worker_counts = types.SimpleNamespace(available=2**30, total=2**36), []
    on_start = ProgressDisplay.on_start

    def record_worker_count(self, progress):
        worker_counts.append(progress.worker_count)
        on_start(self, progress)

    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(hardware, "count_cores", lambda: 3)
    monkeypatch.setattr(ProgressDisplay, "on_start", record_worker_count)
    with pytest.warns(UserWarning, match="holds 1 and not 3"):
        results = nsbench.run(ENV, Counter(ENV.spec), seeds=3, steps=20)
    assert worker_counts == [1] and results.lives.steps.tolist() == [20] * 3


def test_worker_reuses_cached_c_engine_programs_for_other_seeds_and_floats(cache_path, monkeypatch):
    monkeypatch.setattr("nsbench.probe.writer.ProbeWriter.submit", lambda *_: None)
    env = nsbench.make_env("cheetah-dir", "mujoco")
    agent = Counter(env.spec, CounterSettings(gain=0.5))

    def get_inodes():
        return {path.name: path.stat().st_ino for path in cache_path.iterdir()}

    run_agent(Counter(env.spec), env, workers=1)
    inodes = get_inodes()
    cached = run_agent(agent, env, seeds=[7], workers=1)
    assert inodes and get_inodes() == inodes
    monkeypatch.setattr("nsbench.runtime.compilation_cache.open_cache", lambda: None)
    assert_same_results(cached, run_agent(agent, env, seeds=[7], workers=0))


def test_worker_inherits_a_disabled_cache_from_jax_config(cache_path):
    env = nsbench.make_env("point_mass")
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        run_agent(nsbench.make_agent("zero", env), env, workers=1)
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not cache_path.exists()


def test_cache_leaves_programs_without_callbacks_to_a_configured_jax_cache(tmp_path):
    code = """
import jax, numpy as np
from nsbench.runtime.compilation_cache import use_compilation_cache
with use_compilation_cache():
    jax.jit(lambda x: 3 * x)(np.float32(2))
    jax.jit(lambda x: jax.pure_callback(np.sqrt, x, x))(np.float32(2))
"""
    variables = {
        "NSBENCH_CACHE_DIR": "",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
    assert list(tmp_path.glob("jit__lambda*-cache"))
    assert len(list(tmp_path.glob("nsbench/*.executable"))) == 1


def test_train_succeeds_when_the_disk_of_the_cache_is_full(tmp_path, cache_path):
    flags = ["--env=point_mass", "--agent=zero", "--seeds=1", "--steps=9", "--workers=0"]
    process = run_cli_process("train", *flags, cwd=tmp_path, max_file_kb=60)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("cannot write to the compilation cache") == 1
    assert all(path.suffix == ".executable" for path in cache_path.iterdir())


MEASURE_MEMORY = """
import pathlib, re, jax, numpy as np, nsbench
from nsbench.runtime import hardware, job, program

jax.config.update("jax_cpu_enable_async_dispatch", False)  # As in a worker.
env, device = nsbench.make_env("point_mass"), hardware.get_cpu()
agent = nsbench.make_agent("sac", env, warmup=1, replay=64)
traced = program.Program(job.make_job(env, agent, 1, 9), 1, "cpu")
inputs, stage = traced.get_inputs(traced.job.seed_keys), traced.stages[0]
state = stage.init(device, inputs[0], traced.init_agents(device, *inputs))
for steps in (1, 400):
    jax.block_until_ready(stage.chunk(device, state, np.int32(0), np.int32(steps)))
    # Unlike ru_maxrss, this peak does not include the parent's.
    print(int(re.search("VmHWM:(.*)kB", pathlib.Path("/proc/self/status").read_text())[1]) // 1024)
"""


@pytest.mark.optimised
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Only later versions hold the memory.")
def test_chunk_memory_with_one_xla_thread_does_not_grow_with_its_length():
    environment = os.environ | {"PJRT_NPROC": "1", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY], env=environment)
    short_megabytes, long_megabytes = map(int, output.split())
    assert long_megabytes - short_megabytes < 50
