"""An HTTP client that can behave badly."""

import asyncio
import socket
import struct
from dataclasses import dataclass, field
from random import Random

import httptools

HOST = "127.0.0.1"
DISCONNECT_PHASES = ("before sending", "while sending", "once sent", "while waiting", "while reading")


def http_request(method: str, path: str, body: bytes = b"") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


@dataclass
class Response:
    """An HTTP response, which httptools' parser fills in through the callbacks."""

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

    async def open(self, small_buffers: bool = False) -> socket.socket:
        if not self._socket:
            self._socket = socket.socket()
            self._socket.setblocking(False)
            if small_buffers:  # or the kernel's buffers would take up all that a slow reader leaves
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

    async def send_request(self, request: bytes, stall: float = 0) -> Response:
        """Return the response. With `stall`, read nothing for that many seconds, and then small pieces."""
        if stall:
            self.close()
        sock, response = await self.open(small_buffers=bool(stall)), Response()
        parser = httptools.HttpResponseParser(response)
        await self._events.sock_sendall(sock, request)
        pauses = iter([stall, *[stall / 50] * 10] if stall else [])
        while not response.complete:
            if pause := next(pauses, 0):
                await asyncio.sleep(pause)
            if not (data := await self._events.sock_recv(sock, 100 if pause else 2**16)):
                raise ConnectionError(f"closed after {len(response.body)} bytes of the body")
            parser.feed_data(data)
        response.status = parser.get_status_code()
        if response.headers.get(b"connection") == b"close":
            self.close()
        return response

    async def disconnect_early(self, request: bytes, phase: str, random: Random) -> None:
        """Begin a request, and close the connection in one of the `DISCONNECT_PHASES`."""
        sock = await self.open()
        sent = {"before sending": 0, "while sending": random.randrange(len(request))}.get(phase, len(request))
        await self._events.sock_sendall(sock, request[:sent])
        if phase == "while waiting":
            await asyncio.sleep(10 ** random.uniform(-3, 0))
        if phase == "while reading":
            await self._events.sock_recv(sock, 2**16)
            await asyncio.sleep(10 ** random.uniform(-3, 0))
        self.close(reset=random.random() < 0.5)
