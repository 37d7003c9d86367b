"""Spreads a run over a Ray cluster. Each shard of the cases runs on one node, and sends its files back."""

import os
import socket
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from paceline_bench.engines.support import gpus_needed
from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import write_whole
from paceline_bench.results.records import Record
from paceline_bench.results.remarks import Remark
from paceline_bench.results.rows import Hardware, Manifest, write_manifest
from paceline_bench.runner.cells import Cell, tests_by_name
from paceline_bench.runner.data_files import require_same_data
from paceline_bench.runner.manifest import other_code_notes
from paceline_bench.runner.measure import Measurer, Pass, failed
from paceline_bench.runner.progress import progress_bar
from paceline_bench.runner.provenance import hardware
from paceline_bench.runner.resume import CaseReruns, PassId, PassResult
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Suite

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise BadInput("--ray needs an extra: pip install 'paceline[ray]'") from None

STOP_TIMEOUT_S = 30


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs of a node that one server at a time has to itself."""

    node_id: str
    address: str
    cpus: float
    gpus: int

    def submit(self, function: Callable[..., Any], *args: Any) -> Any:
        """Start `function` as a Ray task that holds this slot's resources."""
        on_this_node = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
        task = ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_retries=0, max_calls=0)(function)
        return task.options(scheduling_strategy=on_this_node).remote(*args)


@dataclass
class Shard:
    """The passes that were given to one slot and have not come back yet."""

    slot: Slot
    pending: dict[PassId, Pass]


def slots_of(nodes: list[dict[str, Any]], launches: list[Launch]) -> list[Slot]:
    """Divide each node's GPUs into groups that fit the largest server, each with its part of the cores.

    A slot is a whole node if the cluster has no GPUs, or if two servers could collide on one node.
    """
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
    """The slots of a Ray cluster that have its most common hardware."""

    def __init__(self, address: str, cells: list[Cell], say: Callable[[str], None]) -> None:
        for cell in cells:
            if cell.launch.engine.url:
                raise BadInput(f"--ray: {cell.launch.name} has a url, which every node would load at once")
        _connect(address)
        slots = slots_of(ray.nodes(), [cell.launch for cell in cells])
        tasks = {slot: slot.submit(hardware) for slot in dict.fromkeys(slots)}
        hardware_of: dict[Slot, Hardware] = {}
        for slot, task in tasks.items():
            try:
                hardware_of[slot] = ray.get(task)
            except (ray.exceptions.RayError, ImportError) as error:
                say(f"node {slot.address} is left out: {_last_line(error)}")
        if not (usable := [slot for slot in slots if slot in hardware_of]):
            raise BadInput(f"--ray {address}: no node has free CPUs and can run the harness")
        # A run stores one description of its hardware, which must hold for all of its rows.
        groups = [[slot for slot in usable if hardware_of[slot].is_like(it)] for it in hardware_of.values()]
        self.slots = max(groups, key=len)
        self.hardware = hardware_of[self.slots[0]]
        for slot in hardware_of.keys() - self.slots:
            say(f"node {slot.address} is left out: its hardware differs from most nodes'")

    def records(
        self, suite: Suite, manifest: Manifest, starts: list[list[Pass]], finished: set[PassId], folder: Path
    ) -> Generator[Record, None, None]:
        """Run every case that has a pass outside `finished`, and yield the records to store."""
        reruns = CaseReruns(starts, finished)
        with closing(self._results(suite, manifest, reruns.starts, folder)) as results:
            for result in results:
                for record, samples in reruns.add(result):
                    for name, contents in samples.items():
                        write_whole(folder / name, contents)
                    yield record

    def _results(
        self, suite: Suite, manifest: Manifest, starts: list[list[Pass]], folder: Path
    ) -> Generator[PassResult, None, None]:
        """Give each slot a shard of the cases, and yield each pass's result. Logs are stored as they come."""
        cases = list(dict.fromkeys(cell.info.case for passes in starts for cell, _ in passes))
        shards: dict[Any, Shard] = {}
        try:
            for number, slot in enumerate(self.slots[: len(cases)]):
                own_cases = set(cases[number :: len(self.slots)])
                own = [[(cell, n) for cell, n in passes if cell.info.case in own_cases] for passes in starts]
                pending = {(cell.info.id, n): (cell, n) for passes in own for cell, n in passes}
                shards[slot.submit(_run_shard, suite, manifest, own)] = Shard(slot, pending)
            while shards:
                (stream,), _ = ray.wait(list(shards))
                shard = shards[stream]
                try:
                    record, files = ray.get(next(stream))
                except (StopIteration, ray.exceptions.RayError) as ending:
                    del shards[stream]
                    yield from _failures(shard, ending)
                    continue
                samples = {name: contents for name, contents in files.items() if name.parts[0] == "samples"}
                for name in files.keys() - samples.keys():
                    write_whole(folder / name, files[name])
                if record:
                    del shard.pending[record.info.cell.id, record.info.repeat]
                    record.info.server.node = shard.slot.address
                    yield PassResult(record, samples)
        finally:
            # A task that is cancelled stops its server, as it would on Ctrl-C.
            for stream in shards:
                ray.cancel(stream)
            for stream in shards:
                with suppress(ray.exceptions.RayError):
                    ray.get(stream.completed(), timeout=STOP_TIMEOUT_S)


def _failures(shard: Shard, ending: Exception) -> Generator[PassResult, None, None]:
    """Yield a failed result for each pass that a shard's task had not finished when it ended."""
    address = shard.slot.address
    problem = Remark.of("node_lost", f"The node {address} gave no result: {_last_line(ending)}", node=address)
    for cell, repeat in shard.pending.values():
        record = failed(cell, repeat, problem)
        record.info.server.node = address
        yield PassResult(record, samples={})


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:  # Ray itself would keep trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise BadInput(f"--ray {address} should be the HOST:PORT of a cluster's head: {error}") from None
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # When the run is killed, Ray would kill each server's supervisor before it could stop its server.
    runtime_env = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}
    try:
        ray.init(
            address,
            runtime_env=runtime_env,
            log_to_driver=False,
            logging_level="ERROR",
            ignore_reinit_error=True,
        )
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise BadInput(f"--ray {address}: {error}") from None


def _last_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1]


def _run_shard(
    suite: Suite, manifest: Manifest, starts: list[list[Pass]]
) -> Generator[tuple[Record | None, dict[Path, bytes]], None, None]:
    """Run passes on a node. Each record comes with the logs and samples that changed since the last."""
    tests = tests_by_name(cell for passes in starts for cell, _ in passes)
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folder, sizes = Path(scratch), dict[Path, int]()
        write_manifest(folder, manifest)

        def changed_files() -> dict[Path, bytes]:
            grown = [path for path in folder.glob("*/*") if path.stat().st_size != sizes.get(path)]
            files = {path.relative_to(folder): path.read_bytes() for path in grown}
            sizes.update({folder / name: len(contents) for name, contents in files.items()})
            return files

        measurer = Measurer(
            suite=suite,
            folder=folder,
            prompt_seed=manifest.run.prompt_seed,
            progress=progress_bar(Console(quiet=True)),
            notes=other_code_notes(manifest.run),
        )
        with closing(measurer.records(starts)) as records:
            for record in records:
                require_same_data(tests[record.info.cell.test_name], manifest.run.data_digests)
                yield record, changed_files()
        yield None, changed_files()
