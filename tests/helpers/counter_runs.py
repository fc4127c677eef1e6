"""Short runs of the agent `Counter`, for the tests of storage and execution."""

import contextlib
import os
from pathlib import Path

import pytest
from support import Counter

import nsbench
from nsbench.execution import shard_loop
from nsbench.runtime.shard import Shard

ENV = nsbench.make_env("point-goal")
AGENT = Counter(ENV.spec)
SEEDS = (0, 1)
STEPS, EXTENDED_STEPS = 300, 302


def run_counter(out=None, steps=STEPS, seeds=SEEDS, *, agent=None, env=ENV, **options):
    agent = agent or (AGENT if env is ENV else Counter(env.spec))
    options = {"workers": 0, "progress": False} | options
    return nsbench.run(env, agent, seeds=seeds, steps=steps, out=out, **options)


def get_directory(results):
    (directory,) = results.manifests
    return directory


def read_files(directory):
    """Returns the contents of all files below `directory`, by relative path."""
    contents = {}
    for root, _, names in os.walk(directory):
        parent = Path(root).relative_to(directory)
        contents |= {parent / name: Path(root, name).read_bytes() for name in names}
    return contents


def write_files(directory, contents):
    """Replaces `directory` with a result of `read_files`."""
    existing = read_files(directory)
    for name in existing.keys() - contents.keys():
        (directory / name).unlink()
    for root, _, _ in list(os.walk(directory, topdown=False))[:-1]:
        with contextlib.suppress(OSError):  # It is not empty.
            Path(root).rmdir()
    for name, data in contents.items() - existing.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)


@contextlib.contextmanager
def interrupt_when(predicate):
    """Saves after every chunk, and fails the first shard for which `predicate(shard)` holds."""
    run_chunk = Shard.run_chunk

    def run_chunk_or_fail(shard):
        if predicate(shard):
            raise nsbench.RunError("simulated interruption")
        run_chunk(shard)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(nsbench.RunError, match="simulated"):
        patch.setattr(shard_loop, "SAVE_SECONDS", 0)
        patch.setattr(Shard, "run_chunk", run_chunk_or_fail)
        yield
