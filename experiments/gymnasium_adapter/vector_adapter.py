"""A batch of environments as a `gymnasium.vector.VectorEnv`, stepped in one compiled call."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from nsbench.environment import Environment
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.experiments.gymnasium_adapter.compiled_env import CompiledEnv
from nsbench.experiments.gymnasium_adapter.external_run import ExternalRun
from nsbench.experiments.gymnasium_adapter.info import InfoBuilder
from nsbench.experiments.gymnasium_adapter.recorded_env import RECORD
from nsbench.experiments.gymnasium_adapter.recording import Recording
from nsbench.experiments.gymnasium_adapter.single_adapter import MAX_RESET_SEED
from nsbench.runtime.job import MAX_SEED
from nsbench.utils.validation import require_integer


class VectorAdapter(VectorEnv):
    """Has the behavior of Gymnasium's `SyncVectorEnv` over `num_envs` single adapters."""

    def __init__(
        self,
        compiled: CompiledEnv,
        render_mode: str | None,
        run: ExternalRun | None,
        num_envs: int,
        autoreset_mode: AutoresetMode | str,
    ) -> None:
        self._compiled, self.render_mode, self.num_envs = compiled, render_mode, num_envs
        self._recordings = [Recording(run) for _ in range(num_envs)] if run else []
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            valid_names = [mode.value for mode in AutoresetMode]
            raise make_unknown_name_error("autoreset_mode", autoreset_mode, valid_names) from None
        self.metadata = compiled.make_metadata(render_mode)
        self.metadata["autoreset_mode"] = self.autoreset_mode
        self.single_observation_space, self.single_action_space = compiled.make_spaces()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._info_builder = InfoBuilder(run.privileges if run else None)
        # The packed states [num_envs, words], now and before the last step.
        self._states: Any = None
        self._previous_states: Any = None
        self._next_inputs: Any = None
        self._encoded_obs: Any = None  # The observations that were last returned.
        self._needs_reset = np.zeros(num_envs, bool)
        self._is_mid_episode = np.zeros(num_envs, bool)

    @property
    def env(self) -> Environment:
        return self._compiled.env

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        seeds, mask = self._parse_seeds(seed), self._parse_reset_mask(options or {})
        for index in np.flatnonzero(mask) if self._recordings else ():
            self._recordings[index].check_reset(seeds[index], self._is_mid_episode[index])
        super().reset(seed=seeds[0])
        if self._states is None:
            seeds = [int(self.np_random.integers(MAX_SEED)) if x is None else x for x in seeds]
        is_seeded = mask & [x is not None for x in seeds]
        # A recorded agent must not skip episodes, so it gets the same one until it steps.
        is_unfinished = self._is_mid_episode if self._recordings else ~self._needs_reset
        if (is_abandoned := mask & ~is_seeded & is_unfinished).any():
            self._update_states(is_abandoned, self._compiled.reset.call_batch(self._states))
        if is_seeded.any():
            seed_array = np.array([x or 0 for x in seeds], np.uint32)
            self._update_states(is_seeded, self._compiled.init.call_batch(seed_array))
            for index in np.flatnonzero(is_seeded) if self._recordings else ():
                self._recordings[index].start_seed(int(seed_array[index]))
        self._needs_reset, self._is_mid_episode = (
            self._needs_reset & ~mask,
            self._is_mid_episode & ~mask,
        )
        infos: dict[str, Any] = {}
        self._start_episodes(mask, infos)
        return self._get_obs(), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        is_skipped, is_stepped = self._needs_reset, ~self._needs_reset
        is_disabled = self.autoreset_mode is AutoresetMode.DISABLED
        if self._states is None or (is_disabled and is_skipped.any()):
            raise gymnasium.error.ResetNeeded("call reset() before an episode's first step.")
        actions = self._parse_actions(actions, is_stepped)
        states, (step, next_inputs) = self._compiled.step.call_batch(self._states, actions)
        for index in np.flatnonzero(is_stepped).tolist() if self._recordings else ():
            self._recordings[index].add_step(step.diagnostics[RECORD][index])
        # A step that ends an episode also starts the next, so a skipped row keeps its state.
        self._previous_states, self._encoded_obs = self._states, step.next_obs
        self._update_states(is_stepped, (states, next_inputs))
        terminated, truncated = step.terminated & is_stepped, step.truncated & is_stepped
        is_done = terminated | truncated
        self._is_mid_episode = is_stepped & ~is_done

        infos: dict[str, Any] = {}
        step_info = self._info_builder.build_step_info(step, next_inputs.regime)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            if is_done.any():
                final_obs = np.full(self.num_envs, None, object)
                obs = self._get_obs()
                for index in np.flatnonzero(is_done).tolist():
                    final_obs[index] = obs[index]
                infos = {"final_obs": final_obs, "_final_obs": is_done.copy()}
                _add_infos(infos, {"final_info": step_info}, is_done)
            is_reset = is_done
        else:
            self._needs_reset, is_reset = is_done, is_skipped
        _add_infos(infos, step_info, ~is_reset)
        self._start_episodes(is_reset, infos)
        return self._get_obs(), np.where(is_stepped, step.reward, 0), terminated, truncated, infos

    def render(self) -> tuple[np.ndarray | None, ...]:
        if self.render_mode is None:
            return (None,) * self.num_envs
        if self._states is None:
            raise gymnasium.error.ResetNeeded("call reset() before render().")
        states = _select_rows(self._needs_reset, self._previous_states, self._states)
        return tuple(self._compiled.render_image(state.tobytes()) for state in states)

    def close_extras(self, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:  # An error in one seed does not lose the others.
            for recording in self._recordings:
                stack.callback(recording.close)

    def _update_states(self, mask: np.ndarray, values: tuple[np.ndarray, Any]) -> None:
        """Sets the states and the next inputs to `values`, in the rows of `mask`."""
        self._states, self._next_inputs = _select_rows(
            mask, values, (self._states, self._next_inputs)
        )

    def _start_episodes(self, mask: np.ndarray, infos: dict[str, Any]) -> None:
        """Selects the first observation in the rows of `mask`, and adds their info to `infos`."""
        if mask.any():
            obs, regime = self._next_inputs
            self._encoded_obs = _select_rows(mask, obs, self._encoded_obs)
            _add_infos(infos, self._info_builder.build_reset_info(regime), mask)

    def _get_obs(self) -> np.ndarray:
        return np.array(self._compiled.decode_obs(self._encoded_obs))

    def _parse_seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if not isinstance(seed, Iterable):
            first = require_integer("seed", seed, 0, MAX_RESET_SEED + 1 - self.num_envs)
            return list(range(first, first + self.num_envs))
        seeds = [x if x is None else require_integer("a seed", x, 0, MAX_RESET_SEED) for x in seed]
        if len(seeds) != self.num_envs:
            raise UsageError(f"seed must have num_envs={self.num_envs} entries, got {len(seeds)}.")
        return seeds

    def _parse_reset_mask(self, options: Mapping[str, Any]) -> np.ndarray:
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if (mask.shape, mask.dtype) != ((self.num_envs,), bool) or not mask.any():
            raise UsageError(f"reset_mask must have {self.num_envs} booleans, at least one True.")
        if self._states is None and not mask.all():
            raise UsageError("the first reset() must reset every sub-environment.")
        return mask

    def _parse_actions(self, actions: Any, is_stepped: np.ndarray) -> np.ndarray:
        actions, spec = np.asarray(actions), self.env.spec
        if actions.shape != (shape := self.action_space.shape):
            raise UsageError(f"actions must have shape {shape}, got {actions.shape}.")
        if spec.discrete:
            taken = actions[is_stepped]
            if taken.dtype.kind not in "biu" or ((taken < 0) | (taken >= spec.action_size)).any():
                raise UsageError(f"each action must be in {self.single_action_space}, got {taken}.")
        return np.ascontiguousarray(actions, self._compiled.action_type)


def _select_rows(mask: np.ndarray, if_true: Any, if_false: Any) -> Any:
    """Selects between two trees of arrays [num_envs, ...]. One that is not selected may be None."""
    if (count := np.count_nonzero(mask)) in (0, len(mask)):
        return if_true if count else if_false
    return jax.tree.map(lambda a, b: np.where(mask, a.T, b.T).T.copy(), if_true, if_false)


def _add_infos(infos: dict[str, Any], values: Mapping[str, Any], mask: np.ndarray) -> None:
    """Copies the rows `mask` of `values` into `infos`, with Gymnasium's masks, such as "_age"."""
    count = np.count_nonzero(mask)
    for key, value in values.items() if count else ():
        if isinstance(value, dict):
            _add_infos(infos.setdefault(key, {}), value, mask)
        elif count == len(mask):
            infos[key] = value.copy()
        else:
            infos.setdefault(key, np.zeros_like(value))[mask] = value[mask]
        infos[f"_{key}"] = infos[f"_{key}"] | mask if f"_{key}" in infos else mask.copy()
