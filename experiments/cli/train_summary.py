"""The final output of `nsbench train`: the scores and a plot of the learning curve."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from nsbench.analysis import intervals, scores
from nsbench.analysis.results import Results
from nsbench.analysis.seed_reader import read_seed_runs
from nsbench.environment import Environment
from nsbench.errors import describe_failure
from nsbench.experiments.baselines.estimation import SeedBaseline, combine_errors
from nsbench.experiments.baselines.jobs import compute_run_baselines
from nsbench.experiments.baselines.storage import BASELINE_NAMES, select_baselines
from nsbench.experiments.formatting import format_count
from nsbench.experiments.reference_probes import read_environment
from nsbench.experiments.reports import palette
from nsbench.experiments.scoring.scales import find_scale
from nsbench.storage.manifest import describe_privileges
from nsbench.storage.stored_run import StoredRun
from nsbench.utils.files import open_atomic, report_write_errors

_FIGURE_NAME = "learning_curve.png"
_MAX_PLOTTED_SEEDS = 16
_MAX_SEED_LINES = 8  # For failed seeds, and again for diverged ones.


def print_summary(results: Results, env: Environment, out: Path, worker_limit: int | None) -> None:
    """Prints the scores of the run in `out` beside its baselines, and plots its learning curve."""
    stored, seed_runs = StoredRun.open(out), results.lives
    assert stored
    run = stored.manifest
    computed = compute_run_baselines(stored, env, worker_limit)
    baselines = {name: list(select_baselines(computed, name).values()) for name in BASELINE_NAMES}
    points = scores.get_curve_points(run, run.steps)
    returns, curves = _read_scores(stored, points, list(computed.values()))

    title = f"{run.agent} on {run.env}"
    notes = [trial for trial in run.settings if trial != "default"] + describe_privileges(run)
    title += f" ({'; '.join(notes)})" if notes else ""
    seed_count = format_count(len(seed_runs), "seed")
    print(f"\n{title}: {seed_count} of {run.steps:,} steps, on {run.engine}")
    unit = scores.get_return_unit(run)
    print(f"Mean {unit}" + (" ± 95% interval over seeds" if len(seed_runs) > 1 else ""))
    print(_format_row("final", returns["final"], "last fifth of the run"))
    print(_format_row("lifetime", returns["lifetime"], "entire run"))
    for name, seeds in baselines.items():
        for score in scores.SCORES:
            values = np.array([baseline.scores[score] for baseline in seeds])
            print(_format_row(f"{name} agent", values, f"{score}, {_describe_error(seeds, score)}"))
    scale = find_scale([read_environment(stored)], [stored.directory])
    if isinstance(scale, scores.ScoreScale):
        note = f"final, from the baseline (0) to the expert (1) of {scale.suite}"
        print(_format_row("score", scale.normalize(returns["final"]), note))
    evaluation_lines = describe_last_evaluation(results.evaluations, run.steps)
    for line in evaluation_lines + describe_problem_seeds(seed_runs):
        print(line)

    figure = _plot_curve(points, curves, baselines, unit, run.agent)
    figure.suptitle(title, parse_math=False, wrap=True)
    with report_write_errors(out), open_atomic(out / _FIGURE_NAME) as file:
        figure.savefig(file, format="png", dpi=130)
    print(f"Learning curve: {out / _FIGURE_NAME}\nResults:        nsbench.load({str(out)!r})")


def _read_scores(
    run: StoredRun, points: np.ndarray, baselines: Sequence[SeedBaseline]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns each seed's scores by name, and its curve, with the failed seeds imputed."""
    values, curves, failed, step_counts = [], [], [], []
    for shard in range(len(run.manifest.shards)):
        for seed_run in read_seed_runs(run, shard, scores.RETURN_TABLES):
            returns = scores.Returns.from_seed_run(seed_run)
            values.append(returns.compute_scores(seed_run.budget))
            curves.append(returns.compute_curve(points))
            failed.append(bool(seed_run.failure))
            step_counts.append(seed_run.steps)
    imputed = {}
    for score in scores.SCORES:
        baseline_values = [baseline.scores[score] for baseline in baselines]
        imputed[score] = scores.impute_failures([x[score] for x in values], failed, baseline_values)
    after_failure = points > np.array(step_counts)[:, None]
    baseline_curves = [baseline.get_curve(points) for baseline in baselines]
    return imputed, scores.impute_failures(curves, after_failure, baseline_curves)


