"""The interface of an update rule, which turns one transition's gradient into new parameters."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.parts.part import Part
from nsbench.registry import Registry
from nsbench.settings import Settings


class NetworkRole(NamedTuple):
    """Describes the network that an update rule trains."""

    network: str  # "actor" or "critic".
    has_trace: bool  # If false, `UpdateStep.trace_decay` is always 0.
    is_sparse: bool = False  # Whether the conditioning makes gradients exactly 0 for long periods.
    hidden_layers: Sequence[str] = ()  # Their names in the parameters, in forward order.


class StepSize(NamedTuple):
    """The fields `step_size` and `inverse_step_size` of an `UpdateStep`."""

    value: jax.Array | float
    inverse: jax.Array | float

    @classmethod
    def from_value(cls, value: jax.Array | float) -> "StepSize":
        return cls(value, jnp.reciprocal(value))

    @classmethod
    def from_inverse(cls, inverse: jax.Array | float) -> "StepSize":
        return cls(jnp.reciprocal(inverse), inverse)


class UpdateStep(NamedTuple):
    """The input of an update rule for one transition. The parameters should move along δ·g.

    Attributes:
      gradient: g, the gradient of the critic's output or of the actor's objective.
      td_error: the scalar δ. It is 1 for an actor that ascends the critic.
      loss_gradient: the gradient of the learner's loss, which is a positive multiple of -δ·g.
      trace_decay: γλ, or 0 for a network without an eligibility trace.
      episode_starts: whether the transition is the first of its episode.
      step_size: the learner's setting for this network, scaled by the conditioning.
      inverse_step_size: 1 / `step_size`, without rounding if the setting is Stream AC's κ.
      factors: by the name of each `Linear` layer, its input and the gradient of the loss by its
        output. Their outer product is the kernel's `loss_gradient`.
    """

    gradient: optax.Updates
    td_error: jax.Array | float
    loss_gradient: optax.Updates
    trace_decay: jax.Array | float
    episode_starts: jax.Array | bool
    step_size: jax.Array | float
    inverse_step_size: jax.Array | float
    factors: Mapping[str, tuple[jax.Array, jax.Array]] | None = None

    def update_trace(self, trace: optax.Updates) -> optax.Updates:
        """Returns γλz + g for the trace z, which an episode's first transition discards."""
        decay = jnp.where(self.episode_starts, 0.0, self.trace_decay)
        return optax.tree.add_scale(self.gradient, decay, trace)


class UpdateRule(Part, abc.ABC):
    """Updates the parameters of one network. Each kernel in its pytrees is [fan_in, size].

    Attributes:
      role: the network that this instance trains.
      accepts_any_layout: set it to true if the rule treats a transposed kernel alike. It then
        receives the kernels as they are stored, which is faster on a CPU.
    """

    accepts_any_layout: ClassVar[bool] = False

    def __init__(self, role: NetworkRole, settings: Settings | None = None) -> None:
        super().__init__(settings)
        self.role = role

    def init(self, params: optax.Params) -> Any:
        """Returns the initial state. The default is an eligibility trace of zeros."""
        return optax.tree.zeros_like(params)

    @abc.abstractmethod
    def apply(self, state: Any, params: optax.Params, step: UpdateStep) -> tuple[Any, optax.Params]:
        """Returns the new state and the new parameters."""

    def clear_entries(self, state: Any, mask: Any) -> Any:
        """Discards the history of the weights that a transformation has reset.

        Args:
          state: the rule's state. By default, each subtree that has the structure and the shapes
            of the parameters becomes 0 at those weights.
          mask: a boolean pytree like the parameters, which is true at those weights.

        Returns:
          The new state.
        """
        shapes = jax.tree.map(jnp.shape, mask)

        def matches_params(node: Any) -> bool:
            return isinstance(node, type(mask)) and jax.tree.map(jnp.shape, node) == shapes

        return jax.tree.map(
            lambda node: zero_entries(node, mask) if matches_params(node) else node,
            state,
            is_leaf=matches_params,
        )


UPDATE_RULES: Registry[type[UpdateRule]] = Registry("update rule")


def zero_entries(tree: Any, mask: Any) -> Any:
    """Returns `tree` with 0 where the boolean pytree `mask` is true."""
    return jax.tree.map(lambda x, is_masked: jnp.where(is_masked, jnp.zeros_like(x), x), tree, mask)


def clear_second_moments(squares: Any, mask: Any) -> Any:
    """Returns `squares` with each array's mean where the boolean pytree `mask` is true.

    All weights share one bias correction, so a moment of 0 would make a step 30 times too large.
    """

    def clear_array(x: jax.Array, is_masked: jax.Array) -> jax.Array:
        # On a CPU, a matrix product is many times faster than the reduction of a matrix.
        column_sums = jnp.ones(len(x)) @ x if x.ndim == 2 else x
        return jnp.where(is_masked, jnp.sum(column_sums) / x.size, x)

    return jax.tree.map(clear_array, squares, mask)
