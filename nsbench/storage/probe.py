"""The stored form of a probe. Reading it imports no JAX and runs no code from the file."""

import dataclasses
import functools
import hashlib
import io
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from nsbench.errors import RunError
from nsbench.utils import files

PROBE_NAME = "probe.npz"
# If the output of `record_probe` changes, increment this and record the reference probes again.
PROBE_VERSION = 1

# The quantity in each column of a rollout and of an interval, by its name in messages.
ROLLOUT_COLUMNS = (
    "contexts",
    "contexts",
    "initial observations",
    "dynamics or observations",
    "dynamics or observations",
    "dynamics or observations",
    "terminations",
    "truncations",
    "rewards",
    "regrets",
)
INTERVAL_COLUMNS = ("schedules", "schedules", "schedules", "truncations", "terminations", "rewards")


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """The responses of an environment to fixed keys and actions.

    The arrays of a probe for fewer steps are prefixes of those for more steps. NaN marks a value
    that is too sensitive to rounding to be compared.

    Attributes:
      engine: the engine on which it was recorded.
      steps: the number of steps of the schedule that it covers.
      has_images: whether the observations are images.
      rollouts: by name, a [rollouts, steps, `ROLLOUT_COLUMNS`] array.
      intervals: by name, an [intervals, `INTERVAL_COLUMNS`] array of sums over consecutive steps.
    """

    engine: str
    steps: int
    has_images: bool
    rollouts: dict[str, np.ndarray]
    intervals: dict[str, np.ndarray]

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of the engine and the arrays."""
        arrays = [*self.rollouts.values(), *self.intervals.values()]
        return hashlib.sha256(self.engine.encode() + b"".join(x.tobytes() for x in arrays)).digest()

    def to_bytes(self) -> bytes:
        """Returns the contents of a compressed `.npz` file."""
        arrays: dict[str, Any] = {f"rollouts.{name}": x for name, x in self.rollouts.items()}
        arrays |= {f"intervals.{name}": x for name, x in self.intervals.items()}
        scalars = {name: getattr(self, name) for name in ("engine", "steps", "has_images")}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, version=PROBE_VERSION, names=list(arrays), **scalars, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self | None:
        """Inverts `to_bytes`. Returns None for a probe of another `PROBE_VERSION`."""
        if name := zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError(f"the checksum of {name} does not match.")
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            if file["version"] != PROBE_VERSION:
                return None
            fields: dict[str, dict[str, np.ndarray]] = {"rollouts": {}, "intervals": {}}
            for key in file["names"].tolist():
                field, name = key.split(".")
                fields[field][name] = file[key]
            return cls(str(file["engine"]), int(file["steps"]), bool(file["has_images"]), **fields)


def read_probe(path: Path) -> Probe | None:
    """Returns the probe in `path`, or None if it is absent. Raises RunError if it is damaged."""
    if not path.exists():
        return None
    try:
        return Probe.from_bytes(path.read_bytes())
    except Exception as error:  # zipfile raises many types, depending on the damaged field.
        raise RunError(f"{path} is damaged: {error}") from None


def write_probe(path: Path, probe: Probe) -> None:
    """Atomically replaces the file `path`."""
    with files.open_atomic(path) as file:
        file.write(probe.to_bytes())
