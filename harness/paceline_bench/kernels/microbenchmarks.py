"""The cases of `bench kernels`: each kernel on real shapes, beside its reference and comparable libraries."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline_bench.comparisons.rankings import REFERENCE
from paceline_kernels import ops
from paceline_kernels.activation import activation_reference, activation_triton
from paceline_kernels.attention.paged import paged_attention_reference
from paceline_kernels.attention.rope import rope_and_cache_reference
from paceline_kernels.cpu.calls import linear_cpu
from paceline_kernels.cpu.packing import pack
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.tile_rule import GemmKind
from paceline_kernels.launch import ceil_div
from paceline_kernels.moe.fused_moe import fused_moe_reference
from paceline_kernels.norm import Norm, rms_norm_reference, rms_norm_triton
from paceline_kernels.recurrent.reference import gated_delta_net_reference
from paceline_kernels.sampling.sample import sample_reference
from paceline_kernels.slots import slot_state
from paceline_kernels.tune.delta_net import QWEN3_5_9B, DeltaNetProblem
from paceline_kernels.tune.problems import (
    COLD_BYTES,
    DECODE_STEPS,
    MODELS,
    PREFILL_STEPS,
    WIDE_HEADS,
    AttentionProblem,
    GemmShape,
    ModelShape,
    MoEProblem,
    StepShape,
    normal,
)

OURS = "paceline"
BARE_GEMM = "BLAS, GEMM alone"  # cuBLAS on a GPU; without the norm, activation or residual
BLOCK_SIZE = 64
QUANTIZED_KINDS: dict[str, GemmKind] = {"fp8": "fp8", "4-bit": "w4a16"}


class SamplingSettings(NamedTuple):
    temperature: float
    top_k: int = 0
    top_p: float = 1.0


SAMPLING = {
    "greedy": SamplingSettings(temperature=0.0),
    "top-p": SamplingSettings(temperature=0.8, top_p=0.9),
    "top-k": SamplingSettings(temperature=0.8, top_k=20, top_p=0.9),
}


class Microbenchmark(NamedTuple):
    """One case's data, and the implementations that are timed on it."""

    implementations: dict[str, Callable[[int], Tensor]]  # each takes the index of a copy of the data
    num_copies: int  # enough that no cache can hold them all
    min_bytes: int  # what any implementation must read and write
    flops: int = 0
    overwritten: Tensor | None = None  # an input that the implementations change in place


class Case(NamedTuple):
    kernel: str
    shape: str
    build: Callable[[], Microbenchmark]  # allocates the data, so only one case holds memory at a time

    @property
    def name(self) -> str:
        return f"{self.kernel}/{self.shape}"


def _ours_and_reference(
    run: Callable[[Callable[..., Tensor], int], Tensor],
    ours: Callable[..., Tensor],
    reference: Callable[..., Tensor],
) -> dict[str, Callable[[int], Tensor]]:
    """Return both implementations of an operation. `run(operation, copy)` calls one on a copy of the data."""
    return {OURS: partial(run, ours), REFERENCE: partial(run, reference)}


