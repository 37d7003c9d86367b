"""Kernels that are given different workspaces share no counters."""

import pytest
import torch
from kernel_cases import DEVICE, HALF, ON_GPU, assert_rows_match, needs_triton, normal

from paceline_kernels.gemm.gemm import gemm_triton
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.workspace import Workspace, current_workspace, use_workspace

pytestmark = [needs_triton, pytest.mark.gpu]
SPLIT_TILE = GemmTile(block_m=16, block_n=64, block_k=64, num_warps=4, num_stages=3, split_k=4)


def split_gemm(x, weight):
    return gemm_triton(x, weight, None, None, None, None, SPLIT_TILE)


def test_a_kernel_is_not_disturbed_by_counts_in_another_workspace():
    x, weight = normal(5, 512, dtype=HALF), normal(128, 512, dtype=HALF)
    own, other = Workspace(x.device), Workspace(x.device)
    other.arrivals.fill_(2)  # as if a kernel on another stream were half done
    with use_workspace(other), use_workspace(own):
        assert_rows_match(split_gemm(x, weight), x.float() @ weight.float().T)
    assert not own.arrivals.any() and (other.arrivals == 2).all()
    assert current_workspace(x.device) not in (own, other)


@pytest.mark.skipif(not ON_GPU, reason="needs streams")
def test_two_streams_run_split_gemms_together():
    inputs, weight = normal(2, 16, 8192, dtype=HALF), normal(512, 8192, dtype=HALF)
    expected, graphs, results = [split_gemm(x, weight) for x in inputs], [], []
    workspaces = [Workspace(torch.device(DEVICE)) for _ in inputs]
    for x, workspace in zip(inputs, workspaces, strict=True):
        graphs.append(torch.cuda.CUDAGraph())
        with use_workspace(workspace), torch.cuda.graph(graphs[-1]):
            results.append(torch.stack([split_gemm(x, weight) for _ in range(200)]))
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert all((result == alone).all() for result, alone in zip(results, expected, strict=True))
