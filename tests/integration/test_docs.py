"""Runs the examples of the manual, and checks its links and generated pages."""

import contextlib
import re
import runpy
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
from support import parse_env, restore_registries, run_cli, run_cli_process

import nsbench
from nsbench.runtime import hardware

pytestmark = pytest.mark.usefixtures("one_core")

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
EXTENDING = ROOT / "docs/extending.md"
RESTARTS = ROOT / "docs/restarts.md"
SUITES = ROOT / "docs/suites.md"
SWEEPS = ROOT / "docs/sweeps.md"
TUTORIAL = ROOT / "docs/tutorial.md"
# The replacements that shorten the runs of a page.
SHORTER_STEP_COUNTS = {
    README: {"20_000": "300"},
    TUTORIAL: {"50_000": "300", "40_000": "200"},
    ROOT / "docs/reports.md": {"2_000": "500"},
    ROOT / "docs/running.md": {"2_000": "200", "1_000": "200"},
    SWEEPS: {"2_000": "500"},
}


def read_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def read_code(page, language):
    """Returns the concatenated code blocks of `page`."""
    code = "\n".join(read_blocks(page, language))
    replacements = SHORTER_STEP_COUNTS.get(page, {})
    return re.sub(r"\d+_000", lambda match: replacements.get(match[0], match[0]), code)


def read_commands(page):
    """Returns the arguments of each `nsbench` command in the shell blocks of `page`."""
    lines = read_code(page, "sh").replace("\\\n", "").splitlines()
    return [shlex.split(line.removeprefix("nsbench ")) for line in lines if line]


def write_script(page, directory):
    path = directory / "custom.py"
    path.write_text(read_code(page, "python"), "utf-8")
    return path


def run_script(path):
    """Runs `path` as `__main__` in this process, without workers, and fails if it warns."""
    with (
        contextlib.chdir(path.parent),
        restore_registries(),
        mock.patch.object(hardware, "count_cores", lambda: 0),
        warnings.catch_warnings(record=True) as caught_warnings,
    ):
        warnings.simplefilter("ignore", DeprecationWarning)  # As in Python's default filters.
        warnings.filterwarnings("default", category=DeprecationWarning, module="__main__")
        runpy.run_path(str(path), run_name="__main__")
    assert not [str(warning.message) for warning in caught_warnings]


def assert_clean_exit(process):
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr


def list_anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def extending_directory(tmp_path):
    write_script(EXTENDING, tmp_path)
    (tmp_path / "cart.xml").write_text(read_code(EXTENDING, "xml"))
    (tmp_path / "custom.toml").write_text(read_code(EXTENDING, "toml"))
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if read_blocks(x, "python") and x not in (EXTENDING, RESTARTS, TUTORIAL)],
    ids=lambda page: page.name,
)
def test_python_example_runs(page, tmp_path):
    run_script(write_script(page, tmp_path))


def test_detector_example_runs_with_workers_and_no_main_guard(tmp_path):
    command = [sys.executable, write_script(RESTARTS, tmp_path)]
    assert_clean_exit(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True))


def test_tutorial_compares_three_agents(tmp_path, capsys):
    for arguments in read_commands(TUTORIAL):
        assert_clean_exit(run_cli(*arguments, cwd=tmp_path))
    run_script(write_script(TUTORIAL, tmp_path))

    assert (tmp_path / "runs/point/learning_curve.png").is_file()
    assert (tmp_path / "runs/tutorial/report.html").is_file()
    agents = re.findall(r"^(\w*avg) ", capsys.readouterr().out, re.M)
    assert agents == ["avg", "context_avg", "oracle_avg"]


def test_scenario_examples_are_valid():
    pages = [page for page in PAGES if page not in (EXTENDING, SUITES, SWEEPS)]
    envs = [parse_env(text) for page in pages for text in read_blocks(page, "toml")]
    assert [env.spec.context_size for env in envs] == [4, 3, 3, 6, 1]


def test_plan_example_is_valid(tmp_path, capsys):
    (tmp_path / "sweep.toml").write_text(read_code(SWEEPS, "toml"))
    nsbench.sweep(tmp_path / "sweep.toml", out=tmp_path / "out", dry_run=True)
    assert capsys.readouterr().out.count("200,000  12 trials") == 2 * 3


def test_extending_components_pass_contract_checks(extending_directory):
    run_script(extending_directory / "custom.py")


def test_extending_commands_use_custom_components(extending_directory):
    *other_commands, last_command = read_commands(EXTENDING)
    for arguments in other_commands:
        assert_clean_exit(run_cli(*arguments, cwd=extending_directory))
    # A worker process must be able to load the imported file too.
    assert_clean_exit(run_cli_process(*last_command, cwd=extending_directory))

    results = nsbench.load(extending_directory / "runs/custom-context_avg")
    assert results.segments.query("seed == 0").start.tolist() == [0, 100, 300, 700, 1500]
    assert results.segments.query("seed == 0").rotor.tolist() == [0, 5, 0, 5, 0]
    assert results.trace.reward.min() == -0.5 > results.trace.raw_reward.min()
    assert results.agent_state(0)["filter.settings.lr"] == pytest.approx(1e-4)
    assert results.trace.belief_7.std() > 0


@pytest.mark.parametrize(("flag", "page"), [("--markdown", "catalogue.md"), ("--api", "api.md")])
def test_generated_page_is_current(flag, page):
    """Regenerate the page with `nsbench list FLAG > docs/PAGE`."""
    assert run_cli("list", flag).stdout == (ROOT / "docs" / page).read_text("utf-8")


def test_links_resolve():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in list_anchors(target), (page.name, path, anchor)


def test_source_paths_exist():
    pattern = r"(?<![\w/])(?:agents|docs|envs|experiments|nsbench|tests)/[\w/-]+\.(?:py|toml)\b"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text("utf-8"))}
    assert paths and not [path for path in sorted(paths) if not (ROOT / path).exists()]
