import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nsbench
from nsbench.envs.parsing import scenario
from nsbench.runtime.fingerprint import compute_fingerprint

GRAVITY_LINE = "gravity = { uniform = [0.5, 1.5] }"
VALID = """\
task = "hopper"
duration = { uniform = [100, 500] }

[context]
gravity = { uniform = [0.5, 1.5] }
"gear.thigh_joint" = { choice = [-1, 1] }
"""


def load_scenario(tmp_path, content, name="mine.toml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return nsbench.make_env(str(path), "mujoco")


@pytest.mark.parametrize(
    "variant",
    [
        b"\xef\xbb\xbf" + VALID.replace("\n", "\r\n").encode(),
        VALID.replace('"gear.thigh_joint"', "gear.thigh_joint"),
        VALID.replace("[100, 500]", "[1e2, 500.0]"),
        VALID.replace("gravity = { uniform = [0.5, 1.5] }\n", "") + "gravity.uniform = [0.5, 1.5]",
    ],
)
def test_equivalent_file_gives_the_same_schedule(tmp_path, variant):
    def hash_schedule(content):
        timeline = load_scenario(tmp_path, content).timeline
        return compute_fingerprint(jax.make_jaxpr(timeline.init)(jax.random.key(0)))

    assert hash_schedule(variant) == hash_schedule(VALID)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hopper", "hoper", "Did you mean hopper"),
        ("duration", "duraton", "Did you mean duration"),
        ("gravity", "gravty", "Did you mean gravity"),
        ("gravity", "goal", "gear, goal_position, gravity"),
        ("gravity", '"gravity.foot"', "has no parts"),
        ("thigh_joint", "thigh", "Did you mean thigh_joint"),
        ("uniform = [0.5", "unifrom = [0.5", "Did you mean uniform"),
        (GRAVITY_LINE, "mass = -1", "mass must be from 0.1 to 20, not -1"),
        (GRAVITY_LINE, "mass = nan", "mass must be a finite number"),
        (GRAVITY_LINE, "mass = true", "mass must be a finite number"),
        (GRAVITY_LINE, 'mass = "2"', "mass must be a finite number"),
        (GRAVITY_LINE, "mass = [1, 2]", "a list of 4 (torso, thigh, leg, foot), got [1, 2]. For a"),
        (GRAVITY_LINE, "gear.thigh_joint = 1", "given twice"),
        (GRAVITY_LINE, "duration = 5", "above the line"),
        ("[0.5, 1.5]", "[1.5, 0.5]", "requires low <= high"),
        ("[0.5, 1.5]", "[0,5, 1,5]", "commas in '0,5, 1,5' are ambiguous"),
        ("[-1, 1]", "[]", "non-empty list"),
        ("[100, 500]", "[0, 500]", "duration must be from 1"),
        ("[100, 500]", "[1.5, 500]", "must be an integer"),
        ("{ uniform = [100, 500] }", "3_000_000_000", "to 2,000,000,000"),
        ("duration = { uniform = [100, 500] }", "", "duration is required"),
        ("[context]", "regimes = [{ gravity = 1 }]\n[context]", "gravity is given twice"),
        (GRAVITY_LINE, "wind = [0, 1, 0]", "inactive axis y"),
        (GRAVITY_LINE, "wind.ring = [0, 1]", "inactive axis y"),
        ("gravity", "direction = -1\ngoal_position", "direction has no effect"),
        ("[context]", "[[schedules]]\nduration = 2\n[context]", "has no entry"),
        (
            "[context]",
            'clock = "episode_steps"\nregimes = [{ duration = 1000 }, {}]\n[context]',
            "never reaches",
        ),
        ("gravity", "stiffness", "Valid: action_bias, "),
        ("gravity", '"friction.root"', "Valid: foot, leg, thigh, torso."),
        ("gravity", '"sensor_bias.11"', "Valid: 0 to 10, positions, speeds."),
        ("gravity", "action_delay", "an integer, not 0.5"),
        ("gravity", "action_order", "use choice or shuffle"),
        (GRAVITY_LINE, "action_order = [0, 1, 1]", "a permutation of 0 to 2"),
        ("uniform = [0.5, 1.5]", "sine = [0.5, 1.5]", "sine needs the option period"),
        ("uniform = [0.5, 1.5]", "sine = [0.5, 1.5], perod = 9", "Did you mean period"),
        ("uniform = [0.5, 1.5]", "linear = [1, -1], over = 9", "from 0 to 10, not -1"),
        ("uniform = [0.5, 1.5]", "uniform = [0.5, 1.5], each = true", "needs a vector factor"),
        ("[context]", 'clock = "episode"\n[context]', "Did you mean episodes"),
        (
            "[context]",
            'clock = "episodes"\nepisodes = false\n[context]',
            "conflicts with episodes = false",
        ),
        ("[context]", "episodes = false\nhorizon = 9\n[context]", "conflicts with horizon"),
        ("[context]", 'order = "random"\n[context]', "list of regimes"),
        ("[context]", "regimes = [{}, {}]\norder.markov = [[1]]\n[context]", "2 rows of 2"),
        ("[context]", "regimes = [{}]\norder.markov = [[0.9]]\n[context]", "sum to 1, got 0.9"),
        ("[context]", "hint.mass = 1\n[context]", "Valid: gear.thigh_joint, gravity"),
        ("[context]", "options.control = 1\n[context]", "Did you mean options.control_cost"),
        ("[context]", 'wrappers = ["mine"]\n[context]', "unknown wrapper"),
        ('task = "hopper"', "", "task ="),
        ('"hopper"', "hopper", "line 1"),
    ],
)
def test_invalid_file_raises_an_error_with_the_cause_and_file_name(tmp_path, old, new, message):
    with pytest.raises(nsbench.UsageError) as error:
        load_scenario(tmp_path, VALID.replace(old, new))
    assert message in str(error.value) and "mine.toml" in str(error.value)


