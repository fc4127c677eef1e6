import functools
import os
import shutil

import pytest
from counter_runs import AGENT, ENV, SEEDS, STEPS, get_directory, run_counter

from nsbench.execution import shard_request

_programs = {}


@pytest.fixture(scope="module", autouse=True)
def _skip_repeated_work():
    """Traces each job of `AGENT` once, and does not wait for the disk."""
    trace_program = shard_request.trace_program

    def get_program(job, *arguments):
        if job.agent is not AGENT or job.env is not ENV:
            return trace_program(job, *arguments)
        key = repr((job.trials, job.seeds, job.steps, job.bin_steps, job.trace, arguments))
        if key not in _programs:
            _programs[key] = trace_program(job, *arguments)
        return _programs[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_request, "trace_program", get_program)
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def get_expected(tmp_path_factory):
    """Returns a function that gives the results of an uninterrupted run, and computes them once."""

    @functools.cache
    def run_once(steps, seeds):
        results = run_counter(tmp_path_factory.mktemp("expected"), steps, seeds)
        results.agent_state = functools.cache(results.agent_state)
        return results

    return lambda steps=STEPS, seeds=SEEDS: run_once(steps, seeds)


@pytest.fixture
def directory(get_expected, tmp_path):
    """A copy of the finished run of `STEPS` steps and `SEEDS`."""
    return shutil.copytree(get_directory(get_expected()), tmp_path / "run")