def _linear(gemm: GemmShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    weight_bytes = gemm.weight_bytes("16-bit")
    weights = normal(ceil_div(COLD_BYTES, weight_bytes), gemm.n, gemm.k, device=device, std=0.02)
    x, fused = normal(num_tokens, gemm.k, device=device), gemm.fused_arguments(num_tokens, device)
    implementations = _ours_and_reference(
        lambda linear, copy: linear(x, weights[copy], *fused), ops.linear, linear_reference
    )
    if device.type == "cpu":  # the C kernel takes its weights packed
        packed = [pack(weight, torch.float16) for weight in weights]
        implementations[OURS] = lambda copy: linear_cpu(x, packed[copy], *fused)
    implementations[BARE_GEMM] = lambda copy: F.linear(x, weights[copy])
    flops = 2 * num_tokens * gemm.n * gemm.k
    return Microbenchmark(implementations, len(weights), weight_bytes, flops, overwritten=fused.residual)


def _quantized_gemv(gemm: GemmShape, kind: GemmKind, device: torch.device) -> Microbenchmark:
    weights = [gemm.random_weight(kind, device) for _ in range(4)]
    x, fused = normal(1, gemm.k, device=device), gemm.fused_arguments(1, device)
    implementations = _ours_and_reference(
        lambda linear, copy: linear(x, weights[copy], *fused), ops.linear, linear_reference
    )
    return Microbenchmark(implementations, len(weights), gemm.weight_bytes(kind), overwritten=fused.residual)


def _moe(model: ModelShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    moe = MoEProblem(model, num_tokens, device)
    implementations = _ours_and_reference(
        lambda layer, copy: layer(moe.x, moe.router_logits[copy], moe.weights, moe.routing, "silu"),
        ops.fused_moe,
        fused_moe_reference,
    )
    return Microbenchmark(implementations, len(moe.router_logits), moe.weight_bytes, moe.flops)


def _attention(model: ModelShape, shape: StepShape, device: torch.device) -> Microbenchmark:
    step = AttentionProblem(model, shape.query_lens, shape.seq_lens, BLOCK_SIZE, device)
    jobs, scale = step.jobs(), model.head_size**-0.5
    implementations = _ours_and_reference(
        lambda attend, copy: attend(step.queries, step.caches[copy], step.tokens, scale, jobs=jobs),
        ops.paged_attention,
        paged_attention_reference,
    )
    if device.type == "cuda" and model.head_size <= 256:  # neither library takes larger heads
        with suppress(ImportError):
            implementations["FlashAttention-3"] = _flash_attention(step)
        if shape.query_lens == shape.seq_lens and len(set(shape.seq_lens)) == 1:
            implementations["cuDNN, unpaged"] = _cudnn_attention(step)
    cache_bytes = step.cache_bytes * step.queries.element_size() // 2
    return Microbenchmark(
        implementations, len(step.caches), cache_bytes + 2 * step.queries.nbytes, step.flops
    )


def _flash_attention(step: AttentionProblem) -> Callable[[int], Tensor]:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    caches = [cache.permute(1, 0, 3, 2, 4).contiguous() for cache in step.caches]
    attend = partial(
        flash_attn_varlen_func,
        step.queries,
        max_seqlen_q=int(step.query_lens.max()),
        cu_seqlens_q=torch.tensor([0, *step.query_lens.cumsum()], dtype=torch.int32, device=step.device),
        max_seqlen_k=int(step.seq_lens.max()),
        seqused_k=torch.tensor(step.seq_lens, dtype=torch.int32, device=step.device),
        causal=True,
        block_table=step.tokens.block_table,
        fa_version=3,
    )
    return lambda copy: attend(*caches[copy]).flatten(1)


def _cudnn_attention(step: AttentionProblem) -> Callable[[int], Tensor]:
    num_seqs, seq_len = len(step.seq_lens), int(step.seq_lens[0])
    queries = step.queries.unflatten(0, (num_seqs, seq_len)).contiguous().transpose(1, 2)
    blocks = step.tokens.block_table[:, : seq_len // BLOCK_SIZE]
    caches = [cache[blocks].permute(2, 0, 3, 1, 4, 5).flatten(3, 4).contiguous() for cache in step.caches]

    def attend(copy: int) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            keys, values = caches[copy]
            out = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).reshape(num_seqs * seq_len, -1)

    return attend


def _delta_net(num_seqs: int, query_len: int, device: torch.device) -> Microbenchmark:
    """All that lies between a layer's projections: the convolution and the gated norm too."""
    layer = DeltaNetProblem(QWEN3_5_9B, num_seqs, query_len, device)
    implementations = _ours_and_reference(layer.run, ops.gated_delta_net, gated_delta_net_reference)
    return Microbenchmark(implementations, layer.num_copies, layer.min_bytes, layer.flops)


def _rope(model: ModelShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    step = AttentionProblem(model, [num_tokens], [num_tokens], BLOCK_SIZE, device)
    implementations = _ours_and_reference(
        lambda rope, copy: rope(step.qkv, step.caches[copy], step.tokens, step.cos_sin),
        ops.rope_and_cache,
        rope_and_cache_reference,
    )
    return Microbenchmark(implementations, len(step.caches), 2 * step.qkv.nbytes, overwritten=step.qkv)


def _cold_copies(x: Tensor) -> Tensor:
    return x.expand(min(ceil_div(COLD_BYTES, x.nbytes), 32), *x.shape).clone()


def _norm(model: ModelShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    norm = Norm(normal(model.hidden_size, device=device), 1e-5)
    inputs = _cold_copies(normal(num_tokens, model.hidden_size, device=device))
    implementations = _ours_and_reference(
        lambda rms_norm, copy: rms_norm(inputs[copy], norm), rms_norm_triton, rms_norm_reference
    )
    return Microbenchmark(implementations, len(inputs), 2 * inputs[0].nbytes)


def _activation(model: ModelShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    inputs = _cold_copies(normal(num_tokens, 2 * model.intermediate_size, device=device))
    implementations = _ours_and_reference(
        lambda activate, copy: activate(inputs[copy], "silu"),
        activation_triton,
        activation_reference,
    )
    return Microbenchmark(implementations, len(inputs), inputs[0].nbytes * 3 // 2)


def _sampling(
    model: ModelShape, num_seqs: int, settings: SamplingSettings, device: torch.device
) -> Microbenchmark:
    states = [slot_state(num_tokens=1, seed=seed, **settings._asdict()).tolist() for seed in range(num_seqs)]
    state = torch.tensor(states, dtype=torch.int32, device=device)
    slots = torch.arange(num_seqs, dtype=torch.int32, device=device)
    logits = _cold_copies(normal(num_seqs, model.vocab_size, device=device, std=3))
    implementations = _ours_and_reference(
        lambda sample, copy: sample(logits[copy], state, slots), ops.sample, sample_reference
    )
    return Microbenchmark(implementations, len(logits), logits[0].nbytes)


def cases(device: torch.device) -> Iterator[Case]:
    """Yield every case for this device. A CPU takes the smaller model and the smaller steps."""
    on_gpu = device.type == "cuda"
    for model_name in ["llama-8b", "qwen3-0.6b"] if on_gpu else ["qwen3-0.6b"]:
        for layer, gemm in MODELS[model_name].gemms.items():
            for m in (1, 32, 512, 8192) if on_gpu else (1, 16, 512):
                if layer != "head" or m <= (512 if on_gpu else 16):
                    yield Case("linear", f"{model_name} {layer}, {m} rows", partial(_linear, gemm, m, device))
    model = MODELS["llama-8b" if on_gpu else "qwen3-0.6b"]
    if on_gpu:
        for label, kind in QUANTIZED_KINDS.items():
            for layer in ("up", "down"):
                build = partial(_quantized_gemv, model.gemms[layer], kind, device)
                yield Case("linear", f"llama-8b {layer}, {label}, 1 row", build)
        for m in (1, 32, 512, 8192):
            yield Case("experts", f"{m} rows", partial(_moe, MODELS["qwen3-30b-a3b"], m, device))
    for phase, steps in (("decode", DECODE_STEPS), ("prefill", PREFILL_STEPS)):
        for name, step in steps.items():
            if on_gpu or (sum(step.seq_lens) <= 32768 and max(step.query_lens) <= 2048):
                yield Case("attention", f"{phase} {name}", partial(_attention, model, step, device))
    if on_gpu:
        steps = {"decode 32x1024": DECODE_STEPS["32x1024"], "prefill 1x8192": PREFILL_STEPS["1x8192"]}
        for wide, (name, step) in product(WIDE_HEADS.values(), steps.items()):
            yield Case(
                "attention", f"heads of {wide.head_size}, {name}", partial(_attention, wide, step, device)
            )
    for num_seqs in (1, 32, 128, 256) if on_gpu else (1,):
        yield Case("gated-delta-net", f"decode, batch {num_seqs}", partial(_delta_net, num_seqs, 1, device))
    for num_seqs, length in [(1, 2048), (1, 8192), (8, 1024)] if on_gpu else [(1, 512)]:
        yield Case(
            "gated-delta-net", f"prefill {num_seqs}x{length}", partial(_delta_net, num_seqs, length, device)
        )
    # On a CPU the norm and the activation exist only inside the GEMMs.
    elementwise = {"rope": _rope} | ({"norm": _norm, "activation": _activation} if on_gpu else {})
    for kernel, benchmark in elementwise.items():
        for m in (32, 8192) if on_gpu else (8192,):
            yield Case(kernel, f"{m} rows", partial(benchmark, model, m, device))
    for name, settings in SAMPLING.items():
        for m in (1, 256 if on_gpu else 16):
            yield Case("sampling", f"{name}, {m} rows", partial(_sampling, model, m, settings, device))
