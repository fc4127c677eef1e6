"""Loads results. It runs no code from the directory, and starts no JAX backend."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from nsbench.errors import RunError, UsageError
from nsbench.storage.compatibility import check_joinable
from nsbench.storage.discovery import find_results
from nsbench.storage.schema import KEY_COLUMNS, TABLE_SCHEMAS
from nsbench.storage.shard_store import locate_table_file
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.stored_sweep import open_runs
from nsbench.utils.validation import require_integer

if TYPE_CHECKING:
    from nsbench.agent import Agent

_MAX_CACHED_BYTES = 2**28  # Larger results are read table by table, on first use.
_SEED_RUN_COLUMNS = [*KEY_COLUMNS, "steps", "budget", "diverged", "finished"]
_SEED_RUN_COLUMNS += ["failed", "failed_phase", "failed_step", "failed_field"]
_SEED_RUN_COLUMNS += ["privileges", "pretraining_steps", "agent_bytes", "external"]


def load(folder: str | os.PathLike[str]) -> "Results":
    """Opens a run, a sweep, or all the runs below a directory, whether finished or not.

    Args:
      folder: the directory. Of a sweep, only the reported runs are opened, without the tuning runs
        and the baselines.

    Raises:
      UsageError: if it contains no run, or two runs whose rows could not be distinguished.
      RunError: if a manifest or a status file is damaged.
    """
    sweeps, runs = find_results(Path(folder))
    return Results([*runs, *(run for x in sweeps for run in open_runs(x, x.list_reported_jobs()))])


def _declare_table(name: str, doc: str) -> "functools.cached_property[pd.DataFrame]":
    table_property = functools.cached_property(lambda results: results._read_table(name))
    table_property.__doc__ = doc
    return table_property


class Results:
    """The result tables at the time of loading, as pandas DataFrames.

    Every table has the columns env, agent, trial and seed.

    Attributes:
      runs: the stored runs.
      manifests: each run's manifest, by its directory.
    """

    def __init__(
        self, runs: Sequence[StoredRun], agent: "Agent | None" = None, keep_alive: object = None
    ) -> None:
        self.runs, self._agent, self._keep_alive = runs, agent, keep_alive
        self.manifests = {run.directory: run.manifest.to_json() for run in runs}
        check_joinable({run.directory: run.manifest for run in runs})
        self._shards = [shard for run in runs for shard in run.shards]
        paths = (locate_table_file(p) for shard in self._shards for p in shard.list_table_files())
        if sum(path.stat().st_size for path in paths if path.exists()) < _MAX_CACHED_BYTES:
            for shard in self._shards:
                shard.cache_tables()

    curves = _declare_table("curves", "One row per bin of steps.")
    episodes = _declare_table("episodes", "One row per finished episode.")
    segments = _declare_table("segments", "One row per segment.")
    stays = _declare_table("stays", "One row per dwell period, between two context changes.")
    by_age = _declare_table("by_age", "One row per bin of steps since a change, in each block.")
    alarms = _declare_table("alarms", "One row per change that the agent detected.")
    trace = _declare_table("trace", "One row per step of a bounded window.")
    beliefs = _declare_table("beliefs", "One row per sampled step, with the belief and context.")
    pretraining = _declare_table("pretraining", "One row per diagnostic and bin of pretraining.")
    evaluations = _declare_table("evaluations", "One row per evaluation and regime.")

    @functools.cached_property
    def lives(self) -> pd.DataFrame:
        """One row per seed run, with its progress, its failure and its privileges."""
        rows = []
        for shard in self._shards:
            shard.check_files_exist()
            run = shard.manifest
            for trial, seed, record in shard.list_seeds():
                failure = record["failure"] or {}
                row = [run.env, run.agent, trial, seed]
                row += [record["steps"], run.steps, record["diverged"], shard.is_finished]
                row += [bool(failure), *map(failure.get, ("phase", "step", "field"))]
                row += [",".join(run.privileges), run.pretraining_steps, run.agent_bytes]
                rows.append([*row, run.external])
        return pd.DataFrame(rows, columns=_SEED_RUN_COLUMNS).astype({"failed_step": "Int64"})

    def agent_state(
        self,
        seed: int,
        *,
        step: int | None = None,
        env: str | None = None,
        agent: str | None = None,
        trial: str | None = None,
    ) -> Any:
        """Returns one seed's agent state at its last save, or a failed seed's last finite state.

        Args:
          seed: the seed.
          step: one of the run's `checkpoints`, to return the state after that many steps.
          env: the scenario's name. It is required only if several seed runs match `seed`.
          agent: the agent's name, likewise.
          trial: the trial's label, likewise.

        Returns:
          The pytree that the agent's `act` takes. If the agent is not registered in this process,
          or its state now has other shapes, a dict of arrays by dotted name.
        """
        matches = [
            (run, shard.index, batch_index, label)
            for run in self.runs
            if env in (None, run.manifest.env) and agent in (None, run.manifest.agent)
            for shard in run.shards
            for batch_index, (label, stored_seed, _) in enumerate(shard.list_seeds())
            if stored_seed == seed and trial in (None, label)
        ]
        if len(matches) != 1:
            hint = " Also pass env, agent or trial." if matches else ""
            raise UsageError(f"{len(matches)} seed runs match seed {seed}.{hint}")
        run, shard_index, batch_index, label = matches[0]
        store = run.open_shard(shard_index)
        if not store.position:
            raise UsageError(f"seed {seed} has not been saved yet.")
        step = None if step is None else require_integer("step", step)
        arrays = {name: x[batch_index].copy() for name, x in store.read_agent_arrays(step).items()}
        from nsbench.analysis.agent_state import restore_agent_state  # Only this needs JAX.

        return restore_agent_state(arrays, run.manifest, label, self._agent)

    def __repr__(self) -> str:
        directory = os.path.commonpath(list(self.manifests)) if self.manifests else "no run"
        try:
            table = self.lives
        except RunError as error:
            return f"<Results of {directory}: {error}>"
        counts = f"{table.finished.sum()} finished, {table.failed.sum()} failed"
        return f"<Results of {directory}: {len(table)} seed runs, {counts}>"

    def _read_table(self, name: str) -> pd.DataFrame:
        order, columns = TABLE_SCHEMAS[name]
        tables = [table for shard in self._shards for table in shard.read_table(name)]
        if not tables:
            return pd.DataFrame(columns=KEY_COLUMNS + order + columns)
        table = pa.concat_tables(tables, promote_options="permissive")
        return table.sort_by([(key, "ascending") for key in KEY_COLUMNS + order]).to_pandas()
