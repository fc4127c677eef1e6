"""The probes of the environments that produced the reference results and the fixed returns.

`format_1.json` lists, by scenario, the values of `env_code` that these environments had in
format 1, and the physics libraries with which the probes were recorded.
"""

import json
from pathlib import Path
from typing import Any

from nsbench.storage.environment_identity import (
    StoredEnvironment,
    get_physics_versions,
    may_have_untraced_edits,
)
from nsbench.storage.manifest import Manifest
from nsbench.storage.probe import Probe, read_probe, write_probe
from nsbench.storage.stored_run import StoredRun
from nsbench.utils import files

DIRECTORY = Path(__file__).parent / "reference/probes"

_FORMAT_1_NAME = "format_1.json"


def load_probe(env: str) -> Probe | None:
    """Returns the reference's probe of the scenario `env`, or None if it has none."""
    return read_probe(_get_path(env))


def replace_probe(env: str, probe: Probe | None) -> None:
    """Stores the probe of an environment that differs from the previous reference's."""
    if probe:
        write_probe(_get_path(env), probe)
    else:
        _get_path(env).unlink(missing_ok=True)
    if (index := _read_format_1_index()).pop(env, None):
        with files.open_atomic(DIRECTORY / _FORMAT_1_NAME) as file:
            file.write(json.dumps(index, indent=1).encode() + b"\n")


def find_format_1_probe(run: Manifest) -> Probe | None:
    """Returns the reference's probe if the manifest shows that `run` had that environment."""
    entry = _read_format_1_index().get(run.env)
    if run.format_version > 1 or not entry or run.env_code not in entry["env_codes"]:
        return None
    has_same_versions = get_physics_versions(run).items() <= entry["versions"].items()
    return load_probe(run.env) if has_same_versions and not may_have_untraced_edits(run) else None


def read_environment(stored: StoredRun) -> StoredEnvironment:
    """Returns the manifest of `stored`, with its own probe or else `find_format_1_probe`."""
    run = stored.manifest
    probe = StoredEnvironment.read(stored.directory, run).probe
    return StoredEnvironment(run, probe or find_format_1_probe(run))


def _read_format_1_index() -> dict[str, dict[str, Any]]:
    path = DIRECTORY / _FORMAT_1_NAME
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _get_path(env: str) -> Path:
    return DIRECTORY / f"{files.make_slug(env)}.npz"