def test_make_env_rejects_a_file_that_is_not_utf8(tmp_path):
    with pytest.raises(nsbench.UsageError, match="Save it as UTF-8"):
        load_scenario(tmp_path, VALID.encode("utf-16"))


def test_make_env_names_a_missing_file(tmp_path):
    with pytest.raises(nsbench.UsageError, match=r"missing\.toml: No such file"):
        nsbench.make_env(tmp_path / "missing.toml")


@pytest.mark.parametrize(
    ("file_name", "expected"), [("mine.toml", "mine"), ("cheetah-dir.toml", "./cheetah-dir.toml")]
)
def test_file_scenario_never_has_the_name_of_a_builtin(tmp_path, file_name, expected):
    assert load_scenario(tmp_path, VALID, file_name).name == expected


words = st.sampled_from([
    "goal", "gear", "gear.x", "x", "goal_position", "action_order", "action_delay", "name", "",
    "uniform", "choice", "normal", "geometric", "shuffle", "ring", "sine", "period", "each",
    "duration", "clock", "episodes", "once", "markov", "context", "regimes", "min",
])  # fmt: skip
values = st.recursive(
    st.floats() | st.integers() | st.integers(-1, 2) | st.booleans() | words | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=6,
)
numbers = st.integers(-1, 2) | st.just(float("inf"))
arguments = numbers | st.lists(numbers | st.lists(numbers, max_size=2), max_size=2) | values
entries = st.dictionaries(
    words, arguments | st.dictionaries(words, arguments, max_size=2), max_size=1
)
definitions = st.dictionaries(st.sampled_from(scenario.KEYS), values | entries, max_size=2) | (
    st.fixed_dictionaries({"duration": st.just(3), "context": entries})
)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(definitions)
def test_build_env_succeeds_or_raises_usage_error_for_any_definition(definition):
    try:
        env = scenario.build_env({"task": "point_mass", **definition}, "any", "mujoco", {})
    except nsbench.UsageError as error:
        assert str(error).endswith(".")
    else:
        assert jax.eval_shape(env.init, jax.random.key(0))[1].shape == env.spec.obs_shape
