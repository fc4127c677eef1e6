"""Runs a deployed agent in memory, and records what a video shows."""

import re
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agent import Agent
from nsbench.environment import Environment
from nsbench.errors import UsageError
from nsbench.experiments.videos.camera import VideoCamera
from nsbench.runtime import hardware
from nsbench.runtime.compilation import CompiledFunction
from nsbench.runtime.job import make_job
from nsbench.runtime.stream import Stream, StreamState
from nsbench.utils import pytrees

_CHUNK_STEPS = 50  # A compiled call cannot be interrupted, and holds its scratch memory.
# Optimization doubles the compile time. It is faster in total if steps × state size exceeds this.
_OPTIMIZE_ABOVE_BYTES = 2**33


class Rollout(NamedTuple):
    """NumPy arrays with one row per step. Row t shows the state before step t."""

    reward: Any
    context: dict[str, Any]
    beliefs: list[Any]  # The diagnostics `belief`, or `belief_0`, `belief_1` and so on.
    alarm: Any
    obs: Any  # None if there is a `scene_state`.
    scene_state: Any  # A `SceneState`, or None if the environment cannot be rendered.


class RolloutRecorder:
    """Takes the same steps as `nsbench.run` for an agent from `nsbench.deploy`.

    Attributes:
      row_shapes: the shapes and types of one row of the rollout.
    """

    def __init__(
        self, env: Environment, agent: Agent, seed: int, steps: int, camera: VideoCamera | None
    ) -> None:
        self._job = make_job(env, agent, [seed], steps)
        assert self._job.source
        self._stream, self._camera = Stream(env, agent), camera
        self._device = hardware.select_devices(env.engine, None if env.spec.pixels else 1)[0]

        stored = jax.tree.map(lambda rows: rows[0], self._job.source.read_states([seed]))
        self._inputs = np.uint32(seed), jax.tree.map(np.float32, agent.settings), stored
        optimize = env.spec.pixels or steps * pytrees.count_bytes(stored) > _OPTIMIZE_ABOVE_BYTES
        platform = self._device.platform
        self._init = CompiledFunction(self._init_state, platform, False, *self._inputs)
        state = self._init.shapes
        self._chunk = CompiledFunction(self._run_chunk, platform, optimize, state, np.int32(0))
        self.row_shapes: Rollout = pytrees.remove_batch_axis(self._chunk.shapes[1][0])

    def record_steps(self) -> Rollout:
        """Returns `steps` rows, or those before the first action that is not finite."""
        state, chunks, step_count = self._init(self._device, *self._inputs), [], 0
        for first_step in range(0, self._job.steps, _CHUNK_STEPS):
            state, outputs = self._chunk(self._device, state, np.int32(first_step))
            rows, is_finite = jax.device_get(outputs)
            chunks.append(rows)
            step_count = min(step_count + int(is_finite.sum()), self._job.steps)
            if not is_finite.all():
                break
        if step_count < self._job.steps:
            message = f"the action of {self._job.agent.name} is not finite at step {step_count}"
            if step_count == 0:
                raise UsageError(f"{message}.")
            warnings.warn(f"{message}, so the video ends there.", stacklevel=3)
        return jax.tree.map(lambda *rows: np.concatenate(rows)[:step_count], *chunks)

    def _init_state(self, seed: jax.Array, settings: Any, stored_state: Any) -> StreamState:
        agent_state = self._job.init_agent(seed, settings, stored_state)
        key = self._job.make_seed_key(seed)
        return pytrees.remove_weak_types(self._stream.init(key, agent_state))

    def _run_chunk(self, state: StreamState, first_step: jax.Array) -> Any:
        return jax.lax.scan(self._take_step, state, first_step + jnp.arange(_CHUNK_STEPS))

    def _take_step(self, state: StreamState, t: jax.Array) -> tuple[StreamState, Any]:
        next_state, record = pytrees.remove_weak_types(self._stream.step(state, t))
        pytrees.check_same_shapes(state, next_state)
        transition, diagnostics = record.transition, record.diagnostics
        assert transition.regime
        row = Rollout(
            reward=transition.reward,
            context=dict(transition.regime.context),
            beliefs=[x for name, x in diagnostics.items() if re.fullmatch(r"belief(_\d+)?", name)],
            alarm=diagnostics.get("alarm", False),
            obs=None if self._camera else transition.obs,
            scene_state=self._camera.get_scene_state(state.env) if self._camera else None,
        )
        return next_state, (row, jnp.isfinite(next_state.action))  # Once false, it remains false.
