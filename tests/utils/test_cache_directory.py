import hashlib
import os
import stat

import numpy as np
import pytest

from nsbench.utils.cache_directory import CacheDirectory

KEYS = [hashlib.sha256(bytes([index])).hexdigest() for index in range(4)]
VALUE = np.random.default_rng(0).bytes(1_000)  # Incompressible.


def get_entry_path(cache, key):
    return cache.path / f"{key}.executable"


def test_cache_directory_is_created_private(tmp_path):
    cache = CacheDirectory(tmp_path / "parent" / "cache", 10_000)
    cache.write_entry(KEYS[0], VALUE)
    assert stat.S_IMODE(cache.path.stat().st_mode) == 0o700
    assert cache.read_entry(KEYS[0]) == VALUE
    assert cache.read_entry(KEYS[1]) is None


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_cache_directory_rejects_directory_writable_by_others(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(PermissionError):
        CacheDirectory(tmp_path, 10_000)


def test_cache_directory_rejects_files_of_another_user(tmp_path, monkeypatch):
    cache = CacheDirectory(tmp_path, 10_000)
    cache.write_entry(KEYS[0], VALUE)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert cache.read_entry(KEYS[0]) is None
    with pytest.raises(PermissionError):
        CacheDirectory(tmp_path, 10_000)


def test_read_entry_rejects_corrupt_and_renamed_entries(tmp_path):
    cache = CacheDirectory(tmp_path, 10_000)
    cache.write_entry(KEYS[0], VALUE)
    intact = get_entry_path(cache, KEYS[0]).read_bytes()
    for content in (b"", intact[:-1], intact[:500] + bytes([intact[500] ^ 1]) + intact[501:]):
        get_entry_path(cache, KEYS[0]).write_bytes(content)
        assert cache.read_entry(KEYS[0]) is None
    cache.write_entry(KEYS[0], VALUE)
    assert cache.read_entry(KEYS[0]) == VALUE
    get_entry_path(cache, KEYS[0]).rename(get_entry_path(cache, KEYS[1]))
    assert cache.read_entry(KEYS[1]) is None


def test_write_entry_evicts_least_recently_used_and_keeps_foreign_files(tmp_path):
    cache = CacheDirectory(tmp_path, 2_500)
    cache.write_entry(KEYS[0], VALUE)
    cache.write_entry(KEYS[1], VALUE)
    user_file, orphan = tmp_path / "notes.txt", tmp_path / f".{KEYS[3]}.executable.a1b2.draft"
    for path in (user_file, orphan):
        path.write_bytes(VALUE)
    for time, path in enumerate([user_file, orphan, *(get_entry_path(cache, k) for k in KEYS[:2])]):
        os.utime(path, (time, time))
    cache.read_entry(KEYS[0])
    cache.write_entry(KEYS[2], VALUE)
    cache.write_entry(KEYS[3], np.random.default_rng(1).bytes(3_000))  # Exceeds the limit.
    expected = {user_file, get_entry_path(cache, KEYS[0]), get_entry_path(cache, KEYS[2])}
    assert set(tmp_path.iterdir()) == expected
