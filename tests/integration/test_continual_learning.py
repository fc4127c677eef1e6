"""Scripted agents, from the commands to the evaluation matrices and the continual metrics."""

import numpy as np
import pytest
from support import FAKE_AGENTS_PATH, restore_registries, run_cli

import nsbench
from nsbench.experiments.cli import train_summary
from nsbench.probe.writer import ProbeWriter
from nsbench.utils.user_modules import import_file

pytestmark = pytest.mark.xdist_group("continual_learning")

AGENTS_PATH = FAKE_AGENTS_PATH.with_name("scripted_agents.py")
SUITE_PATH = FAKE_AGENTS_PATH.with_name("skills_suite.toml")
EXPERT_RETURN = 8

# Each regime is visited once, for 32 steps. A step adds 1/32 to its skill, which is the score.
# The rows of a matrix are the steps 0, 32, 64 and 96, and its last column is the held-out regime.
SCRATCH_AUC = sum(range(32)) / 32**2
TRANSFER_AUC = np.minimum(np.add.outer([0.25, 0.5], np.arange(32) / 32), 1).mean()
CASES = {
    "never_learns": (
        {"rate": 0.0, "retention": 1.0, "transfer": 0.0},
        np.zeros((4, 4)),
        {"forgetting": 0, "isolated_forgetting": 0, "forward_transfer": 0, "learned": False},
    ),
    "forgets_everything": (
        {"rate": 1 / 32, "retention": 0.0, "transfer": 0.0},
        [[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]],
        {"forgetting": 1, "isolated_forgetting": 2 / 3, "forward_transfer": 0, "learned": True},
    ),
    "forgets_nothing": (
        {"rate": 1 / 32, "retention": 1.0, "transfer": 0.0},
        [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]],
        {"forgetting": 0, "zero_shot_transfer": 0, "forward_transfer": 0, "held_out_score": 0},
    ),
    "transfers": (
        {"rate": 1 / 32, "retention": 1.0, "transfer": 0.25},
        [[0, 0, 0, 0], [1, 0.25, 0.25, 0.25], [1, 1, 0.5, 0.5], [1, 1, 1, 0.75]],
        {
            "forgetting": 0,
            "zero_shot_transfer": 0.25,
            "forward_transfer": (TRANSFER_AUC - SCRATCH_AUC) / (1 - SCRATCH_AUC),
            "held_out_score": 0.75,
        },
    ),
}


@pytest.fixture(scope="module", autouse=True)
def _skip_probes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProbeWriter, "submit", lambda *_: None)
        yield


def run_sweep(settings, directory):
    """Also learns each regime from scratch."""
    keys = {"import": str(AGENTS_PATH), "forward_transfer": True, "checkpoints": [32]}
    keys |= {"suite": str(SUITE_PATH), "agents": ["skill_learner"], "settings": settings}
    with restore_registries():
        return nsbench.sweep(out=directory, workers=0, progress=False, **keys)


def run_agent(settings):
    with restore_registries():
        import_file(AGENTS_PATH)
        env = nsbench.make_env(SUITE_PATH.with_name("four_skills.toml"))
        agent = nsbench.make_agent("skill_learner", env, **settings)
        return nsbench.run(env, agent, seeds=1, steps=96, eval_every=32, workers=0, progress=False)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return run_sweep(CASES["transfers"][0], tmp_path_factory.mktemp("sweep"))


def get_score_matrix(evaluations):
    table = evaluations.pivot(index="step", columns="regime", values="episode_return")
    return table.to_numpy() / EXPERT_RETURN


@pytest.mark.parametrize("case", CASES)
def test_scripted_agent_has_the_known_matrix_and_metrics(case, full, request, tmp_path):
    settings, expected_matrix, expected_metrics = CASES[case]
    if case == "transfers":
        results = request.getfixturevalue("swept")
    elif full:
        results = run_sweep(settings, tmp_path)
    else:
        results = run_agent(settings)
        expected_metrics = expected_metrics | {"forward_transfer": np.nan}
    np.testing.assert_array_equal(get_score_matrix(results.evaluations), expected_matrix)
    metrics = nsbench.compute_continual_metrics(results, SUITE_PATH).iloc[0]
    assert metrics[list(expected_metrics)].to_dict() == pytest.approx(expected_metrics, nan_ok=True)


@pytest.fixture
def run_train(monkeypatch):
    """Returns a function that runs `train` with the suite, and prints only its evaluations."""

    def print_evaluations(results, *_):
        steps = results.lives.budget.item()
        print(*train_summary.describe_last_evaluation(results.evaluations, steps), sep="\n")

    monkeypatch.setattr(train_summary, "print_summary", print_evaluations)
    common = f"--import={AGENTS_PATH}", f"--suite={SUITE_PATH}", "--env=four_skills.toml"
    return lambda directory, *flags: run_cli("train", *common, f"--out={directory}", *flags)


def test_train_deploys_a_checkpoint_of_a_sweep_with_mean_evaluations(swept, run_train, tmp_path):
    source = f"--from={swept.runs[0].directory.parents[1]}", "--from_step=32", "--frozen"
    flags = "--set=agent.noise=0.5", "--eval_action=mean", "--checkpoints=10,2e1"
    process = run_train(tmp_path, *source, *flags)
    assert process.returncode == 0, process.stderr
    results = nsbench.load(tmp_path)
    np.testing.assert_array_equal(
        get_score_matrix(results.evaluations), [[1, 0.25, 0.25, 0.25]] * 4
    )
    assert results.runs[0].checkpoint_steps == [10, 20, 96]
    assert [line.split()[:3] for line in process.stdout.splitlines()] == [
        ["evaluation", "4.0", "frozen"],
        ["held", "out", "2.0"],
    ]


def test_train_skips_the_suite_evaluation_of_an_unfreezable_agent(run_train, tmp_path):
    process = run_train(tmp_path, "--agent=unfreezable", "--eval_every=32")
    assert process.returncode == 2 and "cannot be frozen" in process.stderr
    process = run_train(tmp_path, "--agent=unfreezable")
    assert process.returncode == 0 and "without the suite's evaluations" in process.stderr
    assert nsbench.load(tmp_path).evaluations.empty


def test_train_resumes_an_unevaluated_run_without_the_suite_evaluation(run_train, tmp_path):
    run_train(tmp_path, "--agent=skill_learner", "--eval_every=0", "--steps=8")
    process = run_train(tmp_path, "--agent=skill_learner")
    assert process.returncode == 0, process.stderr
    assert nsbench.load(tmp_path).evaluations.empty
