"""The kernels of the latent and the FP8 cache compile at real sizes, and fit each GPU's shared memory."""

import os
import subprocess
import sys

import pytest
import torch
from test_compile import GPUS, NOWHERE

from paceline_kernels import tiles
from paceline_kernels.attention.jobs import latent_planner
from paceline_kernels.attention.mla import cache_latent_triton
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_triton
from paceline_kernels.launch import compile_only, pretend_gpu
from paceline_kernels.norm import Norm
from paceline_kernels.tune.problems import MODELS, AttentionProblem, normal


def launch_latent(step, heads, shared_memory):
    cache, queries = normal(4, 1, 1, 64, 576, device=NOWHERE), normal(10, heads, 576, device=NOWHERE)
    norm, rotary = Norm(normal(512, device=NOWHERE), 1e-6), queries[..., 512:]
    cache_latent_triton(queries[:, 0], rotary, rotary, cache, step.tokens, step.cos_sin, norm, True)
    jobs = step.jobs(latent_planner(heads, 2, shared_memory))
    paged_attention_triton(queries, cache, step.tokens, 0.1, jobs=jobs, latent=512)


def launch_fp8(step):
    cache, scales = step.caches[0].to(torch.float8_e4m3fn), torch.ones(2, device=NOWHERE)
    rope_and_cache_triton(step.qkv, cache, step.tokens, step.cos_sin, cache_scales=scales, per_token=True)
    jobs = step.jobs()
    paged_attention_triton(step.queries, cache, step.tokens, 0.1, jobs=jobs, cache_scales=scales)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_compiles(architecture):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__, str(architecture)], env=environment, check=True)


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    pretend_gpu(architecture)
    name, shared_memory = GPUS[architecture]
    tiles.gpu_name = lambda: name
    step = AttentionProblem(MODELS["llama-8b"], [1, 9], [9, 9], 64, NOWHERE)
    with compile_only() as kernels:
        launch_latent(step, 16 if architecture == 80 else 128, shared_memory)
        if architecture > 80:
            launch_fp8(step)
    assert len(kernels) == (6 if architecture > 80 else 3)
    for kernel in kernels:
        assert kernel.metadata.shared <= shared_memory, kernel.name
