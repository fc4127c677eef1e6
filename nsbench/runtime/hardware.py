"""Selects the devices, the worker count, the shard width and the compiler options of a run."""

import contextlib
import ctypes
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import joblib
import psutil

from nsbench.errors import RunError, UsageError
from nsbench.precision import use_full_precision
from nsbench.runtime import memory_limits

# For a task with no physics engine. With fewer seeds, a GPU is bound by its kernel launches.
_MIN_GPU_SEEDS = 256
_MAX_GPU_WIDTH = 1024
_MAX_CPU_STATE_BYTES, _MAX_GPU_STATE_BYTES = 2**30, 2**33  # Per shard.
# A shard's state exists before and after a chunk, and in the temporaries of a step or a save.
_STATE_COPIES = 5
_PROCESS_BYTES = 2**30  # The approximate memory that a worker needs to compile.
_SMALL_BYTES = 2**28  # Below this size, the error of `_PROCESS_BYTES` would decide a rejection.
_MEMORY_ADVICE = "Reduce the agent's width or buffer sizes, or allow more memory."

# Outside a CUDA graph, each loop condition waits for a copy to the host.
_CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}
# Earlier versions of JAX copy the weights on every step, unless region analysis is requested.
_REGION_ANALYSIS_VERSION = (0, 12, 2)

_YNN_OPTION = "xla_cpu_experimental_ynn_fusion_type"  # The operations that use YNNPACK's kernels.
# Earlier versions of JAX miscompile the large reductions that use those kernels.
_YNN_REDUCTION_VERSION = (0, 12, 2)
# In a process with one XLA thread, each larger operation holds memory until the loop ends.
_MAX_YNN_OPERATION_SIZE = 2**19


def count_cores() -> int:
    """Returns the number of cores within this process's affinity and its container's quota."""
    return int(joblib.cpu_count())


