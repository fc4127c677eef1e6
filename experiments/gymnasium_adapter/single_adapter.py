"""One environment as a `gymnasium.Env`."""

import copy
from typing import Any

import gymnasium
import numpy as np

from nsbench.environment import Environment
from nsbench.errors import UsageError
from nsbench.experiments.gymnasium_adapter.compiled_env import CompiledEnv, NextInput
from nsbench.experiments.gymnasium_adapter.external_run import ExternalRun
from nsbench.experiments.gymnasium_adapter.info import InfoBuilder
from nsbench.experiments.gymnasium_adapter.recorded_env import RECORD
from nsbench.experiments.gymnasium_adapter.recording import Recording
from nsbench.runtime.job import MAX_SEED
from nsbench.utils.validation import require_integer

MAX_RESET_SEED = 2**32 - 1


class SingleAdapter(gymnasium.Env[Any, Any]):
    """Steps one seed of `compiled`, and records it as part of `run` unless that is None."""

    def __init__(
        self, compiled: CompiledEnv, render_mode: str | None, run: ExternalRun | None = None
    ) -> None:
        self._compiled, self.render_mode = compiled, render_mode
        self.metadata = compiled.make_metadata(render_mode)
        self.observation_space, self.action_space = compiled.make_spaces()
        self._recording = run and Recording(run)
        self._info_builder = InfoBuilder(run.privileges if run else None)
        self._state: bytes | None = None
        self._episode_start: NextInput | None = None  # It is None after an episode's first step.
        # From an episode's last step until `reset`, the state before that step.
        self._final_state: bytes | None = None

    @property
    def env(self) -> Environment:
        return self._compiled.env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed = require_integer("seed", seed, 0, MAX_RESET_SEED)
        if self._recording:
            self._recording.check_reset(seed, is_mid_episode=self._episode_start is None)
        super().reset(seed=seed)
        if seed is not None or self._state is None:
            seed = self.np_random.integers(MAX_SEED) if seed is None else seed
            self._state, self._episode_start = self._compiled.init(b"", np.uint32(seed).tobytes())
            if self._recording:
                self._recording.start_seed(seed)
        # A recorded agent must not skip episodes, so it gets the same one until it steps.
        elif self._episode_start is None or not (self._final_state or self._recording):
            self._state, self._episode_start = self._compiled.reset(self._state)
        self._final_state = None
        assert self._episode_start
        obs, regime = copy.deepcopy(self._episode_start) if self._recording else self._episode_start
        return self._compiled.decode_obs(obs), self._info_builder.build_reset_info(regime)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, compiled = self._state, self._compiled
        if state is None or self._final_state is not None:
            raise gymnasium.error.ResetNeeded("call reset() before an episode's first step.")
        if compiled.env.spec.discrete and not self.action_space.contains(action):
            raise UsageError(f"action must be in {self.action_space}, got {action!r}.")
        action = np.asarray(action, compiled.action_type)
        if action.shape != compiled.action_shape:
            raise UsageError(f"action must have shape {compiled.action_shape}, got {action.shape}.")
        next_state, (step, next_input) = compiled.step(state, action.tobytes())
        if self._recording:
            self._recording.add_step(step.diagnostics[RECORD])
        self._state, self._episode_start = next_state, None
        if step.terminated or step.truncated:
            self._final_state, self._episode_start = state, copy.deepcopy(next_input)
        info = self._info_builder.build_step_info(step, next_input.regime)
        obs = compiled.decode_obs(step.next_obs)
        return obs, float(step.reward), bool(step.terminated), bool(step.truncated), info

    def render(self) -> np.ndarray | None:
        if self.render_mode is None:
            return None
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset() before render().")
        # After an episode's last step, `_state` is already in the next episode.
        return self._compiled.render_image(self._final_state or self._state)

    def close(self) -> None:
        if self._recording:
            self._recording.close()
