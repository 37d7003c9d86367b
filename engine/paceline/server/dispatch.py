"""Parses a request's body and calls its route's handler. The HTTP server and `run-batch` share this."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import iscoroutinefunction
from time import monotonic
from traceback import clear_frames
from typing import Any
from urllib.parse import parse_qs

import msgspec
from anyio import to_thread

from paceline.frontend.lora import set_adapter
from paceline.frontend.no_tokenizer import needs_tokenizer
from paceline.frontend.params import RequestError
from paceline.server.openai.reply import Reply
from paceline.server.openai.schemas import Body, DetokenizeRequest, Json
from paceline.server.routes import BodyRoute, ControlRoute
from paceline.server.service import Service

# Longer text is tokenised in a thread, where media are decoded too, so that it holds up no stream.
_MAX_INLINE_BYTES = 8192


async def dispatch(
    service: Service, route: BodyRoute, data: bytes, request_id: str, content_type: bytes = b""
) -> Reply | Json | str:
    """Run every check on a request. Return its response body, or a `Reply` whose sequences must run first."""
    arrived_at = monotonic()
    if route.task:
        service.input_processor.require(route.task)
    if route.task == "transcribe" and not service.input_processor.assets.config.accepts_audio:
        raise RequestError("This server was started with a limit of 0 on audio.", "file")
    is_about_text = "tools" in route.schema.__struct_fields__ or route.schema is DetokenizeRequest
    if is_about_text and service.input_processor.assets.config.skip_tokenizer_init:
        raise needs_tokenizer("This route", None)
    body = _parse_body(route, data, content_type)
    adapter_key = service.adapter_key(body.model)
    request_id = getattr(body, "request_id", None) or request_id
    prompt = getattr(body, "prompt", None) or getattr(body, "token_ids", None)
    has_text = not (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    may_block = (
        body.is_slow or service.input_processor.info.media or (has_text and len(data) > _MAX_INLINE_BYTES)
    )
    if may_block and not iscoroutinefunction(route.handler):  # one of those minds the event loop itself
        # Each thread fills caches of its own. asyncio's threads take turns, but anyio reuses the last one.
        limiter = service.slow_threads if body.is_slow else service.threads
        try:
            result = await to_thread.run_sync(route.handler, service, body, request_id, limiter=limiter)
        except Exception as error:
            clear_frames(error.__traceback__)  # one of anyio's holds the error, in a cycle with the request
            raise
        adapter_key = service.adapter_key(body.model)  # the adapter may have been replaced meanwhile
    else:
        result = route.handler(service, body, request_id)
    if not isinstance(result, Reply):
        return result if isinstance(result, dict) else await result
    for sequence in result.sequences:  # latencies include the chat template, tokenising and media
        sequence.arrived_at = arrived_at
    if adapter_key:
        set_adapter(result.sequences, adapter_key)
    return result


async def dispatch_control(service: Service, route: ControlRoute, query: bytes, data: bytes) -> Json:
    fields: dict[str, Any] = {
        name: values if name == "tags" else values[-1]
        for name, values in parse_qs(query.decode("latin-1")).items()
    }
    with _as_request_errors():
        fields |= msgspec.json.decode(data, type=dict[str, Any]) if data.strip() else {}
        arguments = msgspec.convert(fields, route.schema, strict=False)
    return await route.handler(service, arguments)


def _parse_body(route: BodyRoute, data: bytes, content_type: bytes) -> Body:
    form = None
    if route.takes_form:
        from paceline.server.openai.forms import read_form  # only a speech model needs the parser

        form = read_form(data, content_type)
    with _as_request_errors():  # not strict: as in vLLM, 8.0 and "8" are 8
        if form is None:
            return msgspec.json.decode(data, type=route.schema, strict=False)
        return msgspec.convert(form, route.schema, strict=False)


@contextmanager
def _as_request_errors() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)", str(error))
        raise RequestError(f"The request is not valid: {error}.", field[1] if field else None) from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {json_error_cause(error)}.") from None


def json_error_cause(error: Exception) -> str:
    """msgspec also calls a body truncated if half an emoji stands near its end."""
    return str(error).replace("Input data was truncated", "it ends early, or holds half of a surrogate pair")
