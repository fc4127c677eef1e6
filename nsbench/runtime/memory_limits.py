"""Reads how much more memory this process and its children may allocate."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_LIST, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_remaining_bytes() -> dict[str, int]:
    """Returns each limit minus what this process uses of it, by the limit's description."""
    usage = psutil.Process().memory_info()
    remaining = {"the machine's memory": psutil.virtual_memory().total - usage.rss}
    if (cgroup_bytes := get_cgroup_remaining_bytes()) is not None:
        remaining["the cgroup's memory limit"] = cgroup_bytes
    for description, kind, used_bytes in (
        ("ulimit -v", resource.RLIMIT_AS, usage.vms),
        ("ulimit -d", resource.RLIMIT_DATA, getattr(usage, "data", 0)),  # macOS lacks `data`.
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            remaining[description] = limit - used_bytes
    return remaining


def get_cgroup_remaining_bytes() -> int | None:
    """Returns the limit of a container or a Slurm job minus this process's size, if it has one."""
    limit = min(_read_cgroup_limits(), default=None)
    return None if limit is None else limit - psutil.Process().memory_info().rss


def _read_cgroup_limits() -> Iterator[int]:
    """Yields the limits of this process's cgroup and its ancestors, for cgroup v1 and v2."""
    for line in _read_text(_CGROUP_LIST).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = Path(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            text = _read_text(_CGROUP_ROOT / controllers / directory / file_name)
            if text.strip().isdigit():  # It is "max" where there is no limit.
                yield int(text)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
