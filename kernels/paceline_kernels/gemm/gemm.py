"""GEMM: a linear layer for several tokens on tensor cores, with the activation or residual fused in.

Each output sums over K in order, whatever the tile. So without split-K, a token's result does not depend on
the other tokens, which is what batch invariance needs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width
from paceline_kernels.gemm.epilogue import gemm_epilogue
from paceline_kernels.gemm.mainloop import GemmTile, gemm_mainloop, tiled_weight_operands
from paceline_kernels.gpu import current_gpu
from paceline_kernels.language import TensorDescriptor, jit, pdl_wait, prefetch_rows, tl
from paceline_kernels.launch import ceil_div, launch
from paceline_kernels.lora.expand import ExpandArgs, expand_into, preload_expand
from paceline_kernels.norm import Norm
from paceline_kernels.quant.activations import gemm_input
from paceline_kernels.quant.dequantize import QuantParams
from paceline_kernels.quant.layout import Weight
from paceline_kernels.workspace import current_workspace


@jit
def _tile_origin(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Number tiles down groups of GROUP_M tile rows, so that concurrent programs share operands in L2."""
    GROUP_M: tl.constexpr = 2048 // BLOCK_M
    group, index = tile // (GROUP_M * tl.cdiv(N, BLOCK_N)), tile % (GROUP_M * tl.cdiv(N, BLOCK_N))
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - group * GROUP_M, GROUP_M)
    return (group * GROUP_M + index % height) * BLOCK_M, index // height * BLOCK_N


@jit(do_not_specialize=["M", "prefetch"])
def _gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight_pointer: tl.tensor,
    weight: tl.tensor,
    quant: QuantParams,
    lora: ExpandArgs,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    out_width: tl.tensor,
    prefetch: tl.tensor,
    ACTIVATION: tl.constexpr,
    SPLIT_K: tl.constexpr,
    PERSISTENT: tl.constexpr,
    NUM_SMS: tl.constexpr,
    NUM_THREADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A tiled GEMM. `x` and `weight` are descriptors, whose block shapes give BLOCK_M, BLOCK_N and BLOCK_K.

    One program computes one [BLOCK_M, BLOCK_N] output tile or, if PERSISTENT, loops over many. With split-K,
    SPLIT_K programs each take a part of K and store their sums in `partials`; the last to arrive adds them in
    a fixed order and runs the epilogue. A LoRA expand is added to the tile before the epilogue.
    """
    BLOCK_M: tl.constexpr = x.block_shape[0]
    BLOCK_N: tl.constexpr = weight.block_shape[0]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    PACK: tl.constexpr = BLOCK_K // weight.block_shape[1]
    num_steps = tl.cdiv(K, BLOCK_K * SPLIT_K)
    if PERSISTENT:
        pdl_wait(HOPPER)
        for tile in tl.range(
            tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.num_programs(0), flatten=True
        ):
            m_start, n_start = _tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
            acc = gemm_mainloop(x, x_scales, weight, quant, m_start, n_start, 0, num_steps, M, K, HOPPER)
            gemm_epilogue(acc, bias, residual, out, m_start, n_start, M, N, out_width, ACTIVATION)
    else:
        tile, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
        m_start, n_start = _tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
        k_start = split * num_steps * BLOCK_K
        # Only the first wave prefetches: later ones find their input ready, and have no wait to fill.
        if HOPPER and (
            (prefetch > 0) & (tl.program_id(0) < 2 * NUM_SMS) & (m_start == 0) & (k_start + prefetch <= K)
        ):
            origin = weight_pointer + (n_start.to(tl.int64) * K + k_start) // PACK
            prefetch_rows(origin, K // PACK, N - n_start, prefetch // PACK, BLOCK_N, NUM_THREADS)
        if lora is not None:
            m, n = m_start + tl.arange(0, BLOCK_M), n_start + tl.arange(0, BLOCK_N)
            preloaded = preload_expand(lora, m, n, M, N)
        pdl_wait(HOPPER)
        acc = gemm_mainloop(x, x_scales, weight, quant, m_start, n_start, k_start, num_steps, M, K, HOPPER)
        if lora is not None:  # noqa: SIM102 (Triton folds only the outer one)
            if SPLIT_K == 1 or split == 0:
                acc = expand_into(acc, lora, preloaded, m, n, N)
        if SPLIT_K == 1:
            gemm_epilogue(acc, bias, residual, out, m_start, n_start, M, N, out_width, ACTIVATION)
        else:
            row = tl.arange(0, BLOCK_M)[:, None]
            partial = (
                partials + tile * SPLIT_K * BLOCK_M * BLOCK_N + row * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            )
            mask = m_start + row < M
            tl.store(partial + split * BLOCK_M * BLOCK_N, acc, mask)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + tile, 1) == SPLIT_K - 1:
                tl.store(arrivals + tile, 0)
                total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                for other in tl.static_range(SPLIT_K):
                    total += tl.load(partial + other * BLOCK_M * BLOCK_N, mask, cache_modifier=".cg")
                gemm_epilogue(total, bias, residual, out, m_start, n_start, M, N, out_width, ACTIVATION)


def gemm_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation | None,
    residual: Tensor | None,
    tile: GemmTile,
    lora: ExpandArgs | None = None,
) -> Tensor:
    """Compute `linear_reference`. A row of `x`, and a row of the weight, must be a multiple of 16 bytes.

    `lora` adds a LoRA expand, and needs a tile that is not persistent.
    """
    m, (n, k) = x.shape[0], weight.shape
    x_codes, x_scales = gemm_input(x, norm, weight)
    codes, weight_descriptor, quant = tiled_weight_operands(weight, x_scales is not None, tile)
    out = residual if residual is not None else x.new_empty(m, activated_width(n, activation))
    num_sms = current_gpu().num_sms
    num_programs = ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n) * tile.split_k
    partials = arrivals = None
    if tile.split_k > 1:
        partials = x.new_empty(num_programs, tile.block_m, tile.block_n, dtype=torch.float32)
        arrivals = current_workspace(x.device).arrivals
    launch(
        _gemm,
        (min(num_programs, num_sms) if tile.persistent else num_programs,),
        # Operands.
        x=TensorDescriptor.from_tensor(x_codes, [tile.block_m, tile.block_k]),
        x_scales=x_scales,
        weight=weight_descriptor,
        weight_pointer=codes,
        quant=quant,
        out=out,
        out_width=out.shape[1],
        M=m,
        N=n,
        K=k,
        # What is fused in.
        lora=lora,
        bias=bias,
        ACTIVATION=activation,
        residual=residual,
        # Split-K.
        SPLIT_K=tile.split_k,
        partials=partials,
        arrivals=arrivals,
        # Scheduling.
        PERSISTENT=tile.persistent,
        prefetch=min(tile.prefetch, k // tile.split_k) // 256 * 256,
        NUM_SMS=num_sms,
        NUM_THREADS=32 * tile.num_warps,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out
