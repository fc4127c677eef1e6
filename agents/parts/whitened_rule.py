"""An update rule that whitens each hidden layer's input. docs/context-ac.md derives it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.layers import compute_outer_kernel, materialize_value
from nsbench.agents.parts.layers import Layer, get_stored_layers, require_dense_layers
from nsbench.agents.parts.trace_rules import (
    ERROR_LIMIT,
    SQUARES_DECAY,
    scale_td_error,
    update_average,
)
from nsbench.agents.parts.update_rules import (
    UPDATE_RULES,
    NetworkRole,
    UpdateRule,
    UpdateStep,
    clear_second_moments,
    zero_entries,
)
from nsbench.errors import UsageError
from nsbench.settings import Settings, setting

_SQUARES_FLOOR = 1e-3  # Relative to the layer's mean.


@dataclasses.dataclass(frozen=True)
class WhitenedSettings(Settings):
    whitened_layers: int = setting(2, low=0, high=64)  # Counted from the network's input.
    damping: float = setting(0.05, low=1e-3)  # It is added to the diagonal of the second moment.
    rate: float = setting(2e-4, low=0, high=0.01)  # The weight of one input in that moment.
    actor_error_limit: float = setting(3.0, low=0)  # Of |δ|, relative to its root mean square.


class InverseMoment(NamedTuple):
    """Tracks (C + damping · I)⁻¹, where C is the moving average of xxᵀ."""

    matrix: jax.Array  # [size, size]

    @classmethod
    def init(cls, size: int) -> Self:
        return cls(jnp.eye(size, dtype=jnp.float32))

    def update(
        self, x: jax.Array, steps: jax.Array, rate: float, damping: float
    ) -> tuple["InverseMoment", jax.Array]:
        """Adds the sample `x` [size] by one Sherman-Morrison step.

        The damping has full rank, so each step adds it along one axis, as an offset of the sample.

        Returns:
          The new state, and the product of the old inverse and `x`.
        """
        size, product = len(x), self.matrix @ x
        sweep_count, axis = jnp.divmod(steps, size)
        offset = jnp.where(sweep_count % 2 == 0, 1, -1) * jnp.sqrt(damping * size)
        is_axis, row = jnp.arange(size) == axis, materialize_value(self.matrix[axis])
        gain = product + offset * row
        # The average must span at least two sweeps, or the damping decays between them.
        weight = jnp.maximum(jnp.minimum(rate, 0.5 / size), 1 / (steps + float(size)))
        growth, distance = 1 / (1 - weight), jnp.maximum(jnp.sum(gain * (x + offset * is_axis)), 0)
        gain *= growth * jnp.sqrt(weight / (1 + weight * growth * distance))
        # An asymmetry from rounding would grow exponentially, so one row replaces its column.
        matrix = jnp.where(is_axis, row[:, None], self.matrix)
        gain = materialize_value(gain)
        return InverseMoment(growth * matrix - jnp.outer(gain, gain)), product


class WhitenedState(NamedTuple):
    trace: optax.Updates  # Of the preconditioned gradient.
    steps: jax.Array  # [] int32.
    inverse_moments: Mapping[str, InverseMoment]  # Of each whitened layer's input, with a 1 added.
    squares: Mapping[str, jax.Array]  # The second moments of the gradient by each layer's output.
    energies: jax.Array  # [2] The averages of g·g̃ over the trace, and over about 1,000 steps.
    error_square: jax.Array  # [] The moving average of δ².
    error_size: jax.Array  # [] That of |δ|, after clipping.


@UPDATE_RULES.register("whitened")
class WhitenedUpdate(UpdateRule):
    """Steps of an intended size, along gradients for which the layers' inputs are whitened.

    A kernel's gradient g is xyᵀ, for the layer's input x and the gradient y by its output. The rule
    traces g̃ = (C⁻¹x)(y / rms y)ᵀ as z, and adds η δ (1 - γλ) z / mean(g·g̃).
    """

    accepts_any_layout = True
    defaults = WhitenedSettings()

    def __init__(self, role: NetworkRole, settings: Settings | None = None) -> None:
        if role.is_sparse:  # The gate masks the output bias's gradient, which this rule uses as y.
            raise UsageError("update_rule=whitened cannot mask units. Set conditioning=sign.")
        super().__init__(role, settings)

    def init(self, params: optax.Params) -> WhitenedState:
        require_dense_layers("whitened", params)
        layers = get_stored_layers(params)
        whitened_names = self.role.hidden_layers[: self.settings.whitened_layers]
        input_sizes = {name: x["kernel"].size // x["bias"].size for name, x in layers.items()}
        return WhitenedState(
            trace=super().init(params),
            steps=jnp.int32(0),
            inverse_moments={x: InverseMoment.init(input_sizes[x] + 1) for x in whitened_names},
            squares={name: jnp.zeros_like(layer["bias"]) for name, layer in layers.items()},
            energies=jnp.zeros(2, jnp.float32),
            error_square=jnp.float32(0),
            error_size=jnp.float32(0),
        )

    def apply(
        self, state: WhitenedState, params: optax.Params, step: UpdateStep
    ) -> tuple[WhitenedState, optax.Params]:
        require_dense_layers("whitened", params, step.factors or {})
        assert step.factors
        settings, steps = self.settings, optax.safe_increment(state.steps)
        gradients = {name: x["bias"] for name, x in get_stored_layers(step.gradient).items()}
        squares = jax.tree.map(jnp.square, gradients)
        squares = update_average(steps, SQUARES_DECAY, state.squares, squares)

        inverse_moments, factors, energy = {}, {}, jnp.float32(0)
        for name, y in gradients.items():
            whitened_x = x = jnp.append(step.factors[name][0], 1)
            if name in state.inverse_moments:
                inverse_moments[name], whitened_x = state.inverse_moments[name].update(
                    x, steps, settings.rate, settings.damping
                )
            floor = _SQUARES_FLOOR * jnp.mean(squares[name]) + 1e-30
            scaled_y = y * jax.lax.rsqrt(squares[name] + floor)
            factors[name] = whitened_x, scaled_y
            energy += jnp.sum(x * whitened_x) * jnp.sum(y * scaled_y)

        decays = jnp.array([step.trace_decay, SQUARES_DECAY], jnp.float32)
        energies = update_average(steps, decays, state.energies, energy)
        limit = settings.actor_error_limit if self.role.network == "actor" else ERROR_LIMIT
        error, *error_averages = scale_td_error(
            step.td_error, steps, state.error_square, state.error_size, self.role.network, limit
        )
        scale = step.step_size * error * (1 - step.trace_decay)
        scale /= jnp.maximum(jnp.mean(energies), 1e-12)

        direction = {name: _compute_outer_layer(*x)._asdict() for name, x in factors.items()}
        trace = step._replace(gradient={"params": direction}).update_trace(state.trace)
        state = WhitenedState(trace, steps, inverse_moments, squares, energies, *error_averages)
        return state, optax.tree.add_scale(params, scale, trace)

    def clear_entries(self, state: WhitenedState, mask: Any) -> WhitenedState:
        unit_masks = {name: layer["bias"] for name, layer in get_stored_layers(mask).items()}
        squares = clear_second_moments(state.squares, unit_masks)
        return state._replace(trace=zero_entries(state.trace, mask), squares=squares)


def _compute_outer_layer(x: jax.Array, y: jax.Array) -> Layer:
    """Returns the outer product of `x` [fan_in + 1] and `y` [size], in the stored layout."""
    return Layer(compute_outer_kernel(x[:-1], y), x[-1] * y)
