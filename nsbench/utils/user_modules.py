"""Imports the Python files that a user names with `--import`."""

import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from pathlib import Path

from nsbench.errors import UsageError

IMPORTED: dict[Path, bytes] = {}
"""The source of each imported file. Workers execute these bytes, and the run stores a copy."""


def get_imported_sources() -> dict[str, bytes]:
    """Returns the source of each imported file, by file name."""
    return {path.name: source for path, source in IMPORTED.items()}


def restore_imports(path: Sequence[str], imported: Mapping[Path, bytes]) -> None:
    """Reproduces the `sys.path` and the `IMPORTED` files of another process."""
    sys.path[:] = path
    for file, source in imported.items():
        import_file(file, source)


def import_file(path: Path, source: bytes | None = None) -> None:
    """Executes a Python file once, so that it registers its components. `source` replaces it."""
    path = path.expanduser().absolute()
    if path in IMPORTED:
        return
    if any(path.stem == other.stem for other in IMPORTED):
        raise UsageError(f"two imported files are called {path.name}. Rename one.")
    # The prefix keeps a user's random.py from shadowing the standard module.
    module = types.ModuleType(f"nsbench_import_{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        source = path.read_bytes() if source is None else source
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"cannot import {path}{line}: {type(error).__name__}: {error}") from None
    IMPORTED[path] = source
