"""The public functions that convert results into tables of scores and metrics."""

import collections
import functools
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from nsbench.analysis import scores
from nsbench.analysis.continual import ContinualMetrics
from nsbench.analysis.results import Results
from nsbench.analysis.scores import SCORES, ScoreScale
from nsbench.analysis.seed_reader import read_seed_runs
from nsbench.errors import UsageError
from nsbench.experiments.baselines import storage
from nsbench.experiments.baselines.storage import BASELINE_NAMES, Baselines, SeedKey
from nsbench.experiments.reference_probes import read_environment
from nsbench.experiments.scoring.scales import find_scale
from nsbench.experiments.scoring.seed_metrics import read_continual_metrics, read_parent_sweep
from nsbench.experiments.suite import Suite, load_suite
from nsbench.storage.schema import KEY_COLUMNS
from nsbench.storage.stored_run import StoredRun

SuiteArgument = Suite | str | os.PathLike[str] | None


def compute_scores(results: Results, suite: SuiteArgument = None) -> pd.DataFrame:
    """Computes each seed run's score: its final return on the scenario's fixed scale.

    Args:
      results: the result of `load`, `run` or `sweep`.
      suite: a suite or its file, whose fixed returns replace the stored and the built-in ones.

    Returns:
      One row per seed run that has ended, with the columns env, agent, trial, seed, failed, final,
      lifetime and score. A failed seed has the lowest return of any finished seed or baseline
      on its scenario. The score is NaN, with a warning, if no fixed returns apply.
    """
    rows = []
    for scenario in _list_scenarios(results, suite):
        table = scenario.returns.drop(columns="draw_index")
        for name in SCORES if table["failed"].any() else ():
            others = [baseline.scores[name] for baseline in scenario.baselines.values()]
            others = others or [scenario.scale.baseline if scenario.scale else math.nan]
            table[name] = scores.impute_failures(table[name], table["failed"], others)
        table["score"] = scenario.scale.normalize(table["final"]) if scenario.scale else math.nan
        rows += table.to_dict("records")
        if scenario.reason:
            warnings.warn(f"no score on {scenario.name}: {scenario.reason}.", stacklevel=2)
    return _make_table(rows, ["failed", *SCORES, "score"])


def compute_continual_metrics(results: Results, suite: SuiteArgument = None) -> pd.DataFrame:
    """Computes forgetting, transfer and loss of plasticity, which docs/metrics.md defines.

    Args:
      results: the result of `load`, `run` or `sweep`, with `eval_every` or `forward_transfer`.
      suite: a suite or its file, whose fixed returns replace the stored and the built-in ones.

    Returns:
      One row per finished seed run, with the columns env, agent, trial, seed, unit, learned,
      forgetting, backward_transfer, forward_transfer, isolated_forgetting, zero_shot_transfer,
      plasticity_loss, plasticity_loss_new and held_out_score. `unit` is "score", or "return" if no
      fixed returns apply. Where `learned` is False, the agent has learned nothing to retain, and a
      report hides its metrics.

    Raises:
      UsageError: if no finished seed run has evaluations or from-scratch runs.
    """
    rows = []
    for scenario in _list_scenarios(results, suite):
        unit = "score" if scenario.scale else "return"
        for stored in scenario.runs:
            for shard in range(len(stored.manifest.shards)):
                by_seed = read_continual_metrics(stored, shard, scenario.scale)
                for (trial, seed), metrics in by_seed.items():
                    agent = stored.manifest.agent
                    row = {"env": scenario.name, "agent": agent, "trial": trial, "seed": seed}
                    row |= {"unit": unit, "learned": (agent, trial) in scenario.learners}
                    rows.append(row | metrics._asdict())
    if not rows:
        raise UsageError("no finished seed run has evaluations. Run with eval_every.")
    return _make_table(rows, ["unit", "learned", *ContinualMetrics._fields])


