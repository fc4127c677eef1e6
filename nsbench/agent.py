"""The agent interface. Every function handles one seed, and the runtime adds `vmap` and `jit`."""

import abc
import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.environment import Diagnostics, Environment, Regime, Spec
from nsbench.errors import UsageError, reject_renamed_methods
from nsbench.phase import Pretraining
from nsbench.precision import wrap_methods
from nsbench.registry import Registry
from nsbench.settings import Settings, override_settings

PRIVILEGES = ("context", "regime", "hint")
PRETRAINING_ONLY = " in pretraining"
"""Ends the name of a privilege that only pretraining uses. The stream grants nothing for it."""

MixFunction = Callable[[jax.Array, jax.Array], jax.Array]


class Situated(NamedTuple):
    """A contextual observation. A learner must not normalize its context."""

    obs: jax.Array
    context: jax.Array  # [context_size]


Observation = jax.Array | Situated


def as_contextual(obs: Observation) -> Situated:
    """Returns `obs` as a `Situated`. A raw observation gets an empty context."""
    return obs if isinstance(obs, Situated) else Situated(obs, jnp.zeros(0, jnp.float32))


class Transition(NamedTuple):
    """The data of one step that an agent learns from."""

    obs: Any  # An `Observation`, as is `next_obs`.
    action: jax.Array
    reward: jax.Array
    next_obs: Any  # The true successor, even when the episode has ended.
    terminated: jax.Array
    truncated: jax.Array
    regime: Regime | None = None  # Only with the privilege "regime".
    hint: jax.Array | None = None  # [hint_size] Only with the privilege "hint".


class DeferredUpdate(NamedTuple):
    """A rare update at the start of `act` that replaces large arrays.

    A conditional update inside a step makes XLA copy those arrays on every step. The runtime
    therefore steps `inner_agent`, and leaves its loop to call `apply`.

    Attributes:
      is_pending: maps the agent's state to a scalar bool.
      apply: returns the state after the update. It must change nothing unless `is_pending`.
      inner_agent: the same agent, whose `act` omits the update.
    """

    is_pending: Callable[[Any], jax.Array]
    apply: Callable[[Any], Any]
    inner_agent: "Agent"


