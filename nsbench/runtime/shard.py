"""A shard: a fixed batch of seed runs that is compiled, stepped and saved together."""

import copy
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nsbench.environment import EvaluationContexts
from nsbench.phase import Pretraining
from nsbench.recording.record_buffer import Blocks
from nsbench.recording.recorder import PretrainingRecorder, Recorder, RecorderOptions
from nsbench.recording.stream_recorder import AGE_BLOCK_STEPS, StreamRecorder
from nsbench.runtime.job import Job, SeedRunKey
from nsbench.runtime.program import Program, Stage
from nsbench.utils import pytrees
from nsbench.utils.control_flow import select_tree
from nsbench.utils.task_queue import TaskQueue

_CHUNK_SECONDS = 1.0

_select_seeds = jax.jit(jax.vmap(select_tree))


class Shard:
    """Steps its seeds through all phases, one chunk at a time. No result depends on the chunks.

    Attributes:
      position: the number of steps taken, over all phases.
      failures: for each seed, None, or the phase, the step and the field of the first non-finite
        value. A failed seed keeps its last finite state, and the others continue.
      timed: the number of timed steps of the stream, and their seconds. It excludes compilation.
      recording: runs the recorder. If it has a thread, use the recorder only from its tasks.
      checkpoint_positions: the positions at which a chunk must end, so that they can be saved.
    """

    def __init__(
        self,
        program: Program,
        seed_keys: Sequence[SeedRunKey],
        device: Any,
        recording: TaskQueue | None = None,
        checkpoint_positions: Sequence[int] = (),
    ) -> None:
        self.program, self.seed_keys, self.device = program, seed_keys, device
        self.position, source = 0, program.job.source
        self.failures = [source.get_failure(key.seed) if source else None for key in seed_keys]
        self.recording = recording or TaskQueue()
        self.checkpoint_positions = checkpoint_positions
        self.state: Any = None
        self._evaluation_contexts: EvaluationContexts | None = None
        self.timed = np.zeros(2)
        self._set_stage(program.stages[0])

    def _set_stage(self, stage: Stage) -> None:
        self.stage, self._chunk_steps = stage, 1
        self._failure_bound = 0  # The end position of a discarded chunk with a non-finite value.
        # A field that starts with an infinity, such as a running minimum, may hold one later.
        self._initially_infinite = np.zeros(len(stage.finite_check.fields), bool)
        self.recorder = _make_recorder(self.program, stage, self.seed_keys)

    @property
    def done(self) -> bool:
        return self.position >= self.program.length

    def run_chunk(self) -> None:
        """Runs one chunk, and any evaluation that is due, so that no save separates the two.

        The call after a stage's last chunk discards that stage's recorder.
        """
        if self.state is None or self.position == self.stage.stop:
            self._start_next_stage()
            self._evaluate_if_due()
        active = self._get_active_mask()
        if not active.any():
            self.position = self._get_next_save_position()
            return

        stride = self.stage.phase.stride
        first = (self.position - self.stage.start) // stride
        steps, start_time = self._choose_chunk_steps(first), time.perf_counter()
        state, blocks, has_nan, has_inf = self._call_chunk(first, steps)
        seconds = time.perf_counter() - start_time

        is_invalid = (has_nan | (has_inf & ~self._initially_infinite))[: len(active)]
        failing = is_invalid.any(axis=1) & active
        if failing.any() and steps > 1:
            self._failure_bound = self.position + steps * stride
            return
        self._record_failures(is_invalid, first * stride)
        active &= ~failing
        if not active.all():
            padded_active = np.pad(active, (0, self.program.width - len(active)), mode="edge")
            state = _select_seeds(padded_active, state, self.state)

        self.recording.submit(self.recorder.add_chunk, first, steps, blocks, active)
        self.state, self.position = state, self.position + steps * stride
        self._chunk_steps = min(math.ceil(steps * _CHUNK_SECONDS / seconds), 8 * self._chunk_steps)
        # The first chunk, which may compile, is a single step.
        if isinstance(self.recorder, StreamRecorder) and active.any() and steps > 1:
            self.timed += steps, time.perf_counter() - start_time
        self._evaluate_if_due()

    def copy_progress(self) -> "Shard":
        """Returns a copy that later calls of `run_chunk` do not change. It shares the recorder."""
        shard = copy.copy(self)
        shard.failures, shard.timed = list(self.failures), self.timed.copy()
        return shard

    def get_status(self) -> dict[str, Any]:
        """Returns the position, the timing and the status of each seed, as JSON data."""
        step_counts = diverged = np.zeros(len(self.seed_keys), int)
        if isinstance(self.recorder, StreamRecorder):
            step_counts, diverged = self.recorder.step_counts, self.recorder.diverged
        seed_runs = [
            {"steps": int(steps), "diverged": int(count), "failure": failure}
            for steps, count, failure in zip(step_counts, diverged, self.failures, strict=True)
        ]
        return {"position": self.position, "lives": seed_runs, "timed": self.timed.tolist()}

    def get_checkpoint(self) -> dict[str, dict[str, Any]]:
        """Returns the checkpoint, which excludes the recorder's buffered rows.

        Later chunks do not change it. The state remains on the device until it is written.
        """
        host = self.recorder.get_state() | {"born_infinite": self._initially_infinite}
        host = {name: array.copy() for name, array in host.items() if array.size}
        return {"state": self.state, "host": host}

    def restore_checkpoint(self, status: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> None:
        """Resumes from stored results of `get_status` and `get_checkpoint`."""
        self.position, self.timed[:] = status["position"], status["timed"]
        self.failures = [seed_run["failure"] for seed_run in status["lives"]]
        self._set_stage(next(stage for stage in self.program.stages if self.position <= stage.stop))
        self.state = pytrees.from_arrays(checkpoint["state"], self.stage.init.shapes)
        self._initially_infinite[:] = checkpoint["host"].get("born_infinite", False)
        self.recorder.set_state(checkpoint["host"])

    def _get_active_mask(self) -> np.ndarray:
        return np.array([failure is None for failure in self.failures])

    def _get_next_save_position(self) -> int:
        return min([self.stage.stop, *(x for x in self.checkpoint_positions if x > self.position)])

    def _evaluate_if_due(self) -> None:
        """Evaluates at step 0 of the stream, at multiples of `eval_every` and at the last step."""
        evaluator, eval_every = self.program.evaluator, self.program.job.eval_every
        if not (evaluator and eval_every and isinstance(self.recorder, StreamRecorder)):
            return
        step, active = self.position - self.stage.start, self._get_active_mask()
        is_periodic = step % eval_every == 0
        if not (active.any() and (is_periodic or self.done)):
            return
        seeds, contexts = self.program.get_seeds(self.seed_keys), self._evaluation_contexts
        if contexts is None:
            contexts = jax.device_get(evaluator.list_contexts(self.device, seeds))
            self._evaluation_contexts = contexts
        result = evaluator.evaluate(self.device, seeds, self.state.agent, contexts.context)
        arguments = step, is_periodic, contexts, jax.device_get(result), active
        self.recording.submit(self.recorder.add_evaluation, *arguments)

    def _call_chunk(self, first: int, steps: int) -> tuple[Any, Blocks, np.ndarray, np.ndarray]:
        """Returns the next state, the record blocks, and the results of `find_non_finite`."""
        outputs = self.stage.chunk(self.device, self.state, np.int32(first), np.int32(steps))
        state, blocks, flags = jax.block_until_ready(outputs)
        return state, blocks, *self.stage.finite_check.find_non_finite(flags)

    def _choose_chunk_steps(self, first: int) -> int:
        stride = self.stage.phase.stride
        remaining = (self._get_next_save_position() - self.position) // stride
        remaining = min(remaining, AGE_BLOCK_STEPS - first % AGE_BLOCK_STEPS)
        if (eval_every := self.program.job.eval_every) and self.stage is self.program.stages[-1]:
            remaining = min(remaining, eval_every - first % eval_every)
        # An agent's cost per step can rise 100-fold early in a phase, and a chunk cannot be
        # interrupted. So its length grows with `first`.
        steps = min(self._chunk_steps, self.stage.layout.capacity, remaining, 64 + first // 16)
        if self.position < self._failure_bound:
            # Each bisection step advances or lowers the bound, even if a rerun is not identical.
            return min(steps, max((self._failure_bound - self.position) // stride // 2, 1))
        return steps

    def _start_next_stage(self) -> None:
        seeds, settings, stored_states = self.program.get_inputs(self.seed_keys)
        if self.state is None:
            agents = self.program.init_agents(self.device, seeds, settings, stored_states)
        else:
            agents = self.state.agent
            self._set_stage(self.program.stages[self.program.stages.index(self.stage) + 1])
        self.state = self.stage.init(self.device, seeds, agents)
        _, _, has_nan, has_inf = self._call_chunk(0, 0)
        self._initially_infinite[:] = has_inf.any(axis=0)
        self._record_failures(has_nan[: len(self.seed_keys)], 0)

    def _record_failures(self, is_invalid: np.ndarray, step: int) -> None:
        """Fails each seed that has a field set in `is_invalid` [seeds, fields]."""
        for index in np.flatnonzero(is_invalid.any(axis=1)):
            field = self.stage.finite_check.fields[is_invalid[index].argmax()]
            failure = {"phase": self.stage.phase.name, "step": step, "field": field}
            self.failures[index] = self.failures[index] or failure


def trace_program(job: Job, width: int, platform: str) -> Program:
    """Traces `job` and validates the names of its diagnostics, without compiling anything."""
    program = Program(job, width, platform)
    for stage in program.stages:
        _make_recorder(program, stage, job.seed_keys[:1])
    return program


def _make_recorder(program: Program, stage: Stage, keys: Sequence[SeedRunKey]) -> Recorder:
    job, evaluator = program.job, program.evaluator
    options = RecorderOptions(job.env.name, job.agent.name, job.bin_steps, job.trace_window, keys)
    recorder: Recorder = StreamRecorder(options, stage.layout)
    if isinstance(stage.phase, Pretraining):
        recorder = PretrainingRecorder(options, stage.layout, stage.phase)
    # An empty chunk creates the columns, and raises UsageError if two have the same name.
    recorder.add_chunk(0, 0, (), np.ones(len(keys), bool))
    if evaluator and isinstance(recorder, StreamRecorder):
        shapes = evaluator.list_contexts.shapes, evaluator.evaluate.shapes
        contexts, result = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        recorder.add_evaluation(0, True, contexts, result, np.zeros(len(keys), bool))
    return recorder
