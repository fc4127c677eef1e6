"""Selects how XLA compiles in tests, which mostly spend their time in compilation."""

import contextlib
import os

import jax
import pytest

from nsbench.runtime import hardware

# The legacy CPU emitter of jax 0.10 compiles in less than half the time.
_EMITTER_OPTION = "xla_cpu_use_fusion_emitters"
_HAS_LEGACY_EMITTER = jax.__version_info__ < (0, 11)


def disable_optimization():
    """Applies to this process and to its subprocesses. Call it before a backend starts."""
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "True"
    if _HAS_LEGACY_EMITTER and _EMITTER_OPTION not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --{_EMITTER_OPTION}=false".strip()


@contextlib.contextmanager
def enable_optimization():
    """Compiles nsbench's programs inside the block as they are compiled for users."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    get_options = hardware.get_compiler_options

    def get_options_with_default_emitter(*arguments, **keywords):
        return get_options(*arguments, **keywords) | {_EMITTER_OPTION: True}

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "False")
        if _HAS_LEGACY_EMITTER:
            patch.setattr(hardware, "get_compiler_options", get_options_with_default_emitter)
        jax.config.update("jax_disable_most_optimizations", False)
        try:
            yield
        finally:
            jax.config.update("jax_disable_most_optimizations", was_disabled)
