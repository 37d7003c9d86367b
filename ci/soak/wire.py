"""An HTTP client that can behave badly."""

import asyncio
import socket
import struct
from dataclasses import dataclass, field
from random import Random

import httptools

HOST = "127.0.0.1"
DEPARTURES = ("before sending", "while sending", "once sent", "while waiting", "while reading")


def http_request(method: str, path: str, body: bytes = b"", length: int | None = None) -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


@dataclass
class Response:
    """httptools fills it in."""

    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.complete = True


class Connection:
    """Connects when it is first used, and again after it has been closed."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._socket: socket.socket | None = None
        self._events = asyncio.get_running_loop()

    async def open(self, narrow: bool = False) -> socket.socket:
        if not self._socket:
            self._socket = socket.socket()
            self._socket.setblocking(False)
            if narrow:  # or the kernel's buffers would take up all that a slow reader leaves
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
            await self._events.sock_connect(self._socket, (HOST, self._port))
        return self._socket

    def close(self, reset: bool = False) -> None:
        if self._socket:
            if reset:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._socket.close()
        self._socket = None

    async def ask(self, request: bytes, stall: float = 0) -> Response:
        """With `stall`, read nothing for so long, and then in sips."""
        if stall:
            self.close()
        own, response = await self.open(narrow=bool(stall)), Response()
        parser = httptools.HttpResponseParser(response)
        await self._events.sock_sendall(own, request)
        pauses = iter([stall, *[stall / 50] * 10] if stall else [])
        while not response.complete:
            if pause := next(pauses, 0):
                await asyncio.sleep(pause)
            if not (data := await self._events.sock_recv(own, 100 if pause else 2**16)):
                raise ConnectionError(f"closed after {len(response.body)} bytes of the body")
            parser.feed_data(data)
        response.status = parser.get_status_code()
        if response.headers.get(b"connection") == b"close":
            self.close()
        return response

    async def depart(self, request: bytes, phase: str, random: Random) -> None:
        own = await self.open()
        sent = {"before sending": 0, "while sending": random.randrange(len(request))}.get(phase, len(request))
        await self._events.sock_sendall(own, request[:sent])
        if phase == "while waiting":
            await asyncio.sleep(10 ** random.uniform(-3, 0))
        if phase == "while reading":
            await self._events.sock_recv(own, 2**16)
            await asyncio.sleep(10 ** random.uniform(-3, 0))
        self.close(reset=random.random() < 0.5)
