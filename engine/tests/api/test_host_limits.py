"""Cores and memory under cgroups, whose files are laid out as the kernel's documentation describes them."""

import os

import pytest

from paceline import host
from paceline.config import ConfigError, EngineConfig

MIB = 2**20
V2_MOUNT = "30 23 0:26 / {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
# As under Docker with no cgroup namespace, where only the container's own subtree is mounted.
V1_MOUNTS = """31 23 0:27 /docker/a {root}/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct
32 23 0:28 /docker/a {root}/memory ro - cgroup cgroup rw,memory
33 23 0:29 / {root}/cpuset ro - cgroup cgroup rw,cpuset"""


@pytest.fixture
def enter_cgroup(tmp_path, monkeypatch):
    def enter(memberships, mounts, files):
        files = files | {"proc/cgroup": memberships, "proc/mountinfo": mounts.format(root=tmp_path)}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    return enter


def test_the_tightest_ancestor_counts_in_v2(enter_cgroup):
    parent = {"pod/cpu.max": "250000 100000", "pod/memory.max": 300 * MIB}
    enter_cgroup(
        "0::/pod/app", V2_MOUNT, parent | {"pod/app/cpu.max": "max 100000", "pod/app/memory.max": "max"}
    )
    assert (host.available_cores(), host.available_memory()) == (2, 300 * MIB)
    with pytest.raises(ConfigError, match="kv_offloading_size"):
        EngineConfig(model="m", kv_offloading_size=0.5)


def test_a_mounted_subtree_in_v1(enter_cgroup):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/job/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 200 * MIB,
        "memory/job/memory.limit_in_bytes": 9223372036854771712,
    }
    enter_cgroup("5:cpu,cpuacct:/docker/a/job\n4:memory:/docker/a/job\n3:cpuset:/\n0::/", V1_MOUNTS, files)
    assert (host.available_cores(), host.available_memory()) == (1, 200 * MIB)


def test_without_a_tighter_limit_the_machines_own_apply(enter_cgroup):
    machine = 8, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (host.available_cores(), host.available_memory()) == machine
    enter_cgroup("0::/", V2_MOUNT, {"cpu.max": "6400000 100000", "memory.max": 2**60})
    assert (host.available_cores(), host.available_memory()) == machine
