"""A scenario and agents whose evaluations and continual-learning metrics are known exactly."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

import nsbench


@nsbench.TASKS.register("skills")
class Skills(nsbench.Task):
    """The reward is the action. The factor `sensor_bias` shows the regime in the observation."""

    spec = nsbench.Spec(obs_shape=(1,), action_size=1, horizon=8)

    def reset(self, params, key):
        return (), jnp.zeros(1)

    def step(self, params, state, action, key):
        return state, nsbench.Outcome(jnp.zeros(1), action[0], jnp.array(False))


@dataclasses.dataclass(frozen=True)
class SkillSettings(nsbench.Settings):
    rate: float = 1 / 32  # What one step adds to the skill of its regime, up to 1.
    retention: float = 1.0  # What one step leaves of the skills of the other regimes.
    transfer: float = 0.0  # The fraction of `rate` that it adds to them.
    noise: float = 0.0


class SkillState(NamedTuple):
    settings: SkillSettings
    skills: jax.Array  # [4]


@nsbench.AGENTS.register("skill_learner")
class SkillLearner(nsbench.Agent):
    """Its mean action is its skill in the observed regime, which starts at 0."""

    defaults = SkillSettings()

    def init(self, key, settings):
        return SkillState(settings, jnp.zeros(4))

    def act(self, state, obs, key):
        noise = state.settings.noise * jax.random.normal(key, (1,))
        return state, state.skills[obs.astype(int)] + noise

    def update(self, state, transition, key):
        settings, is_current = state.settings, jnp.arange(4) == transition.obs
        others = settings.retention * state.skills + settings.transfer * settings.rate
        skills = jnp.where(is_current, jnp.minimum(state.skills + settings.rate, 1), others)
        return state._replace(skills=skills), {}

    def keep_learned(self, trained, state):
        return trained

    def with_mean_action(self):
        return _MeanSkillLearner(self.spec, self.settings)

    def measure_networks(self, state, observations):
        return {"skill_sum": state.skills.sum(), "mean_obs": observations.mean()}


class _MeanSkillLearner(SkillLearner):
    def act(self, state, obs, key):
        return state, state.skills[obs.astype(int)]


@nsbench.AGENTS.register("unfreezable")
class Unfreezable(SkillLearner):
    keep_learned = nsbench.Agent.keep_learned
