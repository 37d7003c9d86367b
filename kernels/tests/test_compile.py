"""The model's kernels, with the tiles that each GPU would get, compile for it and fit its shared memory.

On Hopper they also keep the rule of `pdl_wait`.
"""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from paceline_kernels.attention.gate import sigmoid_gate_triton
from paceline_kernels.attention.jobs import PrefixJobs
from paceline_kernels.attention.mla import mla_rope_and_cache_triton
from paceline_kernels.attention.mla_absorb import per_head_linear_triton
from paceline_kernels.attention.mla_jobs import ExpandedJobs, expanded_tile
from paceline_kernels.attention.mla_prefill import expanded_attention_triton
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.relative_bias import relative_bias_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_triton
from paceline_kernels.attention.tiles import attention_planner, mla_planner
from paceline_kernels.gemm.linear import linear_triton
from paceline_kernels.gemm.tiles import M_BUCKETS, linear_kind, linear_tile
from paceline_kernels.gpu import A100, H100, L4, pretend_gpu
from paceline_kernels.launch import compile_only
from paceline_kernels.lora.linear import add_lora_triton, lora_linear_triton
from paceline_kernels.lora.weights import LoRAWeights
from paceline_kernels.moe.fused_moe import fused_moe_triton
from paceline_kernels.moe.router import router_logits_triton
from paceline_kernels.norm import Norm, ParallelBranch, sandwich_norm_triton
from paceline_kernels.quant.layout import quantize
from paceline_kernels.recurrent import conv, gated_norm, mamba1, mamba2
from paceline_kernels.recurrent.delta_net import gated_delta_net_triton
from paceline_kernels.recurrent.state import Paged, RecurrentBatch, StatePages
from paceline_kernels.tune.delta_net import QWEN3_5_9B, DeltaNetProblem
from paceline_kernels.tune.problems import MODELS, WIDE_HEADS, AttentionProblem, MoEProblem
from paceline_kernels.tune.weights import FP8, INT4, PLAIN, normal

# The first has the oldest instructions that we support, and the least shared memory.
GPUS = {"sm80": L4._replace(architecture=80), "sm90": H100}
META = torch.device("meta")
MODEL = MODELS["llama-8b"]
FORMATS = {"16-bit": PLAIN, "fp8": FP8, "w4a16": INT4}

# What a kernel may read before `pdl_wait`: weights, and the step's metadata.
READABLE_EARLY = {
    *("weight", "codes", "quant.scales", "quant.offsets", "lora.lora_b", "lora.output_slices"),
    *("norm_weight", "query_norm_weight", "key_norm_weight", "cos_sin"),
    *("branch_weight", "x_weight", "next_weight", "scale", "lookahead"),
    *("positions", "request_slots", "block_table", "jobs", "by_token", "lora_slots", "lora.lora_slots"),
    *("conv_weight", "a_log", "dt_bias", "d_weight", "query_start_loc", "snapshot_positions"),
    *("checkpoints", "rings"),  # a recurrent state, which an earlier step wrote
    *("quant", "lora"),  # Triton 3.6 does not name a tuple's fields
}


def accesses_before_the_wait(ttir):
    """Return the names of the arguments that are read, and of those that are written, before `pdl_wait`."""
    origins = {value: {name} for value, name in re.findall(r'(%[\w.]+): !tt\.\w+<[^%]*?loc\("([\w.]+)', ttir)}
    reads, writes = set(), set()
    waits = list(re.finditer("griddepcontrol.wait|grid_dependency_wait", ttir))
    # Attention's early exit has a wait of its own, and so does the padding that a recurrence clears last.
    wait = waits[0 if re.search("@_(delta_net_decode|selective_scan|mamba1_scan|causal_conv)", ttir) else -1]
    for line in ttir[ttir.index("tt.func") : wait.start()].splitlines()[1:]:
        result, _, operation = line.strip().partition(" = ")
        operands = re.findall(r"%[\w.]+", operation or result)
        if re.search(r"tt\.(descriptor_)?load ", line):
            reads |= origins[operands[0]]
        elif re.search(r"tt\.(store|descriptor_store|atomic_\w+) ", line):
            writes |= origins[operands[0]]
        elif "!tt.ptr" in line:
            origins[result] = set().union(*(origins.get(operand, ()) for operand in operands))
    return reads, writes


