import pytest

import nsbench
from nsbench.experiments.timing import table, task_timing


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("cheetah-dir", {}, "HalfCheetah-v5"),
        ("walker2d", {}, "Walker2d-v5"),
        ("humanoid_standup", {}, "HumanoidStandup-v5"),
        ("point-goal", {}, None),
        ("hopper", {"repeat": 2}, None),
        ("hopper", {"pixels": True}, None),
    ],
)
def test_find_gymnasium_id_matches_only_tasks_with_the_same_step(name, changes, expected):
    assert task_timing.find_gymnasium_id(nsbench.make_env(name, seeds=1, **changes)) == expected


def test_table_prints_the_gymnasium_time_beside_the_adapter_time(monkeypatch):
    def time_steps(gym_envs, seconds):
        return [30.0 if gym_env.spec.namespace == "nsbench" else 20.0 for gym_env in gym_envs]

    monkeypatch.setattr(task_timing, "time_gymnasium_steps", time_steps)
    _, line, _ = table.format_rows([], [nsbench.make_env("inverted_pendulum", seeds=1)], 0.1)
    assert line.endswith("30.0 µs/step, 1.50 times Gymnasium's InvertedPendulum-v5 (20.0)")
