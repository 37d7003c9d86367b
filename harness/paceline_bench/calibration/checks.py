"""What `bench calibrate` measures, and the limit that each figure must meet."""

import resource
import sys
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from paceline_bench.calibration.bare import bare_ttft_ms
from paceline_bench.calibration.rig import Reading, rig
from paceline_bench.calibration.truth_server import FAILURES, QUIRKS
from paceline_bench.client.pool import ClientPool
from paceline_bench.results.remarks import CLIENT_LIMITED, has_code

CAUSES = dict(zip(FAILURES, ("http_429", "error_event", "disconnected", "timeout"), strict=True))
"""The cause that the client should record for each failure."""
ROUNDS = 9


class Check(NamedTuple):
    name: str
    passed: bool
    measured: str
    limit: str


def ttft_error(reading: Reading) -> float:
    return reading.row.metrics["mean_ttft_ms"] - reading.truth["mean_ttft_ms"]


def timing_checks(pool: ClientPool) -> Iterator[Check]:
    """Check how much the client adds to TTFT, under a steady load and in a burst."""
    with rig(pool, ttft_ms=50, itl_ms=10) as mock:
        steady = mock.measure(500, 32, qps=100)
        error = ttft_error(steady)
        yield Check(
            "TTFT error at 100 requests/s", steady.row.valid and abs(error) <= 1, f"{error:.2f} ms", "1 ms"
        )
        ours, bare = [], []
        for _ in range(ROUNDS):
            ours.append(ttft_error(mock.measure(256, 32)))
            bare.append(bare_ttft_ms(mock.running.server.url, 256, 32) - mock.truth()["mean_ttft_ms"])
        error, floor = median(ours), median(bare)
        limit = f"1.5 times a bare protocol's {floor:.1f} ms"
        yield Check("TTFT error at 256 at once", error <= 1.5 * floor, f"{error:.1f} ms", limit)


def capacity_checks(pool: ClientPool) -> Iterator[Check]:
    """Check how much load one client process can take, and that it says when it has too much."""
    with rig(pool, ttft_ms=1, itl_ms=1) as mock:
        flood = mock.measure(256, 1000)
        assert flood.record.requests is not None and flood.record.info.client
        num_chunks = len(flood.record.requests.itl) + flood.row.metrics["completed"]
        rate = num_chunks / flood.row.metrics["duration"]
        yield Check("Chunks read by one process", rate >= 90_000, f"{rate:,.0f}/s", "90,000/s or more")
        units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
        harness_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib
        memory = harness_mib + flood.record.info.client.peak_memory_mib
        yield Check("Memory, harness and client", memory <= 250, f"{memory:.0f} MiB", "250 MiB")
        row = mock.measure(4000, 2, qps=1e6, burstiness="inf").row
        caught = not row.valid and has_code(row.remarks, CLIENT_LIMITED)
        measured = f"{row.status} at {row.metrics['achieved_qps']:,.0f} requests/s"
        yield Check("A rate that the client cannot reach", caught, measured, "invalid")


def misreadings(quirk: str, reading: Reading, slack_ms: float) -> list[str]:
    """Return each figure in which the client's account differs from the server's own."""
    metrics, truth = reading.row.metrics, reading.truth
    failed = truth["failed"] + truth["open"]
    # The client's figure, the server's, and by how much they may differ.
    figures = {
        "completed": (metrics["completed"], truth["completed"], 0),
        "failed": (metrics["errors"].get(CAUSES.get(quirk), metrics["failed"]), failed, 0),
        "requests": (metrics["completed"] + metrics["failed"], truth["requests"], 0),
        "prompt tokens": (metrics["total_input_tokens"], truth["prompt_tokens"], 0),
        "output tokens": (metrics["total_output_tokens"], truth["output_tokens"], 0),
        "TTFT": (metrics.get("mean_ttft_ms", 0), truth["mean_ttft_ms"], slack_ms),
        "TPOT": (metrics.get("mean_tpot_ms", 0), truth["mean_tpot_ms"], slack_ms / 5),
    }
    wrong = [
        f"{name} {ours:g}, not {true:g}"
        for name, (ours, true, slack) in figures.items()
        if abs(ours - true) > slack
    ]
    if quirk in CAUSES and set(metrics["errors"]) != {CAUSES[quirk]}:
        wrong.append(f"causes {metrics['errors']}")
    if reading.row.valid == (quirk in (*FAILURES, "short")):
        wrong.append(f"status {reading.row.status}")
    return wrong


def read_quirk(pool: ClientPool, quirk: str) -> Reading:
    with rig(pool, ttft_ms=60, itl_ms=10, quirk=quirk) as mock:
        return mock.measure(16, 16, qps=100, endpoint="chat", timeout_s=1)


def quirk_checks(pool: ClientPool) -> Iterator[Check]:
    """Check that the client reads each unusual or failing stream as the server meant it."""
    for quirk in QUIRKS:
        wrong = misreadings(quirk, read_quirk(pool, quirk), slack_ms=4)
        yield Check(
            f"Quirk {quirk}", not wrong, "; ".join(wrong) or "read correctly", "the server's own account"
        )


def all_checks() -> Iterator[Check]:
    with ClientPool() as pool:
        for group in (timing_checks, capacity_checks, quirk_checks):
            yield from group(pool)
