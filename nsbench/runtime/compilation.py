"""Traces and compiles the functions of a job."""

import time
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from nsbench.runtime import hardware, profiling
from nsbench.runtime.compilation_cache import use_compilation_cache
from nsbench.utils.garbage_collection import pause_garbage_collection


class TracedFunction:
    """A function that is traced once for the shapes of `inputs`. A call replays the jaxpr."""

    def __init__(self, function: Callable[..., Any], platform: str, *inputs: Any) -> None:
        with hardware.use_standard_numerics(platform), pause_garbage_collection():
            self.jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(*inputs)
        self.output_structure: Any = jax.tree.structure(outputs)

    def __call__(self, *arguments: Any) -> Any:
        outputs = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        return self.output_structure.unflatten(outputs)


class CompiledFunction:
    """A function that is traced at once for the shapes of `inputs`, and compiled on its first call.

    Pickling lowers it for the CPU, so the unpickled copy compiles without tracing. `platform`,
    `optimize` and `operation_size` are the arguments of `hardware.get_compiler_options`.

    Attributes:
      shapes: the shapes of its result.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        platform: str,
        optimize: bool,
        *inputs: Any,
        operation_size: int = 0,
    ) -> None:
        self._platform, self._is_compiled = platform, False
        options = hardware.get_compiler_options(platform, optimize, operation_size)
        self._function: Any = jax.jit(function, compiler_options=options)
        with hardware.use_standard_numerics(platform), pause_garbage_collection():
            traced = self._function.trace(*inputs)
        self.jaxpr, self._input_types = traced.jaxpr, traced.args_info[0]
        self.shapes = _get_shapes(traced.out_info)

    def __call__(self, device: Any, *arguments: Any) -> Any:
        start_time = time.perf_counter()
        with hardware.use_standard_numerics(self._platform), use_compilation_cache():
            if isinstance(self._function, jax.stages.Lowered):
                self._function = self._function.compile()
            result = self._function(*jax.device_put(arguments, device))
        if not self._is_compiled:
            profiling.TIMINGS.compiling += time.perf_counter() - start_time
            hardware.release_memory()
            self._is_compiled = True
        return result

    def __getstate__(self) -> dict[str, Any]:
        inputs = _get_shapes(self._input_types, jax.device_put(0, hardware.get_cpu()).sharding)
        with hardware.use_standard_numerics(self._platform):  # This reuses the trace of `__init__`.
            lowered = self._function.lower(*inputs)
        return vars(self) | {"_function": lowered, "_is_compiled": False}


def _get_shapes(tree: Any, sharding: jax.sharding.Sharding | None = None) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
