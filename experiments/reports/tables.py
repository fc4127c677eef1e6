"""The tables of a report, in order. docs/metrics.md defines their numbers."""

import math
from collections.abc import Sequence

import pandas as pd

from nsbench.analysis.scores import SCORES
from nsbench.experiments.reports import metric_tables, return_tables
from nsbench.experiments.reports.comparisons import ComparisonGroup
from nsbench.experiments.reports.formats import Row, Table
from nsbench.experiments.reports.model import ReportData


def build_tables(
    report_data: ReportData, groups: Sequence[ComparisonGroup]
) -> tuple[list[Table], list[Table]]:
    """Returns the main tables and the detail tables, without those that have no rows."""
    main = [
        return_tables.build_difference_table(report_data, groups),
        return_tables.build_leaderboard(report_data),
        metric_tables.build_dynamic_regret_table(report_data),
        *metric_tables.build_continual_tables(report_data),
    ]
    details = [
        return_tables.build_improvement_table(groups),
        return_tables.build_regret_table(report_data),
        metric_tables.build_adaptation_table(report_data),
        metric_tables.build_detection_table(report_data),
        metric_tables.build_network_table(report_data),
        metric_tables.build_cost_table(report_data),
        return_tables.build_scale_table(report_data),
        return_tables.build_tuning_table(report_data),
    ]
    has_several_scenarios = any(len(group.scenarios) > 1 for group in groups)
    suite_table = return_tables.build_suite_table(report_data, groups)
    (main if has_several_scenarios else details).insert(0, suite_table)
    return [table for table in main if table.rows], [table for table in details if table.rows]


def build_seed_table(report_data: ReportData) -> pd.DataFrame:
    """Returns the scores and metrics of each seed run that has finished or failed."""
    rows = []
    for scenario, results in report_data.list_results():
        returns = {name: scenario.get_scores(results, name) for name in (*SCORES, "total_reward")}
        omitted = () if scenario.has_learned(results) else metric_tables.ADAPTATION_METRICS
        for key, summary in results.scored.items():
            row: Row = {"scenario": scenario.name, "agent": results.name, "seed": key.seed}
            row |= {
                "failed": summary.failed,
                "score": float(scenario.normalize(returns["final"][key])),
            }
            if not summary.failed:
                row |= {k: math.nan if k in omitted else x for k, x in summary.numbers.items()}
            row |= {name: values[key] for name, values in returns.items()}
            rows.append(row | return_tables.get_privilege_cells([results]))
    return pd.DataFrame(rows)
