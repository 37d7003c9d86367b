"""Untimed requests that ask a server whether it is ready, what it can do, and whether it still answers."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline_bench.checkpoints.locate import weights_path
from paceline_bench.client.replies import Reply, read_reply
from paceline_bench.client.routes import Route
from paceline_bench.engines.kind import Kind
from paceline_bench.engines.running import RunningServer
from paceline_bench.engines.server import Capabilities, Server
from paceline_bench.errors import NO_SUCH_ROUTE, REFUSALS, BadInput, ServerError
from paceline_bench.results.records import GENERATING
from paceline_bench.results.remarks import Remark
from paceline_bench.suite.launch import Launch
from paceline_bench.workloads.media import tones
from paceline_bench.workloads.request import Request

POLL_S = 0.1
LAUNCH_TIMEOUT_S, URL_TIMEOUT_S = 1200, 30
PROBE_TIMEOUT_S = 10
STILL_ANSWERS_S = 30
FINAL_STATUSES = (401, 403, *REFUSALS)
"""Answers that waiting does not change."""
MAX_INTERNAL_ERRORS = 50
"""A server may answer 500 while it starts, but not this many times."""


def _send(server: Server, route: Route, request: Request, timeout_s: float, **fields: Any) -> Reply:
    request = replace(request, output_len=max(request.output_len, route.min_output_len))
    content_type, body = route.encode(route.body(request, {"model": server.served_name} | fields))
    answer = server.fetch(route.path, body, content_type, timeout_s, route.headers(server.api_key))
    reply = read_reply(route.reader, answer, stamps=[1.0], sizes=[len(answer)])
    if reply.failure:
        cause, message = reply.failure
        raise ServerError(f"{route.path}: {message}", 500 if cause == "error_event" else None)
    return reply


def _try_send(server: Server, route: Route, request: Request, **fields: Any) -> Reply | None:
    with contextlib.suppress(ServerError):
        return _send(server, route, request, PROBE_TIMEOUT_S, **fields)
    return None


def _hello() -> Request:
    """Return a request for one token that suits every endpoint."""
    return Request(text="Hello", documents=["Hello"], audio=tones(np.random.default_rng(0), 1).audio)


def wait_until_ready(
    running: RunningServer, launch: Launch, endpoint: str, exit_message: Callable[[], str | None]
) -> None:
    """Poll until the server has answered a real request, since a health route can pass before that."""
    process = running.process
    limit = launch.engine.ready_timeout_s or (LAUNCH_TIMEOUT_S if process else URL_TIMEOUT_S)
    deadline, internal_errors = time.monotonic() + limit, 0
    while True:
        try:
            return _first_request(running, launch, endpoint, max(deadline - time.monotonic(), POLL_S))
        except ServerError as error:
            if message := exit_message():
                raise ServerError(message) from None
            internal_errors += error.status == 500
            refused = error.status in FINAL_STATUSES or internal_errors == MAX_INTERNAL_ERRORS
            if refused or time.monotonic() > deadline:
                what = "refused its first request" if refused else f"was not ready within {limit:g} s"
                log = f" {process.log_tail()}" if process else ""
                raise ServerError(f"The server {what}: {error}.{log}", error.status) from None
        time.sleep(POLL_S)


def _first_request(running: RunningServer, launch: Launch, endpoint: str, timeout_s: float) -> None:
    """Find the model's name and the server's protocol by getting one reply, or raise `ServerError`."""
    server, kind = running.server, running.kind
    listed = listed_models(server, kind, min(timeout_s, PROBE_TIMEOUT_S))
    if running.process and kind.prepare and not server.served_name:
        _prepare(running, launch)
    wanted = weights_path(launch.weights)
    name = server.served_name or (wanted if wanted in listed else next(iter(listed), wanted))
    named = replace(server, served_name=name)
    try:
        _send(named, kind.routes[endpoint], _hello(), timeout_s)
    except ServerError as error:
        older = kind.older_protocol
        if not (older and error.status and _try_send(named, older.routes[endpoint], _hello())):
            raise
        running.kind = older
    if name not in (server.served_name, wanted) and len(listed) > 1:
        text = f"The server lists several models, and {name} was used. Set `served_name` to choose another."
        running.notes.append(Remark.of("several_models", text, served_name=name))
    if (
        not running.process
        and listed.get(name)
        and Path(listed[name]).name != Path(listed.get(wanted) or wanted).name
    ):
        text = f"The server runs {listed[name]}, where {launch.weights} was asked for."
        running.notes.append(Remark.of("another_model", text, model=listed[name]))
    server.served_name = name


def _prepare(running: RunningServer, launch: Launch) -> None:
    assert running.process and running.kind.prepare
    command = running.process.command
    program = command.words[:1]
    if command.container:
        program = ["docker", "exec", command.container, running.kind.program or ""]
    try:
        running.kind.prepare(running.server, program, running.process.env, weights_path(launch.weights))
    except (ServerError, OSError, ValueError) as error:
        raise ServerError(f"the model could not be prepared: {error}", REFUSALS[0]) from None


def why_unresponsive(running: RunningServer, endpoint: str, timeout_s: float) -> str | None:
    """After a failed request, return a message if the server has exited or has stopped answering."""
    try:
        _send(running.server, running.kind.routes[endpoint], _hello(), min(timeout_s, STILL_ANSWERS_S))
    except ServerError as error:
        if error.status is None or error.status >= 500:
            log = f" {running.process.log_tail()}" if running.process else ""
            return running.exit_message(within_s=1) or f"The server stopped answering: {error}.{log}"
    return running.exit_message()


def listed_models(server: Server, kind: Kind, timeout_s: float) -> dict[str, str]:
    """Return each name that the server lists, with the checkpoint behind it, or "" if that is not stated."""
    try:
        listed = server.json(kind.models_path, timeout_s=timeout_s) if kind.models_path else {}
        return {model["id"]: str(model.get("root") or "") for model in listed.get("data") or ()}
    except (AttributeError, KeyError, TypeError):
        return {}
    except ServerError as error:
        if error.status in NO_SUCH_ROUTE:
            return {}
        raise


def listed_context_len(server: Server, kind: Kind) -> int | None:
    """Return the `max_model_len` that vLLM, SGLang and paceline list with their model."""
    with contextlib.suppress(ServerError, AttributeError, LookupError, TypeError):
        for model in server.json(kind.models_path)["data"] if kind.models_path else ():
            if model["id"] == server.served_name and isinstance(model["max_model_len"], int):
                return model["max_model_len"]
    return None


def check_adapters(running: RunningServer, names: list[str | None]) -> None:
    """Raise `BadInput` unless the server lists these LoRA adapters.

    Some servers ignore a request's `model`, and the base model would then be timed in an adapter's place.
    """
    try:
        listed = listed_models(running.server, running.kind, PROBE_TIMEOUT_S) if names else {}
    except ServerError as error:
        raise BadInput(str(error)) from None
    if missing := [name for name in names if name and name not in listed]:
        raise BadInput(f"the server does not list the adapter {missing[0]} among its models")


def ignores_images(running: RunningServer, images: list[str]) -> bool:
    """Return whether the server counts a prompt as equally long with these images and without them."""
    name = running.server.model_name("chat")
    plain, pictured = (
        _try_send(running.server, running.kind.routes["chat"], request, model=name)
        for request in (_hello(), replace(_hello(), images=images))
    )
    return bool(plain and pictured and plain.input_tokens and plain.input_tokens == pictured.input_tokens)


def find_capabilities(server: Server, kind: Kind, endpoint: str) -> Capabilities:
    token_ids, ignore_eos = kind.token_ids, kind.force_length is not None
    if kind.probed:
        seven_ids = _try_send(server, kind.routes["completions"], Request(np.arange(100, 107)))
        token_ids = seven_ids is not None and seven_ids.input_tokens in (7, 8, None)  # It may add a BOS.
        route = kind.routes[endpoint if endpoint in GENERATING else "completions"]
        ignore_eos = _try_send(server, route, _hello(), ignore_eos=True) is not None
    return Capabilities(token_ids, ignore_eos, kind.returns_token_ids, tuple(kind.routes))
