"""Adds a probe to each run's directory, on a background thread."""

import contextlib
import functools
import hashlib
import threading
import warnings
import weakref
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from nsbench.environment import Environment
from nsbench.errors import RunError, describe_error
from nsbench.probe.hooks import get_probe_hooks
from nsbench.probe.rollouts import get_probe_steps, record_probe
from nsbench.runtime.compilation_cache import open_cache
from nsbench.runtime.fingerprint import compute_fingerprint, has_user_callback, trace_first_step
from nsbench.runtime.job import Job
from nsbench.storage.probe import PROBE_NAME, Probe, read_probe, write_probe
from nsbench.storage.provenance import get_versions, hash_source_files


class ProbeWriter:
    """A context manager whose exit waits for the probes, or cancels them after an exception."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._futures: dict[Path, Future[None]] = {}
        self._cancelled = threading.Event()
        self._probes: weakref.WeakKeyDictionary[Environment, Probe] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            for future in () if error_type else list(self._futures.values()):
                with contextlib.suppress(CancelledError):
                    future.result()
        finally:
            self.cancel()
            self._executor.shutdown()

    def submit(self, job: Job, directory: Path) -> None:
        """Schedules the probe of `job` for `directory`, unless it has been scheduled before."""
        if directory not in self._futures:
            self._futures[directory] = self._executor.submit(self._write_probe, job, directory)

    def cancel(self) -> None:
        """Aborts the probes that have not been written."""
        self._cancelled.set()

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def _write_probe(self, job: Job, directory: Path) -> None:
        path, steps = directory / PROBE_NAME, get_probe_steps(job.env, job.steps)
        with contextlib.suppress(RunError):  # A damaged probe is replaced.
            if (stored := read_probe(path)) and stored.steps >= steps:
                return
        try:
            probe = self._probes.get(job.env)
            if not probe or probe.steps != steps:
                probe = self._probes[job.env] = self._load_or_record(job.env, steps)
            write_probe(path, probe)
        except CancelledError:
            raise
        except Exception as error:  # The run's own results are valid without a probe.
            warnings.warn(
                f"cannot store {path}: {describe_error(error).splitlines()[0]}. Reports will "
                "compare this run only with runs of identical environment code.",
                stacklevel=1,
            )

    def _load_or_record(self, env: Environment, steps: int) -> Probe:
        self._raise_if_cancelled()
        cache, key = open_cache(), _compute_cache_key(env, steps)
        if cache and key and (data := cache.read_entry(key)) and (probe := Probe.from_bytes(data)):
            return probe
        probe = record_probe(env, steps, self._raise_if_cancelled)
        if cache and key:
            with contextlib.suppress(OSError):  # The compilation cache reports an unwritable one.
                cache.write_entry(key, probe.to_bytes())
        return probe


def _compute_cache_key(env: Environment, steps: int) -> str | None:
    """Returns the cache key, or None if a user's callback affects the environment."""
    jaxpr = trace_first_step(env, "cpu")
    if has_user_callback(jaxpr):
        return None
    physics_hash = get_probe_hooks(env).hash_untraced_physics()
    parts = compute_fingerprint(jaxpr), physics_hash, env.spec, env.engine, steps, get_versions()
    return hashlib.sha256(repr((parts, _hash_untraced_sources())).encode()).hexdigest()


@functools.cache
def _hash_untraced_sources() -> str:
    """Returns a hash of the code that records a probe, and of the C engine's callback."""
    return hash_source_files("probe/**/*.py", "envs/**/*.py")
