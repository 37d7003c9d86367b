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
from typing import Any

import psutil

from paceline_bench.engines.gpus import driver_version, visible_gpus
from paceline_bench.results.rows import Gpu, Hardware, Provenance

PACKAGES = ("paceline", "torch", "triton", "transformers", "tokenizers", "lm-eval", "uvloop")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> Hardware:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    sizes = [(gpu.name, gpu.total_mib()) for gpu in visible_gpus()]
    return Hardware(
        cpu=named[1] if named else platform.processor(),
        cores=usable_cores(),
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        gpus=[Gpu(name=name, memory_mib=0 if math.isnan(size) else int(size)) for name, size in sizes],
        driver=driver_version(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
    )


def commit() -> str | None:
    """Of the checkout that the harness runs from; a copy without git says it in BENCH_COMMIT."""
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


def short_paths(value: Any) -> Any:
    """Strings at any depth, with this machine's folders as a shell would name them: `.`, `~`, `${NAME}`."""
    names = {
        path.rstrip("/"): f"${{{name}}}"
        for name, path in sorted(os.environ.items(), reverse=True)
        if re.match("/[^/]+/[^/]", path) and name not in ("_", "OLDPWD")
    }
    home = os.path.expanduser("~")  # noqa: PTH111  # Path.home raises for a user with no entry.
    names |= {home: "~", str(Path.cwd()): ".", sys.executable: "python"}
    longest_first = "|".join(map(re.escape, sorted(names.keys() - {"/"}, key=len, reverse=True)))
    known = re.compile(rf"(?<![^\s:='])({longest_first})(?![^\s:/'])")

    def shortened(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: shortened(each) for key, each in node.items()}
        if isinstance(node, list):
            return list(map(shortened, node))
        return known.sub(lambda found: names[found[0]], node) if isinstance(node, str) else node

    return shortened(value)


def provenance(name: str) -> Provenance:
    return Provenance(
        name=name,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=short_paths(shlex.join(["bench", *sys.argv[1:]])),
        commit=commit(),
        hardware=hardware(),
        versions=versions(),
    )