def launch_gemms(gemm, kind, token_counts, invariant=False):
    for m in token_counts:
        x, weight = normal(m, gemm.k, device=META), FORMATS[kind].random(gemm.n, gemm.k, device=META)
        linear_triton(x, weight, *gemm.fused_arguments(m, META), invariant)


def launch_attention(gpu):
    step = AttentionProblem(MODEL, [1, 9], [9, 9], 64, META)
    cache, norm = step.caches[0], Norm(normal(MODEL.head_size, device=META), 1e-6)
    rope_and_cache_triton(step.qkv, cache, step.tokens, step.cos_sin, norm, norm)
    rope_and_cache_triton(step.qkv, cache, step.tokens, step.cos_sin, norm, queries_only=True)
    for planner in (step.planner(), step.planner().for_long_steps(), step.planner(invariant=True)):
        paged_attention_triton(step.queries, cache, step.tokens, 0.1, jobs=step.jobs(planner))
    decode, _ = step.jobs()
    prefixes = PrefixJobs(step.planner().prefix_tile, decode.table, decode.table)
    paged_attention_triton(step.queries, cache, step.tokens, 0.1, jobs=[decode._replace(prefixes=prefixes)])
    jobs = step.jobs(step.planner(max_decode_len=9))
    paged_attention_triton(step.queries, cache, step.tokens, 0.1, jobs=jobs, chunk_size=8192)

    if gpu.architecture > 80:
        cache, scales = cache.to(torch.float8_e4m3fn), torch.ones(2, device=META)
        rope_and_cache_triton(step.qkv, cache, step.tokens, step.cos_sin, cache_scales=scales, per_token=True)
        for jobs in (step.jobs(), [decode._replace(prefixes=prefixes)]):
            paged_attention_triton(step.queries, cache, step.tokens, 0.1, jobs=jobs, cache_scales=scales)


def launch_attention_variants():
    step = AttentionProblem(MODEL, [1, 9], [9, 9], 64, META)
    cache, norm = step.caches[0], Norm(normal(MODEL.head_size, device=META), 1e-6)
    rope = partial(rope_and_cache_triton, step.qkv, cache, step.tokens, step.cos_sin, norm, norm)
    rope(rotary_dim=32, gated=True)
    rope(
        interleaved=True, normalize_values=True, keys_as_values=True, query_scales=torch.ones(9, device=META)
    )
    out = paged_attention_triton(
        step.queries, cache, step.tokens, 0.1, jobs=step.jobs(), lookahead=step.tokens.positions
    )
    sigmoid_gate_triton(out, step.queries)
    relative_bias_attention_triton(
        step.queries, cache, step.tokens, 1.0, step.queries[0], step.tokens.positions
    )
    x = normal(10, MODEL.head_size, device=META)
    sandwich_norm_triton(x, norm, x, norm.weight[:1], ParallelBranch(x, norm, norm), norm)


def launch_wide_heads():
    for model in WIDE_HEADS.values():
        step = AttentionProblem(model, [1, 10], [10, 10], 64, META)
        for planner in (step.planner(), step.planner(max_decode_len=9), step.planner(invariant=True)):
            paged_attention_triton(step.queries, step.caches[0], step.tokens, 0.1, jobs=step.jobs(planner))
        planner = attention_planner(
            model.num_heads, model.num_kv_heads, model.head_size, 4, 4, invariant=False
        )
        paged_attention_triton(
            step.queries.float(), step.caches[0].float(), step.tokens, 0.1, jobs=step.jobs(planner)
        )


def launch_delta_net():
    layer = DeltaNetProblem(QWEN3_5_9B, num_seqs=1, query_len=8192, device=META)
    for invariant in (False, True):
        layer.run(partial(gated_delta_net_triton, invariant=invariant), 0)


