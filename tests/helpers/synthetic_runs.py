"""Writes stored runs with arbitrary rows, and makes the tests of reports and baselines cheap.

As a script, it writes the 1,000 seed runs of 10M steps on which docs/speed.md times the report:

    python tests/helpers/synthetic_runs.py DIRECTORY SHARD_WIDTH [SCENARIOS AGENTS]
"""

import collections
import functools
import json
import math
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import nsbench
from nsbench.analysis.scores import ScoreScale
from nsbench.experiments.baselines import cache
from nsbench.experiments.reports import figures
from nsbench.experiments.scoring.scales import store_suite_scale
from nsbench.probe.writer import ProbeWriter
from nsbench.recording.dwell_periods import AGE_BINS
from nsbench.storage.manifest import read_manifest

_MANIFEST = json.loads((Path(__file__).parents[1] / "data/early_run/manifest.json").read_bytes())
_DIAGNOSTICS = ("td_error", "q", "entropy", "dynamics_loss", "reward_loss", "alarm")


def clear_baseline_cache(monkeypatch):
    """Changes the keys of all cached baselines. The compiled programs remain cached."""
    monkeypatch.setattr(cache, "hash_package_source", mock.Mock(return_value=uuid.uuid4().hex))


def skip_probes():
    """Returns a context manager in which runs store no probe, and so are grouped by their code."""
    return mock.patch.object(ProbeWriter, "submit")


def skip_figures():
    """Returns a context manager in which reports draw no figure."""
    no_figures = mock.Mock(return_value=())
    return mock.patch.multiple(figures, plot_scenario=no_figures, plot_comparison_group=no_figures)


def report_without_figures(*directories, **options):
    with skip_figures():
        return nsbench.report(*directories, **options)


