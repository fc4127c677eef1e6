"""Locks and cache directories that several processes use."""

import fcntl
import subprocess
import sys

import pytest

from nsbench.utils import locks

LOCK_CODE = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def is_record_locked(directory):
    command = [sys.executable, "-S", "-c", LOCK_CODE, directory / locks.LOCK_NAME]
    return subprocess.run(command, capture_output=True).returncode != 0


def test_lock_is_a_record_lock_that_survives_checks_in_its_own_process(tmp_path, monkeypatch):
    monkeypatch.delattr(fcntl, "flock")
    with locks.lock_directory(tmp_path):
        assert locks.is_locked(tmp_path)
        with pytest.raises(locks.LockTimeoutError), locks.lock_directory(tmp_path, 0):
            pass
        assert is_record_locked(tmp_path)
    assert not is_record_locked(tmp_path) and not locks.is_locked(tmp_path)


def test_lock_of_another_process_is_seen_until_it_is_killed(tmp_path):
    code = LOCK_CODE.replace("open(", "file := open(") + "; print(flush=True); input()"
    command = [sys.executable, "-S", "-c", code, tmp_path / locks.LOCK_NAME]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert locks.is_locked(tmp_path)
        with pytest.raises(locks.LockTimeoutError), locks.lock_directory(tmp_path, 0):
            pass
        process.kill()
    assert not locks.is_locked(tmp_path)


def test_cache_directory_supports_concurrent_processes(tmp_path):
    code = f"""
import pathlib, random
from nsbench.utils.cache_directory import CacheDirectory
cache = CacheDirectory(pathlib.Path({str(tmp_path)!r}), 50_000)
values = {{key: random.Random(key).randbytes(20_000) for key in [digit * 64 for digit in "0123"]}}
hit_count = 0
for _ in range(100):
    key = random.choice(list(values))
    try:
        cache.write_entry(key, values[key])
    except FileNotFoundError:  # Another process evicted the temporary file.
        pass
    value = cache.read_entry(key)
    assert value in (None, values[key])
    hit_count += value is not None
assert hit_count
"""
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
