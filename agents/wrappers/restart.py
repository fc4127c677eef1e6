"""The wrapper that reinitializes a learner when a change detector raises an alarm."""

import copy
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Agent, AgentWrapper, DeferredUpdate, Transition, as_contextual
from nsbench.agents.detectors.base import DETECTORS
from nsbench.environment import MAX_STEPS, Diagnostics, Spec
from nsbench.errors import UsageError
from nsbench.settings import RegistryChoice, Settings, declare_choice, declare_inline, setting
from nsbench.utils.control_flow import apply_if, select_tree, serialize_on_cpu
from nsbench.utils.pytrees import declare_format_1_fields
from nsbench.utils.random_keys import KEY_OFFSET

_MAX_PROBE_FRACTION = 0.5
_PROBE_KEY, _RESTART_KEY, _DETECTOR_KEY = range(KEY_OFFSET, KEY_OFFSET + 3)


@dataclasses.dataclass(frozen=True)
class RestartSettings(Settings):
    learner: Settings = declare_inline()
    detector: RegistryChoice = declare_choice(DETECTORS, "truth")
    soft: bool = False  # Whether weights become shrink · old + perturb · new.
    shrink: float = setting(0.5, low=0, high=1)
    perturb: float = setting(0.5, low=0, high=1)


def restart(learner: type[Agent], detector: str = "calibrated") -> type[Agent]:
    """Returns an agent class that reinitializes `learner` on each alarm of a change detector.

    Args:
      learner: must not pretrain. A soft restart needs its method `blend`.
      detector: a key of `DETECTORS`, and the default of the setting `detector`.
    """
    detector_class = DETECTORS[detector]
    if isinstance(learner.defaults, RestartSettings):
        raise UsageError(f"{learner.__name__} restarts already.")
    choice = RegistryChoice(detector, detector_class.defaults)

    class RestartLearner(Restart):
        __doc__ = f"{learner.__name__}, restarted by the detector {detector}."
        learner_class = learner
        privileges = learner.privileges | detector_class.privileges
        defaults = RestartSettings(learner.defaults, choice)

    RestartLearner.__name__ = f"Restart{learner.__name__}"
    return RestartLearner


@declare_format_1_fields(probe_budget="credit")
class RestartState(NamedTuple):
    settings: RestartSettings
    learner: Any
    detector: Any
    key: jax.Array  # Restart k folds in k.
    restarts: jax.Array  # [] int32.
    alarmed: jax.Array  # [] bool. Whether an alarm waits for the end of the episode.
    due: jax.Array  # [] bool. Whether to restart before the next action.
    probe_budget: jax.Array  # [] In episodes. The current episode is a probe if it is at least 1.
    frozen: jax.Array  # [] bool.


