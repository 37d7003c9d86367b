"""The cases of linear and MoE layers. Each runs on the kernel that the engine takes for its weight format."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_bench.comparisons.rankings import REFERENCE
from paceline_bench.kernels.case import BARE_GEMM, OURS, Case, Microbenchmark, ours_and_reference
from paceline_kernels import ops
from paceline_kernels.cpu.calls import linear_cpu
from paceline_kernels.cpu.packing import pack
from paceline_kernels.gemm.linear import linear_reference, linear_triton
from paceline_kernels.gemm.mixed import repacked_linear
from paceline_kernels.launch import ceil_div
from paceline_kernels.moe.fused_moe import fused_moe_reference, fused_moe_triton
from paceline_kernels.quant.activations import runs_w8a8
from paceline_kernels.quant.layout import Quantized
from paceline_kernels.quant.repack import Repacked
from paceline_kernels.tune.problems import COLD_BYTES, MODELS, GemmShape, MoEProblem, MoEShape
from paceline_kernels.tune.weights import BLOCK_FP8, FP8, INT4, MXFP4, WeightFormat, normal

# Rounding a GEMM's input to FP8, which the reference does not do, alone moves its result by 2.7%.
W8A8_MAX_ERROR = 0.06
# The shapes for which other libraries' times are published.
PLAIN_GEMM = GemmShape(n=12288, k=4096, norm=False)
BALANCED_MOES = {
    "qwen3.5-35b-a3b, block fp8": MoEShape(
        hidden_size=2048, intermediate_size=512, num_experts=256, top_k=8, weight_format=BLOCK_FP8
    ),
    "qwen3-30b-a3b, bfloat16": MODELS["qwen3-30b-a3b"].moe,
    "gpt-oss-20b, mxfp4": MoEShape(
        hidden_size=2880,
        intermediate_size=2880,
        num_experts=32,
        top_k=4,
        weight_format=MXFP4,
        activation="clamped_silu",
        has_bias=True,
    ),
}


def _linear(gemm: GemmShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    weight_bytes = gemm.weight_bytes
    weights = normal(ceil_div(COLD_BYTES, weight_bytes), gemm.n, gemm.k, device=device, std=0.02)
    x, fused = normal(num_tokens, gemm.k, device=device), gemm.fused_arguments(num_tokens, device)
    implementations = ours_and_reference(
        lambda linear, copy: linear(x, weights[copy], *fused), ops.linear, linear_reference
    )
    if device.type == "cpu":  # the C kernel takes its weights packed
        packed = [pack(weight, torch.float16) for weight in weights]
        implementations[OURS] = lambda copy: linear_cpu(x, packed[copy], *fused)
    implementations[BARE_GEMM] = lambda copy: F.linear(x, weights[copy])
    flops = 2 * num_tokens * gemm.n * gemm.k
    return Microbenchmark(implementations, len(weights), weight_bytes, flops, overwritten=fused.residual)


def _quantized_linear(
    gemm: GemmShape, weight_format: WeightFormat, num_tokens: int, device: torch.device
) -> Microbenchmark:
    weight_bytes = weight_format.num_bytes(gemm.n, gemm.k)
    num_copies = ceil_div(COLD_BYTES, weight_bytes)
    unpacked = [weight_format.random(gemm.n, gemm.k, device=device) for _ in range(num_copies)]
    served = [weight_format.as_served(weight) for weight in unpacked]
    x, fused = normal(num_tokens, gemm.k, device=device), gemm.fused_arguments(num_tokens, device)

    def ours(copy: int) -> Tensor:
        weight = served[copy]
        if isinstance(weight, Repacked):
            return repacked_linear(x, weight, *fused)
        return linear_triton(x, weight, *fused)

    benchmark = Microbenchmark(
        {OURS: ours, REFERENCE: lambda copy: linear_reference(x, unpacked[copy], *fused)},
        num_copies,
        weight_bytes,
        flops=2 * num_tokens * gemm.n * gemm.k,
        overwritten=fused.residual,
    )
    if not runs_w8a8(unpacked[0]):
        return benchmark
    # cuBLAS gets an input that is already in FP8, and one scale for each whole operand.
    x_codes, scale = x.to(torch.float8_e4m3fn), torch.ones((), device=device)
    codes = [weight.codes.T for weight in unpacked if isinstance(weight, Quantized)]
    benchmark.implementations[BARE_GEMM] = lambda copy: torch._scaled_mm(
        x_codes, codes[copy], scale, scale, out_dtype=x.dtype
    )
    # The compute ceiling is measured in 16 bits, and FP8's is twice as high.
    return benchmark._replace(flops=benchmark.flops // 2, max_relative_error=W8A8_MAX_ERROR)


def _moe(shape: MoEShape, num_tokens: int, device: torch.device, balanced: bool) -> Microbenchmark:
    moe = MoEProblem(shape, num_tokens, device, balanced)

    def ours(copy: int) -> Tensor:
        return fused_moe_triton(moe.x, moe.router_logits[copy], moe.weights, moe.routing, shape.activation)

    def reference(copy: int) -> Tensor:
        logits = moe.router_logits[copy]
        return fused_moe_reference(moe.x, logits, moe.unpacked_weights, moe.routing, shape.activation)

    benchmark = Microbenchmark(
        {OURS: ours, REFERENCE: reference},
        len(moe.router_logits),
        moe.weight_bytes,
        moe.flops,
        times_reference=False,
    )
    if isinstance(moe.weights.up, Quantized) and runs_w8a8(moe.weights.up):
        return benchmark._replace(flops=moe.flops // 2, max_relative_error=W8A8_MAX_ERROR)
    return benchmark


def gemm_cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type != "cpu"
    for model_name in ["llama-8b", "qwen3-0.6b"] if on_gpu else ["qwen3-0.6b"]:
        for layer, gemm in MODELS[model_name].gemms.items():
            for m in (1, 32, 512, 8192) if on_gpu else (1, 16, 512):
                if layer != "head" or m <= (512 if on_gpu else 16):
                    yield Case("linear", f"{model_name} {layer}, {m} rows", partial(_linear, gemm, m, device))
    if on_gpu:
        yield from _quantized_llama_cases(device)
        yield from _published_cases(device)
        for m in (1, 32, 512, 8192):
            build = partial(_moe, MODELS["qwen3-30b-a3b"].moe, m, device, balanced=False)
            yield Case("experts", f"{m} rows", build)


def _quantized_llama_cases(device: torch.device) -> Iterator[Case]:
    for layer in ("up", "down"):
        build = partial(_quantized_linear, MODELS["llama-8b"].gemms[layer], device=device)
        yield Case("linear", f"llama-8b {layer}, fp8, 1 row", partial(build, FP8, 1))
        for m in (1, 16, 32, 64, 128, 256, 512):
            rows = "1 row" if m == 1 else f"{m} rows"
            yield Case("linear", f"llama-8b {layer}, 4-bit, {rows}", partial(build, INT4, m))


def _published_cases(device: torch.device) -> Iterator[Case]:
    for m in (1, 32, 128, 512, 8192):
        yield Case("gemm", f"12288x4096, bfloat16, {m} rows", partial(_linear, PLAIN_GEMM, m, device))
        build = partial(_quantized_linear, PLAIN_GEMM, BLOCK_FP8, m, device)
        yield Case("gemm", f"12288x4096, block fp8, {m} rows", build)
    for (name, shape), m in product(BALANCED_MOES.items(), (1, 32, 256, 8192)):
        yield Case("experts", f"{name}, balanced, {m} rows", partial(_moe, shape, m, device, balanced=True))
