"""A task with all of its factors as data, so that one compiled step serves all of its tests."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fast_keys import make_fast_key

from nsbench.envs.factors.base import FACTORS
from nsbench.envs.factors.binding import Knob, get_task_parts, list_task_factors
from nsbench.envs.lsmdp import LSMDP
from nsbench.envs.schedules.base import Schedule
from nsbench.envs.schedules.timeline import ClockedSchedule, Timeline
from nsbench.envs.task import TASKS, is_set

BATCH_SIZE = 8
_CHUNK_STEPS = 20


class SwitchState(NamedTuple):
    context: dict
    next_context: dict
    remaining_steps: jax.Array


class SwitchSchedule(Schedule):
    """One change, whose time and contexts are in the state."""

    codes = ()

    def __init__(self, neutral_context):
        self.neutral_context = neutral_context

    def init(self, key):
        context = jax.tree.map(jnp.float32, self.neutral_context)
        return SwitchState(context, context, jnp.int32(0))

    def step(self, state):
        select = functools.partial(jnp.where, state.remaining_steps == 1)
        context = jax.tree.map(select, state.next_context, state.context)
        return SwitchState(context, state.next_context, state.remaining_steps - 1)

    def context(self, state):
        return state.context


class TaskHarness:
    """Runs BATCH_SIZE copies of a task.

    Attributes:
      factors: the names of the task's factors.
      part_factors: by factor, the name of its binding to the last of its parts.
      bindings: the bindings of `factors` and `part_factors` by name.
    """

    def __init__(self, name, engine):
        self.name, self.engine = name, engine
        self.task = TASKS[name](engine)
        self.factors, self.part_factors = list_task_factors(self.task), {}
        for factor in self.factors:
            kind = FACTORS[factor].parts
            if kind and (parts := get_task_parts(self.task)[kind].indices):
                self.part_factors[factor] = f"{factor}.{list(parts)[-1]}"
        names = [*self.factors, *self.part_factors.values()]
        self.bindings = {name: Knob(self.task, name) for name in names}
        schedule = SwitchSchedule({name: x.neutral for name, x in self.bindings.items()})
        timeline = Timeline(self.task, [ClockedSchedule(schedule)])
        self.env = LSMDP(name, self.task, timeline, self.task.spec.horizon)

        # `env.init` and `env.step` both call these two, and `jit` makes them share one trace.
        self.env.compute_params = jax.jit(self.env.compute_params)
        reset = self.task.reset
        jitted_reset = jax.jit(lambda changed, key: reset(self.env.default_params | changed, key))
        self.task.reset = lambda params, key: jitted_reset(_select_changed(params), key)

        self._init = jax.jit(jax.vmap(self._init_seed))
        self._set_state = jax.jit(jax.vmap(self._set_robot_state))
        self._run_chunk = jax.jit(self._run_step_loop)

    def init(self, contexts=(), next_contexts=(), change_step=0, seeds=(0,) * BATCH_SIZE):
        """Returns the initial state and observations. An omitted factor is neutral."""
        switch = SwitchState(
            self._stack_contexts(contexts),
            self._stack_contexts(next_contexts),
            np.full(BATCH_SIZE, change_step, np.int32),
        )
        return self._init(np.int32(seeds), switch)

    def get_params(self, context):
        """Returns the parameters that `context` sets, as NumPy arrays."""
        return {name: np.asarray(x)[0] for name, x in self.init([context])[0].params.items()}

    def set_state(self, state, qpos, qvel):
        """Returns `state` with the robots at `qpos` and `qvel`, and their observations."""
        task_state, obs = self._set_state(state.params, qpos, qvel)
        return state._replace(task=task_state), obs

    def sample_actions(self, step_count, is_shared=True):
        """Returns [step_count, BATCH_SIZE, ...]. If `is_shared`, all copies act equally."""
        spec, rng = self.task.spec, np.random.default_rng(0)
        if spec.discrete:
            return np.full((step_count, BATCH_SIZE), min(2, spec.action_size - 1), np.int32)
        actions = rng.uniform(-1, 1, (step_count, 1 if is_shared else BATCH_SIZE, spec.action_size))
        return np.broadcast_to(np.float32(actions), (step_count, BATCH_SIZE, spec.action_size))

    def run_steps(self, state, actions):
        """Returns the final state, and the steps as NumPy arrays [BATCH_SIZE, steps, ...]."""
        chunks = []
        for chunk in split_list(actions, _CHUNK_STEPS):
            padded = np.resize(chunk, (_CHUNK_STEPS, *chunk.shape[1:]))
            state, steps = self._run_chunk(state, padded, len(chunk))
            chunks.append(steps)
        steps = concatenate_trees(chunks)
        return state, jax.tree.map(lambda x: x[: len(actions)].swapaxes(0, 1), steps)

    def run_random_steps(self, state, step_count):
        return self.run_steps(state, self.sample_actions(step_count))

    def _stack_contexts(self, contexts):
        contexts = [*contexts, *[{}] * (BATCH_SIZE - len(contexts))]
        return {
            name: np.float32([context.get(name, binding.neutral) for context in contexts])
            for name, binding in self.bindings.items()
        }

    def _init_seed(self, seed, switch):
        state, obs = self.env.init(make_fast_key(seed))
        timeline = state.timeline._replace(schedules=(switch,))
        return state._replace(
            timeline=timeline, params=self.env.compute_params(switch.context)
        ), obs

    def _set_robot_state(self, params, qpos, qvel):
        return self.task.set_state(self.env.default_params | params, qpos, qvel)

    def _run_step_loop(self, state, actions, step_count):
        """`step_count` is traced, so one program serves rollouts of any length."""
        step_batch = jax.vmap(self.env.step)

        def record_step(index, carry):
            state, step = step_batch(carry[0], actions[index])
            step = step._replace(regime=None)
            return state, jax.tree.map(lambda x, y: x.at[index].set(y), carry[1], step)

        shapes = jax.eval_shape(step_batch, state, actions[0])[1]._replace(regime=None)
        buffers = jax.tree.map(lambda x: jnp.zeros((_CHUNK_STEPS, *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(0, step_count, record_step, (state, buffers))


def _select_changed(params):
    return {name: value for name, value in params.items() if is_set(value)}


def concatenate_trees(trees):
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def split_list(items, size=BATCH_SIZE):
    return [items[i : i + size] for i in range(0, len(items), size)]
