"""Full float32 precision for matrix products. A GPU's default, TF32, destabilizes training."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

_PLATFORM: contextvars.ContextVar[str] = contextvars.ContextVar("platform")


@contextlib.contextmanager
def use_full_precision(platform: str | None = None) -> Iterator[None]:
    """Traces matrix products with full float32 precision.

    A CPU has that precision anyway, and requesting it there makes a product 20 times slower.

    Args:
      platform: the platform that will run the trace. By default it is that of the enclosing block,
        or else JAX's default backend.
    """
    platform = platform or _PLATFORM.get(None) or jax.default_backend()
    token = _PLATFORM.set(platform)
    try:
        with jax.default_matmul_precision(None if platform == "cpu" else "highest"):
            yield
    finally:
        _PLATFORM.reset(token)


def wrap_methods(cls: type, *names: str) -> None:
    """Makes each of the methods `names` that `cls` itself defines run under `use_full_precision`.

    Copying an inherited method into `cls` would change the method resolution of its subclasses.
    """
    for name in vars(cls).keys() & names:
        method = vars(cls)[name]
        if isinstance(method, staticmethod | classmethod):
            setattr(cls, name, type(method)(_wrap_function(method.__func__)))
        elif inspect.isfunction(method) or isinstance(method, jax.stages.Wrapped):
            setattr(cls, name, _wrap_function(method))


def _wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    # A context manager as a decorator holds a generator, which cannot be pickled for a worker.
    @functools.wraps(function)
    def call_with_full_precision(*args: Any, **kwargs: Any) -> Any:
        with use_full_precision():
            return function(*args, **kwargs)

    return call_with_full_precision
