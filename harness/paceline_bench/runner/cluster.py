"""Spreads a run over a Ray cluster. Each share of the cases runs on one node, and sends its files back."""

import os
import socket
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from paceline_bench.engines.command import gpus_needed
from paceline_bench.errors import BadInput
from paceline_bench.results.records import Record, write_whole
from paceline_bench.results.rows import Hardware, Manifest
from paceline_bench.runner.manifest import other_code_notes
from paceline_bench.runner.measure import Measurer, Pass, failed
from paceline_bench.runner.provenance import hardware
from paceline_bench.runner.terminal import progress_bar
from paceline_bench.suite.cells import Cell, Launch
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.secrets import find_secrets

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise BadInput("--ray needs an extra: pip install 'paceline[ray]'") from None

STOP_S = 30


@dataclass(frozen=True)
class Slot:
    """The part of a node that one server at a time has to itself."""

    node_id: str
    address: str
    cpus: float
    gpus: int

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        here = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        task = ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_retries=0, max_calls=0)(function)
        return task.options(scheduling_strategy=here).remote(*args)


def slots_of(nodes: list[dict[str, Any]], launches: list[Launch]) -> list[Slot]:
    """GPUs in groups that fit the largest server, with an equal part of the cores; else whole nodes."""
    living = sorted((node for node in nodes if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    engines = [launch.engine for launch in launches]
    needs_node = any(each.parts or each.port or "CUDA_VISIBLE_DEVICES" in each.env for each in engines)
    slots = []
    for node in [node for node in living if node["Resources"].get("GPU")] or living:
        cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        count = 1 if needs_node else max(1, gpus // max(map(gpus_needed, launches)))
        if cpus:
            slots += [Slot(node["NodeID"], node["NodeManagerAddress"], cpus // count, gpus // count)] * count
    return slots


class Cluster:
    def __init__(self, address: str, cells: list[Cell], say: Callable[[str], None]) -> None:
        for cell in cells:
            if cell.launch.engine.url:
                raise BadInput(f"--ray: {cell.launch.name} has a url, which every node would load at once")
        _connect(address)
        slots = slots_of(ray.nodes(), [cell.launch for cell in cells])
        asked = {slot: slot.call(hardware) for slot in dict.fromkeys(slots)}
        found: dict[Slot, Hardware] = {}
        for slot, answer in asked.items():
            try:
                found[slot] = ray.get(answer)
            except (ray.exceptions.RayError, ImportError) as error:
                say(f"node {slot.address} is left out: {_last_line(error)}")
        if not (answered := [slot for slot in slots if slot in found]):
            raise BadInput(f"--ray {address}: no node has CPUs to give and can run the harness")
        # A run has one description of its hardware, against which its rows are read.
        alike = [[slot for slot in answered if found[slot].is_like(each)] for each in found.values()]
        self.slots = max(alike, key=len)
        self.hardware = found[self.slots[0]]
        for slot in found.keys() - self.slots:
            say(f"node {slot.address} is left out: its hardware differs from most nodes'")

    def records(
        self, suite: Suite, manifest: Manifest, starts: list[list[Pass]], folder: Path, secrets: list[str]
    ) -> Generator[Record, None, None]:
        cases = list(dict.fromkeys(cell.info.case for passes in starts for cell, _ in passes))
        shares: dict[Any, tuple[Slot, dict[tuple[str, int], Pass]]] = {}
        try:
            for number, slot in enumerate(self.slots[: len(cases)]):
                own = set(cases[number :: len(self.slots)])
                share = [[each for each in passes if each[0].info.case in own] for passes in starts]
                owed = {(cell.info.id, repeat): (cell, repeat) for passes in share for cell, repeat in passes}
                shares[slot.call(_run_share, suite, manifest, share, secrets)] = slot, owed
            while shares:
                (stream,), _ = ray.wait(list(shares))
                slot, owed = shares[stream]
                try:
                    record, files = ray.get(next(stream))
                except (StopIteration, ray.exceptions.RayError) as ending:
                    del shares[stream]
                    problem = f"The node {slot.address} gave no result: {_last_line(ending)}"
                    for cell, repeat in owed.values():
                        record = failed(cell, repeat, problem)
                        record.info.server.node = slot.address
                        yield record
                    continue
                for name, contents in files.items():
                    write_whole(folder / name, contents)
                if record:
                    del owed[record.info.cell.id, record.info.repeat]
                    record.info.server.node = slot.address
                    yield record
        finally:
            # Interrupted, a task stops its server as Ctrl-C would.
            for stream in shares:
                ray.cancel(stream)
            for stream in shares:
                with suppress(ray.exceptions.RayError):
                    ray.get(stream.completed(), timeout=STOP_S)


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:  # Ray itself would keep trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise BadInput(f"--ray {address} should be the HOST:PORT of a cluster's head: {error}") from None
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray would kill a supervisor outright when the run is killed, and so leave its server running.
    gently = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}
    try:
        ray.init(
            address, runtime_env=gently, log_to_driver=False, logging_level="ERROR", ignore_reinit_error=True
        )
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise BadInput(f"--ray {address}: {error}") from None


def _last_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1]


def _run_share(
    suite: Suite, manifest: Manifest, starts: list[list[Pass]], secrets: list[str]
) -> Generator[tuple[Record | None, dict[Path, bytes]], None, None]:
    """On a node. Each record comes with the logs and samples that have changed since the last."""
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folder, sizes = Path(scratch), dict[Path, int]()
        (folder / "run.json").write_text(manifest.model_dump_json())

        def changed() -> dict[Path, bytes]:
            grown = [path for path in folder.glob("*/*") if path.stat().st_size != sizes.get(path)]
            files = {path.relative_to(folder): path.read_bytes() for path in grown}
            sizes.update({folder / name: len(contents) for name, contents in files.items()})
            return files

        unseen, notes = progress_bar(Console(quiet=True)), other_code_notes(manifest.run)
        measurer = Measurer(suite, folder, manifest.run.prompt_seed, find_secrets() + secrets, unseen, notes)
        with closing(measurer.records(starts)) as records:
            for record in records:
                yield record, changed()
        yield None, changed()
