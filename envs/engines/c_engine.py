"""MuJoCo's C engine, called once per step for all vmapped seeds from inside the compiled loop.

Each array transfer to the host and each NumPy call costs microseconds. A simulation is therefore
one float32 row, which the host updates in place. It holds MuJoCo's state vector, the model fields
that a factor has set, the readings, and a divergence flag.
"""

import ctypes
import itertools
import math
import threading
import time

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback
from mujoco.batch import Batch, SimulationError

from nsbench.envs.engines import engine
from nsbench.envs.engines.engine import DATA_FIELDS, Engine, Physics, StepResult
from nsbench.envs.engines.models import silence_mujoco
from nsbench.envs.task import Params
from nsbench.runtime import profiling

_STATE = mujoco.mjtState
_INPUTS = {  # In the state vector's order.
    "time": _STATE.mjSTATE_TIME,
    "qpos": _STATE.mjSTATE_QPOS,
    "qvel": _STATE.mjSTATE_QVEL,
    "act": _STATE.mjSTATE_ACT,
    "qacc_warmstart": _STATE.mjSTATE_WARMSTART,
    "ctrl": _STATE.mjSTATE_CTRL,
    "xfrc_applied": _STATE.mjSTATE_XFRC_APPLIED,
}
_thread = threading.local()


class CEngine(Engine):
    """Simulates on the host's CPU, through a callback."""

    def _run_substeps(
        self, params: Params, physics: Physics, ctrl: jax.Array, substeps: int
    ) -> StepResult:
        fields = engine.select_changed_fields(params, self._fields)
        host = _HostCallback(self, {name: value.size for name, value in fields.items()}, substeps)
        seconds = self._get_time(fields, physics)
        inputs = {} if seconds is None else {"time": seconds}
        inputs |= {name: getattr(physics, name) for name in DATA_FIELDS}
        inputs |= {"ctrl": ctrl, "xfrc_applied": engine.get_applied_wrench(params["body_force"])}
        segments, end = [], 0
        for name, value in (inputs | fields).items():
            segments += [host.initial_row[end : host.spans[name].start], value.ravel()]
            end = host.spans[name].stop
        row = jnp.concatenate([*segments, host.initial_row[end:]], dtype=jnp.float32)

        # `buffer_callback` costs a tenth of `pure_callback`, but does not copy a GPU's buffers.
        shape, vmap = jax.ShapeDtypeStruct(row.shape, row.dtype), "broadcast_all"
        row = jax.lax.platform_dependent(
            row,
            cpu=buffer_callback(host.update, shape, vmap_method=vmap, input_output_aliases={0: 0}),
            default=lambda row: jax.pure_callback(host.update_copy, shape, row, vmap_method=vmap),
        )
        return StepResult(
            physics=Physics(*(row[host.spans[name]] for name in DATA_FIELDS)),
            readings={n: row[host.spans[n]].reshape(shape) for n, shape in host.readings.items()},
            diverged=row[-1] > 0,
        )


