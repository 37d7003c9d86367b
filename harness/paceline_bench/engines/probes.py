"""Untimed questions to a server: is it ready, what can it do, what is it, does it still answer?"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from paceline_bench.checkpoints.locate import weights_path
from paceline_bench.client.replies import Reply, read_reply
from paceline_bench.client.routes import Route
from paceline_bench.engines.command import package_version
from paceline_bench.engines.kind import Kind
from paceline_bench.engines.running import Running
from paceline_bench.engines.server import Capabilities, Server
from paceline_bench.errors import NO_SUCH_ROUTE, REFUSALS, BadInput, ServerError
from paceline_bench.results.records import ServerFacts
from paceline_bench.suite.cells import Launch
from paceline_bench.workloads.media import tones
from paceline_bench.workloads.request import Request

POLL_S = 0.1
LAUNCH_TIMEOUT_S, URL_TIMEOUT_S = 1200, 30
FINAL_STATUSES = (401, 403, *REFUSALS)
"""Answers that waiting does not change."""
MOST_CRASHES = 50
"""A 500 may pass while a server starts, but not this many."""
STILL_ANSWERS_S = 30


def _ask(server: Server, route: Route, request: Request, timeout_s: float, **fields: Any) -> Reply:
    content_type, body = route.encode(route.body(request, {"model": server.served_name} | fields))
    answer = server.fetch(route.path, body, content_type, timeout_s)
    reply = read_reply(route.reader, answer, [1.0], [len(answer)])
    if reply.failure:
        raise ServerError(f"{route.path}: {reply.failure[1]}")
    return reply


def _hello() -> Request:
    return Request(text="Hello", documents=["Hello"], audio=tones(np.random.default_rng(0), 1).audio)


def wait_until_ready(
    running: Running, launch: Launch, route: Route, has_died: Callable[[], str | None]
) -> None:
    server, kind, process = running.server, running.kind, running.process
    limit = launch.engine.ready_timeout_s or (LAUNCH_TIMEOUT_S if process else URL_TIMEOUT_S)
    deadline, hello, crashes = time.monotonic() + limit, _hello(), 0
    while True:
        left = max(deadline - time.monotonic(), POLL_S)
        try:
            listed = listed_models(server, kind, min(left, 10))
            if process and kind.prepare and not server.served_name:
                _prepare(running, launch)
            wanted = weights_path(launch.weights)
            name = server.served_name or (wanted if wanted in listed or not listed else listed[0])
            _ask(replace(server, served_name=name), route, hello, left)
            if name not in (server.served_name, wanted) and len(listed) > 1:
                running.notes.append(
                    f"The server lists several models; {name} was used. `served_name` chooses."
                )
            server.served_name = server.facts.served_name = name
            return
        except ServerError as error:
            if death := has_died():
                raise ServerError(death) from None
            crashes += error.status == 500
            refused = error.status in FINAL_STATUSES or crashes == MOST_CRASHES
            if refused or time.monotonic() > deadline:
                what = "refused its first request" if refused else f"was not ready within {limit:g} s"
                log = f" {process.log_tail()}" if process else ""
                raise ServerError(f"The server {what}: {error}.{log}", error.status) from None
        time.sleep(POLL_S)


def why_lost(running: Running, endpoint: str, timeout_s: float) -> str | None:
    """After a failure: whether the server is to blame, having exited or stopped answering."""
    try:
        _ask(running.server, running.kind.routes[endpoint], _hello(), min(timeout_s, STILL_ANSWERS_S))
    except ServerError as error:
        if error.status is None or error.status >= 500:
            log = f" {running.process.log_tail()}" if running.process else ""
            return running.death(within_s=1) or f"The server stopped answering: {error}.{log}"
    return running.death()


def _prepare(running: Running, launch: Launch) -> None:
    assert running.process and running.kind.prepare
    command, env = running.process.command.words, running.process.env
    try:
        running.kind.prepare(running.server, command, env, weights_path(launch.weights))
    except (ServerError, OSError, ValueError) as error:
        raise ServerError(f"the model could not be prepared: {error}", REFUSALS[0]) from None


def listed_models(server: Server, kind: Kind, timeout_s: float) -> list[str]:
    try:
        listed = server.json(kind.models_path, timeout_s=timeout_s) if kind.models_path else {}
        return [model["id"] for model in listed.get("data") or ()]
    except (AttributeError, KeyError, TypeError):
        return []
    except ServerError as error:
        if error.status in NO_SUCH_ROUTE:
            return []
        raise


def check_adapters(running: Running, names: list[str | None]) -> None:
    """Some servers ignore a request's `model`, and the base model would then be timed in silence."""
    try:
        listed = listed_models(running.server, running.kind, 10) if names else []
    except ServerError as error:
        raise BadInput(str(error)) from None
    if missing := [name for name in names if name and name not in listed]:
        raise BadInput(f"the server does not list the adapter {missing[0]} among its models")


def find_capabilities(server: Server, kind: Kind, endpoint: str) -> Capabilities:
    token_ids, ignore_eos = kind.token_ids, kind.force_length is not None
    if kind.probed:

        def answer(name: str, request: Request, **fields: Any) -> Reply | None:
            with contextlib.suppress(ServerError):
                return _ask(server, kind.routes[name], request, 10, **fields)
            return None

        counted = answer("completions", Request(np.arange(100, 107)))
        token_ids = counted is not None and counted.input_tokens in (7, 8, None)
        ignore_eos = bool(answer("chat" if endpoint == "chat" else "completions", _hello(), ignore_eos=True))
    return Capabilities(token_ids, ignore_eos, kind.returns_token_ids, tuple(kind.routes))


def described(running: Running, launch: Launch) -> ServerFacts:
    """What the server says of itself, over what it was asked to be."""
    server, kind, process = running.server, running.kind, running.process
    args = process.command.args if process else {}
    applied = process and "dtype" not in process.command.ignored and args.get("dtype") != "auto"
    asked = {"dtype": args.get("dtype") if applied else None, "device": args.get("device")}
    facts = server.facts.model_copy(update=asked | {"quantization": args.get("quantization")})
    if kind.describe:
        with contextlib.suppress(ServerError, AttributeError, LookupError, TypeError, ValueError):
            said = kind.describe(server, process.log_text() if process else "")
            facts = ServerFacts(**vars(facts) | {key: value for key, value in said.items() if value})
    if not facts.version and process and kind.package and process.command.words[1:2] == ["-m"]:
        facts.version = package_version(process.command.words[0], kind.package)
    facts.version = facts.version or launch.engine.image
    if facts.device == "cpu" or (process and not process.gpus):
        facts.gpus = 0
    return facts