def _describe_error(baselines: Sequence[SeedBaseline], score: str) -> str:
    if not any(baseline.errors for baseline in baselines):
        return "from full-length runs"
    return f"from a sample with an error of up to {combine_errors(baselines, score):,.3g}"


def describe_last_evaluation(evaluations: pd.DataFrame, step: int) -> list[str]:
    """Returns a line for the trained regimes and one for the held-out ones, if they have rows."""
    lines = []
    for held_out, rows in evaluations[evaluations.step == step].groupby("held_out"):
        returns = np.array([x.to_numpy().mean() for _, x in rows.groupby("seed").episode_return])
        note = f"frozen at the last step, over {format_count(len(returns), 'seed')} and their "
        name, kind = ("held out", "held-out") if held_out else ("evaluation", "scheduled")
        lines.append(_format_row(name, returns, f"{note}{kind} regimes"))
    return lines


def describe_problem_seeds(seed_runs: pd.DataFrame) -> list[str]:
    """Returns a line for each of the first failed and diverged seeds, and totals for the rest."""
    failed, diverged = seed_runs[seed_runs.failed], seed_runs[seed_runs.diverged > 0]
    lines = [
        describe_failure(x.seed, x.failed_phase, x.failed_step, x.failed_field)
        + " It is scored with the lowest return of any other seed or baseline."
        for x in failed.head(_MAX_SEED_LINES).itertuples()
    ]
    if len(failed) > _MAX_SEED_LINES:
        lines.append(f"In total, {len(failed):,} seeds failed. See results.lives.")
    lines += [
        f"seed {x.seed}: the simulation diverged and was reset on {x.diverged:,} steps."
        for x in diverged.head(_MAX_SEED_LINES).itertuples()
    ]
    if len(diverged) > _MAX_SEED_LINES:
        totals = f"{len(diverged):,} seeds diverged, on {diverged.diverged.sum():,} steps"
        lines.append(f"In total, {totals}. See results.lives.")
    return lines


def _format_row(name: str, values: np.ndarray, note: str) -> str:
    """Returns a line with the mean of `values` and the half-width of its confidence interval."""
    mean, _, high = intervals.estimate_mean(values)
    digits = 3 if 0 < abs(mean) < 1 else 1
    margin = "" if math.isnan(high) else f" ± {high - mean:,.{digits}f}"
    estimate = "   no episode ended" if math.isnan(mean) else f"{mean:>10,.{digits}f}{margin}"
    return f"  {name:<13}{estimate:<24}{note}"


def _plot_curve(
    steps: np.ndarray,
    curves: np.ndarray,
    baselines: Mapping[str, Sequence[SeedBaseline]],
    unit: str,
    agent: str,
) -> Figure:
    mean, low, high = intervals.estimate_mean(curves)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, styles = figure.subplots(), palette.assign_styles([agent])
    color = styles[agent].color
    axes.plot(steps, curves[:_MAX_PLOTTED_SEEDS].T, color=color, alpha=0.3, linewidth=0.6)
    label = f"mean of {format_count(len(curves), 'seed')}"
    axes.plot(steps, mean, color=color, linewidth=2, marker=".", label=label)
    if len(curves) > 1:
        axes.fill_between(steps, low, high, color=color, alpha=0.15, lw=0, label="95% interval")
    for name, seeds in baselines.items():
        curve = np.mean([baseline.get_curve(steps) for baseline in seeds], axis=0)
        marker = "." if len(steps) == 1 else ""
        axes.plot(steps, curve, **styles[name]._asdict(), marker=marker, label=f"{name} agent")
    axes.set(xlabel="steps", ylabel=unit, xlim=(0, steps[-1]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
