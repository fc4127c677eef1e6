"""Selects the stored agents from which a deployment starts, and reads their states."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nsbench.context_encoding import ContextEncoding
from nsbench.environment import MAX_STEPS
from nsbench.errors import RunError, UsageError, make_unknown_name_error
from nsbench.runtime.job import MAX_SEED
from nsbench.storage.compatibility import check_joinable
from nsbench.storage.discovery import find_results
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.stored_sweep import get_reportable_sweep
from nsbench.utils.validation import require_integer


class SourceRun:
    """One trial of one agent on one scenario. The arguments are those of `deploy`.

    The seeds of a trial can be in several runs, as in a sweep that was extended with more seeds.

    Attributes:
      manifest: the manifest of the first of those runs.
      settings: the trial's flattened settings.
      trained_steps: the number of steps after pretraining at which the states were stored.
      encodings: the context encodings with which the agents were trained.
      draw_index: that of the deployment's `Job`. Without a `seed_shift` it is one more than the
        run's, so that no two runs in a chain of deployments have the same random draws.
      seeds: the seeds that can start from the run: its own, plus `seed_shift`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        trial: str | None,
        seed_shift: int | None = None,
        step: int | None = None,
        *,
        agent: str | None = None,
        env: str | None = None,
    ) -> None:
        self.directory = Path(directory).expanduser().absolute()
        if not self.directory.is_dir():
            raise UsageError(f"there is no nsbench run in {directory}.")
        self.step = None if step is None else require_integer("step", step, 1, MAX_STEPS)
        selected = _select_trials(self.directory, env, agent, trial)
        runs = [_open_deployable_run(x, self.step) for x in selected]
        check_joinable({run.directory: run.manifest for run in runs})
        self.manifest, self.trial = runs[0].manifest, selected[0].trial
        self.settings = self.manifest.settings[self.trial]
        self.trained_steps = self.step or self.manifest.steps
        self.encodings = [ContextEncoding(*fields) for fields in self.manifest.features]
        self.seed_shift, self.draw_index = 0, self.manifest.draw_index + 1
        if seed_shift is not None:
            self.draw_index = self.manifest.draw_index
            self.seed_shift = require_integer("seed_shift", seed_shift, 0, MAX_SEED)
        self._indices = {
            seed + self.seed_shift: (run, shard, batch_index)
            for run in runs
            for shard, seed_keys in enumerate(run.manifest.shards)
            for batch_index, (label, seed) in enumerate(seed_keys)
            if label == self.trial
        }
        self.seeds = list(self._indices)

    def check_seeds(self, seeds: Sequence[int]) -> None:
        """Raises UsageError if one of `seeds` is not in `self.seeds`."""
        if missing := [seed for seed in seeds if seed not in self._indices]:
            raise UsageError(
                f"{self.directory} has no agent for seed {missing[0]}. Its {len(self.seeds)} seeds "
                f"range from {min(self.seeds)} to {max(self.seeds)}, including any seed_shift."
            )

    def get_run_directory(self, seed: int) -> Path:
        """Returns the directory of the run that holds `seed`."""
        return self._indices[seed][0].directory

    def get_failure(self, seed: int) -> dict[str, Any] | None:
        """Returns the phase, step and field at which `seed` failed, if it did before `step`."""
        run, shard, batch_index = self._indices[seed]
        return run.shards[shard].get_failure(batch_index, self.step)

    def read_arrays(self, seeds: Sequence[int]) -> dict[str, np.ndarray]:
        """Returns the leaves [len(seeds), ...] of the agent states, by dotted name."""
        indices, arrays = [self._indices[seed] for seed in seeds], {}
        for run, shard in {index[:2] for index in indices}:
            store = run.open_shard(shard)
            if self.step is None and store.position != run.manifest.length:
                raise RunError(f"the run in {run.directory} has changed since it was deployed.")
            arrays[run, shard] = store.read_agent_arrays(self.step)
        return {
            name: np.stack([arrays[run, shard][name][row] for run, shard, row in indices])
            for name in arrays[indices[0][:2]]
        }


class _StoredTrial(NamedTuple):
    """One trial of one run, which need not have started."""

    env: str
    agent: str
    trial: str
    directory: Path
    steps: int | None = None  # The length that a sweep requests of the run.
    is_chosen: bool = False  # Whether the tuning of a sweep chose the trial.


def _list_trials(directory: Path) -> list[_StoredTrial]:
    """Returns the trials of the runs in and below `directory`. Of a sweep, the reported ones."""
    sweeps, runs = find_results(directory)
    trials = [
        _StoredTrial(run.manifest.env, run.manifest.agent, trial, run.directory)
        for run in runs
        for trial in run.manifest.settings
    ]
    for sweep in map(get_reportable_sweep, sweeps):
        chosen = {(choice.env, choice.agent, choice.trial) for choice in sweep.choices}
        for job in sweep.list_reported_jobs():
            for key in ((job.env, job.agent, trial) for trial in job.trials):
                path = sweep.directory / job.path
                trials.append(_StoredTrial(*key, path, job.steps, key in chosen))
    if not trials:
        raise UsageError(f"the sweep in {directory} has no reported runs yet.")
    return trials


def _select_trials(
    directory: Path, env: str | None, agent: str | None, trial: str | None
) -> list[_StoredTrial]:
    """Returns the parts of the one trial that matches the arguments that are not None."""
    trials = _list_trials(directory)
    if len({x.agent for x in trials}) == 1:
        agent = None  # It can name a replacement for the stored agent, which `deploy` checks.
    requested = {"env": env, "agent": agent, "trial": trial}
    for field, name in requested.items():
        names = sorted({getattr(x, field) for x in trials})
        if name is not None and name not in names:
            raise make_unknown_name_error(f"{field} of {directory}:", name, names)
        trials = [x for x in trials if name in (None, getattr(x, field))]
    for field, argument in (("env", "from_env"), ("agent", "agent"), ("trial", "trial")):
        if field == "trial":
            trials = [x for x in trials if x.is_chosen] or trials
        if len(names := sorted({getattr(x, field) for x in trials})) > 1:
            raise UsageError(
                f"{directory} has {len(names)} {field}s. Choose one with {argument}: "
                f"{', '.join(map(repr, names))}."
            )
    return trials


def _open_deployable_run(trial: _StoredTrial, step: int | None) -> StoredRun:
    """Opens the run of `trial` at a length at which it has the checkpoint `step`, or its last."""
    run = StoredRun.open(trial.directory, trial.steps)
    if run and run.manifest.external:
        raise UsageError(
            f"{trial.directory} was recorded through to_gymnasium, so it has no agent state."
        )
    finished = run and run.get_finished_run()
    if finished and step in (None, *finished.checkpoint_steps):
        return finished
    if run is None or step is None:
        raise UsageError(
            f"the run in {trial.directory} has not finished, so it cannot be deployed."
        )
    # The last save of an unfinished run is temporary, unless it is a requested checkpoint.
    steps = set(run.checkpoint_steps) & set(run.manifest.checkpoints)
    if step in steps:
        return run
    steps.update(finished.checkpoint_steps if finished else ())
    raise UsageError(
        f"{trial.directory} has no checkpoint at step {step}. Its checkpoints: "
        f"{', '.join(map(str, sorted(steps))) or 'none yet'}."
    )
