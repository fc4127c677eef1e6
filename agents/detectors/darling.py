"""DARLING's detectors (arXiv 2604.16684): Bernoulli GLR tests on the outcomes of each (s, a).

Given the state and the action, the outcome is independent of the policy. The tests therefore also
use the learner's own transitions, and need probe episodes only for the pairs that it avoids.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from nsbench.agent import Transition
from nsbench.agents.detectors.base import DETECTORS, Detector
from nsbench.agents.detectors.glr import GLR, compute_bernoulli_kl
from nsbench.agents.finite_mdp.base import FiniteIndexer, sample_masked_action
from nsbench.environment import Spec
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class DarlingSettings(Settings):
    delta: float = setting(4.5e-3, low=1e-30, high=1e6)  # δ, divided among the tested pairs.
    share: float = setting(1e-3, low=0, high=1)  # The probe fraction is share · √(1 + restarts).
    slots: int = setting(32, low=2, high=4096)  # The maximum vertex count of each GLR hull.


@DETECTORS.register("tabular")
class TabularDarling(Detector):
    """For each state and action, tests the reward and each next state's indicator.

    Its state is its settings and a `GLR` with a leading axis over the pairs of the probe set.
    """

    defaults = DarlingSettings()
    probes = True

    def __init__(self, spec: Spec, settings: DarlingSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.indexer = FiniteIndexer(spec, "DARLING's detector")
        self.probe_set, self.successor_features = self._design_tests()
        self.pair_count = int(self.probe_set.sum())
        self.stream_count = 1 + self.successor_features.shape[1]
        self.indexer.check_table_size(self.pair_count * self.stream_count * 4 * self.settings.slots)

    def _design_tests(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probe set [states, actions], and successor features [states, n] in [0, 1]."""
        shape = self.indexer.state_count, self.indexer.action_count
        return np.ones(shape, bool), np.eye(shape[0], dtype=np.float32)

    def init(self, key: jax.Array, settings: DarlingSettings) -> tuple[DarlingSettings, GLR]:
        test = GLR.init(self.stream_count, settings.slots)
        return settings, jax.vmap(lambda: test, axis_size=self.pair_count)()

    def update(self, state: tuple, transition: Transition, probing: jax.Array) -> tuple:
        """Updates the transition's pair. Outside the probe set, its row is out of bounds."""
        (settings, tests), step = state, self.indexer.index_transition(transition)
        rows = self.probe_set.cumsum().reshape(self.probe_set.shape) - 1
        rows = np.where(self.probe_set, rows, self.pair_count)
        row = jnp.asarray(rows, jnp.int32)[step.state, step.action]
        sample = jnp.append(step.reward, jnp.asarray(self.successor_features)[step.next_state])
        test, ratios = jax.tree.map(lambda x: x[row], tests).update(sample, compute_bernoulli_kl)
        tests = jax.tree.map(lambda x, new: x.at[row].set(new, mode="drop"), tests, test)
        threshold = test.get_threshold(settings.delta / self.pair_count)
        return (settings, tests), (row < self.pair_count) & (ratios.max() >= threshold), {}

    def probe_share(self, state: tuple, restarts: jax.Array) -> jax.Array:
        return state[0].share * jnp.sqrt(1.0 + restarts)

    def probe(self, obs: jax.Array, key: jax.Array) -> jax.Array:
        allowed = self.probe_set | ~self.probe_set.any(axis=1, keepdims=True)
        return sample_masked_action(jnp.asarray(allowed)[self.indexer.index_state(obs)], key)


@dataclasses.dataclass(frozen=True)
class LinearSettings(DarlingSettings):
    spans: int = setting(8, low=1, high=10**6)  # The number of disjoint bases in the probe set.


@DETECTORS.register("linear")
class LinearDarling(TabularDarling):
    """On pairs whose features span the space, tests the reward and the next state's features."""

    defaults = LinearSettings()

    def _design_tests(self) -> tuple[np.ndarray, np.ndarray]:
        features = self.indexer.get_features()
        pairs = features.reshape(-1, features.shape[-1]).astype(float)
        probe_set = np.zeros(len(pairs), bool)
        for _ in range(self.settings.spans):
            if not len(unused := np.flatnonzero(~probe_set)):
                break
            pivots = scipy.linalg.qr(pairs[unused].T, mode="r", pivoting=True)[1]
            probe_set[unused[pivots[: pairs.shape[1]]]] = True
        by_state = features.reshape(len(features), -1)
        scaled = (by_state - by_state.min(axis=0)) / np.maximum(np.ptp(by_state, axis=0), 1e-20)
        return probe_set.reshape(features.shape[:2]), scaled
