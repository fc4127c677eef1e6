"""Runs the runtime's own online phase with actions that come from outside of JAX."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agent import Agent, Transition
from nsbench.environment import Diagnostics, Environment, Regime, Spec, Step
from nsbench.recording.record_buffer import Blocks, RecordLayout
from nsbench.runtime.stream import Stream, StreamState

RECORD = "record"
"""The only diagnostic of a `RecordedEnv`: the int32 vector that `RecordedEnv.make_blocks` reads."""


class ExternalAgent(Agent):
    """Represents an external agent in a job. Its state is the action that it takes next."""

    def __init__(self, spec: Spec, name: str, privileges: Collection[str]) -> None:
        super().__init__(spec)
        self.name, self.privileges = name, frozenset(privileges)

    def init(self, key: jax.Array, settings: Any) -> None:
        return None

    def act(self, state: jax.Array, obs: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return state, state

    def update(self, state: Any, transition: Transition, key: jax.Array) -> tuple[Any, Diagnostics]:
        return state, {}


class _ExternalStream(Stream):
    """Returns each transition in `Record.extras`, since a record omits images and features."""

    def update_agent(
        self, agent_state: Any, transition: Transition, key: jax.Array
    ) -> tuple[Any, Diagnostics, Transition]:
        return agent_state, {}, transition


class RecordedEnv:
    """Has the functions of `env`, and adds to each step the record that `nsbench.run` would make.

    Args:
      env: the environment.
      action: the shape and dtype of an action.

    Attributes:
      layout: the layout of the result of `make_blocks`.
    """

    def __init__(self, env: Environment, action: jax.ShapeDtypeStruct) -> None:
        self._env = env
        self._stream = _ExternalStream(env, ExternalAgent(env.spec, "external", ["regime"]))

        def record_first_step(action: jax.Array) -> Any:
            return self._step_stream(self.init(jax.random.key(0))[0], action)[2]

        record = jax.eval_shape(record_first_step, action)
        self.layout = RecordLayout(record, self._stream.mark_trace_only(record), 1)
        self._column_counts = [x.shape[1] for x in jax.eval_shape(self.layout.allocate_buffers)]

    def init(self, key: jax.Array) -> tuple[StreamState, jax.Array]:
        state = self._stream.init(key, None)
        return state, state.obs

    def step(self, state: StreamState, action: jax.Array) -> tuple[StreamState, Step]:
        state, step, record = self._step_stream(state, action)
        buffers = [jnp.zeros((1, count, 1), jnp.int32) for count in self._column_counts]
        buffers = self.layout.write_step(buffers, record, jnp.int32(0))
        has_failed = jnp.int32(jnp.isnan(state.action))
        row = jnp.concatenate([x.ravel() for x in (*buffers, has_failed)])
        return state, step._replace(diagnostics={RECORD: row})

    def regime(self, state: StreamState) -> Regime:
        return self._env.regime(state.env)

    def reset(self, state: StreamState) -> tuple[StreamState, jax.Array]:
        env_state, obs = self._env.reset(state.env)
        return state._replace(env=env_state, obs=obs), obs

    def make_blocks(self, rows: Sequence[np.ndarray]) -> tuple[Blocks, int]:
        """Returns the records `rows` as blocks, and the steps before any non-finite action."""
        *buffers, has_failed = np.split(np.array(rows), np.cumsum(self._column_counts), axis=1)
        blocks: Any = [[buffer[..., None]] for buffer in buffers]
        return blocks, len(rows) - int(has_failed.sum())

    def _step_stream(self, state: StreamState, action: jax.Array) -> tuple[StreamState, Step, Any]:
        """Returns the next state, the step, and its record as a batch of one."""
        # The step index only selects the agent's keys.
        state, record = self._stream.step(state._replace(agent=action), jnp.int32(0))
        transition = record.extras
        step = Step(
            obs=state.obs,
            next_obs=transition.next_obs,
            reward=transition.reward,
            terminated=transition.terminated,
            truncated=transition.truncated,
            diverged=record.diverged,
            regime=transition.regime,
            diagnostics={},
        )
        record = jax.tree.map(lambda x: jnp.asarray(x)[None], record._replace(extras=None))
        return state._replace(agent=None), step, record
