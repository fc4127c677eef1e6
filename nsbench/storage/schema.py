"""The format version and the tables of a stored run."""

import itertools
from collections.abc import Sequence

FORMAT_VERSION = 2
DEFAULT_TRACE_STEPS = 5_000
RETURN_STEPS = 1_000  # A task without episodes reports its reward per this many steps.
KEY_COLUMNS = ["env", "agent", "trial", "seed"]

# For each table: the columns that order a seed's rows, and the other columns of an empty table.
TABLE_SCHEMAS = {
    "curves": (["step"], ["reward"]),
    "episodes": (["step"], ["episode_return", "length", "terminated"]),
    "segments": (["start"], ["length", "changed", "reward"]),
    "stays": (["start"], ["length", "regime", "first_reward", "last_reward", "dip", "recovery"]),
    "by_age": (["step", "after_change", "age"], ["reward", "count"]),
    "alarms": (["step"], []),
    "trace": (["step"], ["reward"]),
    "beliefs": (["step"], []),
    "pretraining": (["phase", "name", "step"], ["value"]),
    "evaluations": (
        ["step", "regime"],
        ["held_out", "episode_return", "episode_count", "diverged", "complete"],
    ),
}
# The other columns of `evaluations` are the factors and the network diagnostics.
EVALUATION_COLUMNS = (*KEY_COLUMNS, *itertools.chain(*TABLE_SCHEMAS["evaluations"]))


def get_trace_window(trace: Sequence[int] | None, steps: int) -> tuple[int, int]:
    """Returns the steps [start, stop) of the table `trace`. `trace=None` selects the last ones."""
    return (trace[0], trace[1]) if trace else (max(steps - DEFAULT_TRACE_STEPS, 0), steps)
