"""Records a probe of an environment, on the CPU.

| Rollouts | Start from | Show edits of |
|---|---|---|
| `episodes` | `env.init` | Resets, dynamics, rewards, observations |
| `states` | Random states far from the initial ones | Termination thresholds, clipping, contacts |
| `schedule` | Each new regime, and a geometric grid of steps | Factors, schedules, wrappers |

Rollouts are short, because contact dynamics amplify rounding errors exponentially. Each is repeated
with perturbed actions, and is discarded from the first step on which that changes its values much.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import drop_state_entries
from nsbench.environment import MAX_STEPS, Environment, Regime, Step, Wrapper
from nsbench.probe.hooks import get_probe_hooks
from nsbench.runtime import hardware
from nsbench.runtime.compilation_cache import use_compilation_cache
from nsbench.storage.probe import INTERVAL_COLUMNS, ROLLOUT_COLUMNS, Probe
from nsbench.storage.probe_comparison import compute_errors
from nsbench.utils.control_flow import select_tree
from nsbench.utils.pytrees import remove_weak_types

_EPISODE_COUNT, _EPISODE_STEPS = 32, 32
_LONG_EPISODE_STEPS = 128  # For a task without a physics engine, whose steps are cheap.
_STATE_COUNT = 1024
_BATCH_SIZE = 64  # The maximum number of rollouts in one call of a compiled function.
_EXPENSIVE_DIVISOR = 8  # Rendering and MJX are slow on a CPU, so they get fewer rollouts.
_SCHEDULE_SCALES, _SCHEDULE_STEPS = (0, 0.05, 0.1), 4  # The rollouts from one point of a schedule.
_MAX_REGIMES, _MAX_INSPECTED_CHANGES = 64, 1024
_MIN_SCHEDULE_STEPS = 2**16  # Other seeds can reach a regime earlier than the probe's seed does.
_MAX_CALL_STEPS = 4096  # Bounds the rounding error of float32 sums, and the latency of cancelling.
_PERTURBATIONS = 0, 1e-4, -1e-4  # Far above float32's rounding error.
_MAX_PERTURBED_ERROR = 3e-3


def record_probe(
    env: Environment, steps: int, raise_if_cancelled: Callable[[], None] = lambda: None
) -> Probe:
    """Returns the probe of `env` that covers at least the first `steps` steps of its schedule.

    Args:
      env: the environment, with or without wrappers.
      steps: the length of the run.
      raise_if_cancelled: is called between batches of rollouts, and may raise to abort.
    """
    with (
        hardware.use_standard_numerics("cpu"),
        jax.default_device(hardware.get_cpu()),
        use_compilation_cache(),
    ):
        cpu_env = get_probe_hooks(env).make_cpu_env()
        engine = (cpu_env or env).engine
        env = _replace_inner_env(env, cpu_env) if cpu_env else env
        recorder = _ProbeRecorder(env, raise_if_cancelled)
        divisor = _EXPENSIVE_DIVISOR if env.spec.pixels or engine == "mjx" else 1
        is_cheap = env.engine == "jax" and not env.spec.pixels
        episode_steps = _LONG_EPISODE_STEPS if is_cheap else _EPISODE_STEPS
        episodes = [_Rollout(i, episode_steps, True) for i in range(_EPISODE_COUNT // divisor)]
        states = [_Rollout(i, 1, True, (i % 8 + 1) / 8) for i in range(_STATE_COUNT // divisor)]
        rollouts = {
            "episodes": _mask_unstable(recorder.record_rollouts(episodes)),
            "states": _mask_unstable(recorder.record_rollouts(states)),
        }
        if np.isnan(rollouts["episodes"][:, 0]).mean() > 0.5:
            raise ValueError("its first step is not a continuous function of the key and action")
        intervals = {}
        schedule_envs = [_replace_inner_env(env, x) for x in recorder.hooks.make_schedule_envs()]
        steps = get_probe_steps(env, steps)
        for index, schedule_env in enumerate(schedule_envs or [env]):
            name = f"schedule{index}"
            rollouts[name], intervals[name] = recorder.record_schedule(
                schedule_env, steps, _MAX_REGIMES // divisor
            )
        return Probe(engine, steps, env.spec.pixels, rollouts, intervals)


def get_probe_steps(env: Environment, steps: int) -> int:
    """Returns the `Probe.steps` that `record_probe` gives for a run of `steps` steps."""
    if get_probe_hooks(env).skips_dynamics:
        steps = max(steps, _MIN_SCHEDULE_STEPS)
    return next(step for step in _generate_grid() if step >= steps)


class _Rollout(NamedTuple):
    seed: int  # Determines the actions, and the state where that is drawn.
    step_count: int
    calls_init: bool  # Whether it starts from `env.init`, and not from a given state.
    scale: float = math.nan  # The argument of `ProbeHooks.randomize_state`, or NaN to skip it.


class _ProbeRecorder:
    """The compiled functions of one probe."""

    def __init__(self, env: Environment, raise_if_cancelled: Callable[[], None]) -> None:
        self._env, self._raise_if_cancelled = env, raise_if_cancelled
        self.hooks = get_probe_hooks(env)
        self._run_batch = _jit_for_cpu(self._trace_batch)
        # Taking the initial state from the batch function saves a compilation.
        shapes = jax.eval_shape(lambda: remove_weak_types(env.init(jax.random.key(0))[0]))
        placeholder = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        self._initial_state = self._call_batch([_Rollout(0, 0, True)], placeholder, 0)[1]

    def record_rollouts(self, rollouts: list[_Rollout], states: Sequence[Any] = ()) -> np.ndarray:
        """Returns [perturbations, rollouts, steps, columns].

        Args:
          rollouts: all with the same `step_count`.
          states: the start state for each perturbation, or one for all.
        """
        results, start_states = [], itertools.cycle(states or [self._initial_state])
        # A single step cannot amplify an earlier step's rounding error.
        perturbations = _PERTURBATIONS if rollouts[0].step_count > 1 else _PERTURBATIONS[:1]
        for state, perturbation in zip(start_states, perturbations, strict=False):
            batches = (rollouts[i : i + _BATCH_SIZE] for i in range(0, len(rollouts), _BATCH_SIZE))
            rows = [self._call_batch(batch, state, perturbation)[0] for batch in batches]
            results.append(np.concatenate(rows))
        return np.stack(results)

    def record_schedule(
        self, schedule_env: Environment, steps: int, max_regimes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs `schedule_env` for `steps`, and returns the rollouts and intervals along the way."""
        advance = _jit_for_cpu(functools.partial(_advance_schedule, schedule_env), optimize=True)
        # The real dynamics can be chaotic, so they also run with the perturbed actions.
        perturbations = _PERTURBATIONS if schedule_env is self._env else _PERTURBATIONS[:1]
        actions = [self._draw_actions(0, 1, x)[0] for x in perturbations]
        states = [self._initial_state] * len(actions)
        rollouts: list[np.ndarray] = []
        intervals, sums = [], np.zeros((len(actions), len(INTERVAL_COLUMNS)))
        regimes: set[bytes] = set()
        step = change_count = 0
        for grid_step in itertools.takewhile(lambda x: x <= steps, _generate_grid()):
            while step < grid_step:
                self._raise_if_cancelled()
                max_steps = np.int32(min(grid_step - step, _MAX_CALL_STEPS))
                should_inspect = (
                    len(regimes) < max_regimes and change_count < _MAX_INSPECTED_CHANGES
                )
                outputs = [advance(states[0], actions[0], max_steps, np.bool_(should_inspect))]
                count, changed, context = map(np.asarray, outputs[0][2:])
                for state, action in zip(states[1:], actions[1:], strict=True):
                    outputs.append(advance(state, action, count, np.bool_(False)))
                states = [output[0] for output in outputs]
                sums += np.array([output[1] for output in outputs])
                step, change_count = step + int(count), change_count + int(changed)
                is_new_regime = should_inspect and changed and context.tobytes() not in regimes
                if is_new_regime:
                    regimes.add(context.tobytes())
                if is_new_regime or step == grid_step:
                    scales = enumerate(_SCHEDULE_SCALES, len(_SCHEDULE_SCALES) * len(rollouts))
                    batch = [_Rollout(seed, _SCHEDULE_STEPS, False, x) for seed, x in scales]
                    rollouts.append(self.record_rollouts(batch, states))
                    intervals.append(sums[:, None, None])
                    sums = np.zeros_like(sums)
        return (
            _mask_unstable(np.concatenate(rollouts, axis=1)),
            _mask_unstable(np.concatenate(intervals, axis=1))[:, 0],
        )

    def _call_batch(
        self, rollouts: list[_Rollout], state: Any, perturbation: float
    ) -> tuple[np.ndarray, Any]:
        """Returns [rollouts, steps, columns], and the final state of the last rollout."""
        self._raise_if_cancelled()
        step_count = rollouts[0].step_count
        drawn = np.stack([self._draw_actions(x.seed, step_count, perturbation) for x in rollouts])
        actions = np.zeros((_BATCH_SIZE, _LONG_EPISODE_STEPS, *drawn.shape[2:]), drawn.dtype)
        actions[: len(rollouts), :step_count] = drawn
        table = np.resize(np.array(rollouts, np.float32), (_BATCH_SIZE, len(_Rollout._fields)))
        state, rows = self._run_batch(state, table, actions, np.int32(len(rollouts)))
        return np.asarray(rows)[: len(rollouts), :step_count].copy(), state

    def _trace_batch(
        self, given_state: Any, table: jax.Array, actions: jax.Array, rollout_count: jax.Array
    ) -> Any:
        """Runs the first rows of `table` in sequence, so that the step is traced without `vmap`."""

        def run_rollout(index: jax.Array, carry: Any) -> Any:
            seed, step_count, calls_init, scale = table[index]
            key = jax.random.key(seed.astype(jnp.uint32))
            state, obs = self._env.init(key)
            state = select_tree(calls_init > 0, state, given_state)
            is_unchanged = jnp.isnan(scale)
            random_state = self.hooks.randomize_state(state, key, jnp.nan_to_num(scale))
            state = select_tree(is_unchanged, state, random_state)

            def run_step(step_index: jax.Array, carry: Any) -> Any:
                state, obs, rows = carry
                state, step = remove_weak_types(self._env.step(state, actions[index, step_index]))
                rows = rows.at[index, step_index].set(_summarize_step(obs, step))
                return state, jnp.float32(step.obs), rows

            carry = remove_weak_types(state), jnp.float32(obs), carry[1]
            state, _, rows = jax.lax.fori_loop(0, step_count.astype(jnp.int32), run_step, carry)
            return state, rows

        rows = jnp.zeros((*actions.shape[:2], len(ROLLOUT_COLUMNS)), jnp.float32)
        return jax.lax.fori_loop(0, rollout_count, run_rollout, (given_state, rows))

    def _draw_actions(self, seed: int, count: int, perturbation: float) -> np.ndarray:
        spec = self._env.spec
        actions = _draw_action_scores(seed, count, spec.action_size)
        if spec.discrete:
            return np.asarray(actions.argmax(axis=1), np.int32)
        return np.asarray(actions + perturbation, np.float32)


