"""Runs the speed benchmark and formats its table."""

import functools
from collections.abc import Iterator, Sequence

import gymnasium

import nsbench
from nsbench.agent import Agent
from nsbench.environment import Environment
from nsbench.errors import RunError
from nsbench.experiments.timing import task_timing
from nsbench.experiments.timing.cases import Case
from nsbench.experiments.timing.run_timing import Timing, time_run

_TEXT_COLUMNS = ["env", "agent", "engine", "device"]
_STEP_COLUMNS = ["µs/step", "physics", "learner", "rest"]
_NUMBER_COLUMNS = ["seeds", "workers", "steps/s", *_STEP_COLUMNS, "compile", "start-up", "peak MB"]
_LEGEND = """\
µs/step and its three parts are per worker and seed. learner is the agent's time minus that of
`random`. compile and start-up are in seconds, and start-up includes compile."""


def format_rows(
    cases: Sequence[Case], adapter_envs: Sequence[Environment], seconds: float
) -> Iterator[str]:
    """Yields each line of the table as soon as it is measured.

    Args:
      cases: the runs to time.
      adapter_envs: the environments to time through the Gymnasium adapter.
      seconds: the duration of each measurement.

    Raises:
      RunError: after the last line, if a run has failed.
    """
    envs = {(case.env.name, case.env.engine): case.env for case in cases}
    names = [(case.env.name, case.agent.name, "mujoco", "device") for case in cases]
    widths = [max(map(len, column)) for column in zip(_TEXT_COLUMNS, *names, strict=True)]

    def align_cells(texts: Sequence[str], numbers: Sequence[object]) -> str:
        return " ".join([*map(str.ljust, texts, widths), *(f"{x:>9}" for x in numbers)])

    @functools.cache
    def time_random_agent(name: str, engine: str, seeds: int, workers: int) -> tuple[Timing, float]:
        """Returns the timing of the agent `random`, and the µs per step of its physics."""
        env = envs[name, engine]
        timing = time_run(env, nsbench.make_agent("random", env), seeds, workers, seconds)
        if engine == "mujoco":
            return timing, timing.physics_fraction * timing.microseconds
        physics = task_timing.time_task_step(env, timing.batch_size, timing.platform, seconds / 2)
        return timing, min(physics, timing.microseconds)

    def time_case(env: Environment, agent: Agent, seeds: int, workers: int) -> str:
        timing, physics = time_random_agent(env.name, env.engine, seeds, workers)
        overhead = timing.microseconds - physics
        if agent.name != "random":
            timing = time_run(env, agent, seeds, workers, seconds)
        numbers = [seeds, timing.worker_count, *_format_timing(timing, physics, overhead)]
        line = align_cells([env.name, agent.name, env.engine, timing.platform], numbers)
        line += "  cached" if timing.is_cached else ""
        return line if timing.phase == "stream" else f"{line}  in {timing.phase}"

    yield align_cells(_TEXT_COLUMNS, _NUMBER_COLUMNS)
    failure_count = 0
    for case in cases:
        try:
            yield time_case(*case)
        except RunError as error:
            failure_count += 1
            yield f"{case.agent.name} on {case.env.name} failed: {error}"
    for env in adapter_envs:
        yield _time_adapter(env, seconds)
    yield _LEGEND
    if failure_count:
        raise RunError(f"{failure_count} of {len(cases)} runs failed.")


def _format_timing(timing: Timing, physics: float, overhead: float) -> list[str]:
    """Returns the cells from steps/s on. `physics` and `overhead` are `random`'s µs per step."""
    total = timing.microseconds
    physics = timing.physics_fraction * total or physics  # Its cost depends on the agent's actions.
    learner = max(total - physics - overhead, 0)
    parts = [f"{x:,.1f}" for x in (total, physics, learner, max(total - physics - learner, 0))]
    if timing.phase != "stream":  # Pretraining steps other environments than `random` does.
        parts[1:] = parts[1] if timing.physics_fraction else "-", "-", "-"
    start_up = [f"{timing.compile_seconds:.1f}", f"{timing.first_step_seconds:.1f}"]
    return [f"{timing.steps_per_second:,.0f}", *parts, *start_up, f"{timing.peak_bytes / 1e6:,.0f}"]


def _time_adapter(env: Environment, seconds: float) -> str:
    """Returns the line for `to_gymnasium(env)`, with Gymnasium's own time if it has the task."""
    gym_envs = [nsbench.to_gymnasium(env)]
    if gymnasium_id := task_timing.find_gymnasium_id(env):
        gym_envs.append(gymnasium.make(gymnasium_id))
    times = task_timing.time_gymnasium_steps(gym_envs, seconds)
    line = f"{env.name} on {env.engine}, through to_gymnasium: {times[0]:,.1f} µs/step"
    if gymnasium_id:
        line += f", {times[0] / times[1]:.2f} times Gymnasium's {gymnasium_id} ({times[1]:,.1f})"
    return line
