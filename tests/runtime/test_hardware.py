import resource
import types

import jax
import pytest
from support import Counter

import nsbench
from nsbench.runtime import hardware, memory_limits

GIB = 2**30


def set_machine(monkeypatch, free_bytes, cores):
    memory = types.SimpleNamespace(available=free_bytes, total=64 * GIB)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(hardware, "count_cores", lambda: cores)


def test_choose_process_count_is_limited_by_the_shards(monkeypatch):
    set_machine(monkeypatch, 9 * GIB, cores=16)
    assert hardware.choose_process_count(4, None, lambda: 0) == 4


def test_choose_process_count_uses_an_explicit_limit_without_tracing(monkeypatch):
    set_machine(monkeypatch, 9 * GIB, cores=16)
    assert hardware.choose_process_count(100, 12, pytest.fail) == 12


@pytest.mark.parametrize(("shard_bytes", "expected"), [(0, 9), (GIB // 2, 2), (100 * GIB, 1)])
def test_choose_process_count_is_limited_by_free_memory(monkeypatch, shard_bytes, expected):
    set_machine(monkeypatch, 9 * GIB, cores=16)
    with pytest.warns(UserWarning, match=f"holds {expected} and not 16"):
        assert hardware.choose_process_count(100, None, lambda: shard_bytes) == expected


@pytest.mark.parametrize(("state_bytes", "expected"), [(1, 4), (GIB // 2, 2), (9 * GIB, 1)])
def test_choose_shard_width_decreases_for_a_large_state(state_bytes, expected):
    assert hardware.choose_shard_width(64, 0, lambda: state_bytes) == expected


@pytest.mark.parametrize(("gpu_bytes", "expected"), [(60 * GIB, 1024), (5 * GIB, 256)])
def test_choose_shard_width_decreases_for_a_small_gpu(monkeypatch, gpu_bytes, expected):
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": gpu_bytes})
    monkeypatch.setattr(hardware, "list_gpus", lambda: [gpu])
    assert hardware.choose_shard_width(1024, 1, lambda: 2**22) == expected


@pytest.mark.parametrize(("version", "expected"), [((0, 12, 1), True), ((0, 12, 2), False)])
def test_compiler_options_request_region_analysis_only_where_needed(monkeypatch, version, expected):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(hardware, "_is_supported", lambda name, value: True)
    options = hardware.get_compiler_options("cpu", True)
    assert ("xla_cpu_copy_insertion_use_region_analysis" in options) == expected


def test_compiler_options_omit_names_and_values_that_xla_rejects(monkeypatch):
    supported = hardware.get_compiler_options("gpu", True)
    assert supported == hardware._CUDA_GRAPHS
    monkeypatch.setitem(hardware._CUDA_GRAPHS, "xla_gpu_removed_option", True)
    assert hardware.get_compiler_options("gpu", True) == supported
    assert hardware.select_supported_options({"xla_gpu_enable_command_buffer": "REMOVED"}) == {}


@pytest.fixture(
    params=[("0::", "", "memory.max"), ("4:memory:", "memory", "memory.limit_in_bytes")]
)
def cgroup_of_6_gib(request, tmp_path, monkeypatch):
    prefix, controller, file_name = request.param
    step = tmp_path / controller / "job" / "step"
    step.mkdir(parents=True)
    (step / file_name).write_text(f"{2**63}\n" if controller else "max\n")
    (step.parent / file_name).write_text(f"{6 * GIB}\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{prefix}/job/step\n")
    monkeypatch.setattr(memory_limits, "_CGROUP_LIST", tmp_path / "cgroup")
    monkeypatch.setattr(memory_limits, "_CGROUP_ROOT", tmp_path)
    usage = types.SimpleNamespace(rss=GIB // 4, vms=2 * GIB)
    monkeypatch.setattr(memory_limits.psutil.Process, "memory_info", lambda self: usage)


def test_cgroup_limit_bounds_the_state_and_the_worker_count(cgroup_of_6_gib, monkeypatch):
    set_machine(monkeypatch, 60 * GIB, cores=16)
    hardware.check_memory(GIB // 2, "cpu")
    with pytest.raises(nsbench.UsageError, match=r"state is 1\.1 GB .* cgroup's memory limit"):
        hardware.check_memory(GIB, "cpu")
    with pytest.warns(UserWarning, match="holds 5 and not 16"):
        hardware.choose_process_count(100, None, lambda: 0)


def test_check_memory_applies_the_address_space_limit_except_to_a_small_state(monkeypatch):
    limits = {resource.RLIMIT_AS: GIB, resource.RLIMIT_DATA: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind],) * 2)
    hardware.check_memory(2**20, "cpu")
    with pytest.raises(nsbench.UsageError, match="ulimit -v"):
        hardware.check_memory(GIB // 4, "cpu")


def test_failed_allocation_raises_a_one_line_error():
    with (
        pytest.raises(nsbench.RunError, match=r"^out of memory: [^\n]*$"),
        hardware.report_out_of_memory(),
    ):
        jax.numpy.zeros((2**30, 2**20)).block_until_ready()


@pytest.mark.parametrize("workers", [0, 1])
def test_run_rejects_a_state_above_the_memory_limit(cgroup_of_6_gib, tmp_path, workers):
    class Large(Counter):
        def init(self, key, settings):
            return super().init(key, settings)._replace(key=jax.numpy.zeros(GIB // 4))

    env = nsbench.make_env("point_mass")
    agent = Large(env.spec)
    with pytest.raises(nsbench.UsageError, match=r"state is 1\.1 GB"):
        nsbench.run(env, agent, seeds=1, steps=10, workers=workers, out=tmp_path / "run")
    assert not (tmp_path / "run" / "manifest.json").exists()
