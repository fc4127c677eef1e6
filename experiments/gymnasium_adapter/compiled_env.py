"""Compiles an environment's functions for a state that is kept in host memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from nsbench.environment import Environment, Regime, Spec, Step
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.experiments.gymnasium_adapter.packing import Packing
from nsbench.experiments.gymnasium_adapter.recorded_env import RecordedEnv
from nsbench.experiments.videos.camera import VideoCamera
from nsbench.runtime import hardware
from nsbench.runtime.compilation_cache import use_compilation_cache

_IMAGE_SHAPE = 480, 480
_FRAMES_PER_SECOND = 25
# If any buffer is larger, XLA passes CPU kernels to other threads, which can double a step's time.
_MAX_SEQUENTIAL_BYTES = 512


class NextInput(NamedTuple):
    """The encoded observation from which the next action is chosen, and that step's regime."""

    obs: Any
    regime: Regime


class _PackedFunction:
    """Compiles `function(state, argument) -> (state, output)` for a state in host memory.

    Each array that enters or leaves a compiled function costs microseconds. So the state and the
    argument enter as one array, and the new state and the output leave as one.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], tuple[Any, Any]],
        device: jax.Device,
        input_shapes: tuple[Any, Any],
        output_shapes: tuple[Any, Any],
    ) -> None:
        inputs, states, self._outputs = map(Packing, (input_shapes, *output_shapes))
        self._state_bytes = states.byte_count
        sizes = states.byte_count, self._outputs.byte_count
        is_split = max(sizes) <= _MAX_SEQUENTIAL_BYTES < sum(sizes)

        def call_packed(words: jax.Array) -> list[jax.Array]:
            state, output = function(*inputs.unpack_words(words))
            parts = [states.pack_tree(state), self._outputs.pack_tree(output)]
            return parts if is_split else [jnp.concatenate(parts)]

        def call_batched(words: jax.Array) -> list[jax.Array]:
            with hardware.use_standard_numerics(device.platform):
                return (call_packed if words.ndim == 1 else jax.vmap(call_packed))(words)

        sharding = jax.sharding.make_single_device_sharding(device)
        options = hardware.get_required_options(device.platform)
        self._function = jax.jit(call_batched, out_shardings=sharding, compiler_options=options)

    def __call__(self, state: bytes, argument: bytes = b"") -> tuple[bytes, Any]:
        """Returns the packed state and the unpacked output. None is packed as zero bytes."""
        with use_compilation_cache():
            parts = self._function(np.frombuffer(state + argument, np.uint32))
        data = b"".join([np.asarray(part).tobytes() for part in parts])
        return data[: self._state_bytes], self._outputs.unpack_bytes(data[self._state_bytes :])

    def call_batch(self, *inputs: np.ndarray) -> tuple[np.ndarray, Any]:
        """Returns the packed states [batch_size, words] and the outputs [batch_size, ...].

        Args:
          *inputs: the packed states and the arguments [batch_size, ...], without those that are
            None. Their dtypes have four bytes.
        """
        rows = np.concatenate([x.reshape(len(x), -1).view(np.uint32) for x in inputs], axis=1)
        with use_compilation_cache():
            words = np.concatenate([np.asarray(part) for part in self._function(rows)], axis=1)
        state_size = self._state_bytes // words.itemsize
        return words[:, :state_size], self._outputs.unpack_rows(words[:, state_size:])


class CompiledEnv:
    """An environment's compiled functions. They hold no state, so copies of an adapter share them.

    Args:
      env: the environment.
      batch_size: the number of seeds that are stepped together, which selects the device.
      is_recorded: whether `step` also returns the record of the step.

    Attributes:
      recorded_env: the environment that is stepped instead of `env`, if `is_recorded`.
      init: maps (None, seed) to the state and a `NextInput`.
      reset: maps (state, None) to the state and a `NextInput`.
      step: maps (state, action) to the state and a pair: a `Step` without `obs`, and a `NextInput`.
    """

    def __init__(self, env: Environment, batch_size: int, is_recorded: bool) -> None:
        self.env, spec, self._arguments = env, env.spec, (batch_size, is_recorded)
        self.device = device = hardware.select_devices(env.engine, batch_size)[0]
        self.action_shape = () if spec.discrete else (spec.action_size,)
        self.action_type = np.dtype(np.int32 if spec.discrete else np.float32)
        seed = jax.ShapeDtypeStruct((), np.uint32)
        action = jax.ShapeDtypeStruct(self.action_shape, self.action_type)
        with hardware.use_standard_numerics(device.platform):
            self.recorded_env = RecordedEnv(env, action) if is_recorded else None
        stepped_env = self.recorded_env or env

        def add_regime(state: Any, obs: jax.Array) -> tuple[Any, NextInput]:
            return state, NextInput(_encode_obs(spec, obs), stepped_env.regime(state))

        def init_state(_: None, seed: jax.Array) -> tuple[Any, NextInput]:
            return add_regime(*stepped_env.init(jax.random.key(seed)))

        def reset_state(state: Any, _: None) -> tuple[Any, NextInput]:
            return add_regime(*stepped_env.reset(state))

        def take_step(state: Any, action: jax.Array) -> tuple[Any, tuple[Step, NextInput]]:
            step: Any
            state, step = stepped_env.step(state, action)
            state, next_input = add_regime(state, step.obs)
            step = step._replace(obs=None, next_obs=_encode_obs(spec, step.next_obs))
            return state, (step, next_input)

        with hardware.use_standard_numerics(device.platform):
            state, _ = initial = jax.eval_shape(init_state, None, seed)
            outputs = jax.eval_shape(take_step, state, action)[1]
        self._state_shapes = state
        self.init = _PackedFunction(init_state, device, (None, seed), initial)
        self.reset = _PackedFunction(reset_state, device, (state, None), initial)
        self.step = _PackedFunction(take_step, device, (state, action), (state, outputs))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledEnv":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_compiled_env, (cloudpickle.dumps(self.env), *self._arguments)  # For closures.

    def make_spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        """Returns the observation space and the action space of one environment."""
        spec, size = self.env.spec, self.env.spec.action_size
        action_space = Discrete(size) if spec.discrete else Box(-1, 1, (size,), np.float32)
        if spec.states:
            return Discrete(math.prod(spec.states)), action_space
        if spec.pixels:
            return Box(0, 255, spec.obs_shape, np.uint8), action_space
        limit = np.finfo(np.float32).max
        return Box(-limit, limit, spec.obs_shape, np.float32), action_space

    def make_metadata(self, render_mode: str | None) -> dict[str, Any]:
        """Returns Gymnasium's `metadata`. Raises UsageError if `render_mode` is not supported."""
        if render_mode not in (None, "rgb_array"):
            raise make_unknown_name_error("render_mode", render_mode, ["rgb_array"])
        try:
            render_modes = ["rgb_array"] if self._camera else []
        except UsageError:
            if render_mode:
                raise
            render_modes = []
        return {"render_modes": render_modes, "render_fps": _FRAMES_PER_SECOND}

    def decode_obs(self, encoded: Any) -> Any:
        """Returns an element of the observation space, or a batch of them."""
        spec = self.env.spec
        if not (spec.states or spec.pixels):
            return np.asarray(encoded, np.float32)  # It is a Python scalar if `obs_shape` is ().
        obs, is_valid = encoded
        if not (is_valid is True or np.all(is_valid)):
            expected = f"integers below {spec.states}" if spec.states else "an image from 0 to 1"
            raise UsageError(f"an observation of {self.env.name} is not {expected}.")
        return obs

    @functools.cached_property
    def _camera(self) -> VideoCamera:
        """Raises UsageError if the task cannot be rendered."""
        return VideoCamera(self.env)

    @functools.cached_property
    def render_image(self) -> Callable[[bytes], np.ndarray]:
        """The function from a packed state to its image."""

        def get_scene_state(state: Any, _: None) -> Any:
            return None, self._camera.get_scene_state(state)

        inputs = self._state_shapes, None
        with hardware.use_standard_numerics(self.device.platform):
            _, shapes = outputs = jax.eval_shape(get_scene_state, *inputs)
        get_packed = _PackedFunction(get_scene_state, self.device, inputs, outputs)
        renderer = self._camera.compile_renderer(shapes, _IMAGE_SHAPE)

        def render_image(state: bytes) -> np.ndarray:
            scene = jax.tree.map(lambda x, y: np.asarray(x, y.dtype), get_packed(state)[1], shapes)
            return np.array(renderer(hardware.get_cpu(), scene))

        return render_image


def _load_compiled_env(pickled_env: bytes, batch_size: int, is_recorded: bool) -> CompiledEnv:
    return CompiledEnv(cloudpickle.loads(pickled_env), batch_size, is_recorded)


def _encode_obs(spec: Spec, obs: jax.Array) -> Any:
    """Returns a vector unchanged, and a finite state or an image with whether it is in range."""
    if spec.states:
        entries = jnp.int32(obs).ravel()
        is_valid = (entries == obs.ravel()) & (entries >= 0) & (entries < np.array(spec.states))
        return jnp.ravel_multi_index(tuple(entries), spec.states, mode="clip"), is_valid.all()
    if spec.pixels:
        levels = jnp.round(255 * obs)
        return jnp.uint8(levels), ((levels >= 0) & (levels <= 255)).all()
    return obs
