"""Baselines that all commands share, in the directory of the compilation cache."""

import functools
import json
import warnings

from nsbench.experiments.baselines.storage import Baselines, decode_baselines, encode_baselines
from nsbench.runtime.compilation_cache import open_cache
from nsbench.storage.provenance import hash_source_files

# The code that steps, records and summarizes a baseline. A trace covers only part of it.
_SOURCE_PACKAGES = ("analysis", "envs", "experiments/baselines", "recording", "runtime", "storage")


def read_cached_baselines(key: str | None) -> Baselines:
    """Returns the entry `key`, or {} if `key` is None, the cache is off or the entry is corrupt."""
    entry = cache.read_entry(key) if key and (cache := open_cache()) else None
    return decode_baselines(json.loads(entry)) if entry else {}


def add_cached_baselines(key: str | None, baselines: Baselines) -> None:
    """Adds seeds to the entry `key`. A concurrent writer can drop them, which only costs time."""
    if key and (cache := open_cache()):
        merged = read_cached_baselines(key) | baselines
        try:
            cache.write_entry(key, json.dumps(encode_baselines(merged)).encode())
        except OSError as error:
            warnings.warn(f"cannot cache baselines in {cache.path}: {error.strerror}", stacklevel=2)


@functools.cache
def hash_package_source() -> str:
    """Returns a hash of the source files that can change a baseline."""
    return hash_source_files("*.py", *(f"{package}/**/*.py" for package in _SOURCE_PACKAGES))
