"""The interface through which PPO's policy receives an inferred context."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.environment import Diagnostics


class PolicyExtras(NamedTuple):
    """The data of one step that training needs besides the transition."""

    inputs: jax.Array  # [input_size]
    next_inputs: jax.Array
    sample: jax.Array  # The action before clipping.
    hint: jax.Array | None
    inference: Any  # The result of `Inference.get_extras`.


class Rollout(NamedTuple):
    """The steps between two updates, with leading axes [steps, envs]."""

    transition: Transition  # It has no privileged fields.
    extras: PolicyExtras
    valid: jax.Array  # False where the simulation diverged.
    memory: Any  # [envs] The inference's memory before the first step.


class ModelTrainer:
    """Trains the model of an `Inference` on PPO's rollouts. This base class does nothing."""

    def init(self, key: jax.Array) -> Any:
        """Returns the state that only `train_model` uses, such as an optimizer's."""
        return ()

    def train_model(
        self, settings: Any, model: Any, state: Any, rollout: Rollout, lr_scale: Any, key: jax.Array
    ) -> tuple[Any, Any, Diagnostics]:
        """Returns the model, the trainer's `state` and metrics after training on `rollout`.

        `lr_scale` multiplies the learning rate.
        """
        return model, state, {}


class Inference:
    """Context inference. This base class infers nothing, which gives plain PPO.

    A subclass defines a *model*, which pretraining learns, and a *memory*, which every transition
    updates. Both are pytrees.

    Attributes:
      belief_size: the length of the belief vector.
      trainer: trains the model in pretraining.
      privileges: the privileges that it needs in pretraining.
    """

    belief_size = 0
    trainer = ModelTrainer()
    privileges: frozenset[str] = frozenset()

    def init(self, key: jax.Array) -> Any:
        """Returns the initial model."""
        return ()

    def init_memory(self) -> Any:
        """Returns the memory before the first transition."""
        return ()

    def step(
        self, settings: Any, model: Any, memory: Any, transition: Transition, key: jax.Array
    ) -> tuple[Any, Diagnostics]:
        """Returns the memory after `transition`, and diagnostics."""
        return memory, {}

    def get_belief(self, model: Any, memory: Any) -> jax.Array:
        """Returns the [belief_size] vector that the policy receives."""
        return jnp.zeros(0)

    def get_pretraining_inference(self) -> "Inference":
        """Returns the inference that replaces this one in pretraining, with the same model."""
        return self

    def get_extras(self, previous_memory: Any, diagnostics: Diagnostics) -> Any:
        """Returns what `trainer` needs from a `step`, given its memory and its diagnostics."""
        return None
