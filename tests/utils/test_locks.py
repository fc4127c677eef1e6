from nsbench.utils import locks


def test_lock_excludes_the_same_directory_under_another_path(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    with locks.lock_directory(tmp_path / "run"):
        assert locks.is_locked(tmp_path / "link")
