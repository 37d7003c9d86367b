"""What a server uses and counts while a pass is timed."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from statistics import fmean

import psutil

from paceline_bench.engines.counters import read_counters
from paceline_bench.engines.running import Running

SAMPLE_S = 0.5


class Monitor:
    def __init__(self, running: Running) -> None:
        self.running, self.gpus = running, running.gpus
        self.tree: list[psutil.Process] = []
        # A container's processes are not in the tree.
        if not any(process.command.cleanup for process in running.processes):
            for process in running.processes:
                with contextlib.suppress(psutil.Error):
                    self.tree += psutil.Process(process.supervisor.pid).children(recursive=True)
        self.earlier_compiles = running.count_compiles()
        self.counts: list[dict[str, float]] = []
        self.samples: list[tuple[float, float, float]] = []
        self.seconds = self.joules = self.other_cpu_s = 0.0
        self.stopped = threading.Event()

    def timing(self, on: bool) -> None:
        """Counters are summed over every stretch between a start and a stop."""
        if on:
            self._count()
        sign = -1 if on else 1
        memory, server_cpu_s = self._tree_use()
        machine = psutil.cpu_times()
        self.seconds += sign * time.monotonic()
        self.joules += sign * sum(gpu.joules() for gpu in self.gpus)
        self.other_cpu_s += sign * (machine.user + machine.nice + machine.system - server_cpu_s)
        if on:
            self.stopped = threading.Event()
            threading.Thread(target=self._watch, args=[self.stopped], daemon=True).start()
        else:
            self.stopped.set()
            self._sample(memory)
            self._count()

    def _count(self) -> None:
        self.counts.append(read_counters(self.running.server) if self.running.kind.counts else {})

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(SAMPLE_S):
            self._sample(self._tree_use()[0])

    def _sample(self, memory: float) -> None:
        busy = fmean(gpu.utilization() for gpu in self.gpus) if self.gpus else math.nan
        self.samples.append((memory, sum(gpu.used_mib() for gpu in self.gpus), busy))

    def _tree_use(self) -> tuple[float, float]:
        memory = cpu_s = 0.0
        for process in self.tree:
            with contextlib.suppress(psutil.Error):
                memory += process.memory_info().rss / 2**20
                cpu_s += sum(process.cpu_times()[:2])
        return memory, cpu_s

    def figures(self) -> dict[str, float]:
        memory, gpu_memory, busy = zip(*self.samples, strict=True)
        figures = {"peak_memory_mib": max(memory)} if self.tree else {}
        if self.gpus:
            figures |= {"peak_gpu_memory_mib": max(gpu_memory), "gpu_utilization": fmean(busy)}
            # The energy counter moves about ten times a second.
            figures |= {"energy_j": self.joules} if self.seconds >= 1 else {}
        for name in self.counts[0]:
            readings = [counts.get(name, math.nan) for counts in self.counts]
            if readings == sorted(readings):  # A counter that fell was restarted.
                figures[name] = sum(readings[1::2]) - sum(readings[::2])
        return {name: value for name, value in figures.items() if not math.isnan(value)}

    def notes(self, client_cores: float) -> Iterator[str]:
        others = self.other_cpu_s / self.seconds - client_cores
        if self.tree and self.seconds >= 1 and others > max(0.5, (psutil.cpu_count() or 1) / 4):
            yield f"The machine was busy: other programs used about {others:.0f} of its cores."
        if self.running.count_compiles() > self.earlier_compiles:
            yield "The server compiled a kernel while it was timed, and was slower for it. Raise warmup."
