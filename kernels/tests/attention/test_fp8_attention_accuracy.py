"""Hopper's FP8 prefill attention inside a trained model, whose queries and keys have real outliers."""

from functools import partial
from importlib.resources import files

import pytest
import torch
from attention_cases import hopper_prefill_jobs, paged
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import DEVICE
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from paceline_kernels.attention.paged import paged_attention_reference, paged_attention_triton

MODEL, TOKENS, BLOCK_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 64
SHAPE = 9, 3, 64, BLOCK_SIZE
FP8 = torch.float8_e4m3fn


def exact(queries, cache, tokens, scale, **options):
    return paged_attention_reference(queries.float(), cache.float(), tokens, scale, **options)


def hopper(queries, cache, tokens, scale, **options):
    jobs = hopper_prefill_jobs([TOKENS], [TOKENS], SHAPE, queries.dtype, cache)
    return emulate_cuda(paged_attention_triton)(queries, cache, tokens, scale, jobs=[jobs], **options)


def over_fp8_cache(attend, module, queries, keys, values, mask, *, scaling, **_):
    """An attention function for transformers, which rounds keys and values as the cache does."""
    cache, tokens = paged([TOKENS], [TOKENS], SHAPE, torch.float32)
    blocks = torch.cat([keys, values]).unflatten(2, (-1, BLOCK_SIZE)).movedim(2, 0)
    cache[tokens.block_table[0]] = blocks.clamp(-448, 448)
    queries = queries[0].transpose(0, 1).bfloat16().contiguous()
    output = attend(queries, cache.to(FP8), tokens, scaling, cache_scales=torch.ones(2, device=DEVICE))
    return output.float().view(1, *queries.shape), None


@needs_cuda_kernels
@pytest.mark.nightly
@torch.inference_mode()
def test_multiplying_in_fp8_costs_no_more_than_storing_in_it():
    text = files("paceline_bench").joinpath("accuracy/tasks/passage.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS].to(DEVICE)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    truth = model(ids).logits[0].log_softmax(-1)

    def divergence_with(attend):
        AttentionInterface.register(attend.__name__, partial(over_fp8_cache, attend))
        model.set_attn_implementation(attend.__name__)
        logprobs = model(ids).logits[0].log_softmax(-1)
        return (truth.exp() * (truth - logprobs)).sum(-1).mean().item()

    stored, multiplied = divergence_with(exact), divergence_with(hopper)
    print(
        f"KL divergence from float32: {stored:.4f} with the FP8 cache, {multiplied:.4f} with the kernel too"
    )
    assert 0 < stored < 0.05 and multiplied < 1.1 * stored
