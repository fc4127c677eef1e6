"""The figures of a report, as functions of results and a Matplotlib axes."""

from nsbench.experiments.reports.plots.aggregates import plot_iqm, plot_profiles
from nsbench.experiments.reports.plots.curves import (
    plot_diagnostic,
    plot_learning_curves,
    plot_pretraining,
    plot_reward_by_age,
)
from nsbench.experiments.reports.plots.evaluations import plot_evaluation_matrix
from nsbench.experiments.reports.plots.inputs import summarize_results
from nsbench.experiments.reports.plots.sensitivity import plot_sensitivity
from nsbench.experiments.reports.plots.traces import plot_trace

__all__ = [
    "plot_diagnostic",
    "plot_evaluation_matrix",
    "plot_iqm",
    "plot_learning_curves",
    "plot_pretraining",
    "plot_profiles",
    "plot_reward_by_age",
    "plot_sensitivity",
    "plot_trace",
    "summarize_results",
]
