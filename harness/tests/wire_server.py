"""A server in a thread whose replies a test writes byte by byte, and which remembers what it was sent."""

import asyncio
import json
import threading
import time
from dataclasses import dataclass
from functools import cached_property

import uvloop


def sse(event):
    return b"data: " + (event if isinstance(event, bytes) else json.dumps(event).encode()) + b"\n\n"


def token(text=" a", **more):
    return {"choices": [{"index": 0, "text": text, "finish_reason": None} | more]}


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def ending(outputs, inputs=None, reason="length"):
    """The events that end a stream: the finish reason, the usage if `outputs` is given, and [DONE]."""
    usage = [{"choices": [], "usage": {"prompt_tokens": inputs, "completion_tokens": outputs}}]
    return [token("", finish_reason=reason), *(usage if outputs else []), b"[DONE]"]


@dataclass
class Asked:
    """One request that the server received, with the means to answer it."""

    path: str
    headers: dict
    raw: bytes
    arrived: float
    writer: asyncio.StreamWriter
    started: bool = False

    @cached_property
    def body(self):
        return json.loads(self.raw) if "json" in self.headers.get("content-type", "") and self.raw else {}

    @property
    def prompt_len(self):
        prompt = self.body.get("prompt") or " ".join(str(each["content"]) for each in self.body["messages"])
        return len(prompt.split() if isinstance(prompt, str) else prompt)

    def write(self, data):
        head = b"" if self.started else b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        self.started = True
        if not self.writer.is_closing():
            self.writer.write(head + b"%x\r\n%b\r\n" % (len(data), data))

    def send(self, *events):
        self.write(b"".join(map(sse, events)))

    def answer(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.writer.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data))

    def generate(self, count=None, reason="length"):
        count = count or self.body["max_tokens"]
        self.send(*[token()] * count, *ending(count, self.prompt_len, reason))


async def at_once(asked):
    asked.generate()


class WireServer:
    """`script` answers the load client, whose requests are kept in `timed`.

    `probes` answers the harness's untimed requests, and `pages` maps other routes to their bodies.
    """

    def __init__(self, script=at_once, probes=at_once, pages=None):
        self.script, self.probes, self.timed = script, probes, []
        self.pages = {"/v1/models": {"data": [{"id": "wire"}]}} | (pages or {})

    def __enter__(self):
        listening = threading.Event()

        async def serve():
            self.loop, self.stop = asyncio.get_running_loop(), asyncio.Event()
            listener = await asyncio.start_server(self.converse, "127.0.0.1", 0, backlog=4096)
            self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            listening.set()
            await self.stop.wait()
            listener.close()

        self.thread = threading.Thread(target=lambda: uvloop.run(serve()))
        self.thread.start()
        listening.wait()
        return self

    def __exit__(self, *_):
        self.loop.call_soon_threadsafe(self.stop.set)
        self.thread.join()

    async def converse(self, reader, writer):
        try:
            while not writer.is_closing():
                line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (each.split(": ", 1) for each in lines)}
                raw = await reader.readexactly(int(headers.get("content-length", 0)))
                await self.respond(Asked(line.split()[1], headers, raw, time.monotonic(), writer))
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def respond(self, asked):
        if not asked.raw or asked.path in self.pages:
            return asked.answer(self.pages.get(asked.path, {}), 200 if asked.path in self.pages else 404)
        if asked.headers.get("user-agent") == "paceline-bench":
            self.timed.append(asked)
            await self.script(asked)
        else:
            await self.probes(asked)
        if asked.started:
            asked.write(b"")
