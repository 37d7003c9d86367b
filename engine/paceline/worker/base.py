"""What every model runner has: a device, limits, a checkpoint and a profiler."""

import logging
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch

from paceline.config import ConfigError, EngineConfig
from paceline.messages import EngineInfo
from paceline.step import KVCacheConfig, PendingDrafts, PendingOutput, SchedulerOutput, TokenMasks
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import ModelConfig
from paceline.weights.placement import Placement
from paceline.weights.source import Source
from paceline.worker.defaults import (
    choose_device,
    choose_dtype,
    choose_limits,
    choose_num_threads,
    choose_offload_bytes,
)
from paceline.worker.rl.worker_control import WorkerControl
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.tile_table import chosen_sources

log = logging.getLogger("paceline")


def check_tile_sources() -> None:
    """Refuse a mistyped PACELINE_TILES before any weights load."""
    try:
        chosen_sources()
    except ValueError as error:
        raise ConfigError(str(error)) from None


class Worker(ABC):
    """An executor for the engine core, on one device."""

    kv_cache_config: KVCacheConfig
    control: WorkerControl
    supports_prefix_caching = True

    def __init__(self, config: EngineConfig, model_config: ModelConfig, max_model_len: int) -> None:
        self._config, self._started_at = config, time.perf_counter()
        self._profile: torch.profiler.profile | None = None
        check_tile_sources()
        torch.set_num_threads(choose_num_threads())
        self.device = choose_device(config)
        self.dtype = choose_dtype(config, model_config, self.device)
        self.limits = choose_limits(config, max_model_len, self.device)
        self.placement = Placement(config.enable_sleep_mode, choose_offload_bytes(config, self.device))
        quantization_config = getattr(model_config, "quantization_config", None) or {}
        self.info = EngineInfo(
            device=self.device.type,
            dtype=str(self.dtype).removeprefix("torch."),
            vocab_size=model_config.get_text_config().vocab_size,
            max_model_len=max_model_len,
            kv_cache_tokens=0,
            quantization=quantization_config.get("quant_method", config.quantization),
        )

    @abstractmethod
    def forward(self, step: SchedulerOutput) -> PendingDrafts | None: ...

    @abstractmethod
    def sample(self, masks: TokenMasks | None) -> PendingOutput: ...

    def call_workers(self, method: str, *arguments: Any) -> list[Any]:
        with torch.inference_mode():
            return [getattr(self.control, method)(*arguments)]

    def device_bytes(self) -> int:
        return torch.cuda.memory_reserved() + self.placement.mapped_bytes()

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

    def _open_source(self) -> Source:
        checkpoint = open_checkpoint(self._config)
        return Source(checkpoint, self._config, self.device, self.dtype, placement=self.placement)

    def _dummy_run_sizes(self) -> list[int]:
        """Return token counts that between them use every GEMM tile, so that all kernels get compiled."""
        return sorted({min(size, self.limits.max_num_batched_tokens) for size in M_BUCKETS})

    def _log_progress(self, done: str) -> None:
        log.info("%s at %.1f s", done, time.perf_counter() - self._started_at)