class _HostCallback:
    """The host's side of one traced step, which is a pure function of the rows.

    Attributes:
      spans: the slice of a row that holds each input, model field and reading.
      initial_row: the keyframe's state vector, followed by zeros.
    """

    def __init__(self, simulator: Engine, field_sizes: dict[str, int], substeps: int) -> None:
        silence_mujoco()
        self._arguments = simulator, field_sizes, substeps
        self.model, self.data, self.substeps = simulator.model, simulator.initial_data, substeps
        self.fields, self.readings = list(field_sizes), simulator.readings

        full_state = _STATE.mjSTATE_INTEGRATION
        sizes = {"state": mujoco.mj_stateSize(self.model, full_state), **field_sizes}
        sizes |= {name: math.prod(shape) for name, shape in self.readings.items()}
        offsets = list(itertools.accumulate(sizes.values(), initial=0))
        self.spans = {name: slice(*offsets[i : i + 2]) for i, name in enumerate(sizes)}
        for name, bit in _INPUTS.items():
            start = mujoco.mj_stateSize(self.model, int(bit) - 1)
            self.spans[name] = slice(start, start + mujoco.mj_stateSize(self.model, int(bit)))
        self.initial_row = np.zeros(offsets[-1] + 1)
        mujoco.mj_getState(self.model, self.data, self.initial_row[self.spans["state"]], full_state)

        self._batches: dict[int, _SimulationBatch] = {}
        self._lock = threading.Lock()  # Two threads in one Batch get silently wrong results.

    def __reduce__(self) -> tuple[object, ...]:
        """A worker process receives the constructor's arguments, and creates its own buffers."""
        return _HostCallback, self._arguments

    def update(self, context: object, buffer: Buffer | np.ndarray, aliased_input: object) -> None:
        """Steps the rows in `buffer` in place. It may have any number of batch axes."""
        if not hasattr(_thread, "gil_state"):
            # XLA's threads get a new Python thread state for each call, which costs an mmap and a
            # page fault. One reference that is never released keeps the state alive.
            _thread.gil_state = ctypes.pythonapi.PyGILState_Ensure()
        rows = buffer.__array__().reshape(-1, len(self.initial_row))
        with self._lock:
            if len(rows) not in self._batches:
                self._batches[len(rows)] = _SimulationBatch(self, len(rows))
            self._batches[len(rows)].step(rows)

    def update_copy(self, rows: jax.Array) -> np.ndarray:
        """Returns a stepped copy of `rows`."""
        result = np.array(rows, order="C")
        self.update(None, result, result)
        return result


class _SimulationBatch:
    """Steps rows in a MuJoCo Batch. Each call writes every input, so no state carries over."""

    def __init__(self, host: _HostCallback, row_count: int) -> None:
        self.host, spans = host, host.spans
        # Contact forces need each simulation's full MjData, which only a persistent Batch keeps.
        self.contact_span = spans.get("cfrc_ext") if host.substeps else None
        self.batch = batch = Batch(host.model, row_count, 1, persistent=bool(self.contact_span))
        self.fields = [(batch.expand(name), spans[name]) for name in host.fields]
        self.fields_span = slice(spans["state"].stop, spans[["state", *host.fields][-1]].stop)
        self.loaded_fields = b""
        self.no_warnings = batch.warning.tobytes()
        physics_span = slice(spans["ctrl"].start)
        self.outputs = [(physics_span, batch.state[:, physics_span])]
        for name in host.readings.keys() - {"cfrc_ext"}:
            self.outputs.append((spans[name], batch.bind(name).reshape(row_count, -1)))

    def step(self, rows: np.ndarray) -> None:
        batch = self.batch
        if self.fields and rows[:, self.fields_span].tobytes() != self.loaded_fields:
            self._load_fields(rows)
        batch.state[...] = rows[:, self.host.spans["state"]]
        start_time = time.perf_counter()
        try:
            if self.host.substeps:
                batch.step(None, self.host.substeps)
            else:
                batch.forward()
        except SimulationError as error:
            rows[error.ids, -1] = 1
        if self.contact_span:
            self._read_contact_forces(rows[:, self.contact_span])
        profiling.TIMINGS.physics += time.perf_counter() - start_time
        # MuJoCo resets a simulation that diverges, and reports that only through a warning.
        if batch.warning.tobytes() != self.no_warnings:
            rows[:, -1] += batch.warning.any(axis=(1, 2))
            batch.warning.fill(0)
        for span, output in self.outputs:
            rows[:, span] = output

    def _load_fields(self, rows: np.ndarray) -> None:
        """Writes the model fields, and derives the constants of the simulations that changed."""
        requested, changed_mask = rows[:, self.fields_span], None
        if self.loaded_fields:
            loaded = np.frombuffer(self.loaded_fields, np.float32).reshape(requested.shape)
            changed_mask = (requested != loaded).any(axis=1)
        self.loaded_fields = b""
        for field, span in self.fields:
            field[...] = rows[:, span].reshape(field.shape)
        self.batch.set_const(changed_mask)
        self.loaded_fields = requested.tobytes()

    def _read_contact_forces(self, output: np.ndarray) -> None:
        data = self.host.data
        for i in range(len(output)):
            self.batch.get_data(i, data)
            data.xfrc_applied.fill(0)
            mujoco.mj_rnePostConstraint(self.host.model, data)
            output[i] = data.cfrc_ext.ravel()
