"""A mock OpenAI-style server whose true timings are known, for checking a load generator.

Routes, on 127.0.0.1 only: GET /v1/models, /metrics, /truth; POST /v1/completions and /v1/chat/completions,
which always stream. A prompt counts one token per word or id. Output token i is " a" and is due
TTFT + i * ITL after its request gets a slot; timers fire up to about 1 ms late, without drift.
Each chunk has its own write, except that a stream with no quirk that has fallen a whole ITL behind
sends all its due chunks in one.
A stream ends with a textless finish_reason chunk, usage if asked for, and [DONE].

Quirk            | What the server does                    | The right reading by a client
-----------------|-----------------------------------------|--------------------------------------
role-first       | a textless (chat: role) chunk at once   | TTFT is at the first text
multi-token      | 3 tokens a chunk after the first        | count by usage; TPOT = ITL, gap 3 ITL
split-writes     | 3 writes an event: mid-UTF-8, mid-JSON  | buffer bytes; time the event's end
crlf             | lines end in CR LF                      | as with no quirk
ping             | comment lines at once and between tokens| comments are neither tokens nor TTFT
no-space         | "data:" with no space                   | as with no quirk
reasoning        | chat: first half as reasoning_content   | these are tokens, and set TTFT
short            | stops ("stop") at half of max_tokens    | a success; count the tokens received
http-429 *       | status 429                              | failed; no retry, no latency sample
error-mid-stream*| half, an error object, [DONE]; HTTP 200 | failed, despite the 200 and [DONE]
drop *           | half, then the connection closes        | failed, not a short success
stall *          | half, then silence; the slot stays held | time out, hang up, count as failed

* Hits every fourth request since the last GET /truth. Requests with max_tokens <= 2 (readiness
probes) are neither hit nor counted towards the four, nor cut by "short".

GET /truth covers the requests that arrived since it was last asked. requests = completed + failed +
open; a client that hangs up counts as failed. The token counts, mean_ttft_ms (from arrival, so with
queueing) and mean_tpot_ms cover completed requests; the times are taken at the socket writes, and are
null with no sample. arrivals_s counts from the first arrival. With --slots N, capacity is
N / (TTFT + (max_tokens - 1) * ITL) requests a second.
"""

import argparse
import asyncio
import json
import time
from collections import deque
from collections.abc import Iterator
from http import HTTPStatus
from statistics import fmean
from typing import Any, cast

FAILURES = ("http-429", "error-mid-stream", "drop", "stall")
FRAMINGS = ("role-first", "multi-token", "split-writes", "crlf", "ping", "no-space")
QUIRKS = (*FRAMINGS, "reasoning", "short", *FAILURES)
COUNTS = ("requests", "completed", "failed", "open", "prompt_tokens", "output_tokens")
SSE = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
Json = dict[str, Any]


def chunk(data: bytes) -> bytes:
    """Frame bytes for HTTP's chunked transfer encoding."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def error(code: int, message: str) -> Json:
    return {"error": {"message": message, "type": "truth_error", "code": code}}


def prompt_tokens(body: Json, chat: bool) -> list[Any]:
    if chat:
        contents = [m.get("content") or "" for m in body["messages"]]
        texts = [c if isinstance(c, str) else " ".join(p["text"] for p in c) for c in contents]
        return " ".join(texts).split()
    prompt = body["prompt"]
    return prompt.split() if isinstance(prompt, str) else [int(i) for i in prompt]


class Truth:
    """What happened since the last GET /truth."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(COUNTS, 0)
        self.eligible = 0  # Requests that a failure quirk may hit, which it does to every fourth.
        self.prompts: set[int] = set()
        self.arrivals: list[float] = []
        self.ttfts: list[float] = []
        self.tpots: list[float] = []

    def report(self) -> Json:
        return self.counts | {
            "distinct_prompts": len(self.prompts),
            "mean_ttft_ms": 1000 * fmean(self.ttfts) if self.ttfts else None,
            "mean_tpot_ms": 1000 * fmean(self.tpots) if self.tpots else None,
            "arrivals_s": [round(t - self.arrivals[0], 6) for t in self.arrivals],
        }