@functools.lru_cache(_BATCH_SIZE + _STATE_COUNT)
def _draw_action_scores(seed: int, count: int, size: int) -> np.ndarray:
    """Mixes a constant action with noise, in proportions and amplitudes that vary by seed."""
    # NumPy guarantees the stream of `RandomState`, unlike that of `Generator`.
    values = np.random.RandomState(seed).uniform(-1, 1, (count + 1, size))
    weight, amplitude = (0, 0.5, 0.9)[seed % 3], (0.99, 0.99, 0.5, 0.99, 0.1)[seed % 5]
    return np.asarray(amplitude * (weight * values[0] + (1 - weight) * values[1:]))


def _advance_schedule(
    env: Environment, state: Any, action: jax.Array, max_steps: jax.Array, until_change: jax.Array
) -> tuple[Any, ...]:
    """Takes `max_steps` steps, or with `until_change`, stops before the next context change.

    Returns:
      The state, the `INTERVAL_COLUMNS`, the number of steps taken, whether the context changes on
      the next step, and that context without the wrappers' states.
    """

    def should_continue(carry: Any) -> jax.Array:
        state, _, count = carry
        stops = until_change & env.regime(state).changed & (count > 0)
        return jnp.asarray((count < max_steps) & ~stops)

    def run_step(carry: Any) -> Any:
        state, sums, count = carry
        state, step = remove_weak_types(env.step(state, action))
        context = jnp.abs(_project_vector(_flatten_context(step.regime), 1)[0])
        row = 1, step.regime.age == 1, context, step.truncated, step.terminated, step.reward
        return state, sums + jnp.array(row, jnp.float32), count + 1

    carry = state, jnp.zeros(len(INTERVAL_COLUMNS), jnp.float32), jnp.int32(0)
    state, sums, count = jax.lax.while_loop(should_continue, run_step, carry)
    regime = env.regime(state)
    return state, sums, count, regime.changed, _flatten_tree(drop_state_entries(regime.context))


