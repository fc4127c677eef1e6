"""Tests the commands through their command-line interface."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest
from support import NSBENCH, run_cli, run_cli_process

import nsbench
from nsbench.experiments.timing import cases, run_timing

pytestmark = pytest.mark.usefixtures("one_core")
TRAIN = ("train", "--env=point-goal", "--agent=avg", "--out=run")
TRAIN_USER_AGENT = ("train", "--env=point-goal", "--agent=mine", "--import=random.py", "--out=run")
USER_AGENT = """
import flax.struct, jax.numpy as jnp, nsbench

@flax.struct.dataclass
class State:
    action: jnp.ndarray

@nsbench.AGENTS.register("mine")
class Mine(nsbench.Agent):
    "Takes a constant action."
    def init(self, key, settings): return State(jnp.full(2, 0.25))
    def act(self, state, obs, key): return state, state.action
    def update(self, state, transition, key): return state, {}
"""
shares_cheetah_run = pytest.mark.xdist_group("train_cheetah")
shares_user_run = pytest.mark.xdist_group("train_user_agent")
shares_speed_table = pytest.mark.xdist_group("speed")


@pytest.fixture(scope="module")
def cheetah_run(tmp_path_factory):
    """Returns the finished `train` command, and its working directory."""
    directory = tmp_path_factory.mktemp("train")
    flags = ["--env=cheetah-dir", "--agent=oracle_avg", "--set=agent.width=8", "--seeds=2"]
    flags += ["--first_seed=100", "--steps=5e3", "--trace=10:20", "--out=run"]
    process = run_cli("train", *flags, cwd=directory)
    assert process.returncode == 0, process.stderr
    return process, directory


@shares_cheetah_run
def test_train_logs_its_engine_and_progress(cheetah_run):
    assert re.fullmatch(
        r"Engine: mujoco, because .+\.\n"
        r"( *\d+%  [\d,]+ steps  (reward \S+|baselines)(  [\d,]+ steps/s  \S+ left)?\n)+",
        cheetah_run[0].stderr,
    )


@shares_cheetah_run
def test_train_prints_its_scores_beside_the_baselines(cheetah_run):
    process, directory = cheetah_run
    rows = re.findall(r"^  (\w+)\D+? +(-?[\d.]+) ± ", process.stdout, re.M)
    scores = {name: float(value) for name, value in rows}
    returns = nsbench.load(directory / "run").episodes.groupby("step").episode_return.mean()
    assert scores["final"] == pytest.approx(returns[5000], abs=0.06)
    assert scores["lifetime"] == pytest.approx(returns.mean(), abs=0.06)
    assert abs(scores["zero"]) < 3 and -300 < scores["random"] < -100  # Its control cost is 200.
    assert "privileged: context" in process.stdout


@shares_cheetah_run
def test_train_applies_the_seed_and_trace_flags(cheetah_run):
    results = nsbench.load(cheetah_run[1] / "run")
    assert results.trace.step.tolist() == list(range(10, 20)) * 2
    assert results.lives.seed.tolist() == [100, 101]


@shares_cheetah_run
def test_train_writes_a_learning_curve_and_nothing_outside_its_directory(cheetah_run):
    directory = cheetah_run[1]
    assert matplotlib.image.imread(directory / "run/learning_curve.png").std() > 0.05
    assert [path.name for path in directory.iterdir()] == ["run"]


def test_train_shows_a_progress_bar_on_a_terminal(tmp_path):
    reader, terminal = pty.openpty()
    flags = ("--env=point_mass", "--agent=zero", "--seeds=1", "--steps=99", "--workers=0")
    env = {k: v for k, v in os.environ.items() if "TTY" not in k} | {"TERM": "xterm"}
    with subprocess.Popen(
        [*NSBENCH, "train", *flags], cwd=tmp_path, env=env, stderr=terminal, stdout=subprocess.PIPE
    ) as process:
        os.close(terminal)  # Reading then fails if the process exits early.
        output = b""
        while b"100%" not in output:
            output += os.read(reader, 4096)
        assert b"no episode ended" in process.stdout.read()
    os.close(reader)
    assert "━".encode() in output and process.returncode == 0
    assert (tmp_path / "runs/point_mass-zero/manifest.json").exists()


@pytest.fixture(scope="module")
def user_run(tmp_path_factory):
    """Trains a user's agent in a worker, without a display, beside modules with clashing names."""
    directory = tmp_path_factory.mktemp("user_agent")
    (directory / "random.py").write_text(USER_AGENT)
    for package in ("agents", "envs"):
        (directory / package).mkdir()
        (directory / package / "__init__.py").write_text("raise SystemExit('the wrong package')")
    flags = ("--steps=200", "--seeds=1", "--workers=1")
    return run_cli_process(*TRAIN_USER_AGENT, *flags, cwd=directory, env={"DISPLAY": ""}), directory


