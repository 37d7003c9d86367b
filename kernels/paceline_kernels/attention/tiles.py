"""Choose attention's decode and prefill tiles, from the table where it has them and otherwise by rule."""

import math
from typing import Any

from paceline_kernels.attention.jobs import SPLIT_WAVES, AttentionTile, JobPlanner
from paceline_kernels.attention.prefill import value_parts
from paceline_kernels.cuda.kernel import runs_cuda_kernels
from paceline_kernels.gpu import current_gpu
from paceline_kernels.launch import power_of_two
from paceline_kernels.tile_table import measured_tiles

# The CUDA prefill kernel's block_m, block_n and num_stages, by a cached element's bytes and the head size.
# FP8 heads of 512 are left to Triton: the tensor cores' sums of so many FP8 products are not precise enough.
CUDA_PREFILL_TILES = {
    (2, 64): (192, 128, 3),
    (2, 128): (128, 128, 3),
    (2, 256): (128, 80, 2),
    (2, 512): (128, 32, 2),
    (1, 64): (192, 128, 3),
    (1, 128): (128, 128, 3),
    (1, 256): (128, 64, 2),
}


def attention_section(head_size: int) -> str:
    """Return the section of the table that holds the tiles for heads of this size."""
    return "attention" if head_size <= 128 else f"attention-{power_of_two(head_size)}"


def exact_attention_section(num_heads: int, num_kv_heads: int, head_size: int) -> str:
    """Return the section for exactly these heads over a 16-bit cache. It outranks `attention_section`."""
    return f"attention, {num_heads} and {num_kv_heads} heads of {head_size}"


def attention_tiles(
    head_size: int, element_size: int, invariant: bool, exact: dict[str, Any] | None = None
) -> tuple[AttentionTile, AttentionTile]:
    """Return the decode tile and the prefill tile.

    Batch invariance needs one order of summation, so it takes the same tile for both, with no split-KV.
    `exact` holds any tiles that were measured on the layer's own shape.
    """
    measured = exact or measured_tiles(current_gpu()).get(attention_section(head_size), {})
    if "decode" in measured and element_size == 2:
        decode, prefill = ("invariant", "invariant") if invariant else ("decode", "prefill")
        return AttentionTile(**measured[decode]), AttentionTile(**measured[prefill])
    head_bytes = head_size * element_size
    prefill_tile = AttentionTile(
        # float32 has no tensor cores, and its large tiles spill
        block_m=16 if element_size == 4 else 64 if head_size <= 256 else 32,
        block_n=64 if head_bytes <= 256 else 32 if head_bytes <= 512 and element_size == 2 else 16,
        num_warps=8 if head_bytes > 1024 else 4,
        num_stages=2 if head_bytes <= 1024 else 1,
    )
    return (prefill_tile if invariant else _decode_tile(prefill_tile)), prefill_tile


def cuda_prefill_tile(head_size: int, block_m: int, block_n: int, num_stages: int) -> AttentionTile:
    """Return a tile for the CUDA kernel, which has a warpgroup for each 64 rows and one that loads."""
    return AttentionTile(
        block_m=block_m,
        block_n=block_n,
        num_warps=block_m // 16 + 4,
        num_stages=num_stages,
        split_programs=SPLIT_WAVES * (current_gpu().num_sms // value_parts(head_size)),
        min_split_keys=1024,
        cuda=True,
    )


def attention_planner(
    num_heads: int,
    num_kv_heads: int,
    head_size: int,
    element_size: int,
    cache_element_size: int,
    invariant: bool,
    max_decode_len: int = 1,
) -> JobPlanner:
    """Return the planner for layers whose queries and cache have elements of so many bytes.

    `max_decode_len` is the longest run of query tokens that decode attention is given: 1 plus the drafts.
    """
    table, is_16_bit = measured_tiles(current_gpu()), element_size == cache_element_size == 2
    exact = table.get(exact_attention_section(num_heads, num_kv_heads, head_size)) if is_16_bit else None
    measured = table.get(attention_section(head_size), {})
    tma_aligned = head_size * cache_element_size % 16 == 0
    # The batch-invariant tile is large and tuned on decode steps, so it also suits long runs of drafts.
    invariant_tile, _ = attention_tiles(head_size, element_size, invariant=True, exact=exact)
    decode_tile, prefill_tile = attention_tiles(head_size, element_size, invariant, exact)
    if (element_size, cache_element_size) == (2, 1) and not invariant:
        decode_tile = _fp8_decode_tile(decode_tile, measured.get("fp8 decode"))
    decode_tile, prefill_tile, large_decode_tile = (
        tile._replace(tma=tile.tma and tma_aligned) for tile in (decode_tile, prefill_tile, invariant_tile)
    )
    long_tile = (exact or measured).get("long prefill")
    as_measured = (exact or head_size in (128, 256, 512)) and is_16_bit and not invariant
    if runs_cuda_kernels() and element_size == 2 and not invariant:
        sizes = CUDA_PREFILL_TILES.get((cache_element_size, head_size))
        if sizes and num_heads // num_kv_heads <= sizes[0]:
            prefill_tile, long_tile = cuda_prefill_tile(head_size, *sizes), None
    return JobPlanner.create(
        num_kv_heads=num_kv_heads,
        group_size=num_heads // num_kv_heads,
        decode_tile=decode_tile,
        prefill_tile=prefill_tile,
        long_prefill_tile=AttentionTile(**long_tile) if long_tile and as_measured else None,
        large_decode_tile=large_decode_tile,
        prefix_tile=large_decode_tile if tma_aligned and not invariant else None,
        max_decode_len=max_decode_len,
    )


def mla_group_size(num_heads: int) -> int:
    """Return how many query heads one program takes under MLA, where all heads share one KV head."""
    return math.gcd(num_heads, 16)


def mla_planner(num_heads: int, element_size: int, max_decode_len: int = 1) -> JobPlanner:
    """Return the planner for MLA. Its tiles hold keys of 512 + 64 elements without spilling registers."""
    if element_size == 2:
        small = AttentionTile(block_m=16, block_n=32, num_warps=4, num_stages=2)
    else:
        small = AttentionTile(block_m=16, block_n=16, num_warps=8, num_stages=1)
    large = AttentionTile(block_m=32, block_n=64, num_warps=8, num_stages=2)
    large_fits = element_size == 2 and current_gpu().shared_memory > 128 << 10
    decode_tile = _decode_tile(small)
    if element_size == 2 and current_gpu().shared_memory > 200 << 10:  # as measured on an H200
        decode_tile = AttentionTile(16, 64, num_warps=8, num_stages=3, split_programs=128, min_split_keys=64)
    group_size = mla_group_size(num_heads)
    return JobPlanner.create(
        num_kv_heads=num_heads // group_size,
        group_size=group_size,
        decode_tile=decode_tile,
        prefill_tile=large if large_fits else small,
        max_decode_len=max_decode_len,
    )


def _decode_tile(tile: AttentionTile) -> AttentionTile:
    return tile._replace(block_m=16, split_programs=512, min_split_keys=128)


def _fp8_decode_tile(for_16_bits: AttentionTile, measured: dict[str, Any] | None) -> AttentionTile:
    """A program has half the bytes on their way, so by rule twice as many run."""
    if measured:
        return AttentionTile(**measured)
    return for_16_bits._replace(split_programs=2 * for_16_bits.split_programs)