class Server:
    """Settings and the first-come, first-served slot queue."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.ttft, self.itl = args.ttft_ms / 1000, args.itl_ms / 1000
        self.quirk, self.slots = args.quirk, args.slots or float("inf")
        self.loop, self.truth = asyncio.get_running_loop(), Truth()
        self.queue: deque[Job] = deque()
        self.running: set[Job] = set()

    def admit(self) -> None:
        """Start queued jobs while there are free slots."""
        while self.queue and len(self.running) < self.slots:
            job = self.queue.popleft()
            self.running.add(job)
            self.loop.call_soon(self.step, job, job.play(time.monotonic()))

    def gauges(self) -> str:
        """Return vLLM's gauges. The slots in use stand for its cache."""
        values = {
            "num_requests_running": len(self.running),
            "num_requests_waiting": len(self.queue),
            "kv_cache_usage_perc": len(self.running) / self.slots,
        }
        return "".join(f"vllm:{name} {value}\n" for name, value in values.items())

    def step(self, job: "Job", script: Iterator[float]) -> None:
        """Run a job up to its next write, and set a timer for that write."""
        if job in self.running and (when := next(script, None)):
            self.loop.call_at(when, self.step, job, script)


class Job:
    """One generation request. `play` writes its response, and yields each time that it must wait for."""

    def __init__(self, conn: "Connection", body: Json, chat: bool) -> None:
        self.conn, self.server, self.truth, self.chat = conn, conn.server, conn.server.truth, chat
        self.arrived, prompt = time.monotonic(), prompt_tokens(body, chat)
        limits = (body.get("max_completion_tokens"), body.get("max_tokens"), 16)
        self.limit = next(v for v in limits if v is not None)
        if type(self.limit) is not int or not 1 <= self.limit <= 1_000_000:
            raise ValueError("max_tokens must be an integer from 1 to 1000000")
        self.prompt_len, self.sent = len(prompt), 0
        self.usage = bool((body.get("stream_options") or {}).get("include_usage"))
        quirk, truth, counts = self.server.quirk, self.truth, self.truth.counts
        truth.eligible += self.limit > 2
        spared = self.limit <= 2 or (quirk in FAILURES and truth.eligible % 4)
        self.quirk: str = "" if spared and quirk in (*FAILURES, "short") else quirk
        truth.prompts.add(hash(tuple(prompt)))
        truth.arrivals.append(self.arrived)
        counts["requests"] += 1
        counts["open"] += 1
        kind = "chat.completion.chunk" if chat else "text_completion"
        name = f"cmpl-{counts['requests']}" + "✓" * (self.quirk == "split-writes")  # UTF-8 to cut.
        self.head = {"id": name, "object": kind, "created": int(time.time()), "model": "truth"}

    def event(self, data: Json | str) -> bytes:
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        space, end = " " * (self.quirk != "no-space"), "\r\n" if self.quirk == "crlf" else "\n"
        return f"data:{space}{text}{end}{end}".encode()

    def body(self, finish: str | None = None, **delta: str) -> Json:
        part: Json = {"delta": delta} if self.chat else {"text": delta.get("content", "")}
        return self.head | {"choices": [{"index": 0, **part, "finish_reason": finish}]}

    def play(self, start: float) -> Iterator[float]:
        quirk, conn, write = self.quirk, self.conn, self.conn.transport.write
        first_due, itl = start + self.server.ttft, self.server.itl
        first = last = 0.0
        total = self.limit // 2 if quirk in (*FAILURES, "short") else self.limit
        reasoning_tokens = total // 2 if quirk == "reasoning" and self.chat else 0
        role = chunk(self.event(self.body(role="assistant", content="")))
        ping = chunk(b": ping\n\n")
        write(SSE + {"role-first": role, "ping": ping}.get(quirk, b""))
        shape, data, framed = None, b"", b""
        while self.sent < total:
            count = min(3, total - self.sent) if quirk == "multi-token" and self.sent else 1
            due = first_due + (self.sent + count - 1) * itl
            is_reasoning, is_first = self.sent < reasoning_tokens, self.sent == 0
            if shape != (count, is_reasoning, is_first):  # Otherwise the previous bytes serve again.
                delta = {"role": "assistant"} if is_first and quirk != "role-first" else {}
                delta["reasoning_content" if is_reasoning else "content"] = " a" * count
                shape, data = (count, is_reasoning, is_first), self.event(self.body(**delta))
                framed = chunk(data)
            if quirk == "split-writes":
                cut, gap = data.index("✓".encode()) + 1, min(0.002, itl / 4)
                for lead, piece in ((2, data[:cut]), (1, data[cut:-12])):
                    yield due - lead * gap
                    write(chunk(piece))
                framed = chunk(data[-12:])
            elif quirk == "ping":
                yield due - itl / 2
                write(ping)
            yield due
            last, burst = time.monotonic(), 1
            if self.sent and not quirk:  # Behind schedule: all due chunks share one write.
                burst = min(total - self.sent, 1 + int(max(0, last - due) / (itl or 1e-9)), 64)
            write(framed * burst)
            first, self.sent = first or last, self.sent + count * burst
        finish = "stop" if quirk == "short" else "length"
        usage = {"prompt_tokens": self.prompt_len, "completion_tokens": total}
        usage["total_tokens"] = self.prompt_len + total
        if quirk == "stall":
            return
        if quirk == "drop":
            conn.transport.close()
        else:
            tail: list[Json | str] = [self.body(finish)]
            tail += [self.head | {"choices": [], "usage": usage}] * self.usage
            tail = [error(500, "injected failure")] if quirk in FAILURES else tail
            write(b"".join(chunk(self.event(e)) for e in (*tail, "[DONE]")) + chunk(b""))
            if quirk not in FAILURES:
                self.truth.ttfts.append(first - self.arrived)
                self.truth.tpots += [(last - first) / (total - 1)] if total > 1 else []
        self.end(ok=quirk not in FAILURES)

    def end(self, ok: bool) -> None:
        counts, server = self.truth.counts, self.server
        counts["open"] -= 1
        counts["completed" if ok else "failed"] += 1
        counts["output_tokens"] += self.sent * ok
        counts["prompt_tokens"] += self.prompt_len * ok
        (server.running if self in server.running else server.queue).remove(self)
        server.admit()
        self.conn.job = None
        server.loop.call_soon(self.conn.data_received, b"")


