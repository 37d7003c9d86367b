"""What every kind of worker has: a device, limits, a checkpoint and a profiler."""

import logging
import time
from abc import ABC, abstractmethod
from pathlib import Path

import torch

from paceline.config import EngineConfig
from paceline.messages import EngineInfo
from paceline.step import CacheLayout, Limits, PendingResult, SchedulerOutput
from paceline.weights.checkpoint import open_checkpoint
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline.worker.defaults import choose_context, choose_device, choose_dtype, choose_limits
from paceline_kernels.tiles import ROW_BUCKETS

log = logging.getLogger("paceline")


class Worker(ABC):
    layout: CacheLayout
    reuses_prefixes = True

    def __init__(self, config: EngineConfig, model: ModelConfig, longest: int, usual: int | None) -> None:
        """The model takes `longest` tokens, but is given no more than `usual` unless the config says so."""
        self._config, self._clock = config, time.perf_counter()
        self._profile: torch.profiler.profile | None = None
        self.device = device = choose_device(config)
        self.dtype = choose_dtype(config, model, device)
        self.limits = self._choose_limits(choose_context(config, longest, usual))
        self.depth = config.queue_depth or max(
            config.pipeline_parallel_size, 2 if device.type == "cuda" else 1
        )
        dtype = str(self.dtype).removeprefix("torch.")
        method = (getattr(model, "quantization_config", None) or {}).get("quant_method", config.quantization)
        vocab_size = model.get_text_config().vocab_size
        self.info = EngineInfo(device.type, dtype, vocab_size, self.limits.context, 0, method)

    @abstractmethod
    def forward(self, plan: SchedulerOutput) -> None: ...

    @abstractmethod
    def sample(self) -> PendingResult: ...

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

    def _choose_limits(self, context: int) -> Limits:
        return choose_limits(self._config, context, self.device)

    def _open_source(self) -> Source:
        return Source(open_checkpoint(self._config), self._config, self.device, self.dtype)

    def _rehearsed_sizes(self) -> list[int]:
        """A product's tile changes only from one bucket of rows to the next, so these cover every step."""
        return sorted({min(size, self.limits.step_tokens) for size in ROW_BUCKETS})

    def _note(self, done: str) -> None:
        log.info("%s at %.1f s", done, time.perf_counter() - self._clock)
