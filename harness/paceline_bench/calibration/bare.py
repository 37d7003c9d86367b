"""A minimal client, as the baseline for ours: it writes a request and notes when the first token comes."""

import asyncio
import json
from statistics import fmean
from time import monotonic
from typing import cast
from urllib.parse import urlsplit

import uvloop


class Stream(asyncio.Protocol):
    def __init__(self) -> None:
        self.first = 0.0
        self.ended = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        if not self.first and b"data:" in data:
            self.first = monotonic()
        if data.endswith(b"0\r\n\r\n"):
            self.ended.set_result(None)


def bare_ttft_ms(url: str, count: int, output_len: int) -> float:
    """Return the mean TTFT of `count` requests that are sent at once."""
    fields = {"prompt": list(range(300, 332)), "max_tokens": output_len, "stream": True}
    body = json.dumps(fields | {"stream_options": {"include_usage": True}})
    request = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    address = urlsplit(url)

    async def run() -> float:
        connect = asyncio.get_running_loop().create_connection
        connections = [
            await connect(Stream, cast(str, address.hostname), cast(int, address.port)) for _ in range(count)
        ]
        sent = []
        for transport, _ in connections:
            sent.append(monotonic())
            transport.write(request)
        await asyncio.wait_for(asyncio.gather(*(stream.ended for _, stream in connections)), 60)
        for transport, _ in connections:
            transport.close()
        return 1000 * fmean(stream.first - at for at, (_, stream) in zip(sent, connections, strict=True))

    return uvloop.run(run())
