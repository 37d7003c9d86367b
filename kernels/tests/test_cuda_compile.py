"""The CUDA kernels compile for Hopper with NVRTC, and their wgmmas stay asynchronous."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from paceline_kernels.cuda import compiler, kernel
from paceline_kernels.gemm import tma_gemm
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed import ExpertRows, Operands, mixed_gemm, mixed_gemv
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.launch import compile_only
from paceline_kernels.quant.layout import quantize
from paceline_kernels.quant.repack import dequantize_repacked, repack
from paceline_kernels.recurrent.delta_net import gated_delta_net_triton
from paceline_kernels.tune.delta_net import QWEN3_5_9B, DeltaNetProblem
from paceline_kernels.tune.weights import BLOCK_FP8, normal

pytest.importorskip("cuda.bindings")
META = torch.device("meta")


def operands(levels, dtype, *stack):
    x = torch.empty(4, 512, dtype=dtype, device=META)
    weight = repack(quantize(x.new_empty(*stack, 512, 512), levels, 128), dtype)
    indices = x.new_empty(8, 4, dtype=torch.int32)
    return Operands(x, weight, None, None, x, experts=ExpertRows(indices, indices, 1) if stack else None)


def decode():
    DeltaNetProblem(QWEN3_5_9B, num_seqs=1, query_len=1, device=META).run(gated_delta_net_triton, 0)


def block_fp8(tile):
    x, weight = normal(512, 512, device=META), BLOCK_FP8.random(512, 512, device=META)
    with patch.object(tma_gemm, "gemm_input", return_value=(weight.codes, weight.scales)):
        tma_gemm.tma_gemm(x, weight, x[0], None, "silu", None, tile)


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch",
    [
        decode,
        partial(mixed_gemv, operands("fp8", torch.bfloat16, 8)),
        partial(mixed_gemm, operands("int4", torch.float16), GemmTile(16, 128, 256, 8, 4)),
        partial(mixed_gemm, operands("fp8", torch.bfloat16, 8), GemmTile(64, 128, 64, 4, 5)),
        partial(dequantize_repacked, operands("int4", torch.bfloat16).weight, torch.bfloat16),
        partial(block_fp8, TmaTile(128, 128)),
        partial(block_fp8, TmaTile(128, 192)),
    ],
    ids=["delta net", "gemv", "gemm", "experts", "dequantize", "two consumers", "three consumers"],
)
def test_compiles(launch, monkeypatch):
    variants = []
    monkeypatch.setattr(kernel, "_is_supported", lambda: True)
    monkeypatch.setattr(kernel, "cubin_of", variants.append)
    with compile_only():
        launch()
    [variant] = variants
    cubin, log = compiler.run_nvrtc(variant.source())
    assert cubin.startswith(b"\x7fELF") and "serialized" not in log
    assert variant.path != tma_gemm.SOURCE or (" 0 bytes spill stores" in log and "setmaxnreg" not in log)
