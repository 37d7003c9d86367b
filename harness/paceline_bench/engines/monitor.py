"""Measures what a server uses while a pass is timed: memory, GPUs, energy and its own counters."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import NamedTuple

import psutil

from paceline_bench.engines.counters import read_counters
from paceline_bench.engines.gauges import GaugeSampler, gauges_from_metrics
from paceline_bench.engines.running import RunningServer
from paceline_bench.results.records import Timeline, Window
from paceline_bench.results.remarks import KERNEL_COMPILED, MACHINE_BUSY, Remark

SAMPLE_S = 0.5
CPU_TICK_ERROR_S = 0.04
"""The kernel counts CPU time in ticks, so the difference of two readings can be off by this much."""
MIN_COMPILER_CPU_S = 0.1
MIN_ENERGY_S = 1
"""A GPU's energy counter advances only about ten times a second."""


class Sample(NamedTuple):
    memory_mib: float
    gpu_memory_mib: float
    gpu_utilization: float


class Totals(NamedTuple):
    """Readings that only grow. The difference of two is what was used between them."""

    seconds: float
    joules: float
    busy_cpu_s: float
    """Of every program, on the cores that we may use."""
    own_cpu_s: float
    """Of the server and the harness's main process."""
    counters: dict[str, float]
    ended_children_cpu_s: dict[int, float] = {}
    """For each process of the server, by id, what the programs that it ran to their end have used."""


