"""Dequantisation: of a tile in a GEMM, of packs of eight in a GEMV, or of a whole matrix for cuBLAS."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from paceline_kernels.language import jit, pdl_wait, tl
from paceline_kernels.launch import ceil_div, launch
from paceline_kernels.quant.layout import NF4, NIBBLE_LEVELS, Levels, Quantized, Weight

# `Levels` as numbers, since Triton takes neither strings nor None inside a tuple.
FP8, INT8, INT4, FP4, _ = map(tl.constexpr, range(len(get_args(Levels))))


class QuantParams(NamedTuple):
    """What a kernel needs, besides its codes, to dequantise a `Quantized`."""

    scales: Any
    offsets: Any
    row_scales: Any  # read only if the scales are bytes, which hold FP8
    lookup_table: Any  # NF4's sixteen values
    last_row: Any
    LEVELS: Any
    HAS_OFFSETS: Any
    GROUP_SIZE: Any
    NUM_GROUPS: Any  # in one row
    PACK: Any  # weights in one element of the codes


@cache
def _nf4_table(device: torch.device) -> Tensor:
    return torch.tensor(NF4, device=device)


def weight_operands(weight: Weight, native_fp8: bool = False) -> tuple[Tensor, QuantParams | None]:
    """Return the weight or its codes as one matrix, and how they are quantised.

    FP8 codes are passed as plain bytes unless `native_fp8`, since older GPUs have no such type.
    """
    if isinstance(weight, Tensor):
        return weight if weight.ndim == 2 else weight.flatten(0, -2), None
    codes, scales = weight.codes.flatten(0, -2), weight.scales
    if weight.levels == "fp8" and not native_fp8:
        codes = codes.view(torch.uint8)
    if weight.row_scales is not None:
        scales = scales.view(torch.uint8)
    # The scales stand in for a tensor that is absent.
    return codes, QuantParams(
        scales=scales,
        offsets=scales if weight.offsets is None else weight.offsets,
        row_scales=scales if weight.row_scales is None else weight.row_scales,
        lookup_table=_nf4_table(codes.device) if weight.levels == "nf4" else scales,
        last_row=codes.shape[0] - 1,
        LEVELS=tl.constexpr(get_args(Levels).index(weight.levels)),
        HAS_OFFSETS=tl.constexpr(weight.offsets is not None),
        GROUP_SIZE=tl.constexpr(weight.group),
        NUM_GROUPS=tl.constexpr(scales.shape[-1]),
        PACK=tl.constexpr(2 if weight.levels in NIBBLE_LEVELS else 1),
    )


@jit
def _from_half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def _decode(codes: tl.tensor, quant: QuantParams, HOPPER: tl.constexpr) -> tl.tensor:
    """Return the unscaled float32 value of each unpacked code."""
    if quant.LEVELS == INT8:
        values = codes.to(tl.float32)
    elif quant.LEVELS == FP8 and HOPPER:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif quant.LEVELS == FP8:  # move the bits into a float16, and correct the exponent's bias
        values = _from_half_bits((codes.to(tl.int32) & 127) << 7 | (codes.to(tl.int32) & 128) << 8) * 256
    elif quant.LEVELS == FP4:
        values = _from_half_bits((codes & 7) << 9 | (codes & 8) << 12) * 16384
    elif quant.LEVELS == INT4:  # setting the low bits of 2**23 is faster than converting
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + 8)
    else:
        values = tl.load(quant.lookup_table + codes)
    return values


@jit
def load_by_group(table: tl.tensor, quant: QuantParams, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Load the scales or offsets of the weights at (n, k). One past the matrix's edge takes the nearest."""
    row = tl.minimum(n, quant.last_row).to(tl.int64)
    pointers = table + row * quant.NUM_GROUPS
    if quant.NUM_GROUPS > 1:
        pointers += tl.minimum(k // quant.GROUP_SIZE, quant.NUM_GROUPS - 1)
    values = tl.load(pointers)
    if table.dtype.element_ty == tl.uint8:  # positive FP8, widened as in `_decode`, times the row's scale
        values = _from_half_bits(values.to(tl.int32) << 7) * (tl.load(quant.row_scales + row) * 256)
    return values


@jit
def _load_for_tile(
    table: tl.tensor, quant: QuantParams, n: tl.tensor, k_start: tl.tensor, TILE_WIDTH: tl.constexpr
) -> tl.tensor:
    """Apply `load_by_group` to a tile of codes. Selecting, unlike reshaping, leaves the tile in registers."""
    values = load_by_group(table, quant, n, k_start).to(tl.float32)
    if quant.NUM_GROUPS > 1:
        for offset in tl.static_range(quant.GROUP_SIZE, TILE_WIDTH * quant.PACK, quant.GROUP_SIZE):
            is_later = tl.arange(0, TILE_WIDTH)[None, :] >= offset // quant.PACK
            values = tl.where(
                is_later, load_by_group(table, quant, n, k_start + offset).to(tl.float32), values
            )
    return values


@jit
def dequantize_tile(
    codes: tl.tensor,
    quant: QuantParams,
    n_start: tl.tensor,
    k_start: tl.tensor,
    DTYPE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """Return the weights of the tile of codes that starts at (n_start, k_start)."""
    n = n_start + tl.arange(0, codes.shape[0])[:, None]
    scales = _load_for_tile(quant.scales, quant, n, k_start, codes.shape[1])
    offsets = _load_for_tile(quant.offsets, quant, n, k_start, codes.shape[1]) if quant.HAS_OFFSETS else -0.0
    if quant.PACK == 1:
        weights = (_decode(codes, quant, HOPPER) * scales + offsets).to(DTYPE)
    else:
        even = _decode(codes.to(tl.int32) & 15, quant, HOPPER) * scales + offsets
        odd = _decode(codes.to(tl.int32) >> 4, quant, HOPPER) * scales + offsets
        weights = tl.interleave(even.to(DTYPE), odd.to(DTYPE))
    return weights


@jit
def load_packs(
    codes: tl.tensor,
    quant: QuantParams,
    n: tl.tensor,
    K_START: tl.constexpr,
    NUM_PACKS: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """Load the codes, scales and any offsets of packs of eight neighbouring weights, each as [packs, rows].

    A pack of 4-bit codes is one int32, and 8-bit codes get a third axis. With the packs first and no wider
    loads, a thread holds the same pack of every row, and of the input.
    """
    pack, rows = K_START // 8 + tl.arange(0, NUM_PACKS)[:, None], n[None, :]
    row_starts, mask = codes + rows.to(tl.int64) * (K // quant.PACK), pack < K // 8
    if quant.PACK == 1:
        pointers, mask = row_starts[:, :, None] + (pack[:, :, None] * 8 + tl.arange(0, 8)), mask[:, :, None]
    else:
        pointers = tl.max_contiguous(row_starts.to(tl.pointer_type(tl.int32)) + pack, (1, 1))
    packs = (
        tl.load(pointers, mask, 0, eviction_policy="evict_first"),
        load_by_group(quant.scales, quant, rows, 8 * pack),
    )
    if quant.HAS_OFFSETS:
        packs += (load_by_group(quant.offsets, quant, rows, 8 * pack),)  # type: ignore[assignment]
    return packs


@jit
def dot_packs(packs: tl.tuple, x: tl.tensor, quant: QuantParams, HOPPER: tl.constexpr) -> tl.tensor:
    """Return the dot product of each pack from `load_packs` with its eight inputs in `x`, [packs, 8]."""
    codes, scales, x_sum = packs[0], packs[1].to(tl.float32), tl.sum(x, 1)[:, None]
    if quant.PACK == 1:
        dots = tl.sum(_decode(codes, quant, HOPPER) * x[:, None, :], 2)
    else:
        # A masked nibble is a subnormal float: with the inputs scaled up to suit, it needs no conversion.
        AS_SUBNORMAL: tl.constexpr = quant.LEVELS == INT4
        dots = tl.zeros(codes.shape, tl.float32) + (x_sum * -(2.0**-61) if AS_SUBNORMAL else 0.0)
        for i in tl.static_range(8):
            x_i = tl.sum(tl.where(tl.arange(0, 8) == i, x, -0.0), 1)[:, None]
            if AS_SUBNORMAL:
                bits = (codes >> (i // 4 * 16)) & (15 << (i % 4 * 4))
                dots += bits.to(tl.float32, bitcast=True) * (x_i * 2.0 ** (85 - i % 4 * 4))
            else:
                dots += _decode((codes >> 4 * i) & 15, quant, HOPPER) * x_i
        if AS_SUBNORMAL:
            dots *= 2.0**64
    return dots * scales + packs[2].to(tl.float32) * x_sum if quant.HAS_OFFSETS else dots * scales


@jit
def _dequantize(
    codes: tl.tensor,
    quant: QuantParams,
    out: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """One program dequantises one [BLOCK_N, BLOCK_K] tile, whose codes it loads before `pdl_wait`."""
    n_start, k_start = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_K
    n = (n_start + tl.arange(0, BLOCK_N))[:, None].to(tl.int64)
    packed_k = k_start // quant.PACK + tl.arange(0, BLOCK_K // quant.PACK)[None, :]
    k = k_start + tl.arange(0, BLOCK_K)[None, :]
    row_mask = n <= quant.last_row
    tile = tl.load(codes + n * (K // quant.PACK) + packed_k, row_mask & (packed_k < K // quant.PACK))
    pdl_wait(HOPPER)
    tl.store(
        out + n * K + k,
        dequantize_tile(tile, quant, n_start, k_start, out.dtype.element_ty, HOPPER),
        row_mask & (k < K),
    )


def dequantize_triton(weight: Quantized, dtype: torch.dtype) -> Tensor:
    n, k = weight.shape
    block_n, block_k = 16, 256
    codes, quant = weight_operands(weight)
    out = codes.new_empty(n, k, dtype=dtype)
    grid = ceil_div(n, block_n), ceil_div(k, block_k)
    launch(_dequantize, grid, codes=codes, quant=quant, out=out, K=k, BLOCK_N=block_n, BLOCK_K=block_k)
    return out
