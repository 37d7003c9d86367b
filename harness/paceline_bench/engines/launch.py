"""Starts an engine, or finds it at its URL, and waits until it has really generated."""

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from paceline_bench.checkpoints.locate import weights_path, write_if_random
from paceline_bench.client.replies import Reply, read_reply
from paceline_bench.client.routes import Route
from paceline_bench.engines.command import HOST, build_command, gpus_needed, is_told_its_port, package_version
from paceline_bench.engines.gpus import Device
from paceline_bench.engines.kind import Kind, find_kind
from paceline_bench.engines.process import ServerProcess, free_ports
from paceline_bench.engines.server import Capabilities, Server
from paceline_bench.errors import NO_SUCH_ROUTE, REFUSALS, BadInput, ServerError
from paceline_bench.results.records import ServerFacts, file_stem
from paceline_bench.suite.cells import Launch
from paceline_bench.workloads.media import tones
from paceline_bench.workloads.request import Request

POLL_S = 0.1
LAUNCH_TIMEOUT_S, URL_TIMEOUT_S = 1200, 30
FINAL_STATUSES = (401, 403, *REFUSALS)
"""Answers that waiting does not change."""
MOST_CRASHES = 50
"""A 500 may pass while a server starts, but not this many."""


@dataclass
class Running:
    server: Server
    kind: Kind
    process: ServerProcess | None = None
    notes: list[str] = field(default_factory=list)
    parts: list["Running"] = field(default_factory=list)

    @property
    def processes(self) -> list[ServerProcess]:
        return [each.process for each in (self, *self.parts) if each.process]

    @property
    def gpus(self) -> list[Device]:
        facts = self.server.facts
        used = self.process.gpus[: facts.gpus] if self.process and facts.device != "cpu" else []
        return list({gpu.uuid: gpu for gpu in chain(used, *(part.gpus for part in self.parts))}.values())

    def death(self, within_s: float = 0) -> str | None:
        for each in (self, *self.parts):
            if each.process and (status := each.process.exit_status(within_s)) is not None:
                name = "The server" if each is self else f"Its part {each.server.engine}"
                return f"{name} exited with status {status}. {each.process.last_words()}"
        return None


def base_url(url: str) -> str:
    return re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url, count=1)


@contextlib.contextmanager
def start(launch: Launch, endpoint: str, folder: Path, secrets: list[str]) -> Iterator[Running]:
    """Raises `ServerError` if the server never answers at `endpoint`. It is always stopped afterwards."""
    launches = {f"{name}_port": part for name, part in launch.parts.items()} | {"port": launch}
    members = {name: _not_yet_started(each) for name, each in launches.items()}
    *parts, running = members.values()
    running.parts = parts
    with contextlib.ExitStack() as stack:
        if not launch.engine.url:
            for each in launches.values():
                _write_weights(each)
            fixed = {name: each.engine.port for name, each in launches.items()}
            ports = free_ports(dict.fromkeys(launch.port_names) | fixed)
            for name, member in members.items():
                _spawn(member, launches[name], ports | {"port": ports[name]}, folder, secrets, stack)
                # Each waits for the GPU's memory as it ends, so all must have been told to stop by then.
                stack.callback(lambda: [process.orders.close() for process in running.processes])
        began = time.monotonic()
        for name, member in members.items():
            if member is running or is_told_its_port(launches[name].engine):
                route = member.kind.routes[endpoint if member is running else "completions"]
                _wait_until_ready(member, launches[name], route, running.death)
                member.server.facts.ready_s = (
                    None if launch.engine.url else round(time.monotonic() - began, 3)
                )
                member.server.facts = _described(member, launches[name])
        server = running.server
        server.capabilities = _capabilities(server, running.kind, endpoint)
        server.facts.parts = {part.server.engine: part.server.facts.command or [] for part in parts}
        server.facts.gpus = max(server.facts.gpus, len(running.gpus))
        running.notes += [note for part in parts for note in part.notes]
        yield running


def _not_yet_started(launch: Launch) -> Running:
    engine = launch.engine
    key = engine.api_key.get_secret_value() if engine.api_key else engine.args.get("api_key")
    url = base_url(engine.url or "")
    server = Server(launch.name, url, weights_path(launch.model), engine.served_name or "", key)
    server.facts = ServerFacts(kind=engine.kind, url=url or None, gpus=gpus_needed(launch))
    running = Running(server, find_kind(engine.kind))
    if engine.model and engine.model != launch.model:
        running.notes.append(f"It loaded weights of its own: {Path(engine.model).name}.")
    return running


def _write_weights(launch: Launch) -> None:
    engine = launch.engine
    if not engine.command or any("{model}" in word for word in engine.command):
        write_if_random(launch.weights)
    if adapters := engine.random_adapters:
        write_if_random(launch.weights, adapters.count, adapters.rank)


def _spawn(
    running: Running,
    launch: Launch,
    ports: dict[str, int],
    folder: Path,
    secrets: list[str],
    stack: contextlib.ExitStack,
) -> None:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
    for name, text in running.kind.files.items():
        (scratch / name).write_text(text)
    command, facts = build_command(launch, scratch=scratch, **ports), running.server.facts
    running.server.url = f"http://{HOST}:{ports['port']}"
    facts.command = command.words
    # Named by the time, since a cluster's nodes cannot count each other's logs.
    facts.env, facts.log = command.env, f"logs/{file_stem(launch.name)}.{datetime.now():%H%M%S-%f}.log"
    running.notes += [f"{name} was not applied: {facts.kind} has no flag for it." for name in command.ignored]
    running.process = stack.enter_context(ServerProcess(command, folder / facts.log, secrets))


def ask(server: Server, route: Route, request: Request, timeout_s: float, **fields: Any) -> Reply:
    content_type, body = route.encode(route.body(request, {"model": server.served_name} | fields))
    answer = server.fetch(route.path, body, content_type, timeout_s)
    reply = read_reply(route.reader, answer, [1.0], [len(answer)])
    if reply.failure:
        raise ServerError(f"{route.path}: {reply.failure[1]}")
    return reply


def _hello() -> Request:
    return Request(text="Hello", documents=["Hello"], audio=tones(np.random.default_rng(0), 1).audio)


def _wait_until_ready(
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
            ask(replace(server, served_name=name), route, hello, left)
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
                log = f" {process.last_words()}" if process else ""
                raise ServerError(f"The server {what}: {error}.{log}", error.status) from None
        time.sleep(POLL_S)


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


def _capabilities(server: Server, kind: Kind, endpoint: str) -> Capabilities:
    token_ids, ignore_eos = kind.token_ids, kind.force_length is not None
    if kind.probed:

        def answer(name: str, request: Request, **fields: Any) -> Reply | None:
            with contextlib.suppress(ServerError):
                return ask(server, kind.routes[name], request, 10, **fields)
            return None

        counted = answer("completions", Request(np.arange(100, 107)))
        token_ids = counted is not None and counted.input_tokens in (7, 8, None)
        ignore_eos = bool(answer("chat" if endpoint == "chat" else "completions", _hello(), ignore_eos=True))
    return Capabilities(token_ids, ignore_eos, kind.returns_token_ids, tuple(kind.routes))


def _described(running: Running, launch: Launch) -> ServerFacts:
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
    return facts