class Monitor:
    """Watches one pass, which may have several timed stretches, as a latency test's batches are.

    With a steady `window`, its figures cover only that. Its timeline always covers the whole pass.
    """

    def __init__(
        self, running: RunningServer, sample_server_s: float | None = None, window: Window | None = None
    ) -> None:
        self.running, self.gpus, self.window = running, running.gpus, window
        self.gauges: GaugeSampler | None = None
        read_gauges = running.kind.read_gauges or (
            gauges_from_metrics("vllm") if running.kind.counts else None
        )
        if read_gauges and sample_server_s:
            self.gauges = GaugeSampler(partial(read_gauges, running.server), sample_server_s)
        self.tree: list[psutil.Process] = []
        self.earlier_compiles = running.count_compiles()
        self.starts: list[Totals] = []
        self.stops: list[Totals] = []
        self.samples: list[Sample] = []
        self.stopped = threading.Event()

    def timing(self, on: bool) -> None:
        """Start or stop a timed stretch."""
        if on:
            self.starts.append(self._read_start())
            self.stopped = threading.Event()
            self.watcher = threading.Thread(target=self._watch, daemon=True)
            self.watcher.start()
            if self.gauges:
                self.gauges.start()
        else:
            self.stopped.set()
            if self.gauges:
                self.gauges.stop()
            self.watcher.join()

    def _watch(self) -> None:
        """Take samples until the stretch or its window ends, and then the last readings."""
        began = time.monotonic()
        if self.window and self.window.from_s and not self.stopped.wait(self.window.from_s):
            self.starts[-1] = self._read_start()
        end = began + self.window.to_s if self.window else math.inf
        while (left := end - time.monotonic()) > 0 and not self.stopped.wait(min(SAMPLE_S, left)):
            if left > SAMPLE_S:
                self._sample()
        totals = self._read_totals()
        self.stops.append(totals._replace(counters=self._read_counters()))
        self._sample()

    def timeline(self) -> Timeline | None:
        return self.gauges.timeline() if self.gauges else None

    def _read_start(self) -> Totals:
        counters = self._read_counters()
        return self._read_totals()._replace(counters=counters)

    def _read_counters(self) -> dict[str, float]:
        return read_counters(self.running.server) if self.running.kind.counts else {}

    def _read_totals(self) -> Totals:
        # A container's processes are not our descendants, so their CPU time and memory are unknown.
        if not any(process.command.container for process in self.running.processes):
            self.tree = [member for process in self.running.processes for member in process.tree()]
        own_cpu_s, children = time.process_time(), {}
        for process in self.tree:
            with contextlib.suppress(psutil.Error):
                used = process.cpu_times()
                children[process.pid] = used.children_user + used.children_system
                own_cpu_s += used.user + used.system + children[process.pid]
        return Totals(
            seconds=time.monotonic(),
            joules=sum(gpu.joules() for gpu in self.gpus),
            busy_cpu_s=sum(_busy_seconds_by_core()),
            own_cpu_s=own_cpu_s,
            counters={},
            ended_children_cpu_s=children,
        )

    def _sample(self) -> None:
        memory = 0.0
        for process in self.tree:
            with contextlib.suppress(psutil.Error):
                memory += process.memory_info().rss / 2**20
        utilization = fmean(gpu.utilization() for gpu in self.gpus) if self.gpus else math.nan
        self.samples.append(Sample(memory, sum(gpu.used_mib() for gpu in self.gpus), utilization))

    def _used(self) -> Totals:
        """Return the sums over all timed stretches."""
        stretches = list(zip(self.starts, self.stops, strict=True))
        counters = {}
        for name in self.starts[0].counters:
            readings = [totals.counters.get(name, math.nan) for stretch in stretches for totals in stretch]
            if readings == sorted(readings):  # A counter that fell has been reset.
                counters[name] = sum(readings[1::2]) - sum(readings[::2])
        return Totals(
            seconds=sum(stop.seconds - start.seconds for start, stop in stretches),
            joules=sum(stop.joules - start.joules for start, stop in stretches),
            busy_cpu_s=sum(stop.busy_cpu_s - start.busy_cpu_s for start, stop in stretches),
            own_cpu_s=sum(stop.own_cpu_s - start.own_cpu_s for start, stop in stretches),
            counters=counters,
        )

    def figures(self) -> dict[str, float]:
        """Return the metrics that could be measured."""
        used, figures = self._used(), {}
        if self.tree:
            figures["peak_memory_mib"] = max(sample.memory_mib for sample in self.samples)
        if self.gpus:
            figures["peak_gpu_memory_mib"] = max(sample.gpu_memory_mib for sample in self.samples)
            figures["gpu_utilization"] = fmean(sample.gpu_utilization for sample in self.samples)
            if used.seconds >= MIN_ENERGY_S:
                figures["energy_j"] = used.joules
        return {name: value for name, value in (figures | used.counters).items() if not math.isnan(value)}

    def notes(self, client_cores: float) -> Iterator[Remark]:
        """Yield what disturbed the pass. `client_cores` is what the load client used, on average."""
        used = self._used()
        others_s = used.busy_cpu_s - used.own_cpu_s - client_cores * used.seconds
        num_cores = len(_busy_seconds_by_core())
        # A server that uses every core waits at each barrier for the thread that another program displaced.
        nearly_full = used.busy_cpu_s >= 0.75 * num_cores * used.seconds
        tolerated_cores = 0.2 if nearly_full else max(0.5, num_cores / 4)
        error_s = CPU_TICK_ERROR_S * math.sqrt(len(self.stops))
        if self.tree and others_s > tolerated_cores * used.seconds + error_s:
            cores = round(others_s / used.seconds, 1)
            text = f"The machine was busy: other programs used about {cores:g} of its cores."
            yield Remark.of(MACHINE_BUSY, text, cores=cores)
        if self.running.count_compiles() > self.earlier_compiles:
            text = "The server compiled a kernel while it was timed, which slowed it down. Raise `warmup`."
            yield Remark.of(KERNEL_COMPILED, text)
        elif (compiler_s := sum(map(_subprocess_cpu_s, self.starts, self.stops))) > MIN_COMPILER_CPU_S:
            text = f"The server ran another program for {compiler_s:.1f} s while it was timed, "
            yield Remark.of(KERNEL_COMPILED, text + "most likely to compile a kernel. Raise `warmup`.")


def _subprocess_cpu_s(start: Totals, stop: Totals) -> float:
    """Return the CPU time of programs that the server ran from start to end between two readings.

    Triton runs ptxas and a C compiler for each new variant of a kernel, and few servers log that.
    """
    before, after = start.ended_children_cpu_s, stop.ended_children_cpu_s
    if before.keys() - after.keys():  # One of its own processes ended, and its whole life is counted.
        return 0
    return sum(after[pid] - before[pid] for pid in before)


def _busy_seconds_by_core() -> list[float]:
    """Return the CPU time spent on each core that we may use, with what a hypervisor took from it."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity") and max(usable := os.sched_getaffinity(0)) < len(cores):
        cores = [cores[index] for index in usable]
    return [core.user + core.nice + core.system + getattr(core, "steal", 0) for core in cores]
