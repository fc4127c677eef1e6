"""Contract tests for user-defined components. The built-in components pass them too.

Each function runs `steps` steps, and raises an AssertionError that names the violation.
"""

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nsbench
from nsbench.agent import Agent, make_agent
from nsbench.context_encoding import Context
from nsbench.environment import Diagnostics, Environment, Step, unwrap_env
from nsbench.errors import UsageError
from nsbench.runtime.fingerprint import compute_fingerprint
from nsbench.runtime.stream import Stream
from nsbench.settings import override_settings
from nsbench.utils import pytrees

Name = str | os.PathLike[str]
_CHANGE_STEP = 10  # The step on which `check_factor` sets the factor.
_TRACE_ID, _trace_ids = jax.make_user_context(), itertools.count()  # A key of JAX's trace cache.


class ContractError(AssertionError):
    """A component violates its contract."""


def check_env(env: Environment | Name, steps: int = 1000) -> None:
    """Checks shapes, finite values, episode flags and purity under random actions."""
    _check_rollout(_make_env(env), steps)


def check_task(name: str, steps: int = 1000, **changes: Any) -> None:
    """Runs `check_env` on `make_env(name, **changes)`, and checks that actions have an effect."""
    with _prefix_errors(f"the task {name}: "):
        actual, run_rollout = _check_rollout(_make_env(name, **changes), steps)
        if _is_close(actual, run_rollout(0.0)[1]):
            raise ContractError("its actions change neither an observation nor a reward.")


def check_factor(name: str, task: str, steps: int = 1000) -> None:
    """Checks the factor `name`, which may be `factor.part`, on `task`.

    The neutral value must have no effect. At least one end of the range must have an effect, and
    both ends must keep the task finite.
    """
    with _prefix_errors(f"the factor {name} on {task}: "):
        env = _make_env(task, regimes=[{}])
        binding = nsbench.Knob(env.task, name)
        extremes, params = _get_extreme_values(binding), copy.deepcopy(env.default_params)
        binding.apply(params, jnp.float32(extremes[-1]))
        for key, default in env.default_params.items():
            if not np.array_equal(params.get(key), default, equal_nan=True):
                raise ContractError(
                    f"it changes params[{key!r}] in place, so its effects would accumulate. "
                    "Return a new dict."
                )

        def run_with_value(value: np.ndarray) -> Step:
            regimes = [{"duration": _CHANGE_STEP}, {name: value}]
            with _prefix_errors(f"at {value.tolist()}: "):
                return _check_rollout(_make_env(task, regimes=regimes, order="once"), steps)[0]

        # Rounding may differ from the stationary task's, and the difference grows with time.
        neutral = run_with_value(binding.neutral)
        if not _is_close(neutral, _make_rollout_fn(env, steps)(1.0)[1], 1e-3, _CHANGE_STEP):
            value = binding.neutral.tolist()
            raise ContractError(f"the neutral value {value} does not leave the task as it is.")
        rollouts = [run_with_value(value) for value in extremes]
        if all(_is_close(rollout, neutral) for rollout in rollouts):
            raise ContractError(
                f"it does nothing: in {steps:,} steps, neither end of its range changed an "
                "observation or a reward. Check that the task reads the parameter that it sets."
            )


