"""The compiled functions of a job. This module adds `vmap`, the loop over steps and `jit`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agent import DeferredUpdate
from nsbench.phase import Phase, Pretraining
from nsbench.recording.record_buffer import RecordLayout
from nsbench.runtime import hardware
from nsbench.runtime.compilation import CompiledFunction, TracedFunction
from nsbench.runtime.evaluation import Evaluator
from nsbench.runtime.fingerprint import compute_fingerprint, trace_first_step
from nsbench.runtime.finite_check import FiniteCheck
from nsbench.runtime.job import Job, SeedRunKey
from nsbench.runtime.operation_sizes import get_max_operation_size
from nsbench.runtime.stream import Stream
from nsbench.utils import pytrees
from nsbench.utils.control_flow import map_seeds
from nsbench.utils.pytrees import remove_batch_axis, remove_weak_types
from nsbench.utils.random_keys import PRETRAINING_KEY


class _Carry(NamedTuple):
    """The state of the loop over the steps of a chunk."""

    state: Any
    buffers: list[jax.Array]
    flags: jax.Array  # [batch_size, step_size] The sum of the flags of `FiniteCheck.take_step`.


class Stage:
    """One phase, batched over the seeds of a shard.

    Args:
      job: supplies the seeds' keys, and the length of the stream.
      phase: a pretraining phase, or the stream.
      start: the position at which the phase begins. A position counts the steps of all phases.
      inputs: the shapes [batch_size, ...] of the seeds and of the agent states.
      platform: the platform that will run the stage.
      deferred_update: is applied between steps to the field `agent` of the phase's state.

    Attributes:
      stop: the position at which the phase ends.
      init: maps (seeds, agent states) to the state.
      chunk: maps (state, first step, step count) to the state, the record blocks and the flags for
        `finite_check`.
      record: the shapes [batch_size, ...] of one step's record.
      layout: reads the record blocks, and limits the number of steps in a chunk.
      seed_jaxprs: the jaxprs of one seed, which do not depend on the batch size.
    """

    def __init__(
        self,
        job: Job,
        phase: Phase,
        start: int,
        inputs: tuple[np.ndarray, Any],
        platform: str,
        deferred_update: DeferredUpdate | None = None,
    ) -> None:
        steps = phase.steps if isinstance(phase, Pretraining) else job.steps
        self.phase, self.start, self.stop = phase, start, start + steps * phase.stride
        self._job, self._batch_size = job, len(inputs[0])
        init = TracedFunction(self._init_state, platform, *remove_batch_axis(inputs))
        # A pretraining phase initializes networks, which `map_seeds` makes safe on a CPU.
        batched = map_seeds(init, platform) if isinstance(phase, Pretraining) else jax.vmap(init)
        self.init = CompiledFunction(batched, platform, False, *inputs)
        state, count = self.init.shapes, jax.ShapeDtypeStruct((), jnp.int32)
        seed_state = remove_batch_axis(state)
        step = TracedFunction(self._take_checked_step, platform, seed_state, count)
        self._output_structure = step.output_structure
        self.seed_jaxprs = [init.jaxpr, step.jaxpr]
        if deferred_update:
            apply = TracedFunction(deferred_update.apply, platform, seed_state.agent)
            self.seed_jaxprs.append(apply.jaxpr)
            deferred_update = deferred_update._replace(apply=apply)
        self._deferred_update = deferred_update
        self._step = jax.jit(jax.vmap(self._take_flagged_step, in_axes=(0, None)))
        with hardware.use_standard_numerics(platform):
            self.finite_check = FiniteCheck(phase, step.jaxpr, seed_state)
            self.record = self._step.eval_shape(state, count)[1]
        trace_only = phase.mark_trace_only(self.record)
        self.layout = RecordLayout(self.record, trace_only, self._batch_size)
        size = self._batch_size * get_max_operation_size(step.jaxpr)
        self.chunk = CompiledFunction(
            self._run_chunk, platform, True, state, count, count, operation_size=size
        )

    def _init_state(self, seed: jax.Array, agent_state: Any) -> Any:
        key = self._job.make_seed_key(seed)
        if isinstance(self.phase, Pretraining):
            key = jax.random.fold_in(jax.random.fold_in(key, PRETRAINING_KEY), self.start)
        return remove_weak_types(self.phase.init(key, agent_state))

    def _take_checked_step(self, state: Any, t: jax.Array) -> tuple[Any, Any]:
        next_state, record = remove_weak_types(self.phase.step(state, t))
        pytrees.check_same_shapes(state, next_state)
        return next_state, record

    def _take_flagged_step(self, state: Any, t: jax.Array) -> tuple[Any, Any, jax.Array]:
        outputs, flags = self.finite_check.take_step(state, t)
        state, record = self._output_structure.unflatten(outputs)
        return state, record, flags

    def _take_recorded_step(self, first: jax.Array, i: jax.Array, carry: _Carry) -> _Carry:
        state, record, flags = self._step(carry.state, first + i)
        return _Carry(state, self.layout.write_step(carry.buffers, record, i), carry.flags + flags)

    def _run_chunk(self, state: Any, first: jax.Array, steps: jax.Array) -> tuple[Any, Any, Any]:
        # `steps` is traced, so that one executable serves chunks of any length.
        take_step = functools.partial(self._take_recorded_step, first)
        step_flags = jnp.zeros((self._batch_size, self.finite_check.step_size))
        carry = _Carry(state, self.layout.allocate_buffers(), step_flags)
        if update := self._deferred_update:
            carry, state_flags = self._run_with_deferred_update(update, steps, take_step, carry)
        else:
            carry = jax.lax.fori_loop(0, steps, take_step, carry)
            state_flags = jax.vmap(self.finite_check.flag_state)(carry.state)
        # A chunk of one step is judged by its state alone, which makes the check exact.
        flags = jnp.concatenate([state_flags, jnp.where(steps > 1, carry.flags, 0)], axis=1)
        return carry.state, self.layout.split_buffers(carry.buffers), flags

    def _run_with_deferred_update(
        self, update: DeferredUpdate, steps: jax.Array, take_step: Callable, carry: _Carry
    ) -> tuple[_Carry, jax.Array]:
        """Returns the final carry, and the state's flags from before and after each update."""
        flag_state = jax.vmap(self.finite_check.flag_state)

        def can_step(loop: tuple[jax.Array, _Carry]) -> jax.Array:
            i, carry = loop
            return (i < steps) & ~jax.vmap(update.is_pending)(carry.state.agent).any()

        def run_interval(loop: tuple[jax.Array, _Carry, jax.Array]) -> Any:
            i, carry, flags = loop
            agents = remove_weak_types(jax.vmap(update.apply)(carry.state.agent))
            carry = carry._replace(state=carry.state._replace(agent=agents))
            flags += flag_state(carry.state)
            start = jnp.maximum(i, 0), carry
            i, carry = jax.lax.while_loop(can_step, lambda x: (x[0] + 1, take_step(*x)), start)
            return i, carry, flags + flag_state(carry.state)

        # The index starts at -1, so that a chunk of 0 steps flags the state too.
        start = jnp.int32(-1), carry, jnp.zeros((self._batch_size, self.finite_check.state_size))
        return jax.lax.while_loop(lambda loop: loop[0] < steps, run_interval, start)[1:]


