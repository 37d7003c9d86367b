"""The soak itself: rounds of traffic, each followed by measurements of the idle server."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random
from time import monotonic

import httptools

from ci.soak import memory
from ci.soak.cases import CONTEXT, Case, Json
from ci.soak.checkpoints import Checkpoints
from ci.soak.mix import CHAT_APIS, Mix, PoolingMix
from ci.soak.probes import Probes
from ci.soak.replies import Check, Fault, check_response, says_stopped
from ci.soak.server import MAX_OPEN, Server
from ci.soak.trainer import Trainer
from ci.soak.wire import DISCONNECT_PHASES, Connection, Response
from paceline.ipc.engine_proc import IDLE_MS

CLIENTS, CROWD = 32, 2000
MAX_TRAINING_SECONDS = 8  # between two of the trainer's calls on the server
SETTLING_SECONDS = IDLE_MS / 1000 + 0.5  # until an idle engine has returned its free memory
# Counters that must rise, or the traffic has missed a code path. Each has the feature that it depends on.
_REQUIRED_COUNTERS = {
    "num_preemptions_total": "generation",
    "prefix_cache_hits_total": None,
    "external_prefix_cache_hits_total": "offload",
    "spec_decode_num_accepted_tokens_total": "speculation",
    "generation_tokens_total": "generation",
}
# The same for what the clients must have seen.
_REQUIRED_OUTCOMES = {
    **{f"a call on {path}": "generation" for path in CHAT_APIS},
    "a probe's answer": "generation",
    "aborted": "updates",
    "refused while stopped": "updates",
}


@dataclass
class Report:
    engine: Json = field(default_factory=dict)
    requests: Counter[str] = field(default_factory=Counter)  # by kind
    outcomes: Counter[str] = field(default_factory=Counter)
    crowds: list[Counter[str]] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    trainer: Counter[str] = field(default_factory=Counter)  # its calls, by route
    slowest_s: float = 0
    probe_error: float = 0  # the largest that passed, in log-probability
    memory_mib: list[memory.Sample] = field(default_factory=list)  # after each round
    growth_mib: dict[str, float] = field(default_factory=dict)  # over the second half
    faults: dict[Check, list[str]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class Soak:
    server: Server
    report: Report
    seed: int
    features: Collection[str]
    checkpoints: Checkpoints
    patience: float  # seconds, after which a request has hung

    async def run(self, seconds: float, rounds: int) -> None:
        report = self.report
        async with self._recording_faults("the server"):
            report.engine = json.loads(await self.server.get("/version"))
        self._trainer = Trainer(self.server, self.checkpoints.versions, self.seed, report.trainer)
        self._probes = Probes(report.engine["dtype"])
        kind = Mix if "generation" in self.features else PoolingMix
        adapters = self.checkpoints.adapters
        mixes = [kind(f"{self.seed} {client}", report.engine, adapters) for client in range(CLIENTS)]
        if "generation" in self.features:
            await self._record_first_answers(mixes[0].probes())
        await self._crowd(mixes[0])
        start = monotonic()
        for done in range(1, rounds + 1):
            until = start + seconds * done / rounds
            await asyncio.gather(self._train(until), *(self._client(mix, until) for mix in mixes))
            if "updates" in self.features:  # a sleep frees the cache's pages, so fill them for the sample
                await asyncio.gather(*(self._client(mix, until) for mix in mixes))
            if self.server.process.poll() is not None:
                return
            await self._measure_when_idle()
        report.probe_error = self._probes.largest_error
        self._check_memory()
        await self._crowd(mixes[0])
        if "offload" in self.features:
            await self._return_after_eviction(mixes[0])
        await self._wait_until_idle()
        await self._check_queue(mixes[0])
        await self._check_reach()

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

    async def _record_first_answers(self, probes: list[Case]) -> None:
        for version in range(len(self.checkpoints.versions)):
            if version:
                async with self._recording_faults("the first update"):
                    await self._trainer.update()
            for case in probes:
                async with self._recording_faults(str(case)):
                    (answer,) = check_response(case, await self.server.send(case.request))
                    self._probes.record(case, answer, version)

    async def _train(self, until: float) -> None:
        """Interrupt the server now and then until the deadline, and at least once."""
        random = Random(f"{self.seed} {len(self.report.memory_mib)}")
        while "updates" in self.features and self.server.process.poll() is None:
            await asyncio.sleep(min(random.uniform(0, MAX_TRAINING_SECONDS), max(until - monotonic(), 1)))
            async with self._recording_faults("the trainer"):
                await self._trainer.interrupt()
            if monotonic() >= until:
                return

    async def _client(self, mix: Mix, until: float) -> None:
        """Send requests until the deadline, and at least three, so that no round is empty."""
        connection, made = Connection(self.server.port), 0
        while self.server.process.poll() is None and (made < 3 or monotonic() < until):
            # Drawn before the exchange, so that a fault does not change what is sent next.
            case, keep_alive, made = mix.draw(), mix.random.random() < 0.8, made + 1
            self.report.requests[case.kind] += 1
            kept = False
            async with self._recording_faults(str(case)):
                await self._exchange(connection, case, mix)
                kept = keep_alive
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
        if says_stopped(response) and "refused" in self._trainer.effects_since(start):
            report.outcomes["refused while stopped"] += 1
            return await asyncio.sleep(1)  # or refusals would be most of the traffic
        return self._check(case, response, start)

    def _check(self, case: Case, response: Response, start: float) -> None:
        outcomes, effects = self.report.outcomes, self._trainer.effects_since(start)
        outcomes[str(response.status)] += 1
        for choice in check_response(case, response, may_abort="aborted" in effects):
            if choice.finish_reasons == ["abort"]:
                outcomes["aborted"] += 1
            elif choice.has_call and choice.finish_reasons != ["length"]:
                outcomes[f"a call on {case.path}"] += 1
            if case.kind == "probe" and "mixed" not in effects:
                outcomes["a probe's answer"] += 1
                self._probes.check(case, choice, [0, 1] if "updated" in effects else [self._trainer.version])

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
        cases = [mix.full_context() for _ in range(self.report.engine["kv_cache_tokens"] // CONTEXT + 2)]
        connection = Connection(self.server.port)
        async with self._recording_faults("a prompt that returns after its eviction"):
            for case in [*cases, cases[0]]:
                check_response(case, await connection.send_request(case.request))
        connection.close()

    async def _wait_until_idle(self) -> None:
        if "returned" in self.report.faults:  # what was lost stays lost
            return
        held = dict.fromkeys(("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"), 1.0)
        async with self._recording_faults("for every slot and block to come back", late="returned"):
            while any(held.values()):  # the last disconnects may still be on their way
                await asyncio.sleep(0.1)
                metrics = await self.server.metrics()
                held = {name: metrics[name] for name in held}

    async def _measure_when_idle(self) -> None:
        await self._wait_until_idle()
        await asyncio.sleep(SETTLING_SECONDS)
        async with self._recording_faults("measuring memory"):
            metrics = await self.server.metrics()  # first, since it finds a server that has ended
            sample = self.server.resident_mib()
            if device_bytes := metrics["device_memory_bytes"]:
                sample["device"] = round(device_bytes / 2**20, 1)
            self.report.memory_mib.append(sample)

    def _check_memory(self) -> None:
        report, series = self.report, memory.second_half(self.report.memory_mib)
        for name in ["engine"] if report.engine["device"] == "cpu" else ["engine", "device"]:
            if not any(series.get(name, ())):
                report.faults["memory"].append(f"the {name}'s memory was not measured")
        for name, sizes in series.items():
            report.growth_mib[name] = round(memory.growth(sizes), 1)
            if not memory.is_level(name, sizes):
                report.faults["memory"].append(f"{name} grew by {report.growth_mib[name]} MiB of {sizes[0]}")

    async def _check_queue(self, mix: Mix) -> None:
        async with self._recording_faults("filling the queue"):
            case = mix.minimal(MAX_OPEN)
            response = await self.server.send(case.request)
            if response.status == 429:
                raise Fault("returned", "the idle server counts sequences as open")
            check_response(case, response)

    async def _check_reach(self) -> None:
        def wanted(required: Mapping[str, str | None]) -> list[str]:
            return [name for name, feature in required.items() if feature in (None, *self.features)]

        report = self.report
        async with self._recording_faults("the counters"):
            metrics = await self.server.metrics()
            report.counters = {
                name.removesuffix("_total"): int(metrics[name]) for name in wanted(_REQUIRED_COUNTERS)
            }
        seen = report.counters | {name: report.outcomes[name] for name in wanted(_REQUIRED_OUTCOMES)}
        for name in (name for name, count in seen.items() if not count):
            report.faults["reach"].append(f"the count of {name} stayed at 0")
