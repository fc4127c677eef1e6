"""A dense layer for one input at a time, in the forms that XLA computes fastest on a CPU."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

# In a smaller layer, `materialize_value` costs more than it saves.
_MIN_MATERIALIZED_WEIGHTS = 1024
_BLOCK_ROWS = 8


class Linear(nn.Module):
    """An affine map from [input_size] to [size].

    `kernel_init` receives the shape [input_size, size]. The kernel is stored with its longer axis
    last, because a CPU vectorizes that axis.
    """

    size: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        self.sow("intermediates", "input", x)
        is_transposed = self.size < len(x)

        def init_kernel(key: jax.Array) -> jax.Array:
            kernel = self.kernel_init(key, (len(x), self.size), jnp.float32)
            return kernel.T if is_transposed else kernel

        kernel = self.param("kernel", init_kernel)
        bias = self.param("bias", nn.initializers.zeros, self.size, jnp.float32)
        if kernel.size < _MIN_MATERIALIZED_WEIGHTS:
            return (kernel @ x if is_transposed else x @ kernel) + bias
        x = materialize_value(x)
        product = kernel @ x if is_transposed else multiply_row(x, kernel)
        return _materialize_gradient(product + bias)


def compute_outer_kernel(input_factor: jax.Array, output_factor: jax.Array) -> jax.Array:
    """Returns the outer product of [input_size] and [size], in the layout of a `Linear` kernel."""
    x, y = materialize_value(input_factor), materialize_value(output_factor)
    return jnp.outer(y, x) if len(y) < len(x) else jnp.outer(x, y)


def init_sparse_uniform(key: jax.Array, shape: tuple[int, int], dtype: jnp.dtype) -> jax.Array:
    """Returns a kernel [input_size, size] with the sparse initialization of Stream AC(λ).

    Weights are uniform in ±1/√input_size, and 90% of each unit's weights are 0. Unlike in the
    reference code, each unit keeps at least one weight, also with fewer than 10 inputs.
    """
    value_key, order_key = jax.random.split(key)
    values = jax.random.uniform(value_key, shape, dtype, -1, 1) / shape[0] ** 0.5
    return keep_random_inputs(order_key, values, max(shape[0] // 10, 1))


def keep_random_inputs(key: jax.Array, kernel: jax.Array, count: int) -> jax.Array:
    """Returns `kernel` [input_size, size] with all but `count` random weights of each unit at 0."""
    ranks = jax.random.permutation(key, jnp.indices(kernel.shape)[0], axis=0, independent=True)
    return jnp.where(ranks < count, kernel, 0)


def materialize_value(x: jax.Array) -> jax.Array:
    """Returns `x`, and forces XLA to compute it only once.

    A kernel's gradient is the outer product of two vectors. On a CPU, XLA fuses the computation of
    both into the optimizer's loop, and so repeats it for each weight. An optimization barrier does
    not prevent that, but a reduction does.
    """

    def sum_with_zeros(x: jax.Array) -> jax.Array:
        return jnp.sum(jnp.stack([x, jnp.zeros_like(x)]), axis=0)

    return jax.lax.platform_dependent(x, cpu=sum_with_zeros, default=lambda x: x)


@jax.custom_vjp
def _materialize_gradient(x: jax.Array) -> jax.Array:
    return x


_materialize_gradient.defvjp(
    lambda x: (x, None), lambda _, gradient: (materialize_value(gradient),)
)


@jax.custom_batching.custom_vmap
def _compute_product(row: jax.Array, matrix: jax.Array) -> jax.Array:
    return row @ matrix


@_compute_product.def_vmap
def _map_product(size: int, is_batched: list[bool], row: jax.Array, matrix: jax.Array) -> tuple:
    """Maps the product over a batch. With jax 0.12, blocks of rows halve its time on a CPU."""

    def multiply_blocks(row: jax.Array, matrix: jax.Array) -> jax.Array:
        blocks = matrix.reshape(-1, _BLOCK_ROWS, matrix.shape[1])
        return jnp.einsum("bi,bij->bj", row.reshape(-1, _BLOCK_ROWS), blocks).sum(axis=0)

    uses_blocks = size > 1 and is_batched[1] and row.shape[-1] % _BLOCK_ROWS == 0
    multiply = functools.partial(
        jax.lax.platform_dependent,
        cpu=multiply_blocks if uses_blocks else jnp.matmul,
        # A user's `vmap` may trace this rule after the agent's precision block has ended.
        default=functools.partial(jnp.matmul, precision="highest"),
    )
    return jax.vmap(multiply, [0 if batched else None for batched in is_batched])(row, matrix), True


@jax.custom_vjp
def multiply_row(row: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns `row @ matrix`, with a batching rule that is fast when each seed has its matrix."""
    return _compute_product(row, matrix)


multiply_row.defvjp(
    lambda row, matrix: (_compute_product(row, matrix), (row, matrix)),
    lambda primals, gradient: (primals[1] @ gradient, jnp.outer(primals[0], gradient)),
)
