import types
from unittest import mock

import pytest

from nsbench.execution import progress
from nsbench.execution.listeners import InitialProgress


@pytest.mark.parametrize(("title", "speed"), [(None, "1 steps/s"), ("2 jobs", "50 steps/s")])
def test_display_speed_is_recent_for_a_run_and_overall_for_a_sweep(
    title, speed, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "time", mock.Mock(monotonic=iter([0, 0, 100, 200]).__next__))
    display = progress.ProgressDisplay(title)
    display.on_start(InitialProgress([1], [0], [20_000], 1, "cpu"))
    fields = {"shard": 0, "length": 20_000, "phase": "stream", "reward": 0, "failures": []}
    for position in (0, 9_900, 10_000):
        display.on_progress(types.SimpleNamespace(position=position, agent="a", env="e", **fields))
    assert f"  {speed}  " in capsys.readouterr().err.splitlines()[-1]
