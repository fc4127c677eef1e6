"""The environment interface. Every function handles one seed."""

import abc
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from nsbench import precision
from nsbench.context_encoding import Context, ContextEncoding, drop_state_entries
from nsbench.errors import UsageError
from nsbench.registry import Registry

MAX_STEPS = 2_000_000_000  # Counters are int32.

Diagnostics = Mapping[str, jax.Array]
"""Named values for the results. Scalars are stored in `curves` and `trace`, vectors in `trace`."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shapes that an agent is built for.

    Attributes:
      obs_shape: the shape of one observation.
      action_size: the length of an action in [-1, 1], or the number of discrete actions.
      horizon: the steps after which an episode is truncated, or None if there are no episodes.
      discrete: whether an action is an integer below `action_size`.
      context_size: the length of `Regime.features`.
      hint_size: the length of `Transition.hint`, which is the number of scalars in a context.
      states: if the observation is one of finitely many Markov states, the number of values of
        each of its entries. An entry counts from 0.
      reward_range: the minimum and the maximum reward, if they are known.
      features: [states × actions, d] the features φ(s, a) of a linear MDP, ordered by state first.
      frames: the number of recent frames that are stacked along the channels of an image.
    """

    obs_shape: tuple[int, ...]
    action_size: int
    horizon: int | None
    discrete: bool = False
    context_size: int = 0
    hint_size: int = 0
    states: tuple[int, ...] = ()
    reward_range: tuple[float, float] | None = None
    features: tuple[tuple[float, ...], ...] = dataclasses.field(default=(), repr=False)
    frames: int = 1

    @property
    def pixels(self) -> bool:
        """Whether an observation is an image [height, width, channels] with values in [0, 1]."""
        return len(self.obs_shape) == 3

    def clip_action(self, action: jax.Array) -> jax.Array:
        """Returns the nearest valid action: int32 if actions are discrete, or else float32."""
        if self.discrete:
            return jnp.clip(jnp.asarray(action).astype(jnp.int32), 0, self.action_size - 1)
        return jnp.clip(jnp.asarray(action).astype(jnp.float32), -1, 1)


class Regime(NamedTuple):
    """The ground truth of one step, which only a privileged agent receives."""

    context: Context
    features: jax.Array  # [context_size] The context, encoded as network inputs.
    segment: jax.Array  # [] int32, from 0.
    age: jax.Array  # [] int32, 1 on a segment's first step.
    changed: jax.Array  # [] bool. True on a segment's first step if the context has changed.
    hint: Context = {}  # x_t, the context with noise. Empty unless the scenario gives the noise.


class Step(NamedTuple):
    """The result of one action."""

    obs: jax.Array  # The input of the next action. It differs from `next_obs` only after a reset.
    next_obs: jax.Array  # The true successor, for bootstrapping.
    reward: jax.Array  # [] float32.
    terminated: jax.Array  # [] bool.
    truncated: jax.Array  # [] bool. Never set together with `terminated`.
    diverged: jax.Array  # [] bool. The simulation diverged: a truncation without an update.
    regime: Regime  # The regime that produced this step.
    diagnostics: Diagnostics


class EvaluationContexts(NamedTuple):
    """The contexts on which one seed is evaluated. A row's index is its `regime` in the results."""

    context: Context  # Each entry is [count] or [count, size].
    valid: jax.Array  # [count] bool. An invalid row repeats row 0.
    held_out: jax.Array  # [count] bool. These rows are last.


class Environment(abc.ABC):
    """The pure functions `init`, `step` and `regime`. Episodes reset automatically.

    Attributes:
      name: the `env` column of the results.
      spec: the shapes of its observations and actions.
      engine: "mujoco", "mjx", or "jax" for a task with no physics engine.
      engine_reason: why "auto" chose that engine, if it did. A run prints it.
      definition: JSON data for the manifest.
      sources: the files that define it, by name. A run stores a copy.
      codes: the encodings that map its contexts to `Regime.features`.
    """

    name: str
    spec: Spec
    engine: str
    engine_reason = ""
    definition: Mapping[str, Any]
    sources: Mapping[str, bytes]
    codes: Sequence[ContextEncoding] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        precision.wrap_methods(cls, "init", "step", "reset", "regime")

    @abc.abstractmethod
    def init(self, key: jax.Array) -> tuple[Any, jax.Array]:
        """Returns the initial state and the first observation of a seed run."""

    @abc.abstractmethod
    def step(self, state: Any, action: jax.Array) -> tuple[Any, Step]:
        """Applies `action`, and returns the next state and the result."""

    @abc.abstractmethod
    def regime(self, state: Any) -> Regime:
        """Returns the regime of the next step."""

    def reset(self, state: Any) -> tuple[Any, jax.Array]:
        """Ends the episode, and returns the state and the next episode's first observation.

        The schedule of contexts continues. Only the Gymnasium adapter calls this.
        """
        raise UsageError(f"{type(self).__name__} must define reset(state) to end an episode early.")

    def unshifted(self) -> "Environment":
        """Returns the stationary version, with no factor set, for an agent that pretrains on it."""
        raise UsageError(f"{type(self).__name__} must define unshifted() for this pretraining.")

    def list_evaluation_contexts(self, key: jax.Array) -> EvaluationContexts:
        """Returns the evaluation contexts of the seed run that `init(key)` starts.

        They do not depend on the length of the run. The default requires an empty context.
        """
        if names := _list_factor_names(self):
            raise _make_evaluation_error(self, names)
        return EvaluationContexts({}, jnp.ones(1, bool), jnp.zeros(1, bool))

    def count_evaluation_contexts(self, include_held_out: bool = True) -> int:
        """Returns the number of rows of `list_evaluation_contexts`, which all seeds share."""
        if include_held_out:
            shapes = jax.eval_shape(lambda: self.list_evaluation_contexts(jax.random.key(0)))
            return len(shapes.valid)
        return int((~self.list_evaluation_contexts(jax.random.key(0)).held_out).sum())

    def fix_context(self, context: Context) -> "Environment":
        """Returns a copy whose context is always `context`, with the same spec and encodings.

        Args:
          context: one row of `list_evaluation_contexts`. Its values may be traced.
        """
        if names := _list_factor_names(self):
            raise _make_evaluation_error(self, names)
        return self