class Restart(AgentWrapper):
    """Restarts after the episode of an alarm. The learner never sees a probe episode."""

    learner_class: ClassVar[type[Agent]]
    has_nested_state = True
    _restarts_in_act = True

    def __init__(self, spec: Spec, settings: Any = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        if context_size:
            self.learner = self.learner_class(spec, self.settings.learner, context_size)
        else:  # The learner's constructor need not take a context size.
            self.learner = self.learner_class(spec, self.settings.learner)
        choice = self.settings.detector
        self.detector = DETECTORS[choice.name](spec, choice.settings)
        if "context" in self.detector.privileges:
            raise UsageError(f"the detector {choice.name} requests the context. Use the regime.")
        oracle_privileges = self.privileges & {"context"}  # From `oracle(restart(learner))`.
        self.privileges = self.learner.privileges | self.detector.privileges | oracle_privileges
        if self.settings.soft:  # Raises UsageError now if the learner does not define `blend`.
            jax.eval_shape(lambda x: self.learner.blend(x, x, jnp.add), self.learner.state_like())

    def init(self, key: jax.Array, settings: RestartSettings) -> RestartState:
        detector_key = jax.random.fold_in(key, _DETECTOR_KEY)
        return RestartState(
            settings=settings,
            # With `key` itself, the run equals the unwrapped learner's until a probe or a restart.
            learner=self.learner.init(key, settings.learner),
            detector=self.detector.init(detector_key, settings.detector.settings),
            key=jax.random.fold_in(key, _RESTART_KEY),
            restarts=jnp.int32(0),
            alarmed=jnp.array(False),
            due=jnp.array(False),
            probe_budget=jnp.float32(0),
            frozen=jnp.array(False),
        )

    def act(self, state: RestartState, obs: Any, key: jax.Array) -> tuple[RestartState, jax.Array]:
        if self._restarts_in_act:
            state = self._restart_if_due(state)
        result = super().act(state, obs, key)
        if not self.detector.probes:
            return result
        action = self.detector.probe(as_contextual(obs).obs, jax.random.fold_in(key, _PROBE_KEY))
        return select_tree(state.probe_budget >= 1, (state, action), result)

    def update(
        self, state: RestartState, transition: Transition, key: jax.Array
    ) -> tuple[RestartState, Diagnostics]:
        probe_budget, probing = state.probe_budget, state.probe_budget >= 1
        episode_ended = transition.terminated | transition.truncated
        obs, next_obs = as_contextual(transition.obs).obs, as_contextual(transition.next_obs).obs
        raw_transition = transition._replace(obs=obs, next_obs=next_obs)
        detector, alarm, detector_diagnostics = self.detector.update(
            state.detector, _hide_ground_truth(raw_transition, self.detector.privileges), probing
        )
        transition = _hide_ground_truth(transition, self.learner.privileges)
        learner, diagnostics = self.learner.update(state.learner, transition, key)
        if self.detector.probes:
            skipped = state.learner, jax.tree.map(jnp.zeros_like, diagnostics)
            learner, diagnostics = select_tree(probing, skipped, (learner, diagnostics))
            diagnostics = {**diagnostics, "probing": probing}
            fraction = self.detector.probe_share(detector, state.restarts)
            probe_budget += episode_ended * (jnp.minimum(fraction, _MAX_PROBE_FRACTION) - probing)

        alarm &= ~(state.alarmed | state.frozen)
        state = state._replace(learner=learner, detector=detector, probe_budget=probe_budget)
        can_restart = episode_ended | (self.spec.horizon in (None, MAX_STEPS))
        state = _schedule_restart(state._replace(alarmed=state.alarmed | alarm), can_restart)
        return state, {**diagnostics, **detector_diagnostics, "alarm": alarm, "restart": state.due}

    def abandon_episode(self, state: RestartState) -> RestartState:
        return _schedule_restart(super().abandon_episode(state), True)._replace(
            detector=self.detector.abandon_episode(state.detector),
            frozen=jnp.array(False),  # A deployment calls this first, and need not be frozen.
        )

    def keep_learned(self, trained: RestartState, state: RestartState) -> RestartState:
        """Freezes the learner, and disables probes, alarms and restarts."""
        learner, false = self.learner.keep_learned(trained.learner, state.learner), jnp.array(False)
        return trained._replace(
            learner=learner, alarmed=false, due=false, probe_budget=jnp.float32(0), frozen=~false
        )

    def get_deferred_update(self) -> DeferredUpdate:
        """Defers the restart. The learner's own deferred update, if any, remains in its `act`."""
        inner_agent = copy.copy(self)
        inner_agent._restarts_in_act = False
        return DeferredUpdate(lambda state: state.due, self._restart_if_due, inner_agent)

    def _restart_if_due(self, state: RestartState) -> RestartState:
        settings = state.settings

        def mix_weights(old: jax.Array, new: jax.Array) -> jax.Array:
            return settings.shrink * old + settings.perturb * new

        def reinitialize_states(states: tuple[Any, Any]) -> tuple[Any, Any]:
            key = jax.random.fold_in(state.key, state.restarts)
            fresh = serialize_on_cpu(self.init)(key, settings)
            if settings.soft:
                return self.learner.blend(states[0], fresh.learner, mix_weights), fresh.detector
            return fresh.learner, fresh.detector

        states = apply_if(state.due, reinitialize_states, (state.learner, state.detector))
        return state._replace(learner=states[0], detector=states[1], due=jnp.array(False))


def _schedule_restart(state: RestartState, can_restart: jax.Array | bool) -> RestartState:
    """Converts a waiting alarm into a restart before the next action, if `can_restart`."""
    is_due = state.alarmed & can_restart
    return state._replace(
        restarts=state.restarts + is_due, alarmed=state.alarmed ^ is_due, due=state.due | is_due
    )


def _hide_ground_truth(transition: Transition, privileges: frozenset[str]) -> Transition:
    """Removes the fields of `transition` that `privileges` does not grant."""
    hidden: dict[str, Any] = dict.fromkeys({"regime", "hint"} - privileges)
    return transition._replace(**hidden)
