"""The KV cache's memory: one pool of equal blocks, for layers of any kind and shape.

The pool is [columns, blocks, column size]. Layers with the same spec form groups, and a block holds
`block_size` tokens of every layer of one group. A layer's part of a block is its page. Where layers differ in
shape, a column is wide enough for a whole number of any layer's pages, and smaller pages lie side by side.

A hybrid model's pool has one column, so that a block is contiguous and can hold the larger pages of a state.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from paceline.config import ConfigError
from paceline.host import available_memory
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.step import KVCacheGroup
from paceline.worker.recurrent_state import StateLayout
from paceline_kernels.ops import runs_triton
from paceline_kernels.recurrent.state import PAGE_ALIGNMENT

STATE_BLOCKS_WITHOUT_ATTENTION = 32


class BlockTableId(NamedTuple):
    """Which block table a layer reads. It lists the layer's pages: the group's blocks times `stride`."""

    group: int
    stride: int = 1  # pages in one column of a block


class KVCache:
    def __init__(
        self,
        layers: Sequence[Attention],
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        kv_cache_dtype: str = "auto",
        state: StateLayout | None = None,
    ) -> None:
        """Group the layers, and give them a pool with only the scratch block, for dummy runs."""
        self._block_size, self._device, self._state = block_size, device, state
        self._dtype = dtype if kv_cache_dtype == "auto" else torch.float8_e4m3fn
        self._sharing = [layer for layer in layers if layer.kv_sharing_target]
        by_spec: dict[CacheSpec, list[Attention]] = {}
        for layer in layers:
            if not layer.kv_sharing_target:
                by_spec.setdefault(layer.spec, []).append(layer)
        page_sizes = {spec: math.prod(spec.page_shape(block_size)) for spec in by_spec}
        self._column_size = math.lcm(*page_sizes.values())
        # The rarest kind of layer fills one group, and the others are cut into groups of that size.
        sizes = (len(alike) * page_sizes[spec] for spec, alike in by_spec.items())
        self._num_columns = -(-min(sizes, default=0) // self._column_size)
        if state:
            if not by_spec:  # no keys and values set a block's size, and many small ones would cost host time
                state.fit_in(STATE_BLOCKS_WITHOUT_ATTENTION)
            unit = math.lcm(self._column_size, PAGE_ALIGNMENT)
            size = max(self._num_columns * self._column_size, state.min_block_bytes // self._dtype.itemsize)
            self._num_columns, self._column_size = 1, -(-size // unit) * unit
        strides = {spec: self._column_size // size for spec, size in page_sizes.items()}
        self._members = [
            alike[start : start + self._num_columns * strides[spec]]
            for spec, alike in by_spec.items()
            for start in range(0, len(alike), self._num_columns * strides[spec])
        ]
        self.groups = tuple(members[0].spec.group for members in self._members)
        self.block_bytes = self._num_columns * self._column_size * self._dtype.itemsize
        if state:
            self.groups += (KVCacheGroup("recurrent", state.num_blocks(self.block_bytes)),)
        self.block_table_ids = {
            layer: BlockTableId(group, strides[layer.spec])
            for group, members in enumerate(self._members)
            for layer in members
        }
        for layer in self._sharing:
            target = layer.kv_sharing_target
            if target not in self.block_table_ids or target.spec != layer.spec:
                raise ConfigError(
                    "a layer can share only the cache of a layer with its own, of the same spec"
                )
            self.block_table_ids[layer] = self.block_table_ids[target]
        if kv_cache_dtype != "auto":
            self._prepare_fp8(layers, kv_cache_dtype)
        self.allocate(0)

    def renumber_groups(self, group_ids: Sequence[int]) -> None:
        """Make this cache's group i use the block table of the scheduler's group `group_ids[i]`."""
        for layer, table_id in self.block_table_ids.items():
            self.block_table_ids[layer] = table_id._replace(group=group_ids[table_id.group])

    def allocate(self, num_blocks: int, empty: Callable[..., torch.Tensor] = torch.empty) -> None:
        """Allocate so many blocks and the scratch block, and give each layer its pages."""
        if self._device.type == "cpu" and num_blocks * self.block_bytes > available_memory():
            raise ConfigError(
                f"a KV cache of {num_blocks} blocks does not fit in memory; "
                "lower num_gpu_blocks_override or kv_cache_memory_bytes"
            )
        shape = self._num_columns, num_blocks + 1, self._column_size
        self.pool = empty(shape, dtype=self._dtype, device=self._device)
        if runs_triton(self._device):  # its attention reads whole tiles, so none may hold NaN
            self.pool.zero_()
        if self._state:
            self._state.bind(self.pool[0].view(torch.uint8))
        for members in self._members:
            for index, layer in enumerate(members):
                column, offset = divmod(index, self.block_table_ids[layer].stride)
                layer.cache = self.pool[column].view(-1, *layer.spec.page_shape(self._block_size))[offset:]
        for layer in self._sharing:
            assert layer.kv_sharing_target
            layer.cache = layer.kv_sharing_target.cache
            layer.cache_scales = layer.kv_sharing_target.cache_scales

    def _prepare_fp8(self, layers: Sequence[Attention], kv_cache_dtype: str) -> None:
        if self._device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            raise ConfigError(f"kv_cache_dtype {kv_cache_dtype} needs an Ada or Hopper GPU, or a later one")
        for layer in layers:
            if layer.cache_scales is None:
                layer.cache_scales = torch.ones(2, dtype=torch.float32, device=self._device)
