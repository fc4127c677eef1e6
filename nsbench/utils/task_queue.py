"""Runs tasks in order on a background thread, with a bounded backlog."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self


class TaskQueue:
    """A context manager that waits for all submitted tasks when it exits.

    After a task raises an exception, later tasks are skipped, because they may depend on its
    effects. `submit`, `raise_if_failed` and the exit raise that exception.

    Args:
      max_pending: the number of unfinished tasks at which `submit` blocks. With 0, `submit` runs
        each task in the calling thread.
    """

    def __init__(self, max_pending: int = 0) -> None:
        self._executor = ThreadPoolExecutor(1) if max_pending else None
        self._slots = threading.Semaphore(max_pending)
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if self._executor:
            self._executor.shutdown()
        if error_type is None:
            self.raise_if_failed()

    def submit(self, task: Callable[..., object], *arguments: Any) -> None:
        """Schedules `task(*arguments)`."""
        if self._executor is None:
            task(*arguments)
            return
        self._slots.acquire()
        self._executor.submit(self._run_task, task, arguments)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raises the exception of the first task that failed, if any."""
        if self._error is not None:
            raise self._error

    def _run_task(self, task: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            if self._error is None:
                task(*arguments)
        except BaseException as error:
            self._error = error
        finally:
            self._slots.release()
