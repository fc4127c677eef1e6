"""Update rules that move parameters along an eligibility trace z, with an adaptive step size."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.parts.update_rules import (
    UPDATE_RULES,
    UpdateRule,
    UpdateStep,
    clear_second_moments,
    zero_entries,
)

SQUARES_DECAY, _ERROR_DECAY, ERROR_LIMIT = 0.999, 0.9998, 20.0
_MAXIMUM_DECAY = 0.99995
_MAX_BLOCK_COUNT = 8  # LLVM unrolls a reduction of this length, and then vectorizes the columns.
_MAX_ADDED_ROWS = 4  # Adding this many rows is cheaper than a matrix product's own kernel.


class ObGDState(NamedTuple):
    trace: optax.Updates


@UPDATE_RULES.register("obgd")
class ObGD(UpdateRule):
    """Stream AC's overshooting-bounded gradient descent, with κ = 1 / step size.

    It adds δz / max(κ · max(|δ|, 1) · ‖z‖₁, 1) (Elsayed et al. 2024, arXiv 2410.14606).
    """

    accepts_any_layout = True

    def init(self, params: optax.Params) -> ObGDState:
        return ObGDState(super().init(params))

    def apply(
        self, state: ObGDState, params: optax.Params, step: UpdateStep
    ) -> tuple[ObGDState, optax.Params]:
        trace = step.update_trace(state.trace)
        norm = _sum_entries(jax.tree.map(jnp.abs, trace))
        bound = step.inverse_step_size * jnp.maximum(jnp.abs(step.td_error), 1) * norm
        step_size = step.td_error / jnp.maximum(bound, 1)
        return ObGDState(trace), optax.tree.add_scale(params, step_size, trace)


class MaxNormalizedState(NamedTuple):
    trace: optax.Updates | None  # None for a network without a trace.
    maxima: optax.Updates  # v.


@UPDATE_RULES.register("max_normalized")
class MaxNormalizedUpdate(UpdateRule):
    """The 2026 Stream AC's: δz divided by each weight's decaying maximum of |δz|.

    With v ← max(0.99995 v, |δz|), it adds α δz / (v + 1e-8), so no weight moves by more than the
    step size α (Elsayed et al., arXiv 2410.14606v3).
    """

    accepts_any_layout = True

    def init(self, params: optax.Params) -> MaxNormalizedState:
        zeros = super().init(params)
        return MaxNormalizedState(zeros if self.role.has_trace else None, zeros)

    def apply(
        self, state: MaxNormalizedState, params: optax.Params, step: UpdateStep
    ) -> tuple[MaxNormalizedState, optax.Params]:
        trace = step.update_trace(state.trace) if self.role.has_trace else None
        direction = optax.tree.scale(step.td_error, step.gradient if trace is None else trace)
        maxima = jax.tree.map(
            lambda v, x: jnp.maximum(_MAXIMUM_DECAY * v, jnp.abs(x)), state.maxima, direction
        )
        params = jax.tree.map(
            lambda w, x, v: w + step.step_size * x / (v + 1e-8), params, direction, maxima
        )
        return MaxNormalizedState(trace, maxima), params


class IntentionalState(NamedTuple):
    """The last four fields are bias-corrected moving averages, and d = √squares + 1e-8."""

    trace: optax.Updates
    steps: jax.Array  # [] int32.
    squares: optax.Updates  # Of g².
    energy: jax.Array  # Of Σ g²/d.
    error_square: jax.Array  # Of δ².
    error_size: jax.Array  # Of |δ|, after clipping.


@UPDATE_RULES.register("intentional")
class IntentionalUpdate(UpdateRule):
    """Intentional AC's: steps that are sized for an intended change of the network's output.

    With the step size η, it adds η δ (z/d) / √(energy · Σ z²/d) (arXiv 2604.19033). δ is clipped to
    20 times its root mean square. The actor then divides it by its mean magnitude.
    """

    accepts_any_layout = True

    def init(self, params: optax.Params) -> IntentionalState:
        zeros, zero = super().init(params), jnp.float32(0)
        return IntentionalState(zeros, jnp.int32(0), zeros, zero, zero, zero)

    def apply(
        self, state: IntentionalState, params: optax.Params, step: UpdateStep
    ) -> tuple[IntentionalState, optax.Params]:
        steps, trace = optax.safe_increment(state.steps), step.update_trace(state.trace)
        average = functools.partial(update_average, steps)
        squares = average(SQUARES_DECAY, state.squares, jax.tree.map(jnp.square, step.gradient))
        if self.role.is_sparse:
            squares = jax.tree.map(
                lambda g, old, new: jnp.where(g == 0, old, new),
                step.gradient,
                state.squares,
                squares,
            )
        gradient_energy, trace_energy = _compute_energies(step.gradient, trace, squares)
        energy = average(step.trace_decay, state.energy, gradient_energy)
        error, error_square, error_size = scale_td_error(
            step.td_error, steps, state.error_square, state.error_size, self.role.network
        )
        step_size = step.step_size * error / jnp.maximum(jnp.sqrt(energy * trace_energy), 1e-8)
        # Recomputing step_size · z from the old trace saves XLA a copy of each new one.
        scaled_step = step._replace(
            gradient=optax.tree.scale(step_size, step.gradient),
            trace_decay=step_size * step.trace_decay,
        )
        params = jax.tree.map(
            lambda w, x, square: w + x / (jnp.sqrt(square) + 1e-8),
            params,
            scaled_step.update_trace(state.trace),
            squares,
        )
        state = IntentionalState(trace, steps, squares, energy, error_square, error_size)
        return state, params

    def clear_entries(self, state: IntentionalState, mask: Any) -> IntentionalState:
        squares = clear_second_moments(state.squares, mask)
        return state._replace(trace=zero_entries(state.trace, mask), squares=squares)


def scale_td_error(
    td_error: Any,
    steps: jax.Array,
    error_square: jax.Array,
    error_size: jax.Array,
    network: str,
    limit: float = ERROR_LIMIT,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Clips δ to `limit` times its root mean square, and divides the actor's by its mean magnitude.

    Returns:
      The scaled δ, and the new moving averages `error_square` of δ² and `error_size` of |δ|.
    """
    error_square = update_average(steps, _ERROR_DECAY, error_square, td_error**2)
    bound = limit * jnp.sqrt(error_square)
    error = jnp.clip(td_error, -bound, bound)
    error_size = update_average(steps, _ERROR_DECAY, error_size, jnp.abs(error))
    if network == "actor":
        error /= jnp.maximum(error_size, 1e-12)
    return error, error_square, error_size


