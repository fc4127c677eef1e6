"""Recurrent trace units (Elelimy et al. 2024, arXiv 2409.01449): h ← λh + √(1 - |λ|²) Bx.

λ is complex and diagonal, so each parameter affects one unit. Real-time recurrent learning (RTRL)
then carries the derivatives of h forward at the cost of the step itself. A complex array is stored
as its real and imaginary parts, on the first axis.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


class RTUParams(NamedTuple):
    log_rate: jax.Array  # [units] |λ| = exp(-exp(log_rate)).
    log_phase: jax.Array  # [units] arg λ = exp(log_phase).
    kernel: jax.Array  # [2, input_size, units] B.

    @classmethod
    def init(cls, key: jax.Array, input_size: int, units: int) -> Self:
        """Draws time constants of 1 to 300 steps, with at most e radians of rotation in each."""
        keys = jax.random.split(key, 3)
        log_rate = jax.random.uniform(keys[0], (units,), jnp.float32, -math.log(300), 0)
        log_phase = log_rate + jax.random.uniform(keys[1], (units,), jnp.float32, -2, 1)
        kernel = jax.random.normal(keys[2], (2, input_size, units), jnp.float32)
        return cls(log_rate, log_phase, kernel / math.sqrt(2 * input_size))


class RTUState(NamedTuple):
    """The hidden state h, and its derivative by each parameter."""

    h: jax.Array  # [2, units]
    by_log_rate: jax.Array  # [2, units]
    by_log_phase: jax.Array  # [2, units]
    by_kernel: jax.Array  # [2, input_size, units] By Re B. The derivative by Im B is i times this.

    @classmethod
    def init(cls, input_size: int, units: int) -> Self:
        h = jnp.zeros((2, units), jnp.float32)
        return cls(h, h, h, jnp.zeros((2, input_size, units), jnp.float32))

    def step(self, params: RTUParams, x: jax.Array) -> "RTUState":
        """Advances h and its derivatives by the input `x` [input_size]."""
        rate = jnp.exp(jnp.clip(params.log_rate, -20, 4))
        phase = jnp.exp(params.log_phase)
        decay = jnp.exp(-rate) * jnp.stack([jnp.cos(phase), jnp.sin(phase)])
        gain = jnp.sqrt(-jnp.expm1(-2 * rate))
        gain_slope = rate * jnp.exp(-2 * rate) / gain
        drive = jnp.sum(params.kernel * x[:, None], axis=1)
        h, by_log_rate, by_log_phase, by_kernel = (_multiply_complex(decay, z) for z in self)
        return RTUState(
            h=h + gain * drive,
            by_log_rate=by_log_rate - rate * h + gain_slope * drive,
            by_log_phase=by_log_phase + phase * jnp.stack([-h[1], h[0]]),
            by_kernel=by_kernel.at[0].add(gain * x[:, None]),
        )

    def get_output(self, params: RTUParams) -> jax.Array:
        """Returns h as [2 · units], with a gradient by `params` that covers all past steps."""
        delta = jax.tree.map(lambda w: w - jax.lax.stop_gradient(w), params)  # 0, with gradient 1.
        h = self.h + self.by_log_rate * delta.log_rate + self.by_log_phase * delta.log_phase
        return (h + jnp.sum(_multiply_complex(self.by_kernel, delta.kernel), axis=1)).ravel()


def _multiply_complex(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.stack([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]])
