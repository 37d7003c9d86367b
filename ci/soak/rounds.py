"""The soak itself: rounds of traffic, each followed by measurements of the idle server."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

import httptools

from ci.soak.mix import CONTEXT, Case, Json, Mix, PoolingMix
from ci.soak.replies import Check, Fault, check_response, require
from ci.soak.server import BLOCK_SIZE, BLOCKS, MAX_OPEN, Server
from ci.soak.wire import DISCONNECT_PHASES, Connection

CLIENTS, CROWD = 32, 2000
MAX_GROWTH = 0.05
# Counters that must rise, or the traffic has missed a code path. Each has the feature that it depends on.
_REQUIRED_COUNTERS = {
    "num_preemptions_total": "generation",
    "prefix_cache_hits_total": None,
    "external_prefix_cache_hits_total": "offload",
    "spec_decode_num_accepted_tokens_total": "speculation",
    "generation_tokens_total": "generation",
}


@dataclass
class Report:
    engine: Json = field(default_factory=dict)
    requests: Counter[str] = field(default_factory=Counter)  # by kind
    outcomes: Counter[str] = field(default_factory=Counter)
    crowds: list[Counter[str]] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    slowest_s: float = 0
    process_mib: list[list[float]] = field(default_factory=list)  # after each round
    device_mib: list[float] = field(default_factory=list)
    growth: dict[str, float] = field(default_factory=dict)
    faults: dict[Check, list[str]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class Soak:
    server: Server
    report: Report
    seed: int
    features: Collection[str]
    adapters: dict[str, str]
    patience: float  # seconds, after which a request has hung
    _first_answers: dict[bytes, list[int]] = field(default_factory=dict)

    async def run(self, seconds: float, rounds: int) -> None:
        async with self._recording_faults("the server"):
            self.report.engine = json.loads(await self.server.get("/version"))
        vocab_size = self.report.engine["vocab_size"]
        kind = Mix if "generation" in self.features else PoolingMix
        mixes = [kind(f"{self.seed} {client}", vocab_size, self.adapters) for client in range(CLIENTS)]
        await self._crowd(mixes[0])
        start = monotonic()
        for done in range(1, rounds + 1):
            until = start + seconds * done / rounds
            await asyncio.gather(*(self._client(mix, until) for mix in mixes))
            if self.server.process.poll() is not None:
                return
            if done == rounds:
                await self._crowd(mixes[0])
                if "offload" in self.features:
                    await self._return_after_eviction(mixes[0])
            await self._measure_when_idle()
        self._check_memory(warm=max(rounds // 3 - 1, 0))
        await self._check_queue_and_counters(mixes[0])

    @asynccontextmanager
    async def _recording_faults(self, subject: str, late: Check = "hangs") -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.patience):
                yield
        except TimeoutError:
            self.report.faults[late].append(f"still waiting after {self.patience} s: {subject}")
        except (OSError, httptools.HttpParserError) as error:
            self.report.faults["connections"].append(f"{error!r}: {subject}")
        except Fault as fault:
            self.report.faults[fault.check].append(f"{fault}: {subject}")

    async def _client(self, mix: Mix, until: float) -> None:
        """Send requests until the deadline, and at least three, so that no round is empty."""
        connection, made = Connection(self.server.port), 0
        while self.server.process.poll() is None and (made < 3 or monotonic() < until):
            case, kept, made = mix.draw(), False, made + 1
            self.report.requests[case.kind] += 1
            async with self._recording_faults(f"{case.kind} {case.path} {_brief(case)}"):
                await self._exchange(connection, case, mix)
                kept = mix.random.random() < 0.8
            if not kept:
                connection.close()
        connection.close()

    async def _exchange(self, connection: Connection, case: Case, mix: Mix) -> None:
        report, manner, stall = self.report, mix.random.random(), 0.0
        if manner < 0.2:
            phase = mix.random.choice(DISCONNECT_PHASES)
            report.outcomes[f"left {phase}"] += 1
            return await connection.disconnect_early(case.request, phase, mix.random)
        if manner < 0.23 or case.kind == "bulky":
            report.outcomes["read slowly"] += 1
            stall = mix.random.uniform(0.1, 3)
        start = monotonic()
        response = await connection.send_request(case.request, stall)
        report.slowest_s = max(report.slowest_s, round(monotonic() - start, 1))
        report.outcomes[str(response.status)] += 1
        choices = check_response(case, response)
        if case.kind == "repeated" and report.engine["dtype"] == "float32":  # 16 bits round by batch
            first = self._first_answers.setdefault(case.request, choices[0].token_ids)
            require(choices[0].token_ids == first, "a seeded request gave other tokens than before")
        return None

    async def _crowd(self, mix: Mix) -> None:
        """Open `CROWD` connections, and only then send a request on each."""
        outcomes, connections = Counter[str](), [Connection(self.server.port) for _ in range(CROWD)]
        self.report.crowds.append(outcomes)

        async def connect(connection: Connection) -> None:
            async with self._recording_faults("connecting in a crowd", late="connections"):
                await connection.open()

        async def ask(connection: Connection) -> None:
            case = mix.minimal(1)
            async with self._recording_faults("a request in a crowd"):
                response = await connection.send_request(case.request)
                outcomes[str(response.status)] += 1
                check_response(case, response)

        await asyncio.gather(*map(connect, connections))
        await asyncio.gather(*map(ask, connections))
        for connection in connections:
            connection.close()

    async def _return_after_eviction(self, mix: Mix) -> None:
        """Push a prompt out of the KV cache and send it again. A short mix does so only by chance."""
        cases = [mix.full_context() for _ in range(BLOCKS * BLOCK_SIZE // CONTEXT + 2)]
        connection = Connection(self.server.port)
        async with self._recording_faults("a prompt that returns after its eviction"):
            for case in [*cases, cases[0]]:
                check_response(case, await connection.send_request(case.request))
        connection.close()

    async def _measure_when_idle(self) -> None:
        held = dict.fromkeys(("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"), 1.0)
        async with self._recording_faults("for every slot and block to come back", late="returned"):
            while any(held.values()):  # the last disconnects may still be on their way
                await asyncio.sleep(0.1)
                metrics = await self.server.metrics()
                held = {name: metrics[name] for name in held}
        async with self._recording_faults("measuring memory"):
            metrics = await self.server.metrics()
            self.report.process_mib.append(self.server.resident_mib())
            self.report.device_mib.append(round(metrics["device_memory_bytes"] / 2**20, 1))

    def _check_memory(self, warm: int) -> None:
        """Compare the peak memory after warm-up with the memory after the round at index `warm`."""
        report = self.report
        series = {"host": list(map(sum, report.process_mib))}
        if report.engine["device"] != "cpu":
            series["device"] = report.device_mib
        for name, sizes in series.items():
            if len(sizes) < warm + 2 or not sizes[warm]:
                report.faults["memory"].append(f"{name} memory was not measured")
                continue
            report.growth[name] = round(max(sizes[warm:]) / sizes[warm] - 1, 4)
            if report.growth[name] > MAX_GROWTH:
                report.faults["memory"].append(f"{name} memory grew by {report.growth[name]:.1%}")

    async def _check_queue_and_counters(self, mix: Mix) -> None:
        report, connection = self.report, Connection(self.server.port)
        async with self._recording_faults("filling the queue"):
            case = mix.minimal(MAX_OPEN)
            response = await connection.send_request(case.request)
            if response.status == 429:
                raise Fault("returned", "the idle server counts sequences as open")
            check_response(case, response)
        connection.close()
        async with self._recording_faults("the counters"):
            metrics = await self.server.metrics()
            wanted = [
                name for name, feature in _REQUIRED_COUNTERS.items() if feature in (None, *self.features)
            ]
            report.counters = {name.removesuffix("_total"): int(metrics[name]) for name in wanted}
            if unmoved := [name for name, count in report.counters.items() if not count]:
                raise Fault("reach", f"{', '.join(unmoved)} stayed at 0")


def _brief(case: Case) -> str:
    return (
        repr(case.raw[:80])
        if case.raw
        else str({name: f"{value!s:.80}" for name, value in case.body.items()})
    )