class _InnerKeyFound(Exception):
    """Stops a wrapper's `init` at the call of `env.init`. Its argument is that call's key."""


class Wrapper(Environment):
    """An environment that forwards every method to `env`. Subclasses override what differs.

    Its spec resets `states`, `reward_range`, `features` and `frames` to their defaults. If the
    wrapper preserves them, set `self.spec = env.spec`.
    """

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.name = f"{env.name}+{type(self).__name__}"
        spec = env.spec
        self.spec = dataclasses.replace(spec, states=(), reward_range=None, features=(), frames=1)
        self.engine, self.engine_reason, self.codes = env.engine, env.engine_reason, env.codes
        self.definition, self.sources = env.definition, env.sources

    def init(self, key: jax.Array) -> tuple[Any, jax.Array]:
        return self.env.init(key)

    def step(self, state: Any, action: jax.Array) -> tuple[Any, Step]:
        self._check_state(state, "step(state, action)")
        return self.env.step(state, action)

    def regime(self, state: Any) -> Regime:
        self._check_state(state, "regime(state)")
        return self.env.regime(state)

    def reset(self, state: Any) -> tuple[Any, jax.Array]:
        # A wrapper that changes the first observation in `init` must also change it here.
        if type(self).init is not Wrapper.init and type(self).reset is Wrapper.reset:
            return super().reset(state)
        self._check_state(state, "reset(state)")
        return self.env.reset(state)

    def unshifted(self) -> Environment:
        return self._replace_env(self.env.unshifted())

    def list_evaluation_contexts(self, key: jax.Array) -> EvaluationContexts:
        self._check_factors()
        return self.env.list_evaluation_contexts(self._get_inner_key(key))

    def count_evaluation_contexts(self, include_held_out: bool = True) -> int:
        if type(self).list_evaluation_contexts is not Wrapper.list_evaluation_contexts:
            return super().count_evaluation_contexts(include_held_out)
        self._check_factors()
        return self.env.count_evaluation_contexts(include_held_out)

    def fix_context(self, context: Context) -> Environment:
        return self._replace_env(self.env.fix_context(context))

    def _replace_env(self, env: Environment) -> "Wrapper":
        wrapper = copy.copy(self)
        wrapper.env = env
        return wrapper

    def _get_inner_key(self, key: jax.Array) -> jax.Array:
        """Returns the key that `init(key)` passes to `env.init`, which selects the contexts."""
        if type(self).init is Wrapper.init:
            return key

        def raise_key(key: jax.Array) -> NoReturn:
            raise _InnerKeyFound(key)

        env = copy.copy(self.env)
        vars(env)["init"] = raise_key
        try:
            with jax.disable_jit():  # A key cannot leave a jitted `init` through an exception.
                self._replace_env(env).init(key)
        except _InnerKeyFound as found:
            return found.args[0]  # type: ignore[no-any-return]
        raise UsageError(
            f"{type(self).__name__}.init does not call self.env.init, so evaluation requires it "
            "to define list_evaluation_contexts(key) and fix_context(context)."
        )

    def _check_factors(self) -> None:
        """Raises UsageError if the wrapper adds context entries that `fix_context` cannot fix."""
        if type(self).regime is Wrapper.regime or type(self).fix_context is not Wrapper.fix_context:
            return
        if names := _list_factor_names(self) - _list_factor_names(self.env):
            raise _make_evaluation_error(self, names)

    def _check_state(self, state: Any, signature: str) -> None:
        """Raises UsageError if an inherited method would pass this wrapper's own state to `env`."""
        if type(self).init is Wrapper.init:
            return
        inner_state, _ = jax.eval_shape(lambda: self.env.init(jax.random.key(0)))
        expected_structure: Any = jax.tree.structure(inner_state)
        if expected_structure != jax.tree.structure(state):
            raise UsageError(
                f"{type(self).__name__}.init returns a state of its own, so the wrapper must "
                f"define {signature} and pass the inner state to self.env, or subclass "
                "nsbench.StatefulWrapper."
            )


def _list_factor_names(env: Environment) -> set[str]:
    regime = jax.eval_shape(lambda: env.regime(env.init(jax.random.key(0))[0]))
    return set(drop_state_entries(regime.context))


def _make_evaluation_error(env: Environment, names: set[str]) -> UsageError:
    return UsageError(
        f"{type(env).__name__} has its own context entry {min(names)!r}, so evaluation requires "
        "it to define list_evaluation_contexts(key) and fix_context(context)."
    )


def unwrap_env(env: Environment) -> Any:
    """Returns the environment inside all the wrappers of `env`."""
    return unwrap_env(env.env) if isinstance(env, Wrapper) else env


WRAPPERS: Registry[type[Wrapper]] = Registry("wrapper")
