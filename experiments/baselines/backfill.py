"""Computes the baselines that a stored run lacks, from the scenario in its manifest."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from nsbench.envs.parsing import scenario
from nsbench.errors import UsageError
from nsbench.execution.progress import ProgressDisplay
from nsbench.experiments.baselines.jobs import BaselineRequest, compute_baselines
from nsbench.experiments.baselines.storage import Baselines
from nsbench.runtime import hardware
from nsbench.storage.compatibility import get_scenario_identity
from nsbench.storage.environment_identity import has_same_code, may_have_untraced_edits
from nsbench.storage.manifest import Manifest

# In units of `BaselineRequest.estimate_cost`. This limits a report to minutes on one core.
_MAX_COST = 40


def backfill_baselines(run: Manifest, seeds: Sequence[int]) -> Baselines:
    """Returns the baselines for `seeds` of `run`. It writes only to the cache.

    Only registered tasks are built, so no code from the run's directory is executed. The result is
    empty unless they trace to the run's own environment. Seeds that the cache lacks are omitted if
    they are too expensive, or need a GPU that is absent.
    """
    try:
        engine = "auto" if run.engine == "jax" else run.engine
        env = scenario.build_env(run.scenario, run.env, engine, {})
    except UsageError:  # Its task or a wrapper is not registered. The report names the seeds.
        return {}
    with tempfile.TemporaryDirectory(prefix="nsbench-") as directory:
        request = BaselineRequest.from_manifest(Path(directory), env, run)
        if not _is_same_environment(run, request.manifest):
            return {}
        cached = request.read_cached(seeds)
        cost = request.estimate_cost(len(request.find_missing_seeds(cached, seeds)))
        if cost > _MAX_COST or (run.platform != "cpu" and not hardware.list_gpus()):
            return cached
        listeners = [ProgressDisplay(f"baselines of {run.env}")] if cost > 1 else []
        return compute_baselines(request, seeds, None, listeners)


def _is_same_environment(stored: Manifest, rebuilt: Manifest) -> bool:
    if get_scenario_identity(stored) != get_scenario_identity(rebuilt):
        return False
    return has_same_code(stored, rebuilt) and not may_have_untraced_edits(stored)
