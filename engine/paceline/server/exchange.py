"""One HTTP request and its response, over bare ASGI."""

import re
from collections.abc import Awaitable, Callable
from secrets import token_hex
from typing import Any

import msgspec

from paceline.frontend.params import RequestError
from paceline.server.openai.schemas import Json

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


class Exchange:
    """Reads a request's headers and body, and writes its response."""

    def __init__(self, scope: Any, receive: Receive, send: Send) -> None:
        self.receive = receive
        self.send = send
        self.query: bytes = scope.get("query_string", b"")
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = self.headers.get(b"x-request-id", b"").decode("latin-1")
        self.request_id = given_id if _REQUEST_ID.fullmatch(given_id) else token_hex(16)
        # OpenAI's clients read the first name, and Anthropic's the second.
        self.response_headers = [
            (name, self.request_id.encode()) for name in (b"x-request-id", b"request-id")
        ]

    async def read_body(self, limit: int) -> bytes:
        """Return the body, or raise a 413 as soon as it is known to exceed `limit` bytes."""
        parts, size = [], 0
        declared_size = int(self.headers.get(b"content-length", 0))
        while max(size, declared_size) <= limit:
            message = await self.receive()
            if message["type"] == "http.disconnect":  # what came may be valid, but must not be acted on
                raise RequestError("The request body was cut short.")
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if size <= limit and not message.get("more_body"):
                return b"".join(parts)
        raise RequestError(f"The request body is larger than the limit of {limit} bytes.", status=413)

    async def start_response(self, status: int, content_type: bytes, *headers: tuple[bytes, bytes]) -> None:
        all_headers = [(b"content-type", content_type), *headers, *self.response_headers]
        await self.send({"type": "http.response.start", "status": status, "headers": all_headers})

    async def respond(self, content: Json | str, status: int = 200) -> None:
        """Send a complete response: JSON, or text in the content type that Prometheus expects."""
        if isinstance(content, str):
            body, content_type = content.encode(), b"text/plain; version=0.0.4; charset=utf-8"
        else:
            body, content_type = msgspec.json.encode(content), b"application/json"
        await self.start_response(status, content_type, (b"content-length", b"%d" % len(body)))
        await self.send({"type": "http.response.body", "body": body})
