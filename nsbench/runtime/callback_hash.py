"""Hashes the Python code of a user's host callback, which a trace cannot see."""

import functools
import hashlib
import itertools
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib"))
_FUNCTION_TYPES = (types.FunctionType, types.BuiltinFunctionType, np.ufunc)
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)


def hash_callback(callback: Any) -> str:
    """Returns a hash of a user's callback, or "" for a callback of nsbench itself.

    The hash covers the bytecode, constants, defaults and closures of the user's functions, and the
    globals and attributes that they name. File paths, line numbers and docstrings do not count. A
    library's function counts by its name, and a library's object by its type.
    """
    while hasattr(callback, "callback_func"):  # JAX's wrapper for flat arguments.
        callback = callback.callback_func
    if str(getattr(callback, "__module__", "")).startswith("nsbench."):
        return ""
    tokens = _describe_value(callback, (), set())
    return hashlib.sha256("\0".join(tokens).encode(errors="replace")).hexdigest()


def _describe_value(value: Any, names: tuple[str, ...], visited: set[Any]) -> Iterator[str]:
    """Yields tokens for `value`, and for those of its attributes that are among `names`."""
    if isinstance(value, _SCALAR_TYPES):
        yield repr(value)
    elif isinstance(value, jax.core.Tracer):
        yield "tracer"
    elif isinstance(value, np.ndarray | np.generic | jax.Array) and str(value.dtype)[0] in "bfiu":
        yield f"{value.dtype}{value.shape}{hashlib.sha256(np.asarray(value).tobytes()).hexdigest()}"
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(x) for x in value if isinstance(x, _SCALAR_TYPES))
    elif isinstance(value, tuple | list | Mapping) and not _mark_visited(value, names, visited):
        for item in itertools.chain(*value.items()) if isinstance(value, Mapping) else value:
            yield from _describe_value(item, names, visited)
    elif isinstance(value, functools.partial):
        names = _list_names(getattr(value.func, "__code__", None))
        for part in (value.func, *value.args, value.keywords):
            yield from _describe_value(part, names, visited)
    elif isinstance(value, types.MethodType):
        yield from _describe_value(value.__func__, (), visited)
        names = _list_names(getattr(value.__func__, "__code__", None))
        yield from _describe_value(value.__self__, names, visited)
    elif isinstance(value, types.FunctionType) and _is_user_file(value.__code__.co_filename):
        if not _mark_visited(value, (), visited):
            yield from _describe_function(value, visited)
    elif hasattr(value, "__wrapped__"):
        yield from _describe_value(value.__wrapped__, names, visited)
    elif isinstance(value, _FUNCTION_TYPES) or _is_library_module(value):
        yield value.__name__
    elif not _mark_visited(value, names, visited):
        yield type(value).__name__
        for name in (*names, "__call__"):
            if (attribute := _get_attribute(value, name)) is not None:
                yield from _describe_value(attribute, names, visited)


def _describe_function(function: types.FunctionType, visited: set[Any]) -> Iterator[str]:
    yield from _describe_code(function.__code__, function.__doc__)
    names = _list_names(function.__code__)
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    empty_cell = types.CellType()
    values += [cell.cell_contents for cell in function.__closure__ or () if cell != empty_cell]
    for value in values:
        yield from _describe_value(value, names, visited)


def _describe_code(code: types.CodeType, docstring: str | None = None) -> Iterator[str]:
    yield from (code.co_code.hex(), *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _describe_code(constant)
        elif docstring is None or constant is not docstring:
            yield from _describe_value(constant, (), set())


def _list_names(code: types.CodeType | None) -> tuple[str, ...]:
    """Returns the global and attribute names in `code`, including its nested functions."""
    if code is None:
        return ()
    nested = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return (*code.co_names, *(name for inner in nested for name in _list_names(inner)))


def _get_attribute(value: Any, name: str) -> Any:
    """Returns None for what a library's class defines, whose properties may have side effects."""
    if name in getattr(value, "__dict__", ()):
        return vars(value)[name]
    for cls in (value if isinstance(value, type) else type(value)).__mro__:
        if name in vars(cls):
            attribute = vars(cls)[name]
            attribute = attribute.fget if isinstance(attribute, property) else attribute
            if isinstance(attribute, types.FunctionType):
                is_user_code = _is_user_file(attribute.__code__.co_filename)
                return types.MethodType(attribute, value) if is_user_code else None
            return attribute
    return None


def _is_library_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _is_user_file(getattr(value, "__file__", ""))


def _is_user_file(path: str | None) -> bool:
    return bool(path) and not str(path).startswith((*_LIBRARY_DIRECTORIES, "<frozen"))


def _mark_visited(value: Any, names: tuple[str, ...], visited: set[Any]) -> bool:
    """Marks `value` as visited with `names`, and returns whether it was already."""
    key = id(value), names
    was_visited = key in visited
    visited.add(key)
    return was_visited