def check_schedule(task: str, factor: str, steps: int = 1000, **entry: Any) -> None:
    """Checks that the values of the schedule `factor = { entry }` change and remain valid.

    An example is `check_schedule("hopper", "mass", sine=[0.5, 2], period=100)`.
    """
    with _prefix_errors(f"the schedule of {factor}: "):
        env = _make_env(task, context={factor: entry})
        timeline, key = env.timeline, jax.random.key(0)
        for schedule, _ in timeline.schedules:
            state = jax.eval_shape(schedule.init, key)
            pytrees.check_same_shapes(state, jax.eval_shape(schedule.step, state))

        def take_tick(state: Any, episode: jax.Array) -> tuple[Any, Any]:
            ended = jnp.array(entry.get("clock") == "episodes")
            return timeline.advance_clock(state, episode, ended), timeline.context(state)

        scan = jax.jit(lambda: jax.lax.scan(take_tick, timeline.init(key), jnp.arange(steps)))
        contexts = jax.device_get(scan()[1])
        for binding in timeline.bindings:
            for tick, value in enumerate(contexts[binding.name]):
                with _prefix_errors(f"on tick {tick}: "):
                    # Uses the shortest decimal, because float32 rounds the ends of a range.
                    binding.parse(value.astype(str).astype(float).tolist())
        if all((values == values[0]).all() for values in contexts.values()):
            raise ContractError(f"it does nothing: no value changes in {steps:,} ticks.")
        _check_rollout(env, steps)


def check_wrapper(name: str, env: Name = "point-goal", steps: int = 1000, **options: Any) -> None:
    """Runs `check_env` with the wrapper `name`, and checks that it changes or reports a value.

    Each factor that the wrapper declares must have an effect at one end of its range, and must keep
    the environment finite at both ends.
    """
    with _prefix_errors(f"the wrapper {name}: "):
        wrappers = [{"name": name, **options}]
        wrapped_env = _make_env(env, wrappers=wrappers)
        if factors := unwrap_env(wrapped_env).task.wrapper_factors:
            changes = {f"context.{key}": factor.default for key, factor in factors.items()}
            _check_wrapper_factors(_make_env(env, wrappers=wrappers, **changes), steps)
        wrapped = _check_rollout(wrapped_env, steps)[0]
        # A wrapper's factor may have no effect at its default.
        if not factors and _is_equal(wrapped, _make_rollout_fn(_make_env(env), steps)(1.0)[1]):
            raise ContractError(f"it does nothing: {steps:,} steps of {env} are as without it.")


def check_agent(
    agent: Agent | str, env: Environment | Name = "point-goal", steps: int = 1000, **settings: Any
) -> None:
    """Checks an agent's shapes, action range, finite values and purity.

    `settings` apply only if `agent` is a name.
    """
    env = _make_env(env)
    agent = make_agent(agent, env, **settings) if isinstance(agent, str) else agent
    with _prefix_errors(f"the agent {agent.name}: "):
        _check_stream(agent, env, steps)


def check_filter(
    name: str, env: Environment | Name = "point-goal", steps: int = 1000, **settings: Any
) -> None:
    """Runs `check_agent` on random actions with the filter `name`, and checks that z changes."""
    env, agent_class = _make_env(env), nsbench.context(nsbench.AGENTS["random"])
    overrides = {"filter": name} | {f"filter.{key}": value for key, value in settings.items()}
    with _prefix_errors(f"the filter {name}: "):
        agent = agent_class(env.spec, override_settings(agent_class.defaults, overrides))
        z = _check_stream(agent, env, steps)["belief"]
        if (z == z[0]).all():
            raise ContractError(f"it does nothing: its z never changes in {steps:,} steps.")


def _make_env(env: Environment | Name, **changes: Any) -> Any:
    return env if isinstance(env, Environment) else nsbench.make_env(env, seeds=1, **changes)


def _get_extreme_values(binding: Any) -> list[np.ndarray]:
    """Returns the ends of a factor's range. An infinite end is replaced by the neutral value ±1."""
    if binding.factor.permutation:
        return [binding.neutral[::-1]]
    neutral, ends = np.nan_to_num(binding.neutral, posinf=0), (binding.low, binding.high)
    return [np.array(end if np.isfinite(end) else neutral + np.sign(end), float) for end in ends]


