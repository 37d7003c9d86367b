"""Where, when and with what a run was made."""

import contextlib
import math
import os
import platform
import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil

from paceline_bench.engines.gpus import driver_version, visible_gpus
from paceline_bench.results.rows import Gpu, Hardware, Provenance
from paceline_bench.suite.allow_list import AllowList
from paceline_bench.suite.secrets import short_paths

PACKAGES = ("paceline", "torch", "triton", "transformers", "tokenizers", "lm-eval", "uvloop")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> Hardware:
    cpuinfo = Path("/proc/cpuinfo")
    cpu_name = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    sizes = [(gpu.name, gpu.total_mib()) for gpu in visible_gpus()]
    return Hardware(
        cpu=cpu_name[1] if cpu_name else platform.processor(),
        cores=usable_cores(),
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        gpus=[Gpu(name=name, memory_mib=0 if math.isnan(size) else int(size)) for name, size in sizes],
        driver=driver_version(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
    )


def commit() -> str | None:
    """Return `$BENCH_COMMIT`, or else the commit of the git checkout that the harness runs from."""
    root = Path(__file__).parents[3]
    if (given := os.environ.get("BENCH_COMMIT")) or not (root / ".git").exists():
        return given
    with contextlib.suppress(OSError):
        command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    return None


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def provenance(name: str) -> Provenance:
    """Describe the run that starts now. Its command line is in the form that is safe to store."""
    subcommand = sys.argv[1:2]
    command = AllowList(public=[name, *subcommand]).command(["bench", *sys.argv[1:]])
    return Provenance(
        name=name,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=short_paths(shlex.join(command)),
        commit=commit(),
        hardware=hardware(),
        versions=versions(),
    )
