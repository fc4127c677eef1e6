"""Displays a progress bar on a terminal, and plain lines on any other stream."""

import collections
import datetime
import math
import statistics
import time

import numpy as np
import rich.console
import rich.progress

from nsbench.execution.listeners import InitialProgress, RunListener, ShardProgress

_SPEED_WINDOW_SECONDS = 30


def describe_engine_choice(engine: str, reason: str) -> str:
    """Returns the line that reports the choice of "auto", or "" if `reason` is empty."""
    return reason and f"Engine: {engine}, because {reason}."


class ProgressDisplay(RunListener):
    """Shows the reward, the recent speed and the remaining time on standard error.

    Args:
      title: for a sweep, whose jobs differ in reward scale and speed. It replaces the reward,
        and the speed is then the mean since the start.
      first_line: is printed before the progress.
    """

    def __init__(self, title: str | None = None, first_line: str = "") -> None:
        self._title, self._first_line = title, first_line

    def on_start(self, progress: InitialProgress) -> None:
        self._seed_counts = np.array(progress.seed_counts)
        self._positions, self._lengths = np.array(progress.positions), np.array(progress.lengths)
        self._history: collections.deque[tuple[float, int]] = collections.deque()  # (time, steps)
        self._rewards: dict[int, float] = {}
        self._printed_failures: set[str] = set()
        self._start_time, self._next_line_time = time.monotonic(), 0.0

        self._console = rich.console.Console(stderr=True, highlight=False)
        self._has_bar = self._console.is_interactive or self._console.is_jupyter
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
        )
        completed, total = self._count_steps()
        self._task = self._bar.add_task("compiling", total=total, completed=completed)
        if self._first_line:
            self._print_line(self._first_line)
        if completed:
            self._print_line(f"Resuming at {completed:,} of {total:,} steps.")
        if self._has_bar:
            self._bar.start()

    def on_progress(self, progress: ShardProgress) -> None:
        now, shard = time.monotonic(), progress.shard
        self._positions[shard], self._lengths[shard] = progress.position, progress.length
        completed, total = self._count_steps()
        self._history.append((now, completed))
        while len(self._history) > 2 and self._history[0][0] < now - _SPEED_WINDOW_SECONDS:
            del self._history[1 if self._title else 0]
        if math.isfinite(progress.reward):
            self._rewards[shard] = progress.reward
        prefix = f"{progress.agent} on {progress.env}: " if self._title else ""
        for failure in sorted({prefix + x for x in progress.failures} - self._printed_failures):
            self._printed_failures.add(failure)
            self._print_line(failure)

        line = self._format_line(progress.phase, completed, total)
        if progress.position == progress.length:
            self._rewards.pop(shard, None)
        self._bar.update(self._task, completed=completed, description=line)
        if not self._has_bar and (now >= self._next_line_time or completed == total):
            self._next_line_time = now + min(max((now - self._start_time) / 10, 5), 60)
            self._print_line(line)

    def on_end(self) -> None:
        if self._has_bar:
            self._bar.stop()

    def _count_steps(self) -> tuple[int, int]:
        """Returns the completed and the total steps, summed over all seed runs."""
        return int(self._seed_counts @ self._positions), int(self._seed_counts @ self._lengths)

    def _print_line(self, line: str) -> None:
        self._console.print(line, markup=False, emoji=False, soft_wrap=True)

    def _format_line(self, phase: str, completed: int, total: int) -> str:
        fields = [f"{completed * 100 // total:3d}%", f"{completed:,} steps"]
        if self._title or phase != "stream":
            fields.append(self._title or phase)
        if self._rewards and not self._title:
            fields.append(f"reward {statistics.fmean(self._rewards.values()):.3f}")
        (start_time, start_steps), (end_time, _) = self._history[0], self._history[-1]
        if completed > start_steps and end_time > start_time:
            speed = (completed - start_steps) / (end_time - start_time)
            remaining = datetime.timedelta(seconds=round((total - completed) / speed))
            fields += [f"{speed:,.0f} steps/s", f"{remaining} left"]
        return "  ".join(fields)
