"""The compiler options avoid the faults of XLA's library kernels on a CPU."""

import jax
import numpy as np
import pytest

from nsbench.runtime import hardware
from nsbench.runtime.operation_sizes import get_max_operation_size


@pytest.mark.optimised
@pytest.mark.parametrize("optimize", [False, True])
def test_compiler_options_give_correct_large_reductions(optimize):
    def reduce_rows(rows, values):
        return (rows[:, None] * rows).sum(axis=-1), values.max()

    rows = np.random.default_rng(0).normal(size=(5, 348)).astype(np.float32)
    values = np.where(np.arange(20_000) == 7, np.nan, 1).astype(np.float32)
    compiled = jax.jit(reduce_rows, compiler_options=hardware.get_compiler_options("cpu", optimize))
    gram, maximum = compiled(*jax.device_put((rows, values), hardware.get_cpu()))
    np.testing.assert_allclose(gram, np.float64(rows) @ rows.T, atol=1e-3)
    assert np.isnan(maximum)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jax.lax.cond(True, lambda: x[0, 0] @ x[0, 0].T, lambda: x[0, 0, :, :5]), 175),
        (lambda x: jax.lax.conv(x, x[:, :, :2, :2], (1, 1), "VALID"), (2 * 2 * 4 * 6) * (3 * 4)),
        (lambda x: x.sum(), 2 * 3 * 5 * 7),
    ],
)
def test_get_max_operation_size_counts_the_terms(function, expected):
    assert get_max_operation_size(jax.make_jaxpr(function)(np.ones((2, 3, 5, 7)))) == expected
