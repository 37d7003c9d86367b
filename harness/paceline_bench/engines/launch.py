"""Starts a server, or finds it at its URL, and waits until it has generated a token."""

import contextlib
import re
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from paceline_bench.checkpoints.locate import weights_path, write_if_random
from paceline_bench.engines.command import HOST, build_command, has_known_port, public_launch
from paceline_bench.engines.facts import describe_server
from paceline_bench.engines.gpus import Device
from paceline_bench.engines.kind import find_kind
from paceline_bench.engines.probes import find_capabilities, wait_until_ready
from paceline_bench.engines.process import ServerProcess, free_ports
from paceline_bench.engines.running import RunningServer
from paceline_bench.engines.server import Server
from paceline_bench.engines.support import gpus_needed
from paceline_bench.results.records import ServerFacts, file_stem
from paceline_bench.results.remarks import OWN_WEIGHTS, SYNTHETIC_ACCEPTANCE, Remark
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.secrets import Redactor, short_paths


def base_url(url: str) -> str:
    """Return a server's URL without the route that users often paste with it, such as `/v1`."""
    return re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url, count=1)


@contextlib.contextmanager
def start(
    launch: Launch, endpoint: str, folder: Path, redactor: Redactor | None = None
) -> Iterator[RunningServer]:
    """Yield the server once it answers at `endpoint`, and stop it afterwards.

    Its logs go to `folder/logs`, through `redactor`. If it never answers, `ServerError` is raised.
    """
    redactor = redactor or Redactor()
    # Each process is keyed by the placeholder of its port. The one that takes the requests comes last.
    launches = {f"{name}_port": part for name, part in launch.parts.items()} | {"port": launch}
    members = {name: _not_yet_started(each) for name, each in launches.items()}
    *parts, running = members.values()
    running.parts = parts
    with contextlib.ExitStack() as stack:
        if not launch.engine.url:
            for each in launches.values():
                _write_random_weights(each)
            fixed = {name: each.engine.port for name, each in launches.items()}
            ports = free_ports(dict.fromkeys(launch.port_names) | fixed)
            for name, member in members.items():
                _spawn(member, launches[name], ports | {"port": ports[name]}, folder, redactor, stack)
                # Each process waits for the GPU's memory as it ends, so all must be stopping by then.
                stack.callback(running.request_stop)

        began = time.monotonic()
        for name, member in members.items():
            if member is running or has_known_port(launches[name].engine):
                member_endpoint = endpoint if member is running else "completions"
                wait_until_ready(member, launches[name], member_endpoint, running.exit_message)
                if member.process:
                    member.server.facts.ready_s = round(time.monotonic() - began, 3)

        server = running.server
        server.capabilities = find_capabilities(server, running.kind, endpoint)
        facts = describe_server(running, launch, redactor)
        if running.process:
            _find_gpus(running, list(launches.values()))
            facts.gpus = len(running.gpus)
        facts.parts = {part.server.engine: part.server.facts.command or [] for part in parts}
        server.facts = ServerFacts(**short_paths(facts.model_dump()))
        running.notes += [note for part in parts for note in part.notes]
        if length := facts.synthetic_acceptance_length:
            text = f"Synthetic acceptance: drafts are accepted at a set rate, for {length:g} tokens a step. "
            text += "The output is not the model's, and the speed rests on that rate."
            running.notes.append(Remark.of(SYNTHETIC_ACCEPTANCE, text, length=length))
        yield running


def _not_yet_started(launch: Launch) -> RunningServer:
    engine, public = launch.engine, public_launch(launch).engine
    keys = (
        [engine.api_key.get_secret_value()] if engine.api_key else as_list(engine.args.get("api_key") or [])
    )
    server = Server(
        engine=launch.name,
        url=base_url(engine.url or ""),
        model=weights_path(launch.model),
        served_name=engine.served_name or "",
        api_key=str(keys[0]) if keys else None,
        facts=ServerFacts(
            kind=engine.kind, url=public.url and base_url(public.url), gpus=gpus_needed(launch)
        ),
    )
    running = RunningServer(server, find_kind(engine.kind), engine.args)
    if public.model and engine.model != launch.model:
        name = Path(public.model).name
        running.notes.append(Remark.of(OWN_WEIGHTS, f"It loaded weights of its own: {name}.", weights=name))
    return running


def _write_random_weights(launch: Launch) -> None:
    engine = launch.engine
    if not engine.command or any("{model}" in word for word in engine.command):
        write_if_random(launch.weights)
    if adapters := engine.random_adapters:
        write_if_random(launch.weights, adapters.count, adapters.rank)


def _spawn(
    running: RunningServer,
    launch: Launch,
    ports: dict[str, int],
    folder: Path,
    redactor: Redactor,
    stack: contextlib.ExitStack,
) -> None:
    # A container may leave files there that only root can delete.
    temporary = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
    scratch = Path(stack.enter_context(temporary))
    for name, text in running.kind.files.items():
        (scratch / name).write_text(text)
    command = build_command(launch, scratch=scratch, **ports)
    public = build_command(public_launch(launch), scratch=scratch, **ports)

    facts = running.server.facts
    facts.command, facts.env = public.words, public.env
    # Named by the time, since a cluster's nodes cannot count each other's logs.
    facts.log = f"logs/{file_stem(launch.name)}.{datetime.now():%H%M%S-%f}.log"
    for name in command.unapplied:
        text = f"{name} was not applied: {facts.kind} has no flag for it."
        running.notes.append(Remark.of("setting_not_applied", text, name=name))
    running.server.url = f"http://{HOST}:{ports['port']}"
    running.process = stack.enter_context(ServerProcess(command, folder / facts.log, redactor))


def _find_gpus(running: RunningServer, launches: list[Launch]) -> None:
    """Set `running.gpus`. `launches` are those of its parts, and then its own."""
    in_use: dict[str, Device] = {}
    for member, launch in zip((*running.parts, running), launches, strict=True):
        if member.process and launch.engine.args.get("device") != "cpu":
            in_use |= {gpu.uuid: gpu for gpu in member.process.gpus_in_use(gpus_needed(launch))}
    running.gpus = list(in_use.values())
