import re

import pytest

import nsbench
from nsbench.envs.registration import rebuild_env

SAMPLED = {"goal": {"choice": [0, 1]}}
SINE = {"sine": [0, 1], "period": 9}
REGIMES = [{"goal": 1, "duration": 3}, {"goal": 2, "duration": 4}]
SAMPLED_ONCE = {"regimes": [{}], "order": "once", "context": SAMPLED}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("hopper", {"duration": 50}, "duration = 50"),
        ("swimmer-drift", {"duration": 50}, "duration = 50"),
        ("point_mass", {"duration": 50, "context": {"goal": 1}}, "duration = 50"),
        ("point-goal", {"duration": 50, "context.goal": {"uniform": [1, 1]}}, "duration = 50"),
        ("point_mass", {"duration": 5, "context.goal": SAMPLED["goal"] | {"duration": 3}}, "= 5"),
        ("point_mass", {"duration": 50, "regimes": REGIMES}, "duration = 50"),
        ("point_mass", {"regimes": REGIMES[:1]}, "regimes[0].duration = 3"),
        ("point_mass", {"regimes": [{"goal": 1}], "order": "once"}, "order = 'once'"),
        ("point_mass", SAMPLED_ONCE | {"clock": "episodes"}, "clock = 'episodes'"),
        ("point_mass", {"regimes": [{"goal": 1}], "order": "random"}, "order = 'random'"),
        (
            "point_mass",
            {"regimes": REGIMES, "order": {"markov": [[1, 0], [1, 0]]}},
            "regimes[1] = {'goal': 2, 'duration': 4}",
        ),
        ("point_mass", {"regimes": [{"goal": 1, "goal_position": 1}, {}], "duration": 2}, "l = 1"),
        ("point_mass", {"clock": "episodes"}, "clock = 'episodes'"),
        ("point_mass", {"clock": "episodes", "context.goal": SINE | {"clock": "steps"}}, "des'"),
        ("point_mass", {"context.goal": {"choice": [1], "duration": 7}}, "goal.duration = 7"),
        ("point_mass", {"context.goal": {"linear": [1, 1], "over": 7}}, "goal.over = 7"),
        ("point_mass", {"schedules": [{"duration": 7, "context": {"goal": SINE}}]}, "duration = 7"),
        ("point-goal", {"duration": {"uniform": [5, 9], "min": 3}}, "duration.min = 3"),
        ("half_cheetah", {"terminate": False}, "terminate = False"),
        ("lock", {"repeat": 2, "options.regret": True}, "options.regret = True"),
        ("swimmer-pixels", {"options.observe_position": True}, "observe_position = True"),
        ("point_mass", {"pixels": False, "pixels.size": 16}, "pixels.size = 16"),
    ],
)
def test_make_env_rejects_a_key_without_effect(name, changes, expected):
    with pytest.raises(nsbench.UsageError, match=re.escape(f"{expected} has no effect")):
        nsbench.make_env(name, **changes)


@pytest.mark.parametrize("changes", [{}, {"horizon": 9}])
def test_make_env_rejects_a_key_without_effect_in_a_file(tmp_path, changes):
    (tmp_path / "mine.toml").write_text('task = "point_mass"\nduration = 50')
    with pytest.raises(nsbench.UsageError, match=r"mine\.toml: duration = 50 has no effect"):
        nsbench.make_env(tmp_path / "mine.toml", **changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("point-goal", {"context.goal": 1}),  # The file's duration becomes unused.
        ("point_mass", {"clock": "episodes", "context.goal": SINE}),
        ("point_mass", {"duration": 5, "regimes": [{"goal": 1}], "context.bonus": SAMPLED["goal"]}),
        ("point_mass", {"duration": 5, "regimes": [REGIMES[0], {}]}),
        ("point_mass", SAMPLED_ONCE),  # One sample per seed run.
        ("point_mass", SAMPLED_ONCE | {"clock": "episode_steps"}),  # One sample per episode.
        ("hopper", {"terminate": False}),
    ],
)
def test_make_env_accepts_keys_with_an_effect(name, changes):
    nsbench.make_env(name, **changes)


def test_make_env_accepts_a_duration_on_the_last_regime_of_a_script():
    nsbench.make_env("point_mass", regimes=REGIMES, order="once")


def test_rebuild_env_checks_only_the_changes_to_a_stored_definition():
    stored = {"task": "point_mass", "duration": 50}
    rebuild_env(stored, {"horizon": 9}, "stored")
    with pytest.raises(nsbench.UsageError, match="duration = 60 has no effect"):
        rebuild_env(stored, {"duration": 60}, "stored")
