import pytest
from support import Counter

import nsbench
from nsbench.envs.engines.mjx.quiet_import import mjx
from nsbench.runtime import hardware


@pytest.fixture
def set_hardware(monkeypatch):
    def set_counts(gpu_count, core_count):
        monkeypatch.setattr(hardware, "list_gpus", lambda: [None] * gpu_count)
        monkeypatch.setattr(hardware, "count_cores", lambda: core_count)

    return set_counts


@pytest.mark.parametrize(
    ("name", "seed_count", "gpu_count", "core_count", "expected"),
    [
        ("cheetah-dir", 1024, 0, 16, "mujoco"),
        ("cheetah-dir", 1024, 1, 16, "mjx"),
        ("cheetah-dir", 97, 1, 16, "mjx"),
        ("cheetah-dir", 96, 1, 16, "mujoco"),
        ("cheetah-dir", 32, 1, 2, "mjx"),
        ("cheetah-dir", 1, 1, 1, "mujoco"),
        ("cheetah-dir", None, 1, 16, "mjx"),
        ("cheetah-dir", 8, 1, 1, "mjx"),
        (
            "hopper-physics",
            8,
            1,
            1,
            "mujoco",
        ),  # Its RK4 steps take three times as many evaluations.
    ],
)
def test_auto_follows_the_robot_the_seeds_and_the_hardware(
    set_hardware, name, seed_count, gpu_count, core_count, expected
):
    set_hardware(gpu_count, core_count)
    assert nsbench.make_env(name, seeds=seed_count).engine == expected


def test_auto_keeps_the_c_engine_for_a_model_that_mjx_rejects(set_hardware, monkeypatch):
    def reject_model(*_, **__):
        raise NotImplementedError("no such collider")

    set_hardware(1, 1)
    monkeypatch.setattr(mjx, "put_model", reject_model)
    env = nsbench.make_env("cheetah-dir", seeds=1024)
    assert env.engine == "mujoco" and "no such collider" in env.engine_reason


@pytest.mark.parametrize(("engine", "is_printed"), [("auto", True), ("mujoco", False)])
def test_run_prints_the_choice_of_auto(set_hardware, capsys, engine, is_printed):
    set_hardware(0, 1)
    env = nsbench.Wrapper(nsbench.make_env("inverted_pendulum", engine))
    nsbench.run(env, Counter(env.spec), seeds=1, steps=2, workers=0)
    assert ("Engine: mujoco, because JAX finds no GPU." in capsys.readouterr().err) == is_printed