def _check_wrapper_factors(env: Environment, steps: int) -> None:
    """Checks the factors of the wrappers of `env`, whose context has them at their defaults."""
    base, run_rollout = unwrap_env(env), _make_rollout_fn(env, steps)
    context = base.timeline.context(base.timeline.init(jax.random.key(0)))

    def run_with_entries(entries: Context) -> Step:
        nans, step, _ = run_rollout(1.0, context | entries)
        _check_finite_steps(nans, step)
        return step._replace(regime=None)  # type: ignore[no-any-return]

    at_default = run_with_entries({})
    for name in base.task.wrapper_factors:
        rollouts = []
        for value in _get_extreme_values(nsbench.Knob(base.task, name)):
            with _prefix_errors(f"at {name} = {value}: "):
                rollouts.append(run_with_entries({name: jnp.float32(value)}))
        if all(_is_equal(rollout, at_default) for rollout in rollouts):
            raise ContractError(
                f"its factor {name} does nothing: in {steps:,} steps, neither end of its range "
                "changed an observation, a reward or a diagnostic."
            )


def _make_rollout_fn(env: Environment, steps: int) -> Callable[..., Any]:
    """Returns a function of the scale of random actions, and optionally of a fixed context.

    It returns three stacked pytrees: the NaN flags of the state, the `Step`, and `env.regime`
    before each step.
    """
    spec = env.spec

    @jax.jit
    def run_rollout(key: jax.Array, scale: float, context: Context | None) -> Any:
        stepped_env = env if context is None else env.fix_context(context)

        def take_step(state: Any, action: jax.Array) -> tuple[Any, Any]:
            next_state, step = stepped_env.step(state, action)
            pytrees.check_same_shapes(state, next_state)
            return next_state, (_flag_nans(next_state), step, stepped_env.regime(state))

        actions = scale * jax.random.uniform(key, (steps, spec.action_size), minval=-1)
        if spec.discrete:
            actions = jnp.int32(scale * jax.random.randint(key, (steps,), 0, spec.action_size))
        state, obs = stepped_env.init(key)
        if obs.shape != spec.obs_shape:
            raise ContractError(f"init returns obs of shape {obs.shape}, not {spec.obs_shape}.")
        return jax.lax.scan(take_step, state, actions)[1]

    return lambda scale, context=None: jax.device_get(
        run_rollout(jax.random.key(0), scale, context)
    )


def _check_rollout(env: Environment, steps: int) -> tuple[Step, Callable[[float], Any]]:
    """Checks `env`, and returns its stacked steps and the function that produced them."""
    with _prefix_errors(""):
        run_rollout = _make_rollout_fn(env, steps)
        nans, step, regimes = run_rollout(1.0)
    for field in ("obs", "next_obs", "reward", "terminated", "truncated", "diverged"):
        expected = env.spec.obs_shape if field.endswith("obs") else ()
        if (shape := getattr(step, field).shape[1:]) != expected:
            raise ContractError(f"step.{field} has shape {shape}, and must have {expected}.")
    _check_finite_steps(nans, step)
    _reject_steps(step.terminated & step.truncated, "an episode is both terminated and truncated")
    differs = (step.obs != step.next_obs).reshape(steps, -1).any(axis=1)
    ended = step.terminated | step.truncated
    _reject_steps(differs & ~ended, "obs differs from next_obs although no episode ended,")
    if not _is_equal(regimes, step.regime):
        raise ContractError("regime(state) is not the regime of the next step.")
    action = jnp.int32(0) if env.spec.discrete else jnp.zeros(env.spec.action_size)
    _check_pure(lambda key: env.step(env.init(key)[0], action))
    return step, run_rollout


