"""Break the mean engine step down into kernels, gaps and host time, from a PyTorch profiler trace."""

import gzip
import json
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from paceline_bench.errors import BadInput
from paceline_bench.table import NOTHING, Table

DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
STEP_WAIT = "cudaEventSynchronize"  # the engine waits for one event in each step


@dataclass(frozen=True)
class StepBreakdown:
    """The microseconds and launches of the mean step. Kernels and gaps add up to `step_us`."""

    steps: int
    step_us: float
    kernels_us: dict[str, float]
    launches: dict[str, float]
    gaps_us: float
    host_us: float  # the time that the host was not waiting for the device, which overlaps the rest


def break_down_trace(path: Path, steps: int | None = None) -> StepBreakdown:
    try:
        data = path.read_bytes()
        events = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]
        work = sorted((e["ts"], e["ts"] + e["dur"], e["name"]) for e in events if e.get("cat") in DEVICE_WORK)
        waits = [(e["ts"], e["ts"] + e["dur"]) for e in events if e.get("name") == STEP_WAIT]
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{path} is not a Chrome trace: {error!r}") from error
    if not any(end > start for start, end, _ in work):
        raise BadInput(f"{path} holds no GPU work")
    steps = steps or len(waits)
    if not steps:
        raise BadInput(f"{path} has no {STEP_WAIT} to count steps by; give --steps")

    # Under dependent launch a kernel starts early and waits, so each is charged from its predecessor's end.
    first = clock = work[0][0]
    charged: dict[str, float] = {}
    for start, end, name in work:
        charged[name] = charged.get(name, 0) + max(end - max(start, clock), 0)
        clock = max(clock, end)
    span = clock - first
    waited = sum(max(min(end, clock) - max(start, first), 0) for start, end in waits)
    return StepBreakdown(
        steps,
        span / steps,
        {name: time / steps for name, time in sorted(charged.items(), key=lambda item: -item[1])},
        {name: count / steps for name, count in Counter(name for *_, name in work).items()},
        (span - sum(charged.values())) / steps,
        (span - waited) / steps,
    )


def breakdown_table(breakdown: StepBreakdown) -> Table:
    parts = [
        (name[:60], f"{breakdown.launches[name]:.1f}", time) for name, time in breakdown.kernels_us.items()
    ]
    parts += [("gaps", NOTHING, breakdown.gaps_us), ("host, alongside", NOTHING, breakdown.host_us)]
    lines = [
        [name, launches, f"{time:.1f}", f"{time / breakdown.step_us:.1%}"] for name, launches, time in parts
    ]
    title = f"{breakdown.steps} steps of {breakdown.step_us:.1f} µs on average"
    return Table(title, ["Part", "Launches", "µs", "Of a step"], lines)
