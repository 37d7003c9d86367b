"""Compiles vLLM's MXFP4 router for gpt-oss-20b at every size of step, so that no timed pass waits for that.

The router has a Triton kernel for every 32 tokens of a step's size. vLLM's start compiles those up to 1,024.
Give each of 16 processes its number, vLLM's packages, and the TRITON_CACHE_DIR that the server will have.
"""

import sys

import torch

NUM_PROCESSES, MAX_TOKENS, NUM_EXPERTS, TOP_K = 16, 16384, 32, 4


def main(process: int) -> None:
    # Importing it makes vLLM's own, patched copy of `triton_kernels` importable.
    import vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe  # noqa: F401
    from triton_kernels.routing import routing

    logits = torch.randn(MAX_TOKENS, NUM_EXPERTS, device="cuda", dtype=torch.bfloat16)
    for size in range(1056 + 32 * process, MAX_TOKENS + 1, 32 * NUM_PROCESSES):
        for num_tokens in (size, size - 1):  # Triton compiles a multiple of 16 apart.
            routing(logits[:num_tokens], TOP_K, sm_first=False)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(int(sys.argv[1]))
