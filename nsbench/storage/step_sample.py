"""A bounded, deterministic sample of the steps of a whole run.

A run is divided into blocks of 2^level steps, with the smallest level that gives at most
`MAX_SAMPLE_SIZE` blocks. The sample has one step of each block. A hash selects it from the sampled
steps of the block's two halves, so a periodic schedule cannot alias with the sample.

The sample of a longer run, restricted to a shorter run's steps, is a subset of the shorter run's
sample. A recorder therefore stores step t if a run of t + 1 steps samples it, and a reader filters
those rows for the final length. Neither has any state.
"""

import numpy as np

MAX_SAMPLE_SIZE = 4096


def is_sampled(steps: np.ndarray, step_count: int | np.ndarray) -> np.ndarray:
    """Returns whether each of `steps` is in the sample of a run of `step_count` steps."""
    levels = np.frexp((np.asarray(step_count) - 1) // MAX_SAMPLE_SIZE)[1]  # The bit length.
    levels, sampled = np.broadcast_to(levels, steps.shape), steps < step_count
    indices = np.flatnonzero(sampled)
    for level in range(levels.max(initial=0)):
        indices = indices[levels[indices] > level]
        blocks = steps[indices] >> level
        selected = (blocks & 1) == _select_half(blocks >> 1, level)
        sampled[indices[~selected]] = False
        indices = indices[selected]
    return sampled


def _select_half(blocks: np.ndarray, level: int) -> np.ndarray:
    """Returns one pseudorandom bit per block. Stored runs depend on these values."""
    bits = (blocks.astype(np.uint64) * 64 + (level + 1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 32)) * np.uint64(0xD6E8FEB86659FD93)
    return (bits >> 63).astype(np.int64)
