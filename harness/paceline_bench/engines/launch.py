"""Starts an engine, or finds it at its URL, and waits until it has really generated."""

import contextlib
import re
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from paceline_bench.checkpoints.locate import weights_path, write_if_random
from paceline_bench.engines.command import HOST, build_command, gpus_needed, is_told_its_port
from paceline_bench.engines.kind import find_kind
from paceline_bench.engines.probes import described, find_capabilities, wait_until_ready
from paceline_bench.engines.process import ServerProcess, free_ports
from paceline_bench.engines.running import Running
from paceline_bench.engines.server import Server
from paceline_bench.results.records import ServerFacts, file_stem
from paceline_bench.suite.cells import Launch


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
                wait_until_ready(member, launches[name], route, running.death)
                member.server.facts.ready_s = (
                    None if launch.engine.url else round(time.monotonic() - began, 3)
                )
                member.server.facts = described(member, launches[name])
        server = running.server
        server.capabilities = find_capabilities(server, running.kind, endpoint)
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
