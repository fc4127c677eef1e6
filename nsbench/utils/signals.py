"""Defers SIGINT and SIGTERM until they can be handled safely."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from nsbench.errors import Terminated


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM in the yielded list, and raises the first when the block ends.

    An immediate exception could be raised in a physics callback, or before a run has saved.
    """
    signals: list[int] = []
    previous: dict[signal.Signals, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, lambda number, _: signals.append(number))
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signals:
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else Terminated(128 + signals[0])