@shares_user_run
def test_train_runs_an_imported_agent_in_a_worker_and_stores_its_source(user_run):
    process, directory = user_run
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    assert (directory / "run/sources/random.py").read_text() == USER_AGENT
    assert nsbench.load(directory / "run").agent_state(0)["action"].tolist() == [0.25, 0.25]


@shares_user_run
def test_train_does_not_resume_an_edited_agent(user_run):
    directory = user_run[1]
    (directory / "random.py").write_text(USER_AGENT.replace("0.25", "0.5"))
    process = run_cli(*TRAIN_USER_AGENT, "--steps=400", "--seeds=1", cwd=directory)
    assert process.returncode == 2 and re.search(r"random\.py .*edited", process.stderr)


def test_train_scores_failed_seeds_below_the_baselines(tmp_path):
    flags = ("--set=agent.width=4", "--set=agent.critic_lr=1e38", "--seeds=2", "--steps=1000")
    process = run_cli(*TRAIN, *flags, cwd=tmp_path)
    assert process.returncode == 1 and process.stderr.endswith("2 of 2 seeds failed.\n")
    assert re.search(r"seed 1 failed at step \d+: agent\.\S+ is not finite", process.stdout)
    final = float(re.search(r"final +(\S+)", process.stdout)[1])
    baselines = re.findall(r"agent +(\S+) .* final,", process.stdout)
    assert len(baselines) == 2 and final < min(map(float, baselines))


def test_train_with_a_suite_defaults_to_the_reporting_seeds(tmp_path):
    flags = ("--suite=tabular", "--env=lock-fast", "--agent=q_ucb", "--steps=50", "--out=run")
    process = run_cli("train", *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert nsbench.load(tmp_path / "run").lives.seed.tolist() == [100, 101, 102, 103, 104]


@pytest.mark.long
def test_train_combines_a_suite_with_overrides(tmp_path):
    flags = ["--suite=core", "--env=reacher-remap", "--agent=oracle_avg", "--steps=1500"]
    flags += ["--set=agent.width=8", "--set=env.episodes=false", "--workers=1", "--out=run"]
    process = run_cli("train", *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    results = nsbench.load(tmp_path / "run")
    ((settings,),) = (run["settings"].values() for run in results.manifests.values())
    assert (settings["width"], settings["gamma"]) == (8, 0.95)
    assert results.lives.env.tolist() == ["reacher-remap(episodes=false)"] * 5
    assert results.episodes.empty and "Mean reward per 1,000 steps" in process.stdout
    final = float(re.search(r"final +(\S+)", process.stdout)[1].replace(",", ""))
    expected = 1000 * results.curves.query("step == 1500").reward.mean()
    assert final == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("trian",), "Did you mean train"),
        (("train",), "requires --env and --agent"),
        ((*TRAIN, "--env=cheeta-dir"), "Did you mean cheetah-dir"),
        ((*TRAIN, "--env=missing.toml"), "missing.toml: No such file"),
        ((*TRAIN, "--agent=contex_avg"), "Did you mean context_avg"),
        ((*TRAIN, "--engine=mxj"), "Did you mean mjx"),
        ((*TRAIN, "--sedes=3"), "Did you mean --seeds"),
        ((*TRAIN, "--seeds=0"), "--seeds must be from 1"),
        ((*TRAIN, "--steps=lots"), "--steps must be a number"),
        ((*TRAIN, "--steps=3e9"), "--steps must be from 1 to 2,000,000,000"),
        ((*TRAIN, "--trace=5"), "must have the form"),
        ((*TRAIN, "--set=width=8"), "must have the form"),
        ((*TRAIN, "--set=env.engine=mjx"), "engine is not a setting"),
        ((*TRAIN, "--set=agent.gama=1"), "Did you mean agent.gamma"),
        ((*TRAIN, "--import=missing.py"), "missing.py"),
        ((*TRAIN, "--out="), "--out is empty"),
        ((*TRAIN, "extra"), "unexpected argument 'extra'"),
        (("train", "--env=hopper", "--agent=avg", "--frozen"), "--frozen requires --from"),
        (("train", "--env=hopper", "--from=missing"), "no nsbench run in missing"),
        (("train", "--env=hopper", "--agent=avg", "--suite=core"), "Did you mean hopper-physics"),
        (("train", "--env=hopper", "--agent=avg", "--set=env.horizon=[1"), "not valid TOML"),
        (("speed", "--seeds=x"), "--seeds must be a number"),
        (("status",), "the directory of a run or a sweep is required"),
        (("render", "first", "second"), "unexpected argument 'second'"),
    ],
)
def test_command_reports_invalid_input_in_one_line(tmp_path, arguments, message):
    process = run_cli(*arguments, cwd=tmp_path)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert message in process.stderr
    assert not list(tmp_path.iterdir())


