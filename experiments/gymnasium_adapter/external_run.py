"""The definition of an external agent's runs, and their directories: one for each seed."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from nsbench.agent import PRETRAINING_ONLY, PRIVILEGES
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.execution.job_manifest import build_manifest
from nsbench.experiments.gymnasium_adapter.compiled_env import CompiledEnv
from nsbench.experiments.gymnasium_adapter.recorded_env import ExternalAgent
from nsbench.probe.rollouts import get_probe_steps
from nsbench.probe.writer import ProbeWriter
from nsbench.runtime.fingerprint import compute_fingerprint, trace_first_step
from nsbench.runtime.job import Job, make_job
from nsbench.storage import run_directory
from nsbench.storage.compatibility import find_trial_difference, hash_json
from nsbench.storage.manifest import Manifest, read_manifest
from nsbench.storage.probe import PROBE_NAME, Probe, read_probe, write_probe
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import read_sweep_index
from nsbench.utils import files
from nsbench.utils.validation import require_bool, require_integer

_PARALLEL = "parallel environments"  # The privilege of one agent that learns from several seeds.


class ExternalRun:
    """The runs of one external agent on one environment. `to_gymnasium` documents the arguments.

    Attributes:
      steps: the step budget of each seed, or None if `close` ends a seed.
      path_prefix: the path of a seed's directory, without the seed.
    """

    def __init__(
        self,
        compiled: CompiledEnv,
        output_directory: Path,
        agent: str | None,
        steps: int | None,
        privileges: Iterable[str],
        pretraining_steps: int,
        independent: bool,
        bin_steps: int,
        trace: tuple[int, int] | None,
    ) -> None:
        if not isinstance(agent, str) or not agent.strip():
            raise UsageError(f"with out, agent must be the agent's name, got {agent!r}.")
        self.compiled, self._agent_name = compiled, agent
        self.privileges = _parse_privileges(privileges)
        self._pretraining_steps = require_integer("pretraining_steps", pretraining_steps, 0)
        self._is_independent = require_bool("independent", independent)
        if self._is_independent and _PARALLEL in self.privileges:
            raise UsageError(f"independent=True conflicts with the privilege {_PARALLEL!r}.")
        self._bin_steps, self.trace = bin_steps, trace
        job = self._make_job(0, 1 if steps is None else steps)
        self.steps, self.trace = None if steps is None else job.steps, job.trace
        _check_output_directory(output_directory)
        name = f"{files.make_slug(compiled.env.name)}-{files.make_slug(agent)}-seed-"
        self.path_prefix = output_directory / name
        self._probe: Probe | None = None

    def get_directory(self, seed: int) -> Path:
        return Path(f"{self.path_prefix}{seed}")

    def check_unused(self, seed: int) -> None:
        """Raises UsageError if `seed` has been recorded, even in part."""
        if self.get_directory(seed).exists():
            raise self._make_exists_error(seed)

    def create_directory(self, seed: int, is_lockstep: bool) -> Manifest:
        """Writes the manifest and the probe of `seed`. Without a budget, its `steps` is 1.

        Args:
          seed: a seed that has no directory.
          is_lockstep: whether it is stepped in lockstep with another seed.
        """
        directory, manifest = self.get_directory(seed), self._build_manifest(seed, is_lockstep)
        if sibling := next(self._open_siblings(seed), None):
            _check_sibling(sibling.directory, sibling.manifest, manifest)
        with files.report_write_errors(directory.parent):
            files.make_directory(directory.parent)
            try:
                directory.mkdir()  # It is atomic, so only one process records a seed.
            except FileExistsError:
                raise self._make_exists_error(seed) from None
        run_directory.claim_directory(directory, manifest, self.compiled.env.sources)
        self.store_probe(seed, manifest.steps)
        return manifest

    def store_probe(self, seed: int, steps: int) -> None:
        """Writes a probe that covers `steps` steps into the directory of `seed`."""
        directory = self.get_directory(seed)
        if self._probe and self._probe.steps >= get_probe_steps(self.compiled.env, steps):
            with files.report_write_errors(directory):
                write_probe(directory / PROBE_NAME, self._probe)
            return
        with ProbeWriter() as writer:
            writer.submit(self._make_job(seed, steps), directory)
        self._probe = read_probe(directory / PROBE_NAME)

    def find_other_length(self, seed: int, steps: int) -> Manifest | None:
        """Returns the manifest of another seed, if it has finished with other than `steps`."""
        run = next((x for x in self._open_siblings(seed) if x.is_finished), None)
        return run.manifest if run and run.manifest.steps != steps else None

    def _open_siblings(self, seed: int) -> Iterator[StoredRun]:
        """Yields the runs of the other seeds in the output directory."""
        for path in sorted(self.path_prefix.parent.glob(f"{self.path_prefix.name}[0-9]*")):
            if path != self.get_directory(seed) and (run := StoredRun.open(path)):
                yield run

    def _make_job(self, seed: int, steps: int, extra_privileges: Iterable[str] = ()) -> Job:
        env = self.compiled.env
        agent = ExternalAgent(env.spec, self._agent_name, [*self.privileges, *extra_privileges])
        return make_job(env, agent, [seed], steps, self._bin_steps, self.trace)

    def _build_manifest(self, seed: int, is_lockstep: bool) -> Manifest:
        is_shared = is_lockstep and not self._is_independent
        job = self._make_job(seed, self.steps or 1, [_PARALLEL] if is_shared else [])
        device = self.compiled.device
        manifest = build_manifest(job, 1, device.platform, device.device_kind, job.env.sources)
        return dataclasses.replace(
            manifest,
            external=True,
            pretraining_steps=self._pretraining_steps,
            # The agent's code is unknown, so seeds are pooled if their declarations are equal.
            code=hash_json(manifest.privileges, self._pretraining_steps, self._env_code),
            env_code=self._env_code,
        )

    @functools.cached_property
    def _env_code(self) -> str:
        platform = self.compiled.device.platform
        return compute_fingerprint(trace_first_step(self.compiled.env, platform))

    def _make_exists_error(self, seed: int) -> UsageError:
        return UsageError(
            f"seed {seed} has been recorded in {self.get_directory(seed)}, and an external run "
            "cannot be resumed. Delete that directory, or choose another seed or another out."
        )


def _parse_privileges(privileges: Iterable[str]) -> list[str]:
    if not isinstance(privileges, Iterable):
        raise UsageError(f"privileges must be a list of names, got {privileges!r}.")
    names = [privileges] if isinstance(privileges, str) else list(privileges)
    valid_names = [*PRIVILEGES, _PARALLEL]
    for name in names:
        if name not in valid_names and not str(name).endswith(PRETRAINING_ONLY):
            raise make_unknown_name_error("privilege", name, valid_names)
    return names


def _check_output_directory(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is a file, not a directory.")
    # `load` does not search the subdirectories of a run or a sweep.
    if read_manifest(directory) or read_sweep_index(directory):
        raise UsageError(
            f"{directory} is a run or a sweep. Choose another out, such as its parent."
        )


def _check_sibling(directory: Path, stored: Manifest, requested: Manifest) -> None:
    """Raises UsageError if the seeds of the two runs could not be pooled."""
    for key in ("privileges", "pretraining_steps", "bin_steps"):
        if (expected := getattr(stored, key)) != (actual := getattr(requested, key)):
            raise UsageError(
                f"{key} must be {expected}, as for the other seed in {directory}, got {actual}. "
                "Choose another out or another agent name."
            )
    if difference := find_trial_difference(stored, requested):
        raise UsageError(
            f"the environment's {difference} differs from that of the other seed in {directory}. "
            "Choose another out."
        )
