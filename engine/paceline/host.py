"""The cores and memory that this process may use: the machine's, unless its container allows less."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc/self")


def available_cores() -> int:
    """Return how many logical cores the affinity mask and the cgroup's CPU quota allow.

    A fractional quota is rounded down, because a thread that is throttled stalls all that wait for it.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for cgroup in _cgroups("cpu"):
        # cgroup v2 keeps the quota and its period in one file, and v1 in two.
        words = _read_words(cgroup, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0].isdecimal():  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, words)
            cores = min(cores, quota // period)
    return max(cores, 1)


def available_memory() -> int:
    """Return the bytes of memory that the machine and the cgroup allow in all, whether in use or not."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for cgroup in _cgroups("memory"):
        limits = _read_words(cgroup, "memory.max", "memory.limit_in_bytes")
        memory = min([memory, *(int(limit) for limit in limits if limit.isdecimal())])
    return memory


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its visible ancestors, whose limits all apply."""
    for membership in _read_lines(_PROC / "cgroup"):
        _, controllers, path = membership.split(":", 2)
        is_v2 = not controllers
        if not (is_v2 or controller in controllers.split(",")):
            continue
        for mount in _read_lines(_PROC / "mountinfo"):
            _, _, _, root, mount_point, *_, file_system, _, options = mount.split(" ")
            is_v1_mount = file_system == "cgroup" and controller in options.split(",")
            if (file_system == "cgroup2" if is_v2 else is_v1_mount) and Path(path).is_relative_to(root):
                # A container may have only a subtree of the hierarchy mounted.
                own = Path(path).relative_to(root)
                yield from (Path(mount_point, each) for each in (own, *own.parents))


def _read_words(cgroup: Path, *names: str) -> list[str]:
    return [word for name in names for line in _read_lines(cgroup / name) for word in line.split()]


def _read_lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:  # the other cgroup version's file, or not Linux
        return []
