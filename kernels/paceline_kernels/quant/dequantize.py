"""Read quantised weights inside a kernel."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from paceline_kernels.language import jit, tl
from paceline_kernels.quant.layout import NF4, NIBBLES, Levels, Weight

# Triton takes neither text nor None inside a tuple.
FP8, INT8, INT4, FP4, _ = map(tl.constexpr, range(len(get_args(Levels))))


class Scaling(NamedTuple):
    """What a kernel needs beside the codes of a `Quantized`."""

    scales: Any
    offsets: Any
    table: Any
    last_row: Any
    LEVELS: Any
    OFFSETS: Any
    GROUP: Any
    GROUPS: Any
    PACK: Any  # weights in one element of the codes


@cache
def _nf4_table(device: torch.device) -> Tensor:
    return torch.tensor(NF4, device=device)


def kernel_operands(weight: Weight, natively: bool = False) -> tuple[Tensor, Scaling | None]:
    """The weights or their codes, as one matrix. Only some GPUs can take FP8 `natively`, not as bits."""
    if isinstance(weight, Tensor):
        return weight.flatten(0, -2), None
    codes, packed = weight.codes.flatten(0, -2), weight.levels in NIBBLES
    if weight.levels == "fp8" and not natively:
        codes = codes.view(torch.uint8)
    scales, has_offsets = weight.scales, weight.offsets is not None  # the scales stand in for what is absent
    table = _nf4_table(codes.device) if weight.levels == "nf4" else scales
    levels = get_args(Levels).index(weight.levels)
    constants = map(tl.constexpr, (levels, has_offsets, weight.group, scales.shape[-1], 2 if packed else 1))
    return codes, Scaling(
        scales, weight.offsets if has_offsets else scales, table, len(codes) - 1, *constants
    )


@jit
def _from_half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def _levels(codes: tl.tensor, scaling: Scaling, HOPPER: tl.constexpr) -> tl.tensor:
    """From single codes to float32."""
    if scaling.LEVELS == INT8:
        levels = codes.to(tl.float32)
    elif scaling.LEVELS == FP8 and HOPPER:
        levels = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif scaling.LEVELS == FP8:
        levels = _from_half_bits((codes.to(tl.int32) & 127) << 7 | (codes.to(tl.int32) & 128) << 8) * 256
    elif scaling.LEVELS == FP4:
        levels = _from_half_bits((codes & 7) << 9 | (codes & 8) << 12) * 16384
    elif scaling.LEVELS == INT4:  # adding to 2**23 is faster than converting
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 8)
    else:
        levels = tl.load(scaling.table + codes)
    return levels


@jit
def by_group(table: tl.tensor, scaling: Scaling, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """These weights' scales or offsets. Those past the matrix's edge take the nearest."""
    at = table + tl.minimum(rows, scaling.last_row).to(tl.int64) * scaling.GROUPS
    if scaling.GROUPS > 1:
        at += tl.minimum(columns // scaling.GROUP, scaling.GROUPS - 1)
    return tl.load(at)


@jit
def _spread(
    table: tl.tensor, scaling: Scaling, rows: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`by_group` for a tile of codes. Selecting, unlike reshaping, leaves the tile in its registers."""
    values = by_group(table, scaling, rows, k).to(tl.float32)
    if scaling.GROUPS > 1:
        for start in tl.static_range(scaling.GROUP, WIDTH * scaling.PACK, scaling.GROUP):
            later = tl.arange(0, WIDTH)[None, :] >= start // scaling.PACK
            values = tl.where(later, by_group(table, scaling, rows, k + start).to(tl.float32), values)
    return values


@jit
def weights_of(
    codes: tl.tensor, scaling: Scaling, n: tl.tensor, k: tl.tensor, TYPE: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """The tile whose corner is (n, k)."""
    rows = n + tl.arange(0, codes.shape[0])[:, None]
    scales = _spread(scaling.scales, scaling, rows, k, codes.shape[1])
    offsets = _spread(scaling.offsets, scaling, rows, k, codes.shape[1]) if scaling.OFFSETS else -0.0
    if scaling.PACK == 1:
        weights = (_levels(codes, scaling, HOPPER) * scales + offsets).to(TYPE)
    else:
        even = _levels(codes.to(tl.int32) & 15, scaling, HOPPER) * scales + offsets
        odd = _levels(codes.to(tl.int32) >> 4, scaling, HOPPER) * scales + offsets
        weights = tl.interleave(even.to(TYPE), odd.to(TYPE))
    return weights


@jit
def load_runs(
    codes: tl.tensor, scaling: Scaling, n: tl.tensor, START: tl.constexpr, RUNS: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """Codes, scales and any offsets for runs of eight columns, each [runs, rows]; bytes have a third axis.

    With the runs first and no wider loads, one thread holds a run of every row, as it does of the input.
    """
    run, rows = START // 8 + tl.arange(0, RUNS)[:, None], n[None, :]
    starts, inside = codes + rows.to(tl.int64) * (K // scaling.PACK), run < K // 8
    if scaling.PACK == 1:
        at, inside = starts[:, :, None] + (run[:, :, None] * 8 + tl.arange(0, 8)), inside[:, :, None]
    else:
        at = tl.max_contiguous(starts.to(tl.pointer_type(tl.int32)) + run, (1, 1))
    tile = (
        tl.load(at, inside, 0, eviction_policy="evict_first"),
        by_group(scaling.scales, scaling, rows, 8 * run),
    )
    if scaling.OFFSETS:
        tile += (by_group(scaling.offsets, scaling, rows, 8 * run),)  # type: ignore[assignment]
    return tile


@jit
def run_products(tile: tl.tuple, values: tl.tensor, scaling: Scaling, HOPPER: tl.constexpr) -> tl.tensor:
    """Each run of `load_runs` times its eight `values`."""
    scales, total = tile[1].to(tl.float32), tl.sum(values, 1)[:, None]
    if scaling.PACK == 1:
        sums = tl.sum(_levels(tile[0], scaling, HOPPER) * values[:, None, :], 2)
    else:
        # A masked nibble is a subnormal float: with the values scaled up to suit, it needs no conversion.
        AS_BITS: tl.constexpr = scaling.LEVELS == INT4
        sums = tl.zeros(tile[0].shape, tl.float32) + (total * -(2.0**-61) if AS_BITS else 0.0)
        for place in tl.static_range(8):
            value = tl.sum(tl.where(tl.arange(0, 8) == place, values, -0.0), 1)[:, None]
            if AS_BITS:
                bits = (tile[0] >> (place // 4 * 16)) & (15 << (place % 4 * 4))
                sums += bits.to(tl.float32, bitcast=True) * (value * 2.0 ** (85 - place % 4 * 4))
            else:
                sums += _levels((tile[0] >> 4 * place) & 15, scaling, HOPPER) * value
        if AS_BITS:
            sums *= 2.0**64
    return sums * scales + tile[2].to(tl.float32) * total if scaling.OFFSETS else sums * scales