def _summarize_step(obs: jax.Array, step: Step) -> jax.Array:
    """Returns the `ROLLOUT_COLUMNS`."""
    regime = step.regime
    scalars = step.terminated, step.truncated, step.reward, step.diagnostics.get("regret", 0)
    columns = (
        _project_vector(_flatten_context(regime), 1),
        _project_vector(_flatten_tree([regime.features, dict(regime.hint)]), 1),
        _project_vector(obs, 1),
        _project_vector(step.next_obs, 3),
        jnp.array(scalars, jnp.float32),
    )
    return jnp.concatenate(columns)


def _flatten_context(regime: Regime) -> jax.Array:
    return _flatten_tree(dict(regime.context))


def _flatten_tree(tree: Any) -> jax.Array:
    """Returns the leaves as one vector. An infinite entry of a context means "not set"."""
    leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    vector = jnp.concatenate([jnp.zeros(0), *leaves], dtype=jnp.float32)
    return jnp.where(jnp.isinf(vector), -math.e, vector)


def _project_vector(values: jax.Array, count: int) -> jax.Array:
    """Returns `count` fixed projections. The compression keeps large entries from hiding others."""
    weights = np.random.RandomState(0).normal(size=(count, values.size)).astype(np.float32)
    values = jnp.float32(values).ravel()
    return jnp.sum(weights * values * jax.lax.rsqrt(jnp.abs(values) + 1), axis=1)


