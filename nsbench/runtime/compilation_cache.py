"""The persistent cache of XLA executables.

JAX's own cache never stores a program with a host callback, which excludes every program on the C
engine. Its writes are not atomic, and it never replaces a corrupt entry. This module therefore
wraps the private function through which JAX calls XLA's compiler.

The key is computed from the lowered module. That module refers to a callback only by its index, so
a loaded executable calls the callbacks of the current trace, with the current MuJoCo model.
"""

import contextvars
import functools
import hashlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import cache_key, compiler

from nsbench.runtime import hardware, profiling
from nsbench.utils.cache_directory import CacheDirectory

DIRECTORY_VARIABLE = "NSBENCH_CACHE_DIR"
_DEFAULT_MAX_BYTES = 2**30
_JAX_OPTIONS = (
    "jax_enable_compilation_cache",
    "jax_compilation_cache_dir",
    "jax_compilation_cache_max_size",
)
# The fields of /proc/cpuinfo that determine LLVM's target, on x86 and on Arm.
_CPU_FIELD = re.compile(r"(vendor_id|cpu family|model|flags|CPU implementer|CPU part|Features)\s*:")

_IS_ACTIVE = contextvars.ContextVar("is_cache_active", default=False)
_compile_uncached = compiler.backend_compile_and_load


class use_compilation_cache:
    """Caches what this thread compiles inside the block. Other compilations are unaffected.

    Each step of the Gymnasium adapter enters it, and `contextlib.contextmanager` costs 2 µs more.
    """

    def __enter__(self) -> None:
        self._token = _IS_ACTIVE.set(True)

    def __exit__(self, *_: object) -> None:
        _IS_ACTIVE.reset(self._token)


def get_cache_environment() -> dict[str, str]:
    """Returns the variables that give a subprocess the cache options of `jax.config`."""
    options = {name: jax.config.values[name] for name in _JAX_OPTIONS}
    return {name.upper(): str(value) for name, value in options.items() if value is not None}


def get_cache_path() -> Path:
    """Returns the cache directory: the variable's, or one below JAX's, or the user's default."""
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return Path(directory).expanduser()
    jax_directory = str(jax.config.values["jax_compilation_cache_dir"] or "")
    if jax_directory and "://" not in jax_directory:
        return Path(jax_directory, "nsbench")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default, "nsbench").expanduser()


def _compile_cached(
    backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Sequence[Any]
) -> Any:
    """Replaces `backend_compile_and_load`, which JAX calls after a miss in its own cache."""
    arguments = backend, module, executable_devices, options, host_callbacks
    if not _IS_ACTIVE.get():
        return _compile_uncached(*arguments)
    is_cached_by_jax = jax.config.values["jax_compilation_cache_dir"] and not host_callbacks
    cache = None if is_cached_by_jax else open_cache()
    key = _compute_key(backend, module, executable_devices, options) if cache else ""
    if cache and (serialized := cache.read_entry(key)):
        try:
            return backend.deserialize_executable(
                serialized, executable_devices, options, host_callbacks
            )
        except jax.errors.JaxRuntimeError as error:
            _warn_once(f"recompiling an entry of the compilation cache {cache.path}: {error}")
    profiling.TIMINGS.compilation_count += 1
    executable = _compile_uncached(*arguments)
    if cache is None:
        return executable
    try:
        cache.write_entry(key, executable.serialize())
    except (OSError, jax.errors.JaxRuntimeError) as error:
        reason = getattr(error, "strerror", None) or error  # Without the entry's file name.
        _warn_once(f"cannot write to the compilation cache {cache.path}: {reason}")
    return executable


def open_cache() -> CacheDirectory | None:
    """Returns the cache, or None if it is disabled or its directory is unusable."""
    max_bytes = jax.config.values["jax_compilation_cache_max_size"]
    if not jax.config.values["jax_enable_compilation_cache"] or max_bytes == 0:
        return None
    try:
        return CacheDirectory(get_cache_path(), max_bytes if max_bytes > 0 else _DEFAULT_MAX_BYTES)
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home directory.
        _warn_once(f"the compilation cache is disabled: {error}. Set {DIRECTORY_VARIABLE}.")
        return None


def _compute_key(backend: Any, module: Any, devices: Any, options: Any) -> str:
    parts = (
        # Covers the module, the compiler options, the device kind and the version of jaxlib.
        cache_key.get(module, np.array(list(devices)), options, backend),
        jax.__version__,
        os.environ.get("XLA_FLAGS"),  # jax 0.10 sorts them, although the last occurrence wins.
        get_cpu_identity(),
        # XLA partitions CPU kernels by the size of its thread pool.
        os.environ.get("PJRT_NPROC") or hardware.count_cores(),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def get_cpu_identity() -> str:
    """Returns the CPU model and its instruction set extensions."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True)
    lines = set(Path("/proc/cpuinfo").read_text().splitlines())
    return "\n".join(sorted(x for x in lines if _CPU_FIELD.match(x)))


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("nsbench: %s", message)


compiler.backend_compile_and_load = _compile_cached
