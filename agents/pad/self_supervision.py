"""PAD's self-supervised tasks: inverse dynamics and rotation prediction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nsbench.agent import Transition
from nsbench.agents.common.networks import MLP
from nsbench.agents.sac.agent import init_adam
from nsbench.agents.sac.networks import Networks, Weights, compute_masked_mean
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.pytrees import declare_format_1_fields

_TASKS = ("inverse", "rotation")


@declare_format_1_fields(optimizer_state="optimiser")
class Adaptation(NamedTuple):
    """The state that the self-supervised task trains."""

    weights: Weights  # The shared "trunk", and the task's "branch" and "head".
    optimizer_state: optax.OptState

    @classmethod
    def init(cls, weights: Weights) -> "Adaptation":
        return cls(weights, init_adam(weights))


class SelfSupervisedTask:
    """A branch and a prediction head on the policy's trunk."""

    def __init__(self, networks: Networks, name: str) -> None:
        if name not in _TASKS:
            raise make_unknown_name_error("task", name, _TASKS)
        self.networks, self.is_rotation = networks, name == "rotation"
        spec, width = networks.spec, networks.settings.width
        if self.is_rotation and not (spec.pixels and spec.obs_shape[0] == spec.obs_shape[1]):
            raise UsageError("task=rotation requires square images. Use task=inverse.")
        self.head = MLP((width, width), 4 if self.is_rotation else spec.action_size, gain=0.1)

    def init(self, key: Array, trunk: Weights) -> Weights:
        """Returns the weights of the "branch" and the "head"."""
        keys = jax.random.split(key)
        hidden = self.networks.trunk.apply(trunk, self.networks.make_example_input())
        features, branch = self.networks.branch.init_with_output(keys[0], hidden)
        head_inputs = jnp.tile(features, 1 if self.is_rotation else 2)
        return {"branch": branch, "head": self.head.init(keys[1], head_inputs)}

    def step(
        self, lr: float, state: Adaptation, batch: Transition, mask: Array, key: Array
    ) -> tuple[Adaptation, Array]:
        """Takes one Adam step on the rows of the preprocessed `batch` that `mask` selects.

        Returns:
          The new state, and the loss before the step.
        """
        loss, gradient = jax.value_and_grad(self._compute_loss)(state.weights, batch, mask, key)
        updates, optimizer_state = optax.adam(lr).update(gradient, state.optimizer_state)
        return Adaptation(optax.apply_updates(state.weights, updates), optimizer_state), loss

    def _compute_loss(self, weights: Weights, batch: Transition, mask: Array, key: Array) -> Array:
        obs, next_obs = batch.obs.obs, batch.next_obs.obs
        if self.is_rotation:
            labels = jax.random.randint(key, (len(next_obs),), 0, 4)  # In units of 90°.
            rotations = jnp.stack([jnp.rot90(next_obs, n, (1, 2)) for n in range(4)])
            rotated = rotations[labels, jnp.arange(len(next_obs))]
            logits = self.head.apply(weights["head"], self.networks.encode_obs(weights, rotated))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        else:
            features = [self.networks.encode_obs(weights, x) for x in (obs, next_obs)]
            predicted = self.head.apply(weights["head"], jnp.concatenate(features, axis=-1))
            losses = jnp.mean((predicted - batch.action) ** 2, axis=-1)
        return compute_masked_mean(mask, losses)