def launch_mamba1():
    """The sizes are Jamba's."""
    x, b = normal(17, 8192, device=META), normal(17, 16, device=META)
    indices = torch.empty(17, dtype=torch.int32, device=META)
    weights = mamba1.Mamba1Weights(normal(16, 8192, device=META), x[0], x[0])
    batch = RecurrentBatch(indices, indices, indices, indices.new_empty(4, 3, 8), indices.new_empty(4, 2))
    for max_decode_len in (1, 4):
        pages = torch.empty(2, 64, *mamba1.mamba1_pages(8192, 16, max_decode_len)[1], device=META)
        mamba1.mamba1_scan_triton(x, x, x, b, b, weights, Paged(pages, 0), batch)


def launch_mamba2():
    """The sizes are Nemotron 3 Nano's."""
    shape, indices = (
        mamba2.scan_shape(8, 64, 128, 64, max_decode_len=1),
        torch.empty(17, dtype=torch.int32, device=META),
    )
    xbc, dt, heads = normal(17, 6144, device=META), normal(17, 64, device=META), normal(64, device=META)
    history = Paged(normal(2, 64, *conv.conv_pages(6144, 4, 1)[1], device=META), 0)
    rings = torch.empty(2, 64, shape.ring_bytes(xbc.dtype), dtype=torch.uint8, device=META)
    pages = StatePages(Paged(torch.empty(2, 64, 64, 128, device=META), 0), Paged(rings, 0))
    for decode_only, invariant in ((False, False), (True, False), (True, True)):
        batch = RecurrentBatch(
            indices, indices, indices, indices.new_empty(4, 3, 8), indices.new_empty(4, 2), decode_only
        )
        conv.causal_conv_triton(
            xbc, normal(6144, 4, device=META), xbc[0], history, batch, True, (xbc, xbc) if invariant else None
        )
        y = mamba2.selective_scan_triton(
            xbc, dt, mamba2.ScanWeights(heads, heads, heads), shape, pages, batch, invariant
        )
        mamba2.selective_scan_triton(xbc, dt, mamba2.DeltaRule(dt), shape, pages, batch, invariant)
    gated_norm.gated_group_norm_triton(y, y, Norm(y[0], 1e-5), 512)


def launch_mla(num_heads):
    step = AttentionProblem(MODEL, [1, 9], [9, 9], 64, META)
    cache, queries = normal(4, 1, 1, 64, 576, device=META), normal(10, num_heads, 576, device=META)
    norm, rotary = Norm(normal(512, device=META), 1e-6), queries[..., 512:]
    mla_rope_and_cache_triton(queries[:, 0], rotary, rotary, cache, step.tokens, step.cos_sin, norm, True)
    jobs = step.jobs(mla_planner(num_heads, element_size=2))
    paged_attention_triton(queries, cache, step.tokens, 0.1, jobs=jobs, kv_lora_rank=512)


def launch_mla_up_projections():
    step = AttentionProblem(MODEL, [1, 9], [9, 9], 64, META)
    cache, queries = normal(4, 1, 1, 64, 576, device=META), normal(10, 16, 576, device=META)
    up, out, table = normal(16, 256, 512, device=META), normal(10, 16, 128, device=META), step.jobs()[0].table
    per_head_linear_triton(queries[..., :512], up[:, 128:].mT, out, table)
    jobs = ExpandedJobs(expanded_tile(element_size=2), table, table, table)
    expanded_attention_triton(queries[..., :128], queries[..., 512:], cache, step.tokens, up, 0.1, out, jobs)


def launch_router():
    for num_tokens in (1, 64, 8192):
        router_logits_triton(normal(num_tokens, 7168, device=META), torch.empty(256, 7168, device=META))


