"""The ASGI application. It uses no framework, so that nothing stands between a token and its socket."""

import asyncio
from dataclasses import replace
from typing import Any

from paceline.frontend.params import RequestError
from paceline.ipc.client import Generation
from paceline.server.access import AccessControl
from paceline.server.dispatch import dispatch, dispatch_control
from paceline.server.exchange import Exchange, Receive, Send
from paceline.server.openai.errors import error_response
from paceline.server.openai.reply import Reply, StreamableReply
from paceline.server.openai.schemas import Json
from paceline.server.routes import (
    ControlRoute,
    IdRoute,
    PlainRoute,
    Route,
    enabled_routes,
    error_for_path,
    id_routes_at,
)
from paceline.server.service import Service

_ERROR_HEADERS = {401: (b"www-authenticate", b"Bearer"), 429: (b"retry-after", b"1")}


class App:
    def __init__(self, service: Service) -> None:
        self._service = service
        # Each key's requests see only the responses that it has stored.
        self._services_by_key = {
            key: replace(service, store=service.store.owned_by(key.encode()))
            for key in service.config.api_key
        }
        self._config = service.config
        self._routes = enabled_routes(service)
        self._access = AccessControl(service.config)
        self._path_prefix = service.config.path_prefix

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        exchange, path = Exchange(scope, receive, send), scope["path"]
        # A proxy may or may not have stripped the root path.
        if path not in self._routes and not id_routes_at(path):
            path = path.removeprefix(self._path_prefix)
        try:
            service = self._service
            if path != "/health":
                api_key = self._access.check(exchange.headers, scope["scheme"], scope["method"])
                service = self._services_by_key.get(api_key, service)
            result = await self._call_route(service, path, scope["method"], exchange)
            while isinstance(result, Reply):
                result = await self._generate(result, exchange)
            if result is not None:
                await exchange.respond(result)
        except (Exception, asyncio.CancelledError) as error:
            body, status = error_for_path(path, error, self._config.log_error_stack)
            if status in _ERROR_HEADERS:
                exchange.response_headers.append(_ERROR_HEADERS[status])
            await exchange.respond(body, status)

    def _find_route(self, path: str, method: str, exchange: Exchange) -> Route:
        routes = [self._routes[path]] if path in self._routes else id_routes_at(path)
        if not routes:
            meant = self._routes.keys() & {f"/v1{path}", path.removeprefix("/v1")}
            hint = f" Check the base URL: there is {meant.pop()!r}." if meant else ""
            raise RequestError(f"There is no route {path[:200]!r}.{hint}", status=404)
        for route in routes:
            if route.method == method:
                return route
        methods = [route.method for route in routes]
        exchange.response_headers.append((b"allow", ", ".join(methods).encode()))
        raise RequestError(f"{path[:200]} takes {' or '.join(methods)}, not {method}.", status=405)

    async def _call_route(
        self, service: Service, path: str, method: str, exchange: Exchange
    ) -> Reply | Json | str | None:
        route = self._find_route(path, method, exchange)
        if isinstance(route, PlainRoute):
            return await route.handler(service)
        if isinstance(route, IdRoute):
            if b"stream=true" in exchange.query.split(b"&"):  # the SDK would read JSON as a stream of nothing
                raise RequestError("A stored response cannot be streamed.", "stream")
            return route.handler(service, path.removeprefix(route.path + "/"))
        if isinstance(route, ControlRoute):
            self._access.check_control()
            data = await exchange.read_body(self._config.max_body_bytes)
            return await dispatch_control(service, route, exchange.query, data)
        upload_limit = self._config.max_upload_bytes if route.takes_form else None
        data = await exchange.read_body(upload_limit or self._config.max_body_bytes)
        content_type = exchange.headers.get(b"content-type", b"")
        return await dispatch(service, route, data, exchange.request_id, content_type)

    async def _generate(self, reply: Reply, exchange: Exchange) -> Reply | Json | str | None:
        """Run a reply's sequences, and return what is left to send: None after a stream or a disconnect."""
        service, limit = self._service, self._config.max_open_sequences
        stream = reply if isinstance(reply, StreamableReply) and reply.streaming else None
        # A stream's status goes out before the engine could refuse the request.
        if stream and self._config.server_dev_mode and (cause := await service.client.control("refusal")):
            raise RequestError(cause, status=503)
        # Nothing is awaited from here to the start, or many requests could take the same last places.
        if service.metrics.total("open") + len(reply.sequences) > limit:
            raise RequestError(f"The queue is full: it holds at most {limit} sequences.", status=429)
        generation = service.client.start(reply.sequences, streaming=stream is not None)
        # Once the body has been read, the only message left to receive is the client's disconnect.
        disconnect = asyncio.ensure_future(exchange.receive())
        disconnect.add_done_callback(lambda _: generation.abort())
        try:
            if stream:
                await self._stream(stream, generation, exchange)
                return None
            async for _ in generation:
                pass
            for parser in reply.parsers:
                while parser.parse_reasoning():
                    await asyncio.sleep(0)
            return None if disconnect.done() else reply.response_body()
        finally:
            disconnect.cancel()
            service.metrics.request_finished(reply.sequences)
            if service.tracer:
                service.tracer.record(exchange.request_id, exchange.headers, reply.sequences)

    async def _stream(self, reply: StreamableReply, generation: Generation, exchange: Exchange) -> None:
        await exchange.start_response(
            200, b"text/event-stream; charset=utf-8", (b"cache-control", b"no-cache")
        )
        send, events = exchange.send, reply.events
        if reply.first_events:
            await send({"type": "http.response.body", "body": reply.first_events, "more_body": True})
        try:
            async for updated in generation:
                chunk = b"".join(map(events, updated))
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            last_chunk = reply.last_events()
        except (Exception, asyncio.CancelledError) as error:
            body, _ = error_response(error, self._config.log_error_stack)
            last_chunk = reply.error_events(body)
        await send({"type": "http.response.body", "body": last_chunk})
