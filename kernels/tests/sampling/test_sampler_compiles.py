"""The sampler's kernels compile for each GPU, with no GPU present."""

import os
import subprocess
import sys

import pytest
import torch


def compile_all(name):
    from paceline_kernels import gpu, slots
    from paceline_kernels.launch import compile_only
    from paceline_kernels.sampling import bitmask, draft_heads, drafts, logprobs, penalties, sample

    def ints(*shape):
        return torch.empty(shape, dtype=torch.int32, device="meta")

    gpu.pretend_gpu(getattr(gpu, name))
    state, tokens, rows = ints(16, slots.STATE_WIDTH), ints(16, 4096), ints(8)
    logits = torch.empty(8, 151_936, device="meta")
    with compile_only() as compiled:
        slots.gather_inputs_triton(state, tokens, rows, rows, rows)
        slots.advance_slots_triton(state, tokens, rows, rows, rows)
        drafts.ngram_drafts_triton(state, tokens, rows, 4, 3)
        drafts.verify_drafts_triton(state, tokens, rows, rows, rows, rows)
        drafts.verify_drafts_triton(state, tokens, rows, rows, rows, rows, logits[0])
        features = torch.empty(16, 2880, dtype=torch.bfloat16, device="meta")
        draft_heads.gather_head_inputs_triton(state, tokens, rows, rows, features, features)
        penalties.apply_penalties_triton(logits, state, rows, tokens, ints(16, 2, 1024), ints(8, 151_936))
        bitmask.apply_bitmasks_triton(logits, ints(8, 4748), rows)
        logprobs.logprobs_triton(logits.bfloat16(), rows, rows, 20)
        for each in (logits, logits.bfloat16()):
            sample.sample_triton(each, state, rows)
    assert len(compiled) == 15 and all(kernel.asm["cubin"] for kernel in compiled)


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("A100", marks=pytest.mark.nightly), "H100"])
def test_they_compile(name):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, __file__, name], env=environment, check=True)


if __name__ == "__main__":
    compile_all(sys.argv[1])