def launch_linear_layers():
    weight, x = normal(1024, 4096, device=META), normal(32, 4096, device=META)
    indices = torch.empty(1024, dtype=torch.int32, device=META)
    lora = LoRAWeights(normal(8, 2, 16, 4096, device=META), normal(8, 1024, 16, device=META), indices)
    add_lora_triton(lora_linear_triton(x, weight, None, indices, lora), x, indices, lora)
    for num_tokens in (1, 400, 800, 8192):
        moe = MoEProblem(MODELS["qwen3-30b-a3b"].moe, num_tokens, META)
        fused_moe_triton(moe.x, moe.router_logits[0], moe.weights, moe.routing, "silu", moe.residual)
    for kind in ("fp8", "w4a16"):
        launch_gemms(MODEL.gemms["up"], kind, (1, 16, 128, 8192))
    for invariant in (False, True):
        for gemm in MODEL.gemms.values():
            launch_gemms(gemm, "16-bit", M_BUCKETS, invariant)


def check_memory_and_waits(kernels, gpu):
    for kernel in kernels:
        assert kernel.metadata.shared <= gpu.shared_memory, (kernel.name, kernel.metadata.shared)
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (gpu == H100), kernel.name
    if gpu == H100:
        accesses = [accesses_before_the_wait(kernel.asm["ttir"]) for kernel in kernels]
        reads, writes = (set().union(*each) for each in zip(*accesses, strict=True))
        assert {"positions"} < reads <= READABLE_EARLY and not writes, (reads, writes)


def check_family_kernels(gpu):
    """The kernels that only some families use."""
    with compile_only() as kernels:
        launch_attention_variants()
        launch_wide_heads()
        launch_delta_net()
        launch_mamba1()
        launch_mamba2()
        launch_mla_up_projections()
        launch_router()
    check_memory_and_waits(kernels, gpu)


def check_model_kernels(gpu):
    with compile_only() as kernels:
        launch_attention(gpu)
        launch_mla(128 if gpu == H100 else 16)
        launch_linear_layers()
    # Only Hopper quantises activations to FP8.
    assert len({kernel.name for kernel in kernels}) == (15 if gpu == H100 else 14)
    check_memory_and_waits(kernels, gpu)
    if gpu != H100:  # an A100 has the shared memory for MLA's larger tile
        pretend_gpu(A100)
        with compile_only() as kernels:
            launch_mla(16)
        assert gpu.shared_memory < max(kernel.metadata.shared for kernel in kernels) <= A100.shared_memory


def check_rule_tiles(gpu):
    """Compile every GEMM tile that the rule picks, with the epilogues that need the most shared memory."""
    k, seen, too_large = 8192, set(), []
    for n, m, invariant in product((512, 3584, 7168, 37888), M_BUCKETS[1:], (False, True)):
        x, values = normal(m, k, device=META), normal(n, k, device=META)
        indices = torch.empty(n, dtype=torch.int32, device=META)
        lora = LoRAWeights(normal(8, 3, 16, k, device=META), normal(8, n, 16, device=META), indices)
        fused = {
            "bias": normal(n, device=META),
            "residual": normal(m, n, device=META),
            "invariant": invariant,
        }
        block_fp8 = replace(quantize(values, "fp8", 128), quantize_activations=True)
        for weight in (
            values,
            quantize(values, "fp8"),
            block_fp8,
            quantize(values, "int8", 32),
            quantize(values, "int4", 128),
        ):
            kind = linear_kind(weight, x.dtype)
            tile = linear_tile(m, n, k, kind, invariant)
            if tile and (kind, tile, m <= 64) not in seen:
                seen.add((kind, tile, m <= 64))
                with compile_only() as kernels:
                    linear_triton(x, weight, **fused)
                    lora_linear_triton(x, weight, lora_slots=indices, lora=lora, **fused)
                too_large += [
                    (kind, tile, each.metadata.shared)
                    for each in kernels
                    if each.metadata.shared > gpu.shared_memory
                ]
    assert len(seen) > 20 and not too_large, too_large


@pytest.mark.nightly
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("check", ["check_model_kernels", "check_rule_tiles", "check_family_kernels"])
def test_compiles(check, gpu):
    pytest.importorskip("triton")
    # Triton decides on import whether it interprets.
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__, check, gpu], env=environment, check=True)


if __name__ == "__main__":
    check, gpu = globals()[sys.argv[1]], GPUS[sys.argv[2]]
    pretend_gpu(gpu)
    check(gpu)
