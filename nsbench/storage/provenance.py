"""Identifies the installed software, for the manifest and for cache keys."""

import functools
import hashlib
import json
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import nsbench

_LIBRARIES = "jax jaxlib flax optax mujoco mujoco-mjx gymnasium brax numpy orbax-checkpoint pyarrow"


@functools.cache
def get_versions() -> dict[str, str]:
    """Returns the versions of Python, nsbench and the libraries that affect a run."""
    versions = {name: metadata.version(name) for name in ["nsbench", *_LIBRARIES.split()]}
    return {"python": platform.python_version()} | versions


@functools.cache
def get_commit() -> str | None:
    """Returns nsbench's commit, if it runs from a checkout or was installed from git."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        output = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
        return output.strip() or None
    direct_url = json.loads(metadata.distribution("nsbench").read_text("direct_url.json") or "{}")
    return direct_url.get("vcs_info", {}).get("commit_id")


def hash_source_files(*patterns: str) -> str:
    """Returns a hash of the package's files that match the glob `patterns`."""
    roots = map(Path, nsbench.__path__)
    paths = sorted(path for root in roots for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
