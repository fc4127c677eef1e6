import functools

import jax
import numpy as np
import pytest

from nsbench.agents.common.layers import init_sparse_uniform, multiply_row
from nsbench.runtime import hardware


@pytest.mark.parametrize(("seed_count", "row_count"), [(1, 16), (3, 16), (3, 17)])
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_multiply_row_and_its_gradients_match_numpy(seed_count, row_count, axes):
    rng = np.random.default_rng(0)
    row = rng.normal(size=(seed_count, row_count))
    matrix, cotangent = rng.normal(size=(seed_count, row_count, 20)), rng.normal(size=20)
    arguments = [x if axis == 0 else x[0] for x, axis in zip((row, matrix), axes, strict=True)]
    row = np.broadcast_to(arguments[0], row.shape)
    matrix = np.broadcast_to(arguments[1], matrix.shape)

    def compute_product_and_gradients(row, matrix):
        product, vjp = jax.vjp(multiply_row, row, matrix)
        return product, vjp(np.float32(cotangent))

    with hardware.use_standard_numerics():
        compute_batch = jax.jit(jax.vmap(compute_product_and_gradients, axes))
        product, (row_gradient, matrix_gradient) = compute_batch(*map(np.float32, arguments))
    np.testing.assert_allclose(product, np.einsum("si,sij->sj", row, matrix), atol=1e-5)
    np.testing.assert_allclose(row_gradient, matrix @ cotangent, atol=1e-5)
    np.testing.assert_allclose(matrix_gradient, row[..., None] * cotangent, atol=1e-5)


@functools.cache
def draw_sparse_kernel(input_size):
    shape = input_size, 200
    return np.asarray(jax.jit(lambda: init_sparse_uniform(jax.random.key(0), shape, np.float32))())


@pytest.mark.xdist_group("sparse_kernels")
@pytest.mark.parametrize(("input_size", "expected"), [(3, 1), (10, 1), (18, 1), (30, 3), (128, 12)])
def test_sparse_init_keeps_a_tenth_of_each_units_inputs_and_at_least_one(input_size, expected):
    kernel = draw_sparse_kernel(input_size)
    assert set(np.count_nonzero(kernel, axis=0)) == {expected}
    assert kernel.any(axis=1).all()


@pytest.mark.xdist_group("sparse_kernels")
@pytest.mark.parametrize("input_size", [3, 10, 18, 30, 128])
def test_sparse_init_scales_with_the_inverse_root_of_the_input_size(input_size):
    assert 0.9 < np.abs(draw_sparse_kernel(input_size)).max() * np.sqrt(input_size) <= 1