def choose_process_count(shards: int, limit: int | None, get_shard_bytes: Callable[[], int]) -> int:
    """Returns the number of worker processes on a CPU.

    Args:
      shards: the number of shards to run.
      limit: the user's maximum. With None, the free memory limits the number.
      get_shard_bytes: returns the size of a shard's state. It is called only if needed.
    """
    max_count = min(shards, count_cores())
    if limit is not None:
        return min(max_count, limit)
    if max_count < 2:
        return max_count
    worker_bytes = _PROCESS_BYTES + _STATE_COPIES * get_shard_bytes()
    free_bytes = int(psutil.virtual_memory().available)
    if (cgroup_bytes := memory_limits.get_cgroup_remaining_bytes()) is not None:
        free_bytes = min(free_bytes, cgroup_bytes)
    if (count := max(free_bytes // worker_bytes, 1)) < max_count:
        message = f"a worker needs about {worker_bytes / 1e9:.1f} GB, so free memory holds {count}"
        warnings.warn(f"{message} and not {max_count}. To use more, set workers.", stacklevel=2)
    return min(max_count, count)


def check_memory(state_bytes: int, platform: str) -> None:
    """Raises UsageError if one shard with a state of `state_bytes` cannot run on this machine."""
    if platform == "cpu":
        required_bytes = _STATE_COPIES * state_bytes + _PROCESS_BYTES
        is_small = _STATE_COPIES * state_bytes <= _SMALL_BYTES
        limits = {} if is_small else memory_limits.get_remaining_bytes()
    else:
        required_bytes = 2 * state_bytes  # The input and the output of a chunk.
        limits = {"the GPU's memory": min(sizes)} if (sizes := _get_gpu_limits()) else {}
    for description, limit in sorted(limits.items(), key=lambda item: item[1]):
        if required_bytes > limit:
            raise UsageError(
                f"a shard's state is {state_bytes / 1e9:.1f} GB and needs about "
                f"{required_bytes / 1e9:.1f} GB to run, but {description} leaves "
                f"{max(limit, 0) / 1e9:.1f} GB. {_MEMORY_ADVICE}"
            )


@contextlib.contextmanager
def report_out_of_memory() -> Iterator[None]:
    """Converts a failed allocation, which `check_memory` has not predicted, to a RunError."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0].rstrip(".") or "MemoryError"
        raise RunError(f"out of memory: {cause}. {_MEMORY_ADVICE}") from error


def _get_gpu_limits() -> list[int]:
    return [stats["bytes_limit"] for gpu in list_gpus() if (stats := gpu.memory_stats())]


def should_use_gpu(seeds: int | None) -> bool:
    """Returns whether there is a GPU, and `seeds` is unknown or large enough to benefit from it."""
    return (seeds is None or seeds >= _MIN_GPU_SEEDS) and jax.default_backend() != "cpu"


def select_devices(engine: str, seeds: int | None) -> list[Any]:
    """Returns the devices for the compiled loop. With the C engine, the agent runs on the CPU."""
    on_gpu = engine != "mujoco" and should_use_gpu(None if engine == "mjx" else seeds)
    return jax.local_devices() if on_gpu else jax.local_devices(backend="cpu")


def list_gpus() -> list[Any]:
    """Returns this process's accelerators."""
    return [device for device in jax.local_devices() if device.platform != "cpu"]


def get_cpu() -> Any:
    """Returns the first CPU device."""
    return jax.local_devices(backend="cpu")[0]


def choose_shard_width(seeds: int, gpu_count: int, get_state_bytes: Callable[[], int]) -> int:
    """Returns the number of seeds in one `vmap`. Without a GPU, it is the same on every machine.

    Args:
      seeds: the number of seeds.
      gpu_count: the number of GPUs that will run them.
      get_state_bytes: returns the size of one seed's state. It is called only if needed.
    """

    def limit_width(max_width: int, max_bytes: int) -> int:
        if max_width <= 1:
            return 1
        return max(min(max_width, max_bytes // max(get_state_bytes(), 1)), 1)

    if not gpu_count:
        return limit_width(min(seeds // 8, 4), _MAX_CPU_STATE_BYTES)
    # A cluster's login node has no GPU to query.
    max_bytes = min([_MAX_GPU_STATE_BYTES, *(x // _STATE_COPIES for x in _get_gpu_limits())])
    return balance_batch_size(math.ceil(seeds / gpu_count), limit_width(_MAX_GPU_WIDTH, max_bytes))


def balance_batch_size(seeds: int, max_size: int) -> int:
    """Returns the smallest size that needs as few shards as `max_size`, to minimize padding."""
    return math.ceil(seeds / math.ceil(seeds / max_size))


def release_memory() -> None:
    """Returns to the system the 400 MB that glibc retains after XLA's compiler has freed them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextlib.contextmanager
def use_standard_numerics(platform: str | None = None) -> Iterator[None]:
    """Traces with float32, JAX's default random bits, and `use_full_precision(platform)`."""
    with jax.enable_x64(False), jax.threefry_partitionable(True), use_full_precision(platform):
        yield


def get_compiler_options(platform: str, optimize: bool, operation_size: int = 0) -> dict[str, Any]:
    """Returns the `compiler_options` for `jax.jit`.

    Args:
      platform: the platform that will run the function.
      optimize: True for a loop over steps, and False for a function that runs once.
      operation_size: the number of terms in the function's largest product or reduction.
    """
    options: dict[str, Any]
    if platform != "cpu":
        options = _CUDA_GRAPHS if optimize else {}
    elif not optimize:
        options = {"xla_backend_optimization_level": 0}
    else:
        options = {"xla_cpu_prefer_vector_width": 512}  # Saves up to 25% with AVX-512.
        if jax.__version_info__ < _REGION_ANALYSIS_VERSION:
            options["xla_cpu_copy_insertion_use_region_analysis"] = True
    options = options | get_required_options(platform)
    if platform == "cpu" and operation_size > _MAX_YNN_OPERATION_SIZE:
        options[_YNN_OPTION] = ""
    return select_supported_options(options)


def get_required_options(platform: str) -> dict[str, Any]:
    """Returns the options without which the installed XLA computes wrong values."""
    if platform == "cpu" and jax.__version_info__ < _YNN_REDUCTION_VERSION:
        return {_YNN_OPTION: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return {}


def select_supported_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `options` that the installed XLA accepts."""
    return {name: value for name, value in options.items() if _is_supported(name, value)}


@functools.cache
def _is_supported(name: str, value: Any) -> bool:
    """Compiles a function with the option, because XLA has no other way to query one."""
    try:
        jax.jit(lambda x: x, compiler_options={name: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError as error:
        if name not in str(error):
            raise
        return False
    return True
