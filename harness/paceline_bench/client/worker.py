"""A worker process of the load client. It only sends load, so no thread of the harness delays it."""

import contextlib
import gc
import resource
import sys
import time
from array import array
from dataclasses import dataclass
from math import nan
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil
import uvloop

from paceline_bench.client.driver import Call, Driver, Exchange, Pacing, Target
from paceline_bench.client.replies import Reader, Reply, excerpt, read_reply


@dataclass(frozen=True)
class Job:
    """One worker's shard of a pass."""

    target: Target
    reader: Reader
    calls: list[Call]
    pacing: Pacing


class Times(NamedTuple):
    """A request's times, as `results.request_columns.Requests` defines them."""

    due: float
    ready: float
    taken: float
    sent: float
    first: float
    last: float
    end: float


class Outcome(NamedTuple):
    times: Times
    """Seconds after the start."""
    gaps: "array[float]"
    """Seconds between its chunks. With several choices, those of each choice in turn."""
    reply: Reply
    """Its chunk times are dropped. So is its text, unless it was asked for or its tokens must be counted."""


class ClientCost(NamedTuple):
    """What a pass cost one worker."""

    cpu_share: float
    memory_mib: float
    connect_s: float


def outcome_of(exchange: Exchange, body: bytes, reader: Reader, start: float) -> Outcome:
    if exchange.failure:
        reply = Reply(failure=exchange.failure)
    elif exchange.status != 200:
        reply = Reply(failure=(f"http_{exchange.status}", excerpt(body)))
    else:
        reply = read_reply(reader, body, exchange.stamps, exchange.sizes, exchange.complete)
    first, last = reply.token_span()
    end = exchange.ended if reply.failure else max([reply.finished_at or nan, *reply.times[-1:]])
    stamps = (exchange.due, exchange.ready, exchange.taken, exchange.sent, first, last, end)
    gaps = array("f", reply.gaps())
    reply.times, reply.chunk_choices = [], []
    reply.texts = [reply.text] if exchange.call.keep_text or reply.output_tokens is None else []
    return Outcome(Times(*(stamp - start for stamp in stamps)), gaps, reply)


async def run_job(job: Job, harness: Connection) -> None:
    driver = Driver(job.target, job.calls, job.pacing)
    began = time.monotonic()
    await driver.connect_ahead()
    connect_s = time.monotonic() - began
    harness.send("connected")
    start, cpu_before = harness.recv(), time.process_time()
    await driver.run(start, harness.send)
    cpu_share = (time.process_time() - cpu_before) / (time.monotonic() - start)
    harness.send(ClientCost(cpu_share, psutil.Process().memory_info().rss / 2**20, connect_s))
    harness.recv()  # Parsing waits until no process is timing.
    with driver.spill:
        harness.send([outcome_of(each, driver.body_of(each), job.reader, start) for each in driver.exchanges])


def serve(descriptor: str) -> None:
    """Run the jobs that arrive on this socket, until the harness closes it."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    gc.disable()  # A collection in a pass would read as the server's latency.
    with Connection(int(descriptor)) as harness, contextlib.suppress(EOFError, ConnectionError):
        while True:
            try:
                uvloop.run(run_job(harness.recv(), harness))
            except OSError as error:
                harness.send(error)
                sys.exit(1)
            gc.collect()