def write_run(directory, seeds, make_rows, width=1, blocks=1, failed=(), unfinished=(), **fields):
    """Writes a run of format 1.

    Args:
      directory: the run's directory, which must not exist.
      seeds: a sequence of seeds.
      make_rows: (seed, block index) -> the columns by table name.
      width: the number of seeds in a shard.
      blocks: the number of row groups in a file.
      failed: the seeds that fail after half of the steps.
      unfinished: the seeds whose shards are saved after half of the steps.
      **fields: fields of the manifest, and `trial`. `settings` are those of that trial.
    """
    trial = fields.pop("trial", "default")
    shards = [seeds[i : i + width] for i in range(0, len(seeds), width)]
    run = _MANIFEST | {"settings": {trial: fields.pop("settings", {})}, "steps": 100} | fields
    if "context" in run["privileges"] or "filter" in run["settings"][trial]:
        run["settings"][trial] = {"conditioning": "sign"} | run["settings"][trial]
    steps, labels = run["steps"], {"env": run["env"], "agent": run["agent"], "trial": trial}
    run |= {"seeds": list(seeds), "shard_width": width, "length": steps}
    run["shards"] = [[[trial, seed] for seed in shard] for shard in shards]
    run["trace_window"] = [max(steps - 5000, 0), steps]
    directory.mkdir(parents=True)
    (directory / "manifest.json").write_text(json.dumps(run))
    failure = {"phase": "stream", "step": steps // 2, "field": "agent.weights"}
    for index, shard in enumerate(shards):
        file_name = f"{index:05d}-{steps:010d}.parquet"
        names = _write_tables(directory, file_name, labels, shard, blocks, make_rows)
        seed_steps = {x: steps // 2 if x in (*failed, *unfinished) else steps for x in shard}
        status = {
            "position": steps if set(shard).isdisjoint(unfinished) else steps // 2,
            "lives": [
                {"steps": count, "diverged": x % 2, "failure": failure if x in failed else None}
                for x, count in seed_steps.items()
            ],
            "timed": [1000, 0.05 * len(shard)],
            "frames": {name: [file_name] for name in names},
        }
        (directory / f"shards/{index:05d}").mkdir(parents=True)
        (directory / f"shards/{index:05d}/status.json").write_text(json.dumps(status))


def write_scale(directory, baseline, expert):
    """Stores fixed returns in the run `directory`, as a user's suite named "mine" does."""
    run = read_manifest(directory)
    scales = {run.env: ScoreScale(baseline, expert, "chosen for a test", "mine, version 1")}
    suite = SimpleNamespace(path=directory, scenarios=scales, scales=scales)
    # A synthetic run's scenario has no file from which to read its definition.
    with mock.patch(f"{store_suite_scale.__module__}._read_definition", return_value=run.scenario):
        store_suite_scale(directory, suite, run.env, SimpleNamespace(name=run.env))


def write_continual_run(directory, agent, seeds, retained, duration=lambda seed: 10_000, **fields):
    """Writes a run of 60,000 steps in which the regimes 0, 1 and 2 recur in turn.

    A frozen copy has the return 100 in the regime of its last step, `retained` in the other visited
    regimes, and 0 in the rest and in the held-out regime 3. The training return is 80 + the seed.
    """

    def make_rows(seed, block):
        step, start = np.arange(1000, 60_001, 1000), np.arange(0, 60_000, duration(seed))
        evaluated, regime = np.divmod(np.arange(13 * 4), 4)
        visit = (5000 * evaluated - 1) // duration(seed)
        returns = np.where(visit % 3 == regime, 100.0, retained) * (regime <= np.minimum(visit, 2))
        tables = {
            "curves": {"step": step, "reward": (80 + seed) / 1000, "diverged": 0, "length": 1000},
            "episodes": {"step": step, "episode_return": 80.0 + seed, "terminated": False},
            "segments": {"start": start, "length": np.diff(start, append=60_000), "reward": 0.0}
            | {"changed": start > 0, "wind": np.float32(np.arange(len(start)) % 3)},
            "evaluations": {"step": 5000 * evaluated, "regime": regime, "held_out": regime == 3}
            | {
                "episode_return": returns,
                "wind": np.float32(regime),
                "weight_norm": 5.0 + evaluated,
            }
            | {"dormant_fraction": np.where(regime == 3, 1, evaluated / 24)},
        }
        if fields.get("eval_every", 5000) is None:
            del tables["evaluations"]
        return tables

    defaults = {"agent": agent, "env": "a", "steps": 60_000, "bin_steps": 1000, "eval_every": 5000}
    write_run(directory, seeds, make_rows, **defaults | {"spec": {"horizon": 1000}} | fields)


def write_realistic_run(directory, agent, seeds, slope, steps=100_000, blocks=1, **fields):
    """Writes a run with the rows of `make_realistic_rows`, and episodes of 1,000 steps."""
    defaults = {"agent": agent, "steps": steps, "bin_steps": 1000, "spec": {"horizon": 1000}}
    defaults["privileges"] = ["context"] if agent == "oracle_avg" else []
    make_rows = functools.partial(make_realistic_rows, slope=slope, steps=steps, blocks=blocks)
    write_run(directory, seeds, make_rows, blocks=blocks, **defaults | fields)


def make_realistic_rows(seed, block, slope, steps, blocks):
    """Returns one block of rows like those of context_avg on cheetah-dir.

    The reward rises by `slope` over the run, and an alarm follows each change.
    """
    rng, size = np.random.default_rng([seed, block]), steps // blocks
    first, step = block * size, block * size + np.arange(1000, size + 1, 1000)
    start = first + np.arange(0, size, 300)
    change = start[::2]
    ages = np.tile(AGE_BINS[:40], size // 50_000)

    def draw_noise(column, dtype=np.float32):
        return rng.normal(size=len(column)).astype(dtype)

    reward = slope * step / steps + draw_noise(step, float) + seed % 7 / 50
    traced = np.arange(steps - 5000 if block == blocks - 1 else steps, steps)
    direction = np.float32(traced // 600 % 2 * 2 - 1)
    return {
        "curves": {"step": step, "reward": reward, "diverged": 0, "length": 1000, "complete": True}
        | {name: draw_noise(step, float) for name in _DIAGNOSTICS},
        "episodes": {"step": step, "episode_return": 1000 * reward, "length": 1000}
        | {"terminated": False, "diverged": False},
        "segments": {"segment": start // 300, "start": start, "length": 300}
        | {"changed": np.isin(start, change), "reward": draw_noise(start, float)}
        | {"direction": np.sign(draw_noise(start)), "complete": True},
        "stays": {"start": change, "length": 600, "regime": change // 600 % 2}
        | {name: 2 + draw_noise(change) for name in ("first_reward", "last_reward", "dip")}
        | {"recovery": np.floor(30 * draw_noise(change, float) ** 2), "complete": True},
        "by_age": {"step": first + 50_000 * (1 + np.arange(len(ages)) // 40), "after_change": True}
        | {"age": ages, "reward": np.log(ages) + draw_noise(ages), "count": 80, "complete": True},
        "alarms": {"step": change + rng.integers(9, size=len(change))},
        "trace": {"step": traced, "reward": draw_noise(traced), "direction": direction}
        | {f"belief_{i}": direction + draw_noise(traced) for i in range(6)},
    }


def _write_tables(directory, file_name, labels, seeds, blocks, make_rows):
    """Writes one shard, and returns the names of its tables. A scalar fills its column."""
    writers = {}
    for block in range(blocks):
        tables = collections.defaultdict(list)
        for seed in seeds:
            for name, columns in make_rows(seed, block).items():
                count, cells = len(next(iter(columns.values()))), labels | {"seed": seed} | columns
                arrays = {k: pa.repeat(x, count) if np.isscalar(x) else x for k, x in cells.items()}
                tables[name].append(pa.table(arrays))
        for name, parts in tables.items():
            if name not in writers:
                (directory / name).mkdir(exist_ok=True)
                path, schema = directory / name / file_name, parts[0].schema
                writers[name] = pq.ParquetWriter(path, schema, use_dictionary=list(labels))
            writers[name].write_table(pa.concat_tables(parts))
    for writer in writers.values():
        writer.close()
    return list(writers)


if __name__ == "__main__":
    width, scenario_count, agent_count = map(int, [*sys.argv[2:], 1, 1][:3])
    slopes = {"context_avg": 3, "oracle_avg": 4, "avg": 1, "random": 0}
    slopes |= dict.fromkeys("abcdefgh", 2)
    seeds = range(100, 100 + math.ceil(1000 / (scenario_count * agent_count)))
    for index in range(scenario_count):
        for agent, slope in list(slopes.items())[:agent_count]:
            path, env = Path(sys.argv[1], f"{index}-{agent}"), f"scenario-{index}"
            write_realistic_run(path, agent, seeds, slope, 10_000_000, 20, width=width, env=env)