class Connection(asyncio.Protocol):
    """HTTP/1.1 with keep-alive, one request at a time. Request bodies need a Content-Length."""

    def __init__(self, server: Server) -> None:
        self.server, self.buffer, self.closing = server, bytearray(), False
        self.job: Job | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)  # asyncio sets TCP_NODELAY.

    def connection_lost(self, exc: Exception | None) -> None:
        if self.job:
            self.job.end(ok=False)

    def reply(self, code: int, body: Json | str) -> None:
        text, kind = (body, "text/plain") if isinstance(body, str) else (json.dumps(body), "application/json")
        data = text.encode()
        head = f"HTTP/1.1 {code} {HTTPStatus(code).phrase}\r\nContent-Type: {kind}\r\n"
        self.transport.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        while not self.job and not self.transport.is_closing():
            if self.closing:
                return self.transport.close()
            if (end := self.buffer.find(b"\r\n\r\n")) < 0:
                return
            try:
                line, *lines = self.buffer[:end].decode("latin-1").split("\r\n")
                headers = {k: v.strip() for k, v in (h.lower().split(":", 1) for h in lines)}
                stop = end + 4 + max(0, int(headers.get("content-length", 0)))
                if len(self.buffer) < stop:
                    return
                body, self.buffer = self.buffer[end + 4 : stop], self.buffer[stop:]
                self.closing = headers.get("connection") == "close"
                self.route(line.rpartition(" ")[0], body)
            except (ValueError, KeyError, TypeError, AttributeError) as exc:
                self.reply(400, error(400, f"bad request: {exc!r}"))
                self.closing = True

    def route(self, route: str, body: bytearray) -> None:
        server = self.server
        if route in ("POST /v1/completions", "POST /v1/chat/completions"):
            self.job = job = Job(self, json.loads(body), "chat" in route)
            server.queue.append(job)
            if job.quirk == "http-429":
                self.reply(429, error(429, "injected rate limit"))
                job.end(ok=False)
            server.admit()
        elif route == "GET /truth":
            self.reply(200, server.truth.report())
            server.truth = Truth()
        elif route == "GET /metrics":
            self.reply(200, server.gauges())
        elif route == "GET /v1/models":
            self.reply(200, {"object": "list", "data": [{"id": "truth", "object": "model"}]})
        else:
            self.reply(404, error(404, f"no route {route}"))


async def main() -> None:
    parser = argparse.ArgumentParser(description="Mock server with known timings.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free port")
    parser.add_argument("--ttft-ms", type=float, default=50)
    parser.add_argument("--itl-ms", type=float, default=10)
    parser.add_argument("--quirk", default="", choices=QUIRKS)
    parser.add_argument("--slots", type=int, default=0, help="requests served at once; 0: no cap")
    args = parser.parse_args()
    if min(args.ttft_ms, args.itl_ms, args.slots) < 0:
        parser.error("--ttft-ms, --itl-ms and --slots must not be negative")
    server, listen = Server(args), asyncio.get_running_loop().create_server
    listener = await listen(lambda: Connection(server), "127.0.0.1", args.port, backlog=4096)
    print(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
