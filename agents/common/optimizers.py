"""Optimizers that take one step per transition."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.layers import compute_outer_kernel

_DECAY, _EPSILON = 0.999, 1e-8


class RMSPropState(NamedTuple):
    steps: jax.Array  # [] int32.
    squares: optax.Updates  # The second moments of the gradient, without bias correction.


@dataclasses.dataclass(frozen=True)
class RMSProp:
    """RMSProp with bias correction, which equals `optax.adam(learning_rate, b1=0)`.

    Optax's Adam would dominate the cost of a step on a CPU. This form stores no first moment, and
    takes one division per weight instead of two.

    Attributes:
      sparse: whether a gradient of 0 leaves the weight's second moment unchanged. Otherwise, the
        first steps of a weight after a long inactive period are 30 times too large.
    """

    sparse: bool = False

    def init(self, params: optax.Params) -> RMSPropState:
        return RMSPropState(jnp.int32(0), optax.tree.zeros_like(params))

    def update(
        self, params: Any, gradient: Any, state: RMSPropState, rate: Any, factors: Any = None
    ) -> tuple[optax.Params, RMSPropState]:
        """Takes one descent step.

        Args:
          params: the parameters, a pytree.
          gradient: the gradient of the loss with respect to `params`.
          state: the optimizer's state.
          rate: the scalar learning rate.
          factors: by the name of each `Linear` layer, its input and the gradient of its output.
            Their outer product is the kernel's gradient. Only `FactoredRMSProp` needs them.

        Returns:
          The new parameters and the new state.
        """
        steps = optax.safe_increment(state.steps)
        squares = optax.tree.update_moment_per_elem_norm(gradient, state.squares, _DECAY, 2)
        squares = jax.tree.map(self._skip_inactive, gradient, state.squares, squares)
        correction = _get_bias_correction(steps)
        updates = jax.tree.map(
            lambda g, square: -rate * g / (correction * jnp.sqrt(square) + _EPSILON),
            gradient,
            squares,
        )
        return optax.apply_updates(params, updates), RMSPropState(steps, squares)

    def _skip_inactive(self, gradient: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(gradient == 0, old, new) if self.sparse else new


class FactoredMoments(NamedTuple):
    """The second moments of the gradient of one `Linear` layer."""

    inputs: jax.Array  # [input_size] The kernel's, averaged over the outputs.
    outputs: jax.Array  # [size] The kernel's, averaged over the inputs.
    bias: jax.Array  # [size]


class FactoredRMSProp(RMSProp):
    """RMSProp with second moments per row and column, as in Adafactor (arXiv 1804.04235).

    It optimizes a network of `Linear` layers. For one transition, a kernel's gradient and its
    update are both outer products, so neither is stored. A weight's second moment is estimated as
    the product of its input's and its output's, divided by the mean over the kernel.
    """

    def init(self, params: Any) -> RMSPropState:
        squares = {}
        for name, layer in params["params"].items():
            inputs = jnp.zeros(layer["kernel"].size // layer["bias"].size, jnp.float32)
            outputs = jnp.zeros(layer["bias"].size, jnp.float32)
            squares[name] = FactoredMoments(inputs, outputs, outputs)
        return RMSPropState(jnp.int32(0), squares)

    def update(
        self, params: Any, gradient: Any, state: RMSPropState, rate: Any, factors: Any = None
    ) -> tuple[optax.Params, RMSPropState]:
        steps = optax.safe_increment(state.steps)
        rate = rate / _get_bias_correction(steps)
        layers, squares = {}, {}
        for name, layer in params["params"].items():
            (x, y), bias = factors[name], gradient["params"][name]["bias"]
            sample = FactoredMoments(x**2 * jnp.mean(y**2), y**2 * jnp.mean(x**2), bias**2)
            squares[name] = jax.tree.map(self._update_moment, state.squares[name], sample)
            x_moment, y_moment, bias_moment = (square + _EPSILON**2 for square in squares[name])
            x = x * jax.lax.rsqrt(x_moment / jnp.mean(x_moment))
            y = rate * y * jax.lax.rsqrt(y_moment)
            layers[name] = {
                "kernel": layer["kernel"] - compute_outer_kernel(x, y),
                "bias": layer["bias"] - rate * bias * jax.lax.rsqrt(bias_moment),
            }
        return {"params": layers}, RMSPropState(steps, squares)

    def _update_moment(self, moment: jax.Array, square: jax.Array) -> jax.Array:
        return self._skip_inactive(square, moment, _DECAY * moment + (1 - _DECAY) * square)


def apply_annealed_step(
    params: Any, gradient: Any, state: RMSPropState, rate: float, anneal_steps: float = 3e3
) -> tuple[optax.Params, RMSPropState]:
    """Takes one step of `RMSProp` with the learning rate `rate` / √(1 + steps / anneal_steps)."""
    annealed_rate = rate * jax.lax.rsqrt(1 + state.steps / anneal_steps)
    return RMSProp().update(params, gradient, state, annealed_rate)


def _get_bias_correction(steps: jax.Array) -> jax.Array:
    """Returns the factor that corrects the root of a second moment for its initial value of 0."""
    return jax.lax.rsqrt(-jnp.expm1(steps * math.log(_DECAY)))
