"""Runs the real scheduler on a simulated device and clock, with and without a target for a step's time.

    python engine/tests/simulate_streams.py

The devices are cost models, shaped unlike the one that the scheduler fits. Nothing here is a measurement.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from fake_worker import FULL, fake_engine

from paceline.engine import TARGET_STEP_MS, choose_efficient_tokens
from paceline.messages import Request
from paceline.step import KVCacheConfig, Limits, ModelRunnerOutput

GRAPH_TOKENS = 2048
GPU_LIMITS = Limits(1024, 8192, max_model_len=32768, block_size=64, queue_depth=2)


@dataclass(frozen=True)
class Device:
    """Times are in seconds. The defaults are Llama 8B's on an H100."""

    weights: float = 4.0e-3  # to read them all, which overlaps with the arithmetic
    fixed: float = 1.0e-3
    token: float = 21.3e-6
    prefill_key: float = 1.04e-9
    decode_key: float = 43e-9
    active_share: float = 1.0  # of the experts, for one token
    eager_launch: float = 12e-3  # the host's time for a step outside a CUDA graph
    noise: float = 0.02
    hold_ups: float = 0.0  # the share of steps that take five times as long

    def seconds(self, step):
        query_lens, seq_lens, tokens = step.query_lens, step.seq_lens, int(step.query_lens.sum())
        # A GEMM runs tiles of 128 by 256 in waves of 132. These are the 8B shape's widths and shares of work.
        rows, gemms = math.ceil(tokens / 128), [(16, 0.35), (24, 0.11), (112, 0.54)]
        padded = sum(share * 128 * 132 * math.ceil(rows * width / 132) / width for width, share in gemms)
        arithmetic = self.token * (padded if tokens > 512 else tokens)
        reading = self.weights * (1 - (1 - self.active_share) ** tokens)
        overlap = 3 if self.active_share == 1 else 1  # at worst, an MoE layer reads and computes in turn
        prefills = query_lens > 1
        attention = self.prefill_key * (query_lens * prefills) @ (seq_lens - query_lens / 2)
        attention += self.decode_key * seq_lens[~prefills].sum()
        return self.fixed + (reading**overlap + arithmetic**overlap) ** (1 / overlap) + attention


DEVICES = {
    "8B": Device(),
    "30B-A3B": Device(weights=19e-3, token=10e-6, prefill_key=1.56e-9, decode_key=32e-9, active_share=1 / 16),
}


class SimulatedWorker:
    """Runs steps in order, behind the host. Waiting for one moves the host's clock to its end."""

    def __init__(self, device, seed):
        self.device, self.now, self.steps = device, 0.0, []
        self._free_at, self._rng = 0.0, random.Random(seed)

    def forward(self, step):
        seconds = self.device.seconds(step) * self._rng.lognormvariate(0, self.device.noise)
        seconds *= 5 if self._rng.random() < self.device.hold_ups else 1
        ends_at = max(self._free_at, self.now) + seconds
        self.now += self.device.eager_launch if step.query_lens.sum() > GRAPH_TOKENS else 0.3e-3
        self._free_at = max(ends_at, self.now)
        self.steps.append(step)

    def sample(self, masks):
        ends_at, counts = self._free_at, self.steps[-1].samples.astype(np.int32)

        def wait():
            self.now = max(self.now, ends_at)
            return ModelRunnerOutput(counts, np.zeros(counts.sum(), np.int32))

        return wait


class Simulation:
    def __init__(self, device=Device(), target_step_ms=TARGET_STEP_MS, limits=GPU_LIMITS, seed=0):
        self.worker = worker = SimulatedWorker(device, seed)
        self._engine = fake_engine(
            limits,
            KVCacheConfig(7000, (FULL,)),
            worker=lambda *_: worker,
            clock=lambda: worker.now,
            enable_prefix_caching=False,
            target_step_ms=target_step_ms,
            efficient_tokens=choose_efficient_tokens("cuda", device.active_share, limits),
        )

    def run(self, lengths, concurrency=math.inf, inject=None):
        """Serve (input, output) lengths, and after 0.3 s any prompt of `inject` tokens. Return figures."""
        engine, worker, started_at = self._engine, self.worker, self.worker.now
        coming, times, injected_at = list(enumerate(lengths))[::-1], defaultdict(list), None
        while coming or engine.busy:
            while coming and len(engine.request_ids) < concurrency:
                request_id, (input_len, output_len) = coming.pop()
                engine.add(Request(request_id, [0] * input_len, output_len))
            if inject and injected_at is None and worker.now > started_at + 0.3:
                engine.add(Request(len(lengths), [0] * inject, 1))
                injected_at = worker.now
            for request_id in engine.step().ids:
                times[request_id].append(worker.now)
        gaps = np.concatenate([np.diff(each) for each in times.values()]) * 1000
        figures = {"seconds": worker.now - started_at}
        if len(gaps):
            figures["max_itl_ms"], figures["p99_itl_ms"] = gaps.max(), np.percentile(gaps, 99)
            tpots = [np.diff(each).mean() for each in times.values() if len(each) > 1]
            figures["median_tpot_ms"] = np.median(tpots) * 1000
        if inject:
            figures["injected_ttft_s"] = times[len(lengths)][0] - injected_at
        return figures


def chat_lengths(count):
    lengths = np.random.default_rng(0).lognormal((4.8, 4.9), (1.2, 1.0), (count, 2))
    return lengths.clip(4, 1024).astype(int).tolist()


WORKLOADS = {
    "ctx30k": dict(lengths=[(30000, 1)]),
    "stall": dict(lengths=[(128, 1024)] * 8, inject=30000),
    "c32": dict(lengths=[(1024, 256)] * 96, concurrency=32),
    "chat": dict(lengths=chat_lengths(1000)),
    "prefill": dict(lengths=[(512, 16)] * 500),
    "long": dict(lengths=[(8192, 128)] * 16, concurrency=8),
}

if __name__ == "__main__":
    for device_name, device in DEVICES.items():
        for name, workload in WORKLOADS.items():
            for target in (0, TARGET_STEP_MS):
                figures = Simulation(device, target).run(**workload)
                text = "  ".join(f"{key} {value:.3f}" for key, value in figures.items())
                print(f"{device_name:8} {name:8} target {target:2}  {text}")