def _mask_unstable(rollouts: np.ndarray) -> np.ndarray:
    """Returns the unperturbed rollouts, with NaN from the first step that a perturbation moves."""
    rollouts = rollouts.astype(np.float32)
    values = rollouts[0]
    errors = np.stack([compute_errors(values, perturbed) for perturbed in rollouts])
    is_stable = (errors <= _MAX_PERTURBED_ERROR).all(axis=(0, -1))
    return np.where(np.logical_and.accumulate(is_stable, axis=1)[..., None], values, np.nan)


def _generate_grid() -> Iterator[int]:
    """Yields two steps per doubling, up to `MAX_STEPS`."""
    steps = (multiple << shift for shift in itertools.count() for multiple in (2, 3))
    yield from itertools.takewhile(lambda step: step < MAX_STEPS, steps)
    yield MAX_STEPS


def _replace_inner_env(env: Environment, inner_env: Environment) -> Environment:
    if not isinstance(env, Wrapper):
        return inner_env
    wrapper = copy.copy(env)
    wrapper.env = _replace_inner_env(env.env, inner_env)
    return wrapper


def _jit_for_cpu(function: Callable[..., Any], optimize: bool = False) -> Any:
    return jax.jit(
        lambda *arguments: remove_weak_types(function(*arguments)),
        compiler_options=hardware.get_compiler_options("cpu", optimize),
    )
