"""One model on one device: load it, size its cache, and run the scheduler's plans."""

import logging
import time
from pathlib import Path

import torch

from paceline.config import ConfigError, EngineConfig
from paceline.models.finder import find_family
from paceline.plan import CacheLayout, PendingResult, Plan
from paceline.weights.checkpoint import open_checkpoint
from paceline.weights.model_config import read_model_config
from paceline.weights.source import Source
from paceline.worker.body import Body
from paceline.worker.defaults import choose_device, choose_dtype, choose_limits
from paceline.worker.device_rows import DeviceRows
from paceline.worker.graphs import MOST_GRAPH_TOKENS, GraphRecorder
from paceline.worker.kv_cache import KvCache
from paceline.worker.tail import Tail
from paceline_kernels.attention_jobs import JobPlanner
from paceline_kernels.launch import compile_in_background
from paceline_kernels.tiles import ROW_BUCKETS, attention_tiles

log = logging.getLogger("paceline")

CPU_CACHE_BYTES = 4 << 30
DRIVER_GRAPH_BYTES = 256 << 20
EXTRAS_BYTES = 2 << 30  # always left free, for steps that edit logits or report log-probabilities


class Runner:
    @torch.inference_mode()
    def __init__(self, config: EngineConfig) -> None:
        self._config, self._clock = config, time.perf_counter()
        self._profile: torch.profiler.profile | None = None
        model_config = read_model_config(config)
        family = find_family(model_config)
        self.vocab_size: int = model_config.vocab_size
        self.device = device = choose_device(config)
        self.dtype = dtype = choose_dtype(config, model_config, device)
        self.limits = limits = choose_limits(config, model_config, device)
        on_gpu = device.type == "cuda"
        self.depth = config.queue_depth or (2 if on_gpu else 1)
        free_at_start = torch.cuda.mem_get_info()[0] if on_gpu else 0
        self._note("opened the config and the device")

        checkpoint = open_checkpoint(config)
        model = family(model_config, Source(checkpoint, config, device, dtype), limits.context)
        cache = KvCache(model.attentions, limits.block_size, dtype, device)
        cache.allocate(0)
        heads, spec = model.attentions[0].heads, model.attentions[0].spec
        tiles = attention_tiles(spec.head_size, dtype.itemsize, config.batch_invariant)
        planner = JobPlanner(spec.kv_heads, heads // spec.kv_heads, *tiles)
        hidden = torch.zeros(limits.rows, model_config.hidden_size, dtype=dtype, device=device)
        self._rows = DeviceRows(limits, len(cache.windows), device)
        self._body = Body(model, self._rows, planner, limits, self.depth, hidden)
        self._tail = Tail(model, self._rows, self._body.inputs, hidden)
        if on_gpu:
            self._compile()  # while the weights are still arriving
            self._note("compiled the kernels")
        checkpoint.close()
        self._note("loaded the weights")

        room = self._gpu_room(free_at_start) if on_gpu else CPU_CACHE_BYTES
        useful = limits.rows * len(cache.windows) * -(-limits.context // limits.block_size)
        fitting = (config.kv_cache_memory_bytes or room) // cache.block_bytes - 1
        blocks = config.num_gpu_blocks_override or (fitting if on_gpu else min(fitting, useful))
        if blocks < len(cache.windows):
            raise ConfigError(
                "no memory is left for the KV cache; raise gpu_memory_utilization or kv_cache_memory_bytes"
            )
        cache.allocate(blocks)
        self.layout = CacheLayout(blocks, cache.windows)
        self._note("allocated the cache")
        if on_gpu and not config.enforce_eager:
            self.record_graphs(GraphRecorder())

    def record_graphs(self, recorder: GraphRecorder) -> None:
        self._body.record_graphs(recorder)
        self._tail.record_graphs(recorder)
        self._note("recorded the graphs")

    @torch.inference_mode()
    def forward(self, plan: Plan) -> None:
        self._rows.apply(plan)
        for admission in plan.admissions:
            self._tail.admit(admission)
        self._step = plan, self._body.run(plan)

    @torch.inference_mode()
    def sample(self) -> PendingResult:
        return self._tail.run(*self._step)

    def start_profile(self) -> None:
        if self._profile:
            raise RuntimeError("a profile is already running")
        self._profile = torch.profiler.profile()
        self._profile.start()

    def stop_profile(self, path: Path) -> None:
        profile, self._profile = self._profile, None
        if not profile:
            raise RuntimeError("no profile is running")
        profile.stop()
        profile.export_chrome_trace(str(path))

    def _compile(self) -> None:
        """A product's tile changes only from one bucket of rows to the next, so these cover every step."""
        with compile_in_background():
            for tokens in sorted({min(size, self.limits.step_tokens) for size in ROW_BUCKETS}):
                self._body.rehearse(tokens)
                self._tail.rehearse(min(tokens, self.limits.rows))

    def _gpu_room(self, free_at_start: int) -> int:
        """Bytes for the cache: our share of the GPU, less the weights and what the largest step needs."""
        torch.cuda.empty_cache()
        settled = torch.cuda.memory_reserved()
        self._body.rehearse(self.limits.step_tokens)
        self._tail.rehearse(self.limits.rows)
        working = torch.cuda.memory_reserved() - settled
        graphs = 0.0
        if not self._config.enforce_eager:  # they work in memory of their own
            logits = self.limits.rows * self.vocab_size * self.dtype.itemsize
            graphs = (
                working * min(MOST_GRAPH_TOKENS / self.limits.step_tokens, 1) + logits + DRIVER_GRAPH_BYTES
            )
        free, total = torch.cuda.mem_get_info()
        share = total * self._config.gpu_memory_utilization - (free_at_start - free)
        return int(min(share, free - EXTRAS_BYTES) - graphs)

    def _note(self, done: str) -> None:
        log.info("%s at %.1f s", done, time.perf_counter() - self._clock)
