import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agents.stream_ac.rtu import RTUParams, RTUState


def test_rtu_online_gradient_matches_backpropagation_through_time():
    params = jax.jit(lambda: RTUParams.init(jax.random.key(0), 3, 5))()
    rng = np.random.default_rng(0)
    inputs, readout = np.float32(rng.normal(size=(50, 3))), np.float32(rng.normal(size=10))

    def compute_unrolled_loss(w):
        decay = jnp.exp(-jnp.exp(w.log_rate) + 1j * jnp.exp(w.log_phase))
        drives = jnp.sqrt(1 - jnp.abs(decay) ** 2) * (inputs @ (w.kernel[0] + 1j * w.kernel[1]))
        h, _ = jax.lax.scan(lambda h, x: (decay * h + x, None), jnp.zeros_like(decay), drives)
        return jnp.tanh(jnp.append(h.real, h.imag)) @ readout

    def compute_online_loss(w):
        """The steps use the constant `params`, so only `get_output` provides a gradient."""
        state, _ = jax.lax.scan(lambda s, x: (s.step(params, x), None), RTUState.init(3, 5), inputs)
        return jnp.tanh(state.get_output(w)) @ readout

    online = jax.jit(jax.value_and_grad(compute_online_loss))(params)
    unrolled = jax.jit(jax.value_and_grad(compute_unrolled_loss))(params)
    for actual, expected in zip(jax.tree.leaves(online), jax.tree.leaves(unrolled), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
