"""Each kernel on real shapes, with its twin and whichever libraries do the same work."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline_bench.compare.rankings import REFERENCE
from paceline_kernels import ops
from paceline_kernels.activation import gated_activation_reference, gated_activation_triton
from paceline_kernels.attention.paged import paged_attention_reference
from paceline_kernels.attention.rope import rope_and_cache_reference
from paceline_kernels.cpu.calls import linear_cpu
from paceline_kernels.cpu.packing import pack
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.moe.fused_moe import experts_reference
from paceline_kernels.norm import Norm, rms_norm_reference, rms_norm_triton
from paceline_kernels.sampling.sample import sample_reference
from paceline_kernels.slots import row_state
from paceline_kernels.tiles import Kind
from paceline_kernels.tune.problems import (
    COLD_BYTES,
    DECODE_STEPS,
    HEAD_SIZE,
    MODELS,
    PREFILL_STEPS,
    AttentionProblem,
    ExpertsProblem,
    ModelShape,
    Product,
    normal,
)

OURS = "paceline"
BARE_PRODUCT = "BLAS, product alone"  # cuBLAS on a GPU; without the norm, activation or residual
BLOCK_SIZE = 64
SAMPLING = {"greedy": (0.0, 0, 1.0), "top-p": (0.8, 0, 0.9), "top-k": (0.8, 20, 0.9)}


class Microbenchmark(NamedTuple):
    entries: dict[str, Callable[[int], Tensor]]  # each takes which copy of the data to work on
    copies: int  # enough of them that no cache holds the data
    least_bytes: int
    operations: int = 0
    overwritten: Tensor | None = None  # an input that the entries change


def _linear(product: Product, rows: int, device: torch.device) -> Microbenchmark:
    size = 2 * product.outputs * product.depth
    weights = normal(-(-COLD_BYTES // size), product.outputs, product.depth, device=device, std=0.02)
    x, neighbours = normal(rows, product.depth, device=device), product.neighbours(rows, device)

    def entry(linear: Callable[..., Tensor], held: Tensor | list) -> Callable[[int], Tensor]:
        return lambda copy: linear(x, held[copy], *neighbours)

    if device.type == "cpu":
        ours = entry(linear_cpu, [pack(weight, torch.float16) for weight in weights])
    else:
        ours = entry(ops.linear, weights)
    entries = {
        OURS: ours,
        REFERENCE: entry(linear_reference, weights),
        BARE_PRODUCT: lambda copy: F.linear(x, weights[copy]),
    }
    return Microbenchmark(entries, len(weights), size, size * rows, neighbours[-1])


def _quantized(product: Product, kind: Kind, rows: int, device: torch.device) -> Microbenchmark:
    weights = [product.weight(kind, device) for _ in range(4)]
    x, neighbours = normal(rows, product.depth, device=device), product.neighbours(rows, device)
    entries: dict[str, Callable[..., Tensor]] = {
        name: lambda copy, linear=linear: linear(x, weights[copy], *neighbours)
        for name, linear in ((OURS, ops.linear), (REFERENCE, linear_reference))
    }
    size = product.outputs * product.depth // (1 if kind == "fp8" else 2)
    return Microbenchmark(entries, len(weights), size, overwritten=neighbours[-1])


def _experts(model: ModelShape, rows: int, device: torch.device) -> Microbenchmark:
    moe = ExpertsProblem(model, rows, device)
    entries: dict[str, Callable[..., Tensor]] = {
        name: lambda copy, mix=mix: mix(moe.x, moe.logits[copy], moe.weights, moe.routing, "silu")
        for name, mix in ((OURS, ops.experts), (REFERENCE, experts_reference))
    }
    return Microbenchmark(entries, len(moe.logits), moe.weight_bytes, moe.operations)


def _attention(
    model: ModelShape, counts: list[int], contexts: list[int], device: torch.device
) -> Microbenchmark:
    step, scale = AttentionProblem(model, counts, contexts, BLOCK_SIZE, device), HEAD_SIZE**-0.5
    jobs = step.jobs()
    entries = {
        OURS: lambda copy: ops.paged_attention(
            step.queries, step.caches[copy], step.tokens, scale, None, jobs
        ),
        REFERENCE: lambda copy: paged_attention_reference(
            step.queries, step.caches[copy], step.tokens, scale
        ),
    }
    if device.type == "cuda":
        with suppress(ImportError):
            entries["FlashAttention-3"] = _flash_attention(step)
        if counts == contexts and len(set(counts)) == 1:
            entries["cuDNN, unpaged"] = _cudnn_attention(step)
    cached = step.cache_bytes * step.queries.element_size() // 2
    return Microbenchmark(entries, len(step.caches), cached + 2 * step.queries.nbytes, step.operations)


def _flash_attention(step: AttentionProblem) -> Callable[[int], Tensor]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    caches = [cache.permute(1, 0, 3, 2, 4).contiguous() for cache in step.caches]
    attend = partial(
        flash_attn_varlen_func,
        step.queries,
        max_seqlen_q=int(step.counts.max()),
        cu_seqlens_q=torch.tensor([0, *step.counts.cumsum()], dtype=torch.int32, device=step.device),
        max_seqlen_k=int(step.contexts.max()),
        seqused_k=torch.tensor(step.contexts, dtype=torch.int32, device=step.device),
        causal=True,
        block_table=step.tokens.block_table,
        fa_version=3,
    )
    return lambda copy: attend(*caches[copy]).flatten(1)


def _cudnn_attention(step: AttentionProblem) -> Callable[[int], Tensor]:
    rows, length = len(step.counts), int(step.counts[0])
    queries = step.queries.unflatten(0, (rows, length)).contiguous().transpose(1, 2)
    blocks = step.tokens.block_table[:, : length // BLOCK_SIZE]
    caches = [cache[blocks].permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous() for cache in step.caches]

    def attend(copy: int) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            keys, values = caches[copy]
            out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).reshape(rows * length, -1)

    return attend


def _rope(model: ModelShape, rows: int, device: torch.device) -> Microbenchmark:
    step = AttentionProblem(model, [rows], [rows], BLOCK_SIZE, device)
    entries: dict[str, Callable[..., Tensor]] = {
        name: lambda copy, rope=rope: rope(step.qkv, step.caches[copy], step.tokens, step.cos_sin)
        for name, rope in ((OURS, ops.rope_and_cache), (REFERENCE, rope_and_cache_reference))
    }
    return Microbenchmark(entries, len(step.caches), 2 * step.qkv.nbytes, overwritten=step.qkv)


def _by_row(ours: Callable, twin: Callable, x: Tensor, argument: object, written: float) -> Microbenchmark:
    copies = x.expand(min(-(-COLD_BYTES // x.nbytes), 32), *x.shape).clone()
    entries: dict[str, Callable[..., Tensor]] = {
        name: lambda copy, operation=operation: operation(copies[copy], argument)
        for name, operation in ((OURS, ours), (REFERENCE, twin))
    }
    return Microbenchmark(entries, len(copies), int(x.nbytes * (1 + written)))


def _norm(model: ModelShape, rows: int, device: torch.device) -> Microbenchmark:
    norm = Norm(normal(model.hidden, device=device), 1e-5)
    return _by_row(rms_norm_triton, rms_norm_reference, normal(rows, model.hidden, device=device), norm, 1)


def _activation(model: ModelShape, rows: int, device: torch.device) -> Microbenchmark:
    x = normal(rows, 2 * model.inner, device=device)
    return _by_row(gated_activation_triton, gated_activation_reference, x, "silu", 0.5)


def _sampling(
    model: ModelShape, rows: int, settings: tuple[float, int, float], device: torch.device
) -> Microbenchmark:
    state = torch.tensor([row_state(1, 0, *settings, 0, seed).tolist() for seed in range(rows)])
    state, order = state.to(device, torch.int32), torch.arange(rows, dtype=torch.int32, device=device)
    ours, twin = (
        lambda x, _, sample=sample: sample(x, state, order) for sample in (ops.sample, sample_reference)
    )
    return _by_row(ours, twin, normal(rows, model.vocab, device=device, std=3), None, 0)


def microbenchmarks(device: torch.device) -> Iterator[tuple[str, str, Callable[[], Microbenchmark]]]:
    """The kernel's name, the case's, and how to set it up. A CPU takes the smaller model and steps."""
    on_gpu = device.type == "cuda"
    for name in ["llama-8b", "qwen3-0.6b"] if on_gpu else ["qwen3-0.6b"]:
        for part, product in MODELS[name].products.items():
            for rows in (1, 32, 512, 8192) if on_gpu else (1, 16, 512):
                if part != "head" or rows <= (512 if on_gpu else 16):
                    yield "linear", f"{name} {part}, {rows} rows", partial(_linear, product, rows, device)
    model = MODELS["llama-8b" if on_gpu else "qwen3-0.6b"]
    if on_gpu:
        for weights in ("fp8", "4-bit"):
            for part in ("up", "down"):
                yield (
                    "linear",
                    f"llama-8b {part}, {weights}, 1 row",
                    partial(_quantized, model.products[part], weights, 1, device),
                )
        for rows in (1, 32, 512, 8192):
            yield "experts", f"{rows} rows", partial(_experts, MODELS["qwen3-30b-a3b"], rows, device)
    for kind, steps in (("decode", DECODE_STEPS), ("prefill", PREFILL_STEPS)):
        for name, (counts, contexts) in steps.items():
            if on_gpu or (sum(contexts) <= 32768 and max(counts) <= 2048):
                yield "attention", f"{kind} {name}", partial(_attention, model, counts, contexts, device)
    # On a CPU the norm and the activation exist only inside the products.
    elementwise = {"rope": _rope} | ({"norm": _norm, "activation": _activation} if on_gpu else {})
    for kernel, build in elementwise.items():
        for rows in (32, 8192) if on_gpu else (8192,):
            yield kernel, f"{rows} rows", partial(build, model, rows, device)
    for name, settings in SAMPLING.items():
        for rows in (1, 256 if on_gpu else 16):
            yield "sampling", f"{name}, {rows} rows", partial(_sampling, model, rows, settings, device)
