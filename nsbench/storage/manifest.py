"""The manifest: the definition of a run, and the software that produced it."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nsbench.storage.schema import FORMAT_VERSION, get_trace_window
from nsbench.utils import files

if TYPE_CHECKING:  # Reading a manifest does not import JAX.
    from nsbench.environment import Spec

MANIFEST_NAME = "manifest.json"

_KIND = "nsbench run"
_RUN_FILE_PATTERNS = ("shards/[0-9]*/status.json", "curves/[0-9]*-[0-9]*.parquet")
# These describe the installation, and no stored value is computed from them.
_KEYS_WITHOUT_CHECKSUM = ("versions",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `manifest.json`. The field names are its keys.

    Attributes:
      scenario: the scenario's definition, as in its TOML file.
      spec: the fields of the environment's `Spec`.
      features: the encodings of the context, as a privileged agent receives it.
      learner: the name of the agent inside any oracle, context or restart wrapper.
      origin: the description of a deployment's source run.
      settings: the agent's flattened settings, by trial.
      draw_index: `Job.draw_index`. Two runs are paired by seed only if it is equal.
      steps: the requested number of steps per seed, excluding pretraining.
      finished_steps: the length at which the run had finished when an extension began.
      length: the final position of a shard. A position counts the steps of all phases.
      eval_every: the steps between two evaluations. It and the other `eval_` fields are None for
        a run without evaluation.
      checkpoints: the steps whose checkpoints are kept, as requested by any call so far.
      external: whether `to_gymnasium` recorded the run. It then has no checkpoint and no `program`.
      shards: the [trial, seed] pairs of each shard.
      sources: the SHA-256 digests of the scenario file, imported files and models, by name.
      program: `Program.fingerprint`. It and the other hashes are None before tracing.
      code: `Program.code`, which does not depend on `shard_width`.
      env_code: `Program.env_code`, which does not depend on the agent.
      eval_code: `Evaluator.code`.
      physics_code: `ProbeHooks.hash_untraced_physics`. Format 1 has none.
    """

    format_version: int = FORMAT_VERSION
    env: str
    scenario: dict[str, Any]
    spec: dict[str, Any]
    features: list[Any] = dataclasses.field(default_factory=list)
    agent: str
    learner: str
    origin: dict[str, Any] | None = None
    lifelong: bool = True
    settings: dict[str, dict[str, Any]]
    privileges: list[str]
    seeds: list[int]
    draw_index: int = 0
    steps: int
    finished_steps: int | None = None
    length: int
    bin_steps: int
    trace: list[int] | None
    trace_window: list[int]
    eval_every: int | None = None
    eval_action: str | None = None
    eval_steps: int | None = None
    checkpoints: list[int] = dataclasses.field(default_factory=list)
    external: bool = False
    engine: str
    platform: str
    device: str | None
    shard_width: int
    shards: list[list[Any]] = dataclasses.field(default_factory=list)
    sources: dict[str, str]
    versions: dict[str, str]
    commit: str | None
    machine: str | None = None
    created: str
    pretraining_steps: int = 0
    agent_bytes: int = 0
    program: str | None = None
    code: str | None = None
    env_code: str | None = None
    eval_code: str | None = None
    physics_code: str | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Converts a stored manifest of any format, and fills in the keys that format 1 omits."""
        defaults = {
            "learner": data["agent"].removeprefix("oracle_").removeprefix("context_"),
            "code": data["program"],
        }
        return cls(**defaults | {key: value for key, value in data.items() if key != "kind"})

    def to_json(self) -> dict[str, Any]:
        return {"kind": _KIND, **vars(self)}

    def with_steps(self, steps: int) -> Self:
        """Returns a copy that describes the same run with another number of steps."""
        return dataclasses.replace(
            self,
            steps=steps,
            length=self.get_position(steps),
            trace_window=list(get_trace_window(self.trace, steps)),
        )

    @property
    def horizon(self) -> int | None:
        """The maximum length of an episode, or None for a continuing task."""
        return self.spec["horizon"]

    def get_position(self, steps: int) -> int:
        """Returns a shard's position after its pretraining and `steps` further steps."""
        return self.length - self.steps + steps

    @property
    def checkpoint_positions(self) -> list[int]:
        return [self.get_position(step) for step in self.checkpoints]

    def build_spec(self) -> "Spec":
        """Returns the `Spec` of the environment. JSON has stored its tuples as lists."""
        from nsbench.environment import Spec

        tuples: dict[str, Any] = {k: tuple(x) for k, x in self.spec.items() if isinstance(x, list)}
        return Spec(**self.spec | tuples)


def read_manifest(directory: Path) -> Manifest | None:
    """Returns the manifest in `directory`, or None if it is not the directory of a run.

    Raises:
      RunError: if the manifest is damaged, or is missing although other files of a run exist.
    """
    path = directory / MANIFEST_NAME
    # The manifest is written first, so this order is safe while a run starts.
    has_run_files = any(any(directory.glob(pattern)) for pattern in _RUN_FILE_PATTERNS)
    data = files.read_index(path, _KIND, FORMAT_VERSION, has_run_files, _KEYS_WITHOUT_CHECKSUM)
    if data is None:
        return None
    with files.report_parse_errors(path):
        return Manifest.from_json(data)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Atomically replaces the manifest in `directory`."""
    files.write_json(directory / MANIFEST_NAME, manifest.to_json(), _KEYS_WITHOUT_CHECKSUM)


def describe_privileges(*manifests: Manifest) -> list[str]:
    """Returns one phrase for each privilege of these runs, and one for their pretraining."""
    phrases = format_privileges(name for manifest in manifests for name in manifest.privileges)
    steps = {manifest.pretraining_steps for manifest in manifests}
    if any(steps):
        prefix = "up to " if len(steps) > 1 else ""
        phrases.append(f"{prefix}{max(steps):,} steps of pretraining")
    return phrases


def format_privileges(privileges: Iterable[str]) -> list[str]:
    """Returns one phrase for each distinct privilege, in alphabetical order."""
    return [f"privileged: {name}" for name in sorted(set(privileges))]