def test_train_also_runs_as_a_script():
    script = Path(__file__).parents[2] / "experiments/train.py"
    output = subprocess.check_output([sys.executable, script, "--help"], encoding="utf-8")
    assert output == run_cli("train", "--help").stdout and "--first_seed" in output


def test_list_shows_built_in_and_imported_entries(tmp_path):
    (tmp_path / "mine.py").write_text(USER_AGENT)
    output = run_cli("list", "--import=mine.py", cwd=tmp_path).stdout
    names = set(re.findall(r"^  (\S+)", output, re.M))
    assert {"cheetah-vel", "ant", "target_speed", "context_avg", "change_point", "mine"} <= names
    assert "Takes a constant action." in output


@pytest.fixture(scope="module")
def speed_table(tmp_path_factory):
    """Returns the rows for 1, 2 and 16 seeds, and the adapter's line, from an empty cache."""
    directory = tmp_path_factory.mktemp("speed")
    flags = ("--env=point-goal", "--agent=random", "--workers=1", "--seeds=1,2,16", "--seconds=0.1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NSBENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(run_timing, "_WARM_UP_SECONDS", 0.1)
        process = run_cli("speed", *flags, "--gymnasium", cwd=directory)
    assert process.returncode == 0 and not list(directory.iterdir()), process.stderr
    _, *lines, adapter_line, _, _ = process.stdout.splitlines()
    return [line.replace(",", "").split() for line in lines], adapter_line


@shares_speed_table
def test_speed_prints_a_row_for_each_combination(speed_table):
    rows, adapter_line = speed_table
    expected = [["point-goal", "random", "jax", "cpu", seeds, "1"] for seeds in ("1", "2", "16")]
    assert [row[:6] for row in rows] == expected and "through to_gymnasium" in adapter_line


@shares_speed_table
def test_speed_columns_are_consistent(speed_table):
    for row in speed_table[0]:
        speed, total, physics, learner, rest, compile_seconds, start_up = map(float, row[6:13])
        assert 1e6 / speed == pytest.approx(total, abs=0.1) and physics > 0 == learner
        assert physics + rest == pytest.approx(total, abs=0.11) and compile_seconds < start_up
        assert compile_seconds > 0 or row[-1] == "cached"


@shares_speed_table
def test_speed_marks_rows_from_the_compilation_cache(speed_table):
    assert [row[-1] == "cached" for row in speed_table[0][:2]] == [False, True]


@pytest.mark.long
def test_list_all_cases_covers_every_agent_and_every_task_on_each_engine():
    all_cases = list(cases.list_all_cases(cases.Grid([], [1], {}, {})))
    assert {case.agent.name for case in all_cases} == set(nsbench.AGENTS)
    assert {(case.env.name, case.env.engine) for case in all_cases} >= {
        (name, engine) for name, task in nsbench.TASKS.items() for engine in task.engines
    }
    assert any(case.env.spec.pixels for case in all_cases)
