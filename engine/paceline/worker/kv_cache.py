"""One pool of blocks for all layers."""

from collections.abc import Sequence
from typing import Any

import torch

from paceline.config import HOST_BYTES, ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline_kernels.attention.jobs import JobPlanner, latent_planner
from paceline_kernels.ops import runs_triton
from paceline_kernels.tiles import attention_planner


class KvCache:
    """Layers form groups of one size and kind. A block holds some tokens of every layer of one group."""

    def __init__(
        self,
        layers: Sequence[Attention],
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        stored: str = "auto",
    ) -> None:
        kinds: dict[CacheSpec, list[Attention]] = {}
        for layer in layers:
            kinds.setdefault(layer.spec, []).append(layer)
        self._size = min(map(len, kinds.values()))
        self._groups = [
            kind[at : at + self._size] for kind in kinds.values() for at in range(0, len(kind), self._size)
        ]
        spec = layers[0].spec
        self._page = (1 if spec.latent else 2, spec.kv_heads, block_size, spec.head_size)
        self._element_size, self._device = dtype.itemsize, device
        self._dtype = dtype if stored == "auto" else torch.float8_e4m3fn
        if stored != "auto":
            if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
                raise ConfigError(f"kv_cache_dtype {stored} needs an Ada or Hopper GPU, or a later one")
            for layer in layers:
                if layer.cache_scales is None:
                    layer.cache_scales = torch.ones(2, dtype=torch.float32, device=device)
        self.windows = tuple(group[0].spec.window for group in self._groups)
        self.block_bytes = self._size * torch.Size(self._page).numel() * self._dtype.itemsize

    def planner(self, invariant: bool) -> JobPlanner:
        """How attention over this cache divides its work."""
        heads, spec = self._groups[0][0].heads, self._groups[0][0].spec
        if spec.latent:
            gpu: Any = self._device.type == "cuda" and torch.cuda.get_device_properties(self._device)
            return latent_planner(heads, self._element_size, gpu.shared_memory_per_block_optin if gpu else 0)
        sizes = spec.head_size, self._element_size, self._dtype.itemsize
        return attention_planner(heads, spec.kv_heads, *sizes, invariant)

    def allocate(self, blocks: int) -> None:
        """Hand each layer its part of `blocks` blocks and the scratch block."""
        if self._device.type == "cpu" and blocks * self.block_bytes > HOST_BYTES:
            raise ConfigError(
                f"a KV cache of {blocks} blocks does not fit in memory; "
                "lower num_gpu_blocks_override or kv_cache_memory_bytes"
            )
        pool = torch.empty(self._size, blocks + 1, *self._page, dtype=self._dtype, device=self._device)
        if runs_triton(self._device):  # its attention reads whole tiles, so none may hold NaN
            pool.zero_()
        self.pool = pool
        for index, group in enumerate(self._groups):
            for layer, cache in zip(group, pool, strict=False):
                layer.group, layer.cache = index, cache
