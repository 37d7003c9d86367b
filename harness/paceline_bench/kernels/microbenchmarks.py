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
from paceline_bench.kernels.case import OURS, Case, Microbenchmark, ours_and_reference
from paceline_bench.kernels.gemm_cases import gemm_cases
from paceline_kernels import ops
from paceline_kernels.activation import activation_reference, activation_triton
from paceline_kernels.attention.paged import paged_attention_reference
from paceline_kernels.attention.rope import rope_and_cache_reference
from paceline_kernels.launch import ceil_div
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
    ModelShape,
    StepShape,
)
from paceline_kernels.tune.weights import normal

BLOCK_SIZE = 64


class SamplingSettings(NamedTuple):
    temperature: float
    top_k: int = 0
    top_p: float = 1.0


SAMPLING = {
    "greedy": SamplingSettings(temperature=0.0),
    "top-p": SamplingSettings(temperature=0.8, top_p=0.9),
    "top-k": SamplingSettings(temperature=0.8, top_k=20, top_p=0.9),
}


def _attention(model: ModelShape, shape: StepShape, device: torch.device) -> Microbenchmark:
    step = AttentionProblem(model, shape.query_lens, shape.seq_lens, BLOCK_SIZE, device)
    jobs, scale = step.jobs(), model.head_size**-0.5
    implementations = ours_and_reference(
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
    # The reference takes a millisecond a token and ten a sequence, so it checks only the last few sequences
    # of a decode step, or the first few chunks of the last prompt.
    start = max(num_seqs - 8, 0) if query_len == 1 else (num_seqs - 1) * query_len
    checked = slice(start, min(start + 384, num_seqs * query_len))
    implementations: dict[str, Callable[[int], Tensor]] = {
        OURS: partial(layer.run, ops.gated_delta_net),
        REFERENCE: partial(layer.run, gated_delta_net_reference, tokens=checked),
    }
    return Microbenchmark(
        implementations,
        layer.num_copies,
        layer.min_bytes,
        layer.flops,
        times_reference=False,
        checked_rows=checked,
    )


def _rope(model: ModelShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    step = AttentionProblem(model, [num_tokens], [num_tokens], BLOCK_SIZE, device)
    implementations = ours_and_reference(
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
    implementations = ours_and_reference(
        lambda rms_norm, copy: rms_norm(inputs[copy], norm), rms_norm_triton, rms_norm_reference
    )
    return Microbenchmark(implementations, len(inputs), 2 * inputs[0].nbytes)


def _activation(model: ModelShape, num_tokens: int, device: torch.device) -> Microbenchmark:
    inputs = _cold_copies(normal(num_tokens, 2 * model.intermediate_size, device=device))
    implementations = ours_and_reference(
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
    implementations = ours_and_reference(
        lambda sample, copy: sample(logits[copy], state, slots), ops.sample, sample_reference
    )
    return Microbenchmark(implementations, len(logits), logits[0].nbytes)


def cases(device: torch.device) -> Iterator[Case]:
    """Yield every case for this device. A CPU takes the smaller model and the smaller steps."""
    on_gpu = device.type == "cuda"
    yield from gemm_cases(device)
    model = MODELS["llama-8b" if on_gpu else "qwen3-0.6b"]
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
