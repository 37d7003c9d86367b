"""Choose the tile of a MoE layer's grouped GEMMs.

It is the one measured for this very shape, or else goes by the mean number of tokens that an expert gets.
"""

import math
from functools import cache
from typing import Literal

import torch

from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed_tiles import mixed_moe_tile, mixed_section
from paceline_kernels.gemm.tile_rule import INVARIANT_BLOCK_M, GemmKind, portable_tile
from paceline_kernels.gemm.tiles import gemm_kind, m_bucket, shape_key
from paceline_kernels.gpu import current_gpu
from paceline_kernels.quant.layout import Weight
from paceline_kernels.quant.repack import Repacked
from paceline_kernels.tile_table import measured_tiles

Projection = Literal["up", "down"]


def experts_place(
    weight: Weight | Repacked, projection: Projection, dtype: torch.dtype, top_k: int, num_experts: int
) -> tuple[str, str]:
    """Return the section of the table, and the key in it, for the tiles of exactly these experts."""
    kernel = mixed_section(weight.record_bytes) if isinstance(weight, Repacked) else gemm_kind(weight, dtype)
    return f"moe {kernel}", f"{projection} {shape_key(*weight.shape[1:])}, top {top_k} of {num_experts}"


def experts_tile(
    weight: Weight | Repacked,
    projection: Projection,
    dtype: torch.dtype,
    num_tokens: int,
    top_k: int,
    num_experts: int,
    invariant: bool,
) -> GemmTile:
    """Return the tile for a stack of experts, of the kernel that reads its format."""
    section, key = experts_place(weight, projection, dtype, top_k, num_experts)
    if (measured := measured_tiles(current_gpu()).get(section, {}).get(key)) and not invariant:
        return GemmTile(**measured[str(m_bucket(num_tokens))])
    if isinstance(weight, Repacked):
        _, n, k = weight.shape
        return mixed_moe_tile(num_tokens, top_k, num_experts, n, k, weight.record_bytes, invariant)
    return moe_tile(num_tokens, top_k, num_experts, projection, gemm_kind(weight, dtype), invariant)


def moe_tile_by_rule(tokens_per_expert: float, kind: GemmKind) -> GemmTile:
    """Return a tile with room for a little more than the mean, so that most experts need only one."""
    return portable_tile(1.25 * tokens_per_expert, kind)


@cache
def moe_tile(
    num_tokens: int, top_k: int, num_experts: int, projection: Projection, kind: GemmKind, invariant: bool
) -> GemmTile:
    """Return the tile. The section "moe" is for 16-bit experts of any size, and never splits K."""
    tokens_per_expert = m_bucket(num_tokens) * (top_k / num_experts)
    measured = measured_tiles(current_gpu()).get("moe", {}).get(projection)
    if measured and kind == "16-bit":
        nearest = min(measured, key=lambda mean: abs(math.log(float(mean) / tokens_per_expert)))
        return GemmTile(**measured[nearest])
    return portable_tile(INVARIANT_BLOCK_M, kind) if invariant else moe_tile_by_rule(tokens_per_expert, kind)
