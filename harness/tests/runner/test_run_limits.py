"""Tests the limits of a run just past their values, and how its cost grows with the size of the job."""

import asyncio
import resource
import subprocess
import sys
import time
import tracemalloc

import busy_machine
import pytest
from busy_machine import ROUNDS
from wire_server import ending, sse, token

from paceline_bench.engines import server as handle
from paceline_bench.errors import ServerError
from paceline_bench.results.rows import read_summary
from paceline_bench.runner import sender

long_check = pytest.mark.skipif(ROUNDS == 1, reason="ci/harness_faults.sh runs it")
ENDLESS = {
    "events": (b"HTTP/1.1 200 OK\r\n\r\n", sse(token()) * 1000),
    "one line": (b"HTTP/1.1 200 OK\r\n\r\ndata: ", b"a" * 65536),
    "an error": (b"HTTP/1.1 500 Oops\r\n\r\n", b"a" * 65536),
    "a header": (b"HTTP/1.1 200 OK\r\nName: ", b"a" * 65536),
}


async def send_forever(asked, head, piece, pause_s=0):
    asked.writer.write(head)
    while not asked.writer.is_closing():
        asked.writer.write(piece)
        await asked.writer.drain()
        await asyncio.sleep(pause_s)


def capped_load(url, out, *flags, open_files=1024):
    """Run `bench load` with 1 GiB of data and a minute of CPU a process. Return its row, or its error."""

    def cap():
        limits = {resource.RLIMIT_DATA: 1 << 30, resource.RLIMIT_CPU: 60, resource.RLIMIT_NOFILE: open_files}
        for name, limit in limits.items():
            resource.setrlimit(name, (limit, limit))

    command = [sys.executable, busy_machine.__file__, "load", url, "--model", "random:tiny", "--out", out]
    command += ["--input-len", "8", "--output-len", "8", "--num-warmups", "0", *map(str, flags)]
    ended = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert "Traceback" not in ended.stderr, ended.stderr
    return read_summary(out).rows[0] if ended.returncode < 2 else ended.stderr


@pytest.mark.slow
def test_replies_that_never_end_fail_within_a_cap_on_memory(wire, tmp_path):
    ways = [*ENDLESS.values()] * 8
    row = capped_load(
        wire(lambda asked: send_forever(asked, *ways.pop())).url, tmp_path, "--num-prompts", len(ways)
    )
    assert row.metrics["errors"] == {"too_long": 32}


@long_check
def test_a_first_reply_that_never_ends_fails_within_a_cap_on_memory(wire, tmp_path):
    server = wire(probes=lambda asked: send_forever(asked, *ENDLESS["one line"]))
    row = capped_load(server.url, tmp_path, "--num-prompts", 1, "--ready-check-timeout-sec", 10)
    assert "The server did not start" in row.problems[0]


@pytest.mark.slow
@pytest.mark.parametrize(("beyond", "errors"), [(-1000, {}), (1, {"too_long": 1})])
def test_a_reply_is_read_up_to_its_limit(wire, run_rows, beyond, errors):
    async def padded(asked):
        asked.write(b":" * ((1 << 20) + 8 * (16 << 10) + 64 * len(asked.raw) + beyond) + b"\n")
        await asyncio.sleep(60 if errors else 0)
        asked.send(token(), *ending(8))

    assert run_rows({"a": wire(padded)})[0].metrics["errors"] == errors


@pytest.mark.parametrize(
    ("head", "pause_s", "timeout_s", "message"),
    [
        (ENDLESS["one line"][0], 0, 60, "longer than 1 MiB"),
        (ENDLESS["one line"][0], 0.02, 0.1, "timed out"),
        (ENDLESS["a header"][0], 0, 60, "buffer too long"),
    ],
)
def test_an_untimed_reply_that_never_ends_is_given_up(wire, monkeypatch, head, pause_s, timeout_s, message):
    monkeypatch.setattr(handle, "MAX_REPLY_BYTES", 1 << 20)
    server = wire(probes=lambda asked: send_forever(asked, head, b"a" * 4096, pause_s))
    with pytest.raises(ServerError, match=message):
        handle.Server("a", server.url, "m").fetch("/v1/completions", b"{}", timeout_s=timeout_s)


@long_check
def test_more_replies_than_fit_in_memory_wait_on_disk(wire, tmp_path):
    async def large(asked):
        asked.write(b":" * 1_000_000 + b"\n")
        asked.generate()

    row = capped_load(wire(large).url, tmp_path, "--num-prompts", 1100, "--max-concurrency", 4)
    assert (row.valid, row.metrics["total_output_tokens"]) == (True, 8800)


@long_check
def test_concurrency_is_served_up_to_the_limit_on_open_files(wire, tmp_path):
    url, flags = wire().url, ("--num-prompts", 200, "--max-concurrency")
    assert capped_load(url, tmp_path, *flags, 64, open_files=128).valid
    assert "65 requests at once need more open files" in capped_load(
        url, tmp_path, *flags, 65, open_files=128
    )


@long_check
@pytest.mark.parametrize(
    ("load", "processes"),
    [({"concurrency": 160}, 1), ({"concurrency": 161}, 2), ({"qps": 499}, 1), ({"qps": 501}, 2)],
)
def test_another_client_process_starts_past_its_share(wire, run_rows, monkeypatch, load, processes):
    monkeypatch.setattr(sender, "usable_cores", lambda: 16)
    (row,) = run_rows({"a": wire()}, load | {"burstiness": "inf", "workload": {"num_prompts": 200}})
    assert row.metrics["max_client_processes"] == processes


@long_check
@pytest.mark.parametrize(
    "job",
    [
        lambda scale: ([{"concurrency": 32, "workload": {"num_prompts": 1000 * scale}}], 1),
        lambda scale: ([{"type": "latency", "batch_size": 8, "iterations": 30 * scale}], 1),
        lambda scale: ([{"name": f"t{number}"} for number in range(50 * scale)], 1),
        lambda scale: ([{}], 10 * scale),
    ],
    ids=["requests", "batches", "cells", "repeats"],
)
def test_ten_times_the_job_costs_about_ten_times_as_much(wire, run_rows, job):
    def cost(scale):
        tests, repeats = job(scale)
        tracemalloc.start()
        before = time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        assert all(row.valid for row in run_rows({"a": wire()}, *tests, repeats=repeats))
        cpu_s = time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print(f"{scale:2} times: {cpu_s:.1f} s of CPU, {peak / 2**20:.1f} MiB")
        return cpu_s, peak

    run_rows({"a": wire()})
    assert all(large < 13 * usual for usual, large in zip(cost(1), cost(10), strict=True))