class Program:
    """A job, traced for shards of `width` seeds. Tracing detects errors in an agent's shapes.

    Attributes:
      init_agents: maps the result of `get_inputs` to the initial agent states.
      stages: the phases in order. The last is the stream.
      evaluator: None unless the job has `eval_every`. It affects neither of the two hashes.
      length: the final position of a shard.
      pretraining_steps: the environment steps that an agent has learned from before the stream.
      agent_bytes: the size of one seed's agent state.
      fingerprint: a hash of what all functions compute, and of the names of the stored fields.
      code: a hash of what one seed computes, which does not depend on `width`.
    """

    def __init__(self, job: Job, width: int, platform: str) -> None:
        self.job, self.width, self.platform = job, width, platform
        inputs = self.get_inputs(job.seed_keys[:1])
        init = TracedFunction(job.init_agent, platform, *remove_batch_axis(inputs))
        self.init_agents = CompiledFunction(map_seeds(init, platform), platform, False, *inputs)
        self.pretraining_steps = job.source.pretraining_steps if job.source else 0
        self.stages: list[Stage] = []
        start, seeds, agents = 0, inputs[0], self.init_agents.shapes
        for phase in job.agent.pretraining(job.env):
            self.stages.append(Stage(job, phase, start, (seeds, agents), platform))
            start, agents = self.stages[-1].stop, self.stages[-1].init.shapes.agent
            self.pretraining_steps += phase.env_steps
        update = job.agent.get_deferred_update()
        stream = Stream(job.env, update.inner_agent if update else job.agent)
        self.stages.append(Stage(job, stream, start, (seeds, agents), platform, update))
        self.evaluator = Evaluator(job, (seeds, agents), platform) if job.eval_every else None
        self.length, self.agent_bytes = self.stages[-1].stop, pytrees.count_bytes(agents) // width

        names, jaxprs = [], [self.init_agents.jaxpr]
        for stage in self.stages:
            # With the names of format 1, renaming a field does not prevent a run from resuming.
            names.append([*pytrees.get_format_1_names((stage.init.shapes, stage.record)).values()])
            jaxprs += [stage.init.jaxpr, stage.chunk.jaxpr]
        self.fingerprint = compute_fingerprint(start, names, *jaxprs)
        self.code = compute_fingerprint(start, init.jaxpr, [x.seed_jaxprs for x in self.stages])

    @property
    def env_code(self) -> str:
        """A hash of what the environment alone computes, which does not depend on the agent."""
        return compute_fingerprint(trace_first_step(self.job.env, self.platform))

    def get_inputs(self, seed_keys: Sequence[SeedRunKey]) -> tuple[np.ndarray, Any, Any]:
        """Returns the seeds, settings and stored states [width, ...] of one shard.

        A shard with fewer than `width` seeds is padded with its last one.
        """
        trials = [self.job.trials[key.trial] for key in self._pad_keys(seed_keys)]
        settings = jax.tree.map(lambda *values: np.array(values, np.float32), *trials)
        seeds = self.get_seeds(seed_keys)
        stored_states = self.job.source.read_states(seeds.tolist()) if self.job.source else None
        return seeds, settings, stored_states

    def get_seeds(self, seed_keys: Sequence[SeedRunKey]) -> np.ndarray:
        """Returns [width] the padded seeds of one shard."""
        return np.array([key.seed for key in self._pad_keys(seed_keys)], np.uint32)

    def _pad_keys(self, seed_keys: Sequence[SeedRunKey]) -> list[SeedRunKey]:
        return [seed_keys[min(i, len(seed_keys) - 1)] for i in range(self.width)]
