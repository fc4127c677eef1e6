"""The time that this process has spent on compilation and physics, for the speed benchmark."""

import dataclasses


@dataclasses.dataclass
class Timings:
    """Cumulative durations in seconds."""

    compiling: float = 0.0
    compilation_count: int = 0  # The number of executables that were not in a persistent cache.
    physics: float = 0.0  # Inside MuJoCo's C engine.


TIMINGS = Timings()