def _compute_energies(gradient: Any, trace: Any, squares: Any) -> tuple[jax.Array, jax.Array]:
    """Returns Σ g²/d and Σ z²/d over all entries, with d = √squares + 1e-8."""
    partial_sums = map(_fold_energies, *map(jax.tree.leaves, (gradient, trace, squares)))
    gradient_sums, trace_sums = zip(*partial_sums, strict=True)
    return _sum_columns(gradient_sums), _sum_columns(trace_sums)


def _fold_energies(g: jax.Array, z: jax.Array, square: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns partial sums of g²/d and of z²/d for one array.

    Adding a few blocks of a kernel's rows is a reduction that a CPU vectorizes. It computes both
    sums in one pass, and stores no array of the kernel's size.
    """
    row_count = len(g) if jnp.ndim(g) == 2 else 1
    block_count = max(n for n in range(1, _MAX_BLOCK_COUNT + 1) if row_count % n == 0)
    if block_count > 1:
        # Without `abs`, XLA would share √square with the parameter update, and so store it.
        g, z, square = (x.reshape(block_count, -1, x.shape[1]) for x in (g, z, jnp.abs(square)))
    scale = 1 / (jnp.sqrt(square) + 1e-8)
    terms = g * g * scale, z * z * scale
    if block_count == 1:
        return terms
    return jax.lax.reduce(terms, (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))


def _sum_columns(arrays: Sequence[jax.Array]) -> jax.Array:
    """Sums all entries of `arrays`, with one reduction for all that have equally many columns."""
    rows: dict[int, jax.Array] = {}
    for x in arrays:
        x = jnp.reshape(x, (-1, *jnp.shape(x)[-1:])) if jnp.ndim(x) else jnp.reshape(x, (1, 1))
        row = sum(x[1:], x[0]) if len(x) <= _MAX_ADDED_ROWS else jnp.ones(len(x)) @ x
        rows[len(row)] = rows[len(row)] + row if len(row) in rows else row
    return functools.reduce(jnp.add, map(jnp.sum, rows.values()))


def _sum_entries(tree: optax.Updates) -> jax.Array:
    """Sums all entries by matrix products, which take half the time of reductions on a CPU."""
    rows = [x @ jnp.ones(x.shape[1]) if x.ndim == 2 else x.ravel() for x in jax.tree.leaves(tree)]
    row = jnp.concatenate(rows)
    return row @ jnp.ones(len(row))


def update_average(steps: jax.Array, decay: jax.Array | float, average: Any, sample: Any) -> Any:
    """Returns the bias-corrected exponential moving average of a pytree after `steps` samples."""
    log_decay = jnp.log(jnp.minimum(decay, 1 - 1e-7))
    rate = jnp.expm1(log_decay) / jnp.expm1(steps * log_decay)
    return jax.tree.map(lambda old, new: old + rate * (new - old), average, sample)
