"""Adapts an environment with gymnax's interface as a task. It does not import gymnax."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from nsbench.environment import Spec
from nsbench.envs.factors.base import factor
from nsbench.envs.task import TASKS, Outcome, Params, Task, is_set
from nsbench.errors import UsageError
from nsbench.utils.pytrees import remove_weak_types

_TIME_LIMIT = "max_steps_in_episode"
_MAX_INTEGER = 2**24  # A context is float32.


def register_gymnax(
    name: str, env: Any, params: Any = None, *, derive: Callable[[Any], Any] | None = None
) -> None:
    """Registers a gymnax environment as the task `name`.

    Each scalar field of `params` other than the time limit becomes the factor `<name>_<field>`.
    Observations are flattened, and continuous actions are scaled from [-1, 1] to their bounds.

    Args:
      name: the task's name, for `make_env` and for scenario files.
      env: an environment without gymnax's wrappers, with `reset_env` and `step_env`.
      params: its parameters. The default is `env.default_params`.
      derive: maps parameters to parameters whose dependent fields are recomputed, such as a total
        mass. It is applied after the factors.

    Raises:
      UsageError: if `name` is taken, or the environment is not supported.
    """
    if not isinstance(name, str) or not name or "." in name:
        raise UsageError(f"name must be a string without a dot, got {name!r}.")
    # A gymnax wrapper forwards `step_env` as an instance attribute, which would bypass it.
    if not hasattr(type(env), "step_env"):
        raise UsageError(f"env must be a gymnax environment without wrappers, got {env!r}.")
    params = env.default_params if params is None else params
    if not dataclasses.is_dataclass(params) or not hasattr(params, _TIME_LIMIT):
        raise UsageError(f"params must be a dataclass with {_TIME_LIMIT}, got {params!r}.")
    action_space = env.action_space(params)
    is_bounded = hasattr(action_space, "low") and all(
        np.isfinite(bound).all() for bound in (action_space.low, action_space.high)
    )
    if not (is_bounded or hasattr(action_space, "n")):
        raise UsageError(
            f"the action space of {name} must be Discrete, or a Box with finite bounds."
        )
    field_names = {
        f"{name}_{field.name}": field.name
        for field in dataclasses.fields(params)
        if field.name != _TIME_LIMIT and _is_number(getattr(params, field.name))
    }
    attributes = {
        "__doc__": f"The gymnax environment {type(env).__name__}.",
        "__module__": __name__,
        "env": env,
        "env_params": params,
        "derive": staticmethod(derive or (lambda params: params)),
        "field_names": field_names,
    }
    TASKS.register(name)(type(type(env).__name__, (GymnaxTask,), attributes))
    for factor_name, field_name in field_names.items():
        _register_factor(factor_name, params, field_name)


class GymnaxTask(Task):
    """Calls `reset_env` and `step_env`, so gymnax's time limit and automatic reset do not apply.

    Attributes:
      env: the gymnax environment.
      env_params: its default parameters.
      derive: recomputes the parameters that depend on others.
      field_names: the field of `env_params` that each factor sets, by the factor's name.
    """

    env: ClassVar[Any]
    env_params: ClassVar[Any]
    derive: ClassVar[Any]
    field_names: ClassVar[dict[str, str]]

    def __init__(self, engine: str, options: Any = None) -> None:
        super().__init__(engine, options)
        defaults = self.env_params
        self.params = {k: np.float32(getattr(defaults, x)) for k, x in self.field_names.items()}
        self._action_space = space = self.env.action_space(defaults)
        self._state_count = getattr(self.env.observation_space(defaults), "n", None)
        _, obs = jax.eval_shape(lambda: self.reset(self.params, jax.random.key(0)))
        is_discrete = hasattr(space, "n")
        action_size = int(space.n if is_discrete else np.prod(space.shape))
        self.spec = Spec(obs.shape, action_size, int(getattr(defaults, _TIME_LIMIT)), is_discrete)

    def check_factor(self, name: str, indices: list[int], value: np.ndarray) -> None:
        if name in self.field_names and name not in self._effective_factors:
            raise UsageError(
                f"{name} has no effect, since neither step_env nor reset_env reads "
                f"{self.field_names[name]} as an array. Use derive for fields that depend on it."
            )

    def reset(self, params: Params, key: jax.Array) -> tuple[Any, jax.Array]:
        obs, state = self.env.reset_env(key, self._make_env_params(params))
        return remove_weak_types(state), self._flatten_obs(obs)

    def step(
        self, params: Params, state: Any, action: jax.Array, key: jax.Array
    ) -> tuple[Any, Outcome]:
        if not self.spec.discrete:
            low, high = self._action_space.low, self._action_space.high
            action = (high + low) / 2 + action.reshape(self._action_space.shape) * (high - low) / 2
        env_params = self._make_env_params(params)
        obs, next_state, reward, terminated, _ = self.env.step_env(key, state, action, env_params)

        def is_done(time_limit: jax.Array) -> jax.Array:
            limited = dataclasses.replace(env_params, **{_TIME_LIMIT: time_limit})
            return self.env.step_env(key, state, action, limited)[3]

        # Before gymnax 1.0 the flag includes the time limit, which is a truncation.
        if _depends_on_input(is_done, np.int32(0)):
            terminated = is_done(jnp.int32(np.iinfo(np.int32).max))
        reward, terminated = jnp.float32(reward).reshape(()), jnp.reshape(terminated, ())
        return remove_weak_types(next_state), Outcome(self._flatten_obs(obs), reward, terminated)

    @functools.cached_property
    def _effective_factors(self) -> set[str]:
        shape = () if self.spec.discrete else (self.spec.action_size,)

        def take_first_step(name: str, value: jax.Array) -> Any:
            params, key = self.params | {name: value}, jax.random.key(0)
            action = jnp.zeros(shape, jnp.int32 if self.spec.discrete else jnp.float32)
            state, obs = self.reset(params, key)
            return obs, self.step(params, state, action, key)

        return {
            name
            for name in self.field_names
            if _depends_on_input(functools.partial(take_first_step, name), self.params[name])
        }

    def _make_env_params(self, params: Params) -> Any:
        changes = {}
        for name, field in self.field_names.items():
            if is_set(value := params[name]):
                is_integer = _is_integer_field(self.env_params, field)
                changes[field] = value.astype(jnp.int32) if is_integer else value
        return self.derive(dataclasses.replace(self.env_params, **changes))

    def _flatten_obs(self, obs: Any) -> jax.Array:
        if self._state_count:
            obs = jax.nn.one_hot(obs, self._state_count)
        return jnp.concatenate([jnp.float32(x).ravel() for x in jax.tree.leaves(obs)])


def _register_factor(name: str, env_params: Any, field_name: str) -> None:
    def set_field(params: Params, value: jax.Array) -> Params:
        return params | {name: value}

    set_field.__doc__ = f"Sets the gymnax parameter {field_name}."
    is_integer = _is_integer_field(env_params, field_name)
    limit = _MAX_INTEGER if is_integer else np.inf
    default = float(getattr(env_params, field_name))
    factor(name, neutral=default, low=-limit, high=limit, whole=is_integer)(set_field)


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return is_scalar and np.asarray(value).dtype.kind in "iuf"


def _is_integer_field(params: Any, name: str) -> bool:
    """Returns whether the field's value is an integer, and its annotation is not `float`."""
    annotation = next(field.type for field in dataclasses.fields(params) if field.name == name)
    is_float = annotation in (float, "float")
    return not is_float and np.asarray(getattr(params, name)).dtype.kind in "iu"


def _depends_on_input(function: Callable[[jax.Array], Any], value: np.generic) -> bool:
    """Returns whether `function` can be traced, and its result is computed from its argument."""
    try:
        jaxpr = jax.make_jaxpr(function)(value).jaxpr
    except TypeError:  # It needs a concrete value, as for a shape.
        return False
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]
