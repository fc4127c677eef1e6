import dataclasses
import pickle
import re

import pytest
from support import run_cli

import nsbench
from nsbench.experiments import suite
from nsbench.experiments.cli import binary
from nsbench.experiments.sweeps import search
from nsbench.experiments.sweeps.plan import read_plan
from nsbench.registry import Registry
from nsbench.settings import override_settings
from nsbench.utils.parsing import parse_toml
from nsbench.utils.validation import parse_number, require_integer, require_real

AMBIGUOUS_INTEGERS = [
    "10.000",
    " 1.500",
    "+2.000",
    "1_000.000",
    "１０.０００",
    "10,000",
    "1.000.000",
]


def raises_naming(text):
    return pytest.raises(nsbench.UsageError, match=re.escape(text.strip()))


@pytest.mark.parametrize("text", [*AMBIGUOUS_INTEGERS, "1,5", "10 000", "10'000", "10k", "10²"])
def test_integer_text_with_a_separator_is_rejected_by_value(text):
    with raises_naming(text):
        read_plan(None, {"scenarios": "point-goal", "agents": "avg", "steps": text})
    with raises_naming(text):
        nsbench.make_agent("avg", nsbench.Spec((3,), 2, 100), width=text)


@pytest.mark.parametrize("text", ["10000", "10_000", "1e4", "1.000e4", "10000.0", "１００００"])
def test_integer_text_without_ambiguity_is_parsed(text):
    assert require_integer("steps", parse_number("steps", text)) == 10_000


@pytest.mark.parametrize(
    ("text", "limits"), [("1.000", (0, 1)), ("9.810", (0, 100)), ("3.142", ()), ("0.500", ())]
)
def test_real_number_accepts_three_decimals_that_cannot_be_thousands(text, limits):
    value = require_real("x", parse_number("x", text), *limits)
    assert type(value) is float and value == float(text)


@pytest.mark.parametrize(("text", "limits"), [("10.000", ()), ("2.048", (2, 10**9))])
def test_real_number_rejects_three_decimals_that_can_be_thousands(text, limits):
    number = pickle.loads(pickle.dumps(parse_toml(f"x = {text}")["x"]))
    with raises_naming(f"for {text}, write {text.replace('.', '')} or"):
        require_real("x", number, *limits)


@pytest.mark.parametrize("items", ["1,000", "1,024", "0,5, 1,5", "1,500, 2,500", "8, 0,25"])
def test_list_with_a_comma_inside_a_number_is_rejected(items):
    with raises_naming(items):
        binary.parse_assignments([f"agent.width=[{items}]"], searches=True)
    with raises_naming(f"line 2: the commas in '{items}'"):
        parse_toml(f"a = 1\nb = {{ choice = [{items}] }}")


def test_search_list_with_decimal_commas_and_no_spaces_is_rejected():
    with raises_naming("0,1,0,3"):
        binary.parse_assignments(["agent.alpha=[0,1,0,3]"], searches=True)


def test_list_without_ambiguity_is_parsed():
    settings, _ = binary.parse_assignments(["agent.width=[64,128,256]"], searches=True)
    assert settings == {"width": ["64", "128", "256"]}
    text = 'a = [0,0,1]  # [0,5, 1,5]\nb = "[1,000]"\nc = [[1,0], [0.5,0.05]]'
    assert parse_toml(text) == {"a": [0, 0, 1], "b": "[1,000]", "c": [[1, 0], [0.5, 0.05]]}


def test_list_flag_with_a_thousands_separator_is_rejected():
    process = run_cli("speed", "--seeds=1,024")
    assert process.returncode == 2 and "--seeds: the commas in '1,024'" in process.stderr


@pytest.mark.parametrize("text", ["steps = 10,000", "steps = 1.000.000\r\nseeds = 1"])
def test_toml_syntax_error_quotes_the_line(text):
    with raises_naming(text.splitlines()[0]):
        parse_toml(text)


@pytest.mark.parametrize(
    "line",
    [
        "steps = 1.000",
        "seeds = [1.000]",
        "first_seed = 1.000",
        "tuning.steps = 1.000",
        "slurm.time = 1.000",
        'slurm.memory = "1.000"',
    ],
)
def test_plan_rejects_a_thousands_separator(line):
    with raises_naming("1.000"):
        read_plan(None, {"scenarios": "point-goal", "agents": "avg"} | parse_toml(line))


@pytest.mark.parametrize(
    "line",
    [
        "horizon = 1.000",
        "duration = 1.000",
        "duration = { geometric = 1.000 }",
        "duration = { uniform = [1, 1.000] }",
        "pixels = { frames = 1.000 }",
    ],
)
def test_scenario_rejects_a_thousands_separator_in_a_file_and_in_a_flag(tmp_path, line):
    path = tmp_path / "custom.toml"
    duration = "" if line.startswith("duration") else "duration = 5"
    path.write_text(f'task = "point_mass"\n{line}\n{duration}\ncontext.goal.choice = [0, 1.500]')
    with raises_naming("1.000"):
        nsbench.make_env(path)
    with raises_naming("1.000"):
        nsbench.make_env("point-goal", **binary.parse_assignments([f"env.{line}"])[1])


def test_sweep_rejects_a_thousands_separator_in_a_table_of_its_plan(tmp_path):
    plan = tmp_path / "plan.toml"
    for line in ("env.duration = 1.000", "settings.width = [8, 1.000]"):
        plan.write_text(f'scenarios = ["point-goal"]\nagents = ["avg"]\n{line}')
        with raises_naming("1.000"):
            nsbench.sweep(plan, out=tmp_path / "out", dry_run=True)


def test_search_rejects_a_thousands_separator_in_a_range():
    with raises_naming("1.024"):
        search.generate_trials(parse_toml("width = { uniform = [1, 1.024] }"), {"width": 256}, 1)


def test_suite_rejects_a_thousands_separator(tmp_path, monkeypatch):
    path = tmp_path / "custom.toml"
    path.write_text(suite.SUITES["core"].read_text().replace("500_000", "500.000"))
    monkeypatch.setitem(suite.SUITES, "custom", path)
    with raises_naming("500.000"):
        nsbench.load_suite("custom")


def test_tuple_setting_parses_its_items():
    @dataclasses.dataclass(frozen=True)
    class Layers(nsbench.Settings):
        sizes: tuple = (64, 64)

    assert override_settings(Layers(), {"sizes": ("8", 16)}).sizes == (8, 16)
    with raises_naming("1.000"):
        override_settings(Layers(), {"sizes": ("1.000",)})


def test_option_of_a_user_entry_rejects_a_thousands_separator():
    registry = Registry("example")
    registry.register("custom")(lambda steps: steps)
    with raises_naming("10.000"):
        registry.build_entry("custom", options=parse_toml("steps = [10.000]"))