class _ScenarioRuns:
    """The runs of one scenario and budget, with their returns, baselines and scale.

    Attributes:
      scale: None if no fixed returns apply. `reason` then says why.
      returns: the `SCORES` of each seed run that has ended.
    """

    def __init__(self, runs: list[StoredRun], suite: Suite | None) -> None:
        self.runs, self.name = runs, runs[0].manifest.env
        found = [find_scale([read_environment(x)], [x.directory], suite) for x in runs]
        self.reason = next((x for x in found if isinstance(x, str)), "")
        scales = {(x.baseline, x.expert): x for x in found if isinstance(x, ScoreScale)}
        if len(scales) > 1:
            self.reason = "its runs have different fixed returns"
        self.scale = None if self.reason else next(iter(scales.values()))
        rows = [row for stored in runs for row in _read_returns(stored)]
        self.returns = _make_table(rows, ["draw_index", "failed", *SCORES]).astype({"failed": bool})

    @functools.cached_property
    def baselines(self) -> Baselines:
        """The stored baselines, and the missing ones that can be computed, as in a report."""
        baselines: Baselines = {}
        for stored in self.runs:
            sweep = read_parent_sweep(stored.directory)
            loaded = storage.load_baselines(stored.directory, stored.manifest, sweep)
            storage.merge_baselines(baselines, loaded)
        for run in (stored.manifest for stored in self.runs if stored.manifest.env_code):
            keys = (SeedKey(run.draw_index, seed) for seed in run.seeds)
            if seeds := [x.seed for x in keys if not storage.has_random_baseline(baselines, x)]:
                # This imports JAX, which results with stored baselines do not need.
                from nsbench.experiments.baselines.backfill import backfill_baselines

                storage.merge_baselines(baselines, backfill_baselines(run, seeds))
        return baselines

    @functools.cached_property
    def learners(self) -> set[tuple[str, str]]:
        """The (agent, trial) pairs for which `has_learned` holds."""
        finished = self.returns[~self.returns["failed"]].to_dict("records")
        by_agent: dict[tuple[str, str], dict[SeedKey, list[float]]] = {}
        for row in finished:
            seeds = by_agent.setdefault((row["agent"], row["trial"]), {})
            seeds[SeedKey(row["draw_index"], row["seed"])] = [row[name] for name in SCORES]
        known = {key: [x.scores[name] for name in SCORES] for key, x in self.baselines.items()}
        known |= {(a, key): x for (a, _), seeds in by_agent.items() for key, x in seeds.items()}
        learners = set()
        for agent, seeds in by_agent.items():
            names = [x for x in BASELINE_NAMES if all((x, key) in known for key in seeds)]
            baselines = np.array([[known[name, key] for key in seeds] for name in names])
            if scores.has_learned(list(seeds.values()), baselines, self.scale):
                learners.add(agent)
            elif not names and not self.scale:
                message = (
                    f"learned is False for {agent[0]} on {self.name}, because its seeds have no "
                    "baseline. Run the agents random and zero on them, and load all runs."
                )
                warnings.warn(message, stacklevel=4)
        return learners


def _list_scenarios(results: Results, suite: SuiteArgument) -> Iterator[_ScenarioRuns]:
    if not isinstance(results, Results):
        raise UsageError(f"results must be the result of load, run or sweep, not {results!r}.")
    loaded = suite if suite is None or isinstance(suite, Suite) else load_suite(suite)
    groups = collections.defaultdict(list)
    for run in results.runs:
        groups[run.manifest.env, run.manifest.steps].append(run)
    for runs in groups.values():
        yield _ScenarioRuns(runs, loaded)


def _read_returns(stored: StoredRun) -> Iterator[dict[str, Any]]:
    run = stored.manifest
    for shard in range(len(run.shards)):
        for x in read_seed_runs(stored, shard, scores.RETURN_TABLES):
            if x.ended:
                row = {"env": run.env, "agent": run.agent, "trial": x.trial, "seed": x.seed}
                row |= {"draw_index": run.draw_index, "failed": bool(x.failure)}
                yield row | scores.Returns.from_seed_run(x).compute_scores(x.budget)


def _make_table(rows: list[Any], columns: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=[*KEY_COLUMNS, *columns])
    return table.sort_values(KEY_COLUMNS, ignore_index=True)
