import threading

import pytest

from nsbench.utils.task_queue import TaskQueue

TIMEOUT_SECONDS = 60


def test_task_queue_skips_the_tasks_after_a_failure_and_raises_on_exit():
    submitted, completed = threading.Event(), []
    with pytest.raises(ZeroDivisionError), TaskQueue(3) as queue:
        queue.submit(completed.append, "before")
        queue.submit(lambda: submitted.wait(TIMEOUT_SECONDS) / 0)
        queue.submit(completed.append, "after")
        submitted.set()
    assert completed == ["before"]