class Agent(abc.ABC):
    """The pure functions `init`, `act` and `update`, over a state of fixed size.

    Attributes:
      defaults: the default settings.
      privileges: the ground truth that the agent receives, which the results show. With "context",
        each observation is a `Situated` with the context of the next step. With "regime", each
        transition has the regime that produced it, and with "hint" a noisy reading of its context.
        A name that ends in " in pretraining" only declares what pretraining uses.
      context_size: the length of the context that a wrapper adds to each observation.
      name: the `agent` column of the results.
      lifelong: whether the agent learns online, so that a deployment inherits what it has learned.
      adjustable: the settings that a deployment may change, if the others only affect pretraining.
    """

    defaults: ClassVar[Settings] = Settings()
    privileges: frozenset[str] = frozenset()
    lifelong = True
    adjustable: Collection[str] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        reject_renamed_methods(cls, chore="get_deferred_update")
        wrap_methods(cls, "init", "act", "update", "measure_networks")

    def __init__(self, spec: Spec, settings: Any = None, context_size: int = 0) -> None:
        self.spec, self.context_size = spec, context_size
        self.settings: Any = self.defaults if settings is None else settings
        self.name = get_agent_name(type(self))

    @property
    def learner_name(self) -> str:
        """The name of the underlying context-free agent, from which the gap closed is measured."""
        return self.name

    @abc.abstractmethod
    def init(self, key: jax.Array, settings: Any) -> Any:
        """Returns the initial state. The floats in `settings` are traced, so store them in it."""

    @abc.abstractmethod
    def act(self, state: Any, obs: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        """Returns the next state and an action: [action_size] in [-1, 1], or [] if discrete."""

    @abc.abstractmethod
    def update(self, state: Any, transition: Transition, key: jax.Array) -> tuple[Any, Diagnostics]:
        """Learns from the transition that followed the last `act`.

        Returns:
          The next state and diagnostics. A true diagnostic "alarm" reports a detected change, and
          the vector "belief" is the agent's estimate of the context.
        """

    def abandon_episode(self, state: Any) -> Any:
        """Replaces `update` on a step on which the simulation diverged and was reset.

        Returns `state` with its per-episode fields, such as eligibility traces, cleared.
        """
        return state

    def keep_learned(self, trained: Any, state: Any) -> Any:
        """Freezes the agent: returns `state` with all learned parameters taken from `trained`.

        Fields that must still change, such as a belief or a recurrent state, come from `state`.
        """
        raise make_freeze_error(self.name)

    def with_mean_action(self) -> "Agent":
        """Returns a copy of the agent that takes its policy's mean, or greedy, action.

        The copy has the same state. An agent that is deterministic already returns itself.
        """
        raise UsageError(
            f"{self.name} cannot take its mean action. Define the method with_mean_action(), or "
            'use eval_action="sample".'
        )

    def measure_networks(self, state: Any, observations: Any) -> Diagnostics:
        """Returns scalar diagnostics of the networks, such as "dormant_fraction" and "weight_norm".

        It is called only at evaluations, and each name becomes a column of `evaluations`.

        Args:
          state: the agent's state.
          observations: observations as `act` receives them, with a leading batch axis.
        """
        return {}

    def blend(self, old: Any, fresh: Any, mix: MixFunction) -> Any:
        """Returns `fresh` with `mix(old, fresh)` for each weight, for a soft restart.

        The input normalization must come from `old`, because the old weights depend on it.
        """
        raise UsageError(
            f"{self.name} cannot restart softly, because it does not declare its weights. "
            "Define the method blend(old, fresh, mix)."
        )

    def get_deferred_update(self) -> DeferredUpdate | None:
        """Returns an optional optimization. `act` must perform the same update by itself."""
        return None

    def told(self, regime: Regime) -> jax.Array:
        """Returns [context_size] the context that the privilege "context" provides."""
        return regime.features

    def state_like(self) -> Any:
        """Returns the state as a pytree of `jax.ShapeDtypeStruct`."""
        with jax.enable_x64(False):
            return jax.eval_shape(lambda: self.init(jax.random.key(0), self.settings))

    def pretraining(self, env: Environment) -> Sequence[Pretraining]:
        """Returns the phases that precede the online phase. A streaming agent has none."""
        return ()


class AgentWrapper(Agent):
    """An agent that forwards every method to `learner`. Subclasses override what differs.

    An override of `act` must call `learner.act` before it reads the learner's state, or else
    override `get_deferred_update` too. A wrapper that changes the learner's observations must
    change them in `measure_networks` too.

    Attributes:
      learner: the wrapped agent, which the subclass's constructor sets.
      has_nested_state: whether the state is a named tuple with the learner's state in its field
        `learner`. Otherwise it is the learner's state itself.
    """

    learner: Agent
    has_nested_state: ClassVar[bool] = False

    @property
    def learner_name(self) -> str:
        return self.learner.learner_name

    def init(self, key: jax.Array, settings: Any) -> Any:
        return self.learner.init(key, settings)

    def act(self, state: Any, obs: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        inner_state, action = self.learner.act(self._get_inner(state), obs, key)
        return self._replace_inner(state, inner_state), action

    def update(self, state: Any, transition: Transition, key: jax.Array) -> tuple[Any, Diagnostics]:
        inner_state, diagnostics = self.learner.update(self._get_inner(state), transition, key)
        return self._replace_inner(state, inner_state), diagnostics

    def abandon_episode(self, state: Any) -> Any:
        return self._replace_inner(state, self.learner.abandon_episode(self._get_inner(state)))

    def keep_learned(self, trained: Any, state: Any) -> Any:
        inner_state = self.learner.keep_learned(self._get_inner(trained), self._get_inner(state))
        return self._replace_inner(state, inner_state)

    def with_mean_action(self) -> Agent:
        return self._replace_learner(self.learner.with_mean_action())

    def measure_networks(self, state: Any, observations: Any) -> Diagnostics:
        return self.learner.measure_networks(self._get_inner(state), observations)

    def blend(self, old: Any, fresh: Any, mix: MixFunction) -> Any:
        """Keeps the wrapper's own fields from `old`, because the old weights depend on them."""
        inner_state = self.learner.blend(self._get_inner(old), self._get_inner(fresh), mix)
        return self._replace_inner(old, inner_state)

    def get_deferred_update(self) -> DeferredUpdate | None:
        if (update := self.learner.get_deferred_update()) is None:
            return None
        return DeferredUpdate(
            is_pending=lambda state: update.is_pending(self._get_inner(state)),
            apply=lambda state: self._replace_inner(state, update.apply(self._get_inner(state))),
            inner_agent=self._replace_learner(update.inner_agent),
        )

    def told(self, regime: Regime) -> jax.Array:
        return self.learner.told(regime)

    def pretraining(self, env: Environment) -> Sequence[Pretraining]:
        phases = self.learner.pretraining(env)
        if phases and self.has_nested_state:  # The phases expect the learner's own state.
            raise UsageError(f"{self.learner.name} pretrains, which {self.name} does not support.")
        return phases

    def _replace_learner(self, learner: Agent) -> Agent:
        """Returns a copy of this wrapper around `learner`."""
        wrapper = copy.copy(self)
        wrapper.learner = learner
        return wrapper

    def _get_inner(self, state: Any) -> Any:
        """Returns the learner's part of `state`."""
        return state.learner if self.has_nested_state else state

    def _replace_inner(self, state: Any, inner_state: Any) -> Any:
        """Returns the state that follows `state` when the learner's becomes `inner_state`."""
        return state._replace(learner=inner_state) if self.has_nested_state else inner_state


AGENTS: Registry[type[Agent]] = Registry("agent")


def make_agent(name: str, env: Environment | Spec, /, **settings: Any) -> Agent:
    """Builds a registered agent.

    Args:
      name: a key of `AGENTS`.
      env: the environment that the agent will run in, or its spec.
      **settings: replace the defaults, by the names that `nsbench list` shows.
    """
    agent_class = AGENTS[name]
    overrides = {f"agent.{key}": value for key, value in settings.items()}
    spec = env if isinstance(env, Spec) else env.spec
    return agent_class(spec, override_settings(agent_class.defaults, overrides, prefix="agent."))


def get_agent_name(agent_class: type[Agent]) -> str:
    """Returns the name under which `agent_class` is registered, or else its class name."""
    return next((name for name in AGENTS if AGENTS[name] is agent_class), agent_class.__name__)


def require_vectors(spec: Spec, name: str) -> None:
    """Raises UsageError for the agent `name` unless actions and observations are vectors."""
    if spec.discrete or len(spec.obs_shape) != 1:
        raise UsageError(f"{name} needs continuous actions and observations that are vectors.")


def make_freeze_error(name: str) -> UsageError:
    """Returns the error for a component that does not define `keep_learned`."""
    return UsageError(
        f"{name} cannot be frozen, because it does not declare which part of its state is learned. "
        "Define the method keep_learned(trained, state)."
    )
