"""The base class of wrappers that have a state, scheduled factors or both."""

import abc
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nsbench.context_encoding import (
    STATE_PREFIX,
    Context,
    ContextEncoding,
    encode_context,
    get_encoded_size,
    make_scaled_encoding,
    make_uniform_encoding,
)
from nsbench.environment import Environment, Regime, Step, Wrapper, unwrap_env
from nsbench.envs.factors.base import WrapperFactor
from nsbench.envs.lsmdp import LSMDP, find_env_state
from nsbench.errors import UsageError
from nsbench.utils import pytrees
from nsbench.utils.control_flow import apply_if, select_tree
from nsbench.utils.random_keys import KEY_OFFSET

_WRAPPER_KEY = KEY_OFFSET + 128  # Above the other values that are folded into a seed's key.


class WrapperState(NamedTuple):
    env: Any
    wrapper: Any  # The state that the hooks receive.


class _DerivesSpec(abc.ABCMeta):
    """Completes the spec after a subclass's `__init__`, whose attributes the hooks may read."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        wrapper = super().__call__(*args, **kwargs)
        wrapper._derive_spec()
        return wrapper

    @property
    def __signature__(cls) -> inspect.Signature:
        """The registry validates options against `__init__`, which `__call__` would hide."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class StatefulWrapper(Wrapper, metaclass=_DerivesSpec):
    """A wrapper that is defined by optional hooks, which receive only its own state.

    A step calls `transform_action`, the inner step, `transform_step` and `transform_obs`, and then
    `reset_state` if the episode has ended. In each hook, `factors` has the current value of every
    declared factor. The spec's shapes and the context's encodings are derived from the hooks.

    Attributes:
      factors: by name, the scalar factors that a scenario can schedule if it lists this wrapper.
      context_ranges: (low, high) for entries of `get_context`. An oracle receives such an entry
        standardized as if it were uniform in that range, and any other entry unscaled.
    """

    factors: ClassVar[Mapping[str, WrapperFactor]] = {}
    context_ranges: Mapping[str, tuple[ArrayLike, ArrayLike]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, factor in cls.factors.items():
            if not (name.isidentifier() and isinstance(factor, WrapperFactor)):
                raise UsageError(
                    f"{cls.__name__}.factors must map identifiers to nsbench.WrapperFactor, got "
                    f"{name!r}: {factor!r}."
                )

    def init_state(self, key: jax.Array) -> Any:
        """Returns the wrapper's state at the start of a run. `key` is the wrapper's own."""
        return None

    def transform_action(
        self, state: Any, action: jax.Array, factors: Context
    ) -> tuple[Any, jax.Array]:
        """Returns the state and the inner environment's action. `action` is already clipped."""
        return state, action

    def transform_step(self, state: Any, step: Step, factors: Context) -> tuple[Any, Step]:
        """Returns the state and the step. Setting `terminated` or `truncated` ends the episode."""
        return state, step

    def transform_obs(self, state: Any, obs: jax.Array, factors: Context) -> jax.Array:
        """Returns the agent's observation, which may have a different shape from `obs`."""
        return obs

    def reset_state(self, state: Any) -> Any:
        """Returns the state at the start of the next episode. By default, it persists."""
        return state

    def get_context(self, state: Any) -> Context:
        """Returns the scalars and vectors that are added to the true context as `state.NAME`."""
        return {}

    def init(self, key: jax.Array) -> tuple[WrapperState, jax.Array]:
        env_state, obs = self.env.init(key)
        wrapper_key = jax.random.fold_in(key, _WRAPPER_KEY + _count_stateful_wrappers(self.env))
        state = WrapperState(env_state, pytrees.remove_weak_types(self.init_state(wrapper_key)))
        return state, self._get_first_obs(state, obs)

    def step(self, state: WrapperState, action: jax.Array) -> tuple[WrapperState, Step]:
        factors, action = self._get_factor_values(state.env), self.spec.clip_action(action)
        result: Any = self.transform_action(state.wrapper, action, factors)
        wrapper_state, action = self._check_pair("transform_action", result)
        env_state, inner_step = self.env.step(state.env, action)
        result = self.transform_step(wrapper_state, inner_step, factors)
        wrapper_state, step = self._check_pair("transform_step", result)
        # A hook that maps over the whole step, as in `lax.cond`, also replaces `diverged`.
        if step.obs is not inner_step.obs and step.diverged is inner_step.diverged:
            raise UsageError(
                f"{type(self).__name__}.transform_step must not set step.obs. Change observations "
                "in transform_obs, which also receives the first one of each episode."
            )
        next_obs = jnp.float32(self.transform_obs(wrapper_state, step.next_obs, factors))

        terminated = jnp.asarray(step.terminated, bool) & ~step.diverged
        truncated = (jnp.asarray(step.truncated, bool) | step.diverged) & ~terminated
        inner_done, obs = inner_step.terminated | inner_step.truncated, inner_step.obs
        done = inner_done | terminated | truncated
        if (
            step.terminated is not inner_step.terminated
            or step.truncated is not inner_step.truncated
        ):
            env_state, obs = apply_if(
                done & ~inner_done, lambda x: self.env.reset(x[0]), (env_state, obs)
            )

        # The values of a diverged step are invalid, so they must not enter the state.
        wrapper_state = self._check_shapes(state.wrapper, wrapper_state)
        wrapper_state = select_tree(step.diverged, state.wrapper, wrapper_state)
        reset_state = self._check_shapes(state.wrapper, self.reset_state(wrapper_state))
        next_state = WrapperState(env_state, select_tree(done, reset_state, wrapper_state))
        obs = jnp.where(done, self._get_first_obs(next_state, obs), next_obs)
        return next_state, step._replace(
            obs=obs,
            next_obs=jnp.where(step.diverged, obs, next_obs),
            reward=jnp.where(step.diverged, 0, jnp.float32(step.reward)),
            terminated=terminated,
            truncated=done & ~terminated,
            regime=self._extend_regime(inner_step.regime, state.wrapper),
        )

    def regime(self, state: WrapperState) -> Regime:
        return self._extend_regime(self.env.regime(state.env), state.wrapper)

    def reset(self, state: WrapperState) -> tuple[WrapperState, jax.Array]:
        env_state, obs = self.env.reset(state.env)
        wrapper_state = self._check_shapes(state.wrapper, self.reset_state(state.wrapper))
        state = WrapperState(env_state, wrapper_state)
        return state, self._get_first_obs(state, obs)

    def _derive_spec(self) -> None:
        """Sets the observation's shape, and appends the state's entries to the context's sizes."""
        if self.factors != type(self).factors:  # A scenario reads them before it builds a wrapper.
            raise UsageError(f"{type(self).__name__}.factors must be a class attribute.")

        def get_outputs() -> tuple[Any, ...]:
            state, obs = self.init(jax.random.key(0))
            inner_context = self.env.regime(state.env).context
            return obs, self._get_state_entries(state.wrapper), inner_context

        obs, entries, inner_context = jax.eval_shape(get_outputs)
        label = type(self).__name__
        if shared := entries.keys() & inner_context.keys():
            raise UsageError(f"{label} adds {min(shared)} to the context, which has it already.")
        if unknown := {STATE_PREFIX + name for name in self.context_ranges} - entries.keys():
            name = min(unknown).removeprefix(STATE_PREFIX)
            raise UsageError(f"{label}.context_ranges has {name!r}, which get_context omits.")
        self._state_codes = [self._make_encoding(name, x.shape) for name, x in entries.items()]
        self.codes, size = [*self.codes, *self._state_codes], get_encoded_size(self._state_codes)
        keeps_obs = type(self).transform_obs is StatefulWrapper.transform_obs
        self.spec = dataclasses.replace(
            self.spec,
            obs_shape=obs.shape,
            frames=self.env.spec.frames if keeps_obs else self.spec.frames,
            context_size=self.spec.context_size + size,
            hint_size=self.spec.hint_size + size,
        )

    def _make_encoding(self, name: str, shape: tuple[int, ...]) -> ContextEncoding:
        if (bounds := self.context_ranges.get(name.removeprefix(STATE_PREFIX))) is None:
            return make_scaled_encoding([name], np.zeros(shape), 1)
        low, high = (np.broadcast_to(x, shape) for x in bounds)
        return make_uniform_encoding([name], low, high)

    def _get_state_entries(self, wrapper_state: Any) -> Context:
        context = self.get_context(wrapper_state)
        if not isinstance(context, Mapping):
            raise UsageError(f"{type(self).__name__}.get_context must return a dict of arrays.")
        return {STATE_PREFIX + name: jnp.asarray(x, jnp.float32) for name, x in context.items()}

    def _extend_regime(self, regime: Regime, wrapper_state: Any) -> Regime:
        entries = self._get_state_entries(wrapper_state)
        features = jnp.concatenate([regime.features, encode_context(self._state_codes, entries)])
        return regime._replace(context={**regime.context, **entries}, features=features)

    def _get_factor_values(self, env_state: Any) -> Context:
        """Returns each factor's value on the next step, with jitter, or else its default."""
        if not self.factors:
            return {}
        if isinstance(base := unwrap_env(self.env), LSMDP):
            context = base.timeline.get_applied_context(find_env_state(env_state).timeline)
        else:
            context = self.env.regime(env_state).context
        return {name: jnp.float32(context.get(name, x.default)) for name, x in self.factors.items()}

    def _get_first_obs(self, state: WrapperState, obs: jax.Array) -> jax.Array:
        factors = self._get_factor_values(state.env)
        return jnp.float32(self.transform_obs(state.wrapper, obs, factors))

    def _check_pair(self, hook: str, result: Any) -> tuple[Any, Any]:
        if type(result) is not tuple or len(result) != 2:
            second = hook.removeprefix("transform_")
            raise UsageError(f"{type(self).__name__}.{hook} must return (state, {second}).")
        return result

    def _check_shapes(self, old_state: Any, new_state: Any) -> Any:
        """Returns `new_state` as arrays, which must have the shapes and dtypes of `old_state`."""
        new_state, label = pytrees.remove_weak_types(new_state), type(self).__name__
        pytrees.check_same_shapes({label: old_state}, {label: new_state})
        return new_state


def _count_stateful_wrappers(env: Environment) -> int:
    if not isinstance(env, Wrapper):
        return 0
    return isinstance(env, StatefulWrapper) + _count_stateful_wrappers(env.env)
