"""Control flow that remains efficient under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def select_tree(condition: jax.Array, if_true: T, if_false: T) -> T:
    """Applies `jnp.where` to the leaves of two pytrees, for a scalar `condition`."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def apply_if(condition: jax.Array, update_fn: Callable[[T], T], operand: T) -> T:
    """Returns `update_fn(operand)` if the scalar `condition` is true, and `operand` otherwise.

    Under `vmap`, `lax.cond` runs both branches. This uses a `while_loop` of at most one iteration,
    which is skipped when `condition` is false for the whole batch.
    """
    traced, result = jax.make_jaxpr(update_fn, return_shape=True)(operand)

    def run_body(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # Without the barrier, XLA hoists what depends only on the closure out of the loop.
        _, closure = jax.lax.optimization_barrier((carry[0], traced.consts))
        leaves = jax.core.eval_jaxpr(traced.jaxpr, closure, *jax.tree.leaves(carry[1]))
        return jnp.zeros((), bool), jax.tree.unflatten(jax.tree.structure(result), leaves)

    return jax.lax.while_loop(lambda carry: carry[0], run_body, (condition, operand))[1]


def map_seeds(function: Callable[..., T], platform: str) -> Callable[..., T]:
    """Maps `function` over the leading axis, one seed at a time on a CPU.

    A batched QR decomposition, as in an orthogonal initializer, blocks one thread of XLA's CPU pool
    while it waits for the others. As many of them at once as there are threads would deadlock.
    """
    if platform != "cpu":
        return jax.vmap(function)
    return lambda *arguments: jax.lax.map(lambda row: function(*row), arguments)


def serialize_on_cpu(function: Callable[..., T]) -> Callable[..., T]:
    """Returns `function`, which an enclosing `vmap` maps as `map_seeds` does."""
    wrapped = jax.custom_batching.custom_vmap(lambda *arguments: function(*arguments))

    @wrapped.def_vmap
    def map_batch(size: int, is_batched: list[Any], *arguments: Any) -> tuple[T, Any]:
        arguments = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)),
            arguments,
            tuple(is_batched),
        )
        result = jax.lax.platform_dependent(
            *arguments, cpu=map_seeds(wrapped, "cpu"), default=map_seeds(function, "gpu")
        )
        return result, jax.tree.map(lambda _: True, result)

    return wrapped
