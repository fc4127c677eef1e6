"""A random MDP whose rewards and transitions are linear in known features."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.task import TASKS, Params
from nsbench.envs.tasks.finite_mdp.base import FiniteOptions, FiniteTask, Outcomes
from nsbench.errors import UsageError
from nsbench.settings import setting

_CONCENTRATION = 0.2  # Dirichlet's α. Most features are then near a corner of the simplex.
_LOGIT_STD = 3.0  # The standard deviation of the logits of each μ.


@dataclasses.dataclass(frozen=True)
class LinearOptions(FiniteOptions):
    states: int = setting(30, low=2, high=1000)
    actions: int = setting(4, low=2, high=32)
    features: int = setting(5, low=2, high=128)
    seed: int = setting(0, low=0, high=2**31 - 1)  # It determines φ, and all θ and μ.


@TASKS.register("linear_mdp")
class LinearMDP(FiniteTask):
    """P(s' | s, a) = φ(s, a)·μ(s'), and a reward of 1 with the probability φ(s, a)·θ."""

    defaults = LinearOptions()
    params = FiniteTask.params | dict.fromkeys(("reward_draw", "transition_draw"), np.float32(0))
    is_bernoulli = True

    def __init__(self, engine: str, options: LinearOptions | None = None) -> None:
        super().__init__(engine, options)
        _, states, actions, size, seed = dataclasses.astuple(self.options)
        if size > states * actions:
            raise UsageError(f"features={size} exceeds the {states * actions} state-action pairs.")
        # RandomState's stream is the same in every NumPy version.
        features = np.random.RandomState(seed).dirichlet([_CONCENTRATION] * size, (states, actions))
        self._features = features.astype(np.float32)
        rows = tuple(map(tuple, features.reshape(-1, size).tolist()))
        self.spec = Spec(
            (1,), actions, 5, discrete=True, states=(states,), reward_range=(0, 1), features=rows
        )

    def prepare(self, params: Params) -> Params:
        states, _, size = self._features.shape
        reward_key, transition_key = jax.random.split(jax.random.key(self.options.seed))
        reward_key = jax.random.fold_in(reward_key, jnp.int32(params["reward_draw"]))
        transition_key = jax.random.fold_in(transition_key, jnp.int32(params["transition_draw"]))
        theta = jax.random.uniform(reward_key, (size,))
        mu = jax.nn.softmax(_LOGIT_STD * jax.random.normal(transition_key, (size, states)))
        return params | {"theta": theta, "mu": mu}

    def get_outcomes(self, params: Params, state: jax.Array, action: jax.Array) -> Outcomes:
        phi = jnp.asarray(self._features)[state, action]
        probabilities = jnp.sum(phi[:, None] * params["mu"], axis=0)
        return probabilities, jnp.full_like(probabilities, jnp.sum(phi * params["theta"]))
