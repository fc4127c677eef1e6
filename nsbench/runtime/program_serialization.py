"""Serializes a traced program for worker processes, which then neither trace nor lower it.

The bytes are sent through a pipe to this process's own children. They are never stored.
"""

import io
import threading
import weakref
from typing import Any

import cloudpickle
import jax
from jax._src.literals import TypedNdArray
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.extend.mlir import ir
from jax.interpreters import mlir

from nsbench.runtime import hardware
from nsbench.runtime.program import Program
from nsbench.utils.garbage_collection import pause_garbage_collection

_SERIALIZED: weakref.WeakKeyDictionary[Program, bytes] = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def serialize_program(program: Program) -> bytes:
    """Returns bytes for `pickle.loads`. The first call for `program` lowers it for the CPU."""
    with _LOCK, pause_garbage_collection():
        if program not in _SERIALIZED:
            buffer = io.BytesIO()
            _ProgramPickler(buffer).dump(program)
            _SERIALIZED[program] = buffer.getvalue()
        return _SERIALIZED[program]


class _ProgramPickler(cloudpickle.Pickler):
    """Handles the native objects in a `jax.stages.Lowered`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ir.Module):
            return _parse_module, (mlir.module_to_bytecode(value),)
        if isinstance(value, jax.Device):
            return hardware.get_cpu, ()
        if isinstance(value, type(hardware.get_cpu().client)):
            return getattr, (hardware.get_cpu(), "client")
        if isinstance(value, TypedNdArray):  # Its own `__reduce__` loses the abstract value.
            return TypedNdArray, (value.val, value.aval)
        if isinstance(value, Jaxpr | ClosedJaxpr | jax.core.Tracer):  # Needed only for tracing.
            return type(None), ()
        return super().reducer_override(value)


def _parse_module(bytecode: bytes) -> ir.Module:
    return ir.Module.parse(bytecode, context=mlir.make_ir_context())