def _check_stream(agent: Agent, env: Environment, steps: int) -> Diagnostics:
    """Checks `agent`, and returns its stacked diagnostics."""
    stream, key = Stream(env, agent), jax.random.key(0)

    def take_step(state: Any, t: jax.Array) -> tuple[Any, Any]:
        next_state, record = stream.step(state, t)
        pytrees.check_same_shapes({"agent": state.agent}, {"agent": next_state.agent})
        return next_state, (_flag_nans(next_state.agent), record)

    def init_state(key: jax.Array, settings: Any) -> Any:
        return stream.init(key, jax.tree.map(jnp.asarray, agent.init(key, settings)))

    scan = jax.jit(lambda *x: jax.lax.scan(take_step, init_state(*x), jnp.arange(steps))[1])
    nans, record = jax.device_get(scan(key, agent.settings))
    action = record.transition.action
    _check_finite(nans, {"action": action, "diagnostic": record.diagnostics})
    if env.spec.discrete:  # The environment would truncate a fraction without an error.
        _reject_steps(action != action.astype(int), "a discrete action is not an integer")
    low, high = (0, env.spec.action_size - 1) if env.spec.discrete else (-1, 1)
    _reject_steps((action < low) | (action > high), f"an action is not in [{low}, {high}]")
    _check_pure(lambda key: stream.step(init_state(key, agent.settings), jnp.int32(0)))
    frozen_state = state = agent.state_like()
    with contextlib.suppress(UsageError):  # An agent need not support freezing.
        frozen_state = jax.eval_shape(agent.keep_learned, state, state)
    with _prefix_errors("keep_learned: "):
        pytrees.check_same_shapes(state, frozen_state)
    return record.diagnostics


def _check_pure(function: Callable[[jax.Array], Any]) -> None:
    """Rejects Python side effects, such as NumPy's random numbers, which a trace makes constant."""
    first = jax.make_jaxpr(function)(jax.random.key(0))
    with _TRACE_ID(next(_trace_ids)):
        second = jax.make_jaxpr(function)(jax.random.key(0))
    if compute_fingerprint(first) != compute_fingerprint(second):
        raise ContractError(
            "two traces of it compute different values. Draw from the key with jax.random, and "
            "store every value that changes in the state."
        )


def _flag_nans(state: Any) -> dict[str, jax.Array]:
    """Returns whether each field has a NaN. An infinity is valid, as in a running minimum."""
    return {
        name or "itself": jnp.isnan(leaf).any()
        for name, leaf in pytrees.get_named_leaves(state).items()
        if jax.dtypes.issubdtype(jnp.asarray(leaf).dtype, jnp.floating)
    }


def _check_finite_steps(state_flags: dict[str, np.ndarray], step: Step) -> None:
    _reject_steps(np.asarray(step.diverged), "a value is not finite, or the simulation diverges,")
    _check_finite(state_flags, {"step": step._replace(regime=step.regime.features)})  # type: ignore[arg-type]


def _check_finite(state_flags: dict[str, np.ndarray], outputs: Any) -> None:
    """Checks the stacked results of `_flag_nans`, and a pytree of arrays [steps, ...]."""
    for name, has_nan in state_flags.items():
        _reject_steps(has_nan, f"the state's field {name} is not finite")
    for name, values in pytrees.get_named_leaves(outputs).items():
        _reject_steps(~np.isfinite(values), f"{name} is not finite")


def _reject_steps(is_invalid: np.ndarray, message: str) -> None:
    """Raises ContractError for the first step with a true entry in `is_invalid` [steps, ...]."""
    if is_invalid.any():
        raise ContractError(f"{message} on step {np.nonzero(is_invalid)[0][0]}.")


def _is_close(a: Step, b: Step, tolerance: float = 0, steps: int | None = None) -> bool:
    """Returns whether the first `steps` observations and rewards of two rollouts agree."""
    pairs = (a.next_obs, b.next_obs), (a.reward, b.reward)
    return all(np.allclose(x[:steps], y[:steps], tolerance, tolerance) for x, y in pairs)


def _is_equal(a: Any, b: Any) -> bool:
    a, b = pytrees.get_named_leaves(a), pytrees.get_named_leaves(b)
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


@contextlib.contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    """Prepends `prefix` to a ContractError, and converts a UsageError into one."""
    try:
        yield
    except (ContractError, UsageError) as error:
        raise ContractError(f"{prefix}{error}") from None
