"""Checks the data that the plotting functions draw, on synthetic runs."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from synthetic_runs import write_continual_run, write_realistic_run, write_run, write_scale

import nsbench
from nsbench import plots
from nsbench.experiments.reports import figures
from nsbench.experiments.reports.footnotes import AgentLabel
from nsbench.experiments.reports.palette import Style
from nsbench.experiments.reports.plots.legend import MAX_HEIGHT_FRACTION, add_legend

pytestmark = pytest.mark.xdist_group("plots")


@pytest.fixture
def ax():
    return Figure((5.6, 3.8), layout="constrained").subplots()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """On the scenario "b", each seed has other change steps."""
    directory = tmp_path_factory.mktemp("plots")
    write_continual_run(directory / "0", "mine", range(3), 20)
    write_continual_run(directory / "1", "oracle", range(3), 100, privileges=["context"])
    write_continual_run(directory / "2", "mine", [0, 1], 20, lambda x: 15_000 * (x + 1), env="b")
    write_scale(directory / "0", 0, 200)
    return nsbench.load(directory)


def get_line(ax, label):
    (line,) = [line for line in ax.lines if line.get_label() == label]
    return line


def list_shaded_spans(ax):
    paths = [path for x in ax.collections if x.get_label() == "_regimes" for path in x.get_paths()]
    return [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in paths]


def test_learning_curves_shade_a_shared_schedule(results, ax):
    plots.plot_learning_curves(results, ax, scenario="a")
    np.testing.assert_allclose(get_line(ax, "mine").get_ydata(), 81)
    assert list_shaded_spans(ax) == [(x, x + 10_000) for x in range(0, 60_000, 10_000)]
    assert [text.get_text() for text in ax.texts] == list("012012")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["mine", "oracle†"]
    assert ax.get_legend().get_title().get_text().split() == ["†", "privileged:", "context"]


def test_learning_curves_shade_different_schedules_only_for_one_seed(results, ax):
    assert not list_shaded_spans(plots.plot_learning_curves(results, ax, scenario="b"))
    ax.clear()
    plots.plot_learning_curves(results, ax, scenario="b", seed=1)
    assert list_shaded_spans(ax) == [(0, 30_000), (30_000, 60_000)]
    np.testing.assert_allclose(get_line(ax, "mine").get_ydata(), 81)


def test_evaluation_matrix_has_scores_and_marks_the_regime_in_training(results, ax):
    plots.plot_evaluation_matrix(results, ax, scenario="a", agent="mine")
    mesh, bars = ax.collections
    # The columns 0, 2 and 4 are the steps 0, 10,000 and 20,000.
    expected = [[0, 0.5, 0.1], [0, 0, 0.5], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(mesh.get_array()[:, :5:2], expected)
    assert mesh.get_coordinates()[0, 2:4, 0].tolist() == [5000, 10_000]
    assert bars.get_segments()[4].tolist() == [[40_000, 1], [50_000, 1]]
    assert ax.get_yticklabels()[-1].get_text() == "3, held out"


def test_iqm_is_on_the_fixed_scale(results, ax):
    plots.plot_iqm(results, ax, scenario="a", agents=["oracle"])
    assert get_line(ax, "oracle†").get_xdata() == pytest.approx([81 / 200])
    assert ax.get_xlabel() == "IQM of the score"


def test_network_diagnostic_omits_held_out_regimes(results, ax):
    plots.plot_diagnostic(results, ax, name="dormant_fraction", scenario="a")
    expected = [(5000 * index, index / 24) for index in range(13)]
    np.testing.assert_allclose(get_line(ax, "mine").get_xydata(), expected)


def test_belief_components_have_their_own_rows_and_colors(tmp_path, ax):
    write_realistic_run(tmp_path / "run", "context_avg", [0], 1)
    plots.plot_trace(tmp_path, ax)
    lines = [get_line(ax, f"z{index}") for index in range(6)]
    assert len({line.get_color() for line in lines}) == 6
    for upper, lower in itertools.pairwise(lines):
        assert upper.get_ydata().min() > lower.get_ydata().max()


def test_sensitivity_has_each_trial_and_the_chosen_one(ax):
    results = nsbench.load(Path(__file__).parents[1] / "data/early_sweep")
    plots.plot_sensitivity(results, ax)
    assert ax.get_xlabel() == "alpha" and len(get_line(ax, "trial").get_xdata()) == 2
    np.testing.assert_allclose(get_line(ax, "chosen").get_xydata(), [[0.01, -84.762841]])


def test_report_draws_every_diagnostic(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "_MAX_PANELS", 2)
    curves = {"step": [100], "reward": 0.0, "diverged": 0, "length": 100, "x": 1, "y": 2, "z": 3}
    write_run(tmp_path / "run", [0], lambda *_: {"curves": curves}, env="a")
    data = plots.summarize_results(tmp_path)
    drawn = {x.name: x.figure for x in figures.plot_scenario(data, data.scenarios[0], (3, 2))}
    titles = {name: [ax.get_title() for ax in figure.axes] for name, figure in drawn.items()}
    assert titles == {"a-diagnostics": ["x", "y"], "a-diagnostics-2": ["z"]}


def test_legend_of_long_names_is_bounded_and_distinct(ax):
    footnotes = (("†", "privileged: boundaries in pretraining, hint in pretraining"),)
    name = "_$context_avg$ (actor_lr=0.00031622776, critic_lr=0.0031622776, alpha=0.0{})"
    add_legend(ax, {AgentLabel(name.format(i), footnotes): Style("red") for i in range(12)})
    ax.figure.draw_without_rendering()
    box, page = ax.get_legend().get_window_extent(), ax.figure.bbox
    assert box.height <= MAX_HEIGHT_FRACTION * page.height and 0 <= box.x0 < box.x1 <= page.x1
    texts = {text.get_text() for text in ax.get_legend().get_texts()}
    assert len(texts) == 12 and all(x.startswith("_$") and x.endswith("†") for x in texts)


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plots.plot_learning_curves, {}, "pass scenario, which must be one of: a, b"),
        (plots.plot_learning_curves, {"scenario": "a", "agents": "min"}, "Did you mean mine"),
        (plots.plot_learning_curves, {"scenario": "a", "seed": 9}, "no selected agent has data"),
        (plots.plot_evaluation_matrix, {"scenario": "a"}, "pass agent, which must be one of"),
        (plots.plot_diagnostic, {"scenario": "a", "name": "norm"}, "Did you mean weight_norm"),
        (plots.plot_sensitivity, {}, "no finished tuning"),
        (plots.plot_profiles, {}, "there are 2 aggregates"),
    ],
)
def test_plot_rejects_invalid_arguments(results, plot, arguments, message):
    with pytest.raises(nsbench.UsageError, match=message):
        plot(results, **arguments)


@pytest.mark.parametrize(("short_length", "is_shaded"), [(100, True), (280, False)])
def test_shading_depends_on_the_steps_in_short_periods(short_length, is_shaded, tmp_path, ax):
    def make_rows(seed, block):
        step, start = np.arange(1000, 60_001, 1000), short_length * np.arange(200)
        return {
            "curves": {"step": step, "reward": 0.0, "diverged": 0, "length": 1000},
            "episodes": {"step": step, "episode_return": 0.0, "terminated": False},
            "segments": {"start": start, "length": np.diff(start, append=60_000), "reward": 0.0}
            | {"changed": start > 0, "wind": np.float32(np.arange(200) % 2)},
        }

    fields = {"steps": 60_000, "bin_steps": 1000, "spec": {"horizon": 1000}, "env_code": None}
    write_run(tmp_path / "run", [0], make_rows, **fields)
    plots.plot_learning_curves(tmp_path, ax)
    assert any(x.get_label() == "_regimes" for x in ax.collections) == is_shaded
