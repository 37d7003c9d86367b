"""The ASGI application. It is written bare, so that nothing stands between a token and its socket."""

import asyncio
import hmac
import logging
import re
from collections.abc import Awaitable, Callable
from secrets import token_hex
from typing import Any

import msgspec

from paceline.frontend.lora import give_adapter
from paceline.frontend.params import RequestError
from paceline.ipc.client import EngineDeadError, Generation
from paceline.server.openai.forms import read_form
from paceline.server.openai.reply import Reply, StreamableReply
from paceline.server.openai.schemas import Json
from paceline.server.routes import Post, Query, routes_of
from paceline.server.service import Service

log = logging.getLogger("paceline")

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

# Longer text is tokenised in a thread, as media are decoded, so that it holds up no stream.
_INLINE_BYTES = 8192
_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Exchange:
    """One HTTP request and its response."""

    def __init__(self, scope: Any, receive: Receive, send: Send) -> None:
        self.receive = receive
        self.send = send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id", b"").decode("latin-1")
        self.id = given if _REQUEST_ID.fullmatch(given) else token_hex(16)
        self.response_headers = [(b"x-request-id", self.id.encode())]

    async def read(self, limit: int) -> bytes:
        parts, size = [], 0
        declared = int(self.headers.get(b"content-length", 0))
        while max(size, declared) <= limit:
            message = await self.receive()
            if message["type"] == "http.disconnect":  # what came may be valid, and must not be acted on
                raise RequestError("The request body was cut short.")
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if size <= limit and not message.get("more_body"):
                return b"".join(parts)
        raise RequestError(f"The request body is larger than the limit of {limit} bytes.", status=413)

    async def begin(self, status: int, content_type: bytes, *headers: tuple[bytes, bytes]) -> None:
        every = [(b"content-type", content_type), *headers, *self.response_headers]
        await self.send({"type": "http.response.start", "status": status, "headers": every})

    async def respond(self, content: Json | str, status: int = 200) -> None:
        if isinstance(content, str):
            body, kind = content.encode(), b"text/plain; version=0.0.4; charset=utf-8"
        else:
            body, kind = msgspec.json.encode(content), b"application/json"
        await self.begin(status, kind, (b"content-length", b"%d" % len(body)))
        await self.send({"type": "http.response.body", "body": body})


class App:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._routes = routes_of(service)
        self._keys = [key.encode() for key in service.config.api_key]

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            route = self._route(scope["method"], scope["path"], exchange)
            if isinstance(route, Query):
                answer: Reply | Json | str | None = await route.answer(self._service)
            else:
                data = await exchange.read(self._service.config.max_body_bytes)
                kind = exchange.headers.get(b"content-type", b"")
                answer = await prepare(self._service, route, data, exchange.id, kind)
            while isinstance(answer, Reply):
                answer = await self._generate(answer, exchange)
            if answer is not None:
                await exchange.respond(answer)
        except (Exception, asyncio.CancelledError) as error:
            await exchange.respond(*describe(error))

    def _route(self, method: str, path: str, exchange: Exchange) -> Query | Post:
        if self._keys and path != "/health":
            scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not any(hmac.compare_digest(token, key) for key in self._keys):
                exchange.response_headers.append((b"www-authenticate", b"Bearer"))
                raise RequestError("The API key is missing or wrong.", status=401)
        route = self._routes.get(path)
        if route is None:
            raise RequestError(f"There is no route {path[:200]!r}.", status=404)
        if route.method != method:
            exchange.response_headers.append((b"allow", route.method.encode()))
            raise RequestError(f"{path} takes {route.method}, not {method}.", status=405)
        return route

    async def _generate(self, reply: Reply, exchange: Exchange) -> Reply | Json | str | None:
        """What is left to do: nothing after a stream, or when the client has gone."""
        service = self._service
        if service.metrics.total("open") + len(reply.sequences) > service.config.max_open_sequences:
            exchange.response_headers.append((b"retry-after", b"1"))
            limit = service.config.max_open_sequences
            raise RequestError(f"The queue is full: it holds at most {limit} sequences.", status=429)
        stream = reply if isinstance(reply, StreamableReply) and reply.streaming else None
        generation = service.client.start(reply.sequences, stream is not None)
        # Once the body has been read, the only message left is the client's departure.
        departure = asyncio.ensure_future(exchange.receive())
        departure.add_done_callback(lambda _: generation.abort())
        try:
            if stream:
                await _stream(stream, generation, exchange)
                return None
            async for _ in generation:
                pass
            return None if departure.done() else reply.whole()
        finally:
            departure.cancel()
            service.metrics.answered(reply.sequences)
            if service.tracer:
                service.tracer.record(exchange.id, exchange.headers, reply.sequences)


async def _stream(reply: StreamableReply, generation: Generation, exchange: Exchange) -> None:
    await exchange.begin(200, b"text/event-stream; charset=utf-8", (b"cache-control", b"no-cache"))
    send, events = exchange.send, reply.events
    if reply.first_events:
        await send({"type": "http.response.body", "body": reply.first_events, "more_body": True})
    try:
        async for news in generation:
            await send({"type": "http.response.body", "body": b"".join(map(events, news)), "more_body": True})
        last = reply.last_events()
    except (Exception, asyncio.CancelledError) as error:
        last = reply.error_events(describe(error)[0])
    await send({"type": "http.response.body", "body": last})


async def prepare(
    service: Service, route: Post, data: bytes, request_id: str, content_type: bytes = b""
) -> Reply | Json | str:
    """Read a body and run every check on it."""
    if route.task:
        service.input_processor.require(route.task)
    form = read_form(data, content_type) if route.takes_form else None
    try:  # as in vLLM, 8.0 and "8" are 8
        if form is None:
            body = msgspec.json.decode(data, type=route.schema, strict=False)
        else:
            body = msgspec.convert(form, route.schema, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)", str(error))
        raise RequestError(f"The request is not valid: {error}.", field[1] if field else None) from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    adapter = service.adapter_key(body.model)
    request_id = getattr(body, "request_id", None) or request_id
    prompt = getattr(body, "prompt", None)
    has_text = not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    if body.is_slow or service.input_processor.info.media or (has_text and len(data) > _INLINE_BYTES):
        answer = await asyncio.to_thread(route.answer, service, body, request_id)
        adapter = service.adapter_key(body.model)  # it may have been replaced meanwhile
    else:
        answer = route.answer(service, body, request_id)
    if not isinstance(answer, Reply):
        return answer if isinstance(answer, dict) else await answer
    if adapter:
        give_adapter(answer.sequences, adapter)
    return answer


def describe(error: BaseException) -> tuple[Json, int]:
    """An error's body, in OpenAI's shape, and its status."""
    if isinstance(error, RequestError):
        message, param, status = str(error), error.param, error.status
    elif isinstance(error, RecursionError):
        message, param, status = "The request is nested too deeply.", None, 400
    elif isinstance(error, asyncio.CancelledError):  # by uvicorn, when the time to drain is up
        message, param, status = "The server shut down before this request finished.", None, 503
    elif isinstance(error, EngineDeadError):
        message, param, status = str(error), None, 500
    else:
        log.error("A request failed", exc_info=error)
        message, param, status = "The server failed. Its log says why.", None, 500
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}, status
