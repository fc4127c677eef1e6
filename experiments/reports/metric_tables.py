"""The tables of a report on adaptation, continual learning, detection and costs."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from nsbench.analysis import intervals
from nsbench.analysis.continual import ContinualMetrics
from nsbench.analysis.intervals import Estimate, estimate_mean
from nsbench.experiments.reports.formats import HIGHEST, LOWEST, Row, Table
from nsbench.experiments.reports.model import AgentResults, ReportData
from nsbench.experiments.reports.return_tables import (
    KEY_HEADINGS,
    PRIVILEGE_COLUMNS,
    get_key_cells,
    get_privilege_cells,
)

# These are omitted for an agent that has learned nothing.
ADAPTATION_METRICS = {"dip", "recovery", "never", *ContinualMetrics._fields} - {"held_out_score"}

_UNIT_CAPTION = "Where a scenario has no fixed returns, the unit is the return."
_LOWER_BOUNDS = {"backward_transfer": 0, "plasticity_loss": 0, "plasticity_loss_new": 0}
_CONTINUAL_TABLES = (
    Table(
        "forgetting",
        "Forgetting",
        "Forgetting is the score of a frozen copy in a regime at the end of a visit, minus that "
        "just before the next visit or at the end of the run. Isolated forgetting is the score "
        "lost during one visit of another regime. Backward transfer is the gain in the regimes "
        f"that improve while they are not visited. {_UNIT_CAPTION}",
        {"forgetting": "Forgetting", "isolated_forgetting": "Isolated forgetting"}
        | {"backward_transfer": "Backward transfer"},
        [],
        best={"forgetting": LOWEST, "isolated_forgetting": LOWEST, "backward_transfer": HIGHEST},
    ),
    Table(
        "transfer",
        "Transfer",
        "Forward transfer is (AUC − AUC₀) / (1 − AUC₀) over a regime's first visit, where AUC₀ is "
        "from a run on that regime alone. It needs fixed returns and a sweep with "
        "forward_transfer. Zero-shot transfer is the score that an unvisited regime gains during "
        f"a visit of another. Held-out regimes are scored at the last evaluation. {_UNIT_CAPTION}",
        {"forward_transfer": "Forward transfer", "zero_shot_transfer": "Zero-shot transfer"}
        | {"held_out_score": "Held-out regimes"},
        [],
        best=dict.fromkeys(("forward_transfer", "zero_shot_transfer", "held_out_score"), HIGHEST),
    ),
    Table(
        "plasticity",
        "Loss of plasticity",
        "The relative drop in a visit's mean training score, or 0 if it rises. A repeated regime "
        "is compared with its own first visit, and a new regime with the first visit of the run.",
        {"plasticity_loss": "Repeated regimes", "plasticity_loss_new": "New regimes"},
        [],
        best={"plasticity_loss": LOWEST, "plasticity_loss_new": LOWEST},
    ),
)
_NETWORK_HEADINGS = {
    "initial_dormant_fraction": "Dormant fraction, start",
    "dormant_fraction": "Dormant fraction, end",
    "initial_weight_norm": "Weight norm, start",
    "weight_norm": "Weight norm, end",
}


def build_continual_tables(report_data: ReportData) -> Iterator[Table]:
    """Yields the tables `forgetting`, `transfer` and `plasticity`."""
    for table in _CONTINUAL_TABLES:
        rows = []
        for scenario, results in report_data.list_results():
            omitted = () if scenario.has_learned(results) else ADAPTATION_METRICS
            cells = {
                name: _estimate_metric(results, name, low=_LOWER_BOUNDS.get(name, -np.inf))
                for name in table.headings
                if name not in omitted
            }
            if not np.isnan([cell.value for cell in cells.values()]).all():
                unit = "score" if scenario.scale else "return"
                rows.append(get_key_cells(scenario, results) | {"unit": unit} | cells)
        has_returns = any(row["unit"] == "return" for row in rows)
        headings = KEY_HEADINGS | ({"unit": "Unit"} if has_returns else {}) | dict(table.headings)
        yield dataclasses.replace(table, headings=headings, rows=rows, hidden_columns=["unit"])


def build_network_table(report_data: ReportData) -> Table:
    rows = []
    for scenario, results in report_data.list_results():
        seeds = [x.evaluations.networks for x in results.finished.values() if x.evaluations]
        cells: Row = {}
        for name in dict.fromkeys(name for networks in seeds for name in networks):
            low, high = (0, 1) if name.endswith("_fraction") else (-np.inf, np.inf)
            for key, index in ((f"initial_{name}", 0), (name, -1)):
                mean = estimate_mean(
                    [x[name][index] for x in seeds if name in x], skip_missing=True
                )
                cells[key] = Estimate(*np.clip(mean, low, high))
        if cells:
            rows.append(cells | get_key_cells(scenario, results))
    return Table(
        "networks",
        "Network diagnostics",
        "Values at the first and the last evaluation, averaged over the regimes of training. The "
        "CSV file also has each network's values, and the agent's other network diagnostics.",
        KEY_HEADINGS | _NETWORK_HEADINGS,
        rows,
        [key for row in rows for key in row],
    )


def build_dynamic_regret_table(report_data: ReportData) -> Table:
    rows = []
    for scenario, results in report_data.list_results():
        if not results.failed_count and np.isfinite(results.get_metric("dynamic_regret")).any():
            cells = {x: _estimate_metric(results, x, low=0) for x in ("dynamic_regret", "restarts")}
            rows.append(get_key_cells(scenario, results) | cells)
    return Table(
        "dynamic_regret",
        "Dynamic regret",
        "The sum over all steps of V* − Q* for the action taken, computed by dynamic programming "
        "in that step's regime. An agent with a failed seed is omitted.",
        KEY_HEADINGS | {"dynamic_regret": "Regret", "restarts": "Restarts"},
        rows,
        best={"dynamic_regret": LOWEST},
    )


def build_adaptation_table(report_data: ReportData) -> Table:
    rows = []
    for scenario, results in report_data.list_results():
        random = scenario.get_random_scores("total_reward")
        rates = [
            np.array([x.numbers["resumed_at"], x.numbers["left_at"]]) - random[key] / scenario.steps
            for key, x in results.finished.items()
            if key in random and not np.isnan(x.numbers["resumed_at"])
        ]
        row = get_key_cells(scenario, results)
        row["falls"] = _estimate_metric(results, "falls", low=0)
        if scenario.has_learned(results):
            row["dip"] = _estimate_metric(results, "dip")
            row["recovery"] = intervals.estimate_median(results.get_metric("recovery"))
            row["never"] = _estimate_metric(results, "never", low=0, high=1)
            row["retention"] = intervals.estimate_ratio([np.reshape(rates, (-1, 2))])
        if not results.is_truncated:
            rows.append(dict.fromkeys(("dip", "recovery", "never", "retention"), Estimate()) | row)
    return Table(
        "adaptation",
        "Adaptation after a change",
        f"{_describe_window(report_data)} The dip is the drop in a moving average of the reward. "
        "Recovery is the median time to regain 90% of the dip, or ∞ if the next change usually "
        "comes first. Retention is the reward rate on returning to a regime divided by the rate on "
        "leaving it, both minus the random agent's. They are omitted for an agent that has "
        "learned nothing. A low return allows only a small dip, so compare them with the return.",
        KEY_HEADINGS
        | {"dip": "Dip", "recovery": "Steps to recover", "never": "Fraction not recovered"}
        | {"retention": "Retention", "falls": "Terminations per 1,000 steps"},
        rows,
        best={"dip": LOWEST, "recovery": LOWEST, "never": LOWEST, "retention": HIGHEST},
    )


def build_detection_table(report_data: ReportData) -> Table:
    rows = []
    for scenario, results in report_data.list_results():
        cells = {x: _estimate_metric(results, x, low=0, high=1) for x in ("missed", "false_share")}
        cells |= {x: _estimate_metric(results, x, low=0) for x in ("delay", "false_alarms")}
        cells["readout"] = _estimate_metric(results, "readout", high=1)
        if not np.isnan([cell.value for cell in cells.values()]).all():
            rows.append(get_key_cells(scenario, results) | cells)
    max_delay = report_data.options.within
    limit = f"within {max_delay:,.0f} steps and " if np.isfinite(max_delay) else ""
    return Table(
        "detection",
        "Change detection and beliefs",
        f"{_describe_window(report_data)} The first alarm {limit}before the next change is a "
        "detection. All other alarms are false, including one at a new segment with the same "
        "context. R² is that of a linear readout of the context from the belief, on held-out steps "
        "sampled from the whole run.",
        KEY_HEADINGS
        | {"delay": "Delay", "missed": "Fraction missed", "false_share": "Fraction false"}
        | {"false_alarms": "False per 100,000 steps", "readout": "R²"},
        rows,
        best=dict.fromkeys(("delay", "missed", "false_share", "false_alarms"), LOWEST)
        | {"readout": HIGHEST},
    )


def build_cost_table(report_data: ReportData) -> Table:
    rows = []
    for scenario, results in report_data.list_results():
        run, summaries = results.run, results.summaries.values()
        times = [summary.numbers["microseconds"] for summary in summaries]
        row = get_key_cells(scenario, results) | get_privilege_cells([results])
        row |= {"trial": results.trial, "engine": f"{run.engine}, {run.device}"}
        row |= {"bytes": None if run.external else run.agent_bytes, "failed": results.failed_count}
        row["diverged"] = None if results.is_truncated else sum(x.diverged for x in summaries)
        rows.append(row | {"microseconds": estimate_mean(times, skip_missing=True).value})
    return Table(
        "costs",
        "Costs and settings",
        "The time is a worker's wall-clock time per step and seed. It includes the physics, "
        "excludes compilation, and depends on the machine's load during the run.",
        KEY_HEADINGS
        | {"bytes": "State, bytes", "microseconds": "µs per step", "engine": "Engine, device"}
        | {"diverged": "Diverged steps", "failed": "Failed seeds", "trial": "Settings"},
        rows,
        PRIVILEGE_COLUMNS,
    )


def _estimate_metric(
    results: AgentResults, metric: str, low: float = -np.inf, high: float = np.inf
) -> Estimate:
    """Returns the mean of `metric` over seeds, with its interval clipped to [low, high]."""
    mean = estimate_mean(results.get_metric(metric), skip_missing=True)
    return Estimate(*np.clip(mean, low, high))


def _describe_window(report_data: ReportData) -> str:
    skip = report_data.options.skip
    return f"The first {skip:.0%} of the steps are omitted." if skip else "All changes count."
