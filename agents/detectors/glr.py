"""The generalized likelihood ratio (GLR) test for a change of mean, in fixed memory.

The log ratio for a change after sample j is convex in (j, S_j), where S is the running sum. Its
maximum therefore lies on a vertex of that path's convex hull, and the hull of a random walk has
about ln n vertices per side (the idea of FOCuS, arXiv 2110.08205).
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.utils.control_flow import select_tree
from nsbench.utils.pytrees import declare_format_1_fields

MAX_SAMPLES = 2**24  # The largest count that float32 can reach. The test then resets.


def compute_gaussian_kl(p: jax.Array, q: jax.Array) -> jax.Array:
    """Returns KL(N(p, 1) ‖ N(q, 1))."""
    return 0.5 * (p - q) ** 2


def compute_bernoulli_kl(p: jax.Array, q: jax.Array) -> jax.Array:
    """Returns KL(Bernoulli(p) ‖ Bernoulli(q)). The test is valid for any samples in [0, 1].

    It is computed from p - q, because the test multiplies any rounding error by the sample count.
    """

    def compute_term(delta: jax.Array, q: jax.Array) -> jax.Array:
        return (q + delta) * jnp.log1p(jnp.maximum(delta / jnp.maximum(q, 1e-9), 1e-7 - 1))

    delta = jnp.clip(p, 0, 1) - q
    return compute_term(delta, q) + compute_term(-delta, 1 - q)


@declare_format_1_fields(compensation="lost")
class GLR(NamedTuple):
    """The state of the tests of several streams that receive their samples together.

    Each stream has two rows, for its lower and its upper hull. A row's slots are unordered, and a
    free slot holds the origin. Slots are on the last axis, which a CPU vectorizes.
    """

    samples: jax.Array  # [] n.
    total: jax.Array  # [rows] S_n.
    compensation: jax.Array  # [rows] The accumulated rounding error of `total`.
    corner_samples: jax.Array  # [rows, slots] j at each vertex.
    corner_totals: jax.Array  # [rows, slots] S_j at each vertex.

    @classmethod
    def init(cls, stream_count: int, slot_count: int) -> Self:
        rows = 2 * stream_count
        shapes = (), (rows,), (rows,), (rows, slot_count), (rows, slot_count)
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    def update(self, x: jax.Array, kl: Callable) -> tuple["GLR", jax.Array]:
        """Adds one sample to each stream.

        Args:
          x: [stream_count] the samples.
          kl: `compute_gaussian_kl` or `compute_bernoulli_kl`.

        Returns:
          The new state, and each stream's maximum log ratio [stream_count]. It is exact until a
          hull has more vertices than slots. The oldest is then dropped, which gives a lower bound.
        """
        n, increment = self.samples + 1, jnp.tile(x, 2) + self.compensation
        total = self.total + increment
        j, total_j = self.corner_samples, self.corner_totals
        mean, mean_after = total[:, None] / n, (total[:, None] - total_j) / (n - j)
        ratios = j * kl(total_j / jnp.maximum(j, 1), mean) + (n - j) * kl(mean_after, mean)

        # The hull's new edge is the steepest from any vertex. Later vertices become interior.
        slopes = np.repeat(np.array([1, -1], np.float32), len(x))[:, None] * mean_after
        is_steepest = slopes == slopes.max(axis=1, keepdims=True)
        kept = j <= jnp.min(jnp.where(is_steepest, j, n), axis=1, keepdims=True)
        is_free = np.arange(j.shape[1]) == jnp.argmin(kept * j, axis=1, keepdims=True)
        j = jnp.where(is_free, n, kept * j)
        total_j = jnp.where(is_free, total[:, None], kept * total_j)
        state = GLR(n, total, increment - (total - self.total), j, total_j)
        state = select_tree(n == MAX_SAMPLES, jax.tree.map(jnp.zeros_like, state), state)
        return state, (n < MAX_SAMPLES) * ratios.max(axis=1).reshape(2, -1).max(axis=0)

    def get_threshold(self, delta: float) -> jax.Array:
        """Returns the alarm threshold log(n^1.5 / δ)."""
        return 1.5 * jnp.log(jnp.maximum(self.samples, 1)) - jnp.log(delta)
