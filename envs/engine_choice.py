"""The rule by which `engine="auto"` chooses between the C engine on CPU cores and MJX on GPUs.

It compares two estimates of a step's duration for an agent that costs as much as AVG. They depend
only on the robot, the seed count and the hardware. docs/speed.md has the constants' measurements.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mujoco

from nsbench.envs.task import Task
from nsbench.envs.tasks.robots.robot import Robot, find_robot
from nsbench.errors import UsageError
from nsbench.runtime import hardware

_CPU_LEARNER_MICROSECONDS, _CPU_MICROSECONDS_PER_WORKLOAD = 130.0, 0.7
_GPU_LEARNER_MICROSECONDS, _LAUNCH_MICROSECONDS = 1.4, 1.5
_LEARNER_LAUNCHES, _LAUNCHES_PER_WORKLOAD = 70, 12


class EngineChoice(NamedTuple):
    """An engine, and the clause that follows "because" when the choice is printed."""

    engine: str
    reason: str


def choose_engine(
    tasks: Sequence[Task], seed_count: int | None, pixels: bool, build_on_mjx: Callable[[], object]
) -> EngineChoice:
    """Chooses one engine for `seed_count` seeds of each of `tasks`.

    Args:
      tasks: the tasks, on any engine.
      seed_count: None if it is unknown.
      pixels: whether any observation is an image.
      build_on_mjx: builds the tasks on MJX, and raises UsageError if one cannot run there.
    """
    choice = _choose_faster_engine(tasks, seed_count, pixels)
    if choice.engine == "mjx":
        try:
            build_on_mjx()
        except UsageError as error:
            return EngineChoice("mujoco", f"mjx fails ({error})")
    return choice


def _choose_faster_engine(
    tasks: Sequence[Task], seed_count: int | None, pixels: bool
) -> EngineChoice:
    gpu_count, core_count = len(hardware.list_gpus()), hardware.count_cores()
    robots = list(filter(None, map(find_robot, tasks)))
    if not gpu_count:
        return EngineChoice("mujoco", "JAX finds no GPU")
    if pixels:
        return EngineChoice("mjx", "images are rendered and learned from faster on a GPU")
    if seed_count is None:
        return EngineChoice("mjx", "there is a GPU, and make_env was given no number of seeds")
    if not robots:
        if hardware.should_use_gpu(seed_count):
            return EngineChoice("mjx", f"{seed_count:,} seeds are enough for a GPU")
        return EngineChoice("mujoco", f"{seed_count:,} seeds are too few for a GPU")
    cpu_time = sum(map(_estimate_cpu_step, robots)) * math.ceil(seed_count / core_count)
    gpu_time = sum(_estimate_gpu_step(robot, math.ceil(seed_count / gpu_count)) for robot in robots)
    return EngineChoice(
        "mjx" if gpu_time < cpu_time else "mujoco",
        f"a step of {seed_count:,} seeds takes an estimated {gpu_time / 1000:,.2f} ms with mjx on "
        f"{gpu_count} GPU(s), and {cpu_time / 1000:,.2f} ms with mujoco on {core_count} core(s)",
    )


def _get_workload(robot: Robot) -> int:
    """Returns the degrees of freedom times the number of dynamics evaluations in one step."""
    is_rk4 = robot.model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4
    return int(robot.model.nv) * robot.substeps * (4 if is_rk4 else 1)


def _estimate_cpu_step(robot: Robot) -> float:
    """Returns the microseconds of one seed's step on one core."""
    return _CPU_LEARNER_MICROSECONDS + _CPU_MICROSECONDS_PER_WORKLOAD * _get_workload(robot)


def _estimate_gpu_step(robot: Robot, seed_count: int) -> float:
    """Returns the microseconds of a step of all `seed_count` seeds on one GPU."""
    launch_count = _LEARNER_LAUNCHES + _LAUNCHES_PER_WORKLOAD * _get_workload(robot)
    return _LAUNCH_MICROSECONDS * launch_count + _GPU_LEARNER_MICROSECONDS * seed_count
