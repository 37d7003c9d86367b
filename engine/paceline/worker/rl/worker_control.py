"""`WorkerControl`: the methods that `EngineControl` calls on every worker, between two steps."""

from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from paceline.config import ConfigError, convert_settings
from paceline.messages import MemoryTag
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline.weights.transfer import InitInfo, TransferGroup, UpdateInfo
from paceline.worker.multimodal.encoder_runner import EncoderRunner
from paceline.worker.rl.sleep import CpuSleeper, GpuSleeper
from paceline.worker.rl.weight_updater import WeightUpdater
from paceline_kernels.ops import runs_triton


class WorkerControl:
    def __init__(
        self,
        source: Source,
        model_config: ModelConfig,
        kv_cache: Sequence[Tensor] = (),
        encoder_runner: EncoderRunner | None = None,
        rank: int = 0,
    ) -> None:
        self._config, self._kv_cache, self._encoder_runner = source.config, list(kv_cache), encoder_runner
        self._device, self._rank = source.device, rank
        self._updater = WeightUpdater(source.config, model_config, source.checkpoint, source.device)
        on_gpu = source.device.type == "cuda"
        self._sleeper = GpuSleeper(source.placement, source.device) if on_gpu else CpuSleeper()
        self._is_kv_cache_awake = True
        self._trainer: TransferGroup | None = None
        self._last_update_info = UpdateInfo()

    def sleep(self, level: int) -> None:
        discarded = self._updater.discard() if level == 2 else []
        self._clear_encoder_cache()
        self._is_kv_cache_awake = False
        self._sleeper.sleep(self._kv_cache, discarded)

    def wake_up(self, tag: MemoryTag) -> None:
        self._sleeper.wake_up(tag, self._kv_cache)
        self._is_kv_cache_awake |= tag == "kv_cache"

    def has_whole_weights(self) -> bool:
        return self._updater.is_whole

    def start_update(self) -> None:
        self._updater.start()
        self._clear_encoder_cache()
        if self._is_kv_cache_awake and runs_triton(self._device):
            for pool in self._kv_cache:
                pool.zero_()  # weights that had diverged may have left NaN, which would outlive them

    def load_checkpoint(self, path: str | None) -> None:
        self._updater.load_checkpoint(path)

    def load_tensor(self, name: str, tensor: Tensor | bytes) -> None:
        """From another process the tensor comes as a safetensors file."""
        if isinstance(tensor, bytes):
            (tensor,) = safetensors.torch.load(tensor).values()
        self._updater.load_tensor(name, tensor)

    def receive_tensors(self, update_info: dict[str, Any]) -> None:
        """With no names, the trainer sends the same tensors as the last time."""
        if not self._trainer:
            raise ConfigError("no trainer is connected, so init_weight_transfer_engine comes first")
        info = convert_settings(update_info, UpdateInfo, "update_info")
        self._last_update_info = info = info if info.names else self._last_update_info
        tensors = self._trainer.receive(info)
        try:
            try:
                for name, tensor in tensors:
                    self._updater.load_tensor(name, tensor)
            finally:
                for _ in tensors:  # after a bad tensor, the trainer still waits to send the rest
                    pass
        except ConnectionError:
            self.leave_trainer()
            raise

    def finish_update(self) -> None:
        self._updater.finish()

    def end_update(self) -> None:
        self._updater.end()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the caller may now change its tensors, on any stream

    def join_trainer(self, init_info: dict[str, Any]) -> None:
        info = convert_settings(self._config.weight_transfer_config | init_info, InitInfo, "init_info")
        self.leave_trainer()
        self._trainer = TransferGroup.join(info, info.rank_offset + self._rank, self._device)

    def leave_trainer(self) -> None:
        trainer, self._trainer, self._last_update_info = self._trainer, None, UpdateInfo()
        if trainer:
            trainer.close()

    def _clear_encoder_cache(self) -> None:
        if self._encoder_runner:
            self._encoder_runner.clear_cache()
