"""Repack a quantised weight at load, into the order in which Hopper's tensor cores take it from registers.

A record holds a tile of 64 outputs by 64 inputs: its codes, then its scales, then any offsets. A matrix's
records lie along K, so one tile of outputs streams from consecutive memory. repacked.cuh reads them.

A warpgroup's thread 32 w + 4 g + q holds the outputs 16 w + 2 g and the next, so a gate and its up value meet
in one thread. Of every 8 inputs it holds 2 q and 2 q + 1, a pair. Each 32-bit word has the first codes of
several pairs in its lower half and the second in its upper, so one mask makes a pair of 16-bit floats.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.cuda.kernel import launch_cuda, runs_cuda_kernels
from paceline_kernels.quant.layout import NIBBLE_LEVELS, Quantized

TILE = 64
RepackedLevels = Literal["int4", "fp4", "fp8"]
_CHUNK_ELEMENTS = 1 << 26  # repacked at once
# A small float's bits are moved into a 16-bit float as they are. Its scale corrects the exponent's bias.
_EXPONENT_BIAS = {"fp4": 1, "fp8": 7, torch.float16: 15, torch.bfloat16: 127}


@dataclass(frozen=True)
class Repacked:
    """A quantised matrix, or a stack of them. Its weights are as `Quantized`'s, times `row_scales`."""

    levels: RepackedLevels
    shape: tuple[int, ...]
    records: Tensor  # uint8 [..., tiles of outputs, tiles of inputs, bytes]
    row_scales: Tensor  # float32 [..., outputs, padded to whole tiles]
    groups_per_tile: int
    has_offsets: bool

    @property
    def record_bytes(self) -> int:
        return self.records.shape[-1]

    @property
    def format_constants(self) -> dict[str, Any]:
        """Describe the records to repacked.cuh."""
        return {
            "LEVELS": get_args(RepackedLevels).index(self.levels),
            "GROUPS": self.groups_per_tile,
            "HAS_OFFSETS": self.has_offsets,
        }


def should_repack(weight: Quantized, dtype: torch.dtype) -> bool:
    """Return whether the mixed-input kernels can multiply this weight here, and are the best for it."""
    *stack, n, k = weight.shape
    if weight.levels == "fp8" and not stack:  # a dense matrix gets enough tokens to gain from W8A8
        return False
    has_kernel = weight.levels in get_args(RepackedLevels) and dtype.itemsize == 2 and runs_cuda_kernels()
    return has_kernel and k % TILE == 0 and n % 2 == 0


def repack(weight: Quantized, dtype: torch.dtype) -> Repacked:
    """Repack for activations of type `dtype`, to which the scales are rounded."""
    *stack, n, k = weight.shape

    def pad_rows(part: Tensor) -> Tensor:
        as_bytes = part.contiguous().flatten().view(torch.uint8).view(*part.shape[:-1], -1)
        padded = F.pad(as_bytes, (0, 0, 0, -n % TILE)) if n % TILE else as_bytes
        return padded.view(part.dtype).flatten(0, -2)

    rows, chunk_rows = weight.map(pad_rows), max(_CHUNK_ELEMENTS // (TILE * k), 1) * TILE
    groups_per_tile = max(TILE // weight.group, 1)
    chunks = [
        _repack_rows(rows[first : first + chunk_rows], groups_per_tile, dtype)
        for first in range(0, rows.shape[0], chunk_rows)
    ]
    records, row_scales = (torch.cat(parts).unflatten(0, (*stack, -1)) for parts in zip(*chunks, strict=True))
    assert weight.levels in ("int4", "fp4", "fp8")
    return Repacked(
        weight.levels, weight.shape, records, row_scales, groups_per_tile, weight.offsets is not None
    )


def dequantize_repacked(weight: Repacked, dtype: torch.dtype) -> Tensor:
    """Return one matrix as a plain tensor of the type that it was repacked for."""
    (n, k), (n_tiles, k_tiles, _) = weight.shape, weight.records.shape
    out = weight.records.new_empty(n, k, dtype=dtype)
    launch_cuda(
        Path(__file__).with_name("dequantize_repacked.cu"),
        (k_tiles, n_tiles),
        records=weight.records,
        row_scales=weight.row_scales,
        **weight.format_constants,
        out=out,
        n=n,
        THREADS=128,
    )
    return out


def _repack_rows(weight: Quantized, groups_per_tile: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    n, k = weight.shape
    # A power of two moves from each row's scales to its float32 factor, so that none of them exceeds 1.
    scales = weight.scales.float()
    factors = torch.exp2(torch.frexp(scales.abs().amax(1, keepdim=True)).exponent.clamp(min=-100).float())
    correction = 2.0 ** (_EXPONENT_BIAS[dtype] - _EXPONENT_BIAS.get(weight.levels, _EXPONENT_BIAS[dtype]))
    by_group = [scales / factors * correction]
    if weight.offsets is not None:
        by_group.append(weight.offsets.float() / factors)

    group_of = torch.arange(0, k, TILE // groups_per_tile, device=scales.device) // weight.group
    parts = [_repack_codes(weight)]
    for values in by_group:
        tiles = values.to(dtype)[:, group_of].view(n // TILE, TILE, k // TILE, groups_per_tile)
        parts.append(tiles.permute(0, 2, 3, 1).contiguous().view(torch.uint8).flatten(2))
    row_scales = factors if weight.row_scales is None else factors * weight.row_scales
    return torch.cat(parts, dim=2), row_scales[:, 0]


def _repack_codes(weight: Quantized) -> Tensor:
    (n, k), codes, bits = weight.shape, weight.codes.view(torch.uint8), 8
    if weight.levels in NIBBLE_LEVELS:
        codes, bits = torch.stack([codes & 15, codes >> 4], -1), 4
    # Rows are (tile, w, g, output). Columns are (tile, half, run of 16, run of 8, q, place in a pair).
    codes = codes.reshape(n // TILE, 4, 8, 2, k // TILE, 2, 2, 2, 4, 2).permute(0, 4, 5, 1, 2, 8, 6, 7, 3, 9)
    pairs = codes.reshape(n // TILE, k // TILE, -1, 16 // bits, 2)
    words = torch.zeros_like(pairs[..., 0, :], dtype=torch.int16)
    for index, pair in enumerate(pairs.unbind(3)):
        code = pair.short()
        if weight.levels == "int4":
            words |= code << 4 * index
        else:  # the signs from the top down, and the magnitudes from the bottom up
            words |= code >> bits - 1 << 15 - index | (code & (1 << bits - 1) - 1) << (bits - 1) * index
    return words.view(torch.uint8).flatten(2)
