"""The baselines that a run or a sweep keeps in its directory. Reading them does not import JAX."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nsbench.analysis import scores
from nsbench.analysis.seed_reader import read_sweep_seed_runs
from nsbench.experiments.baselines.estimation import SeedBaseline, summarize_full_run
from nsbench.storage.compatibility import hash_json
from nsbench.storage.manifest import Manifest
from nsbench.storage.sweep_index import BASELINES, FORMAT_1_BASELINES, SweepIndex
from nsbench.utils import files

BASELINE_NAMES = ("random", "zero")

_FORMAT_1_FILE_NAME = "yardsticks.json"


class SeedKey(NamedTuple):
    """Identifies a seed's random draws. Runs on one scenario with equal keys have equal regimes."""

    draw_index: int
    seed: int


Baselines = dict[tuple[str, SeedKey], SeedBaseline]
"""The baselines by (agent name, seed key)."""


@dataclasses.dataclass(frozen=True)
class BaselineFile:
    """The contents of one file in `baselines/`. The field names are its keys.

    Attributes:
      env_code: as in the manifests of the runs to which the baselines apply.
      env_hash: a hash of the environment's definition, files, code and compiled model.
    """

    env: str
    steps: int
    env_code: str
    env_hash: str
    baselines: Baselines

    def write_to(self, directory: Path) -> None:
        """Writes the file under a name that depends on its seeds, so Slurm tasks never collide."""
        suffix = hash_json(self.env_hash, sorted(self.baselines))[:12]
        path = directory / BASELINES / f"{files.make_slug(self.env)}-{self.steps}-{suffix}.json"
        with files.report_write_errors(directory):
            files.write_json(path, vars(self) | {"baselines": encode_baselines(self.baselines)})


def read_baseline_files(directory: Path, env: str) -> Iterator[BaselineFile]:
    """Yields the files for the scenario `env` in the directory of a run or a sweep."""
    for path in sorted((directory / BASELINES).glob(f"{files.make_slug(env)}-*.json")):
        data = files.read_json(path)
        if data["env"] == env:
            data["baselines"] = decode_baselines(data["baselines"])
            yield BaselineFile(**data)


def load_baselines(directory: Path, run: Manifest, sweep: SweepIndex | None) -> Baselines:
    """Returns the baselines for `run.steps` steps, from the run's `directory` or its `sweep`."""
    baselines = _read_format_1_sweep(sweep, run) if sweep else {}
    baselines |= _read_format_1_run(directory, run)
    for file in read_baseline_files(sweep.directory if sweep else directory, run.env):
        if file.steps == run.steps and run.env_code in (None, file.env_code):
            baselines |= file.baselines
    return baselines


def merge_baselines(baselines: Baselines, others: Baselines) -> None:
    """Adds `others` to `baselines`. They replace only an entry of format 1, which has no curve."""
    for key, baseline in others.items():
        if key not in baselines or not baselines[key].curve:
            baselines[key] = baseline


def has_random_baseline(baselines: Baselines, key: SeedKey) -> bool:
    """Returns whether `key` has a random baseline with a curve, which format 1 lacks."""
    return ("random", key) in baselines and bool(baselines["random", key].curve)


def select_baselines(baselines: Baselines, name: str) -> dict[SeedKey, SeedBaseline]:
    """Returns the baselines of the agent `name`, sorted by seed."""
    return {key: value for (agent, key), value in sorted(baselines.items()) if agent == name}


def encode_baselines(baselines: Baselines) -> list[dict[str, Any]]:
    """Returns one JSON record for each baseline."""
    return [
        {"agent": name, **key._asdict(), **baseline._asdict()}
        for (name, key), baseline in sorted(baselines.items())
    ]


def decode_baselines(records: Iterable[Mapping[str, Any]]) -> Baselines:
    """Returns the baselines that `encode_baselines` converted to `records`."""
    return {
        (record["agent"], SeedKey(record["draw_index"], record["seed"])): SeedBaseline(
            *(record[field] for field in SeedBaseline._fields)
        )
        for record in records
    }


def _read_format_1_run(directory: Path, run: Manifest) -> Baselines:
    """Returns the sample that format 1 stored for the first seeds, if it covers all steps."""
    path, baselines = directory / _FORMAT_1_FILE_NAME, {}
    if not path.is_file():
        return {}
    with files.report_parse_errors(path):
        for name, sample in files.read_json(path, require_checksum=False).items():
            seeds = run.seeds if sample["steps"] == run.steps else []
            for seed, value, rate in zip(seeds, sample["returns"], sample["rates"], strict=False):
                values = {"final": math.nan, "lifetime": value, "total_reward": rate * run.steps}
                baselines[name, SeedKey(0, seed)] = SeedBaseline(values, {}, {}, [], [])
    return baselines


def _read_format_1_sweep(sweep: SweepIndex, run: Manifest) -> Baselines:
    """Returns the seeds of a format 1 sweep's baseline job, if they have the length of `run`."""
    points = scores.get_curve_points(run, run.steps)
    return {
        (x.trial, SeedKey(0, x.seed)): summarize_full_run(x, points)
        for x in read_sweep_seed_runs(sweep, FORMAT_1_BASELINES, run.env, scores.RETURN_TABLES)
        if x.steps == run.steps
    }
