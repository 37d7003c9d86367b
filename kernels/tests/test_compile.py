"""Every kernel, with the tiles that each GPU would get, compiles for that GPU and fits its shared memory."""

import os
import subprocess
import sys

import pytest
import torch

from paceline_kernels import tiles
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_triton
from paceline_kernels.gemm.linear import linear_triton
from paceline_kernels.gpu import H100, L4, pretend_gpu
from paceline_kernels.launch import compile_only
from paceline_kernels.lora.shrink import Updates, adapted_linear_triton, add_updates_triton
from paceline_kernels.moe.fused_moe import experts_triton
from paceline_kernels.norm import Norm
from paceline_kernels.sampling.drafts import accept_drafts_triton, look_up_drafts_triton
from paceline_kernels.sampling.sample import sample_triton
from paceline_kernels.slots import advance_rows_triton, gather_inputs_triton
from paceline_kernels.tune.problems import HEAD_SIZE, MODELS, AttentionProblem, ExpertsProblem, normal

# Name, and the shared memory that one program may have.
GPUS = {80: ("A100", 163 << 10), 89: ("L4", 99 << 10), 90: ("NVIDIA H100 80GB HBM3", 227 << 10)}
NOWHERE = torch.device("meta")


def launch_product(product, kind, counts, invariant):
    for count in counts:
        x = normal(count, product.depth, device=NOWHERE)
        linear_triton(x, product.weight(kind, NOWHERE), *product.neighbours(count, NOWHERE), invariant)


def launch_everything(model):
    step = AttentionProblem(model, [1, 9], [9, 9], 64, NOWHERE)
    norm = Norm(normal(HEAD_SIZE, device=NOWHERE), 1e-6)
    rope_and_cache_triton(step.qkv, step.caches[0], step.tokens, step.cos_sin, norm, norm)
    rows, state = step.tokens.rows, step.tokens.block_table
    gather_inputs_triton(state, state, rows, rows, rows)
    sampled = sample_triton(normal(len(rows), model.vocab, device=NOWHERE), state, rows)
    advance_rows_triton(state, state, rows, rows, sampled)
    look_up_drafts_triton(state, state, rows, 4, 8)
    accept_drafts_triton(state, state, rows, rows, sampled)
    weight, x = normal(1024, 4096, device=NOWHERE), normal(32, 4096, device=NOWHERE)
    updates = Updates(normal(8, 2, 16, 4096, device=NOWHERE), normal(8, 1024, 16, device=NOWHERE), rows)
    add_updates_triton(adapted_linear_triton(x, weight, None, rows, updates), x, rows, updates)
    for count in (1, 400, 800, 8192):
        moe = ExpertsProblem(MODELS["qwen3-30b-a3b"], count, NOWHERE)
        experts_triton(moe.x, moe.logits[0], moe.weights, moe.routing, "silu", moe.residual)
    for kind in ("fp8", "4-bit"):
        launch_product(model.products["up"], kind, (1, 16, 128, 8192), False)
    for invariant in (False, True):
        jobs = step.jobs(step.planner(invariant)) + step.jobs(step.planner(invariant).for_long_steps())
        paged_attention_triton(step.queries, step.caches[0], step.tokens, 0.1, None, jobs)
        for product in model.products.values():
            launch_product(product, "16-bit", tiles.ROW_BUCKETS, invariant)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles(architecture):
    pytest.importorskip("triton")
    # Triton decides on import whether it interprets.
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__, str(architecture)], env=environment, check=True)


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    gpu = H100 if architecture == 90 else L4._replace(architecture=80)
    shared_memory = gpu.shared_memory
    pretend_gpu(gpu)
    assert bool(tiles.measured()) == (architecture == 90)
    with compile_only() as kernels:
        launch_everything(MODELS["llama-8b"])
    assert len({kernel.name for kernel in kernels}) == (19 if architecture == 90 else 18)
    for kernel in kernels:
        assert kernel.metadata.shared <= shared_memory, kernel.name
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (architecture == 90), kernel.name
