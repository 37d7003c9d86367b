"""Builds a cell's requests for one server, and has the load client send them."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.client.driver import TIME_WAS_UP, Call, Pacing, Target
from paceline_bench.client.pool import ClientPool, check_open_files
from paceline_bench.client.routes import Route
from paceline_bench.client.worker import ClientCost, Outcome
from paceline_bench.engines.monitor import Monitor
from paceline_bench.engines.running import RunningServer
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput
from paceline_bench.results.remarks import Remark
from paceline_bench.runner.provenance import usable_cores
from paceline_bench.suite.timed_base import TimedTest
from paceline_bench.suite.workload import Workload
from paceline_bench.workloads.build import build_requests
from paceline_bench.workloads.factory import RequestFactory
from paceline_bench.workloads.request import Request

NUM_SAMPLES = 4
"""How many replies of a pass are stored."""
STREAMS_PER_PROCESS = 160
QPS_PER_PROCESS = 500
"""What one client process is given, at most, while there are cores for another."""


@dataclass
class Sent:
    """The requests of one timed stretch, and what became of them."""

    requests: list[Request]
    outcomes: list[Outcome]
    costs: list[ClientCost]

    @property
    def unneeded(self) -> np.ndarray:
        """Which requests were not sent because the pass's time was up."""
        return np.array([outcome.reply.failure == TIME_WAS_UP for outcome in self.outcomes])


def seeded_rng(*names: object) -> np.random.Generator:
    """Return a random generator that is seeded by these JSON values."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(json.dumps(names).encode()).digest()))


def sampled_indices(count: int) -> range:
    """Return the indices of the requests whose replies are stored."""
    return range(0, count, math.ceil(count / NUM_SAMPLES))


@dataclass
class Sender:
    """Sends one cell's requests to one server."""

    test: TimedTest
    running: RunningServer
    pool: ClientPool
    tokenizer: str
    seed: int
    content_seed: tuple[object, ...]
    """Seeds the prompts' tokens. It is the same for every engine, and differs between cells and repeats."""
    on_progress: Callable[[int, int], None]

    @property
    def sampling(self) -> dict[str, Any]:
        greedy = {"temperature": 0} if self.running.kind.routes[self.test.endpoint].generates else {}
        return {key: value for key, value in (greedy | self.test.sampling).items() if value is not None}

    def requests(
        self,
        count: int | None,
        *label: object,
        workload: Workload | None = None,
        notes: list[Remark] | None = None,
    ) -> list[Request]:
        """Build `count` sessions. `seed` alone fixes their lengths; `content_seed` and `label` their tokens.

        What the data set has to say about them is added to `notes`.
        """
        workload = workload or self.test.workload
        content = (
            seeded_rng(*self.content_seed, *label) if workload.fresh else seeded_rng(self.content_seed[0])
        )
        factory = RequestFactory(
            workload=workload,
            count=count,
            vocabulary=load_vocabulary(self.tokenizer),
            shape_rng=seeded_rng(self.seed),
            content_rng=content,
            notes=[] if notes is None else notes,
        )
        return build_requests(factory, self.test.endpoint, self.running.server.capabilities.token_ids)

    def send(
        self, requests: list[Request], pacing: Pacing, monitor: Monitor | None = None, spread: int = 1
    ) -> Sent:
        """Send each request at its `at_s`. `spread` multiplies the number of client processes."""
        url = urlsplit(self.running.server.url)
        tls = url.scheme == "https"
        target = Target(url.hostname or "", url.port or (443 if tls else 80), tls, self.test.timeout_s)
        calls, concurrency = self._calls(requests), pacing.concurrency
        starts = [call.due for call in calls if call.needs_slot and not call.follows]
        at_once = min(concurrency or len(starts), len(starts) if concurrency else starts.count(0))
        qps = 0 if concurrency or not starts[-1] else len(starts) / starts[-1]
        needed = math.ceil(max(at_once / STREAMS_PER_PROCESS, qps / QPS_PER_PROCESS, 1))
        processes = self.test.client_processes or min(needed, max(1, usable_cores() // 4)) * spread
        check_open_files(math.ceil(at_once / processes))
        outcomes, costs = self.pool.send(
            target,
            self.running.kind.routes[self.test.endpoint].reader,
            calls,
            pacing,
            processes=processes,
            on_progress=lambda finished: self.on_progress(finished, len(calls)),
            on_timing=monitor.timing if monitor else lambda timing: None,
        )
        return Sent(requests, outcomes, costs)

    def _calls(self, requests: list[Request]) -> list[Call]:
        """Encode the requests as HTTP, so that the timed client only has to write bytes."""
        server, kind, endpoint = self.running.server, self.running.kind, self.test.endpoint
        route = kind.routes[endpoint]
        head = _request_head(server, route)
        common = {"model": server.model_name(endpoint)} | self.sampling
        forces = route.generates and self.test.workload.forces_length and server.capabilities.ignore_eos
        calls, sampled = [], sampled_indices(len(requests))
        for index, request in enumerate(requests):
            fields = (kind.force_length(request.output_len) if forces and kind.force_length else {}) | common
            if request.adapter:
                fields["model"] = request.adapter
            if request.injected:
                fields.pop("n", None)
            if index in sampled and kind.returns_token_ids and route.generates:
                fields["return_token_ids"] = True
            content_type, body = route.encode(route.body(request, fields))
            headers = f"{head}Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
            call = Call(
                data=headers.encode() + body,
                due=request.at_s,
                follows=request.follows,
                after=request.after,
                needs_slot=not request.injected,
                keep_text=index in sampled or request.json_schema is not None,
                max_response_bytes=_max_response_bytes(request, len(body)) * self.test.num_choices,
            )
            calls.append(call)
        return calls


def _request_head(server: Server, route: Route) -> str:
    """Return the request line, and the headers that every request has."""
    url = urlsplit(server.url)
    headers = {"Host": url.netloc, "User-Agent": "paceline-bench", "Accept": "*/*"} | server.headers
    headers |= route.headers(server.api_key)
    if not all(value.isascii() and value.isprintable() for value in (url.path, *headers.values())):
        raise BadInput("the url and the API key must be printable ASCII")
    lines = [
        f"POST {url.path}{route.path} HTTP/1.1",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join(lines) + "\r\n"


def _max_response_bytes(request: Request, body_bytes: int) -> int:
    """Allow 1 MiB, 1 MiB more for each document, 16 KiB for each token, and an echo of the prompt."""
    return ((1 + len(request.documents)) << 20) + (request.output_len << 14) + 64 * body_bytes
